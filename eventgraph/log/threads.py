"""Opening a store's threads, to read or to write. `Log` and the engine both stand on this."""

import os
from collections.abc import Iterator
from contextlib import suppress

from eventgraph.core import events as ev
from eventgraph.core.errors import (
    CorruptLog,
    ThreadBusy,
    ThreadExists,
    UnknownThread,
    ValidationError,
    suggest,
)
from eventgraph.core.fold import settled_status
from eventgraph.core.state import RETRY, LoggedChild, Thread, is_about_effect
from eventgraph.core.status import FINISHED, Status
from eventgraph.log.journal import CommitQueue, Journal
from eventgraph.log.reader import Folded, Lineage, Topologies, fold_to
from eventgraph.log.store import Call, NewThread, Query, Store, ThreadRow, root_hash
from eventgraph.log.views import (
    LATEST,
    check_thread_id,
    checkpoint_id,
    child_thread_id,
    new_thread_id,
)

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

    def load(self, lineage: Lineage, at: int | str | None = None) -> tuple[Folded, Status]:
        """The folded thread, and its status once a dead owner is accounted for."""
        reached = None
        while True:
            replayed = fold_to(lineage, self.topologies, at)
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

    def open_child(self, parent: Journal, delegate: LoggedChild) -> Journal:
        """A journal for a child of `parent`. One that `parent` only inherited is forked first.

        So is a named thread, which an experiment must leave as it is.
        """
        call = Call(parent.id, delegate.position)
        if row := self.store.child(call):
            return self.reopen(Lineage(self.store, row))
        name = child_thread_id(parent.name, delegate.start.agent, delegate.position)
        if self.store.find(name):
            message = f"A child needs the name {name!r}, which is taken. Delete that thread."
            raise ThreadExists(message, thread=name)
        if delegate.reached and (row := self._inherited_child(parent, delegate)):
            source = Lineage(self.store, row)
            at = checkpoint_id(row.name, min(delegate.reached, source.length()))
            policy = ev.EffectPolicy(experiment=is_experiment(parent.thread))
            return self._fork(source, at, name, call, policy)
        return self._begin(NewThread(name, call=call))

    def _inherited_child(self, parent: Journal, delegate: LoggedChild) -> ThreadRow | None:
        row, name = self.lineage_of(parent.id).child(delegate.position), delegate.start.thread
        return row or (self.store.find(name) if name else None)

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

    def fork(
        self, name: str, at: int | str | None, to: str | None, policy: ev.EffectPolicy
    ) -> Journal:
        """Store a fork, with forks of the children under way there, and return its journal."""
        to = new_thread_id() if to is None else to
        check_thread_id(to)
        return self._fork(self.lineage(name), at, to, None, policy)

    def _fork(
        self,
        lineage: Lineage,
        at: int | str | None,
        to: str,
        call: Call | None,
        policy: ev.EffectPolicy,
    ) -> Journal:
        name = lineage.row.name
        replayed = fold_to(lineage, self.topologies, at)
        replayed.folded_bytes = 0  # No snapshot: a fork's size does not depend on its history.
        target = NewThread(to, lineage.row.id, replayed.thread.position, call=call)
        journal = self.journal(to, target, replayed)
        policy = _with_inherited(policy, lineage, replayed.thread)
        journal.record(
            ev.Forked(name, os.urandom(8).hex(), None if policy == ev.EffectPolicy() else policy)
        )
        for question in list(_asked_anew(journal.thread)):
            journal.record(question)
        try:
            journal.flush()
        except ThreadBusy:
            self.lineage(name)  # Raises if it was the parent that vanished.
            if self.store.find(to) is None:
                raise  # The parent was redacted or replaced meanwhile.
            message = f"Thread {to!r} exists already. Give the fork another name, or none."
            raise ThreadExists(message, thread=to) from None
        for delegate in journal.thread.delegates():
            if delegate.reached and (delegate.start.thread is None or policy.experiment):
                self.open_child(journal, delegate)
        journal.status = journal.thread.status
        return journal

    def _begin(self, new: NewThread) -> Journal:
        return self.journal(new.name, new, Folded(Thread(), root_hash(new.name)))

    def journal(self, name: str, target: int | NewThread, start: Folded) -> Journal:
        return Journal(name, target, start, self.queue, self.topologies)


def is_experiment(thread: Thread) -> bool:
    return thread.policy is not None and thread.policy.experiment


def _with_inherited(given: ev.EffectPolicy, source: Lineage, thread: Thread) -> ev.EffectPolicy:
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


def _steps_begun(source: Lineage, thread: Thread) -> int:
    """How many steps the source has committed, and one more if its run has not finished."""
    last = source.commit_at(LATEST)
    if last is None or last.last == thread.position:
        return thread.step + (thread.status not in FINISHED)
    with suppress(CorruptLog):  # What precedes the damage may still be forked.
        commit, (*_, end) = next(source.read(last.position))
        return commit.step + (not (isinstance(end, ev.Released) and end.status in FINISHED))
    return thread.step + 1


def _asked_anew(fork: Thread) -> Iterator[ev.Asked]:
    """A "retry" that the source was told, and had yet to act on, runs the effect there only."""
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
