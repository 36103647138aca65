"""Long threads that have just finished a turn, kept folded for the next one. Only a cache."""

from collections import OrderedDict

from eventgraph.engine.values.reading import Reader
from eventgraph.log.journal import Journal
from eventgraph.log.positions import LATEST
from eventgraph.log.store import Store

_THREADS_KEPT = 16
_EVENTS_WORTH_KEEPING = 100


class Recent:
    """Whoever takes a thread has it alone, and keeps it again only after a clean end."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: OrderedDict[str, tuple[Journal, Reader]] = OrderedDict()

    def keep(self, journal: Journal, reader: Reader) -> None:
        if journal.thread.position >= _EVENTS_WORTH_KEEPING:
            journal.status, journal.is_new = journal.thread.status, False
            self._kept[journal.name] = journal, reader
            if len(self._kept) > _THREADS_KEPT:
                self._kept.popitem(last=False)

    def take(self, thread: str) -> tuple[Journal, Reader] | None:
        """None unless it is kept, and the log still ends where its journal does."""
        kept = self._kept.pop(thread, None)
        return kept if kept and self._is_current(kept[0]) else None

    def _is_current(self, journal: Journal) -> bool:
        row = self._store.find(journal.name)
        last = self._store.commit_at(row.id, LATEST) if row and row.id == journal.id else None
        return last is not None and last.hash == journal.hash
