"""The Call tab: the selected row's input, output, error and tries."""

from itertools import islice

from msgspec import UNSET

from eventgraph.core.events import TOP, Fault, Mailed
from eventgraph.core.large import readable
from eventgraph.debug.browsing.clues import part_shown, values_named_by
from eventgraph.debug.browsing.steps import CallRecord, TaskRecord
from eventgraph.debug.browsing.trace import TraceNode, given_to, tool_call_in
from eventgraph.debug.steps import request_messages, speech
from eventgraph.debug.text import counted, duration
from eventgraph.tui.cursor import CursorView, subagents
from eventgraph.tui.outline import OutlineRow, key_of
from eventgraph.tui.rows import Pick, RowSheet, ShowRequest
from eventgraph.tui.text import BAD, FAINT, NAME, WAITING, line, tokens
from eventgraph.tui.views.chat import show_message, show_streams
from eventgraph.tui.views.state import show_input, show_state, show_stoppage
from eventgraph.tui.views.subagents import show_subagents
from eventgraph.tui.views.trace import LOOKS, change_text, findings_on, node_title, waits_text
from eventgraph.tui.views.workflow import show_workflow_step

_LISTED_MAX = 50
_MEMBERS_MAX = 8
_NAMED_MAX = 3
_RESULT_LINES = 6
_STEPS_TO_A_REPLY = 2


def show_call(sheet: RowSheet, cursor: CursorView, row: OutlineRow) -> None:
    """`cursor` is in the row's own thread, which may be a subagent's."""
    node = row.node
    is_last = node.position == cursor.recording.head
    found = cursor.findings if is_last and cursor.is_head else findings_on(row, cursor.findings)
    for finding in found:
        if node.error and finding.evidence.get("type") == node.error.type:
            continue  # The error itself follows.
        sheet.note(f"! {finding.summary}", f"bold {BAD if finding.kind == 'error' else WAITING}")
    if node.kind == "caller":
        show_state(sheet, cursor)
        return
    if is_last or cursor.is_head:
        show_stoppage(sheet, cursor, with_failure=not node.error)
    if node.waits:
        sheet.note(f"z {waits_text(node.waits)}", WAITING)
    if node.workflow_step:
        show_workflow_step(sheet, cursor, node.workflow_step, node.error)
    else:
        _show_heading(sheet, cursor, node)
        if node.error:
            _show_error(sheet, cursor, node, node.error)
        if node.call and node.task:
            _show_call(sheet, cursor, node.task, node.call)
        elif node.task and not tool_call_in(node.task.question):
            show_input(sheet, cursor, node.task)
        _show_received(sheet, cursor, node)
        _show_tries(sheet, node)
        _show_members(sheet, row)
        if not node.call:
            _show_writes(sheet, cursor, row)
    ours = {child.position for each in node.walk() for child in each.subagents}
    children = subagents(cursor.recording, cursor.step, cursor.position) if ours else []
    show_subagents(sheet, cursor, [each for each in children if each.position in ours])
    if node.outcome == "running":
        show_streams(sheet, cursor)


def _show_heading(sheet: RowSheet, cursor: CursorView, node: TraceNode) -> None:
    took = "" if node.seconds is None else duration(node.seconds)
    if node.kind == "group":
        count = sum(len(each.children) if each.kind == "fan-out" else 1 for each in node.children)
        took = f"{counted(count, 'task')} in {took}"
    usage = node.call.usage if node.call else None
    facts = " · ".join(filter(None, [tokens(usage) if usage else "", took]))
    first, last = node.steps or (cursor.step.number,) * 2
    steps = f"Step {first}" if first == last else f"Steps {first}-{last}"
    _, style, word = LOOKS[node.outcome]
    name = node.name + node.detail * (node.kind == "repeats")
    outcome = "" if node.outcome == "completed" else f" {word}"
    sheet.add(
        (f"{steps}  ", "bold"), (name, f"bold {NAME}"), (outcome, style), right=(facts, FAINT)
    )


def _show_error(sheet: RowSheet, cursor: CursorView, node: TraceNode, error: Fault) -> None:
    sheet.fault(error, ("call", "error"), is_brief=True)
    if node.call or not node.task or node.task.scope != TOP or node.task.path[-1][1] is not None:
        return
    state = {name: held.value for name, held in cursor.moment.top.channels.items()}
    for index, (path, value) in enumerate(values_named_by(error, state)[:_NAMED_MAX]):
        if not index:
            sheet.add(("Values in that line", "bold"), ("  < goes to the last change", FAINT))
        label = line((path, NAME), " =")
        sheet.value(label, value, ("call", "named", path), open_levels=0, path=path)


