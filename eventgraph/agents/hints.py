"""Taking a type hint apart: its bounds, its members and its fields.

msgspec describes and builds most types by itself. It passes over the bounds of pydantic and
annotated-types, and refuses a union of several classes. For such a hint, `schemas` and `converting`
go down through the parts that this module finds, and leave only the plain ones to msgspec.
Neither library is imported for a hint that does not use it.
"""

import dataclasses
import operator
import re
from collections import abc, deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from inspect import Parameter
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

from eventgraph.core.codec.records import is_typed_dict, typed_dict_fields
from eventgraph.graph.schema import signature_of

UNIONS = (Union, UnionType)
MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
COLLECTIONS: dict[Any, Callable[[list[Any]], Any]] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection], list),
    **dict.fromkeys([set, abc.Set, abc.MutableSet], set),
    **{kind: kind for kind in (tuple, frozenset, deque)},
}
"""What is built for each kind of collection."""
_OF_JSON = Any, Literal, None, NoneType, str, int, float, bool, *UNIONS, *MAPPINGS, *COLLECTIONS


class Bound(NamedTuple):
    keyword: str
    """In a JSON schema. That of a length lacks its end, which depends on the type."""
    holds: Callable[[Any, Any], object]
    wording: str


def _is_multiple(value: Any, step: Any) -> bool:
    return Fraction(str(value)) % Fraction(str(step)) == 0  # In floats, 0.3 is no multiple of 0.1.


BOUNDS = {
    "gt": Bound("exclusiveMinimum", operator.gt, "a value >"),
    "ge": Bound("minimum", operator.ge, "a value >="),
    "lt": Bound("exclusiveMaximum", operator.lt, "a value <"),
    "le": Bound("maximum", operator.le, "a value <="),
    "multiple_of": Bound("multipleOf", _is_multiple, "a multiple of"),
    "min_length": Bound("min", lambda value, n: len(value) >= n, "a length >="),
    "max_length": Bound("max", lambda value, n: len(value) <= n, "a length <="),
    "pattern": Bound("pattern", lambda text, regex: re.search(regex, str(text)), "text matching"),
}
"""By the name that all three libraries give it."""


def split(hint: Any) -> tuple[Any, list[Any]]:
    """The type without its aliases, and the notes of its `Annotated`s, with groups unpacked."""
    if get_origin(hint) is Annotated:
        inner, *notes = get_args(hint)
        base, earlier = split(inner)
        return base, [*earlier, *(part for note in notes for part in _unpacked(note))]
    for attribute in ("__supertype__", "__value__"):  # A `NewType`, and a `type` statement.
        if not get_origin(hint) and hasattr(hint, attribute):
            return split(getattr(hint, attribute))
    return hint, []


def _unpacked(note: Any) -> Iterator[Any]:
    if is_field_info(note):
        yield note
        yield from (part for each in note.metadata for part in _unpacked(each))
    elif getattr(note, "__is_annotated_types_grouped_metadata__", False):
        yield from note
    else:
        yield note


def is_field_info(note: Any) -> bool:
    """Whether it is what pydantic's `Field(...)` gives."""
    return type(note).__name__ == "FieldInfo"


def _library(note: Any) -> str:
    return type(note).__module__.partition(".")[0]


def bounds_in(notes: list[Any]) -> Iterator[tuple[Bound, Any]]:
    """Each bound, with its limit."""
    for note in notes:
        if _library(note) in ("msgspec", "annotated_types", "pydantic"):
            limits = ((bound, getattr(note, name, None)) for name, bound in BOUNDS.items())
            yield from ((bound, limit) for bound, limit in limits if limit is not None)


def predicates_in(notes: list[Any]) -> Iterator[Callable[[Any], object]]:
    return (n.func for n in notes if _library(n) == "annotated_types" and hasattr(n, "func"))


