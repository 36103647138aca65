"""Who is alive. An open log holds one file lock, which the OS frees when its process dies.

An owner is named `token.serial`: the token names the lock file, and the serial one running call.
"""

import os
import re
import sys
import threading
import weakref
from contextlib import suppress
from itertools import count
from pathlib import Path

from eventgraph.core.errors import StorageError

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
