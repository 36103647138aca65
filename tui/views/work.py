"""The Work tab: a step's tasks as bars in time, with their subagents, retries and failures."""

from textual.content import Content

from eventgraph.debug.browsing.recording import Outcome, StepRecord, TaskRecord, Try
from eventgraph.debug.text import counted, duration
from eventgraph.tui.cursor import CursorView, Subagent
from eventgraph.tui.rows import OpenThread, RowSheet, Travel, Unfold
from eventgraph.tui.text import (
    BAD,
    FAINT,
    FUTURE,
    GOOD,
    NAME,
    WAITING,
    Part,
    column,
    line,
    status_word,
    task_name,
)

_SUBAGENTS_MAX = 50
_TASKS_AT_FIRST = 100
_FAULTS_MAX = 20
_RESULT_CELLS = 9
_LOOKS: dict[Outcome, tuple[str, str, str]] = {
    "completed": ("━", GOOD, ""),
    "running": ("┅", NAME, "running"),
    "retried": ("x", WAITING, "retries"),
    "failed": ("x", BAD, "FAILED"),
    "asked": ("?", WAITING, "asks"),
    "slept": ("z", WAITING, "sleeps"),
    "stopped": ("┅", FAINT, "cut off"),
}
"""The cell, the style and the word of each way in which a try can stand."""


def show_work(sheet: RowSheet, cursor: CursorView) -> None:
    step = cursor.latest_work
    if not step.tasks:
        sheet.note("No task has run here. Press l for the next step.")
        return
    extent = f"{counted(len(step.tasks), 'task')} in {duration(step.seconds)}"
    sheet.heading(f"Step {step.number}", right=(extent, FAINT))
    shown = sheet.folds.get(("work",), _TASKS_AT_FIRST)
    tasks = [task for task in step.tasks[:shown] if task.tries]
    indented = ("  " * (len(task.path) - 1) + task_name(task.path[-1]) for task in tasks)
    labels = column(indented, sheet.width // 3)
    for task, label in zip(tasks, labels, strict=True):
        last = task.tries[-1]
        _, style, word = _LOOKS[last.outcome]
        text = line(label, _bar(task, step, sheet.width - label.cell_length - _RESULT_CELLS))
        sheet.add(
            text.stylize(FUTURE) if task.first > cursor.position else text,
            right=(word, style) if word else (duration(last.end - last.start), FAINT),
            key=("work", task.first),
            intent=Travel(last.position),
        )
    if len(step.tasks) > shown:
        sheet.add(
            (f"… {len(step.tasks) - shown:,} more", FAINT), intent=Unfold(("work",), shown * 5)
        )
    show_subagents(sheet, cursor, cursor.subagents)
    _show_faults(sheet, step)


def _bar(task: TaskRecord, step: StepRecord, cells: int) -> Content:
    """Dots fill the waits: for a free slot, before a retry, in a sleep, or for an answer."""

    def cell(seconds: float) -> int:
        return round(min(seconds / step.seconds, 1) * cells) if step.seconds > 0 else 0

    parts: list[Part] = []
    drawn = 0
    for index, each in enumerate(task.tries):
        start = max(min(cell(each.start), cells - len(task.tries) + index), drawn)
        end = cells if each.outcome == "running" else cell(each.end)
        drawn, gap = max(end, start + 1), start - drawn
        parts += [(("·" if index else " ") * gap, FAINT), _stretch(each, drawn - start)]
    return line(*parts)


def _stretch(attempt: Try, cells: int) -> Part:
    tip, style, _ = _LOOKS[attempt.outcome]
    return (tip if tip == "┅" else "━") * (cells - 1) + tip, style


def _show_faults(sheet: RowSheet, step: StepRecord) -> None:
    faults = [
        (task, number, each, each.error)
        for task in step.tasks
        for number, each in enumerate(task.tries, 1)
        if each.error
    ]
    for task, number, each, error in faults[-_FAULTS_MAX:]:
        _, style, word = _LOOKS[each.outcome]
        title = f"{task_name(task.path[-1])}, try {number}"
        sheet.heading(title, right=(word, style), intent=Travel(each.position))
        sheet.fault(error, ("fault", each.position))


def show_subagents(sheet: RowSheet, cursor: CursorView, children: list[Subagent]) -> None:
    if children:
        sheet.heading("Subagents", right=("v opens one", FAINT))
    for child in children[:_SUBAGENTS_MAX]:
        show_subagent(sheet, cursor, child)
    if len(children) > _SUBAGENTS_MAX:
        sheet.note(f"… {len(children) - _SUBAGENTS_MAX:,} more", indent=2)


def show_subagent(sheet: RowSheet, cursor: CursorView, child: Subagent, call: Part = "") -> None:
    """`call` is the tool call that began it, if that is to be named."""
    sheet.add(
        line(call, " ") if call else "",
        ("↳ ", FAINT),
        (child.start.agent, f"underline {NAME}" if child.thread else FAINT),
        indent=2,
        right=line(
            (f"{child.tokens:,} tok " * bool(child.tokens), FAINT), status_word(child.status)
        ),
        key=("subagent", child.position),
        intent=way_into(cursor, child),
        value=child.thread,
    )


def way_into(cursor: CursorView, child: Subagent) -> OpenThread | None:
    """Opens the child's thread. From a cursor in the past, it opens where it stood then."""
    if child.thread is None:
        return None
    return OpenThread(child.thread, None if cursor.is_head else child.reached)
