"""An update made in the middle of a step is kept or refused, and never undone."""

import pytest

from eventgraph import Channel, IncompleteRun, InvalidValue, Replace, append, merge, overwrite
from eventgraph.debug import replay, verify
from eventgraph.debug.browsing.values import overwrite_channels
from tests.engines import chain, parallel


def ask(state, ctx):
    ctx.interrupt("?")


def writing(value):
    return lambda state: {"x": value}


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("with_answer", [False, True])
def test_a_correction_reaches_a_paused_subgraph(depth, with_answer, any_engine):
    graph = chain(look_up=writing("old"), check=ask, ship=lambda s: {"x": s["x"], "log": s["x"]})
    for _ in range(depth):
        graph = chain(host=graph)
    engine = any_engine(graph)
    paused = engine.run(thread="t")
    if not with_answer:
        engine.update_state("t", {"x": "new"})
    done = engine.resume(paused, 1, update={"x": "new"} if with_answer else None)
    assert done.values == engine.log.state("t").values == {"x": "new", "log": ["new"]}
    assert replay(graph, engine.log, "t").ok
    assert verify(engine.log).ok


def test_a_correction_follows_the_subgraphs_maps_and_types(any_engine):
    inner = chain({"y": Channel(int)}, a=lambda state: {"y": 1}, b=ask)
    engine = any_engine(chain(host=(inner, {"input_map": {"x": "y"}, "output_map": {"y": "x"}})))
    paused = engine.run(thread="t")
    with pytest.raises(InvalidValue, match="paused subgraph 'host'"):
        engine.update_state("t", {"x": "two"})
    assert engine.resume(paused, 1, update={"x": 2}).values["x"] == 2


def latest(old, new):
    return {**old, **new}


def paused_after(value, channels=None, **options):
    return chain(channels, host=(chain(channels, a=writing(value), b=ask), options))


UNDONE = {
    "sibling": (parallel(a=writing(1), b=ask), 2),
    "finished subgraph": (parallel(a=chain(c=writing(1)), b=ask), 2),
    "inner sibling": (chain(host=parallel(a=writing(1), b=ask)), 2),
    "not taken in": (paused_after(1, input_map={}), 2),
    "replace": (paused_after(Replace([1]), {"x": Channel(reducer=append)}), [2]),
    "merge": (paused_after({"a": 1}, {"x": Channel(reducer=merge)}), {"a": 2, "b": 2}),
    "custom": (paused_after({"a": 1}, {"x": Channel(dict, reducer=latest)}), {"a": 2, "b": 2}),
}


@pytest.mark.parametrize("kind", UNDONE)
@pytest.mark.sampled
def test_an_update_that_an_older_write_would_undo_is_refused(kind, any_engine):
    graph, value = UNDONE[kind]
    engine = any_engine(graph)
    paused = engine.run(thread="t")
    for update in (
        lambda: engine.update_state("t", {"x": value}),
        lambda: engine.resume(paused, 1, update={"x": value}),
        lambda: overwrite_channels(engine.log, "t", {"x": value}),
    ):
        with pytest.raises(IncompleteRun, match=r"undo.*at step 0"):
            update()
    assert engine.state("t").checkpoint_id == paused.checkpoint_id


@pytest.mark.parametrize(
    ("channel", "older", "update", "final"),
    [
        (Channel(reducer=append), [1], [2], [2, 1]),
        (Channel(reducer=merge), {"a": 1}, {"b": 2}, {"a": 1, "b": 2}),
        (Channel(reducer=overwrite), 1, 2, 2),
        (Channel(reducer=append), [1], Replace([2]), [2]),
    ],
)
def test_an_update_that_an_older_write_leaves_alone_is_kept(
    channel, older, update, final, any_engine
):
    engine = any_engine(paused_after(older, {"x": channel}))
    assert engine.resume(engine.run(), 1, update={"x": update}).values["x"] == final


@pytest.mark.parametrize(
    ("outer", "inner", "old", "update", "rewrite", "final"),
    [
        (overwrite, overwrite, 1, 100, lambda x: x + 1, 101),
        (merge, merge, {"limit": 1}, {"limit": 100}, dict, {"limit": 100}),
        (latest, latest, {"limit": 1}, {"limit": 100}, dict, {"limit": 100}),
        (append, append, [1, 2], [3], lambda x: Replace(x[-2:]), [2, 3]),
        (None, append, [1], [2], Replace, [2]),
    ],
)
def test_a_subgraph_writes_nothing_from_a_stale_copy(
    outer, inner, old, update, rewrite, final, any_engine
):
    subgraph = chain(
        {"x": Channel(type(old), reducer=inner)}, a=ask, b=lambda s: {"x": rewrite(s["x"])}
    )
    engine = any_engine(chain({"x": Channel(reducer=outer)}, host=subgraph))
    paused = engine.run({"x": Replace(old)})
    assert engine.resume(paused, 1, update={"x": update}).values["x"] == final
