"""One runner for each thread, among OS threads and real processes."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import apsw
import pytest

import eventgraph as eg
from eventgraph import Engine, Log
from eventgraph.log.locations import is_url
from tests.engines import chain
from tests.log.runner import ASKS, LONE, WORK, play
from tests.stores import store_of
from tests.waiting import until


@pytest.fixture
def start(spawn, location, marks):
    return lambda role: spawn(play, role, location, marks)


@pytest.fixture
def marks(db):
    return Path(f"{db}.marks")


def wait_for_a_result(log):
    for changed in log.changes(timeout=20):
        assert changed
        if any(entry.event.type == "completed" for entry in log.events("t")):
            return


def end_of(log):
    """A file's lock is free at once. A server takes a moment to see that a connection has ended."""
    if is_url(log.path):
        until(lambda: log.state("t").status != "running")
    return log.state("t").status


@pytest.mark.parametrize(("role", "graph"), [("parallel", WORK), ("lone", LONE)])
@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGKILL, "crashed"), (signal.SIGINT, "cancelled")]
)
@pytest.mark.sampled
def test_a_thread_is_busy_until_its_process_ends_and_then_recovers(
    sent, status, role, graph, start, location, db, marks
):
    process = start(role)
    assert process.stdout.readline() == "holding\n"
    if db.exists():  # Under another name, it is the same log.
        location = db.with_name("link.db")
        location.symlink_to(db)
    with Engine(graph, location) as engine:
        wait_for_a_result(engine.log)
        assert [info.status for info in engine.log.threads(status="running")] == ["running"]
        for call in (engine.recover, engine.resume, engine.abandon, engine.log.delete):
            with pytest.raises(eg.ThreadBusy):
                call("t")
        process.send_signal(sent)
        process.wait(20)
        files = set(db.parent.iterdir())
        assert end_of(engine.log) == engine.log.threads(status=status)[0].status == status
        assert set(db.parent.iterdir()) == files
        assert engine.recover("t", context={"marks": marks}).values["log"] == ["first"]
    assert marks.read_text() == "first\n"
    assert not list(db.parent.glob("*-owner-*"))


def test_a_forked_child_does_not_keep_its_dead_parent_alive(start, location):
    process = start("fork")
    child = int(min(process.stdout.readline(), process.stdout.readline()))
    try:
        process.kill()
        process.wait()
        with Log(location, readonly=True) as log:
            assert end_of(log) == "crashed"
    finally:
        os.kill(child, signal.SIGKILL)


def test_of_two_processes_that_answer_at_once_one_acts(start, location, marks):
    threads = [f"t{n}" for n in range(30)]
    with Engine(ASKS, location, durability="normal") as engine:
        for thread in threads:
            engine.run(thread=thread)
        rivals = [start("answer"), start("answer")]
        for thread in threads:
            for rival in rivals:
                print(thread, file=rival.stdin, flush=True)
            said = {rival.stdout.readline().strip(): rival.pid for rival in rivals}
            assert said.keys() - {"ThreadBusy", "InvalidResume"} == {"completed"}
            assert len(said) == 2
            assert engine.state(thread).values["x"] == said["completed"]
    assert marks.read_text() == "confirm\n" * len(threads)


def test_one_engine_serves_many_os_threads_and_each_thread_once(location):
    runs = []

    def attempt(thread):
        try:
            return engine.ensure(thread=thread).values["log"]
        except eg.ThreadBusy:
            return [1, 2]

    graph = chain(a=lambda s, ctx: runs.append(ctx.thread) or {"log": 1}, b=lambda s: {"log": 2})
    threads = [f"t{n // 4:02}" for n in range(200)]
    with Engine(graph, location, durability="normal") as engine, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(attempt, threads)) == [[1, 2]] * 200
    assert sorted(runs) == threads[::4]


def test_a_run_that_cannot_log_its_end_gives_its_claim_up(db, monkeypatch):
    connections = []
    monkeypatch.setattr(apsw, "connection_hooks", [connections.append])

    def limit_pages(count):
        for connection in connections:
            with suppress(apsw.ConnectionClosedError):
                connection.pragma("max_page_count", count)

    def fill(state, ctx):
        if ctx.context:
            ctx.context()
        return {"x": random.Random(ctx.thread).randbytes(100_000)}

    def fail_another_run():
        """This run holds the same lock all the while."""
        store = store_of(engine.log)
        append = store.append

        def refuse(batch):
            raise eg.StorageError("the disk is full")

        with pytest.raises(eg.StorageError, match="full"):
            engine.run(thread="t", context=lambda: setattr(store, "append", refuse))
        store.append = append
        with Log(db, readonly=True) as other:
            assert [other.state(name).status for name in ("t", "busy")] == ["crashed", "running"]

    with Engine(chain(fill=fill), db) as engine:
        engine.run(thread="busy", context=fail_another_run)
        with pytest.raises(eg.StorageError, match="disk is full"):
            engine.recover("t", context=lambda: limit_pages(1))
        limit_pages(10**6)
        assert engine.recover("t", context=False).status == "completed"
