"""From format 1 to format 2, and what a log of a later release looks like."""

import fcntl
import json
import random
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from eventgraph import CorruptLog, Engine, Log, StorageError, ThreadBusy, debug
from eventgraph.core.codec.wire import to_json
from eventgraph.core.events import Event
from eventgraph.log.locations import is_url
from eventgraph.log.store import Append, Commit, commit_hash
from eventgraph.log.views import LATEST
from tests.engines import chain
from tests.format_1.reading import FOLDER, lay_out, states
from tests.simulation.disk import Disk, Platter
from tests.stores import sql, store_of
from tests.waiting import until

EXPECTED = json.loads((FOLDER / "states.json").read_text())
DROP_ADDITIONS = (
    "DROP TABLE offered_answers",
    "ALTER TABLE threads DROP COLUMN copied",
    "ALTER TABLE threads DROP COLUMN kind",
)


class Beamed(Event, frozen=True, tag="beamed"):
    """An event of a later release."""


def version(location):
    is_file = not is_url(str(location))
    return sql(location, "PRAGMA user_version" if is_file else "TABLE log_format")[0][0]


def commits(location):
    return sql(location, "SELECT * FROM commits ORDER BY thread, position")


def has_additions(location):
    offers = sql(location, "SELECT token FROM offered_answers")
    return offers == [] and sql(location, "SELECT DISTINCT copied FROM threads") == [(None,)]


def test_reading_leaves_it_in_format_1(location, tmp_path_factory):
    lay_out(location)
    copy = tmp_path_factory.mktemp("copies") / "copy.db"
    with Log(location, readonly=True) as log:
        assert states(log) == EXPECTED
        assert debug.verify(log).ok
        debug.backup(log, copy)
    assert version(location) == 1
    if not is_url(location):
        with open(location, "rb") as file:  # noqa: PTH123
            assert file.read() == (FOLDER / "log.db").read_bytes()
    with Log(copy, readonly=True) as log:
        assert (states(log), version(copy)) == (EXPECTED, 2)


def test_the_first_of_several_writers_migrates_it_under_a_reader_and_changes_no_commit(location):
    before = commits(lay_out(location))
    with Log(location, readonly=True) as reader, ThreadPoolExecutor(4) as pool:
        assert states(reader) == EXPECTED
        list(pool.map(lambda _: Log(location).close(), range(4)))
        assert states(reader) == EXPECTED
    assert (version(location), commits(location)) == (2, before)
    assert has_additions(location)


def test_a_crash_at_any_moment_of_the_migration_leaves_a_whole_log_of_either_format(db):
    before, record, rng = commits(lay_out(db)), [], random.Random(0)
    platter = Platter({db.name: db.read_bytes()}, {db.name: db.read_bytes()})
    with Disk() as disk:
        disk.record = record.append
        Log(db).close()
    versions = set()
    for operation in record:
        platter.play(operation, rng)
        for left in (platter.after_kill(), platter.after_power_loss(rng)):
            for path in db.parent.iterdir():
                path.unlink()
            for name, data in left.cached.items():
                db.with_name(name).write_bytes(data)
            with closing(Log(db, readonly=True)):
                versions.add(found := version(db))
                assert found == 1 or has_additions(db)
            Log(db).close()
            assert (version(db), commits(db), has_additions(db)) == (2, before, True)
    assert versions == {1, 2}


def test_a_migration_that_fails_on_the_server_changes_nothing(url):
    """It fails at its last statement, which raises the version."""
    sql(lay_out(url), "ALTER TABLE log_format ADD CHECK (1 / (2 - version) = 1)")
    with pytest.raises(StorageError, match="division by zero"):
        Log(url)
    assert (version(url), sql(url, "SELECT to_regclass('offered_answers')")) == (1, [(None,)])


def test_it_is_not_migrated_while_a_thread_is_being_run(location):
    def pose_as_format_1(state):
        """Claims are held in the same way in both formats."""
        mark = "UPDATE log_format SET version" if is_url(location) else "PRAGMA user_version"
        for statement in (*DROP_ADDITIONS, f"{mark} = 1"):
            sql(location, statement)
        with pytest.raises(StorageError, match="earlier release is running its thread 't'"):
            Log(location)
        assert version(location) == 1
        with Log(location, readonly=True) as log:
            assert log.state("t").status == "running"

    with Engine(chain(a=pose_as_format_1), location) as engine:
        engine.run(thread="t")
        Log(location).close()
    assert version(location) == 2


