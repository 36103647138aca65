"""The store protocol on one SQLite file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import apsw
import msgspec
from msgspec.structs import astuple

from eventgraph.core.errors import CorruptLog, StorageError
from eventgraph.log.sqlite import database, schema
from eventgraph.log.sqlite.owners import Owners
from eventgraph.log.store import (
    Append,
    Commit,
    Durability,
    Listing,
    NewThread,
    Query,
    Snapshot,
    Summary,
    ThreadRow,
)

T = TypeVar("T")

_THREAD = """
SELECT id, name, parent, base, coalesce(CAST(position AS INTEGER), 0)
FROM threads LEFT JOIN summaries ON thread = id WHERE
"""
_COMMIT = "SELECT position, last, step, time_us, CAST(events AS BLOB), hash FROM commits WHERE"
_LAST_HASH = "SELECT hash FROM commits WHERE thread = ?1 ORDER BY position DESC LIMIT 1"
# The compare-and-swap, in one statement: after any other hash, the position is NULL and refused.
_INSERT_COMMIT = f"""
INSERT INTO commits (thread, position, last, step, time_us, events, hash)
VALUES (?1, iif(({_LAST_HASH}) IS ?8, ?2, NULL), ?3, ?4, ?5, CAST(?6 AS TEXT), ?7)
"""
_PUT_SUMMARY = "INSERT OR REPLACE INTO summaries SELECT ?1, ?2, ?3, ?4, ?5, ?6, CAST(?7 AS TEXT)"
_LISTING = """
SELECT t.name, p.name, t.base, t.created_us, c.last, c.step, c.time_us,
       s.position, s.time_us, s.status, s.graph, s.owner, CAST(s.interrupts AS BLOB)
FROM summaries s JOIN threads t ON t.id = s.thread LEFT JOIN threads p ON p.id = t.parent
CROSS JOIN commits c ON c.rowid =
    (SELECT rowid FROM commits WHERE thread = t.id ORDER BY position DESC LIMIT 1)
