"""Upkeep beside readers and writers, and upkeep that is ended by a signal."""

import fcntl
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from itertools import count
from pathlib import Path

import apsw
import pytest

import eventgraph as eg
from eventgraph import Log, debug
from eventgraph.log.sqlite import locks
from eventgraph.log.sqlite.guard import FileGuard
from tests.debug.upkeep_support import asking, counter, run
from tests.engines import chain
from tests.format_1.reading import lay_out
from tests.log.test_large_values import loop, prose
from tests.processes import calling
from tests.stores import sql

SECRET = "sk-live-81xWv47"
UPKEEP = {
    "delete": lambda log: log.delete("long"),
    "redact": lambda log: debug.redact(log, SECRET),
}


@pytest.fixture
def log(location):
    with Log(location, durability="normal") as log:
        run(counter(2, SECRET), log, "short")
        run(counter(260, SECRET), log, "long")  # More commits than are read at once.
        yield log


def midway(action):
    """A `progress` that acts once, when the long thread is being read."""
    pending = [action]
    return lambda done, total: pending and done > total / 5 and pending.pop()()


@pytest.mark.parametrize("upkeep", UPKEEP)
@pytest.mark.parametrize("job", ["verify", "search", "redact", "export"])
@pytest.mark.sampled
def test_a_job_on_the_whole_log_goes_on(log, tmp_path, job, upkeep):
    progress, flat = midway(partial(UPKEEP[upkeep], log)), tmp_path / "flat.db"
    left = {"short"} if upkeep == "delete" else {"short", "long"}
    if job == "verify":
        assert debug.verify(log, progress=progress).problems == []
    elif job == "search":
        assert {
            hit.thread for hit in debug.search(log, " 1", limit=None, progress=progress)
        } >= left
    elif job == "redact":
        debug.redact(log, SECRET, progress=progress)
        assert debug.search(log, SECRET) == []
    else:
        assert {info.thread for info in debug.export_sqlite(log, flat, progress=progress)} == left
        counts = dict(sql(flat, "SELECT thread, count(*) FROM events GROUP BY 1"))
        assert counts == {name: len(log.events(name)) for name in left}


def test_writers_get_turns_during_a_prune_and_save_their_threads(location, monkeypatch):
    with Log(location, durability="normal") as log, Log(location, durability="normal") as other:
        for name in "abcd":
            run(counter(1), log, name)
        seen = []

        def write_in_the_pause(_seconds):
            if len(seen) < 2:
                seen.append([info.thread for info in other.threads()])
                run(counter(1), other, "d")

        monkeypatch.setattr("eventgraph.log.upkeep.EDIT_S", 0)
        monkeypatch.setattr("eventgraph.log.upkeep.sleep", write_in_the_pause)
        pruned = debug.prune(log, before=datetime.now(UTC))
        assert seen == [["d", "c", "b"], ["d", "c"]]
        assert [info.thread for info in pruned.threads] == ["c", "b", "a"]
        assert [info.thread for info in log.threads()] == ["d"]


def rows_left(location):
    tables = "threads", "commits", "large_values", "holders", "snapshots"
    return [sql(location, f"SELECT count(*) FROM {table}")[0][0] for table in tables]


@pytest.fixture
def in_pauses(monkeypatch):
    """Makes edits drop little, and calls the functions in this list between them."""
    actions = []
    monkeypatch.setattr("eventgraph.log.sql.DROPPED_BYTES_MAX", 40_000)
    monkeypatch.setattr("eventgraph.log.upkeep.sleep", lambda _: [act() for act in actions])
    return actions


def test_a_huge_thread_goes_in_many_edits_with_a_sound_log_between(location, in_pauses):
    with eg.Engine(loop(30, lambda x, n: prose(9000, n)), location, durability="normal") as engine:
        log, seen = engine.log, []
        engine.run(thread="t")
        engine.fork("t", at=20, to="fork")
        in_pauses.append(lambda: seen.append((len(log.threads()), debug.verify(log).ok)))
        log.delete("t")
        assert (log.state("fork").values["x"], rows_left(location)[2]) == (prose(9000, 19), 20)
        log.delete("fork")
    assert (set(seen), len(seen) > 4) == ({(1, True), (0, True)}, True)
    assert rows_left(location) == [0] * 5


