"""The two drivers that carry a call over httpx."""

import asyncio
import socket
import ssl
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import aclosing, closing, contextmanager, suppress
from typing import Any

import httpx

from eventgraph.models.http.attempt import Attempt
from eventgraph.models.http.call import Call
from eventgraph.models.http.connections import aborrowed, borrowed
from eventgraph.models.reply import Reply

_CONNECT_TIMEOUT_S = 10.0
_TIMEOUT_S_MAX = 1e6  # A socket refuses infinity.
_LINGER_S = 0.1
"""How long the end of a body may trail its reply. Only a body that ends frees its connection."""
_PROBE_AFTER_S = 60

_BEFORE_SENDING = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.InvalidURL)
_FAILURES = (httpx.RequestError, httpx.InvalidURL, ssl.SSLError)  # httpx lets the last through.


def send(call: Call) -> Reply:
    """Carry out `call`, blocking."""
    while True:
        attempt = call.attempt()
        # Fed out here, so that an error of `on_delta` is never taken for the connection's.
        with closing(_exchange(call, attempt)) as chunks:
            for chunk in chunks:
                attempt.feed(chunk)
        if isinstance(verdict := call.judge(attempt), Reply):
            return verdict
        time.sleep(verdict)


async def asend(call: Call) -> Reply:
    """Carry out `call` on the running event loop. Cancelling it closes the connection."""
    while True:
        attempt = call.attempt()
        async with aclosing(_aexchange(call, attempt)) as chunks:
            async for chunk in chunks:
                attempt.feed(chunk)
        if isinstance(verdict := call.judge(attempt), Reply):
            return verdict
        await asyncio.sleep(verdict)


def _exchange(call: Call, attempt: Attempt) -> Generator[bytes, None, None]:
    with (
        _reporting_to(attempt),
        borrowed(call.endpoint, fresh=call.is_on_last_attempt) as client,
        client.stream(**_request(call), extensions={"trace": _keep_alive}) as response,
    ):
        attempt.begin(response.status_code, response.headers)
        chunks = response.iter_raw()  # httpx would unpack a compressed chunk whole, however large.
        for chunk in chunks:
            yield chunk
            if attempt.done:
                _linger(response, chunks)
                return


async def _aexchange(call: Call, attempt: Attempt) -> AsyncGenerator[bytes, None]:
    with _reporting_to(attempt):
        async with (
            aborrowed(call.endpoint, fresh=call.is_on_last_attempt) as client,
            client.stream(**_request(call), extensions={"trace": _akeep_alive}) as response,
        ):
            attempt.begin(response.status_code, response.headers)
            chunks = response.aiter_raw()
            async for chunk in chunks:
                yield chunk
                if attempt.done:
                    await _alinger(chunks)
                    return


def _request(call: Call) -> dict[str, Any]:
    timeout = min(call.patience.timeout, _TIMEOUT_S_MAX)
    usual = {"content-type": "application/json", "accept-encoding": "gzip"}
    return {
        "method": "POST",
        "url": call.endpoint.url,
        "content": call.body,
        "headers": usual | call.endpoint.headers,
        "timeout": httpx.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT_S)),
    }


def _linger(response: httpx.Response, chunks: Iterator[bytes]) -> None:
    def hang_up() -> None:  # httpx cannot shorten the time-out of a body that has begun.
        connection = response.extensions["network_stream"].get_extra_info("socket")
        with suppress(OSError):  # Not its own method, which under TLS is unsafe during a read.
            socket.socket.shutdown(connection, socket.SHUT_RDWR)

    timer = threading.Timer(_LINGER_S, hang_up)
    timer.start()
    try:
        with suppress(*_FAILURES):
            next(chunks, None)
    finally:
        timer.cancel()
        timer.join()


async def _alinger(chunks: AsyncIterator[bytes]) -> None:
    with suppress(TimeoutError, *_FAILURES):
        async with asyncio.timeout(_LINGER_S):
            await anext(chunks, None)


def _keep_alive(event: str, details: dict[str, Any]) -> None:
    """Routers forget a connection that is silent for minutes, as one is while a model thinks."""
    if event.endswith(".connect_tcp.complete"):
        connection = details["return_value"].get_extra_info("socket")
        with suppress(OSError, AttributeError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            idle = getattr(socket, "TCP_KEEPALIVE", None) or socket.TCP_KEEPIDLE  # macOS, others.
            connection.setsockopt(socket.IPPROTO_TCP, idle, _PROBE_AFTER_S)


async def _akeep_alive(event: str, details: dict[str, Any]) -> None:
    _keep_alive(event, details)


@contextmanager
def _reporting_to(attempt: Attempt) -> Iterator[None]:
    """Hand over httpx's errors as text alone, since the objects hold the request and its key."""
    try:
        yield
    except _FAILURES as error:
        attempt.fail(
            f"{type(error).__name__} {error}",
            sent=not isinstance(error, _BEFORE_SENDING),
            timed_out=isinstance(error, httpx.TimeoutException),
        )
