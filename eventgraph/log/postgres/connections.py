"""The connections of one open log: one to write, a small pool to read, and one to listen.

The writer's session also holds the log's claims, as advisory locks. So a transaction can commit
only while the claims that it is made under still stand.
"""

import logging
import os
import selectors
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from itertools import count
from typing import Any, cast

import psycopg
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from eventgraph.core.errors import StorageError
from eventgraph.log import ctrl_c
from eventgraph.log.postgres.server import (
    Connection,
    Parameters,
    Server,
    TransientError,
    has_ended,
    rows,
)
from eventgraph.log.store import read_only

# Who is alive. A session holds an advisory lock, which the server frees when the session ends.
#
# An owner is named `token.serial`: the token names the session's lock, and the serial one running
# call. A lock named after the owner itself says that it gave up without telling the log.


IS_ALIVE = """
SELECT pg_is_in_recovery()
       OR NOT pg_try_advisory_xact_lock_shared(:token)
          AND pg_try_advisory_xact_lock_shared(:owner)
"""
"""Whether an owner is alive. Run it on any connection but the owner's, with `lock_keys`.

A replica does not see the primary's locks, so it never declares an owner dead.
"""

RESIGNED_MAX = 32
"""The server has room for only so many locks, so beyond this the needless ones are freed."""

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def lock_keys(owner: str) -> dict[str, int]:
    return {"token": _key(owner.rpartition(".")[0]), "owner": _key(owner)}


class Session:
    """A connection, and the claims that last as long as it does. A token is never used again."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._token, self._serials = os.urandom(8).hex(), count(1)
        self._resigned: list[str] = []
        self._sweep_at = RESIGNED_MAX
        _sessions.add(self)

    def begin(self) -> None:
        self._lock(self._token)

    def claim(self) -> str:
        return f"{self._token}.{next(self._serials)}"

    def gave(self, owner: str) -> bool:
        """Whether the claim was made in this session."""
        return owner.startswith(f"{self._token}.")

    def resign(self, owner: str) -> None:
        self._lock(owner)
        self._resigned.append(owner)
        if len(self._resigned) >= self._sweep_at:
            self._sweep()

    def end(self) -> None:
        # The server would free the locks only a moment after `close` has returned.
        with suppress(psycopg.Error):
            self.connection.execute("SELECT pg_advisory_unlock_all()")
        self.connection.close()

    def _lock(self, name: str) -> None:
        rows(self.connection, "SELECT FROM pg_advisory_lock(:key)", {"key": _key(name)})

    def _sweep(self) -> None:
        """Forget the owners that no thread has. The latest may still have a commit queued."""
        sql = "SELECT owner FROM summaries WHERE status != 'completed' AND owner IS NOT NULL"
        needed = {owner for (owner,) in rows(self.connection, sql)}
        old = self._resigned[: -RESIGNED_MAX // 2]
        needless = {owner for owner in old if owner.encode() not in needed}
        sql = "SELECT pg_advisory_unlock(key) FROM unnest(:keys::bigint[]) AS key"
        rows(self.connection, sql, {"keys": [_key(owner) for owner in needless]})
        self._resigned = [owner for owner in self._resigned if owner not in needless]
        self._sweep_at = len(self._resigned) + RESIGNED_MAX // 2


def _key(name: str) -> int:
    return int.from_bytes(sha256(name.encode(errors="surrogatepass")).digest()[:8], signed=True)


def _disown_after_fork() -> None:
    # A child shares its parent's sockets, and would keep a dead parent looking alive.
    for session in list(_sessions):
        if not session.connection.closed:
            with open(os.devnull) as nothing:  # noqa: PTH123
                os.dup2(nothing.fileno(), session.connection.fileno(), inheritable=False)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_after_fork)


# The few connections that all of a log's reads share.


READERS_MAX = 4
_POOL_WAIT_S = 0.1

# Callers hear of a lost connection by an error. Without this, the pool would print it as well.
logging.getLogger("psycopg.pool").addHandler(logging.NullHandler())


def _no_os_thread(server: Server) -> StorageError:
    return StorageError(
        f"The log {server.label!r} needs another OS thread, and the system refused it. Raise this "
        "process's limit on threads or memory."
    )


class _Connector:
    """Stands in for the pool's connection class, since the pool does not say why it failed."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.failure: StorageError | None = None

    def connect(self, _conninfo: str) -> Connection:
        try:
            return self._server.connect(readonly=True)
        except StorageError as error:
            self.failure = error
            raise


class ReadPool:
    def __init__(self, server: Server) -> None:
        self._server, self._connector = server, _Connector(server)
        # It tries only when asked, so no back-off delays the first read after an outage.
        self._pool = ConnectionPool(
            connection_class=cast(type[Connection], self._connector),
            min_size=0,
            max_size=READERS_MAX,
            reconnect_timeout=0,
            num_workers=1,
            open=False,
        )
        try:
            self._pool.open()
        except RuntimeError as error:
            self.close()
            raise _no_os_thread(server) from error

    def rows(self, sql: str, parameters: Parameters = None) -> list[Any]:
        for _ in range(READERS_MAX):  # After a restart, each idle connection fails once.
            with suppress(TransientError), self.connection() as connection:
                return rows(connection, sql, parameters)
        with self.connection() as connection:
            return rows(connection, sql, parameters)

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        with ctrl_c.deferred:
            connection = self._take()
            try:
                with self._server.translating(connection):
                    yield connection
            finally:
                self._pool.putconn(connection)

    def close(self) -> None:
        with suppress(RuntimeError):  # The collector may call this on a thread of the pool.
            self._pool.close(timeout=1)

    def _take(self) -> Connection:
        earlier = self._connector.failure
        while True:
            self._server.check_is_open()
            ctrl_c.deferred.check()
            with suppress(PoolTimeout, PoolClosed):
                return self._pool.getconn(_POOL_WAIT_S)
            if (failure := self._connector.failure) is not earlier:
                raise StorageError(str(failure))


