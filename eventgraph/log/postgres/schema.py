"""The tables of a log, in the schema `eventgraph`. They mirror those of a log file.

Text is stored as its UTF-8 bytes. So it may hold NUL, and it is the same, and sorts the same,
whatever the database's encoding and locale.
"""

from eventgraph.core.errors import CorruptLog
from eventgraph.log.postgres.server import Connection, rows

FORMAT_VERSION = 1

_CREATION_LOCK = int.from_bytes(b"EVGR")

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
        CREATE INDEX summaries_due ON summaries (time_us, due_us) WHERE due_us IS NOT NULL;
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

TABLES = ("threads", "commits", "topologies", *_CACHES)


def last_commit(thread: str, columns: str, position: str | None = None) -> str:
    """SQL that selects from the thread's last commit that starts at or before `position`."""
    bound = f"AND position <= {position}" if position else ""
    order = "ORDER BY position DESC LIMIT 1"
    return f"SELECT {columns} FROM commits WHERE thread = {thread} {bound} {order}"


def encoded(text: str | None) -> bytes | None:
    return None if text is None else text.encode(errors="surrogatepass")


def existing_tables(connection: Connection, label: str) -> set[str]:
    """None at all if there is no log yet. Raises for a schema that is not ours to open."""
    sql = """
        SELECT relname::text, relkind = 'r'
        FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = 'eventgraph'
    """
    if not (relations := rows(connection, sql)):
        return set()
    tables = {name for name, is_table in relations if is_table}
    if "log_format" not in tables:
        raise CorruptLog(
            f"The schema `eventgraph` of {label!r} is not an eventgraph log, and was left as it "
            "is. Name another database."
        )
    found = rows(connection, "SELECT version::text FROM eventgraph.log_format")
    if (version := ", ".join(str(text) for (text,) in found)) != str(FORMAT_VERSION):
        raise CorruptLog(
            f"The log {label!r} has format {version or 'unknown'}, and this eventgraph reads "
            f"format {FORMAT_VERSION}. It was left as it is. A newer eventgraph may open it."
        )
    return tables


def create_missing(connection: Connection, label: str) -> None:
    """Of several that open a new log at once, one creates it, and the others wait."""
    if existing_tables(connection, label) >= _CACHES.keys():
        return
    with connection.transaction():
        connection.execute(f"SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
        # IF NOT EXISTS would ask for a privilege that the owner of an empty schema may lack.
        if not rows(connection, "SELECT FROM pg_namespace WHERE nspname = 'eventgraph'"):
            connection.execute("CREATE SCHEMA eventgraph")
        if not (tables := existing_tables(connection, label)):
            connection.execute(_RECORD)
        for name, statements in _CACHES.items():
            if name not in tables:
                connection.execute(statements)
