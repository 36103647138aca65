"""Opening a log file without harming it, and sharing each connection between OS threads.

A reader leaves the file and its folder as they are. A writer creates a missing log and migrates an
older one, but only after a reader has found that the file is a log. A process that is forked never
uses or cleans up its parent's connections.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any
from weakref import WeakSet

import apsw

from eventgraph.core.errors import InvalidArgument, StorageError
from eventgraph.log import ctrl_c
from eventgraph.log.sqlite.errors import (
    beside_anothers_wal,
    not_a_log,
    open_in_earlier_release,
    translate_error,
    used_before_fork,
)
from eventgraph.log.sqlite.guard import FileGuard, file_id, files_lock, uri_of
from eventgraph.log.sqlite.locks import (
    Owners,
    WriteTurn,
    make_durable,
    switch_to_wal,
    wait_for_lock,
)
from eventgraph.log.sqlite.schema import (
    CACHES,
    PAGE_BYTES,
    check_record,
    complete_schema,
    has_caches,
    is_complete,
    stored_format,
)
from eventgraph.log.store import FORMAT_VERSION, Durability

MEMORY = ":memory:"

_PATH_BYTES_MAX = 504
"""SQLite's 512 on Unix, less "-journal"."""
_OTHER_SQLITE_TRIES = 1000
"""About a second of waiting. The transaction may be the caller's own, which will not end."""
_SIDE_FILES_TRIES = 100
"""How often a reader looks for side files that a writer is just making or removing."""
_LEAVING_TRIES = 200
"""How long a migration waits for another process that may only be taking a look."""
_open: "WeakSet[Database]" = WeakSet()
_inherited: "list[Database]" = []
"""The connections to files that were open when this process was forked."""


class Database:
    """One connection. `with database as connection:` gives it to one OS thread at a time."""

    def __init__(
        self, connection: apsw.Connection, label: str, guard: FileGuard | None = None
    ) -> None:
        self._connection: apsw.Connection | None = connection
        self.guard = guard
        self.turn: WriteTurn | None = None
        """The lock that a writer holds whenever it uses the connection."""
        self._label, self._pid = label, os.getpid()
        self._lock = threading.RLock()
        self._was_idle = False

    def __enter__(self) -> apsw.Connection:
        if self._pid != os.getpid():
            raise used_before_fork(self._label)
        ctrl_c.deferred.__enter__()
        try:
            if ctrl_c.deferred.pending or not self._lock.acquire(False):
                ctrl_c.acquire(self._lock)
        except BaseException:
            ctrl_c.deferred.__exit__()
            raise
        try:
            return self._prepare()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if self.turn and self._connection and not self._connection.in_transaction:
                self.turn.give_up()
        finally:
            self._lock.release()
            ctrl_c.deferred.__exit__()
        if isinstance(error, apsw.Error | UnicodeDecodeError):
            raise translate_error(error, self._label) from error

    def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        if self.turn or self._pid != os.getpid():
            with self as connection:
                return connection.execute(sql, parameters).fetchall()
        with self._lock:  # Ctrl-C cannot come between a `with` and a plain lock.
            try:
                return self._prepare().execute(sql, parameters).fetchall()
            except (apsw.Error, UnicodeDecodeError) as error:
                raise translate_error(error, self._label) from error

    def version(self) -> object:
        """Differs after each commit by another connection."""
        return self.rows("PRAGMA data_version")[0][0]

    def check_is_in_place(self) -> None:
        """Raise if the file was moved: SQLite would go on committing where nobody can read."""
        if self.guard and not self.guard.is_in_place:
            raise StorageError(
                f"The log {self._label!r} or its -wal file was moved or deleted while it was open, "
                "and further commits would be lost. Close it, and open it again."
            )

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        with ctrl_c.deferred, self._lock, files_lock:
            connection, self._connection = self._connection, None
            if connection is None:
                return
            _open.discard(self)
            if self.turn and self.guard and self.guard.has_left:
                with suppress(apsw.Error):  # SQLite folds no WAL into a file that has moved.
                    connection.wal_checkpoint()
            self._close_turn()
            with suppress(apsw.Error):  # What could not be folded in stays in the WAL.
                if self.guard:
                    self.guard.leave(lambda: connection.close(force=True))
                else:
                    connection.close(force=True)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then, this module may have lost its names.
            self.close()

    def _prepare(self) -> apsw.Connection:
        if self._connection is None:
            raise StorageError(f"The log {self._label!r} is closed. Open it again.")
        if self.turn and not self._connection.in_transaction:
            self.turn.take()
            self._wait_for_other_sqlite()
        return self._connection

    def _wait_for_other_sqlite(self) -> None:
        tries = 0
        while self.guard and self.guard.is_written_here():
            tries += 1
            if tries > _OTHER_SQLITE_TRIES or not wait_for_lock(tries):
                raise StorageError(
                    f"Other code in this process is writing to the log {self._label!r}, perhaps "
                    "through `sqlite3`, and would undo our commits. End its transaction, then "
                    "recover the thread."
                )

    def _close_turn(self) -> None:
        turn, self.turn = self.turn, None
        if turn:
            turn.close()

    def _disown(self) -> None:
        """Keep a forked child from checkpointing or deleting a WAL that it has no lock on."""
        self._close_turn()
        if self._connection and self._lock.acquire(blocking=False):
            self._connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
            self._was_idle = not self._connection.in_transaction


