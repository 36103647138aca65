"""A thread as a conversation: messages, tool calls, and what each reply cost."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from eventgraph import InvalidArgument, Log
from eventgraph.core.codec.wire import Wire
from eventgraph.debug.browsing.recording import Moment, RecordedReply, Recording
from eventgraph.debug.browsing.values import parts
from eventgraph.debug.text import value_data
from eventgraph.models import ModelCall, model_calls
from eventgraph.strict import Finding, Outcome, Verdict, audit_call
from eventgraph.tui.cursor import (
    ID_CHARS,
    CursorView,
    Place,
    Subagent,
    call_after,
    dispatched_epoch,
    epoch_of_call,
    subagents,
)
from eventgraph.tui.rows import Key, Sheet, ShowRequest, Unfold
from eventgraph.tui.text import (
    BAD,
    FAINT,
    GOOD,
    KEY,
    NAME,
    WAITING,
    Part,
    counted,
    task_name,
    tokens,
)
from eventgraph.tui.views.state import show_arguments, show_stoppage
from eventgraph.tui.views.work import show_subagent

# A thread as a conversation: messages, tool calls, and what each reply cost.


_MESSAGES_AT_FIRST = 20
_STEPS_PER_MESSAGE = 3  # How far back to look for the call behind a reply.
_ROLES = {"user": GOOD, "assistant": NAME, "tool": WAITING}
_LINES = {"system": 6, "tool": 6}
_LINES_OF_SPEECH = 40
_LINES_OF_THOUGHT = 3


def show_chat(sheet: Sheet, spot: CursorView) -> None:
    recording, shown = spot.recording, sheet.folds.get(("chat",), _MESSAGES_AT_FIRST)
    replies = list(replies_back(recording, spot.position, shown * _STEPS_PER_MESSAGE))
    channel, messages = conversation(spot.moment, spot.selected) or (None, [])
    messages = messages or [reply.message for reply in reversed(replies)]
    delegated = _delegated(spot, replies)
    start = show_earlier(sheet, messages, ("chat",), _MESSAGES_AT_FIRST)
    for index, message in enumerate(messages[start:], start):
        request = ShowRequest(message, messages[index + 1 :].count(message))
        reply = reply_behind(request, replies)
        cost = f"step {reply.step} · {tokens(reply.usage)}" if reply else ""
        key, intent = ("chat", index), request if _role(message) == "assistant" else None
        _show_speech(sheet, message, key, right=cost, intent=intent, channel=channel)
        for number, call in enumerate(_tool_calls(message)):
            if reply and (child := delegated.get((reply.call, str(call.get("id"))))):
                show_subagent(sheet, spot, child, _call_label(call))
                show_arguments(sheet, call.get("arguments", {}), (*key, "call", number))
            else:
                _show_call(sheet, call, (*key, "call", number))
        if reply and (epoch := epoch_of_call(recording, recording.step(reply.step), reply.call)):
            text = f"sent from epoch {epoch}", FAINT
            sheet.add(right=text, key=(*key, "epoch"), intent=request)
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


def show_message(sheet: Sheet, message: Wire, key: Key) -> None:
    """A message in its stored form, or as near to it as a user's own dict comes."""
    _show_speech(sheet, message, key)
    for number, call in enumerate(_tool_calls(message)):
        _show_call(sheet, call, (*key, "call", number))


def _show_speech(sheet: Sheet, message: Wire, key: Key, *, right: str = "", **row: Any) -> None:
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


def _tool_calls(message: Wire) -> list[dict[str, Wire]]:
    calls = _dicts(message.get("tool_calls")) if _role(message) else []
    return [each["function"] if isinstance(each.get("function"), dict) else each for each in calls]


def _call_label(call: dict[str, Wire]) -> Part:
    return f"→ {call.get('name')}", KEY


def _show_call(sheet: Sheet, call: dict[str, Wire], key: Key) -> None:
    sheet.value(_call_label(call), call.get("arguments", {}), key)


def _delegated(spot: CursorView, replies: list[RecordedReply]) -> dict[tuple[int, str], Subagent]:
    """By the position of a model call, and the id of a tool call in its reply.

    Servers reuse ids, so a child belongs to the last reply before it that has its id.
    """
    found, recording = {}, spot.recording
    for number in range(replies[-1].step, spot.step.number + 1) if replies else ():
        for child in subagents(recording, recording.step(number), spot.position):
            id = child.start.call_id
            for reply in (each for each in replies if each.position < child.position):
                if id and any(call.get("id") == id for call in _tool_calls(reply.message)):
                    found[reply.call, id] = child
                    break
    return found


def _streams(sheet: Sheet, spot: CursorView) -> None:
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


# The exact request behind a model's reply, with its receipt if a strict profile sent it.


_REQUEST_MESSAGES_AT_FIRST = 200
_VERDICT_STYLES = {Verdict.VERIFIED: GOOD, Verdict.REDACTED: WAITING}
_OUTCOME_STYLES = {Outcome.SUCCEEDED: GOOD, Outcome.FAILED: BAD}


