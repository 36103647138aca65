"""One running call, from its claim to its release. It never waits: its driver does."""

import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol

from eventgraph.core import events as ev
from eventgraph.core.errors import EventgraphError, RunCancelled, StorageError, ThreadBusy
from eventgraph.core.state import Question
from eventgraph.core.status import Status
from eventgraph.engine.calls import Start
from eventgraph.engine.outcomes import ASKED, ASLEEP, STOPPED, Failed, Halted, Outcome, fault_of
from eventgraph.engine.policy import ForkPolicy
from eventgraph.engine.reading import LazyState
from eventgraph.engine.results import RunResult, StreamEvent, last_event, result_at
from eventgraph.engine.scheduler import Fiber, Scheduler
from eventgraph.engine.steps import GraphRun
from eventgraph.engine.tasks import Attempt
from eventgraph.log.log import Log
from eventgraph.log.store import is_outage
from eventgraph.log.threads import Threads
from eventgraph.log.waiting import MAILBOX_POLL_S, offered_answers

if TYPE_CHECKING:
    from eventgraph.engine.bridge import Bridge

CANCEL_GRACE_S = 1.0
"""How long a cancelled run waits for its tasks, and still saves their results."""
PROGRESS_BATCH_S = 0.25
_CAUSES_MAX = 32


class Driver(Protocol):
    """What a run needs from whoever waits for it."""

    @property
    def bridge(self) -> "Bridge": ...

    @property
    def log(self) -> Log: ...

    def wake(self) -> None:
        """Have `Run.advance` called soon. From any OS thread."""

    def spawn(self, attempt: Attempt, awaitable: Awaitable[Any] | None) -> None:
        """Run `attempt.acall` on an event loop, and report its outcome. From any OS thread."""