def test_the_next_prune_finishes_a_deletion_that_was_interrupted(location, in_pauses):
    def interrupt():
        raise KeyboardInterrupt

    with Log(location, durability="normal") as log:
        run(counter(60), log, "t")
        in_pauses.append(interrupt)
        with pytest.raises(KeyboardInterrupt):
            log.delete("t")
        in_pauses.clear()
        assert (log.threads(), rows_left(location)[0]) == ([], 1)
        assert debug.prune(log, before=datetime.now(UTC)).threads == []
    assert rows_left(location) == [0] * 5


def test_a_writer_outwaits_the_rewrite_of_a_log_of_format_1(db, monkeypatch):
    monkeypatch.setattr("eventgraph.log.sqlite.upkeep.BRIEF_REWRITE_BYTES_MAX", 0)
    has_waited, waits, writes = threading.Event(), count(), []

    def give_up_at_the_second_try(tries):
        if next(waits) == 5:
            has_waited.set()
        return tries < 2 or has_waited.is_set()

    def hold_up_the_rewrite(connection):
        def trace(_cursor, statement, _bindings):
            if statement.strip() == "VACUUM;":
                monkeypatch.setattr(locks, "wait_for_lock", give_up_at_the_second_try)
                writes.append(pool.submit(run, counter(1), other, "new"))
                writes[0].add_done_callback(lambda _: has_waited.set())
                has_waited.wait()
            return True

        connection.exec_trace = trace

    def prune(_state):
        debug.prune(log, before=datetime.now(UTC))

    monkeypatch.setattr(apsw, "connection_hooks", [hold_up_the_rewrite])
    with Log(lay_out(db)) as log, Log(db) as other, ThreadPoolExecutor(1) as pool:
        assert run(chain(prune=prune), log, "live").status == "completed"
        assert writes[0].result().status == "completed"
    assert sql(db, "SELECT * FROM needs_vacuum") == []


def test_without_marks_a_large_log_of_format_1_is_not_rewritten_under_a_run(db, monkeypatch):
    monkeypatch.setattr(FileGuard, "is_marked", lambda *_: None)
    monkeypatch.setattr("eventgraph.log.sqlite.upkeep.BRIEF_REWRITE_BYTES_MAX", 0)

    def prune(_state):
        with pytest.raises(eg.StorageError, match=r"deletion is stored.*rewritten once"):
            debug.prune(log, before=datetime.now(UTC))

    with Log(lay_out(db)) as log:
        assert run(chain(prune=prune), log, "live").status == "completed"
        debug.prune(log, before=datetime.now(UTC))
    assert sql(db, "SELECT * FROM needs_vacuum") == []


def write_until_signalled(db, job, number):
    def send(*_):
        os.kill(os.getpid(), number)

    target = Path(db).with_name("out")
    with Log(db, readonly=True) as log:
        if job == "backup":
            os.fsync = send
            debug.backup(log, target)
        elif job == "restore":
            debug.restore(db, target, progress=send)
        elif job == "tables":
            debug.export_sqlite(log, target, progress=send)
        else:
            debug.export_thread(log, "t", target, progress=send)


def others(db):
    return [path.name for path in db.parent.iterdir() if not path.name.startswith(db.name)]


@pytest.mark.parametrize("job", ["backup", "restore", "tables", "export"])
@pytest.mark.sampled
def test_sigterm_leaves_no_copy(db, job):
    run(asking(), db, "t")
    with calling(write_until_signalled, db, job, signal.SIGTERM) as child:
        assert child.wait() == -signal.SIGTERM
    assert others(db) == []


def test_the_next_job_removes_what_sigkill_left_but_no_live_draft(db):
    run(asking(), db, "t")
    with calling(write_until_signalled, db, "export", signal.SIGKILL) as child:
        child.wait()
    assert len(others(db)) == 1
    with Log(db) as log:
        backup = midway(partial(debug.backup, log, db.with_name("copy")))
        debug.export_thread(log, "t", db.with_name("out"), progress=backup)
    assert sorted(others(db)) == ["copy", "out"]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_on_macos_a_backup_and_its_name_are_flushed_from_the_drives_cache(db, monkeypatch):
    flushed, real, copy = [], fcntl.fcntl, db.with_name("copy")

    def as_on_macos(descriptor, command, *rest):
        if command != 51:
            return real(descriptor, command, *rest)
        return flushed.append((os.fstat(descriptor).st_ino, copy.exists()))

    with Log(db) as log:
        monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", as_on_macos)
        debug.backup(log, copy)
    assert flushed == [(copy.stat().st_ino, False), (db.parent.stat().st_ino, True)]
