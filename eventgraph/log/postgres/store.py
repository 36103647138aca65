"""The store on one PostgreSQL database.

Appends run side by side, and unique keys settle their races. An edit locks out every other writer.
`connections.py` has the connections and the claims, and `../sql.py` has the portable SQL.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from typing import Any

from msgspec.structs import asdict

from eventgraph.core.errors import StorageError
from eventgraph.log.large import ValueTables
from eventgraph.log.locations import Address
from eventgraph.log.postgres import schema
from eventgraph.log.postgres.connections import (
    IS_ALIVE,
    Changes,
    ReadPool,
    Session,
    Writer,
    lock_keys,
)
from eventgraph.log.postgres.schema import encoded, last_commit
from eventgraph.log.postgres.server import Connection, Server, TransientError, rows, value
from eventgraph.log.postgres.upkeep import PostgresHousekeeping
from eventgraph.log.sql import COPIED, TAKE_UP, Dialect, SqlStore, put_labels, which_heads
from eventgraph.log.store import (
    PAGE_BYTES_MAX,
    Append,
    Call,
    Commit,
    Editor,
    Head,
    Listing,
    NewSnapshot,
    NewThread,
    Query,
    Snapshot,
    Summary,
    ThreadRow,
)

_THREAD = f"""
SELECT id, name, parent, base, coalesce(position, 0), caller, {COPIED}
FROM threads t LEFT JOIN summaries ON thread = id WHERE
"""
_COMMIT = "position, last, step, time_us, events, hash"
_COMMIT_AT = last_commit(":thread", _COMMIT, ":position")
_COMMITS = f"""
SELECT {_COMMIT} FROM (
    SELECT *, sum(length(events)) OVER (ORDER BY position) - length(events) AS bytes_before
    FROM commits WHERE thread = :thread AND position BETWEEN :first AND :last
    ORDER BY position LIMIT :limit
) AS page WHERE bytes_before < {PAGE_BYTES_MAX} ORDER BY position
"""
_HEADS = f"""
SELECT t.id, t.name, t.parent, t.base, t.deleted,
       coalesce(c.last, t.base), coalesce(c.time_us, 0), coalesce(c.hash, '')
FROM threads t LEFT JOIN LATERAL ({last_commit("t.id", "last, time_us, hash")}) c ON true
"""
_MARK_FAMILY_DELETED = """
WITH RECURSIVE family (id) AS (
    SELECT :thread::bigint UNION SELECT t.id FROM threads t, family WHERE t.caller = family.id
), marked AS (UPDATE threads SET deleted = true WHERE id = ANY (ARRAY(TABLE family))
), unlabelled AS (DELETE FROM labels WHERE thread = ANY (ARRAY(TABLE family))
), offers AS (DELETE FROM offered_answers WHERE thread = ANY (ARRAY(TABLE family)))
DELETE FROM summaries WHERE thread = ANY (ARRAY(TABLE family))
"""
_DROP_AFTER = """
WITH commits AS (DELETE FROM commits WHERE thread = :thread AND position > :kept),
     snapshots AS (DELETE FROM snapshots WHERE thread = :thread AND position > :kept)
