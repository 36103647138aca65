"""Looking after the file: rebuilding its caches, copying it, and making it smaller."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from hashlib import sha256
from itertools import islice

from msgspec import structs

from eventgraph.core.errors import CorruptLog, InvalidArgument, UnknownThread
from eventgraph.core.state import LoggedChild, Thread
from eventgraph.core.status import FINISHED, Status
from eventgraph.debug.files import FilePath, Meter, OnProgress, new_file, select_threads
from eventgraph.log.journal import SnapshotPace
from eventgraph.log.listing import list_threads
from eventgraph.log.log import Log, check_status
from eventgraph.log.reader import fold_commits
from eventgraph.log.store import (
    Commit,
    Editor,
    Head,
    Query,
    Snapshot,
    Store,
    Summary,
    is_outdated,
    snapshot_of,
)
from eventgraph.log.summaries import summarise
from eventgraph.log.threads import Threads
from eventgraph.log.upkeep import LogEdit, already_deleted
from eventgraph.log.views import LATEST, ThreadInfo, to_microseconds

# Checking a log: its storage, every hash, and each cache against a fresh fold.


_Folding = Iterator[tuple[Thread, Commit]]


@dataclass(frozen=True)
class Problem:
    thread: str | None
    """None for damage to the file itself."""
    position: int | None
    """Of the thread's first bad event, or of the cache."""
    message: str
    in_cache: bool = False
    """No event is harmed, and `rebuild` repairs it."""


@dataclass(frozen=True)
class Verification:
    threads: int
    events: int
    problems: list[Problem]

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(log: Log, *, progress: OnProgress | None = None) -> Verification:
    """Read the whole log, a thread at a time, while runs go on. Nothing is written."""
    threads, heads = log._threads, list[Head]()
    problems = list[Problem]()
    try:
        heads += threads.store.heads()
        meter = Meter(sum(head.last - head.base for head in heads), progress)
        for head in heads:
            problems += _problems(threads, head, meter)
        for line in threads.store.housekeeping.check():
            problems.append(Problem(None, None, f"The file is damaged: {line}."))
    except CorruptLog as error:
        problems.append(Problem(None, None, str(error)))
    living = sum(not head.deleted for head in heads)
    return Verification(living, sum(head.last - head.base for head in heads), problems)


def _problems(threads: Threads, head: Head, meter: Meter) -> Iterator[Problem]:
    if head.deleted and not head.hash:
        return  # It only links a fork to an older ancestor.
    begun: dict[int, LoggedChild] = {}
    try:
        lineage = threads.lineage_of(head.id)
        folding = _noting_children(fold_commits(lineage, threads.topologies), begun)
        for position, cache in _wrong_caches(threads, head, folding, meter):
            message = (
                f"Thread {head.name!r} has a {cache} at position {position} that its events do "
                "not bear out. `rebuild` repairs it."
            )
            yield Problem(head.name, position, message, in_cache=True)
        for delegate in () if head.deleted else begun.values():
            row = lineage.child(delegate.position)
            if (threads.lineage_of(row.id).length() if row else 0) < delegate.reached:
                raise lineage.damage(delegate.position, "the child begun there has lost events")
    except UnknownThread:
        pass  # Deleted meanwhile.
    except CorruptLog as error:
        if _still_stored(threads.store, head):
            yield Problem(head.name, error.position, str(error))


def _noting_children(folding: _Folding, begun: dict[int, LoggedChild]) -> _Folding:
    """Collect the thread's own children, whose `reached` the fold goes on to update."""
    for thread, commit in folding:
        if b'"child_started"' in commit.events:
            begun |= {d.position: d for d in thread.delegates() if d.start.thread is None}
        yield thread, commit


def _wrong_caches(
    threads: Threads, head: Head, folding: _Folding, meter: Meter
) -> Iterator[tuple[int, str]]:
    """A missing or outdated cache is not wrong. Both are read first, as the thread may grow."""
    summary, stored = None, _fingerprints(threads.store, head.id)
    try:
        summary = threads.store.summary(head.id)
    except CorruptLog:
        yield head.last, "summary"
    for thread, commit in folding:
        position = thread.position
        if position in stored and stored.pop(position) != _fingerprint(snapshot_of(thread, commit)):
            yield position, "snapshot"
        if summary and _contradicts(summary, thread, commit, head):
            yield summary.position, "summary"
        meter.advance(commit.last - commit.position + 1)
    yield from ((position, "snapshot") for position in stored)


def _contradicts(summary: Summary, thread: Thread, commit: Commit, head: Head) -> bool:
    if summary.position == thread.position:
        due = summarise(thread, commit.time_us)
        if thread.status is Status.RUNNING:  # Format 1 does not say whether such a thread asks.
            due = structs.replace(due, interrupts=summary.interrupts)
        return summary != due
    # Only a run in progress leaves its summary behind.
    return summary.position < thread.position == head.last and thread.status is not Status.RUNNING


def _fingerprints(store: Store, thread: int) -> dict[int, object]:
    found, position = {}, LATEST
    while snapshot := store.snapshot(thread, position, LATEST):
        commit = store.commit_at(thread, snapshot.position)
        if not (commit and is_outdated(snapshot, commit)):
            found[snapshot.position] = _fingerprint(snapshot)
        position = snapshot.position - 1
    return found


def _fingerprint(snapshot: Snapshot) -> object:
    return snapshot.step, snapshot.digest, sha256(snapshot.state).digest()


def _still_stored(store: Store, head: Head) -> bool:
    """Deleting or redacting a thread while it is read looks like damage."""
    try:
        # The thread may have grown since, or `head.last` may be the very thing that is damaged.
        found = [store.commit_at(head.id, position) for position in (head.last, LATEST)]
    except CorruptLog:
        return True
    return any((commit.hash if commit else b"") == head.hash for commit in found)


# Looking after the file: rebuilding its caches, copying it, and making it smaller.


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
        LogEdit(editor).delete_all({row: hashes[row.id] for row in rows})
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
        for thread, commit in fold_commits(threads.lineage_of(head.id), threads.topologies):
            if snapshot := pace.after(commit, thread):
                yield snapshot
        # Only now: a damaged thread keeps its summary, which is how a lost tail is noticed.
        editor.summarise(head.id, summarise(thread, commit.time_us))

    editor.recache(head.id, snapshots() if head.hash else ())
