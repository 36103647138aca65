"""Blame: who wrote a channel, and who added each item of a list."""

from collections.abc import Iterator
from copy import copy
from itertools import islice
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from eventgraph.core import events as ev
from eventgraph.core.channels import Cell, diff, needs_change, patch
from eventgraph.core.codec.untyped import plain
from eventgraph.core.errors import InvalidArgument, UnknownChannel, suggest
from eventgraph.core.state import Frame, Thread
from eventgraph.log.log import Log
from eventgraph.log.reader import Lineage, Topologies, fold_to, walk
from eventgraph.log.views import LATEST, checkpoint_id

# The moments at which a thread's channels change: its inputs, steps and updates.


Source = Literal["input", "step", "update"]


class ChannelWrite(Struct, frozen=True):
    """A write that took effect."""

    channel: str
    version: int
    step: int
    """Its step or, for an input or an update, the last step before it."""
    position: int
    """Of the event with which it took effect."""
    source: Source
    node: str | None
    """None for a caller's write. What a subgraph wrote is its host's."""
    send: int | None
    """Which Send of the step its task was, if one."""
    value: Any
    """What was handed to the reducer, as plain data."""
    replace: bool


class Applied(NamedTuple):
    write: ChannelWrite
    stored: ev.Write
    old: Cell
    new: Cell


class Transition(NamedTuple):
    """An event that applies writes, and its graph's frame just before it."""

    position: int
    step: int
    event: ev.Routed | ev.Updated
    before: Frame
    staged: list[ev.Write]

    @property
    def source(self) -> Source:
        return _SOURCES[type(self.event)]

    def applied(self) -> Iterator[Applied]:
        """Its writes in the order of their versions, each with what it did to its channel."""
        channels, changes = self.before.channels.copy(), iter(self.event.changes)
        place = self.step, self.position, self.source
        for node, send, write in self._writes():
            name, old = write.channel, channels.cells[write.channel]
            reducer = self.before.topology.channels[name].reducer
            channels.write(write, reducer, next(changes) if needs_change(write, reducer) else None)
            value = plain(write.value)
            made = ChannelWrite(name, channels.counter, *place, node, send, value, write.replace)
            yield Applied(made, write, old, channels.cells[name])

    def _writes(self) -> list[tuple[str | None, int | None, ev.Write]]:
        if self.source == "step":
            return [(*key, write) for key, task in self.before.in_order() for write in task.writes]
        return [(None, None, write) for write in self.staged]


_SOURCES: dict[type[ev.Event], Source] = {
    ev.TurnStarted: "input",
    ev.StepCommitted: "step",
    ev.Updated: "update",
}


def transitions(lineage: Lineage, topologies: Topologies, after: int) -> Iterator[Transition]:
    """The inputs, steps and updates past position `after`."""
    place = checkpoint_id(lineage.row.name, after)
    start = fold_to(lineage, topologies, place).thread if after else Thread()
    before, staged = start.frames.get(ev.TOP), start.staged
    for thread, event in walk(lineage, topologies, after):
        if type(event) in _SOURCES and event.scope == ev.TOP:
            assert before is not None
            assert isinstance(event, ev.Routed | ev.Updated)
            yield Transition(thread.position, thread.step, event, before, staged)
        # A shallow copy serves: these events replace a frame's parts, and change none in place.
        before, staged = copy(thread.frames.get(ev.TOP)), thread.staged


# Blame: who wrote a channel, and who added each item of a list.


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
    folded = fold_to(log._threads.lineage(thread), log._threads.topologies, at).thread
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
