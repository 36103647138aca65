"""The thread reader, and the worked examples that open the fold, the journal and the reader."""

import doctest

import pytest

from eventgraph import Channel, Engine, NodeFailed, add
from eventgraph.core import events as ev
from eventgraph.core import fold
from eventgraph.core.state import dump_snapshot
from eventgraph.core.topology import ChannelSpec, NodeSpec
from eventgraph.log import journal, reader
from eventgraph.log.access import journals_of, read_thread
from tests.engines import chain


@pytest.mark.parametrize("module", [fold, journal, reader], ids=lambda module: module.__name__)
def test_the_worked_example_runs(module):
    graph = chain({"total": Channel(int, reducer=add)}, count=lambda state: {"total": 2})
    with Engine(graph, ":memory:") as engine:
        engine.run({"total": 1}, thread="t")
        names = {each.__name__: each for each in (ChannelSpec, NodeSpec, journals_of, read_thread)}
        failed, tried = doctest.testmod(module, extraglobs={"log": engine.log, **names})
    assert (failed, tried > 3) == (0, True)


@pytest.fixture
def nested(snapshot_pace):
    """A reader of a thread with snapshots, whose subgraph has a subgraph."""
    snapshot_pace(1)
    inner = chain(c=lambda state: {"x": 1}, d=lambda state: {"x": 2})
    graph = chain(a=lambda state: {"log": ["a"]}, outer=chain(inner=inner), e=lambda state: {})
    with Engine(graph, ":memory:") as engine:
        engine.run({"x": 0}, thread="t")
        yield read_thread(engine.log, "t")


def described(each):
    writes = [(w.write, w.scope, w.task, w.old.value, w.new.value) for w in each.writes]
    return each.position, each.step, each.path, writes, dump_snapshot(each.thread)


def test_reading_from_any_position_gives_the_rest_of_a_whole_read(nested):
    walked, paths = list(map(described, nested.walk())), list(nested.entries_with_paths())
    assert [(e.position, e.step, path) for e, path in paths] == [row[:3] for row in walked]
    assert (("outer", None), ("inner", None), ("d", None)) in [path for _, path in paths]
    for after in range(len(walked) + 2):
        assert list(map(described, nested.walk(after))) == walked[after:]
        assert list(nested.entries_with_paths(after)) == paths[after:]


def test_a_walk_of_some_types_still_folds_the_others(nested):
    whole = [described(each) for each in nested.walk() if isinstance(each.event, ev.Routed)]
    assert list(map(described, nested.walk(only=(ev.Routed,)))) == whole


def test_the_writes_lead_from_the_channels_before_to_those_after(nested):
    for each in nested.walk(1):
        cells = each.before.cells | {w.write.channel: w.new for w in each.writes}
        assert cells == each.after.cells


def test_a_follower_sees_the_state_before_each_event(nested):
    thread = nested.thread_at(0)
    for entry in nested.follow(thread):
        assert dump_snapshot(thread) == dump_snapshot(nested.thread_at(entry.position - 1))
    assert thread.position == nested.length()


def test_history_leaves_out_writes_that_a_reducer_refused(open_engine):
    def refuse(old, new):
        raise ValueError(new)

    results = iter([{"refused": 1}, {"x": 1}])
    schema = {"x": Channel(), "refused": Channel(reducer=refuse)}
    engine = open_engine(chain(schema, a=lambda state: next(results)))
    with pytest.raises(NodeFailed):
        engine.run(thread="t")
    engine.recover("t")
    assert "refused" in [getattr(e.event, "channel", None) for e in engine.log.events("t")]
    assert [step.writes for step in engine.log.history("t")] == [[], ["x"]]


def test_history_leaves_out_writes_that_a_fork_cut_off_from_their_task(open_engine):
    results = iter([{"log": ["first"]}, {"x": 1}])
    engine = open_engine(chain(a=lambda state: next(results)))
    engine.run(thread="t")
    (write,) = (e.position for e in engine.log.events("t") if e.event.type == "write")
    engine.fork("t", at=f"t@{write}", to="fork")
    engine.resume("fork")
    assert [step.writes for step in engine.log.history("fork")] == [[], ["x"]]
