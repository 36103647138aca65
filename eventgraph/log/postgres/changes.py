"""Waiting for a commit: every writer notifies, and one connection listens."""

import os
import selectors
import socket
import threading
from contextlib import closing, suppress

from eventgraph.core.errors import StorageError
from eventgraph.log.postgres.server import Connection, Server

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
        with self._changed:
            self._version += 1
            self._changed.notify_all()

    def wait(self, seen: object, timeout: float) -> int:
        self._start()
        with self._changed:
            self._changed.wait_for(
                lambda: self._version != seen or self._server.closed,
                min(timeout, threading.TIMEOUT_MAX),
            )
            self._server.check_is_open()
            return self._version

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
                self._stop, stopped = socket.socketpair()
                threading.Thread(
                    target=self._listen,
                    args=(connection, stopped),
                    name="eventgraph-listener",
                    daemon=True,
                ).start()

    def _connect(self) -> Connection | None:
        connection = None
        try:
            connection = self._server.connect(readonly=True)
            with self._server.translating(connection):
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
                        self._follow(connection, selector)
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
