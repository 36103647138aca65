"""Keeping a person's edits through a rewind, by making them again on the earlier files.

    At the checkpoint   After the agent   After the person   Kept
    a = 1               a = 2             a = 2              a = 1
    b = 1               b = 1             b = 1              b = 1
    c = 1               c = 1             c = 3              c = 3

An edit that touches what the agent changed cannot be told apart from it. That is a conflict, and
the file is then as the person left it, since their work matters more than the undo.
"""

from collections.abc import Iterable
from functools import partial
from itertools import pairwise

from eventgraph.core.alignment import unequal_runs
from eventgraph.log.files import FileEdits, Files, FileVersion, StoredFile, version_of

_MERGED_BYTES_MAX = 5_000_000


def with_edits(files: Files, by_hand: Iterable[FileEdits]) -> tuple[Files, list[str]]:
    """The files after those edits, and the paths that had a conflict."""
    merged: dict[str, StoredFile | None] = dict(files.entries)
    conflicts = set()
    for edits in by_hand:
        for path, (old, new) in edits.items():
            earlier = merged.get(path)
            if version_of(earlier) in (version_of(old), version_of(new)):
                merged[path] = new
            elif old and new and earlier and (both := _merged_file(old, new, earlier)):
                merged[path] = both
            else:
                merged[path] = new
                conflicts.add(path)
    unresolved = (p for p in conflicts if version_of(merged[p]) != version_of(files.entries.get(p)))
    return Files({path: file for path, file in merged.items() if file}), sorted(unresolved)


def _merged_file(base: StoredFile, one: StoredFile, other: StoredFile) -> StoredFile | None:
    """With what each of the two has changed in `base`. None for a conflict."""
    sides = base, one, other
    if any(side.is_link or side.size > _MERGED_BYTES_MAX for side in sides):
        return None
    contents = [side.read() for side in sides]
    if any(b"\0" in content for content in contents):
        return None
    if (lines := _merged_lines(*map(_lines, contents))) is None:
        return None
    content, mode = "".join(lines).encode("latin-1"), (other if one.mode == base.mode else one).mode
    version = FileVersion.of(content, mode)
    return StoredFile(version, len(content), one.position, partial(bytes, content))


def _lines(content: bytes) -> list[str]:
    """Latin-1 has a character for each byte, so a text in any encoding comes back unchanged."""
    return [line.decode("latin-1") for line in content.splitlines(keepends=True)]


def _merged_lines(base: list[str], one: list[str], other: list[str]) -> list[str] | None:
    """None unless an unchanged line lies between any two different changes."""
    changes = sorted(
        {
            (old.start, old.stop, tuple(side[new.start : new.stop]))
            for side in (one, other)
            for old, new in unequal_runs(base, side)
        }
    )
    if any(start <= stop for (_, stop, _), (start, _, _) in pairwise(changes)):
        return None
    lines, at = list[str](), 0
    for start, stop, replacement in changes:
        lines += [*base[at:start], *replacement]
        at = stop
    return lines + base[at:]
