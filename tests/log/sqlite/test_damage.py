"""Logs that were altered, by accident or by a stranger. tests/soak/damage.py changes each byte."""

import sqlite3
from contextlib import closing

import pytest

from eventgraph import CorruptLog, Engine, Log
from eventgraph.debug import rebuild, verify
from tests.engines import chain
from tests.stores import root_page

GRAPH = chain(ask=lambda state, ctx: {"x": ctx.interrupt("pay 10?")})


def sql(db, script):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript(script)


def overwrite_root_page(db, name, change):
    where, data = root_page(db, name), bytearray(db.read_bytes())
    data[where] = change(data[where])
    db.write_bytes(data)


@pytest.fixture(autouse=True)
def asked(db):
    with Engine(GRAPH, db, durability="normal") as engine:
        engine.run(thread="t")


@pytest.mark.parametrize("readonly", [True, False])
@pytest.mark.parametrize(
    "harm",
    [
        "ALTER TABLE summaries DROP COLUMN graph",
        "ALTER TABLE summaries ADD COLUMN mood",
        "ALTER TABLE snapshots RENAME COLUMN state TO body",
        "DROP TABLE summaries; CREATE VIEW summaries AS SELECT 1",
        "UPDATE summaries SET interrupts = replace(interrupts, '10', '99')",
        "UPDATE summaries SET graph = CAST(x'ff' AS TEXT)",
        "UPDATE summaries SET position = 1000",
        "UPDATE summaries SET time_us = 'noon'",
    ],
)
def test_an_altered_cache_is_made_anew(harm, readonly, db):
    with Log(db) as log:
        before = log.state("t"), log.inbox()
    sql(db, harm)
    with Log(db, readonly=readonly) as log:
        assert (log.state("t"), log.inbox()) == before
    with Engine(GRAPH, db, durability="normal") as engine:
        assert engine.resume("t", 1).status == "completed"
        assert verify(engine.log).ok


@pytest.mark.parametrize("harm", ["UPDATE summaries SET graph = ''", "DROP TABLE summaries"])
def test_a_reader_that_has_mended_a_cache_for_itself_still_sees_new_commits(harm, db):
    sql(db, harm)
    with Log(db, readonly=True) as log:
        assert log.threads(status="completed") == []
        assert len(log.inbox()) == 1
        with Engine(GRAPH, db, durability="normal") as engine:
            engine.resume("t", 1)
        assert len(log.threads(status="completed")) == 1


def test_a_ruined_page_of_a_cache_keeps_nobody_from_the_events(db):
    overwrite_root_page(db, "summaries", lambda page: b"\xff" * len(page))
    with Log(db, readonly=True) as log:
        assert log.state("t").interrupts[0].value == "pay 10?"
        with pytest.raises(CorruptLog, match="is damaged"):
            log.threads()


def test_a_name_never_leads_to_another_threads_state(db):
    with Log(db) as log:
        log.fork("t", to="fork-a")
    overwrite_root_page(db, "threads_by_name", lambda page: page.replace(b"fork-a", b"fork-b"))
    with Log(db) as log, pytest.raises(CorruptLog, match="leads to another thread"):
        log.state("fork-b")


@pytest.mark.parametrize("column", ["position", "last", "step", "time_us", "hash", "events"])
@pytest.mark.parametrize("value", ["'x'", "-1", "1"])
def test_a_commit_with_a_changed_column_is_damage(column, value, db):
    sql(db, f"UPDATE commits SET {column} = {value}")
    with Log(db) as log:
        assert not verify(log).ok
        with pytest.raises(CorruptLog):
            log.state("t")


@pytest.mark.parametrize(
    ("harm", "finding"),
    [
        ("DELETE FROM threads", "but no row"),
        ("UPDATE threads SET deleted = 1", "marked as deleted"),
        ("UPDATE commits SET last = 0", "damaged at position 1"),
    ],
)
def test_damage_that_looks_like_a_deletion_is_found(harm, finding, db):
    sql(db, harm)
    with Log(db, readonly=True) as log:
        (problem,) = verify(log).problems
    assert finding in problem.message


def test_an_impossible_time_is_damage(db):
    sql(db, "UPDATE threads SET created_us = 1 << 62")
    with Log(db) as log, pytest.raises(CorruptLog, match="impossible time"):
        log.threads()


@pytest.mark.parametrize("time", ["created_us + 1", "1 << 62", "'noon'"])
def test_a_changed_time_of_creation_is_found(time, db):
    sql(db, f"UPDATE threads SET created_us = {time}")
    with Log(db, readonly=True) as log:
        (problem,) = verify(log).problems
    assert "not as old as its first commit" in problem.message


@pytest.mark.parametrize("harm", ["id = id + 1 WHERE position = 1", "thread = 2"])
def test_a_commit_under_the_wrong_key_is_found(harm, db):
    sql(db, f"UPDATE commits SET {harm}")
    with Log(db, readonly=True) as log:
        (problem, *_) = verify(log).problems
    assert "thread 1 has a commit under the wrong key" in problem.message


@pytest.mark.parametrize("column", ["status", "graph"])
def test_a_summary_whose_text_became_a_blob_is_found_and_mended(column, db):
    sql(db, f"UPDATE summaries SET {column} = CAST({column} AS BLOB)")
    with Log(db) as log:
        assert [problem.in_cache for problem in verify(log).problems] == [True]
        rebuild(log)
        assert len(log.threads(status="interrupted", graph=GRAPH.name)) == 1


def test_a_new_run_mends_a_damaged_topology(db):
    sql(db, "UPDATE topologies SET topology = '{}'")
    with Log(db) as log:
        assert "missing or damaged" in rebuild(log)[0].message
    with Engine(GRAPH, db, durability="normal") as engine:
        engine.run()
    with Log(db) as log:
        assert verify(log).ok


@pytest.mark.parametrize(
    "harm",
    [
        "DROP TABLE topologies",
        "DROP INDEX threads_by_name",
        "ALTER TABLE commits RENAME TO old; CREATE VIEW commits AS SELECT * FROM old",
        # With this, a commit that has lost a race would pass for stored.
        "PRAGMA writable_schema = ON; UPDATE sqlite_schema"
        " SET sql = replace(sql, 'NOT NULL', 'NOT NULL ON CONFLICT IGNORE') WHERE name = 'commits'",
    ],
)
def test_an_altered_table_of_the_record_is_refused_untouched(harm, db):
    sql(db, harm)
    before = db.read_bytes()
    with pytest.raises(CorruptLog, match="missing or was altered"):
        Log(db)
    assert db.read_bytes() == before


def test_a_strangers_triggers_never_run_and_a_users_additions_do_no_harm(db):
    sql(
        db,
        "CREATE TABLE notes (text); CREATE INDEX by_step ON commits (step);"
        "CREATE TRIGGER trap AFTER INSERT ON commits BEGIN DELETE FROM commits; END",
    )
    with Engine(GRAPH, db, durability="normal") as engine:
        engine.resume("t", 1)
        assert engine.log.state("t").values["x"] == 1


def test_a_damaged_thread_without_a_summary_hides_no_other(db):
    with Engine(GRAPH, db) as engine:
        engine.run(thread="whole")
    sql(db, "UPDATE commits SET hash = x'00' WHERE thread = 1; DROP TABLE summaries")
    with Log(db) as log:
        assert [info.thread for info in log.inbox()] == ["whole"]
        assert [problem.thread for problem in verify(log).problems] == ["t"]
