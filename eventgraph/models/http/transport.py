"""The sync and the async driver that carry an `HttpCall` over httpx, and their idle connections.

Connections outlive a call, and need no closing. A client is lent to one attempt at a time, so it
holds at most one connection, and one that an error or a cancellation leaves in an unknown state is
simply closed. A shared httpx client would instead queue its hundred-and-first call, and scan all
its connections for each.

A connection is reused if it has been idle for under four seconds, and threads share up to 32. An
attempt with no retry left opens a new one, so a server that closes an idle one never fails a call.
"""

import asyncio
import atexit
import os
import socket
import ssl
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import aclosing, asynccontextmanager, closing, contextmanager, suppress
from functools import cache
from typing import Any, Generic, TypeVar

import httpx

from eventgraph.engine.pool import on_worker
from eventgraph.log import clock
from eventgraph.models.http.call import HttpCall
from eventgraph.models.http.exchange import Endpoint, HttpExchange, is_loopback
from eventgraph.models.messages import Reply
from eventgraph.models.provider import on_retry

_CONNECT_TIMEOUT_S = 10.0
_TIMEOUT_S_MAX = 1e6  # A socket refuses infinity.
LINGER_S = 0.1
"""How long the end of a body may trail its reply. Only a body that ends frees its connection."""
_PROBE_AFTER_S = 60

_BEFORE_SENDING = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.InvalidURL)
_FAILURES = (httpx.RequestError, httpx.InvalidURL, ssl.SSLError)  # httpx lets the last through.


def send(call: HttpCall, sleep: Callable[[float], object] = clock.sleep) -> Reply:
    """Carry out `call`, blocking."""
    while True:
        attempt = call.attempt()
        # Fed out here, so that an error of `on_delta` is never taken for the connection's.
        with closing(_exchange(call, attempt)) as chunks:
            for chunk in chunks:
                attempt.feed(chunk)
        if isinstance(verdict := call.judge(attempt), Reply):
            return verdict
        if call.retry and (report := on_retry.get()):
            report(call.retry)
        sleep(verdict)


async def asend(
    call: HttpCall, sleep: Callable[[float], Awaitable[object]] = clock.asleep
) -> Reply:
    """Carry out `call` on the running event loop. Cancelling it closes the connection."""
    while True:
        attempt = call.attempt()
        async with aclosing(_aexchange(call, attempt)) as chunks:
            async for chunk in chunks:
                attempt.feed(chunk)
        if isinstance(verdict := call.judge(attempt), Reply):
            return verdict
        if call.retry and (report := on_retry.get()):
            await on_worker(report, call.retry)
        await sleep(verdict)


def _exchange(call: HttpCall, attempt: HttpExchange) -> Generator[bytes, None, None]:
    with (
        _reporting_to(attempt),
        _borrowed(call.endpoint, fresh=call.is_on_last_attempt) as client,
        client.stream(**_request(call), extensions={"trace": _keep_alive}) as response,
    ):
        attempt.begin(response.status_code, response.headers)
        chunks = response.iter_raw()  # httpx would unpack a compressed chunk whole, however large.
        for chunk in chunks:
            yield chunk
            if attempt.done:
                _linger(response, chunks)
                return


async def _aexchange(call: HttpCall, attempt: HttpExchange) -> AsyncGenerator[bytes, None]:
    with _reporting_to(attempt):
        async with (
            _aborrowed(call.endpoint, fresh=call.is_on_last_attempt) as client,
            client.stream(**_request(call), extensions={"trace": _akeep_alive}) as response,
        ):
            attempt.begin(response.status_code, response.headers)
            chunks = response.aiter_raw()
            async for chunk in chunks:
                yield chunk
                if attempt.done:
                    await _alinger(chunks)
                    return


def _request(call: HttpCall) -> dict[str, Any]:
    timeout = min(call.limits.timeout, _TIMEOUT_S_MAX)
    usual = {"content-type": "application/json", "accept-encoding": "gzip"}
    return {
        "method": "POST",
        "url": call.endpoint.url,
        "content": call.body,
        "headers": usual | call.headers,
        "timeout": httpx.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT_S)),
    }


def _linger(response: httpx.Response, chunks: Iterator[bytes]) -> None:
    """Wait briefly for the end of a body whose reply is complete, to keep its connection."""

    def hang_up() -> None:  # httpx cannot shorten the time-out of a body that has begun.
        connection = response.extensions["network_stream"].get_extra_info("socket")
        with suppress(OSError):  # An `SSLSocket`'s own `shutdown` is unsafe during a read.
            socket.socket.shutdown(connection, socket.SHUT_RDWR)

    timer = threading.Timer(LINGER_S, hang_up)
    try:
        timer.start()
    except RuntimeError:  # The system has no thread to spare. That costs only the connection.
        return
    try:
        with suppress(*_FAILURES):
            next(chunks, None)
    finally:
        timer.cancel()
        timer.join()


