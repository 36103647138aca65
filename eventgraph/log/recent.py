"""A log's recently written threads, kept folded so that the next call need not fold them again.

Whoever takes a journal has it alone, and gives it back only after a clean end. It is a cache: the
taker checks its last hash against the store, and folds what others have appended since.
"""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

from eventgraph.core.state import dump_snapshot
from eventgraph.log.journal import Journal

KEPT_BYTES_MAX = 2**25
"""Of the threads' states as JSON. The latest thread is kept whatever its size."""
_THREAD_BYTES_MIN = 2**15
"""What even the smallest counts as, which also bounds their number."""

_LONG_EVENTS = 100
_CONVERSATION_BYTES = range(2**14, 2**18)

K = TypeVar("K")
V = TypeVar("V")


def may_go_on(journal: Journal) -> bool:
    """Whether a thread is worth keeping. Most small ones that have had one turn get no other."""
    thread = journal.thread
    is_long = thread.position >= _LONG_EVENTS or journal.added_bytes in _CONVERSATION_BYTES
    return is_long or thread.top.turn_step > 0


class Recent(Generic[K, V]):
    """The values last kept, up to `bytes_max`, or else the last `fewest`. A taker has one alone."""

    def __init__(self, bytes_max: int, *, fewest: int = 0) -> None:
        self._bytes_max, self._fewest = bytes_max, fewest
        self._kept: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def put(self, key: K, value: V, size: int) -> None:
        with self._lock:
            self._bytes += size - self._kept.pop(key, (None, 0))[1]
            self._kept[key] = value, size
            while self._bytes > self._bytes_max and len(self._kept) > self._fewest:
                self._bytes -= self._kept.popitem(last=False)[1][1]

    def take(self, key: K) -> V | None:
        with self._lock:
            value, size = self._kept.pop(key, (None, 0))
            self._bytes -= size
            return value


class RecentJournals(Recent[int, Journal]):
    """By the id of their thread."""

    def __init__(self) -> None:
        super().__init__(KEPT_BYTES_MAX, fewest=1)

    def keep(self, journal: Journal) -> None:
        self.put(journal.id, journal, max(_size(journal), _THREAD_BYTES_MIN))


def _size(journal: Journal) -> int:
    """About that of its state, or more. It is measured anew once its log has grown by as much."""
    if journal.added_bytes >= journal.measured_bytes:
        journal.measured_bytes, journal.added_bytes = len(dump_snapshot(journal.thread)), 0
    return journal.measured_bytes + journal.added_bytes
