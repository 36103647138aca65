"""The writing end of a thread: events are folded as they are recorded, and then committed.

    >>> journal = journals_of(log).open("t")
    >>> journal.record(ev.ChannelWritten("total", 10))
    >>> journal.record(ev.Updated())
    >>> journal.thread.top.channels.cells["total"].value, log.state("t").values
    (13, {'total': 3})
    >>> journal.flush()
    >>> log.state("t").values
    {'total': 13}

`record` applies an event to `journal.thread` and buffers it. `flush` turns the buffer into one
commit, chained by hash to the one before, and waits until the store has it. The store takes it only
if the thread still ends with that earlier commit, so of two writers one gets `ThreadBusy`.

All journals of a log share a `CommitQueue`. Whoever waits on it first writes everything that is
queued in one transaction, so concurrent threads share a flush of the disk.

A commit also carries its large values, and the caches that are due: the thread's summary, and at
times a snapshot.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from operator import add

from eventgraph.core import events as ev
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import EventgraphError, StorageError, ThreadBusy
from eventgraph.core.fold import apply
from eventgraph.core.large import LargeValue
from eventgraph.core.state import Thread
from eventgraph.core.status import Status
from eventgraph.log.clock import now_us
from eventgraph.log.following import Followers, Tail
from eventgraph.log.packing import Packer
from eventgraph.log.reader import Folded, ThreadReader, Topologies
from eventgraph.log.snapshots import Prefixes, Size, SnapshotDraft
from eventgraph.log.store import (
    Append,
    AppendStore,
    Commit,
    NewSnapshot,
    NewThread,
    commit_hash,
    is_outage,
)
from eventgraph.log.views import LATEST, summarise

WRITE_EVENT = "eventgraph.write"
"""The audit event that precedes a change to a log on disk or on a server. A replay refuses it."""
SNAPSHOT_BYTES_MIN = 16 * 1024
"""Less log than this folds in a millisecond or two, and is not worth a snapshot."""
SNAPSHOT_BYTES_MAX = 2**29
"""A store's rows end at about 1 GB. A larger state is folded from its events instead."""

_LINKED_PER_READ = 16
"""So that links stay few, one byte of log per this many of linked lists precedes a snapshot."""
_LARGE_BYTES_PER_STORED = 128
"""How many bytes of large values count as one of log. Most may be repeats, which take no space."""

_LISTED_WHILE_RUNNING = frozenset({ev.MetadataSet, ev.Claimed, ev.Slept, ev.Woke, ev.Postponed})
_TAKING_UP = frozenset({ev.Claimed, ev.Submitted, ev.Resumed, ev.Answered})
"""With one of these, someone has chosen to go on with a copy."""
_NOTED = _LISTED_WHILE_RUNNING | _TAKING_UP | {ev.Asked, ev.GraphAdopted}
"""The events that add something to their commit."""


class Ticket:
    """A queued append. Once `done`, it has a `thread` id, an `error`, or has lost a race."""

    __slots__ = ("append", "done", "error", "progress", "thread")

    def __init__(self, append: Append, progress: tuple[Tail, int] | None = None) -> None:
        self.append, self.progress = append, progress
        """`progress` is set if the append has nothing but so many values of that tail."""
        self.done = False
        self.thread: int | None = None
        self.error: StorageError | None = None


class CommitQueue:
    """Group commit: whoever waits first writes everything that is queued, in one transaction."""

    is_audited = False

    def __init__(self, store: AppendStore) -> None:
        self.store, self.followers = store, Followers()
        self._queued: deque[Ticket] = deque()
        self._writing = threading.Lock()

    def audit(self) -> None:
        if self.is_audited:
            sys.audit(WRITE_EVENT)

    def submit(self, append: Append, progress: tuple[Tail, int] | None = None) -> Ticket:
        self.audit()
        self._queued.append(ticket := Ticket(append, progress))
        return ticket

    def wait(self, ticket: Ticket) -> None:
        """Block until the ticket, and every one before it, is done."""
        with self._writing:
            if not ticket.done:
                self._write(list(self._queued.copy()))

    def _write(self, batch: list[Ticket]) -> None:
        # Tickets leave the queue last. If Ctrl-C lands here the next waiter repeats the write,
        # which the store accepts.
        try:
            outcomes = self.store.append([ticket.append for ticket in batch])
        except StorageError as error:
            outcomes = [error] * len(batch)
        for ticket, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, StorageError):
                ticket.error, ticket.done = outcome, True
            else:
                ticket.thread, ticket.done = outcome, True
        for _ in batch:
            self._queued.popleft()
        for ticket in batch if self.followers.are_any else ():
            for follower in self.followers.of(ticket.thread):
                if ticket.progress:
                    follower.note_stored(*ticket.progress, ticket.append.commit.last)
                else:
                    follower.note_commit()


