"""A commit that waits for the disk keeps no other coroutine from running."""

import asyncio
import threading

import pytest

from eventgraph import AsyncEngine, Log
from tests.engines import chain, parallel
from tests.stores import store_of


class Disk:
    """Holds each commit that contains `mark` until a coroutine has seen it wait."""

    def __init__(self, log, mark):
        self._store, self._mark = store_of(log), mark
        self._append, self._store.append = self._store.append, self.append
        self._waiting, self._seen = threading.Event(), threading.Event()

    def append(self, batch):
        if any(self._mark in each.commit.events for each in batch):
            self._waiting.set()
            assert self._seen.wait(30), "the commit blocks the event loop"
        return self._append(batch)

    async def see_it_wait(self):
        while not self._waiting.is_set():
            await asyncio.sleep(0.001)
        self._seen.set()


async def act(_state, ctx):
    await ctx.aeffect("act", asyncio.sleep, 0)


@pytest.fixture
def log(db):
    with Log(db) as log:
        yield log


@pytest.mark.parametrize("mark", [b"claimed", b"effect_started", b"effect_completed", b"released"])
def test_the_callers_loop_goes_on(mark, log):
    disk = Disk(log, mark)

    async def main():
        async with AsyncEngine(chain(act=act), log) as engine:
            return await asyncio.gather(engine.run(), disk.see_it_wait())

    assert asyncio.run(main())[0].status == "completed"


def test_another_node_goes_on(open_engine, log):
    disk, watching = Disk(log, b"effect_started"), asyncio.Event()

    async def later(state, ctx):
        await watching.wait()
        await act(state, ctx)

    async def watch(_state):
        watching.set()
        await disk.see_it_wait()

    assert open_engine(parallel(later=later, watch=watch), log).run().status == "completed"


def test_a_task_that_the_node_started_goes_on(open_engine, log):
    disk = Disk(log, b"effect_started")

    async def both(state, ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(disk.see_it_wait())
            await act(state, ctx)

    assert open_engine(chain(both=both), log).run().status == "completed"
