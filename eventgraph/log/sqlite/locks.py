"""The locks that let processes share a log file, beyond SQLite's own and those of `guard.py`.

- `WriteTurn` makes writers take turns at the WAL, their checkpoints included.
- `Owners` tells a live runner from a dead one, by locks that the OS frees when its process dies.
"""

import errno
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

import apsw

from eventgraph.core.errors import StorageError
from eventgraph.log import ctrl_c
from eventgraph.log.sqlite.guard import FileGuard, guard_of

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

REWRITING = "rewriting"
"""The mark of a process that rewrites the whole log. Writers wait however long that takes."""

_PAUSE_S = 0.001
_PIECE_BYTES = 2**20


def wait_for_lock(tries: int) -> bool:
    # SQLite's own handler backs off to 100 ms, so a busy writer starves the others, and it
    # sleeps where Ctrl-C cannot reach.
    time.sleep(_PAUSE_S)
    ctrl_c.deferred.check()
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

        def __init__(self, log: Path, guard: FileGuard | None) -> None: ...
        def take(self) -> None: ...
        def give_up(self) -> None: ...
        def close(self) -> None: ...

else:
    import fcntl

    class WriteTurn:
        """An flock on the `-wal` file, which SQLite itself never locks."""

        def __init__(self, log: Path, guard: FileGuard | None) -> None:
            self._descriptor, self._guard = os.open(f"{log}-wal", os.O_RDONLY), guard

        def take(self) -> None:
            tries = 0
            while True:
                try:
                    return fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    tries = 0 if self._guard and self._guard.is_marked(REWRITING) else tries + 1
                    if not wait_for_lock(tries):
                        raise apsw.BusyError from None

        def give_up(self) -> None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

        def close(self) -> None:
            os.close(self._descriptor)


# Who is alive. An open log holds one file lock, which the OS frees when its process dies.
#
# It also marks the log itself (see `guard.py`), since a lock file can be deleted, or be unreadable
# to another user. The file serves where there are no marks, and is all that release 0.1 holds.
#
# An owner is named `token.serial`: the token names the locks, and the serial one running call.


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


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        return not _try_lock(file.fileno(), exclusive=False)


def _unlock(descriptor: int, path: Path) -> None:
    os.close(descriptor)
    with suppress(OSError):
        path.unlink()


class _LockFile:
    """Held while the log is open. Its text lists the owners that gave up without saying so."""

    def __init__(self, path: Path, log: os.stat_result) -> None:
        self.path, mode = path, log.st_mode & 0o666
        self.descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR | os.O_APPEND, mode)
        self.release = weakref.finalize(self, _unlock, self.descriptor, path)
        _held.add(self)
        # Another process's sweep may take the new file for a dead owner's, before we lock it.
        self.taken = _try_lock(self.descriptor, exclusive=True) and path.exists()
        self.note("")  # Reserves a disk block, for notes to be written when the disk is full.
        if sys.platform != "win32":
            with suppress(OSError):  # Whoever may use the log may read it, and sweep it.
                os.fchmod(self.descriptor, mode)
                os.fchown(self.descriptor, -1 if os.geteuid() else log.st_uid, log.st_gid)

    def note(self, owner: str) -> None:
        with suppress(OSError):
            os.write(self.descriptor, f"{owner}\n".encode())


def _unmark(guard: FileGuard, names: list[str]) -> None:
    for name in names:
        guard.mark(name, held=False)


class _Marks:
    """An open log's marks: its token, and then the owners that gave up without saying so."""

    def __init__(self, guard: FileGuard) -> None:
        self._guard, self._names = guard, list[str]()
        self.release = weakref.finalize(self, _unmark, guard, self._names)

    def add(self, name: str) -> None:
        self._names.append(name)
        self._guard.mark(name)


class Owners:
    """The owners of one open log. `path` is None for a log in memory."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._token = ""
        self._file: _LockFile | None = None
        self._marks: _Marks | None = None
        self._serials = count(1)
        self._running: set[str] = set()
        self._lock = threading.RLock()

    def claim(self) -> str:
        with self._lock:
            if not self._token or (self._file and not os.path.lexists(self._file.path)):
                with ctrl_c.deferred:
                    self._take_locks()
            owner = f"{self._token}.{next(self._serials)}"
            self._running.add(owner)
            return owner

    def release(self, owner: str, *, logged: bool) -> None:
        with self._lock:
            self._running.discard(owner)
            if logged or self._file is None:
                return
            if not self._running:
                self.close()
                return
            self._file.note(owner)
            if self._marks:
                self._marks.add(owner)

    def is_alive(self, owner: str) -> bool:
        match = _OWNER.fullmatch(owner)  # It comes from the log, and becomes part of a path.
        if match is None or self._path is None or match[1] == self._token:
            return owner in self._running
        guard = guard_of(self._path)
        is_marked = guard.is_marked(match[1]) if guard else None
        if guard and is_marked:
            return not guard.is_marked(owner)
        try:
            with self._lock_path(match[1]).open("rb") as file:
                dead = _try_lock(file.fileno(), exclusive=False)
                return not dead and owner.encode() not in file.read().split()
        except FileNotFoundError:
            return False
        except PermissionError:
            return is_marked is None  # If it is unknown, a second runner is the worse mistake.

    def has_unmarked_runner(self) -> bool:
        """Whether a process holds a lock file but no mark, as those of release 0.1 do."""
        guard = guard_of(self._path) if self._path else None
        for token, path in self._lock_files():
            with suppress(OSError):
                if not (guard and guard.is_marked(token)) and _is_locked(path):
                    return True
        return False

    def close(self) -> None:
        with ctrl_c.deferred, self._lock:
            for held in (self._file, self._marks):
                if held:
                    held.release()
            self._token, self._file, self._marks = "", None, None

    def _lock_path(self, token: str) -> Path:
        return Path(f"{self._path}-owner-{token}")

    def _lock_files(self) -> Iterator[tuple[str, Path]]:
        """Each lock file beside the log, after its token."""
        if log := self._path:
            pattern = re.compile(re.escape(log.name) + "-owner-([0-9a-f]{16})")
            for path in log.parent.iterdir():
                if match := pattern.fullmatch(path.name):
                    yield match[1], path

    def _take_locks(self) -> None:
        """Take them for the first time, or again after the lock file was deleted."""
        if not self._running:
            self.close()
        token = self._token or os.urandom(8).hex()
        if self._path is not None:
            if self._marks is None and (guard := guard_of(self._path)):
                self._marks = _Marks(guard)
                self._marks.add(token)
            try:
                self._sweep()
                self._make_lock_file(token, self._path.stat())
            except OSError as error:
                raise StorageError(
                    f"A lock file cannot be made beside {str(self._path)!r}: {error.strerror}. "
                    "Running a thread needs a writable folder with some free space."
                ) from error
        self._token = token

    def _make_lock_file(self, token: str, log: os.stat_result) -> None:
        if self._file:
            self._file.release()
        tries = count()
        while not (file := _LockFile(self._lock_path(token), log)).taken:
            file.release()
            while os.path.lexists(file.path) and wait_for_lock(next(tries)):
                self._sweep()  # On Windows it stays for as long as the other has it open.
        self._file = file

    def _sweep(self) -> None:
        """Remove the lock files of dead processes."""
        for _, path in self._lock_files():
            with suppress(OSError):
                with path.open("rb") as file:
                    if not _try_lock(file.fileno(), exclusive=False):
                        continue
                    with suppress(PermissionError):  # Under the lock, which its maker then misses.
                        path.unlink()
                        continue
                path.unlink()  # Windows deletes no file that is open, here or in its maker.
