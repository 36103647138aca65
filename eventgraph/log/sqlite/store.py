"""The store protocol on one SQLite file."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from copy import copy
from pathlib import Path
from typing import Any, TypeVar

import apsw
import msgspec
from msgspec.structs import asdict, replace

from eventgraph.core.errors import CorruptLog, StorageError
from eventgraph.log.sqlite.connections import (
    MEMORY,
    open_memory,
    open_reader,
    open_writer,
    transaction,
)
from eventgraph.log.sqlite.errors import damaged
from eventgraph.log.sqlite.locks import Owners
from eventgraph.log.sqlite.schema import commit_id, last_commit
from eventgraph.log.sqlite.upkeep import SqliteHousekeeping
from eventgraph.log.sqlite.writes import (
    COLUMNS,
    Overlay,
    add_commit,
    add_snapshot,
    add_topology,
    cut,
    delete_thread,
    from_row,
    repair,
    take_up,
)
from eventgraph.log.store import (
    Append,
    Call,
    Commit,
    Durability,
    Editor,
    Head,
    Listing,
    Query,
    Snapshot,
    Summary,
    ThreadRow,
    added_column,
)

T = TypeVar("T")

_POLL_S = 0.02
_SURROGATE = re.compile("[\ud800-\udfff]")
_TIME_US_MAX = 2**57  # In the year 6536.

_COPIED = added_column("threads", "t.id", "copied", "TEXT")
_THREAD = f"SELECT id, name, parent, base, 0, caller, {_COPIED} FROM threads t WHERE id ="
_ANCESTORS = """
WITH RECURSIVE line AS (
    SELECT id, name, parent, base, caller FROM threads WHERE id = ? AND id < ?
    UNION ALL SELECT t.id, t.name, t.parent, t.base, t.caller FROM threads t, line
    WHERE t.id = line.parent AND t.id < line.id
)
SELECT id, name, parent, base, 0, caller, NULL FROM line ORDER BY id DESC
"""
_COMMIT = "position, last, step, time_us, CAST(events AS BLOB), hash"
_COMMIT_AT = last_commit("?1", _COMMIT, "?2")
_COMMITS = f"""
SELECT {_COMMIT} FROM commits
WHERE id BETWEEN {commit_id("?1", "?2")} AND {commit_id("?1", "?3")} ORDER BY id LIMIT ?4
"""
# There may be very many, so casts stand in for `_checked`.
_HEADS = f"""
SELECT t.id, CAST(coalesce(t.name, '') AS TEXT), CAST(t.parent AS INTEGER),
       CAST(coalesce(t.base, 0) AS INTEGER), t.deleted,
       CAST(coalesce(c.last, t.base, 0) AS INTEGER), CAST(coalesce(c.time_us, 0) AS INTEGER),
       CAST(coalesce(c.hash, '') AS BLOB)
FROM threads t LEFT JOIN commits c ON c.id = ({last_commit("t.id", "id")})
ORDER BY t.id
"""
_LISTING = f"""
SELECT t.name, p.name, t.base, t.created_us, c.last, c.step, c.time_us, k.name, {_COPIED},
       {COLUMNS}
