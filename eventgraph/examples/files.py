"""Listing and measuring the files of a real folder. Nothing here knows of graphs."""

import hashlib
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path

_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class File:
    name: str
    size: int
    digest: str
    """SHA-256, in hex."""
    lines: int | None
    """None for a binary file."""


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


def list_files(folder: Path) -> tuple[list[str], list[Skipped]]:
    """The names of all but folders under `folder`, and the subfolders that cannot be listed.

    Links are not followed, so a loop of them is harmless. Raises if `folder` cannot be listed.
    """
    names, skipped, pending = list[str](), list[Skipped](), [""]
    while pending:
        prefix = pending.pop()
        try:
            with os.scandir(folder / prefix) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(f"{prefix}{entry.name}/")
                    else:
                        names.append(prefix + entry.name)
        except OSError as error:
            if not prefix:
                raise
            skipped.append(Skipped(prefix, _reason(error)))
    return sorted(names), skipped


def measure(folder: str, name: str) -> File | Skipped:
    """Read one file, in constant memory, or say why not."""
    path = Path(folder, name)
    try:
        objection = _objection(path)
        return Skipped(name, objection) if objection else _read(path, name)
    except OSError as error:
        return Skipped(name, _reason(error))


def _objection(path: Path) -> str | None:
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return "Symbolic link"
    if not stat.S_ISREG(mode):
        return "Not a regular file"  # Reading a FIFO or a device may never end.
    # The run's own log may be here, and closing a file drops the process's SQLite locks on it.
    database = re.sub(r"-(wal|shm|owner-[0-9a-f]+)$", "", str(path))
    return "Database in use" if os.path.lexists(f"{database}-shm") else None


def _read(path: Path, name: str) -> File:
    digest, size, breaks, is_binary, last = hashlib.sha256(), 0, 0, False, b"\n"
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
            size, breaks, last = size + len(chunk), breaks + chunk.count(b"\n"), chunk[-1:]
            is_binary = is_binary or b"\0" in chunk
    return File(name, size, digest.hexdigest(), None if is_binary else breaks + (last != b"\n"))


def _reason(error: OSError) -> str:
    return error.strerror or type(error).__name__
