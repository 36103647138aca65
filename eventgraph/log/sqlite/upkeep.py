"""The care of a log file: checking, copying and erasing it, and the caches beside it."""

import errno
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain, groupby
from pathlib import Path

import apsw

from eventgraph.core.errors import CorruptLog, StorageError
from eventgraph.log.large import VALUE_FINDINGS
from eventgraph.log.sqlite.connections import (
    Database,
    connect,
    create_file,
    open_reader,
    transaction,
)
from eventgraph.log.sqlite.locks import REWRITING, Owners, empty_wal
from eventgraph.log.sqlite.schema import commit_id, complete_schema, has_caches
from eventgraph.log.store import Block, Mark

READERS_WAIT_S = 5.0
"""How long `erase` waits for readers to let go of the WAL."""

BRIEF_REWRITE_BYTES_MAX = 64 * 2**20
"""A log of this size is rewritten long before a waiting writer gives up."""

_PAGES_PER_TRANSACTION = 1000
_WRITERS_TURN_S = 0.003
_STEPS_BETWEEN_SIGNALS = 1000
_CHECKPOINT_WAIT_MS = 20
_PAUSE_S = 0.1

_SIDE_FILE = r"(-search|-memory|-triage)?(-wal|-shm|-journal)?|-owner-[0-9a-f]{16}"
# What no hash covers: each finding, and a query for the threads that have it.
_FINDINGS = {
    "has commits, but no row": """
        SELECT DISTINCT id >> 32 FROM commits WHERE id >> 32 NOT IN (SELECT id FROM threads)
    """,
    "has a commit under the wrong key": f"""
        SELECT DISTINCT id >> 32 FROM commits WHERE id IS NOT {commit_id("thread", "position")}
    """,
    "is not as old as its first commit": f"""
        SELECT t.id FROM threads t JOIN commits c ON c.id = {commit_id("t.id", "t.base + 1")}
        WHERE t.created_us IS NOT c.time_us
    """,
}
_FREE_PAGES = "SELECT auto_vacuum, freelist_count FROM pragma_auto_vacuum, pragma_freelist_count"
_RUNNERS = """
SELECT CAST(owner AS TEXT) FROM summaries WHERE status != 'completed' AND owner IS NOT NULL
"""
_HIDDEN = """
SELECT name FROM threads WHERE deleted AND id IN (SELECT thread FROM main.summaries) LIMIT 10
"""


