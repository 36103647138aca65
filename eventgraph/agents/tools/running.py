"""One tool call as a task: checked, approved, then run as an effect."""

import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable, iscoroutine
from typing import Any, NoReturn

from msgspec.structs import replace

from eventgraph.agents.tools.approval import approved_arguments
from eventgraph.agents.tools.definition import Tool
from eventgraph.agents.tools.doubt import may_have_acted
from eventgraph.agents.tools.earlier import Earlier
from eventgraph.agents.tools.jsontypes import to_text
from eventgraph.agents.tools.results import (
    Escalation,
    ToolError,
    cut_short,
    error_result,
    failure,
    result,
)
from eventgraph.core.errors import InDoubt, suggest
from eventgraph.engine.durable.context import Context
from eventgraph.engine.stepping.outcomes import fault_of
from eventgraph.models.blocking import on_worker
from eventgraph.models.messages import Message, ToolCall
from eventgraph.models.provider import Provider
from eventgraph.models.supervisor import Supervisor


def effect_key(call: ToolCall) -> str:
    return f"tool:{call.name}"


def run_call(
    ctx: Context, tools: Mapping[str, Tool[..., Any]], call: ToolCall, provider: Provider
) -> Message | Callable[[], Awaitable[Message]]:
    """The call's one result, or for an async tool a function that gets it.

    A sync tool runs here and not under a coroutine, so that a cancelled run, which cannot stop
    it, can at least save its result. A `provider` that supervises has its say before and after.
    """
    earlier = Earlier.of(ctx, effect_key(call))
    try:
        cleared = _clear(ctx, tools, call, earlier)
    except ToolError as refusal:
        if earlier.arguments is None:
            return error_result(call, str(refusal))
        cleared = _stand_in(call, earlier.arguments, refusal, earlier)
    if not isinstance(provider, Supervisor):
        return partial(cleared.arun, ctx) if cleared.is_async else cleared.run(ctx)
    if cleared.is_async:
        return partial(_arun_supervised, ctx, cleared, provider)
    return _run_supervised(ctx, cleared, provider)


def _run_supervised(ctx: Context, cleared: "_Cleared", supervisor: Supervisor) -> Message:
    supervisor.before_tool(ctx, cleared.approved)
    message = cleared.run(ctx)
    supervisor.after_tool(ctx, cleared.approved, message)
    return message


async def _arun_supervised(ctx: Context, cleared: "_Cleared", supervisor: Supervisor) -> Message:
    await on_worker(supervisor.before_tool, ctx, cleared.approved)
    message = await cleared.arun(ctx)
    await on_worker(supervisor.after_tool, ctx, cleared.approved, message)
    return message


def _clear(
    ctx: Context, tools: Mapping[str, Tool[..., Any]], call: ToolCall, earlier: Earlier
) -> "_Cleared":
    """A person's answer holds, even if the tool would no longer ask for it."""
    if call.error:
        raise ToolError(call.error)
    if call.name not in tools:
        if earlier.asked_approval or earlier.arguments is not None:
            raise ToolError(f"The tool {call.name!r} has been removed, so the call cannot run.")
        raise ToolError(f"Unknown tool {call.name!r}. {suggest(call.name, tools)}")
    tool, arguments = tools[call.name], call.arguments
    invoke = tool._parameters.bind(arguments, ctx)  # Nobody is asked about a call that cannot run.
    if earlier.asked_approval or (tool.approval and not earlier.finished):
        arguments = approved_arguments(ctx, call)
        try:
            invoke = tool._parameters.bind(arguments, ctx)
        except ToolError as error:
            raise ToolError(f"{_edited(arguments)} The call was not run. {error}") from None
    repeatable = tool.repeatable and not earlier.asked_outcome
    return _Cleared(call, arguments, invoke, repeatable, tool._parameters.is_async)


def _stand_in(
    call: ToolCall, arguments: dict[str, Any], refusal: ToolError, earlier: Earlier
) -> "_Cleared":
    """For a call that began and cannot go on. A result that is stored or supplied still counts."""

    def refuse() -> NoReturn:
        raise cut_short(refusal)

    return _Cleared(call, arguments, refuse, repeatable=not earlier.asked_outcome, is_async=False)


@dataclass(frozen=True)
class _Cleared:
    """A call that may run.

    Its errors are caught inside the effect. An effect that raised would run again after a crash,
    though the tool may have done half of its work. Only `InDoubt` is raised, which asks a person.
    """

    call: ToolCall
    arguments: dict[str, Any]
    invoke: Callable[[], Any]
    repeatable: bool
    is_async: bool

    @property
    def approved(self) -> ToolCall:
        return replace(self.call, arguments=self.arguments)

    def run(self, ctx: Context) -> Message:
        key, repeatable = effect_key(self.call), self.repeatable
        return self._result(ctx.effect(key, self._outcome, self.arguments, repeatable=repeatable))

    async def arun(self, ctx: Context) -> Message:
        key, repeatable = effect_key(self.call), self.repeatable
        outcome = await ctx.aeffect(key, self._aoutcome, self.arguments, repeatable=repeatable)
        return self._result(outcome)

    def _outcome(self, _logged_arguments: object) -> Any:
        handled = sys.exception()
        try:
            value = self.invoke()
            if iscoroutine(value):
                value.close()
                raise TypeError("a tool that returns a coroutine must be an `async def`")
            return to_text(value)
        except (Exception, SystemExit) as error:
            return self._failure(error, handled)

    async def _aoutcome(self, _logged_arguments: object) -> Any:
        handled = sys.exception()
        try:
            value = self.invoke()
            return to_text(await value if isawaitable(value) else value)
        except Escalation:
            raise
        except (Exception, SystemExit) as error:
            return self._failure(error, handled)

    def _failure(self, error: Exception | SystemExit, handled: BaseException | None) -> Any:
        """Given an error result, the model would be free to make the call again."""
        if self.repeatable or not may_have_acted(error, handled):
            return failure(error)
        if isinstance(error, InDoubt):
            raise error
        raise InDoubt(str(fault_of(error))) from error

    def _result(self, outcome: Any) -> Message:
        if self.arguments == self.call.arguments:
            return result(self.call, outcome)
        return result(self.call, outcome, f"\n\n({_edited(self.arguments)})")


def _edited(arguments: dict[str, Any]) -> str:
    return f"The user changed the arguments to {to_text(arguments)}."
