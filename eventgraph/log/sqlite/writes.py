"""The statements that add commits and remove threads. Callers bring the transaction."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

import apsw
import msgspec
from msgspec.structs import astuple

from eventgraph.core.errors import StorageError
from eventgraph.log.sqlite.errors import too_large
from eventgraph.log.sqlite.schema import CACHES, POSITION_MAX, commit_id, has_caches, last_commit
from eventgraph.log.store import Append, NewThread, Snapshot, Summary

# The `summaries` table. A row has a checksum, and one that fails it is never believed.


# A text is read as bytes, since a damaged one need not be UTF-8. One that has turned into a blob
# would match no filter, so it is made to fail the checksum.
_TEXTS = ", ".join(
    f"iif(typeof(s.{name}) = 'blob', 0, CAST(s.{name} AS BLOB))"
    for name in ("status", "graph", "owner", "interrupts")
)
COLUMNS = f"s.thread, s.position, s.time_us, {_TEXTS}, s.due_us, s.checksum"
_PUT = """
INSERT OR REPLACE INTO summaries
SELECT ?1, ?2, ?3, CAST(?4 AS TEXT), CAST(?5 AS TEXT), CAST(?6 AS TEXT), CAST(?7 AS TEXT), ?8, ?9
"""
_REPAIR = f"""{_PUT}
WHERE ?2 = ({last_commit("?1", "last")}) AND NOT (SELECT deleted FROM threads WHERE id = ?1)
"""


def put(connection: apsw.Connection, thread: int, summary: Summary) -> None:
    connection.execute(_PUT, _to_row(thread, summary))


def repair(connection: apsw.Connection, thread: int, summary: Summary) -> None:
    """Unless the thread has moved on."""
    connection.execute(_REPAIR, _to_row(thread, summary))


def from_row(row: Sequence[Any]) -> Summary | None:
    """Of `COLUMNS`. None if it is damaged."""
    _, position, time_us, status, graph, owner, interrupts, due_us, checksum = row
    if checksum != _checksum(row[:-1]):
        return None
    try:
        texts = status.decode(), graph.decode(), owner and owner.decode()
        values = position, time_us, *texts, interrupts, due_us
        fields = dict(zip(Summary.__struct_fields__, values, strict=True))
        return msgspec.convert(fields, Summary, builtin_types=[bytes])
    except (AttributeError, UnicodeDecodeError, msgspec.ValidationError):
        return None  # A checksum is no signature.


def _to_row(thread: int, summary: Summary) -> tuple[Any, ...]:
    row = thread, *(each.encode() if isinstance(each, str) else each for each in astuple(summary))
    return *row, _checksum(row)


def _checksum(row: Sequence[Any]) -> int:
    return crc32(msgspec.msgpack.encode(row))


class Overlay:
    """Where a read-only connection keeps its repairs: temporary tables, which hide the file's."""

    def __init__(self) -> None:
        self._version: int | None = None

    def spread(self, connection: apsw.Connection) -> None:
        if not connection.table_exists("temp", "summaries"):
            self._version = connection.pragma("data_version")
            connection.execute(
                CACHES.format(schema="temp") + "DROP TABLE temp.snapshots;"
                "INSERT INTO temp.summaries SELECT * FROM main.summaries"
            )

    def lift_if_stale(self, connection: apsw.Connection) -> None:
        """Once the file has changed, its own summaries are the newer ones."""
        if not connection.table_exists("temp", "summaries"):
            return
        seen, self._version = self._version, connection.pragma("data_version")
        if seen != self._version and has_caches(connection):
            connection.execute("DROP TABLE temp.summaries; DROP TABLE IF EXISTS temp.snapshots")


# The statements that add commits and remove threads. Callers bring the transaction.


_ROW_OVERHEAD_BYTES = 1000
_LAST_HASH = last_commit("?1", "hash")
# The compare-and-swap, in one statement: after any other hash, the position is NULL and refused.
_INSERT_COMMIT = f"""
INSERT INTO commits (id, thread, position, last, step, time_us, events, hash)
VALUES ({commit_id("?1", "?2")}, ?1, iif(({_LAST_HASH}) IS ?8, ?2, NULL),
        ?3, ?4, ?5, CAST(?6 AS TEXT), ?7)
"""
_FORK_POINT = f"""
WITH RECURSIVE line (id, parent, base) AS (
    SELECT id, parent, base FROM threads WHERE id = ?1
    UNION SELECT t.id, t.parent, t.base FROM threads t, line
    WHERE t.id = line.parent AND line.base >= ?2
)
SELECT ({last_commit("line.id", "hash", "?2")}) FROM line WHERE base < ?2
"""
_FAMILY = """
WITH RECURSIVE family (id) AS (SELECT ?1 UNION SELECT t.id FROM threads t, family f
                               WHERE t.caller = f.id)
SELECT id FROM family
"""


