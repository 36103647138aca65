"""Finding the running task without a `ctx`, and telling a lost OS thread from an unrelated one."""

import asyncio
import logging
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

from eventgraph import Engine, InvalidArgument, NodeFailed, current_context
from tests.engines import chain, parallel


def _outcome():
    try:
        return current_context()
    except InvalidArgument as error:
        return "lost" if "copy_context" in str(error) else error


def _on_new_thread(function=_outcome):
    outcomes = []
    thread = threading.Thread(target=lambda: outcomes.append(function()))
    thread.start()
    thread.join()
    return outcomes[0]


def test_each_node_finds_its_own_context_and_the_caller_none(open_engine):
    async def branching(state):
        return {"log": (await asyncio.to_thread(current_context)).node}

    graph = parallel(
        a=lambda state, ctx: {"log": current_context() is ctx},
        b=lambda state: {"log": current_context().node},
        c=branching,
        d=lambda state: branching(state),
    )
    assert open_engine(graph).run().values["log"] == [True, "b", "c", "d"]
    assert current_context() is None


def test_threads_and_pools_that_lose_the_context_raise(open_engine):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(_outcome).result() is None  # Its thread is older than the task.

        def node(state):
            carried = pool.submit(copy_context().run, _outcome).result().node
            lost = [
                _on_new_thread(),
                _on_new_thread(_on_new_thread),
                pool.submit(_outcome).result(),
            ]
            return {"log": [carried, *lost]}

        assert open_engine(chain(a=node)).run().values["log"] == ["a", "lost", "lost", "lost"]
        assert pool.submit(_outcome).result() is None


def test_code_that_is_unrelated_to_a_running_task_finds_none():
    assert current_context() is None
    begun, released = threading.Event(), threading.Event()

    def node(state):
        begun.set()
        released.wait()

    def application(environ, start_response):
        return _outcome()

    with Engine(chain(a=node), ":memory:") as engine, ThreadPoolExecutor(2) as pool:
        pool.submit(engine.run)
        try:
            begun.wait()
            outcomes = [
                _outcome(),
                _on_new_thread(),
                asyncio.run(asyncio.to_thread(_outcome)),
                pool.submit(application, {}, None).result(),
            ]
        finally:
            released.set()
    assert outcomes == [None] * 4


def test_a_remote_node_has_no_context_to_find(open_engine):
    with pytest.raises(NodeFailed, match="is remote"):
        open_engine(chain(a=(lambda state: current_context(), {"remote": True}))).run()


def feed_a_thread_that_no_task_started():
    work, done = queue.SimpleQueue(), queue.SimpleQueue()
    assert current_context() is None
    threading.Thread(target=lambda: [done.put(work.get()()) for _ in range(2)]).start()

    def node(state):
        for _ in range(2):
            work.put(current_context)
            assert done.get() is None

    logging.basicConfig(stream=sys.stdout)
    with Engine(chain(a=node), ":memory:") as engine:
        engine.run()


def test_a_thread_that_a_task_may_be_feeding_is_warned_of_once(spawn):
    assert spawn(feed_a_thread_that_no_task_started).stdout.read().count("is not logged") == 1
