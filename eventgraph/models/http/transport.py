"""The two drivers that carry a call over httpx, which no other module imports.

Every attempt has a connection of its own. A handshake costs little beside a model's reply, and
so nothing needs closing, nothing belongs to one event loop or process, and no request is left
in doubt merely because an idle connection had gone stale.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import httpx

from eventgraph.models.http.attempt import Attempt
from eventgraph.models.http.call import Call
from eventgraph.models.http.endpoint import is_loopback
from eventgraph.models.reply import Reply

_CONNECT_TIMEOUT_S = 10.0
_BEFORE_SENDING = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)

# Loading the certificates is nearly all that a client costs to build.
_tls_context = cache(httpx.create_ssl_context)


def send(call: Call) -> Reply:
    """Carry out `call`, blocking."""
    while True:
        attempt = call.attempt()
        with (
            _reporting_to(attempt),
            httpx.Client(**_client_options(call)) as client,
            client.stream("POST", call.endpoint.url, content=call.body) as response,
        ):
            attempt.begin(response.status_code, response.headers)
            for chunk in response.iter_bytes():
                attempt.feed(chunk)
                if attempt.done:
                    break
        if isinstance(verdict := call.judge(attempt), Reply):
            return verdict
        time.sleep(verdict)


async def asend(call: Call) -> Reply:
    """Carry out `call` on the running event loop. Cancelling it closes the connection."""
    while True:
        attempt = call.attempt()
        with _reporting_to(attempt):
            async with (
                httpx.AsyncClient(**_client_options(call)) as client,
                client.stream("POST", call.endpoint.url, content=call.body) as response,
            ):
                attempt.begin(response.status_code, response.headers)
                async for chunk in response.aiter_bytes():
                    attempt.feed(chunk)
                    if attempt.done:
                        break
        if isinstance(verdict := call.judge(attempt), Reply):
            return verdict
        await asyncio.sleep(verdict)


def _client_options(call: Call) -> dict[str, Any]:
    timeout_s = call.patience.timeout_s
    return {
        "headers": {"content-type": "application/json", **call.endpoint.headers},
        "timeout": httpx.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_TIMEOUT_S)),
        "verify": _tls_context(),
        "trust_env": not is_loopback(call.endpoint.host),  # HTTP_PROXY would capture it too.
    }


@contextmanager
def _reporting_to(attempt: Attempt) -> Iterator[None]:
    """Hand over httpx's errors as text alone, since the objects hold the request and its key."""
    try:
        yield
    except httpx.RequestError as error:
        attempt.fail(
            f"{type(error).__name__} {error}",
            sent=not isinstance(error, _BEFORE_SENDING),
            timed_out=isinstance(error, httpx.TimeoutException),
        )
