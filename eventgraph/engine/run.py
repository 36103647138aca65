"""One running call, from its claim on the thread to its release.

A `Run` never waits: its driver does, by blocking (`sync`) or by awaiting (`aio`). Both loop so:

    with run:
        while not run.released:
            events = run.advance()      # Take in outcomes, and run fibers until each must wait.
            if not run.put_off_flush():
                run.journal.flush()     # Nothing is shown or done before it is durable.
                run.flushed()
            deliver(events)
            start(run.take_attempts())  # Each ends by calling `run.report`, which wakes the driver.
            wait(run.timeout)

A run ends in one of three ways:

    by itself   the graph finishes, pauses or fails, and the run logs `Released`
    stopped     after `cancel` or `abort` its tasks get `CANCEL_GRACE_S`, and it logs `Released`
    cut off     its driver or its log failed, or its engine closed: `cut_off` gives the claim up
"""

import sys
import threading
from collections import deque
from contextlib import suppress
from math import inf
from types import TracebackType
from typing import TYPE_CHECKING

from eventgraph.core import events as ev
from eventgraph.core.errors import EventgraphError, RunCancelled, StorageError, ThreadBusy
from eventgraph.core.state import Question
from eventgraph.core.status import FINISHED, Status
from eventgraph.engine.attempts import Attempt, Driver
from eventgraph.engine.calls import Start
from eventgraph.engine.failures import outage_behind
from eventgraph.engine.mail import OfferTaker
from eventgraph.engine.outcomes import (
    ASKED,
    ASLEEP,
    STOPPED,
    Errored,
    Halted,
    Outcome,
    cause_of,
    fault_of,
)
from eventgraph.engine.pauses import pause_writes
from eventgraph.engine.policy import ForkPolicy
from eventgraph.engine.pool import NoOsThread
from eventgraph.engine.progress import flusher_of
from eventgraph.engine.refusals import list_failures
from eventgraph.engine.results import RunResult, StreamEvent, last_event, result_at
from eventgraph.engine.scheduler import Fiber, Scheduler
from eventgraph.engine.steps import GraphRun
from eventgraph.engine.turns import begin_turn, steer, steering_runs
from eventgraph.engine.values import LazyState, StateReader
from eventgraph.log import ctrl_c
from eventgraph.log.access import journals_of, limits_of
from eventgraph.log.clock import monotonic, real_wait, time_outs
from eventgraph.log.offers import POLL_S

if TYPE_CHECKING:
    from eventgraph.engine.limiting import NodeGate

CANCEL_GRACE_S = 1.0
"""How long a cancelled run waits for its tasks, and still saves their results."""
PROGRESS_BATCH_S = 0.25
"""How long progress may wait for a commit to take it along."""

_COMPLETED = Halted(Status.COMPLETED)


