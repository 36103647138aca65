"""The clock, a node by itself, a replaced node, and the pytest plugin."""

import asyncio
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest

import eventgraph
from eventgraph import (
    Context,
    Engine,
    InvalidArgument,
    InvalidValue,
    NodeFailed,
    Retry,
    UnknownNode,
    Worker,
    step,
    workflow,
)
from eventgraph.agents import create_react_graph, tool
from eventgraph.models import ScriptedProvider, ToolCall, call_model
from eventgraph.testing import Clock, Unanswered, checking_tool_asserts, node_context, with_node
from tests.engines import chain, parallel
from tests.waiting import until

YEAR = timedelta(days=365)


def nap(state, ctx):
    began = ctx.now()
    ctx.sleep(YEAR)
    return {"x": (ctx.now() - began).days}


def test_sleeps_and_pauses_are_skipped(open_engine, eventgraph_clock):
    def flaky(state, ctx):
        if ctx.attempt < 3:
            raise OSError

    retry = Retry(pause=86400, max_pause=86400)
    result = open_engine(chain(nap=nap, flaky=(flaky, {"retry": retry}))).run()
    assert result.values["x"] == 365
    assert (eventgraph_clock.now() - datetime.now(UTC) + timedelta(hours=1)).days == 367


def test_a_steps_pause_is_skipped_and_does_not_time_out_a_neighbour(eventgraph_clock, monkeypatch):
    monkeypatch.setattr("eventgraph.log.clock.PATIENCE_S", 600)
    failed = threading.Event()

    @step(retry=Retry(pause=86400, max_pause=86400))
    def flaky():
        if not failed.is_set():
            failed.set()
            raise OSError

    graph = parallel(a=lambda s: flaky(), b=(lambda s: {"x": failed.wait()}, {"timeout": 3600}))
    with Engine(graph, ":memory:") as engine:
        assert engine.run().values["x"] is True


def test_a_move_wakes_a_waiting_run_and_a_workers_thread(open_engine, clock):
    def move_once_asleep():
        until(lambda: any(info.deadline for info in waiting.log.threads()))
        clock.move(YEAR)

    waiting = open_engine(chain(nap=nap))
    (mover := threading.Thread(target=move_once_asleep)).start()
    assert waiting.run().values["x"] == 365
    mover.join()
    with Engine(chain(nap=nap), ":memory:") as engine:
        clock.move_to(engine.run(thread="t", park=True).deadline)
        Worker(engine).run(drain=True)
        assert engine.state("t").values["x"] == 365


