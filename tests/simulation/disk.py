"""A disk that records what SQLite does to it, fails on cue, and loses power.

`Disk` is an apsw VFS over real files. `Platter` plays its record back, and so gives the files that
a kill or a power loss would have left at any moment.
"""

import errno
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import apsw

from eventgraph.log.sqlite import locks

SECTOR_BYTES = 512


def folder_in_memory():
    return tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None)


class Operation(NamedTuple):
    kind: str
    """One of "write", "truncate", "delete", "sync" and "failed sync"."""
    file: str
    offset: int = 0
    data: bytes = b""


@dataclass
class Fault:
    """After `skip` calls of its kind, the next `count` fail."""

    kind: str
    skip: int
    count: int
    struck: bool = False

    def strikes(self, *kinds):
        if self.kind not in kinds:
            return False
        self.skip -= 1
        is_due = -self.count <= self.skip < 0
        self.struck |= is_due
        return is_due


class Disk(apsw.VFS):
    """While it is entered, every new connection uses it."""

    def __init__(self):
        self.record, self.fault = None, None

    def __enter__(self):
        super().__init__("simulated", "", makedefault=True)
        self._write_again, locks.write_again = locks.write_again, self._record_writing_again
        return self

    def __exit__(self, *_error):
        locks.write_again = self._write_again
        self.unregister()

    def _record_writing_again(self, path):
        """The one write to a log's files that does not go through SQLite."""
        self._write_again(path)
        self.record(Operation("write", path.name, 0, path.read_bytes()))
        fails = self.fails("failed sync")
        self.record(Operation("failed sync" if fails else "sync", path.name))
        if fails:
            raise OSError(errno.EIO, "Input/output error")

    def fails(self, *kinds):
        return self.fault is not None and self.fault.strikes(*kinds)

    def xOpen(self, name, flags):
        if not name:
            return super().xOpen(name, flags)
        reads_may_fail = self.fault and self.fault.kind == "read error"
        return (_UnreadableFile if reads_may_fail else _File)(self, name, flags)

    def xDelete(self, name, syncdir):
        super().xDelete(name, False)
        self.record(Operation("delete", Path(name).name))


class _File(apsw.VFSFile):
    def __init__(self, disk, name, flags):
        super().__init__("unix", name, flags)
        self._disk = disk
        self._name = Path(name if isinstance(name, str) else name.filename()).name

    def xLock(self, level):
        try:
            super().xLock(level)
        except apsw.IOError:  # On a read-only file. SQLite would go on, but apsw would raise it.
            raise apsw.BusyError from None

    def xWrite(self, data, offset):
        fails = self._disk.fails("full disk", "write error")
        data = bytes(data[: len(data) // 2] if fails else data)
        super().xWrite(data, offset)
        self._disk.record(Operation("write", self._name, offset, data))
        if fails and self._disk.fault.kind == "full disk":
            raise apsw.FullError("database or disk is full")
        if fails:
            raise apsw.IOError("disk I/O error")

    def xTruncate(self, size):
        super().xTruncate(size)
        self._disk.record(Operation("truncate", self._name, size))

    def xSync(self, flags):
        fails = self._disk.fails("failed sync")
        self._disk.record(Operation("failed sync" if fails else "sync", self._name))
        if fails:
            raise apsw.IOError("disk I/O error")


class _UnreadableFile(_File):
    """Apart from `_File`, because to pass each read through Python takes a tenth of a run."""

    def xRead(self, amount, offset):
        if self._disk.fails("read error"):
            raise apsw.IOError("disk I/O error")
        return super().xRead(amount, offset)


@dataclass
class Platter:
    """`cached` is what a program reads, and `durable` what is sure to outlast a power loss."""

    cached: dict[str, bytes] = field(default_factory=dict)
    durable: dict[str, bytes] = field(default_factory=dict)
    unsynced: list[Operation] = field(default_factory=list)

    def play(self, operation, rng):
        if operation.kind not in ("sync", "failed sync"):
            _apply(self.cached, operation)
            self.unsynced.append(operation)
            return
        earlier, self.unsynced = self.unsynced, []
        # SQLite syncs the folder too, with the first sync of a side file.
        syncs_folder = operation.file.endswith(("-wal", "-journal"))
        for each in earlier:
            if each.kind == "delete" and syncs_folder:
                _apply(self.durable, each)
            elif each.file != operation.file:
                self.unsynced.append(each)
            elif operation.kind == "sync" or rng.random() < 0.8:
                _apply(self.durable, each)  # As on Linux, the rest can be read but is never stored.

    def after_kill(self):
        return Platter(_frozen(self.cached), _frozen(self.durable), list(self.unsynced))

    def after_power_loss(self, rng):
        """Each unsynced write is kept, lost, or torn into sectors that are kept, lost or noise.

        Writing the bytes that a sector already holds does not harm it, as SQLite assumes too.
        """
        files, undeleted = _frozen(self.durable), set()
        luck = rng.choice([0, 0.5, 0.9, 0.9])
        for operation in self.unsynced:
            if operation.file in undeleted:
                continue  # That went to a new file, whose name is lost.
            if rng.random() < luck:
                _apply(files, operation)
            elif operation.kind == "delete":
                undeleted.add(operation.file)
            elif luck:
                for start in range(0, len(operation.data), SECTOR_BYTES):
                    sector = operation.data[start : start + SECTOR_BYTES]
                    offset = operation.offset + start
                    old = files.get(operation.file, b"")[offset : offset + len(sector)]
                    if old == sector:
                        continue
                    if data := rng.choice([sector, b"", _torn(old, sector, rng)]):
                        _apply(files, Operation("write", operation.file, offset, data))
        return Platter(_frozen(files), _frozen(files))


def _torn(old, new, rng):
    """Noise in place of each byte that the write changes."""
    noise = bytearray(rng.randbytes(len(new)))
    for at, (was, will_be) in enumerate(zip(old, new, strict=False)):
        if was == will_be:
            noise[at] = was
    return bytes(noise)


def _frozen(files):
    return {name: bytes(data) for name, data in files.items()}


def _apply(files, operation):
    """A file becomes a `bytearray` of this dict's own as it is first changed."""
    kind, file, offset, data = operation
    content = files.pop(file, b"")
    if kind != "delete":
        files[file] = content = bytearray(content) if isinstance(content, bytes) else content
        content.extend(bytes(max(offset - len(content), 0)))
        content[offset : offset + len(data) if kind == "write" else None] = data
