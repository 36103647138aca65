"""Verifying, rebuilding, copying and pruning a log."""

from datetime import UTC, datetime

import pytest

import eventgraph as eg
from eventgraph import Log
from eventgraph.core.events import Extension
from eventgraph.debug.searching import search
from eventgraph.debug.upkeep import backup, prune, rebuild, verify
from eventgraph.log.access import journals_of
from tests.debug.upkeep_support import asking, counter, everything, run
from tests.engines import chain
from tests.stores import sql


@pytest.fixture
def log(db, snapshot_pace):
    snapshot_pace(1)
    with Log(db, durability="normal") as opened:
        run(counter(20), opened, "done")
        opened.fork("done", at=2, to="fork")
        run(asking(), opened, "asks", {"x": "this"})
        yield opened


def caches(db):
    return [sql(db, f"SELECT * FROM {table} ORDER BY 1, 2") for table in ("summaries", "snapshots")]


def test_a_sound_log_verifies_with_progress(log):
    reports = []
    found = verify(log, progress=lambda *report: reports.append(report))
    own = len(log.events("done")) + len(log.events("asks")) + 1
    assert (found.ok, found.threads, found.events) == (True, 3, own)
    assert reports == sorted(reports)
    assert reports[-1] == (own, own)


def test_a_running_thread_verifies_rebuilds_and_is_copied(log, tmp_path):
    def look_after(state):
        backup(log, tmp_path / "copy.db")
        return {"x": [verify(log).ok, rebuild(log), verify(log).ok, log.threads()[0].status.value]}

    result = run(chain(a=lambda state: None, b=look_after), log, "live")
    assert result.values["x"] == [True, [], True, "running"]
    assert [path.name for path in tmp_path.glob("copy*")] == ["copy.db"]
    with Log(tmp_path / "copy.db") as copy:
        assert (copy.state("live").status, copy.state("live").step) == ("crashed", 1)
        assert copy.events("fork") == log.events("fork")
        assert verify(copy).ok
    assert sql(tmp_path / "copy.db", "SELECT count(*) > 9 FROM events") == [(1,)]


@pytest.mark.parametrize(
    "harm",
    [
        "UPDATE commits SET events = replace(events, 'note 4', 'note 0')",
        "UPDATE commits SET time_us = 0 WHERE step = 5",
        "DELETE FROM commits WHERE step = 5",
        "DELETE FROM commits WHERE step >= 5",
    ],
)
def test_the_first_bad_event_is_named_and_rebuild_does_not_hide_it(log, db, harm):
    ((position,),) = sql(db, "SELECT position FROM commits WHERE step = 5")
    sql(db, harm)
    (problem,) = verify(log).problems
    assert (problem.thread, problem.position, problem.in_cache) == ("done", position, False)
    assert rebuild(log) == verify(log).problems == [problem]


@pytest.mark.parametrize(
    "harm",
    [
        "UPDATE summaries SET status = 'failed' WHERE status = 'completed'",
        "UPDATE summaries SET interrupts = replace(interrupts, 'this', 'that')",
        "UPDATE summaries SET position = 1 WHERE status = 'completed'",
        "UPDATE summaries SET time_us = 'never' WHERE status = 'completed'",
        "UPDATE snapshots SET state = replace(state, 'note 0', 'note 7')",
        "UPDATE snapshots SET position = position + 1",
    ],
)
def test_a_wrong_cache_is_reported_and_rebuilt(log, db, harm):
    before = caches(db)
    sql(db, harm)
    assert {problem.in_cache for problem in verify(log).problems} == {True}
    assert rebuild(log) == []
    assert caches(db) == before


def test_missing_caches_are_no_fault_and_are_rebuilt(log, db):
    before = caches(db)
    search(log, "note")
    sql(db, "DELETE FROM summaries; DELETE FROM snapshots")
    assert verify(log).ok
    rebuild(log)
    assert caches(db) == before
    assert list(db.parent.glob("*-search")) == []


def test_a_damaged_page_is_a_problem_and_no_crash(db):
    run(counter(200), db, "t")
    data = bytearray(db.read_bytes())
    data[-8192:] = bytes(8192)
    db.write_bytes(data)
    with Log(db, readonly=True) as log:
        assert not verify(log).ok


def test_a_thread_that_is_deleted_meanwhile_is_no_problem(log):
    run(counter(600), log, "long")

    def meanwhile(done, total):
        if done > total / 5 and log.threads(name_contains="long"):
            log.delete("long")

    assert verify(log, progress=meanwhile).ok


def test_prune_deletes_by_age_and_status_keeps_forks_and_shrinks_the_file(log, db):
    run(counter(50, "long" * 999), log, "large")
    cutoff = datetime.now(UTC)
    run(counter(1), log, "recent")
    before = everything(log)
    planned = prune(log, before=cutoff, dry_run=True)
    assert everything(log) == before

    done = prune(log, before=cutoff)

    assert [t.thread for t in done.threads] == [t.thread for t in planned.threads]
    assert everything(log) == {name: before[name] for name in ("fork", "asks", "recent")}
    assert db.stat().st_size == done.bytes_after < done.bytes_before / 2
    assert verify(log).ok
    assert prune(log, before=cutoff, statuses=["interrupted"]).threads[0].thread == "asks"


def test_prune_never_takes_a_running_thread(log):
    def node(state):
        with pytest.raises(eg.InvalidArgument, match="running"):
            prune(log, before=datetime.now(UTC), statuses=["running"])
        prune(log, before=datetime.now(UTC), statuses=["crashed", "completed"])

    assert run(chain(a=node), log, "live").status == "completed"
    with pytest.raises(eg.InvalidArgument, match="Did you mean 'failed'"):
        prune(log, before=datetime.now(UTC), statuses=["faild"])


def test_a_reader_can_copy_but_not_change(log, db, tmp_path):
    with Log(db, readonly=True) as reader:
        backup(reader, tmp_path / "copy.db")
        for change in (rebuild, lambda log: prune(log, before=datetime.now(UTC))):
            with pytest.raises(eg.StorageError, match="read-only"):
                change(reader)


def test_verify_finds_a_malformed_value_under_a_sound_hash(db):
    with Log(db, durability="normal") as log:
        run(counter(1), log, "t")
        journal = journals_of(log).open("t")
        journal.record(Extension("audit", {"$": "bytes", "v": "!!"}))
        journal.flush()
        (problem,) = verify(log).problems
    assert problem.position == journal.thread.position
    assert "a value there is malformed" in problem.message
