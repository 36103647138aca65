"""Reading the annotations of a class, with its type variables filled in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import get_annotations
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from eventgraph.core.errors import InvalidGraph


def is_typed_dict(declared: object) -> bool:
    """Unlike `typing.is_typeddict`, this also knows `Page[int]`, and typing_extensions' kind."""
    cls = get_origin(declared) or declared
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def typed_dict_fields(declared: Any) -> dict[str, tuple[Any, bool]]:
    """Each key's type, less `Required` and its kin, and whether the key is required."""
    cls = get_origin(declared) or declared
    fields = {}
    for name, hint in specialised(hints_of(cls), declared).items():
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


def hints_of(cls: type) -> dict[str, Any]:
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
            f"{problem}: {error}. Define or import that name at the top level of the module: "
            "quotes and `from __future__ import annotations` hide the names inside a function."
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
