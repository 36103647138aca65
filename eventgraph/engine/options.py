"""The keyword arguments that every running call takes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypedDict

from msgspec import Struct

from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.core.rules import Reroute
from eventgraph.engine.control import RunControl, UsageAccumulator
from eventgraph.engine.durable.budget import TokenBudget
from eventgraph.graph.signposts import IN_CALLS

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from eventgraph.engine.durable.effects import EffectCall
    from eventgraph.engine.durable.link import Link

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
    _link: "Link | None"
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
    _link: "Link | None" = None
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


def check_count(name: str, value: object, *, least: int) -> None:
    if type(value) is not int or value < least:
        raise InvalidArgument(f"`{name}` is an integer of {least} or more, not {value!r}.")
