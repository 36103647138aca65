"""Opening a log file without harming it, and SQLite's errors in our words."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any

import apsw

from eventgraph.core.errors import CorruptLog, StorageError
from eventgraph.log.sqlite import schema
from eventgraph.log.sqlite.guard import Guard, files_lock
from eventgraph.log.store import Durability

MEMORY = ":memory:"
BUSY_TIMEOUT_S = 60.0
WAL_BYTES_KEPT = 8 * 2**20


class Database:
    """One connection. `with database as connection:` gives it to one OS thread at a time."""

    def __init__(self, connection: apsw.Connection, label: str, guard: Guard | None = None) -> None:
        self._connection: apsw.Connection | None = connection
        self.guard = guard
        self._label, self._pid = label, os.getpid()
        self._lock = threading.RLock()

    def __enter__(self) -> apsw.Connection:
        if self._pid != os.getpid():
            raise StorageError(
                f"The log {self._label!r} was opened before this process was forked, and SQLite "
                "would lose commits. Start processes with 'spawn', and open the log in each."
            )
        self._lock.acquire()
        if self._connection is None:
            self._lock.release()
            raise StorageError(f"The log {self._label!r} is closed. Open it again.")
        return self._connection

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._lock.release()
        if isinstance(error, apsw.Error | UnicodeDecodeError):
            raise translate(error, self._label) from error

    def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        with self as connection:
            return connection.execute(sql, parameters).fetchall()

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
            if connection is None or self._pid != os.getpid():
                return
            if self.guard:
                self.guard.leave(lambda: connection.close(force=True))
            else:
                connection.close(force=True)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()


@contextmanager
def transaction(connection: apsw.Connection) -> Iterator[None]:
    try:
        connection.execute("BEGIN IMMEDIATE")
        yield
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


def translate(error: Exception, label: str) -> StorageError:
    if isinstance(error, apsw.NotADBError):
        return _foreign(label)
    if isinstance(error, apsw.CorruptError | apsw.SQLError | UnicodeDecodeError):
        return CorruptLog(f"The log {label!r} is damaged ({error}). Restore it from a backup.")
    if isinstance(error, apsw.FullError):
        advice = "the disk is full. Make room, then recover the thread"
    elif isinstance(error, apsw.BusyError):
        advice = f"another program has kept it locked for {BUSY_TIMEOUT_S:g} s. End that program"
    elif isinstance(error, apsw.ReadOnlyError | apsw.CantOpenError | apsw.PermissionsError):
        advice = f"{error}. Check the permissions of the file and of its folder"
    else:
        advice = f"{error}. Check the disk and its free space, then recover the thread"
    return StorageError(f"The log {label!r} cannot be used: {advice}.")


def _foreign(label: str) -> CorruptLog:
    return CorruptLog(f"{label!r} is not an eventgraph log, and was left as it is. Check the path.")


def open_memory() -> Database:
    database = Database(apsw.Connection(MEMORY), MEMORY)
    database.rows(schema.RECORD + schema.CACHES.format(schema="main"))
    return database


def open_reader(path: Path, label: str) -> Database:
    """A connection that leaves the file as it is, and leaves no side files behind."""
    _check_is_file(path, label)
    database = _connect_gently(path, label)
    try:
        with database as connection:
            if not _is_log(connection, label):
                database.close()
                return open_memory()
            if not _has_caches(connection):
                connection.execute(schema.CACHES.format(schema="temp")).fetchall()
    except BaseException:
        database.close()
        raise
    return _guarded(database)


def open_writer(path: Path, label: str, durability: Durability) -> Database:
    """Creates the log if it is missing. Refuses any other file untouched."""
    create(path, label)
    open_reader(path, label).close()
    database = connect(path, apsw.SQLITE_OPEN_READWRITE, label)
    try:
        with database as connection:
            connection.pragma("page_size", schema.PAGE_BYTES)  # Only a new file heeds it.
            _use_wal(connection)
            connection.pragma("synchronous", durability)
            connection.pragma("fullfsync", durability == "full")
            connection.pragma("journal_size_limit", WAL_BYTES_KEPT)
            if not _has_caches(connection):
                connection.execute("BEGIN IMMEDIATE")
                record = "" if _is_log(connection, label) else schema.RECORD
                connection.execute(record + schema.CACHES.format(schema="main") + "COMMIT")
    except BaseException:
        database.close()
        raise
    return _guarded(database)


def _guarded(database: Database) -> Database:
    if database.guard:
        database.guard.lock()
    return database


def create(path: Path, label: str) -> None:
    with files_lock:  # Closing the new file would drop the locks of a connection to it.
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except FileExistsError:
            return
        except OSError as error:
            advice = (
                "Create its folder first" if not path.parent.exists() else "Choose another path"
            )
            message = f"The log {label!r} cannot be created: {error.strerror}. {advice}."
            raise StorageError(message) from error


def _check_is_file(path: Path, label: str) -> None:
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises where this says no.
        problem = "is a folder, not a log file" if os.path.isdir(path) else "does not exist"  # noqa: PTH112
        raise StorageError(f"The log {label!r} {problem}. Check the path.")
    if path.stat().st_size == 1:  # SQLite would take it for an empty database.
        raise _foreign(label)


def _connect_gently(path: Path, label: str) -> Database:
    if any(Path(f"{path}-{side}").exists() for side in ("wal", "journal")):
        return connect(path, apsw.SQLITE_OPEN_READONLY, label)
    if os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        # Reading creates the -wal and -shm files, and only a writable connection removes them.
        return connect(path, apsw.SQLITE_OPEN_READWRITE, label)
    if os.access(path.parent, os.W_OK):
        return connect(path, apsw.SQLITE_OPEN_READONLY, label)
    # Immutable mode ignores the WAL, so it is right only because there is none.
    return connect(path, apsw.SQLITE_OPEN_READONLY, label, immutable=True)


def connect(path: Path, flags: int, label: str, *, immutable: bool = False) -> Database:
    uri = path.absolute().as_uri() + "?immutable=1" * immutable
    try:
        with files_lock:
            connection = apsw.Connection(uri, flags=flags | apsw.SQLITE_OPEN_URI)
            guard = Guard.join(path)
    except (apsw.Error, OSError) as error:
        raise translate(error, label) from error
    connection.set_busy_handler(wait_for_lock)
    # A stranger's log must not run anything of its own.
    connection.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)
    connection.config(apsw.SQLITE_DBCONFIG_ENABLE_VIEW, 0)
    connection.config(apsw.SQLITE_DBCONFIG_TRUSTED_SCHEMA, 0)
    return Database(connection, label, guard)


def wait_for_lock(tries: int) -> bool:
    # SQLite's own handler backs off to 100 ms, so a busy writer starves the others, and it
    # sleeps where Ctrl-C cannot reach.
    pause_s = 0.001
    time.sleep(pause_s)
    return tries * pause_s < BUSY_TIMEOUT_S


def _use_wal(connection: apsw.Connection) -> None:
    tries = 0
    while True:
        try:
            connection.pragma("journal_mode", "wal")
            return
        except apsw.BusyError:  # Two creators meet, and SQLite skips the busy handler.
            tries += 1
            if not wait_for_lock(tries):
                raise


def _is_log(connection: apsw.Connection, label: str) -> bool:
    """False for an empty database. Raises for one that is not ours to open."""
    application, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)"
        " FROM pragma_application_id, pragma_user_version"
    ).get
    if (application, version, tables) == (0, 0, 0):
        return False
    if application != schema.APPLICATION_ID:
        raise _foreign(label)
    if version != schema.FORMAT_VERSION:
        raise CorruptLog(
            f"The log {label!r} has format {version}, and this eventgraph reads format "
            f"{schema.FORMAT_VERSION}. It was left as it is. A newer eventgraph may open it."
        )
    return True


def _has_caches(connection: apsw.Connection) -> bool:
    names = {name for (name,) in connection.execute("SELECT name FROM sqlite_schema")}
    return names >= schema.CACHE_TABLES
