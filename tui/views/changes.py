"""The views of change: the Blame tab, the Diff tab, and two places side by side."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

from msgspec import UNSET
from msgspec.structs import replace
from textual.content import Content

from eventgraph import InvalidArgument, Log
from eventgraph.core.codec.wire import Wire
from eventgraph.core.events import TOP, task_name
from eventgraph.debug import ChannelWrite, Difference, Move, diff_threads
from eventgraph.debug.browsing.recording import Held, Recording, ScopeState
from eventgraph.debug.browsing.threads import origin_of, position_of, thread_info
from eventgraph.debug.browsing.trace import StateChange
from eventgraph.debug.browsing.values import changes, glimpse
from eventgraph.debug.comparison import path_text
from eventgraph.debug.file_diffs import FileDiff, diff_files
from eventgraph.debug.steps import call_text, outcome_text
from eventgraph.debug.text import counted, names, value_data
from eventgraph.tui.cursor import WRITES_EACH_WAY, CursorView, ThreadPlace
from eventgraph.tui.rows import Blame, Key, RowSheet, Travel, Unfold
from eventgraph.tui.text import (
    BAD,
    FAINT,
    FUTURE,
    GOOD,
    NAME,
    STRONG,
    WAITING,
    line,
    wrapped,
)
from eventgraph.tui.views.files import show_file_diffs, show_step_changes
from eventgraph.tui.views.state import hosts_name, show_pending
from eventgraph.tui.views.trace import change_text
from eventgraph.tui.views.workflow import show_workflow_step

_DIFFERENCES_AT_FIRST = 20
_LINES_PER_VALUE = 4
_LISTED_MAX = 30
_ABSENT = Held(UNSET, 0, None)


def show_blame(sheet: RowSheet, cursor: CursorView) -> None:
    """Who wrote the selected channel, or changed the selected part of it, newest first."""
    channel, channels = cursor.channel, cursor.moment.top.channels
    if channel is None:
        sheet.note("This graph has no channels.")
        return
    if cursor.path and cursor.path != channel:
        _show_path(sheet, cursor, cursor.path, channel)
        return
    held = channels[channel]
    kind = f"{held.spec.type}, {held.spec.reducer}" if held.spec else ""
    sheet.heading((channel, NAME), right=(kind, FAINT), value=held.value)
    writes = cursor.nearby_writes.around(channel, cursor.position, held.version)
    made = sum(write.position <= cursor.position for write in writes)
    shown = writes[max(made - WRITES_EACH_WAY, 0) : made + WRITES_EACH_WAY]
    for write in reversed(shown):
        _show_write(sheet, write, is_current=write.version == held.version, now=cursor.position)
    if not held.version:
        sheet.note("Nothing has written it yet.")
    if made > WRITES_EACH_WAY:
        sheet.note("… press < to go further back")
    if others := [name for name in channels if name != channel]:
        sheet.heading(("Other channels", FAINT))
    for name in others:
        sheet.add(name, right=(f"v{channels[name].version}", FAINT), indent=2, intent=Blame(name))


def _show_path(sheet: RowSheet, cursor: CursorView, path: str, channel: str) -> None:
    sheet.heading((path, NAME), right=("only the writes that changed it", FAINT))
    if not (cursor.history and cursor.history.covers(path, cursor.position)):
        sheet.note("Following it back…")
        return
    writes = cursor.history.writes
    made = sum(write.position <= cursor.position for write in writes)
    for write in reversed(writes[max(made - WRITES_EACH_WAY, 0) : made + WRITES_EACH_WAY]):
        before, after = (s if s is UNSET else value_data(s) for s in (write.before, write.value))
        is_current = made > 0 and write is writes[made - 1]
        said = change_text(StateChange("", before, after), sheet.width // 3).strip()
        stored = replace(write, value=after)
        _show_write(sheet, stored, is_current=is_current, now=cursor.position, said=said)
    if not made:
        sheet.note("No write has changed it yet.")
    if made > WRITES_EACH_WAY:
        sheet.note("… press < to go further back")
    sheet.gap()
    sheet.add((f"All writes to {channel}", FAINT), intent=Blame(channel))


def _show_write(
    sheet: RowSheet, write: ChannelWrite, *, is_current: bool, now: int, said: str = ""
) -> None:
    by = write.source if write.node is None else task_name(write.node, write.send)
    title = line(
        "● " if is_current else "  ",
        (f"v{write.version}", STRONG),
        f"  step {write.step}  ",
        (by, NAME),
        (" replaced it" * write.replace, FAINT),
    )
    brief = line("    ", said or (glimpse(write.value, sheet.width), FAINT))
    for part, text in enumerate((title, brief)):
        sheet.add(
            text.stylize(FUTURE) if write.position > now else text,
            key=("blame", write.version, part),
            intent=Travel(write.position),
            value=write.value,
            current=is_current and not part,
        )


def show_diff(sheet: RowSheet, cursor: CursorView) -> None:
    """What changed in the cursor's step, or since the mark."""
    step, recording = cursor.latest_work, cursor.recording
    if mark := cursor.mark:
        is_ours = mark.thread == recording.thread
        marked = recording if is_ours else Recording(recording.log, mark.thread)
        title = f"Mark ({'' if is_ours else mark.thread + ', '}step {mark.step})"
        sheet.heading(f"{title} → step {step.number}")
        _show_scope(sheet, marked.moment(mark.position).top, cursor.moment.top, lambda _: "")
        if cursor.moment.has_workspace:
            show_file_diffs(sheet, _file_diffs(recording.log, mark, cursor.place))
        return
    if cursor.moment.has_workspace:
        show_step_changes(sheet, cursor)
    if step.call and not step.commits:  # A workflow's calls change no channel.
        show_workflow_step(sheet, cursor, step.call)
        return
    scope = cursor.entry.event.scope if cursor.moment.inner else TOP

    def writers(channel: str) -> str:
        return names(node or "input" for node in step.writers.get((scope, channel), ()))

    if inner := cursor.moment.inner:
        earlier = [at for at in step.commits.get(scope, ()) if at < cursor.position]
        sheet.heading(f"Inside {hosts_name(cursor)}")
        _show_scope(sheet, recording.moment(earlier[-1]).inner if earlier else None, inner, writers)
    else:
        before = f"Step {step.number - 1}" if step.number else "Start"
        sheet.heading(f"{before} → step {step.number}")
        _show_scope(sheet, recording.moment(max(step.first - 1, 1)).top, cursor.moment.top, writers)


