"""Blame: who wrote a channel or a part of its value, and who added each item of a list.

Each write raises its channel's version, and knows the version that it replaced. So a channel's
history is a chain, which is followed back from snapshot to snapshot without folding the rest.
"""

from collections.abc import Iterator
from copy import copy
from itertools import islice
from typing import Any, Literal, NamedTuple

from msgspec import UNSET, Struct
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.channels import diff, patch
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import TAG, Wire, equivalent
from eventgraph.core.errors import InvalidArgument, UnknownChannel, suggest
from eventgraph.core.fold import AppliedWrite
from eventgraph.core.showing import bounded
from eventgraph.core.state import Thread
from eventgraph.debug.paths import ValuePath, opened, part_at, split_path
from eventgraph.log.access import read_thread
from eventgraph.log.log import Log
from eventgraph.log.reader import FoldedEvent, ThreadReader
from eventgraph.log.views import LATEST

Source = Literal["input", "step", "update"]

SOURCES: dict[type[ev.Event], Source] = {
    ev.TurnStarted: "input",
    ev.StepCommitted: "step",
    ev.Updated: "update",
}
"""The events that apply writes."""


class _Written(NamedTuple):
    move: FoldedEvent
    applied: AppliedWrite
    reducer: str
    """The one that was applied."""

    def passes_over(self, path: ValuePath) -> bool:
        """Whether it is a merge of other keys, which can be told without working out the dict."""
        entries = self.applied.write.value
        is_plain = self.reducer == "merge" and type(entries) is dict and TAG not in entries
        return is_plain and str(path[0]) not in entries


@bounded
class ChannelWrite(Struct, frozen=True):
    """A write that took effect."""

    channel: str
    version: int
    step: int
    """Its step or, for an input or an update, the last step before it."""
    position: int
    """The position of the event with which it took effect."""
    source: Source
    node: str | None
    """None for a caller's write. What a subgraph wrote is its host's."""
    send: int | None
    """Which Send of the step its task was, if one."""
    value: Any
    """What was handed to the reducer, as plain data."""
    replace: bool
    before: Any = UNSET
    """The list, dict or text that it overwrote with another. Else `msgspec.UNSET`."""
    path: ValuePath = ()
    """If a path was followed, `before` and `value` are what was there, or `msgspec.UNSET`."""


@bounded
class Item(Struct, frozen=True):
    """An item of a list, and the write that put it there: None for one of the initial value."""

    index: int
    value: Any
    write: ChannelWrite | None


def blame(
    log: Log, thread: str, channel: str, *, at: int | str | None = None, limit: int | None = None
) -> list[ChannelWrite]:
    """The writes to `channel` up to `at`, oldest first. With `limit`, only the last so many.

    Given a path such as "terms.tax.parts[0]", it has only the writes that changed what is there.

    The time taken follows the writes returned, and hardly the length of the thread.
    """
    if limit is not None and limit < 0:
        raise InvalidArgument(f"`limit` is 0 or more, not {limit}.")
    reader = read_thread(log, thread)
    end, name, path = _locate(reader, channel, at)
    if not path:
        history = _newest_first(reader, name, end)
        return [_channel_write(each) for each in islice(history, limit)][::-1]
    changes = list(islice(_changes_at(reader, name, path, end), limit))
    if not changes and limit != 0:
        _check_is_there(channel, end.top.channels.cells[name].value, path)
    return [change.write for change in reversed(changes)]


def writes_after(log: Log, thread: str, channel: str, position: int) -> Iterator[ChannelWrite]:
    """The writes to `channel` that take effect past `position`, oldest first, read as needed.

    Given a path, it has only the writes that changed what is there, as `blame` has.
    """
    reader = read_thread(log, thread)
    for written in _applied_after(reader, position):
        applied = written.applied
        if applied.write.channel == channel:
            yield _channel_write(written)
        elif channel.startswith(applied.write.channel):
            name, path = split_path(channel, written.move.thread.top.channels.cells)
            if name == applied.write.channel and not written.passes_over(path):
                old, new = part_at(applied.old.value, path), part_at(applied.new.value, path)
                yield from (each.write for each in _if_changed(written, path, old, new))


def blame_items(log: Log, thread: str, channel: str, *, at: int | str | None = None) -> list[Item]:
    """Each item that the list in `channel` holds at `at`, with the write that added it.

    A write of a whole list gets only the items that it did not keep from the one before.
    """
    reader = read_thread(log, thread)
    end, name, path = _locate(reader, channel, at)
    items = end.top.channels.cells[name].value
    if path:
        _check_is_there(channel, items, path)
        return _items_at(channel, part_at(items, path), _changes_at(reader, name, path, end))
    if type(items) is not list:
        raise InvalidArgument(f"Channel {channel!r} holds no list there, so it has no items.")
    history = list(_newest_first(reader, channel, end))[::-1]
    initial = history[0].applied.old.value if history else items
    origins: list[ChannelWrite | None] = [None] * len(initial) if type(initial) is list else []
    for written in history:
        origins = _origins_after(origins, written.applied, _channel_write(written))
    return [Item(i, *pair) for i, pair in enumerate(zip(plain(items), origins, strict=True))]


def channel_writes(move: FoldedEvent) -> list[ChannelWrite]:
    """What an input, a step or an update wrote to the channels of the thread's own graph."""
    return list(map(_channel_write, _written_by(move)))


def _written_by(move: FoldedEvent) -> list[_Written]:
    """Call it before the walk goes on, since a later graph may have other reducers."""
    specs = move.thread.top.topology.channels if move.writes else {}
    return [
        _Written(
            move, each, "overwrite" if each.write.replace else specs[each.write.channel].reducer
        )
        for each in move.writes
        if each.scope == ev.TOP
    ]


