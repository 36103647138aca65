"""The token budget, as an interceptor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from eventgraph.core.errors import InvalidArgument
from eventgraph.core.state import Thread
from eventgraph.core.status import Status

if TYPE_CHECKING:
    from eventgraph.engine.effects import EffectCall


@contextmanager
def within_budget(budget: int, call: "EffectCall", payer: Thread | None = None) -> Iterator[None]:
    """Pause before an effect that spends tokens, once the run has used `budget` of them.

    The budget may instead be that of `payer`, a thread that has delegated to this one.
    """
    if call.spends_tokens:
        spent = (payer or call).usage.total_tokens
        if spent is None:
            raise InvalidArgument(
                "The token budget cannot be kept, because the model's server did not report "
                "its usage. Recover the thread without `token_budget`."
            )
        if spent >= budget:
            call.pause(Status.BUDGET_EXHAUSTED)
    yield