UPDATE threads SET caller = NULL WHERE caller = :thread AND call > :kept RETURNING id
"""
# Writers of the same large value take turns. All take their locks first, and in one order.
_LOCK_VALUES = f"""
SELECT pg_advisory_xact_lock({int.from_bytes(b"EVGRval") << 8} + first_byte)
FROM unnest(:first_bytes::int[]) AS first_byte
"""
_BY_NAME = "sha256(name) = sha256(:name) AND NOT deleted"
_SUMMARY_COLUMNS = "s.position, s.time_us, s.status, s.graph, s.owner, s.interrupts, s.due_us"
_DIALECT = Dialect(
    last_commit,
    f"CROSS JOIN LATERAL ({last_commit('t.id', 'last, step, time_us')}) c",
    _SUMMARY_COLUMNS,
    {
        "parent": """t.parent = (
            SELECT id FROM threads WHERE sha256(name) = sha256(:parent) AND NOT deleted
        )""",
        "name_contains": "position(:name_contains IN t.lower_name) > 0",
    },
)
_REPAIR_COLUMNS = {
    "thread": "bigint",
    "position": "bigint",
    "time_us": "bigint",
    "status": "bytea",
    "graph": "bytea",
    "owner": "bytea",
    "interrupts": "bytea",
    "due_us": "bigint",
}
# This hides the table `summaries` behind the latest of each thread's stored and repaired rows.
_WITH_REPAIRS = f"""
WITH summaries AS (
    SELECT DISTINCT ON (thread) * FROM (
        SELECT *, false AS repaired FROM eventgraph.summaries UNION ALL SELECT *, true FROM unnest(
            {", ".join(f":all_{name}::{kind}[]" for name, kind in _REPAIR_COLUMNS.items())}
        )
    ) AS either ORDER BY thread, position DESC, repaired DESC
)
"""


class PostgresStore(SqlStore):
    """Writes on one connection, reads on a few others, and listens on one more."""

    _dialect = _DIALECT

    def __init__(self, address: Address, *, readonly: bool) -> None:
        self._server, self._readonly = Server(address), readonly
        self._changes = Changes(self._server)
        self._writer = Writer(self._server, self._changes, readonly=readonly)
        self._readers = ReadPool(self._server)
        self._reader: ReadPool | Writer = self._readers
        self._running: set[str] = set()
        self._repairs: dict[int, dict[str, Any]] = {}
        """The summaries that a read-only log could not store."""
        self.housekeeping = PostgresHousekeeping(self._readers, self._writer)
        self._close = weakref.finalize(
            self, _close, self._server, self._changes, self._readers, self._writer
        )
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def append(self, batch: Sequence[Append]) -> Sequence[int | StorageError | None]:
        if self._reader is not self._writer:  # An edit cannot go on in another transaction.
            with suppress(TransientError):  # Stored or not, the batch is safe to repeat.
                return self._append(batch)
        return self._append(batch)

    def find(self, name: str) -> ThreadRow | None:
        return self._thread(_BY_NAME, name=name)

    def row(self, thread: int) -> ThreadRow | None:
        return self._thread("id = :thread", thread=thread)

    def child(self, call: Call) -> ThreadRow | None:
        return self._thread("caller = :caller AND call = :position", **asdict(call))

    def heads(self, only: int | None = None) -> Sequence[Head]:
        found = self._read(_HEADS + which_heads(only))
        return [Head(id, _decoded(name), *rest) for id, name, *rest in found]

    def read(self, thread: int, first: int, last: int, limit: int) -> list[Commit]:
        found = self._read(_COMMITS, thread=thread, first=first, last=last, limit=limit)
        return [Commit(*row) for row in found]

    def commit_at(self, thread: int, position: int) -> Commit | None:
        found = self._read(_COMMIT_AT, thread=thread, position=position)
        return Commit(*found[0]) if found else None

    def snapshot(self, thread: int, position: int, before_step: int) -> Snapshot | None:
        sql = """
            SELECT position, step, state, digest FROM snapshots
            WHERE thread = :thread AND position <= :position AND step < :step
            ORDER BY position DESC LIMIT 1
        """
        found = self._read(sql, thread=thread, position=position, step=before_step)
        return Snapshot(*found[0]) if found else None

    def snapshot_states(self, thread: int, position: int, size: int) -> dict[int, bytes]:
        sql = """
            SELECT position, state FROM (
                SELECT position, state,
                       sum(octet_length(state)) OVER newest - octet_length(state) AS before
                FROM snapshots WHERE thread = :thread AND position <= :position
                WINDOW newest AS (ORDER BY position DESC ROWS UNBOUNDED PRECEDING)
                ORDER BY position DESC LIMIT 64
            ) AS page WHERE before < :size
        """
        return dict(self._read(sql, thread=thread, position=position, size=size))

    def topology(self, digest: str) -> bytes | None:
        sql = "SELECT topology FROM topologies WHERE digest = :digest"
        return next((text for (text,) in self._read(sql, digest=digest)), None)

    def page(self, query: Query, limit: int) -> Sequence[Listing]:
        sql, values = _DIALECT.page(self._indexed(query), limit)
        if query.name_contains:
            values["name_contains"] = encoded(query.name_contains).lower()
        if repairs := list(self._repairs.values()):
            sql = _WITH_REPAIRS + sql
            values |= {f"all_{name}": [row[name] for row in repairs] for name in _REPAIR_COLUMNS}
        return [_listing(*row) for row in self._read(sql, **values)]

    def unlisted(self) -> Sequence[str]:
        sql = """
            SELECT id, name FROM threads
            WHERE NOT deleted AND NOT EXISTS (SELECT FROM summaries WHERE thread = id)
        """
        return [_decoded(name) for id, name in self._read(sql) if id not in self._repairs]

    def summary(self, thread: int) -> Summary | None:
        sql = f"SELECT {_SUMMARY_COLUMNS} FROM summaries s WHERE thread = :thread"
        return next((_summary(*row) for row in self._read(sql, thread=thread)), None)

    def summarise(self, thread: int, summary: Summary) -> None:
        if not self._readonly:
            with self._writer.transaction(announce=False) as session:
                rows(session.connection, _REPAIR_SUMMARY, _summary_row(thread, summary))
                put_labels(partial(_run, session.connection), thread, summary, is_repair=True)
        elif (stored := self.summary(thread)) != summary and (
            stored is None or stored.position <= summary.position
        ):
            self._repairs[thread] = _summary_row(thread, summary)

    @contextmanager
    def edit(self) -> Iterator[Editor]:
        with self._writer.transaction(alone=True):
            editor = copy(self)
            editor._reader = self._writer
            with editor._collecting():
                yield editor

    def rewrite(self, thread: int, commit: Commit) -> None:
        sql = """
            UPDATE commits SET events = :events, hash = :hash
            WHERE thread = :thread AND position = :position
        """
        self._write(sql, thread=thread, **asdict(commit))

    def recache(self, thread: int, snapshots: Iterable[NewSnapshot]) -> None:
        self._write("DELETE FROM snapshots WHERE thread = :thread", thread=thread)
        with self._writer.session() as session:
            for snapshot in snapshots:
                _add_snapshot(session.connection, thread, snapshot)
                self._hold_anew(thread, snapshot)

    def add_topology(self, digest: str, text: bytes) -> None:
        with self._writer.session() as session:
            _add_topology(session.connection, digest, text)

    def wait(self, seen: object, timeout: float) -> object:
        return self._changes.wait(seen, timeout)

    def claim(self) -> str:
        owner = self._writer.claim()
        self._running.add(owner)
        return owner

    def release(self, owner: str, *, logged: bool) -> None:
        self._running.discard(owner)
        if not (logged or self._server.is_inherited):
            self._writer.resign(owner)

    def is_alive(self, owner: str) -> bool:
        if self._writer.gave(owner) and owner not in self._running:
            return False
        return bool(self._readers.rows(IS_ALIVE, lock_keys(owner))[0][0])

    def close(self) -> None:
        self._close()

    def _open(self) -> None:
        label = self._server.label
        if not self._readonly:
            with self._writer.session() as session:
                schema.complete(session.connection, label)
            return
        with self._readers.connection() as connection:
            if schema.stored_layout(connection, label)[0] is None:
                raise StorageError(
                    f"The log {label!r} does not exist yet. Check the URL. The first thread that "
                    "is run, submitted or imported there creates it."
                )

    def _append(self, batch: Sequence[Append]) -> list[int | StorageError | None]:
        # Batches that take their threads in the same order cannot deadlock over them.
        in_order = sorted(enumerate(batch), key=lambda pair: _lock_order(pair[1]))
        first_bytes = {large.digest[0] for append in batch for large in append.all_values()}
        with self._writer.transaction() as session:
            if first_bytes:
                rows(session.connection, _LOCK_VALUES, {"first_bytes": sorted(first_bytes)})
            outcomes = {index: self._add(session, append) for index, append in in_order}
        return [outcomes[index] for index in range(len(batch))]

    def _add(self, session: Session, append: Append) -> int | StorageError | None:
        if append.owner is None or session.gave(append.owner):
            return _add_commit(session.connection, append)
        return _already_stored(session.connection, append) or StorageError(
            f"This run has lost its connection to the log {self._server.label!r}, and with it its "
            "claim, so it can store nothing more. The thread reads as crashed: recover it."
        )

    def _read(self, sql: str, **parameters: object) -> list[Any]:
        return self._reader.rows(sql, _encoded_values(parameters))

    def _write(self, sql: str, **parameters: object) -> list[Any]:
        with self._writer.transaction(announce=False) as session:
            return rows(session.connection, sql, _encoded_values(parameters))

    def _text(self, stored: Any) -> str:
        return _decoded(stored)

    def _thread_row(self, row: Sequence[Any]) -> ThreadRow:
        return ThreadRow(row[0], _decoded(row[1]), *row[2:])

    def _has_labels(self) -> bool:
        return bool(self._read("SELECT to_regclass('labels') IS NOT NULL")[0][0])

    def _mark_deleted(self, thread: int) -> None:
        self._write(_MARK_FAMILY_DELETED, thread=thread)

    def _drop_after(self, thread: int, position: int) -> list[int]:
        return [child for (child,) in self._write(_DROP_AFTER, thread=thread, kept=position)]

    def _thread(self, condition: str, **parameters: object) -> ThreadRow | None:
        found = self._read(f"{_THREAD} {condition}", **parameters)
        return self._thread_row(found[0]) if found else None


def _close(server: Server, changes: Changes, readers: ReadPool, writer: Writer) -> None:
    server.closed = True
    if not server.is_inherited:
        changes.close()
        readers.close()
        writer.close()


def _lock_order(append: Append) -> tuple[int, str]:
    return (0, append.thread.name) if isinstance(append.thread, NewThread) else (append.thread, "")


def _encoded_values(parameters: Mapping[str, object]) -> dict[str, object]:
    return {name: encoded(v) if isinstance(v, str) else v for name, v in parameters.items()}


def _decoded(stored: bytes) -> str:
    return stored.decode(errors="replace")


def _summary(
    position: int, time_us: int, status: bytes, graph: bytes, owner: bytes | None, *rest: Any
) -> Summary:
    return Summary(position, time_us, _decoded(status), _decoded(graph), _optional(owner), *rest)


def _listing(name: bytes, parent: bytes | None, *rest: Any) -> Listing:
    base, created_us, last, step, time_us, caller, copied, *summary = rest
    origin = _decoded(name), _optional(parent), base, created_us
    return Listing(*origin, _summary(*summary), last, step, time_us, _optional(caller), copied)


def _optional(stored: bytes | None) -> str | None:
    return None if stored is None else _decoded(stored)


# Adding commits. Callers bring the transaction.


_LAST_HASH = last_commit(":thread", "hash")
_IS_LIVE = "(SELECT NOT deleted FROM threads WHERE id = :thread)"
_INSERT_THREAD = """
INSERT INTO threads
       (name, lower_name, parent, base, deleted, caller, call, created_us, copied, kind)
