"""The trace's rows around the selected one: each with its bar in time, its duration and tokens."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from msgspec import UNSET
from rich.cells import cell_len
from textual.content import Content

from eventgraph import Status
from eventgraph.debug import Finding
from eventgraph.debug.browsing.recording import skim
from eventgraph.debug.browsing.steps import LimitWait, Outcome
from eventgraph.debug.browsing.trace import StateChange, TimeAxis, TraceNode
from eventgraph.debug.browsing.values import glimpse
from eventgraph.debug.steps import speech
from eventgraph.debug.text import counted, duration
from eventgraph.tui.cursor import CursorView
from eventgraph.tui.outline import OutlineLayout, OutlineRow, spot_of
from eventgraph.tui.rows import Pick, Row, RowSheet
from eventgraph.tui.text import (
    BAD,
    FAINT,
    FUTURE,
    NAME,
    WAITING,
    Part,
    amount,
    line,
    shortened,
    status_word,
)
from eventgraph.tui.views.event import describe

LOOKS: dict[Outcome, tuple[str, str, str]] = {
    "completed": (" ", NAME, "done"),
    "running": ("┅", NAME, "running"),
    "retried": ("r", WAITING, "retried"),
    "failed": ("✗", BAD, "FAILED"),
    "skipped": ("✗", WAITING, "skipped"),
    "asked": ("?", WAITING, "asks"),
    "slept": ("z", WAITING, "sleeps"),
    "awaits": ("z", WAITING, "waits for mail"),
    "limited": ("z", WAITING, "waiting"),
    "stopped": ("┅", WAITING, "cut off"),
}
"""The sign, the style and the word of each way in which a row can stand."""

_RANGES = "repeats", "beyond"
_OUTLIER = f"bold {WAITING}"
_FIGURE_CELLS = 7
_CHANGES_SHOWN = 3
_VALUE_CELLS = 24
_PATH_CELLS_MIN = 12
_TRIES_DRAWN_MAX = 20
_LINES_KEPT = 300
_UNDRAWN = Content()


class _Columns(NamedTuple):
    """The widths of those that vary."""

    steps: int
    title: int
    bar: int

    @classmethod
    def of(cls, width: int, steps: int = 0) -> "_Columns":
        bar = max(width // 3 - 12, 0)
        return cls(steps, max(width - bar - 2 * _FIGURE_CELLS - 1, 8), bar)


def trace_titles(width: int, axis: TimeAxis) -> Content:
    columns, end = _Columns.of(width), duration(axis.seconds)
    scale = "0s".ljust(columns.bar - len(end)) + end if columns.bar > len(end) + 2 else ""
    figures = f"{'TIME':>{_FIGURE_CELLS}}{'TOKENS':>{_FIGURE_CELLS}}"
    return line(f" {'STEP':<{columns.title}} {scale:<{columns.bar}}{figures}")


def show_trace(
    sheet: RowSheet,
    cursor: CursorView,
    layout: OutlineLayout,
    reach: int,
    drawn: dict[Hashable, Content],
) -> None:
    """Up to `reach` rows on each side of the selected one.

    `drawn` keeps lines for the next call, since after a scrub nearly every row is as it was.
    """
    if len(drawn) > _LINES_KEPT:
        drawn.clear()
    facts = layout.axis, cursor.selected, *(each.position for each in cursor.findings)
    digits = len(str(cursor.recording.last_step))
    has_ranges = any(row.node.kind in _RANGES and row.node.steps for row in layout.rows)
    columns = _Columns.of(sheet.width, 2 * digits + 1 if has_ranges else digits)
    for row in layout.rows[max(layout.selected - reach, 0) : layout.selected + reach + 1]:
        if row.event:
            text = _event_line(row, columns)
            is_future = row.position > cursor.position
        else:
            if (text := drawn.get(key := (row, columns, facts), _UNDRAWN)) is _UNDRAWN:
                text = drawn[key] = _node_line(row, cursor, layout.axis, columns)
            is_future = bool(row.node.steps and not row.depth and _is_later(row.node, cursor))
        text = text.stylize(FUTURE) if is_future else text
        sheet.rows.append(Row(text, row.key, Pick(row.key), current=row is layout.row))


def _is_later(node: TraceNode, cursor: CursorView) -> bool:
    is_plain = node.outcome == "completed" and not (node.is_slow or node.is_costly)
    return is_plain and node.steps is not None and node.steps[0] > cursor.step.number


def findings_on(row: OutlineRow, findings: Sequence[Finding]) -> list[Finding]:
    """Those of the row and, while it is folded, of the rows inside it."""
    thread = row.trace.recording.thread
    if row.node.kind == "beyond" and (steps := row.node.steps):
        return [
            each for each in findings if each.thread == thread and steps[0] <= each.step <= steps[1]
        ]
    nodes = [row.node] if row.is_open or not findings else list(row.node.walk())
    return [
        each
        for each in findings
        for where, position in dict.fromkeys([spot_of(each), (each.thread, each.position)])
        if where == thread and any(node.owns(position) for node in nodes)
    ]


def _event_line(row: OutlineRow, columns: _Columns) -> Content:
    assert row.event
    recording = row.trace.recording
    event = next(skim(recording.log, recording.thread, after=row.event - 1)).event
    margin = " " * (columns.steps + 3 + 2 * row.depth)
    text = line((f"{margin}#{row.event} ", FAINT), describe(event))
    return text.truncate(columns.title + columns.bar + 2 * _FIGURE_CELLS, ellipsis=True)


def _node_line(row: OutlineRow, cursor: CursorView, axis: TimeAxis, columns: _Columns) -> Content:
    node, is_ours = row.node, row.trace.recording is cursor.recording
    kinds = {each.kind for each in findings_on(row, cursor.findings)}
    is_slow, is_costly = node.is_slow or "slow" in kinds, node.is_costly or "tokens" in kinds
    sign, style, _ = LOOKS[node.outcome]
    if node.outcome == "completed":
        sign, style = (
            ("!", _OUTLIER) if kinds else ("r", WAITING) if node.retries else (sign, style)
        )
    first, last = node.steps if node.steps and is_ours and node.name != "end" else ("", "")
    steps = f"{first}-{last}" if first != last else str(first)
    fold = ("▾ " if row.is_open else "▸ ") if node.children or node.subagents else "  "
    title = line(
        (fold if not row.depth else "  ", FAINT),
        (f"{steps:>{columns.steps}} ", FAINT),
        ("  " * (row.depth - 1) + fold if row.depth else "", FAINT),
        (sign, style),
        " ",
        node_title(node),
    )
    title = line(title, _remark(row, cursor, columns.title - title.cell_length - 2))
    outlier = _OUTLIER if is_slow or is_costly else style
    seconds = "" if node.seconds is None else duration(node.seconds)
    return line(
        title.truncate(columns.title, ellipsis=True, pad=True),
        " ",
        (_bar(node, axis, columns.bar), outlier),
        (f"{seconds:>{_FIGURE_CELLS}}", _OUTLIER if is_slow else FAINT),
        (f"{amount(node.tokens):>{_FIGURE_CELLS}}", _OUTLIER if is_costly else FAINT),
    )


def node_title(node: TraceNode) -> Content:
    """Its name, and then how it went wrong, or else what it was given or said."""
    _, style, word = LOOKS[node.outcome]
    is_input = node.workflow_step and node.workflow_step.kind == "input"
    is_note = is_input or node.kind in ("caller", "beyond")
    name = line(
        (f"{node.before} · " if node.before else "", f"italic {FAINT}"),
        (node.name, f"italic {FAINT}" if is_note else ""),
    )
    if wave := next((n for n in (node, *node.children[-1:]) if n.kind == "fan-out"), None):
        tally = Counter(each.outcome for each in wave.children)
        counts = (f"{tally[each]:,} {LOOKS[each][2].lower()}" for each in LOOKS if tally[each])
        return line(name, (f": {', '.join(counts)}", FAINT if word == "done" else style))
    detail = node.detail, "bold" if node.kind == "repeats" else FAINT
    short = line(detail).truncate(_VALUE_CELLS * (1 if node.waits else 2), ellipsis=True)
    if node.outcome == "completed":
        retries = f"  {counted(node.retries, 'retry', 'retries')}" if node.retries else ""
        waited = f"  {waits_text(node.waits)}" if node.waits else ""
        return line(name, (retries, WAITING), detail if not waited else short, (waited, WAITING))
    if node.outcome == "limited":
        word = waits_text(node.waits)
    return line(name, short, (f" {word}" + (f" {node.error.type}" if node.error else ""), style))


def waits_text(waits: Sequence[LimitWait]) -> str:
    """Such as "waited 2.0s for the limit gpu". While any goes on, only those count."""
    going_on = [each for each in waits if each.time.outcome == "running"]
    waits = going_on or waits
    seconds = TimeAxis((each.time.start, each.time.end) for each in waits).seconds
    limits = " and ".join(dict.fromkeys(name for each in waits for name in each.limits))
    return f"{'waiting' if going_on else 'waited'} {duration(seconds)} for the limit {limits}"


def _remark(row: OutlineRow, cursor: CursorView, room: int) -> Part:
    """How the thread stands, on its last row. On a step that made no call, what it changed."""
    node, recording = row.node, row.trace.recording
    if node.steps is None or node.kind in _RANGES or recording is not cursor.recording:
        return ""
    if node.position == recording.head and recording.damage:
        return "  DAMAGED", BAD
    if node.position == recording.head and node.outcome == "completed":
        word, style = status_word(recording.info.status)
        is_suspect = cursor.findings and recording.info.status is Status.COMPLETED
        return (f"  {word} !", _OUTLIER) if is_suspect else (f"  {word}", style)
    if node.call or node.workflow_step or node.kind == "caller":
        return ""
    changes = row.trace.changes(node.steps[0], cursor.appended)
    followed_first = sorted(changes, key=lambda each: each.path != cursor.selected)
    return f"  {_fitted(followed_first, room)}".rstrip(), FAINT


def _fitted(changes: list[StateChange], room: int) -> str:
    """Those that fit whole. Of a first that is too long, the path is cut before the values are."""
    texts = list(map(change_text, changes[:_CHANGES_SHOWN]))
    while len(texts) > 1 and cell_len(", ".join(texts)) > room - 3 * (len(texts) < len(changes)):
        texts.pop()
    if texts and (excess := cell_len(texts[0]) - room) > 0:
        path = changes[0].path
        short = shortened(path, max(cell_len(path) - excess, _PATH_CELLS_MIN))
        texts[0] = change_text(changes[0]._replace(path=short), max(room // 4, _PATH_CELLS_MIN))
    return ", ".join(texts) + ", …" * (len(texts) < len(changes))


def change_text(change: StateChange, cells: int = _VALUE_CELLS) -> str:
    """Such as `terms.tax.parts 4 → 0`. A new message is given as what it says."""
    if change.before is UNSET and isinstance(change.after, dict) and "role" in change.after:
        return f"{change.after['role']}: {speech(change.after, 2 * cells)}"
    before, after = (
        "" if side is UNSET else glimpse(side, cells) for side in (change.before, change.after)
    )
    if before and after:
        return f"{change.path} {before} → {after}"
    return f"{change.path} + {after}" if after else change.path + " removed" * bool(before)


def _bar(node: TraceNode, axis: TimeAxis, cells: int) -> str:
    """Dots fill the waits between its tries, and those for a limit."""
    if not cells:
        return ""
    drawn = [" "] * cells
    runs = "┅" if node.outcome == "running" else "·" if node.outcome == "limited" else "━"
    for tries, mark, tick in ([w.time for w in node.waits], "·", "·"), (node.tries, runs, "╸"):
        stretches = [(each.start, each.end) for each in tries]
        if len(stretches) > _TRIES_DRAWN_MAX:
            stretches = [(min(stretches)[0], max(end for _, end in stretches))]
        for start, end in stretches:
            left, right = (axis.share(each) * cells for each in (start, end))
            first = min(int(left), cells - 1)
            if right - left >= 0.5:
                stop = max(round(right), first + 1)
                drawn[first:stop] = mark * (stop - first)
            elif drawn[first] in " ·":
                drawn[first] = tick
    text = "".join(drawn)
    return text.replace(text.strip(), text.strip().replace(" ", "·"), 1)
