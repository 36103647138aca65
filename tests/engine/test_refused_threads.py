"""When the system refuses an OS thread, a run goes on or fails, and is recovered afterwards."""

import asyncio
import threading
from contextlib import contextmanager, suppress
from itertools import count
from unittest.mock import patch

import pytest

from eventgraph import Engine, EventgraphError, Log, NodeFailed, RunCancelled, StorageError, Worker
from tests.engines import chain, parallel
from tests.waiting import until


@contextmanager
def allowing(threads):
    """Refuse every OS thread after so many. Gives the list of those that were refused."""
    start, started, refused = threading.Thread.start, count(), []

    def start_or_refuse(thread):
        if next(started) >= threads:
            refused.append(thread)
            raise RuntimeError("can't start new thread")
        start(thread)

    with patch.object(threading.Thread, "start", start_or_refuse):
        yield refused


def reports(state, ctx):
    ctx.progress("working")
    return {"log": 1}


async def awaits(state, ctx):
    return {"log": await ctx.aeffect("count", lambda: 1, repeatable=True)}


MIXED = parallel(a=reports, b=awaits, c=reports, d=awaits)


@pytest.mark.parametrize("threads", range(5))
def test_a_refused_os_thread_never_hangs_a_run(threads, open_engine):
    engine = open_engine(MIXED)
    with allowing(threads):
        try:
            engine.run(thread="t")
        except EventgraphError as error:
            assert "refused another OS thread" in str(error)  # noqa: PT017
    assert engine.ensure(thread="t").values["log"] == [1] * 4


def test_nodes_that_wait_for_each_other_are_not_left_in_a_queue(open_engine):
    def meet(state):
        # The poller for mail may be refused first, and that fails no node.
        until(lambda: allowed.is_set() or any(each.name == "eventgraph-pool" for each in refused))

    allowed = threading.Event()
    engine = open_engine(parallel(**dict.fromkeys("abcdef", meet)))
    with allowing(2) as refused, pytest.raises(NodeFailed, match="max_concurrency"):
        engine.run(thread="t")
    allowed.set()
    assert engine.recover("t").status == "completed"


def test_an_engine_closes_without_a_further_thread(open_engine, db):
    engine = open_engine(MIXED)
    with allowing(0):
        engine.close()
    assert [path.name for path in db.parent.iterdir()] == [db.name]


def test_progress_needs_no_thread(db):
    with Engine(chain(a=reports), db) as engine, allowing(0) as refused:
        assert engine.run().status == "completed"
    assert refused


def test_a_run_that_had_no_thread_to_look_for_mail_with_tries_again(db):
    async def forever(state):
        await asyncio.Event().wait()

    def cancel():
        until(lambda: refused)
        patched.stop()
        with Log(db) as log:
            log.cancel("t")

    def refuse(thread, start=threading.Thread.start):
        if thread.name != "eventgraph-mail":
            return start(thread)
        refused.append(thread)
        raise RuntimeError("can't start new thread")

    engine, refused = Engine(chain(forever=forever), db), []
    (patched := patch.object(threading.Thread, "start", refuse)).start()
    (cancelling := threading.Thread(target=cancel)).start()
    with engine, pytest.raises(RunCancelled):
        engine.run(thread="t")
    cancelling.join()


@pytest.mark.parametrize("threads", range(4))
def test_a_worker_leaves_what_it_has_no_thread_for(threads, db):
    with Engine(chain(a=lambda state: None), db, durability="normal") as engine:
        for _ in range(4):
            engine.submit()
        worker = Worker(engine)
        with allowing(threads), suppress(EventgraphError):
            worker.run(drain=True)
        assert not engine.log.threads(status="failed")
        worker.run(drain=True)
        assert {info.status for info in engine.log.threads()} == {"completed"}


def test_a_drain_with_no_thread_at_all_says_so(db):
    with Engine(MIXED, db) as engine:
        engine.submit()
        with allowing(0), pytest.raises(EventgraphError, match="refused another OS thread"):
            Worker(engine).run(drain=True)


def test_a_log_on_postgres_says_so_and_listens_once_it_can(url):
    with allowing(0), pytest.raises(StorageError, match="another OS thread"):
        Log(url)
    with Log(url) as log, Engine(MIXED, url) as other:
        with allowing(0), pytest.raises(StorageError, match="another OS thread"):
            next(log.changes(timeout=60))
        assert next(changes := log.changes(timeout=60))
        other.submit()
        assert next(changes)
