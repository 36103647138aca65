"""Shapes: a declared type, compiled into the code that checks, stores and rebuilds its values."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from pathlib import PurePath
from sys import float_info
from typing import Any
from uuid import UUID

import msgspec

from eventgraph.core.codec.wire import (
    BY_TAG,
    BY_TYPE,
    MODEL,
    NAMED,
    TAG,
    Declined,
    FrozenDict,
    FrozenList,
    Mismatch,
    Misspelled,
    Reading,
    TooDeep,
    Wire,
    WrongType,
    class_name,
    deeper,
    identical,
    tag_of,
    tagged,
    to_json,
    without_numpy,
)
from eventgraph.core.errors import CorruptLog, InvalidArgument

_INT_LIMIT = 2**63  # SQLite's JSON functions round larger integers.
_EXAMPLES = {
    datetime: "2030-01-31T14:30:00Z",
    date: "2030-01-31",
    time: "14:30:00",
    timedelta: "P1DT2H30M",
    Decimal: "1234.50",
    UUID: "123e4567-e89b-12d3-a456-426614174000",
}
"""The types that JSON spells as text."""


class Shape:
    """Both methods raise `Mismatch` for a value that does not fit.

    It is no `ABC`, since `isinstance` is several times slower for those.
    """

    name: str
    verbatim: frozenset[type] = frozenset()
    """Wire values of these types are their own Python value, so they can be taken in bulk."""

    @abstractmethod
    def encode(self, value: Any, depth: int = 0) -> Wire:
        """Return a wire value that shares nothing mutable with `value`."""

    @abstractmethod
    def decode(self, wire: Wire, reading: Reading) -> Any:
        """Rebuild the value."""


def is_text(value: object) -> bool:
    """Whether this is a string that UTF-8 can hold, which one with a lone surrogate is not."""
    if type(value) is not str:
        return False
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return False
    return True


class AnyShape(Shape):
    """Every value that comes back exactly without a declared type."""

    name = "Any"
    verbatim = frozenset({str, int, float, bool, type(None)})

    def __init__(self) -> None:
        listing, mapping = ListShape(self), DictShape(self, self)
        others = [CollectionShape(kind, self) for kind in (tuple, set, frozenset)]
        self._list, self._dict = listing, mapping
        self._by_tag: dict[str, Shape] = {"dict": mapping} | {s.kind.__name__: s for s in others}
        self._by_type: dict[type, Shape] = {
            list: listing,
            FrozenList: listing,
            dict: mapping,
            FrozenDict: mapping,
            **{shape.kind: shape for shape in others},
        }

    def encode(self, value: Any, depth: int = 0) -> Wire:
        kind = type(value)
        if kind is str:
            if value.isascii() or is_text(value):
                return value
        elif kind is int:
            if -_INT_LIMIT <= value < _INT_LIMIT:
                return value
        elif value is None or kind is bool or (kind is float and value - value == 0):
            return value
        if container := self._by_type.get(kind):
            return container.encode(value, depth)
        if scalar := BY_TYPE.get(kind):
            return tagged(scalar.tag, self.encode(scalar.write(value)))
        if isinstance(value, FrozenDict):
            return self._dict.encode(value, depth)
        return self.encode_other(value, depth)

    def encode_other(self, value: Any, depth: int) -> Wire:
        """Store an instance of a class that has no tag."""
        if _is_message_text(value):
            return self.encode(str.__str__(value), depth)
        if (item := without_numpy(value)) is not value:
            raise Mismatch(
                f"a {class_name(value)} is stored only where {type(item).__name__} is declared "
                "(on the channel, or with `returns=`). Declare that, or convert it with `.item()`"
            )
        raise Mismatch(
            f"a value of type {class_name(value)} cannot be stored here. Convert it to plain data "
            "or, for a dataclass, Struct, pydantic model, enum or class of `collections`, declare "
            "its type (on the channel, or with `returns=`). Clients belong in `context=`"
        )

    def decode(self, wire: Wire, reading: Reading) -> Any:
        kind = type(wire)
        if kind is list:
            return self._list.decode(wire, reading)
        if kind is not dict:
            return wire
        if TAG not in wire:
            return self._dict.decode(wire, reading)
        try:
            tag, data = wire[TAG], wire["v"]
            if tag == NAMED:
                return self._decode_named(data, reading)
            if tag == MODEL:
                return self._decode_model(data, reading)
            if container := self._by_tag.get(tag):
                if type(data) is not list:
                    raise TypeError(f"a {tag} is stored as a list")
                return container.decode(wire, reading)
            return BY_TAG[tag].read(self.decode(data, Reading()))
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
            raise CorruptLog(f"A stored value is malformed: {error!r}.") from error

    def _decode_model(self, data: Wire, reading: Reading) -> Any:
        notes = [names for key, names in data.items() if key != "fields"]
        if not all(type(names) is list and all(map(is_text, names)) for names in notes):
            raise TypeError("a model's notes are lists of names")
        if dict_pairs(data["fields"]) is None:
            raise TypeError("a model's fields are stored as a dict")
        return self._dict.decode(data["fields"], reading)

    def _decode_named(self, data: Wire, reading: Reading) -> Any:
        match data:
            case [str(name), _] if reading.lax:
                raise Mismatch(f"a {name} can be rebuilt only where its type is declared")
            case [str(), bare]:
                return self.decode(bare, reading)
        raise TypeError("a named value is stored as its name and its data")


class ScalarShape(Shape):
    """One scalar type. As for a type checker, an int serves as a float; it stays an int."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.name = "None" if kind is type(None) else kind.__name__
        paths: list[type] = [k for k in BY_TYPE if issubclass(k, PurePath) and issubclass(k, kind)]
        self._kinds = paths or ([float, int] if kind is float else [kind])
        self.verbatim = AnyShape.verbatim.intersection(self._kinds)

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if type(value) in self._kinds:
            return ANY.encode(value)
        if type(item := without_numpy(value)) in self._kinds:
            return ANY.encode(item)
        if self.kind is str and _is_message_text(value):
            return ANY.encode(value)
        raise WrongType(self.name, value)

    def decode(self, wire: Wire, reading: Reading) -> Any:
        if type(wire) in self.verbatim:
            return wire
        value = ANY.decode(wire, reading) if tag_of(wire) else wire
        if type(value) in self._kinds:
            return value
        if reading.lax:
            return self._from_json(value)
        raise WrongType(self.name, value)

    def _from_json(self, value: Any) -> Any:
        kind = self.kind
        if type(value) is str and issubclass(kind, PurePath):
            return self._kinds[0](value)
        if type(value) is float and kind is int and value.is_integer() and abs(value) < 2**53:
            return int(value)  # JSON has one kind of number, and spreadsheets write 12 as 12.0.
        if type(value) is float and kind is Decimal and _may_be_rounded(value):
            raise Misspelled(self.name, value, "Put it in quotes, or it may lose digits")
        if kind in _EXAMPLES:
            with suppress(msgspec.ValidationError, UnicodeError, TypeError):
                converted: object = msgspec.convert(value, kind)
                hash(converted)  # Refuses the Decimal "sNaN", which no dict or set can hold.
                return converted
            if type(value) is str:
                raise Misspelled(self.name, value, f"Write it like {_EXAMPLES[kind]}")
        raise WrongType(self.name, value)


