"""Channel values and versions, and what a write does to them."""

from collections.abc import Iterable, Mapping
from decimal import Context, localcontext
from typing import TypeAlias

from msgspec import UNSET, Struct

from eventgraph.core.changes import patch
from eventgraph.core.codec.outside import plain
from eventgraph.core.codec.shapes import ANY, dict_pairs, dict_wire
from eventgraph.core.codec.wire import TAG, Wire
from eventgraph.core.events import Change, Write
from eventgraph.core.topology import BUILT_IN_REDUCERS, ChannelSpec

_DECIMALS = Context(prec=1000)  # Not the thread's context: every reader must get the same sum.

Pending: TypeAlias = "tuple[Cell, str, Wire]"


class Cell:
    """A channel's value at one version. Immutable.

    Appends and merges are only noted, and are worked out together when the value is needed. So
    folding a long history, or a wide step, takes linear time.
    """

    __slots__ = ("_content", "version")

    def __init__(self, version: int, content: "Wire | Pending") -> None:
        self.version = version
        self._content = content  # No wire value is a tuple.

    def changed(self, version: int, op: str, operand: Wire) -> "Cell":
        if op == "overwrite":
            return Cell(version, operand)
        if op == "append":
            return Cell(version, (self, op, operand if type(operand) is list else [operand]))
        if op == "merge":
            return Cell(version, (self, op, operand))
        if op == "add":
            return Cell(version, _sum(self.value, operand))
        return Cell(version, patch(self.value, op, operand))

    @property
    def value(self) -> Wire:
        content = self._content
        if type(content) is tuple:
            op = content[1]
            base, operands = self._unwind(op, None)
            combine = _concatenated if op == "append" else _merged
            self._content = content = combine([base.value, *operands])
        return content

    def appended_since(self, version: int) -> list[Wire] | None:
        """The items added since `version`, if appends are known to be all that happened."""
        base, operands = self._unwind("append", version)
        return _concatenated(operands) if base.version == version else None

    def _unwind(self, op: str, stop: int | None) -> "tuple[Cell, list[Wire]]":
        cell, operands = self, []
        while cell.version != stop and type(content := cell._content) is tuple and content[1] == op:
            cell, _, operand = content
            operands.append(operand)
        return cell, operands[::-1]


def _concatenated(lists: Iterable[list[Wire]]) -> list[Wire]:
    joined: list[Wire] = []
    for items in lists:
        joined += items
    return joined


def _merged(dicts: list[Wire]) -> Wire:
    if not any(TAG in wire for wire in dicts):
        return {key: value for wire in dicts for key, value in wire.items()}
    pairs: dict[object, tuple[Wire, Wire]] = {}
    for wire in dicts:
        for key, value in dict_pairs(wire) or ():
            (known,) = plain(dict_wire([(key, None)]))
            pairs[known] = pairs.get(known, (key,))[0], value
    return dict_wire(list(pairs.values()))


def _sum(a: Wire, b: Wire) -> Wire:
    if type(a) is not dict and type(b) is not dict:
        return ANY.encode(a + b)
    with localcontext(_DECIMALS):
        return ANY.encode(plain(a) + plain(b))


class Channels(Struct):
    """Every channel of one graph, and their shared write counter."""

    cells: dict[str, Cell]
    counter: int = 0

    @classmethod
    def initial(cls, specs: Mapping[str, ChannelSpec]) -> "Channels":
        return cls({name: Cell(0, spec.initial) for name, spec in specs.items()})

    def copy(self) -> "Channels":
        """A draft to write to. Once others can see a `Channels`, it is never written again."""
        return Channels(self.cells.copy(), self.counter)

    def write(self, write: Write, reducer: str, change: Change | None = None) -> None:
        """Apply one write. One that went through a custom reducer brings its `change`."""
        op, operand = "overwrite" if write.replace else reducer, write.value
        if change is not None:
            op, operand = change.op, operand if change.value is UNSET else change.value
        cells, version = self.cells, self.counter + 1
        cells[write.channel] = cells[write.channel].changed(version, op, operand)
        self.counter = version


def needs_change(write: Write, reducer: str) -> bool:
    """Whether the outcome of this write is known only to the user's code."""
    return reducer not in BUILT_IN_REDUCERS and not write.replace
