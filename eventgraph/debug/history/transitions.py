"""The moments at which a thread's channels change: its inputs, steps and updates."""

from collections.abc import Iterator
from copy import copy
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from eventgraph.core import events as ev
from eventgraph.core.channels import Cell, needs_change
from eventgraph.core.codec.outside import plain
from eventgraph.core.state import Frame, Thread
from eventgraph.log.lineage import Lineage
from eventgraph.log.positions import checkpoint_id
from eventgraph.log.replay import replay, walk
from eventgraph.log.topologies import Topologies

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
    start = replay(lineage, topologies, place).thread if after else Thread()
    before, staged = start.frames.get(ev.TOP), start.staged
    for thread, event in walk(lineage, topologies, after):
        if type(event) in _SOURCES and getattr(event, "scope", ev.TOP) == ev.TOP:
            assert before is not None
            assert isinstance(event, ev.Routed | ev.Updated)
            yield Transition(thread.position, thread.step, event, before, staged)
        # A shallow copy serves: these events replace a frame's parts, and change none in place.
        before, staged = copy(thread.frames.get(ev.TOP)), thread.staged
