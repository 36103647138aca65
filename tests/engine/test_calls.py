"""Which call suits which thread, and what each returns."""

import asyncio
import contextlib
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import pytest

import eventgraph as eg
from eventgraph import END, START, Channel, ChannelKey, Command, Graph, RunControl
from tests.engines import chain, graph_of, parallel


def moody(state, ctx):
    mood = ctx.context or "fine"
    if mood == "fail":
        raise ValueError("boom")
    if mood == "ask":
        ctx.interrupt("ok?")
    if isinstance(mood, RunControl):
        mood.cancel()
    return {"log": ["b"]}


def bring_to(status, engine):
    control = RunControl()
    if status == "safe_point":
        control.request_safe_point()
    mood = {"failed": "fail", "interrupted": "ask", "abandoned": "ask", "cancelled": control}
    limit = 1 if status == "step_limit" else 9
    with contextlib.suppress(eg.NodeFailed, eg.RunCancelled):
        engine.run({"x": 1}, thread="t", context=mood.get(status), control=control, max_steps=limit)
    if status == "abandoned":
        engine.abandon("t")
    assert engine.state("t").status == status


CALLS = {
    "run": lambda engine: engine.run({"x": 1}, thread="t"),
    "resume": lambda engine: engine.resume("t", context="fine"),
    "answer": lambda engine: engine.resume("t", True, context="fine"),
    "recover": lambda engine: engine.recover("t", context="fine"),
    "ensure": lambda engine: engine.ensure({"x": 1}, thread="t", context="fine"),
    "abandon": lambda engine: engine.abandon("t"),
}
OK, ASKS, GONE = "completed", "interrupted", "abandoned"
BAD, NOTHING, UNDONE = eg.InvalidResume, eg.NothingToRecover, eg.IncompleteRun
TABLE = {
    "completed": (OK, BAD, BAD, NOTHING, OK, NOTHING),
    "abandoned": (OK, BAD, BAD, NOTHING, OK, NOTHING),
    "interrupted": (eg.PendingInterrupts, ASKS, OK, eg.PendingInterrupts, ASKS, GONE),
    "step_limit": (UNDONE, OK, BAD, NOTHING, OK, GONE),
    "safe_point": (UNDONE, OK, BAD, NOTHING, OK, GONE),
    "failed": (UNDONE, BAD, BAD, OK, OK, GONE),
    "cancelled": (UNDONE, BAD, BAD, OK, OK, GONE),
}


@pytest.fixture
def engine(open_engine):
    return open_engine(chain(a=lambda state: {"log": ["a"]}, b=moody))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("status", TABLE)
@pytest.mark.sampled
def test_each_call_on_each_status(status, call, engine):
    bring_to(status, engine)
    expected = TABLE[status][list(CALLS).index(call)]
    before = engine.state("t")
    if isinstance(expected, str):
        assert CALLS[call](engine).status == expected == engine.state("t").status
    else:
        with pytest.raises(expected, match="'t'") as caught:
            CALLS[call](engine)
        assert (caught.value.thread, engine.state("t")) == ("t", before)


def test_ensure_returns_the_stored_result_and_refuses_another_input(engine):
    first = engine.ensure({"x": {"a": 1, "b": 2}, "log": []}, thread="t")
    again = engine.ensure({"log": [], "x": {"b": 2, "a": 1}}, thread="t")
    assert (again.values, again.checkpoint_id) == (first.values, first.checkpoint_id)
    with pytest.raises(eg.InputChanged):
        engine.ensure({"x": {"a": True, "b": 2}, "log": []}, thread="t")


def test_ensure_goes_on_with_an_answer_recorded_elsewhere(engine):
    asked = engine.ensure(thread="t", context="ask")
    assert engine.ensure(thread="t", context="ask").checkpoint_id == asked.checkpoint_id
    assert engine.log.answer("t", {asked.interrupt_id: True}).interrupts == []
    assert engine.ensure(thread="t", context="ask").values["log"] == ["a", "b"]