class SnapshotPace:
    """A snapshot is taken once it pays, both in reading and in space.

    The log since the last one, with its large values, must be twice the state's size, in which the
    new parts of lists count half. That bounds the work of reopening, and copies an item of a list
    once. And the space which that log takes must be as many times what the snapshot adds, in which
    a large value that is stored is free.

    A fork of a fork need not wait for `SNAPSHOT_BYTES_MIN`, since each source costs a read more.
    """

    def __init__(
        self,
        store: AppendStore,
        start: Folded,
        in_memory: Callable[[], Iterable[LargeValue]] = tuple,
    ) -> None:
        """`in_memory` gives large values of which a snapshot need not make another copy."""
        self._store, self._in_memory = store, in_memory
        self._event_bytes, self._large_bytes = start.event_bytes, start.large_bytes
        self._build_on(start.prefixes)
        self._is_chained = start.is_chained
        self._read_due, self._stored_due = [0, 0], [0, 0]
        """Each for a state without effects in flight, and for one with, which holds their data."""

    def _build_on(self, prefixes: Prefixes) -> None:
        linked = sum(prefix.link.size for prefix in prefixes.values())
        self.prefixes, self._least = prefixes, max(SNAPSHOT_BYTES_MIN, linked // _LINKED_PER_READ)

    def count(self, event_bytes: int, large_bytes: int) -> None:
        self._event_bytes += event_bytes
        self._large_bytes += large_bytes

    def after(
        self, commit: Commit, thread: Thread, large_bytes: int, values: Sequence[LargeValue] = ()
    ) -> NewSnapshot | None:
        """The snapshot to store with this commit, which `thread` has just folded, if one is due.

        `large_bytes` is the size of the commit's large values, and `values` those still to store.
        """
        self._event_bytes += len(commit.events)
        self._large_bytes += large_bytes
        read = self._event_bytes + self._large_bytes
        if read < self._least and not (self._is_chained and thread.status is not Status.RUNNING):
            return None
        stored = self._event_bytes + self._large_bytes // _LARGE_BYTES_PER_STORED
        kind = _has_effects(thread)
        if read < self._read_due[kind] or stored < self._stored_due[kind]:
            return None
        draft, known = SnapshotDraft.after(self.prefixes, thread), (*values, *self._in_memory())
        snapshot = draft.pack(commit, known) if self._large_bytes else None
        size = Size(*map(add, draft.stored, draft.large)) if snapshot else draft.measure()
        if read < (due := 2 * size.total - size.parts) or size.total > SNAPSHOT_BYTES_MAX:
            self._read_due[kind] = max(due, read * 3 // 2)
            return None
        self._read_due[kind] = due - size.parts
        snapshot = snapshot or draft.pack(commit)
        added = draft.stored.total + sum(len(v.content) for v in self._unstored(snapshot, values))
        if stored < (due := 2 * added - draft.stored.parts):
            self._stored_due[kind] = max(due, stored * 3 // 2)
            return None
        self._stored_due[kind] = due - draft.stored.parts
        return self.taken(draft, snapshot)

    def taken(self, draft: SnapshotDraft, snapshot: NewSnapshot) -> NewSnapshot:
        """Note that the snapshot goes to the store, so that the next one builds on it."""
        self._event_bytes = self._large_bytes = 0
        self._is_chained = False
        self._build_on(draft.prefixes(snapshot))
        return snapshot

    def _unstored(self, snapshot: NewSnapshot, beside: Sequence[LargeValue]) -> list[LargeValue]:
        """The values that it adds to the store. `beside` are those of its own commit."""
        free = {value.digest for value in beside}
        new = list({v.digest: v for v in snapshot.values if v.digest not in free}.values())
        with suppress(StorageError):  # If the store is out of reach, the commit will say so.
            new = [value for value in new if not self._store.has_value(value.digest)]
        return new


def _has_effects(thread: Thread) -> bool:
    """Whether a first-wave task has any. A subgraph or a Send is taken to."""
    top = thread.frames.get(ev.TOP)
    if top is None or top.send_tasks or len(thread.frames) > 1:
        return True
    return any(task.effects for task in top.tasks.values())


class Journal:
    """Any OS thread may record while it holds `lock`; what it records then commits together.

    `thread` runs ahead of the store until `flush` returns, so nothing in it is reported earlier.
    Without `keeps_caches` it stores no summary or snapshot, and `start` need not be a whole fold.
    """

    def __init__(
        self,
        name: str,
        target: int | NewThread,
        start: Folded,
        queue: CommitQueue,
        topologies: Topologies,
        *,
        keeps_caches: bool = True,
    ) -> None:
        self.name, self.thread = name, start.thread
        self.status = start.thread.status
        """The status when the journal was opened, with a dead owner's thread shown as crashed."""
        self.is_new = not start.thread.position
        self.broken: BaseException | None = None
        """Why nothing more can be committed: a commit failed, or recording was cut short."""
        self.has_asked = start.thread.asks
        """A question may be open. Only the first of many makes the commit update the listing."""
        self.owner: str | None = None
        """The claim that its commits are made under."""
        self.lost_after: int | None = None
        """The position at which another writer got ahead of it."""
        self.is_copy = False
        """The thread came from an import or a backup, and nobody has taken it up."""
        self.on_commit: Callable[[list[ev.Event]], None] | None = None
        """Gets each commit's events once they are queued, so what it queues is stored later."""
        self.measured_bytes = self.added_bytes = 0
        """The size of its state when that was last measured, and of its commits since."""
        self.views: object = None
        """What its last writer had decoded of the state, for the next one to go on from."""
        self._target, self.hash = target, start.hash
        self._queue, self._topologies = queue, topologies
        self.lock = threading.RLock()
        self._buffer: list[ev.Event] = []
        self._tail: Tail | None = None
        self._urgent = self._unsummarised = self._takes_up = False
        self._adopted: dict[str, bytes] = {}
        self._unchecked: deque[Ticket] = deque()
        self._packer = packer = Packer(start.thread)
        pace = SnapshotPace(queue.store, start, packer.latest_values)
        self._pace = pace if keeps_caches else None
        self._is_listed = keeps_caches and not (isinstance(target, NewThread) and target.deleted)

    def record(self, event: ev.Event) -> None:
        try:
            apply(self.thread, event, self._topologies)
            self._buffer.append(event)
        except BaseException as error:
            self.broken = self.broken or error
            raise
        self._urgent = True
        if type(event) in _NOTED:
            self._note(event)

    def _note(self, event: ev.Event) -> None:
        if type(event) in _LISTED_WHILE_RUNNING:
            self._unsummarised = True
        elif type(event) is ev.Asked and not self.has_asked:
            self._unsummarised = self.has_asked = True
        elif type(event) is ev.GraphAdopted:
            self._adopted[event.digest] = self._topologies.texts[event.digest]
        if self.is_copy and type(event) in _TAKING_UP:
            self.take_up()

    def successor(self) -> "Journal":
        """The journal for the thread's next writer. This one must record nothing more.

        A task that outlives its run may still flush this one, which then commits nothing.
        """
        heir = copy(self)
        heir._buffer, heir._unchecked = self._buffer.copy(), self._unchecked.copy()
        heir.is_new, heir.owner = False, None
        return heir

    def catch_up(self, reader: ThreadReader) -> bool:
        """Fold what others have appended. False, and of no more use, if its history has changed."""
        last = reader.commit_at(LATEST)
        if last is None or last.last <= self.thread.position:
            return last is not None and last.hash == self.hash
        known = reader.commit_at(self.thread.position)
        if known is None or known.hash != self.hash:
            return False
        read = reader.fold_on(self.thread)
        self.hash, self.has_asked = read.hash, self.thread.asks
        self.added_bytes += read.event_bytes + read.large_bytes
        if self._pace:
            self._pace.count(read.event_bytes - len(known.events), read.large_bytes)
        return True

    def take_up(self) -> None:
        """Let a copy go on as a thread of its own, from the next commit."""
        self.is_copy, self._takes_up = False, True
        self.record(ev.Reseeded(os.urandom(8).hex()))

    def record_progress(self, node: str, send: int | None, scope: int, value: Wire) -> None:
        """Progress waits for the next commit, and a task's consecutive values share one event."""
        last = self._buffer[-1] if self._buffer else None
        task, tail, position = (node, send, scope), self._tail, self.thread.position
        if tail is None or tail.last != position:
            self._tail = tail = Tail(position, 0, position)
        elif last is None:  # Its values have gone into a commit.
            self._tail = tail = Tail(tail.after, tail.stored + len(tail.values), position)
        if type(last) is ev.Progressed and last.address == task:
            last.values.append(value)
        else:
            urgent = self._urgent
            self.record(ev.Progressed(*task, values=[value]))
            self._urgent = urgent
        tail.values.append((task, value))
        tail.last = self.thread.position
        for follower in self._queue.followers.of(self._target):
            follower.note_progress(tail)

    def flush(self, *, progress: bool = False) -> None:
        """Block until all that is recorded is durable. Progress alone needs `progress`."""
        if ticket := self.seal(progress=progress):
            self._queue.wait(ticket)
        self.check()

    def flush_dated(self, time_us: int) -> None:
        """Like `flush`, for events that first happened at another time."""
        with self.lock:
            self._submit(time_us)
        self.flush()

    def seal(self, *, progress: bool = False) -> Ticket | None:
        """Queue what is recorded. Returns the ticket still to wait for; then call `check`."""
        with self.lock:
            if self._buffer and (self._urgent or progress) and not self.broken:
                self._submit(now_us())
            return self._unchecked[-1] if self._unchecked else None

    def check(self) -> None:
        """Raise if any commit has failed, or ever will."""
        with self.lock:
            unchecked = self._unchecked
            while unchecked and unchecked[0].done:
                ticket = unchecked.popleft()
                if ticket.thread is not None:
                    self._target = ticket.thread
                elif not self.broken:  # The later ones fail only because they build on this.
                    self.broken = self._failure(ticket)
            if self.broken:
                raise self.broken

    @contextmanager
    def breaking_on_outage(self) -> Iterator[None]:
        """For any other use of the store on a task's behalf, whose error the task could catch.

        No node, tool or model may act on an outage. As after a failed commit, nothing more is
        stored, the run ends, and recovery makes the call again.
        """
        try:
            yield
        except StorageError as error:
            if is_outage(error):
                self.broken = self.broken or error
            raise

    def _submit(self, time_us: int) -> None:
        if self._unchecked and isinstance(self._target, NewThread):
            self._queue.wait(self._unchecked[0])  # The first commit gives the thread its id.
            self.check()
        try:
            events, tail = self._buffer, None if self._urgent else self._tail
            progress = (tail, len(tail.values)) if tail else None
            self._unchecked.append(self._queue.submit(self._take_append(time_us), progress))
            if self.on_commit:
                self.on_commit(events)
        except BaseException as error:
            self.broken = error
            raise

    def _failure(self, ticket: Ticket) -> EventgraphError:
        if ticket.error is None:
            self.lost_after = ticket.append.commit.position - 1
            return ThreadBusy(
                f"Another caller got to thread {self.name!r} first, and this call changed nothing "
                "further. Look at its state, then try again.",
                thread=self.name,
            )
        error = copy(ticket.error)  # Every thread of the batch was given the same one.
        error.thread, error.__cause__ = self.name, ticket.error.__cause__
        return error

    @property
    def id(self) -> int:
        """The thread's id in the store, which a new one has once it is flushed."""
        assert isinstance(self._target, int)
        return self._target

    def _take_append(self, now: int) -> Append:
        thread = self.thread
        events, values, large_bytes = self._packer.pack(self._buffer, thread)
        fields = thread.position - len(self._buffer) + 1, thread.position, thread.step, now, events
        previous, self.hash = self.hash, commit_hash(self.hash, *fields)
        listed = self._unsummarised or thread.status is not Status.RUNNING
        if listed and self.has_asked:
            self.has_asked = thread.asks  # As the summary will say.
        commit = Commit(*fields, self.hash)
        self.added_bytes += len(events) + large_bytes
        takes_up, self._takes_up = self._takes_up, False
        append = Append(
            self._target,
            previous,
            commit,
            summarise(thread, now) if listed and self._is_listed else None,
            self._pace.after(commit, thread, large_bytes, values) if self._pace else None,
            self._adopted,
            self.owner,
            takes_up,
            values,
        )
        self._buffer, self._adopted = [], {}
        self._urgent = self._unsummarised = False
        return append