@pytest.mark.parametrize("kind", ["node", "step", "tool"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_move_times_out_the_work_that_makes_it(clock, kind, is_async):
    def slow(state: int = 0):
        clock.move(7200)

    async def hanging(state: int = 0):
        clock.move(7200)
        await asyncio.sleep(3600)

    work = hanging if is_async else slow
    if kind == "tool":
        model = ScriptedProvider([ToolCall("work"), "Sorry."])
        graph = create_react_graph(model, [tool(work, name="work", timeout=3600, repeatable=True)])
        with Engine(graph, ":memory:") as engine:
            assert "timed out" in engine.run({"messages": "Go."}).values["messages"][2].content
        return
    timed = step(work, timeout=3600, repeatable=True)
    graph = chain(a=(work, {"timeout": 3600}) if kind == "node" else lambda state: timed())
    with Engine(graph, ":memory:") as engine, pytest.raises(NodeFailed, match="timed out"):
        engine.run()


@pytest.mark.parametrize("target", [{"steps": "fetch"}, {"steps": "fetch", "nodes": "a"}])
def test_the_wait_for_a_rate_limit_is_skipped(open_engine, eventgraph_clock, target):
    def fetch_all(state, ctx):
        times.extend(ctx.effect("fetch", eventgraph_clock.now) for _ in range(5))

    engine, times = open_engine(chain(a=fetch_all)), []
    engine.log.limit("api", calls_per_minute=2, **target)
    engine.run()
    assert all(times[n + 2] - times[n] >= timedelta(minutes=1) for n in range(3))


def test_waiting_for_a_workers_thread_skips_its_sleep_and_its_wait_for_mail(eventgraph_clock):
    graph = chain(nap=nap, mail=lambda state, ctx: ctx.receive(timeout=YEAR))
    with Engine(graph, ":memory:") as engine, Worker(engine):
        engine.submit(thread="t")
        assert engine.wait("t").values["x"] == 365


def test_the_clock_ends_with_its_block_and_refuses_what_is_no_length():
    with Clock() as clock:
        eventgraph.sleep(YEAR)
        assert (eventgraph.now() - datetime.now(UTC)).days >= 364
        with pytest.raises(InvalidArgument, match="move_to"):
            clock.move(clock.now())
    assert eventgraph.now() <= datetime.now(UTC)


def test_a_node_alone():
    def pay(state, ctx):
        ctx.progress("paying")
        ctx.sleep(YEAR)
        amount = ctx.interrupt("How much?", returns=timedelta if state["odd"] else int)
        late = ctx.interrupt("Sure?", timeout=60, default="late")
        fee = ctx.effect("fee", max, amount, 7)
        return ctx.effect("charge", pytest.fail, amount, to=ctx.context), fee, late

    with node_context(answers=[5], effects={"charge": "r1"}, context="ada") as ctx:
        assert pay({"odd": False}, ctx) == ("r1", 7, "late")
    assert ctx.effects == [("fee", [5, 7], {}), ("charge", [5], {"to": "ada"})]
    assert (ctx.questions, ctx.progressed) == (["How much?", "Sure?"], ["paying"])
    assert ctx.sleeps == [YEAR.total_seconds()]
    assert eventgraph.current_context() is None
    with node_context(answers=[[]]) as ctx:
        with pytest.raises(InvalidValue, match="The answer to 'How much"):
            pay({"odd": True}, ctx)
        with pytest.raises(Unanswered) as caught:
            pay({"odd": True}, ctx)
    assert caught.value.question == "How much?"


def test_an_async_tool_a_model_call_and_a_workflow_alone():
    @tool
    async def greet(ctx: Context) -> str:
        return await ctx.aeffect("upper", str.upper, ctx.state["name"])

    @step
    def charge() -> str:
        return "real"

    @workflow
    def order() -> str:
        return charge() if eventgraph.interrupt("Pay?") else ""

    with node_context(state={"name": "ada"}, answers=[True], effects={"charge": OSError()}) as ctx:
        assert asyncio.run(greet(ctx)) == "ADA"
        assert call_model(ctx, ScriptedProvider(["Hi."]), "Hello").message.content == "Hi."
        with pytest.raises(OSError):  # noqa: PT011
            order()


def test_a_context_that_cannot_be_made_says_why():
    with pytest.raises(InvalidArgument, match="A thread's id"), node_context(thread=""):
        pass


def test_a_replaced_node_keeps_its_place_and_leaves_the_original():
    def mark(name):
        return lambda state: {"log": name}

    def log_of(graph):
        with Engine(graph, ":memory:") as engine:
            return engine.run().values["log"]

    graph = chain(a=mark("a"), sub=(chain(b=mark("b"), c=mark("c")), {"max_steps": 5}))
    assert log_of(with_node(graph, "a", mark("A"))) == ["A", "b", "c"]
    assert log_of(with_node(graph, ["sub", "b"], mark("B"))) == ["a", "B", "c"]
    assert log_of(with_node(graph, "sub", mark("S"))) == ["a", "S"]
    assert log_of(graph) == ["a", "b", "c"]
    with pytest.raises(UnknownNode, match="mean 'sub'"):
        with_node(graph, "sbu", mark("S"))


AGENT = """
import sys, pytest

def run():
    from eventgraph import Engine
    from eventgraph.agents import create_react_graph
    from eventgraph.models import ScriptedProvider, ToolCall

    def look(order: int):
        assert order == 17

    model = ScriptedProvider([ToolCall("look", {"order": 3}), "Done."])
    with Engine(create_react_graph(model, [look]), ":memory:") as engine:
        engine.run({"messages": "Go."})

def test_nothing_is_loaded():
    ours = [name for name in sys.modules if name.startswith(("eventgraph", "apsw", "msgspec"))]
    assert "eventgraph.debug.pytest_plugin" in ours and len(ours) <= 5, ours

def test_caught():
    run()

@pytest.fixture
def ran():
    run()

def test_caught_in_a_fixture(ran):
    pass

@pytest.mark.tool_asserts_go_to_the_model
def test_allowed():
    run()
"""


def test_the_plugin_loads_no_engine_and_fails_a_test_on_a_tools_assert(tmp_path):
    (tmp_path / "test_it.py").write_text(AGENT)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--strict-markers"]
    command += ["-p", "eventgraph.debug.pytest_plugin"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    for text in (
        "assert 3 == 17",
        "in the tool 'look'",
        "::test_caught",
        "1 failed, 2 passed, 1 error",
    ):
        assert text in shown


def test_a_tools_assert_without_the_plugin():
    async def look():
        raise AssertionError("wrong order")

    graph = create_react_graph(ScriptedProvider([ToolCall("look"), "Done."]), [look])
    with Engine(graph, ":memory:") as engine:
        with pytest.raises(AssertionError, match="wrong order"), checking_tool_asserts():
            engine.run({"messages": "Go."}, thread="t")
        assert engine.state("t").status == "completed"


def test_every_public_name_is_there():
    assert [name for name in eventgraph.__all__ if not hasattr(eventgraph, name)] == []
    assert set(eventgraph.__all__) <= set(dir(eventgraph))
