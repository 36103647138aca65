"""A run's token budget, which is kept by an interceptor around each effect."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from eventgraph.core.errors import InvalidArgument
from eventgraph.core.state import Thread
from eventgraph.core.status import Status
from eventgraph.engine.effects import EffectCall


class TokenBudget(Struct, frozen=True):
    """An interceptor that pauses before an effect which spends tokens, once this many are used."""

    tokens: int
    payer: Thread | None = None
    """The thread whose usage counts, if that is one above the thread that spends."""

    @contextmanager
    def __call__(self, call: EffectCall) -> Iterator[None]:
        if call.spends_tokens:
            spent = (self.payer or call).usage.total_tokens
            if spent is None:
                raise InvalidArgument(
                    "The token budget cannot be kept, because the model's server did not report "
                    "its usage. Recover the thread with `token_budget=None`."
                )
            if spent >= self.tokens:
                call.pause(Status.BUDGET_EXHAUSTED)
        yield
