"""The keyword arguments that every running call takes."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypedDict

from msgspec import Struct

from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.core.events import Usage
from eventgraph.core.limits import check_count
from eventgraph.core.rules import Reroute
from eventgraph.engine.effects import TokenBudget
from eventgraph.graph.builder import IN_CALLS

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from eventgraph.engine.children import ChildRun
    from eventgraph.engine.effects import EffectCall


# What a caller holds to steer a run from outside, and to count its tokens.


class RunControl:
    """Stops the runs that it is given to. Callable from any OS thread, or a signal handler.

    A request is permanent, so give the call that continues the thread a new control, or none.
    """

    def __init__(self) -> None:
        self.cancelled = False
        self.safe_point_requested = False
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
        self.safe_point_requested = True
        for wake in self._wakers.copy():
            wake()


class UsageAccumulator:
    """Adds up the model replies of the calls that it is given to, whether or not they fail."""

    def __init__(self) -> None:
        self.usage = Usage()
        self._lock = threading.Lock()

    def add(self, usage: Usage) -> None:
        with self._lock:
            self.usage += usage

    @property
    def input_tokens(self) -> int | None:
        return self.usage.input_tokens

    @property
    def output_tokens(self) -> int | None:
        return self.usage.output_tokens

    @property
    def total_tokens(self) -> int | None:
        return self.usage.total_tokens

    @property
    def cached_tokens(self) -> int | None:
        return self.usage.cached_tokens

    @property
    def reasoning_tokens(self) -> int | None:
        return self.usage.reasoning_tokens

    def __repr__(self) -> str:
        return f"<UsageAccumulator {self.usage!r}>"


# The keyword arguments that every running call takes.


DEFAULT_MAX_CONCURRENCY = 64

Interceptor = Callable[["EffectCall"], AbstractContextManager[object]]
"""Entered around each effect that has no recorded result, before its start is logged."""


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
    interceptors: Sequence[Interceptor]
    _link: "ChildRun | None"
    """Has `ensure` run the child thread that this holds open. For the layer of subagents."""
    _reroute: Reroute | None
    """Has `resume` decide anew, after its `update`, what runs next. For a what-if."""


class Options(Struct):
    max_concurrency: int
    max_steps: int | None = None
    token_budget: int | None = None
    park: bool = False
    control: RunControl | None = None
    usage: UsageAccumulator | None = None
    context: Any = None
    renames: Mapping[str, str] | None = None
    interceptors: Sequence[Interceptor] = ()
    _link: "ChildRun | None" = None
    _reroute: Reroute | None = None
    executor: "Executor | None" = None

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


def resolve(given: RunOptions, *, max_concurrency: int) -> Options:
    for name in given.keys() - _NAMES:
        hint = IN_CALLS.get(name) or suggest(name, (each for each in _NAMES if each[0] != "_"))
        raise TypeError(f"Unexpected keyword argument {name!r}. {hint}")
    values: dict[str, Any] = {"max_concurrency": max_concurrency, **given}
    return Options(**values)
