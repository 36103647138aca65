"""Generic classes, and classes defined inside functions."""

import enum
from dataclasses import dataclass
from typing import Annotated, Generic, NamedTuple, NotRequired, TypedDict, TypeVar

import msgspec
import pydantic
import pytest
from typing_extensions import TypeAliasType

from eventgraph import Channel, Engine, InvalidGraph, InvalidValue, append
from tests.engines import chain

T = TypeVar("T")


@dataclass
class Line:
    sku: str


class Page(TypedDict, Generic[T]):
    items: Annotated[list[T], append]
    next: NotRequired["Page[T]"]


class Lines(Page[Line]):
    pass


class Labelled(Page[list[Line]], Generic[T]):
    label: T


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Crate(Box[Line], Generic[T]):
    label: T


@dataclass
class Pallet(Crate[int]):
    pass


class Parcel(msgspec.Struct, Generic[T]):
    item: T


class Post(Parcel[Line]):
    pass


class Slot(NamedTuple, Generic[T]):
    item: T


class Model(pydantic.BaseModel, Generic[T]):
    item: T


@dataclass
class Endless(Generic[T]):
    inner: "Endless[tuple[T, T]] | None"


def local_class():
    @dataclass
    class Local:
        n: int

    return Local


def written(declared, value):
    graph = chain({"x": Channel(declared)}, write=lambda state: {"x": value})
    with Engine(graph, ":memory:") as engine:
        engine.run(thread="t")
        return engine.state("t").values["x"]


Pairs = TypeAliasType("Pairs", list[tuple[T, T]], type_params=(T,))
LINE = Line("a")
One, Other = local_class(), local_class()


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        (Page[Line], {"items": [], "next": {"items": [LINE]}}),
        (Page, {"items": [1, "a"]}),
        (Lines, {"items": [LINE]}),
        (Labelled[int], {"items": [[LINE]], "label": 1}),
        (Crate[int], Crate(LINE, 1)),
        (Pallet, Pallet(LINE, 1)),
        (Post, Post(LINE)),
        (Slot[Line], Slot(LINE)),
        (Model[Line], Model[Line](item=LINE)),
        (Box[Box[Line]], Box(Box(LINE))),
        (Pairs[Line], [(LINE, LINE)]),
        (One | Other, Other(1)),
        (tuple[Box[One], Box[Other]], (Box(One(1)), Box(Other(1)))),
    ],
)
def test_type_arguments_reach_the_fields(declared, value):
    assert written(declared, value) == value


@pytest.mark.parametrize(
    ("declared", "value", "message"),
    [
        (Page[int], {"items": ["a"]}, r"\.items\[0\]: expected int"),
        (Lines, {"items": [1]}, r"\.items\[0\]: expected Line"),
        (Pallet, Pallet(LINE, "a"), r"\.label: expected int"),
        (tuple[Box[int], Box[Annotated[int, msgspec.Meta(gt=0)]]], (Box(0), Box(0)), ">= 1"),
        (tuple[()], (1,), "got 1 items"),
        (One, Other(1), "another class of that name"),
        (list["Line"], [LINE], "only a name in quotes"),
    ],
)
def test_a_value_that_breaks_them_is_refused(declared, value, message):
    with pytest.raises(InvalidValue, match=message):
        written(declared, value)


@pytest.mark.parametrize("schema", [Page[Line], Lines])
def test_a_generic_typed_dict_is_a_schema(schema):
    with Engine(chain(schema, write=lambda state: {"items": [LINE]}), ":memory:") as engine:
        assert engine.run({"items": [{"sku": "b"}]}).values["items"] == [Line("b"), LINE]


def test_local_classes_may_hold_each_other_and_name_themselves():
    class Kind(enum.Enum):
        LEAF = 1

    class Twig(msgspec.Struct, omit_defaults=True):
        twigs: "list[Twig]"
        kind: Kind = Kind.LEAF

    @dataclass
    class Branch:
        parts: "list[Branch]"
        twig: Twig

    class Tree(TypedDict):
        trees: "list[Tree]"
        branch: Branch

    branch = Branch([Branch([], Twig([]))], Twig([Twig([])]))
    tree = {"trees": [{"trees": [], "branch": branch}], "branch": branch}
    assert written(Tree, tree) == tree


def test_a_type_that_cannot_be_resolved_is_refused_before_anything_runs():
    class Inner(TypedDict):
        n: int

    class Outer(TypedDict):
        inner: "Inner"

    @dataclass
    class Mistyped:
        kind: "enum.Enun"

    for declared, message in [
        (Outer, "Outer.*'Inner' is not defined.*top level"),
        (Mistyped, "Mistyped.*Enun"),
        (Endless[int], "Endless holds itself"),
        ("int", "without quotes"),
    ]:
        with pytest.raises(InvalidGraph, match=message):
            Engine(chain({"x": Channel(declared)}, a=lambda state: None), ":memory:")
