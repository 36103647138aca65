"""Channel values as code reads them: typed, and safe from changes in place."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from functools import partial
from typing import Any

from msgspec import Struct

from eventgraph.core.channels import Cell, Channels
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import FrozenDict, FrozenList, Mismatch, Reading, Wire
from eventgraph.core.errors import GraphChanged, UnknownChannel, suggest
from eventgraph.graph.program import Program

PRIVATE = -(2**62)
"""A counter for a copy that is thrown away, so that its versions are never taken for real ones."""


_CONTAINERS = frozenset({FrozenList, FrozenDict, tuple})


class _MissingChannel(UnknownChannel, KeyError):
    __str__ = Exception.__str__  # KeyError would quote it.


class State(FrozenDict):
    """What a node or a route is given."""

    __slots__ = ()

    def __missing__(self, name: str) -> Any:
        raise _MissingChannel(f"There is no channel {name!r}. {suggest(name, self)}", channel=name)


class _RebuildingState(State):
    """Holds sets or mutable objects. Each is rebuilt on its first read, for this reader alone."""

    __slots__ = ("unread",)
    unread: dict[str, Callable[[], Any]]

    def __getitem__(self, name: str) -> Any:
        if rebuild := self.unread.get(name):
            dict.__setitem__(self, name, rebuild())
            self.unread.pop(name, None)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        # With this defined, `dict(state)`, `{**state}` and `state.copy()` use `__getitem__`.
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        return ItemsView(self)

    def values(self) -> ValuesView[Any]:  # type: ignore[override]
        return ValuesView(self)


class View(Struct, frozen=True):
    version: int
    value: Any
    shareable: bool
    length: int | None = None
    """Of a list. C code such as `heapq` can change even a frozen one, and this notices."""


class StateReader:
    """Reads one graph's channels during one call. It keeps the latest view of each channel, so an
    unchanged value costs nothing, and an append only its new items.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self._latest: dict[str, View] = {}

    def state(self, channels: Channels) -> State:
        values, unread = {}, {}
        for name in self.program.channels:
            cell = channels.cells[name]
            view = self.view(name, cell)
            values[name] = view.value
            if not view.shareable:
                unread[name] = partial(self.rebuilt, name, cell)
        if not unread:
            return State(values)
        state = _RebuildingState(values)
        state.unread = unread  # type: ignore[assignment]
        return state

    def value(self, name: str, cell: Cell) -> Any:
        """One channel's value, for one reader."""
        view = self.view(name, cell)
        return view.value if view.shareable else self.rebuilt(name, cell)

    def rebuilt(self, name: str, cell: Cell) -> Any:
        return self._decode(name, cell.value, Reading(frozen=True))

    def copies(self, channels: Channels) -> dict[str, Any]:
        """Every value, as ordinary lists and dicts that are the caller's to keep."""
        return {name: self._copy(name, cell) for name, cell in channels.cells.items()}

    def _copy(self, name: str, cell: Cell) -> Any:
        plan = self.program.channels.get(name)
        if plan is None:
            return plain(cell.value)
        if plan.spec.reducer == "append" and name in self._latest:
            view = self.view(name, cell)
            if view.shareable and _CONTAINERS.isdisjoint(map(type, view.value)):
                return list(view.value)  # Frozen objects, such as messages, need no rebuilding.
        return self._decode(name, cell.value, Reading())

    def known(self, name: str, cell: Cell) -> View | None:
        """The view of `cell`, if it has been made already."""
        latest = self._latest.get(name)
        return latest if latest and latest.version == cell.version else None

    def view(self, name: str, cell: Cell) -> View:
        latest = self._latest.get(name)
        if latest and latest.length is not None and latest.length != len(latest.value):
            latest = None
        if latest and latest.version == cell.version:
            return latest
        view = self._build(name, cell, latest)
        if cell.version >= (latest.version if latest else 0):
            self._latest[name] = view
        return view

    def _build(self, name: str, cell: Cell, latest: View | None) -> View:
        if latest and latest.length is not None:
            added = cell.appended_since(latest.version)
            if added is not None:
                reading, value = Reading(frozen=True), FrozenList(latest.value)
                list.extend(value, self._decode(name, added, reading))
                return View(cell.version, value, latest.shareable and reading.shareable, len(value))
        wire = cell.value
        if type(wire) in self.program.channels[name].shape.verbatim:
            return View(cell.version, wire, True)
        reading = Reading(frozen=True)
        value = self._decode(name, wire, reading)
        length = len(value) if type(value) is FrozenList else None
        return View(cell.version, value, reading.shareable, length)

    def _decode(self, name: str, wire: Wire, reading: Reading) -> Any:
        shape = self.program.channels[name].shape
        try:
            return None if wire is None else shape.decode(wire, reading)
        except Mismatch as mismatch:
            difference = str(mismatch.error(f"the stored value of channel {name!r}"))
            raise GraphChanged(
                f"As the graph now declares it, {difference} Restore the type, or write a value "
                "that fits with update_state and Replace. A `Log` still shows the stored one.",
                differences=[difference],
            ) from None


class LazyState(Mapping[str, Any]):
    """The `state` of a stream event. Nothing is worked out until it is read."""

    __slots__ = ("_channels", "_reader", "_values")

    def __init__(self, reader: StateReader, channels: Channels | Callable[[], Channels]) -> None:
        self._reader, self._channels = reader, channels
        self._values: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            if not isinstance(self._channels, Channels):
                self._channels = self._channels()
            if name not in self._reader.program.channels:
                raise KeyError(name)
            self._values[name] = self._reader.value(name, self._channels.cells[name])
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader.program.channels)

    def __len__(self) -> int:
        return len(self._reader.program.channels)

    def __repr__(self) -> str:
        return repr(dict(self))
