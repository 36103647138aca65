"""Other systems' file locks, as far as Linux can imitate them, and programs that rely on them."""

import errno
import fcntl
import os
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

LINUX_FLOCK, MAC_FLOCK = struct.Struct("hhqqi4x"), struct.Struct("qqihh")
MAC_COMMANDS = {90: fcntl.F_OFD_SETLK, 92: fcntl.F_OFD_GETLK, fcntl.F_GETLK: fcntl.F_GETLK}
_fcntl = fcntl.fcntl


def _mac_fcntl(descriptor, command, request):
    start, length, pid, kind, whence = MAC_FLOCK.unpack_from(request)
    ours = LINUX_FLOCK.pack(kind, whence, start, length, pid)
    reply = _fcntl(descriptor, MAC_COMMANDS[command], ours)
    kind, whence, start, length, pid = LINUX_FLOCK.unpack(reply)
    return MAC_FLOCK.pack(start, length, pid, kind, whence) + request[MAC_FLOCK.size :]


def _no_descriptor_locks(*_arguments):
    raise OSError(errno.EINVAL, "Invalid argument")


def _windows_locking(descriptor, _mode, _length):
    """A lock belongs to a handle, and is always exclusive."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise PermissionError from None


def open_engine(system, db, **nodes):
    """Import eventgraph as that system would. It must not have been imported yet."""
    assert "eventgraph" not in sys.modules
    fcntl.fcntl = {"linux": _fcntl, "darwin": _mac_fcntl}.get(system, _no_descriptor_locks)
    if system == "win32":
        sys.modules["msvcrt"] = SimpleNamespace(locking=_windows_locking, LK_NBLCK=2)
    with patch.object(sys, "platform", system):
        from eventgraph import Engine
    from tests.engines import chain

    return Engine(chain(**nodes), db)


def read_the_folder(db):
    for file in Path(db).parent.iterdir():
        file.read_bytes()


def query(db):
    with closing(sqlite3.connect(db)) as connection:
        connection.execute("SELECT * FROM events").fetchall()


def write_a_note(db):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript("CREATE TABLE notes (text); INSERT INTO notes VALUES ('seen')")


def look_and_die(system, look, db):
    """Look at the log's files, let another process come and go, do an effect, and die."""

    def first(state):
        globals()[look](db)
        elsewhere = "import sys, eventgraph; eventgraph.Log(sys.argv[1]).close()"
        subprocess.run([sys.executable, "-c", elsewhere, db], check=True)

    def order(state, ctx):
        ctx.effect("order", str, "placed")
        os._exit(0)

    open_engine(system, db, first=first, order=order).run(thread="t")


def run_beside_a_transaction(system, db):
    with open_engine(system, db, a=lambda state: None) as engine:
        from eventgraph import StorageError
        from eventgraph.log.sqlite import locks

        locks.BUSY_TIMEOUT_S = 0.01
        with closing(sqlite3.connect(db)) as connection:
            connection.executescript("BEGIN; CREATE TABLE notes (text)")
            try:
                engine.run(thread="t")
            except StorageError as error:
                print(error)
        print(engine.run(thread="t").status)


def print_status_and_recover(system, db):
    with open_engine(system, db, hold=lambda state: None) as engine:
        print(engine.state("t").status, flush=True)
        sys.stdin.readline()
        print(engine.state("t").status, engine.recover("t").status)


def run_after_losing_the_lock_file(system, db):
    def hold(state, ctx):
        if ctx.thread == "t":
            print("holding", flush=True)
            sys.stdin.readline()

    with open_engine(system, db, hold=hold) as engine:
        engine.run(thread="earlier")
        for lock in Path(db).parent.glob("*-owner-*"):
            lock.unlink()
        engine.run(thread="t")
