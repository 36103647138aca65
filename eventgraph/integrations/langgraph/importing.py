"""Bringing over the threads of a `SqliteSaver` file, which is only read.

Each thread is written in one transaction. Before that commits, the thread is read back from the
log, and every checkpoint and write is compared with the file's. No class is imported for this.
"""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from eventgraph.core.codec.wire import Wire, to_json
from eventgraph.core.errors import EventgraphError, InvalidArgument, StorageError, ThreadExists
from eventgraph.integrations.langgraph.apps import App
from eventgraph.integrations.langgraph.checkpoints import SavedCheckpoint, SavedWrite
from eventgraph.integrations.langgraph.saver import check_compiled
from eventgraph.integrations.langgraph.threads import SavedThread
from eventgraph.integrations.langgraph.values import (
    Encoder,
    GuardedSerializer,
    encode,
    from_serialized,
    from_unpacked,
    unpack,
)
from eventgraph.log.access import upkeep_of
from eventgraph.log.log import Log
from eventgraph.log.reader import MALFORMED

_OBJECTS_KEPT_MAX = 50_000


@dataclass
class ImportedThreads:
    imported: list[str] = field(default_factory=list)
    present: list[str] = field(default_factory=list)
    """The threads that the log had already, with every checkpoint of the file."""
    refused: dict[str, str] = field(default_factory=dict)
    """Why each of the others was left out."""
    checkpoints: int = 0
    """How many were compared."""


def import_checkpoints(
    log: Log,
    file: str | os.PathLike[str],
    *,
    graph: Any = None,
    serde: SerializerProtocol | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> ImportedThreads:
    """Add each thread of the file to the log, whole or not at all. It can be run again.

    With the compiled `graph`, readers see edges and delta channels before a thread's next run.
    An encrypted file needs its `serde`, and stays encrypted.
    """
    app, report = None if graph is None else App(check_compiled(graph)), ImportedThreads()
    with _opened(Path(file)) as connection:
        source = _CheckpointFile(connection, serde or GuardedSerializer())
        names = source.threads()
        for done, name in enumerate(names, 1):
            try:
                _import_thread(log, source, name, app, report)
            except StorageError:
                raise
            except EventgraphError as error:
                report.refused[name] = str(error)
            if progress:
                progress(done, len(names))
    return report


def check_file(file: str | os.PathLike[str]) -> None:
    """Raise `InvalidArgument` unless it is a file of `SqliteSaver`."""
    with _opened(Path(file)) as connection:
        connection.execute("SELECT checkpoint_ns FROM checkpoints LIMIT 1")


def _import_thread(
    log: Log, source: "_CheckpointFile", name: str, app: App | None, report: ImportedThreads
) -> None:
    with upkeep_of(log).edit() as edit, _blaming_the_file():
        thread = SavedThread(edit.threads, name)
        if thread.exists:
            if not all(place in thread.checkpoints for place in source.places(name)):
                message = f"The log has another thread {name!r}. Delete it, or use another log."
                raise ThreadExists(message, thread=name)
            report.present.append(name)
            return
        digests = {}
        for saved, writes in source.read(name):
            digests[saved.namespace, saved.id] = _digest(saved, writes)
            thread.add(saved, writes, source.serde, app)
        stored = SavedThread(edit.threads, name).checkpoints
        for place, digest in digests.items():
            if _digest(stored[place], stored.writes(place)) != digest:
                raise InvalidArgument(f"Its checkpoint {place[1]} did not read back as it was.")
    report.imported.append(name)
    report.checkpoints += len(digests)


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    """Goes inside the log's transaction, which takes some of these errors for its own damage."""
    try:
        yield
    except EventgraphError:
        raise
    except (*MALFORMED, NotImplementedError, sqlite3.Error) as error:
        raise InvalidArgument(
            f"A checkpoint cannot be read ({error}). If the file is encrypted, pass its `serde` "
            "to `import_checkpoints`."
        ) from error


def _digest(saved: SavedCheckpoint, writes: list[SavedWrite]) -> bytes:
    return sha256(to_json([saved, writes])).digest()


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    """One consistent view. Without "immutable", even a reader leaves files beside a closed file."""
    try:
        real = path.resolve(strict=True)
        is_in_use, before = Path(f"{real}-wal").exists(), real.stat().st_mtime_ns
        uri = f"{real.as_uri()}?{'mode=ro' if is_in_use else 'immutable=1'}"
        with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as connection:
            connection.execute("BEGIN")
            yield connection
    except (OSError, sqlite3.Error) as error:
        raise InvalidArgument(f"{path} is no file of LangGraph's SqliteSaver: {error}.") from error
    if not is_in_use and real.stat().st_mtime_ns != before:
        raise InvalidArgument(f"{path} changed as it was read. Stop its app, and import it again.")


class _CheckpointFile:
    def __init__(self, connection: sqlite3.Connection, serde: SerializerProtocol) -> None:
        self._query, self.serde = connection.execute, serde
        columns = [row[1] for row in self._query("PRAGMA table_info(writes)")]
        self._path = "task_path" if "task_path" in columns else "''"
        self._object = lru_cache(_OBJECTS_KEPT_MAX)(from_unpacked)
        """Each checkpoint repeats the messages of the one before."""

    def threads(self) -> list[str]:
        return [name for (name,) in self._query("SELECT DISTINCT thread_id FROM checkpoints")]

    def places(self, thread: str) -> list[tuple[str, str]]:
        return self._query(
            "SELECT checkpoint_ns, checkpoint_id FROM checkpoints WHERE thread_id = ? "
            "ORDER BY checkpoint_id, checkpoint_ns",
            (thread,),
        ).fetchall()

    def read(self, thread: str) -> Iterator[tuple[SavedCheckpoint, list[SavedWrite]]]:
        """Oldest first."""
        where = "WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"
        encoder = Encoder()
        for place in self.places(thread):
            parent, format, data, metadata = self._query(
                f"SELECT parent_checkpoint_id, type, checkpoint, metadata FROM checkpoints {where}",
                (thread, *place),
            ).fetchone()
            head, values = self._checkpoint(format, data, encoder)
            fields = encode(self.serde, json.loads(metadata or "{}"))
            rows = self._query(
                f"SELECT {self._path}, task_id, idx, channel, type, value FROM writes {where}",
                (thread, *place),
            )
            writes = sorted(SavedWrite._make([*r[:4], from_serialized(*r[4:])]) for r in rows)
            yield SavedCheckpoint(*place, parent, head, fields, values), writes

    def _checkpoint(self, format: str, data: bytes, encoder: Encoder) -> tuple[Wire, Wire]:
        """Its head and its values."""
        if format == "msgpack":
            fields = unpack(data)
            values = {name: self._value(each) for name, each in fields["channel_values"].items()}
        else:
            fields = self.serde.loads_typed((format, data))
            given = fields["channel_values"].items()
            values = {name: encoder.encode(self.serde, each) for name, each in given}
            encoder.age()
        head = {key: each for key, each in fields.items() if key not in ("id", "channel_values")}
        stored = from_unpacked(head) if format == "msgpack" else encode(GuardedSerializer(), head)
        return stored, values

    def _value(self, value: Any) -> Wire:
        if type(value) is list and all(type(item) is tuple for item in value):
            return [self._object(item) for item in value]
        return from_unpacked(value)
