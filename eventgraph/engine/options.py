"""The keyword arguments that every running call takes, and `RunControl`, which stops a run."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, TypedDict

from msgspec import Struct

from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.core.limits import check_count
from eventgraph.core.porting import CALL_KEYWORDS
from eventgraph.core.state import Thread
from eventgraph.core.status import Status
from eventgraph.engine.effects import EffectCall
from eventgraph.engine.results import UsageAccumulator
from eventgraph.engine.skips import SendChoices

if TYPE_CHECKING:
    from concurrent.futures import Executor


class RunControl:
    """Stops the runs that it is given to. Callable from any OS thread, or a signal handler.

    A request is permanent, so give the call that continues the thread a new control, or none.
    """

    def __init__(self) -> None:
        self.cancelled = False
        self._safe_point_requested = False
        self._cancellers: set[Callable[[], object]] = set()
        self._wakers: set[Callable[[], object]] = set()

    def cancel(self) -> None:
        """Stop now. The call raises `RunCancelled`, and the thread is recoverable."""
        self.cancelled = True
        for cancel in self._cancellers.copy():
            cancel()

    def request_safe_point(self) -> None:
        """Let the step in flight commit, then return `safe_point`. `resume` goes on from there.

        A sleep is not waited out: the call returns `sleeping`.
        """
        self._safe_point_requested = True
        for wake in self._wakers.copy():
            wake()


DEFAULT_MAX_CONCURRENCY = 64
DEFAULT_CONCURRENCY, DEFAULT_MAX_CRASHES = 16, 5
"""A worker's defaults."""

Interceptor = Callable[[EffectCall], AbstractContextManager[object]]
"""Entered around each effect that has no recorded result, before its start is logged."""


class ClientContext(dict[str, Any]):
    """A `context` that a server's client sent. Unlike any other, it is in the log already."""


class RunOptions(TypedDict, total=False):
    max_steps: int
    """How many steps this call may commit before it returns `step_limit`. Default: the graph's."""
    token_budget: int | None
    """Pause as `budget_exhausted` before a model call, once the run has used this many tokens."""
    max_concurrency: int
    """How many tasks may run at once. Default: the engine's."""
    park: bool
    """Return `sleeping` once only sleeps are left to wait for, in place of waiting."""
    control: RunControl | None
    usage: UsageAccumulator | None
    context: Any
    """Reaches nodes as `ctx.context`, and is never logged: for clients and secrets."""
    renames: Mapping[str, str] | None
    """`{old: new}` for nodes, channels and reducers renamed since the thread last ran."""
    workspace: str | os.PathLike[str] | None
    """Binds the thread to a folder, whose changes are then recorded. Later calls may omit it."""
    metadata: Mapping[str, Any] | None
    """Keys to set in the thread's metadata, such as its owner. None removes one."""
    interceptors: Sequence[Interceptor]


class Options(Struct):
    """A call's `RunOptions`, checked, and completed with what its engine supplies."""

    max_concurrency: int
    max_steps: int | None = None
    token_budget: int | None = None
    park: bool = False
    control: RunControl | None = None
    usage: UsageAccumulator | None = None
    context: Any = None
    renames: Mapping[str, str] | None = None
    workspace: str | os.PathLike[str] | None = None
    metadata: Mapping[str, Any] | None = None
    interceptors: Sequence[Interceptor] = ()
    executor: "Executor | None" = None
    children: bool = False
    """Whether a stream also yields the events of subagents."""
    choices: SendChoices | None = None
    """The Sends that `recover` was told to skip, or not to retry."""
    begins_later: bool = False
    """The call is a stream's, which holds no workspace until it is read."""

    def __post_init__(self) -> None:
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps, least=0)
        check_count("max_concurrency", self.max_concurrency, least=1)
        if self.token_budget is not None:
            check_count("token_budget", self.token_budget, least=0)
            self.interceptors = [TokenBudget(self.token_budget), *self.interceptors]
        if not isinstance(self.control, RunControl | None):
            raise InvalidArgument(f"`control` is a RunControl, not {self.control!r}.")
        if not isinstance(self.usage, UsageAccumulator | None):
            raise InvalidArgument(f"`usage` is a UsageAccumulator, not {self.usage!r}.")


_NAMES = RunOptions.__optional_keys__
_OPTION_HINTS = {
    **CALL_KEYWORDS,
    "children": "Only `stream`, `stream_resume` and `stream_recover` take it.",
}


def resolve_options(given: RunOptions, *, max_concurrency: int) -> Options:
    for name in given.keys() - _NAMES:
        as_input = f"If it is input, put it in a dict, as in run({{{name!r}: ...}})."
        hint = _OPTION_HINTS.get(name) or f"{suggest(name, _NAMES)} {as_input}"
        raise TypeError(f"Unexpected keyword argument {name!r}. {hint}")
    values: dict[str, Any] = {"max_concurrency": max_concurrency, **given}
    return Options(**values)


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