def _file_diffs(log: Log, *places: ThreadPlace) -> list[FileDiff]:
    return diff_files(*(log.files(at.thread, at=at.checkpoint_id) for at in places))


def _changed_channels(
    before: ScopeState | None, after: ScopeState
) -> Iterator[tuple[str, Held, Held, list[Difference]]]:
    """Each channel whose value differs. With no `before`, each that has been written."""
    olds = before.channels if before else {k: v for k, v in after.channels.items() if not v.version}
    for name in olds | after.channels:
        old, new = olds.get(name, _ABSENT), after.channels.get(name, _ABSENT)
        if found := changes(old.value, new.value):
            yield name, old, new, found


def _show_scope(
    sheet: RowSheet, before: ScopeState | None, after: ScopeState, writers: Callable[[str], str]
) -> None:
    changed = list(_changed_channels(before, after))
    for name, old, new, found in changed:
        sign = "+" if all(each.kind == "added" for each in found) else "~"
        by = writers(name)
        sheet.add(
            (f"{sign} {name}", f"bold {NAME}"),
            (f"  v{old.version} → v{new.version}", FAINT),
            right=(by and f"by {by}", FAINT),
            key=("diff", name),
            value=new.value,
            path=name,
        )
        _show_differences(sheet, name, found)
    if (unchanged := len(after.channels) - len(changed)) > 0:
        sheet.note(f"= {counted(unchanged, 'channel')} unchanged")
    show_pending(sheet, after, ("diff",))


def _show_differences(sheet: RowSheet, channel: str, found: list[Difference]) -> None:
    key: Key = ("diff", channel)
    shown = sheet.folds.get(key, _DIFFERENCES_AT_FIRST)
    for index, each in enumerate(found[:shown]):
        path = channel + path_text(each.path)
        for sign, side, style in (("-", each.before, BAD), ("+", each.after, GOOD)):
            if side is not UNSET:
                label = line((sign, style), (f" {path_text(each.path)}".rstrip(), FAINT))
                sheet.value(label, side, (*key, index, sign), style=style, path=path)
    if len(found) > shown:
        more = (f"… {len(found) - shown:,} more", FAINT)
        sheet.add(more, indent=2, intent=Unfold(key, shown * 5), path=channel)


