"""A graph is checked when the engine is built."""

from typing import Annotated, TypedDict

import pytest

from eventgraph import (
    END,
    START,
    Channel,
    Engine,
    Graph,
    InvalidArgument,
    InvalidGraph,
    Retry,
    add,
    append,
    overwrite,
)
from eventgraph.graph.builder import DeclaredNode, declared_nodes, pause_after
from eventgraph.graph.fingerprints import graph_fingerprint
from eventgraph.graph.program import Function, compile_graph
from tests.engines import chain, graph_of


def nothing(state):
    return None


async def async_route(state):
    return END


def edited(edit, **options):
    graph = chain(plan=nothing, publish=(nothing, options))
    edit(graph)
    return graph


class Unresolved(TypedDict):
    x: "Missing"  # noqa: F821


class AddsLists(TypedDict):
    x: Annotated[list[int], add]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (edited(lambda g: g.add_edge("plan", "publsh")), "'publsh'. Did you mean 'publish'"),
        (edited(lambda g: g.add_edge(END, "plan")), "END only a target"),
        (edited(lambda g: g.add_edge(["plan"], "publish")), "wait_for"),
        (edited(lambda g: g.add_node("plan", nothing)), "'plan' is added twice"),
        (edited(lambda g: g.add_node(START, nothing)), "reserved"),
        (edited(lambda g: g.add_node("a", 5)), "'a' must be a function"),
        (edited(lambda g: g.add_node("a", lambda: 1)), "'a' must be a function"),
        (edited(lambda g: g.add_node("a", g)), "contains it"),
        (edited(lambda g: g.add_conditional_edges("plan", str, {1: "pln"})), "mean 'plan'"),
        (edited(lambda g: g.add_conditional_edges("plan", async_route)), "plain function"),
        (edited(id, wait_for=["pln"]), "wait_for of node 'publish'.*mean 'plan'"),
        (edited(id, wait_for=["publish"]), "'plan' leads to it too"),
        (edited(lambda g: g.add_edge("publish", "plan"), failure_exit="no"), "no edges out"),
        (edited(id, retry=3), "Give a Retry"),
        (edited(id, timeout=0), "positive number"),
        (edited(id, input_map={}), "only a subgraph"),
        (chain(s=(chain(a=nothing), {"output_map": {"lg": "log"}})), "mean 'log'"),
        (chain(s=graph_of(a=nothing)), "subgraph 's'.*no entry"),
        (graph_of(a=nothing), "no entry"),
        (Graph(dict), "TypedDict"),
        (Graph({"x": int}), "Channel"),
        (Graph(Unresolved), "Missing"),
        (Graph(AddsLists), "`append` is for lists"),
        (Graph({"x": Channel(int, reducer=append)}), "`append` is for lists"),
        (Graph({"x": Channel(reducer=len)}), r"f\(old, new\)"),
        (Graph({"x": Channel(int, initial="1")}), "initial value of channel 'x'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_faulty_graph_is_refused_before_a_log_is_made(graph, message, db):
    with pytest.raises(InvalidGraph, match=message):
        Engine(graph, db)
    assert not db.exists()


def test_a_default_argument_is_not_taken_for_the_context():
    with Engine(chain(a=lambda state, n=3: {"x": n}), ":memory:") as engine:
        assert engine.run().values["x"] == 3


def test_retry_pauses_grow_to_their_limit():
    retry = Retry(tries=5000, pause=1, factor=2, max_pause=5)
    pauses = [pause_after(retry, n, OSError()) for n in (1, 2, 3, 4, 4000, 5000)]
    assert pauses == [1, 2, 4, 5, 5, None]


@pytest.mark.parametrize("options", [{"tries": 0}, {"pause": -1}, {"when": "OSError"}])
def test_a_senseless_retry_is_refused(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        Retry(**options)


@pytest.mark.parametrize(("reducer", "held"), [(None, [1, 2]), (overwrite, [2])])
def test_a_channel_takes_the_reducer_that_annotates_its_type_unless_given_one(reducer, held):
    schema = {"x": Channel(Annotated[list[int], append], reducer=reducer)}
    with Engine(chain(schema, a=lambda state: {"x": [2]}), ":memory:") as engine:
        assert engine.run({"x": [1]}).values["x"] == held


def test_a_declared_node_is_found_in_a_subgraph_and_is_otherwise_its_function():
    async def ask(state, ctx):
        pass

    def hosting(node):
        inner, outer = Graph({}), Graph({})
        for graph, name, body in ((inner, "ask", node), (outer, "host", inner)):
            graph.add_node(name, body)
            graph.add_edge(START, name)
        return outer

    declared = DeclaredNode(ask, providers=["a provider"])
    assert list(declared_nodes(hosting(declared))) == [(("host", "ask"), declared)]
    assert compile_graph(hosting(declared)).nodes["host"].body.program.nodes[
        "ask"
    ].body == Function(ask, takes_context=True, is_async=True)
    assert graph_fingerprint(hosting(declared)) == graph_fingerprint(hosting(ask))
