"""A busy thread takes further inputs, can be cancelled from anywhere, and stops with its worker."""

import asyncio
import threading

import pytest

from eventgraph import (
    Channel,
    Engine,
    GraphChanged,
    IncompleteRun,
    InvalidArgument,
    Log,
    NodeFailed,
    RunCancelled,
    Worker,
    append,
    debug,
    step,
    workflow,
)
from eventgraph.agents import TypedAgent, create_react_graph, tool
from eventgraph.models import Message, Messages, ScriptedProvider, ToolCall
from tests.engines import chain
from tests.waiting import until

STATE = {"n": Channel(int), "seen": Channel(list, reducer=append)}


def note(state):
    return {"seen": [state["n"]]}


def ask(state, ctx):
    ctx.interrupt("Go on?")


def statuses(log):
    return [run.status for run in log.runs("t")]


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


def test_inputs_for_a_running_thread_become_its_next_turns_in_order(any_engine, location):
    def enqueue(n):
        ids.append(other.submit({"n": n}, thread="t", if_busy="enqueue").run)

    def queue_more(state, ctx):
        for n in (2, 3) if state["n"] == 1 else ():
            ctx.effect("enqueue", enqueue, n)

    ids, graph = [], chain(STATE, queue_more=queue_more, note=note)
    with Engine(graph, location) as other:
        engine = any_engine(graph)
        assert engine.run({"n": 1}, thread="t").values["seen"] == [1]
        assert (engine.state("t").status, engine.state("t").queued) == ("submitted", ids)
        assert engine.ensure({"n": 1}, thread="t").values["seen"] == [1]
        with pytest.raises(IncompleteRun):
            engine.run({"n": 9}, thread="t")
        Worker(other).run(drain=True)
    assert engine.wait("t").values["seen"] == [1, 2, 3]
    runs = engine.log.runs("t")
    assert ([run.id for run in runs[1:]], statuses(engine.log)) == (ids, ["completed"] * 3)
    assert engine.state("t", at=runs[1].checkpoint_id).values["seen"] == [1, 2]
    assert debug.replay(graph, engine.log, "t").ok
    assert debug.verify(engine.log).ok


def test_a_repeated_key_names_the_first_run_and_a_fork_leaves_the_queue(db):
    with Engine(chain(STATE, note=note), db) as engine:
        for key, if_busy in ("a", "refuse"), ("b", "enqueue"):
            twice = [engine.submit({"n": n}, thread="t", key=key, if_busy=if_busy) for n in (1, 2)]
            assert twice[0].run == twice[1].run
        assert engine.fork("t", to="fork").queued == []
        Worker(engine).run(drain=True)
        assert engine.state("t").values["seen"] == [1, 1]


def test_a_queued_workflow_gets_its_own_defaults(db):
    @workflow
    def greet(name: str, mark: str = "."):
        return name + mark

    with Engine(greet, db) as engine:
        engine.submit({"name": "a", "mark": "!"}, thread="t")
        engine.submit({"name": "b"}, thread="t", if_busy="enqueue")
        with pytest.raises(InvalidArgument, match="cannot be steered"):
            engine.submit({"name": "b"}, thread="t", if_busy="steer")
        with pytest.raises(GraphChanged):
            Engine(chain(STATE, note=note), engine.log).submit(thread="t", if_busy="enqueue")
        assert [engine.resume("t").values["result"] for _ in range(2)] == ["a!", "b."]


