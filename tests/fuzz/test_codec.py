"""A value comes back exactly or is refused, whatever its type and whatever the data."""

import dataclasses
import enum
import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, time
from typing import Any, Generic, Literal, NamedTuple, TypedDict, TypeVar, Union

import msgspec
import pydantic

from eventgraph import CorruptLog, InvalidValue
from eventgraph.core.channels import diff, patch
from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.untyped import admit, check_stored, from_type_spec, plain, type_spec
from eventgraph.core.codec.wire import Mismatch, Reading, to_json
from eventgraph.core.jsontext import parse_json
from tests.fuzz import drawing
from tests.fuzz.drawing import several
from tests.fuzz.seeds import for_seeds

T = TypeVar("T")


class Color(enum.Enum):
    RED = "a"
    ONE = 1
    NOTHING = None
    PAIR = (1, 2)


@dataclasses.dataclass(frozen=True)
class Box(Generic[T]):
    a: T


class Parcel(msgspec.Struct, Generic[T], frozen=True):
    a: T


class Slot(NamedTuple, Generic[T]):
    a: T


class Page(TypedDict, Generic[T]):
    a: T


class Model(pydantic.BaseModel):
    a: int | str


def typed(rng, depth=3, *, hashable=False):
    """A type, and a function that draws its values."""
    if not depth or rng.random() < 0.2:
        return _simple(rng, hashable)
    kinds = [Union, Union, tuple, frozenset, Box, Parcel, Slot]
    kind = rng.choice(kinds if hashable else [*kinds, set, list, Sequence, dict, Page])
    a, draw_a = typed(rng, depth - 1, hashable=hashable or kind in (set, frozenset, dict))
    b, draw_b = typed(rng, depth - 1, hashable=hashable)
    if kind is Union:
        return Union[a, b], lambda: rng.choice([draw_a, draw_b])()  # noqa: UP007
    if kind is dict:
        return dict[a, b], lambda: dict(several(rng, lambda: (draw_a(), draw_b())))
    if kind is tuple and rng.random() < 0.5:
        return tuple[a, b], lambda: (draw_a(), draw_b())
    if kind in (Box, Parcel, Slot, Page):
        return kind[a], lambda: kind(a=draw_a())
    build = rng.choice([list, tuple]) if kind is Sequence else kind
    return kind[(a, ...) if kind is tuple else a], lambda: build(several(rng, draw_a))


def _simple(rng, hashable):
    kind = rng.choice([int, str, *drawing.SCALARS])
    choices = [
        *[(kind, lambda: drawing.SCALARS[kind](rng))] * 3,
        (Any, lambda: drawing.value(rng, 2, hashable=hashable)),
        (Color, lambda: rng.choice(list(Color))),
        (Literal[1, "a", Color.PAIR], lambda: rng.choice([1, "a", Color.PAIR])),
    ]
    return rng.choice(choices if hashable else [*choices, (Model, lambda: Model(a=1))])


def exact(value):
    """Equal only for values of the same types, in the same order, with NaN equal to itself."""
    kind = type(value).__name__.removeprefix("Frozen").lower()
    if isinstance(value, dict):
        return kind, [(exact(key), exact(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return kind, sorted(repr(exact(item)) for item in value)
    if isinstance(value, list | tuple):
        return kind, [*map(exact, value)]
    if isinstance(value, Box | Parcel | Model):
        return kind, exact(value.a)
    if isinstance(value, datetime | time):
        zone = getattr(value.tzinfo, "key", None)
        return value.isoformat(), value.fold, value.tzname(), zone
    return kind, repr(value)


def stored(wire):
    return msgspec.json.decode(to_json(wire))


@for_seeds(2000)
def test_a_value_of_any_type_comes_back_exactly(rng):
    declared, draw = typed(rng)
    shape, value = shape_of(declared), draw()
    wire = stored(shape.encode(value))
    check_stored(wire)
    assert exact(shape.decode(wire, Reading(frozen=rng.random() < 0.5))) == exact(value)
    if declared is Any:
        assert exact(plain(wire)) == exact(value)


@for_seeds(2000)
def test_outside_data_is_refused_or_stored_in_a_form_that_reads_back(rng):
    declared, draw = typed(rng, 2)
    shape = shape_of(declared)
    holder = [stored(shape.encode(draw()))]
    drawing.harm_data(rng, holder)
    given = rng.choice([*holder, drawing.value(rng), typed(rng, 1)[1]()])
    checker = from_type_spec(stored(type_spec(shape)))
    with suppress(Mismatch):
        admit(checker, given)
    try:
        wire = stored(admit(shape, given))
    except Mismatch as mismatch:
        assert type(mismatch.error("It")) is InvalidValue  # noqa: PT017
        return
    value = shape.decode(wire, Reading())
    assert to_json(shape.encode(value)) == to_json(wire)
    if isinstance(given, dict) and isinstance(value, dict):
        assert len(value) == len(given)


@for_seeds(2000)
def test_damaged_data_is_refused_or_is_safe_for_every_reader(rng):
    declared, draw = typed(rng, 2)
    shape = shape_of(declared)
    wire = [stored(shape.encode(draw()))]
    drawing.harm_data(rng, wire)
    try:
        check_stored(wire)
    except CorruptLog:
        return
    assert len(plain(wire)) == len(wire)
    with suppress(Mismatch):
        shape_of(list[declared]).decode(wire, Reading(lax=rng.random() < 0.5))


@for_seeds(1000)
def test_a_change_rebuilds_the_new_value(rng):
    old = several(rng, lambda: drawing.json_data(rng), 6)
    old = rng.choice([old, {str(n): item for n, item in enumerate(old)}])
    new = stored(old)
    for _ in range(rng.randrange(4)):
        drawing.harm_data(rng, new)
    assert to_json(patch(old, *stored(diff(old, new)))) == to_json(new)


@for_seeds(1000)
def test_json_is_read_however_it_is_saved_and_refused_clearly_when_damaged(rng):
    data = [drawing.json_data(rng, 3)]
    file = drawing.saved(rng, json.dumps(data, indent=1, ensure_ascii=rng.random() < 0.5))
    assert repr(parse_json(file, "It")) == repr(data)
    with suppress(InvalidValue):
        parse_json(drawing.harm_bytes(rng, file), "It")
