"""Which folder a call works in, and bringing the log up to date with it before anything runs.

    The caller names   The thread is                       It works in
    a folder           any                                 that one, unless it is a fork's source's
    none               bound to a folder that confirms it  that one
    none               a fork, an import or a backup       a new one, built from the log
    none               bound to any other                  none: the call is refused

A log may come from anywhere, so the path in it is not enough. A binding has a seal, made of the
log's location and the folder's identity on disk, and only the same log and folder give it again.
"""

import os
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.shapes import ANY
from eventgraph.core.codec.untyped import plain
from eventgraph.core.errors import CorruptLog, FolderBusy, InvalidArgument, StorageError
from eventgraph.core.status import BROKEN, Status
from eventgraph.log.access import journals_of, location_of
from eventgraph.log.files import FileHistory, Files
from eventgraph.log.forks import idempotency_token
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.own_folders import own_folders_of, remove_own_folders
from eventgraph.log.reader import ThreadReader
from eventgraph.log.threads import busy
from eventgraph.workspace.disk import HeldFolder
from eventgraph.workspace.processes import end_marked, mark_of
from eventgraph.workspace.recording import Workspace
from eventgraph.workspace.rules import check_writable
from eventgraph.workspace.scanning import Scanner

T = TypeVar("T")

_FOLDERS_KEPT = 4


class Workspaces:
    """Opens the workspaces of one log's threads. It keeps the caches of the latest few."""

    def __init__(self, log: Log) -> None:
        self._journals, self._location = journals_of(log), location_of(log)
        self._scanners: OrderedDict[str, Scanner] = OrderedDict()
        self._histories: OrderedDict[str, FileHistory] = OrderedDict()
        self._log = log

    def open(self, journal: Journal, given: object, *, runs: bool = True) -> Workspace:
        """Hold the thread's folder, and record in `journal` what has changed there.

        A call that `runs` nothing may read a folder that is in use.
        """
        if journal.is_copy:
            journal.take_up()
        history = None if journal.is_new else self._history(journal)
        if given is None:
            folder = self._bound_folder(journal, history)
        else:
            folder = self._given_folder(journal, history, resolved(given), runs=runs)
        try:
            if runs and journal.status in BROKEN:  # They could still be changing files.
                end_marked(mark_of(folder.path))
            root = str(folder.path)
            scanner = self._scanners.pop(root, None) or Scanner(root, self._location)
            keep = partial(self._keep, journal.name, scanner, history)
            workspace = Workspace(folder, scanner, journal, history, keep)
            if history and journal.thread.rewind_from:
                workspace.finish_rewind(history)
            workspace.record(_author_meanwhile(journal))
        except BaseException:
            folder.close()
            raise
        return workspace

    def _history(self, journal: Journal) -> FileHistory:
        reader, kept = self._journals.reader_of(journal.id), self._histories.pop(journal.name, None)
        if not (kept and kept.is_part_of(reader)):
            return FileHistory(reader)
        kept.catch_up()
        return kept

    def _keep(self, thread: str, scanner: Scanner, history: FileHistory | None) -> None:
        _remember(self._scanners, scanner.root, scanner)
        if history:
            _remember(self._histories, thread, history)

    def _bound_folder(self, journal: Journal, history: FileHistory | None) -> HeldFolder:
        bound = journal.thread.workspace
        assert bound is not None
        assert history is not None
        path = Path(str(plain(bound.folder)))
        if bound.seal and bound.seal == self._seal(path):
            return self._hold(journal, path)
        if bound.own or not bound.seal:
            return self._own_folder(journal, history)
        raise InvalidArgument(
            f"Thread {journal.name!r} has worked in {str(path)!r}, but that folder or the log has "
            "been moved, copied or replaced since. Name the folder with workspace= or --workspace: "
            "an empty one gets the thread's files. Nothing was stored.",
            thread=journal.name,
        )

    def _own_folder(self, journal: Journal, history: FileHistory) -> HeldFolder:
        """Its name is new with each binding, so whatever is there is left from a killed build."""
        name = sha256(f"{journal.thread.seed} {max(history.bindings)}".encode()).hexdigest()[:8]
        path = own_folders_of(self._location, journal.name) / name
        make_folder(path.parent, 0o700)
        make_folder(path)
        if self._location.startswith(":memory:"):
            weakref.finalize(self._log, remove_own_folders, self._location, journal.name)
        return self._bind(journal, self._hold(journal, path), Files(history.latest), own=True)

    def _given_folder(
        self, journal: Journal, history: FileHistory | None, path: Path, *, runs: bool
    ) -> HeldFolder:
        bound = journal.thread.workspace
        is_same = bool(bound and bound.seal and plain(bound.folder) == str(path))
        moves = history if bound and not is_same else None
        if history and not is_same:
            _check_not_a_source(journal.name, path, self._folders_of_sources(history.reader))
        if moves:
            make_folder(path)
        try:
            folder = self._hold(journal, path)
        except FolderBusy:
            if runs or moves or journal.thread.rewind_from:
                raise
            folder = HeldFolder(path, locks=False)
        if bound and bound.seal == self._seal(path):
            return folder
        files = Files(moves.latest) if moves and folder.can_fill(moves.latest) else None
        return self._bind(journal, folder, files, own=False)

    def _folders_of_sources(self, fork: ThreadReader) -> Iterator[Path]:
        """Also those that a source has had only since it was forked."""
        for source, _ in fork.sources():
            history = FileHistory(self._journals.reader_of(source), until=0)
            with suppress(CorruptLog):  # A fork does not need what lies past its start.
                history.catch_up()
            yield from map(Path, history.bindings.values())

    def _hold(self, journal: Journal, path: Path) -> HeldFolder:
        """If another call has got in first, that must show before any file is written."""
        folder = HeldFolder(path)
        if not (journal.is_new or self._journals.is_current(journal)):
            folder.close()
            raise busy(journal.name)
        return folder

    def _bind(
        self, journal: Journal, folder: HeldFolder, files: Files | None, *, own: bool
    ) -> HeldFolder:
        """Write `files` to the folder, if there are any to write, and then make it the thread's."""
        try:
            if own:
                folder.clear()
            if files is not None:
                check_writable(files, folder.is_case_blind)
                folder.fill(files.entries)
        except BaseException:
            folder.close()
            raise
        journal.record(
            ev.WorkspaceBound(ANY.encode(str(folder.path)), self._seal(folder.path), own)
        )
        return folder

    def _seal(self, path: Path) -> str:
        """Empty if there is no such folder. A server has many addresses, so its own is left out."""
        log = "" if "://" in self._location else self._location
        with suppress(OSError, ValueError):
            if path.is_dir() and path == path.resolve():
                return sha256(os.fsencode(f"{log}\0{path}\0{path.stat().st_ino}")).hexdigest()[:32]
        return ""


