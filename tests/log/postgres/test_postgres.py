"""What only a log on a server must do. The rest of this folder runs on both stores."""

import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest

import eventgraph as eg
from eventgraph import Engine, Log, debug
from eventgraph.log.locations import shown
from tests.debug.upkeep_support import asking, counter, everything, run
from tests.engines import chain
from tests.postgres import Replica, Server
from tests.stores import sql, store_of
from tests.waiting import until

VALUE = ["Straße \0 😀", b"\0\xff", 1e22, {"b": 1, "a": 2}, 2**80, "\ud800", "\\u0000"]


def told(error):
    """All that a traceback of it could print."""
    return "".join(traceback.format_exception(error)) + repr(vars(error))


def test_values_come_back_exactly_and_plain_sql_reads_their_events(url):
    run(asking(), url, "t", {"x": VALUE})
    with Log(url, readonly=True) as log:
        assert repr(log.state("t").values["x"]) == repr(VALUE)
        kinds = [(entry.event.type,) for entry in log.events("t")]
    assert sql(url, "SELECT type FROM events ORDER BY position") == kinds


@pytest.mark.parametrize("rival_comes", [False, True])
def test_a_runner_that_lost_its_connection_stores_nothing_more(rival_comes, postgres_server, url):
    def lose_it(state, ctx):
        if ctx.context == "first":
            postgres_server.disconnect()
            with Engine(graph, url) as rival:
                assert rival.state("t").status == "crashed"
                if rival_comes:
                    rival.recover("t", context="rival")
        return {"log": ctx.context}

    with Engine(graph := chain(a=lose_it), url) as engine:
        with pytest.raises(eg.StorageError, match="lost its connection"):
            engine.run(thread="t", context="first")
        if not rival_comes:
            assert engine.state("t").values["log"] == []
            engine.recover("t", context="rival")
        assert engine.state("t").values["log"] == ["rival"]
        assert debug.verify(engine.log).ok


def test_an_effect_does_not_begin_once_the_connection_is_lost(postgres_server, url):
    done = []

    def act(state, ctx):
        postgres_server.disconnect()
        ctx.effect("act", done.append, 1)

    with Engine(chain(act=act), url) as engine, pytest.raises(eg.StorageError):
        engine.run(thread="t")
    assert done == []


def test_an_open_log_outlives_a_crash_of_the_server(postgres_server, url):
    with Engine(asking(), url) as engine:
        engine.run({"x": 1}, thread="t")
        postgres_server.stop(crash=True)
        try:
            with pytest.raises(eg.StorageError, match="cannot be reached") as caught:
                engine.state("t")
        finally:
            postgres_server.start()
        assert postgres_server.password not in told(caught.value)
        assert engine.resume("t", "yes").values["log"] == ["yes"]


def test_a_commit_elsewhere_wakes_a_waiting_log_even_after_its_connection_was_lost(
    postgres_server, url
):
    listening = "SELECT 1 FROM pg_stat_activity WHERE query ^@ 'LISTEN' AND state = 'idle'"
    with Log(url) as listener:
        store = store_of(listener)
        store.wait(None, 0)
        for thread in ("before", "after"):
            until(lambda: sql(url, listening))
            seen = store.wait(store.wait(None, 0), 0.05)
            run(counter(1), url, thread)
            assert store.wait(seen, 60) != seen
            postgres_server.disconnect()


@pytest.mark.usefixtures("postgres_server")  # It skips the test where there is no PostgreSQL.
def test_a_replica_does_not_take_a_runner_that_it_cannot_see_for_dead():
    def look(state):
        own.become_replica()
        with Log(url, readonly=True) as log:
            seen.extend([log.state("t").status, log.threads()[0].status])

    with Server() as own, Engine(chain(look=look), url := own.empty_database()) as engine:
        seen = []
        with pytest.raises(eg.StorageError):
            engine.run(thread="t")
    assert seen == ["running", "running"]


def test_a_reader_on_a_replica_hears_of_commits(postgres_server, url):
    with (
        Engine(counter(1), url) as engine,
        Replica(postgres_server) as replica,
        Log(replica.url("runs"), readonly=True) as log,
    ):
        changes = log.changes(timeout=0.05)
        until(lambda: not next(changes))
        engine.run(thread="t")
        until(lambda: next(changes) and log.threads())


