"""A tool gets only what its hints allow, and the model gets all that the tool returned."""

import json
from collections import deque
from dataclasses import dataclass, make_dataclass
from datetime import date, time
from decimal import Decimal
from itertools import count
from types import SimpleNamespace
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar

import annotated_types as at
import jsonschema
import msgspec
import numpy as np
import pandas as pd
import pytest
from pydantic import AfterValidator, BaseModel, Field, PositiveInt, constr, create_model

from eventgraph import Engine, InvalidArgument
from eventgraph.agents import create_react_graph, tool
from eventgraph.models import ScriptedProvider, ToolCall
from tests.agents.scripts import GO, results

T = TypeVar("T")
Small = Annotated[int, Field(le=9)]


def result_of(function, **arguments):
    model = ScriptedProvider([ToolCall("f", arguments), "Done."])
    with Engine(create_react_graph(model, [tool(function, name="f")]), ":memory:") as engine:
        (result,) = results(engine.run(GO).values["messages"])
    return result


def taking(hint):
    def f(x):
        return repr(x)

    f.__annotations__["x"] = hint
    return f


def is_described(hint, value):
    schema = tool(taking(hint)).spec.parameters
    return jsonschema.Draft202012Validator(schema).is_valid({"x": value})


@dataclass
class Tree:
    size: Small
    below: "list[Tree] | None" = None


@dataclass
class Box(Generic[T]):
    item: T


class Row(TypedDict):
    size: Small


class Pair(NamedTuple):
    size: Small


class Tagged(msgspec.Struct, tag=True, rename="camel"):
    the_size: Small


class Click(BaseModel):
    kind: Literal["click"]
    at: list[int] = []


class Scroll(BaseModel):
    kind: Literal["scroll"]
    lines: Small


class Holder(BaseModel):
    held: Any


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (Small, 9, 10),
        (PositiveInt, 1, 0),
        (Annotated[Small, at.Le(20)], 9, 10),
        (Annotated[int, msgspec.Meta(ge=1)], 1, 0),
        (Annotated[int | None, msgspec.Meta(ge=1)], None, 0),
        (Annotated[float, at.Interval(gt=0, lt=1)], 0.5, 1),
        (Annotated[int, at.MultipleOf(5)], 10, 11),
        (Annotated[str | None, Field(pattern="^a", max_length=3)], "abc", "b"),
        (constr(min_length=2), "ab", "a"),
        (Annotated[list[Small], at.Len(1, 2)], [1], []),
        (dict[str, list[Small]], {"a": [1]}, {"a": [10]}),
        (tuple[str, Small], ["a", 1], ["a", 10]),
        (Tree, {"size": 1, "below": [{"size": 2}]}, {"size": 1, "below": [{"size": 10}]}),
        (Box[Small], {"item": 1}, {"item": 10}),
        (Row, {"size": 1}, {"size": 10}),
        (Pair, {"size": 1}, {"size": 10}),
        (Tagged, {"type": "Tagged", "theSize": 1}, {"type": "Tagged", "theSize": 10}),
        (list[Click | Scroll], [{"kind": "click"}], [{"kind": "scroll", "lines": 10}]),
    ],
)
def test_a_bound_is_described_and_enforced(hint, good, bad):
    assert (is_described(hint, good), is_described(hint, bad)) == (True, False)
    assert not result_of(taking(hint), x=good).is_error
    assert result_of(taking(hint), x=bad).content.startswith("Error: Invalid arguments. 'x'")


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (Annotated[Decimal, Field(le=5)], "4.99", "5.01"),
        (Annotated[date, at.Ge(date(2020, 1, 1))], "2020-01-01", "2019-12-31"),
        (Annotated[float, at.MultipleOf(0.1)], 0.3, 0.35),
        (Annotated[time | None, msgspec.Meta(tz=True)], "12:00:00Z", "12:00:00"),
        (Annotated[float, at.Le(1)], "1", "nan"),
        (Annotated[str, at.Predicate(str.islower)], "a", "A"),
        (Annotated[str, AfterValidator(date.fromisoformat)], "2020-01-01", "soon"),
    ],
)
def test_a_check_that_no_schema_states_is_enforced(hint, good, bad):
    assert [result_of(taking(hint), x=x).is_error for x in (good, bad)] == [False, True]


