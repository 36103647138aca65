"""The Files tab: the workspace as it was at the cursor, and what the cursor's step did to it."""

from collections.abc import Iterable
from itertools import islice

from eventgraph.debug.file_diffs import FileDiff, file_lines, file_title
from eventgraph.debug.revisions import FileWrite, PlacedDiff
from eventgraph.debug.text import counted
from eventgraph.tui.cursor import CursorView
from eventgraph.tui.rows import Key, RowSheet, Travel, Unfold
from eventgraph.tui.text import BAD, FAINT, GOOD, NAME

_LINES_AT_FIRST = 60
_CHANGES_AT_FIRST = 20
_OPEN_AT_FIRST = 5
"""Of more changes than these in one step, only the names are shown until one is unfolded."""
_FILES_AT_FIRST = 200
_STYLES = {"+": GOOD, "-": BAD, " ": ""}


def show_files(sheet: RowSheet, cursor: CursorView) -> None:
    changes = cursor.recording.file_changes
    if not changes.all:
        sheet.note("This thread has recorded no files. A run does, if it is given a workspace.")
        return
    show_step_changes(sheet, cursor)
    latest = {each.diff.path: each for each in changes.between(0, cursor.position)}
    present = [each for each in latest.values() if each.diff.after]
    present.sort(key=lambda each: (-each.position, each.diff.path))
    sheet.heading(counted(len(present), "file"), right=("last changed first", FAINT))
    listed = present[: sheet.folds.get(("files",), _FILES_AT_FIRST)]
    for write in changes.writes(listed):
        _show_file(sheet, write)
    _show_more(sheet, ("files",), len(listed), len(present))


def show_step_changes(sheet: RowSheet, cursor: CursorView) -> None:
    """Each call of the step that has changed files by the cursor, with its diffs."""
    changes, key = cursor.recording.file_changes, ("changes",)
    made: list[PlacedDiff] = changes.between(cursor.latest_work.first - 1, cursor.position)
    shown, position = made[: sheet.folds.get(key, _CHANGES_AT_FIRST)], 0
    for write in changes.writes(shown):
        if write.position != position:
            position = write.position
            sheet.heading(write.author, right=(f"step {write.step}", FAINT), value=write.arguments)
        _show_diff(sheet, write.diff, (*key, position), is_open=len(made) <= _OPEN_AT_FIRST)
    _show_more(sheet, key, len(shown), len(made))


def show_file_diffs(sheet: RowSheet, diffs: list[FileDiff]) -> None:
    key = ("file diffs",)
    shown = diffs[: sheet.folds.get(key, _CHANGES_AT_FIRST)]
    for diff in shown:
        _show_diff(sheet, diff, key, is_open=len(diffs) <= _OPEN_AT_FIRST)
    _show_more(sheet, key, len(shown), len(diffs))


def _show_file(sheet: RowSheet, write: FileWrite) -> None:
    """A file with who last changed it. It unfolds to that change."""
    key = ("file", write.diff.path)
    count = sheet.folds.get(key, 0)
    sheet.add(
        ("▾ " if count else "▸ ", FAINT),
        (write.diff.path, NAME),
        right=(f"step {write.step}  {write.author}", FAINT),
        key=key,
        intent=Unfold(key, 0 if count else _LINES_AT_FIRST),
        value=write.diff.path,
    )
    if count:
        way = (f"Go to step {write.step}: {write.author}", FAINT)
        sheet.add(way, indent=2, key=(*key, "go"), intent=Travel(write.position))
        _show_lines(sheet, file_lines(write.diff), key, count)


def _show_diff(sheet: RowSheet, diff: FileDiff, within: Key, *, is_open: bool) -> None:
    key = (*within, diff.path)
    count = sheet.folds.get(key, _LINES_AT_FIRST * is_open)
    intent = Unfold(key, 0 if count else _LINES_AT_FIRST)
    sheet.add((file_title(diff), f"bold {NAME}"), key=key, intent=intent, value=diff.path)
    if count:
        _show_lines(sheet, file_lines(diff), key, count)


def _show_lines(sheet: RowSheet, lines: Iterable[str], key: Key, count: int) -> None:
    for number, text in enumerate(islice(lines, count + 1)):
        if number == count:
            sheet.add(("… more lines", FAINT), indent=2, intent=Unfold(key, count * 5))
        else:
            sheet.add((text, _STYLES.get(text[0], FAINT)), indent=2, key=(*key, number), value=text)


def _show_more(sheet: RowSheet, key: Key, shown: int, total: int) -> None:
    if total > shown:
        sheet.add((f"… {total - shown:,} more", FAINT), indent=2, intent=Unfold(key, shown * 5))
