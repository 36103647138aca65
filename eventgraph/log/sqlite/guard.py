"""Keeps a log's WAL alive when other code in this process opens the same file.

SQLite says "I am using this WAL" with POSIX locks, and closing any descriptor of a file drops all
of a process's POSIX locks on it. After one look through Python's own `sqlite3`, the WAL would be
deleted under us, and later commits lost. Linux has locks that belong to one descriptor, so there
we hold the same two ranges with those as well.

The same goes the other way: our closing drops that code's locks. So while it has the WAL open we go
on holding ours. Otherwise it would be left with a deleted WAL, and delete a later one as it closed.
"""

import atexit
import os
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import apsw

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


class Guard:
    """One for each file in the process, since closing its own descriptors drops locks too."""

    def __init__(self, path: Path, file: tuple[int, int]) -> None:
        self._path, self.file = path, file
        self._users = 0
        self._descriptors: dict[str, int] = {}

    @classmethod
    def join(cls, path: Path) -> "Guard":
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
        """As the last connection would have, had our locks let it."""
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


_guards: dict[tuple[int, int], Guard] = {}


def _retire_unneeded() -> None:
    """The guards that stayed for other code's connections, once those are closed."""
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
    """So that a log which was never closed still ends up as one file."""
    _retire_unneeded()
    for guard in list(_guards.values()):
        guard._set_locks(held=False)
