"""Writes tried out on a copy of the channels, which is where custom reducers run."""

from collections.abc import Iterable
from operator import is_
from typing import Any

from eventgraph.core.changes import diff
from eventgraph.core.channels import Channels, needs_change
from eventgraph.core.codec.frozen import FrozenList
from eventgraph.core.codec.shapes import ListShape
from eventgraph.core.codec.wire import Mismatch, Reading, Wire, identical
from eventgraph.core.errors import EventgraphError, InvalidValue
from eventgraph.core.events import Change, Write
from eventgraph.core.limits import check_value
from eventgraph.engine.stepping.outcomes import raised
from eventgraph.engine.values.reading import PRIVATE, Reader


class Draft:
    """`channels` is what the fold will make of the same writes, given `changes`."""

    def __init__(self, reader: Reader, channels: Channels) -> None:
        self._reader = reader
        self.channels = channels.copy()
        self.changes: list[Change] = []

    def write(self, writes: Iterable[Write], node: str | None) -> None:
        """Raises an `EventgraphError` that names `node` if a reducer refuses a write."""
        for write in writes:
            reducer = self._reader.program.channels[write.channel].spec.reducer
            try:
                change = self._reduce(write) if needs_change(write, reducer) else None
                self.channels.write(write, reducer, change)
            except Exception as cause:
                raise _refusal(cause, write.channel, node) from cause
            if change:
                self.changes.append(change)

    def _reduce(self, write: Write) -> Change:
        name = write.channel
        plan, cell = self._reader.program.channels[name], self.channels.cells[name]
        view = self._reader.view(name, cell)
        old = view.value if view.shareable else self._reader.rebuilt(name, cell)
        new = plan.reducer(old, plan.write_shape.decode(write.value, Reading()))
        extends = view.shareable and isinstance(plan.shape, ListShape) and _extends(new, old)
        new = new[len(old) :] if extends else new
        check_value(new, self._reader.program.limits)
        wire = plan.shape.encode(new)
        op, operand = ("append", wire) if extends else diff(cell.value, wire)
        return Change(op) if _is_the_write(op, operand, write.value) else Change(op, operand)


def private(reader: Reader, channels: Channels, writes: list[Write], node: str | None) -> Channels:
    """A copy with `writes`, which the thread never sees."""
    draft = Draft(reader, channels)
    draft.channels.counter = PRIVATE
    draft.write(writes, node)
    return draft.channels


def _extends(new: Any, old: Any) -> bool:
    """Whether `new` begins with the very items of `old`, which then need no second look."""
    lists = type(old) is FrozenList and type(new) in (list, FrozenList)
    return lists and len(new) >= len(old) and all(map(is_, old, new))


def _is_the_write(op: str, operand: Wire, written: Wire) -> bool:
    one_item = op == "append" and type(written) is not list
    return identical(operand, [written] if one_item else written)


def _refusal(cause: Exception, channel: str, node: str | None) -> EventgraphError:
    writer = "the caller's write" if node is None else f"the write of node {node!r}"
    subject = f"The reducer of channel {channel!r}, given {writer},"
    if isinstance(cause, Mismatch):
        subject = f"What the reducer of channel {channel!r} made of {writer}"
        return cause.error(subject, node=node, channel=channel)
    if node is None:
        return InvalidValue(f"{subject} raised {cause!r}. Nothing was stored.", channel=channel)
    return raised(cause, node, subject).error