def _is_message_text(value: object) -> bool:
    """LangChain's `message.text` is a `str` whose class adds only a deprecated way to call it."""
    kind = type(value)
    return kind.__name__ == "TextAccessor" and kind.__module__.startswith("langchain_core.")


def _may_be_rounded(number: float) -> bool:
    return float(f"{number:.{float_info.dig}g}") != number


class LiteralShape(Shape):
    """One of a few values. Takes each with its wire form, so that enum members can be listed."""

    def __init__(self, choices: Sequence[tuple[Any, Wire]]) -> None:
        self.choices = choices
        self.name = " | ".join(repr(value) for value, _ in choices)
        self._by_text = {wire: value for value, wire in reversed(choices) if type(wire) is str}

    def encode(self, value: Any, depth: int = 0) -> Wire:
        for choice, wire in self.choices:
            if type(choice) is type(value) and choice == value:
                return wire
        if (item := without_numpy(value)) is not value:
            return self.encode(item)
        raise WrongType(self.name, value)

    def decode(self, wire: Wire, reading: Reading) -> Any:
        if type(wire) is str and wire in self._by_text:
            return self._by_text[wire]
        bare = wire["v"][1] if tag_of(wire) == NAMED else wire
        for choice, stored in self.choices:
            if identical(stored, bare):
                return choice
        raise WrongType(self.name, wire)


def _each(convert: Callable[[Any, Any], Any], items: Iterable[Any], argument: Any) -> list[Any]:
    converted: list[Any] = []
    try:
        for item in items:
            converted.append(convert(item, argument))
    except Mismatch as mismatch:
        raise mismatch.within(f"[{len(converted)}]") from None
    return converted


class ListShape(Shape):
    def __init__(self, item: Shape) -> None:
        self.item = item
        self.name = f"list[{item.name}]"

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if type(value) is not list and type(value) is not FrozenList:
            raise WrongType(self.name, value)
        return _each(self.item.encode, value, deeper(depth))

    def decode(self, wire: Wire, reading: Reading) -> Any:
        if type(wire) is not list:
            raise WrongType(self.name, ANY.decode(wire, Reading()))
        if self.item.verbatim.issuperset(map(type, wire)):
            return FrozenList(wire) if reading.frozen else wire.copy()
        if len(wire) >= _MANY_ITEMS and _are_flat_dicts(self.item, wire):
            items: list[Any] = list(map(FrozenDict if reading.frozen else dict.copy, wire))
        else:
            items = _each(self.item.decode, wire, reading)
        return FrozenList(items) if reading.frozen else items