def hold_open(db):
    """Release 0.1 holds these locks while it is idle, and no mark."""
    with closing(sqlite3.connect(db)) as connection:
        print(len(connection.execute("SELECT id FROM threads").fetchall()), flush=True)
        sys.stdin.readline()


def hold_a_lock_file(db):
    with Path(f"{db}-owner-{'0' * 16}").open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        hold_open(db)


def read_on_cue(db):
    with Log(db, readonly=True) as log:
        print(len(log.threads()), flush=True)
        sys.stdin.readline()
        print(states(log) == EXPECTED)


@pytest.mark.parametrize("programs", [[hold_open], [hold_a_lock_file, read_on_cue]])
def test_a_file_is_not_migrated_under_an_idle_process_of_the_earlier_release(programs, spawn, db):
    lay_out(db)
    idle, *_ = children = [spawn(program, db) for program in programs]
    assert all(child.stdout.readline() for child in children)
    with pytest.raises(StorageError, match="another process has it open"):
        Log(db)
    assert version(db) == 1
    idle.communicate("\n")
    Log(db).close()
    assert version(db) == 2


def test_a_reader_of_this_release_in_another_process_holds_no_migration_up(spawn, db):
    reader = spawn(read_on_cue, lay_out(db))
    assert reader.stdout.readline()
    Log(db).close()
    assert (version(db), reader.communicate("\n")[0]) == (2, "True\n")


def test_the_server_refuses_the_writes_of_a_session_of_the_earlier_release(url):
    import psycopg

    with psycopg.connect(lay_out(url), autocommit=True) as idle:
        idle.execute(write := "DELETE FROM eventgraph.commits WHERE false")
        Log(url).close()
        with pytest.raises(psycopg.Error, match="Upgrade eventgraph"):
            idle.execute(write)


def migrate(location):
    Log(location)


def test_a_kill_in_the_middle_of_the_migration_on_the_server_loses_nothing(spawn, url):
    import psycopg

    before = commits(lay_out(url))
    with psycopg.connect(url) as blocker:  # It holds up the last statement, and no other.
        blocker.execute("SELECT FROM eventgraph.log_format FOR UPDATE")
        child = spawn(migrate, url)
        until(lambda: sql(url, "SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock'"))
        child.kill()
        child.wait()
    assert (version(url), commits(url)) == (1, before)
    with Log(url) as log:
        assert (version(url), states(log)) == (2, EXPECTED)


@pytest.mark.parametrize(
    "lacking", [DROP_ADDITIONS, DROP_ADDITIONS[:1], DROP_ADDITIONS[1:], DROP_ADDITIONS[2:]]
)
def test_a_log_from_earlier_in_format_2_is_read_and_gains_what_it_lacks(lacking, location):
    Log(lay_out(location)).close()
    for statement in lacking:
        sql(location, statement)
    with Log(location, readonly=True) as log:
        assert states(log) == EXPECTED
    Log(location).close()
    assert has_additions(location)


def test_a_users_table_under_a_name_of_format_2_is_never_taken_over(db):
    sql(lay_out(db), "CREATE TABLE offered_answers AS SELECT 'mine'")
    with pytest.raises(CorruptLog, match="offered_answers"):
        Log(db)
    assert sql(db, "SELECT * FROM offered_answers") == [("mine",)]


def append_unfolded(store, name, event):
    """Commit an event that a journal would refuse to fold."""
    thread = store.find(name).id
    *_, last = store.read(thread, 1, LATEST, 100)
    fields = last.last + 1, last.last + 1, last.step, last.time_us, to_json([event])
    store.append([Append(thread, last.hash, Commit(*fields, commit_hash(last.hash, *fields)))])


def test_an_event_of_an_unknown_type_is_a_newer_releases_and_no_damage(location):
    def newer_runner(state, ctx):
        with Log(location) as log:
            append_unfolded(store_of(log), "t", Beamed())
            with pytest.raises(ThreadBusy):
                log.delete("t")

    with Engine(chain(a=newer_runner), location) as engine:
        with pytest.raises(ThreadBusy):
            engine.run(thread="t")
        with pytest.raises(CorruptLog, match=r"newer release.*the type 'beamed'") as caught:
            engine.state("t")
        assert "damage" not in str(caught.value)
        assert [each.message for each in debug.verify(engine.log).problems] == [str(caught.value)]
