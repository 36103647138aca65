"""Nothing gets past a breakpoint but a person's `resume`."""

import pytest

from eventgraph import START, Command, InvalidResume, Send
from eventgraph.debug import replay
from tests.engines import chain, parallel

BEFORE, AFTER = {"interrupt_before": True}, {"interrupt_after": True}


def sending(paid):
    sends = [Send("note", {}), Send("pay", {"x": 5}), Send("pay", {"x": 6})]
    graph = chain(split=lambda state: Command(update={"log": "split"}, sends=sends))
    graph.add_node("note", lambda state: {"log": "note"})
    graph.add_node("pay", lambda state: paid.append(state["x"]), **BEFORE)
    return graph


def test_sends_stop_once_before_their_node(any_engine):
    paid = []
    engine = any_engine(graph := sending(paid))
    paused = engine.run(thread="t")
    assert (paused.breakpoint, paused.interrupt_node, paid) == ("before", "pay", [])
    assert paused.next_nodes == engine.state("t").next_nodes == ["note", "pay"]
    done = any_engine(graph).resume(paused)
    assert (done.values["log"], sorted(paid)) == (["split", "note"], [5, 6])
    assert replay(graph, engine.log, "t").ok


def test_a_send_stops_inside_a_subgraph(any_engine):
    paid = []
    engine = any_engine(chain(host=sending(paid)))
    (pause,) = engine.run(thread="t").interrupts
    assert (pause.kind, pause.path, paid) == ("breakpoint", ["host", "pay"], [])
    assert (engine.resume(pause).status, sorted(paid)) == ("completed", [5, 6])


def test_a_node_that_is_ready_and_sent_to_stops_for_each(any_engine):
    paid = []
    graph = sending(paid)
    graph.add_edge(START, "pay")
    engine = any_engine(graph)
    assert (engine.run({"x": 1}, thread="t").interrupted, paid) == (True, [])
    assert (engine.resume("t").interrupted, paid) == (True, [1])
    assert (engine.resume("t").status, sorted(paid)) == ("completed", [1, 5, 6])


GRAPHS = {
    "before": lambda paid: chain(pay=(paid.append, BEFORE)),
    "after": lambda paid: chain(draft=(lambda state: None, AFTER), pay=paid.append),
    "inside": lambda paid: chain(host=chain(pay=(paid.append, BEFORE))),
    "send": sending,
}


@pytest.mark.parametrize("where", GRAPHS)
def test_ensure_passes_no_breakpoint(where, any_engine):
    paid = []
    engine = any_engine(GRAPHS[where](paid))
    first = engine.ensure(thread="t")
    assert engine.ensure(thread="t").checkpoint_id == first.checkpoint_id
    engine.fork("t", to="fork")
    assert (engine.ensure(thread="fork").interrupted, paid) == (True, [])
    assert engine.resume("t").status == "completed"
    assert paid


def test_ensure_takes_an_answer_beside_a_breakpoint_and_leaves_that(any_engine):
    paid = []
    graph = parallel(
        ask=lambda state, ctx: paid.append(ctx.interrupt("?")),
        host=chain(pay=(lambda state: paid.append("paid"), BEFORE)),
    )
    engine = any_engine(graph)
    engine.log.answer(engine.ensure(thread="t"), "answer")
    assert [each.kind for each in engine.ensure(thread="t").interrupts] == ["breakpoint"]
    assert paid == ["answer"]


def test_resuming_one_result_twice_passes_one_breakpoint(any_engine):
    paid = []
    engine = any_engine(chain(a=(lambda state: None, BEFORE), pay=(paid.append, BEFORE)))
    first = engine.run(thread="t")
    engine.update_state("t", {"x": 1})
    assert engine.resume(first).interrupt_node == "pay"
    with pytest.raises(InvalidResume, match="gone on since"):
        engine.resume(first)
    assert paid == []