class Run:
    """Inside `with run:`, until it is `released`, a driver repeats: `advance`, flush the journal,
    `flushed`, deliver the events, start `take_attempts`, and wait to be woken.
    """

    def __init__(self, threads: Threads, start: Start, driver: Driver, *, streaming: bool) -> None:
        self._unseen_from = inf if start.by_worker else start.journal.thread.position
        self.journal, self.options = start.journal, start.options
        self.driver, self.streaming = driver, streaming
        self._threads, self._start = threads, start
        link = self.options._link
        self.policy = link.policy if link else ForkPolicy.of(threads, self.journal)
        """Decides for the effects of a fork, and of its subagents."""
        self._owner: str | None = None
        self._reports: deque[tuple[Attempt, Outcome]] = deque()
        self._outbox: list[StreamEvent] = []
        self._visit = GraphRun(self, start.reader, ev.TOP, self._outbox.append)
        self._scheduler: Scheduler[Attempt] = Scheduler(self._fiber(), self.options.max_concurrency)
        self._outcome: Failed | Halted = STOPPED
        self._abort: BaseException | None = None
        self._progress_timer: threading.Timer | None = None
        self._mailbox_timer: threading.Timer | None = None
        self._has_claim = self._has_new_answers = self._is_closing = self._is_cut_off = False
        self.released = self.is_stopping = False
        self.effects_running = 0
        self.is_held_up = False
        """A task has failed or waits, so its step would not commit even if the sleepers woke."""

    def __enter__(self) -> None:
        if control := self.options.control:
            control._cancellers.add(self.cancel)
            control._wakers.add(self.driver.wake)
            self.is_stopping = control.cancelled

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Gives the claim up, whatever state the run is in."""
        if self.options.control:
            self.options.control._cancellers.discard(self.cancel)
            self.options.control._wakers.discard(self.driver.wake)
        for timer in filter(None, (self._progress_timer, self._mailbox_timer)):
            timer.cancel()
        if not (self.released or sys.is_finalizing()):
            self.cut_off(error)

    def cut_off(self, error: BaseException | None) -> None:
        """End the run where it stands, and give its claim up. From any OS thread."""
        with self.journal.lock:
            if self._owner is None or self.released or self._is_cut_off:
                return
            self._is_cut_off = True
            self.journal.broken = self.journal.broken or error
            self._scheduler.cut_off()
        lost_race = isinstance(error, ThreadBusy) and not self._has_claim
        self._threads.store.release(self._owner, logged=lost_race)
        # A worker's thread has not failed with its store. It reads crashed, and is taken again.
        passes = isinstance(error, StorageError | ThreadBusy | RunCancelled)
        if not (lost_race or (self._start.by_worker and passes)):
            self._log_end_afresh(error)

    def begin_closing(self) -> None:
        """Its engine is closing. Let the effects in flight end, and begin no others."""
        with self.journal.lock:
            self._is_closing = True

    @property
    def is_closing(self) -> bool:
        link = self.options._link
        return self._is_closing or (link is not None and link.is_closing)

    def is_unseen(self, question: Question) -> bool:
        """Whether it was asked during this call, whose caller is still waiting to be told."""
        return question.position > self._unseen_from

    @property
    def may_run_inline(self) -> bool:
        """Whether the driver has nothing to watch while the one attempt runs."""
        return self._scheduler.is_lone and not (self.streaming or self.options.control)

    @property
    def timeout(self) -> float | None:
        """How long the driver may wait for `wake`."""
        if self._reports or self.released or self._must_stop:
            return 0
        alarm = self._scheduler.alarm
        return None if alarm == inf else min(max(alarm - monotonic(), 0), threading.TIMEOUT_MAX)

    @property
    def _must_stop(self) -> bool:
        return self.is_stopping and not self._scheduler.stopping

    @property
    def _asks_while_running(self) -> bool:
        return self.journal.has_asked and not self._scheduler.done and self.journal.thread.asks

    @property
    def _parks(self) -> bool:
        """Whether the caller would rather have `sleeping` than wait."""
        control = self.options.control
        return self.options.park or (control is not None and control.safe_point_requested)

    def advance(self) -> list[StreamEvent]:
        """Take in what has happened. Returns stream events, to be delivered after the flush."""
        with self.journal.lock:
            try:
                if self._must_stop:
                    self._stop(CANCEL_GRACE_S)
                if self._has_new_answers:
                    self._has_new_answers = False
                    self._scheduler.rouse()
                while self._reports:
                    self._scheduler.finish(*self._reports.popleft())
                self._scheduler.advance(monotonic())
                while self._scheduler.only_naps and (self.is_held_up or self._parks):
                    self._scheduler.end_naps()
                    self._scheduler.advance(monotonic())
                if self._mailbox_timer is None and self._asks_while_running:
                    self._mailbox_timer = _timer(MAILBOX_POLL_S, self._take_offers)
            except BaseException as error:
                self.journal.broken = self.journal.broken or error  # Half a step is recorded.
                raise
            events = self._outbox.copy()
            self._outbox.clear()
            return events

    def flushed(self) -> None:
        self._has_claim = True
        if self._scheduler.done and self._owner:
            self._threads.store.release(self._owner, logged=True)
            self.released = True

    def take_attempts(self) -> list[Attempt]:
        return [] if self.is_stopping else self._scheduler.take_jobs(monotonic())

    def report(self, attempt: Attempt, outcome: Outcome) -> None:
        now = monotonic()
        attempt.us = round((now - attempt.began) * 1e6)
        if now > attempt.deadline:  # The driver may have been kept from noticing.
            outcome = attempt.give_up()
        self._reports.append((attempt, outcome))
        if not attempt.is_inline:
            self.driver.wake()

    def progressed(self) -> None:
        """Called with the journal held: see that progress is delivered now, and stored soon."""
        if self.streaming:
            self.driver.wake()
        if self._progress_timer is None:
            self._progress_timer = _timer(PROGRESS_BATCH_S, self._store_progress)

    def abort(self, error: BaseException) -> None:
        """Stop, then raise something like KeyboardInterrupt to the caller. Takes no lock."""
        self._abort = self._abort or error
        self.cancel()

    def stop_after(self, error: BaseException) -> bool:
        """The driver was cut short. Says whether it should see the stopped run to its end."""
        if isinstance(error, Exception) or self.journal.broken or sys.is_finalizing():
            return False
        # A consumer that leaves waits for its tasks, so that none is left running.
        self._stop(inf if isinstance(error, GeneratorExit) else CANCEL_GRACE_S)
        return True

    def result(self) -> RunResult:
        start = self._start
        result = result_at(self.journal, start.reader, self._status(), self._visit.trace)
        if start.recent and result.status is Status.COMPLETED:
            start.recent.keep(self.journal, start.reader)
        return result

    def last_event(self) -> StreamEvent:
        state = LazyState(self._start.reader, self._visit.frame.channels)
        return last_event(self.result(), state)

    def _fiber(self) -> Fiber[None]:
        start, record = self._start, self.journal.record
        self._owner = self.journal.owner = self._threads.store.claim()
        link = self.options._link
        record(
            ev.Claimed(
                self._owner,
                start.call,
                start.by_worker,
                context=self.options.context is not None,
                code=start.code,
                experiment=link is not None and link.in_experiment,
            )
        )
        for event in start.events:
            record(event)
        outcome = yield from self._visit.steps(self.options.max_steps)
        while self._can_go_on(outcome):
            self.is_held_up = False  # Whatever cut the naps short has passed.
            outcome = yield from self._visit.steps(self._visit.steps_left)
        if start.by_worker and outcome == STOPPED and self._is_closing:
            outcome = Halted(Status.SAFE_POINT)  # From which the next worker goes on.
        if start.by_worker and outcome == Halted(Status.SAFE_POINT) and not self._visit.steps_left:
            outcome = Halted(Status.STEP_LIMIT)  # Or the next worker would renew the limit.
        self._outcome = outcome
        if isinstance(outcome, Failed):
            if start.by_worker and (outage := self._childs_outage(outcome.cause)):
                raise outage
            record(ev.Released(Status.FAILED, outcome.error.node, fault_of(outcome.cause)))
        else:
            record(ev.Released(outcome.status))

    def _can_go_on(self, outcome: Failed | Halted) -> bool:
        thread = self.journal.thread
        if outcome in (ASKED, ASLEEP) and thread.has_untaken_answer:
            return True
        return outcome == ASLEEP and not self._parks and bool(thread.deadline_us)

    def _take_offers(self) -> None:
        """Append the answers that others have left for this thread, and look again soon."""
        offers: list[tuple[str, bytes]] = []
        with suppress(EventgraphError):  # The run's next commit meets it too.
            if self._has_claim:
                offers = self._threads.store.take_offers(self.journal.id)
        with self.journal.lock:
            if self._scheduler.done or self.journal.broken:
                return
            for _, offer in offers:
                for event in offered_answers(self.journal.thread, offer):
                    self.journal.record(event)
                    self._has_new_answers = True
            is_wanted = self.journal.has_asked = self.journal.thread.asks
            self._mailbox_timer = _timer(MAILBOX_POLL_S, self._take_offers) if is_wanted else None
        if offers:
            with suppress(BaseException):  # The driver may be held up, as by a stream's consumer.
                self.journal.flush()
            self.driver.wake()

    def _childs_outage(self, error: BaseException | None) -> StorageError | None:
        """Our own shows in the next commit. Any other log that a node opens is its own affair."""
        if next(self.journal.thread.delegates(), None) is None:
            return None
        for _ in range(_CAUSES_MAX):  # The layers between the child and its task wrap the error.
            if is_outage(error):
                return error
            error = error and error.__cause__
        return None

    def cancel(self) -> None:
        """From any OS thread."""
        self.is_stopping = True
        self.driver.wake()

    def _stop(self, grace_s: float) -> None:
        self.is_stopping = True
        self._scheduler.stop(monotonic() + grace_s)

    def _status(self) -> Status:
        """The status to return. Raises where the run has none."""
        name, outcome = self.journal.name, self._outcome
        if self._abort:
            raise self._abort
        if isinstance(outcome, Failed):
            outcome.error.thread = name
            outcome.error.add_note(f"Thread {name!r} has failed. Mend the cause, then recover it.")
            raise outcome.error
        if outcome == STOPPED:
            raise RunCancelled(
                f"Thread {name!r} was cancelled. `recover` continues it.", thread=name
            )
        return outcome.status

    def _store_progress(self) -> None:
        with self.journal.lock:
            self._progress_timer = None
        with suppress(BaseException):  # The run's next commit raises it.
            self.journal.flush(progress=True)

    def _log_end_afresh(self, error: BaseException | None) -> None:
        """Our fold is not to be trusted, so start from the file. Failing that, it reads crashed."""
        with suppress(EventgraphError):
            if queued := self.journal.seal():
                self._threads.queue.wait(queued)
            journal = self._threads.reopen(self._threads.lineage(self.journal.name))
            if journal.thread.owner == self._owner:
                journal.owner = self._owner
                is_failure = isinstance(error, Exception) and not isinstance(error, RunCancelled)
                fault = fault_of(error) if error and is_failure else None
                journal.record(
                    ev.Released(Status.FAILED if fault else Status.CANCELLED, None, fault)
                )
                journal.flush()


def _timer(seconds: float, function: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, function)
    timer.daemon = True
    timer.start()
    return timer
