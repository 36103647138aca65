"""What a tool call comes to: an outcome for the log, and from that a message for the model."""

from typing import Any

from eventgraph.agents.tools.jsontypes import to_text
from eventgraph.core.errors import EventgraphError
from eventgraph.engine.stepping.outcomes import fault_of
from eventgraph.models.messages import Message, ToolCall


class ToolError(EventgraphError):
    """Raise it in a tool to give the model just this message as an error result, never in doubt."""


class Escalation(EventgraphError):
    """An async tool's error that fails the run, in place of going to the model."""

    retryable = True


def cut_short(refusal: ToolError) -> ToolError:
    """The refusal of a call that had begun, which must not read as if nothing was done."""
    return ToolError(f"{refusal} An earlier attempt had begun, and may have taken effect.")


def failure(error: Exception | SystemExit) -> dict[str, str]:
    """The outcome of a tool that raised. That of one that returned is its text."""
    fault = fault_of(error)
    if isinstance(error, ToolError):
        return {"error": fault.message}
    return {"error": str(fault), "traceback": fault.traceback}


def result(call: ToolCall, outcome: Any, note: str = "") -> Message:
    """The message for an outcome, which is any value where a person settled a call in doubt."""
    match outcome:
        case {"error": str(text), **rest} if text and rest.keys() <= {"traceback"}:
            return error_result(call, text + note)
    return Message("tool", to_text(outcome) + note, tool_call_id=call.id, name=call.name)


def error_result(call: ToolCall, text: str) -> Message:
    # Chat Completions has no error flag, so the text says it too.
    return Message("tool", f"Error: {text}", tool_call_id=call.id, name=call.name, is_error=True)
