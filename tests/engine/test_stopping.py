"""Retries, time-outs, cancellation and safe points."""

import asyncio
import signal
import sys
import threading
import time
from itertools import count

import pytest

import eventgraph as eg
from eventgraph import AsyncEngine, NodeFailed, Retry, RunControl
from tests.engines import chain, parallel
from tests.stores import store_of


def failing(error, attempts):
    def node(state, ctx):
        attempts.append(ctx.attempt)
        raise error

    return node


@pytest.mark.parametrize(
    ("error", "when", "tries"),
    [
        (OSError(), None, 3),
        (OSError(), KeyError, 1),
        (OSError(), (KeyError, OSError), 3),
        (OSError(5, "io"), lambda error: error.errno == 5, 3),
        (eg.InvalidValue("ours"), None, 1),
        (StopIteration(), None, 3),
        (asyncio.CancelledError(), None, 3),
    ],
)
def test_what_is_retried_and_that_recover_grants_every_try_again(error, when, tries, open_engine):
    attempts = []
    engine = open_engine(chain(a=(failing(error, attempts), {"retry": Retry(pause=0, when=when)})))
    for call in (lambda: engine.run(thread="t"), lambda: engine.recover("t")):
        with pytest.raises(NodeFailed):
            call()
    assert attempts == [*range(1, tries + 1)] * 2


def test_a_subgraph_is_retried_from_its_inner_position(open_engine):
    runs, divisors = [], iter([0, 1])
    inner = chain(a=lambda s: runs.append("a"), b=lambda s: {"x": 1 / next(divisors)})
    result = open_engine(chain(s=(inner, {"retry": Retry(pause=0)}))).run()
    assert (result.values["x"], runs) == (1, ["a"])


async def forever(state):
    await asyncio.Event().wait()


@pytest.mark.parametrize("body", [forever, chain(inner=forever)], ids=["node", "subgraph"])
def test_a_time_out_fails_the_node(body, open_engine):
    with pytest.raises(NodeFailed, match="timed out") as caught:
        open_engine(chain(a=(body, {"timeout": 0.02}))).run()
    assert isinstance(caught.value.__cause__, TimeoutError)


def test_sync_and_async_tasks_really_overlap(open_engine):
    meeting = threading.Barrier(40, timeout=20)

    async def wait_async(state):
        await asyncio.to_thread(meeting.wait)

    nodes = {f"n{n}": lambda state: (meeting.wait() and None) or None for n in range(38)}
    graph = parallel(**nodes, coroutine=wait_async, wrapped=lambda state: wait_async(state))
    assert len(open_engine(graph).run().execution_trace) == 40


def test_max_concurrency_bounds_the_tasks_of_subgraphs_too(open_engine):
    running, peaks = [], []

    async def node(state):
        running.append(1)
        await asyncio.sleep(0.002)
        peaks.append(len(running))
        running.pop()

    inner = parallel(a=node, b=node, c=node)
    open_engine(parallel(s=inner, t=inner, u=inner), max_concurrency=2).run()
    assert (len(peaks), max(peaks) <= 2) == (9, True)


def test_cancel_saves_finished_results_and_stops_the_rest(open_engine):
    control, runs, waiting = RunControl(), [], threading.Event()

    async def stuck(state, ctx):
        waiting.set()
        if ctx.context:
            await forever(state)

    def quick(state):
        runs.append(waiting.wait(10))
        control.cancel()

    retried = (failing(OSError(), []), {"retry": Retry(pause=3600, max_pause=3600)})
    engine = open_engine(parallel(stuck=stuck, quick=quick, retried=retried))
    with pytest.raises(eg.RunCancelled):
        engine.run(thread="t", control=control, context=True)
    assert engine.state("t").status == "cancelled"
    mended = open_engine(parallel(stuck=stuck, quick=quick, retried=lambda state: None))
    assert (mended.recover("t", context=False).status, runs) == ("completed", [True])


def test_cancel_does_not_wait_for_ever_for_a_sync_node(open_engine, monkeypatch):
    monkeypatch.setattr("eventgraph.engine.run.CANCEL_GRACE_S", 0.01)
    control, release = RunControl(), threading.Event()
    engine = open_engine(chain(a=lambda state: control.cancel() or (release.wait() and None)))
    with pytest.raises(eg.RunCancelled):
        engine.run(control=control)
    release.set()


def test_keyboard_interrupt_in_a_node_or_a_route_is_logged(open_engine):
    graph = chain(a=lambda state, ctx: ctx.context and ctx.context())
    troubles = [KeyboardInterrupt]

    def route(state):
        if troubles:
            raise troubles.pop()
        return eg.END

    graph.add_conditional_edges("a", route)
    engine = open_engine(graph)
    for call in (
        lambda: engine.run(thread="t", context=lambda: route(None) or troubles.append(0)),
        lambda: troubles.append(KeyboardInterrupt) or engine.recover("t", context=dict),
    ):
        with pytest.raises(KeyboardInterrupt):
            call()
        assert engine.log.state("t").status == "cancelled"
    assert engine.recover("t", context=dict).status == "completed"