def _show_call(sheet: RowSheet, cursor: CursorView, task: TaskRecord, call: CallRecord) -> None:
    recording, arguments = cursor.recording, call.arguments
    if arguments is UNSET:
        arguments = recording.arguments_of(task, call)
    if call.kind == "model":
        reply = call.result.get("message") if isinstance(call.result, dict) else None
        intent, messages = (
            ShowRequest(readable(reply)) if reply else None,
            request_messages(arguments),
        )
        if reply:
            show_message(sheet, readable(reply), ("call", "reply"))
        title = f"Request: {counted(len(messages), 'message')}, ending with"
        sheet.heading(title, right=("x shows it whole", FAINT), intent=intent)
        for message in messages[-1:]:
            show_message(sheet, readable(message), ("call", "message"), gap=False)
        return
    for index, (name, value) in enumerate(islice(given_to(arguments, is_tool=True), _LISTED_MAX)):
        if not index:
            sheet.add(("Arguments", "bold"))
        label = f"{name}:" if isinstance(name, str) else ""
        sheet.value((label, FAINT), value, ("call", "argument", name))
    if call.result is not UNSET and not call.tries[-1].error:
        sheet.add(("Result", "bold"))
        result = readable(_whole_result(cursor, call))
        if isinstance(result, str):
            sheet.paragraph(result, ("call", "result"), lines=_RESULT_LINES, indent=2)
        else:
            sheet.value("", result, ("call", "result"))
    if call.kind == "tool":
        _show_next_reply(sheet, cursor, call)


def _whole_result(cursor: CursorView, call: CallRecord) -> object:
    """A step's record has no large values."""
    if cursor.recording.is_outline or not call.slot:
        return call.result
    return getattr(cursor.recording.entry(call.tries[-1].position).event, "result", call.result)


def _show_next_reply(sheet: RowSheet, cursor: CursorView, call: CallRecord) -> None:
    recording, number = cursor.recording, cursor.step.number
    for step in range(number, min(number + _STEPS_TO_A_REPLY, recording.last_step + 1)):
        for reply in recording.step(step).replies:
            if reply.call > call.tries[-1].position:
                _show_cut(sheet, cursor, call.tries[-1].position, reply.call)
                said = speech(reply.message, sheet.width)
                sheet.add(("The model then said  ", "bold"), said, value=reply.message)
                return


def _show_cut(sheet: RowSheet, cursor: CursorView, result: int, request: int) -> None:
    """Why a prompt grew by less than a huge result's size."""
    is_huge = any(each.kind == "tokens" for each in cursor.findings)
    if is_huge and (cut := part_shown(cursor.recording, result, request)):
        sheet.note(f"The model was shown only {cut[0]:,} of its {cut[1]:,} characters.", WAITING)


def _show_received(sheet: RowSheet, cursor: CursorView, node: TraceNode) -> None:
    for position in node.task.received[:_LISTED_MAX] if node.task else ():
        if isinstance(mail := cursor.recording.entry(position).event, Mailed):
            sheet.add(("Received" + f" on {mail.topic}" * bool(mail.topic), "bold"))
            sheet.value("", mail.value, ("call", "mail", position))


def _show_tries(sheet: RowSheet, node: TraceNode) -> None:
    if node.kind not in ("task", "call") or not node.retries:
        return
    for number, each in list(enumerate(node.tries, 1))[-_LISTED_MAX:]:
        _, style, word = LOOKS[each.outcome]
        took = line((word, style), (f" {duration(each.end - each.start)}", FAINT))
        sheet.add((f"{node.name}, try {number}", "bold"), right=took)
        if each.error and each.error is not node.error:
            sheet.fault(each.error, ("try", each.position), indent=2, is_brief=True)


def _show_members(sheet: RowSheet, row: OutlineRow) -> None:
    """The first of the rows inside it. Those of a fan-out are the failed and the slowest."""
    for child in row.node.children[:_MEMBERS_MAX]:
        inner = child.children[:_MEMBERS_MAX] if child.kind == "fan-out" else []
        key = key_of(row.trace, child)
        for each in (child, *inner):
            sign, style, _ = LOOKS[each.outcome]
            sheet.add(
                (f"{sign} ", style),
                node_title(each),
                right=("" if each.seconds is None else duration(each.seconds), FAINT),
                indent=2 * (each is not child),
                key=("member", each.key),
                intent=Pick(key, key_of(row.trace, each)),
            )
    if (more := len(row.node.children) - _MEMBERS_MAX) > 0:
        sheet.note(f"… {more:,} more: Enter on the trace's row lists them all", indent=2)


def _show_writes(sheet: RowSheet, cursor: CursorView, row: OutlineRow) -> None:
    node = row.node
    if node.steps and node.kind != "repeats":
        changes = row.trace.changes(node.steps[0], cursor.appended)[:_LISTED_MAX]
        for index, change in enumerate(changes):
            if not index:
                sheet.add(("Changed", "bold"), right=("d shows it whole", FAINT))
            key, value = ("changed", index), change.after
            sheet.add(change_text(change), indent=2, key=key, value=value, path=change.path)
        if changes:
            return
    for index, write in enumerate(node.task.writes[:_LISTED_MAX] if node.task else ()):
        if not index:
            sheet.add(("Wrote", "bold"))
        sheet.value((write.channel, NAME), readable(write.value), ("call", "write", index))
