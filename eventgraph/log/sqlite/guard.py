"""Locks on a log's files that nothing else in this process can drop.

SQLite says "I am using this WAL" with POSIX locks, and closing any descriptor of a file drops all
of a process's POSIX locks on it. After one look through Python's own `sqlite3`, or a node that
reads the log's folder, the WAL would be deleted under us, and later commits lost. So a `FileGuard`
holds the same locks in a way that outlasts a close:

    Linux, macOS    with locks that belong to one descriptor
    other systems   through a small child process, which ends with this one
    Windows         not at all, since there SQLite's own locks belong to a handle

The same goes the other way: our closing drops that code's locks. So while it has the WAL open we
go on holding ours. Otherwise it would be left with a deleted WAL, and delete a later one as it
closed.

A guard also holds *marks*: locks far past the end of the log, each of which stands for a name.
Whoever may read the log sees them, nobody can delete one, and they go when their process dies.
"""

import atexit
import os
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

import apsw

if TYPE_CHECKING:
    from subprocess import Popen

_SHARED_FIRST, _SHARED_LAST = 0x40000002, 0x400001FF
"""The bytes of the log that every connection locks. The last to close must get them all."""
_IN_USE = {"": _SHARED_FIRST, "-shm": 128}
"""The byte of each file whose lock says that the WAL is in use."""
_WRITE_LOCK_BYTE = 120
_MARKS_FIRST = 2**62
_THIS_RELEASE = "format 2"
_TO_WRITE = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_URI
_HAS_POSIX_LOCKS = sys.platform != "win32"
_OWN_DESCRIPTORS = Path("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")

files_lock = threading.RLock()
"""Held to open a connection, and to close any descriptor of a log."""


def file_id(path: Path | str) -> tuple[int, int]:
    status = os.stat(path)  # noqa: PTH116
    return status.st_dev, status.st_ino


def uri_of(path: PurePath) -> str:
    """SQLite refuses a URI with a host, so that of a Windows share becomes part of the path."""
    uri = path.as_uri()
    return uri if uri.startswith("file:///") else uri.replace("file://", "file:////", 1)


# Locks that belong to a descriptor. Each call raises OSError where there are none.


if sys.platform != "win32":
    import fcntl

    # The commands, `struct flock`, and the order of its fields.
    if sys.platform == "linux":
        _SET, _GET = fcntl.F_OFD_SETLK, fcntl.F_OFD_GETLK
        _FLOCK, _KIND, _PID = struct.Struct("hhqqi4x"), 0, 4

        def _request(kind: int, byte: int) -> bytes:
            return _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0)

    else:
        _SET, _GET = (90, 92) if sys.platform == "darwin" else (-1, -1)
        _FLOCK, _KIND, _PID = struct.Struct("qqihh8x"), 3, 2

        def _request(kind: int, byte: int) -> bytes:
            return _FLOCK.pack(byte, 1, 0, kind, os.SEEK_SET)

    # Each commit asks this, and nearly always gets this answer.
    _WHO_WRITES = _request(fcntl.F_WRLCK, _WRITE_LOCK_BYTE)
    _NOBODY_WRITES = _request(fcntl.F_UNLCK, _WRITE_LOCK_BYTE)


def _set_lock(descriptor: int, byte: int, *, held: bool) -> None:
    fcntl.fcntl(descriptor, _SET, _request(fcntl.F_RDLCK if held else fcntl.F_UNLCK, byte))


def _holder(descriptor: int, byte: int, *, only_others: bool = False) -> int | None:
    """The process id of some lock on the byte, -1 if it has none, or None if there is no lock."""
    command = fcntl.F_GETLK if only_others else _GET
    return _pid_in(fcntl.fcntl(descriptor, command, _request(fcntl.F_WRLCK, byte)))


def _pid_in(reply: bytes) -> int | None:
    found = _FLOCK.unpack(reply)
    return None if found[_KIND] == fcntl.F_UNLCK else int(found[_PID])


