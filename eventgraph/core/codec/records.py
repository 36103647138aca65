"""Types with a name of their own: TypedDicts, record classes and enums.

A record class is a dataclass, a Struct, a pydantic model or a NamedTuple, and is stored as the dict
of its fields. A `RecordClass` knows how one of those families is taken apart and built again, so
that one `RecordShape` serves them all.
"""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from enum import Enum
from functools import cached_property
from inspect import get_annotations
from itertools import compress
from operator import is_not
from typing import Any, Self, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import UNSET
from msgspec.structs import astuple, force_setattr

from eventgraph.core.codec.shapes import ANY, LiteralShape, Shape, dict_pairs, dict_wire, is_dict
from eventgraph.core.codec.wire import (
    MODEL,
    NAMED,
    TAG,
    FrozenDict,
    Mismatch,
    Reading,
    Wire,
    WrongType,
    deeper,
    tag_of,
)
from eventgraph.core.errors import InvalidGraph, suggest

# The annotations of a class, with its type variables filled in


def is_typed_dict(declared: object) -> bool:
    """Unlike `typing.is_typeddict`, this also knows `Page[int]`, and typing_extensions' kind."""
    cls = get_origin(declared) or declared
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def typed_dict_fields(declared: Any) -> dict[str, tuple[Any, bool]]:
    """Each key's type, less `Required` and its kin, and whether the key is required."""
    cls = get_origin(declared) or declared
    fields = {}
    for name, hint in specialised(_hints_of(cls), declared).items():
        required = name in cls.__required_keys__
        while (word := qualifier(hint)) is not None:
            required = {"Required": True, "NotRequired": False}.get(word, required)
            hint = get_args(hint)[0]
        fields[name] = hint, required
    return fields


def qualifier(hint: Any) -> str | None:
    """The word around a field's type that says nothing of its values, if there is one."""
    name = getattr(get_origin(hint), "_name", None)
    return name if name in ("Required", "NotRequired", "ReadOnly", "Final") else None


def _hints_of(cls: type) -> dict[str, Any]:
    """The annotations of `cls` and its bases. Wherever it was defined, it may name itself."""
    with _resolving(cls):
        return get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)


@contextmanager
def _resolving(cls: type) -> Iterator[None]:
    problem = f"The annotations of {cls.__name__} cannot be resolved"
    try:
        yield
    except NameError as error:
        raise InvalidGraph(
            f"{problem}: {error}. Define or import that name at the top level of the module, and "
            "not under `if TYPE_CHECKING`: values are checked against it and rebuilt from it. "
            "Quotes and `from __future__ import annotations` hide the names inside a function."
        ) from error
    except (AttributeError, SyntaxError, TypeError) as error:
        raise InvalidGraph(f"{problem}: {error}.") from error


def specialised(hints: Mapping[str, Any], declared: Any) -> dict[str, Any]:
    """The hints of a class's fields, as they are in `declared`, such as `Box[int]`."""
    return {name: _as_seen_from(declared, name, hint) for name, hint in hints.items()}


def _as_seen_from(declared: Any, field: str, hint: Any) -> Any:
    if not _variables(hint):
        return hint
    cls = get_origin(declared) or declared
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        if _inherits(cls, get_origin(base) or base, field):
            hint = _as_seen_from(base, field, hint)
            break
    return substitute(hint, getattr(cls, "__parameters__", ()), get_args(declared))


def _inherits(cls: type, base: Any, field: str) -> bool:
    if is_typed_dict(cls):  # It holds a copy of its bases' annotations.
        return is_typed_dict(base) and field in base.__annotations__
    declares = (field in get_annotations(ancestor) for ancestor in getattr(base, "__mro__", ()))
    return field not in get_annotations(cls) and any(declares)


