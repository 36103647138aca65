"""The locks on each system, lock files that are lost, and users with other rights."""

import os
import shutil
import sys
import tempfile
from pathlib import Path, PureWindowsPath

import apsw
import pytest

from eventgraph import Engine, Log, StorageError, ThreadBusy, debug
from eventgraph.log.sqlite.guard import uri_of
from tests.engines import chain
from tests.log.sqlite import systems
from tests.processes import die, run_until_killed

GRAPH = chain(hold=lambda state: None)
SYSTEMS = "linux", "darwin", "freebsd14"
NOBODY = 65534


def lock_files(db):
    return list(db.parent.glob("*-owner-*"))


@pytest.mark.parametrize("look", ["read_the_folder", "query", "write_a_note"])
@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.sampled
def test_a_node_that_opens_the_logs_files_loses_no_commit(system, look, spawn, db):
    assert spawn(systems.look_and_die, system, look, db).wait() == 0
    with Log(db) as log:
        assert [entry.event.type for entry in log.events("t")][-1] == "effect_completed"
        assert debug.verify(log).ok


@pytest.mark.parametrize("system", SYSTEMS[1:])
def test_an_open_transaction_of_sqlite3_stops_a_run_there_too(system, spawn, db):
    child = spawn(systems.run_beside_a_transaction, system, db)
    error, status = child.stdout.read().splitlines()
    assert ("Other code in this process" in error, status, child.wait()) == (True, "completed", 0)
    assert list(db.parent.iterdir()) == [db]


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_lost_lock_file_gives_no_second_runner(system, spawn, db):
    child = spawn(systems.run_after_losing_the_lock_file, system, db)
    assert child.stdout.readline() == "holding\n"
    (lock,) = lock_files(db)
    if system != "freebsd14":  # These can lose it in the middle of a run too.
        lock.unlink()
    with Engine(GRAPH, db) as engine:
        with pytest.raises(ThreadBusy):
            engine.recover("t")
        child.kill()
        child.wait()
        assert engine.recover("t").status == "completed"


@pytest.mark.parametrize("system", ["darwin", "freebsd14", "win32"])
def test_a_runner_is_alive_until_it_is_killed(system, spawn, db):
    runner = spawn(systems.run_after_losing_the_lock_file, system, db)
    assert runner.stdout.readline() == "holding\n"
    other = spawn(systems.print_status_and_recover, system, db)
    assert other.stdout.readline() == "running\n"
    runner.kill()
    runner.wait()
    assert other.communicate("\n")[0] == "crashed completed\n"
    assert not lock_files(db)


def test_a_lost_lock_file_misleads_no_other_log_of_the_process(db):
    def tidy(state):
        lock_files(db)[0].unlink()
        with Log(db) as other:
            return {"x": other.state("t").status.value}

    with Engine(chain(tidy=tidy), db) as engine:
        assert engine.run(thread="t").values["x"] == "running"


def test_a_dead_runners_lock_file_goes_where_no_open_file_can_be_deleted(db, monkeypatch):
    unlink = Path.unlink

    def unlink_as_on_windows(path, **options):
        if str(path) in map(os.path.realpath, Path("/proc/self/fd").iterdir()):
            raise PermissionError
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_as_on_windows)
    with Engine(GRAPH, db) as engine:
        Path(f"{db}-owner-{'0' * 16}").touch()
        engine.run()
    assert not lock_files(db)


def test_sqlite_takes_the_uri_of_a_windows_share(db):
    assert uri_of(PureWindowsPath(r"\\nas\logs\a b.db")) == "file:////nas/logs/a%20b.db"
    assert uri_of(PureWindowsPath(r"C:\logs\a.db")) == "file:///C:/logs/a.db"
    apsw.Connection(  # Linux reads the two slashes as one.
        uri_of(PureWindowsPath(f"/{db}")),
        flags=apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE | apsw.SQLITE_OPEN_URI,
    ).close()
    assert db.exists()


# Other users. Root becomes one, and anyone else goes by the files' modes.


@pytest.fixture
def shared_db():
    with tempfile.TemporaryDirectory() as folder:  # Another user cannot reach `tmp_path`.
        yield Path(folder, "runs.db")


def lose_rights():
    Engine(GRAPH, ":memory:").run()  # Another user may be unable to import.
    if os.getuid() == 0:
        os.setgid(NOBODY)
        os.setuid(NOBODY)


def crash(db):
    Engine(chain(hold=lambda state: die()), db).run(thread="t")


def print_status(db):
    lose_rights()
    with Log(db) as log:
        print(log.state("t").status)


@pytest.mark.parametrize("is_readable", [True, False])
def test_a_dead_runner_of_another_user_is_seen_as_dead(is_readable, spawn, shared_db):
    Log(shared_db).close()
    for path in (shared_db, shared_db.parent) * (os.getuid() == 0):
        os.chown(path, NOBODY, NOBODY)
    run_until_killed(crash, shared_db)
    (lock,) = lock_files(shared_db)
    assert (lock.owner(), lock.stat().st_mode) == (shared_db.owner(), shared_db.stat().st_mode)
    if not is_readable:
        lock.chmod(0)
    assert spawn(print_status, shared_db).stdout.read() == "crashed\n"


def count_on_cue(db):
    lose_rights()
    with Log(db, readonly=True) as log:
        changes = log.changes(timeout=60)
        while next(changes):
            print(len(log.threads()), flush=True)
            if not sys.stdin.readline():
                return


@pytest.mark.parametrize("folder_mode", [0o555, 0o777], ids=oct)
def test_a_reader_that_may_not_write_sees_later_commits(folder_mode, spawn, shared_db):
    def set_modes(file, folder):
        shared_db.chmod(file)
        shared_db.parent.chmod(folder)

    def counted():
        set_modes(0o444, folder_mode)
        print(file=reader.stdin, flush=True)
        found = int(reader.stdout.readline())
        set_modes(0o644, 0o755)
        return found

    Log(shared_db).close()
    set_modes(0o444, folder_mode)
    reader = spawn(count_on_cue, shared_db)
    assert reader.stdout.readline() == "0\n"
    assert list(shared_db.parent.iterdir()) == [shared_db]
    set_modes(0o644, 0o755)
    with Engine(GRAPH, shared_db) as engine:
        engine.run({"x": "x" * 9000})
    assert counted() == 1
    with Engine(GRAPH, shared_db) as engine:
        for threads in (2, 3):
            engine.run()
            assert counted() == threads


def test_a_reader_of_an_empty_file_sees_the_log_that_it_becomes(db):
    db.touch()
    with Log(db, readonly=True) as reader:
        assert reader.threads() == []
        with Engine(GRAPH, db) as engine:
            engine.run(thread="t")
            assert reader.state("t").status == "completed"


def test_a_backup_beside_another_logs_wal_is_refused_untouched(db, tmp_path_factory):
    copy = tmp_path_factory.mktemp("copies") / "copy.db"
    with Log(db) as log:
        debug.backup(log, copy)
    run_until_killed(crash, db)
    shutil.copy(copy, db)
    with pytest.raises(StorageError, match="whose -wal file is still there"):
        Log(db)
    assert db.read_bytes() == copy.read_bytes()
