"""The store protocol on one PostgreSQL database."""

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

from msgspec.structs import asdict

from eventgraph.core.errors import StorageError
from eventgraph.log.locations import Address
from eventgraph.log.postgres import schema
from eventgraph.log.postgres.connections import IS_ALIVE, Changes, Readers, Session, Writer, keys
from eventgraph.log.postgres.schema import encoded, last_commit
from eventgraph.log.postgres.server import Connection, Server, TransientError, rows, value
from eventgraph.log.postgres.upkeep import PostgresHousekeeping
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
    added_column,
)

# The query behind a page of the thread list.


SUMMARY = "s.position, s.time_us, s.status, s.graph, s.owner, s.interrupts, s.due_us"
COPIED = added_column("threads", "t.id", "copied", "text")

_LISTING = f"""
SELECT t.name, p.name, t.base, t.created_us, c.last, c.step, c.time_us, k.name, {COPIED}, {SUMMARY}
FROM summaries s JOIN threads t ON t.id = s.thread LEFT JOIN threads p ON p.id = t.parent
LEFT JOIN threads k ON k.id = t.caller
CROSS JOIN LATERAL ({last_commit("t.id", "last, step, time_us")}) c
WHERE NOT t.deleted
"""
_FILTERS = {
    "status": "s.status = %(status)s",
    "graph": "s.graph = %(graph)s",
    "parent": """t.parent = (
        SELECT id FROM threads WHERE sha256(name) = sha256(%(parent)s) AND NOT deleted
    )""",
    "name_contains": "position(%(name_contains)s IN t.lower_name) > 0",
    "since_us": "s.time_us >= %(since_us)s",
    "before_us": "s.time_us < %(before_us)s",
    "due_by_us": f"s.due_us <= %(due_by_us)s AND {COPIED} IS NULL",
}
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
# It hides the table, as the latest of each thread's stored and repaired summaries.
_WITH_REPAIRS = f"""
WITH summaries AS (
    SELECT DISTINCT ON (thread) * FROM (
        SELECT *, false AS repaired FROM eventgraph.summaries UNION ALL SELECT *, true FROM unnest(
            {", ".join(f"%(all_{name})s::{kind}[]" for name, kind in _REPAIR_COLUMNS.items())}
        )
    ) AS either ORDER BY thread, position DESC, repaired DESC
)
"""


def page_query(
    query: Query, limit: int, repairs: Collection[Mapping[str, Any]]
) -> tuple[str, dict[str, Any]]:
    """The SQL and its parameters. `repairs` are rows of `summaries` that could not be stored."""
    values = {k: encoded(v) if isinstance(v, str) else v for k, v in asdict(query).items()}
    terms = [term for name, term in _FILTERS.items() if values[name] is not None]
    if query.name_contains:
        values["name_contains"] = bytes.lower(values["name_contains"] or b"")
    if query.with_interrupts:
        terms.append("s.interrupts IS NOT NULL AND t.caller IS NULL")
    if query.with_interrupts or query.status not in (None, "completed"):
        terms.append("s.status != 'completed'")  # Says that the partial index serves.
    beyond, order = (">", "ASC") if query.oldest_first else ("<", "DESC")
    if query.after:
        values["time"], values["name"] = query.after[0], encoded(query.after[1])
        terms.append(
            f"s.time_us {beyond}= %(time)s AND (s.time_us, t.name) {beyond} (%(time)s, %(name)s)"
        )
    sql = f"{' AND '.join([_LISTING, *terms])} ORDER BY s.time_us {order}, t.name {order}"
    if repairs:
        sql = _WITH_REPAIRS + sql
        values |= {f"all_{name}": [row[name] for row in repairs] for name in _REPAIR_COLUMNS}
    return f"{sql} LIMIT {limit:d}", values


# The statements that add commits and remove threads. Callers bring the transaction.
#
# Appends run side by side, and unique keys settle their races. All else runs alone.


BY_NAME = "sha256(name) = sha256(%(name)s) AND NOT deleted"

