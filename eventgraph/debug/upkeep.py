"""Looking after a log: checking it, rebuilding its caches, copying it, and making it smaller.

`verify` only reads. It checks the storage, every hash and value, and each cache against a fresh
fold. What it finds in a cache, `rebuild` repairs.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from operator import is_
from typing import NamedTuple

from msgspec import structs

from eventgraph.core.codec.wire import Wire, identical
from eventgraph.core.contents import check_values
from eventgraph.core.errors import CorruptLog, InvalidArgument, ThreadBusy, UnknownThread
from eventgraph.core.showing import bounded
from eventgraph.core.state import Thread, copy_thread
from eventgraph.core.status import FINISHED, Status
from eventgraph.debug.files import FilePath, Meter, OnProgress, new_file, select_threads
from eventgraph.log.access import schedules_of, upkeep_of
from eventgraph.log.fork_points import ForkPoints
from eventgraph.log.large import BadValue
from eventgraph.log.log import Log, check_status
from eventgraph.log.memory.shared import is_copy_wrong, purge_memory
from eventgraph.log.packing import UNREADABLE, Unpacker, may_refer
from eventgraph.log.reader import FoldedCommit, ThreadReader, check_not_delegated
from eventgraph.log.snapshots import (
    Link,
    Lists,
    SnapshotDraft,
    check_large_values,
    checksum,
    links_of,
    lists_of,
)
from eventgraph.log.store import (
    Commit,
    Head,
    Query,
    Snapshot,
    Store,
    Summary,
    is_outdated,
)
from eventgraph.log.upkeep import Upkeep, already_deleted
from eventgraph.log.views import LATEST, ThreadInfo, labels_of, summarise, to_microseconds

_THREADS_PER_EDIT = 100

_Folding = Iterator[tuple[Thread, Commit]]
_Points = ForkPoints[Thread]


@bounded
@dataclass(frozen=True)
class Problem:
    thread: str | None
    """None for damage to the file itself."""
    position: int | None
    """The position of the thread's first bad event, or of the wrong cache."""
    message: str
    in_cache: bool = False
    """No event is harmed, and `rebuild` repairs it."""


@bounded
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
    upkeep, heads = upkeep_of(log), list[Head]()
    problems = list[Problem]()
    try:
        heads += upkeep.store.heads()
        meter = Meter(sum(head.last - head.base for head in heads), progress)
        points = ForkPoints(heads, copy_thread)
        for head in points.order:
            problems += _lasting_problems(upkeep, head, meter, points)
        if not problems and is_copy_wrong(log.memory):
            message = "The index of memory has items that its events lack. `rebuild` repairs it."
            problems.append(Problem(None, None, message, in_cache=True))
        for line in upkeep.housekeeping.check():
            problems.append(Problem(None, None, f"The file is damaged: {line}."))
    except CorruptLog as error:
        problems.append(Problem(None, None, str(error)))
    living = sum(not head.deleted for head in heads)
    return Verification(living, sum(head.last - head.base for head in heads), problems)


def _lasting_problems(upkeep: Upkeep, head: Head, meter: Meter, points: _Points) -> list[Problem]:
    """A thread that is deleted or redacted while it is checked is checked again, as it is then."""
    while True:
        try:
            problems = list(_problems(upkeep, head, meter, points))
            if not problems or upkeep.still_has(head):
                return problems
        except ThreadBusy:
            problems = []
        except UnknownThread:
            return []
        now = next((each for each in upkeep.store.heads() if each.id == head.id), None)
        if now is None or now == head:
            return problems if now else []
        head = now


def _problems(upkeep: Upkeep, head: Head, meter: Meter, points: _Points) -> Iterator[Problem]:
    if head.deleted and not head.hash:
        return  # It only links a fork to an older ancestor.
    try:
        folding = _checked_commits(upkeep.threads.reader_of(head.id), head, points)
        for position, cache in _wrong_caches(upkeep.store, head, folding, meter):
            message = (
                f"Thread {head.name!r} has a {cache} at position {position} that its events do "
                "not bear out. `rebuild` repairs it."
            )
            yield Problem(head.name, position, message, in_cache=True)
    except CorruptLog as error:
        yield Problem(head.name, error.position, str(error))


