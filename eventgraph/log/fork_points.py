"""Reading every thread of a log without reading again what forks inherit.

A job that reads a thread carries some state along, such as the fold. Where a fork branches off, it
leaves a copy of that state, and the fork's turn begins from there:

    points = ForkPoints(heads, copy)
    for head in points.order:
        state = points.take(reader) or start_of_all()
        for commit, events in reader.read(state.position + 1):
            for run in points.runs(reader, commit, events, state):
                state.fold(run)
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeAlias, TypeVar

from eventgraph.core.events import Event
from eventgraph.log.lineage import Lineage
from eventgraph.log.store import Commit, Head

T = TypeVar("T")

_Point: TypeAlias = tuple[int, int]
"""A position, after the id of the thread that stores it."""
_Left: TypeAlias = tuple[T, tuple[int, bytes]]
"""A state, with its position and the hash of the commit that holds that."""


class ForkPoints(Generic[T]):
    """The states at the fork points of `heads`, each kept until its last fork has taken it."""

    def __init__(self, heads: Sequence[Head], copy: Callable[[T], T]) -> None:
        self._copy = copy
        self._left: dict[_Point, _Left[T]] = {}
        by_id = {head.id: head for head in heads}
        self.sources = {h.id: source.id for h in heads if (source := _source(h, by_id))}
        """For each fork, the thread that stores the last position which it inherits."""
        forks = [head for head in heads if head.id in self.sources and head.hash]
        self._waiting = {head.id: (self.sources[head.id], head.base) for head in forks}
        self._takers = Counter(self._waiting.values())
        self._positions: defaultdict[int, list[int]] = defaultdict(list)
        for thread, position in sorted(self._takers):
            self._positions[thread].append(position)
        self.order = list(_by_family(heads, self.sources))
        """The heads, each followed by its forks, so that few states are kept at a time."""

    def sources_of(self, forks: Iterable[int]) -> set[int]:
        """The threads that store what these inherit."""
        found: set[int] = set()
        for thread in forks:
            while (thread := self.sources.get(thread, 0)) and thread not in found:
                found.add(thread)
        return found

    def take(self, fork: Lineage) -> T | None:
        """The state at its fork point, unless none was left or that history has changed since."""
        if (left := self.release(fork.row.id)) is None:
            return None
        state, seen = left
        is_current = seen == (fork.row.base, fork.hash_before(fork.row.base + 1))
        return self._copy(state) if is_current else None

    def release(self, fork: int) -> _Left[T] | None:
        """Keep nothing more for this fork. Returns what was kept."""
        if (point := self._waiting.pop(fork, None)) is None:
            return None
        self._takers[point] -= 1
        return self._left.get(point) if self._takers[point] else self._left.pop(point, None)

    def runs(
        self, reader: Lineage, commit: Commit, events: Sequence[Event], state: T
    ) -> Iterator[Sequence[Event]]:
        """The events, cut at fork points. `state` must take in each run before the next."""
        thread, done = reader.row.id, 0
        if commit.position > reader.row.base and (positions := self._positions.get(thread)):
            first, stop = (bisect_left(positions, at) for at in (commit.position, commit.last + 1))
            for position in positions[first:stop]:
                yield events[done : (done := position + 1 - commit.position)]
                self._left[thread, position] = self._copy(state), (position, commit.hash)
        yield events[done:]


def _source(fork: Head, heads: dict[int, Head]) -> Head | None:
    head = fork
    while head.parent and (parent := heads.get(head.parent)) and parent.id < head.id:
        if parent.base < fork.base:
            return parent
        head = parent
    return None


def _by_family(heads: Sequence[Head], sources: dict[int, int]) -> Iterator[Head]:
    forks: defaultdict[int | None, list[Head]] = defaultdict(list)
    for head in reversed(heads):
        forks[sources.get(head.id)].append(head)
    pending = forks[None]
    while pending:
        yield (head := pending.pop())
        pending += forks.pop(head.id, ())
