"""How a workspace's files differ between two places, and that as lines for people.

A file's bytes are read only when its lines are asked for.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from eventgraph.core.alignment import unequal_runs
from eventgraph.core.charsets import as_text_file
from eventgraph.core.showing import bounded
from eventgraph.debug.text import counted, safe_line
from eventgraph.log.files import Files, StoredFile, edits_between

_CONTEXT_LINES = 3
_COMPARED_BYTES_MAX = 5_000_000
_LINE_CHARS_MAX = 1000


@bounded
class FileDiff(Struct, frozen=True):
    """A file that differs between two places. It is None on a side that lacks it."""

    path: str
    before: StoredFile | None
    after: StoredFile | None

    @property
    def kind(self) -> Literal["added", "removed", "changed"]:
        return "added" if self.before is None else "removed" if self.after is None else "changed"


def diff_files(before: Files, after: Files) -> list[FileDiff]:
    """By path. The two may be of different threads."""
    edits = edits_between(before.entries, after.entries)
    return [FileDiff(path, *sides) for path, sides in edits.items()]


def file_title(diff: FileDiff) -> str:
    """A terminal-safe line, such as `~ app.py`, with what the lines of its diff do not show."""
    old, new = diff.before, diff.after
    notes = ["link"] if (last := new or old) and last.is_link else []
    if old and new and old.is_link and not new.is_link:
        notes.append("was a link")
    elif old and new and old.mode != new.mode and not new.is_link:
        notes.append(f"mode {old.mode:o} -> {new.mode:o}")
    sign = {"added": "+", "removed": "-", "changed": "~"}[diff.kind]
    return f"{sign} {safe_line(diff.path)}" + f" ({', '.join(notes)})" * bool(notes)


def file_lines(diff: FileDiff) -> Iterator[str]:
    """Terminal-safe lines in the form of a unified diff. A binary or huge file has its sizes."""
    sides = diff.before, diff.after
    sizes = " -> ".join(counted(side.size, "byte") for side in sides if side)
    if any(side and side.size > _COMPARED_BYTES_MAX for side in sides):
        yield f"= too large to compare, {sizes}"
        return
    data = [side.read() if side else b"" for side in sides]
    old, new = map(as_text_file, data)
    if old is None or new is None:
        yield f"= binary, {sizes}"
    elif old.text != new.text:
        yield from _hunks(_lines(old.text, diff.before), _lines(new.text, diff.after))
    elif data[0] != data[1]:
        yield f"= the same text in another encoding, {sizes}"


def _lines(text: str, file: StoredFile | None) -> list[str]:
    *ended, rest = (f"{text}\n" if file and file.is_link else text).split("\n")
    return [f"{line}\n" for line in ended] + [rest] * bool(rest)


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    shows_ends = len({line.endswith("\r\n") for line in old + new if line.endswith("\n")}) > 1
    for runs in _nearby(unequal_runs(old, new)):
        at = max(runs[0][0].start - _CONTEXT_LINES, 0)
        stop = min(runs[-1][0].stop + _CONTEXT_LINES, len(old))
        new_at = at + runs[0][1].start - runs[0][0].start
        new_stop = stop + runs[-1][1].stop - runs[-1][0].stop
        yield f"@@ -{_span(at, stop)} +{_span(new_at, new_stop)} @@"
        for removed, added in runs:
            yield from _shown(" ", old[at : removed.start], shows_ends)
            yield from _shown("-", old[removed.start : removed.stop], shows_ends)
            yield from _shown("+", new[added.start : added.stop], shows_ends)
            at = removed.stop
        yield from _shown(" ", old[at:stop], shows_ends)


def _nearby(runs: Iterable[tuple[range, range]]) -> Iterator[list[tuple[range, range]]]:
    """The runs in groups whose lines of context touch."""
    group: list[tuple[range, range]] = []
    for run in runs:
        if group and run[0].start - group[-1][0].stop > 2 * _CONTEXT_LINES:
            yield group
            group = []
        group.append(run)
    yield group


def _span(start: int, stop: int) -> str:
    return f"{start + (stop > start)},{stop - start}"


def _shown(sign: str, lines: list[str], shows_ends: bool) -> Iterator[str]:
    """A carriage return is shown only where the lines do not all end alike."""
    for line in lines:
        text = line.removesuffix("\n") if shows_ends else line.removesuffix("\n").removesuffix("\r")
        more = "…" * (len(text) > _LINE_CHARS_MAX)
        yield sign + safe_line(text[:_LINE_CHARS_MAX].expandtabs(4)) + more
        if not line.endswith("\n"):
            yield "\\ no line end"
