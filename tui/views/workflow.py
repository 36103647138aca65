"""One step of a workflow: its arguments, its outcome, and the steps that it called."""

from itertools import islice

from msgspec import UNSET

from eventgraph.core.events import Fault
from eventgraph.core.large import readable
from eventgraph.debug.steps import (
    arguments_of,
    call_text,
    messages_of,
    outcome_text,
    reply_of,
    title_of,
)
from eventgraph.debug.text import clock, duration
from eventgraph.log.workflows import WorkflowStep
from eventgraph.tui.cursor import CursorView
from eventgraph.tui.rows import RowSheet, ShowRequest, Travel
from eventgraph.tui.text import BAD, FAINT, NAME, STRONG, WAITING, Part, tokens

_LISTED_MAX = 50


def _took(call: WorkflowStep) -> Part:
    if call.seconds is not None:
        return f"{duration(call.seconds):>5}", FAINT
    return (
        "" if call.status == "completed" else (outcome_text(call), BAD if call.error else WAITING)
    )


def show_workflow_step(
    sheet: RowSheet, cursor: CursorView, call: WorkflowStep, error: Fault | None = None
) -> None:
    """`error` is that of a tool, whose step completes whatever it raises."""
    sheet.heading(f"Step {call.step}  ", (title_of(call), NAME), right=_took(call))
    facts = (
        clock(call.time),
        f"try {call.tries}" * (call.tries > 1),
        tokens(call.usage) if call.usage else "",
        "not run: its result was supplied" * call.supplied,
    )
    sheet.note(" · ".join(filter(None, facts)))
    if error := error or call.error:
        sheet.fault(error, ("call", "error"), is_brief=True)
    _show_arguments(sheet, call)
    if not error and call.stored_result is not UNSET:
        sheet.add(("Answer" if call.kind == "question" else "Result", STRONG))
        sheet.value("", reply_of(call) or readable(call.stored_result), ("call", "result"))
    steps = cursor.recording.workflow_steps
    later = steps[call.step + 1 : cursor.recording.step_at(call.last).number + 1]
    inner = (each for each in (later if call.ended else steps) if each.parent == call.step)
    for index, each in enumerate(islice(inner, _LISTED_MAX)):
        if not index:
            sheet.add(("It called", STRONG))
        text, key = call_text(each, sheet.width), ("call", "inner", index)
        sheet.add(text, indent=2, right=_took(each), key=key, intent=Travel(each.position))


def _show_arguments(sheet: RowSheet, call: WorkflowStep) -> None:
    if call.kind == "model":
        intent = ShowRequest(reply) if (reply := reply_of(call)) else None
        sheet.add(("Last message", STRONG), right=("x shows the request", FAINT), intent=intent)
        for message in messages_of(call)[-1:]:
            sheet.value("", readable(message), ("call", "message"))
    elif arguments := list(islice(arguments_of(call), _LISTED_MAX)):
        sheet.add(("Question" if call.kind == "question" else "Arguments", STRONG))
        for name, value in arguments:
            label = f"{name}:" if isinstance(name, str) else ""
            sheet.value((label, FAINT), value, ("call", "argument", name))
