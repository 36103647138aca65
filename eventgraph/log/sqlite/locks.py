"""The locks that let processes share a log file, beyond those that SQLite takes itself.

- `FileGuard` keeps the WAL alive when other code in this process opens and closes the same file.
- `WriteTurn` makes writers take turns at the WAL, their checkpoints included.
- `Owners` tells a live runner from a dead one, by a lock that the OS frees when its process dies.
"""

import atexit
import errno
import os
import re
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import apsw

from eventgraph.core.errors import StorageError

# Keeping a log's WAL alive when other code in this process opens the same file.
#
# SQLite says "I am using this WAL" with POSIX locks, and closing any descriptor of a file drops all
# of a process's POSIX locks on it. After one look through Python's own `sqlite3`, the WAL would be
# deleted under us, and later commits lost. Linux has locks that belong to one descriptor, so there
# we hold the same two ranges with those as well.
#
# The same goes the other way: our closing drops that code's locks. So while it has the WAL open we
# go on holding ours. Otherwise it would be left with a deleted WAL, and delete a later one as it
# closed.


if sys.platform == "linux":
    import fcntl

_RANGES = {"": (0x40000002, 510), "-shm": (128, 1)}  # SQLite's shared lock; its dead man's switch.
_FLOCK = struct.Struct("hhqqi4x")
_WRITE_LOCK_BYTE = 120
_TO_WRITE = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_URI

files_lock = threading.RLock()
"""Held to open a connection, and to close any descriptor of a log."""


def file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _opened_by(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class FileGuard:
    """Holds those locks. A process has one per file, since closing a guard drops locks too."""

    def __init__(self, path: Path, file: tuple[int, int]) -> None:
        self._path, self.file = path, file
        self._users = 0
        self._descriptors: dict[str, int] = {}

    @classmethod
    def join(cls, path: Path) -> "FileGuard":
        """Call it for each new connection, and `leave` in the end."""
        file = file_id(path)
        with files_lock:
            _retire_unneeded()
            guard = _guards.get(file)
            if guard is None:
                guard = _guards[file] = cls(path, file)
            guard._users += 1
            return guard

    @property
    def is_in_place(self) -> bool:
        try:
            return file_id(self._path) == self.file and os.path.lexists(f"{self._path}-wal")
        except OSError:
            return False

    @property
    def has_left(self) -> bool:
        """Whether the file is gone from its path, and no other has taken over its side files."""
        return not os.path.lexists(self._path)

    def is_written_here(self) -> bool:
        """Whether any SQLite in this process has the write lock. Ours cannot see another's."""
        if sys.platform == "linux" and (descriptor := self._descriptors.get("-shm")) is not None:
            request = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, _WRITE_LOCK_BYTE, 1, 0)
            try:
                kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, request))
            except OSError:  # Not every file system has such locks.
                return False
            return bool(kind != fcntl.F_UNLCK and pid == os.getpid())
        return False

    def lock(self) -> None:
        """Call it once a connection has read from the file."""
        if sys.platform == "linux" and Path(f"{self._path}-shm").exists():
            with files_lock, suppress(OSError):
                for side in _RANGES.keys() - self._descriptors.keys():
                    self._descriptors[side] = os.open(f"{self._path}{side}", os.O_RDONLY)
                self._set_locks(held=True)

    def leave(self, disconnect: Callable[[], object]) -> None:
        """The last connection must be free to fold in the WAL as it closes."""
        with files_lock:
            self._users -= 1
            if self._users:
                disconnect()
                return
            sharers = self._sharers()
            if len(sharers) <= 1:  # All of apsw's connections share one.
                self._set_locks(held=False)
            try:
                disconnect()
            finally:
                if self._sharers(among=sharers):
                    self._set_locks(held=True)
                    self._fold_in_wal()
                else:
                    self._retire()

    def _sharers(self, among: list[int] | None = None) -> list[int]:
        """The process's other descriptors of the `-shm` file."""
        if (own := self._descriptors.get("-shm")) is None:
            return []
        if among is None:
            with suppress(OSError):
                among = [int(path.name) for path in Path("/proc/self/fd").iterdir()]
        file = _opened_by(own)
        return [other for other in among or () if other != own and _opened_by(other) == file]

    def _fold_in_wal(self) -> None:
        """Checkpoint, as the last connection would have done if our locks had let it."""
        if self.is_in_place:
            with (
                suppress(apsw.Error),
                closing(apsw.Connection(self._path.as_uri(), flags=_TO_WRITE)) as connection,
            ):
                connection.pragma("checkpoint_fullfsync", True)
                connection.pragma("wal_checkpoint")

    def _retire(self) -> None:
        del _guards[self.file]
        self._set_locks(held=False)
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _set_locks(self, *, held: bool) -> None:
        if sys.platform == "linux":
            kind = fcntl.F_RDLCK if held else fcntl.F_UNLCK
            for side, descriptor in self._descriptors.items():
                request = _FLOCK.pack(kind, os.SEEK_SET, *_RANGES[side], 0)
                with suppress(OSError):  # Not every file system has such locks.
                    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)


