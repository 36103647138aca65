"""The State tab: the channels at the cursor, under whatever has stopped the thread there."""

from datetime import datetime
from typing import Any

from eventgraph import Status
from eventgraph.core.codec.wire import Wire
from eventgraph.core.events import TaskFailed, task_name
from eventgraph.core.large import readable
from eventgraph.core.state import is_held
from eventgraph.debug.browsing.clues import Proposal, proposal_of
from eventgraph.debug.browsing.recording import Moment, OpenQuestion, ScopeState
from eventgraph.debug.browsing.steps import TaskRecord
from eventgraph.debug.browsing.trace import tool_call_in
from eventgraph.debug.browsing.values import parts, size
from eventgraph.debug.text import clock, counted, names, time_left, value_data
from eventgraph.log.views import run_id
from eventgraph.tui.cursor import CursorView
from eventgraph.tui.rows import Answer, Cancel, Key, RowSheet
from eventgraph.tui.text import (
    BAD,
    FAINT,
    KEY,
    NAME,
    STRONG,
    WAITING,
    column,
    line,
    tokens,
)
from eventgraph.tui.views.files import show_file_diffs
from eventgraph.tui.views.subagents import show_subagents

_LISTED_MAX = 50
_SENDS_MAX = 5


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
    if cursor.is_head and (metadata := cursor.recording.info.metadata):
        sheet.value(("metadata", FAINT), value_data(metadata), ("metadata",))
    if moment.usage.total_tokens:
        sheet.add(("tokens this run: ", FAINT), tokens(moment.usage))


def show_stoppage(sheet: RowSheet, cursor: CursorView, *, with_failure: bool = True) -> None:
    """The failure, the sleeps or the open questions, and what waits for the thread in turn."""
    if with_failure:
        _show_failure(sheet, cursor)
    status = (
        cursor.recording.info.status if cursor.is_head and not cursor.recording.damage else None
    )
    if status is Status.SUBMITTED:
        sheet.heading(("Submitted", NAME))
        sheet.note("It waits for a worker: eventgraph worker GRAPH")
    if status is Status.CRASHED:
        sheet.heading(("✗ Crashed", BAD))
        sheet.note("Its process is gone. What it had saved is kept, so it can be recovered.")
    if status is Status.RUNNING and cursor.moment.is_cancelling:
        sheet.note("It has been cancelled, and has yet to stop.", WAITING)
    for sleep in cursor.moment.sleeps[:_LISTED_MAX]:
        sheet.heading((f"z {asker(sleep)}", WAITING))
        if sleep.topic is not None:
            sheet.note(
                "Waits for mail" + f" on {sleep.topic}" * bool(sleep.topic), WAITING, indent=2
            )
        what = "Sleeps until" if sleep.topic is None else "Times out at"
        show_deadline(sheet, what, sleep.deadline, is_now=cursor.is_head)
    for question in cursor.moment.questions[:_LISTED_MAX]:
        is_open = cursor.is_head and not cursor.moment.runner
        answer = Answer(cursor.recording.thread, question.id) if is_open else None
        sheet.heading((f"? {asker(question)}", WAITING), right=(question.id, FAINT), intent=answer)
        proposal = proposal_of(cursor.recording, cursor.position, question.value)
        show_question(sheet, question.value, ("question", question.id), proposal)
        show_deadline(sheet, "Times out at", question.deadline, is_now=cursor.is_head)
    _show_backlog(sheet, cursor.moment)


def _show_backlog(sheet: RowSheet, moment: Moment) -> None:
    """Unread mail and queued runs, oldest first."""
    for topic, total, oldest in moment.unread[:_LISTED_MAX]:
        sheet.heading((counted(total, "unread message") + f" on {topic}" * bool(topic), WAITING))
        for position, value in oldest.items():
            sheet.value((f"#{position}", FAINT), readable(value), ("mail", position), open_levels=0)
    if moment.queued:
        sheet.heading((counted(len(moment.queued), "queued run"), WAITING))
    for position, run in moment.queued[:_LISTED_MAX]:
        given = {write.channel: readable(write.value) for write in run.writes}
        label = line((run_id(position), NAME), (" steers" * run.steers, FAINT))
        cancel = Cancel(run_id(position))
        sheet.value(label, given, ("queued", position), open_levels=0, intent=cancel)


