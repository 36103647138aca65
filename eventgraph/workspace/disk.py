"""A folder on disk, read and written without ever following a link.

Each path is opened a name at a time, from a descriptor of the folder. So no link can lead a read or
a write out of it, even one that appears meanwhile. The same descriptor holds the folder's lock.
"""

import os
import shutil
import stat
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from eventgraph.core.errors import FolderBusy, InvalidArgument, StorageError
from eventgraph.log.files import FileEdits, FileVersion, StoredFile, version_of
from eventgraph.workspace.rules import DRAFT_PREFIX, is_inside

if sys.platform == "win32":
    raise InvalidArgument("A workspace needs Linux, macOS or WSL. `log.files` works anywhere.")

import fcntl

FILE_BYTES_MAX = 50 * 10**6

AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_AS_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # It may just have become a FIFO.
_DRAFT = f"{DRAFT_PREFIX}file"
"""One name will do, since one writer holds the folder. So the next write clears a kill's litter."""
_FILLING = f"{DRAFT_PREFIX}filling"


class HeldFolder:
    """An open folder, which no other `HeldFolder` on this machine overlaps until it is closed."""

    def __init__(self, path: Path, *, locks: bool = True) -> None:
        """`path` is resolved. Raises `FolderBusy`. Without `locks` it is only to be read."""
        self.path = path
        self._held: list[int] = []
        self._finalize = weakref.finalize(self, _close_all, self._held)
        try:
            self.descriptor = self._hold(path, fcntl.LOCK_EX if locks else fcntl.LOCK_UN)
            for outer in path.parents if locks else ():  # So that nobody takes one around it.
                with suppress(PermissionError):
                    self._hold(outer, fcntl.LOCK_SH)
        except OSError as error:
            self.close()
            raise _refusal(path, error) from None

    def _hold(self, path: Path, lock: int) -> int:
        self._held.append(descriptor := os.open(path, AS_FOLDER))
        try:
            fcntl.flock(descriptor, lock | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # Not every file system has locks.
        return descriptor

    def unlock(self) -> None:
        """To close a descriptor is not enough, as a forked process may have a copy."""
        for descriptor in self._held:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        self.unlock()
        self._finalize()

    def follow_path(self) -> None:
        """If the folder has been removed and made again, go on with the new one."""
        with suppress(OSError):
            if not os.path.samestat(self.path.lstat(), os.fstat(self.descriptor)):
                self.descriptor = self._hold(self.path, fcntl.LOCK_EX)

    def is_case_blind(self) -> bool:
        """Whether its disk takes two names that differ in case for one."""
        with suppress(FileNotFoundError):
            os.unlink(_DRAFT, dir_fd=self.descriptor)
        os.symlink(".", _DRAFT, dir_fd=self.descriptor)
        try:
            return os.path.lexists(self.path / _DRAFT.upper())
        finally:
            os.unlink(_DRAFT, dir_fd=self.descriptor)

    def read(self, path: str) -> tuple[FileVersion, bytes] | None:
        """None if nothing is there. Raises `OSError` for what is no file or link that it takes."""
        try:
            with self._parent_of(path) as (parent, name):
                return read_entry(parent, name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def apply(self, edits: FileEdits, may_change: Callable[[str], bool]) -> list[str]:
        """Make the edits. Returns the paths that were left alone.

        A file is replaced or removed only if it is as the edit expects, so nothing is lost that the
        log lacks. To do it again after a kill finishes the job.
        """
        kept = []
        for path in sorted(edits, key=lambda path: edits[path][1] is not None):  # Removals first.
            old, new = edits[path]
            try:
                if not (is_inside(path) and may_change(path) and self._edit(path, old, new)):
                    kept.append(path)
            except OSError as error:
                raise self._unwritable(path, error) from error
        return sorted(kept)

    def can_fill(self, files: Mapping[str, StoredFile]) -> bool:
        """Whether it is empty, or was being filled with these very files."""
        with suppress(OSError):
            return os.readlink(_FILLING, dir_fd=self.descriptor) == _digest_of(files)
        return not os.listdir(self.descriptor)  # noqa: PTH208 - takes a descriptor

    def fill(self, files: Mapping[str, StoredFile]) -> None:
        """Write the files that are missing. A mark shows that this has begun and not ended."""
        path = ""
        try:
            with suppress(FileExistsError):
                os.symlink(_digest_of(files), _FILLING, dir_fd=self.descriptor)
            for path, file in files.items():
                if not os.path.lexists(self.path / path):
                    self._replace(path, file, is_durable=False)
            os.unlink(_FILLING, dir_fd=self.descriptor)
        except OSError as error:
            raise self._unwritable(path, error) from error

    def clear(self) -> None:
        for name in os.listdir(self.descriptor):  # noqa: PTH208 - takes a descriptor
            try:
                os.unlink(name, dir_fd=self.descriptor)
            except OSError:
                shutil.rmtree(name, dir_fd=self.descriptor)

    def _edit(self, path: str, old: StoredFile | None, new: StoredFile | None) -> bool:
        """Says whether the file is now `new`."""
        if new:
            self._remove_empty_folders(path)
        try:
            found = self.read(path)
        except IsADirectoryError:
            return new is None
        except OSError:
            return False
        version = found[0] if found else None
        if version not in (version_of(old), version_of(new)):
            return False
        if new is None:
            self.remove(path)
        elif version != new.version:
            try:
                self._replace(path, new, is_durable=True)
            except NotADirectoryError:  # A file or a link that was left alone is in the way.
                return False
        return True

    def _replace(self, path: str, file: StoredFile, *, is_durable: bool) -> None:
        with self._parent_of(path, create=True) as (parent, name):
            with suppress(FileNotFoundError):
                os.unlink(_DRAFT, dir_fd=parent)
            _create(parent, _DRAFT, file, is_durable=is_durable)
            os.replace(_DRAFT, name, src_dir_fd=parent, dst_dir_fd=parent)
            if is_durable:
                with suppress(OSError):  # Not every file system can sync a folder.
                    os.fsync(parent)

    def remove(self, path: str) -> None:
        """Also removes the folders that this leaves empty."""
        with suppress(FileNotFoundError, NotADirectoryError), self._parent_of(path) as (at, name):
            os.unlink(name, dir_fd=at)
        with suppress(OSError):
            while path := path.rpartition("/")[0]:
                with self._parent_of(path) as (parent, name):
                    os.rmdir(name, dir_fd=parent)

    def _remove_empty_folders(self, path: str) -> None:
        """Remove the empty folders that stand where a file is to be."""
        with suppress(OSError), self._parent_of(path) as (parent, name):
            if stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
                for _, folders, _, inner in os.fwalk(name, topdown=False, dir_fd=parent):
                    for folder in folders:
                        os.rmdir(folder, dir_fd=inner)
                os.rmdir(name, dir_fd=parent)

    @contextmanager
    def _parent_of(self, path: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        """The folder that holds `path`, open, and the last name. A link on the way is no folder."""
        *folders, name = path.split("/")
        parent = os.dup(self.descriptor)
        try:
            for folder in folders:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=parent)
                outer, parent = parent, os.open(folder, AS_FOLDER, dir_fd=parent)
                os.close(outer)
            yield parent, name
        finally:
            os.close(parent)

    def _unwritable(self, path: str, error: OSError) -> StorageError:
        return StorageError(
            f"{str(self.path / path)!r} cannot be written: {error.strerror}. The log has every "
            "file, so mend that and try again."
        )


def read_entry(parent: int, name: str) -> tuple[FileVersion, bytes]:
    """A file or a link in an open folder. Raises `OSError` for anything else."""
    mode = os.lstat(name, dir_fd=parent).st_mode
    if stat.S_ISLNK(mode):
        target = os.readlink(os.fsencode(name), dir_fd=parent)
        return FileVersion.of(target, 0, is_link=True), target
    if not stat.S_ISREG(mode):
        raise IsADirectoryError if stat.S_ISDIR(mode) else OSError("It is no regular file.")
    with open(name, "rb", 0, opener=lambda *_: os.open(name, _AS_FILE, dir_fd=parent)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_size > FILE_BYTES_MAX:
            raise OSError("It has just changed, or is too large.")
        content = file.readall()
    return FileVersion.of(content, status.st_mode), content


def _create(parent: int, name: str, file: StoredFile, *, is_durable: bool) -> None:
    content = file.read()
    if file.is_link:
        if b"\0" in content:
            raise OSError(0, "a link's target has a NUL in it")
        os.symlink(content, name, dir_fd=parent)
        return
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with os.fdopen(os.open(name, flags, 0o600, dir_fd=parent), "wb") as out:
        out.write(content)
        out.flush()
        os.fchmod(out.fileno(), file.mode)
        if is_durable:
            os.fsync(out.fileno())


def _digest_of(files: Mapping[str, StoredFile]) -> str:
    versions = sorted((path, *file.version) for path, file in files.items())
    return sha256(ascii(versions).encode()).hexdigest()


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def _refusal(path: Path, error: OSError) -> FolderBusy | InvalidArgument:
    if isinstance(error, BlockingIOError):
        return FolderBusy(
            f"Another run is working in {str(path)!r}, or in a folder inside or around it. Wait "
            "for it, or use another folder. Nothing was stored."
        )
    return InvalidArgument(
        f"The folder {str(path)!r} cannot be opened: {error.strerror}. Nothing was stored."
    )