class _RestingReader(Database):
    """Reads a log at rest, whose WAL it cannot join: it may not make one, or the file is empty.

    Its connection sees no later commit, so it takes a new one whenever the files have changed.
    """

    def __init__(self, path: Path, label: str, source: Database, seen: object) -> None:
        super().__init__(source._prepare(), label)
        self._path, self._source, self._seen = path, source, seen
        """`_seen` is the state of the files that `_source` shows, or None once it follows them."""
        self._renewals = self._depth = 0

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._depth -= 1
        super().__exit__(kind, error, trace)

    def rows(self, sql: str, parameters: Any = ()) -> list[Any]:
        """A read that a writer came in on may have met pages of two moments, and is repeated."""
        while True:
            with self as connection:
                try:
                    found = connection.execute(sql, parameters).fetchall()
                except (apsw.Error, UnicodeDecodeError):
                    if not self._can_renew():
                        raise
                else:
                    if not self._can_renew():
                        return found

    def version(self) -> object:
        return super().version(), self._renewals

    def close(self) -> None:
        if self._pid == os.getpid():
            with self._lock:
                self._connection = None
                self._source.close()

    def _prepare(self) -> apsw.Connection:
        self._depth += 1
        if not super()._prepare().in_transaction and self._can_renew():
            old, (self._source, self._seen) = self._source, _open_source(self._path, self._label)
            self._connection = self._source._prepare()
            self._renewals += 1
            old.close()
        return super()._prepare()

    def _can_renew(self) -> bool:
        if self._depth > 1 or self._seen is None:
            return False
        return _state_of_files(self._path) not in (self._seen, (None, None))


def _state_of_files(path: Path) -> tuple[object, object]:
    def state(file: Path) -> object:
        with suppress(OSError):
            status = file.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None

    return state(path), state(Path(f"{path}-wal"))


def _after_fork() -> None:
    for database in list(_open):
        database._disown()
        _inherited.append(database)
    _open.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def _close_inherited(path: Path, label: str) -> None:
    """Close the parent's connections, or SQLite believes that this process holds their locks."""
    for database in _inherited:
        if database._connection and database.guard and database.guard.file == file_id(path):
            if not database._was_idle:
                raise used_before_fork(label)
            database._connection.close(force=True)
            database._connection = None


@contextmanager
def transaction(connection: apsw.Connection) -> Iterator[None]:
    try:
        connection.execute("BEGIN IMMEDIATE")
        yield
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


def open_memory() -> Database:
    database = Database(apsw.Connection(MEMORY), MEMORY)
    with database as connection:
        complete_schema(connection, MEMORY)
    return database


def open_reader(path: Path, label: str) -> Database:
    """A connection that leaves the file as it is, and leaves no side files behind."""
    _check_length(path, label)
    _check_is_file(path, label)
    source, seen = _open_source(path, label)
    return source if seen is None else _RestingReader(path, label, source, seen)


def _open_source(path: Path, label: str) -> tuple[Database, object]:
    """A checked connection. If it sees no later commit, also the state of the files before it."""
    tries = 0
    while True:
        seen, tries = _state_of_files(path), tries + 1
        try:
            database, is_frozen = _connect_to_read(path, label)
            if _is_log(database, path, label):
                return database, seen if is_frozen else None
            return open_memory(), seen
        except StorageError as error:
            lacks_side_file = isinstance(error.__cause__, apsw.CantOpenError | apsw.ReadOnlyError)
            may_pass = lacks_side_file or _state_of_files(path) != seen
            if not (may_pass and tries < _SIDE_FILES_TRIES and wait_for_lock(tries)):
                raise


def _is_log(database: Database, path: Path, label: str) -> bool:
    """Ready a new reader. It is closed if the file is still empty, or is refused."""
    try:
        with database as connection:
            if database.guard and database.guard.has_anothers_wal():
                raise beside_anothers_wal(label)
            if stored_format(connection, label) is None:
                database.close()
                return False
            _guard(database, path, label)
            check_record(connection, label)
            if not has_caches(connection):
                connection.execute(CACHES.format(schema="temp")).fetchall()
    except BaseException:
        database.close()
        raise
    return True


