"""Channel values and versions, what a write does to them, and how values are stored as changes.

Each write gives its channel a new `Cell`, whose version is the count of writes to all channels of
the graph so far. The built-in reducers are applied here. A custom reducer is the user's code, so
the log stores its outcome as a change to the previous value: `diff` makes one and `patch` applies
it. An effect's arguments are shortened in the same way.

In an outline (see `core.large`), what depends on the inside of a stand-in is a stand-in too.
"""

from collections.abc import Iterable, Mapping
from decimal import Context, localcontext
from typing import TypeAlias

from msgspec import UNSET, Struct

from eventgraph.core.codec.shapes import ANY, dict_pairs, dict_wire
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import (
    BORROWED,
    STAND_IN,
    TAG,
    Wire,
    identical,
    tag_of,
    tagged,
    to_json,
)
from eventgraph.core.events import Change, Value, Write
from eventgraph.core.large import has_stand_in
from eventgraph.core.topology import BUILT_IN_REDUCERS, ChannelSpec

_DECIMALS = Context(prec=1000)  # Not the thread's context: every reader must get the same sum.
_UNKNOWN = tagged(STAND_IN, "<large data>")

Pending: TypeAlias = "tuple[Cell, str, Wire]"


class Cell:
    """A channel's value at one version. Immutable.

    Appends and merges are only noted, and are worked out together when the value is needed. So
    folding a long history, or a wide step, takes linear time.
    """

    __slots__ = ("_worked_out", "content", "version")

    def __init__(self, version: int, content: "Wire | Pending") -> None:
        self.version = version
        self.content = content
        """The value or, as a tuple, which no wire value is, the changes still to work out."""
        self._worked_out: Pending | None = None
        """Those changes, until a later cell's are worked out. A reader may still want them."""

    def changed(self, version: int, op: str, operand: Wire) -> "Cell":
        if op == "overwrite":
            return Cell(version, operand)
        if op == "append":
            return Cell(version, (self, op, operand if type(operand) is list else [operand]))
        if op == "merge":
            return Cell(version, (self, op, operand))
        if op == "add":
            return Cell(version, _sum(self.value, operand))
        return Cell(version, _patched(self.value, op, operand))

    @property
    def value(self) -> Wire:
        content = self.content
        if type(content) is tuple:
            op = content[1]
            base, operands = self._unwind(op, None)
            combine = _concatenated if op == "append" else _merged
            self._worked_out, content = content, combine([base.value, *operands])
            self.content, base._worked_out = content, None
        return content

    def appended_since(self, version: int) -> list[Wire] | None:
        """The items added since `version`, if appends are known to be all that happened."""
        base, operands = self._unwind("append", version)
        return _concatenated(operands) if base.version == version else None

    def merged_since(self, version: int) -> Wire:
        """The entries written since `version`, if merges are known to be all that happened."""
        base, operands = self._unwind("merge", version)
        return _merged(operands) if base.version == version else None

    def _unwind(self, op: str, stop: int | None) -> "tuple[Cell, list[Wire]]":
        """Go back to the version `stop` or, without one, to the last value that is worked out."""
        cell, operands = self, []
        while cell.version != stop:
            if type(change := cell.content) is not tuple:
                change = None if stop is None else cell._worked_out
            if change is None or change[1] != op:
                break
            cell, _, operand = change
            operands.append(operand)
        return cell, operands[::-1]


def _concatenated(lists: Iterable[Wire]) -> list[Wire]:
    joined: list[Wire] = []
    for items in lists:
        joined += [items] if type(items) is dict and tag_of(items) == STAND_IN else items
    return joined


def _merged(dicts: list[Wire]) -> Wire:
    if not any(TAG in wire for wire in dicts):
        merged: dict[str, Wire] = {}
        for wire in dicts:
            merged.update(wire)
        return merged
    if any(tag_of(wire) == STAND_IN for wire in dicts):
        return _UNKNOWN
    pairs: dict[object, tuple[Wire, Wire]] = {}
    for wire in dicts:
        for key, value in dict_pairs(wire) or ():
            (known,) = plain(dict_wire([(key, None)]))
            pairs[known] = pairs.get(known, (key,))[0], value
    return dict_wire(list(pairs.values()))


def _sum(a: Wire, b: Wire) -> Wire:
    if type(a) is not dict and type(b) is not dict:
        return ANY.encode(a + b)
    if STAND_IN in (tag_of(a), tag_of(b)):
        return _UNKNOWN
    with localcontext(_DECIMALS):
        return ANY.encode(plain(a) + plain(b))


def _patched(old: Wire, op: str, operand: Wire) -> Wire:
    """`patch`, which also takes the values of an outline."""
    if op != "overwrite" and tag_of(old) == STAND_IN:
        return old
    try:
        return patch(old, op, operand)
    except (TypeError, ValueError, LookupError, AttributeError):
        if has_stand_in([old, operand]):
            return _UNKNOWN
        raise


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


# The difference between two wire values, small enough that a growing value costs linear space.


