import re
from functools import partial

import pytest

from eventgraph import (
    END,
    Channel,
    Command,
    GraphChanged,
    InvalidGraph,
    Limits,
    NodeFailed,
    Replace,
    Send,
    append,
)
from tests.engines import chain, parallel

SCHEMA = {"x": Channel(), "log": Channel(reducer=append)}


def write(state):
    return {"log": ["a"]}


def ask(state, ctx):
    return {"x": ctx.interrupt("?")}


@pytest.fixture
def paused(open_engine):
    return open_engine(chain(SCHEMA, a=write, b=ask)).run(thread="t")


@pytest.mark.parametrize(
    ("graph", "difference"),
    [
        (chain(SCHEMA, a=write, c=ask), "pending node 'b' is gone"),
        (chain({"x": Channel()}, a=write, b=ask), "written channel 'log' is gone"),
        (chain(SCHEMA | {"log": Channel()}, a=write, b=ask), "was 'append' and is 'overwrite'"),
        (chain(SCHEMA, a=write, b=chain(c=ask)), "'b' has become a subgraph"),
        (
            chain(SCHEMA | {"log": Channel(list[int], reducer=append)}, a=write, b=ask),
            "expected int",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_change_that_the_thread_cannot_follow_is_named(graph, difference, paused, open_engine):
    engine = open_engine(graph)
    with pytest.raises(GraphChanged, match=difference):
        engine.resume("t", 1)
    assert engine.log.state("t").checkpoint_id == paused.checkpoint_id


def test_harmless_edits_just_work(paused, open_engine):
    schema = SCHEMA | {"new": Channel(initial=5)}
    engine = open_engine(chain(schema, b=ask, c=lambda state: {"log": state["new"]}))
    assert engine.resume("t", 1).values == {"x": 1, "log": ["a", 5], "new": 5}


def test_renames_repair_the_thread_and_are_logged(paused, open_engine):
    engine = open_engine(chain({"x": Channel(), "notes": SCHEMA["log"]}, c=ask))
    renames = {"b": "c", "log": "notes"}
    result = engine.resume("t", answers={paused.interrupt_id: 1}, renames=renames)
    assert result.values == engine.log.state("t").values == {"x": 1, "notes": ["a"]}
    assert engine.log.state("t", at=1).values["log"] == ["a"]


def test_renames_reach_saved_sends_inside_a_subgraph(open_engine):
    def graph(worker):
        inner = chain(fan=lambda state: Command(update={"log": 0}, sends=[Send(worker)]))
        inner.add_node(worker, ask)
        return chain(s=inner)

    open_engine(graph("old")).run(thread="t")
    engine = open_engine(graph("new"))
    with pytest.raises(GraphChanged, match="'old' in 's' is gone"):
        engine.resume("t", 1)
    assert engine.resume("t", 1, renames={"old": "new"}).values == {"x": 1, "log": [0]}


def test_after_abandon_a_new_turn_takes_any_graph_and_loses_no_value(paused, open_engine):
    engine = open_engine(chain({"x": Channel()}, z=lambda state: {"x": list(state)}))
    engine.abandon("t")
    assert engine.run(thread="t").values == {"x": ["x"], "log": ["a"]}


def test_a_value_that_no_longer_fits_can_be_replaced(paused, open_engine):
    engine = open_engine(chain(SCHEMA | {"log": Channel(list[int], reducer=append)}, b=ask))
    engine.update_state("t", {"log": Replace([1])})
    assert engine.resume("t", 2).values == {"x": 2, "log": [1]}


def test_a_saved_result_that_no_longer_fits_is_not_committed(open_engine):
    open_engine(parallel(SCHEMA, a=write, b=ask)).run(thread="t")
    schema = SCHEMA | {"log": Channel(list[int], reducer=append)}
    with pytest.raises(GraphChanged, match="stored write to channel 'log'"):
        open_engine(parallel(schema, a=write, b=ask)).resume("t", 1)


@pytest.mark.parametrize("edit", ["node", "edge", "condition", "limits", "subgraph"])
@pytest.mark.sampled
def test_an_edit_after_the_engine_was_built_is_not_ignored(edit, any_engine):
    graph = chain(a=write, b=(inner := chain(c=ask)))
    engine = any_engine(graph)
    paused = engine.run(thread="t")
    match edit:
        case "node":
            graph.add_node("late", write)
        case "edge":
            graph.add_edge("b", END)
        case "condition":
            graph.add_conditional_edges("b", lambda state: END)
        case "limits":
            graph.limits = Limits(value_size=10_000)
        case "subgraph":
            inner.add_node("late", write)
    for call in (engine.run, engine.submit, lambda: engine.resume(paused, 1)):
        with pytest.raises(InvalidGraph, match="Build a new engine"):
            call()
    assert any_engine(graph).resume(paused, 1).values["x"] == 1


def summing(reducer):
    return chain({"n": Channel(int, reducer=reducer), "x": Channel()}, a=lambda s: {"n": 2}, b=ask)


def capped(limit, old, new):
    return min(limit, old + new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda old, new: old + new, lambda old, new: old * new),
        (lambda old, new: old + new + 1, lambda old, new: old + new + 2),
        (partial(capped, 5), partial(max, 5)),
        (partial(capped, 5), partial(capped, 6)),
    ],
)
def test_a_changed_reducer_with_no_name_is_noticed(old, new, any_engine):
    paused = any_engine(summing(old)).run(thread="t")
    engine = any_engine(summing(new))
    with pytest.raises(GraphChanged, match="reducer of 'n'") as caught:
        engine.resume(paused, 1)
    was, now = re.findall("custom:(<.*?>)", str(caught.value))
    assert engine.resume(paused, 1, renames={was: now}).status == "completed"


def test_a_lambda_reducer_may_move_and_rename_its_arguments(any_engine):
    paused = any_engine(summing(lambda old, new: old + new)).run(thread="t")
    assert any_engine(summing(lambda a, b: a + b)).resume(paused, 1).values["n"] == 2


def test_a_lambda_reducer_that_raised_can_be_mended(any_engine):
    with pytest.raises(NodeFailed, match="ZeroDivisionError"):
        any_engine(summing(lambda old, new: 1 // (2 - new))).run({"n": 1}, thread="t")
    assert any_engine(summing(lambda old, new: old + new)).recover("t").values["n"] == 3
