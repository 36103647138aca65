"""How a thread looks to people: its state, its questions, its failure and its differences."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from msgspec import UNSET

from eventgraph import Interrupt, Log, Status, ThreadInfo, ThreadState
from eventgraph.cli import output
from eventgraph.cli.files import listed
from eventgraph.cli.output import Coloured, ExitStatus
from eventgraph.core.state import is_held
from eventgraph.debug.costs import Bill
from eventgraph.debug.media import media_in, without_bytes
from eventgraph.debug.steps import VALUE_BYTES_MAX, call_text, outcome_text
from eventgraph.debug.text import (
    ago,
    brief_traceback,
    clock,
    counted,
    duration,
    names,
    preview,
    record_data,
    usage_data,
    value_data,
)
from eventgraph.extras import missing_extra
from eventgraph.log.access import read_thread
from eventgraph.log.reader import ThreadReader
from eventgraph.log.tasks import failure_lines
from eventgraph.log.workflows import WorkflowStep

if TYPE_CHECKING:
    from eventgraph.debug import Difference

VALUE_CHARS_MAX = 200
_QUESTION_CHARS_MAX = 4000
_COLOURS = {ExitStatus.OK: "green", ExitStatus.FAILED: "red", ExitStatus.PAUSED: "yellow"}
_LATEST_STEPS = 10
_CALL_CHARS_MAX = 48
_STEP_COLOURS = {"completed": None, "running": None, "failed": "red"}
_MEDIA_MAX = 10
_SIGN_COLOURS = {"+": "green", "-": "red", "~": "yellow"}


def print_state(
    log: Log, state: ThreadState, *, as_json: bool, is_experiment: bool = False
) -> None:
    if as_json:
        output.json_line(without_bytes(record_data(state)))
        return
    marks = [Coloured("experiment", "cyan")] if is_experiment else []
    output.line(state.thread, status_cell(state.status), *marks, *_facts(state))
    if state.metadata:
        output.line(Coloured("Metadata", "cyan"), preview(state.metadata, VALUE_CHARS_MAX))
    values = dict(state.values)
    has_no_result = state.status is not Status.COMPLETED and values.get("result", 0) is None
    if has_no_result and read_thread(log, state.thread).is_workflow():
        del values["result"]
    output.table((f"  {name}", _sized_preview(value)) for name, value in values.items())
    for number, media in list(enumerate(media_in(state.values), 1))[-_MEDIA_MAX:]:
        output.line(Coloured(f"Media {number}", "cyan"), str(media)[:VALUE_CHARS_MAX])
    for waiting in state.interrupts:
        title = Coloured(f"{waiting.kind.capitalize()} {waiting.id}", "yellow")
        output.line(title, asker(waiting), question(waiting, _QUESTION_CHARS_MAX))


def steps_until(reader: ThreadReader, state: ThreadState) -> list[WorkflowStep]:
    """A workflow's steps as they stood in that state."""
    return reader.workflow_steps(until=int(state.checkpoint_id.rpartition("@")[2])).steps


def print_latest_steps(log: Log, state: ThreadState) -> None:
    """A workflow's last steps, and before them any that has yet to end. Nothing for a graph."""
    reader = read_thread(log, state.thread).outline(VALUE_BYTES_MAX)
    if not reader.is_workflow():
        return
    steps = [step for step in steps_until(reader, state) if step.kind not in ("input", "return")]
    unended = [step for step in steps[:-_LATEST_STEPS] if not step.ended]
    shown = unended[-_LATEST_STEPS:] + steps[-_LATEST_STEPS:]
    if shown:
        rows = ((str(step.step), *step_cells(step)) for step in shown)
        output.table(rows, header=("step", "took", "call", "result"))
    if hidden := len(steps) - len(shown):
        output.line(f"`history` lists {counted(hidden, 'earlier step')}.")


def step_cells(step: WorkflowStep) -> Sequence[str | Coloured]:
    """How long it took, its call, and its outcome."""
    took = "" if step.seconds is None else duration(step.seconds)
    marks = "(supplied) " * step.supplied + f"(try {step.tries}) " * (step.tries > 1)
    outcome = marks + outcome_text(step, VALUE_CHARS_MAX)
    call = "".join(f"{name} > " for name in step.callers) + call_text(step, _CALL_CHARS_MAX)
    return took, call, Coloured(outcome, _STEP_COLOURS.get(step.status, "yellow"))


