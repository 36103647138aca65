"""Putting a checkpoint's files on disk: in a new folder, or back in the thread's own.

A rewind removes nothing from the log. It appends, in this order:

    1. what the folder holds now, so that a rewind to here undoes it
    2. in one commit, the channels and the files as they were at the checkpoint
    3. once those files are on disk, `FilesRestored`

After a kill between 2 and 3, the thread's next call writes the rest before it does anything else.
"""

import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from eventgraph.core import events as ev
from eventgraph.core.errors import InvalidArgument, StorageError
from eventgraph.core.showing import bounded
from eventgraph.core.state import Thread
from eventgraph.core.status import FINISHED
from eventgraph.log.access import journals_of, read_thread
from eventgraph.log.files import FileEdits, FileHistory, edits_between, file_change, files_at
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.rewinds import events_to_go_back
from eventgraph.log.views import checkpoint_id
from eventgraph.workspace.binding import Workspaces, make_folder, resolved
from eventgraph.workspace.disk import HeldFolder
from eventgraph.workspace.merging import with_edits
from eventgraph.workspace.recording import batches
from eventgraph.workspace.rules import check_writable
from eventgraph.workspace.scanning import FoundFile

FolderPath = str | os.PathLike[str]


@bounded
@dataclass(frozen=True)
class Rewind:
    """What `rewind` did to the folder. Paths are relative to it."""

    undo: str
    """The checkpoint just before the rewind. A rewind to it undoes this one."""
    folder: Path
    changed: list[str]
    """The files that were written or removed."""
    kept: list[str]
    """Those that were left alone, since they are ignored or cannot be read."""
    hand_edits: list[str]
    """Those that a person has edited since the checkpoint. Only `keep_edits` keeps that."""
    conflicts: list[str]
    """Those that `keep_edits` left as the person had them, with the thread's changes."""


def checkout(log: Log, thread: str, folder: FolderPath, *, at: int | str | None = None) -> Path:
    """Write the thread's files, now or at a step or checkpoint, into a new or empty folder.

    Raises `InvalidValue`, and writes nothing, if a name would escape the folder, or if two would be
    one on a disk that ignores case.
    """
    reader, path = read_thread(log, thread), resolved(folder)
    files = files_at(reader, at)
    if not files:
        _check_has_workspace((reader.callers() or [reader.row])[-1].name, log)
    check_writable(files, lambda: True)
    make_folder(path)
    with closing(HeldFolder(path)) as target:
        if not target.can_fill(files.entries):
            raise InvalidArgument(
                f"{str(path)!r} is not empty, so nothing was written. Name a new or empty folder "
                "or, to take the thread's own folder back, rewind it."
            )
        target.fill(files.entries)
    return path


def rewind(
    log: Log,
    thread: str,
    at: int | str,
    *,
    keep_edits: bool = False,
    workspace: FolderPath | None = None,
) -> Rewind:
    """Take the thread's channels and its folder back to the end of a step, or to a checkpoint id.

    With `keep_edits`, what a person has edited since stays, even in a file that goes back. So this
    undoes the call that last changed a file, and all that the thread did after it:

        rewind(log, "t", blame_file(log, "t", "app.py")[-1].before, keep_edits=True)

    What is there now is recorded first. A run that has not finished is abandoned, so the next call
    is `run`. `workspace` is as for that call.
    """
    if log.readonly:
        raise StorageError(f"The log {log.path!r} is open read-only, so nothing can be rewound.")
    if at is None:
        raise InvalidArgument("A rewind needs a step number or a checkpoint id.")
    journal = journals_of(log).open(thread)
    return rewind_journal(log, journal, at, keep_edits=keep_edits, workspace=workspace)


def rewind_journal(
    log: Log, journal: Journal, at: int | str, *, keep_edits: bool, workspace: FolderPath | None
) -> Rewind:
    """`rewind`, unless the thread has moved since the caller opened `journal` and looked at it."""
    thread, reader = journal.name, read_thread(log, journal.name)
    then = reader.fold(at).thread
    _check_has_workspace(thread, log)
    with closing(Workspaces(log).open(journal, workspace)) as opened:
        journal.flush()
        undo, history = checkpoint_id(thread, journal.thread.position), FileHistory(reader)
        # Before its first record the folder was not empty, only unknown.
        position = max(then.position, history.first_record)
        later = (each for each in history.revisions if each.position > position)
        by_hand = [each.edits for each in later if each.event.by == "person"]
        files, conflicts = with_edits(history.at(position), by_hand if keep_edits else ())
        check_writable(files, opened.folder.is_case_blind)
        edits = edits_between(history.latest, files.entries)
        _log_rewind(journal, then, list(events_to_go_back(reader, then, journal.thread)), edits)
        history.catch_up()
        kept = opened.finish_rewind(history)
        journal.flush()
    changed, hand_edits = edits.keys() - set(kept), {path for each in by_hand for path in each}
    return Rewind(undo, opened.path, sorted(changed), kept, sorted(hand_edits), conflicts)


def _check_has_workspace(thread: str, log: Log) -> None:
    if read_thread(log, thread).outline().fold().thread.workspace is None:
        raise InvalidArgument(
            f"Thread {thread!r} has no workspace, so the log has no files of it. To go on from an "
            "earlier checkpoint, fork it.",
            thread=thread,
        )


def _log_rewind(journal: Journal, then: Thread, update: list[ev.Event], edits: FileEdits) -> None:
    if journal.status not in FINISHED:
        journal.record(ev.Abandoned())
    journal.record(ev.Rewound(then.position))
    for event in update:
        journal.record(event)
    differences = (
        FoundFile(path, new.version, new.read()) if new else FoundFile(path)
        for path, (_, new) in edits.items()
    )
    for batch in batches(differences):
        journal.record(ev.FilesChanged([file_change(*each) for each in batch], "rewind"))
    journal.flush()