def _show_failure(sheet: RowSheet, cursor: CursorView) -> None:
    """That of the cursor's event, or else the one that ended the run. A Send has its input."""
    event, released = cursor.entry.event, cursor.moment.released
    failed = [task for task in cursor.step.tasks if task.tries and task.tries[-1].error]
    if isinstance(event, TaskFailed):
        title, error = f"Failed in {task_name(event.node, event.send)}", event.error
        failed = [task for task in failed if task.tries[-1].position == cursor.position]
    elif released and released.error:
        where = f" in {released.node}" if released.node else ""
        title, error = f"{released.status.capitalize()}{where}", released.error
        failed = [task for task in failed if task.tries[-1].outcome == "failed"]
    else:
        return
    sheet.heading((f"✗ {title}", BAD))
    sheet.fault(error, ("failure",), is_brief=True)
    sends = [task for task in failed if task.path[-1][1] is not None]
    for task in sends[:_SENDS_MAX]:
        show_input(sheet, cursor, task)
    if len(sends) > _SENDS_MAX:
        sheet.note(f"… {len(sends) - _SENDS_MAX:,} more failed")


def show_input(sheet: RowSheet, cursor: CursorView, task: TaskRecord) -> None:
    if given := cursor.recording.input_of(task):
        sheet.add((f"Input of {task_name(*task.path[-1])}", STRONG))
    for channel, value in given.items():
        sheet.value((f"{channel}:", FAINT), value, ("input", task.first, channel))


def show_deadline(
    sheet: RowSheet, what: str, deadline: datetime | None, *, is_now: bool = True
) -> None:
    if deadline:
        left = f" ({time_left(deadline)})" * is_now
        sheet.note(f"{what} {clock(deadline)}{left}", WAITING, indent=2)


def show_question(sheet: RowSheet, question: Wire, key: Key, proposal: Proposal = None) -> None:
    """`proposal` is what an edit that waits for approval would do."""
    if call := tool_call_in(question):
        tool, arguments = call
        sheet.add((f"→ {tool}", KEY), indent=2, key=key, value=question)
        if isinstance(proposal, str):
            sheet.note(proposal, WAITING, indent=2)
        elif proposal:
            show_file_diffs(sheet, [proposal])
        show_arguments(sheet, arguments, key)
    elif isinstance(question, str):
        sheet.paragraph(question, key, lines=_LISTED_MAX, indent=2)
    elif isinstance(question, dict) and 0 < size(question) <= _LISTED_MAX:
        for name, part in parts(question):
            sheet.value((f"{name}:", FAINT), part, (*key, name))
    else:
        sheet.value("", question, key)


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
        by = (f"by {task_name(*task) if task else 'the caller'}", FAINT)
        sheet.value((channel, NAME), value, (*key, "pending", index), right=by, path=channel)
    if len(scope.pending) > _LISTED_MAX:
        sheet.note(f"… {len(scope.pending) - _LISTED_MAX:,} more", indent=2)


def asker(question: OpenQuestion) -> str:
    path = " > ".join(question.path) + f" ↳ {question.agent}" * bool(question.agent)
    if question.kind != "effect":
        return path
    return f"{path}: effect {'held' if is_held(question.value) else 'in doubt'}"


def hosts_name(cursor: CursorView) -> str:
    return " > ".join(task_name(*host) for host in cursor.hosts)


def _show_channels(sheet: RowSheet, scope: ScopeState, key: Key, *, blamable: bool) -> None:
    labels = column(scope.channels, sheet.width // 3)
    for label, (name, held) in zip(labels, scope.channels.items(), strict=True):
        label = label.stylize(f"bold {NAME}" if held.version else FAINT)
        version = (f"v{held.version}", FAINT)
        row: dict[str, Any] = {"path": name} if blamable else {}
        sheet.value(label, held.value, (*key, name), right=version, **row)
    if not scope.channels:
        sheet.note("This graph has no channels.")
    show_pending(sheet, scope, key)
