"""A thread as a conversation: messages, tool calls, and what each reply cost."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from eventgraph.debug.moments import Moment
from eventgraph.debug.recording import Recording
from eventgraph.debug.steps import RecordedReply
from eventgraph.debug.stored import Wire, parts
from eventgraph.tui.rows import Key, ShowRequest, Unfold
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.spot import Spot
from eventgraph.tui.text import (
    BAD,
    FAINT,
    GOOD,
    KEY,
    NAME,
    WAITING,
    counted,
    line,
    task_name,
    tokens,
)
from eventgraph.tui.views.state import show_stoppage

_MESSAGES_AT_FIRST = 20
_STEPS_PER_MESSAGE = 3  # How far back to look for the call behind a reply.
_ROLES = {"user": GOOD, "assistant": NAME, "tool": WAITING}
_LINES = {"system": 6, "tool": 6}
_LINES_OF_SPEECH = 40
_LINES_OF_THOUGHT = 3


def show_chat(sheet: Sheet, spot: Spot) -> None:
    shown = sheet.folds.get(("chat",), _MESSAGES_AT_FIRST)
    replies = list(replies_back(spot.recording, spot.position, shown * _STEPS_PER_MESSAGE))
    channel, messages = conversation(spot.moment, spot.selected) or (None, [])
    messages = messages or [reply.message for reply in reversed(replies)]
    start = show_earlier(sheet, messages, ("chat",), _MESSAGES_AT_FIRST)
    for index, message in enumerate(messages[start:], start):
        request = ShowRequest(message, messages[index + 1 :].count(message))
        reply = reply_behind(request, replies)
        cost = f"step {reply.step} · {tokens(reply.usage)}" if reply else ""
        intent = request if _role(message) == "assistant" else None
        show_message(sheet, message, ("chat", index), right=cost, intent=intent, channel=channel)
    _streams(sheet, spot)
    if not sheet.rows:
        sheet.note("No conversation here. Messages and model replies appear in this pane.")
    show_stoppage(sheet, spot)
    sheet.add(key=("chat", "end", spot.position), current=True)


def conversation(moment: Moment, preferred: str | None = None) -> tuple[str, list[Wire]] | None:
    """The nearest channel that holds messages, and those messages."""
    for scope in filter(None, (moment.inner, moment.top)):
        for name, held in sorted(scope.channels.items(), key=lambda item: item[0] != preferred):
            if isinstance(held.value, list) and held.value and _role(held.value[-1]):
                return name, held.value
    return None


def replies_back(recording: Recording, position: int, steps: int | None) -> Iterator[RecordedReply]:
    """The replies up to `position`, newest first, from no more than so many steps."""
    for step in islice(recording.steps_back(recording.step_at(position).number), steps):
        yield from (reply for reply in reversed(step.replies) if reply.call <= position)


def reply_behind(request: ShowRequest, replies: Iterable[RecordedReply]) -> RecordedReply | None:
    alike = (reply for reply in replies if reply.message == request.message)
    return next(islice(alike, request.later, None), None)


def show_earlier(sheet: Sheet, messages: list[Wire], key: Key, at_first: int) -> int:
    """A row for the messages that are too early to be shown. Returns how many they are."""
    shown = sheet.folds.get(key, at_first)
    if hidden := max(len(messages) - shown, 0):
        text = f"… {counted(hidden, 'earlier message')}"
        sheet.add((text, FAINT), intent=Unfold(key, shown * 3), value=messages)
    return hidden


def show_message(sheet: Sheet, message: Wire, key: Key, *, right: str = "", **row: Any) -> None:
    """A message in its stored form, or as near to it as a user's own dict comes."""
    role = _role(message)
    if not role:
        sheet.value("", message, key)
        return
    is_error = message.get("is_error") is True
    name = message.get("name")
    title = f"← {name}" if role == "tool" and name else f"{role} {name or ''}".rstrip()
    title += " failed" * is_error + " (cut off)" * (message.get("partial") is True)
    style = BAD if is_error else _ROLES.get(role, FAINT)
    sheet.heading((title, style), right=(right, FAINT), key=key, value=message, **row)
    for index, thought in enumerate(_dicts(message.get("thoughts"))):
        text, place = str(thought.get("text", "")), (*key, "thought", index)
        sheet.paragraph(text, place, lines=_LINES_OF_THOUGHT, style=f"italic {FAINT}", indent=2)
    content = message.get("content")
    if isinstance(content, str) and content:
        lines = _LINES.get(role, _LINES_OF_SPEECH)
        sheet.paragraph(content, (*key, "text"), lines=lines, indent=2, **row)
    elif content:
        sheet.value("", content, (*key, "text"))
    for index, call in enumerate(_dicts(message.get("tool_calls"))):
        call = call["function"] if isinstance(call.get("function"), dict) else call
        label = line((f"→ {call.get('name')}", KEY))
        sheet.value(label, call.get("arguments", {}), (*key, "call", index))


def _streams(sheet: Sheet, spot: Spot) -> None:
    """What the running tasks have said so far."""
    for task in spot.step.tasks if spot.is_head else ():
        if task.streamed:
            sheet.heading((task_name(task.path[-1]), NAME), right=("so far", FAINT))
            text = "".join(task.streamed)[-sheet.width * _LINES_OF_SPEECH :]
            sheet.paragraph(text, ("stream", task.first), lines=2 * _LINES_OF_SPEECH, indent=2)


def _role(message: Wire) -> str:
    role = message.get("role") if isinstance(message, dict) else None
    return role if isinstance(role, str) else ""


def _dicts(value: Wire) -> list[dict[str, Wire]]:
    """The objects in a stored list or tuple."""
    return [item for _, item in parts(value) if isinstance(item, dict)]