_MANY_ITEMS = 8


def _are_flat_dicts(shape: Shape, items: list[Wire]) -> bool:
    """Whether each item is a dict of that shape which is stored as it is."""
    if type(shape) is DictShape and str in shape.key.verbatim:
        shape = shape.value
    elif shape is not ANY:
        return False
    return (
        {dict}.issuperset(map(type, items))
        and TAG not in set().union(*items)
        and shape.verbatim.issuperset(map(type, chain.from_iterable(map(dict.values, items))))
    )


def _items_of(tag: str, wire: Wire, reading: Reading, name: str) -> list[Wire]:
    if tag_of(wire) == tag:
        return list(wire["v"])
    if reading.lax and type(wire) is list:
        return wire
    raise WrongType(name, ANY.decode(wire, Reading()))


class CollectionShape(Shape):
    """A set, a frozenset, or a tuple of any length."""

    def __init__(self, kind: type[Any], item: Shape) -> None:
        self.kind, self.item = kind, item
        self.name = f"{kind.__name__}[{item.name}{', ...' if kind is tuple else ''}]"

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if type(value) is not self.kind:
            raise WrongType(self.name, value)
        items = _each(self.item.encode, value, deeper(depth))
        if self.kind is not tuple:
            items.sort(key=to_json)  # A set's order differs from one process to the next.
        return tagged(self.kind.__name__, items)

    def decode(self, wire: Wire, reading: Reading) -> Any:
        stored = _items_of(self.kind.__name__, wire, reading, self.name)
        items = _each(self.item.decode, stored, reading)
        if self.kind is set:
            reading.shareable = False
        try:
            return self.kind(items)
        except TypeError:
            # A class read as plain data is a dict, which no set can hold.
            if reading.lax:
                raise Mismatch("a set cannot hold lists or dicts") from None
            return items


class TupleShape(Shape):
    """A tuple of fixed length."""

    def __init__(self, items: Sequence[Shape]) -> None:
        self.items = items
        self.name = f"tuple[{', '.join(item.name for item in items)}]"

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if type(value) is not tuple:
            raise WrongType(self.name, value)
        items = _each(lambda p, inner: p[0].encode(p[1], inner), self._zip(value), deeper(depth))
        return tagged("tuple", items)

    def decode(self, wire: Wire, reading: Reading) -> Any:
        stored = _items_of("tuple", wire, reading, self.name)
        return tuple(_each(lambda p, r: p[0].decode(p[1], r), self._zip(stored), reading))

    def _zip(self, items: Sequence[Any]) -> Iterable[tuple[Shape, Any]]:
        if len(items) != len(self.items):
            raise Mismatch(f"expected {self.name}, got {len(items)} items")
        return zip(self.items, items, strict=True)


def dict_wire(pairs: list[tuple[Wire, Wire]]) -> Wire:
    """A JSON object if the keys allow one, else tagged pairs."""
    for key, _ in pairs:
        if type(key) is not str or key == TAG:
            return tagged("dict", [list(pair) for pair in pairs])
    return dict(pairs)


def dict_pairs(wire: Wire) -> Iterable[tuple[Wire, Wire]] | None:
    """The inverse of `dict_wire`; None for the wire form of anything but a dict."""
    if type(wire) is not dict:
        return None
    if TAG not in wire:
        return wire.items()
    return wire["v"] if wire[TAG] == "dict" else None


def is_dict(value: object) -> bool:
    """Whether this is a dict, and not of a subclass whose behaviour storing would lose."""
    return type(value) is dict or isinstance(value, FrozenDict)