# Waiting for a commit: every writer notifies, and one connection listens.


_RECONNECT_S = 0.25


class Changes:
    """Counts commits. It listens from the first `wait` on, so a log that never waits pays nothing.

    An outage raises nothing here. Its end counts as a commit, since some may have gone unheard.
    """

    def __init__(self, server: Server) -> None:
        self._server, self._sender = server, os.urandom(8).hex()
        self.notify = f"NOTIFY eventgraph, '{self._sender}'"
        """What a writer runs after its commit. It then calls `advance`."""
        self._version = 0
        self._changed = threading.Condition()
        self._starting = threading.Lock()
        self._stop: socket.socket | None = None

    def advance(self) -> None:
        with ctrl_c.deferred, self._changed:
            self._version += 1
            self._changed.notify_all()

    def wait(self, seen: object, timeout: float) -> int:
        self._start()
        deadline = time.monotonic() + timeout
        while True:
            with ctrl_c.deferred, self._changed:
                self._server.check_is_open()
                left = deadline - time.monotonic()
                if self._version != seen or left <= 0:
                    return self._version
                self._changed.wait(min(left, ctrl_c.WAIT_SLICE_S))

    def close(self) -> None:
        with self._starting:
            if self._stop:
                with suppress(OSError), self._stop:
                    self._stop.shutdown(socket.SHUT_RDWR)  # A forked child may have it open too.
        self.advance()

    def _start(self) -> None:
        self._server.check_is_open()
        with self._starting:
            if self._stop is None and not self._server.closed:
                connection = self._connect()  # Here, so that the caller misses no later commit.
                with ctrl_c.deferred:
                    self._stop = self._start_listener(connection)

    def _start_listener(self, connection: Connection | None) -> socket.socket:
        """Gives the socket whose closing stops it."""
        stop, stopped = socket.socketpair()
        try:
            threading.Thread(
                target=self._listen,
                args=(connection, stopped),
                name="eventgraph-listener",
                daemon=True,
            ).start()
        except RuntimeError as error:
            stop.close()
            stopped.close()
            if connection:
                connection.close()
            raise _no_os_thread(self._server) from error
        return stop

    def _connect(self) -> Connection | None:
        connection = None
        try:
            connection = self._server.connect(readonly=True)
            with self._server.translating(connection):
                if not _is_replica(connection):
                    connection.execute("LISTEN eventgraph")
        except StorageError:
            if connection:
                connection.close()
            return None
        self.advance()
        return connection

    def _listen(self, connection: Connection | None, stopped: socket.socket) -> None:
        with stopped, selectors.DefaultSelector() as selector:
            selector.register(stopped, selectors.EVENT_READ)
            while True:
                if connection:
                    with closing(connection), suppress(StorageError):
                        follow = self._poll if _is_replica(connection) else self._follow
                        follow(connection, selector)
                if selector.select(_RECONNECT_S):
                    return
                connection = self._connect()

    def _follow(self, connection: Connection, selector: selectors.BaseSelector) -> None:
        """Until the connection breaks, or the log is closed."""
        key = selector.register(connection.fileno(), selectors.EVENT_READ)
        try:
            with self._server.translating(connection):
                while not self._server.closed:
                    if {each.payload for each in connection.notifies(timeout=0)} - {self._sender}:
                        self.advance()
                    selector.select()
        finally:
            selector.unregister(key.fd)

    def _poll(self, connection: Connection, selector: selectors.BaseSelector) -> None:
        """A replica gets no notifications, so whatever it replays counts, until it is promoted."""
        seen = None
        with self._server.translating(connection):
            while _is_replica(connection) and not selector.select(_RECONNECT_S):
                if (replayed := rows(connection, "SELECT pg_last_wal_replay_lsn()::text")) != seen:
                    seen = replayed
                    self.advance()


def _is_replica(connection: Connection) -> bool:
    """As the server last said, so it costs no query."""
    return connection.info.parameter_status("in_hot_standby") == "on"


# The one connection that a log writes on.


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
        with ctrl_c.deferred:
            ctrl_c.acquire(self._lock)
            try:
                session = self._current()
                with self._server.translating(session.connection):
                    yield session
            finally:
                self._lock.release()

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
        with ctrl_c.deferred:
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
            raise read_only(self._server.label)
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
    if _is_idle(connection):
        return
    try:
        with suppress(psycopg.Error):
            while connection.pgconn.get_result():
                pass
            connection.execute("ROLLBACK")
    finally:
        if not _is_idle(connection):
            connection.close()


def _is_idle(connection: Connection) -> bool:
    return connection.info.transaction_status is TransactionStatus.IDLE
