"""Ledgers: named sequences of extension events that belong to no run.

A ledger is stored like a thread that only forks stand on. So it is chained, verified, backed up
and redacted with the threads, but never listed or run. It is deleted only if it copies a thread's
conversation, and then with that thread.
"""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

import msgspec

from eventgraph.core.codec.wire import Wire, to_json
from eventgraph.core.events import Extension, GraphAdopted
from eventgraph.core.state import Thread
from eventgraph.core.topology import Topology
from eventgraph.log.reader import Folded, Lineage
from eventgraph.log.store import (
    Append,
    Commit,
    Editor,
    NewThread,
    Store,
    ThreadRow,
    commit_hash,
    root_hash,
)
from eventgraph.log.threads import Threads
from eventgraph.log.views import LATEST

_MARK = "\0"
"""Ends a ledger's stored name. No thread's can hold it, so none can pose as one, even imported."""

OF_THREAD = "stepper/"
"""A ledger named `[kind, owner, OF_THREAD + thread]`, in JSON, belongs to that thread."""
_PART = re.compile(r"/[^/]*@\d+(\.\d+)*$")
"""May follow the thread's name, for a ledger of one of its subgraphs or tasks."""

_NO_GRAPH = Topology("ledger", {}, {}, {}, {})
_FIRST = 2
"""The position of entry 0, which follows the event that adopts `_NO_GRAPH`."""


class Ledgers:
    """A log's ledgers. Each comes to exist with its first entry, and counts its entries from 0."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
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
        row = self._row(self._threads.store, name)
        return Lineage(self._threads.store, row) if row else None

    def _row(self, store: Store, name: str) -> ThreadRow | None:
        """A known id may be that of a ledger which has gone with its thread since."""
        row = store.row(known) if (known := self._ids.get(name)) else None
        if row is None and (found := self._catch_up(store).get(name)):
            row = store.row(found)
        return row

    def _create(self, name: str) -> Lineage:
        with self._threads.store.edit() as editor:  # No index keeps two from taking one name.
            if row := self._row(editor, name):
                found = row.id
            else:
                threads, stored = Threads(editor), name + _MARK
                start = Folded(Thread(), root_hash(stored))
                journal = threads.journal(stored, NewThread(stored, deleted=True), start)
                journal.record(GraphAdopted(threads.topologies.offer(_NO_GRAPH)))
                journal.flush()
                found = journal.id
        return self._threads.reader_of(found)

    def _catch_up(self, store: Store) -> dict[str, int]:
        """Look only at the threads that are new, since ids never go down."""
        rows = store.deleted(self._last_seen)
        with self._lock:
            self._ids = self._ids | {name[:-1]: id for id, name in rows if name.endswith(_MARK)}
            self._last_seen = max([self._last_seen, *(id for id, _ in rows)])
            return self._ids


@contextmanager
def dropping_ledgers(editor: Editor) -> Iterator[None]:
    """Around a deletion of threads, whose own ledgers then go in the same transaction.

    While forks stand on a deleted thread its ledgers stay, since the forks' receipts cite them.
    """
    owned = {id: path for id, name in editor.deleted(0) if (path := _thread_path(name))}
    before = {head.name for head in editor.heads()} if owned else set()
    yield
    heads = editor.heads() if owned else ()
    gone = before - {head.name for head in heads}
    for head in heads:
        path = owned.get(head.id)
        if path and (path if path in before else _PART.sub("", path)) in gone:
            editor.delete(head.id, head.hash)


def _thread_path(stored_name: str) -> str | None:
    """The thread's name, and any `_PART`, if this is a ledger that belongs to a thread."""
    if stored_name.endswith(_MARK):
        with suppress(msgspec.DecodeError):
            match msgspec.json.decode(stored_name.removesuffix(_MARK)):
                case [_, _, str(last)] if last.startswith(OF_THREAD):
                    return last.removeprefix(OF_THREAD)
    return None
