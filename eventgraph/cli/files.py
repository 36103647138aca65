"""How a workspace's files look in the commands: coloured diffs, and the same as JSON data."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import structs

from eventgraph.cli import output
from eventgraph.cli.output import Coloured
from eventgraph.debug.file_diffs import FileDiff, file_lines, file_title
from eventgraph.debug.revisions import FileWrite, PlacedDiff
from eventgraph.debug.text import safe_line, value_data

if TYPE_CHECKING:
    from eventgraph.debug import Rewind

_FILES_NAMED = 5
_PATHS_LISTED = 20
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def print_file_diffs(diffs: Iterable[FileDiff]) -> None:
    for diff in diffs:
        output.line(Coloured(file_title(diff), "yellow"))
        print_diff_lines(file_lines(diff))


def print_diff_lines(lines: Iterable[str], indent: int = 2) -> None:
    for line in lines:
        output.line(Coloured(" " * indent + line, _COLOURS.get(line[0])))


def changed_files(changes: Sequence[PlacedDiff]) -> str:
    """Such as "~a.py, +b.py (person)", for one cell of a table."""
    named = [
        file_title(each.diff).replace(" ", "", 1)
        + f" ({each.event.by})" * (each.event.by != "task")
        for each in changes[:_FILES_NAMED]
    ]
    return ", ".join(named) + f" and {len(changes) - len(named):,} more" * (
        len(changes) > len(named)
    )


def listed(paths: Sequence[str]) -> str:
    more = len(paths) - _PATHS_LISTED
    named = ", ".join(map(safe_line, paths[:_PATHS_LISTED])) or "none"
    return f"{named} and {more:,} more" if more > 0 else named


def say_what_stayed(done: "Rewind", *, keep_edits: bool) -> None:
    """Remark on the files that a rewind has not made as they were."""
    for words, paths in (
        ("Your own edits are kept in", done.hand_edits if keep_edits else []),
        ("Not taken back, since your edits touch the same lines", done.conflicts),
        ("Left alone, as ignored or unreadable", done.kept),
    ):
        if paths:
            output.remark(f"{words}: {listed(paths)}.")


def print_file_writes(writes: Iterable[FileWrite], as_json: bool) -> None:
    if as_json:
        output.json_lines(map(_file_write_data, writes))
        return
    for write in writes:
        output.line(Coloured(f"step {write.step}", "cyan"), write.author, f"(from {write.before})")
        print_file_diffs([write.diff])


def with_files(step: dict[str, Any], changes: Sequence[PlacedDiff]) -> dict[str, Any]:
    files = [{"path": c.diff.path, "kind": c.diff.kind, "by": c.event.by} for c in changes]
    return step | {"files": files}


def file_diff_data(diff: FileDiff) -> dict[str, Any]:
    sides = {
        name: file and {"size": file.size, "mode": file.mode, "link": file.is_link}
        for name, file in (("before", diff.before), ("after", diff.after))
    }
    return {"path": diff.path, "kind": diff.kind, **sides, "lines": list(file_lines(diff))}


def _file_write_data(write: FileWrite) -> dict[str, Any]:
    worded = {"diff": file_diff_data(write.diff), "arguments": value_data(write.arguments)}
    return structs.asdict(write) | worded
