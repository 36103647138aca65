"""Keeps a log's WAL alive when other code in this process opens the same file.

SQLite says "I am using this WAL" with POSIX locks, and closing any descriptor of a file drops all
of a process's POSIX locks on it. After one look through Python's own `sqlite3`, the WAL would be
deleted under us, and later commits lost. Linux has locks that belong to one descriptor, so there
we hold the same two ranges with those as well.
"""

import atexit
import os
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

if sys.platform == "linux":
    import fcntl

_RANGES = {"": (0x40000002, 510), "-shm": (128, 1)}  # SQLite's shared lock; its dead man's switch.
_FLOCK = struct.Struct("hhqqi4x")
_WRITE_LOCK_BYTE = 120

files_lock = threading.RLock()
"""Held to open a connection, and to close any descriptor of a log."""


def file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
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
        with files_lock, ExitStack() as afterwards:
            self._users -= 1
            if not self._users:
                del _guards[self.file]
                self._set_locks(held=False)
                for descriptor in self._descriptors.values():
                    afterwards.callback(os.close, descriptor)
            disconnect()

    def _set_locks(self, *, held: bool) -> None:
        if sys.platform == "linux":
            kind = fcntl.F_RDLCK if held else fcntl.F_UNLCK
            for side, descriptor in self._descriptors.items():
                request = _FLOCK.pack(kind, os.SEEK_SET, *_RANGES[side], 0)
                with suppress(OSError):  # Not every file system has such locks.
                    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)


_guards: dict[tuple[int, int], Guard] = {}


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
    for guard in list(_guards.values()):
        guard._set_locks(held=False)