_guards: dict[tuple[int, int], FileGuard] = {}


def _retire_unneeded() -> None:
    """Retire the guards that stayed only for other code's connections, if those are closed."""
    for guard in list(_guards.values()):
        if not guard._users:
            with files_lock:
                if guard._descriptors and not (guard._users or guard._sharers()):
                    guard._retire()
                    guard._fold_in_wal()


def _disown_after_fork() -> None:
    """The locks are the parent's: they are not to be released, nor to outlive it."""
    while _guards:
        for descriptor in _guards.popitem()[1]._descriptors.values():
            os.close(descriptor)
    files_lock.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=files_lock.acquire,
        after_in_parent=files_lock.release,
        after_in_child=_disown_after_fork,
    )


@atexit.register
def _unlock_all() -> None:
    """Let go at exit, so that a log which was never closed still ends up as one file."""
    _retire_unneeded()
    for guard in list(_guards.values()):
        guard._set_locks(held=False)


# A log's WAL, and taking turns at it.
#
# SQLite has a write lock of its own, but two things call for another around it:
#
# - SQLite lets go of its lock before it checkpoints. Among busy writers a checkpoint then never
#   catches up, and the WAL grows without end.
# - It is a POSIX lock, which the process loses in the middle of a commit if any of its code closes
#   the same file, as Python's `sqlite3` does. Two processes would then write the same frames.


BUSY_TIMEOUT_S = 60.0
WAL_BYTES_KEPT = 8 * 2**20
"""A WAL that has grown past this, behind a slow reader, is cut back when it starts over."""

_PAUSE_S = 0.001
_PIECE_BYTES = 2**20


def wait_for_lock(tries: int) -> bool:
    # SQLite's own handler backs off to 100 ms, so a busy writer starves the others, and it
    # sleeps where Ctrl-C cannot reach.
    time.sleep(_PAUSE_S)
    return tries * _PAUSE_S < BUSY_TIMEOUT_S


def switch_to_wal(connection: apsw.Connection) -> None:
    tries = 0
    while True:
        try:
            connection.pragma("journal_mode", "wal")
            break
        except apsw.BusyError:  # Two creators meet, and SQLite skips the busy handler.
            tries += 1
            if not wait_for_lock(tries):
                raise
    connection.pragma("journal_size_limit", WAL_BYTES_KEPT)


def make_durable(connection: apsw.Connection, log: Path) -> None:
    """Put on the disk what earlier writers left in the WAL, and empty it unless it is being read.

    A writer that was killed before its sync leaves a commit that can be read, and yet lost. If
    its sync failed, Linux may even show writes that it has dropped, and that no later sync stores.
    So the WAL is written again, before a checkpoint or a commit builds on it.
    """
    wal = Path(f"{log}-wal")
    if not wal.stat().st_size:
        return
    connection.execute("BEGIN IMMEDIATE")  # Keeps out writers that do not take turns with ours.
    try:
        write_again(wal)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        return  # Without room, the log must still open.
    finally:
        connection.execute("ROLLBACK")
    with suppress(apsw.FullError):
        empty_wal(connection)


def write_again(path: Path) -> None:
    """Each byte keeps its value, so a write that is torn does no harm."""
    with path.open("r+b") as file:
        while piece := file.read(_PIECE_BYTES):
            file.seek(-len(piece), os.SEEK_CUR)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())


def empty_wal(connection: apsw.Connection, wait_ms: int = 0) -> bool:
    """Fold the WAL into the log and cut it to nothing. False if a reader still needs it.

    Every other writer waits for as long as this one does.
    """
    connection.set_busy_timeout(wait_ms)
    try:
        connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
    except apsw.BusyError:
        return False
    finally:
        connection.set_busy_handler(wait_for_lock)
    return True


if sys.platform == "win32":

    class WriteTurn:
        """Locks on Windows belong to a handle, and an open one would keep the WAL from going."""

        def __init__(self, log: Path) -> None: ...
        def take(self) -> None: ...
        def give_up(self) -> None: ...
        def close(self) -> None: ...