def test_a_field_as_the_default_has_its_bound():
    def f(x: int = Field(3, le=9, description="How many.")):
        return x

    described = {"type": "integer", "maximum": 9, "description": "How many.", "default": 3}
    assert tool(f).spec.parameters["properties"]["x"] == described
    assert (result_of(f).content, result_of(f, x=10).is_error) == ("3", True)


def test_a_union_builds_the_class_that_drops_nothing():
    short = make_dataclass("Short", [("a", int)])
    long = make_dataclass("Long", [("a", int), ("b", Small)])
    f = taking(short | long | None)
    assert result_of(f, x={"a": 1, "b": 2}).content == "Long(a=1, b=2)"
    assert result_of(f, x={"a": 1}).content == "Short(a=1)"
    assert result_of(f, x={"a": 1, "b": 10}).is_error


@pytest.mark.parametrize(
    "make",
    [
        lambda name, **fields: make_dataclass(name, fields.items()),
        lambda name, **fields: create_model(name, **fields),
    ],
)
def test_namesakes_keep_their_own_fields(make):
    first, second = (make("Outer", inner=make("Inner", **{key: int})) for key in "ab")
    hint = tuple[first, second]
    a, b = ({"inner": {key: 1}} for key in "ab")
    assert [is_described(hint, x) for x in ([a, b], [a, a], [b, b])] == [True, False, False]


@pytest.mark.parametrize(
    ("hint", "sent", "got"),
    [
        (list[str] | None, '["a"]', ["a"]),
        (dict[str, list[int]], '{"a": "[1]"}', {"a": [1]}),
        (Click | Scroll, {"kind": "click", "at": "[1]"}, Click(kind="click", at=[1])),
        (list[str], ["[1]"], ["[1]"]),
        (list[int] | str, "[1]", "[1]"),
        (Any, "[1]", "[1]"),
    ],
)
def test_json_text_is_decoded_only_where_text_cannot_be_meant(hint, sent, got):
    assert result_of(taking(hint), x=sent).content == repr(got)


class Report:
    def __init__(self, rows):
        self.rows, self.total = rows, np.int64(1)

    def __repr__(self):
        return f"Report({self.rows})"


NUMBERS = list(range(2000))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda value: value,
        lambda value: {(1, 2): deque([value])},
        Report,
        lambda value: Box(value),
        lambda value: Tagged(value),
        lambda value: Holder(held=value),
        lambda value: SimpleNamespace(held=value),
    ],
)
@pytest.mark.parametrize("make", [np.array, pd.Series, pd.Index, iter])
def test_a_result_is_whole(wrap, make):
    assert json.dumps(NUMBERS) in result_of(lambda: wrap(make(NUMBERS))).content


def test_a_table_keeps_its_labels_and_exact_values():
    days = pd.DatetimeIndex(["2020-01-01"], name="day")
    table = pd.DataFrame([[2**60 + 1, 0.1, "x" * 99]], columns=["a", "a", "b"], index=days)
    assert json.loads(result_of(lambda: table).content) == {
        "columns": ["a", "a", "b"],
        "index_names": ["day"],
        "index": ["2020-01-01"],
        "data": [[2**60 + 1, 0.1, "x" * 99]],
    }


def test_an_iterator_that_never_ends_is_an_error():
    assert "over 1,000,000 items" in result_of(lambda: count()).content


def test_a_generator_gives_all_that_it_yields():
    def sync():
        yield from "ab"

    async def awaited():
        yield "a"
        yield "b"

    assert result_of(sync).content == result_of(awaited).content == '["a", "b"]'


@pytest.mark.parametrize(
    "options",
    [{"approval": "yes"}, {"approval": lambda: True}, {"timeout": 0}, {"timeout": float("nan")}],
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        tool(taking(int), **options)


def test_a_strict_model_takes_what_json_can_say_and_no_more():
    class Stay(BaseModel, strict=True):
        day: date
        rooms: tuple[int, ...]

    taken = result_of(taking(Stay), x={"day": "2030-01-02", "rooms": [7]})
    assert taken.content == repr(Stay(day=date(2030, 1, 2), rooms=(7,)))
    assert result_of(taking(Stay), x={"day": "2030-01-02", "rooms": ["7"]}).is_error


def test_a_dataclass_may_have_a_pydantic_field_as_a_default():
    page = make_dataclass("Page", [("size", int, Field(3, le=9))])
    assert result_of(taking(page), x={}).content == "Page(size=3)"
    assert result_of(taking(page), x={"size": 10}).is_error
    assert not is_described(page, {"size": 10})
