"""Middleware: the one way to have a say in an agent's model calls and tool calls.

    class NoRefundsOnSunday(Middleware):
        async def around_tool(self, step, proceed):
            if step.call.name == "refund" and step.ctx.now().weekday() == 6:
                raise ToolError("Refunds are closed today.")
            return await proceed(step)

A middleware is part of its node. It runs again whenever the task does, and in a replay, and
`proceed` then gives the logged reply or result. So it keeps nothing on `self`, and does through
`step.ctx` whatever must happen once. Approvals, compaction, typed answers, the cutting of huge
results, the guard against repeated calls and a strict profile's tool hooks are all middleware.
"""

import dataclasses
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from eventgraph.agents.conversation import error_result
from eventgraph.agents.tools import Tool, ToolError, bind_call
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.limits import check_kind, listed
from eventgraph.core.showing import bounded
from eventgraph.engine.context import Context
from eventgraph.engine.pool import on_worker
from eventgraph.models.messages import Message, Reply, Settings, ToolCall, ToolSpec
from eventgraph.models.provider import Provider

T = TypeVar("T")
State = Mapping[str, Any]

BY_MIDDLEWARE = "middleware"
"""The `model` of a reply that a middleware gave as text."""


@bounded
@dataclass(frozen=True)
class ModelStep:
    """A model call that is about to be made."""

    ctx: Context
    state: State
    provider: Provider | str
    instructions: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    settings: Settings = field(default_factory=Settings)
    model: str = ""
    """Empty means the provider's."""
    schema: dict[str, Any] | None = None
    purpose: str = "reply"
    """Or "correction" of a typed answer, or "summary" for a compaction."""
    writes: list[tuple[str, Any]] = field(default_factory=list)
    """Append (channel, value) to write it together with the reply."""
    replies: list[Reply] = field(default_factory=list)
    """What models have answered in this run of the node."""

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed, to give to `proceed`."""
        return dataclasses.replace(self, **changes)


class AgentContext(Context):
    """A node's context, which knows whether its coroutines run on an event loop."""

    def __init__(self, ctx: Context, *, is_on_loop: bool) -> None:
        vars(self).update(vars(ctx))
        self.is_on_loop = is_on_loop


def may_suspend(ctx: Context) -> bool:
    return not isinstance(ctx, AgentContext) or ctx.is_on_loop


def without_loop(work: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that never suspends."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("Built-in middleware suspends only on an event loop.")


class ToolContext(AgentContext):
    """The context of a tool call, which also has the state."""

    is_overdue = False
    """Whether the call has outlasted its tool's time-out."""

    def __init__(self, ctx: Context, state: State, *, is_on_loop: bool) -> None:
        super().__init__(ctx, is_on_loop=is_on_loop)
        self.state, self.questions_asked = state, 0
        self.tool_runs: Counter[str] = Counter()
        """By the tool's name. Middleware may ask questions, and may run a call several times."""

    def interrupt(self, question: Any, **options: Any) -> Any:
        self.questions_asked += 1
        return super().interrupt(question, **options)

    @property
    def cancelled(self) -> bool:
        return self.is_overdue or super().cancelled


async def run_blocking(ctx: Context, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that may block: on a worker thread, if the task is on an event loop."""
    if not may_suspend(ctx):
        return function(*arguments)
    return await on_worker(function, *arguments)


@bounded
@dataclass(frozen=True)
class ToolStep:
    """A tool call that is about to be checked, approved and run."""

    ctx: ToolContext
    state: State
    call: ToolCall
    """If it has an `error`, that becomes its result, and the tool does not run."""
    tool: Tool[..., Any] | None
    """None if the model named no tool of the agent's."""
    writes: list[tuple[str, Any]] = field(default_factory=list)
    """Append (channel, value) to write it together with the result."""
    goto: list[str] = field(default_factory=list)
    """Where the tool's `Command` leads, once it has run."""

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed, to give to `proceed`."""
        return dataclasses.replace(self, **changes)

    @cached_property
    def bound(self) -> "BoundCall | ToolError":
        """The call ready to make, or why it cannot be made."""
        if self.call.error or self.tool is None:
            return ToolError(self.call.error or f"Unknown tool {self.call.name!r}.")
        ctx = ToolContext(self.ctx, self.state, is_on_loop=self.ctx.is_on_loop)
        try:
            return BoundCall(self.tool, bind_call(self.tool, self.call.arguments, ctx), ctx)
        except ToolError as refusal:
            return refusal


@dataclass(frozen=True)
class BoundCall:
    tool: Tool[..., Any]
    invoke: Callable[[], Any]
    ctx: ToolContext
    """The tool's own, so that its time-out cancels nothing else."""


AskModel = Callable[[ModelStep], Awaitable[Reply]]
RunTool = Callable[[ToolStep], Awaitable[Message]]


class Middleware:
    """Override either method, or both. Each may call `proceed` once, several times or never."""

    async def around_model(self, step: ModelStep, proceed: AskModel) -> Reply | str:
        """Give the reply. Text stands for a reply that says it."""
        return await proceed(step)

    async def around_tool(self, step: ToolStep, proceed: RunTool) -> Message | str:
        """Give the call's result, as a message or as text. A `ToolError` is an error result."""
        return await proceed(step)


def checked_middleware(middleware: Iterable[Middleware]) -> list[Middleware]:
    given = list(listed("middleware", middleware))
    for each in given:
        check_kind("middleware", each, Middleware, "a list of Middleware objects")
    return given


def wraps_tools(middleware: Middleware) -> bool:
    return type(middleware).around_tool is not Middleware.around_tool


def wraps_models(middleware: Middleware) -> bool:
    return type(middleware).around_model is not Middleware.around_model


def model_chain(middleware: Sequence[Middleware], ask: AskModel) -> AskModel:
    """`ask` within the middleware, of which the first is the outermost."""
    for each in filter(wraps_models, reversed(middleware)):
        ask = partial(_reply_through, each, ask)
    return ask


def tool_chain(middleware: Sequence[Middleware], run: RunTool) -> RunTool:
    """`run` within the middleware, of which the first is the outermost."""
    for each in filter(wraps_tools, reversed(middleware)):
        run = partial(_result_through, each, run)
    return run


async def _reply_through(middleware: Middleware, proceed: AskModel, step: ModelStep) -> Reply:
    reply: object = await middleware.around_model(step, proceed)
    if isinstance(reply, str):
        return Reply(Message("assistant", reply), model=BY_MIDDLEWARE)
    if isinstance(reply, Reply):
        return reply
    raise _wrong_return(middleware, "around_model", reply, "a Reply")


async def _result_through(middleware: Middleware, proceed: RunTool, step: ToolStep) -> Message:
    try:
        result: object = await middleware.around_tool(step, proceed)
    except ToolError as refusal:
        return error_result(step.call, str(refusal))
    if isinstance(result, str):
        return Message("tool", result, tool_call_id=step.call.id, name=step.call.name)
    if isinstance(result, Message) and result.tool_call_id == step.call.id:
        return result
    raise _wrong_return(middleware, "around_tool", result, "this call's result")


def _wrong_return(middleware: Middleware, method: str, value: object, due: str) -> InvalidArgument:
    return InvalidArgument(
        f"{type(middleware).__name__}.{method} returned {value!r:.80}. Return text or {due}, as "
        "in `return await proceed(step)`."
    )
