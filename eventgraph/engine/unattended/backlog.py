"""The threads that a worker could take next, read from the summaries. Only ever a guess."""

import heapq
import random
from collections import deque
from collections.abc import Collection, Container, Iterator
from itertools import islice
from time import monotonic

from eventgraph.core.status import Status
from eventgraph.log.clock import now_us
from eventgraph.log.listing import listings
from eventgraph.log.store import Listing, Query, Store

SWEEP_S = 1.0
"""A runner's death commits nothing, so this often the running threads' owners are probed."""

_THREADS_KEPT = 150


class Backlog:
    """Longest waiting first. The store is read again only when it may have something new."""

    def __init__(self, store: Store, graphs: Collection[str]) -> None:
        self._store, self._graphs = store, graphs
        self._found: deque[Listing] = deque()
        self._passed: dict[str, int] = {}
        self._is_stale = self._is_contested = False
        self._next_sweep = 0.0
        self.alarm = 0.0
        """When to call `take` again, even if nothing is committed."""

    def take(self, busy: Container[str]) -> Listing | None:
        if monotonic() >= self.alarm or (self._is_stale and not self._found):
            self._read(busy)
        return self._found.popleft() if self._found else None

    def note_change(self) -> None:
        self._is_stale = True

    def note_rival(self) -> None:
        """Workers that all take the oldest thread get in each other's way, so spread out."""
        if not self._is_contested:
            self._is_contested = True
            random.shuffle(self._found)

    def pass_over(self, listing: Listing) -> None:
        """Leave the thread out until somebody changes it."""
        self._passed[listing.name] = listing.time_us

    def sweep_next(self) -> None:
        self.alarm = self._next_sweep = 0.0

    def _read(self, busy: Container[str]) -> None:
        began = monotonic()
        if probing := began >= self._next_sweep:
            self._next_sweep = began + SWEEP_S
        self.alarm = self._next_sweep
        self._found = deque(islice(self._due(busy, probing=probing), _THREADS_KEPT))
        self._is_stale, self._is_contested = len(self._found) == _THREADS_KEPT, False

    def _due(self, busy: Container[str], *, probing: bool) -> Iterator[Listing]:
        """Brings the alarm forward for those that will be due before the next sweep."""
        now, began = now_us(), monotonic()
        for listing in self._listings(now + round(SWEEP_S * 1e6)):
            name, summary = listing.name, listing.summary
            if listing.caller or name in busy or self._passed.get(name) == listing.time_us:
                continue
            if (early_us := (summary.due_us or 0) - now) > 0:
                self.alarm = min(self.alarm, began + early_us / 1e6)
            elif summary.status != Status.RUNNING or (probing and self._has_crashed(listing)):
                yield listing

    def _has_crashed(self, listing: Listing) -> bool:
        return not self._store.is_alive(listing.summary.owner or "")

    def _listings(self, due_by_us: int) -> Iterator[Listing]:
        queries = (Query(graph=g, due_by_us=due_by_us, oldest_first=True) for g in self._graphs)
        each = (listings(self._store, query) for query in queries)
        return heapq.merge(*each, key=lambda listing: listing.summary.time_us)