_LAST_HASH = last_commit("%(thread)s", "hash")
_IS_LIVE = "(SELECT NOT deleted FROM threads WHERE id = %(thread)s)"
_INSERT_THREAD = """
INSERT INTO threads (name, lower_name, parent, base, deleted, caller, call, created_us, copied)
VALUES (%(name)s, %(lower)s, %(parent)s, %(base)s, %(deleted)s, %(caller)s, %(call)s, %(time_us)s,
        %(copied)s)
ON CONFLICT DO NOTHING RETURNING id
"""
# The compare-and-swap. Of two that both see the expected hash, the key lets one through.
_INSERT_COMMIT = f"""
INSERT INTO commits (thread, position, last, step, time_us, events, hash)
SELECT %(thread)s, %(position)s, %(last)s, %(step)s, %(time_us)s, %(events)s, %(hash)s
WHERE ({_LAST_HASH}) IS NOT DISTINCT FROM %(expected)s AND (NOT %(listed)s OR {_IS_LIVE})
ON CONFLICT DO NOTHING RETURNING thread
"""
_INSERT_SUMMARY = """
INSERT INTO summaries AS old SELECT %(thread)s, %(position)s, %(time_us)s, %(status)s, %(graph)s,
                                    %(owner)s, %(interrupts)s, %(due_us)s
"""
_OR_REPLACE_SUMMARY = """
ON CONFLICT (thread) DO UPDATE SET (position, time_us, status, graph, owner, interrupts, due_us) =
    (%(position)s, %(time_us)s, %(status)s, %(graph)s, %(owner)s, %(interrupts)s, %(due_us)s)
"""
# `old` is the latest row. If this statement does not see it, an append has just written it.
_REPAIR_SUMMARY = f"""
{_INSERT_SUMMARY} WHERE %(position)s = ({last_commit("%(thread)s", "last")}) AND {_IS_LIVE}
{_OR_REPLACE_SUMMARY}
WHERE old.position = (SELECT position FROM summaries WHERE thread = %(thread)s)
"""
_FORK_POINT = f"""
WITH RECURSIVE line (id, parent, base) AS (
    SELECT id, parent, base FROM threads WHERE id = %(parent)s
    UNION SELECT t.id, t.parent, t.base FROM threads t, line
    WHERE t.id = line.parent AND line.base >= %(base)s
)
SELECT ({last_commit("line.id", "hash", "%(base)s")}) FROM line WHERE base < %(base)s
"""
_MARK_FAMILY_DELETED = """
WITH RECURSIVE family (id) AS (
    SELECT %(thread)s::bigint UNION SELECT t.id FROM threads t, family WHERE t.caller = family.id
), marked AS (UPDATE threads SET deleted = true WHERE id = ANY (ARRAY(TABLE family))
), offers AS (DELETE FROM offered_answers WHERE thread = ANY (ARRAY(TABLE family)))
DELETE FROM summaries WHERE thread = ANY (ARRAY(TABLE family))
"""


def add_commit(connection: Connection, append: Append) -> int | None:
    target = append.thread
    if isinstance(target, NewThread):
        thread, expected = _add_thread(connection, target, append), None
    else:
        thread, expected = target, append.expected
    guard = {"thread": thread, "expected": expected, "listed": append.summary is not None}
    if thread is None or not rows(connection, _INSERT_COMMIT, asdict(append.commit) | guard):
        return already_stored(connection, append)
    if append.summary:
        rows(connection, _INSERT_SUMMARY + _OR_REPLACE_SUMMARY, summary_row(thread, append.summary))
    if append.snapshot:
        add_snapshot(connection, thread, append.snapshot)
    for digest, text in append.topologies.items():
        add_topology(connection, digest, text)
    if append.takes_up:
        take_up(connection, thread)
    return thread


def take_up(connection: Connection, thread: int) -> None:
    rows(connection, "UPDATE threads SET copied = NULL WHERE id = %(thread)s", {"thread": thread})


def already_stored(connection: Connection, append: Append) -> int | None:
    target = append.thread
    parameters: dict[str, Any] = {"position": append.commit.position, "hash": append.commit.hash}
    if isinstance(target, NewThread):
        which, parameters["name"] = (
            f"(SELECT id FROM threads WHERE {BY_NAME})",
            encoded(target.name),
        )
    else:
        which, parameters["thread"] = "%(thread)s", target
    sql = f"""
        SELECT thread FROM commits
        WHERE thread = {which} AND position = %(position)s AND hash = %(hash)s
    """
    thread: int | None = value(connection, sql, parameters)
    return thread


def add_snapshot(connection: Connection, thread: int, snapshot: Snapshot) -> None:
    sql = """
        INSERT INTO snapshots VALUES (%(thread)s, %(position)s, %(step)s, %(state)s, %(digest)s)
        ON CONFLICT (thread, position)
        DO UPDATE SET step = excluded.step, state = excluded.state, digest = excluded.digest
    """
    rows(connection, sql, asdict(snapshot) | {"thread": thread})


