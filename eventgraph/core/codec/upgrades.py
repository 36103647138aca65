"""Stored values whose declared type has changed since they were stored.

A class is stored as the dict of its fields, which does not say what class it was. So the log keeps
the `layout` of the declared type beside it, and an `Upgrade` reads old data for today's type:

    a field was added      it takes its default, which the caller must store if that `varies`
    a field was removed    it is passed over, if the class ignores unknown fields
    a union was widened    the value keeps the member that it had

`repeats` makes the same allowances for what is only compared, such as an effect's arguments.
"""

import dataclasses
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from types import FunctionType
from typing import Any

import msgspec
from msgspec import UNSET

from eventgraph.core.codec.containers import CONTAINER_CLASSES, DequeShape, DictSubclassShape
from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.records import FieldsShape, RecordShape
from eventgraph.core.codec.shapes import (
    CollectionShape,
    DictShape,
    GuardedShape,
    ListShape,
    LiteralShape,
    Shape,
    TupleShape,
    UnionShape,
    dict_pairs,
    dict_wire,
    fits,
    is_dict,
)
from eventgraph.core.codec.untyped import OFFERED, SHOWN, from_type_spec, type_spec, without_notes
from eventgraph.core.codec.wire import (
    MODEL,
    NAMED,
    Mismatch,
    Reading,
    Wire,
    equivalent,
    tag_of,
    tagged,
    to_json,
)


@lru_cache(maxsize=1024)
def layout(shape: Shape) -> Wire:
    """The shape's `type_spec`, in which enums have names and each class is spelled out once."""
    return type_spec(shape, spelled={})


def has_classes(spec: Wire) -> bool:
    """Whether a layout says more than the name of its type does."""
    return type(spec) is list and (
        spec[:1] in (["fields"], ["one_of"]) or any(map(has_classes, spec))
    )


def read_stored(shape: Shape, wire: Wire, reading: Reading) -> Any:
    """Decode stored data, passing over the fields that its classes have dropped and ignore."""
    try:
        return shape.decode(wire, reading)
    except Mismatch:
        return shape.decode(Upgrade(shape, wire).wire, reading)


