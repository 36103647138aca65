"""Opening files."""

import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from eventgraph import CorruptLog, Engine, InvalidArgument, Log, StorageError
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


def crashed_copy(db, script):
    """The files as a crash would leave them, in the middle of a transaction that has spilled."""
    source = db.parent / "source" / db.name
    source.parent.mkdir()
    with closing(sqlite3.connect(source)) as connection:
        connection.executescript(
            f"PRAGMA cache_size = 1; {script}; INSERT INTO t VALUES (zeroblob(99999))"
        )
        for path in source.parent.iterdir():
            shutil.copy(path, db.parent)
    shutil.rmtree(source.parent)


def test_another_programs_unfinished_transaction_is_left_to_it(db):
    crashed_copy(db, "CREATE TABLE t (a); BEGIN")
    before = contents(db.parent)
    with pytest.raises(CorruptLog, match="not an eventgraph log"):
        Log(db)
    assert contents(db.parent) == before
    assert "runs.db-journal" in before


@pytest.mark.parametrize("readonly", [True, False])
def test_a_log_whose_creation_was_cut_short_opens(readonly, db):
    crashed_copy(db, "BEGIN; CREATE TABLE t (a)")
    with Log(db, readonly=readonly) as log:
        assert log.threads() == []


def test_a_log_with_two_names_is_not_written_to(db):
    Log(db).close()
    db.with_name("twin.db").hardlink_to(db)
    with pytest.raises(StorageError, match="hard link"):
        Log(db)
    Log(db, readonly=True).close()


@pytest.mark.parametrize("side", ["", "-wal"])
def test_no_run_begins_on_a_log_that_was_deleted_while_open(side, db):
    with Engine(GRAPH, db) as engine:
        Path(f"{db}{side}").unlink()
        with pytest.raises(StorageError, match="moved or deleted"):
            engine.run()


@pytest.mark.parametrize(
    "name", ["a b'\"c.db", "名前?mode=ro#%41.db", "file:x", "\udcff.db"], ids=ascii
)
def test_a_path_means_just_what_it_says(name, tmp_path):
    with Engine(GRAPH, tmp_path / name, durability="normal") as engine:
        engine.run(thread="t")
    with Log(tmp_path / name, readonly=True) as log:
        assert log.state("t").interrupts
    assert list(contents(tmp_path)) == [name]


def test_the_longest_path_works_and_a_longer_one_says_why(tmp_path):
    folder = tmp_path.resolve() / ("f" * 200) / ("g" * 150)
    folder.mkdir(parents=True)
    longest = folder / ("h" * (503 - len(bytes(folder))))
    with Engine(GRAPH, longest, durability="normal") as engine:
        assert engine.run().interrupted
    with pytest.raises(InvalidArgument, match="SQLite allows 504"):
        Log(f"{longest}h")


def test_a_log_in_a_read_only_place_can_be_read_and_says_why_it_cannot_be_written():
    code = """if True:
        import os, sys, eventgraph
        eventgraph.Log(":memory:").threads()  # Another user may be unable to import.
        if os.getuid() == 0:
            os.setuid(65534)
        print(eventgraph.Log(sys.argv[1], readonly=True).state("t").status)
        try:
            eventgraph.Log(sys.argv[1])
        except eventgraph.StorageError as error:
            print(error)
    """
    with tempfile.TemporaryDirectory() as folder:  # Another user cannot reach `tmp_path`.
        db = Path(folder, "runs.db")
        with Engine(GRAPH, db, durability="normal") as engine:
            engine.run(thread="t")
        db.chmod(0o444)
        db.parent.chmod(0o555)
        status, error = subprocess.check_output([sys.executable, "-c", code, db]).splitlines()
    assert status == b"interrupted"
    assert b"Check the permissions" in error


@pytest.mark.parametrize("text", ["\udcff", "\0", "%", "'"], ids=ascii)
def test_any_text_may_be_searched_for_in_the_thread_list(text):
    with Engine(GRAPH, ":memory:") as engine:
        engine.run(thread="t")
        for name in ("name_contains", "graph", "forked_from"):
            assert engine.log.threads(**{name: text}) == []


def test_a_log_that_is_moved_while_open_keeps_its_threads(db):
    with Engine(GRAPH, db) as engine:
        engine.run(thread="t")
        moved = db.rename(db.with_name("moved.db"))
    with Log(moved) as log:
        assert log.state("t").status == "interrupted"


@pytest.mark.parametrize(
    "call",
    [
        lambda engine: engine.submit(),
        lambda engine: engine.fork("t"),
        lambda engine: engine.update_state("t", {"x": 1}),
        lambda engine: engine.log.answer("t", {engine.state("t").interrupts[0].id: 1}),
    ],
)
def test_nothing_is_acknowledged_by_a_deleted_log(call, db):
    with Engine(GRAPH, db) as engine:
        engine.run(thread="t")
        db.unlink()
        with pytest.raises(StorageError, match="moved or deleted"):
            call(engine)


def test_a_run_whose_log_is_deleted_under_it_does_not_succeed(db):
    graph = chain(a=lambda state: db.unlink())
    with Engine(graph, db) as engine, pytest.raises(StorageError, match="moved or deleted"):
        engine.run()


@pytest.mark.parametrize("name", ["meeting 10:30@home.db", "2030-01-31T10:30@home.db"])
def test_a_time_in_a_file_name_is_no_password(name, tmp_path):
    Log(tmp_path / name).close()
    assert (tmp_path / name).exists()
