"""Values without their declared types.

Questions, arguments and answers have no declared type where they are stored, and whoever reads a
log without its code has none for any value. This module stores such values (`SHOWN`, `OFFERED`,
`admit`), reads them (`plain`, `bare`, `Traversal`), and writes a declared type down as data
(`type_spec`), so that an answer can be checked without the code that asked.
"""

from collections import deque
from collections.abc import Hashable, Iterable
from contextlib import suppress
from enum import Enum, Flag
from pathlib import Path, PurePath
from types import NoneType
from typing import Any, TypeAlias

from eventgraph.core.codec.containers import (
    CONTAINER_CLASSES,
    DequeShape,
    DictSubclassShape,
    container_shape,
    own_shape,
)
from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.pydantic_models import ModelShape
from eventgraph.core.codec.records import EnumShape, FieldsShape, RecordShape
from eventgraph.core.codec.shapes import (
    ANY,
    AnyShape,
    CollectionShape,
    DictShape,
    GuardedShape,
    ListShape,
    LiteralShape,
    ScalarShape,
    Shape,
    TupleShape,
    UnionShape,
)
from eventgraph.core.codec.wire import (
    BORROWED,
    BY_TAG,
    BY_TYPE,
    DEPTH_MAX,
    MODEL,
    NAMED,
    TAG,
    Declined,
    Mismatch,
    Reading,
    TooDeep,
    Wire,
    deeper,
    equivalent,
    tag_of,
    tagged,
    without_numpy,
)
from eventgraph.core.errors import CorruptLog

KeyPath: TypeAlias = tuple[Hashable, ...]
"""The keys of the objects that lead to a part of a value."""

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_CONTAINERS = {kind.__name__: kind for kind in CONTAINER_CLASSES}
_SCALARS = {s.name: s for s in map(ScalarShape, [*BY_TYPE, bool, NoneType, Path, PurePath])}
_OPERAND_DEPTH_EXTRA = 2  # Arguments wrap each value in two containers, as a tagged dict does.


class Flattening(AnyShape):
    """Also takes whatever needs a declared type, such as a record, as the data that it holds."""

    def encode_other(self, value: Any, depth: int) -> Wire:
        if isinstance(value, Enum):
            return self.encode(value.value, deeper(depth))
        shape = shape_of(type(value))
        if isinstance(shape, RecordShape):
            try:
                return self.encode(shape.parts(value), depth)
            except Mismatch as mismatch:
                if isinstance(mismatch, TooDeep) or not isinstance(shape, ModelShape):
                    raise
            return without_notes(shape.encode(value, depth))
        if type(value) in CONTAINER_CLASSES:
            return self.encode(list(value) if type(value) is deque else dict(value), depth)
        if (item := without_numpy(value)) is not value:
            return self.encode(item, depth)
        return super().encode_other(value, depth)


class _Naming(Flattening):
    def encode_other(self, value: Any, depth: int) -> Wire:
        if (item := without_numpy(value)) is not value:
            return self.encode(item, depth)
        if type(value) in CONTAINER_CLASSES:
            data = own_shape(value, self).encode(value, depth)
        else:
            data = _noted(value, depth) or super().encode_other(value, depth)
        return tagged(NAMED, [type(value).__name__, data])


def _noted(value: Any, depth: int) -> Wire:
    """A model in its exact form, whose tag keeps it from being validated again. Else None."""
    if isinstance(shape := shape_of(type(value)), ModelShape):
        with suppress(Mismatch):
            wire = shape.encode(value, depth)
            return wire if tag_of(wire) == MODEL else tagged(MODEL, {"fields": wire})
    return None


SHOWN = Flattening()
"""For values that are only shown and compared, never rebuilt."""

OFFERED = _Naming()
"""For values whose declared type is met later, in a lax reading."""


def admit(shape: Shape, value: Any) -> Wire:
    """Encode a caller's value, which may also be the JSON spelling of the declared type."""
    try:
        return shape.encode(value)
    except TooDeep:
        raise
    except Mismatch as mismatch:
        if shape is ANY:
            raise
        as_given = mismatch
    try:
        return shape.encode(shape.decode(OFFERED.encode(value), Reading(lax=True)))
    except Mismatch:
        if isinstance(as_given, Declined):
            raise as_given from None
        raise


def as_type(declared: Any, value: Any, subject: str) -> Any:
    """A caller's value as its declared type, of which it may be the JSON spelling."""
    shape = shape_of(declared)
    try:
        return shape.decode(admit(shape, value), Reading())
    except Mismatch as mismatch:
        raise mismatch.error(subject) from None


