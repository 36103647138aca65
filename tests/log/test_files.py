"""Opening files."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from eventgraph import CorruptLog, Engine, Log, StorageError
from tests.engines import chain

GRAPH = chain(a=lambda state, ctx: {"x": ctx.interrupt("?")})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def make_foreign(db):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE threads (id)")


def make_newer(db):
    Log(db).close()
    with closing(sqlite3.connect(db)) as connection:
        connection.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize("readonly", [True, False])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda db: db.write_text("notes"), "not an eventgraph log"),
        (lambda db: db.write_text("x"), "not an eventgraph log"),
        (make_foreign, "not an eventgraph log"),
        (make_newer, "format 99"),
    ],
)
def test_a_foreign_or_newer_file_is_refused_untouched(make, message, readonly, db):
    make(db)
    before = contents(db.parent)
    with pytest.raises(CorruptLog, match=message):
        Log(db, readonly=readonly)
    assert contents(db.parent) == before


def test_a_path_that_cannot_be_a_log_says_why(tmp_path):
    with pytest.raises(StorageError, match="is a folder"):
        Log(tmp_path)
    with pytest.raises(StorageError, match="Create its folder"):
        Log(tmp_path / "no" / "runs.db")
    with pytest.raises(StorageError, match="does not exist"):
        Log(tmp_path / "runs.db", readonly=True)
    assert contents(tmp_path) == {}


def test_a_closed_log_is_one_private_file_that_reading_leaves_alone(db):
    with Engine(GRAPH, db) as engine:
        question = engine.run(thread="t").interrupt_id
    before = contents(db.parent)
    with Log(db, readonly=True) as log:
        assert log.inbox()[0].thread == "t"
        for write in (log.fork, log.delete, lambda thread: log.answer(thread, {question: 1})):
            with pytest.raises(StorageError, match="read-only"):
                write("t")
    assert contents(db.parent) == before
    assert (list(before), db.stat().st_mode & 0o777) == (["runs.db"], 0o600)


def test_an_engine_leaves_open_a_log_that_it_was_given():
    with Log(":memory:") as log:
        with Engine(GRAPH, log) as engine:
            engine.run(thread="t")
        assert log.state("t").status == "interrupted"
    with pytest.raises(StorageError, match="closed"):
        log.state("t")


@pytest.mark.skipif(sys.platform != "linux", reason="needs locks that belong to a descriptor")
def test_a_look_through_the_standard_sqlite3_module_loses_no_later_commit(db):
    def listed_elsewhere():
        code = "import sys, eventgraph; print(len(eventgraph.Log(sys.argv[1]).threads()))"
        return int(subprocess.check_output([sys.executable, "-c", code, db]))

    with Engine(GRAPH, db) as engine:
        engine.run()
        with closing(sqlite3.connect(db)) as connection:
            assert connection.execute("SELECT count(DISTINCT thread) FROM events").fetchone() == (
                1,
            )
        assert listed_elsewhere() == 1
        engine.run()
        assert listed_elsewhere() == 2


def test_a_log_that_is_never_closed_still_ends_as_one_file(db):
    code = "import sys, eventgraph; log = eventgraph.Log(sys.argv[1]); log.threads()"
    subprocess.run([sys.executable, "-c", code, db], check=True)
    Log(db).threads()
    assert list(contents(db.parent)) == ["runs.db"]
