"""`Workspace`: a folder that one running call holds, and whose changes it puts in the log.

After each effect and each task the engine calls `record`, just before it logs the result, so both
are in one commit. Nothing asks who made a change, so a shell's count as any other's. With work in
parallel, a change goes to whichever ends first, and the event names the effects in flight beside.

Subagents work in the same folder, and their changes go to the thread at the top. So one thread
always has the whole folder, wherever it is forked.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from pathlib import Path

from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.untyped import plain
from eventgraph.log.files import (
    FileEdits,
    FileHistory,
    Files,
    edits_between,
    file_change,
    version_of,
)
from eventgraph.log.journal import Journal
from eventgraph.workspace.disk import HeldFolder
from eventgraph.workspace.rules import check_writable, is_ignored
from eventgraph.workspace.scanning import FoundFile, Scanner

EVENT_BYTES_MAX = 16 * 2**20
"""Once an event holds this much it is committed, and the remaining changes go in another."""


class Workspace:
    """The `TaskFolder` of every task of the call, for any OS thread."""

    def __init__(
        self,
        folder: HeldFolder,
        scanner: Scanner,
        journal: Journal,
        history: FileHistory | None,
        on_close: Callable[[], None],
    ) -> None:
        self.path: Path = folder.path
        self.folder, self._scanner, self._journal = folder, scanner, journal
        self._on_close = on_close
        self._recorded = {p: file.version for p, file in history.latest.items()} if history else {}
        self._revisions = history.revisions if history else []
        self._former = set(history.bindings.values()) - {str(self.path)} if history else set()
        self._unread: list[ev.FilesChanged] = []
        """This call's own events, without their contents."""
        self._in_flight: set[str] = set()
        self._scanning, self._closed = threading.Lock(), threading.Event()
        self._delegator: ev.FilesChanged | None = None

    def below(self, call: ev.FilesChanged, child: str) -> "Workspace":
        """The same workspace for a child thread, which the effect that `call` names runs."""
        shared = copy(self)
        shared._delegator = replace(self._in_top_thread(call), child=child)
        return shared

    def paths(self) -> list[str]:
        with self._scanning:
            return [] if self._closed.is_set() else self._scanner.paths(self.folder)

    def is_private(self, path: str) -> bool:
        return self._scanner.is_private(path)

    def has_been_at(self, folder: str) -> bool:
        """Whether that is its path, or one that the thread or a source of it had before."""
        return folder == str(self.path) or folder in self._former

    def moves(self) -> list[tuple[str, str]]:
        return [(str(self.path), former) for former in sorted(self._former)]

    def expect(self, token: str) -> None:
        self._in_flight.add(token)

    def record(self, author: ev.FilesChanged) -> None:
        with self._scanning:
            if self._closed.is_set():
                return
            event = self._in_top_thread(author)
            event = replace(event, beside=sorted(self._in_flight.copy() - set(event.calls)))
            self._in_flight.difference_update(author.calls[:1])
            found = self._scanner.differences(self.folder, self._recorded)
            for number, batch in enumerate(batches(found)):
                if number:
                    self._journal.flush()
                self._log(event, batch)

    def changed_by(self, token: str) -> list[str]:
        paths: set[str] = set()
        for revision in self._revisions:
            if token in revision.event.calls or token in revision.event.beside:
                paths.update(revision.edits)
        for event in self._unread:
            is_ours = token in event.calls or token in event.beside
            if is_ours or (self._delegator and event.by == "crash"):
                paths.update(plain(change.path) for change in event.changes)
        return sorted(paths)

    def can_bring(self, edits: FileEdits) -> bool:
        return all(self._recorded.get(p) in map(version_of, edit) for p, edit in edits.items())

    def bring(self, edits: FileEdits) -> None:
        with self._scanning:
            if not self._closed.is_set():
                written = (path for path, (_, new) in edits.items() if new)
                check_writable(written, self.folder.is_case_blind)
                self.folder.apply(edits, lambda path: not self.is_private(path))

    def finish_rewind(self, history: FileHistory) -> list[str]:
        """Write the files of the rewind that ends `history`. Returns the paths left alone."""
        files, before = Files(history.latest), history.at(self._journal.thread.rewind_from)

        def may_change(path: str) -> bool:
            """The log lacks what was ignored, which is no reason to remove it."""
            is_unknown = path not in files and is_ignored(path, lambda name: files.get(name, b""))
            return not (is_unknown or self.is_private(path))

        check_writable(files, self.folder.is_case_blind)
        kept = self.folder.apply(edits_between(before.entries, files.entries), may_change)
        self._journal.record(ev.FilesRestored())
        return kept

    def close(self) -> None:
        """Let others have the folder, and log no more. It never waits, and may hold the journal."""
        if self._delegator or self._closed.is_set():
            return
        self._closed.set()
        self.folder.unlock()
        if self._scanning.acquire(blocking=False):  # Else a task that was given up on is scanning.
            self.folder.close()
            self._scanning.release()
            self._on_close()

    def _in_top_thread(self, author: ev.FilesChanged) -> ev.FilesChanged:
        if (above := self._delegator) is None:
            return author
        calls = author.calls + above.calls
        return replace(above, child_key=author.key, calls=calls, local=author.local)

    def _log(self, event: ev.FilesChanged, batch: list[FoundFile]) -> None:
        changes = [file_change(*difference) for difference in batch]
        with self._journal.lock:
            if self._closed.is_set():
                return
            self._journal.record(replace(event, changes=changes))
            if self._delegator:  # They must be stored no later than the child's result.
                self._journal.seal()
            if event.by != "person":
                self._unread.append(
                    replace(event, changes=[ev.FileChange(c.path) for c in changes])
                )
        for path, version, _ in batch:
            if version:
                self._recorded[path] = version
            else:
                del self._recorded[path]


def batches(differences: Iterable[FoundFile]) -> Iterator[list[FoundFile]]:
    """The differences, an event's worth at a time."""
    batch, size = list[FoundFile](), 0
    for difference in differences:
        batch.append(difference)
        if (size := size + len(difference.content)) >= EVENT_BYTES_MAX:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
