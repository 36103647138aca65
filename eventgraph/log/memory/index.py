"""The items that memory holds now, and their terms, in a SQLite database in this process's RAM.

It is a cache of the memory's ledger, and the same for a log on any store. A copy of it is kept
beside a log file, with a checksum, so that a new process need not read the whole ledger.

An item's score in a search is the sum of the weights of the clues that it has, each times the
clue's rarity. `rank` reads only so many items for each clue, so a common word costs little.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from hashlib import sha256
from math import log
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import apsw
import msgspec

from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import to_json
from eventgraph.core.events import MemoryWritten
from eventgraph.log.memory.words import Clue, indexed
from eventgraph.log.views import to_time

_LAYOUT = b"eventgraph memory 1\n"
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
CREATE VIRTUAL TABLE terms USING fts5 (
    text, content = '', contentless_delete = 1, detail = none, tokenize = 'porter ascii'
);
"""
_END = b"\xff"
"""Ends each label of a stored namespace. UTF-8 never has it."""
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
            self._database.execute(_TABLES)
        self.position: int
        self.hash: bytes
        self.position, self.hash = self._database.execute("SELECT * FROM mark").get
        """Where the ledger has been read to, and the hash of that commit."""

    def save(self, copy: Path) -> None:
        """A file that a crash or a rival leaves in part fails its checksum."""
        self._database.execute("UPDATE mark SET position = ?, hash = ?", (self.position, self.hash))
        data = self._database.serialize("main") or b""
        with suppress(OSError):
            copy.unlink(missing_ok=True)
            with open(copy, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(_LAYOUT + crc32(data).to_bytes(4))
                file.write(data)

    @contextmanager
    def transaction(self, *, keep: bool = True) -> Iterator[None]:
        self._database.execute("BEGIN")
        try:
            yield
            self._database.execute("COMMIT" if keep else "ROLLBACK")
        finally:
            if self._database.in_transaction:
                self._database.execute("ROLLBACK")

    def apply(self, version: int, time_us: int, write: MemoryWritten) -> None:
        run, value = self._database.execute, to_json(write.value)
        if write.token:
            digest = digest_of(write) if write.key else None
            run("REPLACE INTO writes VALUES (?, ?, ?)", (write.token, version, digest))
        if old := self.find(write.namespace, write.key).version:
            for table in "items", "vectors", "terms":
                run(f"DELETE FROM {table} WHERE rowid = ?", (old,))
        if write.deleted or not write.key:
            return
        text, namespace = text_of(write.key, plain(write.value)), tuple(write.namespace)
        place, times = (_joined(namespace), write.key), (write.created_us or time_us, time_us)
        row = version, *place, write.thread, *times, len(text), value
        run("INSERT INTO items VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        scopes = " ".join(_scope(namespace[:size]) for size in range(len(namespace) + 1))
        run("INSERT INTO terms (rowid, text) VALUES (?, ?)", (version, f"{scopes} {indexed(text)}"))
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
        """Those of a `MemoryItem`."""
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

    def size(self, version: int) -> int:
        sql = "SELECT size FROM items WHERE version = ?"
        return int(self._database.execute(sql, (version,)).get)

    def still_held(self, versions: list[int]) -> list[int]:
        sql = (
            "SELECT j.value FROM json_each(?) j CROSS JOIN items ON version = j.value ORDER BY j.id"
        )
        return [version for (version,) in self._database.execute(sql, (str(versions),))]

    def contents(self) -> list[Any]:
        return self._database.execute(f"SELECT {_FIELDS} FROM items ORDER BY version").fetchall()

    def namespaces(self, prefix: Sequence[str], depth: int | None) -> list[tuple[str, ...]]:
        sql = f"SELECT DISTINCT namespace FROM items WHERE {_UNDER}"
        rows = self._database.execute(sql, _bounds(prefix))
        return sorted({_labels(namespace)[:depth] for (namespace,) in rows})

    # Searching by words.

    def newest(self, prefix: Sequence[str], most: int, *clues: str) -> list[int]:
        """The items under the prefix that match all of these FTS5 queries."""
        query = " AND ".join([*clues, _scope(tuple(prefix))] if prefix or not clues else clues)
        sql = "SELECT rowid FROM terms(?) ORDER BY rowid DESC LIMIT ?"
        return [version for (version,) in self._database.execute(sql, (query, most))]

    def rank(
        self, prefix: Sequence[str], clues: Iterable[Clue], most: int
    ) -> tuple[dict[int, float], bool]:
        """The score of each candidate, and whether they are all the items that have a clue.

        A clue is common if `most` items have it. Every item with a rare clue is a candidate, and
        so are the newest of those with one common clue, and with the most of them together.
        """
        weights = {"({})".format(" OR ".join(f'"{t}"' for t in c.terms)): c.weight for c in clues}
        found = {clue: self.newest(prefix, most, clue) for clue in weights}
        total = self._count(prefix, most)
        for clue, versions in found.items():
            count = self._estimate(versions, most, total)
            weights[clue] *= log(1 + (total - count + 0.5) / (count + 0.5))
        holders = {clue: set(versions) for clue, versions in found.items() if versions}
        common = sorted((c for c in holders if len(found[c]) == most), key=lambda c: -weights[c])
        rare = " OR ".join(clue for clue in holders if clue not in common)
        together: list[str] = []
        for clue in common:
            if rare:
                holders[clue].update(self.newest(prefix, 2**40, f"({rare})", clue))
            if not together:
                together.append(clue)
            elif versions := self.newest(prefix, most, *together, clue):
                together.append(clue)
                for each in together:
                    holders[each].update(versions)
        scores = defaultdict[int, float](float)
        for clue, held_by in holders.items():
            weight = weights[clue]
            for version in held_by:
                scores[version] += weight
        return scores, not common

    def _count(self, prefix: Sequence[str], most: int) -> float:
        return self._estimate(self.newest(prefix, most), most, self.position)

    def _estimate(self, newest: list[int], most: int, total: float) -> float:
        """How many items there are like these, if older ones are as dense."""
        if len(newest) < most:
            return len(newest)
        return max(most, min(total, most * self.position / (newest[0] - newest[-1] + 1)))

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
    """The term of every item under the prefix. No word has a "§", so no text can forge it."""
    return f"{sha256(_joined(prefix)).hexdigest()[:32]}§"


def _read_copy(path: Path) -> memoryview | None:
    with suppress(OSError):
        whole = memoryview(path.read_bytes() if path.is_file() else b"")
        data = whole[len(_LAYOUT) + 4 :]
        if whole[: len(_LAYOUT) + 4] == _LAYOUT + crc32(data).to_bytes(4):
            return data
    return None
