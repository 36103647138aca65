"""A restore leaves the backup in place and the old log beside it, or else changes nothing."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

import eventgraph as eg
from eventgraph import Log, debug
from tests.cli.shell import Shell
from tests.debug.upkeep_support import asking, counter, run
from tests.format_1.reading import lay_out
from tests.processes import calling, die, run_until_killed
from tests.stores import sql


def names(path):
    with Log(path, readonly=True) as log:
        assert debug.verify(log).ok
        return sorted(info.thread for info in log.threads())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def back_up_then_err_and_die(db, copy):
    log = Log(db, durability="normal")
    run(counter(3), log, "a")
    run(asking(), log, "b")
    debug.backup(log, copy)
    log.delete("a")
    run(counter(3), log, "later")
    debug.search(log, "note")
    die()


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    run_until_killed(back_up_then_err_and_die, folder / "runs.db", folder / "copy.db")
    assert (folder / "runs.db-wal").stat().st_size
    return folder


@pytest.fixture
def copy(killed, tmp_path):
    """A backup with the threads a and b. `db` has b and later, the latter only in its WAL."""
    shutil.copytree(killed, tmp_path, dirs_exist_ok=True)
    return tmp_path / "copy.db"


def test_after_a_kill_the_backup_is_in_place_and_the_old_log_is_kept(copy, db):
    db.chmod(0o640)
    backup = copy.read_bytes()
    done = debug.restore(copy, db)
    assert not any(Path(f"{db}-{side}").exists() for side in ("wal", "shm", "search"))
    assert (done.threads, names(db), names(done.kept)) == (2, ["a", "b"], ["b", "later"])
    assert (copy.read_bytes(), db.stat().st_mode & 0o777) == (backup, 0o640)
    with Log(db) as log:
        assert [info.thread for info in debug.take_up(log)] == ["b"]
    assert names(debug.restore(done.kept, db).kept) == ["a", "b"]
    assert names(db) == ["b", "later"]


@pytest.mark.parametrize(
    "harm", [lambda data: b"", lambda data: b"garbage" + data[7:], lambda data: data[:1500]]
)
def test_a_damaged_log_is_kept_byte_for_byte(copy, db, harm):
    db.write_bytes(harm(db.read_bytes()))
    before = contents(db.parent)
    kept = debug.restore(copy, db).kept
    assert kept.read_bytes() == before["runs.db"]
    assert Path(f"{kept}-wal").read_bytes() == before["runs.db-wal"]
    assert names(db) == ["a", "b"]


def test_a_missing_log_is_made_whatever_it_left_behind(copy, db):
    db.unlink()
    assert debug.restore(copy, db).kept.name.endswith("-wal")
    assert debug.restore(copy, new := db.with_name("new.db")).kept is None
    assert names(db) == names(new) == ["a", "b"]


def test_a_backup_of_format_1_is_migrated_and_left_as_it_is(db, tmp_path):
    old = lay_out(tmp_path / "old.db")
    before = old.read_bytes()
    debug.restore(old, db)
    assert (old.read_bytes(), names(db)) == (before, names(old))
    assert sql(db, "PRAGMA user_version") == [(2,)]


def restore_and_die_before_a_change(copy, db, number):
    changes = count()

    def watch(event, args):
        if event in ("os.rename", "os.remove", "os.rmdir") and next(changes) == number:
            die()

    sys.addaudithook(watch)
    debug.restore(copy, db)


def restore_and_die_in_each_folder(killed, parent):
    """Forks, so that the imports are paid for once. Prints how many restores were killed."""
    assert debug.restore
    for number in count():
        folder = shutil.copytree(killed, Path(parent, str(number)))
        if (child := os.fork()) == 0:
            restore_and_die_before_a_change(folder / "copy.db", folder / "runs.db", number)
            os._exit(0)
        if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
            break
    print(number)


def test_a_kill_at_any_point_leaves_one_log_or_the_other(killed, tmp_path):
    with calling(restore_and_die_in_each_folder, killed, tmp_path) as child:
        kills = int(child.stdout.read())
    seen = []
    for folder in (tmp_path / str(number) for number in range(kills)):
        seen.append(names(folder / "runs.db"))
        debug.restore(folder / "copy.db", folder / "runs.db")
        kept = [path for path in folder.glob("*-replaced-*") if not path.name.endswith("-wal")]
        assert ["b", "later"] in map(names, kept)
        assert names(folder / "runs.db") == ["a", "b"]
    assert set(map(tuple, seen)) == {("a", "b"), ("b", "later")}


def hold_open(db, how):
    with closing(
        sqlite3.connect(db) if how == "sqlite3" else Log(db, readonly=how == "read")
    ) as it:
        if how == "sqlite3":
            it.execute("SELECT count(*) FROM threads").fetchall()
        print(flush=True)
        sys.stdin.read()


@pytest.mark.parametrize("how", ["write", "read", "sqlite3"])
def test_it_is_refused_while_another_process_has_the_log_open(copy, db, spawn, how):
    spawn(hold_open, db, how).stdout.readline()
    with pytest.raises(eg.StorageError, match="is in use"):
        debug.restore(copy, db)
    assert (names(db), list(db.parent.glob("*replaced*"))) == (["b", "later"], [])


def test_a_reader_that_holds_no_lock_is_noticed_too(copy, db, spawn):
    spawn(hold_open, shutil.copy(copy, plain := db.with_name("plain.db")), "read").stdout.readline()
    with pytest.raises(eg.StorageError, match="is in use"):
        debug.restore(copy, plain)


def test_it_is_refused_if_this_process_opens_the_log_even_meanwhile(copy, db):
    opened = []
    with pytest.raises(eg.StorageError, match="is in use"):
        debug.restore(copy, db, progress=lambda *_: opened or opened.append(Log(db)))
    with opened[0] as log:
        run(counter(1), log, "more")
    assert names(db) == ["b", "later", "more"]


@pytest.mark.parametrize(
    "harm",
    [
        Path.unlink,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"no log" * 999),
        lambda path: path.write_bytes(path.read_bytes()[:-3000]),
        lambda path: sql(path, "UPDATE commits SET events = replace(events, 'note 1', 'note 7')"),
    ],
)
def test_a_bad_backup_changes_nothing(copy, db, harm):
    harm(copy)
    before = contents(db.parent)
    with pytest.raises(eg.StorageError, match=r"copy\.db"):
        debug.restore(copy, db)
    assert contents(db.parent) == before


def test_wrong_caches_of_a_backup_are_rebuilt(copy, db):
    sql(copy, "UPDATE summaries SET status = 'failed'")
    debug.restore(copy, db)
    assert names(db) == ["a", "b"]


def test_what_is_no_log_file_is_not_replaced(copy, db, tmp_path):
    sql(other := tmp_path / "other.db", "CREATE TABLE mine (x)")
    refusals = {other: "not an eventgraph log", copy: "is the log", tmp_path: "folder"}
    for target, reason in (refusals | {":memory:": "in memory"}).items():
        with pytest.raises(eg.EventgraphError, match=reason):
            debug.restore(copy, target)


def test_the_command(copy, db):
    cli = Shell(db.parent)
    assert "--yes" in cli("restore", "copy.db", "--db", "runs.db", exits=2).stderr
    url = "postgresql://me:hunter2@127.0.0.1/runs"
    refusal = cli("restore", "copy.db", "--db", url, "--yes", exits=2).stderr
    assert ("pg_restore" in refusal, "hunter2" in refusal) == (True, False)
    done = cli.json("restore", "copy.db", "--db", "runs.db", "--yes")
    assert (done["threads"], names(db), names(done["kept"])) == (2, ["a", "b"], ["b", "later"])