class Upgrade:
    """`wire` as `shape` must read it. Raises `Mismatch` if its class cannot be kept.

    `was` is the layout that it was stored under. Without one, the name of that type still tells
    the members of a union that lies outside any class. With `lax` it is an answer as it was given.
    """

    def __init__(
        self, shape: Shape, wire: Wire, was: Wire = None, name: str = "", *, lax: bool = False
    ) -> None:
        self._lax = lax
        self.lacks_fields = False
        self.varying: list[str] = []
        """The fields that it lacks, and whose defaults may differ each time that it is read."""
        self.misread: list[str] = []
        """The union members that would be taken for others, if `wire` did not name them."""
        self.wire = self._walk(name if was is None else from_type_spec(was), shape, wire)

    def _walk(self, old: Shape | str, new: Shape, wire: Wire) -> Wire:
        new = _unguarded(new)
        if wire is None or (type(wire) in new.verbatim):
            return wire
        if isinstance(new, UnionShape):
            return self._union(old, new, wire)
        was = self._member(old, wire)
        if isinstance(was, DequeShape | DictSubclassShape):
            was = was.contents
        if isinstance(new, DequeShape | DictSubclassShape):
            return self._container(was, new.contents, wire)
        if isinstance(new, FieldsShape):
            if isinstance(was, FieldsShape) and _is_another(was, new, old):
                raise Mismatch(f"expected {new.name}, got {was.name}")
            return self._fields(was, new, wire)
        if isinstance(new, DictShape) and (pairs := dict_pairs(wire)) is not None:
            keys, values = _part(was, "key"), _part(was, "value")
            return dict_wire(
                [
                    (self._walk(keys, new.key, k), self._within(f"[{k!r}]", values, new.value, v))
                    for k, v in pairs
                ]
            )
        tag = tag_of(wire)
        items = wire["v"] if tag and tag != NAMED else wire
        if type(items) is not list or not isinstance(new, ListShape | CollectionShape | TupleShape):
            return wire
        walked = [
            self._within(f"[{index}]", _item(was, index), shape, item)
            if isinstance(shape := _item(new, index), Shape)
            else item
            for index, item in enumerate(items)
        ]
        return tagged(tag, walked) if tag else walked

    def _within(self, step: str, old: Shape | str, new: Shape, wire: Wire) -> Wire:
        try:
            return self._walk(old, new, wire)
        except Mismatch as mismatch:
            raise mismatch.within(step) from None

    def _container(self, old: Shape | str, contents: Shape, wire: Wire) -> Wire:
        """Walk the contents of a class of `collections`, past a limit or a factory beside them."""
        name, bare = _split(wire)
        match contents, bare:
            case ListShape(), {"maxlen": _, "items": items}:
                walked: Wire = bare | {"items": self._walk(old, contents, items)}
            case DictShape(), [entries, factory]:
                walked = [self._walk(old, contents, entries), factory]
            case _:
                walked = self._walk(old, contents, bare)
        return tagged(NAMED, [name, walked]) if name else walked

    def _fields(self, was: Shape | str, new: FieldsShape, wire: Wire) -> Wire:
        name, bare = _split(wire)
        if tag_of(bare) == MODEL:
            notes = bare["v"]
            fields = _split(self._fields(was, new.with_notes(notes), notes["fields"]))[1]
            walked = tagged(MODEL, notes | {"fields": fields})
            return tagged(NAMED, [name, walked]) if name else walked
        pairs = dict_pairs(bare)
        if pairs is None or any(type(key) is not str for key, _ in pairs):
            return wire
        stored, olds = dict(pairs), was.fields if isinstance(was, FieldsShape) else {}
        if not self._lax and new.required - stored.keys():
            return wire
        if isinstance(new, RecordShape):
            cls = new.record.cls
            if _ignores_unknown(cls):
                # An unknown key of an answer that was no field before is an alias, or a slip.
                gone = (olds if self._lax else stored).keys() - new.fields.keys()
                stored = {key: part for key, part in stored.items() if key not in gone}
            for key, default in _defaults(cls).items():
                if key not in stored and not _is_omitted(cls, default):
                    self.lacks_fields = True
                    if default is _VARIES:
                        self.varying.append(f"{new.name}.{key}")
        misread = len(self.misread)
        parts = [
            (key, self._within(f".{key}", olds.get(key, ""), new.fields[key], part))
            if key in new.fields
            else (key, part)
            for key, part in stored.items()
        ]
        if len(self.misread) > misread:  # Or pydantic would choose the members of an answer.
            name = name or new.name
        return tagged(NAMED, [name, dict_wire(parts)]) if name else dict_wire(parts)

    def _union(self, old: Shape | str, new: UnionShape, wire: Wire) -> Wire:
        was, (label, bare) = self._member(old, wire), _split(wire)
        labels = {member: new.label(index) for index, member in enumerate(new.members)}
        named = [member for member in new.members if labels[member] == label]
        if label and not named and not isinstance(was, Shape):
            return wire
        candidates = named or _successors(was, old, new)
        if isinstance(was, Shape) and not named:
            fitting = [each for each in candidates if self._suits(was, each, bare)]
            if len(fitting) > 1 and has_classes(layout(was)):
                raise Mismatch(f"it was a {was.name}, and could now be any of {new.name}")
            member = next(iter(fitting or candidates), None)
        else:
            member = self._first_fit(candidates, bare) or next(iter(named), None)
            member = member or self._first_fit(list(new.members), bare)
        if member is None:
            if isinstance(was, FieldsShape):
                raise Mismatch(f"expected {new.name}, got {was.name}")
            return wire
        walked = self._walk(was, member, bare)
        chosen = tagged(NAMED, [labels[member], walked])
        if named:
            return chosen
        unaided = self._first_fit(list(new.members), bare)
        if unaided not in (None, member) and not self._alike(member, walked, new, wire):
            self.misread.append(member.name)
        return walked if unaided is member and walked == bare else chosen

    def _member(self, old: Shape | str, wire: Wire) -> Shape | str:
        """The member of the old type that the value had, or as much as is known of that."""
        if isinstance(old, str):
            return old
        members, (label, bare) = list(_members(old)), _split(wire)
        if len(members) == 1:
            return members[0]
        name, _, number = label.partition("#")
        named = [member for member in members if member.name == name][int(number or 0) :]
        return next(iter(named), None) or self._first_fit(members, bare) or ""

    def _first_fit(self, members: list[Shape], wire: Wire) -> Shape | None:
        """One that fits as it is comes before one that converts the data, or ignores some."""
        tests: list[Callable[[Shape], bool]] = [
            lambda member: fits(member, wire),
            lambda member: self._lax and fits(member, wire, lax=True),
            lambda member: self._suits("", member, wire),
        ]
        return next((member for test in tests for member in members if test(member)), None)

    def _suits(self, was: Shape | str, member: Shape, wire: Wire) -> bool:
        if isinstance(member, FieldsShape) and type(wire) is dict:  # Do not walk a tree in vain.
            tags = ((s, wire[k]) for k, s in member.fields.items() if k in wire)
            if not all(fits(s, part) for s, part in tags if type(s) is LiteralShape):
                return False
        trial = Upgrade(member, None, lax=self._lax)
        try:
            return fits(member, trial._walk(was, member, wire), lax=self._lax)
        except Mismatch:
            return False

    def _alike(self, member: Shape, walked: Wire, union: Shape, wire: Wire) -> bool:
        """Whether both readings give one value, as those of 1 by `int` and by `float` do."""
        with suppress(Mismatch):
            kept = member.decode(walked, Reading(lax=self._lax))
            taken = union.decode(wire, Reading(lax=self._lax))
            return equivalent(OFFERED.encode(kept), OFFERED.encode(taken))
        return False