class SqliteHousekeeping:
    """`path` is None for a log in memory."""

    def __init__(self, path: Path | None, reader: Database, writer: Database) -> None:
        self._path, self._reader, self._writer = path, reader, writer
        self._is_erasing = False
        """Whether the WAL holds deleted bytes, and an OS thread is waiting to empty it."""

    def owns(self, path: Path) -> bool:
        return self._path is not None and is_file_of(self._path, path)

    def size(self) -> int:
        sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(self._reader.rows(sql)[0][0])

    def check(self) -> Sequence[str]:
        rows = self._reader.rows
        lines = [line for (line,) in rows("PRAGMA integrity_check(10)") if line != "ok"]
        for finding, sql in _FINDINGS.items():
            lines += [f"thread {id} {finding}" for (id,) in rows(f"{sql} LIMIT 10")]
        with self._reader as connection:
            hidden = rows(_HIDDEN) if has_caches(connection) else []
            if connection.table_exists("main", "holders"):
                lines += [finding for finding, sql in VALUE_FINDINGS.items() if rows(sql)]
        return lines + [
            f"thread {name!r} is marked as deleted, but is listed" for (name,) in hidden
        ]

    def backup(self, path: Path) -> None:
        if self._path is None:
            _copy(self._reader, path)
            return
        with closing(open_reader(self._path, str(self._path))) as source:
            with source as connection:  # Python handles a signal only while Python code runs.
                connection.set_progress_handler(lambda: False, _STEPS_BETWEEN_SIGNALS)
            _copy(source, path)

    def erase(self) -> bool:
        """A deletion zeroes its rows, so only the index and the WAL still have them."""
        self.drop_index()
        if self._writer.rows("SELECT 1 FROM needs_vacuum"):
            if self._would_fail_a_run():
                raise StorageError(
                    "A log of release 0.1 must be rewritten once, and this one is too large for "
                    "that while threads run. Let them end."
                )
            return self.compact()
        self._give_back_free_pages()
        return self._empty_wal()

    def compact(self) -> bool:
        self.drop_index()
        self._rewrite()
        return self._empty_wal()

    def open_index(self) -> "_SearchIndex":
        if self._path is None:
            raise StorageError("A log in memory has no place for an index.")
        return _SearchIndex(Path(f"{self._path}-search"))

    def open_cache(self) -> "_ThreadCacheFile":
        if self._path is None:
            raise StorageError("A log in memory has no place for a cache.")
        path = Path(f"{self._path}-triage")
        try:
            return _ThreadCacheFile(path)
        except CorruptLog:
            _remove_index(path)
            return _ThreadCacheFile(path)

    def memory_cache(self) -> Path | None:
        return self._path and Path(f"{self._path}-memory")

    def drop_index(self) -> None:
        if self._path is not None:
            _remove_index(Path(f"{self._path}-search"))
            _remove_index(Path(f"{self._path}-triage"))

    def close(self) -> None:
        """After this last try, the next writer that opens the log empties the WAL."""
        self._try_erasing()
        self._is_erasing = False

    def _rewrite(self) -> None:
        with self._writer as connection, ExitStack() as stack:
            if guard := self._writer.guard:
                stack.callback(guard.mark, REWRITING, held=False)
                guard.mark(REWRITING)
            connection.execute("PRAGMA auto_vacuum = incremental; VACUUM; DELETE FROM needs_vacuum")

    def _would_fail_a_run(self) -> bool:
        """Where there are no marks, writers cannot know of a rewrite, and give up waiting."""
        guard = self._writer.guard
        has_marks = guard is not None and guard.is_marked(REWRITING) is not None
        if has_marks or self.size() <= BRIEF_REWRITE_BYTES_MAX:
            return False
        owners = Owners(self._path)
        return any(owners.is_alive(owner) for (owner,) in self._reader.rows(_RUNNERS))

    def _give_back_free_pages(self) -> None:
        """Shrink the file a little at a time, with a turn for other writers in between."""
        [(is_incremental, free)] = self._writer.rows(_FREE_PAGES)
        if not is_incremental:  # A rewrite makes it so. Until then, later commits reuse the space.
            if free and self._path and self.size() <= BRIEF_REWRITE_BYTES_MAX:
                self._rewrite()
            return
        for done in range(0, free, _PAGES_PER_TRANSACTION):
            time.sleep(_WRITERS_TURN_S if done else 0)
            self._writer.rows(f"PRAGMA incremental_vacuum({_PAGES_PER_TRANSACTION})")

    def _empty_wal(self) -> bool:
        deadline = time.monotonic() + READERS_WAIT_S
        while True:
            with self._writer as connection:
                if empty_wal(connection, _CHECKPOINT_WAIT_MS):
                    return True
                if time.monotonic() >= deadline:
                    if not self._is_erasing:
                        self._is_erasing = True
                        with suppress(RuntimeError):  # With no OS thread, `close` tries again.
                            threading.Thread(target=self._finish_erasing, daemon=True).start()
                    raise StorageError("Another program is reading the log. End that program.")
            time.sleep(_PAUSE_S)

    def _finish_erasing(self) -> None:
        while self._is_erasing:
            time.sleep(_PAUSE_S)
            self._try_erasing()

    def _try_erasing(self) -> None:
        if self._is_erasing:
            with suppress(StorageError), self._writer as connection:
                self._is_erasing = self._is_erasing and not empty_wal(connection)


def is_file_of(log: Path, path: Path) -> bool:
    """Whether `path` is the log, or is or may become one of its side files."""
    path = Path(os.path.realpath(path))
    with suppress(OSError):
        if path.samefile(log):
            return True
    # Some file systems ignore case, and a side file may not exist yet.
    pattern = f"{re.escape(str(log))}(?:{_SIDE_FILE})"
    return re.fullmatch(pattern, str(path), re.IGNORECASE) is not None


