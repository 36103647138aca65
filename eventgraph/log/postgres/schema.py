"""The tables of a log, in the schema `eventgraph`. They mirror those of a log file.

Text is stored as its UTF-8 bytes. So it may hold NUL, and it is the same, and sorts the same,
whatever the database's encoding and locale.
"""

from eventgraph.core.errors import CorruptLog
from eventgraph.log.postgres.connections import IS_ALIVE, lock_keys
from eventgraph.log.postgres.server import LOCK_OUT_FORMAT_1, Connection, rows, value
from eventgraph.log.store import FORMAT_VERSION, check_format, claimed_by_earlier_release

_CREATION_LOCK = int.from_bytes(b"EVGR")

# As format 1 had it. What came later is in `_ADDITIONS`.
_RECORD = rf"""
CREATE TABLE log_format AS SELECT {FORMAT_VERSION} AS version;

CREATE TABLE threads (
    id bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    name bytea NOT NULL,
    lower_name bytea NOT NULL,
    parent bigint,
    base bigint NOT NULL,
    created_us bigint NOT NULL,
    deleted boolean NOT NULL,
    caller bigint,
    call bigint
);
-- By digest, since a name may be longer than an index entry.
CREATE UNIQUE INDEX threads_by_name ON threads (sha256(name)) WHERE NOT deleted;
CREATE INDEX threads_by_parent ON threads (parent) WHERE parent IS NOT NULL;
CREATE UNIQUE INDEX threads_by_call ON threads (caller, call) WHERE caller IS NOT NULL;

CREATE TABLE commits (
    thread bigint,
    position bigint,
    last bigint NOT NULL,
    step bigint NOT NULL,
    time_us bigint NOT NULL,
    hash bytea NOT NULL,
    events bytea NOT NULL,
    PRIMARY KEY (thread, position)
);

CREATE TABLE topologies (digest bytea PRIMARY KEY, topology bytea NOT NULL);

-- The planner's samples would keep copies of what is redacted.
ALTER TABLE commits ALTER events SET STATISTICS 0;
ALTER TABLE topologies ALTER topology SET STATISTICS 0;

CREATE VIEW events AS
SELECT convert_from(threads.name, 'UTF8') AS thread,
       commits.position + item.number - 1 AS position,
       to_timestamp(commits.time_us / 1e6) AS time,
       item.event ->> 'type' AS type,
       item.event ->> 'node' AS node,
       item.event
FROM threads JOIN commits ON commits.thread = threads.id,
     json_array_elements(  -- PostgreSQL's JSON operators refuse NUL.
         regexp_replace(convert_from(commits.events, 'UTF8'),
                        '(?<!\\)((?:\\\\)*)\\u0000', '\1\\ufffd', 'g')::json
     ) WITH ORDINALITY AS item (event, number)
WHERE NOT threads.deleted;
"""

_CACHES = {
    "summaries": """
        CREATE TABLE summaries (
            thread bigint PRIMARY KEY,
            position bigint NOT NULL,
            time_us bigint NOT NULL,
            status bytea NOT NULL,
            graph bytea NOT NULL,
            owner bytea,
            interrupts bytea,
            due_us bigint
        );
        CREATE INDEX summaries_by_time ON summaries (time_us);
        CREATE INDEX summaries_unfinished ON summaries (time_us) WHERE status != 'completed';
        ALTER TABLE summaries ALTER interrupts SET STATISTICS 0, ALTER graph SET STATISTICS 0;
    """,
    "snapshots": """
        CREATE TABLE snapshots (
            thread bigint,
            position bigint,
            step bigint NOT NULL,
            state bytea NOT NULL,
            digest bytea NOT NULL,
            PRIMARY KEY (thread, position)
        );
        ALTER TABLE snapshots ALTER state SET STATISTICS 0;
    """,
}

