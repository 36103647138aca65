"""The items that memory holds now, and their terms, in a SQLite database in this process's RAM.

It is a cache of the memory's ledger, and the same for a log on any store. A copy of it is kept
beside a log file, with a checksum, so that a new process need not read the whole ledger.
"""

import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from hashlib import sha256
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import apsw
import msgspec

from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import to_json
from eventgraph.core.events import MemoryWritten
from eventgraph.log.memory.postings import TABLES, Postings, newest_first
from eventgraph.log.memory.words import clues, words_in
from eventgraph.log.views import to_time

_LAYOUT = f"eventgraph memory 2 {sys.byteorder}\n".encode()
"""Change it whenever the tables or the terms change, and older copies are passed over."""
_TABLES = """
CREATE TABLE items (
    version INTEGER PRIMARY KEY, namespace BLOB, key TEXT, thread TEXT, created_us INTEGER,
    updated_us INTEGER, size INTEGER, value BLOB
);
CREATE UNIQUE INDEX items_by_key ON items (namespace, key);
CREATE TABLE vectors (version INTEGER PRIMARY KEY, model TEXT, vector BLOB);
CREATE TABLE writes (token TEXT PRIMARY KEY, version INTEGER, digest BLOB) WITHOUT ROWID;
CREATE TABLE mark AS SELECT 0 AS position, x'' AS hash;
"""
_END = b"\xff"
"""Ends each label of a stored namespace. UTF-8 never has it."""
_GONE = "§"
"""Stands among the words, for the versions that were replaced or deleted."""
_SIZED_MAX = 100
"""Among so many hits that match alike, the shorter come first."""
_UNDER = "namespace >= ?1 AND namespace < ?2"
_FIELDS = "namespace, key, value, version, thread, created_us, updated_us"


class Current(NamedTuple):
    version: int = 0
    created_us: int = 0
    thread: str | None = None


