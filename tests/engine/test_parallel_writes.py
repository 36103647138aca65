"""Parallel tasks never lose a write in a channel that has no reducer."""

from typing import Annotated, TypedDict

import pytest

from eventgraph import Channel, Command, InvalidValue, Replace, Send, append, overwrite
from tests.engines import chain, parallel


def writing(value, channel="x"):
    return lambda state: {channel: value}


def fan_out(schema, work, count=3):
    sends = [Send("work", {"item": item}) for item in range(count)]
    graph = chain(schema | {"item": Channel(int)}, split=lambda state: Command(sends=sends))
    graph.add_node("work", work)
    return graph


@pytest.mark.parametrize(
    ("graph", "writers"),
    [
        (parallel(a=writing(1), b=writing(2)), "'a', 'b'"),
        (parallel(a=writing(1), b=writing(True)), "'a', 'b'"),
        (parallel(a=writing(None), b=writing(Replace(2))), "'a', 'b'"),
        (parallel(a=writing(1), b=chain(inner=writing(2))), "'a', 'b'"),
        (chain(host=parallel(a=writing(1), b=writing(2))), "'a', 'b'"),
        (fan_out({"x": Channel()}, lambda s: {"x": s["item"]}, 9), r"'work\[4\]' and 4 more"),
    ],
)
def test_different_values_fail_the_step(graph, writers, any_engine):
    engine = any_engine(graph)
    with pytest.raises(InvalidValue, match=f"{writers} wrote.*'x'.*append.*overwrite") as caught:
        engine.run(thread="t")
    state = engine.state("t")
    assert (caught.value.channel, state.status, state.values["x"]) == ("x", "failed", None)


def test_equal_values_and_writes_that_follow_each_other_are_fine(any_engine):
    graph = parallel(
        a=lambda state: Command(update={"x": {"p": 1, "q": 2}}, sends=[Send("c", {})]),
        b=chain(draft=writing("draft"), final=writing({"q": 2, "p": 1})),
    )
    graph.add_node("c", writing("later"))
    assert any_engine(graph).run().values["x"] == "later"


class Declared(TypedDict):
    x: Annotated[int, overwrite]


@pytest.mark.parametrize("schema", [Declared, {"x": Channel(reducer=overwrite)}])
def test_a_declared_overwrite_keeps_the_last(schema, any_engine):
    assert any_engine(parallel(schema, a=writing(1), b=writing(2))).run().values["x"] == 2


@pytest.mark.parametrize(
    ("reducer", "input", "kept"),
    [(append, {}, [0, 1, 2]), (append, {"x": [9]}, [9, 0, 1, 2]), (overwrite, {}, [2])],
)
def test_a_new_reducer_takes_the_saved_results(reducer, input, kept, any_engine):
    ran = []

    def work(state):
        ran.append(state["item"])
        return {"x": [state["item"]]}

    with pytest.raises(InvalidValue):
        any_engine(fan_out({"x": Channel(list[int])}, work)).run(input, thread="t")
    mended = any_engine(fan_out({"x": Channel(list[int], reducer=reducer)}, work))
    assert (mended.recover("t").values["x"], sorted(ran)) == (kept, [0, 1, 2])


def test_mended_nodes_run_again_and_keep_their_effects(any_engine):
    paid = []

    def paying(channel):
        return lambda state, ctx: {channel: [ctx.effect("pay", paid.append, ctx.node), ctx.node]}

    with pytest.raises(InvalidValue):
        any_engine(parallel(a=paying("x"), b=paying("x"))).run(thread="t")
    values = any_engine(parallel(a=paying("x"), b=paying("log"))).recover("t").values
    assert (values, sorted(paid)) == ({"x": [None, "a"], "log": [None, "b"]}, ["a", "b"])
