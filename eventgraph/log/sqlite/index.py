"""The search index: an FTS5 table of trigrams, in a file of its own beside the log."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import apsw

from eventgraph.core.errors import CorruptLog, StorageError
from eventgraph.log.sqlite.connections import connect, create, transaction
from eventgraph.log.store import Block, Mark

_LAYOUT = 1
"""Change it whenever the tables or the indexed text change, and older indexes are rebuilt."""
_BUSY_TIMEOUT_MS = 2000
_BLOCKS_PER_TRANSACTION = 1000
_UNTOKENIZABLE = re.compile("[\0\ud800-\udfff]")
_TABLES = f"""
CREATE TABLE IF NOT EXISTS marks (thread INTEGER PRIMARY KEY, first, last, hash);
CREATE TABLE IF NOT EXISTS blocks (
    id INTEGER PRIMARY KEY, thread INTEGER, first INTEGER, last INTEGER
);
CREATE INDEX IF NOT EXISTS blocks_by_thread ON blocks (thread);
CREATE VIRTUAL TABLE IF NOT EXISTS texts USING fts5 (
    text, content = '', contentless_delete = 1, tokenize = 'trigram case_sensitive 1'
);
PRAGMA user_version = {_LAYOUT};
"""


class SqliteIndex:
    def __init__(self, path: Path) -> None:
        if path.is_symlink():
            raise CorruptLog(f"The index {str(path)!r} is a link to some other file.")
        create(path, str(path))
        self._database = connect(path, apsw.SQLITE_OPEN_READWRITE, str(path))
        try:
            with self._database as connection:
                connection.set_busy_timeout(_BUSY_TIMEOUT_MS)
                layout = connection.pragma("user_version")
                if layout == 0:
                    connection.execute(f"BEGIN IMMEDIATE; {_TABLES} COMMIT")
                elif layout != _LAYOUT:
                    raise CorruptLog(f"The index {str(path)!r} has another layout.")
        except BaseException:
            self.close()
            raise

    def marks(self) -> Mapping[int, Mark]:
        rows = self._database.rows("SELECT thread, first, last, hash FROM marks")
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
        pending = iter(blocks)
        while batch := list(islice(pending, _BLOCKS_PER_TRANSACTION)):
            with self._transaction() as connection:
                for block in batch:
                    _add(connection, block)

    def find(self, text: str) -> Sequence[tuple[int, int, int]] | None:
        if len(text) < 3:
            return None
        phrase = '"{}"'.format(_tokenizable(text).replace('"', '""'))
        sql = "SELECT thread, first, last FROM texts(?) JOIN blocks ON id = texts.rowid"
        return self._database.rows(sql, (phrase,))

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _transaction(self) -> Iterator[apsw.Connection]:
        with self._database as connection, transaction(connection):
            yield connection


def remove_index(path: Path) -> None:
    try:
        for file in (path, Path(f"{path}-journal")):
            file.unlink(missing_ok=True)
    except OSError as error:
        message = f"The search index {str(path)!r} cannot be removed: {error.strerror}."
        raise StorageError(message) from error


def _add(connection: apsw.Connection, block: Block) -> None:
    start, last, _ = block.mark
    reached = connection.execute("SELECT last FROM marks WHERE thread = ?", (block.thread,)).get
    if block.first != (start if reached is None else reached + 1):
        raise StorageError("Another search is updating the index.")
    sql = "INSERT INTO blocks (thread, first, last) VALUES (?, ?, ?)"
    connection.execute(sql, (block.thread, block.first, last))
    sql = "INSERT INTO texts (rowid, text) VALUES (last_insert_rowid(), ?)"
    connection.execute(sql, (_tokenizable(block.text),))
    connection.execute("REPLACE INTO marks VALUES (?, ?, ?, ?)", (block.thread, *block.mark))


def _tokenizable(text: str) -> str:
    return _UNTOKENIZABLE.sub("\ufffd", text)
