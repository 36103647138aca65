"""The part of a store that is the same on SQLite and on PostgreSQL.

Statements here name their parameters as `:name`. Each store runs them on its own connections,
under its own locks, and adds the statements that depend on how it keys commits and encodes text.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import asdict, replace

from eventgraph.core.large import LARGE_BYTES, LargeValue
from eventgraph.log.large import ValueTables
from eventgraph.log.metadata import label
from eventgraph.log.store import NewSnapshot, Query, Summary, ThreadRow, ValueRow
from eventgraph.log.views import labels_of

DROPPED_BYTES_MAX = 8 * 2**20
"""Once an edit has dropped about this much of deleted threads, it leaves the rest to later ones."""

_EVENT_BYTES = 1024
"""What each event counts for in that."""

_FORMAT_1_LEDGER_MARK = "\0"
"""Format 1 stores no kind. It ends a ledger's name with this, which no thread's name can hold."""


def _added_column(column: str) -> str:
    """SQL for a text column of the thread `t`, which is NULL if the log lacks that column.

    A name that the inner table lacks resolves to the outer one. So a read-only log needs no other
    query before its migration than after it.
    """
    inner = f"SELECT {column} FROM threads AS added WHERE added.id = t.id"
    return f"(SELECT ({inner}) FROM (SELECT CAST(NULL AS text) AS {column}) AS lacking)"


COPIED, KIND = _added_column("copied"), _added_column("kind")
TAKE_UP = "UPDATE threads SET copied = NULL WHERE id = :thread"

_ANCESTORS = """
WITH RECURSIVE line AS (
    SELECT id, name, parent, base, caller, 1 AS depth FROM threads WHERE id = :parent AND id < :fork
    UNION ALL SELECT t.id, t.name, t.parent, t.base, t.caller, depth + 1 FROM threads t, line
    WHERE t.id = line.parent AND t.id < line.id AND depth < :most
)
SELECT id, name, parent, base, 0, caller, NULL FROM line ORDER BY id DESC
"""
_LAST_FORK_POINT = "SELECT max(base) FROM threads WHERE parent = :thread"
_LAST_VALUES = f"""
SELECT position, (SELECT length(data) FROM large_values v WHERE v.digest = held.digest) FROM (
    SELECT position, digest FROM holders WHERE thread = :thread AND position > :after
    ORDER BY position DESC LIMIT {DROPPED_BYTES_MAX // LARGE_BYTES}
) AS held ORDER BY position DESC
"""
_GO_ON_DELETING = """
UPDATE threads SET kind = NULL WHERE id = :thread AND kind = 'deleting' RETURNING 1
"""
_FILTERS = {
    "status": "s.status = :status",
    "not_status": "s.status != :not_status",
    "graph": "s.graph = :graph",
    "since_us": "{time} >= :since_us",
    "before_us": "{time} < :before_us",
    "due_by_us": f"s.due_us BETWEEN :due_from_us AND :due_by_us AND {COPIED} IS NULL",
}


class Dialect(NamedTuple):
    """The fragments of SQL in which the stores differ."""

    last_commit: Callable[..., str]
    """Takes a thread, columns and perhaps a position, and selects from the last commit up to it."""
    join_last_commit: str
    """Joins the last commit of the thread `t`, as `c`."""
    summary_columns: str
    """The columns of the summary `s`."""
    filters: dict[str, str]
    """The conditions for `Query.parent` and `Query.name_contains`."""

    def fork_point(self) -> str:
        """SQL for the hash of the commit that holds position `:base` of the thread `:parent`."""
        return f"""
            WITH RECURSIVE line (id, parent, base) AS (
                SELECT id, parent, base FROM threads WHERE id = :parent
                UNION SELECT t.id, t.parent, t.base FROM threads t, line
                WHERE t.id = line.parent AND line.base >= :base
            )
            SELECT ({self.last_commit("line.id", "hash", ":base")}) FROM line WHERE base < :base
        """

    def page(self, query: Query, limit: int, *conditions: str) -> tuple[str, dict[str, Any]]:
        """SQL and parameters for a page of `Listing`s, with the summary's columns last."""
        values = asdict(query)
        filters = _FILTERS | self.filters
        terms = [*conditions, *(sql for name, sql in filters.items() if values[name] is not None)]
        if query.with_interrupts:
            terms.append("s.interrupts IS NOT NULL AND t.caller IS NULL")
        if query.with_interrupts or query.status not in (None, "completed"):
            terms.append("s.status != 'completed'")  # This lets the partial index serve.
        source, time = "summaries s", "s.time_us"
        for index, term in enumerate(values.pop("metadata").items()):
            values[name := "label" + "_" * index] = label(*term)
            if index or query.status == "running":  # Few run, so those are the better start.
                found = f"SELECT 1 FROM labels WHERE thread = s.thread AND label = :{name}"
                terms.append(f"EXISTS ({found})")
            else:
                source, time = "labels l CROSS JOIN summaries s", "l.time_us"
                terms.append("l.label = :label AND s.thread = l.thread")
        beyond, order = (">", "ASC") if query.oldest_first else ("<", "DESC")
        due, due_from = ("", "") if query.due_by_us is None else ("s.due_us, ", ":due_from_us, ")
        if query.after:
            values["time"], values["name"] = query.after
            terms.append(f"({due}{time}) {beyond}= ({due_from}:time)")
            terms.append(f"({due}{time}, t.name) {beyond} ({due_from}:time, :name)")
        sql = f"""
            SELECT t.name, p.name, t.base, t.created_us, c.last, c.step, c.time_us, k.name,
                   {COPIED}, {self.summary_columns}
            FROM {source} JOIN threads t ON t.id = s.thread
            LEFT JOIN threads p ON p.id = t.parent LEFT JOIN threads k ON k.id = t.caller
            {self.join_last_commit}
            WHERE {" AND ".join(["NOT t.deleted", *terms]).replace("{time}", time)}
            ORDER BY {due}{time} {order}, t.name {order} LIMIT {limit:d}
        """
        return sql, values


def which_heads(only: int | None) -> str:
    """The end of the query for `heads`, whose threads are `t`."""
    if only is None:
        return " ORDER BY t.id"
    return f"""
        WHERE t.id IN (
            WITH RECURSIVE line AS (
                SELECT id, parent FROM threads WHERE id = {only:d}
                UNION SELECT p.id, p.parent FROM threads p, line WHERE p.id = line.parent
            )
            SELECT id FROM line
        ) ORDER BY t.id
    """


def put_labels(
    run: Callable[..., object], thread: int, summary: Summary, *, is_repair: bool = False
) -> None:
    """List the thread under its labels, in the transaction that has tried to store `summary`."""
    labels = labels_of(summary)
    if labels is None and not is_repair:
        return
    stored = "FROM summaries WHERE thread = :thread AND position = :position"
    place = {"thread": thread, "position": summary.position}
    run(f"DELETE FROM labels WHERE thread = :thread AND EXISTS (SELECT 1 {stored})", **place)
    for each in labels or ():
        run(f"INSERT INTO labels SELECT thread, :label, time_us {stored}", label=each, **place)


class SqlStore(ABC):
    """The methods of `Store` and `Editor` whose SQL is portable."""

    _dialect: ClassVar[Dialect]
    _let_go: set[bytes]
    """In an edit, the digests of the large values that have lost a holder."""
    _droppable_bytes: int
    """In an edit, what is left of `DROPPED_BYTES_MAX`."""

    @abstractmethod
    def _read(self, sql: str, **parameters: object) -> list[Any]: ...

    @abstractmethod
    def _write(self, sql: str, **parameters: object) -> list[Any]:
        """Run the statement as part of the edit under way, or else in a transaction of its own."""

    @abstractmethod
    def _text(self, stored: Any) -> str:
        """The value of a text column."""

    @abstractmethod
    def _thread_row(self, row: Sequence[Any]) -> ThreadRow: ...

    @abstractmethod
    def _has_labels(self) -> bool:
        """A read-only log may lack the table."""

    @abstractmethod
    def _mark_deleted(self, thread: int) -> None:
        """Mark the thread and its children at any depth, and drop their summaries and offers."""

    @abstractmethod
    def _drop_after(self, thread: int, position: int) -> list[int]:
        """Drop later commits and snapshots. Returns the children begun later, now parentless."""

    # Reading.

    def ancestors(self, fork: ThreadRow, limit: int = 2**31 - 1) -> Sequence[ThreadRow]:
        rows = self._read(_ANCESTORS, parent=fork.parent, fork=fork.id, most=limit)
        return [self._thread_row(row) for row in rows]

    def ledgers(self, after: int) -> Sequence[tuple[int, str]]:
        sql = f"SELECT id, name, {KIND} FROM threads t WHERE id > :after AND deleted"
        rows = ((id, self._text(name), kind) for id, name, kind in self._read(sql, after=after))
        return [
            (id, name.removesuffix(_FORMAT_1_LEDGER_MARK))
            for id, name, kind in rows
            if kind == "ledger" or name.endswith(_FORMAT_1_LEDGER_MARK)
        ]

    def half_deleted(self) -> Sequence[int]:
        sql = "SELECT id FROM threads WHERE deleted AND kind = 'deleting' ORDER BY id DESC"
        return [id for (id,) in self._read(sql)]

    def count(self) -> int:
        return int(self._read("SELECT count(*) FROM threads WHERE NOT deleted")[0][0])

    def lengths(self, threads: Sequence[int]) -> dict[int, int]:
        ids = ", ".join(f"{thread:d}" for thread in (0, *threads))
        last = self._dialect.last_commit("t.id", "last")
        return dict(
            self._read(f"SELECT id, ({last}) FROM threads t WHERE id IN ({ids}) AND NOT deleted")
        )

    def labels(self, thread: int) -> Sequence[tuple[bytes, int]] | None:
        sql = "SELECT label, time_us FROM labels WHERE thread = :thread"
        return [(*row,) for row in self._read(sql, thread=thread)] if self._has_labels() else None

    def _indexed(self, query: Query) -> Query:
        """The part of the query that the store can answer."""
        return replace(query, metadata={}) if query.metadata and not self._has_labels() else query

    def digests(self) -> Sequence[str]:
        return [self._text(digest) for (digest,) in self._read("SELECT digest FROM topologies")]

    # Large values.

    def value_chain(self, digest: bytes, rows_max: int) -> dict[bytes, ValueRow]:
        return ValueTables(self._read).chain(digest, rows_max)

    def has_value(self, digest: bytes) -> bool:
        return ValueTables(self._read).has(digest)

    def hold(self, thread: int, position: int, values: Iterable[LargeValue]) -> None:
        ValueTables(self._write).hold(thread, position, values)

    def let_go(self, thread: int, after: int) -> None:
        self._let_go.update(ValueTables(self._write).let_go(thread, after))

    def _hold_anew(self, thread: int, snapshot: NewSnapshot) -> None:
        """Hold a rebuilt snapshot's values, and mend those that an earlier one had."""
        self.hold(thread, snapshot.position, snapshot.values)
        for value in snapshot.values:
            ValueTables(self._write).put(value)

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        """Around an edit, inside its transaction."""
        self._let_go, self._droppable_bytes = set(), DROPPED_BYTES_MAX
        yield
        ValueTables(self._write).collect(self._let_go)

    # The mailbox.

    def offer(self, thread: int, token: str, body: bytes) -> None:
        sql = """
            INSERT INTO offered_answers (thread, token, body)
            SELECT id, :token, :body FROM threads WHERE id = :thread AND NOT deleted
        """
        self._write(sql, thread=thread, token=token, body=body)

    def threads_with_offers(self) -> Sequence[int]:
        return [thread for (thread,) in self._read("SELECT DISTINCT thread FROM offered_answers")]

    def take_offers(self, thread: int) -> list[tuple[str, bytes]]:
        offers = "FROM offered_answers WHERE thread = :thread"
        if not self._read(f"SELECT 1 {offers} LIMIT 1", thread=thread):
            return []
        taken = self._write(f"DELETE {offers} RETURNING id, token, body", thread=thread)
        return [(self._text(token), body) for _, token, body in sorted(taken)]

    def withdraw(self, thread: int, token: str) -> bool:
        sql = "DELETE FROM offered_answers WHERE thread = :thread AND token = :token RETURNING id"
        return bool(self._write(sql, thread=thread, token=token))

    # Editing.

    def drop_offers(self) -> None:
        self._write("DELETE FROM offered_answers")

    def drop_topology(self, digest: str) -> None:
        self._write("DELETE FROM topologies WHERE digest = :digest", digest=digest)

    def delete(self, thread: int, expected: bytes | None) -> bool:
        if not self._write(_GO_ON_DELETING, thread=thread):
            last = self._read(self._dialect.last_commit(":thread", "hash"), thread=thread)
            if (last[0][0] if last else None) != expected:
                return False
            self._mark_deleted(thread)
        self._prune_all([thread])
        return True

    def cut(self, thread: int, position: int) -> int:
        position = max(position, self._read(_LAST_FORK_POINT, thread=thread)[0][0] or 0)
        end = self._affordable_end(thread, position)
        self.let_go(thread, end)
        self._prune_all(self._drop_after(thread, end))
        return position

    def _prune_all(self, threads: list[int]) -> None:
        while threads:
            threads += self._prune(threads.pop())

    def _prune(self, thread: int) -> list[int]:
        """Remove what no fork needs of a deleted thread. Returns the threads to look at next.

        A child is kept for as long as the event that delegated to it is.
        """
        sql = f"""
            SELECT parent, kind, ({_LAST_FORK_POINT}) FROM threads
            WHERE id = :thread AND deleted AND caller IS NULL
        """
        if not (found := self._read(sql, thread=thread)):
            return []
        [(parent, kind, needed)] = found
        # Nothing hides a ledger, so half of one would still be read.
        end = 0 if kind == "ledger" else self._affordable_end(thread, needed or 0)
        self.let_go(thread, end)
        children = self._drop_after(thread, end)
        if needed is not None or end:
            return children
        self._write("DELETE FROM threads WHERE id = :thread", thread=thread)
        return children if parent is None else [parent, *children]

    def _affordable_end(self, thread: int, wanted: int) -> int:
        """Where this edit can cut the thread. If that is past `wanted`, it is half deleted."""
        found = self._read(self._dialect.last_commit(":thread", "position, last"), thread=thread)
        if not found or not all(type(each) is int for each in found[0]) or found[0][0] <= wanted:
            return wanted  # There is nothing to drop, or it is too damaged to be measured.
        [(start, last)] = found
        end: int = max(start, last)
        if self._droppable_bytes > 0:
            end = max(wanted, min(start - 1, last - self._droppable_bytes // _EVENT_BYTES))
            for position, size in self._read(_LAST_VALUES, thread=thread, after=end):
                self._droppable_bytes -= max(size or 0, LARGE_BYTES)
                if self._droppable_bytes <= 0:
                    end = position - 1
                    break
            self._droppable_bytes -= (last - end) * _EVENT_BYTES
        if end > wanted:
            self._write("UPDATE threads SET kind = 'deleting' WHERE id = :thread", thread=thread)
        return end
