"""The Chat tab: a thread's messages and tool calls, and what each reply cost."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Any

from msgspec import UNSET

from eventgraph.core.codec.wire import Wire
from eventgraph.core.events import Usage, task_name
from eventgraph.core.large import readable
from eventgraph.debug.browsing.recording import Moment, Recording
from eventgraph.debug.browsing.steps import CallRecord, RecordedReply, StepRecord
from eventgraph.debug.browsing.values import parts
from eventgraph.debug.costs import dollars, event_cost
from eventgraph.debug.steps import conversation_of, reply_of
from eventgraph.debug.text import counted, names
from eventgraph.log.workflows import WorkflowStep
from eventgraph.tui.cursor import CursorView, Subagent, epoch_of_call, subagents
from eventgraph.tui.rows import Key, RowSheet, ShowRequest, Unfold
from eventgraph.tui.text import BAD, FAINT, GOOD, KEY, NAME, WAITING, Part, tokens
from eventgraph.tui.views.state import show_arguments, show_stoppage
from eventgraph.tui.views.subagents import show_subagent

_MESSAGES_AT_FIRST = 20
_STEPS_PER_MESSAGE = 3  # How far back to look for the call behind a reply.
_ROLES = {"user": GOOD, "assistant": NAME, "tool": WAITING}
_LINES = {"system": 6, "tool": 6}
_LINES_OF_SPEECH = 40
_LINES_OF_THOUGHT = 3


def show_chat(sheet: RowSheet, cursor: CursorView) -> None:
    recording, shown = cursor.recording, sheet.folds.get(("chat",), _MESSAGES_AT_FIRST)
    replies = list(replies_back(recording, cursor.position, shown * _STEPS_PER_MESSAGE))
    channel, messages = conversation(cursor.moment, cursor.selected and cursor.channel) or (
        None,
        [],
    )
    if calls := list(islice(_model_calls_back(recording, cursor.position), shown + 1)):
        channel, messages = None, conversation_of(reversed(calls), cursor.position)
        messages[-shown:] = map(readable, messages[-shown:])
    messages = messages or [reply.message for reply in reversed(replies)]
    delegated = {} if calls else _subagents_by_call(cursor, replies)
    start = show_earlier(sheet, messages, ("chat",), _MESSAGES_AT_FIRST)
    aside = [] if calls else _steps_aside(cursor, replies, messages, start)
    gists = list(map(_gist, messages[start:]))
    for index, message in enumerate(messages[start:], start):
        request = ShowRequest(message, gists[index - start + 1 :].count(gists[index - start]))
        reply = reply_behind(request, replies)
        while reply and aside and aside[0][0].number <= reply.step:
            _show_aside(sheet, cursor, *aside.pop(0))
        if index == len(messages) - 1 and not reply and _role(message) == "assistant":
            while aside:  # They led to this answer, which a node has put together.
                _show_aside(sheet, cursor, *aside.pop(0))
        cost = f"step {reply.step} · {_spent(recording, reply)}" if reply else ""
        key, intent = ("chat", index), request if _role(message) == "assistant" else None
        _show_speech(sheet, message, key, right=cost, intent=intent, path=channel)
        for number, call in enumerate(_tool_calls(message)):
            if reply and (child := delegated.get((reply.call, str(call.get("id"))))):
                show_subagent(sheet, cursor, child, _call_label(call))
                show_arguments(sheet, call.get("arguments", {}), (*key, "call", number))
            else:
                _show_call(sheet, call, (*key, "call", number))
        if reply and (epoch := epoch_of_call(recording, recording.step(reply.step), reply.call)):
            text = f"sent from epoch {epoch}", FAINT
            sheet.add(right=text, key=(*key, "epoch"), intent=request)
    for step, said in aside:
        _show_aside(sheet, cursor, step, said)
    show_streams(sheet, cursor)
    if not sheet.rows:
        sheet.note("No conversation here. Messages and model replies appear in this pane.")
    show_stoppage(sheet, cursor)
    sheet.add(key=("chat", "end", cursor.position), current=True)


def _steps_aside(
    cursor: CursorView, replies: list[RecordedReply], messages: list[Wire], start: int
) -> list[tuple[StepRecord, list[RecordedReply]]]:
    """The replies that the conversation lacks, such as a subgraph's, by step and oldest first."""
    recent = [each for each in messages[max(start - len(replies), 0) :] if _role(each)]
    texts, gists = [each.get("content") for each in recent], list(map(_gist, recent))
    lacking = (
        reply
        for reply in reversed(replies)
        if _gist(reply.message) not in gists
        and (reply.message.get("content") or UNSET) not in texts
    )
    by_step = groupby(lacking, lambda reply: reply.step)
    return [(cursor.recording.step(number), list(said)) for number, said in by_step]


