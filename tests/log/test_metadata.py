"""A thread's metadata, and the index by which it is found."""

import threading
from contextlib import closing
from uuid import uuid4

import apsw
import pytest

import eventgraph as eg
from eventgraph import Engine, Log, Worker, debug
from eventgraph.debug.browsing.threads import PageStart, ThreadFilter, thread_page
from eventgraph.log.metadata import KEYS_MAX, VALUE_BYTES_MAX
from tests.engines import chain
from tests.waiting import until

ADA = {"owner": "ada"}


def asking(state, ctx):
    return {"x": state["x"] and ctx.interrupt("?")}


def names(infos):
    return [info.thread for info in infos]


@pytest.fixture
def engine(location):
    with Engine(chain(a=asking), location, durability="normal") as engine:
        yield engine


def test_it_is_set_with_a_run_before_one_and_after_one(any_engine):
    engine = any_engine(chain(a=asking))
    assert engine.set_metadata("t", ADA | {"$": {"$": [1.5]}}).metadata["$"] == {"$": [1.5]}
    assert engine.log.history("t") == []
    engine.ensure({"x": 0}, thread="t", metadata={"n": 1})
    engine.submit(thread="t", metadata={"n": 2, "$": None})
    assert engine.state("t").metadata == ADA | {"n": 2}
    engine.submit(thread="t", metadata={"n": 3}, if_busy="enqueue")
    assert engine.log.threads()[0].metadata == ADA | {"n": 3}
    assert engine.log.set_metadata("t", {"owner": None, "n": None}).metadata == {}
    assert engine.log.threads(metadata=ADA) == []
    assert debug.verify(engine.log).ok


def test_it_filters_threads_and_the_inbox_page_by_page(engine):
    for n in range(9):
        engine.run({"x": n % 2}, thread=f"t{n}", metadata={"owner": "ab"[n % 3 == 0], "n": n // 5})
    log = engine.log
    assert names(log.threads(metadata={"owner": "a"})) == ["t8", "t7", "t5", "t4", "t2", "t1"]
    assert names(log.threads(metadata={"owner": "a", "n": 0})) == ["t4", "t2", "t1"]
    assert names(log.inbox(metadata={"owner": "a"})) == ["t1", "t5", "t7"]
    last = log.threads(metadata={"owner": "b"}, limit=1)[0]
    assert names(log.threads(metadata={"owner": "b"}, after=last)) == ["t3", "t0"]
    assert log.threads(metadata={"n": "0"}) == log.threads(metadata={"n": False}) == []
    browsed = ThreadFilter(metadata=(("owner", "b"), ("n", "1")))
    assert names(thread_page(log, browsed, PageStart(), 9).threads) == ["t6"]
    assert names(filter(browsed.admits, log.threads())) == ["t6"]
    log.delete("t8")
    assert names(log.threads(metadata={"n": 1, "owner": "a"}, status="interrupted")) == ["t7", "t5"]


def test_a_running_thread_takes_it_from_another_log(location):
    go = threading.Event()
    graph = chain(a=lambda state: {"x": go.wait(60)})
    with Engine(graph, location) as engine, Worker(engine), Log(location) as other:
        engine.submit(thread="t")
        until(lambda: other.threads(status="running"))
        try:
            assert other.set_metadata("t", ADA).status == "running"
            assert names(other.threads(metadata=ADA)) == ["t"]
        finally:
            go.set()
        assert engine.wait("t", timeout=60).values["x"] is True
        assert engine.state("t").metadata == ADA


def test_a_fork_has_its_sources_metadata_of_that_moment(engine):
    engine.run({"x": 0}, thread="t", metadata={"owner": "bob", "old": 1})
    engine.log.set_metadata("t", ADA | {"old": None})
    assert engine.fork("t", at=0, to="fork").metadata == ADA
    engine.log.set_metadata("t", {"owner": "eve"})
    assert names(engine.log.threads(metadata=ADA)) == ["fork"]


def test_it_goes_through_export_backup_replay_search_and_redaction(engine, tmp_path):
    log, wanted = engine.log, {"owner": "secret-name"}
    engine.run({"x": 0}, thread="t", metadata=wanted)
    debug.export_thread(log, "t", tmp_path / "t.jsonl")
    debug.backup(log, tmp_path / "backup.db")
    with Log(tmp_path / "imported.db") as imported, Log(tmp_path / "backup.db") as backup:
        debug.import_thread(imported, tmp_path / "t.jsonl")
        assert names(imported.threads(metadata=wanted)) == ["t"]
        assert names(backup.threads(metadata=wanted)) == ["t"]
    assert debug.replay(engine.graph, log, "t").ok
    assert names(debug.search(log, "secret-name")) == ["t"]
    debug.redact(log, "secret-name")
    assert log.threads(metadata=wanted) == []
    assert names(log.threads(metadata={"owner": "[REDACTED]"})) == ["t"]
    assert debug.verify(log).ok


@pytest.mark.parametrize(
    "damage", ["DELETE FROM labels", "DROP TABLE labels", "DROP TABLE summaries"]
)
def test_the_index_is_only_a_cache(db, damage):
    largest = {"numbers": [0] * (VALUE_BYTES_MAX // 2 - 1)}
    with Engine(chain(a=asking), db) as engine:
        engine.run({"x": 0}, thread="t", metadata=ADA | largest)
    with closing(apsw.Connection(str(db))) as connection:
        connection.execute(damage)
    if damage == "DELETE FROM labels":
        with Log(db) as log:
            assert not debug.verify(log).ok
            debug.rebuild(log)
    for readonly in (True, False):
        with Log(db, readonly=readonly) as log:
            assert [info.metadata for info in log.threads(metadata=ADA)] == [ADA | largest]
            assert log.threads(metadata={"owner": "bob"}) == []


def test_bad_metadata_is_refused_and_nothing_is_stored(db):
    with Engine(chain(a=asking), db) as engine:
        for bad in [
            "ada",
            {1: 1},
            {"": 1},
            {"a=b": 1},
            {"a": uuid4()},
            {"a": float("nan")},
            {"a": {1: 2}},
        ]:
            with pytest.raises(eg.InvalidArgument, match="metadata"):
                engine.run(metadata=bad)
        for bad in [{"a": "x" * VALUE_BYTES_MAX}, {f"k{n}": n for n in range(KEYS_MAX + 1)}]:
            for call in (
                engine.run,
                engine.submit,
                lambda metadata: engine.set_metadata("t", metadata),
            ):
                with pytest.raises(eg.LimitExceeded):
                    call(metadata=bad)
        with pytest.raises(eg.InvalidArgument, match="None"):
            engine.log.threads(metadata={"owner": None})
        assert engine.log.threads() == []