def test_a_queued_input_that_the_graph_refuses_fails_and_can_be_abandoned(db):
    schema = STATE | {"n": Channel(int, reducer=lambda old, new: 6 // new)}
    with Engine(chain(schema, note=note), db) as engine:
        for n in 1, 0, 2:
            engine.submit({"n": n}, thread="t", if_busy="enqueue")
        Worker(engine).run(drain=True)
        assert statuses(engine.log) == ["completed", "failed", "submitted"]
        with pytest.raises(NodeFailed, match="ZeroDivisionError"):
            engine.wait("t")
        engine.abandon("t")
        assert engine.resume("t").values["seen"] == [6, 3]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("moment", ["first reply", "tool", "last reply"])
def test_an_agent_is_steered_after_its_tool_results(open_engine, moment, is_nested):
    requests = []

    def steer_in(place):
        if place == moment:
            Engine(graph, engine.log).submit(said("Be brief."), thread="t", if_busy="steer")

    @tool
    def look() -> str:
        """Look."""
        steer_in("tool")
        return "seen"

    def reply(request):
        requests.append([message.role for message in request.messages])
        steer_in({1: "first reply", 2: "last reply"}.get(len(requests)))
        calls = [ToolCall("look", {})] * (len(requests) == 1)
        return Message("assistant", "Done.", tool_calls=calls)

    graph = create_react_graph(ScriptedProvider([reply] * 3), [look])
    graph = chain({"messages": Channel(Messages)}, agent=graph) if is_nested else graph
    engine = open_engine(graph)
    messages = engine.run(said("Go."), thread="t").values["messages"]
    is_late = moment == "last reply"
    assert requests[-1] == ["user", "assistant", "tool", *["assistant"] * is_late, "user"]
    assert [m.content for m in messages if m.role == "user"] == ["Go.", "Be brief."]
    first, second = engine.log.runs("t")
    assert (second.steered, second.status) == (None if is_late else first.id, "completed")
    assert debug.replay(graph, engine.log, "t").ok


def spin(state, ctx):
    until(lambda: ctx.cancelled)


def run_until_cancelled(location):
    with pytest.raises(RunCancelled):
        Engine(chain(STATE, spin=spin, note=note), location).run({"n": 1}, thread="t")


def test_cancel_stops_a_run_in_another_process(location, spawn):
    with Log(location) as log:
        child = spawn(run_until_cancelled, location)
        until(lambda: log.threads(status="running"))
        log.cancel("t")
        assert child.wait(60) == 0
        assert (log.state("t").status, log.state("t").values["seen"]) == ("cancelled", [])


def test_cancel_interrupts_an_async_node(open_engine):
    async def forever(state):
        cancelling.start()
        await asyncio.Event().wait()

    engine = open_engine(chain(STATE, forever=forever))
    cancelling = threading.Thread(target=engine.log.cancel, args=["t"])
    with pytest.raises(RunCancelled):
        engine.run(thread="t")
    cancelling.join()


def stuck():
    return chain(STATE, stuck=lambda state: threading.Event().wait())


def never_notice(location):
    Engine(stuck(), location).run(thread="t")


def test_a_cancellation_outlives_its_runner(db, spawn, monkeypatch):
    monkeypatch.setattr("eventgraph.log.mail.RELEASE_WAIT_S", 0)
    with Engine(stuck(), db) as engine:
        child = spawn(never_notice, db)
        until(lambda: engine.log.threads(status="running"))
        assert engine.log.cancel("t").status == "running"
        child.kill()
        child.wait()
        Worker(engine).run(drain=True)
        assert engine.state("t").status == "cancelled"


def test_cancel_stops_a_waiting_run_or_drops_a_queued_one(any_engine):
    engine = any_engine(chain(STATE, ask=ask, note=note))
    log, first = engine.log, engine.submit({"n": 1}, thread="t").run
    second, _ = (engine.submit({"n": n}, thread="t", if_busy="enqueue").run for n in (2, 3))
    engine.resume("t")
    assert log.cancel("t", run=second).status == "interrupted"
    assert log.cancel("t").status == "cancelled"
    assert statuses(log) == ["cancelled", "cancelled", "submitted"]
    engine.resume(engine.recover("t"), True)
    assert log.cancel("t", run=first).status == "submitted"  # That one has ended.
    assert engine.resume(engine.resume("t"), True).values["seen"] == [1, 3]
    assert log.cancel("t").status == "completed"
    with pytest.raises(InvalidArgument, match="no run 'r1'"):
        log.cancel("t", run="r1")


@pytest.mark.parametrize("kind", ["subgraph", "workflow", "subagent"])
def test_a_worker_stops_at_the_next_safe_point_inside_a_step(db, kind):
    done = []

    def first(state: str | None = None):
        worker.stop()
        until(lambda: "Stopping" in "".join(said_by_worker))
        done.append("first")

    def second(state: str | None = None):
        done.append("second")

    @workflow
    def flow():
        step(first)()
        step(second)()

    said_by_worker = []
    graph = flow if kind == "workflow" else chain(STATE, inner=chain(STATE, a=first, b=second))
    if kind == "subagent":
        tools = [tool(each, description="Do.") for each in (first, second)]
        task = ToolCall("task", {"subagent_type": "doer", "description": "Do."})
        script = [task, ToolCall("first", {}), ToolCall("second", {}), "Done.", "Done."]
        doer = TypedAgent("doer", "Does.", tools=tools)
        graph = create_react_graph(ScriptedProvider(script), subagents=[doer])
    with Engine(graph, db) as engine, pytest.MonkeyPatch.context() as patch:
        patch.setattr("eventgraph.engine.worker.logger.warning", said_by_worker.append)
        engine.submit({"messages": ["Go."]} if kind == "subagent" else None, thread="t")
        (worker := Worker(engine)).run()
        assert (engine.state("t").status, done) == ("safe_point", ["first"])
        Worker(engine).run(drain=True)
        assert (engine.state("t").status, done) == ("completed", ["first", "second"])


@pytest.mark.parametrize(("way_out", "seen"), [("recover", [1, 2, 3]), ("abandon", [2, 3])])
def test_inputs_behind_a_failed_run_are_reported_and_go_on_after_it(db, caplog, way_out, seen):
    faults = [ConnectionError()]

    def work(state):
        if faults:
            raise faults.pop()
        return {"seen": [state["n"]]}

    with Engine(chain(STATE, work=work), db) as engine:
        for n in 1, 2, 3:
            engine.submit({"n": n}, thread="t", if_busy="enqueue")
        Worker(engine).run(drain=True)
        assert "its queued inputs (2) wait until it is recovered or abandoned" in caplog.text
        getattr(engine, way_out)("t")
        Worker(engine).run(drain=True)
        assert engine.wait("t").values["seen"] == seen