def _split(wire: Wire) -> tuple[str, Wire]:
    """The name that a value carries, if any, and its data."""
    return (wire["v"][0], wire["v"][1]) if tag_of(wire) == NAMED else ("", wire)


def _unguarded(shape: Shape) -> Shape:
    return _unguarded(shape.inner) if isinstance(shape, GuardedShape) else shape


def _members(shape: Shape) -> Iterator[Shape]:
    if isinstance(shape := _unguarded(shape), UnionShape):
        for member in shape.members:
            yield from _members(member)
    else:
        yield shape


def _part(container: Shape | str, role: str) -> Shape | str:
    return container if isinstance(container, str) else getattr(container, role, "")


def _item(container: Shape | str, index: int) -> Shape | str:
    if isinstance(container, TupleShape):
        return container.items[index] if index < len(container.items) else ""
    return _part(container, "item")


def _successors(was: Shape | str, old: Shape | str, new: UnionShape) -> list[Shape]:
    """The members of `new` that may stand for the old member."""
    if isinstance(was, str):
        spelled = {m: re.search(rf"(?<!\w){re.escape(m.name)}(?!\w)", was) for m in new.members}
        places = {member: found.start() for member, found in spelled.items() if found}
        return sorted(places, key=places.__getitem__)
    tests: list[Callable[[Shape], bool]] = [
        lambda shape: shape.name == was.name,
        lambda shape: _family(shape) == _family(was) and not _is_another(was, shape, old),
        lambda shape: not _is_another(was, shape, old),
    ]
    found = ([m for m in new.members if any(map(test, _members(m)))] for test in tests)
    return next(filter(None, found), [])


def _family(shape: Shape) -> object:
    """What a type keeps when its class is renamed, or the type of its items changes."""
    spec = layout(shape)
    return spec[0] if type(spec) is list else spec


def _is_another(was: Shape, new: Shape, old: Shape | str) -> bool:
    """Whether `new` was a member of the old union too, beside the one that the value had."""
    others = () if isinstance(old, str) else _members(old)
    return new.name != was.name and any(other.name == new.name for other in others)


# What a class does about a field that its data lacks, or one that it lacks itself


_VARIES = object()
"""In place of a default that need not be the same twice, such as a new id or the time."""


def _ignores_unknown(cls: Any) -> bool:
    if issubclass(cls, msgspec.Struct):
        return not cls.__struct_config__.forbid_unknown_fields
    return hasattr(cls, "model_fields") and cls.model_config.get("extra") in (None, "ignore")


def _is_omitted(cls: Any, default: Any) -> bool:
    """Whether a field that holds this default is left out of the stored data."""
    omits = issubclass(cls, msgspec.Struct) and cls.__struct_config__.omit_defaults
    return default is UNSET or (omits and default is not _VARIES)


