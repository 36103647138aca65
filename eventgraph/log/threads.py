"""Opening a store's threads, to read or to write. `Log` and the engine both stand on this."""

import os

from eventgraph.core.errors import ThreadBusy, ThreadExists, UnknownThread, ValidationError, suggest
from eventgraph.core.events import Forked
from eventgraph.core.fold import settled_status
from eventgraph.core.state import Delegate, Thread
from eventgraph.core.status import FINISHED, Status
from eventgraph.log.chain import root_hash
from eventgraph.log.commits import CommitQueue
from eventgraph.log.journal import Journal
from eventgraph.log.lineage import Lineage
from eventgraph.log.positions import (
    LATEST,
    check_thread_id,
    checkpoint_id,
    child_thread_id,
    new_thread_id,
)
from eventgraph.log.replay import Replayed, replay
from eventgraph.log.store import Call, NewThread, Query, Store, ThreadRow
from eventgraph.log.topologies import Topologies

_NAMES_SUGGESTED_FROM = 200


class Threads:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.topologies = Topologies(store)
        self.queue = CommitQueue(store)

    def lineage(self, name: str) -> Lineage:
        check_thread_id(name)
        if row := self.store.find(name):
            return Lineage(self.store, row)
        recent = [listing.name for listing in self.store.page(Query(), _NAMES_SUGGESTED_FROM)]
        hint = suggest(name, recent or self.store.unlisted()[:_NAMES_SUGGESTED_FROM])
        raise UnknownThread(f"The log has no thread {name!r}. {hint}", thread=name)

    def lineage_of(self, thread: int) -> Lineage:
        """By the store's id, which also finds a deleted thread that forks stand on."""
        if row := self.store.row(thread):
            return Lineage(self.store, row)
        raise UnknownThread("The thread has just been deleted.")

    def load(self, lineage: Lineage, at: int | str | None = None) -> tuple[Replayed, Status]:
        """The folded thread, and its status once a dead owner is accounted for."""
        reached = None
        while True:
            replayed = replay(lineage, self.topologies, at)
            thread = replayed.thread
            if thread.owner is None:
                return replayed, thread.status
            alive = self.store.is_alive(thread.owner)
            if alive and at is None:
                return replayed, Status.RUNNING
            last = lineage.commit_at(LATEST)
            if last and last.last == thread.position and not alive:
                return replayed, Status.CRASHED
            if at is not None:
                settled = settled_status(thread)
                return replayed, settled if settled in FINISHED else Status.RUNNING
            if thread.position == reached:
                raise lineage.disorder(thread.position + 1)
            reached = thread.position  # The owner did not die: it finished while we were reading.

    def open(self, name: str, *, create: bool = False) -> Journal:
        """A journal at the end of a thread that is neither running nor a delegated child."""
        check_thread_id(name)
        if create and self.store.find(name) is None:
            return self._begin(NewThread(name))
        lineage = self.lineage(name)
        self.check_own(lineage.row)
        return self.reopen(lineage)

    def open_child(self, parent: Journal, delegate: Delegate) -> Journal:
        """A journal for a child of `parent`. One that `parent` only inherited is forked first."""
        call = Call(parent.id, delegate.position)
        if row := self.store.child(call):
            return self.reopen(Lineage(self.store, row))
        name = child_thread_id(parent.name, delegate.start.agent, delegate.position)
        if self.store.find(name):
            message = f"A child needs the name {name!r}, which is taken. Delete that thread."
            raise ThreadExists(message, thread=name)
        if delegate.reached and (row := self.lineage_of(parent.id).child(delegate.position)):
            source = Lineage(self.store, row)
            at = checkpoint_id(row.name, min(delegate.reached, source.length()))
            return self._fork(source, at, name, call)
        return self._begin(NewThread(name, call=call))

    def is_living(self, row: ThreadRow) -> bool:
        """Whether the thread is more than a deleted one that a fork stands on."""
        named = self.store.find(row.name)
        return named is not None and named.id == row.id

    def check_own(self, row: ThreadRow) -> None:
        """Raise `ValidationError` if the thread is a delegated child."""
        if callers := self.callers(row):
            raise ValidationError(
                f"Thread {row.name!r} is a delegated child, so it can only be read or forked. Run, "
                f"answer or delete {callers[-1].name!r} instead. Nothing was stored.",
                thread=row.name,
            )

    def callers(self, row: ThreadRow) -> list[ThreadRow]:
        """The thread that delegated to this one, then the one above that, and so on."""
        caller = self.store.row(row.caller) if row.caller and row.caller < row.id else None
        return [caller, *self.callers(caller)] if caller else []

    def reopen(self, lineage: Lineage) -> Journal:
        """A journal at the thread's end. Raises `ThreadBusy` if the thread is running."""
        name = lineage.row.name
        replayed, status = self.load(lineage)
        if status is Status.RUNNING:
            raise busy(name)
        journal = self.journal(name, lineage.row.id, replayed)
        journal.status, journal.is_copy = status, lineage.row.copied is not None
        return journal

    def fork(self, name: str, at: int | str | None, to: str | None) -> Journal:
        """Store a fork, with forks of the children under way there, and return its journal."""
        to = new_thread_id() if to is None else to
        check_thread_id(to)
        return self._fork(self.lineage(name), at, to, None)

    def _fork(self, lineage: Lineage, at: int | str | None, to: str, call: Call | None) -> Journal:
        name = lineage.row.name
        replayed = replay(lineage, self.topologies, at)
        replayed.folded_bytes = 0  # No snapshot: a fork's size does not depend on its history.
        target = NewThread(to, lineage.row.id, replayed.thread.position, call=call)
        journal = self.journal(to, target, replayed)
        journal.record(Forked(name, os.urandom(8).hex()))
        try:
            journal.flush()
        except ThreadBusy:
            self.lineage(name)  # Raises if it was the parent that vanished.
            if self.store.find(to) is None:
                raise  # The parent was redacted or replaced meanwhile.
            message = f"Thread {to!r} exists already. Give the fork another name, or none."
            raise ThreadExists(message, thread=to) from None
        for delegate in journal.thread.delegates():
            if delegate.reached and delegate.start.thread is None:
                self.open_child(journal, delegate)
        journal.status = journal.thread.status
        return journal

    def _begin(self, new: NewThread) -> Journal:
        return self.journal(new.name, new, Replayed(Thread(), root_hash(new.name)))

    def journal(self, name: str, target: int | NewThread, start: Replayed) -> Journal:
        return Journal(name, target, start, self.queue, self.topologies)


def busy(name: str) -> ThreadBusy:
    return ThreadBusy(
        f"Thread {name!r} is being run by another caller. Wait for it, or fork it. "
        "If that process dies, the thread is recoverable at once.",
        thread=name,
    )
