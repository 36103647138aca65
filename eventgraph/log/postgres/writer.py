"""The one connection that a log writes on. It also holds the log's claims.

So a transaction can commit only while the claims of its session stand.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from eventgraph.core.errors import StorageError
from eventgraph.log.postgres.changes import Changes
from eventgraph.log.postgres.server import Parameters, Server, has_ended, rows
from eventgraph.log.postgres.sessions import Session

# Every transaction takes one of these first. Neither keeps a reader waiting.
_BEGIN_BESIDE_OTHERS = "BEGIN; LOCK commits IN ROW EXCLUSIVE MODE"
_BEGIN_ALONE = "BEGIN; LOCK commits IN EXCLUSIVE MODE"


class Writer:
    """Gives its session to one OS thread at a time, and begins a new one after a loss."""

    def __init__(self, server: Server, changes: Changes, *, readonly: bool) -> None:
        self._server, self._changes, self._readonly = server, changes, readonly
        self._lock = threading.RLock()
        self._session: Session | None = None
        self._in_transaction = False

    @contextmanager
    def session(self) -> Iterator[Session]:
        self._server.check_is_open()
        with self._lock:
            session = self._current()
            with self._server.translating(session.connection):
                yield session

    @contextmanager
    def transaction(self, *, alone: bool = False, announce: bool = True) -> Iterator[Session]:
        """Inside another transaction, it is a part of that one."""
        with self.session() as session:
            if self._in_transaction:
                yield session
                return
            connection = session.connection
            try:
                self._in_transaction = True
                connection.execute(_BEGIN_ALONE if alone else _BEGIN_BESIDE_OTHERS, prepare=False)
                yield session
                if connection.info.transaction_status is TransactionStatus.INERROR:
                    raise StorageError(f"A change to {self._server.label!r} failed, and is undone.")
                # Transactions that notify commit one at a time, flush and all. So this follows the
                # commit, but in the same message, which the server finishes even if we are killed.
                notify = self._changes.notify if announce else ""
                connection.execute(f"COMMIT; {notify}", prepare=False)
            finally:
                self._in_transaction = False
                _settle(session)
        if announce:
            self._changes.advance()

    def rows(self, sql: str, parameters: Parameters = None) -> list[Any]:
        with self.session() as session:
            return rows(session.connection, sql, parameters)

    def claim(self) -> str:
        """An event loop calls it, so it does not wait for a commit that is under way."""
        self._server.check_is_open()
        session = self._session
        if self._lock.acquire(blocking=session is None or session.connection.closed):
            try:
                session = self._current()
            finally:
                self._lock.release()
        assert session
        return session.claim()

    def gave(self, owner: str) -> bool:
        return self._session is not None and self._session.gave(owner)

    def resign(self, owner: str) -> None:
        with self._lock:
            if (session := self._session) and session.gave(owner):
                try:
                    session.resign(owner)
                except psycopg.Error:
                    session.connection.close()  # The only other way to give a claim up.

    def close(self) -> None:
        with self._lock:
            if self._session:
                self._session.end()

    def _current(self) -> Session:
        self._server.check_is_open()
        if self._readonly:
            raise StorageError(f"The log {self._server.label!r} is open read-only.")
        if old := self._session:
            if self._in_transaction or not has_ended(old.connection):
                return old
            old.connection.close()
        new = Session(self._server.connect(readonly=False))
        try:
            with self._server.translating(new.connection):
                new.begin()
        except BaseException:
            new.connection.close()
            raise
        self._session = new
        return new


def _settle(session: Session) -> None:
    """Leave the connection idle or closed, even after Ctrl-C in the middle of a statement."""
    connection = session.connection
    if connection.info.transaction_status is TransactionStatus.IDLE:
        return
    with suppress(psycopg.Error):
        while connection.pgconn.get_result():
            pass
        connection.execute("ROLLBACK")
        return
    connection.close()
