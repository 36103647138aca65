"""Compile a declared type into its shape.

A generic class or TypedDict is checked with its arguments, as in `Page[Line]`. A subclass of a
declared class is refused. A numpy scalar is stored where the matching plain type is declared.

A class may be defined inside a function. Its annotations in quotes can then name only the class
itself and what its module has at the top level. The types of channels, fields and a tool's
arguments must be imported when the program runs. Other annotations may name imports under `if
TYPE_CHECKING`.
"""

from collections import Counter, abc, defaultdict
from collections.abc import Callable
from enum import Enum
from functools import lru_cache, partial
from inspect import isabstract
from pathlib import PurePath
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ForwardRef,
    Literal,
    NamedTuple,
    Union,
    get_args,
    get_origin,
)

import msgspec

from eventgraph.core.codec.containers import CONTAINER_CLASSES, container_shape
from eventgraph.core.codec.pydantic_models import ModelShape
from eventgraph.core.codec.records import (
    EnumShape,
    FieldsShape,
    PydanticClass,
    RecordShape,
    TextShape,
    is_typed_dict,
    qualifier,
    record_class,
    specialised,
    substitute,
    typed_dict_fields,
)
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
from eventgraph.core.codec.wire import BY_TYPE, Mismatch, Wire, without_numpy
from eventgraph.core.errors import InvalidGraph

_PATHS = [kind for kind in BY_TYPE if issubclass(kind, PurePath)]
_LISTS = (list, abc.MutableSequence)
_DICTS = (dict, abc.Mapping, abc.MutableMapping)
_ABSTRACT = (abc.Sequence, abc.Set, abc.MutableSet, abc.Iterable, abc.Collection)
_CONTAINERS = (*_LISTS, *_DICTS, *_ABSTRACT, tuple, set, frozenset, *CONTAINER_CLASSES)
_METACLASSES = (type, type(msgspec.Struct))
_SELF_NESTING_MAX = 12
"""How deep a generic class may nest within itself, as in `Box[Box[int]]`."""


class Accepting(NamedTuple):
    """`Annotated[T, Accepting(f)]` passes each written value through `f`, which returns a T."""

    convert: Callable[[Any], Any]


def shape_of(declared: Any) -> Shape:
    """The shape of a type annotation. Raises `InvalidGraph` if it cannot be resolved."""
    if declared is Any:
        return ANY
    if type(declared) in _METACLASSES:  # A class has only one spelling.
        return _cached_shape(declared, "")
    if isinstance(declared, str):
        raise InvalidGraph(f"The type {declared!r} is text. Give the type itself, without quotes.")
    try:
        hash(declared)
    except TypeError:
        return _Compiler().shape(declared)
    return _cached_shape(declared, repr(declared))


@lru_cache(maxsize=1024)
def _cached_shape(declared: Any, _spelling: str) -> Shape:
    # `A | B` equals `B | A`, but the order decides how their values are stored.
    return _Compiler().shape(declared)


