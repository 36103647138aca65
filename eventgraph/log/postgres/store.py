"""The store protocol on one PostgreSQL database."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

from msgspec.structs import asdict

from eventgraph.core.errors import StorageError
from eventgraph.log.locations import Address
from eventgraph.log.postgres import schema, sessions, writes
from eventgraph.log.postgres.changes import Changes
from eventgraph.log.postgres.housekeeping import PostgresHousekeeping
from eventgraph.log.postgres.listing import COPIED, SUMMARY, page_query
from eventgraph.log.postgres.readers import Readers
from eventgraph.log.postgres.schema import encoded, last_commit
from eventgraph.log.postgres.server import Server, TransientError
from eventgraph.log.postgres.sessions import Session
from eventgraph.log.postgres.writer import Writer
from eventgraph.log.store import (
    Append,
    Call,
    Commit,
    Editor,
    Head,
    Listing,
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
_ANCESTORS = """
WITH RECURSIVE line AS (
    SELECT id, name, parent, base, caller FROM threads WHERE id = %(parent)s AND id < %(fork)s
    UNION ALL SELECT t.id, t.name, t.parent, t.base, t.caller FROM threads t, line
    WHERE t.id = line.parent AND t.id < line.id
)
SELECT id, name, parent, base, 0, caller FROM line ORDER BY id DESC
"""
_COMMIT = "position, last, step, time_us, events, hash"
_COMMIT_AT = last_commit("%(thread)s", _COMMIT, "%(position)s")
_COMMITS = f"""
SELECT {_COMMIT} FROM commits WHERE thread = %(thread)s AND position BETWEEN %(first)s AND %(last)s
ORDER BY position LIMIT %(limit)s
"""
_HEADS = f"""
SELECT t.id, t.name, t.parent, t.base, t.deleted,
       coalesce(c.last, t.base), coalesce(c.time_us, 0), coalesce(c.hash, '')