@dataclass(frozen=True)
class Comparison:
    """Two places: what each thread did from their first difference, and their states."""

    places: tuple[ThreadPlace, ThreadPlace]
    states: tuple[ScopeState, ScopeState]
    moves: list[tuple[Move | None, Move | None]]
    truncated: bool
    files: list[FileDiff]

    @classmethod
    def read(cls, log: Log, mark: ThreadPlace | None, right: ThreadPlace) -> Self:
        """With no mark, a fork is compared with the end of its parent."""
        left = mark or _end_of_parent(log, right.thread)
        first, second = (Recording(log, at.thread).moment(at.position).top for at in (left, right))
        found = diff_threads(log, left.thread, right.thread)
        moves = [
            (_if_made_by(left, ours), _if_made_by(right, theirs)) for ours, theirs in found.moves
        ]
        truncated = found.truncated and any(moves[-1])
        files = _file_diffs(log, left, right)
        return cls((left, right), (first, second), list(filter(any, moves)), truncated, files)


def _end_of_parent(log: Log, thread: str) -> ThreadPlace:
    if (parent := origin_of(thread_info(log, thread))) is None:
        raise InvalidArgument(
            "This thread is no fork. Press m to mark a position in any thread, then c at another."
        )
    info = thread_info(log, parent)
    return ThreadPlace(parent, position_of(info.checkpoint_id), info.step)


def _if_made_by(place: ThreadPlace, move: Move | None) -> Move | None:
    return move if move and move.position <= place.position else None


def show_comparison(sheet: RowSheet, comparison: Comparison) -> None:
    column = (sheet.width - 3) // 2
    titles = [[line((at.thread, STRONG), (f"  step {at.step}", FAINT))] for at in comparison.places]
    _show_columns(sheet, *titles)
    if comparison.moves:
        sheet.heading(("From their first difference", WAITING))
    for pair in comparison.moves:
        _show_columns(
            sheet, *(_move_lines(move, other, column) for move, other in (pair, pair[::-1]))
        )
    if comparison.truncated:
        sheet.note("… and so on")
    sheet.heading(("State", WAITING))
    changed = list(_changed_channels(*comparison.states))
    for name, _, _, found in changed:
        for each in found[:_LISTED_MAX]:
            label = name + path_text(each.path)
            _show_columns(
                sheet, *(_value_lines(label, side, column) for side in (each.before, each.after))
            )
        if len(found) > _LISTED_MAX:
            sheet.note(f"… {len(found) - _LISTED_MAX:,} more differences in {name}")
    if not changed:
        sheet.note("Their states are the same.")
    if comparison.files:
        sheet.heading(("Files", WAITING))
        show_file_diffs(sheet, comparison.files)


def _show_columns(sheet: RowSheet, left: list[Content], right: list[Content]) -> None:
    column = (sheet.width - 3) // 2
    for ours, theirs in zip_longest(left, right, fillvalue=Content()):
        sheet.add(ours.truncate(column, ellipsis=True, pad=True), (" │ ", FAINT), theirs)


def _move_lines(move: Move | None, other: Move | None, width: int) -> list[Content]:
    """The lines of one side's move. What the other side wrote as well is faint."""
    if move is None:
        return []
    title = f"step {move.step}" if move.source == "step" else move.source
    lines = [line((title, STRONG), "  ", names(move.nodes))]
    if move.call:
        said = f"{call_text(move.call, width)} → {outcome_text(move.call, 2 * width)}"
        lines += (line("  ", each) for each in wrapped(said, width - 2, _LINES_PER_VALUE)[0])
    shared = [(write.channel, write.value) for write in other.writes] if other else []
    for write in move.writes[:_LISTED_MAX]:
        texts = _value_lines(write.channel, value_data(write.value), width)
        is_shared = (write.channel, write.value) in shared
        lines += [texts[0].stylize(FAINT)] if is_shared else texts
    return lines


def _value_lines(label: str, value: Wire, width: int) -> list[Content]:
    if value is UNSET:
        return []
    text = f"{label} {glimpse(value, (width - 2) * _LINES_PER_VALUE)}"
    first, *rest = (line("  ", each) for each in wrapped(text, width - 2, _LINES_PER_VALUE + 1)[0])
    return [first.stylize(NAME, 2, 2 + len(line(label))), *rest]