class MemoryIndex:
    """For one OS thread at a time. An item is known by its version, which is its position."""

    def __init__(self, copy: Path | None = None) -> None:
        """Starts from the file `copy`, if that is whole."""
        self._database = apsw.Connection(":memory:")
        if data := copy and _read_copy(copy):
            self._database.deserialize("main", data)
        else:
            self._database.execute(_TABLES + TABLES)
        self._postings = Postings(self._database)
        self.position: int
        self.hash: bytes
        self.position, self.hash = self._database.execute("SELECT * FROM mark").get
        """Where the ledger has been read to, and the hash of that commit."""

    def save(self, copy: Path) -> None:
        """A file that a crash or a rival leaves in part fails its checksum."""
        self._postings.flush()
        self._database.execute("UPDATE mark SET position = ?, hash = ?", (self.position, self.hash))
        data = self._database.serialize("main") or b""
        with suppress(OSError):
            copy.unlink(missing_ok=True)
            with open(copy, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(_LAYOUT + crc32(data).to_bytes(4))
                file.write(data)

    def transaction(self) -> apsw.Connection:
        return self._database

    @contextmanager
    def supposing(self, writes: Sequence[tuple[int, MemoryWritten]]) -> Iterator[None]:
        """Have these writes too, each with its time, for as long as the block lasts."""
        real = self._postings
        real.flush()
        self._postings = Postings(self._database)
        try:
            self._database.execute("BEGIN")
            for version, (time_us, write) in enumerate(writes, self.position + 1):
                self.apply(version, time_us, write)
            yield
        finally:
            self._postings = real
            if self._database.in_transaction:
                self._database.execute("ROLLBACK")

    def apply(self, version: int, time_us: int, write: MemoryWritten) -> None:
        run, value = self._database.execute, to_json(write.value)
        if write.token:
            digest = digest_of(write) if write.key else None
            run("REPLACE INTO writes VALUES (?, ?, ?)", (write.token, version, digest))
        if old := self.find(write.namespace, write.key).version:
            for table in "items", "vectors":
                run(f"DELETE FROM {table} WHERE version = ?", (old,))
            self._postings.add(old, [_GONE])
        if write.deleted or not write.key:
            return
        text, namespace = text_of(write.key, plain(write.value)), tuple(write.namespace)
        place, times = (_joined(namespace), write.key), (write.created_us or time_us, time_us)
        row = version, *place, write.thread, *times, len(text), value
        run("INSERT INTO items VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        scopes = (_scope(namespace[:size]) for size in range(len(namespace) + 1))
        self._postings.add(version, words_in(text).union(scopes))
        if write.model:
            self.add_vector(version, write.model, plain(write.vector))

    def find(self, namespace: Sequence[str], key: str) -> Current:
        sql = "SELECT version, created_us, thread FROM items WHERE namespace = ? AND key = ?"
        return Current(*self._database.execute(sql, (_joined(namespace), key)).get or ())

    def write_under(self, token: str) -> tuple[int, bytes | None] | None:
        """The version that a write with this token made and, unless it is purged, its digest."""
        sql = "SELECT version, digest FROM writes WHERE token = ?"
        found: tuple[int, bytes | None] | None = self._database.execute(sql, (token,)).get
        return found

    def fields(self, version: int) -> dict[str, Any]:
        """The fields of the `MemoryItem` that has this version."""
        sql = f"SELECT {_FIELDS} FROM items WHERE version = ?"
        namespace, key, value, _, thread, *times = self._database.execute(sql, (version,)).get
        return {
            "namespace": list(_labels(namespace)),
            "key": key,
            "value": plain(msgspec.json.decode(value)),
            "version": version,
            "thread": thread,
            "created": to_time(times[0]),
            "updated": to_time(times[1]),
        }

    def value(self, version: int) -> Any:
        sql = "SELECT value FROM items WHERE version = ?"
        return plain(msgspec.json.decode(self._database.execute(sql, (version,)).get))

    def versions(self) -> set[int]:
        return {version for (version,) in self._database.execute("SELECT version FROM items")}

    def contents(self) -> list[Any]:
        return self._database.execute(f"SELECT {_FIELDS} FROM items ORDER BY version").fetchall()

    def namespaces(self, prefix: Sequence[str], depth: int | None) -> list[tuple[str, ...]]:
        sql = f"SELECT DISTINCT namespace FROM items WHERE {_UNDER}"
        rows = self._database.execute(sql, _bounds(prefix))
        return sorted({_labels(namespace)[:depth] for (namespace,) in rows})

    # Searching by words.

    def under(self, prefix: Sequence[str]) -> int:
        """The items there, as a set of `postings`."""
        return self._postings.having(_scope(tuple(prefix))) & ~self._postings.having(_GONE)

    def rank(self, among: int, text: str) -> Iterator[tuple[int, float]]:
        """Versions and scores, the best first."""
        for score, items in self._postings.rank(among, clues(text)):
            alike = newest_first(items)
            for version in chain(sorted(islice(alike, _SIZED_MAX), key=self._rough_size), alike):
                yield version, score

    def _rough_size(self, version: int) -> int:
        sql = "SELECT size / 32 FROM items WHERE version = ?"
        return int(self._database.execute(sql, (version,)).get)

    # Embeddings.

    def add_vector(self, version: int, model: str, vector: bytes) -> None:
        sql = "REPLACE INTO vectors SELECT version, ?, ? FROM items WHERE version = ?"
        self._database.execute(sql, (model, vector, version))

    def vectors(self, prefix: Sequence[str], model: str) -> list[Any]:
        """The version of each item under the prefix, and its vector by this model or None."""
        sql = f"""
            SELECT items.version, vector FROM items
            LEFT JOIN vectors ON vectors.version = items.version AND model = ?3 WHERE {_UNDER}
        """
        return self._database.execute(sql, (*_bounds(prefix), model)).fetchall()


def text_of(key: str, value: Any) -> str:
    """What is searched of an item: its key, and the names, texts and numbers in its value."""
    return "\n".join([key, *_texts(value)]).encode(errors="replace").decode()


def digest_of(write: MemoryWritten) -> bytes:
    return sha256(to_json([write.deleted, write.value])).digest()[:16]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, int) and value.bit_length() > 256:
        return  # Python refuses to spell out the longest.
    elif not isinstance(value, bytes | bool | None):
        yield str(value)


def _joined(namespace: Sequence[str]) -> bytes:
    return b"".join(label.encode() + _END for label in namespace)


def _labels(namespace: bytes) -> tuple[str, ...]:
    return tuple(label.decode() for label in namespace.split(_END)[:-1])


def _bounds(prefix: Sequence[str]) -> tuple[bytes, bytes]:
    return _joined(prefix), _joined(prefix) + _END


@lru_cache(maxsize=1024)
def _scope(prefix: tuple[str, ...]) -> str:
    """Stands among the words of each item under the prefix. No text has a word with a "§"."""
    return f"{sha256(_joined(prefix)).hexdigest()[:32]}§"


def _read_copy(path: Path) -> memoryview | None:
    if not path.is_file():
        return None
    with suppress(OSError, ValueError), path.open("rb") as file:  # An empty one cannot be mapped.
        whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        data = whole[len(_LAYOUT) + 4 :]
        if whole[: len(_LAYOUT) + 4] == _LAYOUT + crc32(data).to_bytes(4):
            return data
    return None
