"""Reading a run that somebody else runs, from any position."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import eventgraph as eg
from eventgraph import AsyncEngine, Engine, Worker, to_data
from eventgraph.agents import create_react_graph, tool
from eventgraph.engine import run as runs
from eventgraph.log.access import journals_of, read_thread
from eventgraph.models import ScriptedProvider, ToolCall
from tests.engines import chain, graph_of, parallel
from tests.waiting import until


def talk(*words):
    def node(state, ctx):
        for word in words:
            ctx.progress(word)
        return {"log": ctx.node}

    return node


def words(events):
    return [event.value for event in events if isinstance(event, eg.NodeProgress)]


def kinds(events):
    return [type(event).__name__ for event in events]


def followers(log):
    return journals_of(log).queue.followers.of(read_thread(log, "t").row.id)


@contextmanager
def running(call, *args, **kwargs):
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(call, *args, **kwargs)


@pytest.fixture
def unflushed(monkeypatch):
    """Progress is stored only with the next commit."""
    monkeypatch.setattr(runs, "PROGRESS_BATCH_S", 600)


def test_it_gives_what_the_stream_gave(open_engine):
    inner = chain(deep=talk("d"))
    graph = graph_of(
        a=talk("x", "y"),
        fan=lambda state: eg.Command(sends=[eg.Send("each", {"x": 7})]),
        each=lambda state: {"log": state["x"]},
        inner=inner,
    )
    for source, target in [(eg.START, "a"), ("a", "fan"), ("fan", "inner")]:
        graph.add_edge(source, target)
    engine = open_engine(graph)

    def told(events):
        for event in events:
            innermost = event.event if isinstance(event, eg.SubgraphEvent) else event
            if not isinstance(innermost, eg.Completed):
                facts = [getattr(innermost, n, None) for n in ("step", "node", "send", "value")]
                yield kinds([event, innermost]), facts, dict(event.state), dict(innermost.state)

    streamed = list(engine.stream({"x": 1}, thread="t"))
    attached = list(engine.attach("t"))
    assert list(told(attached)) == list(told(streamed))
    assert attached[-1].result.values == streamed[-1].result.values


def test_it_tells_of_tool_calls_as_the_stream_did(open_engine):
    @tool(approval=True)
    def double(n: int) -> int:
        """Double a number."""
        return 2 * n

    def of_tools(events):
        told = (e for e in events if isinstance(e, eg.ToolStarted | eg.ToolCompleted))
        return [to_data(event) | {"position": None} for event in told]

    script = [{"tool_calls": [ToolCall("nothing", {}), ToolCall("double", {"n": 1})]}, "Done."]
    engine = open_engine(create_react_graph(ScriptedProvider(script), [double]))
    streamed = list(engine.stream({"messages": ["Go"]}, thread="t"))
    streamed += engine.stream_resume("t", {"arguments": {"n": 4}})
    attached = of_tools(engine.attach("t"))
    assert [each.get("result", "")[:1] for each in attached] == ["E", "", "8"]
    assert attached == of_tools(streamed)


def test_from_every_position_exactly_the_rest_follows(any_engine):
    engine = any_engine(parallel(a=talk(1, 2, 3), b=talk(4, 5)))
    engine.run(thread="t")
    whole = to_data(list(engine.attach("t")))
    assert sorted(each["value"] for each in whole if "value" in each) == [1, 2, 3, 4, 5]
    for index, event in enumerate(whole):
        assert to_data(list(engine.attach("t", after=event["position"]))) == whole[index + 1 :]


def test_tokens_arrive_before_they_are_stored_and_leaving_cancels_nothing(open_engine, unflushed):
    turn = threading.Semaphore(0)

    def speak(state, ctx):
        for word in "abc":
            assert turn.acquire(timeout=60)
            ctx.progress(word)
        assert turn.acquire(timeout=60)

    engine = open_engine(chain(speak=speak))
    engine.submit(thread="t")
    with Engine(chain(speak=speak), engine.log) as runner, Worker(runner):
        events = engine.attach("t", timeout=60)
        assert kinds([next(events)]) == ["NodeStarted"]
        turn.release()
        assert next(events).value == "a"
        turn.release()
        last = next(events)
        assert last.value == "b"
        assert "progress" not in [entry.event.type for entry in engine.log.events("t")]
        events.close()
        turn.release(2)
        rest = list(engine.attach("t", after=last.position, timeout=60))
    assert (words(rest), rest[-1].result.status) == (["c"], "completed")


def test_a_position_among_tokens_that_a_crash_lost_misses_nothing_of_the_recovery(db, unflushed):
    engine = Engine(chain(a=talk("again")), db)
    with Engine(chain(a=lambda state: 1 / 0), engine.log) as broken, pytest.raises(eg.NodeFailed):
        broken.run(thread="t")
    started = next(engine.attach("t"))
    with engine:
        engine.recover("t")
        rest = list(engine.attach("t", after=f"{started.position}.40"))
    assert words(rest) == ["again"]


def test_a_reader_on_another_log_follows_a_run_that_was_submitted(any_engine, location):
    graph = chain(a=talk("one", "two"))
    engine = any_engine(graph)
    events = engine.attach(engine.submit().thread, timeout=60)
    with Engine(graph, location) as other, Worker(other):
        seen = list(events)
    assert (words(seen), kinds(seen)[-1]) == (["one", "two"], "Completed")


def test_a_reader_that_stalls_holds_nothing_up_and_misses_nothing(db):
    go = threading.Event()

    def speak(state, ctx):
        assert go.wait(60)
        for number in range(2000):
            ctx.progress(number)

    with Engine(chain(speak=speak), db) as engine, Worker(engine):
        events = engine.attach(engine.submit(thread="t").thread, timeout=60)
        next(events)
        go.set()
        assert engine.wait("t", timeout=60).status == "completed"
        assert words(events) == list(range(2000))


def test_200_readers_share_a_few_os_threads(db):
    async def main():
        all_there, there = asyncio.Event(), []

        async def speak(state, ctx):
            await all_there.wait()
            for number in range(20):
                ctx.progress(number)
                await asyncio.sleep(0)
            return {"x": len(set(threading.enumerate()) - before)}

        async def read():
            seen = []
            async for event in engine.attach("t", timeout=60):
                seen.append(event)
                there.extend([event] * isinstance(event, eg.NodeStarted))
                if len(there) == 200:
                    all_there.set()
            return words(seen), seen[-1].result.values["x"]

        before = set(threading.enumerate())
        async with AsyncEngine(chain(speak=speak), db) as engine, Worker(engine):
            await engine.submit(thread="t")
            results = await asyncio.gather(*(read() for _ in range(200)))
            assert not followers(engine.log)
        return results

    for seen, threads in asyncio.run(main()):
        assert seen == list(range(20))
        assert threads < 30


def test_it_ends_at_a_question_and_goes_on_after_the_answer(open_engine):
    engine = open_engine(chain(ask=lambda state, ctx: {"x": ctx.interrupt("?")}, b=talk("on")))
    engine.run(thread="t")
    *_, asked = engine.attach("t")
    assert asked.result.interrupt_value == "?"
    engine.log.set_metadata("t", {"seen": True})
    assert list(engine.attach("t", after=asked.position)) == []
    engine.resume(asked.result, 5)
    assert words(engine.attach("t", after=asked.position)) == ["on"]
    assert words(engine.attach("t", after=asked.result)) == ["on"]
    assert "Interrupted" not in kinds(engine.attach("t"))


def test_a_failure_is_raised_after_the_events_before_it(open_engine):
    engine = open_engine(
        chain(a=talk("so far"), b=(lambda state: 1 / 0, {"retry": eg.Retry(2, 0)}))
    )
    with pytest.raises(eg.NodeFailed):
        engine.run(thread="t")
    seen = []
    with pytest.raises(eg.NodeFailed, match="ZeroDivisionError"):
        seen.extend(engine.attach("t"))
    (retry,) = [event for event in seen if isinstance(event, eg.NodeRetry)]
    assert (words(seen), retry.error.type) == (["so far"], "ZeroDivisionError")


def test_failed_and_skipped_sends_are_told_as_a_stream_tells_them(open_engine):
    graph = graph_of(
        fan=lambda state: eg.Command(sends=[eg.Send("each", {"x": x}) for x in (0, 1)]),
        each=(lambda state: {"log": 1 / state["x"]}, {"on_error": "skip"}),
    )
    graph.add_edge(eg.START, "fan")
    engine = open_engine(graph)

    def told(events):
        return sorted(repr(each | {"position": None}) for each in to_data(list(events))[:-1])

    assert told(engine.stream(thread="t")) == told(engine.attach("t"))
    assert {"NodeErrored", "NodeSkipped"} < set(kinds(engine.attach("t")))


def test_runs_are_told_apart(open_engine):
    def echo(state, ctx):
        ctx.progress(state["x"])

    engine = open_engine(chain(echo=echo))
    first = engine.submit({"x": 1}, thread="t")
    second = engine.submit({"x": 2}, thread="t", if_busy="enqueue")
    dropped = engine.submit({"x": 3}, thread="t", if_busy="enqueue")
    engine.log.cancel("t", run=dropped.run)
    queued = engine.attach("t", run=second.run, timeout=60)
    with Engine(chain(echo=echo), engine.log) as runner, Worker(runner):
        assert words(queued) == [2]
    *events, end = engine.attach("t", run=first.run)
    assert (words(events), end.result.values["x"]) == ([1], 1)
    assert words(engine.attach("t")) == words(engine.attach("t", after=end.position)) == [2]
    assert list(engine.attach("t", run=first.run, after=end.position)) == []
    with pytest.raises(eg.RunCancelled):
        list(engine.attach("t", run=dropped.run))


def test_a_bad_call_is_refused_before_the_first_event(open_engine):
    engine = open_engine(chain(ask=lambda state, ctx: {"x": ctx.interrupt("?", returns=int)}))
    other = engine.run(thread="other")
    engine.run(thread="t")
    for error, call in [
        (eg.UnknownThread, lambda: engine.attach("none")),
        (eg.InvalidArgument, lambda: engine.attach("t", after="1; DROP")),
        (eg.InvalidArgument, lambda: engine.attach("t", after=-1)),
        (eg.InvalidArgument, lambda: engine.attach("t", after=other)),
        (eg.InvalidArgument, lambda: engine.attach("t", run="r2")),
        (eg.UnknownCheckpoint, lambda: engine.attach("t", after="9999")),
        (eg.UnknownChannel, lambda: engine.stream({"y": 1})),
        (eg.PendingInterrupts, lambda: engine.stream(thread="t")),
        (eg.InvalidValue, lambda: engine.stream_resume("t", "no number")),
        (eg.UnknownThread, lambda: engine.stream_recover("none")),
    ]:
        with pytest.raises(error):
            call()


def test_a_stream_that_is_read_late_sees_the_thread_as_it_is_then(open_engine):
    engine = open_engine(chain(a=talk()))
    early = engine.stream(thread="t")
    assert engine.log.threads() == []
    engine.run(thread="t")
    late = engine.stream(thread="t")
    assert list(early)[-1].result.values["log"] == ["a", "a"]
    assert list(late)[-1].result.values["log"] == ["a", "a", "a"]


def test_a_waiting_reader_hears_of_a_time_out_a_deletion_and_a_close(db):
    with Engine(chain(a=talk()), db) as engine:
        for end, error in [
            (engine.log.delete, eg.UnknownThread),
            (lambda _: engine.close(), eg.StorageError),
        ]:
            engine.submit(thread="t")
            with pytest.raises(eg.WaitTimeout):
                list(engine.attach("t", timeout=0))
            with running(list, engine.attach("t", timeout=60)) as reading:
                until(lambda: followers(engine.log))
                end("t")
                assert isinstance(reading.exception(), error)


# Workers on an event loop.


def test_an_async_engines_worker_runs_nodes_and_builds_contexts_on_its_loop(location):
    async def context_for(info):
        return {"loop": asyncio.get_running_loop(), "user": info.metadata["owner"]}

    async def node(state, ctx):
        return {
            "x": [ctx.context["user"], ctx.context["loop"] is asyncio.get_running_loop() is loop]
        }

    async def main():
        nonlocal loop
        loop = asyncio.get_running_loop()
        async with AsyncEngine(chain(node=node), location) as engine:
            for owner in ("ada", "bob", None):
                await engine.submit(thread=str(owner), metadata={"owner": owner})
            await Worker(engine, context_for=context_for).arun(drain=True)
            with pytest.raises(eg.NodeFailed, match="KeyError"):
                await engine.wait("None")
            return [(await engine.wait(name)).values["x"] for name in ("ada", "bob")]

    loop = None
    assert asyncio.run(main()) == [["ada", True], ["bob", True]]


def test_a_cancelled_worker_leaves_its_threads_to_the_next(db):
    async def main():
        began, go = asyncio.Event(), asyncio.Event()

        async def first(state):
            began.set()
            await go.wait()
            return {"log": "first"}

        async with AsyncEngine(chain(first=first, second=talk()), db) as engine:
            await engine.submit(thread="t")
            work = asyncio.create_task(Worker(engine).arun())
            await began.wait()
            work.cancel()
            go.set()
            with pytest.raises(asyncio.CancelledError):
                await work
            await Worker(engine).arun(drain=True)
            return await engine.wait("t", timeout=0)

    assert asyncio.run(main()).values["log"] == ["first", "second"]
