"""The store on one SQLite file, or in memory.

Any byte of a file can be damaged, so rows are checked as they are read. `connections.py` opens the
file, `locks.py` keeps processes out of each other's way, and `../sql.py` has the portable SQL.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from copy import copy
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar
from zlib import crc32

import apsw
import msgspec
from msgspec.structs import astuple, replace

from eventgraph.core.errors import CorruptLog, StorageError
from eventgraph.log.large import ValueTables
from eventgraph.log.sql import COPIED, TAKE_UP, Dialect, SqlStore, put_labels, which_heads
from eventgraph.log.sqlite.connections import (
    MEMORY,
    open_memory,
    open_reader,
    open_writer,
    transaction,
)
from eventgraph.log.sqlite.errors import damaged, too_large
from eventgraph.log.sqlite.locks import Owners
from eventgraph.log.sqlite.schema import CACHES, POSITION_MAX, commit_id, has_caches, last_commit
from eventgraph.log.sqlite.upkeep import SqliteHousekeeping
from eventgraph.log.store import (
    PAGE_BYTES_MAX,
    Append,
    Call,
    Commit,
    Durability,
    Editor,
    Head,
    Listing,
    NewSnapshot,
    NewThread,
    Query,
    Snapshot,
    Summary,
    ThreadRow,
    read_only,
)

T = TypeVar("T", bound=msgspec.Struct)

_POLL_S, _QUIET_POLL_S, _QUIET_AFTER_S = 0.02, 0.04, 0.1
"""Waking up is most of what an idle worker costs, so a quiet log is looked at less often."""
_SURROGATE = re.compile("[\ud800-\udfff]")
_TIME_US_MAX = 2**57  # In the year 6536.
_summary_of = attrgetter("summary")

_THREAD = f"SELECT id, name, parent, base, 0, caller, {COPIED} FROM threads t WHERE id ="
_COMMIT = "position, last, step, time_us, CAST(events AS BLOB), hash"
_COMMIT_AT = last_commit("?1", _COMMIT, "?2")
_COMMITS = f"""
SELECT {_COMMIT} FROM commits
WHERE id BETWEEN {commit_id("?1", "?2")} AND {commit_id("?1", "?3")} ORDER BY id LIMIT ?4
"""
# There may be very many heads, so casts make their types right, which is quicker than `_checked`.
_HEADS = f"""
SELECT t.id, CAST(coalesce(t.name, '') AS TEXT), CAST(t.parent AS INTEGER),
       CAST(coalesce(t.base, 0) AS INTEGER), t.deleted,
       CAST(coalesce(c.last, t.base, 0) AS INTEGER), CAST(coalesce(c.time_us, 0) AS INTEGER),
       CAST(coalesce(c.hash, '') AS BLOB)
FROM threads t LEFT JOIN commits c ON c.id = ({last_commit("t.id", "id")})
"""
_FAMILY = """
WITH RECURSIVE family (id) AS (SELECT ?1 UNION SELECT t.id FROM threads t, family f
                               WHERE t.caller = f.id)
