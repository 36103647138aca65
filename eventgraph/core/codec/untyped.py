"""A shape written as data, so that an answer can be checked without the code that asked."""

from enum import Enum, Flag
from pathlib import Path, PurePath
from types import NoneType
from typing import Any

from eventgraph.core.codec.declared import shape_of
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
    BY_TYPE,
    DEPTH_MAX,
    NAMED,
    Declined,
    Mismatch,
    Reading,
    TooDeep,
    Wire,
    deeper,
    tagged,
)
from eventgraph.core.errors import CorruptLog

# Values that have no declared type where they are stored: questions, arguments, answers, input.


class Flattening(AnyShape):
    """Also takes record classes and enums, as the plain data that they hold."""

    def encode_other(self, value: Any, depth: int) -> Wire:
        if isinstance(value, Enum):
            return self.encode(value.value, deeper(depth))
        shape = shape_of(type(value))
        if isinstance(shape, RecordShape):
            return self.encode(shape.parts(value), depth)
        return super().encode_other(value, depth)


class _Naming(Flattening):
    def encode_other(self, value: Any, depth: int) -> Wire:
        return tagged(NAMED, [type(value).__name__, super().encode_other(value, depth)])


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


def plain(wire: Wire) -> Any:
    """The Python value of stored data, with any class as the dict of its fields."""
    return ANY.decode(wire, Reading())


def check_stored(wire: Wire) -> None:
    """Raise `CorruptLog` unless data that claims to be a stored value can be read as one."""
    try:
        ANY.encode(plain(wire))
    except (TooDeep, RecursionError):
        raise CorruptLog(f"A stored value is nested more than {DEPTH_MAX} deep.") from None
    except Mismatch as mismatch:
        raise CorruptLog(f"A stored value is malformed: {mismatch}.") from None


# A shape written as data, so that an answer can be checked without the code that asked.


_SCALARS = {s.name: s for s in map(ScalarShape, [*BY_TYPE, bool, NoneType, Path, PurePath])}
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}


def type_spec(shape: Shape, outer: tuple[Shape, ...] = ()) -> Wire:
    """Describe `shape`. None stands for any plain value."""
    if shape in outer:
        return ["again", shape.name] if isinstance(shape, FieldsShape) else "unchecked"

    def inner(part: Shape) -> Wire:
        return type_spec(part, (*outer, shape))

    match shape:
        case ScalarShape():
            return shape.name
        case LiteralShape():
            return ["one_of", [wire for _, wire in shape.choices]]
        case EnumShape() if issubclass(shape.cls, Flag):
            return "unchecked"
        case EnumShape():
            return ["one_of", [shape.encode(member) for member in shape.cls]]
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
            fields = {name: inner(field) for name, field in shape.fields.items()}
            return ["fields", shape.name, fields, sorted(shape.required), shape.open]
    return None


def from_type_spec(data: Wire, named: dict[str, Shape] | None = None) -> Shape:
    """A shape that checks what the sketched one checks, and reads classes as plain data."""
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
        case ["list", item]:
            return ListShape(inner(item))
        case [str(kind), item] if kind in _COLLECTIONS:
            return CollectionShape(_COLLECTIONS[kind], inner(item))
        case ["items", list(items)]:
            return TupleShape([inner(item) for item in items])
        case ["dict", key, value]:
            return DictShape(inner(key), inner(value))
        case ["union", list(members)]:
            return UnionShape([inner(member) for member in members])
        case ["fields", str(name), dict(fields), list(required), bool(is_open)]:
            known[name] = shape = FieldsShape(name, frozenset(required), open=is_open)
            shape.fields.update({key: inner(field) for key, field in fields.items()})
            return shape
    raise CorruptLog(f"A question's stored type is malformed: {data!r}.")


class _Unchecked(Shape):
    """Left to the node that asked, which has the declared type."""

    name = "Any"

    def encode(self, value: object, depth: int = 0) -> Wire:
        return ANY.encode(value, depth)

    def decode(self, wire: Wire, reading: object) -> object:
        return plain(wire)