class _Compiler:
    def __init__(self) -> None:
        self._named: defaultdict[str, list[tuple[object, Shape]]] = defaultdict(list)
        """The classes and aliases met so far, by spelling. Not every one can be hashed."""
        self._open: Counter[Any] = Counter()

    def shape(self, declared: Any) -> Shape:
        origin, arguments = get_origin(declared) or declared, get_args(declared)
        if origin is Annotated:
            return self._annotated(arguments[0], arguments[1:])
        if origin is Literal:
            return _literal(*arguments)
        if origin is Union or origin is UnionType:
            return UnionShape([self.shape(a) for a in arguments if a is not msgspec.UnsetType])
        if hasattr(declared, "__supertype__"):  # A NewType.
            return self.shape(declared.__supertype__)
        if qualifier(declared):
            return self.shape(arguments[0])
        if type(origin).__name__ == "TypeAliasType":
            return self._once(declared, self._alias)
        if declared is None or declared is NoneType:
            return ScalarShape(NoneType)
        if isinstance(declared, str | ForwardRef):
            return _Quoted(declared if isinstance(declared, str) else declared.__forward_arg__)
        if declared is Any or not isinstance(origin, type):
            return ANY
        if origin not in _CONTAINERS:
            return self._once(declared, self._class)
        inner = [self.shape(argument) for argument in arguments if argument is not ...]
        if origin is tuple and hasattr(declared, "__args__") and ... not in arguments:
            return TupleShape(inner)
        if origin in CONTAINER_CLASSES:
            return container_shape(origin, inner, _bare_class(arguments[-1]) if arguments else None)
        return _container(origin, inner)

    def _annotated(self, base: Any, notes: tuple[Any, ...]) -> Shape:
        shape = self.shape(base)
        for note in notes:
            if isinstance(note, Accepting):
                shape = GuardedShape(shape, note.convert)
            elif isinstance(note, Shape):  # An integration stores its library's values itself.
                shape = note
            elif isinstance(note, msgspec.Meta):
                kind = get_origin(base) or base
                if kind in (int, float, str, bytes, list, dict, set, frozenset, tuple):
                    shape = GuardedShape(shape, partial(_constrained, Annotated[kind, note]))
        return shape

    def _once(self, declared: Any, build: Callable[[Any, Any], Shape]) -> Shape:
        for known, shape in reversed(self._named[repr(declared)]):
            if known == declared:
                return shape
        origin = get_origin(declared) or declared
        if self._open[origin] == _SELF_NESTING_MAX:
            raise InvalidGraph(
                f"{origin.__name__} holds itself with ever new type arguments, so its type has no "
                "end. Give the inner one the same arguments, or Any."
            )
        self._open[origin] += 1
        shape = self._remember(declared, build(declared, origin))
        self._open[origin] -= 1
        return shape

    def _remember(self, declared: Any, shape: Shape) -> Shape:
        self._named[repr(declared)].append((declared, shape))
        return shape

    def _alias(self, declared: Any, alias: Any) -> Shape:
        # A guard that does nothing gives an alias that refers to itself something to hold.
        placeholder = GuardedShape(ANY, lambda value: value)
        placeholder.name = alias.__name__
        self._remember(declared, placeholder)
        meaning = substitute(alias.__value__, alias.__type_params__, get_args(declared))
        placeholder.inner = self.shape(meaning)
        return placeholder.inner

    def _class(self, declared: Any, cls: type) -> Shape:
        if issubclass(cls, Enum):
            return EnumShape(cls)
        if cls is bool or cls in BY_TYPE or any(cls in kind.__mro__[:-1] for kind in _PATHS):
            return ScalarShape(cls)
        if is_typed_dict(cls):
            fields = typed_dict_fields(declared)
            hints = {name: hint for name, (hint, _) in fields.items()}
            required = frozenset(name for name, (_, needed) in fields.items() if needed)
            shape = FieldsShape(cls.__name__, required)
        elif record := record_class(cls):
            written = record.hints()
            hints = specialised({f: written.get(f, Any) for f in record.fields()}, declared)
            shape = ModelShape(record) if isinstance(record, PydanticClass) else RecordShape(record)
            shape.fields.update({k: _literal(value) for k, value in record.constants.items()})
        else:
            return _foreign(cls)
        self._remember(declared, shape)
        shape.fields.update({name: self.shape(hint) for name, hint in hints.items()})
        return shape


class _Quoted(AnyShape):
    """A name in quotes that no class can resolve, as in a recursive alias. It takes plain data."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text

    def encode_other(self, value: Any, depth: int) -> Wire:
        raise Mismatch(
            f"this {type(value).__name__} cannot be stored, since its type {self._text!r} is "
            "only a name in quotes. Declare the type itself"
        )


def _bare_class(declared: Any) -> type | None:
    """`list` for `list[int]`, and None for a type that is not one class which can be built."""
    origin = get_origin(declared) or declared
    if origin is Annotated:
        return _bare_class(get_args(declared)[0])
    is_class = isinstance(origin, type) and origin not in (Any, object, Union, UnionType)
    return origin if is_class and not isabstract(origin) else None


def _literal(*values: Any) -> Shape:
    return LiteralShape([(v, ANY.encode(v.value if isinstance(v, Enum) else v)) for v in values])


def _container(origin: type, arguments: list[Shape]) -> Shape:
    item = arguments[0] if arguments else ANY
    if origin in _LISTS:
        return ListShape(item)
    if origin in (tuple, set, frozenset):
        return CollectionShape(origin, item)
    if origin in _DICTS:
        return DictShape(item, arguments[1] if arguments[1:] else ANY)
    sequences = [ListShape(item), CollectionShape(tuple, item)]
    sets = [CollectionShape(set, item), CollectionShape(frozenset, item)]
    if origin is abc.Sequence:
        return UnionShape(sequences)
    if origin in (abc.Set, abc.MutableSet):
        return UnionShape(sets)
    return UnionShape(sequences + sets)


def _constrained(constraint: Any, value: Any) -> Any:
    msgspec.convert(without_numpy(value), constraint)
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
                f"a {cls.__name__} cannot be stored as it is. Convert it to plain data, or make it "
                "a field of a pydantic model whose serializer and validator give it back equal"
            )
        # A pydantic marker such as `EmailStr` validates into instances of another class.
        if not isinstance(value, cls) and not hasattr(cls, "__get_pydantic_core_schema__"):
            raise TypeError(f"expected {cls.__name__}, got {type(value).__name__}")
        return value

    shape = GuardedShape(ANY, check)
    shape.name = cls.__name__
    return shape