def _show_aside(
    sheet: RowSheet, cursor: CursorView, step: StepRecord, replies: list[RecordedReply]
) -> None:
    """One line with the tools that the step called, which unfolds. A lone reply is open."""
    inner = [task for task in step.tasks if len(task.path) > 1]
    tools = [c for t in inner for c in t.calls if c.kind == "tool" and c.first <= cursor.position]
    key = "chat", "aside", step.number
    is_open = sheet.folds.get(key, len(replies) == 1 and not tools)
    sheet.heading(
        ("▾ " if is_open else "▸ ", FAINT),
        (names(task.path[0][0] for task in step.tasks if len(task.path) == 1), NAME),
        (f" → {names(call.name for call in tools)}" if tools else "", KEY),
        right=(f"step {step.number} · {counted(len(replies), 'reply', 'replies')}", FAINT),
        key=key,
        intent=Unfold(key, int(not is_open)),
    )
    said = [(reply.call, reply.message) for reply in replies]
    said += [(call.first, _as_message(call)) for call in tools]
    for position, message in sorted(said, key=lambda pair: pair[0]) if is_open else ():
        show_message(sheet, message, (*key, position), gap=False)


def _as_message(call: CallRecord) -> Wire:
    error = call.tries[-1].error
    result = "" if call.result is UNSET else readable(call.result)
    content = str(error) if error else result
    return {"role": "tool", "name": call.name, "content": content, "is_error": error is not None}


def _spent(recording: Recording, reply: RecordedReply) -> str:
    """A reply's tokens and, if it is known, its cost."""
    entry = recording.entry(reply.position)
    cost = dollars(event_cost(entry.event, entry.time))
    return " · ".join(filter(None, [tokens(reply.usage), cost]))


def conversation(moment: Moment, preferred: str | None = None) -> tuple[str, list[Wire]] | None:
    """The nearest channel that holds messages, and those messages."""
    for scope in filter(None, (moment.inner, moment.top)):
        for name, held in sorted(scope.channels.items(), key=lambda item: item[0] != preferred):
            if isinstance(held.value, list) and held.value and _role(held.value[-1]):
                return name, held.value
    return None


def replies_back(recording: Recording, position: int, steps: int | None) -> Iterator[RecordedReply]:
    """The replies up to `position`, newest first, from no more than so many steps."""
    if recording.is_workflow:
        for call in islice(_model_calls_back(recording, position), steps):
            if message := reply_of(call):
                yield RecordedReply(
                    call.position, call.ended, call.step, message, call.usage or Usage()
                )
        return
    for step in islice(recording.steps_back(recording.step_at(position).number), steps):
        yield from (reply for reply in reversed(step.replies) if reply.call <= position)


def _model_calls_back(recording: Recording, position: int) -> Iterator[WorkflowStep]:
    """A workflow's, up to `position`, newest first."""
    steps = reversed(recording.workflow_steps)
    return (step for step in steps if step.kind == "model" and step.position <= position)


def reply_behind(request: ShowRequest, replies: Iterable[RecordedReply]) -> RecordedReply | None:
    wanted = _gist(request.message)
    alike = (reply for reply in replies if _gist(reply.message) == wanted)
    return next(islice(alike, request.later, None), None)


def _gist(message: Wire) -> Wire:
    """What a reply has in common with its copy in a channel, to which a framework adds fields."""
    if not (role := _role(message)):
        return message
    calls = [(call.get("id"), call.get("name")) for call in _tool_calls(message)]
    return role, message.get("content") or "", calls