class Run:
    """One call's hold on a thread. Only its driver advances it; the rest is for any OS thread."""

    def __init__(self, start: Start, driver: Driver, *, streaming: bool) -> None:
        journal, options = start.journal, start.options
        self.journal, self.options = journal, options
        self._journals, self._start = journals_of(driver.log), start
        child = start.child
        self._watched_as = child if child and child.is_watched else None
        """Set if its events go to a stream above it, and not to its own caller."""
        self.driver, self.streaming = driver, streaming or self._watched_as is not None
        self.shows_children = options.children or self._watched_as is not None
        self._unflushed: list[StreamEvent] = []
        self.policy = child.policy if child else ForkPolicy.of(self._journals, journal)
        """Decides for the effects of a fork, and of its subagents."""
        self.workspace, self.is_delegated = start.workspace, child is not None
        self.released = self.is_stopping = False
        self.is_listening = False
        """The driver waits for its tasks, and will flush before it turns to a stream's consumer."""
        self.is_held_up = False
        """A task has failed or asks, so its step would not commit even if all sleeps ended."""
        self.effects_running = 0
        """How many effects have begun and not ended. A closing engine waits for them."""
        self._unseen_from = inf if start.by_worker else journal.thread.position
        self._reports: deque[tuple[Attempt, Outcome]] = deque()
        self._outbox: list[StreamEvent] = []
        self._graph = GraphRun(self, start.reader, ev.TOP, self._outbox.append)
        self._scheduler: Scheduler[Attempt] = Scheduler(self._fiber(), options.max_concurrency)
        self._offers = OfferTaker(journal, driver.log, self._note_offers)
        self._has_news = False
        self.limits = limits_of(driver.log)
        self._gate: NodeGate[Attempt] | None = None
        """Set once the log has a shared limit."""
        self._progress = flusher_of(self._journals.queue)
        self._owner: str | None = None
        self._outcome: Errored | Halted = STOPPED
        self._abort: BaseException | None = None
        self._has_claim = self._is_closing = self._is_cut_off = self._has_refused_input = False

    # The driver's loop.

    def __enter__(self) -> None:
        time_outs.add(self._scheduler.first_time_out)
        if control := self.options.control:
            control._cancellers.add(self.cancel)
            control._wakers.add(self.driver.wake)
            self.is_stopping = control.cancelled

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Gives the claim up, whatever state the run is in."""
        time_outs.discard(self._scheduler.first_time_out)
        if self.options.control:
            self.options.control._cancellers.discard(self.cancel)
            self.options.control._wakers.discard(self.driver.wake)
        self._offers.close()
        self._progress.forget(self.journal)
        if self._gate:
            self._gate.close()
        if not (self.released or sys.is_finalizing()):
            self.cut_off(error)
        self._leave_workspace()
        if self.released:
            self._offers.after_release()

    def advance(self) -> list[StreamEvent]:
        """Take in what has happened. Returns stream events, to be delivered after the flush."""
        scheduler, self.is_listening = self._scheduler, False
        with self.journal.lock:
            try:
                if self.is_stopping and not scheduler.stopping:
                    self._stop(CANCEL_GRACE_S)
                if self._has_news:
                    self._has_news = False
                    scheduler.wake_for_answer()
                if self._gate:
                    self._gate.advance()
                while self._reports:
                    scheduler.finish(*self._reports.popleft())
                scheduler.advance(monotonic())
                while scheduler.only_durable_waits and self._leaves_waits:
                    scheduler.end_durable_waits()
                    scheduler.advance(monotonic())
                if scheduler.done:
                    self._offers.close()
            except BaseException as error:
                self.journal.broken = self.journal.broken or error  # Half a step is recorded.
                raise
            if not self._outbox:
                return []
            events = self._outbox.copy()
            self._outbox.clear()
            if self._watched_as:
                self._unflushed += events
                return []
            return events

    def put_off_flush(self) -> bool:
        """Queue the commit without waiting for it, if nothing can be shown or done before the next.

        That is so where one quiet node comes next, since each of its effects begins with a flush.
        """
        attempt = self._scheduler.next_alone
        if not (attempt and attempt.is_quiet) or self.streaming:
            return False
        if not (self._has_claim or self._may_put_off_claim):
            return False
        if self.limits.covering("nodes", attempt.node_names):
            return False
        self.journal.seal()
        self.journal.check()
        return True

    @property
    def _may_put_off_claim(self) -> bool:
        """A further turn seldom has a rival. A new thread needs its id before its second commit."""
        return self._start.call == "run" and not (self.is_delegated or self.journal.is_new)

    def task_flushed(self) -> None:
        """A task has flushed the journal, and with it the claim if that was put off."""
        if not self._has_claim:
            self._has_claim = True
            self._offers.watch()

    def flushed(self) -> None:
        """All that `advance` recorded is durable: the claim at first, and the release at last."""
        self._has_claim = True
        if self._watched_as:
            for event in self._unflushed:
                self._watched_as.show(event)
            self._unflushed.clear()
        if self._scheduler.done and self._owner:
            self._journals.claims.release(self._owner, logged=True)
            self.released = True
        elif not self._offers.is_watching:
            self._offers.watch()

    def take_attempts(self) -> list[Attempt]:
        self.is_listening = True
        if self.is_stopping:
            return []
        attempts = self._scheduler.take_jobs(monotonic())
        if self._gate is None and self.limits.rules():
            from eventgraph.engine.limiting import NodeGate  # Other logs do not pay for it.

            self._gate = NodeGate(self.limits, self._scheduler, self.driver.wake)
        return self._gate.let_through(attempts) if self._gate else attempts

    @property
    def may_run_inline(self) -> bool:
        """Whether the driver has nothing to watch while the one attempt runs."""
        return self._scheduler.is_lone and not (self.streaming or self.options.control)

    @property
    def timeout(self) -> float | None:
        """How long the driver may wait for `wake`."""
        if self._reports or self.released or (self.is_stopping and not self._scheduler.stopping):
            return 0
        alarm = self._scheduler.alarm
        if alarm == inf:  # If there was no OS thread to watch with, `flushed` tries again.
            return None if self._offers.is_watching else POLL_S
        return min(real_wait(alarm, is_idle=self._scheduler.is_idle), threading.TIMEOUT_MAX)

    def result(self) -> RunResult:
        """What the call returns, once it is released. Raises if it failed or was stopped.

        It is the last use of the run.
        """
        start = self._start
        result = result_at(self.journal, start.reader, self._status(), self._graph.trace)
        if self._watched_as:
            state = LazyState(start.reader, self._graph.frame.channels)
            self._watched_as.show(last_event(result, state))
        del self._graph  # It refers back, so the state would wait for the garbage collector.
        return result

    def last_event(self) -> StreamEvent:
        state = LazyState(self._start.reader, self._graph.frame.channels)
        return last_event(self.result(), state)

    def _status(self) -> Status:
        """The status to return. Raises where the run has none."""
        name, outcome = self.journal.name, self._outcome
        if self._abort:
            raise self._abort
        if isinstance(outcome, Errored):
            outcome.error.thread = name
            list_failures(outcome.error, self.journal.thread)
            outcome.error.add_note(f"Thread {name!r} has failed. Mend the cause, then recover it.")
            raise outcome.error
        if outcome == STOPPED:
            raise RunCancelled(
                f"Thread {name!r} was cancelled. `recover` continues it.", thread=name
            )
        return outcome.status

    # What its tasks use.

    def report(self, attempt: Attempt, outcome: Outcome) -> None:
        """Hand in an attempt's outcome, for the next `advance`."""
        now = monotonic()
        attempt.us = round((now - attempt.began) * 1e6)
        if now > attempt.deadline:  # The driver may have been kept from noticing.
            outcome = attempt.give_up()
        if attempt.place:
            self.limits.leave(attempt.place)
        self._reports.append((attempt, outcome))
        if not attempt.is_inline:
            self.driver.wake()

    def progressed(self) -> None:
        """Called with the journal held: see that progress is delivered now, and stored soon."""
        if self.streaming:
            self.driver.wake()
        self._progress.flush_soon(self.journal, PROGRESS_BATCH_S)

    def collect_mail(self) -> None:
        with self.journal.breaking_on_outage():
            self._offers.take_held()

    def show(self, event: StreamEvent) -> None:
        """Stream an event of a child."""
        with self.journal.lock:
            self._outbox.append(event)
        self.driver.wake()

    def pause_writes(
        self, address: ev.Address, slot: str, writes: list[ev.Write]
    ) -> list[ev.PauseWrite]:
        return pause_writes(self._start.reader.program, self.journal.thread, address, slot, writes)

    def is_unseen(self, question: Question) -> bool:
        """Whether the question was asked during this call, whose caller has yet to be told."""
        return question.position > self._unseen_from

    @property
    def gives_way(self) -> bool:
        """Whether its worker is stopping, so that a wait for a limit is left to the next one."""
        control = self.options.control
        return self._start.by_worker and control is not None and control._safe_point_requested

    def is_closing(self) -> bool:
        """Whether its engine is closing, or that of a thread above it."""
        child = self._start.child
        if self.journal.thread.is_workflow and self._worker_stops:
            return True  # Its safe points are between its steps, which are effects.
        return self._is_closing or (child is not None and child.is_closing)

    def stops_children(self) -> bool:
        """Whether its subagents must begin no further effect."""
        return self._worker_stops or self.is_closing()

    def wants_safe_point(self, scope: int) -> bool:
        """A caller's request waits for a step of the thread's own graph, and a worker's for any."""
        control = self.options.control
        is_requested = control is not None and control._safe_point_requested
        return is_requested and (scope == ev.TOP or self._start.by_worker)

    @property
    def _worker_stops(self) -> bool:
        return self._start.by_worker and self.wants_safe_point(ev.TOP)

    def steer(self, scope: int, reader: StateReader) -> None:
        steer(self.journal, self._start.reader.program, scope, reader)

    def _note_offers(self) -> None:
        self._has_news = True
        if self.journal.thread.is_cancelling and not self.is_stopping:
            self.is_stopping = True
            for attempt in self._scheduler.running:
                if attempt.is_inline:  # The driver is inside it, and so cannot.
                    attempt.cancel()
        self.driver.wake()

    # The run's own fiber.

    def _fiber(self) -> Fiber[None]:
        start, record = self._start, self.journal.record
        self._owner = self.journal.owner = self._journals.claims.claim()
        child, has_crashed = start.child, self.journal.status is Status.CRASHED
        record(
            ev.Claimed(
                self._owner,
                start.call,
                start.by_worker,
                context=self.options.context is not None,
                code=start.code,
                experiment=child is not None and child.in_experiment,
            )
        )
        if child and child.salt not in ("", self.journal.thread.salt):
            record(ev.Reseeded(child.salt))
        for event in start.events:
            record(event)
        if has_crashed:
            self._offers.take_held()
        thread = self.journal.thread
        self.is_stopping |= thread.is_cancelling
        outcome = yield from self._turn(next(iter(thread.queue)) if thread.is_between_turns else 0)
        while outcome == _COMPLETED and (late := steering_runs(thread)) and not self._ends_early:
            outcome = yield from self._turn(late[0])
        if thread.is_cancelling and isinstance(outcome, Halted) and outcome.status not in FINISHED:
            outcome = STOPPED
        elif start.by_worker and outcome == STOPPED and (self._is_closing or self._worker_stops):
            outcome = Halted(Status.SAFE_POINT)  # The next worker goes on from there.
        if start.by_worker and outcome == Halted(Status.SAFE_POINT) and not self._graph.steps_left:
            outcome = Halted(Status.STEP_LIMIT)  # Or the next worker would renew the limit.
        self._outcome = outcome
        self._leave_workspace()  # Whoever sees the release must find the folder free.
        if isinstance(outcome, Errored):
            if start.by_worker and (outage := self._passing_fault(outcome.cause)):
                raise outage
            record(ev.Released(Status.FAILED, outcome.error.node, fault_of(outcome.cause)))
        else:
            record(ev.Released(outcome.status))

    def _turn(self, queued: int) -> Fiber[Errored | Halted]:
        """Go on with the turn under way, or begin that of the run `queued`."""
        if queued:
            try:
                begin_turn(self.journal, self._start.reader, queued)
            except EventgraphError as error:
                is_next = self.journal.thread.is_between_turns
                self._has_refused_input = True
                return Errored(cause_of(error), error) if is_next else _COMPLETED
        outcome = yield from self._graph.steps(self.options.max_steps)
        while self._can_go_on(outcome):
            self.is_held_up = False  # Whatever cut the waits short has passed.
            outcome = yield from self._graph.steps(self._graph.steps_left)
        return outcome

    @property
    def _ends_early(self) -> bool:
        """Whether to leave an input that came too late to steer for the next call."""
        return self.is_stopping or self._has_refused_input or self.wants_safe_point(ev.TOP)

    @property
    def _leaves_waits(self) -> bool:
        """Whether to return, now that only durable waits are left. Mail may never come."""
        thread = self.journal.thread
        if self.is_held_up or self._parks:
            return True
        return thread.deadline_us is None and bool(thread.awaited_topics)

    def _leave_workspace(self) -> None:
        if self.workspace:
            self.workspace.close()

    def _can_go_on(self, outcome: Errored | Halted) -> bool:
        """Whether a halted step has since got an answer, or has only a sleep to wait out."""
        thread = self.journal.thread
        if outcome in (ASKED, ASLEEP) and thread.has_untaken_answer:
            return True
        return outcome == ASLEEP and not self._parks and bool(thread.deadline_us)

    @property
    def _parks(self) -> bool:
        """Whether the caller would rather have `sleeping` than wait."""
        control = self.options.control
        return self.options.park or (control is not None and control._safe_point_requested)

    def _passing_fault(self, error: BaseException | None) -> EventgraphError | None:
        """What a worker waits out: a lack of OS threads, or an outage of a child's log.

        The thread's own outage shows in its next commit. Any other log is the affair of its node.
        """
        if isinstance(error, NoOsThread):
            return error
        if next(self.journal.thread.delegates(), None) is None:
            return None
        return outage_behind(error)

    # Ending early.

    def cancel(self) -> None:
        """Have the driver stop the run. Takes no lock."""
        self.is_stopping = True
        self.driver.wake()

    def abort(self, error: BaseException) -> None:
        """Stop, then raise something like KeyboardInterrupt to the caller. Takes no lock."""
        self._abort = self._abort or error
        self.cancel()

    def stop_after(self, error: BaseException) -> bool:
        """The driver was cut short. Says whether it should see the stopped run to its end."""
        if isinstance(error, Exception) or self.journal.broken or sys.is_finalizing():
            return False
        if self._start.by_worker:  # Its event loop is ending, and another worker may go on.
            self.begin_closing()
        # A consumer that leaves waits for its tasks, so that none is left running.
        self._stop(inf if isinstance(error, GeneratorExit) else CANCEL_GRACE_S)
        return True

    def begin_closing(self) -> None:
        """Its engine is closing. Let the effects in flight end, and begin no others."""
        with self.journal.lock:
            self._is_closing = True

    def cut_off(self, error: BaseException | None) -> None:
        """End the run where it stands, and give its claim up. From any OS thread."""
        # A second Ctrl-C can hide from the run that its claim was stored.
        lost_race = isinstance(error, ThreadBusy) and not (self._has_claim or self._abort)
        with ctrl_c.deferred:
            with self.journal.lock:
                if self._owner is None or self.released or self._is_cut_off:
                    return
                self._is_cut_off = True
                self.journal.broken = self.journal.broken or error
                self._scheduler.cut_off()
                self._leave_workspace()
            self._journals.claims.release(self._owner, logged=lost_race)
        # A worker's thread has not failed with its store. It reads crashed, and is taken again.
        is_transient = isinstance(error, StorageError | ThreadBusy | RunCancelled | NoOsThread)
        if not (lost_race or (self._start.by_worker and is_transient)):
            self._log_end_afresh(error)

    def _stop(self, grace_s: float) -> None:
        self.is_stopping = True
        self._scheduler.stop(monotonic() + grace_s)

    def _log_end_afresh(self, error: BaseException | None) -> None:
        """Log the end on a fresh fold, as the run's may be broken. If that fails it has crashed."""
        with suppress(EventgraphError):
            if queued := self.journal.seal():
                self._journals.queue.wait(queued)
            journal = self._journals.reopen(self._journals.reader(self.journal.name))
            if journal.thread.owner == self._owner:
                journal.owner = self._owner
                is_failure = isinstance(error, Exception) and not isinstance(error, RunCancelled)
                fault = fault_of(error) if error and is_failure else None
                journal.record(
                    ev.Released(Status.FAILED if fault else Status.CANCELLED, None, fault)
                )
                journal.flush()