VALUES (:name, :lower, :parent, :base, :deleted, :caller, :call, :time_us, :copied, :kind)
ON CONFLICT DO NOTHING RETURNING id
"""
# The compare-and-swap. Of two that both see the expected hash, the key lets one through.
_INSERT_COMMIT = f"""
INSERT INTO commits (thread, position, last, step, time_us, events, hash)
SELECT :thread, :position, :last, :step, :time_us, :events, :hash
WHERE ({_LAST_HASH}) IS NOT DISTINCT FROM :expected AND (NOT :listed OR {_IS_LIVE})
ON CONFLICT DO NOTHING RETURNING thread
"""
_INSERT_SUMMARY = """
INSERT INTO summaries AS old
SELECT :thread, :position, :time_us, :status, :graph, :owner, :interrupts, :due_us
"""
_OR_REPLACE_SUMMARY = """
ON CONFLICT (thread) DO UPDATE SET (position, time_us, status, graph, owner, interrupts, due_us) =
    (:position, :time_us, :status, :graph, :owner, :interrupts, :due_us)
"""
_PUT_SUMMARY = _INSERT_SUMMARY + _OR_REPLACE_SUMMARY
# `old` is the latest row. If this statement does not see it, an append has just written it.
_REPAIR_SUMMARY = f"""
{_INSERT_SUMMARY} WHERE :position = ({last_commit(":thread", "last")}) AND {_IS_LIVE}
{_OR_REPLACE_SUMMARY}
WHERE old.position = (SELECT position FROM summaries WHERE thread = :thread)
"""
_FORK_POINT = _DIALECT.fork_point()


def _add_commit(connection: Connection, append: Append) -> int | None:
    target = append.thread
    if isinstance(target, NewThread):
        thread, expected = _add_thread(connection, target, append), None
    else:
        thread, expected = target, append.expected
    guard = {"thread": thread, "expected": expected, "listed": append.summary is not None}
    if thread is None or not rows(connection, _INSERT_COMMIT, asdict(append.commit) | guard):
        return _already_stored(connection, append)
    if values := append.all_values():
        ValueTables(partial(_run, connection)).hold(thread, append.commit.position, values)
    if append.summary:
        rows(connection, _PUT_SUMMARY, _summary_row(thread, append.summary))
        put_labels(partial(_run, connection), thread, append.summary)
    if append.snapshot:
        _add_snapshot(connection, thread, append.snapshot)
    for digest, text in append.topologies.items():
        _add_topology(connection, digest, text)
    if append.takes_up:
        rows(connection, TAKE_UP, {"thread": thread})
    return thread


def _run(connection: Connection, sql: str, **parameters: Any) -> list[Any]:
    return rows(connection, sql, parameters)


def _already_stored(connection: Connection, append: Append) -> int | None:
    target = append.thread
    parameters: dict[str, Any] = {"position": append.commit.position, "hash": append.commit.hash}
    if isinstance(target, NewThread):
        which = f"(SELECT id FROM threads WHERE {_BY_NAME})"
        parameters["name"] = encoded(target.name)
    else:
        which, parameters["thread"] = ":thread", target
    sql = f"""
        SELECT thread FROM commits
        WHERE thread = {which} AND position = :position AND hash = :hash
    """
    thread: int | None = value(connection, sql, parameters)
    return thread


def _add_snapshot(connection: Connection, thread: int, snapshot: Snapshot) -> None:
    sql = """
        INSERT INTO snapshots VALUES (:thread, :position, :step, :state, :digest)
        ON CONFLICT (thread, position)
        DO UPDATE SET step = excluded.step, state = excluded.state, digest = excluded.digest
    """
    rows(connection, sql, asdict(snapshot) | {"thread": thread})


def _add_topology(connection: Connection, digest: str, text: bytes) -> None:
    sql = "INSERT INTO topologies VALUES (:digest, :text) ON CONFLICT DO NOTHING"
    rows(connection, sql, {"digest": encoded(digest), "text": text})


def _summary_row(thread: int, summary: Summary) -> dict[str, Any]:
    return {"thread": thread, **_encoded_values(asdict(summary))}


def _add_thread(connection: Connection, new: NewThread, append: Append) -> int | None:
    name = new.name.encode()
    row = asdict(new) | {
        "name": name,
        "lower": name.lower(),
        "caller": new.call and new.call.caller,
        "call": new.call and new.call.position,
        "time_us": append.commit.time_us,
    }
    if new.parent is not None and value(connection, _FORK_POINT, row) != append.expected:
        return None  # The parent was deleted or redacted since it was read.
    thread: int | None = value(connection, _INSERT_THREAD, row)
    return thread
