"""Hooks: the host's say before and after each model call and each tool."""

import asyncio
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextvars import copy_context
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from inspect import iscoroutine
from typing import Literal, get_args

from eventgraph.agents.checks import listed
from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.engine.durable.context import Context
from eventgraph.engine.stepping.outcomes import fault_of
from eventgraph.models.messages import Message, ToolCall
from eventgraph.models.reply import Reply
from eventgraph.models.request import Request
from eventgraph.strict.epochs import ContextEpoch
from eventgraph.strict.errors import HookBlocked

Point = Literal["before_model", "after_model", "before_tool", "after_tool"]

_POINTS: tuple[Point, ...] = get_args(Point)
_NAMESPACE = "strict.hook"


@dataclass(frozen=True)
class Action:
    """What a hook judges. It gets a copy, so it can change nothing."""

    point: Point
    owner: str | None
    """None on an engine that is not attached, where a tool may run but no model is called."""
    thread: str
    node: str
    epoch: ContextEpoch | None = None
    request: Request | None = None
    """With `epoch`, before a model call: exactly what will be sent."""
    reply: Reply | None = None
    call: ToolCall | None = None
    result: Message | None = None


@dataclass(frozen=True)
class Hook:
    """`function`, sync or async, allows with None or True, and refuses with False or a reason.

    One that is not `mandatory` is an observer: whatever it does, the action goes ahead.
    """

    function: Callable[[Action], object]
    _: KW_ONLY
    on: Point | Collection[Point] = _POINTS
    mandatory: bool = True
    timeout: float = 30.0

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InvalidArgument(f"A hook is a function of an Action, not {self.function!r}.")
        timeout = self.timeout
        if not (isinstance(timeout, int | float) and 0 < timeout <= threading.TIMEOUT_MAX):
            raise InvalidArgument(f"A hook's timeout is finite and above 0, not {timeout!r}.")
        object.__setattr__(self, "on", listed("on", self.on))
        if not self.on:
            raise InvalidArgument(f"Hook {self.name!r} would never run. Name its points in `on`.")
        for point in self.on:
            if point not in _POINTS:
                raise InvalidArgument(f"{point!r} is no hook point. {suggest(point, _POINTS)}")

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))


def run_hooks(hooks: Sequence[Hook], ctx: Context, action: Action) -> None:
    """In order. Every objection is logged, and the first from a mandatory hook is raised."""
    for hook in hooks:
        if action.point in hook.on and (objection := _objection(hook, deepcopy(action))):
            facts = {"hook": hook.name, "point": action.point}
            ctx.record(_NAMESPACE, facts | {"mandatory": hook.mandatory, "objection": objection})
            if hook.mandatory:
                message = f"At {action.point}, hook {hook.name!r} {objection}"
                raise HookBlocked(message, owner=action.owner, **facts)


def _objection(hook: Hook, action: Action) -> str | None:
    verdict: Future[object] = Future()

    def ask() -> None:
        try:
            answer = hook.function(action)
            verdict.set_result(asyncio.run(answer) if iscoroutine(answer) else answer)
        except BaseException as error:
            verdict.set_exception(error)

    # A daemon, since a hook that never returns must not keep the process from ending.
    threading.Thread(None, copy_context().run, "eventgraph-hook", [ask], daemon=True).start()
    if not wait([verdict], hook.timeout).done:
        return f"timed out after {hook.timeout:g} s."
    if error := verdict.exception():
        fault = fault_of(error)
        return f"failed with {fault}"
    match answer := verdict.result():
        case None | True:
            return None
        case str(reason) if reason:
            return f"refused: {reason}"
        case False | "":
            return "refused."
    return f"returned {answer!r:.80}, and only None and True allow."
