"""Random access to one thread, by step or by event, at a cost that ignores its length."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from eventgraph.core.errors import CorruptLog, UnknownThread
from eventgraph.core.events import TOP
from eventgraph.debug.browsing.families import position_of
from eventgraph.debug.browsing.lookup import thread_info
from eventgraph.debug.browsing.moments import Moment, Moments
from eventgraph.debug.browsing.steps import StepRecord, read_step, scope_of
from eventgraph.log import timeline
from eventgraph.log.log import Log
from eventgraph.log.replay import ends_step
from eventgraph.log.views import Entry

_STEPS_KEPT = 512
_STEPS_READ_BACK = 16
_EVENTS_READ_BACK = 2000


class Recording:
    """A thread as far as it had got at the last `refresh`. For one OS thread at a time.

    `head` is its last position, and `info` its line of the thread list.
    """

    def __init__(self, log: Log, thread: str) -> None:
        self.log, self.thread = log, thread
        self.damage: CorruptLog | None = None
        self.head = 0
        self._lineage = log._threads.lineage(thread)
        self._moments = Moments(self._lineage, log._threads.topologies)
        self._steps: dict[int, StepRecord] = {}
        self.moment = lru_cache(maxsize=4)(self._moment)
        self.info = thread_info(log, thread)
        self._end_at(position_of(self.info.checkpoint_id))

    def refresh(self) -> None:
        """Take in what has been appended. Raises `UnknownThread` once the thread is deleted."""
        info = thread_info(self.log, self.thread)
        if info.created != self.info.created:
            message = f"Thread {self.thread!r} has been deleted, and another has taken its id."
            raise UnknownThread(message, thread=self.thread)
        self.info = info
        if not self.damage:
            self._end_at(position_of(self.info.checkpoint_id))

    def stop_before(self, damage: CorruptLog) -> None:
        """Let the thread end where it is still whole. Raises `damage` if that does not help."""
        if not damage.position or not 1 < damage.position <= self.head:
            raise damage
        self.damage = damage
        self._end_at(damage.position - 1)

    @property
    def last_step(self) -> int:
        """The number of the last step, which may be uncommitted."""
        return self.step_at(self.head).number

    def step(self, number: int) -> StepRecord:
        step = self._steps.pop(number, None)
        if step is None:
            first = self._end_of(number - 1) + 1 if number else 1
            step = read_step(number, first, self.scan(after=first - 1))
        self._steps[number] = step
        if len(self._steps) > _STEPS_KEPT:
            del self._steps[next(iter(self._steps))]
        return step

    def step_at(self, position: int) -> StepRecord:
        step = self.step(self._steps_by(position))
        while position < step.first or position > step.last:
            step = self.step(step.number + (1 if step.committed and position > step.last else -1))
        return step

    def steps_back(self, number: int) -> Iterator[StepRecord]:
        """From that step to the first. It reads a few at a time, since forwards is quicker."""
        for top in range(number, -1, -_STEPS_READ_BACK):
            numbers = range(max(top - _STEPS_READ_BACK + 1, 0), top + 1)
            yield from reversed([self.step(each) for each in numbers])

    def entry(self, position: int) -> Entry:
        return next(self.scan(after=position - 1))

    def scan(self, *, after: int) -> Iterator[Entry]:
        """The events from there to the head. Any OS thread may call this and `scan_back`."""
        return islice(timeline.entries(self._lineage, after), max(self.head - after, 0))

    def scan_back(self, *, before: int) -> Iterator[Entry]:
        for last in range(before - 1, 0, -_EVENTS_READ_BACK):
            after = max(last - _EVENTS_READ_BACK, 0)
            yield from reversed(list(islice(self.scan(after=after), last - after)))

    def settled(self, position: int) -> int | None:
        """The position of the input, step or update that made the state seen at `position`."""
        step = self.step_at(position)
        commits = [each for each in step.commits.get(TOP, ()) if each <= position]
        return max([step.first - 1, *commits]) or None

    def _moment(self, position: int) -> Moment:
        return self._moments.at(position, scope_of(self.entry(position).event))

    def _end_at(self, head: int) -> None:
        if head != self.head:
            self.head = head
            self._steps = {n: s for n, s in self._steps.items() if s.committed and s.last <= head}

    def _steps_by(self, position: int) -> int:
        """No fewer than have committed by `position`. A commit knows only how it ends."""
        commit = self._lineage.commit_at(position)
        return commit.step if commit else 0

    def _end_of(self, number: int) -> int:
        if known := self._steps.get(number):
            return known.last
        after = bisect_left(range(1, self.head + 1), number, key=self._steps_by)
        ends = (each.position for each in self.scan(after=after) if ends_step(each.event) == number)
        return next(ends, self.head)