def _checked_commits(reader: ThreadReader, head: Head, points: _Points) -> _Folding:
    """`fold_commits`, which also raises `CorruptLog` for a malformed value or a cut-off child."""
    has_children = False
    for folded in reader.fold_commits(points.take(reader), points):
        commit = folded.commit
        has_children = has_children or b'"child_started"' in commit.events
        if b'"$"' in commit.events:  # Without a tag, any JSON is a value. A large list has one.
            _check_values(reader, folded)
        yield folded.thread, commit
    if has_children and not head.deleted:
        _check_children(reader)


def _check_values(reader: ThreadReader, folded: FoldedCommit) -> None:
    for position, event in enumerate(folded.events, folded.commit.position):
        try:
            check_values(event)
        except CorruptLog as error:
            raise reader.damage(position, "a value there is malformed") from error


def _check_children(reader: ThreadReader) -> None:
    """Each child that the thread began must have all the events that the thread saw it reach."""
    for logged in reader.logged_children():
        if logged.position > reader.row.base and logged.start.thread is None:
            child = reader.child_at(logged.position)
            if (child.length() if child else 0) < logged.reached:
                raise reader.damage(logged.position, "the child begun there has lost events")


def _wrong_caches(
    store: Store, head: Head, folding: _Folding, meter: Meter
) -> Iterator[tuple[int, str]]:
    """The position and kind of each cache that the fold contradicts. A missing one is not wrong.

    The caches are read before the events, since the thread may grow meanwhile.
    """
    summary, stored = None, _StoredSnapshots(store, head.id)
    try:
        summary = store.summary(head.id)
    except CorruptLog:
        yield head.last, "summary"
    if summary and _has_wrong_labels(store, head.id, summary):
        yield summary.position, "index of metadata"
    for thread, commit in folding:
        if stored.contradict(thread, commit):
            yield thread.position, "snapshot"
        if summary and _contradicts(summary, thread, commit, head):
            yield summary.position, "summary"
        meter.advance(commit.last - commit.position + 1)
    yield from ((position, "snapshot") for position in stored.unchecked)


def _has_wrong_labels(store: Store, thread: int, summary: Summary) -> bool:
    if (due := labels_of(summary)) is None or (stored := store.labels(thread)) is None:
        return False
    differs = set(stored) != {(label, summary.time_us) for label in due}
    return differs and store.summary(thread) == summary  # Or else the thread has moved on.


def _contradicts(summary: Summary, thread: Thread, commit: Commit, head: Head) -> bool:
    if summary.position == thread.position:
        due = summarise(thread, commit.time_us)
        if thread.status is Status.RUNNING:  # Format 1 does not say whether such a thread asks.
            due = structs.replace(due, interrupts=summary.interrupts)
        elif summary != due:  # Nor does it say what a thread has spent.
            due = summarise(structs.replace(thread, spending=[]), commit.time_us)
        return summary not in (due, summarise(thread, commit.time_us, outlined=False))
    # Only a run in progress leaves its summary behind.
    return summary.position < thread.position == head.last and thread.status is not Status.RUNNING


class _Claim(NamedTuple):
    """What a snapshot says, in short."""

    step: int
    digest: bytes
    checksum: str
    links: Mapping[str, Link] | None
    """None if it cannot be read, or has lost a large value."""


class _StoredSnapshots:
    """A thread's snapshots, to be compared in order with its fold."""

    def __init__(self, store: Store, thread: int) -> None:
        self.unchecked: dict[int, _Claim] = {}
        position = LATEST
        while found := store.snapshot(thread, position, LATEST):
            commit = store.commit_at(thread, found.position)
            if not (commit and is_outdated(found, commit)):
                self.unchecked[found.position] = _claim(found, _links(store, found))
            position = found.position - 1
        claims = self.unchecked.values()
        self._linked = {link.checksum for c in claims for link in (c.links or {}).values()}
        self._lists: dict[str, Lists] = {}
        """The fold's lists at each snapshot that a link leads to, by that one's checksum."""

    def contradict(self, thread: Thread, commit: Commit) -> bool:
        """Whether there is a snapshot of this state, and it is wrong."""
        if (claim := self.unchecked.pop(thread.position, None)) is None:
            return False
        lists = lists_of(thread)
        if claim.checksum in self._linked:
            self._lists[claim.checksum] = lists
        links = claim.links
        if links is None or claim != _claim(SnapshotDraft(thread, links).pack(commit), links):
            return True
        return not all(self._leads_to(at, name, lists[name]) for name, at in links.items())

    def _leads_to(self, link: Link, name: str, items: list[Wire]) -> bool:
        """A link that leads nowhere misleads nobody: its snapshot is as good as missing."""
        if link.checksum not in self._lists:
            return True
        earlier = self._lists[link.checksum].get(name)
        if earlier is None or len(earlier) != link.items or len(items) < link.items:
            return False
        return all(map(is_, earlier, items)) or all(map(identical, earlier, items))