SELECT id FROM family
"""
# A text is read as bytes, since a damaged one need not be UTF-8. One that has turned into a blob
# would match no filter, so it is made to fail the checksum.
_TEXTS = ", ".join(
    f"iif(typeof(s.{name}) = 'blob', 0, CAST(s.{name} AS BLOB))"
    for name in ("status", "graph", "owner", "interrupts")
)
_SUMMARY_COLUMNS = f"s.thread, s.position, s.time_us, {_TEXTS}, s.due_us, s.checksum"
_DIALECT = Dialect(
    last_commit,
    f"CROSS JOIN commits c ON c.id = ({last_commit('t.id', 'id')})",
    _SUMMARY_COLUMNS,
    {
        "parent": "t.parent = (SELECT id FROM threads WHERE name = :parent AND NOT deleted)",
        "name_contains": "instr(lower(t.name), lower(:name_contains))",
    },
)


class SqliteStore(SqlStore):
    """Writes on one connection and reads on another, so that a read never waits for the disk."""

    _dialect = _DIALECT

    def __init__(self, location: str, *, readonly: bool, durability: Durability) -> None:
        self._label, self._readonly = location, readonly
        self._writes, self._editing = 0, False
        # Every spelling of the path must find the same side files.
        path = None if location == MEMORY else Path(os.path.realpath(location))
        self._owners, self._overlay = Owners(path), _RepairOverlay()
        if path is None:
            self._writer = self._reader = open_memory()
        elif readonly:
            self._writer = self._reader = open_reader(path, location)
        else:
            self._writer = open_writer(path, location, durability)
            self._reader = open_reader(path, location)
        self.housekeeping = SqliteHousekeeping(path, self._reader, self._writer)

    def append(self, batch: Sequence[Append]) -> list[int | StorageError | None]:
        if self._readonly:
            raise read_only(self._label)
        only = batch[0]
        if len(batch) == 1 and not (
            only.summary or only.snapshot or only.topologies or only.takes_up or only.values
        ):
            with self._writer as connection:  # One statement is a transaction of its own.
                self._writes += 1
                return [_add_commit(connection, only)]
        if any(map(_summary_of, batch)):  # A running call begins and ends with one.
            self._writer.check_is_in_place()
        with self._writer as connection, self._as_one(connection):
            return [_add_commit(connection, append) for append in batch]

    def find(self, name: str) -> ThreadRow | None:
        row = self._thread("(SELECT id FROM threads WHERE name = ? AND NOT deleted)", name)
        if row and row.name != name:
            raise damaged(self._label, f"the name {name!r} leads to another thread")
        return row

    def row(self, thread: int) -> ThreadRow | None:
        return self._thread("?", thread)

    def child(self, call: Call) -> ThreadRow | None:
        which = "(SELECT id FROM threads WHERE caller = ? AND call = ?)"
        return self._thread(which, call.caller, call.position)

    def heads(self, only: int | None = None) -> Sequence[Head]:
        return [Head(*row) for row in self._reader.rows(_HEADS + which_heads(only))]

    def read(self, thread: int, first: int, last: int, limit: int) -> list[Commit]:
        page, size = [], 0
        with self._reader as connection, closing(connection.cursor()) as cursor:
            for row in cursor.execute(_COMMITS, (thread, first, last, limit)):
                page.append(commit := Commit(*row))
                if (size := size + len(commit.events or b"")) >= PAGE_BYTES_MAX:
                    break
        return page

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

    def snapshot_states(self, thread: int, position: int, size: int) -> dict[int, bytes]:
        sql = """
            SELECT position, CAST(coalesce(state, '') AS BLOB) FROM snapshots
            WHERE thread = ? AND position <= ? ORDER BY position DESC
        """
        states = {}
        with suppress(CorruptLog), self._reader as connection, closing(connection.cursor()) as rows:
            for at, state in rows.execute(sql, (thread, position)):
                states[at] = state
                if (size := size - len(state)) <= 0:
                    break
        return states

    def topology(self, digest: str) -> bytes | None:
        sql = "SELECT CAST(topology AS BLOB) FROM topologies WHERE digest = ?"
        return next((text for (text,) in self._reader.rows(sql, (digest,))), None)

    def page(self, query: Query, limit: int) -> Sequence[Listing]:
        if any(isinstance(value, str) and _SURROGATE.search(value) for value in astuple(query)):
            return []  # SQLite takes no such text, so no name has it.
        # Without a bound on the time, SQLite sorts every thread for each page.
        bound = ["{time} >= 0"] if query.parent is None else []
        rows = self._reader.rows(*_DIALECT.page(self._indexed(query), limit, *bound))
        return [self._listing(row) for row in rows]

    def unlisted(self) -> Sequence[str]:
        if self._readonly:
            with self._reader as connection:
                self._overlay.drop_if_stale(connection)
        live = "FROM threads WHERE NOT deleted"
        counts = f"SELECT (SELECT count(*) {live}) = (SELECT count(*) FROM summaries)"
        if self._reader.rows(counts)[0][0]:
            return []
        sql = f"SELECT name {live} AND id NOT IN (SELECT thread FROM summaries)"
        return [name for (name,) in self._reader.rows(sql)]

    def summary(self, thread: int) -> Summary | None:
        sql = f"SELECT {_SUMMARY_COLUMNS} FROM summaries s WHERE thread = ?"
        for row in self._reader.rows(sql, (thread,)):
            if summary := _summary_from(row):
                return summary
            raise damaged(self._label, "a summary does not match its checksum")
        return None

    def summarise(self, thread: int, summary: Summary) -> None:
        with self._writer as connection:
            if self._readonly:
                self._overlay.create(connection)
                connection.execute(_REPAIR_SUMMARY, _summary_row(thread, summary))
                return
            with nullcontext() if self._editing else transaction(connection):
                connection.execute(_REPAIR_SUMMARY, _summary_row(thread, summary))
                put_labels(partial(_run, connection), thread, summary, is_repair=True)

    @contextmanager
    def edit(self) -> Iterator[Editor]:
        with self._transaction():
            editor = copy(self)
            editor._reader, editor._editing = self._writer, True
            with editor._collecting():
                yield editor

    def rewrite(self, thread: int, commit: Commit) -> None:
        self._writer.rows(
            "UPDATE commits SET events = CAST(? AS TEXT), hash = ?"
            f" WHERE id = {commit_id('?', '?')}",
            (commit.events, commit.hash, thread, commit.position),
        )

    def recache(self, thread: int, snapshots: Iterable[NewSnapshot]) -> None:
        with self._writer as connection:
            connection.execute("DELETE FROM snapshots WHERE thread = ?", (thread,))
            for snapshot in snapshots:
                _add_snapshot(connection, thread, snapshot)
                self._hold_anew(thread, snapshot)

    def add_topology(self, digest: str, text: bytes) -> None:
        with self._writer as connection:
            _add_topology(connection, digest, text)

    def wait(self, seen: object, timeout: float) -> object:
        deadline = time.monotonic() + timeout
        while True:
            version = self._reader.version(), self._writes
            left = deadline - time.monotonic()
            if version != seen or left <= 0:
                return version
            time.sleep(min(left, _POLL_S if timeout - left < _QUIET_AFTER_S else _QUIET_POLL_S))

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
            raise read_only(self._label)
        with self._writer as connection, self._as_one(connection):
            yield connection

    def _as_one(self, connection: apsw.Connection) -> AbstractContextManager[None]:
        """A transaction on the writer's connection, unless an edit has one open."""
        self._writes += 1
        return nullcontext() if self._editing else transaction(connection)

    def _read(self, sql: str, **parameters: object) -> list[Any]:
        return self._reader.rows(sql, parameters)

    def _write(self, sql: str, **parameters: Any) -> list[Any]:
        with self._transaction() as connection:
            return connection.execute(sql, parameters).fetchall()

    def _text(self, stored: Any) -> str:
        return stored.decode(errors="replace") if isinstance(stored, bytes) else str(stored)

    def _thread_row(self, row: Sequence[Any]) -> ThreadRow:
        return self._checked(ThreadRow, row)

    def _has_labels(self) -> bool:
        return bool(self._read("SELECT 1 FROM sqlite_schema WHERE name = 'labels'"))

    def _mark_deleted(self, thread: int) -> None:
        with self._writer as connection:
            connection.execute(f"UPDATE threads SET deleted = 1 WHERE id IN ({_FAMILY})", (thread,))
            for table in ("summaries", "labels", "offered_answers"):
                connection.execute(f"DELETE FROM {table} WHERE thread IN ({_FAMILY})", (thread,))

    def _drop_after(self, thread: int, position: int) -> list[int]:
        later = f"id > {commit_id('?1', '?2')} AND id <= {commit_id('?1', str(POSITION_MAX))}"
        orphan = "UPDATE threads SET caller = NULL WHERE caller = ? AND call > ? RETURNING id"
        with self._writer as connection:
            for rows in (f"commits WHERE {later}", "snapshots WHERE thread = ?1 AND position > ?2"):
                connection.execute(f"DELETE FROM {rows}", (thread, position))
            return [child for (child,) in connection.execute(orphan, (thread, position))]

    def _thread(self, which: str, *parameters: Any) -> ThreadRow | None:
        row = self._one(ThreadRow, f"{_THREAD} {which}", parameters)
        with suppress(CorruptLog):  # A damaged cache keeps nobody from the events.
            if row and (summary := self.summary(row.id)):
                return replace(row, reached=summary.position)
        return row

    def _listing(self, row: Sequence[Any]) -> Listing:
        # In place of a damaged summary, one that has to be made anew.
        summary = _summary_from(row[9:]) or Summary(0, row[6], "", "", None, None)
        listing = self._checked(Listing, (*row[:4], summary, *row[4:9]))
        if not all(0 <= us < _TIME_US_MAX for us in (listing.created_us, summary.time_us)):
            raise damaged(self._label, f"thread {listing.name!r} has an impossible time")
        return listing

    def _one(self, kind: type[T], sql: str, parameters: tuple[Any, ...]) -> T | None:
        rows = self._reader.rows(sql, parameters)
        return self._checked(kind, rows[0]) if rows else None

    def _checked(self, kind: type[T], row: Sequence[Any]) -> T:
        """Check the types: SQLite lets any column hold any type, as it may in a damaged file."""
        try:
            return msgspec.convert(
                dict(zip(kind.__struct_fields__, row, strict=True)), kind, builtin_types=[bytes]
            )
        except msgspec.ValidationError as error:
            raise damaged(self._label, error) from error