def _channel_write(written: _Written) -> ChannelWrite:
    move, applied, overwrites = written.move, written.applied, written.reducer == "overwrite"
    write, (node, send) = applied.write, applied.task or (None, None)
    place = move.step, move.position, SOURCES[type(move.event)]
    value = plain(applied.new.value if overwrites else write.value)
    has_parts = overwrites and isinstance(value, list | tuple | dict | str)
    old = plain(applied.old.value) if has_parts else UNSET
    before = old if type(old) is type(value) else UNSET
    return ChannelWrite(
        write.channel, applied.new.version, *place, node, send, value, write.replace, before
    )


def _origins_after(
    origins: list[ChannelWrite | None], applied: AppliedWrite, write: ChannelWrite
) -> list[ChannelWrite | None]:
    """The write that each item comes from, once this write has changed the list."""
    old, new = applied.old, applied.new
    added = new.appended_since(old.version)
    if added is None:
        return _origins_between(origins, old.value, new.value, write)
    origins += [write] * len(added)
    return origins


def _origins_between(
    origins: list[ChannelWrite | None], old: Wire, new: Wire, write: ChannelWrite
) -> list[ChannelWrite | None]:
    op, operand = diff(old, new)
    if op == "append":
        origins += [write] * len(operand)
        return origins
    if op == "splice":
        start, stop, added, tail = operand
        return list(patch(origins, op, [start, stop, [write] * len(added), tail]))
    return [write] * len(new) if type(new) is list else []


def _locate(reader: ThreadReader, text: str, at: int | str | None) -> tuple[Thread, str, ValuePath]:
    """The thread at `at`, and the channel and the path inside it that `text` names."""
    folded, thread = reader.fold(at).thread, reader.name
    known = folded.top.channels.cells
    channel, path = split_path(text, known)
    if channel not in known:
        message = f"Thread {thread!r} has no channel {channel!r}. {suggest(channel, known)}"
        raise UnknownChannel(message, thread=thread, channel=channel)
    return folded, channel, path


def _newest_first(reader: ThreadReader, channel: str, end: Thread) -> Iterator[_Written]:
    """Goes back from snapshot to snapshot, and folds only where the channel's version moved.

    It follows versions and not the name, which a change of graph may have replaced. A snapshot
    may be as large as a whole chat, so while it finds writes, it goes back further each time.
    """
    position, version, stride = end.position, end.top.channels.cells[channel].version, 1
    while version:
        start = reader.snapshot(position - stride, LATEST) or Thread()
        stride, position = 2 * (position - start.position), start.position
        if start.frames and start.top.channels.counter >= version:
            stride = 1
            continue
        by_version: dict[int, _Written] = {}
        for written in _applied_after(reader, start):
            by_version[written.applied.new.version] = written
            if written.applied.new.version == version:
                break
        while found := by_version.get(version):
            yield found
            version = found.applied.old.version


def _applied_after(reader: ThreadReader, after: int | Thread) -> Iterator[_Written]:
    """The writes to the channels of the thread's own graph that take effect past `after`."""
    for move in reader.walk(after, only=tuple(SOURCES)):
        yield from _written_by(move)


# Following a path inside a value


class _PartChange(NamedTuple):
    write: ChannelWrite
    old: Wire
    new: Wire


def _changes_at(
    reader: ThreadReader, channel: str, path: ValuePath, end: Thread
) -> Iterator[_PartChange]:
    """The writes that changed what is at `path`, newest first."""
    value = copy(end.top.channels.cells[channel].value)
    for written in _newest_first(reader, channel, end):
        if written.passes_over(path):
            continue
        cell, new = written.applied.old, part_at(value, path)
        added = written.applied.new.appended_since(cell.version)
        if added is not None and len(value) > len(added):
            del value[len(value) - len(added) :]  # It saves joining all the earlier appends.
        else:
            value = copy(cell.value)
        yield from _if_changed(written, path, part_at(value, path), new)


def _if_changed(written: _Written, path: ValuePath, old: Wire, new: Wire) -> Iterator[_PartChange]:
    if old is not new and (old is UNSET or new is UNSET or not equivalent(old, new)):
        before, after = (side if side is UNSET else plain(side) for side in (old, new))
        write = replace(_channel_write(written), before=before, value=after, path=path)
        yield _PartChange(write, old, new)


def _items_at(text: str, part: Wire, newest_first: Iterator[_PartChange]) -> list[Item]:
    if not isinstance(opened(part)[0], list):
        raise InvalidArgument(f"{text!r} holds no list there, so it has no items.")
    changes = list(newest_first)[::-1]
    origins: list[ChannelWrite | None] = [None] * len(_items(changes[0].old if changes else part))
    for write, old, new in changes:
        origins = _origins_between(origins, _items(old), _items(new), write)
    pairs = zip(plain(_items(part)), origins, strict=True)
    return [Item(index, *pair) for index, pair in enumerate(pairs)]


def _items(value: Wire) -> list[Wire]:
    parts, _ = opened(value)
    return parts if isinstance(parts, list) else []


def _check_is_there(text: str, value: Wire, path: ValuePath) -> None:
    for key in path:
        parts, _ = opened(value)
        if (value := part_at(value, (key,))) is UNSET:
            if isinstance(parts, dict) and parts:
                advice = suggest(str(key), list(map(str, parts)))
            else:
                advice = f"What precedes it has {len(parts or ()):,} items."
            raise InvalidArgument(f"There is nothing at {key!r} in {text!r}. {advice}")
