"""Looking after the file: rebuilding its caches, copying it, and making it smaller."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice

from eventgraph.core.errors import CorruptLog, InvalidArgument, UnknownThread
from eventgraph.core.status import FINISHED, Status
from eventgraph.debug.exchange.selection import select_threads
from eventgraph.debug.files import FilePath, new_file
from eventgraph.debug.progress import Meter, OnProgress
from eventgraph.debug.upkeep.verification import Problem
from eventgraph.log.deletion import already_deleted, delete_all
from eventgraph.log.journal import SnapshotPace
from eventgraph.log.listing import list_threads
from eventgraph.log.log import Log, check_status
from eventgraph.log.replay import refold
from eventgraph.log.store import Editor, Head, Query, Snapshot
from eventgraph.log.summaries import summarise
from eventgraph.log.threads import Threads
from eventgraph.log.views import ThreadInfo, to_microseconds

_THREADS_PER_EDIT = 100


@dataclass(frozen=True)
class Pruning:
    threads: list[ThreadInfo]
    """Those deleted or, in a dry run, those that would be."""
    bytes_before: int
    bytes_after: int


def backup(log: Log, path: FilePath, *, overwrite: bool = False) -> None:
    """Copy all that is committed into one file, which is a log. Runs go on meanwhile.

    Workers leave the threads of the copy until they are taken up.
    """
    with new_file(log, path, overwrite=overwrite) as draft:
        log._threads.store.housekeeping.backup(draft)


def take_up(log: Log, threads: str | Iterable[str] | None = None) -> list[ThreadInfo]:
    """Let workers continue these threads of an import or a backup, or all of them for None.

    It is for copies whose originals will not go on. Returns the unfinished ones that it took up.
    """
    chosen = select_threads(log, threads)
    with log._threads.store.edit() as editor:
        edited, taken = Threads(editor), []
        for info in chosen:
            if (row := editor.find(info.thread)) and threads is not None:
                edited.check_own(row)
            if row and row.copied:
                editor.take_up(row.id)
                taken += [replace(info, copied=None)] if info.copied else []
    return taken


def prune(
    log: Log,
    *,
    before: datetime,
    statuses: Collection[Status | str] = FINISHED,
    dry_run: bool = False,
) -> Pruning:
    """Delete the threads last updated before that time, all or none, and shrink the file.

    Only finished ones go, unless `statuses` says otherwise. Their forks stay whole. A delegated
    child goes with its parent, and never by itself. Their bytes are erased as by `Log.delete`.
    """
    doomed = {check_status(status) for status in statuses}
    if Status.RUNNING in doomed:
        raise InvalidArgument("A running thread cannot be pruned. Let it end, or cancel it.")
    store, query = log._threads.store, Query(before_us=to_microseconds(before))

    def find(threads: Threads) -> list[ThreadInfo]:
        listed = list_threads(threads, query, None)
        return [info for info in listed if info.status in doomed and not info.delegated_by]

    size = store.housekeeping.size()
    if dry_run:
        return Pruning(find(log._threads), size, size)
    with store.edit() as editor:
        found = find(Threads(editor))
        hashes = {head.id: head.hash for head in editor.heads()}
        rows = filter(None, (editor.find(info.thread) for info in found))
        delete_all(editor, {row: hashes[row.id] for row in rows})
    with already_deleted():
        store.housekeeping.compact()
    return Pruning(found, size, store.housekeeping.size())


def rebuild(log: Log, *, progress: OnProgress | None = None) -> list[Problem]:
    """Make every cache anew from the events. Returns the threads that are too damaged for it."""
    store, problems = log._threads.store, []
    heads = store.heads()
    meter, pending = Meter(sum(head.last for head in heads), progress), iter(heads)
    while batch := list(islice(pending, _THREADS_PER_EDIT)):
        with store.edit() as editor:
            threads = Threads(editor)
            for head in batch:
                try:
                    recache(threads, editor, head)
                except CorruptLog as error:
                    problems.append(Problem(head.name, error.position, str(error)))
                except UnknownThread:
                    pass  # Deleted meanwhile.
                meter.advance(head.last)
    store.housekeeping.drop_index()
    return problems


def recache(threads: Threads, editor: Editor, head: Head) -> None:
    """Replace the thread's snapshots and summary with those of a fresh fold."""

    def snapshots() -> Iterator[Snapshot]:
        pace = SnapshotPace()
        for thread, commit in refold(threads.lineage_of(head.id), threads.topologies):
            if snapshot := pace.after(commit, thread):
                yield snapshot
        # Only now: a damaged thread keeps its summary, which is how a lost tail is noticed.
        editor.summarise(head.id, summarise(thread, commit.time_us))

    editor.recache(head.id, snapshots() if head.hash else ())
