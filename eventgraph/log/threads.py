"""Opening a store's threads: a reader for any of them, a journal to write, and forks.

A fork copies nothing. Its row points at its source and a position there, and its first event is
`Forked`. A child that was under way at that position is forked along with it.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from eventgraph.core import events as ev
from eventgraph.core.errors import (
    CorruptLog,
    ThreadBusy,
    ThreadExists,
    UnknownThread,
    ValidationError,
    suggest,
)
from eventgraph.core.state import RETRY, LoggedChild, Thread, is_about_effect
from eventgraph.core.status import FINISHED, Status
from eventgraph.log.files import files_before
from eventgraph.log.journal import CommitQueue, Journal
from eventgraph.log.metadata import metadata_events
from eventgraph.log.offers import OfferWatcher
from eventgraph.log.reader import Folded, ThreadReader, Topologies
from eventgraph.log.recent import RecentJournals, may_go_on
from eventgraph.log.store import Call, Claims, NewThread, Query, Store, root_hash
from eventgraph.log.views import (
    LATEST,
    check_thread_id,
    checkpoint_id,
    child_thread_id,
    labels_of,
    new_thread_id,
)
from eventgraph.log.workflows import ends_for_fork

_NAMES_SUGGESTED_FROM = 200


class Readers(Protocol):
    """Finds threads to read."""

    def reader(self, name: str) -> ThreadReader:
        """Raises `UnknownThread`, with a suggestion."""

    def find(self, name: str) -> ThreadReader | None: ...

    def reader_of(self, thread: int) -> ThreadReader:
        """By the store's id, which also finds a deleted thread that forks stand on."""


class Journals(Readers, Protocol):
    """Opens threads to write. A journal takes no lock: of two writers, the second commit fails."""

    @property
    def topologies(self) -> Topologies: ...

    @property
    def queue(self) -> CommitQueue:
        """What every journal of the log commits through."""

    @property
    def claims(self) -> Claims: ...

    @property
    def watcher(self) -> OfferWatcher: ...

    def open(self, name: str, *, create: bool = False) -> Journal:
        """A journal at the end of a thread, unless it is running, a child or another runner's."""

    def reopen(self, reader: ThreadReader) -> Journal:
        """A journal at the end of any thread. Raises `ThreadBusy` if the thread is running."""

    def follow(self, reader: ThreadReader) -> Journal:
        """A journal at the end of a thread, which is only to be read if its `status` is running."""

    def open_child(self, parent: Journal, child: LoggedChild) -> Journal:
        """A journal for a child of `parent`. One that `parent` only inherited is forked first.

        So is a named thread, which an experiment must leave as it is.
        """

    def owns_child(self, parent: Journal, position: int) -> bool:
        """Whether the child begun at `position` is stored as this very thread's own."""

    def fork(
        self, name: str, at: int | str | None, to: str | None, policy: ev.EffectPolicy
    ) -> Journal:
        """Store a fork, with forks of the children under way there, and return its journal."""

    def journal(self, name: str, target: int | NewThread, start: Folded) -> Journal:
        """A journal that goes on from `start`, with no checks."""

    def keep(self, journal: Journal) -> None:
        """Give up a journal that is flushed, for whoever opens its thread next."""

    def is_current(self, journal: Journal) -> bool:
        """Whether the stored thread still ends with the journal's last commit."""


