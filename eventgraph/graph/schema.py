"""From a graph's schema to a `ChannelPlan` for each channel.

A plan has two shapes, since a reducer may be handed something else than its channel holds: a
channel of `Annotated[list[str], append]` holds a list, and takes a list or one string.
"""

import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from decimal import Decimal
from inspect import Parameter, Signature, iscoroutinefunction, signature, unwrap
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from msgspec import UNSET, Struct

from eventgraph.core.codec.containers import DefaultDictShape, DequeShape, DictSubclassShape
from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.records import FieldsShape, RecordShape, is_typed_dict, typed_dict_fields
from eventgraph.core.codec.shapes import (
    ANY,
    CollectionShape,
    DictShape,
    GuardedShape,
    ListShape,
    ScalarShape,
    Shape,
    UnionShape,
    is_text,
)
from eventgraph.core.codec.untyped import admit
from eventgraph.core.codec.upgrades import has_classes, layout, read_stored
from eventgraph.core.codec.wire import Mismatch, Reading, Wire
from eventgraph.core.errors import InvalidGraph
from eventgraph.core.porting import IMPORT_HINTS
from eventgraph.core.topology import CUSTOM, ChannelSpec
from eventgraph.graph.builder import BUILT_IN, Channel, Graph, Reducer, overwrite
from eventgraph.graph.fingerprints import reducer_name

_NUMBERS = (int, float, Decimal)


class ChannelPlan(Struct, frozen=True):
    spec: ChannelSpec
    shape: Shape
    """The shape of the channel's value."""
    write_shape: Shape
    """The shape of what is handed to its reducer."""
    reducer: Reducer
    has_declared_reducer: bool
    """If not, parallel tasks may not write different values to it."""


def plan_channels(schema: Any) -> dict[str, ChannelPlan]:
    return {name: _plan(name, channel) for name, channel in _declared(schema).items()}


def channel_types(graph: Graph) -> dict[str, Any]:
    return {name: channel.type for name, channel in _declared(graph._schema).items()}


def _declared(schema: Any) -> dict[str, Channel]:
    if is_typed_dict(schema):
        return {name: Channel(hint) for name, (hint, _) in typed_dict_fields(schema).items()}
    if isinstance(schema, Mapping):
        return dict(schema)
    raise InvalidGraph(f"A graph's schema is a TypedDict or a dict of Channels, not {schema!r}.")


def _reducers(hint: Any) -> list[Reducer]:
    """The reducers that annotate `hint`, also behind an alias or in a union."""
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        own = [note for note in arguments[1:] if callable(note) and not isinstance(note, type)]
        return _reducers(arguments[0]) + own
    if origin is Union or origin is UnionType:
        return [reducer for member in arguments for reducer in _reducers(member)]
    return _reducers(origin.__value__) if type(origin).__name__ == "TypeAliasType" else []


def _plan(name: str, channel: Channel) -> ChannelPlan:
    if not (is_text(name) and name):
        raise InvalidGraph(f"A channel's name is non-empty text, not {name!r}.")
    if not isinstance(channel, Channel):
        raise InvalidGraph(f"Channel {name!r} must be declared as Channel(type), not {channel!r}.")
    reducers = _reducers(channel.type) if channel.reducer is None else [channel.reducer]
    reducer = reducers[-1] if reducers else overwrite
    label = next((label for label, function in BUILT_IN.items() if function is reducer), None)
    declared = shape_of(channel.type)
    if label is None:
        _check_reducer(name, reducer)
        label = CUSTOM + reducer_name(reducer)
        shape, write_shape = declared, _custom_writes(declared, reducer)
    elif shapes := _built_in_shapes(label, declared):
        shape, write_shape = shapes
    else:
        raise InvalidGraph(
            f"Channel {name!r} is a {declared.name}, which the reducer `{label}` cannot serve: "
            "`append` is for lists, `merge` for dicts and `add` for numbers. For any other type, "
            "such as a deque or a defaultdict with no declared values, give a function f(old, new)."
        )
    spec = ChannelSpec(
        declared.name,
        label,
        _initial(name, channel, label, shape),
        _class_layout(shape),
        _class_layout(write_shape) if label.startswith(CUSTOM) else None,
    )
    return ChannelPlan(spec, shape, write_shape, reducer, bool(reducers))


def _class_layout(shape: Shape) -> Wire:
    return spec if has_classes(spec := layout(shape)) else None


def signature_of(function: Any) -> Signature:
    """Like `inspect.signature`, but an annotation may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return signature(function, annotation_format=Format.FORWARDREF)
    return signature(function)


def hint_of(parameter: Parameter, namespace: dict[str, Any]) -> Any:
    """One parameter's type, whatever the others name. Raises `NameError` if it is not defined."""
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    return get_type_hints(holder, namespace, include_extras=True)["hint"]


