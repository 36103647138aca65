"""The few connections that all of a log's reads share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from eventgraph.core.errors import StorageError
from eventgraph.log.postgres.server import Connection, Parameters, Server, TransientError, rows

READERS_MAX = 4
_PATIENCE_S = 0.1

# Callers hear of a lost connection by an error. Without this, the pool would print it as well.
logging.getLogger("psycopg.pool").addHandler(logging.NullHandler())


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


class Readers:
    def __init__(self, server: Server) -> None:
        self._server, self._connector = server, _Connector(server)
        # It tries only when asked, so no back-off delays the first read after an outage.
        self._pool = ConnectionPool(
            connection_class=cast(type[Connection], self._connector),
            min_size=0,
            max_size=READERS_MAX,
            reconnect_timeout=0,
            num_workers=1,
            open=True,
        )

    def rows(self, sql: str, parameters: Parameters = None) -> list[Any]:
        for _ in range(READERS_MAX):  # After a restart, each idle connection fails once.
            with suppress(TransientError), self.connection() as connection:
                return rows(connection, sql, parameters)
        with self.connection() as connection:
            return rows(connection, sql, parameters)

    @contextmanager
    def connection(self) -> Iterator[Connection]:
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
            with suppress(PoolTimeout, PoolClosed):
                return self._pool.getconn(_PATIENCE_S)
            if (failure := self._connector.failure) is not earlier:
                raise StorageError(str(failure))