def resolved(folder: Any) -> Path:
    """A folder that a caller has named, with no link in its path."""
    text = os.fspath(folder) if isinstance(folder, str | os.PathLike) else None
    if not (isinstance(text, str) and text) or "\0" in text:
        raise InvalidArgument(f"A folder is given by its path, not by {folder!r:.80}.")
    return Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111 - never raises


def make_folder(path: Path, mode: int = 0o777) -> None:
    try:
        path.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"The folder {str(path)!r} cannot be made: {error.strerror}.") from error


def _check_not_a_source(name: str, path: Path, sources: Iterable[Path]) -> None:
    for source in sources:
        if path.is_relative_to(source) or source.is_relative_to(path):
            raise InvalidArgument(
                f"Thread {name!r} is a fork, so it cannot work in {str(path)!r}: its source has "
                f"{str(source)!r}. Name a new folder, or none. To take the source's own folder "
                "back, rewind the source. Nothing was stored.",
                thread=name,
            )


def _author_meanwhile(journal: Journal) -> ev.FilesChanged:
    """Who has changed the folder since the last call: a person, unless that call was broken off."""
    unfinished = [(at, task) for at, task in journal.thread.tasks() if task.result is None]
    if journal.status not in BROKEN or not unfinished:
        return ev.FilesChanged([], "person")
    flying = [
        (at, task, s, e) for at, task in unfinished for s, e in task.effects.items() if e.in_flight
    ]
    if journal.status is Status.FAILED and not flying:
        return ev.FilesChanged([], "person")
    tokens = [
        idempotency_token(effect.seed, task.position, slot) for _, task, slot, effect in flying
    ]
    author = ev.FilesChanged([], "crash", calls=tokens)
    if len(flying) != 1:
        return author
    (node, send, scope), _, slot, effect = flying[0]
    occurrence = int(slot.partition(":")[0])
    return replace(author, node=node, send=send, scope=scope, key=effect.key, occurrence=occurrence)


def _remember(cache: OrderedDict[str, T], key: str, value: T) -> None:
    cache[key] = value
    with suppress(KeyError):  # Another OS thread has just taken it.
        while len(cache) > _FOLDERS_KEPT:
            cache.popitem(last=False)
