"""One task of a step, from its start to its saved result."""

from collections.abc import Callable
from functools import partial
from itertools import count
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
from eventgraph.core.errors import NodeTimeout
from eventgraph.core.state import Task
from eventgraph.core.status import BROKEN
from eventgraph.engine.durable import timers
from eventgraph.engine.durable.effects import discards
from eventgraph.engine.stepping.attempt import Attempt
from eventgraph.engine.stepping.outcomes import (
    ASKED,
    ASLEEP,
    Done,
    Failed,
    Halted,
    Outcome,
    fault_of,
    raised,
)
from eventgraph.engine.stepping.scheduler import Fiber, Sleep
from eventgraph.engine.stream import NodeCompleted, NodeRetry, NodeStarted, StreamEvent
from eventgraph.engine.values.draft import private
from eventgraph.engine.values.reading import LazyState, State
from eventgraph.graph.program import Function
from eventgraph.graph.retry import pause_after

if TYPE_CHECKING:
    from eventgraph.engine.stepping.visit import Visit


class TaskRunner:
    folded: Task
    """The task as the fold has it, once it is announced."""

    def __init__(self, visit: "Visit", node: str, send: int | None, received: Channels) -> None:
        self.visit, self.run, self.program = visit, visit.run, visit.program
        self.node, self.send, self.received = node, send, received
        self.plan = visit.program.nodes[node]
        self.step: int = visit.frame.step + 1
        self.address: ev.Address = node, send, visit.scope

    def state(self) -> State:
        return self.visit.reader.state(self.received)

    def announce(self) -> None:
        """The stream hears of every task. The log hears of those that will really run."""
        task = self.visit.frame.task(self.node, self.send)
        if task and task.questions:
            if self.run.journal.status in BROKEN:  # It has shown no question since it broke off.
                timers.postpone(self, task, task.questions)
            timers.wake(self, task)
        if task is None or not (task.result or task.parked):
            self.run.journal.record(ev.TaskStarted(*self.address))
            task = self.visit.frame.task(self.node, self.send)
        assert task is not None
        self.folded = task
        self.emit(NodeStarted)

    def fiber(self) -> Fiber[Failed | Halted | None]:
        """Gives None once the task has a saved result."""
        task = self.folded
        while task.result is None:
            outcome: Outcome
            if task.questions and task.parked:
                outcome = ASKED if task.asks else ASLEEP
            else:
                outcome = yield from self._attempts()
            if isinstance(outcome, Done):
                break
            if outcome not in (ASKED, ASLEEP) or not (yield from timers.wait_out(self)):
                self.run.is_held_up = True
                return outcome
            self.run.journal.record(ev.TaskStarted(*self.address))
        if self.run.streaming:
            reader = self.visit.reader
            own = LazyState(reader, partial(private, reader, self.received, task.writes, self.node))
            self.visit.emit(NodeCompleted(self.step, self.node, send=self.send, state=own))
        return None

    def emit(self, kind: Callable[..., StreamEvent], *fields: Any) -> None:
        if self.run.streaming:
            state = LazyState(self.visit.reader, self.received)
            self.visit.emit(kind(self.step, self.node, *fields, send=self.send, state=state))

    def timed_out(self, deadline: float) -> Failed:
        own = deadline < self.visit.deadline
        why = f"it timed out after {self.plan.timeout:g} s" if own else "its subgraph timed out"
        return raised(NodeTimeout(why, node=self.node), self.node)

    def _attempts(self) -> Fiber[Outcome]:
        journal, body = self.run.journal, self.plan.body
        for number in count(1):
            outcome: Outcome
            if self.visit.deadline < inf and monotonic() >= self.visit.deadline:
                outcome, us = self.timed_out(self.visit.deadline), 0
            elif isinstance(body, Function):
                attempt = Attempt(self, body, number)
                outcome = yield attempt
                attempt.is_over, us = True, attempt.us
            else:
                began = monotonic()
                deadline = min(began + (self.plan.timeout or inf), self.visit.deadline)
                outcome = yield from self.visit.descend(self, body, deadline)
                us = round((monotonic() - began) * 1e6)
            if isinstance(outcome, Done):
                self._save(outcome, us)
            if not isinstance(outcome, Failed):
                break
            outcome, pause = self._judge(outcome, number)
            fault = fault_of(outcome.cause)
            if pause is None:
                journal.record(ev.TaskFailed(*self.address, error=fault, us=us))
                if self.send is not None:
                    outcome.error.add_note(
                        f"It failed in the Send {self.node}[{self.send}]. "
                        "`eventgraph show` gives that Send's input."
                    )
                break
            journal.record(
                ev.TaskRetried(*self.address, attempt=number, error=fault, pause=pause, us=us)
            )
            fresh = self.plan.retry.fresh if self.plan.retry else ()
            for event in list(discards(journal.thread, self.visit.scope, self.address[:2], fresh)):
                journal.record(event)
            self.emit(NodeRetry, number, outcome.cause, pause)
            yield Sleep(min(monotonic() + pause, self.visit.deadline))
        return outcome

    def _judge(self, failure: Failed, number: int) -> tuple[Failed, float | None]:
        """The failure to report, and the pause before the next attempt if there is to be one."""
        retry = self.plan.retry
        if retry is None or self.run.is_stopping or monotonic() >= self.visit.deadline:
            return failure, None
        try:
            return failure, pause_after(retry, number, failure.cause)
        except Exception as error:
            error.__context__ = failure.cause
            return raised(error, self.node, f"The retry condition of node {self.node!r}"), None

    def _save(self, done: Done, us: int) -> None:
        record = self.run.journal.record
        for write in done.writes:
            record(ev.ChannelWritten(write.channel, write.value, write.replace, *self.address))
        record(
            ev.TaskCompleted(
                *self.address, us=us, goto=done.goto, sends=done.sends, ending=done.ending
            )
        )
