"""The statements that add commits and remove threads. Callers bring the transaction.

Appends run side by side, and unique keys settle their races. All else runs alone.
"""

from typing import Any

from msgspec.structs import asdict

from eventgraph.log.postgres.schema import encoded, last_commit
from eventgraph.log.postgres.server import Connection, rows, value
from eventgraph.log.store import Append, NewThread, Snapshot, Summary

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
