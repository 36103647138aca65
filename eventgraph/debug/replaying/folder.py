"""The workspace of a replay: a temporary folder, which holds what the recorded task saw.

It is built once a node asks for `ctx.workspace`. The folder that the log names is never opened.
"""

import tempfile
from contextlib import ExitStack, closing
from contextvars import Context as Variables
from pathlib import Path

from eventgraph.core import events as ev
from eventgraph.core.state import Task, effect_slot
from eventgraph.log.files import FileEdits, FileHistory, Files, place_in_top_thread
from eventgraph.log.reader import ThreadReader
from eventgraph.log.views import LATEST
from eventgraph.workspace.disk import HeldFolder
from eventgraph.workspace.rules import check_writable, is_protected
from eventgraph.workspace.scanning import Scanner


class ReplayFolder:
    """The `TaskFolder` of each attempt of one thread's replay, in turn."""

    is_private = staticmethod(is_protected)

    def __init__(self, reader: ThreadReader) -> None:
        self._reader, self._cleanup = reader, ExitStack()
        self._history = FileHistory(place_in_top_thread(reader, LATEST)[0])
        self._built: tuple[HeldFolder, Scanner] | None = None
        self._task, self._position, self._shown = Task(0), 0, -1

    def begin(self, task: Task, position: int) -> None:
        """An attempt of `task` comes next, which began at `position`."""
        self._task, self._position, self._shown = task, position, -1

    @property
    def path(self) -> Path:
        if self._built is None:  # The guard lets a node change what it has made with `tempfile`.
            made = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="eventgraph-"))
            folder = self._cleanup.enter_context(closing(HeldFolder(Path(made).resolve())))
            self._built = folder, Scanner(str(folder.path), "")
        if self._shown != self._position:
            Variables().run(
                self._show, *self._built
            )  # Outside the guard, as no code of the user's.
        return self._built[0].path

    def paths(self) -> list[str]:
        return list(self._files())

    def moves(self) -> list[tuple[str, str]]:
        if self._built is None:
            return []
        return [(str(self._built[0].path), then) for then in set(self._history.bindings.values())]

    def record(self, author: ev.FilesChanged) -> None:
        """An effect has got its recorded result, and so brings its changes along."""
        if effect := self._task.effects.get(effect_slot(author.key or "", author.occurrence)):
            is_in_use = self._shown >= 0
            self._position = max(self._position, effect.ended)
            if is_in_use and self._built:
                Variables().run(self._show, *self._built)

    def close(self) -> None:
        self._cleanup.close()

    def _files(self) -> Files:
        return self._history.at(place_in_top_thread(self._reader, self._position)[1])

    def _show(self, folder: HeldFolder, scanner: Scanner) -> None:
        """Make the folder match the log, whatever earlier nodes have done to it."""
        files = self._files()
        check_writable(files, folder.is_case_blind)
        versions = {path: file.version for path, file in files.entries.items()}
        differing = [each.path for each in scanner.differences(folder, versions)]
        for path in differing:
            folder.remove(path)
        folder.apply({p: (None, files.entries[p]) for p in differing if p in files}, bool)
        self._shown = self._position

    # No effect's function runs, and no policy decides.

    def expect(self, token: str) -> None: ...
    def bring(self, edits: FileEdits) -> None: ...

    def can_bring(self, edits: FileEdits) -> bool:
        return False

    def changed_by(self, token: str) -> list[str]:
        return []
