"""Putting another file in a log's place.

A log is up to three files, and only one name can change at a time. So the steps are ordered such
that a kill after any of them leaves the old log or the new one, whole:

1. Lock the log. That fails if anyone has it open.
2. Copy its files, byte for byte, to a new name. The main file appears last.
3. Fold the WAL into the main file, and remove the side files.
4. Rename the new file over it.

Only step 3 asks SQLite, and it may fail, so a log can be too damaged to open and still be replaced.
"""

import errno
import os
import shutil
import signal
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import BinaryIO

import apsw

from eventgraph.core.errors import InvalidArgument, StorageError
from eventgraph.log.drafts import publish, sync_folder
from eventgraph.log.sqlite.errors import not_a_log
from eventgraph.log.sqlite.guard import files_lock, is_open_here
from eventgraph.log.sqlite.schema import APPLICATION_ID

if sys.platform != "win32":
    import fcntl

_MAIN = ""
_KEPT = ("-wal", "-journal", _MAIN)
_REMOVED = ("-search", "-search-journal", "-triage", "-triage-journal", "-wal", "-journal", "-shm")

# SQLite's file header.
_MAGIC = b"SQLite format 3\0"
_HEADER_BYTES = 100
_WRITE_VERSION, _SCHEMA_COOKIE, _APPLICATION = slice(18, 19), slice(40, 44), slice(68, 72)


def check_is_replaceable(log: Path, label: str) -> None:
    """Raise what `replace_log` would raise now, before anyone spends time on a new file."""
    with files_lock, ExitStack() as stack:
        _take(log, label, stack)


def replace_log(log: Path, label: str, draft: Path) -> Path | None:
    """Returns where the old log is kept, if there was one. `draft` is in a scratch folder."""
    with files_lock, ExitStack() as stack:
        files = _take(log, label, stack)
        kept = _keep(log, files, draft.parent)
        if _MAIN in files:
            _copy_access(log, draft)
            _fold_in_side_files(log, _header(files[_MAIN]))
        # Closing SQLite's connection has dropped the lock, and someone may be waiting for it.
        _lock(files.values(), label)
        if sys.platform == "win32":
            stack.close()  # Windows removes no open file, which also keeps others' files safe.
        for side in _REMOVED:
            Path(f"{log}{side}").unlink(missing_ok=True)
        sync_folder(log.parent)
        publish(draft, log)
    return kept


# Having the log to ourselves


def _take(log: Path, label: str, stack: ExitStack) -> dict[str, BinaryIO]:
    """Open and lock the log's files that exist, by suffix. A deleted log may still be in use."""
    if log.exists() and not log.is_file():
        raise InvalidArgument(f"{label!r} is a folder or a device. Name a log file.")
    if is_open_here(log):  # Asked first, since closing the file would drop that one's locks.
        raise _in_use(label)
    files: dict[str, BinaryIO] = {}
    for side in (_MAIN, "-shm"):
        with suppress(FileNotFoundError):
            files[side] = stack.enter_context(Path(f"{log}{side}").open("r+b"))  # noqa: SIM115
    _lock(files.values(), label)
    if _MAIN in files and _is_other_database(_header(files[_MAIN])):
        raise not_a_log(label)
    return files


def _lock(files: Iterable[BinaryIO], label: str) -> None:
    """Each connection to a log in WAL mode holds a lock on it, even while it is idle."""
    if sys.platform != "win32":
        for file in files:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise _in_use(label) from None
            if _is_open_elsewhere(file):
                raise _in_use(label)


def _is_open_elsewhere(file: BinaryIO) -> bool:
    """Finds those who hold no lock: Linux grants a lease only to a file's sole opener."""
    if sys.platform == "linux":
        try:
            # An opener signals the lease's holder, by default with a signal that would end it.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:  # Any other error means that there are no leases here.
            return error.errno == errno.EAGAIN
    return False


def _in_use(label: str) -> StorageError:
    return StorageError(
        f"The log {label!r} is in use, and was left as it is. Stop every program that has it "
        "open, idle workers and viewers too, then restore again."
    )


def _header(main: BinaryIO) -> bytes:
    main.seek(0)
    return main.read(_HEADER_BYTES)


def _is_other_database(header: bytes) -> bool:
    """A new log has its tables and its id only in the WAL, and a damaged one may have no header."""
    has_tables = header.startswith(_MAGIC) and any(header[_SCHEMA_COOKIE])
    return has_tables and header[_APPLICATION] not in (APPLICATION_ID.to_bytes(4), b"")


# The old log


def _keep(log: Path, files: Mapping[str, BinaryIO], scratch: Path) -> Path | None:
    sides = [side for side in _KEPT if Path(f"{log}{side}").exists()]
    for side in sides:
        with ExitStack() as stack:
            # A second descriptor of the main file would drop the lock as it closed.
            source = files.get(side) or stack.enter_context(Path(f"{log}{side}").open("rb"))
            source.seek(0)
            (copy := scratch / f"kept{side}").touch(mode=0o600)
            shutil.copyfileobj(source, stack.enter_context(copy.open("wb")))
    kept = _unused_name(log)
    for side in sides:
        publish(scratch / f"kept{side}", Path(f"{kept}{side}"))
    return Path(f"{kept}{sides[-1]}") if sides else None


def _unused_name(log: Path) -> Path:
    stem = f"{log}-replaced-{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return Path(next(n for n in names if not any(os.path.lexists(n + side) for side in _KEPT)))


def _copy_access(log: Path, draft: Path) -> None:
    """Whoever could use the old log can use the new one, also if root restores it."""
    if sys.platform != "win32":
        status = log.stat()
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(PermissionError):
                os.chown(draft, owner, group)
    shutil.copymode(log, draft)


def _fold_in_side_files(log: Path, header: bytes) -> None:
    """Make the main file whole by itself, unless it is too damaged or the WAL is another's."""
    has_own_wal = header[_WRITE_VERSION] == b"\2"
    if not Path(f"{log}-wal" if has_own_wal else f"{log}-journal").exists():
        return
    no_locks = "win32-none" if sys.platform == "win32" else "unix-none"  # The caller holds them.
    with (
        suppress(apsw.CorruptError, apsw.NotADBError, apsw.SQLError, UnicodeDecodeError),
        closing(apsw.Connection(str(log), apsw.SQLITE_OPEN_READWRITE, no_locks)) as connection,
    ):
        connection.pragma("locking_mode", "exclusive")
        connection.pragma("checkpoint_fullfsync", True)
        connection.pragma("wal_checkpoint", "truncate")