async def _alinger(chunks: AsyncIterator[bytes]) -> None:
    with suppress(TimeoutError, *_FAILURES):
        async with asyncio.timeout(LINGER_S):
            await anext(chunks, None)


def _keep_alive(event: str, details: dict[str, Any]) -> None:
    """Have TCP probe a new connection: routers forget one that is silent while a model thinks.

    This is a trace hook because `socket_options=` needs a transport of our own, and a client that
    is given a transport ignores the environment's proxies.
    """
    if event.endswith(".connect_tcp.complete"):
        connection = details["return_value"].get_extra_info("socket")
        with suppress(OSError, AttributeError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            idle = getattr(socket, "TCP_KEEPALIVE", None) or socket.TCP_KEEPIDLE  # macOS, others.
            connection.setsockopt(socket.IPPROTO_TCP, idle, _PROBE_AFTER_S)


async def _akeep_alive(event: str, details: dict[str, Any]) -> None:
    _keep_alive(event, details)


@contextmanager
def _reporting_to(attempt: HttpExchange) -> Iterator[None]:
    """Hand over httpx's errors as text alone, since the objects hold the request and its key."""
    try:
        yield
    except _FAILURES as error:
        attempt.fail(
            f"{type(error).__name__} {error}",
            sent=not isinstance(error, _BEFORE_SENDING),
            timed_out=isinstance(error, httpx.TimeoutException),
        )


# Idle connections.


Client = TypeVar("Client", httpx.Client, httpx.AsyncClient)

IDLE_S_MAX = 4.0
"""Many servers hang up after five seconds, and a request must not cross that on the wire."""
_IDLE_CLIENTS_MAX = 32

# Loading the certificates is nearly all that a client costs to build.
_tls_context = cache(httpx.create_ssl_context)


class _IdleClients(Generic[Client]):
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


_idle_clients = _IdleClients[httpx.Client]()
_loops: dict[
    asyncio.AbstractEventLoop, tuple[_IdleClients[httpx.AsyncClient], AsyncGenerator[None, None]]
] = {}


@contextmanager
def _borrowed(endpoint: Endpoint, *, fresh: bool) -> Iterator[httpx.Client]:
    """A client for one exchange. A `fresh` one has not been used, and will not be again."""
    _trim(_IDLE_CLIENTS_MAX)
    client = (None if fresh else _idle_clients.take(endpoint)) or _new_client(
        httpx.Client, endpoint
    )
    reusable = False
    try:
        yield client
        reusable = not fresh
    finally:
        if reusable:
            _idle_clients.put(endpoint, client)
            _trim(_IDLE_CLIENTS_MAX)
        else:
            client.close()


@asynccontextmanager
async def _aborrowed(endpoint: Endpoint, *, fresh: bool) -> AsyncIterator[httpx.AsyncClient]:
    """`_borrowed`, from the running loop's own clients."""
    idle = await _idle_of_loop()
    await _atrim(idle, _IDLE_CLIENTS_MAX)
    client = (None if fresh else idle.take(endpoint)) or _new_client(httpx.AsyncClient, endpoint)
    reusable = False
    try:
        yield client
        reusable = not fresh
    finally:
        if reusable:
            idle.put(endpoint, client)
            await _atrim(idle, _IDLE_CLIENTS_MAX)
        else:
            await client.aclose()


def _new_client(kind: type[Client], endpoint: Endpoint) -> Client:
    try:
        # HTTP_PROXY would capture a loopback address too.
        return kind(verify=_tls_context(), trust_env=not is_loopback(endpoint.host))
    except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
        raise httpx.ConnectError(f"from the proxy or SSL_CERT variables: {error}") from None


def _trim(keep: int) -> None:
    for client in _idle_clients.evict(keep=keep):
        client.close()


async def _atrim(idle: _IdleClients[httpx.AsyncClient], keep: int) -> None:
    for client in idle.evict(keep=keep):
        await client.aclose()


async def _idle_of_loop() -> _IdleClients[httpx.AsyncClient]:
    loop = asyncio.get_running_loop()
    if loop not in _loops:
        for other in list(_loops):
            if other.is_closed():
                _loops.pop(other, None)
        idle = _IdleClients[httpx.AsyncClient]()
        closer = _close_at_shutdown(idle)
        _loops[loop] = idle, closer
        await anext(closer)
    return _loops[loop][0]


async def _close_at_shutdown(idle: _IdleClients[httpx.AsyncClient]) -> AsyncGenerator[None, None]:
    """A loop has no exit hook, but `asyncio.run` closes the generators that are still open."""
    try:
        yield
    finally:
        await _atrim(idle, 0)


def _leave_to_parent() -> None:
    _idle_clients.after_fork()
    _trim(0)  # This closes the child's descriptors, and sends nothing.


atexit.register(_trim, 0)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
