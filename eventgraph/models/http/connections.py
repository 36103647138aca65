"""Connections that outlive a call, and need no closing.

A client is lent to one attempt at a time, so it holds at most one connection, and one that an
error or a cancellation leaves in an unknown state is simply closed. A shared httpx client would
instead queue its hundred-and-first call, and scan all its connections for each.
"""

import asyncio
import atexit
import os
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from typing import Generic, TypeVar

import httpx

from eventgraph.models.http.endpoint import Endpoint, is_loopback

Client = TypeVar("Client", httpx.Client, httpx.AsyncClient)

IDLE_S_MAX = 4.0
"""Many servers hang up after five seconds, and a request must not cross that on the wire."""
IDLE_CLIENTS_MAX = 32

# Loading the certificates is nearly all that a client costs to build.
_tls_context = cache(httpx.create_ssl_context)


class _Shelf(Generic[Client]):
    """Idle clients, oldest first, each with its URL and the time when it was put back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[Client, str, float]] = []

    def take(self, endpoint: Endpoint) -> Client | None:
        wanted = str(endpoint)
        with self._lock:
            for index, (client, url, _) in reversed(list(enumerate(self._idle))):
                if url == wanted:
                    del self._idle[index]
                    return client
        return None

    def put(self, endpoint: Endpoint, client: Client) -> None:
        client.cookies.clear()  # The next call may be another account's.
        with self._lock:
            self._idle.append((client, str(endpoint), time.monotonic()))

    def evict(self, *, keep: int) -> Iterator[Client]:
        """Give up the clients that have idled for too long, and all but the newest `keep`."""
        while True:
            with self._lock:
                stale = self._idle and time.monotonic() - self._idle[0][2] > IDLE_S_MAX
                if not stale and len(self._idle) <= keep:
                    return
                client, _, _ = self._idle.pop(0)
            yield client

    def after_fork(self) -> None:
        self._lock = threading.Lock()


_shelf = _Shelf[httpx.Client]()
_loops: dict[
    asyncio.AbstractEventLoop, tuple[_Shelf[httpx.AsyncClient], AsyncGenerator[None, None]]
] = {}


@contextmanager
def borrowed(endpoint: Endpoint, *, fresh: bool) -> Iterator[httpx.Client]:
    """A client for one exchange. A `fresh` one has not been used, and will not be again."""
    _trim(IDLE_CLIENTS_MAX)
    client = (None if fresh else _shelf.take(endpoint)) or _new(httpx.Client, endpoint)
    reusable = False
    try:
        yield client
        reusable = not fresh
    finally:
        if reusable:
            _shelf.put(endpoint, client)
            _trim(IDLE_CLIENTS_MAX)
        else:
            client.close()


@asynccontextmanager
async def aborrowed(endpoint: Endpoint, *, fresh: bool) -> AsyncIterator[httpx.AsyncClient]:
    """`borrowed`, from the running loop's own clients."""
    shelf = await _shelf_of_loop()
    await _atrim(shelf, IDLE_CLIENTS_MAX)
    client = (None if fresh else shelf.take(endpoint)) or _new(httpx.AsyncClient, endpoint)
    reusable = False
    try:
        yield client
        reusable = not fresh
    finally:
        if reusable:
            shelf.put(endpoint, client)
            await _atrim(shelf, IDLE_CLIENTS_MAX)
        else:
            await client.aclose()


def _new(kind: type[Client], endpoint: Endpoint) -> Client:
    try:
        # HTTP_PROXY would capture a loopback address too.
        return kind(verify=_tls_context(), trust_env=not is_loopback(endpoint.host))
    except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
        raise httpx.ConnectError(f"from the proxy or SSL_CERT variables: {error}") from None


def _trim(keep: int) -> None:
    for client in _shelf.evict(keep=keep):
        client.close()


async def _atrim(shelf: _Shelf[httpx.AsyncClient], keep: int) -> None:
    for client in shelf.evict(keep=keep):
        await client.aclose()


async def _shelf_of_loop() -> _Shelf[httpx.AsyncClient]:
    loop = asyncio.get_running_loop()
    if loop not in _loops:
        for other in list(_loops):
            if other.is_closed():
                _loops.pop(other, None)
        shelf = _Shelf[httpx.AsyncClient]()
        closer = _emptying(shelf)
        _loops[loop] = shelf, closer
        await anext(closer)
    return _loops[loop][0]


async def _emptying(shelf: _Shelf[httpx.AsyncClient]) -> AsyncGenerator[None, None]:
    """A loop has no exit hook, but `asyncio.run` closes the generators that are still open."""
    try:
        yield
    finally:
        await _atrim(shelf, 0)


def _leave_to_parent() -> None:
    _shelf.after_fork()
    _trim(0)  # This closes the child's descriptors, and sends nothing.


atexit.register(_trim, 0)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