def _copy(source: Database, path: Path) -> None:
    """VACUUM INTO leaves out free pages, and makes one file that needs no WAL."""
    with source as connection, _on_the_copys_disk():
        # A name need not be UTF-8.
        connection.execute("VACUUM INTO CAST(? AS TEXT)", (os.fsencode(path),))
    copy = connect(path, apsw.SQLITE_OPEN_READWRITE, str(path))
    with closing(copy), copy as connection, _on_the_copys_disk():
        connection.pragma("journal_mode", "memory")  # A copy that fails is thrown away.
        with transaction(connection):
            complete_schema(connection, str(path))
            connection.execute("DELETE FROM offered_answers")
            mark_as_backup(connection)


def leave_wal_mode(backup: Path) -> None:
    """That is how a backup is told from the log whose stale WAL may come to lie beside it."""
    with closing(connect(backup, apsw.SQLITE_OPEN_READWRITE, str(backup))) as database:
        database.rows("PRAGMA journal_mode = delete")


def mark_as_backup(connection: apsw.Connection) -> None:
    originals = "caller IS NULL AND NOT deleted OR kind = 'ledger'"
    connection.execute(f"UPDATE threads SET copied = 'backup' WHERE {originals}")


@contextmanager
def _on_the_copys_disk() -> Iterator[None]:
    try:
        yield
    except apsw.FullError as error:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error


# The search index: an FTS5 table of trigrams, in a file of its own beside the log.


_INDEX_LAYOUT = 3
"""Change it whenever the tables or the indexed text change, and older indexes are rebuilt."""
_INDEX_BUSY_TIMEOUT_MS = 2000
_CHARS_PER_TRANSACTION = 8_000_000
_UNTOKENIZABLE = re.compile("[\0\ud800-\udfff]")
_INDEX_TABLES = f"""
CREATE TABLE IF NOT EXISTS marks (thread INTEGER PRIMARY KEY, first, last, hash);
CREATE TABLE IF NOT EXISTS blocks (
    id INTEGER PRIMARY KEY, thread INTEGER, first INTEGER, last INTEGER
);
CREATE INDEX IF NOT EXISTS blocks_by_thread ON blocks (thread);
CREATE VIRTUAL TABLE IF NOT EXISTS texts USING fts5 (
    text, content = '', contentless_delete = 1, tokenize = 'trigram case_sensitive 1'
);
PRAGMA user_version = {_INDEX_LAYOUT};
"""


class _SearchIndex:
    def __init__(self, path: Path) -> None:
        if path.is_symlink():
            raise CorruptLog(f"The index {str(path)!r} is a link to some other file.")
        create_file(path, str(path))
        self._database = connect(path, apsw.SQLITE_OPEN_READWRITE, str(path))
        try:
            with self._database as connection:
                connection.set_busy_timeout(_INDEX_BUSY_TIMEOUT_MS)
                layout = connection.pragma("user_version")
                if layout == 0:
                    connection.execute(f"BEGIN IMMEDIATE; {_INDEX_TABLES} COMMIT")
                elif layout != _INDEX_LAYOUT:
                    raise CorruptLog(f"The index {str(path)!r} has another layout.")
        except BaseException:
            self.close()
            raise

    def marks(self, only: int | None = None) -> Mapping[int, Mark]:
        which = "" if only is None else f"WHERE thread = {only:d}"
        rows = self._database.rows(f"SELECT thread, first, last, hash FROM marks {which}")
        return {row[0]: row[1:] for row in rows}

    def update(self, forgotten: Iterable[int], blocks: Iterable[Block]) -> None:
        if threads := [(thread,) for thread in forgotten]:
            with self._transaction() as connection:
                connection.executemany(
                    "DELETE FROM texts WHERE rowid IN (SELECT id FROM blocks WHERE thread = ?)",
                    threads,
                )
                connection.executemany("DELETE FROM blocks WHERE thread = ?", threads)
                connection.executemany("DELETE FROM marks WHERE thread = ?", threads)
        # The blocks of a long text share their events, and are stored together or not at all.
        groups = (group for _, group in groupby(blocks, lambda block: (block.thread, block.first)))
        for first in groups:
            with self._transaction() as connection:
                chars = 0
                for group in chain([first], groups):
                    chars += _add_blocks(connection, group)
                    if chars >= _CHARS_PER_TRANSACTION:
                        break

    def find(self, text: str, only: int | None = None) -> Sequence[tuple[int, int, int]] | None:
        if len(text) < 3:
            return None
        phrase = '"{}"'.format(_tokenizable(text).replace('"', '""'))
        sql = """
            SELECT DISTINCT thread, first, last FROM texts(?) CROSS JOIN blocks ON id = texts.rowid
        """
        if only is not None:
            own = f"FROM blocks WHERE thread = {only:d}"
            between = f"BETWEEN (SELECT min(id) {own}) AND (SELECT max(id) {own})"
            sql += f" WHERE thread = {only:d} AND texts.rowid {between}"
        return self._database.rows(sql, (phrase,))

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _transaction(self) -> Iterator[apsw.Connection]:
        with self._database as connection, transaction(connection):
            yield connection


