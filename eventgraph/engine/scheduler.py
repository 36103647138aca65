"""Runs generators ("fibers") side by side, so that steps, tasks and retries read as plain code.

A fiber yields what it waits for: a `Job`, a `Sleep`, a `DurableWait`, its turn in a `Line`, or
`All` of some other fibers. It is resumed with what came of that. A step of two tasks, each tried
twice, is in outline:

    def task(job):
        if isinstance(outcome := (yield job), Errored):
            yield Sleep(monotonic() + 1)
            outcome = yield job
        return outcome

    def step():
        outcomes = yield All([task(fetch), task(rank)])

The scheduler never blocks, never runs a job and reads no clock. A driver does all three:

    scheduler = Scheduler(step(), slots=8)
    scheduler.advance(now)             # `step` starts both tasks, and each yields its job.
    scheduler.take_jobs(now)           # [fetch, rank], which the driver starts.
    scheduler.finish(fetch, done)
    scheduler.finish(rank, failed)
    scheduler.advance(now)             # The first task returns, and the second sleeps.
    scheduler.alarm                    # now + 1, until when the driver may wait.
    scheduler.advance(now + 1)         # The second task yields its job again.
    scheduler.take_jobs(now + 1)       # [rank]
    scheduler.finish(rank, done)
    scheduler.advance(now + 1)         # `step` gets [done, done], and `scheduler.done` is true.

So `Engine` and `AsyncEngine` share all of the logic, and differ only in how they wait.
"""

import heapq
from collections import deque
from collections.abc import Callable, Generator, Sequence
from itertools import count
from math import inf
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from eventgraph.engine.outcomes import STOPPED, Outcome

T = TypeVar("T")


class Job(Protocol):
    """Work that a driver runs. Its fiber is resumed with its `Outcome`."""

    expiry: float
    """When it times out even if it has had no slot."""

    def begin(self, now: float) -> float:
        """The job has a slot. Returns its deadline."""

    def cancel(self) -> None:
        """Ask it to stop."""

    def give_up(self) -> Outcome:
        """Its deadline has passed: cut it off, and say how it ended."""


J = TypeVar("J", bound=Job)


class Sleep(NamedTuple):
    """A pause that the run waits out, as between two attempts."""

    until: float


class DurableWait(NamedTuple):
    """A wait that is in the log, so the run may end and leave it. The fiber then gets `STOPPED`."""

    until: float
    for_answer: bool = False
    """`wake_for_answer` ends it early, as if its time had come."""


class Line:
    """Fibers wait here in order, and go on one by one while it is open, or once it has expired.

    With `needs_slot`, one goes on only if a job of its own could start at once. So work that has
    begun, such as a retry or a subgraph's next step, comes before new work.
    """

    def __init__(self, is_open: Callable[[], bool], *, needs_slot: bool, expiry: float) -> None:
        self.is_open, self.needs_slot, self.expiry = is_open, needs_slot, expiry


class All(NamedTuple):
    """Runs the fibers side by side. Their parent gets the list of what they returned."""

    fibers: Sequence["Fiber[Any]"]


Fiber: TypeAlias = Generator[Job | Sleep | DurableWait | Line | All, Any, T]


class _LiveFiber:
    """A fiber, with its place among its parent's `All` and the results of its own."""

    __slots__ = ("fiber", "index", "parent", "results", "unfinished")

    def __init__(self, fiber: Fiber[Any], parent: "_LiveFiber | None", index: int) -> None:
        self.fiber, self.parent, self.index = fiber, parent, index
        self.results: list[Any] = []
        self.unfinished = 0


