"""One task of a step, from its start to its saved result.

A `TaskRunner` is the task's fiber (see `scheduler`). It yields an `Attempt` for each call of the
node's function, and logs what came of it: the writes, a retry, the failure, or what stands in for
a result (see `skips`).
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from math import inf
from typing import Any, Literal, Protocol

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
from eventgraph.core.errors import (
    NodeTimeout,
)
from eventgraph.core.state import Task
from eventgraph.core.status import BROKEN
from eventgraph.engine.attempts import Attempt, RunningGraph
from eventgraph.engine.batches import BatchMember, Wave
from eventgraph.engine.effects import discard_events
from eventgraph.engine.failures import rebuilt_error
from eventgraph.engine.mail import take_recorded
from eventgraph.engine.outcomes import (
    ASKED,
    ASLEEP,
    STOPPED,
    Done,
    Errored,
    Halted,
    Outcome,
    fault_of,
    raised,
)
from eventgraph.engine.results import (
    NodeCompleted,
    NodeErrored,
    NodeRetry,
    NodeSkipped,
    NodeStarted,
    StreamEvent,
)
from eventgraph.engine.scheduler import DurableWait, Fiber, Sleep
from eventgraph.engine.skips import UNENDED, may_give_up, must_ask_first, result_instead
from eventgraph.engine.values import (
    LazyState,
    private_copy,
)
from eventgraph.graph.builder import pause_after
from eventgraph.graph.program import Function, Subgraph
from eventgraph.log.clock import monotonic, next_look
from eventgraph.log.views import now_us

_DELAY_S_IGNORED = 0.05
"""A question that was held up for less than this gets no time back."""
_SECOND_US = 1_000_000


class SteppingGraph(RunningGraph, Protocol):
    """What a task needs from its `GraphRun`, which is built on this module."""

    scope: int
    members: tuple[BatchMember, ...]
    emit: Callable[[StreamEvent], None]

    def descend(
        self, task: "TaskRunner", subgraph: Subgraph, deadline: float
    ) -> Fiber[Outcome]: ...


class TaskRunner:
    """Sees one task through its attempts, retries and waits, and saves its result."""

    folded: Task
    """The task as the fold has it, once it is announced."""
    member: BatchMember | None = None
    """Set if it is a Send."""

    def __init__(
        self, graph: SteppingGraph, node: str, send: int | None, received: Channels
    ) -> None:
        self.graph, self.run, self.program = graph, graph.run, graph.program
        self.node, self.send, self.received = node, send, received
        self.plan = graph.program.nodes[node]
        self.step: int = graph.frame.step + 1
        self.address: ev.Address = node, send, graph.scope

    @property
    def members(self) -> tuple[BatchMember, ...]:
        """Itself if it is a Send, and then the Sends whose subgraphs it is in."""
        return (self.member, *self.graph.members) if self.member else self.graph.members

    def announce(self) -> None:
        """Log the task's start, unless it is saved or still waiting.

        A Send that failed stays so in the log until it has its turn, which may not come.
        """
        task = self.graph.frame.task(self.node, self.send)
        if task and task.questions:
            self.folded = task
            if self.run.journal.status in BROKEN:  # A broken thread has shown nobody its questions.
                self._postpone(task.questions)
            self._wake()
        if task is None or not (task.result or task.parked or (task.failure and self.member)):
            self.run.journal.record(ev.TaskStarted(*self.address))
            task = self.graph.frame.task(self.node, self.send)
        assert task is not None
        self.folded = task

    def fiber(self, wave: Wave | None) -> Fiber[Errored | Halted | None]:
        """Gives None once the task has a saved result. A lone node needs no `wave`."""
        task, choices = self.folded, self.run.options.choices
        trouble: Errored | Halted | None = None
        if task.result:
            self._show_result(restored=True)
        elif choices and task.position in choices.skipped:
            trouble = self._skip_as_told()
        elif choices and task.failure and task.position in choices.left_failed:
            trouble = raised(rebuilt_error(task.failure), self.node)
            self.emit(NodeErrored, task.failure, total=self._total)
        elif wave and not task.parked and ((yield wave.starts) or wave.stopped_by):
            trouble = wave.stopped_by or STOPPED
        elif isinstance(trouble := (yield from self._run()), Errored):
            trouble = yield from self._after_failure(trouble)
        if self.member:
            self.member.batch.end(self.member.number, succeeded=trouble is None)
        if isinstance(trouble, Errored):
            self.run.is_held_up = True
        return trouble

    def _run(self) -> Fiber[Errored | Halted | None]:
        task, has_begun = self.folded, False
        while True:
            outcome: Outcome
            if task.questions and task.parked:
                outcome = ASKED if task.asks else ASLEEP
            else:
                if not has_begun:
                    self._begin()
                outcome, has_begun = (yield from self._attempts()), True
            if isinstance(outcome, Done):
                self._show_result(restored=False)
                return None
            if outcome not in (ASKED, ASLEEP) or not (yield from self._wait_out()):
                self.run.is_held_up |= isinstance(outcome, Halted)
                return outcome
            self.run.journal.record(ev.TaskStarted(*self.address))

    def _begin(self) -> None:
        if self.folded.failure:
            self.run.journal.record(ev.TaskStarted(*self.address))
        if self.member:
            self.member.batch.begin(self.member.number)
        if self.run.streaming:
            self.emit(NodeStarted, total=self._total)

    def _after_failure(self, failure: Errored) -> Fiber[Errored | None]:
        """Count the failure, and follow the node's `on_error` once it proves the task's own."""
        thread = self.run.journal.thread
        goes_on = self.plan.on_error is not None and may_give_up(thread, self.folded, failure)
        if self.member and not goes_on:  # A Send around this one counts it when that fails too.
            self.member.batch.fail(self.member.number, failure)
        if not goes_on:
            return failure
        for batch, number in self.members:
            batch.fail(number, failure)
        for batch, _ in self.members:
            if not (yield from batch.verdict()):
                return failure
        return failure if self.run.is_stopping else self._give_up(failure.cause, by_person=False)

    def _skip_as_told(self) -> Errored | None:
        if (fault := self.folded.failure) is None:
            self.run.journal.record(ev.TaskFailed(*self.address, error=(fault := UNENDED)))
        return self._give_up(rebuilt_error(fault), by_person=True)

    def _give_up(self, cause: Exception, *, by_person: bool) -> Errored | None:
        done = result_instead(self.graph.reader, self.node, self.send, self.received, cause)
        if isinstance(done, Errored):
            return done
        is_skip = self.plan.on_error is None or isinstance(self.plan.on_error, str)
        self._save(done, 0, "skip" if is_skip else "fallback", by_person=by_person)
        self._show_result(restored=False)
        return None

    def _show_result(self, *, restored: bool) -> None:
        if not self.run.streaming:
            return
        reader, task = self.graph.reader, self.folded
        own = partial(private_copy, reader, self.received, task.writes, self.node)
        facts: dict[str, Any] = {
            "state": LazyState(reader, own),
            "total": self._total,
            "restored": restored,
        }
        if task.result and task.result.instead:
            self.emit(NodeSkipped, task.failure, task.result.instead == "fallback", **facts)
        else:
            self.emit(NodeCompleted, **facts)

    @property
    def _total(self) -> int:
        return len(self.graph.frame.send_tasks) if self.member else 0

    def emit(
        self,
        kind: Callable[..., StreamEvent],
        *fields: Any,
        cause: Exception | None = None,
        **named: Any,
    ) -> None:
        if self.run.streaming:
            named.setdefault("state", LazyState(self.graph.reader, self.received))
            event = kind(self.step, self.node, *fields, send=self.send, **named)
            if cause is not None:
                vars(event)["cause"] = cause
            self.graph.emit(event)

    def timed_out(self, deadline: float) -> Errored:
        own = deadline < self.graph.deadline
        why = f"it timed out after {self.plan.timeout:g} s" if own else "its subgraph timed out"
        return raised(NodeTimeout(why, node=self.node), self.node)

    def _attempts(self) -> Fiber[Outcome]:
        """Try the node until it succeeds or halts, or its retries are used up."""
        body = self.plan.body
        for number in count(1):
            outcome: Outcome
            attempt = None
            if self.graph.deadline < inf and monotonic() >= self.graph.deadline:
                outcome, us = self.timed_out(self.graph.deadline), 0
            elif isinstance(body, Function):
                attempt = Attempt(self, body, number)
                outcome = yield attempt
                attempt.is_over, us = True, attempt.us
            else:
                began = monotonic()
                deadline = min(began + (self.plan.timeout or inf), self.graph.deadline)
                outcome = yield from self.graph.descend(self, body, deadline)
                us = round((monotonic() - began) * 1e6)
                if isinstance(outcome, Errored) and self._must_ask_first(outcome):
                    return ASKED
            if isinstance(outcome, Done):
                self._save(outcome, us)
            if not isinstance(outcome, Errored):
                break
            uncaught = attempt.uncaught(outcome) if attempt else []
            outcome, pause = self._judge(outcome, number)
            if pause is None:
                self._log_failure(outcome, us, uncaught)
                break
            self._log_retry(outcome, number, pause, us, uncaught)
            yield Sleep(min(monotonic() + pause, self.graph.deadline))
        return outcome

    def _must_ask_first(self, failure: Errored) -> bool:
        thread = self.run.journal.thread
        return self.plan.on_error is not None and must_ask_first(thread, self.folded, failure)

    def _log_failure(self, failure: Errored, us: int, uncaught: list[str]) -> None:
        fault = fault_of(failure.cause)
        self.run.journal.record(ev.TaskFailed(*self.address, error=fault, us=us, uncaught=uncaught))
        if caught := sorted({e.key for e in self.folded.effects.values() if e.failure}):
            failure.error.add_note(
                "The node caught failures of its effects, which `recover` raises again. "
                f"To run those effects again, pass `fresh={caught}`."
            )
        if self.send is not None:
            failure.error.add_note(f"It failed in the Send {self.node}[{self.send}].")
        self.emit(NodeErrored, fault, total=self._total)

    def _log_retry(
        self, failure: Errored, number: int, pause: float, us: int, uncaught: list[str]
    ) -> None:
        journal, fault = self.run.journal, fault_of(failure.cause)
        journal.record(
            ev.TaskRetried(
                *self.address, attempt=number, error=fault, pause=pause, us=us, uncaught=uncaught
            )
        )
        key, fresh = (self.node, self.send), self.plan.retry.fresh if self.plan.retry else ()
        for event in list(discard_events(journal.thread, self.graph.scope, key, fresh)):
            journal.record(event)
        for member in self.members:
            member.batch.retry(member.number, failure)
        self.emit(NodeRetry, number, fault, pause, cause=failure.cause)

    def _judge(self, failure: Errored, number: int) -> tuple[Errored, float | None]:
        """The failure to report, and the pause before the next attempt if there is to be one."""
        retry = self.plan.retry
        if retry is None or self.run.is_stopping or monotonic() >= self.graph.deadline:
            return failure, None
        try:
            return failure, pause_after(retry, number, failure.cause)
        except Exception as error:
            error.__context__ = failure.cause
            return raised(error, self.node, f"The retry condition of node {self.node!r}"), None

    def _save(
        self,
        done: Done,
        us: int,
        instead: Literal["skip", "fallback"] | None = None,
        *,
        by_person: bool = False,
    ) -> None:
        record = self.run.journal.record
        task = self.folded
        for write in [*task.pause_writes, *done.writes] if task.questions else done.writes:
            record(ev.ChannelWritten(write.channel, write.value, write.replace, *self.address))
        record(
            ev.TaskCompleted(
                *self.address,
                us=us,
                goto=done.goto,
                sends=done.sends,
                ending=done.ending,
                instead=instead,
                by_person=by_person,
            )
        )

    def _wake(self) -> None:
        """Log the end of the task's waits whose deadlines have passed."""
        now, journal, waits = now_us(), self.run.journal, self.folded.questions
        if (policy := self.run.policy) and self.folded.awaits_mail:
            policy.read_draws()
            for slot, wait in waits.items():
                if wait.topic is not None and not (wait.answered or wait.child):
                    place = self.address, slot, wait.topic
                    take_recorded(policy, journal.thread, journal.record, *place)
        for slot, deadline in self.folded.deadlines().items():
            if deadline <= now and (topic := waits[slot].topic) is None:
                journal.record(ev.Woke(*self.address, slot=slot))
            elif deadline <= now and not self.run.is_delegated:  # Its parent may have mail.
                journal.record(ev.Received(*self.address, slot=slot, topic=topic or ""))

    def _postpone(self, slots: Iterable[str], least_us: int = 0) -> None:
        """Give these questions their whole time-outs again, from now."""
        for slot in slots:
            question = self.folded.questions[slot]
            if question.timeout_us and not question.answered:
                deadline = now_us() + max(question.timeout_us, least_us)
                if deadline > (question.deadline_us or 0):
                    self.run.journal.record(
                        ev.Postponed(*self.address, slot=slot, deadline_us=deadline)
                    )

    def _wait_out(self) -> Fiber[bool]:
        """Wait for an answer or a deadline, as long as the run does. Says whether one came.

        A caller of `run` learns of a question only when the call returns. Until then the question
        does not time out, and the time that other tasks took is given back to it.
        """
        run, task, began = self.run, self.folded, monotonic()
        is_timed_subgraph = self.graph.deadline < inf
        is_open = task.asks or task.awaits_mail
        has_news = task.has_new_answer and not task.parked
        if not (task.deadlines() or ((is_open or has_news) and not is_timed_subgraph)):
            return False
        if run.is_delegated and task.awaits_mail:
            return False
        run.is_held_up |= task.asks
        unseen = [slot for slot, asked in task.questions.items() if run.is_unseen(asked)]
        while not (task.has_new_answer and not task.parked):
            deadlines = task.deadlines()
            late = [slot for slot in unseen if deadlines.get(slot, inf) <= now_us()]
            self._postpone(late, _SECOND_US)
            left_s = (min(task.deadlines().values(), default=inf) - now_us()) / 1e6
            if left_s <= 0:
                break
            if (yield DurableWait(next_look(left_s), for_answer=is_open)):
                if monotonic() - began > _DELAY_S_IGNORED:
                    self._postpone(unseen)
                return False
        if is_timed_subgraph or run.is_stopping:
            return False  # A subgraph that is entered anew has its whole time-out again.
        self._wake()
        return True
