"""Runs generators ("fibers") side by side, so that steps, tasks and retries read as plain code.

A fiber yields what it waits for: a `Job`, a `Sleep`, a `Nap`, or `All` of some other fibers. The
scheduler itself never blocks and never runs a job; a driver does both.
"""

import heapq
from collections import deque
from collections.abc import Generator, Sequence
from itertools import count
from math import inf
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from eventgraph.engine.outcomes import STOPPED, Outcome

T = TypeVar("T")


class Job(Protocol):
    def begin(self, now: float) -> float:
        """The job has a slot. Returns its deadline."""

    def cancel(self) -> None:
        """Ask it to stop."""

    def give_up(self) -> Outcome:
        """Its deadline has passed: cut it off, and say how it ended."""


J = TypeVar("J", bound=Job)


class Sleep(NamedTuple):
    until: float


class Nap(NamedTuple):
    """A sleep that need not be waited out. Answered with `STOPPED` if it is cut short."""

    until: float
    for_answer: bool = False
    """`rouse` ends it early, as if its time had come."""


class All(NamedTuple):
    """Answered with the list of what the fibers returned."""

    fibers: Sequence["Fiber[Any]"]


Fiber: TypeAlias = Generator[Job | Sleep | Nap | All, Any, T]


class _Strand:
    """A running fiber."""

    __slots__ = ("fiber", "index", "parent", "results", "unfinished")

    def __init__(self, fiber: Fiber[Any], parent: "_Strand | None", index: int) -> None:
        self.fiber, self.parent, self.index = fiber, parent, index
        self.results: list[Any] = []
        self.unfinished = 0


class Scheduler(Generic[J]):
    def __init__(self, root: Fiber[None], slots: int) -> None:
        self.done = False
        self.stopping = False
        self._slots = slots
        self._runnable: deque[tuple[_Strand, Any]] = deque([(_Strand(root, None, 0), None)])
        self._queued: deque[tuple[J, _Strand]] = deque()
        self._running: dict[J, _Strand] = {}
        self._deadlines: dict[J, float] = {}
        self._sleepers: list[tuple[float, int, _Strand]] = []
        self._nappers: list[tuple[float, int, _Strand]] = []
        self._awaiting_answers: set[_Strand] = set()
        self._ties = count()

    def finish(self, job: J, outcome: Outcome) -> None:
        """A job that was given up on may still report, and is ignored."""
        if strand := self._running.pop(job, None):
            self._deadlines.pop(job, None)
            self._runnable.append((strand, outcome))

    def advance(self, now: float) -> None:
        """Run every fiber until it has to wait."""
        if self._deadlines:
            for job in [job for job, deadline in self._deadlines.items() if deadline <= now]:
                self.finish(job, job.give_up())
        for heap in (self._sleepers, self._nappers):
            while heap and heap[0][0] <= now:
                self._runnable.append((heapq.heappop(heap)[2], None))
        while self._runnable:
            self._resume(*self._runnable.popleft())

    def take_jobs(self, now: float) -> list[J]:
        """The jobs that the driver must start now."""
        jobs = []
        while self._queued and len(self._running) < self._slots:
            job, self._running[job] = self._queued.popleft()
            if (deadline := job.begin(now)) < inf:
                self._deadlines[job] = deadline
            jobs.append(job)
        return jobs

    @property
    def alarm(self) -> float:
        """When `advance` is next due, if no job reports before."""
        if self._runnable:
            return 0
        alarm = min(self._deadlines.values(), default=inf)
        for heap in (self._sleepers, self._nappers):
            if heap:
                alarm = min(alarm, heap[0][0])
        return alarm

    @property
    def is_lone(self) -> bool:
        """Whether a single job is all that there is to wait for."""
        others = self._queued or self._sleepers or self._nappers or self._deadlines
        return len(self._running) == 1 and not others

    @property
    def only_naps(self) -> bool:
        """Whether naps are all that there is to wait for."""
        return bool(self._nappers) and not (self._running or self._queued or self._sleepers)

    def rouse(self) -> None:
        """An answer has come. Let each fiber that waits for one see whether it is its own."""
        roused = self._awaiting_answers
        self._runnable += [(nap[2], None) for nap in sorted(self._nappers) if nap[2] in roused]
        self._nappers = sorted(nap for nap in self._nappers if nap[2] not in roused)

    def end_naps(self) -> None:
        while self._nappers:
            self._runnable.append((self._nappers.pop()[2], STOPPED))

    def stop(self, deadline: float) -> None:
        """Start nothing more, and wait for the running jobs until `deadline` at most."""
        self.stopping = True
        self.end_naps()
        while self._sleepers:
            self._runnable.append((self._sleepers.pop()[2], None))
        while self._queued:
            self._runnable.append((self._queued.popleft()[1], STOPPED))
        for job in self._running:
            job.cancel()
            self._deadlines[job] = min(deadline, self._deadlines.get(job, inf))

    def cut_off(self) -> None:
        """Give up on every running job, and run no fiber again."""
        for job in self._running:
            job.give_up()

    def _resume(self, strand: _Strand, value: Any) -> None:
        self._awaiting_answers.discard(strand)
        try:
            wanted: Any = strand.fiber.send(value)
        except StopIteration as returned:
            self._join(strand, returned.value)
            return
        if type(wanted) is All:
            strand.results, strand.unfinished = [None] * len(wanted.fibers), len(wanted.fibers)
            self._runnable += [(_Strand(f, strand, i), None) for i, f in enumerate(wanted.fibers)]
        elif self.stopping:
            self._runnable.append((strand, STOPPED))
        elif type(wanted) is Sleep or type(wanted) is Nap:
            heap = self._sleepers if type(wanted) is Sleep else self._nappers
            heapq.heappush(heap, (wanted.until, next(self._ties), strand))
            if type(wanted) is Nap and wanted.for_answer:
                self._awaiting_answers.add(strand)
        else:
            self._queued.append((wanted, strand))

    def _join(self, strand: _Strand, result: Any) -> None:
        parent = strand.parent
        if parent is None:
            self.done = True
            return
        parent.results[strand.index] = result
        parent.unfinished -= 1
        if not parent.unfinished:
            self._runnable.append((parent, parent.results))