FROM summaries s JOIN threads t ON t.id = s.thread LEFT JOIN threads p ON p.id = t.parent
LEFT JOIN threads k ON k.id = t.caller
CROSS JOIN commits c ON c.id = ({last_commit("t.id", "id")})
WHERE NOT t.deleted
"""
_FILTERS = {
    "status": "s.status = :status",
    "graph": "s.graph = :graph",
    "parent": "t.parent = (SELECT id FROM threads WHERE name = :parent AND NOT deleted)",
    "name_contains": "instr(lower(t.name), lower(:name_contains))",
    "since_us": "s.time_us >= :since_us",
    "before_us": "s.time_us < :before_us",
    "due_by_us": f"s.due_us <= :due_by_us AND {_COPIED} IS NULL",
}


class SqliteStore:
    """Writes on one connection and reads on another, so that a read never waits for the disk."""

    def __init__(self, location: str, *, readonly: bool, durability: Durability) -> None:
        self._label, self._readonly = location, readonly
        self._writes, self._editing = 0, False
        # Every spelling of the path must find the same side files.
        path = None if location == MEMORY else Path(os.path.realpath(location))
        self._owners, self._overlay = Owners(path), Overlay()
        if path is None:
            self._writer = self._reader = open_memory()
        elif readonly:
            self._writer = self._reader = open_reader(path, location)
        else:
            self._writer = open_writer(path, location, durability)
            self._reader = open_reader(path, location)
        self.housekeeping = SqliteHousekeeping(path, self._reader, self._writer)

    def append(self, batch: Sequence[Append]) -> list[int | StorageError | None]:
        only = batch[0]
        if any(append.summary for append in batch):  # Each call begins and ends with one.
            self._writer.check_is_in_place()
        if len(batch) == 1 and not (
            only.summary or only.snapshot or only.topologies or only.takes_up
        ):
            with self._writer as connection:  # One statement is a transaction of its own.
                self._writes += 1
                return [add_commit(connection, only)]
        with self._transaction() as connection:
            return [add_commit(connection, append) for append in batch]

    def find(self, name: str) -> ThreadRow | None:
        row = self._thread("(SELECT id FROM threads WHERE name = ? AND NOT deleted)", name)
        if row and row.name != name:
            raise damaged(self._label, f"the name {name!r} leads to another thread")
        return row

    def row(self, thread: int) -> ThreadRow | None:
        return self._thread("?", thread)

    def ancestors(self, fork: ThreadRow) -> Sequence[ThreadRow]:
        rows = self._reader.rows(_ANCESTORS, (fork.parent, fork.id))
        return [self._checked(ThreadRow, row) for row in rows]

    def child(self, call: Call) -> ThreadRow | None:
        which = "(SELECT id FROM threads WHERE caller = ? AND call = ?)"
        return self._thread(which, call.caller, call.position)

    def heads(self) -> Sequence[Head]:
        return [Head(*row) for row in self._reader.rows(_HEADS)]

    def deleted(self, after: int) -> Sequence[tuple[int, str]]:
        sql = "SELECT id, CAST(name AS TEXT) FROM threads WHERE id > ? AND deleted"
        return self._reader.rows(sql, (after,))

    def read(self, thread: int, first: int, last: int, limit: int) -> list[Commit]:
        return [Commit(*row) for row in self._reader.rows(_COMMITS, (thread, first, last, limit))]

    def commit_at(self, thread: int, position: int) -> Commit | None:
        return self._one(Commit, _COMMIT_AT, (thread, position))

    def snapshot(self, thread: int, position: int, before_step: int) -> Snapshot | None:
        sql = """
            SELECT position, step, CAST(state AS BLOB), digest FROM snapshots
            WHERE thread = ? AND position <= ? AND step < ? ORDER BY position DESC LIMIT 1
        """
        try:
            return self._one(Snapshot, sql, (thread, position, before_step))
        except CorruptLog:
            return None

    def topology(self, digest: str) -> bytes | None:
        sql = "SELECT CAST(topology AS BLOB) FROM topologies WHERE digest = ?"
        return next((text for (text,) in self._reader.rows(sql, (digest,))), None)

    def page(self, query: Query, limit: int) -> Sequence[Listing]:
        values = asdict(query)
        if any(isinstance(value, str) and _SURROGATE.search(value) for value in values.values()):
            return []  # SQLite takes no such text, so no name has it.
        terms = [term for name, term in _FILTERS.items() if values[name] is not None]
        if query.parent is None:  # Without a bound, SQLite sorts every thread for each page.
            terms.append("s.time_us >= 0")
        if query.with_interrupts:
            terms.append("s.interrupts IS NOT NULL AND t.caller IS NULL")
        if query.with_interrupts or query.status not in (None, "completed"):
            terms.append("s.status != 'completed'")  # Says that the partial index serves.
        beyond, order = (">", "ASC") if query.oldest_first else ("<", "DESC")
        if query.after:
            values["time"], values["name"] = query.after
            terms.append(
                f"s.time_us {beyond}= :time AND (s.time_us, t.name) {beyond} (:time, :name)"
            )
        sql = f"{' AND '.join([_LISTING, *terms])} ORDER BY s.time_us {order}, t.name {order}"
        rows = self._reader.rows(f"{sql} LIMIT :limit", values | {"limit": limit})
        return [self._listing(row) for row in rows]

    def count(self) -> int:
        return int(self._reader.rows("SELECT count(*) FROM threads WHERE NOT deleted")[0][0])

    def unlisted(self) -> Sequence[str]:
        if self._readonly:
            with self._reader as connection:
                self._overlay.lift_if_stale(connection)
        live = "FROM threads WHERE NOT deleted"
        counts = f"SELECT (SELECT count(*) {live}) = (SELECT count(*) FROM summaries)"
        if self._reader.rows(counts)[0][0]:
            return []
        sql = f"SELECT name {live} AND id NOT IN (SELECT thread FROM summaries)"
        return [name for (name,) in self._reader.rows(sql)]

    def summary(self, thread: int) -> Summary | None:
        sql = f"SELECT {COLUMNS} FROM summaries s WHERE thread = ?"
        for row in self._reader.rows(sql, (thread,)):
            if summary := from_row(row):
                return summary
            raise damaged(self._label, "a summary does not match its checksum")
        return None

    def summarise(self, thread: int, summary: Summary) -> None:
        with self._writer as connection:
            if self._readonly:
                self._overlay.spread(connection)
            repair(connection, thread, summary)

    def delete(self, thread: int, expected: bytes | None) -> bool:
        with self._transaction() as connection:
            return delete_thread(connection, thread, expected)

    def offer(self, thread: int, token: str, body: bytes) -> None:
        sql = """
            INSERT INTO offered_answers (thread, token, body)
            SELECT id, ?2, ?3 FROM threads WHERE id = ?1 AND NOT deleted
        """
        with self._transaction() as connection:
            connection.execute(sql, (thread, token, body))

    def take_offers(self, thread: int) -> list[tuple[str, bytes]]:
        offers = "FROM offered_answers WHERE thread = ?"
        if not self._reader.rows(f"SELECT 1 {offers} LIMIT 1", (thread,)):
            return []
        with self._transaction() as connection:
            taken = connection.execute(f"DELETE {offers} RETURNING id, token, body", (thread,))
            return [(token, body) for _, token, body in sorted(taken)]

    def withdraw(self, thread: int, token: str) -> bool:
        with self._transaction() as connection:
            sql = "DELETE FROM offered_answers WHERE thread = ? AND token = ?"
            connection.execute(sql, (thread, token))
            return connection.changes() > 0

    @contextmanager
    def edit(self) -> Iterator[Editor]:
        with self._transaction():
            editor = copy(self)
            editor._reader, editor._editing = self._writer, True
            yield editor

    def rewrite(self, thread: int, commit: Commit) -> None:
        self._writer.rows(
            "UPDATE commits SET events = CAST(? AS TEXT), hash = ?"
            f" WHERE id = {commit_id('?', '?')}",
            (commit.events, commit.hash, thread, commit.position),
        )

    def recache(self, thread: int, snapshots: Iterable[Snapshot]) -> None:
        with self._writer as connection:
            connection.execute("DELETE FROM snapshots WHERE thread = ?", (thread,))
            for snapshot in snapshots:
                add_snapshot(connection, thread, snapshot)

    def digests(self) -> Sequence[str]:
        return [digest for (digest,) in self._reader.rows("SELECT digest FROM topologies")]

    def add_topology(self, digest: str, text: bytes) -> None:
        with self._writer as connection:
            add_topology(connection, digest, text)

    def drop_topology(self, digest: str) -> None:
        self._writer.rows("DELETE FROM topologies WHERE digest = ?", (digest,))

    def cut(self, thread: int, position: int) -> int:
        with self._writer as connection:
            return cut(connection, thread, position)

    def drop_offers(self) -> None:
        self._writer.rows("DELETE FROM offered_answers")

    def take_up(self, thread: int) -> None:
        with self._writer as connection:
            take_up(connection, thread)

    def wait(self, seen: object, timeout: float) -> object:
        deadline = time.monotonic() + timeout
        while True:
            version = self._reader.rows("PRAGMA data_version")[0][0], self._writes
            left = deadline - time.monotonic()
            if version != seen or left <= 0:
                return version
            time.sleep(min(left, _POLL_S))

    def claim(self) -> str:
        self._writer.check_is_in_place()
        return self._owners.claim()

    def release(self, owner: str, *, logged: bool) -> None:
        self._owners.release(owner, logged=logged)

    def is_alive(self, owner: str) -> bool:
        return self._owners.is_alive(owner)

    def close(self) -> None:
        self._reader.close()
        self.housekeeping.close()
        self._writer.close()  # Last, since the last connection must be able to fold in the WAL.
        self._owners.close()

    @contextmanager
    def _transaction(self) -> Iterator[apsw.Connection]:
        if self._readonly:
            raise StorageError(f"The log {self._label!r} is open read-only.")
        with self._writer as connection:
            self._writes += 1
            with nullcontext() if self._editing else transaction(connection):
                yield connection

    def _thread(self, which: str, *parameters: Any) -> ThreadRow | None:
        row = self._one(ThreadRow, f"{_THREAD} {which}", parameters)
        with suppress(CorruptLog):  # A damaged cache keeps nobody from the events.
            if row and (summary := self.summary(row.id)):
                return replace(row, reached=summary.position)
        return row

    def _listing(self, row: Sequence[Any]) -> Listing:
        # In place of a damaged summary, one that has to be made anew.
        summary = from_row(row[9:]) or Summary(0, row[6], "", "", None, None)
        listing: Listing = self._checked(Listing, (*row[:4], summary, *row[4:9]))
        if not all(0 <= us < _TIME_US_MAX for us in (listing.created_us, summary.time_us)):
            raise damaged(self._label, f"thread {listing.name!r} has an impossible time")
        return listing

    def _one(self, kind: type[T], sql: str, parameters: tuple[Any, ...]) -> T | None:
        rows = self._reader.rows(sql, parameters)
        return self._checked(kind, rows[0]) if rows else None

    def _checked(self, kind: Any, row: Sequence[Any]) -> Any:
        """SQLite lets any column hold any type, and a damaged file makes use of that."""
        try:
            return msgspec.convert(
                dict(zip(kind.__struct_fields__, row, strict=True)), kind, builtin_types=[bytes]
            )
        except msgspec.ValidationError as error:
            raise damaged(self._label, error) from error
