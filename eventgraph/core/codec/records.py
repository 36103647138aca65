"""Shapes with a name of their own: TypedDicts, record classes and enums."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

from eventgraph.core.codec.classes import RecordClass
from eventgraph.core.codec.frozen import FrozenDict
from eventgraph.core.codec.shapes import ANY, LiteralShape, Shape, dict_pairs, dict_wire, is_dict
from eventgraph.core.codec.wire import NAMED, Mismatch, Reading, Wire, WrongType, deeper, tag_of
from eventgraph.core.errors import suggest


class FieldsShape(Shape):
    """A dict with known keys. `fields` is filled in later, so that a type can refer to itself."""

    def __init__(self, name: str, required: frozenset[str], *, open: bool = False) -> None:
        self.name, self.required, self.open = name, required, open
        self.fields: dict[str, Shape] = {}

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if not is_dict(value):
            raise WrongType(self.name, value)
        inner = deeper(depth)
        parts = self._convert(value, lambda shape, part: shape.encode(part, inner))
        return dict_wire(list(parts.items()))

    def decode(self, wire: Wire, reading: Reading) -> Any:
        parts = self._decode_parts(_unnamed(self, wire), reading)
        return FrozenDict(parts) if reading.frozen else parts

    def _decode_parts(self, wire: Wire, reading: Reading) -> dict[str, Any]:
        pairs = dict_pairs(wire)
        if pairs is None or any(type(key) is not str for key, _ in pairs):
            raise WrongType(self.name, ANY.decode(wire, Reading()))
        return self._convert(dict(pairs), lambda shape, part: shape.decode(part, reading))

    def _convert(
        self, parts: Mapping[str, Any], convert: Callable[[Shape, Any], Any]
    ) -> dict[str, Any]:
        # What tells the members of a union apart is checked before any other field is entered.
        # Else each member would walk the whole of a tree, and so again at every level of it.
        converted, fields = dict(parts), self.fields
        literals, others = [], []
        for name in parts:
            if type(shape := fields.get(name)) is LiteralShape:
                literals.append(name)
            elif shape or (self.open and type(name) is str):
                others.append(name)
            else:
                raise _UnknownField(self, name)
        if missing := self.required - converted.keys():
            raise Mismatch(f"{self.name} lacks its field {min(missing)!r}")
        try:
            for name in literals + others:
                converted[name] = convert(fields.get(name, ANY), parts[name])
        except Mismatch as mismatch:
            raise mismatch.within(f".{name}") from None
        return converted


class _UnknownField(Mismatch):
    def __str__(self) -> str:
        shape, name = self.args
        return f"{shape.name} has no field {name!r}. {suggest(name, shape.fields)[:-1]}"


class RecordShape(FieldsShape):
    """A class, stored as the dict of its fields."""

    def __init__(self, record: RecordClass) -> None:
        declared = record.fields()
        required = frozenset(name for name, needed in declared.items() if needed)
        super().__init__(record.cls.__name__, required, open=record.takes_extra_fields)
        self._record, self._names = record, tuple(declared)

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if not self._holds(value):
            raise WrongType(self.name, value)
        return super().encode(self.parts(value), depth)

    def parts(self, value: Any) -> dict[str, Any]:
        return {**self._record.constants, **self._record.parts(value, self._names)}

    def decode(self, wire: Wire, reading: Reading) -> Any:
        record = self._record
        validate = reading.lax and tag_of(wire) != NAMED  # A named value was an instance already.
        # Each reader gets a mutable object of its own, so nothing inside needs freezing.
        inside = reading if record.frozen else Reading(lax=reading.lax)
        if validate and record.validates_json:
            parts = ANY.decode(wire, Reading())
        else:
            parts = self._decode_parts(_unnamed(self, wire), inside)
        for name in record.constants:
            parts.pop(name, None)
        reading.shareable &= record.frozen
        try:
            return record.validate(parts) if validate else record.restore(parts)
        except Exception as error:
            raise Mismatch(f"{self.name} refused it: {error}".rstrip(".")) from error

    def _holds(self, value: Any) -> bool:
        # A subclass would come back as this class. pydantic makes `Box[int]` a subclass of `Box`.
        generic = getattr(self._record.cls, "__pydantic_generic_metadata__", {})
        return type(value) is self._record.cls or type(value) is generic.get("origin")


class EnumShape(Shape):
    def __init__(self, cls: type[Enum]) -> None:
        self.cls, self.name = cls, cls.__name__

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if type(value) is not self.cls:
            raise WrongType(self.name, value)
        return ANY.encode(value.value, depth)

    def decode(self, wire: Wire, reading: Reading) -> Any:
        value = ANY.decode(_unnamed(self, wire), Reading())
        try:
            return self.cls(value)
        except (ValueError, TypeError, ArithmeticError):  # A signalling NaN fails to compare.
            choices = ", ".join(repr(member.value) for member in self.cls)
            raise WrongType(f"{self.name} ({choices})", value) from None


class TextShape(Shape):
    """A class that its text rebuilds, such as one of pydantic's URLs."""

    def __init__(self, cls: type) -> None:
        self.cls, self.name = cls, cls.__name__

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if type(value) is not self.cls:
            raise WrongType(self.name, value)
        return ANY.encode(str(value))

    def decode(self, wire: Wire, reading: Reading) -> Any:
        try:
            return self.cls(wire)
        except (ValueError, TypeError):
            raise WrongType(self.name, wire) from None


def _unnamed(shape: Shape, wire: Wire) -> Wire:
    if tag_of(wire) != NAMED:
        return wire
    name, bare = wire["v"]
    if name.partition("[")[0] != shape.name.partition("[")[0]:
        raise Mismatch(f"expected {shape.name}, got {name}")
    return bare
