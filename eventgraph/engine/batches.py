"""When the tasks of a wave start, and when a wave of Sends stops because nearly all of them fail.

A bad document fails alone, and a bad key fails everything. So the Sends of one node are a `Batch`,
which looks at each failure beside those of its neighbours in task order. The order of finishing
would mislead: failures come early if they are quick, and last if they are retried.

    . . . x . . . . . x . . . .     scattered: the wave goes on, and `on_error` takes each of them
    . . . x x x x x x x x x x x     widespread: no more tasks start, and none is skipped
    . . . . . . . . . x x x x x     the same, but the batch ended before it could be sure

The first failure of a bad key looks like any other. So `on_error` waits for a verdict: until Sends
that began after the failure have succeeded, or until all have ended. And while neighbours fail
alike but still have retries, new tasks wait to see how those end.

Failures of one class are widespread if they are:

- 20 in a row, or 45 of 50 in a row, in the order in which they were sent;
- nine tenths of them all, and at least five; or
- the last five or more, unless so many failed before them that chance explains it. The last one
  alone is enough if a model's server refused the key or the account (401 or 402).
"""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate, count, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from eventgraph.core.errors import EventgraphError
from eventgraph.engine.outcomes import Errored, Halted
from eventgraph.engine.scheduler import Fiber, Line

_WIDESPREAD = ((20, 20), (45, 50))
"""So many failures alike, among so many neighbours, stop the wave."""
_SHARE_OF_ALL, _FAILURES_MIN = 0.9, 5
"""So does this share of all the node's Sends, if that is at least so many."""
_CHANCE_MAX = 0.001
"""So do that many at the end, unless the failures before them make that likelier than this."""
_KEY_STATUSES = 401, 402
_SUCCESSES_TO_CLEAR = 10
"""So many Sends that began after a failure, and succeeded, show that it was the task's own."""


class Wave:
    """The tasks that run side by side in one step. `expiry` is when their subgraph times out.

    In a wave of Sends, `nodes` has the node of each.
    """

    def __init__(self, expiry: float, nodes: Sequence[str] = ()) -> None:
        self.starts = Line(self._may_start, needs_slot=True, expiry=expiry)
        self.expiry = expiry
        self.stopped_by: Errored | None = None
        self.in_doubt: set[Batch] = set()
        """The batches whose attempts fail alike, and that wait for their retries."""
        self._batches = {node: Batch(self, size) for node, size in Counter(nodes).items()}
        counts = {node: count() for node in self._batches}
        self._nodes, self._numbers = nodes, [next(counts[node]) for node in nodes]

    def join(self, send: int) -> "BatchMember":
        """The Send in the batch of its node, which waits for its end from now on."""
        member = BatchMember(self._batches[self._nodes[send]], self._numbers[send])
        member.batch.expect(member.number)
        return member

    def reported(self, outcomes: list[Errored | Halted | None]) -> list[Errored | Halted | None]:
        """The tasks' outcomes or, if failures stopped the wave, the first, with that reason."""
        if not (self.stopped_by and any(isinstance(each, Errored) for each in outcomes)):
            return outcomes
        kind = _kind(self.stopped_by)
        alike = (each for each in outcomes if isinstance(each, Errored) and _kind(each) == kind)
        failure = next(alike, self.stopped_by)
        if not failure.is_widespread:
            failure.error.args = (
                f"{str(failure.error).rstrip('.')}. Nearly all Sends were failing with {kind}, so "
                "the step started no more and skipped none of them. `recover` goes on from there, "
                'and with skip="failed" without them.',
            )
        return [replace(failure, is_widespread=True)]

    def _may_start(self) -> bool:
        return self.stopped_by is not None or not self.in_doubt