class Threads:
    """`Readers` and `Journals` over one store. Only the log package sees the store behind them."""

    location = ""
    """What tells this log from others on the machine. Its `Log` sets it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.claims: Claims = store
        self.topologies = Topologies(store)
        self.queue = CommitQueue(store)
        self.watcher = OfferWatcher(store)
        self._recent = RecentJournals()

    def reader(self, name: str) -> ThreadReader:
        if reader := self.find(name):
            return reader
        recent = [listing.name for listing in self.store.page(Query(), _NAMES_SUGGESTED_FROM)]
        hint = suggest(name, recent or self.store.unlisted()[:_NAMES_SUGGESTED_FROM])
        raise UnknownThread(f"The log has no thread {name!r}. {hint}", thread=name)

    def find(self, name: str) -> ThreadReader | None:
        check_thread_id(name)
        row = self.store.find(name)
        return ThreadReader(self.store, self.topologies, row) if row else None

    def reader_of(self, thread: int) -> ThreadReader:
        if row := self.store.row(thread):
            return ThreadReader(self.store, self.topologies, row)
        raise UnknownThread("The thread has just been deleted.")

    def open(self, name: str, *, create: bool = False) -> Journal:
        reader = self.find(name) if create else self.reader(name)
        if reader is None:
            return self._begin(NewThread(name))
        reader.check_not_delegated()
        journal = self.reopen(reader)
        if runner := journal.thread.top.topology.runner:
            raise ValidationError(
                f"Thread {name!r} is run by {runner}, so here it can only be read, forked or "
                f"deleted. Run, answer or update it through its {runner} app. Nothing was stored.",
                thread=name,
            )
        return journal

    def reopen(self, reader: ThreadReader) -> Journal:
        journal = self.follow(reader)
        if journal.status is Status.RUNNING:
            if may_go_on(journal):  # Its caller may go on to post something to it.
                self.keep(journal)
            raise busy(reader.name)
        journal.is_copy = reader.row.copied is not None
        return journal

    def follow(self, reader: ThreadReader) -> Journal:
        """One that was given to `keep` is used again, so the thread is not folded anew."""
        journal = self._recent.take(reader.row.id)
        if journal and journal.catch_up(reader):
            owner, journal.status = journal.thread.owner, journal.thread.status
            if owner is None or self.store.is_alive(owner):
                return journal
        folded, status = reader.fold_with_status()
        journal = self.journal(reader.name, reader.row.id, folded)
        journal.status = status
        return journal

    def keep(self, journal: Journal) -> None:
        self._recent.keep(journal.successor())

    def open_child(self, parent: Journal, child: LoggedChild) -> Journal:
        call = Call(parent.id, child.position)
        if row := self.store.child(call):
            return self.reopen(ThreadReader(self.store, self.topologies, row))
        name = child_thread_id(parent.name, child.start.agent, child.position)
        if self.store.find(name):
            message = f"A child needs the name {name!r}, which is taken. Delete that thread."
            raise ThreadExists(message, thread=name)
        if child.reached and (
            source := self.reader_of(parent.id).child_at(child.position, child.start.thread)
        ):
            at = checkpoint_id(source.name, min(child.reached, source.length()))
            policy = ev.EffectPolicy(experiment=is_experiment(parent.thread))
            return self._fork(source, at, name, call, policy)
        return self._begin(NewThread(name, call=call))

    def owns_child(self, parent: Journal, position: int) -> bool:
        return self.store.child(Call(parent.id, position)) is not None

    def is_current(self, journal: Journal) -> bool:
        row = self.store.find(journal.name)
        last = self.store.commit_at(row.id, LATEST) if row and row.id == journal.id else None
        return last is not None and last.hash == journal.hash

    def fork(
        self, name: str, at: int | str | None, to: str | None, policy: ev.EffectPolicy
    ) -> Journal:
        to = new_thread_id() if to is None else to
        check_thread_id(to)
        return self._fork(self.reader(name), at, to, None, policy)

    def _fork(
        self,
        source: ThreadReader,
        at: int | str | None,
        to: str,
        call: Call | None,
        policy: ev.EffectPolicy,
    ) -> Journal:
        name = source.name
        folded = source.fold(at)
        # No snapshot: a fork's size does not depend on its history.
        folded = Folded(folded.thread, folded.hash, folded.time_us)
        target = NewThread(to, source.row.id, folded.thread.position, call=call)
        journal = self.journal(to, target, folded)
        policy = _inheriting(policy, source, folded.thread)
        journal.record(
            ev.Forked(name, os.urandom(8).hex(), None if policy == ev.EffectPolicy() else policy)
        )
        for change in self._latest_metadata(source, journal.thread):
            journal.record(change)
        if journal.thread.is_workflow:
            later = (entry.event for entry in source.entries(target.base))
            with suppress(CorruptLog):  # What the damage hides stays in doubt.
                ends = ends_for_fork(journal.thread, later)
                later = (entry.event for entry in source.entries(target.base))
                for event in *files_before(ends if journal.thread.workspace else (), later), *ends:
                    journal.record(event)
        for question in list(_asked_anew(journal.thread)):
            journal.record(question)
        try:
            journal.flush()
        except ThreadBusy:
            self.reader(name)  # Raises if it was the parent that vanished.
            if self.store.find(to) is None:
                raise  # The parent was redacted or replaced meanwhile.
            message = f"Thread {to!r} exists already. Give the fork another name, or none."
            raise ThreadExists(message, thread=to) from None
        for child in journal.thread.delegates():
            if child.reached and (child.start.thread is None or policy.experiment):
                self.open_child(journal, child)
        journal.status = journal.thread.status
        return journal

    def _latest_metadata(self, source: ThreadReader, fork: Thread) -> list[ev.MetadataSet]:
        """A fork has its source's metadata of today, so that no earlier owner gets it."""
        with suppress(CorruptLog):  # What precedes the damage may still be forked.
            summary = self.store.summary(source.row.id)
            if summary is None or labels_of(summary) is not None:
                latest = source.outline().fold().thread.metadata or {}
                return metadata_events(fork.metadata, dict.fromkeys(fork.metadata or ()) | latest)
        return []

    def _begin(self, new: NewThread) -> Journal:
        return self.journal(new.name, new, Folded(Thread(), root_hash(new.name)))

    def journal(self, name: str, target: int | NewThread, start: Folded) -> Journal:
        return Journal(name, target, start, self.queue, self.topologies)