def add_topology(connection: Connection, digest: str, text: bytes) -> None:
    sql = "INSERT INTO topologies VALUES (%(digest)s, %(text)s) ON CONFLICT DO NOTHING"
    rows(connection, sql, {"digest": encoded(digest), "text": text})


def summary_row(thread: int, summary: Summary) -> dict[str, Any]:
    texts = {name: encoded(getattr(summary, name)) for name in ("status", "graph", "owner")}
    return {"thread": thread, **asdict(summary), **texts}


def repair_summary(connection: Connection, thread: int, summary: Summary) -> None:
    rows(connection, _REPAIR_SUMMARY, summary_row(thread, summary))


def delete_thread(connection: Connection, thread: int, expected: bytes | None) -> bool:
    if value(connection, _LAST_HASH, {"thread": thread}) != expected:
        return False
    rows(connection, _MARK_FAMILY_DELETED, {"thread": thread})
    _prune_all(connection, [thread])
    return True


def cut(connection: Connection, thread: int, position: int) -> int:
    sql = "SELECT max(base) FROM threads WHERE parent = %(thread)s"
    position = max(position, value(connection, sql, {"thread": thread}) or 0)
    _prune_all(connection, _drop_after(connection, thread, position))
    return position


def _prune_all(connection: Connection, unneeded: list[int]) -> None:
    while unneeded:
        unneeded += _prune(connection, unneeded.pop())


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


def _prune(connection: Connection, thread: int) -> list[int]:
    """Remove what no fork needs of a deleted thread. Gives the threads that it has let go of.

    A child is kept for as long as the event that delegated to it is.
    """
    sql = """
        SELECT parent, (SELECT max(base) FROM threads WHERE parent = %(thread)s) FROM threads
        WHERE id = %(thread)s AND deleted AND caller IS NULL
    """
    if not (loose := rows(connection, sql, {"thread": thread})):
        return []
    [(parent, needed)] = loose
    children = _drop_after(connection, thread, needed or 0)
    if needed is not None:
        return children
    rows(connection, "DELETE FROM threads WHERE id = %(thread)s", {"thread": thread})
    return children if parent is None else [parent, *children]


def _drop_after(connection: Connection, thread: int, position: int) -> list[int]:
    """Gives the children that were begun after it, which now have no caller."""
    sql = """
        WITH commits AS (DELETE FROM commits WHERE thread = %(thread)s AND position > %(kept)s),
             snapshots AS (DELETE FROM snapshots WHERE thread = %(thread)s AND position > %(kept)s)
        UPDATE threads SET caller = NULL WHERE caller = %(thread)s AND call > %(kept)s RETURNING id
    """
    return [id for (id,) in rows(connection, sql, {"thread": thread, "kept": position})]


# The store protocol on one PostgreSQL database.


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
        return self._thread(BY_NAME, name=encoded(name))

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
                repair_summary(session.connection, thread, summary)
        elif (stored := self.summary(thread)) != summary and (
            stored is None or stored.position <= summary.position
        ):
            self._repairs[thread] = summary_row(thread, summary)

    def delete(self, thread: int, expected: bytes | None) -> bool:
        with self._writer.transaction(alone=True) as session:
            return delete_thread(session.connection, thread, expected)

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
                add_snapshot(session.connection, thread, snapshot)

    def digests(self) -> Sequence[str]:
        return [_text(digest) for (digest,) in self._rows("SELECT digest FROM topologies")]

    def add_topology(self, digest: str, text: bytes) -> None:
        with self._writer.session() as session:
            add_topology(session.connection, digest, text)

    def drop_topology(self, digest: str) -> None:
        sql = "DELETE FROM topologies WHERE digest = %(digest)s"
        self._writer.rows(sql, {"digest": encoded(digest)})

    def cut(self, thread: int, position: int) -> int:
        with self._writer.session() as session:
            return cut(session.connection, thread, position)

    def drop_offers(self) -> None:
        self._writer.rows("DELETE FROM offered_answers")

    def take_up(self, thread: int) -> None:
        with self._writer.session() as session:
            take_up(session.connection, thread)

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
        return bool(self._readers.rows(IS_ALIVE, keys(owner))[0][0])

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
            return add_commit(session.connection, append)
        return already_stored(session.connection, append) or StorageError(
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