def open_writer(path: Path, label: str, durability: Durability) -> Database:
    """Creates a missing log, and migrates an older one. Refuses any other file untouched."""
    _check_length(path, label)
    create_file(path, label)
    open_reader(path, label).close()
    if path.stat().st_nlink > 1:
        raise StorageError(
            f"The log {label!r} has a hard link, and SQLite would keep a WAL for each of its names "
            "and lose commits. Remove the other name, or write to a copy."
        )
    database = connect(path, apsw.SQLITE_OPEN_READWRITE, label)
    try:
        with database as connection:
            connection.pragma("page_size", PAGE_BYTES)  # Only a new file heeds it.
            if not connection.pragma("page_count"):
                connection.pragma("auto_vacuum", "incremental")  # Lets a deletion shrink the file.
            switch_to_wal(connection)
            connection.pragma("synchronous", durability)
            connection.pragma("fullfsync", durability == "full")
            is_ready = is_complete(connection, label)  # The first read makes the WAL.
            _guard(database, path, label)
        try:
            database.turn = WriteTurn(path, database.guard)
            with database as connection:
                make_durable(connection, path)
        except OSError as error:
            raise translate_error(error, label) from error
        if not is_ready:
            _complete(database, path, label)
    except BaseException:
        database.close()
        raise
    return database


def _complete(database: Database, path: Path, label: str) -> None:
    """Release 0.1 checks the format only as it opens a log, so none of it may have this open."""
    owners, guard = Owners(path), database.guard
    with database as connection, transaction(connection):
        is_older = stored_format(connection, label) not in (None, FORMAT_VERSION)
        complete_schema(connection, label, owners.is_alive)
        tries = 0
        while is_older and (
            owners.has_unmarked_runner() or (guard and guard.is_open_in_another_program())
        ):
            tries += 1
            if tries > _LEAVING_TRIES or not wait_for_lock(tries):
                raise open_in_earlier_release(label)


def _guard(database: Database, path: Path, label: str) -> None:
    """Call it after the first read, which may have waited for `restore` to swap the file."""
    try:
        if database.guard:
            if file_id(path) != database.guard.file:
                raise StorageError(f"The log {label!r} was replaced as it was opened. Try again.")
            database.guard.lock()
    except OSError as error:
        raise translate_error(error, label) from error


def create_file(path: Path, label: str) -> None:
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


def _check_length(path: Path, label: str) -> None:
    if sys.platform != "win32" and len(bytes(path)) > _PATH_BYTES_MAX:
        raise InvalidArgument(
            f"The log {label!r} has a full path of {len(bytes(path))} bytes, and SQLite allows "
            f"{_PATH_BYTES_MAX}. Choose a shorter one."
        )


def _check_is_file(path: Path, label: str) -> None:
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises where this says no.
        problem = "is a folder, not a log file" if os.path.isdir(path) else "does not exist"  # noqa: PTH112
        raise StorageError(f"The log {label!r} {problem}. Check the path.")
    if path.stat().st_size == 1:  # SQLite would take it for an empty database.
        raise not_a_log(label)


def _connect_to_read(path: Path, label: str) -> tuple[Database, bool]:
    """A connection, and whether it takes the file for one that never changes."""
    is_writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    has_wal, has_journal = (os.path.lexists(f"{path}-{side}") for side in ("wal", "journal"))
    if has_journal and is_writable:
        # A crash has cut short the switch to WAL mode, and nothing reads until that is rolled back.
        _refuse_foreign(path, label)
        return connect(path, apsw.SQLITE_OPEN_READWRITE, label), False
    if has_wal or has_journal:
        return connect(path, apsw.SQLITE_OPEN_READONLY, label), False
    if is_writable:
        # Reading creates the -wal and -shm files, and only a writable connection removes them.
        return connect(path, apsw.SQLITE_OPEN_READWRITE, label), False
    # Side files of this user's would shut the log's writers out. Immutable mode makes none.
    return connect(path, apsw.SQLITE_OPEN_READONLY, label, immutable=True), True


def _refuse_foreign(path: Path, label: str) -> None:
    """Raise if the file is not a log, without rolling it back. A torn header is let through."""
    with (
        closing(connect(path, apsw.SQLITE_OPEN_READONLY, label, immutable=True)) as database,
        database as connection,
        suppress(apsw.Error),
    ):
        stored_format(connection, label)


def connect(path: Path, flags: int, label: str, *, immutable: bool = False) -> Database:
    uri = uri_of(path.absolute()) + "?immutable=1" * immutable
    try:
        with ctrl_c.deferred, files_lock:
            _close_inherited(path, label)
            connection = apsw.Connection(uri, flags=flags | apsw.SQLITE_OPEN_URI)
            _open.add(database := Database(connection, label, FileGuard.join(path)))
    except (apsw.Error, OSError) as error:
        raise translate_error(error, label) from error
    with database:
        connection.set_busy_handler(wait_for_lock)
        # A stranger's log must not run anything of its own.
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_VIEW, 0)
        connection.config(apsw.SQLITE_DBCONFIG_TRUSTED_SCHEMA, 0)
        connection.pragma("cell_size_check", True)
        connection.pragma("secure_delete", True)  # Also zeroes where a row stood before it moved.
        connection.pragma("checkpoint_fullfsync", True)  # A reader may be the last to close.
    return database
