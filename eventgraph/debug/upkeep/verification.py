"""Checking a log: its storage, every hash, and each cache against a fresh fold."""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256

from msgspec.structs import replace

from eventgraph.core.errors import CorruptLog, UnknownThread
from eventgraph.core.state import Delegate, Thread
from eventgraph.core.status import Status
from eventgraph.debug.progress import Meter, OnProgress
from eventgraph.log.chain import is_outdated, snapshot_of
from eventgraph.log.log import Log
from eventgraph.log.positions import LATEST
from eventgraph.log.replay import refold
from eventgraph.log.store import Commit, Head, Snapshot, Store, Summary
from eventgraph.log.summaries import summarise
from eventgraph.log.threads import Threads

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
    begun: dict[int, Delegate] = {}
    try:
        lineage = threads.lineage_of(head.id)
        folding = _noting_children(refold(lineage, threads.topologies), begun)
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


def _noting_children(folding: _Folding, begun: dict[int, Delegate]) -> _Folding:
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
            due = replace(due, interrupts=summary.interrupts)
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