def plain(wire: Wire) -> Any:
    """The Python value of stored data, with any class as the dict of its fields."""
    return ANY.decode(wire, Reading())


def bare(wire: Wire) -> Wire:
    """The value without its outermost tags, where it is named or a collection.

    A collection becomes a list, in which a borrowed slice shows as "<channel[start:stop]>". The
    items are not looked at, so the cost does not depend on what they hold.
    """
    tag = tag_of(wire)
    if tag == NAMED:
        return bare(wire["v"][1])
    if tag == MODEL:
        return wire["v"]["fields"]
    if tag == BORROWED:
        before, channel, start, stop, after = wire["v"]
        return [*before, f"<{channel}[{start}:{stop}]>", *after]
    return bare(wire["v"]) if tag in _COLLECTIONS else wire


class Traversal:
    """Visits each leaf of a stored value, through every tag, and builds the value anew.

    A subclass overrides the methods for the leaves that it cares about. Each returns the leaf's
    new form.
    """

    def value(self, wire: Wire, path: KeyPath = ()) -> Wire:
        """Traverse a value. The paths of its leaves begin with `path`."""
        kind = type(wire)
        if kind is str:
            return self.text(wire, path)
        if kind is list:
            return [self.value(item, path) for item in wire]
        if kind is dict and wire.get(TAG) == BORROWED:
            before, channel, start, stop, after = wire["v"]
            before, after = self.value(before, path), self.value(after, path)
            return self.borrowed(before, [channel, start, stop], after)
        if kind is dict and TAG in wire:
            return tagged(wire[TAG], self._tagged_data(wire, path))
        if kind is dict:
            return {new: self.value(wire[key], (*path, key)) for key, new in self.keys(wire)}
        return self.number(wire) if kind is int or kind is float else wire

    def keys(self, keys: dict[str, Wire]) -> Iterable[tuple[str, str]]:
        """Each key of an object, with its new form. The key's item is visited before the next."""
        return ((key, key) for key in keys)

    def text(self, text: str, path: KeyPath) -> str:
        """A string, or the text of a path."""
        return text

    def binary(self, data: bytes, path: KeyPath) -> bytes:
        return data

    def number(self, number: float) -> float:
        return number

    def type_name(self, name: str, path: KeyPath) -> str:
        """The name that says which of several declared types a value has."""
        return name

    def scalar(self, tag: str, data: Wire) -> Wire:
        """The stored spelling of a date, a decimal or another scalar that has a syntax."""
        return data

    def borrowed(self, before: list[Wire], channel_slice: list[Wire], after: list[Wire]) -> Wire:
        """A list that borrows a slice of a channel, once its own items have been visited."""
        return tagged(BORROWED, [before, *channel_slice, after])

    def _tagged_data(self, wire: Wire, path: KeyPath) -> Wire:
        tag, data = wire[TAG], wire.get("v")
        if tag == "str":
            return BY_TAG[tag].write(self.text(plain(wire), path))
        if tag == "bytes":
            return BY_TAG[tag].write(self.binary(plain(wire), path))
        if tag == NAMED:
            return [self.type_name(data[0], path), self.value(data[1], path)]
        if tag == MODEL:
            return {
                key: self.value(part, path)
                if key == "fields"
                else [self.type_name(name, path) for name in part]
                for key, part in data.items()
            }
        if tag in BY_TAG and not issubclass(BY_TAG[tag].type, PurePath):
            return self.scalar(tag, data)
        return self.value(data, path)


class _OwnItems(Traversal):
    """Leaves out the items that lists borrow."""

    def borrowed(self, before: list[Wire], channel_slice: list[Wire], after: list[Wire]) -> Wire:
        return before + after


class _WithoutNotes(Traversal):
    def value(self, wire: Wire, path: KeyPath = ()) -> Wire:
        return super().value(wire["v"]["fields"] if tag_of(wire) == MODEL else wire, path)


def without_notes(wire: Wire) -> Wire:
    """The value with each pydantic model as the dict of its fields."""
    return _WithoutNotes().value(wire)


def is_as_recorded(recorded: Wire, wire: Wire) -> bool:
    """Like `equivalent`, but for a record from format 1, which has no notes on its models."""
    return equivalent(recorded, wire) or equivalent(recorded, without_notes(wire))


