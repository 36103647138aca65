"""The `summaries` table. A row has a checksum, and one that fails it is never believed."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

import apsw
import msgspec
from msgspec.structs import astuple

from eventgraph.log.sqlite import layout, schema
from eventgraph.log.sqlite.schema import last_commit
from eventgraph.log.store import Summary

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
                schema.CACHES.format(schema="temp") + "DROP TABLE temp.snapshots;"
                "INSERT INTO temp.summaries SELECT * FROM main.summaries"
            )

    def lift_if_stale(self, connection: apsw.Connection) -> None:
        """Once the file has changed, its own summaries are the newer ones."""
        if not connection.table_exists("temp", "summaries"):
            return
        seen, self._version = self._version, connection.pragma("data_version")
        if seen != self._version and layout.has_caches(connection):
            connection.execute("DROP TABLE temp.summaries; DROP TABLE IF EXISTS temp.snapshots")
