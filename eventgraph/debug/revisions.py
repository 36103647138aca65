"""Who changed a workspace's files: each change, with the call that made it.

>>> for write in blame_file(log, "t", "app.py"):
...     print(write.step, write.author, write.diff.kind)
0 (person) added
4 shell {"command": "make format"} changed
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, islice, pairwise, takewhile
from posixpath import normpath
from typing import Any, NamedTuple

from msgspec import Struct

from eventgraph.core import events as ev
from eventgraph.core.errors import InvalidArgument, suggest
from eventgraph.core.showing import bounded
from eventgraph.debug.file_diffs import FileDiff
from eventgraph.debug.steps import with_step_numbers
from eventgraph.debug.text import preview, safe_line
from eventgraph.log.access import read_thread
from eventgraph.log.files import FileHistory
from eventgraph.log.forks import own_key
from eventgraph.log.log import Log
from eventgraph.log.reader import ThreadReader
from eventgraph.log.views import LATEST, checkpoint_id

_ARGUMENT_CHARS_MAX = 80


@bounded
class FileWrite(Struct, frozen=True):
    """A change of one file, and who made it."""

    diff: FileDiff
    step: int
    position: int
    before: str
    """The checkpoint just before the call that made it, or else just before the change."""
    by: str
    """One of "task", "person", "rewind", and "crash" for a change that was found after one."""
    node: str | None
    key: str | None
    """Of the effect, such as "tool:shell". None for a change outside any."""
    arguments: Any
    """A tool's as a dict, and another effect's as its `args` and `kwargs`."""
    child: str | None
    """The thread of the subagent that made it, whose effect is then `child_key`."""
    child_key: str | None

    @property
    def author(self) -> str:
        """A terminal-safe line, such as `shell {"command": "make"}`."""
        if self.child:
            return safe_line(f"{self.child}: {_effect_name(self.child_key or '')}".rstrip(": "))
        who = safe_line(_effect_name(self.key) if self.key else self.node or "")
        if self.arguments:
            who += f" {preview(self.arguments, _ARGUMENT_CHARS_MAX)}"
        note = {"task": "", "crash": "(found after a crash)"}.get(self.by, f"({self.by})")
        return f"{who} {note}".strip()


def _effect_name(key: str) -> str:
    return own_key(key).removeprefix("tool:")


def blame_file(
    log: Log, thread: str, path: str, *, at: int | str | None = None, limit: int | None = None
) -> list[FileWrite]:
    """The changes of a workspace's file up to `at`, oldest first. With `limit`, the last few."""
    if limit is not None and limit < 0:
        raise InvalidArgument(f"`limit` is 0 or more, not {limit}.")
    reader, path = read_thread(log, thread), normpath(path)
    changes = FileChanges(reader)
    until = LATEST if at is None else reader.outline().fold(at).thread.position
    if not (found := changes.of_file(path, until)):
        hint = suggest(path, changes.at(until).entries)
        raise InvalidArgument(f"Thread {thread!r} has recorded no file {path!r} by then. {hint}")
    return changes.writes(found if limit is None else found[max(len(found) - limit, 0) :])


class PlacedDiff(NamedTuple):
    """A change with its event. `call` is the position at which its effect began."""

    diff: FileDiff
    position: int
    step: int
    event: ev.FilesChanged
    call: int | None


class FileChanges:
    """Every change of a thread's files, in order, from a reading that leaves contents alone."""

    def __init__(self, reader: ThreadReader, until: int = LATEST) -> None:
        self._reader, history = reader, FileHistory(reader, until)
        self.at = history.at
        places = dict(islice(_places(reader), len(history.revisions)))
        self.all = [
            PlacedDiff(FileDiff(path, *sides), each.position, step, each.event, call)
            for each in history.revisions
            for step, call in [places[each.position]]
            for path, sides in each.edits.items()
        ]
        self._arguments: dict[int | None, Any] = {None: None}

    def between(self, after: int, until: int) -> list[PlacedDiff]:
        start, stop = (bisect_right(self.all, at, key=_position) for at in (after, until))
        return self.all[start:stop]

    def by_step(self, checkpoints: list[str]) -> tuple[list[list[PlacedDiff]], list[PlacedDiff]]:
        """Each change under the first of the checkpoints that holds it, and those after all."""
        ends = [0, *accumulate((int(each.rpartition("@")[2]) for each in checkpoints), max)]
        return [self.between(*pair) for pair in pairwise(ends)], self.between(ends[-1], LATEST)

    def of_file(self, path: str, until: int) -> list[PlacedDiff]:
        return [each for each in self.between(0, until) if each.diff.path == path]

    def writes(self, changes: list[PlacedDiff]) -> list[FileWrite]:
        """With the arguments of their calls, which takes one fold for all of them."""
        if unread := {each.call for each in changes if each.call} - self._arguments.keys():
            last, effects = max(unread), self._reader.effects(min(unread) - 1)
            for effect in takewhile(lambda effect: effect.position <= last, effects):
                if effect.position in unread:
                    whole = {"args": effect.args, "kwargs": effect.kwargs}
                    given = {name: values for name, values in whole.items() if values}
                    is_tool = effect.kind == "tool" and len(effect.args) == 1
                    self._arguments[effect.position] = effect.args[0] if is_tool else given
        return list(map(self._write, changes))

    def _write(self, change: PlacedDiff) -> FileWrite:
        diff, position, step, event, call = change
        before = checkpoint_id(self._reader.name, max((call or position) - 1, 1))
        who = event.by, event.node, event.key, self._arguments.get(call)
        return FileWrite(diff, step, position, before, *who, event.child, event.child_key)


def _position(change: PlacedDiff) -> int:
    return change.position


def _places(reader: ThreadReader) -> Iterator[tuple[int, tuple[int, int | None]]]:
    """By the position of each change of files: its step, and where its effect began."""
    began: dict[tuple[object, ...], int] = {}
    for entry in with_step_numbers(reader, reader.outline().entries()):
        if isinstance(event := entry.event, ev.EffectStarted | ev.FilesChanged):
            effect = event.node, event.send, event.scope, event.key, event.occurrence
            if isinstance(event, ev.EffectStarted):
                began[effect] = entry.position
            else:
                yield entry.position, (entry.step, began.get(effect))
