"""A shape written as data, so that an answer can be checked without the code that asked."""

from enum import Flag
from pathlib import Path, PurePath
from types import NoneType

from eventgraph.core.codec.outside import plain
from eventgraph.core.codec.records import EnumShape, FieldsShape
from eventgraph.core.codec.scalars import BY_TYPE
from eventgraph.core.codec.shapes import (
    ANY,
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
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import CorruptLog

_SCALARS = {s.name: s for s in map(ScalarShape, [*BY_TYPE, bool, NoneType, Path, PurePath])}
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}


def sketch(shape: Shape, outer: tuple[Shape, ...] = ()) -> Wire:
    """Describe `shape`. None stands for any plain value."""
    if shape in outer:
        return ["again", shape.name] if isinstance(shape, FieldsShape) else "unchecked"

    def inner(part: Shape) -> Wire:
        return sketch(part, (*outer, shape))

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


def from_sketch(data: Wire, named: dict[str, Shape] | None = None) -> Shape:
    """A shape that checks what the sketched one checks, and reads classes as plain data."""
    known = {} if named is None else named

    def inner(part: Wire) -> Shape:
        return from_sketch(part, known)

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
