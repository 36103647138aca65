"""How a workspace's files look in the commands: coloured diffs, and the same as JSON data."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import structs

from eventgraph.cli import output
from eventgraph.cli.output import Coloured
from eventgraph.debug.file_diffs import FileDiff, file_lines, file_title
from eventgraph.debug.revisions import FileWrite, PlacedDiff
from eventgraph.debug.text import value_data

_FILES_NAMED = 5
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
