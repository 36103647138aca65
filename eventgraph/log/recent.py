"""A log's recently written threads, kept folded so that the next call need not fold them again.

Whoever takes a journal has it alone, and gives it back only after a clean end. It is a cache: the
taker checks its last hash against the store, and folds what others have appended since.
"""

import threading
from collections import OrderedDict

from eventgraph.core.state import dump_snapshot
from eventgraph.log.journal import Journal

KEPT_BYTES_MAX = 2**25
"""Of the threads' states as JSON. The latest thread is kept whatever its size."""
_THREAD_BYTES_MIN = 2**15
"""What even the smallest counts as, which also bounds their number."""

_LONG_EVENTS = 100
_CONVERSATION_BYTES = range(2**14, 2**18)


def may_go_on(journal: Journal) -> bool:
    """Whether a thread is worth keeping. Most small ones that have had one turn get no other."""
    thread = journal.thread
    is_long = thread.position >= _LONG_EVENTS or journal.added_bytes in _CONVERSATION_BYTES
    return is_long or thread.top.turn_step > 0


class RecentJournals:
    def __init__(self) -> None:
        self._kept: OrderedDict[int, tuple[Journal, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def keep(self, journal: Journal) -> None:
        size = max(_size(journal), _THREAD_BYTES_MIN)
        with self._lock:
            self._bytes += size - self._kept.pop(journal.id, (None, 0))[1]
            self._kept[journal.id] = journal, size
            while self._bytes > KEPT_BYTES_MAX and len(self._kept) > 1:
                self._bytes -= self._kept.popitem(last=False)[1][1]

    def take(self, thread: int) -> Journal | None:
        with self._lock:
            journal, size = self._kept.pop(thread, (None, 0))
            self._bytes -= size
            return journal


def _size(journal: Journal) -> int:
    """About that of its state, or more. It is measured anew once its log has grown by as much."""
    if journal.added_bytes >= journal.measured_bytes:
        journal.measured_bytes, journal.added_bytes = len(dump_snapshot(journal.thread)), 0
    return journal.measured_bytes + journal.added_bytes