# Adding commits. Callers bring the transaction.


_ROW_OVERHEAD_BYTES = 1000
_LAST_HASH = last_commit("?1", "hash")
# The compare-and-swap, in one statement: after any other hash, the position is NULL and refused.
_INSERT_COMMIT = f"""
INSERT INTO commits (id, thread, position, last, step, time_us, events, hash)
VALUES ({commit_id("?1", "?2")}, ?1, iif(({_LAST_HASH}) IS ?8, ?2, NULL),
        ?3, ?4, ?5, CAST(?6 AS TEXT), ?7)
"""
_FORK_POINT = _DIALECT.fork_point()


def _add_commit(connection: apsw.Connection, append: Append) -> int | StorageError | None:
    commit, target = append.commit, append.thread
    most = connection.limit(apsw.SQLITE_LIMIT_LENGTH) - _ROW_OVERHEAD_BYTES
    questions = append.summary.interrupts if append.summary else None
    size, values = max(len(commit.events), len(questions or b"")), append.all_values()
    if values:
        size = max(size, *(len(value.content) for value in values))
    if size > most:
        return too_large(size, most)  # Not raised: the rest of the batch is other threads'.
    try:
        if isinstance(target, NewThread):
            if target.parent is not None and _fork_point(connection, target) != append.expected:
                return None  # The parent was deleted or redacted since it was read.
            call = astuple(target.call) if target.call else (None, None)
            origin = target.name, target.parent, target.base, target.deleted
            connection.execute(
                "INSERT INTO threads (name, parent, base, deleted, copied, kind, caller, call,"
                " created_us) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (*origin, target.copied, target.kind, *call, commit.time_us),
            )
            thread, expected = connection.last_insert_rowid(), None
        elif append.summary and not _is_live(connection, target):
            return None
        else:
            thread, expected = target, append.expected
        connection.execute(_INSERT_COMMIT, (thread, *astuple(commit), expected))
    except apsw.ConstraintError:
        return _already_stored(connection, append)
    if values:
        ValueTables(partial(_run, connection)).hold(thread, commit.position, values)
    if append.summary:
        put_summary(connection, thread, append.summary)
    if append.snapshot:
        _add_snapshot(connection, thread, append.snapshot)
    for digest, text in append.topologies.items():
        _add_topology(connection, digest, text)
    if append.takes_up:
        connection.execute(TAKE_UP, {"thread": thread})
    return thread


