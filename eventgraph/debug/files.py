"""What the tools that work through a whole log share: their files, threads and progress.

A file that a user names must never turn out to be a live database, and one that is written appears
whole or not at all.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias, TypeVar

from eventgraph.core.errors import InvalidArgument, StorageError, ThreadBusy, UnknownThread
from eventgraph.debug.browsing.threads import thread_info
from eventgraph.log.access import upkeep_of
from eventgraph.log.drafts import publish, scratch_folder
from eventgraph.log.log import Log
from eventgraph.log.views import ThreadInfo

T = TypeVar("T")

FilePath: TypeAlias = str | os.PathLike[str]

OnProgress: TypeAlias = Callable[[int, int], object]
"""Called now and then with how much of the work is done, and how much there is."""

_REPORTS_PER_JOB = 200


def expanded(path: FilePath) -> Path:
    """With `~` as the home folder. Unlike `Path.expanduser`, it lets "~draft" be a file's name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def apart_from(log: Log, path: FilePath) -> Path:
    """The real path of a file that is safe to replace: no part of a database in use."""
    real, label = Path(os.path.realpath(expanded(path))), os.fspath(path)
    if upkeep_of(log).housekeeping.owns(real):
        raise InvalidArgument(f"{label!r} is the log, or one of its side files. Name another file.")
    if any(os.path.lexists(f"{real}-{side}") for side in ("wal", "journal")):
        raise InvalidArgument(f"{label!r} is a database that is in use. Name another file.")
    return real


@contextmanager
def new_file(log: Log, path: FilePath, *, overwrite: bool) -> Iterator[Path]:
    """An empty file, private to its owner, that takes the name `path` if the block succeeds."""
    target, label = apart_from(log, path), os.fspath(path)
    try:
        _check_is_free(target, label, overwrite)
        with scratch_folder(target.parent) as folder:
            (draft := folder / "draft").touch(mode=0o600)
            yield draft
            _check_is_free(target, label, overwrite)  # Writing may have taken minutes.
            publish(draft, target)
    except OSError as error:
        raise StorageError(f"{label!r} cannot be written: {error.strerror}.") from error


def _check_is_free(target: Path, label: str, overwrite: bool) -> None:
    if target.exists() and not target.is_file():
        raise InvalidArgument(f"{label!r} is a folder or a device. Name a file.")
    if target.exists() and not overwrite:
        raise InvalidArgument(
            f"{label!r} exists already. Name another file, or pass --overwrite (overwrite=True)."
        )


class Meter:
    """Adds up the work done, and reports it now and then."""

    def __init__(self, total: int, report: OnProgress | None) -> None:
        self._total, self._report = total, report
        self._done = self._due = 0

    def advance(self, amount: int) -> None:
        self._done += amount
        if self._report and self._done >= self._due:
            self._due = min(self._done + self._total // _REPORTS_PER_JOB, self._total)
            self._report(min(self._done, self._total), self._total)

    def over(self, items: Iterable[T]) -> Iterator[T]:
        """The items, each of which counts for one once it is dealt with."""
        for item in items:
            yield item
            self.advance(1)


def select_threads(log: Log, names: str | Iterable[str] | None) -> list[ThreadInfo]:
    """The named threads, each once, or all of them for None. Raises `UnknownThread`."""
    if names is None:
        return log.threads()
    unique = dict.fromkeys([names] if isinstance(names, str) else names)
    return [thread_info(log, name) for name in unique]


def read_each(
    log: Log, names: str | Iterable[str] | None, read: Callable[[ThreadInfo], T]
) -> Iterator[tuple[ThreadInfo, T]]:
    """Each of `select_threads`, with what `read` makes of it, while upkeep goes on.

    A thread that is redacted meanwhile is read again. One that is deleted meanwhile is left out,
    unless it was named.
    """
    for info in select_threads(log, names):
        try:
            yield info, _read_settled(info, read)
        except UnknownThread:
            if names is not None:
                raise


def _read_settled(info: ThreadInfo, read: Callable[[ThreadInfo], T]) -> T:
    while True:
        with suppress(ThreadBusy):
            return read(info)
