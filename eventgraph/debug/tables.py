"""Threads as flat tables in a database of their own, for Datasette and plain SQL."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import datetime
from typing import Any, TypeAlias

from eventgraph.core.codec.untyped import SHOWN
from eventgraph.core.codec.wire import to_json
from eventgraph.core.errors import StorageError
from eventgraph.debug.files import FilePath, Meter, OnProgress, new_file, read_each
from eventgraph.debug.searching import SEPARATOR, text_of
from eventgraph.debug.steps import with_step_numbers
from eventgraph.engine.outcomes import storable
from eventgraph.log.access import read_thread
from eventgraph.log.log import Log
from eventgraph.log.views import ThreadInfo
from eventgraph.models.durable import model_calls

_Rows: TypeAlias = Iterator[tuple[object, ...]]

_SETTINGS = "PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF; PRAGMA secure_delete = ON"

# The types are declared, since guessing would turn "007" into 7. Rows have their fields in order.
_PLACE = {"thread": str, "position": int, "step": int}
_COLUMNS: dict[str, dict[str, Any]] = {
    "threads": {"thread": str, "status": str, "graph": str, "step": int}
    | {"created": str, "updated": str, "forked_from": str},
    "channels": {"thread": str, "channel": str, "version": int, "value": str},
    "events": _PLACE
    | {"time": str, "type": str, "node": str, "channel": str, "text": str, "event": str},
    "model_calls": _PLACE
    | {"node": str, "model": str, "input_tokens": int, "output_tokens": int}
    | {"stop_reason": str, "reply": str, "error": str},
}


def export_sqlite(
    log: Log,
    path: FilePath,
    threads: str | Iterable[str] | None = None,
    *,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> list[ThreadInfo]:
    """Write those threads, or all, to a new database with full-text search. Returns them.

    The file appears whole or not at all. It is not a log: nothing reads it back.
    """
    from sqlite_utils import Database  # Slow to import.

    # The standard sqlite3 module would cost the log its locks, so it only ever sees the draft.
    with new_file(log, path, overwrite=overwrite) as draft, closing(Database(draft)) as database:
        try:
            database.executescript(_SETTINGS)
            for name, columns in _COLUMNS.items():
                table = database.table(name)
                if name == "threads":
                    table.create(columns, pk="thread")
                else:
                    table.create(columns, foreign_keys=[("thread", "threads", "thread")])
            database.table("events").create_index(["thread", "position"], unique=True)
            written = _fill(database.conn, log, threads, progress)
            database.table("events").enable_fts(["text"])
        except sqlite3.Error as error:
            raise StorageError(f"{str(path)!r} cannot be written: {error}.") from error
    return written


def _fill(
    connection: sqlite3.Connection,
    log: Log,
    threads: str | Iterable[str] | None,
    progress: OnProgress | None,
) -> list[ThreadInfo]:
    """A thread that upkeep changes while it is read leaves none of its old rows."""
    names = threads if threads is None or isinstance(threads, str) else list(threads)
    lengths = read_each(log, names, lambda info: read_thread(log, info.thread).length())
    meter = Meter(sum(length for _, length in lengths), progress)

    def insert(info: ThreadInfo) -> None:
        rows = {
            "threads": _threads(info),
            "channels": _channels(log, info),
            "events": _events(log, info, meter),
            "model_calls": _model_calls(log, info),
        }
        with connection:
            connection.execute("BEGIN")
            for name, columns in _COLUMNS.items():
                marks = ", ".join("?" * len(columns))
                connection.executemany(f"INSERT INTO {name} VALUES ({marks})", rows[name])

    return [info for info, _ in read_each(log, names, insert)]


def _threads(info: ThreadInfo) -> _Rows:
    times = _time(info.created), _time(info.updated)
    yield info.thread, info.status.value, info.graph, info.step, *times, info.forked_from


def _channels(log: Log, info: ThreadInfo) -> _Rows:
    state = log.state(info.thread)
    for name, value in state.values.items():
        yield info.thread, name, state.versions[name], to_json(SHOWN.encode(value)).decode()


def _events(log: Log, info: ThreadInfo, meter: Meter) -> _Rows:
    for entry in meter.over(
        with_step_numbers(read_thread(log, info.thread), log.scan(info.thread))
    ):
        event = entry.event
        place = info.thread, entry.position, entry.step, _time(entry.time)
        names = event.type, getattr(event, "node", None), getattr(event, "channel", None)
        text = _for_sqlite(text_of(event).replace(SEPARATOR, "\n"))
        yield *place, *names, text, to_json(event).decode()


def _model_calls(log: Log, info: ThreadInfo) -> _Rows:
    for call in model_calls(log, info.thread):
        place = info.thread, call.position, call.step, call.node
        if reply := call.reply:
            tokens = reply.usage.input_tokens, reply.usage.output_tokens
            text = _for_sqlite(reply.message.content)
            yield *place, reply.model, *tokens, reply.stop_reason, text, None
        else:
            error = call.error and str(call.error)
            yield *place, call.request.model, None, None, None, None, error


def _time(time: datetime) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _for_sqlite(text: str) -> str:
    """SQLite refuses a lone surrogate, and its functions stop at a NUL."""
    return storable(text).replace("\0", "\\x00")
