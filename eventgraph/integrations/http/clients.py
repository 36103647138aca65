"""The two clients: they move an `Exchange`'s bytes, inside its effect.

An effect covers one `send`, with its redirects and its authentication, so a signed address or a
fresh token is never needed from the log. Event hooks run outside it, and so also in a replay.

A stream must reach its caller before its effect has ended. So that effect runs beside the caller,
on an OS thread or in an asyncio task, and a queue brings the caller the body as it arrives.
"""

import asyncio
import socket
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, closing, contextmanager, nullcontext, suppress
from contextvars import copy_context
from copy import copy
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import httpx2

from eventgraph.engine.context import Context, host_of
from eventgraph.engine.current import closers_of_task, current_context
from eventgraph.engine.host import flight_of
from eventgraph.engine.pool import start_thread
from eventgraph.integrations.http.exchange import (
    BODY_BYTES_MAX,
    Exchange,
    RequestFailed,
    exchange_for,
    too_large,
)
from eventgraph.integrations.http.sessions import check_login


def _recording_context() -> Context | None:
    """None outside a run, and inside a model call, which records this request in its own way."""
    ctx = current_context()
    flight = ctx and flight_of(host_of(ctx))
    return None if flight and flight.call.kind == "model" else ctx


def _extend(body: bytearray, chunk: bytes) -> None:
    body += chunk
    if len(body) > BODY_BYTES_MAX:
        raise too_large("The body of a request")


def _hold(request: httpx2.Request, body: bytearray) -> None:
    """Have the request keep its body, which a file or a generator gives only once."""
    request.stream = httpx2.ByteStream(bytes(body))
    request.read()


def _complete(response: httpx2.Response, began: float, options: dict[str, Any]) -> None:
    """Set what a plain client sets on its responses."""
    response.elapsed = timedelta(seconds=perf_counter() - began)
    response.default_encoding = options.get("default_encoding", "utf-8")


def _abandon(exchange: Exchange) -> None:
    """End the read that the effect's function is waiting in."""
    exchange.is_abandoned = True
    live = exchange.live
    if live and not live.is_closed and live.http_version == "HTTP/1.1":
        with suppress(KeyError, OSError):
            live.extensions["network_stream"].get_extra_info("socket").shutdown(socket.SHUT_RDWR)


@contextmanager
def _closed_with_the_node(close: Callable[[], None]) -> Iterator[None]:
    """A loop that breaks out of an SDK's stream leaves it open, until it is collected."""
    (closers := closers_of_task()).add(close)
    try:
        yield
    finally:
        closers.discard(close)