class DictShape(Shape):
    def __init__(self, key: Shape, value: Shape) -> None:
        self.key, self.value = key, value
        self.name = f"dict[{key.name}, {value.name}]"

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if not is_dict(value):
            raise WrongType(self.name, value)
        depth = deeper(depth)
        pairs, takes_text = [], str in self.key.verbatim
        try:
            for key, item in value.items():
                is_verbatim = takes_text and type(key) is str and key.isascii()
                stored = key if is_verbatim else self.key.encode(key, depth)
                pairs.append((stored, self.value.encode(item, depth)))
        except Mismatch as mismatch:
            raise mismatch.within(f"[{key!r}]") from None
        return dict_wire(pairs)

    def decode(self, wire: Wire, reading: Reading) -> Any:
        plain_keys = type(wire) is dict and TAG not in wire and str in self.key.verbatim
        if plain_keys and self.value.verbatim.issuperset(map(type, wire.values())):
            return FrozenDict(wire) if reading.frozen else wire.copy()
        pairs = dict_pairs(wire)
        if pairs is None:
            raise WrongType(self.name, ANY.decode(wire, Reading()))
        result = {}
        try:
            for key, item in pairs:
                decoded = self._decode_key(key, reading)
                if reading.lax and decoded in result:
                    raise Mismatch(f"the key {decoded!r} appears twice")
                result[decoded] = self.value.decode(item, reading)
        except Mismatch as mismatch:
            raise mismatch.within(f"[{key!r}]") from None
        return FrozenDict(result) if reading.frozen else result

    def _decode_key(self, wire: Wire, reading: Reading) -> Any:
        try:
            key = self.key.decode(wire, reading)
        except Mismatch as mismatch:
            if not (reading.lax and type(wire) is str):
                raise
            try:  # JSON spells the key 1 as "1".
                return self.key.decode(msgspec.json.decode(wire, type=int | float), reading)
            except msgspec.DecodeError:
                raise mismatch from None
        if type(wire) is dict:
            try:
                hash(key)
            except TypeError:  # A class read as plain data is a dict, which cannot be a key.
                return to_json(wire).decode()
        return key


class UnionShape(Shape):
    """The first member that fits. Where stored data would fit an earlier one too, it is named."""

    def __init__(self, members: Sequence[Shape]) -> None:
        self.members = members
        self.name = " | ".join(member.name for member in members)
        self._optional = any(member.name == "None" for member in members)

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if value is None and self._optional:
            return None
        mismatches: list[Mismatch] = []
        for index, member in enumerate(self.members):
            try:
                wire = member.encode(value, depth)
            except TooDeep:
                raise
            except Mismatch as mismatch:
                mismatches.append(mismatch)
                continue
            taken = wire is None and self._optional
            if taken or (index and any(fits(earlier, wire) for earlier in self.members[:index])):
                return tagged(NAMED, [self.label(index), wire])
            return wire
        raise self._nearest(mismatches, value)

    def decode(self, wire: Wire, reading: Reading) -> Any:
        if wire is None and self._optional:
            return None
        if tag_of(wire) == NAMED:
            label, bare = wire["v"]
            for index, member in enumerate(self.members):
                if self.label(index) == label:
                    return member.decode(bare, reading)
        mismatches: list[Mismatch] = []
        members = self.members
        if reading.lax:  # A member that fits as it is comes before one that would convert.
            members = sorted(members, key=lambda member: not fits(member, wire))
        for member in members:
            try:
                return member.decode(wire, reading)
            except Mismatch as mismatch:
                mismatches.append(mismatch)
        raise self._nearest(mismatches, ANY.decode(wire, Reading()))

    def label(self, index: int) -> str:
        name = self.members[index].name
        namesakes = sum(member.name == name for member in self.members[:index])
        return f"{name}#{namesakes}" if namesakes else name

    def _nearest(self, mismatches: list[Mismatch], value: Any) -> Mismatch:
        """The complaint of the member that got furthest into the value."""
        best = max(mismatches, key=lambda m: (len(m.path), type(m) is not WrongType))
        if not best.path and sum(not isinstance(m, WrongType) for m in mismatches) > 1:
            return Mismatch(f"it fits none of {' | '.join(map(_spelled, self.members))}")
        return WrongType(self.name, value) if type(best) is WrongType and not best.path else best


def _spelled(shape: Shape) -> str:
    fields = getattr(shape, "fields", None)
    return f"{shape.name}{{{', '.join(fields)}}}" if fields else shape.name


def fits(shape: Shape, wire: Wire, *, lax: bool = False) -> bool:
    try:
        shape.decode(wire, Reading(lax=lax))
    except Mismatch:
        return False
    return True


class GuardedShape(Shape):
    """Another shape, behind a function that checks each value and may convert it."""

    def __init__(self, inner: Shape, guard: Callable[[Any], Any]) -> None:
        self.inner, self._guard = inner, guard
        self.name = inner.name

    def encode(self, value: Any, depth: int = 0) -> Wire:
        return self.inner.encode(self._guarded(value), depth)

    def decode(self, wire: Wire, reading: Reading) -> Any:
        value = self.inner.decode(wire, reading)
        return self._guarded(value) if reading.lax else value

    def _guarded(self, value: Any) -> Any:
        try:
            return self._guard(value)
        except (ValueError, TypeError, msgspec.ValidationError) as error:
            kind = Declined if isinstance(error, InvalidArgument) else Mismatch
            raise kind(str(error).rstrip(".")) from error


ANY = AnyShape()
