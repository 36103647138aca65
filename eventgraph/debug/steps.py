"""Steps that `Log.history` does not spell out: a workflow's calls, and one that broke off.

A workflow's are given in words, as JSON data, and as a conversation. Only the beginning of a value
is decoded for a line of text, so a line's cost ignores its size.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import CorruptLog
from eventgraph.core.events import Fault
from eventgraph.core.large import readable
from eventgraph.core.status import BROKEN, Status
from eventgraph.debug.browsing.values import glimpse, parts
from eventgraph.debug.text import clipped, record_data, safe_line, usage_data, value_data
from eventgraph.log.reader import ThreadReader
from eventgraph.log.views import Entry, Step, checkpoint_id, to_time
from eventgraph.log.workflows import WorkflowStep, WorkflowSteps

VALUE_BYTES_MAX = 2**18
"""For a line of text, a larger value is left unread."""

_REQUEST = "model_request"


def title_of(step: WorkflowStep) -> str:
    """Such as "research > search"."""
    return " > ".join([*step.callers, step.name])


def call_text(step: WorkflowStep, chars_max: int = 80) -> str:
    """Such as `search(query="owls", page=2)`. Of a model's request it has the last message."""
    if step.kind == "model":
        given = [speech(message, chars_max) for message in messages_of(step)[-1:]]
    else:
        given = [
            f"{name}=" * isinstance(name, str) + glimpse(value, chars_max)
            for name, value in arguments_of(step)
        ]
    text = clipped(safe_line(", ".join(given)), chars_max)
    is_bare = not given and step.kind in ("input", "sleep", "return")
    return safe_line(step.name) + ("" if is_bare else f"({text})")


def outcome_text(step: WorkflowStep, chars_max: int = 80) -> str:
    """Its result, its error, or how it stands."""
    if step.error:
        return safe_line(f"failed: {step.error}"[: 4 * chars_max])
    if step.status != "completed":
        return step.status.replace("_", " ")
    if step.stored_result is UNSET:
        return ""
    if reply := reply_of(step):
        return speech(reply, chars_max)
    return glimpse(readable(step.stored_result), chars_max)


def arguments_of(step: WorkflowStep) -> Iterator[tuple[int | str, Wire]]:
    """Each argument as it is stored, by its index or its keyword."""
    for group in ("args", "kwargs"):
        yield from parts(readable(_field(step.stored_arguments, group)))


def step_data(step: WorkflowStep) -> dict[str, Any]:
    """As JSON data. Of a model's request it has the last message: `model_calls` has the whole."""
    line = "step", "nodes", "writes", "next_nodes", "checkpoint_id", "time"
    own = "name", "kind", "key", "position", "parent", "status", "tries", "seconds", "supplied"
    data: dict[str, Any] = msgspec.to_builtins({name: getattr(step, name) for name in line + own})
    if step.kind == "model":
        last = next(reversed(messages_of(step)), None)
        data |= {"args": [], "kwargs": {"model": _field(_request(step), "model"), "message": last}}
    else:
        data |= {"args": value_data(step.args), "kwargs": value_data(step.kwargs)}
    error = step.error and {n: getattr(step.error, n) for n in ("type", "message", "traceback")}
    usage = step.usage and usage_data(step.usage)
    return data | {"result": value_data(step.result), "error": error, "usage": usage}


def with_step_numbers(reader: ThreadReader, entries: Iterable[Entry]) -> Iterator[Entry]:
    """The events, with a workflow's own step numbers if it is one. It may grow meanwhile."""
    return _renumbered(reader, entries) if reader.is_workflow() else iter(entries)


def _renumbered(reader: ThreadReader, entries: Iterable[Entry]) -> Iterator[Entry]:
    read, outline = WorkflowSteps(reader.name), reader.outline()
    for entry in entries:
        if entry.position > read.thread.position:
            outline.workflow_steps(read)
        yield replace(entry, step=read.at(entry.position).step) if read.steps else entry


# Model calls


def messages_of(step: WorkflowStep) -> list[Wire]:
    """The messages of a model call's request, as they are stored."""
    return request_messages(step.stored_arguments)


def request_messages(arguments: Wire) -> list[Wire]:
    """The same, from the stored arguments of any model call."""
    request = _field(_field(arguments, "kwargs"), _REQUEST)
    return [message for _, message in parts(_field(request, "messages"))]


def reply_of(step: WorkflowStep) -> Wire:
    """The message that a model call got, as it is stored, or None."""
    return readable(_field(step.stored_result, "message")) if step.kind == "model" else None


def conversation_of(calls: Iterable[WorkflowStep], position: int) -> list[Wire]:
    """What was said in these model calls up to a position: each message once, as it is stored.

    A call that carries an earlier one's messages on adds only its new ones.
    """
    said: list[Wire] = []
    chats: list[list[Wire]] = []
    for call in calls:
        messages = messages_of(call)
        continued = (chat for chat in reversed(chats) if _carries_on(messages, chat))
        earlier = next(continued, [])
        reply = reply_of(call) if call.ended <= position else None
        chat = [*messages, reply] if reply else messages
        said += chat[len(earlier) :]
        chats = [*(each for each in chats if each is not earlier), chat]
    return said


def _carries_on(messages: list[Wire], chat: list[Wire]) -> bool:
    """A reply is sent back in another form than it came in, so only its role and text count."""
    if not 0 < len(chat) <= len(messages):
        return False
    ends = {0, min(1, len(chat) - 1), max(len(chat) - 2, 0), len(chat) - 1}
    return all(_gist(chat[index]) == _gist(messages[index]) for index in ends)


def _gist(message: Wire) -> tuple[Wire, Wire]:
    return _field(message, "role"), _field(message, "content") or ""


def speech(message: Wire, chars_max: int) -> str:
    """A message's text, or else the tools that it calls."""
    content = readable(_field(message, "content"))
    tools = [str(_field(call, "name")) for _, call in parts(_field(message, "tool_calls"))]
    if tools and not content:
        return safe_line(f"calls {', '.join(tools)}"[:chars_max])
    return glimpse(content or "", chars_max)


def _request(step: WorkflowStep) -> Wire:
    return _field(_field(step.stored_arguments, "kwargs"), _REQUEST)


def _field(stored: Wire, name: str) -> Wire:
    return next((value for key, value in parts(stored) if key == name), None)


# A graph's last step, if it never committed.


class BrokenStep(NamedTuple):
    step: Step
    status: Status
    error: Fault | None

    def data(self) -> dict[str, Any]:
        ending = {"status": self.status, "error": msgspec.to_builtins(self.error)}
        return record_data(self.step) | ending


def broken_step(reader: ThreadReader) -> BrokenStep | None:
    """The step that a graph's thread failed, crashed or was cancelled in, which never committed."""
    try:
        folded, status = reader.outline(VALUE_BYTES_MAX).fold_with_status()
    except CorruptLog:  # What precedes the damage can still be shown.
        return None
    thread = folded.thread
    if status not in BROKEN or thread.is_workflow:
        return None
    begun = [node + "[send]" * (send is not None) for (node, send), _ in thread.top.in_order()]
    place = checkpoint_id(reader.name, thread.position), to_time(folded.time_us)
    step = Step(thread.step + 1, begun or thread.top.next_nodes, [], [], *place)
    return BrokenStep(step, status, thread.released.error if thread.released else None)


def shown_place(reader: ThreadReader, at: int | str | None) -> int | str | None:
    """The place to read for `at`. The number of a broken step stands for the thread's end."""
    is_broken = type(at) is int and (broken := broken_step(reader)) and at == broken.step.step
    return None if is_broken else at
