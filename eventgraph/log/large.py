"""The store of large values: bytes, kept once under their SHA-256 for as long as they are held.

    large_values  each content, whole or as a delta from another, which is its base
    holders       for each thread and each value that it needs, the first position that does

A value and its holder are stored in the transaction of the commit that refers to it. Holders go
with their commits, and the edit that drops a value's last holder drops the value. Being a base
holds nothing: what still stands on it is then stored whole. Edits keep all other writers out, so
none of those can come to rely on a value that is about to go.

This module knows nothing of what the bytes mean. `core.large` does, and `packing` joins the two.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any

import msgspec

from eventgraph.core.deltas import apply_deltas
from eventgraph.core.errors import CorruptLog
from eventgraph.core.large import LargeValue
from eventgraph.log.store import ValueRow

DELTAS_MAX = 1000
"""How many deltas in a row may lead to a value. All of them are read to get it."""

VALUE_FINDINGS = {
    "some large values have no holder": """
        SELECT 1 FROM large_values v
        WHERE NOT EXISTS (SELECT 1 FROM holders h WHERE h.digest = v.digest) LIMIT 1
    """,
    "some large values are held by a thread that has no row": """
        SELECT 1 FROM holders WHERE NOT EXISTS (SELECT 1 FROM threads WHERE id = thread) LIMIT 1
    """,
}
"""What no hash covers: each finding, and a query that has a row if it is so."""

_CACHE_BYTES = 4 * 2**20
_TRIES = 3

_HOLD = """
INSERT INTO holders (thread, digest, position) VALUES (:thread, :digest, :position)
ON CONFLICT (thread, digest) DO UPDATE SET position = :position WHERE holders.position > :position
RETURNING 1
"""
_CHAIN = """
WITH RECURSIVE chain (depth, digest, base) AS (
    SELECT 1, digest, base FROM large_values WHERE digest = :digest
    UNION ALL SELECT depth + 1, v.digest, v.base FROM chain, large_values v
    WHERE v.digest = chain.base AND depth < :rows
)
SELECT digest, base, (SELECT data FROM large_values v WHERE v.digest = chain.digest) FROM chain
"""
_INSERT = """
INSERT INTO large_values (digest, base, deltas, delta_bytes, data)
VALUES (:digest, :base, :deltas, :delta_bytes, :data)
"""
_MAKE_WHOLE = """
UPDATE large_values SET base = NULL, deltas = 0, delta_bytes = 0, data = :data
WHERE digest = :digest
"""


class BadValue(CorruptLog):
    """A large value is missing or damaged. Whoever needed it says in which thread."""


class ContentReader:
    """Reads contents, and checks each against its digest. For one OS thread at a time.

    It keeps the latest few, so reading a value's versions in order takes one delta each.
    """

    def __init__(self, chain_of: Callable[[bytes, int], Mapping[bytes, ValueRow]]) -> None:
        self._chain_of = chain_of
        self._kept: OrderedDict[bytes, bytes] = OrderedDict()
        self._kept_bytes = self._largest = 0

    def content(self, digest: bytes) -> bytes:
        """Raises `BadValue`."""
        if digest in self._kept:
            self._kept.move_to_end(digest)
            return self._kept[digest]
        for _ in range(_TRIES):  # A deletion may take a base away between two of our reads.
            if (content := self._rebuilt(digest)) is not None:
                break
        if content is None or sha256(content).digest() != digest:
            raise BadValue(f"the large value {digest.hex()[:16]} is missing or was changed")
        self._keep(digest, content)
        return content

    def _rebuilt(self, digest: bytes) -> bytes | None:
        deltas: dict[bytes, bytes] = {}
        rows: Mapping[bytes, ValueRow] = {}
        while (content := self._kept.get(digest)) is None:
            if digest not in rows:  # Twice as many each time: a kept value may end the chain.
                rows = self._chain_of(digest, len(deltas) + 1)
            if digest in deltas or (row := rows.get(digest)) is None:
                return None
            if row.base is None:
                content = row.data
                break
            deltas[digest] = row.data
            digest = row.base
        try:
            return apply_deltas(content, reversed(deltas.values())) if deltas else content
        except msgspec.DecodeError:
            return None

    def _keep(self, digest: bytes, content: bytes) -> None:
        self._kept[digest] = content
        self._kept_bytes += len(content)
        self._largest = max(self._largest, len(content))
        while self._kept_bytes > _CACHE_BYTES + 2 * self._largest:
            self._kept_bytes -= len(self._kept.popitem(last=False)[1])


class ValueTables:
    """The two tables, on either store. `run` runs a statement, in the caller's transaction."""

    def __init__(self, run: Callable[..., list[Any]]) -> None:
        self._run = run

    def chain(self, digest: bytes, rows_max: int) -> dict[bytes, ValueRow]:
        return {
            key: ValueRow(base, data)
            for key, base, data in self._run(_CHAIN, digest=digest, rows=rows_max)
            if isinstance(base, bytes | None) and isinstance(data, bytes)  # Else it is damaged.
        }

    def has(self, digest: bytes) -> bool:
        return bool(self._run("SELECT 1 FROM large_values WHERE digest = :digest", digest=digest))

    def hold(self, thread: int, position: int, values: Iterable[LargeValue]) -> None:
        """Store the values that are new to the log. A new holder also mends a damaged copy."""
        for value in values:
            if self._run(_HOLD, thread=thread, digest=value.digest, position=position):
                self.put(value)

    def put(self, value: LargeValue) -> None:
        """See to it that the value is stored, and intact."""
        if not self.has(value.digest):
            self._run(_INSERT, digest=value.digest, **self._columns(value))
        elif not self._is_intact(value):
            self._run(_MAKE_WHOLE, digest=value.digest, data=value.content)

    def _is_intact(self, value: LargeValue) -> bool:
        """The writer has read or stored the base of its change, so that is not checked again."""
        row = self.chain(value.digest, 1).get(value.digest)
        if row and row.base is None:
            return row.data == value.content
        if row and (row.base, row.data) == value.change:
            return True
        with suppress(BadValue):
            return ContentReader(self.chain).content(value.digest) == value.content
        return False

    def _columns(self, value: LargeValue) -> dict[str, Any]:
        """A delta, if its base is stored and the value then stays quick to read."""
        if value.change:
            base, delta = value.change
            sql = """
                SELECT deltas + 1, delta_bytes + :size FROM large_values
                WHERE digest = :base AND deltas < :deltas AND delta_bytes + :size <= :bytes
            """
            most = {"deltas": DELTAS_MAX, "bytes": 2 * len(value.content)}
            for deltas, delta_bytes in self._run(sql, base=base, size=len(delta), **most):
                return {"base": base, "deltas": deltas, "delta_bytes": delta_bytes, "data": delta}
        return {"base": None, "deltas": 0, "delta_bytes": 0, "data": value.content}

    def let_go(self, thread: int, after: int) -> list[bytes]:
        """Drop the thread's holds past that position. Returns the digests, for `collect`."""
        sql = "DELETE FROM holders WHERE thread = :thread AND position > :after RETURNING digest"
        return [digest for (digest,) in self._run(sql, thread=thread, after=after)]

    def collect(self, digests: set[bytes]) -> None:
        """Delete those of these values that nobody holds."""
        held = "SELECT 1 FROM holders WHERE digest = :digest LIMIT 1"
        unheld = {digest for digest in digests if not self._run(held, digest=digest)}
        contents, built_on = ContentReader(self.chain), "SELECT digest FROM large_values WHERE base"
        for base in unheld:
            for (digest,) in self._run(f"{built_on} = :base", base=base):
                if digest not in unheld:
                    with suppress(BadValue):  # It is lost already, and `verify` says so.
                        self._run(_MAKE_WHOLE, digest=digest, data=contents.content(digest))
        for digest in unheld:
            self._run("DELETE FROM large_values WHERE digest = :digest", digest=digest)