WHERE NOT t.deleted
"""
_FILTERS = {
    "status": "s.status = :status",
    "graph": "s.graph = :graph",
    "parent": "t.parent = (SELECT id FROM threads WHERE name = :parent AND NOT deleted)",
    "name_contains": "instr(lower(t.name), lower(:name_contains))",
    "since_us": "s.time_us >= :since_us",
    "before_us": "s.time_us < :before_us",
}


class SqliteStore:
    """Writes on one connection and reads on another, so that a read never waits for the disk."""

    def __init__(self, location: str, *, readonly: bool, durability: Durability) -> None:
        self._label, self._readonly = location, readonly
        self._writes = 0
        if location == database.MEMORY:
            self._writer = self._reader = database.open_memory()
            self._owners = Owners(None)
            return
        path = Path(os.path.realpath(location))  # Every spelling must find the same lock files.
        self._owners = Owners(path)
        if readonly:
            self._writer = self._reader = database.open_reader(path, location)
        else:
            self._writer = database.open_writer(path, location, durability)
            self._reader = database.open_reader(path, location)

    def append(self, batch: Sequence[Append]) -> list[int | None]:
        only = batch[0]
        if len(batch) == 1 and not (only.summary or only.snapshot or only.topologies):
            with self._writer as connection:  # One statement is a transaction of its own.
                self._writes += 1
                return [_append(connection, only)]
        with self._transaction() as connection:
            return [_append(connection, append) for append in batch]

    def find(self, name: str) -> ThreadRow | None:
        return self._one(ThreadRow, f"{_THREAD} name = ? AND NOT deleted", (name,))

    def row(self, thread: int) -> ThreadRow | None:
        return self._one(ThreadRow, f"{_THREAD} id = ?", (thread,))

    def read(self, thread: int, first: int, last: int, limit: int) -> list[Commit]:
        sql = f"{_COMMIT} thread = ? AND position BETWEEN ? AND ? ORDER BY position LIMIT ?"
        return [Commit(*row) for row in self._reader.rows(sql, (thread, first, last, limit))]

    def commit_at(self, thread: int, position: int) -> Commit | None:
        sql = f"{_COMMIT} thread = ? AND position <= ? ORDER BY position DESC LIMIT 1"
        return self._one(Commit, sql, (thread, position))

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
        values = msgspec.structs.asdict(query)
        terms = [term for name, term in _FILTERS.items() if values[name] is not None]
        if query.with_interrupts:
            terms.append("s.interrupts IS NOT NULL")
        if query.with_interrupts or query.status not in (None, "completed"):
            terms.append("s.status != 'completed'")  # Says that the partial index serves.
        beyond, order = (">", "ASC") if query.oldest_first else ("<", "DESC")
        if query.after:
            values["time"], values["name"] = query.after
            terms.append(
                f"s.time_us {beyond}= :time AND (s.time_us, t.name) {beyond} (:time, :name)"
            )
        sql = f"{' AND '.join([_LISTING, *terms])} ORDER BY s.time_us {order}, t.name {order}"
        return [
            self._checked(Listing, (*row[:4], self._checked(Summary, row[7:]), *row[4:7]))
            for row in self._reader.rows(f"{sql} LIMIT :limit", values | {"limit": limit})
        ]

    def unlisted(self) -> Sequence[str]:
        live = "FROM threads WHERE NOT deleted"
        counts = f"SELECT (SELECT count(*) {live}) = (SELECT count(*) FROM summaries)"
        if self._reader.rows(counts)[0][0]:
            return []
        sql = f"SELECT name {live} AND id NOT IN (SELECT thread FROM summaries)"
        return [name for (name,) in self._reader.rows(sql)]

    def summarise(self, thread: int, summary: Summary) -> None:
        with self._writer as connection:
            if self._readonly and not connection.table_exists("temp", "summaries"):
                # A temporary table hides the file's, and takes the repair in its place.
                connection.execute(
                    schema.CACHES.format(schema="temp") + "DROP TABLE temp.snapshots;"
                    "INSERT INTO temp.summaries SELECT * FROM main.summaries"
                )
            connection.execute(
                f"{_PUT_SUMMARY} WHERE ?2 ="
                " (SELECT last FROM commits WHERE thread = ?1 ORDER BY position DESC LIMIT 1)"
                " AND NOT (SELECT deleted FROM threads WHERE id = ?1)",
                (thread, *astuple(summary)),
            )

    def delete(self, thread: int, expected: bytes | None) -> bool:
        with self._transaction() as connection:
            if connection.execute(_LAST_HASH, (thread,)).get != expected:
                return False
            connection.execute("UPDATE threads SET deleted = 1 WHERE id = ?", (thread,))
            connection.execute("DELETE FROM summaries WHERE thread = ?", (thread,))
            ancestor: int | None = thread
            while ancestor is not None:
                ancestor = _prune(connection, ancestor)
            return True

    def version(self) -> object:
        return self._reader.rows("PRAGMA data_version")[0][0], self._writes

    def claim(self) -> str:
        return self._owners.claim()

    def release(self, owner: str, *, logged: bool) -> None:
        self._owners.release(owner, logged=logged)

    def is_alive(self, owner: str) -> bool:
        return self._owners.is_alive(owner)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()  # Last, since the last connection must be able to fold in the WAL.
        self._owners.close()

    @contextmanager
    def _transaction(self) -> Iterator[apsw.Connection]:
        if self._readonly:
            raise StorageError(f"The log {self._label!r} is open read-only.")
        with self._writer as connection:
            self._writes += 1
            try:
                connection.execute("BEGIN IMMEDIATE")
                yield connection
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")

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
            message = f"The log {self._label!r} is damaged ({error}). Restore it from a backup."
            raise CorruptLog(message) from error


def _append(connection: apsw.Connection, append: Append) -> int | None:
    commit, target = append.commit, append.thread
    try:
        if isinstance(target, NewThread):
            if target.parent is not None and not _is_live(connection, target.parent):
                return None
            connection.execute(
                "INSERT INTO threads (name, parent, base, created_us) VALUES (?, ?, ?, ?)",
                (target.name, target.parent, target.base, commit.time_us),
            )
            thread, expected = connection.last_insert_rowid(), None
        elif append.summary and not _is_live(connection, target):
            return None
        else:
            thread, expected = target, append.expected
        connection.execute(_INSERT_COMMIT, (thread, *astuple(commit), expected))
    except apsw.ConstraintError:
        return _already_stored(connection, append)
    if append.summary:
        connection.execute(_PUT_SUMMARY, (thread, *astuple(append.summary)))
    if append.snapshot:
        connection.execute(
            "INSERT OR REPLACE INTO snapshots (thread, position, step, state, digest)"
            " VALUES (?, ?, ?, CAST(? AS TEXT), ?)",
            (thread, *astuple(append.snapshot)),
        )
    for topology in append.topologies.items():
        connection.execute("INSERT OR IGNORE INTO topologies VALUES (?, CAST(? AS TEXT))", topology)
    return thread


def _is_live(connection: apsw.Connection, thread: int) -> bool:
    return bool(connection.execute("SELECT NOT deleted FROM threads WHERE id = ?", (thread,)).get)


def _already_stored(connection: apsw.Connection, append: Append) -> int | None:
    target, commit = append.thread, append.commit
    by_name = "(SELECT id FROM threads WHERE name = ? AND NOT deleted)"
    which, key = (by_name, target.name) if isinstance(target, NewThread) else ("?", target)
    sql = f"SELECT thread FROM commits WHERE thread = {which} AND position = ? AND hash = ?"
    thread: int | None = connection.execute(sql, (key, commit.position, commit.hash)).get
    return thread


def _prune(connection: apsw.Connection, thread: int) -> int | None:
    """Remove what no fork needs of a deleted thread. If that is all of it, gives its parent."""
    parent, deleted, needed = connection.execute(
        "SELECT parent, deleted, (SELECT max(base) FROM threads WHERE parent = ?1)"
        " FROM threads WHERE id = ?1",
        (thread,),
    ).get or (None, False, None)
    if not deleted:
        return None
    for table in ("commits", "snapshots"):
        sql = f"DELETE FROM {table} WHERE thread = ? AND position > ?"
        connection.execute(sql, (thread, needed or 0))
    if needed is not None:
        return None
    connection.execute("DELETE FROM threads WHERE id = ?", (thread,))
    return parent
