"""One file among processes: busy writers, forks, another SQLite, and no room."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import apsw
import pytest

from eventgraph import Engine, Log, StorageError
from eventgraph.core.events import Extension, GraphAdopted
from eventgraph.core.topology import Topology
from eventgraph.debug import backup, verify
from eventgraph.log import journal
from eventgraph.log.access import journals_of
from eventgraph.log.sqlite import locks
from tests.log import sharers
from tests.log.sharers import GRAPH
from tests.stores import store_of


@pytest.fixture
def start(spawn, db):
    return lambda program: spawn(program, db)


def names(db):
    with Log(db) as log:
        return {info.thread for info in log.threads()}


def test_the_wal_stays_bounded_among_writers_that_never_pause(start, db):
    writers = [start(sharers.write) for _ in range(4)]
    assert [writer.stdout.readline() for writer in writers] == ["ready\n"] * 4
    for writer in writers:
        print(file=writer.stdin, flush=True)
    assert max(int(writer.stdout.read()) for writer in writers) < locks.WAL_BYTES_KEPT
    assert len(names(db)) == 400


@pytest.mark.skipif(sys.platform != "linux", reason="needs locks that belong to a descriptor")
def test_a_look_through_sqlite3_in_the_middle_of_a_commit_lets_no_writer_in(start, db, monkeypatch):
    with Engine(GRAPH, db) as engine:
        looker = start(sharers.look_within_a_commit)
        assert looker.stdout.readline() == "looked\n"
        with monkeypatch.context() as patch:
            patch.setattr(locks, "BUSY_TIMEOUT_S", 0.01)
            with pytest.raises(StorageError, match="another program has kept it locked"):
                engine.run(thread="t")
        looker.kill()
        assert engine.run(thread="t").status == "completed"


@pytest.mark.skipif(sys.platform != "linux", reason="needs locks that belong to a descriptor")
def test_an_open_transaction_of_sqlite3_stops_a_run_that_it_would_undo(db, monkeypatch):
    monkeypatch.setattr(locks, "BUSY_TIMEOUT_S", 0.01)
    with Engine(GRAPH, db) as engine, closing(sqlite3.connect(db)) as connection:
        connection.executescript("BEGIN; CREATE TABLE notes (text)")
        with pytest.raises(StorageError, match="Other code in this process is writing"):
            engine.run(thread="t")
        connection.commit()
        engine.run(thread="t")
    assert names(db) == {"t"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs locks that belong to a descriptor")
@pytest.mark.parametrize("connect", [sqlite3.connect, apsw.Connection], ids=["sqlite3", "apsw"])
def test_a_connection_that_outlives_the_log_loses_no_later_commit(connect, start, db):
    with Engine(GRAPH, db) as engine:
        engine.run(thread="first")
        connection = connect(str(db))
        assert connection.execute("SELECT count(*) FROM threads").fetchall() == [(1,)]
    copy = db.with_name("copy.db")
    subprocess.run(["cp", db, copy], check=True)
    assert names(copy) == {"first"}
    with Engine(GRAPH, db) as engine:
        engine.run(thread="second")
    elsewhere = "import sys, eventgraph; eventgraph.Log(sys.argv[1]).close()"
    subprocess.run([sys.executable, "-c", elsewhere, db], check=True)
    assert start(sharers.die_after_a_run).wait() == 0
    assert connection.execute("SELECT count(*) FROM threads").fetchall() == [(3,)]
    connection.close()
    with Log(db) as log:
        assert (len(log.threads()), verify(log).ok) == (3, True)
    assert not list(db.parent.glob("*-wal"))


def test_a_forked_child_is_refused_its_parents_log_and_may_open_its_own(start, db):
    assert "was forked" in start(sharers.outlive_the_parents_log).stdout.read()
    assert names(db) == {"parent", "child", "other", "later"}


def test_a_child_forked_in_the_middle_of_a_commit_cannot_open_the_log(start):
    assert "was forked" in start(sharers.fork_within_a_commit).stdout.read()


def test_a_disk_that_takes_no_more_is_reported_and_the_thread_recovers_once_it_does(start):
    error, status = start(sharers.fill_the_disk).stdout.read().splitlines()
    assert "free space, then recover" in error
    assert status == "completed"


def test_a_backup_with_no_room_names_the_copy_and_not_the_log(db, monkeypatch):
    def no_room(_cursor, statement, _bindings):
        if "VACUUM" in statement:
            raise apsw.FullError
        return True

    with Log(db) as log:
        monkeypatch.setattr(apsw, "connection_hooks", [lambda new: new.set_exec_trace(no_room)])
        with pytest.raises(StorageError, match=r"copy\.db' cannot be written: No space"):
            backup(log, db.with_name("copy.db"))


def test_a_commit_over_sqlites_limit_fails_no_other_in_its_transaction(db, monkeypatch):
    def lower_limit(connection):
        connection.limit(apsw.SQLITE_LIMIT_LENGTH, 20_000)

    monkeypatch.setattr(apsw, "connection_hooks", [lower_limit])
    with Log(db) as log:
        journals = journals_of(log)
        digest = journals.topologies.offer(Topology("empty", {}, {}, {}, {}))
        large, small = (journals.open(name, create=True) for name in ("large", "small"))
        for each, size in ((large, 30_000), (small, 3)):
            each.record(GraphAdopted(digest))
            each.record(Extension("note", "x" * size))
            each.seal()
        with pytest.raises(StorageError, match="over SQLite's limit"):
            large.flush()
        small.flush()
    assert names(db) == {"small"}


@pytest.mark.parametrize(("most", "is_taken"), [(2**29, True), (10_000, False)])
def test_a_snapshot_that_is_too_large_is_left_out(most, is_taken, db, monkeypatch):
    monkeypatch.setattr(journal, "SNAPSHOT_BYTES_MAX", most)
    with Engine(GRAPH, db, durability="normal") as engine:
        for _ in range(8):
            engine.run(thread="t")
        assert bool(store_of(engine.log).snapshot(1, 1000, 1000)) == is_taken
        assert engine.log.state("t").step == 8