def test_a_cancelled_asyncio_task_leaves_the_thread_recoverable(db):
    async def main():
        began, unwound = asyncio.Event(), []

        async def node(state):
            if not began.is_set():
                began.set()
                try:
                    await forever(state)
                finally:
                    unwound.append(True)

        async with AsyncEngine(chain(a=node), db) as engine:
            task = asyncio.create_task(engine.run(thread="t"))
            await began.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert ((await engine.state("t")).status, unwound) == ("cancelled", [True])
            assert (await engine.recover("t")).status == "completed"

    asyncio.run(main())


@pytest.mark.parametrize("turns", range(0, 60, 3))
def test_a_task_cancelled_at_any_moment_never_leaves_a_claim(turns, db):
    async def main():
        async with AsyncEngine(chain(a=lambda s: {"log": 1}, b=lambda s: {"log": 2}), db) as engine:
            task = asyncio.create_task(engine.run(thread="t"))
            for turn in range(turns + 2):
                await asyncio.sleep(0.00005 * (turn % 2))
                if turn >= turns:
                    task.cancel()
            await asyncio.wait([task])
            assert (await engine.ensure(thread="t")).values["log"] == [1, 2]

    asyncio.run(main())


def test_a_safe_point_beats_the_step_limit_and_loses_to_a_question(open_engine):
    def first(state, ctx):
        ctx.context.request_safe_point()
        return {"log": [ctx.interrupt("?") if state["x"] else "a"]}

    engine = open_engine(chain(a=first, b=lambda state: None))
    control = RunControl()
    result = engine.run(control=control, context=control, max_steps=1)
    assert (result.safe_point_reached, result.values["log"], result.next_nodes) == (
        True,
        ["a"],
        ["b"],
    )
    assert "b" not in {getattr(e.event, "node", None) for e in engine.log.events(result.thread)}
    control = RunControl()
    assert engine.run({"x": 1}, control=control, context=control).interrupted


def test_ctrl_c_at_any_moment_is_logged_and_repeats_no_effect(db):
    """Calls the SIGINT handler at every 23rd Python call, a run for each."""
    paid = []
    graph = chain(a=lambda s, ctx: ctx.effect("pay", paid.append, ctx.thread), b=lambda s: None)
    graph.add_conditional_edges("b", lambda state: eg.END)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with eg.Engine(graph, db, durability="normal") as engine:
        for moment in count(0, 23):
            calls, thread = count(), f"t{moment}"

            def press(frame, event, argument, calls=calls, moment=moment):
                is_running = "handler for Ctrl-C" in repr(signal.getsignal(signal.SIGINT))
                if event == "call" and is_running and next(calls) == moment:
                    signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

            sys.setprofile(press)
            try:
                engine.run(thread=thread)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            assert engine.state(thread).status in ("cancelled", "completed")
            engine.ensure(thread=thread)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert moment > 200
    assert len(paid) == len(set(paid))


def test_a_cancellation_during_the_first_commit_is_logged_as_one(db):
    async def main():
        async with AsyncEngine(chain(a=forever), db) as engine:
            store, loop = store_of(engine.log), asyncio.get_running_loop()
            task, append = asyncio.create_task(engine.run(thread="t")), store.append

            def cancelling(batch):
                store.append = append
                loop.call_soon_threadsafe(task.cancel)
                time.sleep(0.02)
                return append(batch)

            store.append = cancelling
            await asyncio.wait([task])
            assert (task.cancelled(), (await engine.state("t")).status) == (True, "cancelled")

    asyncio.run(main())


def test_a_time_out_holds_while_the_driver_is_kept_from_watching(open_engine):
    async def blocks(state, ctx):
        time.sleep(0.05)
        ctx.effect("late", pytest.fail)

    with pytest.raises(NodeFailed, match=r"timed out after 0\.01 s"):
        open_engine(chain(a=(blocks, {"timeout": 0.01}))).run()


def test_no_attempt_begins_after_its_subgraph_has_timed_out(open_engine):
    attempts = []
    inner = chain(a=(failing(OSError(), attempts), {"retry": Retry(pause=30)}))
    with pytest.raises(NodeFailed, match="subgraph timed out"):
        open_engine(chain(s=(inner, {"timeout": 0.2}))).run()
    assert attempts in ([], [1])


def test_an_async_node_that_calls_its_own_sync_engine_is_told_why_not():
    async def node(state):
        engine.run()

    with (
        eg.Engine(chain(a=node), ":memory:") as engine,
        pytest.raises(NodeFailed, match="own sync"),
    ):
        engine.run()


def test_a_logged_traceback_begins_in_the_node(open_engine):
    engine = open_engine(chain(a=lambda state: 1 / 0))
    with pytest.raises(eg.NodeFailed):
        engine.run(thread="t")
    assert engine.state("t").error.traceback.count("  File ") == 1
