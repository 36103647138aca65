import asyncio
import threading
import time

import pytest

import eventgraph as eg
from eventgraph import AsyncEngine, Command, Retry, RunControl, Send
from tests.engines import chain, parallel


def brief(event):
    if isinstance(event, eg.SubgraphEvent):
        return f"{event.node}/{brief(event.event)}"
    parts = (getattr(event, name, None) for name in ("step", "node"))
    return " ".join([type(event).__name__, *(str(part) for part in parts if part is not None)])


def test_a_step_is_starts_then_completions_then_its_combined_state(open_engine):
    engine = open_engine(parallel(a=lambda s: {"log": "a"}, b=lambda s: {"log": "b"}))
    *starts, one, two, step, last = engine.stream({"log": ["in"]})
    assert [(brief(e), e.state["log"]) for e in starts] == [
        ("NodeStarted 1 a", ["in"]),
        ("NodeStarted 1 b", ["in"]),
    ]
    assert {e.node: e.state["log"] for e in (one, two)} == {"a": ["in", "a"], "b": ["in", "b"]}
    assert (step.nodes, step.state["log"]) == (["a", "b"], ["in", "a", "b"])
    assert dict(last.state) == last.result.values
    with pytest.raises(TypeError):
        last.state["x"] = 1


def test_sends_start_and_complete_in_their_own_wave(open_engine):
    graph = chain(fan=lambda state: Command(sends=[Send("w", {"x": n}) for n in (1, 2)]))
    graph.add_node("w", lambda state: None)
    events = list(open_engine(graph).stream())
    assert [brief(e) for e in events[1:6]] == [
        "NodeCompleted 1 fan",
        *["NodeStarted 1 w"] * 2,
        *["NodeCompleted 1 w"] * 2,
    ]
    assert [(e.send, e.state["x"]) for e in events[2:4]] == [(0, 1), (1, 2)]


def test_progress_is_live_ordered_and_stored(open_engine):
    seen = threading.Event()

    def node(state, ctx):
        ctx.progress(0)
        assert seen.wait(10)
        for n in range(1, 50):
            ctx.progress(n)

    engine, values = open_engine(chain(a=node)), []
    for event in engine.stream(thread="t"):
        if isinstance(event, eg.NodeProgress):
            values.append(event.value)
            seen.set()
    batches = [e.event.values for e in engine.log.events("t") if e.event.type == "progress"]
    assert values == [value for batch in batches for value in batch] == list(range(50))
    assert len(batches) < 10


def test_progress_is_stored_while_its_node_is_still_running(open_engine):
    def node(state, ctx):
        ctx.progress("half")
        for _ in engine.log.changes(timeout=10):
            if engine.log.events("t")[-1].event.type == "progress":
                return {"x": "stored"}
        return None

    engine = open_engine(chain(a=(node, {"timeout": 20})))
    assert engine.run(thread="t").values["x"] == "stored"


def test_a_retry_is_announced_before_its_wait(open_engine):
    graph = chain(a=(lambda state: 1 / 0, {"retry": Retry(pause=3600, max_pause=3600)}))
    stream = open_engine(graph).stream()
    _, retry = next(stream), next(stream)
    stream.close()
    assert (retry.attempt, type(retry.cause), retry.pause) == (1, ZeroDivisionError, 3600)


def test_a_paused_step_has_no_end_and_its_saved_results_come_again_as_restored(open_engine):
    graph = parallel(a=lambda state: None, b=lambda state, ctx: {"x": ctx.interrupt("?")})
    engine = open_engine(graph)
    *events, last = engine.stream(thread="t")
    starts = ["NodeStarted 1 a", "NodeStarted 1 b", "NodeCompleted 1 a"]
    assert ([brief(e) for e in events], last.next_nodes) == (starts, ["a", "b"])
    again = list(engine.stream_resume("t", 1))
    tasks = ["NodeCompleted 1 a", "NodeStarted 1 b", "NodeCompleted 1 b"]
    assert [brief(e) for e in again] == [*tasks, "StepCompleted 1", "Completed"]
    assert (again[0].restored, again[2].restored) == (True, False)


def test_subgraph_events_nest_and_count_their_own_steps(open_engine):
    graph = chain(first=lambda state: None, s=chain(t=chain(a=lambda state: None)))
    inner = ["NodeStarted 1 a", "NodeCompleted 1 a", "StepCompleted 1", "Completed"]
    middle = ["NodeStarted 1 t", *(f"t/{e}" for e in inner), "NodeCompleted 1 t", *inner[2:]]
    assert [brief(e) for e in open_engine(graph).stream()][3:-2] == [
        "NodeStarted 2 s",
        *(f"s/{event}" for event in middle),
        "NodeCompleted 2 s",
    ]


def test_a_failure_raises_after_the_events_before_it(open_engine):
    stream = open_engine(chain(a=lambda state: 1 / 0)).stream()
    assert brief(next(stream)) == "NodeStarted 1 a"
    assert next(stream).error.type == "ZeroDivisionError"
    with pytest.raises(eg.NodeFailed):
        next(stream)


def test_nothing_is_reported_before_it_is_committed(open_engine, db):
    engine = open_engine(chain(a=lambda s: None, b=lambda s: None, c=lambda s: None))
    with eg.Log(db, readonly=True) as log:
        steps = [
            (event.step, log.state("t").step)
            for event in engine.stream(thread="t")
            if isinstance(event, eg.StepCompleted)
        ]
    assert steps == [(1, 1), (2, 2), (3, 3)]


def test_a_consumer_that_leaves_waits_for_the_tasks_and_keeps_their_results(open_engine):
    ended = []

    def slow(state):
        time.sleep(0.05)
        ended.append("slow")

    engine = open_engine(parallel(quick=lambda state: None, slow=slow))
    for event in engine.stream(thread="t"):
        if isinstance(event, eg.NodeCompleted):
            break
    assert ended == ["slow"]
    engine.ensure(thread="t")
    assert (ended, engine.state("t").status) == (["slow"], "completed")


def test_an_async_consumer_may_break_and_recover_at_once(db):
    async def main():
        async with AsyncEngine(chain(a=lambda s: None, b=lambda s: None), db) as engine:
            async for _ in engine.stream(thread="t"):
                break
            assert (await engine.recover("t")).execution_trace == ["a", "b"]

    asyncio.run(main())


def test_closing_the_engine_cancels_a_stream_left_open(open_engine, db):
    engine = open_engine(chain(a=lambda state: None))
    next(stream := engine.stream(thread="t"))
    engine.close()
    stream.close()
    with eg.Log(db) as log:
        assert log.state("t").status == "cancelled"


def test_a_consumer_can_stop_the_run_at_the_step_it_has_just_seen(open_engine):
    control = RunControl()
    for event in open_engine(chain(a=lambda s: None, b=lambda s: None)).stream(control=control):
        if isinstance(event, eg.StepCompleted):
            control.request_safe_point()
    assert (event.result.status, event.next_nodes) == ("safe_point", ["b"])
