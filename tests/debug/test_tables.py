"""Runs as flat tables."""

import json

import pytest

import eventgraph as eg
from eventgraph.debug.tables import export_sqlite
from tests.debug.upkeep_support import agent_log, run
from tests.engines import chain
from tests.stores import sql


@pytest.fixture
def log(db):
    with agent_log(db) as opened:
        yield opened


def test_tables_are_flat_and_searchable(log, tmp_path):
    export_sqlite(log, flat := tmp_path / "flat.db")
    assert sql(flat, "SELECT thread, status, graph FROM threads") == [
        ("agent", "completed", "react")
    ]
    assert sql(flat, "SELECT count(*) FROM events") == [(len(log.events("agent")),)]
    calls = "SELECT model, input_tokens, stop_reason, reply FROM model_calls"
    assert sql(flat, calls)[1] == ("scripted", 10, "end", "It is three.")
    matches = "SELECT type FROM events WHERE rowid IN (SELECT rowid FROM events_fts('private'))"
    assert ("write",) in sql(flat, matches)


def test_text_stays_text_and_the_log_keeps_its_wal(log, db, tmp_path):
    value = ["007", "'); DROP TABLE events; --", "a\0b\ud800", 2**80, {"a": 1, "A": 2}]
    run(chain(a=lambda state: None), log, "007", {"x": value})
    export_sqlite(log, flat := tmp_path / "flat.db", ["007", "007"])
    assert sql(flat, "SELECT thread FROM threads") == [("007",)]
    ((stored,),) = sql(flat, "SELECT value FROM channels WHERE channel = 'x'")
    assert json.loads(stored)[:2] == value[:2]
    assert r"a\x00b\ud800" in sql(flat, "SELECT text FROM events WHERE channel = 'x'")[0][0]
    assert db.with_name(f"{db.name}-wal").exists()
    with pytest.raises(eg.UnknownThread):
        export_sqlite(log, tmp_path / "other.db", "00")
