"""The tables of a log file. docs/log-format.md explains them."""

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
RECORD = f"""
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
}
"""Each later table, index or `table.column`, with the SQL that adds it. New ones go last.

A writer adds those that a log lacks, and a new log gets them in the same way. A read-only log may
lack any of them. An entry never changes, since a table that differs from it counts as altered.
"""

RECORD_OBJECTS = "threads", "threads_by_name", "threads_by_call", "commits", "topologies"
CACHE_TABLES = "summaries", "snapshots"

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
CREATE INDEX IF NOT EXISTS {schema}.summaries_due ON summaries (time_us, due_us)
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