def substitute(hint: Any, variables: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    """`hint` with each variable replaced by its argument, or by `Any` if it has none."""
    used = _variables(hint)
    if not used or not all(isinstance(variable, TypeVar) for variable in (*used, *variables)):
        return hint  # With a ParamSpec or TypeVarTuple, arguments do not pair off with variables.
    bound = dict(zip(variables, arguments, strict=False))
    filling = tuple(bound.get(variable, Any) for variable in used)
    return filling[0] if isinstance(hint, TypeVar) else hint[filling]


def _variables(hint: Any) -> tuple[Any, ...]:
    if isinstance(hint, TypeVar):
        return (hint,)
    return getattr(hint, "__parameters__", ()) if get_origin(hint) else ()


# The families of record classes


_ATOMS = frozenset({str, int, float, bool, type(None)})


class RecordClass:
    """A NamedTuple, and the base of the other families."""

    frozen = True
    takes_extra_fields = False
    validates_json = False
    """Whether `validate` wants outside data as it came, and not converted field by field."""
    omitted: tuple[Any, ...] = ()
    """Of a Struct: for each field, the value at which it is not stored."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.constants: Mapping[str, Any] = {}
        """Stored beside the fields, to tell this class from others in a union."""

    def fields(self) -> Mapping[str, bool]:
        """Each field's name, and whether it is required."""
        return {name: name not in self.cls._field_defaults for name in self.cls._fields}

    def hints(self) -> Mapping[str, Any]:
        return _hints_of(self.cls)

    def parts(self, value: Any, names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(value, name) for name in names}

    def validate(self, parts: dict[str, Any]) -> Any:
        """Build an instance from outside data, with the class's own checks and conversions."""
        return self.cls(**parts)

    def restore(self, parts: dict[str, Any]) -> Any:
        """Build the instance that `parts` came from: its fields are not converted again."""
        return self.cls(**parts)


class _Dataclass(RecordClass):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.frozen = cls.__dataclass_params__.frozen
        self._derived = {field.name for field in dataclasses.fields(cls) if not field.init}

    def fields(self) -> Mapping[str, bool]:
        return {
            field.name: field.init and field.default is field.default_factory is dataclasses.MISSING
            for field in dataclasses.fields(self.cls)
        }

    def parts(self, value: Any, names: Iterable[str]) -> dict[str, Any]:
        parts = super().parts(value, names)
        for name in getattr(value, "__dict__", parts).keys() - parts.keys():
            derived = isinstance(getattr(self.cls, name, None), cached_property)
            if not derived and name != "__orig_class__":
                _check_kept(name, vars(value), vars(self.restore(parts)))
        return parts

    def validate(self, parts: dict[str, Any]) -> Any:
        return self.cls(**{k: v for k, v in parts.items() if k not in self._derived})

    def restore(self, parts: dict[str, Any]) -> Any:
        try:
            value = self.validate(_copied_for_hooks(self.cls, parts))
        except Exception:  # It needs an InitVar, or its __post_init__ rejects its own output.
            value = object.__new__(self.cls)
        for name, part in parts.items():
            object.__setattr__(value, name, part)
        return value


class _Struct(RecordClass):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        config = cls.__struct_config__
        self.frozen = config.frozen
        if config.tag is not None:
            self.constants = {config.tag_field: config.tag}
        # `msgspec.structs.fields` fails on a class that names itself from inside a function.
        last_first = reversed(cls.__struct_fields__), reversed(cls.__struct_defaults__)
        self._defaults = dict(zip(*last_first, strict=False))
        omitted = self._defaults if config.omit_defaults else {}
        self._names = cls.__struct_fields__
        self.omitted = tuple(omitted.get(name, UNSET) for name in self._names)
        self._has_hook = hasattr(cls, "__post_init__")
        self._is_ours = cls.__module__.startswith("eventgraph.")
        """If so, its hook changes nothing in place."""

    def fields(self) -> Mapping[str, bool]:
        return {
            name: self._defaults.get(name, msgspec.NODEFAULT) is msgspec.NODEFAULT
            for name in self.cls.__struct_fields__
        }

    def parts(self, value: Any, names: Iterable[str]) -> dict[str, Any]:
        values = astuple(value)
        kept = compress(zip(self._names, values, strict=True), map(is_not, values, self.omitted))
        return {name: part for name, part in kept if part is not UNSET}

    def restore(self, parts: dict[str, Any]) -> Any:
        if not self._has_hook:
            return self.cls(**parts)
        value = self.cls(**(parts if self._is_ours else _copied_for_hooks(self.cls, parts)))
        for name, part in parts.items():
            force_setattr(value, name, part)
        return value


class PydanticClass(RecordClass):
    validates_json = True

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.frozen = bool(cls.model_config.get("frozen")) and not cls.__private_attributes__
        self.takes_extra_fields = cls.model_config.get("extra") == "allow"

    @cached_property
    def infos(self) -> dict[str, Any]:
        """pydantic's description of each field, which is whole once `hints` has been called."""
        return dict(self.cls.model_fields)

    def fields(self) -> Mapping[str, bool]:
        return {name: field.is_required() for name, field in self.cls.model_fields.items()}

    def hints(self) -> Mapping[str, Any]:
        self.cls.model_rebuild(raise_errors=False)
        hints = {name: field.annotation for name, field in self.cls.model_fields.items()}
        if self.cls.model_config.get("use_enum_values"):
            return {name: Union[hint, Any] for name, hint in hints.items()}  # noqa: UP007
        return hints

    def parts(self, value: Any, names: Iterable[str]) -> dict[str, Any]:
        parts = super().parts(value, names) | (value.__pydantic_extra__ or {})
        if private := value.__pydantic_private__:
            restored = self.restore(parts).__pydantic_private__
            for name in private:
                _check_kept(name, private, restored)
        return parts

    def validate(self, parts: Any) -> Any:
        return self.cls.model_validate(parts, by_name=True)

    def restore(self, parts: dict[str, Any]) -> Any:
        value = self.cls.__new__(self.cls)
        self._fill(value, _copied_for_hooks(self.cls, parts), None)
        if self.cls.__pydantic_post_init__:  # It sets the private attributes up.
            value.model_post_init(None)
            self._fill(value, parts, value.__pydantic_private__)
        return value

    def unset(self, fields: dict[str, Any]) -> set[str]:
        """Unless the stored value says otherwise, a field that holds its default was not given."""
        declared = self.infos
        return {name for name, field in declared.items() if is_default(fields[name], field)}

    def _fill(self, value: Any, parts: dict[str, Any], private: dict[str, Any] | None) -> None:
        declared = self.infos
        fields = {
            name: parts[name] if name in parts else field.get_default(call_default_factory=True)
            for name, field in declared.items()
        }
        extra = {name: part for name, part in parts.items() if name not in declared}
        value.__setstate__(
            {
                "__dict__": fields,
                "__pydantic_fields_set__": parts.keys() - self.unset(fields),
                "__pydantic_extra__": extra if self.takes_extra_fields else None,
                "__pydantic_private__": private,
            }
        )


def is_default(part: Any, field: Any) -> bool:
    """Whether a pydantic field holds its default, as far as that shows without calling code."""
    try:
        if field.default_factory in (list, dict, set):
            return not part
        return isinstance(part, type(field.default)) and bool(part == field.default)
    except (TypeError, ValueError):  # An array or a table has no one truth value.
        return False


def _check_kept(name: str, original: Mapping[str, Any], restored: Mapping[str, Any]) -> None:
    """An attribute that is no field must be one that building the object sets up again."""
    value = original[name]
    comparable = any("__eq__" in vars(base) for base in type(value).__mro__[:-1])
    if name not in restored or (comparable and (restored[name] == value) is not True):
        raise Mismatch(f"its attribute {name!r} would be lost; make it a field")


def _copied_for_hooks(cls: type, parts: dict[str, Any]) -> dict[str, Any]:
    """Arguments that a post-init hook may change in place without harming the stored fields."""
    hooked = hasattr(cls, "__post_init__") or getattr(cls, "__pydantic_post_init__", None)
    if not hooked:
        return parts
    try:
        return {name: p if type(p) in _ATOMS else deepcopy(p) for name, p in parts.items()}
    except TypeError as error:  # It holds a lock or a connection, as a model's client does.
        raise Mismatch(f"a field of {cls.__name__} is not data ({error})") from None


def record_class(cls: type) -> RecordClass | None:
    """The family that `cls` belongs to, if any."""
    if issubclass(cls, msgspec.Struct):
        return _Struct(cls)
    if dataclasses.is_dataclass(cls):
        return _Dataclass(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return RecordClass(cls)
    pydantic = sys.modules.get("pydantic")  # Whoever has a model has imported it.
    if pydantic and issubclass(cls, pydantic.BaseModel):
        return PydanticClass(cls)
    return None


# Their shapes


_TEXT = frozenset({str})
_ORDERS_KEPT = 32


class FieldsShape(Shape):
    """A dict with known keys. `fields` is filled in later, so that a type can refer to itself."""

    def __init__(self, name: str, required: frozenset[str], *, open: bool = False) -> None:
        self.name, self.required, self.open = name, required, open
        self.fields: dict[str, Shape] = {}
        self._orders: dict[tuple[str, ...], list[str]] = {}
        """What `_in_checking_order` gave for these names."""

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if not is_dict(value):
            raise WrongType(self.name, value)
        return self._encode_parts(dict(value), depth)

    def _encode_parts(self, parts: dict[str, Any], depth: int) -> Wire:
        """Encode the fields in place, so the caller must own `parts`."""
        inner, fields, names = deeper(depth), self.fields, self._in_checking_order(parts)
        try:
            for name in names:
                shape, part = fields.get(name, ANY), parts[name]
                if not (type(part) is str and str in shape.verbatim and part.isascii()):
                    parts[name] = shape.encode(part, inner)
        except Mismatch as mismatch:
            raise mismatch.within(f".{name}") from None
        is_object = TAG not in parts and _TEXT.issuperset(map(type, parts))
        return parts if is_object else dict_wire(list(parts.items()))

    def decode(self, wire: Wire, reading: Reading) -> Any:
        bare = without_name(self, wire)
        if tag_of(bare) == MODEL:
            if reading.lax:
                return ANY.decode(bare, Reading())  # An instance, which its own class has checked.
            return self.with_notes(bare["v"]).decode(bare["v"]["fields"], reading)
        parts = self._decode_parts(bare, reading)
        return FrozenDict(parts) if reading.frozen else parts

    def with_notes(self, notes: Wire) -> Self:
        """The shape of one stored model, in which the fields that its notes name are plain data."""
        noted = object.__new__(type(self))  # Several times quicker than `copy`.
        vars(noted).update(vars(self))
        if names := [*notes.get("defaults", ()), *notes.get("serialized", ())]:
            noted.fields = self.fields | {name: ANY for name in names if name in self.fields}
            noted._orders = {}
        return noted

    def _decode_parts(self, wire: Wire, reading: Reading) -> dict[str, Any]:
        if type(wire) is dict and TAG not in wire:
            parts = wire.copy()
        else:
            pairs = dict_pairs(wire["v"]["fields"] if tag_of(wire) == MODEL else wire)
            if pairs is None or any(type(key) is not str for key, _ in pairs):
                raise WrongType(self.name, ANY.decode(wire, Reading()))
            parts = dict(pairs)
        fields, names = self.fields, self._in_checking_order(parts)
        try:
            for name in names:
                shape, part = fields.get(name, ANY), parts[name]
                if type(part) not in shape.verbatim:
                    parts[name] = shape.decode(part, reading)
        except Mismatch as mismatch:
            raise mismatch.within(f".{name}") from None
        return parts

    def _in_checking_order(self, parts: dict[str, Any]) -> list[str]:
        """The names of the parts. Raises if one is unknown, or missing."""
        if known := self._orders.get(names := tuple(parts)):
            return known
        # What tells the members of a union apart is checked before any other field is entered.
        # Else each member would walk the whole of a tree, and so again at every level of it.
        fields, literals, others = self.fields, [], []
        for name in parts:
            if type(shape := fields.get(name)) is LiteralShape:
                literals.append(name)
            elif shape or (self.open and type(name) is str):
                others.append(name)
            else:
                raise _UnknownField(self, name)
        if missing := self.required.difference(parts):
            raise Mismatch(f"{self.name} lacks its field {min(missing)!r}")
        if not self.open and len(self._orders) < _ORDERS_KEPT:
            self._orders[names] = literals + others
        return literals + others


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
        self.record, self._names = record, tuple(declared)

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if not self._holds(value):
            raise WrongType(self.name, value)
        return self._encode_parts(self.parts(value), depth)

    def parts(self, value: Any) -> dict[str, Any]:
        parts = self.record.parts(value, self._names)
        return {**self.record.constants, **parts} if self.record.constants else parts

    def decode(self, wire: Wire, reading: Reading) -> Any:
        record = self.record
        validate = reading.lax and tag_of(wire) != NAMED  # A named value was an instance already.
        # Each reader gets a mutable object of its own, so nothing inside needs freezing.
        inside = reading if record.frozen else Reading(lax=reading.lax)
        if validate and record.validates_json:
            parts = ANY.decode(wire, Reading())
        else:
            parts = self._decode_parts(without_name(self, wire), inside)
        for name in record.constants:
            parts.pop(name, None)
        reading.shareable &= record.frozen
        try:
            return record.validate(parts) if validate else record.restore(parts)
        except Exception as error:
            raise Mismatch(f"{self.name} refused it: {error}".rstrip(".")) from error

    def _holds(self, value: Any) -> bool:
        if type(value) is self.record.cls:
            return True
        # A subclass would come back as this class. pydantic makes `Box[int]` a subclass of `Box`.
        generic = getattr(self.record.cls, "__pydantic_generic_metadata__", {})
        return type(value) is generic.get("origin")


class EnumShape(Shape):
    def __init__(self, cls: type[Enum]) -> None:
        self.cls, self.name = cls, cls.__name__

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if type(value) is not self.cls:
            raise WrongType(self.name, value)
        return ANY.encode(value.value, depth)

    def decode(self, wire: Wire, reading: Reading) -> Any:
        value = ANY.decode(without_name(self, wire), Reading())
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


def without_name(shape: Shape, wire: Wire) -> Wire:
    if tag_of(wire) != NAMED:
        return wire
    name, bare = wire["v"]
    if name.partition("[")[0] != shape.name.partition("[")[0]:
        raise Mismatch(f"expected {shape.name}, got {name}")
    return bare