@dataclass(frozen=True)
class Exchange:
    call: ModelCall
    finding: Finding | None
    """What an audit says of the call, if it has a receipt."""


def read_exchange(log: Log, cursor: Place, wanted: ShowRequest | None) -> Exchange:
    recording = Recording(log, cursor.thread)
    call = _find_call(recording, cursor, wanted)
    has_receipt = epoch_of_call(recording, recording.step_at(call.position), call.position)
    return Exchange(call, audit_call(log, cursor.thread, call.position) if has_receipt else None)


def _find_call(recording: Recording, cursor: Place, wanted: ShowRequest | None) -> ModelCall:
    """The call that gave a reply or, with none named, the last call up to the cursor."""
    log = recording.log
    if wanted is None:  # A call of this step may have no reply.
        entry = recording.entry(cursor.position)
        last = (dispatched_epoch(entry.event) and call_after(recording, entry)) or cursor.position
        calls = model_calls(log, cursor.thread, after=recording.step_at(cursor.position).first - 1)
        if begun := list(takewhile(lambda call: call.position <= last, calls)):
            return begun[-1]
    replies = replies_back(recording, cursor.position, None)
    if reply := reply_behind(wanted, replies) if wanted else next(replies, None):
        return next(model_calls(log, cursor.thread, after=reply.call - 1))
    what = "gave this message" if wanted else "was made up to the cursor"
    raise InvalidArgument(f"No recorded model call {what}.")


def show_exchange(sheet: Sheet, exchange: Exchange) -> None:
    call, finding = exchange.call, exchange.finding
    if finding:
        _show_finding(sheet, finding)
    request = finding.request if finding and finding.request else call.request
    data = value_data(request)
    title = f"Request to {request.model}" if request.model else "Request"
    extent = f"{counted(len(request.messages), 'message')}, {counted(len(request.tools), 'tool')}"
    sheet.heading(title, right=(extent, FAINT), value=data)
    settings = {k: v for k, v in value_data(request.settings).items() if v is not None}
    for name, value in {**settings, "schema": request.schema}.items():
        if value is not None:
            sheet.value((name, NAME), value, ("setting", name))
    for tool in request.tools:
        spec = {"description": tool.description, "parameters": tool.parameters}
        sheet.value((f"tool {tool.name}", NAME), spec, ("tool", tool.name), open_levels=0)
    messages = [message for _, message in parts(data["messages"])]
    start = show_earlier(sheet, messages, ("messages",), _REQUEST_MESSAGES_AT_FIRST)
    for index, message in enumerate(messages[start:], start):
        show_message(sheet, message, ("messages", index))
    if reply := call.reply:
        cost = f"stop: {reply.stop_reason} · {tokens(reply.usage)}"
        sheet.heading("Reply", right=(cost, FAINT), value=value_data(reply))
        show_message(sheet, value_data(reply.message), ("reply",))
    elif call.partial:
        show_message(sheet, value_data(call.partial), ("reply",))
    if call.error:
        sheet.heading("The call failed")
        sheet.fault(call.error, ("error",))


def _show_finding(sheet: Sheet, finding: Finding) -> None:
    def fact(name: str, text: str, value: Wire, style: str = "") -> None:
        sheet.add((f"{name:<10}", NAME), (text, style), indent=2, key=("fact", name), value=value)

    receipt, epoch, style = (
        finding.receipt,
        finding.epoch,
        _VERDICT_STYLES.get(finding.verdict, BAD),
    )
    verdict = finding.verdict.upper() if style == BAD else finding.verdict.value
    sheet.heading("Receipt: ", (verdict, style), value=value_data(receipt))
    if finding.problem:
        sheet.note(finding.problem, style, indent=2)
    if receipt:
        outcome = receipt.outcome.replace("_", " ") + f": {receipt.error}" * bool(receipt.error)
        fact("outcome", outcome, outcome, _OUTCOME_STYLES.get(receipt.outcome, WAITING))
        fact("provider", receipt.provider, receipt.provider)
        fact("request", receipt.request_digest[:ID_CHARS], receipt.request_digest)
        fact("epoch", f"{receipt.epoch[:ID_CHARS]} of {receipt.owner}", receipt.epoch)
    if epoch:
        records = f"{counted(epoch.end - epoch.start, 'record')} from number {epoch.start:,}"
        fact("feed", f"{epoch.feed}: {records}", value_data(epoch))
        if epoch.artifacts:
            listed = ", ".join(f"{each.name} ({each.kind})" for each in epoch.artifacts)
            fact("artifacts", listed, value_data(epoch.artifacts))
        if epoch.extends:
            fact("extends", epoch.extends[:ID_CHARS], epoch.extends)
    if finding.request is None:
        sheet.gap()
        sheet.note("What was sent cannot be rebuilt. This is only what the graph presented:", style)
