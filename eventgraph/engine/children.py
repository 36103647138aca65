"""A child thread that a task runs from inside one of its effects, as a subagent does.

The parent logs each of the child's commits with its usage, and takes the child's questions and
sleeps as its own. So the parent's fold never needs the child's events. A layer above uses it so:

    prepare_child(ctx, key, graph)                  # Before the effect `key`, and inside it:
    child = ChildRun(ctx)
    child.delegate(agent_id, call_id)               # Or `borrow`, for a thread with a name.
    with child.holding(options) as limited:
        result = ensure_child(engine, child, input, limited)
        child.stopped(result.status)                # Pauses the task if the child is waiting.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING

from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.untyped import plain
from eventgraph.core.errors import ThreadBusy
from eventgraph.core.spending import spending_of
from eventgraph.core.state import QUESTION, SLEEP, LoggedChild, Question, Waiting
from eventgraph.core.status import FINISHED, Status
from eventgraph.engine.context import Context
from eventgraph.engine.host import halt
from eventgraph.engine.mail import hand_over
from eventgraph.engine.options import RunControl, RunOptions, TokenBudget
from eventgraph.engine.outcomes import STOPPED, Halt, Halted
from eventgraph.engine.policy import ForkPolicy
from eventgraph.engine.results import StreamEvent, SubagentEvent
from eventgraph.graph.builder import Graph
from eventgraph.log.access import journals_of, read_thread
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.mail import deliver
from eventgraph.log.metadata import USER
from eventgraph.log.threads import is_experiment

if TYPE_CHECKING:
    from eventgraph.workspace.recording import Workspace

_BUSY_WAIT_S = 5.0
"""How long a child may take to wind down, after the attempt that ran it was cut off."""
_BUSY_POLL_S = 0.02


def prepare_child(ctx: Context, key: str, graph: Graph) -> None:
    """Say that the node's next effect `key` runs `graph` as a child.

    The child's own thread knows its outcome. So this discards the results that earlier attempts
    logged for that key, which serve only replay.
    """
    host, key = ctx._host, ctx._slots.prefix() + key
    with host.recording(new_work=True):
        occurrences, effects = ctx._slots.occurrences, host.folded.effects
        earlier = {slot: effect for slot, effect in effects.items() if effect.key == key}
        is_first = occurrences.is_first(key)
        if is_first and any(effect.completed for effect in earlier.values()):
            host.record(ev.EffectsDiscarded(*host.address, keys=[key]))
        for slot in (*(earlier if is_first else ()), occurrences.next_slot(key)):
            host.expect_child(slot, graph)


class ChildRun:
    """Ties a child thread to the effect whose function makes this object."""

    journal: Journal
    """The child's, once it is open."""
    policy: ForkPolicy | None = None
    """For the child's effects, if a thread above it is a fork."""

    def __init__(self, ctx: Context) -> None:
        effect = ctx._slots.enclosing()
        assert effect is not None
        self._host, self._task = ctx._host, ctx._host.address
        self._parent = ctx._host.as_parent()
        self._slot, self._within = effect.slot, ctx._slots.prefix()
        self._given: RunOptions = {}
        self._effect = effect
        self.log: Log = self._parent.log

    @property
    def is_new(self) -> bool:
        """Whether no attempt of the task has started this child yet."""
        return self._slot not in self._host.folded.children

    @property
    def in_experiment(self) -> bool:
        policy = self._host.policy
        return policy is not None and policy.is_experiment

    @property
    def salt(self) -> str:
        """Set if the parent is a copy, whose children need idempotency keys of their own too."""
        return self._parent.journal.thread.salt

    @property
    def is_closing(self) -> bool:
        return self._parent.is_closing()

    @property
    def is_watched(self) -> bool:
        """Whether a stream above it yields the events of children."""
        return self._parent.show is not None

    @property
    def skips_failed(self) -> bool:
        """Whether a person chose to skip the failed Sends, and the child has not moved since."""
        return (self._child.position, self._child.reached) in self._parent.skipping_children

    def shared_workspace(self) -> "Workspace | None":
        """The parent's, unless the child is a named thread that has a folder of its own."""
        above, own = self._parent.workspace, self.journal.thread.workspace
        if above is None or (own and not above.has_been_at(plain(own.folder))):
            return None
        return above.below(self._effect.as_author(), self.journal.name)

    def show(self, event: StreamEvent) -> None:
        """Pass an event of the child's run, or of a child below it, up to that stream."""
        if show := self._parent.show:
            if not isinstance(event, SubagentEvent):
                event = SubagentEvent((), self.journal.name, event, state=event.state)
            show(replace(event, path=(self._agent, *event.path)))

    @property
    def depth(self) -> int:
        """How many threads are above a child that the task owns."""
        return len(journals_of(self.log).reader_of(self._parent.journal.id).callers()) + 1

    def delegate(self, agent: str, call_id: str | None) -> Journal:
        """Open the task's own child, which is the same one in every attempt. It blocks."""
        if self.is_new or self._lacks_own_copy():
            self._record(
                ev.ChildStarted(*self._task, slot=self._slot, agent=agent, call_id=call_id)
            )
            self._host.flush()
        opener = partial(journals_of(self.log).open_child, self._parent.journal, self._child)
        return self._attach(self.log, opener)

    def borrow(self, agent: str, log: Log, thread: str) -> Journal:
        """Open a thread that the task only runs. What it used before is not the parent's."""
        opener = partial(journals_of(log).open, thread, create=True)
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
        host, parent, control = self._host, self._parent, RunControl()
        inherited = [  # A budget goes on counting in the thread where it was set.
            TokenBudget(each.tokens, each.payer or host.thread)
            if isinstance(each, TokenBudget)
            else each
            for each in host.interceptors
        ]
        self._given = given
        with ExitStack() as stack:
            if own := given.get("control"):
                own._cancellers.add(control.cancel)
                stack.callback(own._cancellers.discard, control.cancel)
                if own.cancelled:
                    control.cancel()
            with host.recording(new_work=True):
                parent.on_cancel(control.cancel)
                user = (host.thread.metadata or {}).get(USER)
            if user is not None:  # It has that user's memory, also in a fork or an export of it.
                given = given | {"metadata": {**(given.get("metadata") or {}), USER: plain(user)}}
            steps_left = parent.steps_left
            yield given | {
                "max_steps": min(given.get("max_steps", steps_left), steps_left),
                "control": control,
                "park": True,
                "context": parent.context,
                "interceptors": [*given.get("interceptors", ()), *inherited],
            }

    def stopped(self, status: Status) -> None:
        """Log how the child's run ended. If it waits for answers or sleeps, so does the task."""
        is_waiting = status in (Status.INTERRUPTED, Status.SLEEPING)
        waits = self.journal.thread.waits() if is_waiting else ()
        questions = {self._relay_slot(waiting): waiting.question for waiting in waits}
        skipped = [
            ev.ChildSkip(s.task.path, s.task.send, s.task.input, s.error, s.instead, s.writes)
            for s in (self.journal.thread.skipped if status in FINISHED else ())
        ]
        if status is Status.CANCELLED and self.is_closing:
            self._host.halted = STOPPED
        with self._host.recording(new_work=status is Status.CANCELLED):
            record, child = self._host.record, self._slot
            record(
                ev.ChildStopped(
                    *self._task, slot=child, status=status, open=list(questions), skipped=skipped
                )
            )
            for slot, asked in questions.items():
                if asked and slot not in self._host.folded.questions:
                    record(self._relayed(slot, asked))
            if questions:
                deliver(self._parent.journal)
                halt(self._host, Halted(status))

    def _relayed(self, slot: str, asked: Question) -> ev.Asked | ev.Slept:
        deadline = asked.deadline_us
        if slot.startswith(SLEEP):
            return ev.Slept(
                *self._task, slot=slot, deadline_us=deadline, child=self._slot, topic=asked.topic
            )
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
        return self._host.folded.children[self._slot]

    def _lacks_own_copy(self) -> bool:
        """Whether the task has been running a named thread, which its fork could not take along."""
        journals, parent, child = journals_of(self.log), self._parent.journal, self._child
        return bool(child.start.thread) and not journals.owns_child(parent, child.position)

    def _attach(self, log: Log, opener: Callable[[], Journal]) -> Journal:
        """Open the child, catch up with it, and hand it the answers that the parent was given."""
        self.journal = journal = self._when_free(opener)
        self._agent = self._child.start.agent
        above = self._host.policy
        if above and (above.is_experiment or not is_experiment(journal.thread)):
            self.policy = above.below(self._task, journal)
        else:  # A named thread may be a fork itself.
            self.policy = ForkPolicy.of(journals_of(log), journal)
        if journal.thread.position > self._child.reached:  # It went on after we stopped logging.
            missed = read_thread(log, journal.name).entries(self._child.reached)
            self._record(self._advance([entry.event for entry in missed]))
        journal.on_commit = self._committed
        for waiting in list(journal.thread.waits()) if not journal.is_new else ():
            relayed = self._host.folded.questions.get(self._relay_slot(waiting))
            task = waiting.path[-1], waiting.send, waiting.scope
            if relayed and relayed.answered and relayed.topic is not None:
                got = [relayed.answer] if relayed.has_message else []
                hand_over(journal.thread, journal.record, task, waiting.slot, relayed.topic, got)
            elif relayed and relayed.timed_out:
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
        """Log a commit of the child. The parent's is queued next, so they share a transaction."""
        if all(type(event) is ev.Progressed for event in events):
            return
        advance, accumulator = self._advance(events), self._parent.usage
        if advance.usage and accumulator and accumulator is not self._given.get("usage"):
            accumulator.add(advance.usage)
        with suppress(Halt), self._host.recording(new_work=False):
            self._host.record(advance)
            self._parent.journal.seal()

    def _advance(self, events: list[ev.Event]) -> ev.ChildAdvanced:
        spending = [line for event in events for line in spending_of(event)]
        usage = reduce(add, (line.usage for line in spending)) if spending else None
        progressed = any(
            type(e) is ev.TaskCompleted or (type(e) is ev.ChildAdvanced and e.progressed)
            for e in events
        )
        return ev.ChildAdvanced(
            *self._task,
            slot=self._slot,
            reached=self.journal.thread.position,
            usage=usage,
            progressed=progressed,
            spending=spending,
        )

    def _relay_slot(self, waiting: Waiting) -> str:
        """The parent's slot for a child's wait. It shows the kind, and lies within the effect."""
        kind = {"question": QUESTION, "sleep": SLEEP}.get(waiting.kind, "0:")
        return f"{kind}{self._within}@{waiting.id}"

    def _record(self, event: ev.Event) -> None:
        with self._host.recording(new_work=True):
            self._host.record(event)