def add_commit(connection: apsw.Connection, append: Append) -> int | StorageError | None:
    commit, target = append.commit, append.thread
    most = connection.limit(apsw.SQLITE_LIMIT_LENGTH) - _ROW_OVERHEAD_BYTES
    questions = append.summary.interrupts if append.summary else None
    if (size := max(len(commit.events), len(questions or b""))) > most:
        return too_large(size, most)  # Not raised: the rest of the batch is other threads'.
    try:
        if isinstance(target, NewThread):
            if target.parent is not None and _fork_point(connection, target) != append.expected:
                return None  # The parent was deleted or redacted since it was read.
            call = astuple(target.call) if target.call else (None, None)
            origin = target.name, target.parent, target.base, target.deleted, target.copied
            connection.execute(
                "INSERT INTO threads (name, parent, base, deleted, copied, caller, call,"
                " created_us) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (*origin, *call, commit.time_us),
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
        put(connection, thread, append.summary)
    if append.snapshot:
        add_snapshot(connection, thread, append.snapshot)
    for digest, text in append.topologies.items():
        add_topology(connection, digest, text)
    if append.takes_up:
        take_up(connection, thread)
    return thread


def take_up(connection: apsw.Connection, thread: int) -> None:
    connection.execute("UPDATE threads SET copied = NULL WHERE id = ?", (thread,))


def mark_as_backup(connection: apsw.Connection) -> None:
    connection.execute("UPDATE threads SET copied = 'backup' WHERE caller IS NULL AND NOT deleted")


def add_snapshot(connection: apsw.Connection, thread: int, snapshot: Snapshot) -> None:
    connection.execute(
        "INSERT OR REPLACE INTO snapshots (thread, position, step, state, digest)"
        " VALUES (?, ?, ?, CAST(? AS TEXT), ?)",
        (thread, *astuple(snapshot)),
    )


def add_topology(connection: apsw.Connection, digest: str, text: bytes) -> None:
    sql = """
        INSERT INTO topologies VALUES (?1, CAST(?2 AS TEXT))
        ON CONFLICT DO UPDATE SET topology = excluded.topology WHERE topology != excluded.topology
    """  # The update mends a damaged copy.
    connection.execute(sql, (digest, text))


def delete_thread(connection: apsw.Connection, thread: int, expected: bytes | None) -> bool:
    if connection.execute(_LAST_HASH, (thread,)).get != expected:
        return False
    connection.execute(f"UPDATE threads SET deleted = 1 WHERE id IN ({_FAMILY})", (thread,))
    for table in ("summaries", "offered_answers"):
        connection.execute(f"DELETE FROM {table} WHERE thread IN ({_FAMILY})", (thread,))
    _prune_all(connection, [thread])
    return True


def cut(connection: apsw.Connection, thread: int, position: int) -> int:
    sql = "SELECT max(base) FROM threads WHERE parent = ?"
    position = max(position, connection.execute(sql, (thread,)).get or 0)
    _prune_all(connection, _drop_after(connection, thread, position))
    return position


def _prune_all(connection: apsw.Connection, unneeded: list[int]) -> None:
    while unneeded:
        unneeded += _prune(connection, unneeded.pop())


def _fork_point(connection: apsw.Connection, fork: NewThread) -> object:
    """The hash of the commit that holds the last position which the fork inherits."""
    return connection.execute(_FORK_POINT, (fork.parent, fork.base)).get


def _is_live(connection: apsw.Connection, thread: int) -> bool:
    return bool(connection.execute("SELECT NOT deleted FROM threads WHERE id = ?", (thread,)).get)


def _already_stored(connection: apsw.Connection, append: Append) -> int | None:
    target, commit = append.thread, append.commit
    by_name = "(SELECT id FROM threads WHERE name = ? AND NOT deleted)"
    which, key = (by_name, target.name) if isinstance(target, NewThread) else ("?", target)
    sql = f"SELECT thread FROM commits WHERE id = {commit_id(which, '?')} AND hash = ?"
    thread: int | None = connection.execute(sql, (key, commit.position, commit.hash)).get
    return thread


def _prune(connection: apsw.Connection, thread: int) -> list[int]:
    """Remove what no fork needs of a deleted thread. Gives the threads that it has let go of.

    A child is kept for as long as the event that delegated to it is.
    """
    parent, is_loose, needed = connection.execute(
        "SELECT parent, deleted AND caller IS NULL,"
        " (SELECT max(base) FROM threads WHERE parent = ?1) FROM threads WHERE id = ?1",
        (thread,),
    ).get or (None, False, None)
    if not is_loose:
        return []
    children = _drop_after(connection, thread, needed or 0)
    if needed is not None:
        return children
    connection.execute("DELETE FROM threads WHERE id = ?", (thread,))
    return children if parent is None else [parent, *children]


def _drop_after(connection: apsw.Connection, thread: int, position: int) -> list[int]:
    """Gives the children that were begun after it, which now have no caller."""
    sql = "UPDATE threads SET caller = NULL WHERE caller = ? AND call > ? RETURNING id"
    children = [child for (child,) in connection.execute(sql, (thread, position))]
    unneeded = f"id > {commit_id('?1', '?2')} AND id <= {commit_id('?1', str(POSITION_MAX))}"
    for rows in (f"commits WHERE {unneeded}", "snapshots WHERE thread = ?1 AND position > ?2"):
        connection.execute(f"DELETE FROM {rows}", (thread, position))
    return children