def show_earlier(sheet: RowSheet, messages: list[Wire], key: Key, at_first: int) -> int:
    """A row for the messages that are too early to be shown. Returns how many they are."""
    shown = sheet.folds.get(key, at_first)
    if hidden := max(len(messages) - shown, 0):
        text = f"… {counted(hidden, 'earlier message')}"
        sheet.add((text, FAINT), intent=Unfold(key, shown * 3), value=messages)
    return hidden


def show_message(sheet: RowSheet, message: Wire, key: Key, *, gap: bool = True) -> None:
    """A message in its stored form, or as near to it as a user's own dict comes."""
    _show_speech(sheet, message, key, gap=gap)
    for number, call in enumerate(_tool_calls(message)):
        _show_call(sheet, call, (*key, "call", number))


def _show_speech(
    sheet: RowSheet, message: Wire, key: Key, *, right: str = "", gap: bool = True, **row: Any
) -> None:
    """All of a message but its tool calls."""
    role = _role(message)
    if not role:
        sheet.value("", message, key)
        return
    is_error = message.get("is_error") is True
    name = message.get("name")
    title = f"← {name}" if role == "tool" and name else f"{role} {name or ''}".rstrip()
    title += " failed" * is_error + " (cut off)" * (message.get("partial") is True)
    style = BAD if is_error else _ROLES.get(role, FAINT)
    if gap:
        sheet.gap()
    sheet.add((title, f"bold {style}"), right=(right, FAINT), key=key, value=message, **row)
    for index, thought in enumerate(_dicts(message.get("thoughts"))):
        if text := str(thought.get("text", "")):  # One may be only a signature.
            place = *key, "thought", index
            sheet.paragraph(text, place, lines=_LINES_OF_THOUGHT, style=f"italic {FAINT}", indent=2)
    content = message.get("content")
    if isinstance(content, str) and content:
        lines = _LINES.get(role, _LINES_OF_SPEECH)
        row["is_markdown"] = role == "assistant" and key[0] != "messages"  # A request is exact.
        sheet.paragraph(content, (*key, "text"), lines=lines, indent=2, **row)
    elif content:
        sheet.value("", content, (*key, "text"))
    for index, media in enumerate(_dicts(message.get("media"))):
        sheet.value("", media, (*key, "media", index))


def _tool_calls(message: Wire) -> list[dict[str, Wire]]:
    calls = _dicts(message.get("tool_calls")) if _role(message) else []
    return [each["function"] if isinstance(each.get("function"), dict) else each for each in calls]


def _call_label(call: dict[str, Wire]) -> Part:
    return f"→ {call.get('name')}", KEY


def _show_call(sheet: RowSheet, call: dict[str, Wire], key: Key) -> None:
    sheet.value(_call_label(call), call.get("arguments", {}), key)


def _subagents_by_call(
    cursor: CursorView, replies: list[RecordedReply]
) -> dict[tuple[int, str], Subagent]:
    """The subagents, by the position of a model call and the id of a tool call in its reply.

    Servers reuse ids, so a child belongs to the last reply before it that has its id.
    """
    found, recording = {}, cursor.recording
    for number in range(replies[-1].step, cursor.step.number + 1) if replies else ():
        for child in subagents(recording, recording.step(number), cursor.position):
            id = child.start.call_id
            for reply in (each for each in replies if each.position < child.position):
                if id and any(call.get("id") == id for call in _tool_calls(reply.message)):
                    found[reply.call, id] = child
                    break
    return found


def show_streams(sheet: RowSheet, cursor: CursorView) -> None:
    """What the running tasks have said so far."""
    for task in cursor.step.tasks if cursor.is_head else ():
        if task.streamed:
            sheet.heading((task_name(*task.path[-1]), NAME), right=("so far", FAINT))
            text = "".join(task.streamed)[-sheet.width * _LINES_OF_SPEECH :]
            sheet.paragraph(text, ("stream", task.first), lines=2 * _LINES_OF_SPEECH, indent=2)


def _role(message: Wire) -> str:
    role = message.get("role") if isinstance(message, dict) else None
    return role if isinstance(role, str) else ""


def _dicts(value: Wire) -> list[dict[str, Wire]]:
    """The objects in a stored list or tuple."""
    return [item for _, item in parts(value) if isinstance(item, dict)]