def can_take(function: Any, count: int) -> bool:
    """Whether `function` can be called with that many positional arguments."""
    try:
        signature_of(function).bind(*[None] * count)
    except ValueError:
        pass  # A built-in such as `max` has no signature to check.
    except TypeError:
        return False
    return True


def _check_reducer(name: str, reducer: Reducer) -> None:
    if getattr(reducer, "__module__", None) == "langgraph.graph.message":
        message = f"Channel {name!r} has LangGraph's reducer. {IMPORT_HINTS['add_messages']}"
        raise InvalidGraph(message)
    if not can_take(reducer, 2) or iscoroutinefunction(reducer):
        raise InvalidGraph(
            f"The reducer of channel {name!r} must be overwrite, append, merge, add or a plain "
            f"function f(old, new), not {reducer!r}."
        )


def _members(shape: Shape) -> list[Shape]:
    if isinstance(shape, GuardedShape):
        return _members(shape.inner)
    if isinstance(shape, UnionShape):
        return [part for member in shape.members for part in _members(member)]
    return [shape]


def _built_in_shapes(reducer: str, declared: Shape) -> tuple[Shape, Shape] | None:
    if reducer == "overwrite":
        return declared, declared
    members = _members(declared)
    if reducer == "add":
        kinds = _NUMBERS if ANY in members else [getattr(m, "kind", None) for m in members]
        numbers = [ScalarShape(kind) for kind in _NUMBERS if kind in kinds]
        shape = UnionShape(numbers) if len(numbers) > 1 else numbers[0] if numbers else None
        return (shape, shape) if shape else None
    for member in members:
        if reducer == "append" and (member is ANY or isinstance(member, ListShape)):
            listing = member if isinstance(member, ListShape) else ListShape(ANY)
            return listing, _Appended(listing)
        if reducer == "merge" and (member is ANY or isinstance(member, DictShape)):
            mapping = member if isinstance(member, DictShape) else DictShape(ANY, ANY)
            return mapping, mapping
        if reducer == "merge" and isinstance(member, DictSubclassShape):
            merged = member.for_merging()
            return (merged, merged) if merged else None
        if reducer == "merge" and type(member) is FieldsShape:
            partial = copy(member)
            partial.required = frozenset()
            return partial, partial
    return None


class _Appended(Shape):
    """A list of items, or one item that is not a list."""

    def __init__(self, listing: ListShape) -> None:
        self._listing, self.name = listing, listing.name

    def encode(self, value: Any, depth: int = 0) -> Wire:
        if isinstance(value, list):
            return self._listing.encode(value, depth)
        wire = self._listing.item.encode(value, depth + 1)
        return [wire] if type(wire) is list else wire

    def decode(self, wire: Wire, reading: Reading) -> Any:
        shape = self._listing if type(wire) is list else self._listing.item
        return read_stored(shape, wire, reading)


def _custom_writes(declared: Shape, reducer: Reducer) -> Shape:
    """A custom reducer may take the channel's type, its items, its own hint, or plain data."""
    members = _members(declared)
    shapes = [declared]
    shapes += [m.item for m in members if isinstance(m, ListShape | CollectionShape | DequeShape)]
    shapes += [
        m.value for m in members if isinstance(m, DictShape) and isinstance(m.value, RecordShape)
    ]
    with suppress(NameError, TypeError, ValueError, LookupError):
        new = list(signature_of(reducer).parameters.values())[1]
        if new.annotation is not Parameter.empty:
            shapes.append(shape_of(hint_of(new, getattr(unwrap(reducer), "__globals__", {}))))
    return UnionShape([*shapes, ANY])


def _initial(name: str, channel: Channel, reducer: str, shape: Shape) -> Wire:
    value = channel.initial
    if value is UNSET:
        return None if reducer == "overwrite" else _empty(shape)
    if value is None and (reducer == "overwrite" or reducer.startswith(CUSTOM)):
        return None
    try:
        return admit(shape, value)
    except Mismatch as mismatch:
        error = mismatch.error(f"The initial value of channel {name!r}")
        raise InvalidGraph(str(error)) from None


def _empty(shape: Shape) -> Wire:
    """The empty value of the shape's type, or None if it has none or None is one of its values."""
    candidates: tuple[Any, ...] = (
        None,
        [],
        {},
        (),
        set(),
        frozenset(),
        "",
        b"",
        0,
        Decimal(),
        False,
        Counter(),
        OrderedDict(),
        deque(),
        *(member.empty() for member in _members(shape) if isinstance(member, DefaultDictShape)),
    )
    for candidate in candidates:
        with suppress(Mismatch):
            return shape.encode(candidate)
    return None
