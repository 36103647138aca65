"""The tables of a log file, how they are checked, and how an older file gains what it lacks.

docs/log-format.md explains the tables.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import cache, lru_cache

import apsw

from eventgraph.log.sqlite.errors import damaged, not_a_log
from eventgraph.log.store import FORMAT_VERSION, check_format, claimed_by_earlier_release

APPLICATION_ID = int.from_bytes(b"EVGR")

PAGE_BYTES = 1024
"""A commit rewrites whole pages, and a row that overflows a small page wastes little."""

POSITION_MAX = 2**32 - 1


def commit_id(thread: str, position: str) -> str:
    """SQL for a commit's key. With both parts in the rowid, a commit has no index to write."""
    return f"(({thread} << 32) + min({position}, {POSITION_MAX}))"


def last_commit(thread: str, columns: str, position: str = str(POSITION_MAX)) -> str:
    """SQL that selects from the thread's last commit that starts at or before `position`."""
    ids = f"({thread} << 32) AND {commit_id(thread, position)}"
    return f"SELECT {columns} FROM commits WHERE id BETWEEN {ids} ORDER BY id DESC LIMIT 1"


# As format 1 had it. What came later is in `ADDITIONS`.
_RECORD = f"""
PRAGMA application_id = {APPLICATION_ID};

CREATE TABLE threads (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    parent INTEGER REFERENCES threads,
    base INTEGER NOT NULL,
    created_us INTEGER NOT NULL,
    deleted INTEGER NOT NULL DEFAULT 0,
    caller INTEGER REFERENCES threads,
    call INTEGER
);
CREATE UNIQUE INDEX threads_by_name ON threads (name) WHERE NOT deleted;
CREATE INDEX threads_by_parent ON threads (parent) WHERE parent IS NOT NULL;
CREATE UNIQUE INDEX threads_by_call ON threads (caller, call) WHERE caller IS NOT NULL;

CREATE TABLE commits (
    id INTEGER PRIMARY KEY,  -- (thread << 32) + position
    thread INTEGER NOT NULL REFERENCES threads,
    position INTEGER NOT NULL,
    last INTEGER NOT NULL,
    step INTEGER NOT NULL,
    time_us INTEGER NOT NULL,
    hash BLOB NOT NULL,
    events TEXT NOT NULL
);

CREATE TABLE topologies (digest TEXT PRIMARY KEY, topology TEXT NOT NULL);

CREATE VIEW events AS
SELECT threads.name AS thread,
       commits.position + item.key AS position,
       strftime('%Y-%m-%dT%H:%M:%fZ', commits.time_us / 1e6, 'unixepoch') AS time,
       json_extract(item.value, '$.type') AS type,
       json_extract(item.value, '$.node') AS node,
       item.value AS event
FROM threads
JOIN commits ON commits.id BETWEEN threads.id << 32 AND (threads.id << 32) + {POSITION_MAX},
     json_each(commits.events) AS item
WHERE NOT threads.deleted;
"""

ADDITIONS = {
    "threads.copied": "ALTER TABLE threads ADD COLUMN copied TEXT",
    "offered_answers": """
        CREATE TABLE offered_answers (
            id INTEGER PRIMARY KEY,
            thread INTEGER NOT NULL,
            token TEXT NOT NULL,
            body BLOB NOT NULL
        )
    """,
    # It has a row while free space may hold what was written without `secure_delete`.
    "needs_vacuum": "CREATE TABLE needs_vacuum AS SELECT 1 AS flag FROM threads LIMIT 1",
    "threads.kind": """
        ALTER TABLE threads ADD COLUMN kind TEXT;
        UPDATE threads SET kind = 'ledger' WHERE substr(CAST(name AS BLOB), -1) = x'00'
    """,
    "large_values": """
        CREATE TABLE large_values (
            digest BLOB NOT NULL UNIQUE,
            base BLOB,
            deltas INTEGER NOT NULL,
            delta_bytes INTEGER NOT NULL,
            data BLOB NOT NULL
        );
        CREATE INDEX large_values_by_base ON large_values (base) WHERE base IS NOT NULL
    """,
    "holders": """
        CREATE TABLE holders (
            thread INTEGER NOT NULL,
            digest BLOB NOT NULL,
            position INTEGER NOT NULL,
            PRIMARY KEY (thread, digest)
        ) WITHOUT ROWID;
        CREATE INDEX holders_by_digest ON holders (digest)
    """,
    "threads_unlisted": "CREATE INDEX threads_unlisted ON threads (id) WHERE deleted",
    # A cache. If it was lost, the summaries that it follows from are made again, and so is it.
    "labels": """
        CREATE TABLE labels (
            thread INTEGER NOT NULL,
            label BLOB NOT NULL,
            time_us INTEGER NOT NULL,
            PRIMARY KEY (thread, label)
        ) WITHOUT ROWID;
        CREATE INDEX labels_by_time ON labels (label, time_us);
        DELETE FROM summaries WHERE instr(interrupts, '"metadata":')
    """,
}
"""Each later table, index or `table.column`, with the SQL that adds it. New ones go last.

A writer adds those that a log lacks, and a new log gets them in the same way. A read-only log may
lack any of them. An entry never changes, since a table that differs from it counts as altered.
"""

_RECORD_OBJECTS = "threads", "threads_by_name", "threads_by_call", "commits", "topologies"
_CACHE_TABLES = "summaries", "snapshots"

