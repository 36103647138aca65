"""The token budget, as an interceptor."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec import Struct

from eventgraph.core.errors import InvalidArgument
from eventgraph.core.state import Thread
from eventgraph.core.status import Status

if TYPE_CHECKING:
    from eventgraph.engine.durable.effects import EffectCall
    from eventgraph.engine.options import Interceptor


class TokenBudget(Struct, frozen=True):
    """Pauses before an effect that spends tokens, once this many are used."""

    tokens: int
    payer: Thread | None = None
    """The thread whose usage counts, if that is one above the thread that spends."""

    @contextmanager
    def __call__(self, call: "EffectCall") -> Iterator[None]:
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


def handed_down(interceptors: Iterable["Interceptor"], parent: Thread) -> list["Interceptor"]:
    """A parent's interceptors for its child. Each budget goes on counting where it was set."""
    return [
        TokenBudget(each.tokens, each.payer or parent) if isinstance(each, TokenBudget) else each
        for each in interceptors
    ]
