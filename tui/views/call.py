"""One step of a workflow: its arguments, its outcome, and the steps that it called."""

from itertools import islice

from msgspec import UNSET
from textual.content import Content

from eventgraph.core.large import readable
from eventgraph.debug.text import clock, duration
from eventgraph.debug.workflows import (
    arguments_of,
    call_text,
    messages_of,
    outcome_text,
    reply_of,
    title_of,
)
from eventgraph.log.workflows import StepStatus, WorkflowStep
from eventgraph.tui.cursor import CursorView
from eventgraph.tui.rows import RowSheet, ShowRequest, Travel
from eventgraph.tui.text import BAD, FAINT, NAME, WAITING, Part, line, spread, tokens

_LISTED_MAX = 50
_WIDTH_FOR_TOKENS = 60
_LOOKS: dict[StepStatus, tuple[str, str]] = {
    "completed": (" ", FAINT),
    "running": ("┅", NAME),
    "failed": ("✗", BAD),
    "waiting": ("?", WAITING),
    "held": ("?", WAITING),
    "in_doubt": ("?", WAITING),
    "stopped": ("┅", FAINT),
}
"""The sign and the style of each way in which a step can stand."""


def call_line(call: WorkflowStep, digits: int, width: int, word: Part | None = None) -> Content:
    """A step in a list. `word` takes the place of its figures."""
    sign, style = _LOOKS[call.status]
    sign = "z" if call.kind == "sleep" and sign == "?" else sign
    name, bracket, arguments = call_text(call, width).partition("(")
    outcome = outcome_text(call, width) if call.status in ("completed", "failed") else ""
    if call.kind == "model" and outcome:  # Its last message is the step above it, as a rule.
        bracket = arguments = ""
    title = line(
        (sign, style),
        (f" {call.step:>{digits}} {'  ' * len(call.callers)}", FAINT),
        (name, f"italic {FAINT}" if call.kind in ("input", "return") else ""),
        (bracket + arguments, FAINT),
        (f" → {outcome}" if outcome else "", style),
    )
    spent = call.usage.total_tokens if call.usage and width >= _WIDTH_FOR_TOKENS else None
    return spread(
        title, word or line((f"{spent:,} tok " if spent else "", FAINT), _took(call)), width
    )


def _took(call: WorkflowStep) -> Part:
    if call.seconds is not None:
        return f"{duration(call.seconds):>5}", FAINT
    return "" if call.status == "completed" else (outcome_text(call), _LOOKS[call.status][1])


def show_call(sheet: RowSheet, cursor: CursorView, call: WorkflowStep) -> None:
    sheet.heading(f"Step {call.step}  ", (title_of(call), NAME), right=_took(call))
    facts = (
        clock(call.time),
        f"try {call.tries}" * (call.tries > 1),
        tokens(call.usage) if call.usage else "",
        "not run: its result was supplied" * call.supplied,
    )
    sheet.note(" · ".join(filter(None, facts)))
    _show_arguments(sheet, call)
    if call.error:
        sheet.heading(("Failed", BAD))
        sheet.fault(call.error, ("call", "error"), indent=2)
    elif call.stored_result is not UNSET:
        sheet.heading("Answer" if call.kind == "question" else "Result")
        sheet.value("", reply_of(call) or readable(call.stored_result), ("call", "result"))
    steps = cursor.recording.workflow_steps
    later = steps[call.step + 1 : cursor.recording.step_at(call.last).number + 1]
    inner = (each for each in (later if call.ended else steps) if each.parent == call.step)
    for index, each in enumerate(islice(inner, _LISTED_MAX)):
        if not index:
            sheet.heading("It called")
        text = call_line(each, len(str(len(steps))), sheet.width)
        sheet.add(text, key=("call", "inner", index), intent=Travel(each.position))


def _show_arguments(sheet: RowSheet, call: WorkflowStep) -> None:
    if call.kind == "model":
        intent = ShowRequest(reply) if (reply := reply_of(call)) else None
        sheet.heading("Last message", right=("x shows the request", FAINT), intent=intent)
        for message in messages_of(call)[-1:]:
            sheet.value("", readable(message), ("call", "message"))
    elif arguments := list(islice(arguments_of(call), _LISTED_MAX)):
        sheet.heading("Question" if call.kind == "question" else "Arguments")
        for name, value in arguments:
            label = f"{name}:" if isinstance(name, str) else ""
            sheet.value((label, FAINT), value, ("call", "argument", name))