CACHES = """
CREATE TABLE IF NOT EXISTS {schema}.summaries (
    thread INTEGER PRIMARY KEY,
    position INTEGER NOT NULL,
    time_us INTEGER NOT NULL,
    status TEXT NOT NULL,
    graph TEXT NOT NULL,
    owner TEXT,
    interrupts TEXT,
    due_us INTEGER,
    checksum INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS {schema}.summaries_by_time ON summaries (time_us);
CREATE INDEX IF NOT EXISTS {schema}.summaries_unfinished ON summaries (time_us)
    WHERE status != 'completed';
DROP INDEX IF EXISTS {schema}.summaries_due;
CREATE INDEX IF NOT EXISTS {schema}.summaries_by_due ON summaries (due_us, time_us)
    WHERE due_us IS NOT NULL;

CREATE TABLE IF NOT EXISTS {schema}.snapshots (
    thread INTEGER NOT NULL,
    position INTEGER NOT NULL,
    step INTEGER NOT NULL,
    digest BLOB NOT NULL,
    state TEXT NOT NULL,
    UNIQUE (thread, position)
);
"""


# Whether a database is a log with the tables that we would have made, and migrating it.


_INSIGNIFICANT = re.compile(r"--.*|\s")
_HAS = """
SELECT 1 FROM sqlite_schema WHERE name = ?1 AND CASE WHEN ?2 = '' THEN 1
    WHEN type = 'table' THEN ?2 IN (SELECT name FROM pragma_table_info(?1, 'main')) END
"""
_CLAIMS = """
SELECT CAST(name AS TEXT), CAST(owner AS TEXT) FROM summaries JOIN threads ON id = thread
WHERE status != 'completed' AND owner IS NOT NULL
"""


def stored_format(connection: apsw.Connection, label: str) -> int | None:
    """The format's version, or None for an empty database. Raises if it is no log that we read."""
    application, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)"
        " FROM pragma_application_id, pragma_user_version"
    ).get
    if (application, version, tables) == (0, 0, 0):
        return None
    if application != APPLICATION_ID:
        raise not_a_log(label)
    return check_format(label, str(version))


def check_record(connection: apsw.Connection, label: str) -> None:
    """Raise if a table that is no cache was altered: its constraints are part of the format."""
    with connection:  # One transaction, since a writer may be migrating the log.
        added = _additions_in(connection)
        names = [*_RECORD_OBJECTS, *(name for name in added if "." not in name)]
        if altered := _altered(connection, names, added):
            raise damaged(label, f"{altered[0]!r} is missing or was altered")


def has_caches(connection: apsw.Connection) -> bool:
    return not _altered(connection, _CACHE_TABLES)


def is_complete(connection: apsw.Connection, label: str) -> bool:
    return (
        stored_format(connection, label) == FORMAT_VERSION
        and _additions_in(connection) == tuple(ADDITIONS)
        and has_caches(connection)
    )


def complete_schema(
    connection: apsw.Connection, label: str, is_alive: Callable[[str], bool] = lambda _: False
) -> None:
    """Give a log of any format, or an empty database, all that it lacks. Needs a transaction.

    `is_alive` says whether an owner still runs its thread. None does in a new copy.
    """
    if (version := stored_format(connection, label)) is None:
        connection.execute(_RECORD).fetchall()
    for name in _altered(connection, _CACHE_TABLES):
        kind = connection.execute("SELECT type FROM sqlite_schema WHERE name = ?", (name,)).get
        connection.execute(f"DROP {'VIEW' if kind == 'view' else 'TABLE'} IF EXISTS {name}")
    connection.execute(CACHES.format(schema="main")).fetchall()
    if version != FORMAT_VERSION:
        for thread, owner in list(connection.execute(_CLAIMS)):
            if is_alive(owner):
                raise claimed_by_earlier_release(label, thread)
        connection.pragma("user_version", FORMAT_VERSION)
    added = _additions_in(connection)
    for name, sql in ADDITIONS.items():
        if name not in added:
            connection.execute(sql).fetchall()


def _additions_in(connection: apsw.Connection) -> tuple[str, ...]:
    return tuple(
        name for name in ADDITIONS if connection.execute(_HAS, name.partition(".")[::2]).get
    )


def _altered(
    connection: apsw.Connection,
    names: Iterable[str],
    added: tuple[str, ...] = tuple(ADDITIONS),
) -> list[str]:
    found, ours = _definitions(connection), _our_definitions(added)
    return [name for name in names if found.get(name) != ours[name]]


def _definitions(connection: apsw.Connection) -> Mapping[str, str]:
    rows = connection.execute("SELECT name, CAST(sql AS TEXT) FROM sqlite_schema")
    return {name: _significant(sql) for name, sql in rows if sql}


@lru_cache(maxsize=64)
def _significant(sql: str) -> str:
    """Each opening of a log compares every definition several times."""
    return _INSIGNIFICANT.sub("", sql)


@cache
def _our_definitions(added: tuple[str, ...]) -> Mapping[str, str]:
    statements = [_RECORD, CACHES.format(schema="main")]
    with closing(apsw.Connection(":memory:")) as connection:
        for sql in (*statements, *(ADDITIONS[name] for name in added)):
            connection.execute(sql).fetchall()
        return _definitions(connection)
