"""Ledgers: named sequences of extension events that belong to no run.

    ledgers = ledgers_of(log)
    ledgers.append("notes", 0, "my.note", "first")  # True
    ledgers.append("notes", 0, "my.note", "rival")  # False: entry 0 is taken.
    [entry.data for entry in ledgers.read("notes")]  # ["first"]

A ledger is a row of the table of threads, of the kind "ledger", and commits through a journal. So
it is chained, verified, backed up and redacted with the threads, but it is never listed or run. It
goes with a thread whose conversation it copies. One whose history is of no use stays short by
`begin_anew`, which replaces it with a single entry.
"""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from itertools import count, islice
from typing import Any, NamedTuple, TypeVar, cast

import msgspec

from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import ThreadBusy, UnknownThread
from eventgraph.core.events import Event, Extension, GraphAdopted
from eventgraph.core.state import Thread
from eventgraph.core.topology import Topology
from eventgraph.log.journal import Journal
from eventgraph.log.reader import Folded, ThreadReader
from eventgraph.log.recent import Recent
from eventgraph.log.store import (
    Commit,
    Copied,
    Editor,
    NewThread,
    ReadStore,
    ThreadRow,
    root_hash,
)
from eventgraph.log.threads import Threads
from eventgraph.log.views import LATEST

OF_THREAD = "stepper/"
"""A ledger named `[kind, owner, OF_THREAD + thread]`, in JSON, belongs to that thread."""
_PART = re.compile(r"/[^/]*@\d+(\.\d+)*$")
"""May follow the thread's name, for a ledger of one of its subgraphs or tasks."""

_NO_GRAPH = Topology("ledger", {}, {}, {}, {})
_FIRST = 2
"""The position of entry 0, which follows the event that adopts `_NO_GRAPH`."""
_KEPT_BYTES_MAX = 2**24

T = TypeVar("T")


class Ends(NamedTuple):
    """A ledger's first and last entry, which may be the same."""

    first: Extension
    last: Extension
    copied: Copied | None


class _Checked(msgspec.Struct):
    """Consecutive commits of a ledger that were checked, and what was made of their entries."""

    commits: list[Commit] = []
    entries: list[Any] = []
    size: int = 0