def bill_data(bill: Bill | None) -> dict[str, Any]:
    cost = None if bill is None or bill.cost is None else float(bill.cost)
    return {"usage": bill and usage_data(bill.usage), "cost": cost}


def say_how_to_get_prices() -> None:
    if find_spec("genai_prices") is None:
        output.remark(str(missing_extra("prices", "Showing cost")))


@cache
def status_cell(status: Status) -> Coloured:
    is_neutral = status in (Status.RUNNING, Status.SUBMITTED, Status.ABANDONED)
    return Coloured(status.value, None if is_neutral else _COLOURS[ExitStatus.of_run(status)])


def finding_colour(kind: str) -> str:
    return "red" if kind in ("cause", "error") else "yellow"


def copy_mark(info: ThreadInfo) -> str:
    return f"copy from {info.copied}" if info.copied else ""


def asker(waiting: Interrupt) -> str:
    return " > ".join(waiting.path)


def question(waiting: Interrupt, chars_max: int = VALUE_CHARS_MAX) -> str:
    if waiting.kind == "breakpoint":
        return ""
    in_words = about_effect(waiting, partial(preview, chars_max=chars_max))
    return in_words or preview(waiting.value, chars_max)


def about_effect(waiting: Interrupt, show: Callable[[Any], str]) -> str:
    """Why an effect that is held or in doubt asks. Empty for any other question."""
    match asked := waiting.value:
        case {"effect": key, "arguments": dict(arguments)} if waiting.kind == "effect":
            given = (show(arguments[each]) for each in ("args", "kwargs") if arguments.get(each))
            call = " ".join([key, *given])
            if is_held(asked):
                return f"{call} is held: {asked['reason']}."
            reason = f" ({asked['reason']})" if "reason" in asked else ""
            changed = f" It had changed {listed(asked['files'])}." if asked.get("files") else ""
            return f"{call} was interrupted{reason}, and may or may not have happened.{changed}"
    return ""


def deadline(time: datetime | None) -> str:
    return f"{clock(time)} ({ago(time)})" if time else ""


def _facts(state: ThreadState) -> Iterable[str]:
    yield f"step {state.step}"
    if state.progress:
        yield str(state.progress)
    elif state.failures and (count := sum(task.status != "failed" for task in state.failures)):
        yield f"{count:,} skipped"
    if state.next_nodes:
        yield f"next: {names(state.next_nodes)}"
    if state.deadline:
        yield f"until {deadline(state.deadline)}"
    if state.awaits:
        yield f"waits for mail: {names([topic or '(no topic)' for topic in state.awaits])}"
    if state.unread:
        yield counted(sum(state.unread.values()), "unread message")
    if state.queued:
        yield f"queued: {names(state.queued)}"
    if state.usage.total_tokens:
        yield f"{state.usage.total_tokens:,} tokens"


def _sized_preview(value: Any) -> str:
    """A preview, led by the value's size if it was cut. A list then shows its newest item."""
    text = preview(value, VALUE_CHARS_MAX)
    if text.endswith("…") and isinstance(value, list) and len(value) > 1:
        return f"({len(value):,} items) […, {preview(value[-1], VALUE_CHARS_MAX)}]"
    if text.endswith("…") and isinstance(value, str | list | dict):
        return f"({len(value):,} {'characters' if isinstance(value, str) else 'items'}) {text}"
    return text


def print_fault(state: ThreadState) -> None:
    """Why the thread failed, and the tasks that failed or were skipped."""
    if fault := state.error:
        output.block(brief(fault.traceback) or str(fault))
    is_told = [(task.send, task.status) for task in state.failures] == [(None, "failed")]
    for line in [] if fault and is_told else failure_lines(state.failures):
        output.line(line)


def brief(traceback: str) -> str:
    """The traceback, with one line in place of each run of eventgraph's own frames."""
    return brief_traceback(traceback, " (--json has these frames)")


def print_marked(lines: Iterable[str]) -> None:
    """Print lines, in colour where they begin with the sign of a difference."""
    for text in lines:
        output.line(Coloured(text, _SIGN_COLOURS.get(text.lstrip()[:1])))


def difference_data(difference: "Difference") -> dict[str, Any]:
    sides = sides_data(before=difference.before, after=difference.after)
    return {"kind": difference.kind, "path": value_data(list(difference.path)), **sides}


def sides_data(**sides: Any) -> dict[str, Any]:
    """A side that has nothing is left out, since null is a value."""
    return {name: value_data(value) for name, value in sides.items() if value is not UNSET}
