"""What ties a child thread to the task that runs it."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING

from eventgraph.core import events as ev
from eventgraph.core.errors import ThreadBusy
from eventgraph.core.state import QUESTION, SLEEP, LoggedChild, Question, Waiting
from eventgraph.core.status import Status
from eventgraph.engine.effects import enclosing_slot, handed_down, nesting
from eventgraph.engine.options import RunControl, RunOptions
from eventgraph.engine.outcomes import STOPPED, Halt, Halted
from eventgraph.engine.policy import ForkPolicy
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.reader import entries
from eventgraph.log.store import Call
from eventgraph.log.threads import is_experiment

if TYPE_CHECKING:
    from eventgraph.engine.context import Context

_BUSY_WAIT_S = 5.0
"""How long a child may take to wind down, after the attempt that ran it was cut off."""
_BUSY_POLL_S = 0.02


class ChildRun:
    """Made inside the effect that runs the child. `open` it, then `ensure` within `holding`.

    The parent logs each of the child's commits with its usage, and takes its questions and sleeps
    as its own. So the parent's fold never needs the child's events.
    """

    journal: Journal
    """The child's, once it is open."""
    policy: ForkPolicy | None = None
    """For the child's effects, if a thread above it is a fork."""

    def __init__(self, context: "Context") -> None:
        self._attempt = attempt = context._attempt
        self._parent, self._task = attempt.run.journal, attempt.task.address
        self._slot, self._within = enclosing_slot(context), nesting(context)
        self._given: RunOptions = {}
        self.log: Log = attempt.run.driver.log

    @property
    def is_new(self) -> bool:
        return self._slot not in self._attempt.task.folded.children

    @property
    def in_experiment(self) -> bool:
        policy = self._attempt.run.policy
        return policy is not None and policy.is_experiment

    @property
    def is_closing(self) -> bool:
        return self._attempt.run.is_closing

    @property
    def depth(self) -> int:
        """That of a child which the task owns."""
        threads = self.log._threads
        return len(threads.callers(threads.lineage_of(self._parent.id).row)) + 1

    def delegate(self, agent: str, call_id: str | None) -> Journal:
        """Open the task's own child, which is the same one in every attempt. It blocks."""
        if self.is_new or self._lacks_own_copy():
            self._record(
                ev.ChildStarted(*self._task, slot=self._slot, agent=agent, call_id=call_id)
            )
            self._parent.flush()
        threads = self.log._threads
        return self._attach(self.log, partial(threads.open_child, self._parent, self._child))

    def borrow(self, agent: str, log: Log, thread: str) -> Journal:
        """Open a thread that the task only runs. What it used before is not the parent's."""
        opener = partial(log._threads.open, thread, create=True)
        if self.is_new or self._child.start.thread != thread:
            reached = self._when_free(opener).thread.position
            self._record(
                ev.ChildStarted(
                    *self._task, slot=self._slot, agent=agent, thread=thread, reached=reached
                )
            )
        return self._attach(log, opener)

    @contextmanager
    def holding(self, given: RunOptions) -> Iterator[RunOptions]:
        """Gives the child's options: `given`, within what the parent has left."""
        attempt, parent, control = self._attempt, self._attempt.run.options, RunControl()
        inherited = handed_down(parent.interceptors, self._parent.thread)
        self._given = given
        with ExitStack() as stack:
            if own := given.get("control"):
                own._cancellers.add(control.cancel)
                stack.callback(own._cancellers.discard, control.cancel)
                if own.cancelled:
                    control.cancel()
            with attempt.recording(new_work=True):
                attempt.children += (control,)
            steps_left = attempt.task.visit.steps_left
            yield given | {
                "max_steps": min(given.get("max_steps", steps_left), steps_left),
                "control": control,
                "park": True,
                "context": parent.context,
                "interceptors": [*given.get("interceptors", ()), *inherited],
                "_link": self,
            }

    def stopped(self, status: Status) -> None:
        """Log how the child's run ended. If it waits for answers or sleeps, so does the task."""
        is_waiting = status in (Status.INTERRUPTED, Status.SLEEPING)
        waits = self.journal.thread.waits() if is_waiting else ()
        questions = {self._relay_slot(waiting): waiting.question for waiting in waits}
        if status is Status.CANCELLED and self.is_closing:
            self._attempt.halted = STOPPED
        with self._attempt.recording(new_work=status is Status.CANCELLED) as task:
            record, child = self._parent.record, self._slot
            record(ev.ChildStopped(*self._task, slot=child, status=status, open=list(questions)))
            for slot, asked in questions.items():
                if asked and slot not in task.questions:
                    record(self._relayed(slot, asked))
            if questions:
                self._attempt.halted = Halted(status)
                raise Halt

    def _relayed(self, slot: str, asked: Question) -> ev.Asked | ev.Slept:
        deadline = asked.deadline_us
        if slot.startswith(SLEEP) and deadline is not None:
            return ev.Slept(*self._task, slot=slot, deadline_us=deadline, child=self._slot)
        return ev.Asked(
            *self._task,
            slot=slot,
            question=asked.value,
            expects=asked.expects,
            refusal=asked.refusal,
            child=self._slot,
            deadline_us=deadline,
            timeout_us=asked.timeout_us,
        )

    @property
    def _child(self) -> LoggedChild:
        return self._attempt.task.folded.children[self._slot]

    def _lacks_own_copy(self) -> bool:
        """Whether it has been running a named thread that the fork could not take along."""
        call = Call(self._parent.id, self._child.position)
        return bool(self._child.start.thread) and self.log._threads.store.child(call) is None

    def _attach(self, log: Log, opener: Callable[[], Journal]) -> Journal:
        self.journal = journal = self._when_free(opener)
        above = self._attempt.run.policy
        if above and (above.is_experiment or not is_experiment(journal.thread)):
            self.policy = above.below(self._task, journal)
        else:  # A named thread may be a fork itself.
            self.policy = ForkPolicy.of(log._threads, journal)
        if journal.thread.position > self._child.reached:  # It went on after we stopped logging.
            missed = entries(log._threads.lineage(journal.name), self._child.reached)
            self._record(self._advance([entry.event for entry in missed]))
        journal.on_commit = self._committed
        for waiting in list(journal.thread.waits()) if not journal.is_new else ():
            relayed = self._attempt.task.folded.questions.get(self._relay_slot(waiting))
            task = waiting.path[-1], waiting.send, waiting.scope
            if relayed and relayed.timed_out:
                journal.record(ev.Woke(*task, slot=waiting.slot))
            elif relayed and relayed.answered:
                journal.record(ev.Answered(*task, slot=waiting.slot, answer=relayed.answer))
        return journal

    def _when_free(self, opener: Callable[[], Journal]) -> Journal:
        deadline = time.monotonic() + _BUSY_WAIT_S
        while time.monotonic() < deadline:
            with suppress(ThreadBusy):
                return opener()
            time.sleep(_BUSY_POLL_S)
        return opener()

    def _committed(self, events: list[ev.Event]) -> None:
        """Queued right behind the child's commit, the parent's shares its transaction."""
        if all(type(event) is ev.Progressed for event in events):
            return
        advance, accumulator = self._advance(events), self._attempt.run.options.usage
        if advance.usage and accumulator and accumulator is not self._given.get("usage"):
            accumulator.add(advance.usage)
        with suppress(Halt), self._attempt.recording(new_work=False):
            self._parent.record(advance)
            self._parent.seal()

    def _advance(self, events: list[ev.Event]) -> ev.ChildAdvanced:
        spending = (e for e in events if isinstance(e, ev.EffectCompleted | ev.ChildAdvanced))
        used = [event.usage for event in spending if event.usage is not None]
        usage, reached = reduce(add, used) if used else None, self.journal.thread.position
        progressed = any(
            type(e) is ev.TaskCompleted or (type(e) is ev.ChildAdvanced and e.progressed)
            for e in events
        )
        return ev.ChildAdvanced(
            *self._task, slot=self._slot, reached=reached, usage=usage, progressed=progressed
        )

    def _relay_slot(self, waiting: Waiting) -> str:
        """Like the child's slot it tells the question's kind, and it lies within our effect."""
        kind = {"question": QUESTION, "sleep": SLEEP}.get(waiting.kind, "0:")
        return f"{kind}{self._within}@{waiting.id}"

    def _record(self, event: ev.Event) -> None:
        with self._attempt.recording(new_work=True):
            self._parent.record(event)