class Ledgers:
    """A log's ledgers. Each comes to exist with its first entry, and counts its entries from 0."""

    def __init__(self, threads: Threads) -> None:
        self.threads = threads
        self._ids: dict[str, int] = {}
        self._last_seen = 0
        self._checks: Recent[tuple[str, int], _Checked] = Recent(_KEPT_BYTES_MAX)
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        return list(self._catch_up(self.threads.store))

    def length(self, name: str) -> int:
        reader = self.reader(name)
        return max(reader.length() - _FIRST + 1, 0) if reader else 0

    def read(self, name: str, start: int = 0) -> Iterator[Extension]:
        """The entries from `start` on. Raises `CorruptLog` in place of a damaged one."""
        if reader := self.reader(name):
            for commit, events in reader.read(_FIRST + start):
                if commit.position >= _FIRST + start:
                    yield from cast(list[Extension], events)

    def reread(
        self, name: str, convert: Callable[[int, Extension], T], start: int = 0, end: int = LATEST
    ) -> list[T]:
        """`read` up to `end`, for a ledger that is read again and again, with the same `convert`.

        That is given each entry's number and the entry. Every stored byte is read afresh, but a
        commit that is as it was the last time is not hashed, decoded or converted again.
        """
        if start >= end or not (reader := self.reader(name)):
            return []
        checked, first = self._checks.take((name, start)), _FIRST + start
        if not (checked and reader.still_holds(checked.commits)):
            checked = _Checked()
        unpacker = reader.unpacker()
        unread = reader.read(first + len(checked.entries), unpacker)
        while len(checked.entries) < end - start and (each := next(unread, None)):
            commit, events = each
            if commit.position >= first + len(checked.entries):
                numbers = count(commit.position - _FIRST)
                checked.entries += map(convert, numbers, cast(list[Extension], events))
                checked.commits.append(commit)
                checked.size += len(commit.events)
        checked.size += unpacker.loaded_bytes
        entries = checked.entries[: end - start]
        if checked.commits:
            self._checks.put((name, start), checked, checked.size)
        return entries

    def append(self, name: str, at: int, namespace: str, data: Wire) -> bool:
        """Store entry `at` durably, or raise. False if another writer has stored it first."""
        return self.extend(name, _FIRST + at, [Extension(namespace, data)])

    def extend(self, name: str, position: int, events: Iterable[Event]) -> bool:
        """`append` for any events that change no state, in one commit at a reader's `position`."""
        reader = self.reader(name) or self._create(name)
        last = reader.commit_at(LATEST)
        if last is None:
            raise reader.damage(1, "its events are missing")
        if last.last >= position:
            return False
        if last.last < position - 1:
            raise reader.disorder(last.last + 1)
        # An entry changes no state, so the journal needs no fold of the earlier ones.
        end = Folded(Thread(last.last), last.hash)
        journal = _journal(self.threads, name, reader.row.id, end)
        for event in events:
            journal.record(event)
        try:
            journal.flush()
        except ThreadBusy:
            if reader.commit_at(LATEST) == last:
                raise reader.disorder(position) from None
            return False
        return True

    def ends(self, name: str) -> Ends | None:
        """Of one moment, even if the ledger is begun anew meanwhile. None if it has no entry."""
        while reader := self.reader(name):
            with suppress(UnknownThread, ThreadBusy):
                length = reader.length()
                commits = (each for at in (_FIRST, length) for each in islice(reader.read(at), 1))
                ends = [events[0] for _, events in commits] if length >= _FIRST else []
                if len(ends) == 2:
                    first, last = cast(list[Extension], ends)
                    return Ends(first, last, reader.row.copied)
                if self.threads.store.row(reader.row.id):
                    if length >= _FIRST:
                        raise reader.damage(_FIRST, "its events are missing")
                    break
        return None

    def version(self, name: str) -> int | None:
        """It differs each time that the ledger is begun anew. None if there never was one."""
        return self._catch_up(self.threads.store).get(name)

    def begun(self, since: int) -> tuple[int, list[str]]:
        """The next value of `since`, which is 0 at first, and the ledgers begun after this one."""
        new = self.threads.store.ledgers(since)
        return max([since, *(id for id, _ in new)]), [name for _, name in new]

    @contextmanager
    def edit(self) -> Iterator["Ledgers"]:
        """These ledgers inside one transaction, for which other writers wait."""
        self.threads.queue.audit()
        self._catch_up(self.threads.store)
        with self.threads.store.edit() as editor:
            with self._lock:
                inside = copy(self)  # What it learns may be undone.
            inside.threads = Threads(editor)
            inside.threads.location = self.threads.location
            yield inside

    def drop(self, name: str) -> bool:
        """Delete the ledger, if there is one. Call it within `edit`."""
        editor = cast(Editor, self.threads.store)
        if (row := self._row(editor, name)) is None:
            return False
        last = editor.commit_at(row.id, LATEST)
        return editor.delete(row.id, last.hash if last else None)

    def begin_anew(
        self, name: str, namespace: str, data: Wire, *, copied: Copied | None = None
    ) -> None:
        """Replace the ledger, if there is one, by one with this entry. Call it within `edit`."""
        self.drop(name)
        journal = _begin(self.threads, name, copied)
        journal.record(Extension(namespace, data))
        journal.flush()

    def reader(self, name: str) -> ThreadReader | None:
        store = self.threads.store
        row = self._row(store, name)
        return ThreadReader(store, self.threads.topologies, row) if row else None

    def _row(self, store: ReadStore, name: str) -> ThreadRow | None:
        """A known id may be that of a ledger which has since been deleted, or begun anew."""
        row = store.row(known) if (known := self._ids.get(name)) else None
        while row is None and (found := self._catch_up(store).get(name)) != known:
            row, known = store.row(found) if found else None, found  # It may be begun anew again.
        return row

    def _create(self, name: str) -> ThreadReader:
        self.threads.queue.audit()
        with self.threads.store.edit() as editor:  # No index keeps two from taking one name.
            found = self._row(editor, name) or _begin(Threads(editor), name)
        return self.threads.reader_of(found.id)

    def _catch_up(self, store: ReadStore) -> dict[str, int]:
        """Learn of the ledgers that are new. A later one always has a higher id."""
        new = store.ledgers(self._last_seen)
        with self._lock:
            if new := [(id, name) for id, name in new if id > self._last_seen]:
                self._ids = self._ids | {name: id for id, name in new}
                self._last_seen = max(id for id, _ in new)
            return self._ids


