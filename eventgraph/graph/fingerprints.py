"""Telling apart code that has no name: a graph with a default name, or a lambda as a reducer.

A fingerprint is a short digest of what functions would do: their bytecode, the functions that they
hold or call, and the settings that they close over. Line numbers, comments, and data that the
functions change as they run are left out, so two processes that load the same file agree.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from decimal import Decimal
from enum import Enum
from functools import partial
from hashlib import sha256
from opcode import opmap
from os.path import realpath
from types import CodeType, FunctionType, MethodType
from typing import NamedTuple

from eventgraph.graph.builder import Graph

_DEPTH_MAX = 16
_ITEMS_MAX = 1000
"""A larger list or dict is data, and is not searched for functions."""
_STORES = {opmap[name] for name in ("STORE_DEREF", "STORE_SUBSCR", "STORE_ATTR")}
_CHANGING_METHODS = {"clear", "pop", "popitem", "setdefault", "update"}


class GraphFingerprint(NamedTuple):
    """Graphs that agree in either part are one: it was edited in place, or moved unedited."""

    code: str
    origin: str
    """Like `code`, but a function at the top of a module counts by its file and name alone."""

    def __str__(self) -> str:
        return f"{self.code}.{self.origin}"

    def matches(self, stored: str) -> bool:
        code, _, origin = stored.partition(".")
        return code == self.code or origin == self.origin


def graph_fingerprint(graph: Graph) -> GraphFingerprint | None:
    """None for a graph that was given a name, which is then all that identifies it."""
    if graph.name != graph._default_name:
        return None
    return GraphFingerprint(
        _digest(graph, None),
        _digest(graph, lambda f: f"{realpath(f.__code__.co_filename)} {f.__qualname__}"),
    )


def reducer_name(reducer: Callable[..., object]) -> str:
    """Its own name or, for a lambda or a partial, one like `<lambda py311 3f2a9c01>`.

    Bytecode differs between versions of Python, so such a name says which one made it.
    """
    name = getattr(reducer, "__name__", type(reducer).__name__)
    if name != "<lambda>" and not isinstance(reducer, partial):
        return name
    python = f"py{sys.version_info.major}{sys.version_info.minor}"
    return f"<{name.strip('<>')} {python} {_digest(reducer, lambda f: f.__qualname__)[:8]}>"


def _digest(value: object, by_name: Callable[[FunctionType], str] | None) -> str:
    facts = list(_Facts(by_name).of(value, 0))
    return sha256(ascii(facts).encode()).hexdigest()[:12]


class _Facts:
    """Lists what identifies a value. `by_name` stands in for the code of top-level functions."""

    def __init__(self, by_name: Callable[[FunctionType], str] | None) -> None:
        self._by_name = by_name
        self._seen: dict[int, object] = {}

    def of(self, value: object, depth: int) -> Iterator[object]:
        if isinstance(value, Enum):
            yield value.name
        elif isinstance(value, str):
            yield str.__str__(value)
        elif type(value) in (bool, int, float, Decimal):
            yield _spelling(value)
        elif depth < _DEPTH_MAX and (type(value) is tuple or id(value) not in self._seen):
            self._seen[id(value)] = value
            for part in self._parts(value):
                yield from self.of(part, depth + 1)

    def _parts(self, value: object) -> Iterator[object]:
        match value:
            case Graph():
                yield from value._made_from
                yield from (
                    (n.name, n.body, n.interrupt_before, n.interrupt_after) for n in value._nodes
                )
                yield from value._edges
                yield from ((each.source, each.route) for each in value._conditions)
            case FunctionType():
                yield from self._function_parts(_behind_step(value))
            case MethodType():
                yield from (value.__func__, *_texts_of(value.__self__))
            case partial():
                yield from (value.func, *map(_as_setting, [*value.args, value.keywords]))
            case tuple():
                yield from value[:_ITEMS_MAX]
            case list() | dict() if len(value) <= _ITEMS_MAX:
                items = list(value.values() if isinstance(value, dict) else value)
                yield from (item for item in items if isinstance(item, FunctionType | partial))
            case type():
                yield value.__qualname__
            case _ if callable(value):
                yield from (getattr(value, "__qualname__", None), type(value).__call__)
                yield from _texts_of(value)

    def _function_parts(self, function: FunctionType) -> Iterator[object]:
        code, module = function.__code__, function.__globals__
        if str(module.get("__name__")).startswith("eventgraph."):
            yield function.__qualname__  # An upgrade of this package makes it no other graph.
            return
        if self._by_name and "<" not in code.co_qualname + code.co_filename:
            yield self._by_name(function)
        else:
            yield from _code_facts(code)
            for name in names_in(code):
                if isinstance(called := module.get(name), FunctionType):
                    called = _behind_step(called)
                    yield called if called.__globals__ is module else called.__qualname__
        held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                held.append(cell.cell_contents)
        if _changes_data(code):
            yield from (value for value in held if not isinstance(value, int | float))
        else:
            yield from map(_as_setting, held)


def _behind_step(function: FunctionType) -> FunctionType:
    """The user's function, if this is a wrapper that this package has put around it."""
    inner = getattr(function, "__wrapped__", None)
    is_ours = str(function.__globals__.get("__name__")).startswith("eventgraph.")
    return inner if is_ours and isinstance(inner, FunctionType) else function


def _changes_data(code: CodeType) -> bool:
    """Whether it may keep a count or a record in what it closes over."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return (
        not _STORES.isdisjoint(code.co_code[::2])
        or not _CHANGING_METHODS.isdisjoint(code.co_names)
        or any(map(_changes_data, inner))
    )


def _as_setting(value: object) -> object:
    """A small dict or a dataclass as a tuple, so that its data counts. Anything else as it is."""
    if is_dataclass(value) and not isinstance(value, type):
        return type(value), *(getattr(value, field.name, None) for field in fields(value))
    if type(value) is dict and len(value) <= _ITEMS_MAX:
        return tuple(value.items())
    return value


def _code_facts(code: CodeType) -> Iterator[str]:
    yield from (code.co_code.hex(), *code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_facts(constant)
        elif isinstance(constant, frozenset):
            yield from sorted(map(repr, constant))
        else:
            yield _spelling(constant)


def _spelling(value: object) -> str:
    return hex(value) if type(value) is int else repr(value)  # Python prints no huge decimal.


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _texts_of(instance: object) -> Iterator[object]:
    """The class of a user's object, with those of its attributes that are text or functions."""
    kind = instance if isinstance(instance, type) else type(instance)
    yield kind.__qualname__
    attributes: Mapping[str, object] = getattr(instance, "__dict__", {})
    kinds = FunctionType if kind.__module__.startswith("eventgraph.") else str | Enum | FunctionType
    if kind is not instance:
        yield from (value for value in attributes.values() if isinstance(value, kinds))