@lru_cache(maxsize=1024)
def _defaults(cls: Any) -> Mapping[str, Any]:
    """The default of each field that has one."""
    defaults: dict[str, Any]
    if issubclass(cls, msgspec.Struct):
        pairs = zip(
            reversed(cls.__struct_fields__), reversed(cls.__struct_defaults__), strict=False
        )
        defaults = {
            name: _made_by(default.factory) if type(default).__name__ == "Factory" else default
            for name, default in pairs
            if default is not msgspec.NODEFAULT
        }
        if cls.__struct_config__.omit_defaults:
            return defaults
    elif dataclasses.is_dataclass(cls):
        defaults = {
            f.name: _made_by(f.default_factory) if f.default is dataclasses.MISSING else f.default
            for f in dataclasses.fields(cls)
            if not (f.init and f.default is f.default_factory is dataclasses.MISSING)
        }
    elif issubclass(cls, tuple):
        defaults = getattr(cls, "_field_defaults", {})
    else:
        defaults = {
            name: _made_by(field.default_factory) if field.default_factory else field.default
            for name, field in cls.model_fields.items()
            if not field.is_required()
        }
    if hasattr(cls, "__post_init__"):  # It may put anything in place of a default.
        return {name: UNSET if d is UNSET else _VARIES for name, d in defaults.items()}
    return defaults


def _made_by(factory: Any) -> Any:
    """What a factory gives, if that is sure to be the same each time. No other one is called."""
    if isinstance(factory, FunctionType):
        code = factory.__code__
        is_constant = not (code.co_names or code.co_freevars or code.co_argcount) and not any(
            isinstance(constant, type(code)) for constant in code.co_consts
        )
        return factory() if is_constant else _VARIES
    if not isinstance(factory, type):
        return _VARIES
    if factory.__module__ in ("builtins", "collections", "decimal"):
        return factory()
    shape = shape_of(factory)
    if isinstance(shape, RecordShape) and not shape.required:
        varies = any(default is _VARIES for default in _defaults(factory).values())
        return _VARIES if varies else factory()
    return _VARIES


# Values that are only compared


def repeats(value: Any, recorded: Wire) -> bool:
    """Whether `value` is what was recorded, but for fields that its classes have gained or lost.

    A gained field must hold its default, unless that varies.
    """
    try:
        return _repeats(value, without_notes(recorded))
    except Mismatch:
        return False


def _repeats(value: Any, recorded: Wire) -> bool:
    name, recorded = _split(recorded)
    if name and tag_of(recorded) == NAMED:
        return _repeats(value, recorded)
    if type(value) in CONTAINER_CLASSES:
        value = list(value) if type(value) is deque else dict(value)
    now = SHOWN.encode(value)
    shape = None if type(now) is not dict or is_dict(value) else shape_of(type(value))
    if isinstance(shape, RecordShape):
        is_same_class = not name or name.partition("#")[0] == shape.name
        return is_same_class and (
            equivalent(now, recorded) or _record_repeats(shape, value, recorded)
        )
    if equivalent(now, recorded):
        return True
    if is_dict(value) and (pairs := dict_pairs(recorded)) is not None:
        stored = {to_json(key): part for key, part in pairs}
        given = {to_json(SHOWN.encode(key)): part for key, part in value.items()}
        return stored.keys() == given.keys() and all(_repeats(given[k], stored[k]) for k in given)
    if type(now) is not type(recorded) or tag_of(now) != tag_of(recorded):
        return False
    items = recorded["v"] if tag_of(recorded) else recorded
    if isinstance(value, list | tuple):
        return len(value) == len(items) and all(map(_repeats, value, items))
    if isinstance(value, set | frozenset):
        return len(value) == len(items) and all(any(_repeats(v, i) for v in value) for i in items)
    return False


def _record_repeats(shape: RecordShape, value: Any, recorded: Wire) -> bool:
    pairs = dict_pairs(recorded)
    if pairs is None or any(type(key) is not str for key, _ in pairs):
        return False
    stored, parts, cls = dict(pairs), shape.parts(value), shape.record.cls
    for name in stored.keys() - parts.keys():
        if name in shape.fields or not _ignores_unknown(cls):
            return False
    defaults = _defaults(cls)
    for name, part in parts.items():
        if name in stored:
            is_same = _repeats(part, stored[name])
        else:
            default = defaults.get(name, UNSET)
            is_same = default is _VARIES or (
                default is not UNSET and equivalent(SHOWN.encode(part), SHOWN.encode(default))
            )
        if not is_same:
            return False
    return True
