"""Blame: who wrote a channel, and who added each item of a list."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec import Struct

from eventgraph.core.changes import diff, patch
from eventgraph.core.codec.outside import plain
from eventgraph.core.errors import InvalidArgument, UnknownChannel, suggest
from eventgraph.core.state import Thread
from eventgraph.debug.history.transitions import Applied, ChannelWrite, Transition, transitions
from eventgraph.log.log import Log
from eventgraph.log.positions import LATEST
from eventgraph.log.replay import replay


class Item(Struct, frozen=True):
    """An item of a list, and the write that put it there: None for one of the initial value."""

    index: int
    value: Any
    write: ChannelWrite | None


def blame(
    log: Log, thread: str, channel: str, *, at: int | str | None = None, limit: int | None = None
) -> list[ChannelWrite]:
    """The writes to `channel` up to `at`, oldest first. With `limit`, only the last so many.

    The time taken follows the writes returned, and hardly the length of the thread.
    """
    if limit is not None and limit < 0:
        raise InvalidArgument(f"`limit` is 0 or more, not {limit}.")
    history = _newest_first(log, thread, channel, _folded(log, thread, channel, at))
    return [applied.write for applied in islice(history, limit)][::-1]


def writes_after(log: Log, thread: str, channel: str, position: int) -> Iterator[ChannelWrite]:
    """The writes to `channel` that take effect past `position`, oldest first, read as needed."""
    threads = log._threads
    for transition in transitions(threads.lineage(thread), threads.topologies, position):
        yield from (each.write for each in transition.applied() if each.write.channel == channel)


def blame_items(log: Log, thread: str, channel: str, *, at: int | str | None = None) -> list[Item]:
    """Each item that the list in `channel` holds at `at`, with the write that added it.

    A write of a whole list gets only the items that it did not keep from the one before.
    """
    end = _folded(log, thread, channel, at)
    items = end.top.channels.cells[channel].value
    if type(items) is not list:
        raise InvalidArgument(f"Channel {channel!r} holds no list there, so it has no items.")
    history = list(_newest_first(log, thread, channel, end))[::-1]
    initial = history[0].old.value if history else items
    origins: list[ChannelWrite | None] = [None] * len(initial) if type(initial) is list else []
    for applied in history:
        origins = _origins_after(origins, applied)
    return [Item(i, *pair) for i, pair in enumerate(zip(plain(items), origins, strict=True))]


def _origins_after(
    origins: list[ChannelWrite | None], applied: Applied
) -> list[ChannelWrite | None]:
    write, _, old, new = applied
    added = new.appended_since(old.version)
    op, operand = ("append", added) if added is not None else diff(old.value, new.value)
    if op == "append":
        origins += [write] * len(operand)
        return origins
    if op == "splice":
        start, stop, added, tail = operand
        return list(patch(origins, op, [start, stop, [write] * len(added), tail]))
    return [write] * len(new.value) if type(new.value) is list else []


def _folded(log: Log, thread: str, channel: str, at: int | str | None) -> Thread:
    folded = replay(log._threads.lineage(thread), log._threads.topologies, at).thread
    known = folded.top.channels.cells
    if channel not in known:
        message = f"Thread {thread!r} has no channel {channel!r}. {suggest(channel, known)}"
        raise UnknownChannel(message, thread=thread, channel=channel)
    return folded


def _newest_first(log: Log, thread: str, channel: str, end: Thread) -> Iterator[Applied]:
    """Goes back from snapshot to snapshot, and folds only where the channel's version moved.

    It follows versions and not the name, which a change of graph may have replaced.
    """
    lineage, topologies = log._threads.lineage(thread), log._threads.topologies
    position, version = end.position, end.top.channels.cells[channel].version
    while version:
        start = lineage.snapshot(position - 1, LATEST) or Thread()
        if not start.frames or start.top.channels.counter < version:
            by_version = _applied_up_to(transitions(lineage, topologies, start.position), version)
            while applied := by_version.get(version):
                yield applied
                version = applied.old.version
        position = start.position


def _applied_up_to(stretch: Iterator[Transition], version: int) -> dict[int, Applied]:
    by_version: dict[int, Applied] = {}
    while version not in by_version:
        by_version |= {each.write.version: each for each in next(stretch).applied()}
    return by_version