def is_pydantics(base: Any, notes: list[Any]) -> bool:
    """Whether only pydantic can check it: a model or another of its types, or a validator."""
    if hasattr(base, "__get_pydantic_core_schema__") or hasattr(base, "__pydantic_validator__"):
        return True
    if dataclasses.is_dataclass(base) and any(
        is_field_info(f.default) for f in dataclasses.fields(base)
    ):
        return True
    return any(_library(note) == "pydantic" and not is_field_info(note) for note in notes)


def pydantic_adapter(base: Any, notes: list[Any]) -> Any:
    """Raises `TypeError` if pydantic does not know the type."""
    from pydantic import PydanticUserError, TypeAdapter

    own = [note for note in notes if not is_field_info(note)]
    try:
        return TypeAdapter(Annotated[base, *own] if own else base)
    except PydanticUserError as error:
        raise TypeError(error.message) from error


class Field(NamedTuple):
    name: str
    hint: Any
    required: bool
    default: Any = None


def fields_of(hint: Any) -> dict[str, Field] | None:
    """The fields of a dataclass or its like, by their names in JSON. None for any other type."""
    cls = get_origin(hint) or hint
    if is_typed_dict(cls):
        fields = {name: Field(name, *each) for name, each in typed_dict_fields(cls).items()}
    elif isinstance(cls, type) and issubclass(cls, msgspec.Struct):
        fields = {
            each.encode_name: Field(each.name, each.type, each.required, each.default)
            for each in msgspec.structs.fields(cls)
        }
    elif dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__") or is_named_tuple(cls):
        hints = get_type_hints(cls, include_extras=True)
        fields = {
            name: Field(name, hints.get(name, Any), each.default is Parameter.empty, each.default)
            for name, each in signature_of(cls).parameters.items()
        }
    else:
        return None
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(hint), strict=False))
    return {key: each._replace(hint=_filled(each.hint, given)) for key, each in fields.items()}


def _filled(hint: Any, given: dict[Any, Any]) -> Any:
    """The hint of a generic class's field, with the class's arguments for its type variables."""
    if isinstance(hint, TypeVar):
        return given.get(hint, hint)
    variables = getattr(hint, "__parameters__", ()) if given and get_origin(hint) else ()
    return hint[tuple(given.get(each, each) for each in variables)] if variables else hint


def is_named_tuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def tag_of_struct(hint: Any) -> dict[str, Any]:
    """The field that names the class of a tagged `Struct`, with its value."""
    config = getattr(hint, "__struct_config__", None)
    return {config.tag_field: config.tag} if config and config.tag_field else {}


def is_fixed_tuple(hint: Any) -> bool:
    return get_origin(hint) is tuple and ... not in get_args(hint)


def is_plain(hint: Any) -> bool:
    """Whether msgspec alone does all that the hint says."""
    classes: dict[str, Any] = {}
    for base, notes in _parts(hint, []):
        if is_pydantics(base, notes) or any(
            is_field_info(note) or _library(note) == "annotated_types" for note in notes
        ):
            return False
        if isinstance(base, type) and classes.setdefault(base.__name__, base) is not base:
            return False
    try:
        msgspec.json.Decoder(hint)
    except TypeError:
        return False
    return True


def may_run_code(hint: Any) -> bool:
    """Whether building such a value may call a class or a validator of the user's."""
    for base, notes in _parts(hint, []):
        kind = get_origin(base) or base
        if kind not in _OF_JSON or is_pydantics(base, notes) or any(predicates_in(notes)):
            return True
    return False


def _parts(hint: Any, seen: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """The hint and all that is inside it, each as `split` gives it."""
    base, notes = split(hint)
    yield base, notes
    if base in seen:
        return
    seen.append(base)
    fields = fields_of(base)
    is_container = get_origin(base) in (*UNIONS, *MAPPINGS, *COLLECTIONS)
    inner = [each.hint for each in fields.values()] if fields else get_args(base) * is_container
    for part in inner:
        yield from _parts(part, seen)