def is_experiment(thread: Thread) -> bool:
    return thread.policy is not None and thread.policy.experiment


def _inheriting(given: ev.EffectPolicy, source: ThreadReader, thread: Thread) -> ev.EffectPolicy:
    """`given`, with what a fork takes over from its source, of which `thread` is the fork point.

    A fork of an experiment is one too. It keeps each choice that `given` does not make anew,
    except "live": leave to run an effect is never passed on.
    """
    old = thread.policy or ev.EffectPolicy()
    stubs, begun = old.stubs, _steps_begun(source, thread)
    if thread.position <= source.row.base:  # The source's own policy begins after the fork point.
        with suppress(CorruptLog):
            commit, (first, *_) = next(source.read(source.row.base + 1))
            if isinstance(first, ev.Forked) and first.effects:
                old, begun = first.effects, max(begun, commit.step + first.effects.later_steps)
                stubs = [stub for stub in old.stubs if stub.task is None]
    anew = {*given.live, *given.held, *given.recorded, *(s.key for s in given.stubs if not s.task)}
    return ev.EffectPolicy(
        experiment=given.experiment or old.experiment,
        live=given.live,
        held=[*given.held, *(key for key in old.held if key not in anew)],
        recorded=[*given.recorded, *(key for key in old.recorded if key not in anew)],
        stubs=[*given.stubs, *(stub for stub in stubs if stub.key not in anew)],
        later_steps=begun - thread.step,
    )


def _steps_begun(source: ThreadReader, thread: Thread) -> int:
    """How many steps the source has committed, and one more if its run has not finished."""
    last = source.commit_at(LATEST)
    if last is None or last.last == thread.position:
        return thread.step + (thread.status not in FINISHED)
    with suppress(CorruptLog):  # What precedes the damage may still be forked.
        commit, (*_, end) = next(source.outline().read(last.position))
        return commit.step + (not (isinstance(end, ev.Released) and end.status in FINISHED))
    return thread.step + 1


def _asked_anew(fork: Thread) -> Iterator[ev.Asked]:
    """The questions to put again: a "retry" that the source has yet to act on is for it alone."""
    for address, task in fork.tasks():
        for slot, old in task.questions.items():
            if task.result is None and is_about_effect(slot) and old.answer == RETRY:
                yield ev.Asked(
                    *address, slot=slot, question=old.value, expects=old.expects, child=old.child
                )
                break  # The fold drops the task's later questions, so they are asked anew too.


def busy(name: str) -> ThreadBusy:
    return ThreadBusy(
        f"Thread {name!r} is being run by another caller. Wait for it, or fork it. "
        "If that process dies, the thread is recoverable at once.",
        thread=name,
    )
