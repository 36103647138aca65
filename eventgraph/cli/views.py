"""How threads look to people."""

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache
from typing import Any

from eventgraph import Interrupt, Status, ThreadInfo, ThreadState
from eventgraph.cli import output
from eventgraph.cli.exits import Exit
from eventgraph.cli.output import Cell
from eventgraph.debug.phrases import SECONDS, clock, names
from eventgraph.debug.text import preview, record_data

_VALUE_CHARS_MAX = 200
_QUESTION_CHARS_MAX = 4000
_COLOURS = {Exit.OK: "green", Exit.FAILED: "red", Exit.PAUSED: "yellow"}


def print_state(state: ThreadState, *, as_json: bool) -> None:
    if as_json:
        output.json_line(record_data(state))
        return
    output.line(state.thread, status_cell(state.status), *_facts(state))
    output.table((f"  {name}", _sized(value)) for name, value in state.values.items())
    for waiting in state.interrupts:
        title = Cell(f"{waiting.kind.capitalize()} {waiting.id}", "yellow")
        output.line(title, asker(waiting), question(waiting, _QUESTION_CHARS_MAX))


@cache
def status_cell(status: Status) -> Cell:
    is_neutral = status in (Status.RUNNING, Status.SUBMITTED, Status.ABANDONED)
    return Cell(status.value, None if is_neutral else _COLOURS[Exit.of_run(status)])


def copy_mark(info: ThreadInfo) -> str:
    return f"copy from {info.copied}" if info.copied else ""


def asker(waiting: Interrupt) -> str:
    return " > ".join(waiting.path)


def question(waiting: Interrupt, chars_max: int = _VALUE_CHARS_MAX) -> str:
    return "" if waiting.kind == "breakpoint" else preview(waiting.value, chars_max)


def ago(time: datetime) -> str:
    """Such as "3m ago", or "in 2h" for a time to come."""
    seconds = (datetime.now(UTC) - time).total_seconds()
    for unit, size in SECONDS.items():
        if seconds >= size:
            return f"{seconds // size:.0f}{unit} ago"
        if -seconds >= size:
            return f"in {-seconds / size:.0f}{unit}"
    return "now"


def deadline(time: datetime | None) -> str:
    return f"{clock(time)} ({ago(time)})" if time else ""


def _facts(state: ThreadState) -> Iterable[str]:
    yield f"step {state.step}"
    if state.next_nodes:
        yield f"next: {names(state.next_nodes)}"
    if state.deadline:
        yield f"until {deadline(state.deadline)}"
    if state.usage.total_tokens:
        yield f"{state.usage.total_tokens:,} tokens"


def _sized(value: Any) -> str:
    """A preview, led by the value's size if it was cut. A list then shows its newest item."""
    text = preview(value, _VALUE_CHARS_MAX)
    if text.endswith("…") and isinstance(value, list) and len(value) > 1:
        return f"({len(value):,} items) […, {preview(value[-1], _VALUE_CHARS_MAX)}]"
    if text.endswith("…") and isinstance(value, str | list | dict):
        return f"({len(value):,} {'characters' if isinstance(value, str) else 'items'}) {text}"
    return text