_ADDITIONS = {
    "threads.copied": "ALTER TABLE threads ADD COLUMN copied text",
    "offered_answers": """
        CREATE UNLOGGED TABLE offered_answers (
            id bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
            thread bigint NOT NULL,
            token bytea NOT NULL,
            body bytea NOT NULL
        );
        ALTER TABLE offered_answers ALTER body SET STATISTICS 0;
    """,
    "threads.kind": """
        ALTER TABLE threads ADD COLUMN kind text;
        UPDATE threads SET kind = 'ledger' WHERE position(decode('00', 'hex') IN name) > 0;
    """,
    "large_values": """
        CREATE TABLE large_values (
            digest bytea PRIMARY KEY,
            base bytea,
            deltas bigint NOT NULL,
            delta_bytes bigint NOT NULL,
            data bytea NOT NULL
        );
        CREATE INDEX large_values_by_base ON large_values (base) WHERE base IS NOT NULL;
        ALTER TABLE large_values ALTER data SET STATISTICS 0;
    """,
    "holders": """
        CREATE TABLE holders (
            thread bigint,
            digest bytea,
            position bigint NOT NULL,
            PRIMARY KEY (thread, digest)
        );
        CREATE INDEX holders_by_digest ON holders (digest);
    """,
    "threads_unlisted": "CREATE INDEX threads_unlisted ON threads (id) WHERE deleted",
    "summaries_by_due": """
        DROP INDEX IF EXISTS summaries_due;
        CREATE INDEX summaries_by_due ON summaries (due_us, time_us) WHERE due_us IS NOT NULL;
    """,
    # A cache. If it was lost, the summaries that it follows from are made again, and so is it.
    "labels": """
        CREATE TABLE labels (
            thread bigint,
            label bytea,
            time_us bigint NOT NULL,
            PRIMARY KEY (thread, label)
        );
        CREATE INDEX labels_by_time ON labels (label, time_us);
        DELETE FROM summaries WHERE position('"metadata"'::bytea IN interrupts) > 0
    """,
}
"""Each later table, index or `table.column`, with the SQL that adds it. New ones go last.

A writer adds those that a log lacks, and a new log gets them in the same way. A read-only log may
lack any of them.
"""

TABLES = ("threads", "commits", "topologies", *_CACHES)
"""The tables that every format has."""


def last_commit(thread: str, columns: str, position: str | None = None) -> str:
    """SQL that selects from the thread's last commit that starts at or before `position`."""
    bound = f"AND position <= {position}" if position else ""
    order = "ORDER BY position DESC LIMIT 1"
    return f"SELECT {columns} FROM commits WHERE thread = {thread} {bound} {order}"


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def stored_layout(connection: Connection, label: str) -> tuple[int | None, set[str]]:
    """The format, or None if there is no log yet, and each table, index and `table.column`.

    Raises for a schema that is not ours to open.
    """
    sql = """
        SELECT relname::text, relkind IN ('r', 'i'),
               ARRAY(SELECT relname || '.' || attname FROM pg_attribute WHERE attrelid = c.oid)
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = 'eventgraph'
    """
    if not (relations := rows(connection, sql)):
        return None, set()
    parts = {part for name, counts, columns in relations if counts for part in (name, *columns)}
    if "log_format" not in parts:
        raise CorruptLog(
            f"The schema `eventgraph` of {label!r} is not an eventgraph log, and was left as it "
            "is. Name another database."
        )
    found = rows(connection, "SELECT version::text FROM eventgraph.log_format")
    return check_format(label, ", ".join(str(text) for (text,) in found)), parts


def complete(connection: Connection, label: str) -> None:
    """Create or migrate the log. Of several that try at once, one does, and the others wait."""
    wanted = _CACHES | _ADDITIONS
    version, parts = stored_layout(connection, label)
    if version == FORMAT_VERSION and parts >= wanted.keys():
        return
    with connection.transaction():
        connection.execute(f"SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
        # IF NOT EXISTS would ask for a privilege that the owner of an empty schema may lack.
        if not rows(connection, "SELECT FROM pg_namespace WHERE nspname = 'eventgraph'"):
            connection.execute("CREATE SCHEMA eventgraph")
        version, parts = stored_layout(connection, label)
        if version is None:
            connection.execute(_RECORD)
        # Writers take this lock first, so none claims a thread or deadlocks with what follows.
        connection.execute("LOCK commits IN EXCLUSIVE MODE")
        if version != FORMAT_VERSION and "summaries" in parts:
            _check_is_unclaimed(connection, label)
        for name, statements in wanted.items():
            if name not in parts:
                connection.execute(statements)
        if version not in (None, FORMAT_VERSION):
            connection.execute(LOCK_OUT_FORMAT_1)
        connection.execute(f"UPDATE log_format SET version = {FORMAT_VERSION}")


def _check_is_unclaimed(connection: Connection, label: str) -> None:
    sql = """
        SELECT name, owner FROM summaries JOIN threads ON id = thread
        WHERE status != 'completed' AND owner IS NOT NULL
    """
    for name, owner in rows(connection, sql):
        if value(connection, IS_ALIVE, lock_keys(owner.decode(errors="replace"))):
            raise claimed_by_earlier_release(label, name.decode(errors="replace"))