class Batch:
    """The Sends of one node in a wave, each known by its index among them."""

    def __init__(self, wave: Wave, size: int) -> None:
        self.wave, self.size = wave, size
        self._failures, self._failed_attempts = _Errors(size), _Errors(size)
        self._final_failure: Errored | None = None
        """That of the last Send."""
        self._unended: set[int] = set()
        self._retrying: set[int] = set()
        self._saved_by_retry = 0
        self._is_suspect = False
        self._began: dict[int, int] = {}
        """How many had begun before each."""
        self._latest_successes: list[int] = []
        """A heap of the highest such numbers among the tasks that succeeded."""
        self._awaiting: deque[int] = deque()
        """For each failure that awaits its verdict, how many tasks had begun by then."""
        self._verdicts = Line(self._has_verdict, needs_slot=False, expiry=wave.expiry)

    def expect(self, index: int) -> None:
        self._unended.add(index)

    def begin(self, index: int) -> None:
        self._began[index] = len(self._began)

    def retry(self, index: int, failure: Errored) -> None:
        self._retrying.add(index)
        self._is_suspect |= self._failed_attempts.add(index, _kind(failure))
        self._weigh_retries()

    def fail(self, index: int, failure: Errored) -> None:
        self._failed_attempts.add(index, _kind(failure))
        if self._failures.add(index, _kind(failure)) and self.wave.stopped_by is None:
            self.wave.stopped_by = failure
        if index == self.size - 1:
            self._final_failure = failure
        self.end(index, succeeded=False)

    def end(self, index: int, *, succeeded: bool) -> None:
        """The task has a result, has failed or has paused."""
        if succeeded and index in self._unended and index in self._began:
            heapq.heappush(self._latest_successes, self._began[index])
            if len(self._latest_successes) > _SUCCESSES_TO_CLEAR:
                heapq.heappop(self._latest_successes)
            if index in self._retrying:
                self._saved_by_retry, self._is_suspect = self._saved_by_retry + 1, False
        if self._unended == {index} and self._ends_in_outage():
            self.wave.stopped_by = self.wave.stopped_by or self._final_failure
        self._unended.discard(index)
        self._retrying.discard(index)
        if self._is_suspect or self.wave.in_doubt:
            self._weigh_retries()

    def _ends_in_outage(self) -> bool:
        """No Send is left to clear the last failures, so they are judged as they stand."""
        failure = self._final_failure
        return failure is not None and (_is_of_key(failure) or self._failures.ends_in_streak())

    def verdict(self) -> Fiber[bool]:
        """Wait until it is known whether the failure that has just come is the task's own."""
        self._awaiting.append(len(self._began))
        is_cut_short = yield self._verdicts
        self._awaiting.popleft()
        return not is_cut_short and self.wave.stopped_by is None

    def _has_verdict(self) -> bool:
        latest = self._latest_successes
        is_cleared = len(latest) == _SUCCESSES_TO_CLEAR and latest[0] >= self._awaiting[0]
        return is_cleared or not self._unended or self.wave.stopped_by is not None

    def _weigh_retries(self) -> None:
        """Each task that a retry has saved lets one more retry, so a passing fault costs little."""
        if self._is_suspect and len(self._retrying) > self._saved_by_retry:
            self.wave.in_doubt.add(self)
        else:
            self.wave.in_doubt.discard(self)


class BatchMember(NamedTuple):
    """A Send in its batch. The tasks of its subgraph count there too."""

    batch: Batch
    number: int


class _Errors:
    """The kind of error of each Send of a batch that has one."""

    def __init__(self, size: int) -> None:
        self._kinds: list[str | None] = [None] * size
        self._counts: dict[str | None, int] = defaultdict(int)

    def add(self, index: int, kind: str) -> bool:
        """Says whether that kind is now widespread."""
        self._counts[self._kinds[index]] -= 1
        self._counts[kind] += 1
        self._kinds[index] = kind
        if self._counts[kind] >= max(_FAILURES_MIN, _SHARE_OF_ALL * len(self._kinds)):
            return True
        for least, span in _WIDESPREAD:
            near = self._kinds[max(index - span + 1, 0) : index + span]
            sums = [0, *accumulate(each == kind for each in near)]
            if any(end - start >= least for start, end in zip(sums, sums[span:], strict=False)):
                return True
        return False

    def ends_in_streak(self) -> bool:
        """Whether the last Sends, of which the very last has failed, are too alike for chance."""
        kind = self._kinds[-1]
        streak = sum(1 for _ in takewhile(lambda each: each == kind, reversed(self._kinds)))
        rate_before = (self._counts[kind] - streak) / max(len(self._kinds) - streak, 1)
        return streak >= _FAILURES_MIN and rate_before**streak <= _CHANCE_MAX


def _is_of_key(failure: Errored) -> bool:
    """Whether a model's server refused the key or the account, which is no document's fault."""
    cause = failure.cause
    if isinstance(cause, EventgraphError):
        return vars(cause).get("status") in _KEY_STATUSES
    return _kind(failure) == "AuthenticationError"  # As the vendors' own clients call it.


def _kind(failure: Errored) -> str:
    """Errors are alike if their class is. A message may name the request or the document."""
    return type(failure.cause).__name__
