"""Reaching the server, and its errors in our words. None of them leads to a password."""

import os
import re
import selectors
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from typing import Any, TypeAlias

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from eventgraph.core.errors import CorruptLog, StorageError
from eventgraph.log import ctrl_c
from eventgraph.log.locations import Address, malformed_url
from eventgraph.log.store import FORMAT_VERSION

Connection: TypeAlias = psycopg.Connection[tuple[Any, ...]]
Parameters: TypeAlias = Mapping[str, Any] | None

LOCK_TIMEOUT_S = 60

# With these, each side notices within half a minute that the other's machine is gone.
_DEFAULT_OPTIONS = {
    "fallback_application_name": "eventgraph",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}
# A role or a database may have set time-outs that would cut a wait or a backup short.
_SETTINGS = f"""
SET statement_timeout = 0; SET idle_session_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SELECT set_config('transaction_timeout', '0', false)
WHERE current_setting('transaction_timeout', true) IS NOT NULL;  -- Since PostgreSQL 17.
SET eventgraph.format = {FORMAT_VERSION};
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
SET tcp_user_timeout = 25000;
SET search_path = eventgraph;
SET default_transaction_isolation = 'read committed';
SET lock_timeout = '{LOCK_TIMEOUT_S}s';
SET jit = off;
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off';
"""
LOCK_OUT_FORMAT_1 = """
CREATE OR REPLACE FUNCTION refuse_format_1() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    RAISE 'a later release has migrated it. Upgrade eventgraph, and start this process again';
END $$;
CREATE OR REPLACE TRIGGER refuse_format_1 BEFORE INSERT OR UPDATE OR DELETE ON commits
WHEN (coalesce(current_setting('eventgraph.format', true), '') = '')
EXECUTE FUNCTION refuse_format_1()
"""
"""For a migration: release 0.1 checks the format only as it opens a log, and may have it open."""

_BACKEND = "SET LOCAL statement_timeout = 0; SELECT pg_backend_pid()"
_POOLER_ROUNDS = 8
_CONNECT_TIMEOUT_S = "10"
_DAMAGE = errors.UndefinedTable, errors.UndefinedColumn, errors.DataCorrupted, errors.IndexCorrupted

ctrl_c.interruptible.add(psycopg.Connection.wait.__code__)  # It cancels the statement.


class TransientError(StorageError):
    """The connection broke, or the server ended a deadlock. Another try may succeed."""