class LedgerTail:
    """The end of a ledger that is begun anew at times, for one OS thread to read and append at."""

    def __init__(self, ledgers: Ledgers, name: str) -> None:
        self._ledgers, self._name = ledgers, name
        self._id: int | None = None
        self._hash = b""
        self.length = 0
        """How many entries it has seen since the ledger last began."""

    def read(self) -> list[Extension]:
        """The entries since the last call, or all if the ledger has begun anew."""
        if self._id and self._last_hash(self._ledgers.threads, self._id) == self._hash:
            return []
        while reader := self._ledgers.reader(self._name):
            seen = self.length if reader.row.id == self._id else 0
            with suppress(UnknownThread, ThreadBusy):  # It was begun anew, or redacted.
                commits = list(reader.read(_FIRST + seen))
                if commits:
                    entries = [e for c, (e,) in commits if c.position >= _FIRST + seen]
                    self._id, self._hash = reader.row.id, commits[-1][0].hash
                    self.length = seen + len(entries)
                    return cast(list[Extension], entries)
                if self._ledgers.threads.store.row(reader.row.id):
                    raise reader.damage(_FIRST + seen, "its events are missing")
        return []

    def skip_to_end(self) -> None:
        """Pass over a damaged ledger, so that `begin_anew` can replace it."""
        self._id, self.length = self._ledgers.version(self._name), 0
        self._hash = self._last_hash(self._ledgers.threads, self._id)

    def append(self, namespace: str, data: Wire) -> bool:
        """False if another writer has been there since the last `read`."""
        assert self._id is not None
        end = Folded(Thread(_FIRST - 1 + self.length), self._hash)
        journal = _journal(self._ledgers.threads, self._name, self._id, end)
        journal.record(Extension(namespace, data))
        try:
            journal.flush()
        except ThreadBusy:
            return False
        self._hash, self.length = journal.hash, self.length + 1
        return True

    def begin_anew(self, namespace: str, data: Wire) -> bool:
        """Like `append`, but the entry takes the place of all earlier ones."""
        with self._ledgers.edit() as edit:
            id = edit.version(self._name)
            if (id, self._last_hash(edit.threads, id)) != (self._id, self._hash):
                return False
            edit.begin_anew(self._name, namespace, data)
            id = edit.version(self._name)
            end = id, self._last_hash(edit.threads, id), 1
        self._id, self._hash, self.length = end
        return True

    @staticmethod
    def _last_hash(threads: Threads, ledger: int | None) -> bytes:
        last = threads.store.commit_at(ledger, LATEST) if ledger else None
        return last.hash if last else b""


def _begin(threads: Threads, name: str, copied: Copied | None = None) -> Journal:
    """Store a ledger with no entry."""
    new = NewThread(name, deleted=True, copied=copied, kind="ledger")
    journal = _journal(threads, name, new, Folded(Thread(), root_hash(name)))
    journal.record(GraphAdopted(threads.topologies.offer(_NO_GRAPH)))
    journal.flush()
    return journal


def _journal(threads: Threads, name: str, target: int | NewThread, end: Folded) -> Journal:
    return Journal(name, target, end, threads.queue, threads.topologies, keeps_caches=False)


@contextmanager
def dropping_ledgers(editor: Editor) -> Iterator[None]:
    """Around a deletion of threads, whose own ledgers then go in the same transaction.

    While forks stand on a deleted thread its ledgers stay, since the forks' receipts cite them.
    """
    ledgers = dict(editor.ledgers(0))
    owned = {id: path for id, name in ledgers.items() if (path := _thread_path(name))}
    before = {head.name for head in editor.heads() if head.id not in ledgers} if owned else set()
    yield
    heads = editor.heads() if owned else ()
    gone = before - {head.name for head in heads if head.id not in ledgers}
    for head in heads:
        path = owned.get(head.id)
        if path and (path if path in before else _PART.sub("", path)) in gone:
            editor.delete(head.id, head.hash)


def _thread_path(name: str) -> str | None:
    """The thread's name, and any `_PART`, if this is a ledger that belongs to a thread."""
    with suppress(msgspec.DecodeError):
        match msgspec.json.decode(name):
            case [_, _, str(last)] if last.startswith(OF_THREAD):
                return last.removeprefix(OF_THREAD)
    return None
