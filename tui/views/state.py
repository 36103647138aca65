"""The State tab: the channels at the cursor, under whatever has stopped the thread there."""

from datetime import datetime

from eventgraph import Status
from eventgraph.core.codec.wire import Wire
from eventgraph.core.state import is_held
from eventgraph.debug.browsing.recording import OpenQuestion, ScopeState
from eventgraph.debug.browsing.values import parts, size
from eventgraph.debug.text import clock, names, time_left
from eventgraph.tui.cursor import CursorView
from eventgraph.tui.rows import Answer, Key, RowSheet
from eventgraph.tui.text import BAD, FAINT, KEY, NAME, WAITING, column, task_name, tokens
from eventgraph.tui.views.work import show_subagents

_LISTED_MAX = 50


def show_state(sheet: RowSheet, cursor: CursorView) -> None:
    moment = cursor.moment
    show_stoppage(sheet, cursor)
    show_subagents(sheet, cursor, cursor.subagents)
    if moment.inner:
        sheet.heading(f"Inside {hosts_name(cursor)}", right=(f"step {moment.inner.step}", FAINT))
        _show_channels(sheet, moment.inner, ("inner",), blamable=False)
        sheet.heading("The thread's own state")
    sheet.gap()
    _show_channels(sheet, moment.top, ("state",), blamable=True)
    sheet.gap()
    if moment.top.ready:
        sheet.add(("next: ", FAINT), names(moment.top.ready))
    if moment.usage.total_tokens:
        sheet.add(("tokens this run: ", FAINT), tokens(moment.usage))


def show_stoppage(sheet: RowSheet, cursor: CursorView) -> None:
    """The failure, the sleeps or the open questions, if the thread stands at any."""
    released = cursor.moment.released
    if released and released.error:
        where = f" in {released.node}" if released.node else ""
        sheet.heading((f"✗ {released.status.capitalize()}{where}", BAD))
        sheet.fault(released.error, ("failure",))
    status = (
        cursor.recording.info.status if cursor.is_head and not cursor.recording.damage else None
    )
    if status is Status.SUBMITTED:
        sheet.heading(("Submitted", NAME))
        sheet.note("It waits for a worker: eventgraph worker GRAPH")
    if status is Status.CRASHED:
        sheet.heading(("✗ Crashed", BAD))
        sheet.note("Its process is gone. What it had saved is kept, so it can be recovered.")
    for sleep in cursor.moment.sleeps[:_LISTED_MAX]:
        sheet.heading((f"z {asker(sleep)}", WAITING))
        show_deadline(sheet, "Sleeps until", sleep.deadline, is_now=cursor.is_head)
    for question in cursor.moment.questions[:_LISTED_MAX]:
        answer = Answer(cursor.recording.thread, question.id) if cursor.is_head else None
        sheet.heading((f"? {asker(question)}", WAITING), right=(question.id, FAINT), intent=answer)
        show_question(sheet, question.value, ("question", question.id))
        show_deadline(sheet, "Times out at", question.deadline, is_now=cursor.is_head)


def show_deadline(
    sheet: RowSheet, what: str, deadline: datetime | None, *, is_now: bool = True
) -> None:
    if deadline:
        left = f" ({time_left(deadline)})" * is_now
        sheet.note(f"{what} {clock(deadline)}{left}", WAITING, indent=2)


def show_question(sheet: RowSheet, question: Wire, key: Key) -> None:
    if call := tool_call_in(question):
        tool, arguments = call
        sheet.add((f"→ {tool}", KEY), indent=2, key=key, value=question)
        show_arguments(sheet, arguments, key)
    elif isinstance(question, str):
        sheet.paragraph(question, key, lines=_LISTED_MAX, indent=2)
    elif isinstance(question, dict) and 0 < size(question) <= _LISTED_MAX:
        for name, part in parts(question):
            sheet.value((f"{name}:", FAINT), part, (*key, name))
    else:
        sheet.value("", question, key)


def tool_call_in(question: Wire) -> tuple[str, Wire] | None:
    """The name and the arguments, if the question is an agent's request to approve a call."""
    match question:
        case {"tool": str(name), "arguments": dict(arguments), "call_id": _} if len(question) == 3:
            return name, arguments
    return None


def show_arguments(sheet: RowSheet, arguments: Wire, key: Key) -> None:
    if isinstance(arguments, dict) and size(arguments) <= _LISTED_MAX:
        for name, part in parts(arguments):
            sheet.value((f"{name}:", FAINT), part, (*key, name), indent=2)
    else:
        sheet.value("", arguments, (*key, "arguments"), indent=2)


def show_pending(sheet: RowSheet, scope: ScopeState, key: Key) -> None:
    if scope.pending:
        sheet.heading(("Pending", WAITING), right=("until the step commits", FAINT))
    for index, (task, channel, value) in enumerate(scope.pending[:_LISTED_MAX]):
        by = (f"by {task_name(task)}", FAINT)
        sheet.value((channel, NAME), value, (*key, "pending", index), right=by, channel=channel)
    if len(scope.pending) > _LISTED_MAX:
        sheet.note(f"… {len(scope.pending) - _LISTED_MAX:,} more", indent=2)


def asker(question: OpenQuestion) -> str:
    path = " > ".join(question.path) + f" ↳ {question.agent}" * bool(question.agent)
    if question.kind != "effect":
        return path
    return f"{path}: effect {'held' if is_held(question.value) else 'in doubt'}"


def hosts_name(cursor: CursorView) -> str:
    return " > ".join(map(task_name, cursor.hosts))


def _show_channels(sheet: RowSheet, scope: ScopeState, key: Key, *, blamable: bool) -> None:
    labels = column(scope.channels, sheet.width // 3)
    for label, (name, held) in zip(labels, scope.channels.items(), strict=True):
        label = label.stylize(f"bold {NAME}" if held.version else FAINT)
        version = (f"v{held.version}", FAINT)
        channel = name if blamable else None
        sheet.value(label, held.value, (*key, name), right=version, channel=channel)
    if not scope.channels:
        sheet.note("This graph has no channels.")
    show_pending(sheet, scope, key)