def _run(connection: apsw.Connection, sql: str, **parameters: Any) -> list[Any]:
    return connection.execute(sql, parameters).fetchall()


def _add_snapshot(connection: apsw.Connection, thread: int, snapshot: Snapshot) -> None:
    connection.execute(
        "INSERT OR REPLACE INTO snapshots (thread, position, step, state, digest)"
        " VALUES (?, ?, ?, CAST(? AS TEXT), ?)",
        (thread, snapshot.position, snapshot.step, snapshot.state, snapshot.digest),
    )


def _add_topology(connection: apsw.Connection, digest: str, text: bytes) -> None:
    sql = """
        INSERT INTO topologies VALUES (?1, CAST(?2 AS TEXT))
        ON CONFLICT DO UPDATE SET topology = excluded.topology WHERE topology != excluded.topology
    """  # The update mends a damaged copy.
    connection.execute(sql, (digest, text))


def _fork_point(connection: apsw.Connection, fork: NewThread) -> object:
    """The hash of the commit that holds the last position which the fork inherits."""
    return connection.execute(_FORK_POINT, {"parent": fork.parent, "base": fork.base}).get


def _is_live(connection: apsw.Connection, thread: int) -> bool:
    return bool(connection.execute("SELECT NOT deleted FROM threads WHERE id = ?", (thread,)).get)


