"""The files on disk that a redaction leaves the secret in. It changes the log, and no folder."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path

from eventgraph.core.codec.untyped import plain
from eventgraph.core.errors import InvalidArgument, UnknownThread
from eventgraph.debug.redaction.secret import Secret
from eventgraph.log.access import read_thread
from eventgraph.log.files import FileHistory
from eventgraph.log.log import Log
from eventgraph.log.reader import ThreadReader


def files_holding(log: Log, secret: Secret, positions: Mapping[str, list[int]]) -> list[str]:
    """Of the files that the events at `positions` record, those that have the secret on disk."""
    found: set[str] = set()
    for thread, changed in positions.items():
        with suppress(UnknownThread, InvalidArgument):  # It, or its folder, is gone.
            found.update(_in_folder_of(read_thread(log, thread), secret, set(changed)))
    return sorted(map(secret.hide, found))


def _in_folder_of(reader: ThreadReader, secret: Secret, changed: set[int]) -> Iterator[str]:
    bound = reader.outline().fold().thread.workspace
    if not (bound and bound.seal):
        return
    from eventgraph.workspace.disk import HeldFolder  # Not every system has workspaces.
    from eventgraph.workspace.rules import is_inside

    revisions = (each for each in FileHistory(reader).revisions if each.position in changed)
    with closing(HeldFolder(Path(str(plain(bound.folder))), locks=False)) as folder:
        for path in filter(is_inside, {path for each in revisions for path in each.edits}):
            with suppress(OSError):
                if (file := folder.read(path)) and secret.spans(file[1].decode(errors="replace")):
                    yield str(folder.path / path)
