"""Reading and writing inside one folder, with no way out of it.

A path from a model is first resolved, links and all, and refused unless it ends inside the folder
and at nothing protected. What is left has no link in it. It is then opened one name at a time,
each relative to the folder before it and with no link followed, so a link that is swapped in after
the check leads nowhere.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from eventgraph.agents.tools import ToolError
from eventgraph.workspace.rules import DRAFT_PREFIX, is_private_key

FILE_BYTES_MAX = 10_000_000


class _Place(NamedTuple):
    """A name in an open folder."""

    folder: int
    name: str

    def open(self, flags: int, mode: int = 0o666) -> int:
        """Without O_NONBLOCK, opening a named pipe would wait for a writer."""
        return os.open(self.name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=self.folder)


class ConfinedFolder:
    """Its methods take the paths that `find` gives, and word their failures for a model."""

    def __init__(self, root: Path, is_protected: Callable[[str], bool]) -> None:
        """`root` is resolved, and `is_protected` takes a path relative to it."""
        self.root, self._is_protected = root, is_protected

    def find(self, path: str) -> PurePosixPath:
        """Where a model's path leads, relative to the folder. Nothing need be there yet."""
        with _explaining(path):
            real, spelt = os.path.realpath(self.root / path), os.path.normpath(self.root / path)
        if not Path(real).is_relative_to(self.root):
            raise ToolError(f"{path!r} leads outside the folder. Give a path relative to it.")
        inside = [Path(each) for each in (real, spelt) if Path(each).is_relative_to(self.root)]
        relative = [each.relative_to(self.root).as_posix() for each in inside]
        if any(each != "." and self._is_protected(each) for each in relative):
            raise ToolError(f"{path!r} is protected, so the file tools neither read nor write it.")
        return PurePosixPath(relative[0])

    def read(self, path: PurePosixPath) -> bytes | None:
        """None if there is no such file."""
        with _explaining(path), suppress(FileNotFoundError), ExitStack() as stack:
            place = stack.enter_context(self._place(path, creating=False))
            descriptor = place.open(os.O_RDONLY)
            stack.callback(os.close, descriptor)
            if not stat.S_ISREG(mode := os.fstat(descriptor).st_mode):
                kind = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
                raise ToolError(f"{str(path)!r} is {kind}.")
            with open(descriptor, "rb", closefd=False) as file:
                if len(data := file.read(FILE_BYTES_MAX + 1)) > FILE_BYTES_MAX:
                    raise ToolError(f"{str(path)!r} has more than {FILE_BYTES_MAX:,} bytes.")
            if is_private_key(data):
                raise ToolError(f"{str(path)!r} holds a private key, so it is protected.")
            return data
        return None

    def write(self, path: PurePosixPath, data: bytes) -> None:
        """Replace the file in one step, so that a kill leaves the old one or the new one."""
        with _explaining(path), self._place(path, creating=True) as (folder, name):
            old = None
            with suppress(FileNotFoundError):
                old = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if old and not (stat.S_ISREG(old.st_mode) and old.st_mode & 0o222):
                raise ToolError(f"{str(path)!r} is read-only, or not a regular file.")
            draft = _Place(folder, _draft_name(name))
            _remove(draft)  # A kill may have left it.
            try:
                _create(draft, data, like=old)
                os.replace(draft.name, name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                _remove(draft)

    @contextmanager
    def _place(self, path: PurePosixPath, *, creating: bool) -> Iterator[_Place]:
        folder = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            for name in path.parent.parts:
                if creating:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                outer, folder = folder, _Place(folder, name).open(os.O_RDONLY | os.O_DIRECTORY)
                os.close(outer)
            yield _Place(folder, path.name or ".")
        finally:
            os.close(folder)


def _draft_name(name: str) -> str:
    """The log never records a file that is named so."""
    return f"{DRAFT_PREFIX}{sha256(os.fsencode(name)).hexdigest()[:16]}"


def _create(place: _Place, data: bytes, *, like: os.stat_result | None) -> None:
    descriptor = place.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if like else 0o666)
    with os.fdopen(descriptor, "wb") as file:
        file.write(data)
        file.flush()
        if like:
            with suppress(OSError):  # Only the superuser can give a file away.
                os.fchown(descriptor, like.st_uid, like.st_gid)
            os.fchmod(descriptor, stat.S_IMODE(like.st_mode))
        os.fsync(descriptor)


def _remove(place: _Place) -> None:
    with suppress(FileNotFoundError):
        os.unlink(place.name, dir_fd=place.folder)


@contextmanager
def _explaining(path: object) -> Iterator[None]:
    """The folder's own path stays out of the message, which is then the same in a fork."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"{str(path)!r} cannot be used: {error.strerror}.") from None
    except ValueError:
        raise ToolError(f"{str(path)!r} cannot name a file.") from None