def _remove_index(path: Path) -> None:
    try:
        for file in (path, Path(f"{path}-journal")):
            file.unlink(missing_ok=True)
    except OSError as error:
        message = f"The cache {str(path)!r} cannot be removed: {error.strerror}."
        raise StorageError(message) from error


def _add_blocks(connection: apsw.Connection, blocks: Iterator[Block]) -> int:
    """Add the blocks of one stretch of events. Returns how many characters they have."""
    first, chars = next(blocks), 0
    start, last, _ = first.mark
    reached = connection.execute("SELECT last FROM marks WHERE thread = ?", (first.thread,)).get
    if first.first != (start if reached is None else reached + 1):
        raise StorageError("Another search is updating the index.")
    for block in chain([first], blocks):
        sql = "INSERT INTO blocks (thread, first, last) VALUES (?, ?, ?)"
        connection.execute(sql, (block.thread, block.first, last))
        sql = "INSERT INTO texts (rowid, text) VALUES (last_insert_rowid(), ?)"
        connection.execute(sql, (_tokenizable(block.text),))
        chars += len(block.text)
    connection.execute("REPLACE INTO marks VALUES (?, ?, ?, ?)", (first.thread, *first.mark))
    return chars


def _tokenizable(text: str) -> str:
    return _UNTOKENIZABLE.sub("\ufffd", text)


# The cache of what `triage` has learnt of each thread, in another file.


class _ThreadCacheFile:
    def __init__(self, path: Path) -> None:
        if path.is_symlink():
            raise CorruptLog(f"The cache {str(path)!r} is a link to some other file.")
        create_file(path, str(path))
        self._path, self._database = path, connect(path, apsw.SQLITE_OPEN_READWRITE, str(path))
        try:
            with self._database as connection:
                connection.set_busy_timeout(_INDEX_BUSY_TIMEOUT_MS)
                connection.execute(
                    "CREATE TABLE IF NOT EXISTS entries (thread INTEGER PRIMARY KEY, entry BLOB)"
                )
        except BaseException:
            self.close()
            raise

    def read(self, threads: Sequence[int]) -> Mapping[int, bytes]:
        sql = """
            SELECT thread, entry FROM entries
            WHERE thread IN (SELECT value FROM json_each(?)) AND typeof(entry) = 'blob'
        """
        try:
            return {row[0]: row[1] for row in self._database.rows(sql, (str(list(threads)),))}
        except CorruptLog:
            _remove_index(self._path)  # The next reader begins a new one.
            raise

    def write(self, entries: Mapping[int, bytes]) -> None:
        with self._database as connection, transaction(connection):
            connection.executemany("REPLACE INTO entries VALUES (?, ?)", entries.items())

    def close(self) -> None:
        self._database.close()