else:
    import fcntl

    class WriteTurn:
        """An flock on the `-wal` file, which SQLite itself never locks."""

        def __init__(self, log: Path) -> None:
            self._descriptor = os.open(f"{log}-wal", os.O_RDONLY)

        def take(self) -> None:
            tries = 0
            while True:
                try:
                    return fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    tries += 1
                    if not wait_for_lock(tries):
                        raise apsw.BusyError from None

        def give_up(self) -> None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

        def close(self) -> None:
            os.close(self._descriptor)


# Who is alive. An open log holds one file lock, which the OS frees when its process dies.
#
# An owner is named `token.serial`: the token names the lock file, and the serial one running call.


_OWNER = re.compile(r"([0-9a-f]{16})\.[0-9]+")
_held: "weakref.WeakSet[_LockFile]" = weakref.WeakSet()

if sys.platform == "win32":
    import msvcrt

    def _try_lock(descriptor: int, *, exclusive: bool) -> bool:
        os.lseek(descriptor, 2**20, os.SEEK_SET)  # Past the text, which a lock would hide.
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        finally:
            os.lseek(descriptor, 0, os.SEEK_SET)
        return True

else:
    import fcntl

    def _try_lock(descriptor: int, *, exclusive: bool) -> bool:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _disown_after_fork() -> None:
        # A child shares its parent's locks, and would keep a dead parent looking alive.
        for lock in list(_held):
            if lock.release.detach():
                os.close(lock.descriptor)

    os.register_at_fork(after_in_child=_disown_after_fork)


def _unlock(descriptor: int, path: Path) -> None:
    os.close(descriptor)
    with suppress(OSError):
        path.unlink()


class _LockFile:
    """Held while the log is open. Its text lists the owners that gave up without saying so."""

    def __init__(self, path: Path, mode: int) -> None:
        self.descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR | os.O_APPEND, mode)
        self.release = weakref.finalize(self, _unlock, self.descriptor, path)
        _held.add(self)
        # Another process's sweep may take the new file for a dead owner's, before we lock it.
        self.taken = _try_lock(self.descriptor, exclusive=True) and path.exists()
        self.note("")  # Reserves a disk block, for notes to be written when the disk is full.

    def note(self, owner: str) -> None:
        with suppress(OSError):
            os.write(self.descriptor, f"{owner}\n".encode())


class Owners:
    """The owners of one open log. `path` is None for a log in memory."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._token = ""
        self._file: _LockFile | None = None
        self._serials = count(1)
        self._running: set[str] = set()
        self._lock = threading.RLock()

    def claim(self) -> str:
        with self._lock:
            if not self._token:
                self._take_lock()
            owner = f"{self._token}.{next(self._serials)}"
            self._running.add(owner)
            return owner

    def release(self, owner: str, *, logged: bool) -> None:
        with self._lock:
            self._running.discard(owner)
            if logged or self._file is None:
                return
            if self._running:
                self._file.note(owner)
            else:
                self.close()

    def is_alive(self, owner: str) -> bool:
        match = _OWNER.fullmatch(owner)  # It comes from the log, and becomes part of a path.
        if match is None or self._path is None or match[1] == self._token:
            return owner in self._running
        try:
            with self._lock_path(match[1]).open("rb") as file:
                dead = _try_lock(file.fileno(), exclusive=False)
                return not dead and owner.encode() not in file.read().split()
        except FileNotFoundError:
            return False
        except PermissionError:
            return True  # Unknown, and a second runner would be the worse mistake.

    def close(self) -> None:
        with self._lock:
            if self._file:
                self._file.release()
            self._token, self._file = "", None

    def _lock_path(self, token: str) -> Path:
        return Path(f"{self._path}-owner-{token}")

    def _take_lock(self) -> None:
        token = os.urandom(8).hex()
        if self._path is not None:
            try:
                self._sweep(self._path)
                mode = self._path.stat().st_mode & 0o666
                while not (file := _LockFile(self._lock_path(token), mode)).taken:
                    file.release()
                    token = os.urandom(8).hex()
            except OSError as error:
                raise StorageError(
                    f"A lock file cannot be made beside {str(self._path)!r}: {error.strerror}. "
                    "Running a thread needs a writable folder with some free space."
                ) from error
            self._file = file
        self._token = token

    def _sweep(self, log: Path) -> None:
        """Remove the lock files of dead processes."""
        pattern = re.compile(re.escape(log.name) + "-owner-[0-9a-f]{16}")
        for path in log.parent.iterdir():
            if pattern.fullmatch(path.name):
                with suppress(OSError), path.open("rb") as file:
                    if _try_lock(file.fileno(), exclusive=False):
                        path.unlink()
