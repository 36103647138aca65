"""Compile a declared type into its shape."""

from collections import abc
from collections.abc import Callable
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec

from eventgraph.core.codec.classes import RecordClass, record_class
from eventgraph.core.codec.records import EnumShape, FieldsShape, RecordShape, TextShape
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
from eventgraph.core.errors import InvalidGraph

Bindings = dict[Any, Any]
"""What each type variable of a generic class stands for."""


class Accepting(NamedTuple):
    """`Annotated[T, Accepting(f)]` passes each written value through `f`, which returns a T."""

    convert: Callable[[Any], Any]


def shape_of(declared: Any) -> Shape:
    """The shape of a type annotation. Raises `InvalidGraph` if a name in it cannot be resolved."""
    if declared is Any:
        return ANY
    try:
        hash(declared)
    except TypeError:
        return _Compiler().shape(declared, {})
    return _cached_shape(declared, repr(declared))


@lru_cache(maxsize=1024)
def _cached_shape(declared: Any, _spelling: str) -> Shape:
    # `A | B` equals `B | A`, but the order decides how their values are stored.
    return _Compiler().shape(declared, {})


def is_typed_dict(cls: object) -> bool:
    """Unlike `typing.is_typeddict`, this also knows the one from typing_extensions."""
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def typed_dict_fields(cls: Any) -> dict[str, tuple[Any, bool]]:
    """Each key's type, less `Required` and its kin, and whether the key is required."""
    names = {cls.__name__: cls}
    hints = _resolved(cls, partial(get_type_hints, cls, localns=names, include_extras=True))
    fields = {}
    for name, hint in hints.items():
        required = name in cls.__required_keys__
        while (qualifier := _qualifier(hint)) is not None:
            required = {"Required": True, "NotRequired": False}.get(qualifier, required)
            hint = get_args(hint)[0]
        fields[name] = hint, required
    return fields


def _qualifier(hint: Any) -> str | None:
    name = getattr(get_origin(hint), "_name", None)
    return name if name in ("Required", "NotRequired", "ReadOnly", "Final") else None


