"""Finding the running task without a `ctx`, and telling a lost OS thread from an unrelated one."""

import asyncio
import logging
import queue
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

import anyio
import pytest

from eventgraph import Engine, InvalidArgument, NodeFailed, current_context, step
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

    async def handler():
        return _outcome() or await anyio.to_thread.run_sync(_outcome)

    with Engine(chain(a=node), ":memory:") as engine, ThreadPoolExecutor(2) as pool:
        pool.submit(engine.run)
        try:
            begun.wait()
            outcomes = [
                _outcome(),
                _on_new_thread(),
                asyncio.run(asyncio.to_thread(_outcome)),
                _on_new_thread(lambda: asyncio.run(handler())),
                pool.submit(application, {}, None).result(),
            ]
        finally:
            released.set()
    assert outcomes == [None] * 5


def test_a_remote_node_has_no_context_to_find(open_engine):
    with pytest.raises(NodeFailed, match="is remote"):
        open_engine(chain(a=(lambda state: current_context(), {"remote": True}))).run()


class Consumer:
    def __init__(self, jobs):
        self.jobs = jobs

    def from_an_attribute(self):
        self.jobs.get()()

    def from_a_variable(self):
        jobs = self.jobs
        self._do(jobs.get())

    def by_a_method(self):
        take = self.jobs.get
        take()()

    def _do(self, job):
        job()


@pytest.mark.parametrize("kind", [queue.Queue, queue.LifoQueue, queue.SimpleQueue])
@pytest.mark.parametrize("take", ["from_an_attribute", "from_a_variable", "by_a_method"])
def test_a_step_that_is_queued_to_an_older_thread_is_refused_before_it_acts(kind, take):
    paid, done = [], Future()
    pay = step(lambda: paid.append(1))
    threading.Thread(target=getattr(consumer := Consumer(kind()), take)).start()

    def job():
        try:
            done.set_result(pay())
        except InvalidArgument as error:
            done.set_exception(error)

    graph = chain(a=lambda state: consumer.jobs.put(job) or done.result())
    with Engine(graph, ":memory:") as engine, pytest.raises(NodeFailed, match="copy_context"):
        engine.run()
    assert not paid


def call_beside_a_task():
    begun, done = threading.Event(), queue.SimpleQueue()
    assert current_context() is None

    def unrelated():
        begun.wait()
        done.put([current_context(), current_context()])

    def node(state):
        begun.set()
        assert done.get() == [None, None]

    threading.Thread(target=unrelated).start()
    logging.basicConfig(stream=sys.stdout)
    with Engine(chain(a=node), ":memory:") as engine:
        engine.run()
    print("completed")


def test_an_older_thread_that_takes_from_no_queue_has_no_task_and_is_told_once(spawn):
    said = spawn(call_beside_a_task).stdout.read()
    assert (said.count("is not logged"), said.endswith("completed\n")) == (1, True)
