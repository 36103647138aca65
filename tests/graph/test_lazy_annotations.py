"""From Python 3.14, an annotation with no quotes may name what is defined later, or never."""

# ruff: noqa: F821

import sys
from dataclasses import dataclass
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated, NotRequired, TypedDict

import pytest

from eventgraph import START, Channel, Engine, Graph, InvalidArgument, InvalidGraph, append
from eventgraph.agents import tool
from tests.engines import chain

if TYPE_CHECKING:
    from collections.abc import Mapping
    from decimal import Decimal

    from eventgraph import Context

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="Needs Python 3.14")


def wrapped(function):
    return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def test_a_state_class_names_classes_that_are_defined_after_it(open_engine):
    class State(TypedDict):
        trees: Annotated[list[Tree], append]
        best: NotRequired[Tree | None]

    @dataclass
    class Tree:
        parts: list[Tree]

    tree = Tree([Tree([])])
    engine = open_engine(chain(State, grow=lambda state: {"trees": tree, "best": tree}))
    assert engine.run({"trees": [tree]}).values == {"trees": [tree, tree], "best": tree}


def test_a_channel_whose_type_is_never_imported_is_refused_with_the_way_out():
    class State(TypedDict):
        price: Decimal

    with pytest.raises(InvalidGraph, match=r"'Decimal' is not defined.*TYPE_CHECKING"):
        Engine(chain(State, a=lambda state: None), ":memory:")


@pytest.mark.parametrize("dress", [lambda function: function, wrapped, partial])
def test_nodes_routes_and_reducers_name_what_only_a_type_checker_imports(dress, open_engine):
    @dataclass
    class Step:
        by: int

    def node(state: Mapping[str, int], ctx: Context) -> Mapping[str, Step]:
        return {"n": Step(2)}

    def route(state: Mapping[str, int]) -> str:
        return "a"

    def reducer(old: int | Decimal, new: Step) -> Decimal:
        return old + new.by

    graph = Graph({"n": Channel(int, reducer=dress(reducer), initial=1)})
    graph.add_node("a", dress(node))
    graph.add_conditional_edges(START, dress(route), ["a"])
    assert open_engine(graph).run().values == {"n": 3}


@pytest.mark.parametrize("dress", [lambda function: function, wrapped, partial])
def test_a_tool_needs_only_the_types_that_the_model_gives(dress):
    def price(items: list[str], ctx: Context, other: Context | None = None) -> Decimal: ...

    def pay(amounts: list[Decimal]) -> None: ...

    schema = tool(dress(price)).spec.parameters
    assert schema["properties"] == {"items": {"type": "array", "items": {"type": "string"}}}
    with pytest.raises(InvalidArgument, match="'Decimal' is not defined"):
        tool(dress(pay))