def check_stored(wire: Wire, *, is_operand: bool = False, may_borrow: bool = False) -> None:
    """Raise `CorruptLog` unless data that claims to be a stored value can be read as one."""
    if type(wire) in ANY.verbatim:
        return
    try:
        value = plain(_OwnItems().value(wire) if may_borrow else wire)
        ANY.encode(value, -_OPERAND_DEPTH_EXTRA if is_operand else 0)
    except (TooDeep, RecursionError):
        raise CorruptLog(f"A stored value is nested more than {DEPTH_MAX} deep.") from None
    except (Mismatch, LookupError, TypeError, ValueError, AttributeError) as error:
        raise CorruptLog(f"A stored value is malformed: {error}.") from None


def type_spec(
    shape: Shape, outer: tuple[Shape, ...] = (), spelled: dict[str, Shape] | None = None
) -> Wire:
    """Describe `shape`. None stands for any plain value.

    With `spelled`, which collects the classes, each is described once, and enums have names.
    """
    if shape in outer or (spelled and spelled.get(shape.name) is shape):
        return ["again", shape.name] if isinstance(shape, FieldsShape) else "unchecked"

    def inner(part: Shape) -> Wire:
        return type_spec(part, (*outer, shape), spelled)

    match shape:
        case ScalarShape():
            return shape.name
        case LiteralShape():
            return ["one_of", [wire for _, wire in shape.choices]]
        case EnumShape() if issubclass(shape.cls, Flag):
            return "unchecked"
        case DequeShape():
            return ["deque", inner(shape.contents.item)]
        case DictSubclassShape():
            return [shape.cls.__name__, inner(shape.contents.key), inner(shape.contents.value)]
        case EnumShape():
            name = [] if spelled is None else [shape.name]
            return ["one_of", [shape.encode(member) for member in shape.cls], *name]
        case ListShape():
            return ["list", inner(shape.item)]
        case CollectionShape():
            return [shape.kind.__name__, inner(shape.item)]
        case TupleShape():
            return ["items", [inner(item) for item in shape.items]]
        case DictShape():
            return ["dict", inner(shape.key), inner(shape.value)]
        case UnionShape():
            return ["union", [inner(member) for member in shape.members]]
        case GuardedShape():
            return inner(shape.inner)
        case FieldsShape():
            if spelled is not None:
                spelled[shape.name] = shape
            fields = {name: inner(field) for name, field in shape.fields.items()}
            return ["fields", shape.name, fields, sorted(shape.required), shape.open]
    return None


def from_type_spec(data: Wire, named: dict[str, Shape] | None = None) -> Shape:
    """A shape that checks what the described one checks, and reads classes as plain data."""
    known = {} if named is None else named

    def inner(part: Wire) -> Shape:
        return from_type_spec(part, known)

    match data:
        case None:
            return ANY
        case str() if data in _SCALARS:
            return _SCALARS[data]
        case "unchecked":
            return _Unchecked()
        case ["again", str(name)] if name in known:
            return known[name]
        case ["one_of", list(choices)]:
            return LiteralShape([(plain(wire), wire) for wire in choices])
        case ["one_of", list(choices), str(name)]:
            enum = inner(["one_of", choices])
            enum.name = name
            return enum
        case ["list", item]:
            return ListShape(inner(item))
        case [str(kind), item] if kind in _COLLECTIONS:
            return CollectionShape(_COLLECTIONS[kind], inner(item))
        case [str(kind), *arguments] if kind in _CONTAINERS:
            return container_shape(_CONTAINERS[kind], [inner(each) for each in arguments], object)
        case ["items", list(items)]:
            return TupleShape([inner(item) for item in items])
        case ["dict", key, value]:
            return DictShape(inner(key), inner(value))
        case ["union", list(members)]:
            return UnionShape([inner(member) for member in members])
        case ["fields", str(name), dict(fields), list(required), bool(is_open)]:
            known[name] = shape = _DescribedFields(name, frozenset(required), open=is_open)
            shape.fields.update({key: inner(field) for key, field in fields.items()})
            return shape
    raise CorruptLog(f"A question's stored type is malformed: {data!r}.")


class _DescribedFields(FieldsShape):
    """A class as it was described. An instance may be of a later version, with other fields."""

    def decode(self, wire: Wire, reading: Reading) -> Any:
        if tag_of(wire) == NAMED and wire["v"][0] == self.name and type(wire["v"][1]) is dict:
            later = FieldsShape(self.name, frozenset())
            later.fields = dict.fromkeys(wire["v"][1], _Unchecked()) | self.fields
            return later.decode(wire, reading)
        return super().decode(wire, reading)


class _Unchecked(Shape):
    """Takes any value: the node that asked has the declared type, and does the checking."""

    name = "Any"

    def encode(self, value: object, depth: int = 0) -> Wire:
        return ANY.encode(value, depth)

    def decode(self, wire: Wire, reading: object) -> object:
        return plain(wire)
