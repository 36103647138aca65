"""After `delete` and `prune`, no file of the log has the thread's bytes."""

import random
import re
import subprocess
import sys
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import apsw
import pytest

import eventgraph as eg
from eventgraph import Engine, Log, debug
from eventgraph.agents import TypedAgent, create_react_graph
from eventgraph.log.locations import is_url
from eventgraph.models import ScriptedProvider, ToolCall
from tests.cli.shell import Shell
from tests.debug.upkeep_support import asking, counter, everything, run
from tests.format_1.program import refund
from tests.format_1.reading import lay_out
from tests.stores import snapshot_with_every_commit, sql, store_of
from tests.waiting import until

SECRET = "zq81xwv47"
READ_FILES = """if True:
    import pathlib, sys
    for path in pathlib.Path(sys.argv[1]).parent.glob("runs.db*"):
        sys.stdout.buffer.write(path.read_bytes())
"""


def stored(location):
    """All bytes of a log's files, or all rows of its tables on a server."""
    if is_url(str(location)):
        tables = "threads", "commits", "summaries", "snapshots", "offered_answers"
        return repr([sql(location, f"TABLE {table}") for table in tables]).encode()
    # From another process, since closing a file drops this one's locks on it.
    return subprocess.check_output([sys.executable, "-c", READ_FILES, location])


def delete(log, thread):
    log.delete(thread)


def prune(log, thread):
    debug.prune(log, before=datetime.now(UTC), statuses=[log.state(thread).status])


@contextmanager
def reading(db):
    with closing(apsw.Connection(str(db))) as connection:
        connection.execute("BEGIN; SELECT count(*) FROM commits").fetchall()
        yield


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("eventgraph.log.sqlite.upkeep.READERS_WAIT_S", 0)


@pytest.mark.parametrize("remove", [delete, prune])
@pytest.mark.sampled
def test_its_name_values_and_caches_are_gone_while_the_log_is_open(remove, location, open_engine):
    engine = open_engine(asking(), location)
    with snapshot_with_every_commit():
        run(counter(2), engine.log, "other")
        engine.run({"x": f"{SECRET} " * 3000}, thread=f"of {SECRET}")
    store_of(engine.log).offer(2, "token", SECRET.encode())
    with Log(location, readonly=True) as reader:
        assert list(debug.search(reader, SECRET))
        assert SECRET.encode() in stored(location)
        remove(engine.log, f"of {SECRET}")
        left = stored(location)
        assert [part for part in (b"zq8", b"1xw", b"v47") if part in left] == []
        assert [hit.thread for hit in debug.search(reader, "note 1")] == ["other"]
    assert debug.verify(engine.log).ok


def test_no_page_keeps_a_copy_of_a_row_that_was_moved(db):
    """Threads that grow side by side split each other's pages."""
    rng = random.Random(0)
    with Engine(counter(0), db, durability="normal") as engine:
        names = [f"<{n:03}>".ljust(rng.randrange(120), "-") for n in rng.sample(range(600), 600)]
        for name in names:
            engine.run(thread=name)
        for name in rng.choices(names, k=1500):
            engine.update_state(name, {"log": name[:5] * rng.randrange(40)})
        for name in (gone := rng.sample(names, 400)):
            engine.log.delete(name)
        found = {name.decode() for name in re.findall(rb"<\d{3}>", stored(db))}
    assert found == {name[:5] for name in set(names) - set(gone)}


def test_what_an_earlier_release_left_in_free_space_goes_with_the_first_deletion(db):
    lay_out(db)
    sql(db, "CREATE TABLE moved AS SELECT * FROM commits; DROP TABLE moved")
    with Log(db) as log:
        assert b" Knock." in stored(db)
        log.delete("renamed")
        assert b" Knock." not in stored(db)
    assert sql(db, "SELECT * FROM needs_vacuum") == []


@pytest.mark.parametrize("remove", [delete, prune])
@pytest.mark.usefixtures("impatient")
def test_bytes_that_a_reader_holds_back_go_when_it_ends(remove, db):
    with Log(db) as log:
        run(asking(), log, "t", {"x": SECRET})
        with reading(db):
            with pytest.raises(eg.StorageError, match=r"deletion is stored.*is reading"):
                remove(log, "t")
            assert run(counter(1), log, "other").status == "completed"
            assert SECRET.encode() in stored(db)
        until(lambda: SECRET.encode() not in stored(db))


def test_the_command_says_so_and_the_next_writer_erases_them(db):
    with Log(db) as idle:
        run(asking(), idle, "t", {"x": SECRET})
        with reading(db):
            done = Shell(db.parent)("delete", "t", "--yes", "--db", db.name, exits=1)
        assert "still in the file" in done.stderr
        assert SECRET.encode() in stored(db)
        Log(db).close()
        assert SECRET.encode() not in stored(db)


def test_a_failure_to_erase_says_that_the_thread_is_deleted(db, monkeypatch):
    def fail(*_):
        raise apsw.FullError

    run(asking(), db, "t")
    with Log(db) as log:
        monkeypatch.setattr("eventgraph.log.sqlite.upkeep.empty_wal", fail)
        with pytest.raises(eg.StorageError, match=r"deletion is stored.*disk is full"):
            log.delete("t")
        assert log.threads() == []


def test_only_the_history_of_a_fork_stays_and_only_until_the_fork_goes(location):
    with Log(location, durability="normal") as log:
        run(asking(), log, "original", {"x": "shared words"})
        log.fork("original", to="early")
        with Engine(asking(), log) as engine:
            engine.resume("original", "later words")
            log.fork("original", to="late")
            engine.run({"x": SECRET}, thread="original")
        words = [b"shared words", b"original", b"later words", SECRET.encode()]
        for thread, kept in (("original", 3), ("late", 2), ("early", 0)):
            log.delete(thread)
            assert [word for word in words if word in stored(location)] == words[:kept]
            assert debug.verify(log).ok


@pytest.mark.parametrize("remove", [delete, prune])
def test_what_a_child_did_after_the_fork_point_goes(remove, location):
    def agent(*script):
        clerk = TypedAgent("clerk", "Refunds orders.", tools=[refund])
        return create_react_graph(ScriptedProvider(script), subagents=[clerk])

    task = ToolCall("task", {"subagent_type": "clerk", "description": "Refund order 7."})
    with Log(location, durability="normal") as log:
        script = task, ToolCall("refund", {"order": 7}), SECRET, "Done."
        with Engine(agent(*script), log) as engine:
            engine.run({"messages": "Refund it."}, thread="t")
            log.fork("t", to="fork", effects={"tool:refund": "live"})
            engine.resume("t", True)
        before = {k: v for k, v in everything(log).items() if k.startswith("fork")}
        remove(log, "t")
        assert SECRET.encode() not in stored(location)
        assert (everything(log), debug.verify(log).ok) == (before, True)
        with Engine(agent("Refunded.", "Over."), log) as engine:
            assert engine.resume("fork", True).output["final_response"] == "Over."
        log.delete("fork")
    assert sql(location, "SELECT * FROM threads") == []