FROM threads t LEFT JOIN LATERAL ({last_commit("t.id", "last, time_us, hash")}) c ON true
ORDER BY t.id
"""


class PostgresStore:
    """Writes on one connection, reads on a few others, and listens on one more."""

    def __init__(self, address: Address, *, readonly: bool) -> None:
        self._server, self._readonly = Server(address), readonly
        self._changes = Changes(self._server)
        self._writer = Writer(self._server, self._changes, readonly=readonly)
        self._readers = Readers(self._server)
        self._reader: Readers | Writer = self._readers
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
        return self._thread(writes.BY_NAME, name=encoded(name))

    def row(self, thread: int) -> ThreadRow | None:
        return self._thread("id = %(thread)s", thread=thread)

    def ancestors(self, fork: ThreadRow) -> Sequence[ThreadRow]:
        found = self._rows(_ANCESTORS, parent=fork.parent, fork=fork.id)
        return [_thread_row(*row) for row in found]

    def child(self, call: Call) -> ThreadRow | None:
        return self._thread("caller = %(caller)s AND call = %(position)s", **asdict(call))

    def heads(self) -> Sequence[Head]:
        return [Head(id, _text(name), *rest) for id, name, *rest in self._rows(_HEADS)]

    def deleted(self, after: int) -> Sequence[tuple[int, str]]:
        sql = "SELECT id, name FROM threads WHERE id > %(after)s AND deleted"
        return [(id, _text(name)) for id, name in self._rows(sql, after=after)]

    def read(self, thread: int, first: int, last: int, limit: int) -> list[Commit]:
        found = self._rows(_COMMITS, thread=thread, first=first, last=last, limit=limit)
        return [Commit(*row) for row in found]

    def commit_at(self, thread: int, position: int) -> Commit | None:
        found = self._rows(_COMMIT_AT, thread=thread, position=position)
        return Commit(*found[0]) if found else None

    def snapshot(self, thread: int, position: int, before_step: int) -> Snapshot | None:
        sql = """
            SELECT position, step, state, digest FROM snapshots
            WHERE thread = %(thread)s AND position <= %(position)s AND step < %(step)s
            ORDER BY position DESC LIMIT 1
        """
        found = self._rows(sql, thread=thread, position=position, step=before_step)
        return Snapshot(*found[0]) if found else None

    def topology(self, digest: str) -> bytes | None:
        sql = "SELECT topology FROM topologies WHERE digest = %(digest)s"
        return next((text for (text,) in self._rows(sql, digest=encoded(digest))), None)

    def page(self, query: Query, limit: int) -> Sequence[Listing]:
        found = self._reader.rows(*page_query(query, limit, list(self._repairs.values())))
        return [_listing(*row) for row in found]

    def count(self) -> int:
        return int(self._rows("SELECT count(*) FROM threads WHERE NOT deleted")[0][0])

    def unlisted(self) -> Sequence[str]:
        sql = """
            SELECT id, name FROM threads
            WHERE NOT deleted AND NOT EXISTS (SELECT FROM summaries WHERE thread = id)
        """
        return [_text(name) for id, name in self._rows(sql) if id not in self._repairs]

    def summary(self, thread: int) -> Summary | None:
        sql = f"SELECT {SUMMARY} FROM summaries s WHERE thread = %(thread)s"
        return next((_summary(*row) for row in self._rows(sql, thread=thread)), None)

    def summarise(self, thread: int, summary: Summary) -> None:
        if not self._readonly:
            with self._writer.transaction(announce=False) as session:
                writes.repair_summary(session.connection, thread, summary)
        elif (stored := self.summary(thread)) != summary and (
            stored is None or stored.position <= summary.position
        ):
            self._repairs[thread] = writes.summary_row(thread, summary)

    def delete(self, thread: int, expected: bytes | None) -> bool:
        with self._writer.transaction(alone=True) as session:
            return writes.delete_thread(session.connection, thread, expected)

    def offer(self, thread: int, token: str, body: bytes) -> None:
        sql = """
            INSERT INTO offered_answers (thread, token, body)
            SELECT id, %(token)s, %(body)s FROM threads WHERE id = %(thread)s AND NOT deleted
        """
        with self._writer.transaction(announce=False):  # So it cannot overlap a deletion.
            self._writer.rows(sql, {"thread": thread, "token": encoded(token), "body": body})

    def take_offers(self, thread: int) -> list[tuple[str, bytes]]:
        offers = "FROM offered_answers WHERE thread = %(thread)s"
        if not self._rows(f"SELECT 1 {offers} LIMIT 1", thread=thread):
            return []
        taken = self._writer.rows(f"DELETE {offers} RETURNING id, token, body", {"thread": thread})
        return [(_text(token), body) for _, token, body in sorted(taken)]

    def withdraw(self, thread: int, token: str) -> bool:
        sql = """
            DELETE FROM offered_answers WHERE thread = %(thread)s AND token = %(token)s RETURNING id
        """
        return bool(self._writer.rows(sql, {"thread": thread, "token": encoded(token)}))

    @contextmanager
    def edit(self) -> Iterator[Editor]:
        with self._writer.transaction(alone=True):
            editor = copy(self)
            editor._reader = self._writer
            yield editor

    def rewrite(self, thread: int, commit: Commit) -> None:
        sql = """
            UPDATE commits SET events = %(events)s, hash = %(hash)s
            WHERE thread = %(thread)s AND position = %(position)s
        """
        self._writer.rows(sql, asdict(commit) | {"thread": thread})

    def recache(self, thread: int, snapshots: Iterable[Snapshot]) -> None:
        self._writer.rows("DELETE FROM snapshots WHERE thread = %(thread)s", {"thread": thread})
        with self._writer.session() as session:
            for snapshot in snapshots:
                writes.add_snapshot(session.connection, thread, snapshot)

    def digests(self) -> Sequence[str]:
        return [_text(digest) for (digest,) in self._rows("SELECT digest FROM topologies")]

    def add_topology(self, digest: str, text: bytes) -> None:
        with self._writer.session() as session:
            writes.add_topology(session.connection, digest, text)

    def drop_topology(self, digest: str) -> None:
        sql = "DELETE FROM topologies WHERE digest = %(digest)s"
        self._writer.rows(sql, {"digest": encoded(digest)})

    def cut(self, thread: int, position: int) -> int:
        with self._writer.session() as session:
            return writes.cut(session.connection, thread, position)

    def drop_offers(self) -> None:
        self._writer.rows("DELETE FROM offered_answers")

    def take_up(self, thread: int) -> None:
        with self._writer.session() as session:
            writes.take_up(session.connection, thread)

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
        return bool(self._readers.rows(sessions.IS_ALIVE, sessions.keys(owner))[0][0])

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
        with self._writer.transaction() as session:
            outcomes = {index: self._add(session, append) for index, append in in_order}
        return [outcomes[index] for index in range(len(batch))]

    def _add(self, session: Session, append: Append) -> int | StorageError | None:
        if append.owner is None or session.gave(append.owner):
            return writes.add_commit(session.connection, append)
        return writes.already_stored(session.connection, append) or StorageError(
            f"This run has lost its connection to the log {self._server.label!r}, and with it its "
            "claim, so it can store nothing more. The thread reads as crashed: recover it."
        )

    def _rows(self, sql: str, **parameters: object) -> list[Any]:
        return self._reader.rows(sql, parameters)

    def _thread(self, condition: str, **parameters: object) -> ThreadRow | None:
        found = self._rows(f"{_THREAD} {condition}", **parameters)
        return next((_thread_row(*row) for row in found), None)


def _close(server: Server, changes: Changes, readers: Readers, writer: Writer) -> None:
    server.closed = True
    if not server.is_inherited:
        changes.close()
        readers.close()
        writer.close()


def _lock_order(append: Append) -> tuple[int, str]:
    return (0, append.thread.name) if isinstance(append.thread, NewThread) else (append.thread, "")


def _text(stored: bytes) -> str:
    return stored.decode(errors="replace")


def _thread_row(id: int, name: bytes, *rest: Any) -> ThreadRow:
    return ThreadRow(id, _text(name), *rest)


def _summary(
    position: int, time_us: int, status: bytes, graph: bytes, owner: bytes | None, *rest: Any
) -> Summary:
    return Summary(position, time_us, _text(status), _text(graph), _optional(owner), *rest)


def _listing(name: bytes, parent: bytes | None, *rest: Any) -> Listing:
    base, created_us, last, step, time_us, caller, copied, *summary = rest
    origin = _text(name), _optional(parent), base, created_us
    return Listing(*origin, _summary(*summary), last, step, time_us, _optional(caller), copied)


def _optional(stored: bytes | None) -> str | None:
    return None if stored is None else _text(stored)