def test_abandon_drops_the_step_and_keeps_what_the_graph_salvages(open_engine):
    def salvage(state, tasks):
        return {"log": [(task.node, task.writes, task.results) for task in tasks]}

    graph = Graph({"x": Channel(), "log": Channel(reducer=eg.append)}, on_abandon=salvage)
    graph.add_node("a", lambda state: {"x": 1})
    graph.add_node("b", lambda state, ctx: ctx.interrupt(ctx.effect("n", int, "7")))
    graph.add_edge(START, "a")
    graph.add_edge(START, "b")
    engine = open_engine(graph)
    engine.run(thread="t")
    state = engine.abandon("t")
    assert state.values == {"x": None, "log": [("a", [("x", 1)], {}), ("b", None, {"n": 7})]}
    assert (state.step, state.interrupts, state.next_nodes) == (0, [], [])


def test_steps_number_on_across_turns_and_at_excludes_later_writes(engine):
    engine.run({"x": 1}, thread="t")
    engine.update_state("t", {"x": 2})
    engine.run({"x": 3}, thread="t")
    states = [engine.state("t", at=step) for step in range(5)]
    assert [(s.step, s.values["x"], len(s.values["log"])) for s in states] == [
        (0, 1, 0),
        (1, 1, 1),
        (2, 1, 2),
        (3, 3, 3),
        (4, 3, 4),
    ]
    assert [s.checkpoint_id for s in states] == [s.checkpoint_id for s in engine.log.history("t")]


@pytest.mark.parametrize("at", [3, -1, "1", "t@0", "t@999", "other@1"])
def test_a_place_that_the_thread_lacks_is_refused(at, engine):
    engine.run(thread="t")
    with pytest.raises(eg.UnknownCheckpoint):
        engine.state("t", at=at)


@pytest.mark.parametrize("call", ["resume", "recover"])
def test_a_fork_of_a_run_in_progress_goes_on_with_either_call(call, engine):
    engine.run(thread="t")
    fork = engine.fork("t", at=1)
    assert (fork.status, fork.next_nodes) == ("safe_point", ["b"])
    assert getattr(engine, call)(fork.thread).execution_trace == ["b"]
    assert engine.fork("t", at=2).status == "completed"


def test_a_fork_onto_an_existing_thread_is_refused(engine):
    engine.run(thread="t")
    with pytest.raises(eg.ThreadExists):
        engine.fork("t", to="t")


def test_context_reaches_nodes_and_never_the_file(open_engine, db):
    engine = open_engine(chain(a=lambda s, c: {"x": [len(c.context), c.thread, c.step, c.node]}))
    assert engine.run(thread="t", context="s3cret").values["x"] == [6, "t", 1, "a"]
    engine.close()
    assert b"s3cret" not in db.read_bytes()


def test_unknown_input_and_options_suggest_the_near_name(engine):
    with pytest.raises(eg.UnknownChannel, match="Did you mean 'log'"):
        engine.run({"logs": []})
    with pytest.raises(TypeError, match="Did you mean 'max_steps'"):
        engine.run(max_step=1)


def test_a_failure_keeps_its_cause_and_logs_its_traceback(engine):
    with pytest.raises(eg.NodeFailed, match="'b' raised ValueError: boom") as caught:
        engine.run(thread="t", context="fail")
    assert (caught.value.thread, type(caught.value.__cause__)) == ("t", ValueError)
    state = engine.log.state("t")
    assert state.failed_node == "b"
    assert 'raise ValueError("boom")' in state.error.traceback


def test_routes_and_gotos_may_name_several_nodes(open_engine):
    graph = graph_of(a=lambda s: Command(goto=["d", "c"]), **dict.fromkeys("bcd", lambda s: None))
    graph.add_conditional_edges(START, lambda state: ["b", "a"])
    graph.add_conditional_edges("c", lambda state: True, {True: ["b", END]})
    assert open_engine(graph).run().execution_trace == ["b", "a", "c", "d", "b"]


@dataclass
class Point:
    x: int