def _resolved(cls: type, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except NameError as error:
        raise InvalidGraph(
            f"The annotations of {cls.__name__} cannot be resolved: {error}. "
            "Define or import that name at the top level of the module."
        ) from error


class _Compiler:
    def __init__(self) -> None:
        self._named: dict[tuple[Any, str], Shape] = {}

    def shape(self, declared: Any, bindings: Bindings) -> Shape:
        origin, arguments = get_origin(declared) or declared, get_args(declared)
        if isinstance(declared, TypeVar):
            return bindings.get(declared, ANY)  # type: ignore[no-any-return]
        if origin is Annotated:
            return self._annotated(arguments[0], arguments[1:], bindings)
        if origin is Literal:
            return _literal(*arguments)
        if origin is Union or origin is UnionType:
            members = [a for a in arguments if a is not msgspec.UnsetType]
            return UnionShape([self.shape(member, bindings) for member in members])
        if hasattr(declared, "__supertype__"):  # A NewType.
            return self.shape(declared.__supertype__, bindings)
        if _qualifier(declared):
            return self.shape(arguments[0], bindings)
        inner = [self.shape(argument, bindings) for argument in arguments if argument is not ...]
        if type(origin).__name__ == "TypeAliasType":
            return self._alias(origin, inner)
        if declared is None or declared is NoneType:
            return ScalarShape(NoneType)
        if declared is Any or not isinstance(origin, type):
            return ANY
        if origin is tuple and arguments and arguments[-1] is not ...:
            return TupleShape(inner)
        return _container(origin, inner) or self._class(origin, inner)

    def _annotated(self, base: Any, notes: tuple[Any, ...], bindings: Bindings) -> Shape:
        shape = self.shape(base, bindings)
        for note in notes:
            if isinstance(note, Accepting):
                shape = GuardedShape(shape, note.convert)
            elif isinstance(note, msgspec.Meta):
                kind = get_origin(base) or base
                if kind in (int, float, str, bytes, list, dict, set, frozenset, tuple):
                    shape = GuardedShape(shape, partial(_constrained, Annotated[kind, note]))
        return shape

    def _alias(self, alias: Any, arguments: list[Shape]) -> Shape:
        key = alias, repr([argument.name for argument in arguments])
        if key not in self._named:
            # A guard that does nothing gives an alias that refers to itself something to hold.
            self._named[key] = placeholder = GuardedShape(ANY, lambda value: value)
            placeholder.name = alias.__name__
            bindings = dict(zip(alias.__type_params__, arguments, strict=False))
            self._named[key] = placeholder.inner = self.shape(alias.__value__, bindings)
        return self._named[key]

    def _class(self, cls: type, arguments: list[Shape]) -> Shape:
        key = cls, repr([argument.name for argument in arguments])
        if key in self._named:
            return self._named[key]
        if issubclass(cls, Enum):
            return EnumShape(cls)
        if cls is bool or cls in BY_TYPE or any(cls in kind.__mro__[:-1] for kind in _PATHS):
            return ScalarShape(cls)
        bindings = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
        if is_typed_dict(cls):
            fields = typed_dict_fields(cls)
            hints = {name: hint for name, (hint, _) in fields.items()}
            required = frozenset(name for name, (_, needed) in fields.items() if needed)
            shape = FieldsShape(cls.__name__, required)
        elif record := _resolved(cls, partial(record_class, cls)):
            hints = _resolved(cls, partial(_record_hints, record))
            shape = RecordShape(record)
            shape.fields.update({k: _literal(value) for k, value in record.constants.items()})
        else:
            return _foreign(cls)
        self._named[key] = shape
        shape.fields.update({name: self.shape(hint, bindings) for name, hint in hints.items()})
        return shape


_PATHS = [kind for kind in BY_TYPE if issubclass(kind, PurePath)]


def _record_hints(record: RecordClass) -> dict[str, Any]:
    hints = record.hints()
    return {name: hints.get(name, Any) for name in record.fields()}


def _literal(*values: Any) -> Shape:
    return LiteralShape([(v, ANY.encode(v.value if isinstance(v, Enum) else v)) for v in values])


def _container(origin: type, arguments: list[Shape]) -> Shape | None:
    item = arguments[0] if arguments else ANY
    if origin in (list, abc.MutableSequence):
        return ListShape(item)
    if origin in (tuple, set, frozenset):
        return CollectionShape(origin, item)
    if origin in (dict, abc.Mapping, abc.MutableMapping):
        return DictShape(item, arguments[1] if arguments else ANY)
    sequences = [ListShape(item), CollectionShape(tuple, item)]
    sets = [CollectionShape(set, item), CollectionShape(frozenset, item)]
    if origin is abc.Sequence:
        return UnionShape(sequences)
    if origin in (abc.Set, abc.MutableSet):
        return UnionShape(sets)
    return UnionShape(sequences + sets) if origin in (abc.Iterable, abc.Collection) else None


def _constrained(constraint: Any, value: Any) -> Any:
    msgspec.convert(value, constraint)
    return value


def _foreign(cls: type) -> Shape:
    """A class we cannot take apart, such as `Number`: its instances must be plain values."""
    if cls is object or getattr(cls, "_is_protocol", False):
        return ANY

    if cls.__module__ == "pydantic.networks" and hasattr(cls, "unicode_string"):
        return TextShape(cls)

    def check(value: Any) -> Any:
        if type(value) is cls:
            raise TypeError(
                f"a {cls.__name__} cannot be stored. Declare a list, dict, set, tuple, dataclass, "
                "Struct or pydantic model in its place"
            )
        # A pydantic marker such as `EmailStr` validates into instances of another class.
        if not isinstance(value, cls) and not hasattr(cls, "__get_pydantic_core_schema__"):
            raise TypeError(f"expected {cls.__name__}, got {type(value).__name__}")
        return value

    shape = GuardedShape(ANY, check)
    shape.name = cls.__name__
    return shape
