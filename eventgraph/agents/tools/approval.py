"""Asking a person whether a tool call may run."""

from typing import Any, TypedDict

from eventgraph.agents.tools.results import ToolError
from eventgraph.engine.durable.context import Context
from eventgraph.models.messages import ToolCall


class Rejection(TypedDict):
    reject: str


class Edit(TypedDict):
    arguments: dict[str, Any]


def approved_arguments(ctx: Context, call: ToolCall) -> dict[str, Any]:
    """The arguments to run `call` with. Raises `ToolError` if it is rejected."""
    question = {"tool": call.name, "arguments": call.arguments, "call_id": call.id}
    match ctx.interrupt(question, returns=bool | Rejection | Edit):
        case True:
            return call.arguments
        case {"arguments": dict(edited)}:
            return edited
        case {"reject": reason} if reason:
            raise ToolError(f"The user rejected this call, so it was not run. Reason: {reason}")
    raise ToolError("The user rejected this call, so it was not run.")