def test_result_accessors(open_engine):
    schema = {"p": Channel(), "pair": Channel(initial=(1, 2))}
    graph = Graph(schema, outputs={"flat": lambda values: values["p"]["x"] + 1})
    graph.add_edge(START, END)
    result = open_engine(graph).run({"p": {"x": 1}})
    assert result.channel(ChannelKey("p", Point)) == Point(1)
    assert (result.channel("flat"), result.output["flat"], result.channel("pair")) == (2, 2, (1, 2))
    assert result.channel_raw("pair") == {"$": "tuple", "v": [1, 2]}
    assert (result.has_channel("flat"), result.has_channel("no")) == (True, False)
    assert result.try_channel("no") is None
    with pytest.raises(eg.UnknownChannel):
        result.channel("no")
    with pytest.raises(eg.InvalidValue):
        result.try_channel(ChannelKey("flat", str))


def test_a_subgraph_step_limit_pauses_the_parent(open_engine):
    inner = chain(**{name: lambda s, c: {"log": c.node} for name in "abc"})
    engine = open_engine(chain(s=(inner, {"max_steps": 2})))
    paused = engine.run(thread="t")
    assert (paused.max_steps_exhausted, paused.next_nodes, paused.values["log"]) == (
        True,
        ["s"],
        [],
    )
    assert engine.resume("t").values["log"] == ["a", "b", "c"]


def test_a_subgraph_failure_exit_or_stall_ends_the_parent(open_engine):
    exits = chain(quit=(lambda state: {"x": 1}, {"failure_exit": "no"}))
    result = open_engine(chain(s=exits, never=lambda state: {"x": 2})).run()
    assert (result.failure_exited, result.values["x"]) == (True, 1)
    assert result.output["_eventgraph"] == {"failure_exit": {"node": "quit", "code": "no"}}
    stalls = chain(a=lambda s: None, join=(lambda s: None, {"wait_for": ["a", "join"]}))
    assert open_engine(parallel(s=stalls)).run().barrier_stalled


def test_a_long_thread_kept_between_turns_follows_what_others_did_to_it(open_engine):
    graph = chain(a=lambda state: {"log": len(state["log"])})
    engine, other = open_engine(graph), open_engine(graph)
    for _ in range(30):
        engine.run(thread="t")
    other.run(thread="t")
    assert engine.run(thread="t").values["log"] == list(range(32))
    with pytest.raises(eg.UnknownChannel):
        engine.run({"log": [0], "typo": 1}, thread="t")
    assert engine.run(thread="t").values == other.state("t").values
    other.log.delete("t")
    assert engine.run(thread="t").values["log"] == [0]


@pytest.mark.parametrize(
    ("status", "call"), [("interrupted", "resume"), ("failed", "recover"), ("failed", "ensure")]
)
def test_a_run_that_had_a_context_does_not_go_on_without_one(status, call, any_engine):
    engine = any_engine(chain(a=lambda state: None, b=moody))
    bring_to(status, engine)
    go_on = {
        "resume": partial(engine.resume, "t", True),
        "recover": partial(engine.recover, "t"),
        "ensure": partial(engine.ensure, {"x": 1}, thread="t"),
    }[call]
    before = engine.state("t")
    with pytest.raises(eg.InvalidArgument, match="had a `context`"):
        go_on()
    assert engine.state("t") == before
    assert go_on(context={}).status == "completed"
    assert engine.run(thread="t", max_steps=1).status == "step_limit"
    assert engine.resume("t").status == "completed"  # The new turn had none.


@pytest.mark.parametrize("ending", ["returns", "raises"])
def test_a_context_variable_stays_in_the_async_node_that_set_it(ending, location):
    role = ContextVar("role", default="guest")

    async def migrate(state, ctx):
        role.set("admin")
        await asyncio.sleep(0)
        if ending == "raises" and ctx.attempt == 1:
            raise TimeoutError
        return {"log": role.get()}

    async def report(state):
        return {"log": role.get()}

    async def main():
        role.set("caller")
        graph = chain(a=(migrate, {"retry": eg.Retry(tries=2, pause=0)}), b=report)
        async with eg.AsyncEngine(graph, location) as engine:
            return [*(await engine.run()).values["log"], role.get()]

    assert asyncio.run(main()) == ["admin", "caller", "caller"]
