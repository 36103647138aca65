"""Storing the progress that no commit has taken along.

One OS thread does so for all runs of a log, and only while some have such progress. A timer for
each run would start an OS thread several times a second, for which the run's event loop must wait,
and would make a transaction of each batch.
"""

import threading
from contextlib import suppress
from time import monotonic
from weakref import WeakKeyDictionary

from eventgraph.engine.pool import NoOsThread, start_thread
from eventgraph.log.journal import CommitQueue, Journal

_EARLY_S = 0.05
"""Progress that is due so soon goes into the same transaction."""


class ProgressFlusher:
    def __init__(self) -> None:
        self._due: dict[Journal, float] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def flush_soon(self, journal: Journal, seconds: float) -> None:
        """Call it with the journal held."""
        if journal in self._due:
            return
        with self._changed, suppress(NoOsThread):  # The next commit takes it along.
            if not (self._thread and self._thread.is_alive()):  # As in a forked process.
                self._thread = threading.Thread(target=self._work, name="eventgraph-progress")
                start_thread(self._thread)
            self._due[journal] = monotonic() + seconds

    def forget(self, journal: Journal) -> None:
        if journal in self._due:
            with self._changed:
                self._due.pop(journal, None)
                if not self._due:
                    self._changed.notify()

    def _work(self) -> None:
        while self._flush(self._next_batch()):
            pass

    def _next_batch(self) -> list[Journal]:
        """Empty once no journal waits, which ends the OS thread."""
        with self._changed:
            while self._due and (left := min(self._due.values()) - monotonic()) > 0:
                self._changed.wait(left)
            soon = monotonic() + _EARLY_S
            batch = [journal for journal, due in self._due.items() if due <= soon]
            for journal in batch:
                del self._due[journal]
            if not batch:
                self._thread = None
            return batch

    def _flush(self, batch: list[Journal]) -> bool:
        """An error breaks its journal, and that run's next commit raises it."""
        for journal in batch:
            with suppress(BaseException):
                journal.seal(progress=True)
        for journal in batch:
            with suppress(BaseException):
                journal.flush()
        return bool(batch)


_FLUSHERS: WeakKeyDictionary[CommitQueue, ProgressFlusher] = WeakKeyDictionary()


def flusher_of(queue: CommitQueue) -> ProgressFlusher:
    return _FLUSHERS.get(queue) or _FLUSHERS.setdefault(queue, ProgressFlusher())
