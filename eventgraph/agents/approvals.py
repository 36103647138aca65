"""Asking a person before a tool runs.

A call is put to a person if its tool says so, unless they have approved that tool for the rest of
the thread. It is also put to them, whatever the tool says, if it might repeat a lost call: one
that may have taken effect, though the model was given an error for it.
"""

import logging
from hashlib import sha256
from typing import Any, Literal, TypedDict

from msgspec.structs import replace

from eventgraph.agents.middleware import Middleware, RunTool, ToolStep
from eventgraph.agents.notes import change_note, logged_finding, read_note
from eventgraph.agents.schemas import to_text
from eventgraph.agents.tool_calls import EarlierAttempts, lost_note, might_repeat
from eventgraph.agents.tools import Tool, ToolError, needs_approval
from eventgraph.models.messages import Message

_logger = logging.getLogger("eventgraph.agents")

_MIGHT_REPEAT = "An earlier call like this one was lost, and may have taken effect."


# A stored question holds the names of these two classes.
class Rejection(TypedDict):
    reject: str


class Edit(TypedDict):
    arguments: dict[str, Any]


class Approvals(Middleware):
    """A person's answer holds, even if the tool would no longer ask for it."""

    async def around_tool(self, step: ToolStep, proceed: RunTool) -> Message:
        if isinstance(bound := step.bound, ToolError):
            return await proceed(step)  # Nobody is asked about a call that cannot run.
        earlier = EarlierAttempts.of(step)
        is_repeat = not earlier.began and might_repeat(step)
        reason = await logged_finding(step.ctx, "lost call", _MIGHT_REPEAT if is_repeat else "")
        if not (reason or earlier.asked_approval or await _must_ask(step, bound.tool, earlier)):
            return await proceed(step)
        match _ask(step, reason):
            case "always":
                change_note(step.ctx, _approval_note(bound.tool), lambda _: "always")
                if reason and not earlier.began:
                    change_note(step.ctx, lost_note(step.call), lambda _: "")
                return await proceed(step)
            case True:
                return await proceed(step)
            case {"arguments": dict(arguments)}:
                return await _run_edited(step, arguments, proceed)
            case {"reject": why} if why:
                error = f"The user rejected this call, so it was not run. Reason: {why}"
            case _:
                error = "The user rejected this call, so it was not run."
        return await proceed(step.replace(call=replace(step.call, error=error)))


async def _must_ask(step: ToolStep, tool: Tool[..., Any], earlier: EarlierAttempts) -> bool:
    if earlier.finished:
        return False
    try:
        if not needs_approval(tool, step.call.arguments):
            return False
    except Exception:
        _logger.exception("The approval rule of tool %r raised, so it counts as true.", tool.name)
    standing = read_note(step.ctx, _approval_note(tool))
    return not await logged_finding(step.ctx, "approval", standing)


def _approval_note(tool: Tool[..., Any]) -> str:
    """Another agent of the thread may have a different tool by the same name."""
    described = ascii([tool.spec.description, tool.spec.parameters])
    return f"approved:{tool.name}:{sha256(described.encode()).hexdigest()[:16]}"


def _ask(step: ToolStep, reason: str) -> Any:
    call = step.call
    question = {"tool": call.name, "arguments": call.arguments, "call_id": call.id}
    if reason:
        question["reason"] = reason
    return step.ctx.interrupt(question, returns=bool | Rejection | Edit | Literal["always"])


async def _run_edited(step: ToolStep, arguments: dict[str, Any], proceed: RunTool) -> Message:
    if arguments == step.call.arguments:
        return await proceed(step.replace(call=replace(step.call, arguments=arguments)))
    told = f"The user changed the arguments to {to_text(arguments)}."
    edited = step.replace(call=replace(step.call, arguments=arguments))
    if isinstance(edited.bound, ToolError):
        error = f"{told} The call was not run. {edited.bound}"
        return await proceed(step.replace(call=replace(step.call, error=error)))
    result = await proceed(edited)
    return replace(result, content=f"{result.content}\n\n({told})")
