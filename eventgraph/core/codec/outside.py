"""Values that have no declared type where they are stored: questions, arguments, answers, input."""

from enum import Enum
from typing import Any

from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.records import RecordShape
from eventgraph.core.codec.shapes import ANY, AnyShape, Shape
from eventgraph.core.codec.wire import (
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