def _claim(snapshot: Snapshot, links: Mapping[str, Link] | None) -> _Claim:
    return _Claim(snapshot.step, snapshot.digest, checksum(snapshot.state), links)


def _links(store: Store, snapshot: Snapshot) -> Mapping[str, Link] | None:
    try:
        if may_refer(snapshot.state):
            check_large_values(snapshot, Unpacker(store))
        return links_of(snapshot)
    except (BadValue, *UNREADABLE):
        return None


# Copying, pruning and rebuilding


@bounded
@dataclass(frozen=True)
class Pruning:
    threads: list[ThreadInfo]
    """The threads deleted or, in a dry run, those that would be. Large questions are stand-ins."""
    bytes_before: int
    bytes_after: int


def backup(log: Log, path: FilePath, *, overwrite: bool = False) -> None:
    """Copy all that is committed into one file, which is a log. Runs go on meanwhile.

    Workers leave the threads of the copy until they are taken up.
    """
    with new_file(log, path, overwrite=overwrite) as draft:
        upkeep_of(log).housekeeping.backup(draft)


def take_up(log: Log, threads: str | Iterable[str] | None = None) -> list[ThreadInfo]:
    """Let workers continue these threads of an import or a backup, or all of them for None.

    It is for copies whose originals will not go on. Returns the unfinished ones that it took up.
    With None, a backup's schedules fire again too.
    """
    chosen = select_threads(log, threads)
    taken = []
    with upkeep_of(log).edit() as edit:
        for info in chosen:
            if (row := edit.store.find(info.thread)) and threads is not None:
                check_not_delegated(edit.store, row)
            if row and row.copied and info.copied:  # A finished one is taken up by its next run.
                start = edit.threads.reader_of(row.id).fold()
                journal = edit.threads.journal(row.name, row.id, start)
                journal.take_up()
                journal.flush()
                taken.append(replace(info, copied=None))
    if threads is None:
        schedules_of(log).take_up()
    return taken


def prune(
    log: Log,
    *,
    before: datetime,
    statuses: Collection[Status | str] = FINISHED,
    dry_run: bool = False,
) -> Pruning:
    """Delete the threads last updated before that time, and shrink the file. Runs go on meanwhile.

    Only finished ones go, unless `statuses` says otherwise, and not those that have unread mail.
    Their forks stay whole. A delegated child goes with its parent, and never by itself. Their bytes
    are erased as by `Log.delete`. They go a few at a time, and one that is updated before its turn
    stays. Memory keeps its items, and is purged of deleted and replaced ones.
    """
    doomed = {check_status(status) for status in statuses}
    if Status.RUNNING in doomed:
        raise InvalidArgument("A running thread cannot be pruned. Let it end, or cancel it.")
    upkeep, query = upkeep_of(log), Query(before_us=to_microseconds(before))
    size = upkeep.housekeeping.size()
    heads = upkeep.store.heads()  # Before the list, so that any later commit saves its thread.
    listed = upkeep.listing.infos(query, outline=True)
    found = {
        info.thread: info
        for info in listed
        if info.status in doomed
        and not (info.delegated_by or (info.unread and info.status in FINISHED))
    }
    if dry_run:
        return Pruning(list(found.values()), size, size)
    deleted = upkeep.delete_unchanged(h for h in heads if h.name in found and not h.deleted)
    purge_memory(log.memory)
    with already_deleted():
        upkeep.erase()
    gone = [info for name, info in found.items() if name in deleted]
    return Pruning(gone, size, upkeep.housekeeping.size())


def rebuild(log: Log, *, progress: OnProgress | None = None) -> list[Problem]:
    """Make every cache anew from the events. Returns the threads that are too damaged for it."""
    upkeep, problems = upkeep_of(log), []
    heads = upkeep.store.heads()
    meter, pending = Meter(sum(head.last for head in heads), progress), iter(heads)
    while batch := list(islice(pending, _THREADS_PER_EDIT)):
        with upkeep.edit() as edit:
            for head in batch:
                try:
                    edit.recache(head)
                except CorruptLog as error:
                    problems.append(Problem(head.name, error.position, str(error)))
                except UnknownThread:
                    pass  # Deleted meanwhile.
                meter.advance(head.last)
    upkeep.housekeeping.drop_index()
    upkeep.drop_memory_cache()
    return problems