class Server:
    """One database, as one open log reaches it."""

    def __init__(self, address: Address) -> None:
        self.label = address.url
        self._secrets: dict[str, Any] = address.secrets
        self.closed, self._pid = False, os.getpid()
        self._options: dict[str, Any] = {}
        self._keeps_sessions = False
        with suppress(psycopg.Error, UnicodeError):  # It may quote a mistyped password.
            given = conninfo_to_dict(address.url)
            given.pop("client_encoding", None)
            timeout = os.environ.get("PGCONNECT_TIMEOUT", _CONNECT_TIMEOUT_S)
            self._options = {"connect_timeout": timeout, **_DEFAULT_OPTIONS, **given}
        if not self._options:
            raise malformed_url()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the log."""
        return self._pid != os.getpid()

    def check_is_open(self) -> None:
        if self.is_inherited:
            raise StorageError(
                f"The log {self.label!r} was opened before this process was forked, and its "
                "connections cannot be shared. Open the log in each process."
            )
        if self.closed:
            raise StorageError(f"The log {self.label!r} is closed. Open it again.")

    def connect(self, *, readonly: bool) -> Connection:
        connection = self._reach()
        try:
            with self.translating(connection):
                if not self._keeps_sessions:
                    self._check_keeps_sessions(connection)
                connection.execute(_SETTINGS + "SET default_transaction_read_only = on" * readonly)
        except BaseException:
            connection.close()
            raise
        return connection

    @contextmanager
    def translating(self, connection: Connection) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise self._translate(error, connection) from error

    def _reach(self) -> Connection:
        try:
            return psycopg.connect(
                autocommit=True, client_encoding="UTF8", **self._options, **self._secrets
            )
        except (psycopg.Error, UnicodeError) as error:
            reason = _reason(error)
        # Out here it has no cause: psycopg's error, and the frames behind it, hold the password.
        advice = (
            "Give the password in the URL, in $PGPASSWORD or in ~/.pgpass"
            if "password" in reason
            else "Check the URL, and that the server is running"
        )
        raise StorageError(f"The log {self.label!r} cannot be reached: {reason}. {advice}.")

    def _check_keeps_sessions(self, connection: Connection) -> None:
        """Refuse a pooler that shares sessions, before anything is set that others would inherit.

        A pooler makes up the process id that it greets a client with. Behind one in session mode,
        two clients each keep a server process of their own, however they take turns.
        """
        if (own := _backend(connection)) != connection.info.backend_pid:
            with closing(self._reach()) as second:
                other = _backend(second)
                turns = [(second, other), (connection, own), (connection, own)] * _POOLER_ROUNDS
                if own == other or any(_backend(each) != pid for each, pid in turns):
                    raise StorageError(
                        f"The log {self.label!r} is behind a pooler in transaction or statement "
                        "mode, where a runner cannot hold its claim. Connect to the server "
                        "itself, or through a pool in session mode."
                    )
        self._keeps_sessions = True

    def _translate(self, error: psycopg.Error, connection: Connection) -> StorageError:
        log, reason = f"The log {self.label!r}", _reason(error)
        if connection.closed or isinstance(error, errors.DeadlockDetected):
            return TransientError(
                f"{log} was cut off: {reason}. A write under way may have been stored or not. "
                "Once the server answers, recover the thread."
            )
        if isinstance(error, _DAMAGE):
            return CorruptLog(
                f"{log} is damaged ({reason}). If only a cache is lost, `rebuild` repairs it. "
                "Otherwise restore it from a backup."
            )
        if isinstance(error, errors.DiskFull):
            advice = "the server's disk is full. Make room, then recover the thread"
        elif isinstance(error, errors.LockNotAvailable):
            advice = f"another program has kept it locked for {LOCK_TIMEOUT_S} s. End that program"
        elif isinstance(error, errors.QueryCanceled):
            advice = f"{reason}. Try again, or recover the thread"
        elif isinstance(error, errors.InsufficientPrivilege | errors.ReadOnlySqlTransaction):
            advice = f"{reason}. Check the role's privileges, and that the server is the primary"
        else:
            advice = f"{reason}. Check the server, which must be PostgreSQL 14 or newer"
        return StorageError(f"{log} cannot be used: {advice}.")


def _backend(connection: Connection) -> int:
    """The id of the server's process that answers now."""
    cursor = connection.execute(_BACKEND, prepare=False)
    cursor.nextset()
    return int(cursor.fetchall()[0][0])


def rows(connection: Connection, sql: str, parameters: Parameters = None) -> list[Any]:
    """Run a statement whose parameters are written `:name`, as they are for SQLite."""
    cursor = connection.execute(_with_placeholders(sql), parameters, binary=True)
    return cursor.fetchall() if cursor.rownumber is not None else []


@lru_cache(maxsize=256)
def _with_placeholders(sql: str) -> str:
    return re.sub(r"(?<!:):([a-z_]+)", r"%(\1)s", sql)  # "::" is a cast.


def value(connection: Connection, sql: str, parameters: Parameters = None) -> Any:
    """The first column of the first row, or None."""
    return next((row[0] for row in rows(connection, sql, parameters)), None)


def has_ended(connection: Connection) -> bool:
    """Whether the server has closed an idle connection. While it is silent, nothing is sent."""
    with suppress(psycopg.Error), selectors.DefaultSelector() as selector:
        selector.register(connection.fileno(), selectors.EVENT_READ)
        if selector.select(0):
            connection.execute("")
        return False
    return True


def _reason(error: Exception) -> str:
    primary = error.diag.message_primary if isinstance(error, psycopg.Error) else None
    return " ".join((primary or str(error)).partition("\n")[0].split()).rstrip(".")
