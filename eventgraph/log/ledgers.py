"""Ledgers: named sequences of extension events that belong to no run.

A ledger is stored like a thread that only forks stand on. So it is chained, verified, backed up
and redacted with the threads, but never listed, run or pruned.
"""

import threading
import time
from collections.abc import Iterator
from typing import cast

from eventgraph.core.codec.wire import Wire, to_json
from eventgraph.core.events import Extension, GraphAdopted
from eventgraph.core.state import Thread
from eventgraph.core.topology import Topology
from eventgraph.log.chain import commit_hash, root_hash
from eventgraph.log.lineage import Lineage
from eventgraph.log.log import Log
from eventgraph.log.positions import LATEST
from eventgraph.log.replay import Replayed
from eventgraph.log.store import Append, Commit, NewThread, Store
from eventgraph.log.threads import Threads

_MARK = "\0"
"""Ends a ledger's stored name. No thread's can hold it, so none can pose as one, even imported."""

_NO_GRAPH = Topology("ledger", {}, {}, {}, {})
_FIRST = 2
"""The position of entry 0, which follows the event that adopts `_NO_GRAPH`."""


class Ledgers:
    """A log's ledgers. Each comes to exist with its first entry, and counts its entries from 0."""

    def __init__(self, log: Log) -> None:
        self._threads = log._threads
        self._ids: dict[str, int] = {}
        self._last_seen = 0
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        return list(self._catch_up(self._threads.store))

    def length(self, name: str) -> int:
        lineage = self._lineage(name)
        return max(lineage.length() - _FIRST + 1, 0) if lineage else 0

    def read(self, name: str, start: int = 0) -> Iterator[Extension]:
        """The entries from `start` on. Raises `CorruptLog` in place of a damaged one."""
        if lineage := self._lineage(name):
            for commit, events in lineage.read(_FIRST + start):
                if commit.position >= _FIRST + start:
                    yield from cast(list[Extension], events)

    def append(self, name: str, at: int, namespace: str, data: Wire) -> bool:
        """Store entry `at` durably. False if another writer has, and nothing is stored."""
        lineage = self._lineage(name) or self._create(name)
        last, position = lineage.commit_at(LATEST), _FIRST + at
        if last is None:
            raise lineage.damage(1, "its events are missing")
        if last.last >= position:
            return False
        if last.last < position - 1:
            raise lineage.disorder(last.last + 1)
        # No `Journal`: there is nothing to fold, and no summary to keep.
        fields = (
            position,
            position,
            0,
            time.time_ns() // 1000,
            to_json([Extension(namespace, data)]),
        )
        commit = Commit(*fields, commit_hash(last.hash, *fields))
        (stored,) = self._threads.store.append([Append(lineage.row.id, last.hash, commit)])
        if stored is None and lineage.commit_at(LATEST) == last:
            raise lineage.disorder(position)
        return stored is not None

    def _lineage(self, name: str) -> Lineage | None:
        found = self._ids.get(name) or self._catch_up(self._threads.store).get(name)
        return self._threads.lineage_of(found) if found else None

    def _create(self, name: str) -> Lineage:
        with self._threads.store.edit() as editor:  # No index keeps two from taking one name.
            if (found := self._catch_up(editor).get(name)) is None:
                threads, stored = Threads(editor), name + _MARK
                start = Replayed(Thread(), root_hash(stored))
                journal = threads.journal(stored, NewThread(stored, deleted=True), start)
                journal.record(GraphAdopted(threads.topologies.offer(_NO_GRAPH)))
                journal.flush()
                found = journal.id
        return self._threads.lineage_of(found)

    def _catch_up(self, store: Store) -> dict[str, int]:
        """Look only at the threads that are new, since ids never go down."""
        rows = store.deleted(self._last_seen)
        with self._lock:
            self._ids = self._ids | {name[:-1]: id for id, name in rows if name.endswith(_MARK)}
            self._last_seen = max([self._last_seen, *(id for id, _ in rows)])
            return self._ids
