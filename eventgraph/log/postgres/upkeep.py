"""The care of a log's tables. The files behind them are the server's, and out of reach."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from psycopg.errors import LockNotAvailable

from eventgraph.core.errors import StorageError
from eventgraph.log.large import VALUE_FINDINGS
from eventgraph.log.postgres.connections import ReadPool, Writer
from eventgraph.log.postgres.schema import TABLES
from eventgraph.log.postgres.server import LOCK_TIMEOUT_S, Connection, rows
from eventgraph.log.sql import KIND
from eventgraph.log.sqlite.connections import Database, open_writer, transaction
from eventgraph.log.sqlite.schema import commit_id
from eventgraph.log.sqlite.store import put_summary
from eventgraph.log.sqlite.upkeep import leave_wal_mode, mark_as_backup
from eventgraph.log.store import Summary, TextIndex, ThreadCache

READERS_WAIT_S = 5
"""How long `compact` waits for a table. Everyone else queues behind it meanwhile."""

_VALUE_TABLES = "large_values", "holders"
_WRITERS_TABLES = ", ".join([*TABLES, *_VALUE_TABLES, "labels", "offered_answers"])
_ROWS_AT_ONCE = 200
# What no hash covers: each finding, and a query for the threads that have it.
_FINDINGS = {
    "has commits, but no row": """
        SELECT DISTINCT thread FROM commits WHERE NOT EXISTS (SELECT FROM threads WHERE id = thread)
    """,
    "is not as old as its first commit": """
        SELECT id FROM threads JOIN commits ON thread = id AND position = base + 1
        WHERE created_us != time_us
    """,
    "is marked as deleted, but is listed": """
        SELECT id FROM threads JOIN summaries ON thread = id WHERE deleted
    """,
}
_FILE_COLUMNS = {
    "threads": "id name parent base created_us deleted caller call kind",
    "commits": "thread position last step time_us hash events",
    "topologies": "digest topology",
    "summaries": "thread position time_us status graph owner interrupts due_us",
    "snapshots": "thread position step digest state",
    "large_values": "digest base deltas delta_bytes data",
    "holders": "thread digest position",
}
_FILE_TEXTS = {
    *("threads.name", "commits.events", "topologies.digest", "topologies.topology"),
    *("summaries.status", "summaries.graph", "summaries.owner", "summaries.interrupts"),
    "snapshots.state",
}


class PostgresHousekeeping:
    def __init__(self, readers: ReadPool, writer: Writer) -> None:
        self._readers, self._writer = readers, writer

    def owns(self, path: Path) -> bool:
        return False

    def size(self) -> int:
        sizes = " + ".join(f"pg_total_relation_size('{table}')" for table in self._tables())
        return int(self._readers.rows(f"SELECT {sizes}")[0][0])

    def check(self) -> Sequence[str]:
        """The server's pages are not checked: that is for `pg_amcheck`."""
        return [
            f"thread {id} {finding}"
            for finding, sql in _FINDINGS.items()
            for (id,) in self._readers.rows(f"{sql} ORDER BY 1 LIMIT 10")
        ] + [
            finding
            for finding, sql in VALUE_FINDINGS.items()
            if "holders" in self._tables() and self._readers.rows(sql)
        ]

    def backup(self, path: Path) -> None:
        """The copy is a log file, of one moment."""
        tables = self._tables()  # It also gets past the connections that a restart has ended.
        with (
            closing(open_writer(path, str(path), "normal")) as file,
            self._readers.connection() as source,
            source.transaction(),
        ):
            source.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            source.execute(f"LOCK {', '.join(tables)} IN ACCESS SHARE MODE")
            with file as connection, transaction(connection):
                for table in tables:
                    _copy(source, file, table)
                mark_as_backup(connection)
        leave_wal_mode(path)

    def erase(self) -> bool:
        """Frees deleted rows' space, and makes nobody wait. Their bytes may stay in the files."""
        with self._readers.connection() as connection:
            connection.execute(f"VACUUM (SKIP_LOCKED) {_WRITERS_TABLES}")
        return False

    def compact(self) -> bool:
        """Rewrites the tables. Never True: the server's WAL and replicas keep the old bytes."""
        with self._writer.session() as session:
            connection = session.connection
            try:
                rows(connection, f"SET lock_timeout = '{READERS_WAIT_S}s'")
                connection.execute(f"VACUUM (FULL, ANALYZE) {_WRITERS_TABLES}")
            except LockNotAvailable:
                pass  # The server's own vacuum will free the space for reuse.
            finally:
                rows(connection, f"SET lock_timeout = '{LOCK_TIMEOUT_S}s'")
        return False

    def open_index(self) -> TextIndex:
        raise StorageError("A log on PostgreSQL has no search index.")

    def open_cache(self) -> ThreadCache:
        raise StorageError("A log on PostgreSQL has no place for a cache of findings.")

    def memory_cache(self) -> None:
        return None

    def drop_index(self) -> None:
        pass

    def _tables(self) -> Sequence[str]:
        """A log of format 1 that is open read-only has no large values."""
        [(has_values,)] = self._readers.rows("SELECT to_regclass('holders') IS NOT NULL")
        return (*TABLES, *_VALUE_TABLES) if has_values else TABLES


def _copy(source: Connection, file: Database, table: str) -> None:
    names = _FILE_COLUMNS[table].split()
    values = {
        name: f"CAST(?{number} AS TEXT)" if f"{table}.{name}" in _FILE_TEXTS else f"?{number}"
        for number, name in enumerate(names, 1)
    }
    if table == "commits":
        values["id"] = commit_id(values["thread"], values["position"])
    insert = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({', '.join(values.values())})"
    with source.cursor("backup", binary=True) as cursor, file as connection:
        cursor.itersize = 1 if table == "large_values" else _ROWS_AT_ONCE
        selected = ", ".join(KIND if name == "kind" else name for name in names)
        cursor.execute(f"SELECT {selected} FROM {table} t ORDER BY 1, 2")
        if table == "summaries":  # A file keeps a checksum with each.
            for thread, position, time_us, status, graph, owner, *rest in cursor:
                texts = status.decode(), graph.decode(), owner and owner.decode()
                put_summary(connection, thread, Summary(position, time_us, *texts, *rest))
        else:
            connection.executemany(insert, cursor)