def _mark_byte(name: str) -> int:
    return _MARKS_FIRST + int.from_bytes(sha256(name.encode()).digest()[:7])


def _opened_by(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


# Locks that a child process holds.


# It answers each "?" with whether anyone has the write lock, which is in the last of its files.
_KEEPER = f"""
import fcntl, os, sys
for lock in sys.argv[1:]:
    descriptor, byte = map(int, lock.split(":"))
    fcntl.lockf(descriptor, fcntl.LOCK_SH, 1, byte)
os.write(1, b"!")
while os.read(0, 1) == b"?":
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, {_WRITE_LOCK_BYTE})
    except OSError:
        os.write(1, b"y")
    else:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, {_WRITE_LOCK_BYTE})
        os.write(1, b"n")
"""


def _start_keeper(bytes_by_descriptor: dict[int, int]) -> "Popen[bytes]":
    """A process that holds those locks until its input is closed. Ctrl-C does not reach it."""
    from subprocess import PIPE, Popen  # Slow to import.

    locks = [f"{descriptor}:{byte}" for descriptor, byte in bytes_by_descriptor.items()]
    keeper = Popen(
        [sys.executable, "-I", "-S", "-c", _KEEPER, *locks],
        bufsize=0,
        stdin=PIPE,
        stdout=PIPE,
        pass_fds=list(bytes_by_descriptor),
        start_new_session=True,
    )
    assert keeper.stdout
    if not keeper.stdout.read(1):
        keeper.communicate()
        raise OSError("its files cannot be locked")
    return keeper


class FileGuard:
    """Holds those locks. A process has one per file, since closing a guard drops locks too."""

    def __init__(self, path: Path, file: tuple[int, int]) -> None:
        self._path, self.file = path, file
        self._users = 0
        self._descriptors: dict[str, int] = {}
        self._keeper: Popen[bytes] | None = None
        self._marks: set[str] = set()

    @classmethod
    def join(cls, path: Path) -> "FileGuard":
        """Call it for each new connection, before it reads, and `leave` in the end."""
        file = file_id(path)
        with files_lock:
            _retire_unneeded()
            guard = _guards.get(file)
            if guard is None:
                guard = cls(path, file)
                if _HAS_POSIX_LOCKS:
                    guard._descriptors[""] = os.open(path, os.O_RDONLY)
                guard.mark(_THIS_RELEASE)
                _guards[file] = guard
            guard._users += 1
            return guard

    @property
    def is_in_place(self) -> bool:
        try:
            os.lstat(f"{(path := str(self._path))}-wal")
            return file_id(path) == self.file
        except OSError:
            return False

    @property
    def has_left(self) -> bool:
        """Whether the file is gone from its path, and no other has taken over its side files."""
        return not os.path.lexists(self._path)

    def has_anothers_wal(self) -> bool:
        """Whether a file that is not in WAL mode, as a backup is not, lies beside a WAL."""
        with suppress(OSError):
            if Path(f"{self._path}-wal").stat().st_size:
                if _HAS_POSIX_LOCKS:
                    header = os.pread(self._descriptors[""], 20, 0)
                else:
                    with self._path.open("rb", buffering=0) as file:
                        header = file.read(20)
                return header.startswith(b"SQLite format 3\0") and header[18:] == b"\1\1"
        return False

    def is_written_here(self) -> bool:
        """Whether any SQLite in this process has the write lock. Ours cannot see another's."""
        if (descriptor := self._descriptors.get("-shm")) is None:
            return False
        try:
            if (keeper := self._keeper) and keeper.stdin and keeper.stdout:
                with files_lock:
                    keeper.stdin.write(b"?")
                    return keeper.stdout.read(1) == b"y"
            reply = fcntl.fcntl(descriptor, _GET, _WHO_WRITES)
            return reply != _NOBODY_WRITES and _pid_in(reply) == os.getpid()
        except OSError:
            return False

    def is_open_in_another_program(self) -> bool:
        """Whether other processes have the log open, and none of them is of this release."""
        if (descriptor := self._descriptors.get("")) is None:
            return False
        try:
            is_open = _holder(descriptor, _SHARED_LAST, only_others=True) is not None
            return is_open and _holder(descriptor, _mark_byte(_THIS_RELEASE)) is None
        except OSError:
            return False

    def mark(self, name: str, *, held: bool = True) -> None:
        with files_lock, suppress(OSError):
            if (descriptor := self._descriptors.get("")) is not None:
                _set_lock(descriptor, _mark_byte(name), held=held)
                (self._marks.add if held else self._marks.discard)(name)

    def is_marked(self, name: str) -> bool | None:
        """Whether any process holds that mark. None where there are no marks."""
        with files_lock, suppress(OSError):
            if (descriptor := self._descriptors.get("")) is not None:
                return name in self._marks or _holder(descriptor, _mark_byte(name)) is not None
        return None

    def lock(self) -> None:
        """Call it once a connection has read from the file."""
        if _HAS_POSIX_LOCKS and Path(f"{self._path}-shm").exists():
            with files_lock:
                if "-shm" not in self._descriptors:
                    self._descriptors["-shm"] = os.open(f"{self._path}-shm", os.O_RDONLY)
                self._hold()

    def leave(self, disconnect: Callable[[], object]) -> None:
        """The last connection must be free to fold in the WAL as it closes."""
        with files_lock:
            self._users -= 1
            if self._users:
                disconnect()
                return
            sharers = self._sharers()
            if len(sharers) <= 1:  # All of apsw's connections share one.
                self._let_go()
            try:
                disconnect()
            finally:
                if self._sharers(among=sharers):
                    with suppress(OSError):
                        self._hold()
                    self._fold_in_wal()
                else:
                    self._retire()

    def _sharers(self, among: list[int] | None = None) -> list[int]:
        """The process's other descriptors of the `-shm` file."""
        if (own := self._descriptors.get("-shm")) is None:
            return []
        if among is None:
            with suppress(OSError):
                among = [int(path.name) for path in _OWN_DESCRIPTORS.iterdir()]
        file = _opened_by(own)
        return [other for other in among or () if other != own and _opened_by(other) == file]

    def _fold_in_wal(self) -> None:
        """Checkpoint, as the last connection would have done if our locks had let it."""
        if self.is_in_place:
            with (
                suppress(apsw.Error),
                closing(apsw.Connection(uri_of(self._path), flags=_TO_WRITE)) as connection,
            ):
                connection.pragma("checkpoint_fullfsync", True)
                connection.pragma("wal_checkpoint")

    def _retire(self) -> None:
        del _guards[self.file]
        self._let_go()
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _hold(self) -> None:
        locks = {descriptor: _IN_USE[side] for side, descriptor in self._descriptors.items()}
        try:
            for descriptor, byte in locks.items():
                _set_lock(descriptor, byte, held=True)
        except BlockingIOError:
            pass  # Another process is rebuilding the `-shm` file, which a mere reader leaves to it.
        except OSError:
            self._keeper = self._keeper or _start_keeper(locks)

    def _let_go(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper:
            keeper.communicate(b"!")
        for side, descriptor in self._descriptors.items():
            with suppress(OSError):
                _set_lock(descriptor, _IN_USE[side], held=False)

    def _disown(self) -> None:
        self._close_descriptors()
        if self._keeper and self._keeper.stdin:
            self._keeper.stdin.close()
            self._keeper.poll()  # It is not this process's child, so it counts as ended.
        self._keeper = None


_guards: dict[tuple[int, int], FileGuard] = {}


def guard_of(path: Path) -> FileGuard | None:
    """The guard of a file that this process has open."""
    try:
        return _guards.get(file_id(path))
    except OSError:
        return None


def is_open_here(path: Path) -> bool:
    _retire_unneeded()
    return guard_of(path) is not None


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
        _guards.popitem()[1]._disown()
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
        guard._let_go()