def _already_stored(connection: apsw.Connection, append: Append) -> int | None:
    target, commit = append.thread, append.commit
    by_name = "(SELECT id FROM threads WHERE name = ? AND NOT deleted)"
    which, key = (by_name, target.name) if isinstance(target, NewThread) else ("?", target)
    sql = f"SELECT thread FROM commits WHERE id = {commit_id(which, '?')} AND hash = ?"
    thread: int | None = connection.execute(sql, (key, commit.position, commit.hash)).get
    return thread


# Summaries. Each row has a checksum, and one that fails it is never believed.


_PUT_SUMMARY = """
INSERT OR REPLACE INTO summaries
SELECT ?1, ?2, ?3, CAST(?4 AS TEXT), CAST(?5 AS TEXT), CAST(?6 AS TEXT), CAST(?7 AS TEXT), ?8, ?9
"""
_REPAIR_SUMMARY = f"""{_PUT_SUMMARY}
WHERE ?2 = ({last_commit("?1", "last")}) AND NOT (SELECT deleted FROM threads WHERE id = ?1)
"""


def put_summary(connection: apsw.Connection, thread: int, summary: Summary) -> None:
    connection.execute(_PUT_SUMMARY, _summary_row(thread, summary))
    put_labels(partial(_run, connection), thread, summary)


def _summary_from(row: Sequence[Any]) -> Summary | None:
    """The summary in a row of `_SUMMARY_COLUMNS`, or None if it is damaged."""
    _, position, time_us, status, graph, owner, interrupts, due_us, checksum = row
    if checksum != _checksum(row[:-1]):
        return None
    try:
        texts = status.decode(), graph.decode(), owner and owner.decode()
        values = position, time_us, *texts, interrupts, due_us
        fields = dict(zip(Summary.__struct_fields__, values, strict=True))
        return msgspec.convert(fields, Summary, builtin_types=[bytes])
    except (AttributeError, UnicodeDecodeError, msgspec.ValidationError):
        return None  # The checksum is right, but this release did not write the row.


def _summary_row(thread: int, summary: Summary) -> tuple[Any, ...]:
    position, time_us, status, graph, owner, *rest = astuple(summary)
    texts = status.encode(), graph.encode(), None if owner is None else owner.encode()
    row = thread, position, time_us, *texts, *rest
    return *row, _checksum(row)


def _checksum(row: Sequence[Any]) -> int:
    return crc32(msgspec.msgpack.encode(row))


class _RepairOverlay:
    """Where a read-only connection keeps its repairs: temporary tables, which hide the file's."""

    def __init__(self) -> None:
        self._version: int | None = None

    def create(self, connection: apsw.Connection) -> None:
        if not connection.table_exists("temp", "summaries"):
            self._version = connection.pragma("data_version")
            connection.execute(
                CACHES.format(schema="temp") + "DROP TABLE temp.snapshots;"
                "INSERT INTO temp.summaries SELECT * FROM main.summaries"
            )

    def drop_if_stale(self, connection: apsw.Connection) -> None:
        """Once the file has changed, its own summaries are the newer ones."""
        if not connection.table_exists("temp", "summaries"):
            return
        seen, self._version = self._version, connection.pragma("data_version")
        if seen != self._version and has_caches(connection):
            connection.execute("DROP TABLE temp.summaries; DROP TABLE IF EXISTS temp.snapshots")