class Scheduler(Generic[J]):
    """Runs `root` to its end, with at most `slots` jobs running at once."""

    def __init__(self, root: Fiber[None], slots: int) -> None:
        self.done = False
        self.stopping = False
        self._slots = slots
        self._runnable: deque[tuple[_LiveFiber, Any]] = deque([(_LiveFiber(root, None, 0), None)])
        self._queued: deque[tuple[J, _LiveFiber]] = deque()
        self._running: dict[J, _LiveFiber] = {}
        self._deadlines: dict[J, float] = {}
        self._overdue: set[J] = set()
        """The jobs that were given up on, and that keep their slots until they end."""
        self._first_expiry = inf
        """No queued job expires before this."""
        self._sleepers: list[tuple[float, int, _LiveFiber]] = []
        self._waiters: list[tuple[float, int, _LiveFiber]] = []
        self._awaiting_answers: set[_LiveFiber] = set()
        self._lines: dict[Line, deque[_LiveFiber]] = {}
        self._ties = count()

    def finish(self, job: J, outcome: Outcome) -> None:
        """Take a job's outcome. That of a job which was given up on only frees its slot."""
        self._overdue.discard(job)
        if live := self._running.pop(job, None):
            self._deadlines.pop(job, None)
            self._runnable.append((live, outcome))

    def advance(self, now: float) -> None:
        """Run every fiber until it has to wait."""
        if self._deadlines:
            for job in [job for job, deadline in self._deadlines.items() if deadline <= now]:
                self.finish(job, job.give_up())
                self._overdue.add(job)
        if self._first_expiry <= now:
            self._expire_queued(now)
        for heap in (self._sleepers, self._waiters):
            while heap and heap[0][0] <= now:
                self._runnable.append((heapq.heappop(heap)[2], None))
        while self._runnable or (self._lines and self._call_next(now)):
            self._resume(*self._runnable.popleft())

    def take_jobs(self, now: float) -> list[J]:
        """The jobs that the driver must start now."""
        jobs = []
        while self._queued and len(self._running) + len(self._overdue) < self._slots:
            job, self._running[job] = self._queued.popleft()
            if (deadline := job.begin(now)) < inf:
                self._deadlines[job] = deadline
            jobs.append(job)
        return jobs

    def set_deadline(self, job: J, deadline: float) -> None:
        """For a job that has its slot, but that the driver starts only later."""
        self._deadlines.pop(job, None)
        if deadline < inf:
            self._deadlines[job] = deadline

    @property
    def alarm(self) -> float:
        """When `advance` is next due, if no job reports before."""
        if self._runnable:
            return 0
        alarm = min(self._deadlines.values(), default=inf)
        for line in self._lines:
            alarm = min(alarm, line.expiry)
        if self._queued:
            alarm = min(alarm, self._first_expiry)
        for heap in (self._sleepers, self._waiters):
            if heap:
                alarm = min(alarm, heap[0][0])
        return alarm

    def first_time_out(self) -> float:
        """The earliest deadline of a running job. From any OS thread."""
        return min(self._deadlines.copy().values(), default=inf)

    @property
    def is_idle(self) -> bool:
        """Whether only time is left to wait for."""
        return not (self._running or self._queued)

    @property
    def running(self) -> list[J]:
        return list(self._running)

    @property
    def is_lone(self) -> bool:
        """Whether a single job is all that there is to wait for."""
        others = self._queued or self._sleepers or self._waiters or self._deadlines or self._lines
        return len(self._running) == 1 and not others

    @property
    def next_alone(self) -> J | None:
        """The job that `take_jobs` is about to give, if there is nothing else to wait for."""
        others = self._running or self._overdue or self._sleepers or self._waiters or self._lines
        return self._queued[0][0] if len(self._queued) == 1 and not others else None

    @property
    def only_durable_waits(self) -> bool:
        """Whether durable waits are all that there is to wait for."""
        if not self._waiters or self._running or self._queued or self._sleepers:
            return False
        return not any(line.is_open() for line in self._lines)

    def wake_for_answer(self) -> None:
        """An answer has come. Let each fiber that waits for one see whether it is its own."""
        woken = self._awaiting_answers
        self._runnable += [(wait[2], None) for wait in sorted(self._waiters) if wait[2] in woken]
        self._waiters = sorted(wait for wait in self._waiters if wait[2] not in woken)

    def end_durable_waits(self) -> None:
        """Resume each fiber that is in a durable wait with `STOPPED`."""
        while self._waiters:
            self._runnable.append((self._waiters.pop()[2], STOPPED))

    def stop(self, deadline: float) -> None:
        """Start nothing more, and wait for the running jobs until `deadline` at most."""
        self.stopping = True
        self.end_durable_waits()
        while self._sleepers:
            self._runnable.append((self._sleepers.pop()[2], None))
        while self._queued:
            self._runnable.append((self._queued.popleft()[1], STOPPED))
        while self._lines:
            self._runnable += [(live, STOPPED) for live in self._lines.popitem()[1]]
        for job in self._running:
            job.cancel()
            self._deadlines[job] = min(deadline, self._deadlines.get(job, inf))

    def cut_off(self) -> None:
        """Give up on every running job, and run no fiber again."""
        for job in self._running:
            job.give_up()

    def _call_next(self, now: float) -> bool:
        """Make the first fiber of the newest line that may move runnable, if there is one."""
        has_slot = len(self._running) + len(self._overdue) + len(self._queued) < self._slots
        for line, waiting in reversed(self._lines.items()):
            if line.expiry <= now or ((has_slot or not line.needs_slot) and line.is_open()):
                self._runnable.append((waiting.popleft(), None))
                if not waiting:
                    del self._lines[line]
                return True
        return False

    def _expire_queued(self, now: float) -> None:
        """Time out the jobs that are too late to start, since overdue ones may never end."""
        queued, self._queued = self._queued, deque()
        for job, live in queued:
            if job.expiry <= now:
                job.begin(now)
                self._runnable.append((live, job.give_up()))
            else:
                self._queued.append((job, live))
        self._first_expiry = min((job.expiry for job, _ in self._queued), default=inf)

    def _resume(self, live: _LiveFiber, value: Any) -> None:
        self._awaiting_answers.discard(live)
        try:
            wanted: Any = live.fiber.send(value)
        except StopIteration as returned:
            self._join(live, returned.value)
            return
        if type(wanted) is All:
            live.results, live.unfinished = [None] * len(wanted.fibers), len(wanted.fibers)
            self._runnable += [(_LiveFiber(f, live, i), None) for i, f in enumerate(wanted.fibers)]
        elif self.stopping:
            self._runnable.append((live, STOPPED))
        elif type(wanted) is Line:
            self._lines.setdefault(wanted, deque()).append(live)
        elif type(wanted) is Sleep or type(wanted) is DurableWait:
            heap = self._sleepers if type(wanted) is Sleep else self._waiters
            heapq.heappush(heap, (wanted.until, next(self._ties), live))
            if type(wanted) is DurableWait and wanted.for_answer:
                self._awaiting_answers.add(live)
        else:
            self._queued.append((wanted, live))
            if wanted.expiry < self._first_expiry:
                self._first_expiry = wanted.expiry

    def _join(self, live: _LiveFiber, result: Any) -> None:
        parent = live.parent
        if parent is None:
            self.done = True
            return
        parent.results[live.index] = result
        parent.unfinished -= 1
        if not parent.unfinished:
            self._runnable.append((parent, parent.results))