def test_connections_are_bounded_and_closed(postgres_server, url):
    counts = []

    def work(thread):
        engine.run(thread=thread)
        engine.log.threads()
        if thread.endswith("0"):
            counts.append(len(postgres_server.clients()))

    with Engine(counter(2), url) as engine, ThreadPoolExecutor(32) as pool:
        list(pool.map(work, map(str, range(100))))
    assert 2 <= max(counts) <= 6
    until(lambda: not postgres_server.clients())


def test_several_may_create_one_log_at_once(url):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: run(counter(1), url, f"t{n}"), range(6)))
    with Log(url) as log:
        assert len(log.threads()) == 6


def test_reading_creates_nothing(url):
    with pytest.raises(eg.StorageError, match="does not exist yet"):
        Log(url, readonly=True)
    assert sql(url, "SELECT 1 FROM pg_namespace WHERE nspname = 'eventgraph'") == []


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("UPDATE log_format SET version = 99", "has format 99"),
        ("DROP TABLE log_format", "not an eventgraph log"),
    ],
)
def test_a_newer_or_foreign_schema_is_refused(change, problem, url):
    Log(url).close()
    sql(url, change)
    with pytest.raises(eg.CorruptLog, match=problem):
        Log(url)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda url: url.replace("secret-", "wrong-secret-"),
        lambda url: url.replace("/runs", "/missing"),
        lambda url: url.replace("secret-", "a@b/secret-"),
        lambda url: url.replace("secret-", "%zz-secret-"),
        lambda url: url.replace("postgresql:", "postgresql+psycopg:"),
        lambda url: url.replace("postgresql:", "mysql:"),
        lambda url: url.removeprefix("postgresql://"),
        lambda url: f"{url}?nonsense=1",
        Path,
    ],
)
def test_no_error_shows_the_password(spoil, postgres_server, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((eg.StorageError, eg.InvalidArgument)) as caught:
        Log(spoil(url))
    assert postgres_server.password not in told(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_no_name_shows_the_password(postgres_server, url):
    as_option = f"{shown(url)}?password={postgres_server.password}"
    for location in (url, as_option):
        with Engine(counter(1), location) as engine:
            assert engine.log.path == f"postgresql://tester@127.0.0.1:{postgres_server.port}/runs"
            assert postgres_server.password not in repr(engine) + repr(engine.log)


def test_threads_move_between_the_stores(url, db, tmp_path):
    with Log(db) as file, Log(url) as shared, Log(":memory:") as back:
        run(asking(), file, "t", {"x": VALUE})
        for source, target in ((file, shared), (shared, back)):
            debug.export_thread(source, "t", tmp_path / "t.jsonl", overwrite=True)
            debug.import_thread(target, tmp_path / "t.jsonl")
            assert everything(target) == everything(file)
        with Engine(asking(), shared) as engine:
            assert engine.resume("t", "yes").status == "completed"


def test_upkeep(url, tmp_path):
    secret = "sk-Zq81xWv47KpL09mNb3Tc"
    with Log(url) as log:
        run(counter(3, note=secret), log, "done")
        run(asking(), log, "asks", {"x": "this"})
        log.fork("done", at=1, to="fork")
        assert {hit.thread for hit in debug.search(log, secret)} == {"done"}

        assert not debug.redact(log, secret).erased
        assert list(debug.search(log, secret)) == []
        before = everything(log)
        assert debug.rebuild(log) == []
        assert debug.verify(log).ok

        debug.backup(log, tmp_path / "copy.db")
        assert [path.name for path in tmp_path.iterdir()] == ["copy.db"]
        with Log(tmp_path / "copy.db") as copy:
            assert everything(copy) == before
            assert debug.verify(copy).ok

        pruned = debug.prune(log, before=datetime.now(UTC))
        assert [info.thread for info in pruned.threads] == ["done"]
        assert log.events("fork") == before["fork"][0]


@pytest.mark.parametrize(
    ("harm", "finding"),
    [
        ("DELETE FROM threads", "but no row"),
        ("UPDATE threads SET deleted = true", "marked as deleted"),
        ("UPDATE commits SET last = 0", "damaged at position 1"),
    ],
)
def test_damage_that_looks_like_a_deletion_is_found(harm, finding, url):
    run(asking(), url, "t", {"x": 1})
    sql(url, harm)
    with Log(url, readonly=True) as log:
        (problem,) = debug.verify(log).problems
    assert finding in problem.message


def test_a_changed_time_of_creation_is_found(url):
    run(asking(), url, "t", {"x": 1})
    sql(url, "UPDATE threads SET created_us = created_us + 1")
    with Log(url, readonly=True) as log:
        (problem,) = debug.verify(log).problems
    assert "not as old as its first commit" in problem.message