class RecordingClient(httpx2.Client):
    """What `client` gives."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._options = options

    def send(self, request: httpx2.Request, *, stream: bool = False, **how: Any) -> httpx2.Response:
        if (ctx := _recording_context()) is None:
            return super().send(request, stream=stream, **how)
        for hook in self.event_hooks["request"]:
            hook(request)
        began, content = perf_counter(), bytearray()
        if not isinstance(request.stream, httpx2.SyncByteStream):
            raise RuntimeError("A sync client cannot send a request whose body is async.")
        for chunk in request.stream:
            _extend(content, chunk)
        _hold(request, content)
        exchange = exchange_for(ctx, request, stream=stream)
        body = _SyncBody(exchange, partial(self._open, ctx, request, how))
        body.start()
        response = exchange.response(body)
        _complete(response, began, self._options)
        try:
            for hook in self.event_hooks["response"]:
                hook(response)
            if not stream:
                response.read()
        except BaseException:
            response.close()
            raise
        return response

    def _open(self, ctx: Context, request: httpx2.Request, how: dict[str, Any]) -> httpx2.Response:
        check_login(ctx, request, self, how.get("auth"))
        twin = copy(self)  # It shares the connections and the cookies.
        twin.event_hooks = {}
        return httpx2.Client.send(twin, request, stream=True, **how)


class _SyncBody(httpx2.SyncByteStream):
    """Performs an exchange's effect, and gives the body of its response."""

    def __init__(self, exchange: Exchange, open: Callable[[], httpx2.Response]) -> None:
        self._exchange, self._open = exchange, open
        self._chunks: SimpleQueue[bytes | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def start(self) -> None:
        """Return once there is a response to give."""
        if not self._exchange.is_streamed:
            return self._perform()
        self._exchange.relay = self._chunks.put
        self._thread = threading.Thread(target=copy_context().run, args=[self._perform_beside])
        start_thread(self._thread)
        self._next_chunk()
        return None

    def __iter__(self) -> Iterator[bytes]:
        while self._thread:
            if chunk := self._next_chunk():
                yield chunk
        yield from self._exchange.rest()

    def close(self) -> None:
        """Raises nothing: a pause or a refusal holds for the task whether or not it is raised."""
        if thread := self._thread:
            thread.join(self._exchange.drain_s)
            if thread.is_alive():
                _abandon(self._exchange)
                thread.join()

    def _next_chunk(self) -> bytes | None:
        try:
            chunk = self._chunks.get()
        except KeyboardInterrupt:
            self._thread = None  # So that closing does not wait for the rest.
            raise
        if chunk is None:
            self._join()
        return chunk

    def _join(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            thread.join()
        if self._error:
            raise self._error

    def _perform_beside(self) -> None:
        try:
            with _closed_with_the_node(self.close):
                self._perform()
        except BaseException as error:
            self._error = error
        self._chunks.put(None)

    def _perform(self) -> None:
        exchange = self._exchange
        try:
            exchange.succeed(exchange.effect(self._fetch).perform())
        except RequestFailed as failure:
            exchange.fail(failure)

    def _fetch(self, **_logged: Any) -> Any:
        exchange = self._exchange
        with exchange.connection_errors(), closing(self._open()) as response:
            exchange.begin(response)
            for chunk in response.iter_bytes():
                if not exchange.feed(chunk):
                    break
        return exchange.result()


class AsyncRecordingClient(httpx2.AsyncClient):
    """What `async_client` gives. A connection belongs to one event loop, so each has a pool."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._options = options
        self._pools: dict[asyncio.AbstractEventLoop, _Pool] = {}

    async def send(
        self, request: httpx2.Request, *, stream: bool = False, **how: Any
    ) -> httpx2.Response:
        if (ctx := _recording_context()) is None:
            twin = await self._twin(self.event_hooks)
            return await twin.send(request, stream=stream, **how)
        for hook in self.event_hooks["request"]:
            await hook(request)
        began, content = perf_counter(), bytearray()
        if not isinstance(request.stream, httpx2.AsyncByteStream):
            raise RuntimeError("An async client cannot send a request whose body is sync.")
        async for chunk in request.stream:
            _extend(content, chunk)
        _hold(request, content)
        exchange = exchange_for(ctx, request, stream=stream)
        body = _AsyncBody(exchange, partial(self._open, ctx, request, how))
        await body.start()
        response = exchange.response(body)
        _complete(response, began, self._options)
        try:
            for hook in self.event_hooks["response"]:
                await hook(response)
            if not stream:
                await response.aread()
        except BaseException:
            await response.aclose()
            raise
        return response

    async def aclose(self) -> None:
        await super().aclose()
        if pool := self._pools.pop(asyncio.get_running_loop(), None):
            await pool.lifetime.aclose()
        self._pools.clear()  # Each of the others is then closed by its own loop.

    async def __aexit__(self, *_error: object) -> None:
        await self.aclose()

    async def _open(
        self, ctx: Context, request: httpx2.Request, how: dict[str, Any]
    ) -> httpx2.Response:
        check_login(ctx, request, self, how.get("auth"))
        twin = await self._twin({})
        return await twin.send(request, stream=True, **how)

    async def _twin(self, event_hooks: dict[str, Any]) -> httpx2.AsyncClient:
        """A plain client with this one's settings and cookies, on the running loop's pool."""
        if self.is_closed:
            raise RuntimeError("This client has been closed.")
        if (pool := self._pools.get(loop := asyncio.get_running_loop())) is None:
            for ended in [each for each in list(self._pools) if each.is_closed()]:
                self._pools.pop(ended, None)
            self._pools[loop] = pool = _Pool(self._options)
            await anext(pool.lifetime)
        twin = copy(pool.client)
        twin.auth, twin.cookies, twin.timeout = self.auth, self.cookies.jar, self.timeout  # type: ignore[assignment]
        twin.follow_redirects, twin.max_redirects = self.follow_redirects, self.max_redirects
        twin.event_hooks = event_hooks
        return twin


class _Pool:
    """One loop's connections. A loop that ends closes its async generators, and so these."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.client = httpx2.AsyncClient(**options)
        self.lifetime = _closing_later(self.client)


async def _closing_later(client: httpx2.AsyncClient) -> AsyncGenerator[None, None]:
    async with aclosing(client):
        yield


class _AsyncBody(httpx2.AsyncByteStream):
    """`_SyncBody`, for an event loop."""

    def __init__(self, exchange: Exchange, open: Callable[[], Awaitable[httpx2.Response]]) -> None:
        self._exchange, self._open = exchange, open
        self._chunks: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None
        self._error: BaseException | None = None

    async def start(self) -> None:
        if not self._exchange.is_streamed:
            return await self._perform()
        self._exchange.relay = self._chunks.put_nowait
        self._task = asyncio.create_task(self._perform_beside())
        await self._next_chunk()
        return None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._task:
            if chunk := await self._next_chunk():
                yield chunk
        for chunk in self._exchange.rest():
            yield chunk

    async def aclose(self) -> None:
        if (caller := asyncio.current_task()) and caller.cancelling():
            self._cancel()
        if (task := self._task) is None:
            return
        with self._cancelling():
            if not (await asyncio.wait([task], timeout=self._exchange.drain_s))[0]:
                _abandon(self._exchange)
                await asyncio.wait([task])

    async def _next_chunk(self) -> bytes | None:
        with self._cancelling():
            if (chunk := await self._chunks.get()) is None:
                await self._join()
        return chunk

    @contextmanager
    def _cancelling(self) -> Iterator[None]:
        """Passes the caller's cancellation on to the effect."""
        try:
            yield
        except asyncio.CancelledError:
            self._cancel()
            raise

    def _cancel(self) -> None:
        task, self._task = self._task, None
        if task:
            task.cancel()

    async def _join(self) -> None:
        task, self._task = self._task, None
        if task:
            await task
        if self._error:
            raise self._error

    async def _perform_beside(self) -> None:
        # The engine waits for an async effect, so only a stream that may never end needs closing.
        may_never_end = self._exchange.drain_s is not None
        abandon = partial(_abandon, self._exchange)
        try:
            with _closed_with_the_node(abandon) if may_never_end else nullcontext():
                await self._perform()
        except GeneratorExit:
            raise
        except BaseException as error:
            self._error = error
        self._chunks.put_nowait(None)

    async def _perform(self) -> None:
        exchange = self._exchange
        try:
            exchange.succeed(await exchange.effect(self._fetch).aperform())
        except RequestFailed as failure:
            exchange.fail(failure)

    async def _fetch(self, **_logged: Any) -> Any:
        exchange = self._exchange
        with exchange.connection_errors():
            async with aclosing(await self._open()) as response:
                exchange.begin(response)
                async with aclosing(response.aiter_bytes()) as chunks:
                    async for chunk in chunks:
                        if not exchange.feed(chunk):
                            break
        return exchange.result()
