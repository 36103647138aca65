"""Sleeps and time-outs are logged deadlines. The tests move the clock, and wait for none."""

from datetime import UTC, datetime, timedelta

import pytest

import eventgraph as eg
from eventgraph import Command, RunControl, Send
from eventgraph.agents import TypedAgent, create_react_graph, tool
from eventgraph.debug import replay
from eventgraph.models import ScriptedProvider, ToolCall
from tests.engines import chain, graph_of, parallel

DAY = 86400


def sleeper(seconds):
    def node(state, ctx):
        ctx.sleep(seconds)
        return {"log": ctx.node}

    return node


def patient(state, ctx):
    return {"x": ctx.interrupt("Go?", returns=bool, timeout=DAY, default="too late")}


def test_a_caller_waits_out_a_sleep_and_effects_before_it_happen_once(open_engine):
    done = []

    async def node(state, ctx):
        ctx.effect("before", done.append, "before")
        await ctx.asleep(timedelta(milliseconds=20))
        ctx.sleep(0)
        done.append("after")

    engine = open_engine(chain(a=node))
    assert engine.run(thread="t").status == "completed"
    assert done == ["before", "after"]
    slept, woke = (
        next(entry for entry in engine.log.events("t") if entry.event.type == kind)
        for kind in ("slept", "woke")
    )
    assert woke.time.timestamp() >= slept.event.deadline_us / 1e6


@pytest.mark.parametrize("nested", [False, True])
def test_the_logged_deadline_holds_across_a_restart(open_engine, clock, nested):
    def graph(seconds):
        return chain(outer=chain(a=sleeper(seconds))) if nested else chain(a=sleeper(seconds))

    parked = open_engine(graph(DAY)).run(thread="t", park=True)
    assert (parked.status, parked.interrupts) == ("sleeping", [])
    assert parked.deadline - datetime.now(UTC) > timedelta(hours=23)

    engine = open_engine(graph(9 * DAY))
    assert engine.state("t").deadline == engine.log.threads()[0].deadline == parked.deadline
    assert engine.log.inbox() == []
    assert engine.resume("t", park=True).deadline == parked.deadline
    clock.move(DAY)
    result = engine.resume("t")
    assert (result.values["log"], result.deadline) == (["a"], None)


def test_sends_sleep_side_by_side_and_hold_no_slot(open_engine, clock):
    fan = lambda state: Command(sends=[Send("nap", {"x": n}) for n in range(5)])  # noqa: E731
    graph = graph_of(fan=fan, nap=lambda state, ctx: ctx.sleep(DAY) or {"log": state["x"]})
    graph.add_edge(eg.START, "fan")
    engine = open_engine(graph, max_concurrency=1)
    engine.run(thread="t", park=True)
    assert sum(entry.event.type == "slept" for entry in engine.log.events("t")) == 5
    clock.move(DAY)
    assert engine.resume("t").values["log"] == [0, 1, 2, 3, 4]


def test_a_question_beside_a_sleep_is_shown_at_once(open_engine, clock):
    engine = open_engine(parallel(nap=sleeper(DAY), ask=lambda s, ctx: {"x": ctx.interrupt("?")}))
    assert engine.run(thread="t").interrupt_value == "?"
    assert engine.resume("t", 1, park=True).status == "sleeping"
    clock.move(DAY)
    assert engine.resume("t").values == {"x": 1, "log": ["nap"]}


def test_a_safe_point_and_a_cancellation_end_the_wait(open_engine):
    def stopped_by(request):
        control = RunControl()
        for event in engine.stream(thread=request, control=control):
            if isinstance(event, eg.NodeStarted):
                getattr(control, request)()

    engine = open_engine(chain(a=sleeper(DAY)))
    stopped_by("request_safe_point")
    with pytest.raises(eg.RunCancelled):
        stopped_by("cancel")
    assert [info.status for info in engine.log.threads()] == ["cancelled", "sleeping"]


def test_a_question_takes_an_answer_until_its_deadline_and_then_its_default(open_engine, clock):
    engine = open_engine(chain(ask=patient))
    early, late, _ = (engine.run(thread=name) for name in ("early", "late", "ensured"))
    assert late.interrupts[0].deadline == late.deadline == engine.state("late").deadline
    assert engine.resume("late").deadline == late.deadline
    engine.log.answer("early", {early.interrupt_id: True})

    clock.move(DAY)
    with pytest.raises(eg.InvalidResume, match="timed out"):
        engine.resume("late", True)
    assert engine.resume("early").values["x"] is True
    assert engine.resume("late").values["x"] == "too late"
    assert engine.ensure(thread="ensured").values["x"] == "too late"


def test_a_question_that_keeps_changing_and_has_no_time_gives_its_default(open_engine):
    wordings = iter(range(5))

    def node(state, ctx):
        return {"x": ctx.interrupt(next(wordings), timeout=0, default="nobody")}

    assert open_engine(chain(a=node)).run().values["x"] == "nobody"


def test_only_a_thread_that_will_wake_says_when(open_engine):
    engine = open_engine(parallel(a=sleeper(DAY), b=lambda state: {"log": 1 / state["x"]}))
    wakes = engine.run({"x": 1}, thread="sleeps", park=True).deadline
    with pytest.raises(eg.WaitTimeout, match=f"wakes at {wakes:%Y-%m-%d %H:%M:%S} UTC"):
        engine.wait("sleeps", timeout=0)
    with pytest.raises(eg.NodeFailed):
        engine.run({"x": 0}, thread="fails")
    assert engine.state("fails").deadline is None
    assert [info.deadline for info in engine.log.threads()] == [None, wakes]


def test_replay_waits_for_nothing(open_engine, clock, monkeypatch):
    engine = open_engine(graph := chain(nap=sleeper(DAY), ask=patient))
    engine.run(thread="t", park=True)
    for _ in range(2):
        clock.move(DAY)
        result = engine.resume("t")
    assert result.values["x"] == "too late"
    monkeypatch.undo()
    assert replay(graph, engine.log, "t").ok


def test_a_sleeping_child_puts_its_parent_to_sleep(open_engine, clock):
    @tool
    def wait(ctx: eg.Context) -> str:
        """Wait a day."""
        ctx.sleep(DAY)
        return "Rested."

    task = ToolCall("task", {"subagent_type": "child", "description": "Rest."})
    provider = ScriptedProvider([task, ToolCall("wait", {}), "I rested.", "It rested."])
    child = TypedAgent("child", "Rests.", tools=[wait])
    engine = open_engine(create_react_graph(provider, subagents=[child]))
    assert engine.run({"messages": "Go."}, thread="t", park=True).status == "sleeping"
    clock.move(DAY)
    assert engine.resume("t").output["final_response"] == "It rested."


@pytest.mark.parametrize("seconds", [float("nan"), float("inf"), "5", True, None])
def test_a_length_of_time_is_checked(open_engine, seconds):
    with pytest.raises(eg.NodeFailed, match="number of seconds"):
        open_engine(chain(a=sleeper(seconds))).run()