_WORTH_SHARING = 32  # Characters. A shorter text is cheaper to repeat.


def diff(old: Wire, new: Wire) -> tuple[str, Wire]:
    """An operation and operand such that `patch(old, op, operand)` is `new`."""
    if type(old) is type(new) is list:
        return _diff_lists(old, new)
    if type(old) is type(new) is dict and new.get(TAG) != "bytes":  # Never as a piece of base64.
        return _diff_dicts(old, new)
    if type(old) is type(new) is str and len(old) > _WORTH_SHARING and new.startswith(old):
        return "concat", new[len(old) :]
    return "overwrite", new


def patch(old: Wire, op: str, operand: Wire) -> Wire:
    match op:
        case "overwrite":
            return operand
        case "append" | "concat":
            return old + operand
        case "splice":
            start, stop, items, tail = operand
            return old[start:stop] + items + old[len(old) - tail :]
        case "edit":
            edited = {**old}
            for key in operand[1]:
                edited.pop(key, None)
            for key, edit in operand[0].items():
                edited[key] = patch(old.get(key), *edit)
            return edited
    raise ValueError(f"unknown change {op!r}")


def _diff_lists(old: list[Wire], new: list[Wire]) -> tuple[str, Wire]:
    shared = _common(old, new)
    if shared == len(old):
        return "append", new[shared:]
    start = 0
    if new and not shared:  # Perhaps a window that has moved on.
        start = next((i for i, item in enumerate(old) if identical(item, new[0])), 0)
        shared = _common(old[start:], new)
    tail = _common(old[::-1], new[shared:][::-1])
    if not shared and not tail:
        return "overwrite", new
    return "splice", [start, start + shared, new[shared : len(new) - tail], tail]


def _common(old: list[Wire], new: list[Wire]) -> int:
    """How many leading items are the same."""
    differing = (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if not identical(a, b))
    return next(differing, min(len(old), len(new)))


def _diff_dicts(old: dict[str, Wire], new: dict[str, Wire]) -> tuple[str, Wire]:
    kept = [key for key in old if key in new]
    if not kept or kept != list(new)[: len(kept)]:
        return "overwrite", new
    edits = {
        key: list(diff(old.get(key), value))
        for key, value in new.items()
        if key not in old or not identical(old[key], value)
    }
    return "edit", [edits, [key for key in old if key not in new]]


# How an effect's arguments are stored, so that a growing conversation is not logged at each call.
#
# Two things make them short. A list may borrow a run of items from a channel. And large arguments
# are stored as a change to those of the last effect with the same key.


_BYTES_WORTH_SHARING = 256
_KEYS_KEPT = 8
_NESTING = (list, dict)
_BORROWED_JSON = to_json(BORROWED)


def resolve(stored: Wire, channels: Channels) -> Wire:
    """The arguments with every borrowed run filled in."""
    if type(stored) is list:
        if _BORROWED_JSON not in to_json(stored):  # Far quicker than the walk.
            return stored
        return [resolve(item, channels) if type(item) in _NESTING else item for item in stored]
    if type(stored) is not dict:
        return stored
    if stored.get(TAG) == BORROWED:
        if STAND_IN in map(tag_of, (stored["v"], *stored["v"])):
            return _UNKNOWN
        before, channel, start, stop, after = stored["v"]
        held = channels.cells[channel].value
        borrowed = [held] if tag_of(held) == STAND_IN else held[start:stop]
        return resolve(before, channels) + borrowed + resolve(after, channels)
    return {
        key: resolve(item, channels) if item and type(item) in _NESTING else item
        for key, item in stored.items()
    }


class LastArguments(Struct):
    """The latest arguments of the effects that asked to be remembered, by key and lane.

    Calls that share a key may be several conversations, each of which grows in its own lane.
    """

    latest: dict[str, Value] = {}

    def base(self, key: str, lane: int) -> Wire:
        """What a call's arguments are a change to. A new lane starts from the key's latest."""
        if not lane or _lane_name(key, lane) in self.latest:
            return self.latest.get(_lane_name(key, lane))
        others = (name for name in reversed(self.latest) if name.rpartition("\n")[0] == key)
        return self.latest.get(next(others, key))

    def shorten(self, key: str, lane: int, arguments: Wire) -> tuple[str | None, Wire]:
        """The `op` and `arguments` of the event that stores these arguments."""
        if len(to_json(arguments)) < _BYTES_WORTH_SHARING:
            return None, arguments
        return diff(self.base(key, lane), arguments)

    def restore(self, key: str, lane: int, op: str | None, stored: Wire) -> Wire:
        if op is None:
            return stored
        name, arguments = _lane_name(key, lane), _patched(self.base(key, lane), op, stored)
        self.latest.pop(name, None)
        self.latest[name] = arguments
        if len(self.latest) > _KEYS_KEPT:
            del self.latest[next(iter(self.latest))]
        return arguments


def _lane_name(key: str, lane: int) -> str:
    return f"{key}\n{lane}" if lane else key
