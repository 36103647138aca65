"""`AgentServer`: the ASGI app, its table of routes, and the worker beside it.

    request -> guard.py -> `ROUTES` -> a function of threads.py, runs.py, ... -> a reply

A route's function blocks, so it runs on an OS thread. Its second parameter declares all that the
request may say. A reply that follows a run is then sent from the event loop, where it costs no OS
thread. The server itself keeps nothing that a restart would lose.
"""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor
from contextlib import (
    AsyncExitStack,
    ExitStack,
    aclosing,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, partial
from time import monotonic
from typing import Any, get_type_hints

import msgspec
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route, Router
from starlette.types import Receive, Scope, Send

from eventgraph.core import errors
from eventgraph.core.status import FINISHED, Status
from eventgraph.core.topology import START
from eventgraph.engine.aio import AsyncEngine, follow_batches
from eventgraph.engine.jsondata import to_data
from eventgraph.engine.sync import Engine
from eventgraph.engine.worker import ContextFor, Worker
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import compile_graph
from eventgraph.log.log import Log
from eventgraph.serve import assistants, crons, runs, store, threads
from eventgraph.serve.calls import ApiCall, Refusal, Served, parse
from eventgraph.serve.guard import Guard, UserOf, decoded, read_body

DEFAULT_CONCURRENCY = 256
STREAMS_MAX, USER_STREAMS_MAX = 2000, 100
"""How many replies may follow runs at once: in all, and for one of `user_of`'s users."""
HEARTBEAT_S = 5.0
STALL_S = 60.0
"""A client that takes nothing for so long is dropped. It can reconnect."""

_ROUTE_THREADS, _READING_THREADS = 32, 4
_LISTS = "select", "stream_mode", "include"
_THREAD, _RUN = "/threads/{thread_id}", "/threads/{thread_id}/runs/{run_id}"

logger = logging.getLogger("eventgraph.serve")

ROUTES: dict[str, Callable[[ApiCall, Any], Any]] = {
    "GET /info": assistants.info,
    "POST /assistants/search": assistants.search,
    "POST /assistants/count": assistants.count,
    "GET /assistants/{assistant_id}": assistants.get,
    "GET /assistants/{assistant_id}/graph": assistants.graph,
    "GET /assistants/{assistant_id}/schemas": assistants.schemas,
    "POST /threads": threads.create,
    "POST /threads/search": threads.search,
    "POST /threads/count": threads.count,
    f"GET {_THREAD}": threads.get,
    f"PATCH {_THREAD}": threads.update,
    f"DELETE {_THREAD}": threads.delete,
    f"POST {_THREAD}/copy": threads.copy,
    f"GET {_THREAD}/state": threads.state,
    f"POST {_THREAD}/state": threads.update_state,
    f"POST {_THREAD}/state/checkpoint": threads.state,
    f"GET {_THREAD}/state/{{checkpoint_id}}": threads.state,
    f"POST {_THREAD}/history": threads.history,
    f"POST {_THREAD}/mail": threads.mail,
    f"GET {_THREAD}/runs": runs.list_all,
    f"POST {_THREAD}/runs": runs.create,
    f"POST {_THREAD}/runs/wait": runs.wait,
    f"POST {_THREAD}/runs/stream": runs.stream,
    f"POST {_THREAD}/runs/crons": crons.create,
    f"GET {_RUN}": runs.get,
    f"GET {_RUN}/join": runs.join,
    f"GET {_RUN}/stream": runs.join_stream,
    f"POST {_RUN}/cancel": runs.cancel,
    "POST /runs": runs.create,
    "POST /runs/wait": runs.wait,
    "POST /runs/stream": runs.stream,
    "POST /runs/crons": crons.create,
    "POST /runs/crons/search": crons.search,
    "POST /runs/crons/count": crons.count,
    "PATCH /runs/crons/{cron_id}": crons.update,
    "DELETE /runs/crons/{cron_id}": crons.delete,
    "PUT /store/items": store.put,
    "GET /store/items": store.get,
    "DELETE /store/items": store.delete,
    "POST /store/items/search": store.search,
    "POST /store/namespaces": store.namespaces,
}


class AgentServer:
    """An ASGI app that serves these graphs on a log, and runs their threads.

    Callers need the `token`, and then see the whole log. Or else `user_of`, which may be async,
    says who sent a request, or None to refuse it, and each user sees only their own.

    It answers to loopback names and `hosts`, and to pages of its own origin and `origins`.
    `concurrency` and `context_for` are those of its `Worker`. An app that mounts it must enter its
    `lifespan`.
    """

    def __init__(
        self,
        *graphs: Graph,
        log: Log | str | os.PathLike[str],
        token: str | None = None,
        user_of: UserOf | None = None,
        hosts: Collection[str] = (),
        origins: Collection[str] = (),
        concurrency: int = DEFAULT_CONCURRENCY,
        context_for: ContextFor | None = None,
    ) -> None:
        self._graphs, self._location, self._sets_context = graphs, log, context_for is not None
        self._guard = Guard(token, user_of, hosts, origins)
        self._worker = partial(
            Worker, concurrency=concurrency, context_for=context_for, options_for=runs.options_for
        )
        with Log(":memory:") as trial:  # So that a refusal comes now, and creates no log.
            self._worker(*(Engine(graph, trial) for graph in graphs))
        self.routes = [
            Route(name.split()[1], function, methods=name.split()[:1])
            for name, function in ROUTES.items()
        ]
        self._with_cors = CORSMiddleware(
            self._respond,
            allow_origins=self._guard.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=True,
            expose_headers=["location", "content-location"],
        )
        self._served: Served | None = None
        self._streams: Counter[str | None] = Counter()

    @asynccontextmanager
    async def lifespan(self, _app: object = None) -> AsyncIterator[None]:
        """The log is open, and the worker runs, inside this. Runs then stop at safe points."""
        async with AsyncExitStack() as stack:
            if not isinstance(log := self._location, Log):
                log = stack.enter_context(await asyncio.to_thread(Log, log))
            self._pool = stack.enter_context(ThreadPoolExecutor(_ROUTE_THREADS, "eventgraph-route"))
            self._reads = stack.enter_context(
                ThreadPoolExecutor(_READING_THREADS, "eventgraph-read")
            )
            served = Served(
                log,
                {graph.name: stack.enter_context(Engine(graph, log)) for graph in self._graphs},
                {graph.name: compile_graph(graph) for graph in self._graphs},
                stack.enter_context(Engine(_unassigned(), log)),
                datetime.now(UTC).isoformat(),
                self._sets_context,
            )
            running = [await stack.enter_async_context(AsyncEngine(g, log)) for g in self._graphs]
            await stack.enter_async_context(
                self._worker(*running, after_run=partial(_after, served))
            )
            self._served, self._closing = served, asyncio.get_running_loop().create_future()
            stack.callback(self.stop_serving)
            yield

    def stop_serving(self) -> None:
        """Refuse requests, and cut the open streams, whose clients reconnect. Runs go on."""
        if self._served:
            self._served = None
            self._closing.set_result(None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await Router(lifespan=self.lifespan).lifespan(scope, receive, send)
        elif scope["type"] == "http":
            try:
                self._guard.check_source(Request(scope))
            except Refusal as refusal:
                await _failure(refusal, None)(scope, receive, send)
            else:
                await self._with_cors(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, call = Request(scope, receive), None
        with ExitStack() as stack:
            try:
                user = await self._guard.user(request)
                if self._served is None:
                    raise Refusal(503, "The server is stopping, or its `lifespan` was not entered.")
                function, path = self._route(scope)
                call = ApiCall(self._served, user, path, request.headers)
                if _signature(function)["return"] is runs.Followed:
                    stack.enter_context(self._stream_place(user))
                work = partial(_perform, function, call, request, await read_body(request))
                reply = await asyncio.get_running_loop().run_in_executor(self._pool, work)
            except ClientDisconnect:
                return
            except Exception as error:
                reply = _failure(error, call)
            if isinstance(reply, Response):
                await reply(scope, receive, send)
            else:
                await self._follow(reply, receive, send)

    def _route(self, scope: Scope) -> tuple[Callable[[ApiCall, Any], Any], dict[str, str]]:
        for route in self.routes:
            match, found = route.matches({**scope, "path_params": {}})
            if match is Match.FULL:
                return route.endpoint, found["path_params"]
        raise Refusal(404, f"`{scope['method']} {scope['path']:.200}` is not supported.")

    @contextmanager
    def _stream_place(self, user: str | None) -> Iterator[None]:
        if self._streams.total() >= STREAMS_MAX or (
            user and self._streams[user] >= USER_STREAMS_MAX
        ):
            raise Refusal(429, "Too many streams are open. Close one, or try again later.")
        self._streams[user] += 1
        try:
            yield
        finally:
            self._streams[user] -= 1
            if not self._streams[user]:
                del self._streams[user]

    async def _follow(self, reply: runs.Followed, receive: Receive, send: Send) -> None:
        """A reply that is left unfinished is cut, which tells its client to reconnect."""
        sender = _Sender(reply, send)
        pump = asyncio.create_task(sender.pump(self._reads))
        leaving = asyncio.create_task(_disconnection(receive))
        ends: list[asyncio.Future[None]] = [pump, leaving, self._closing]
        try:
            while True:
                done, _ = await asyncio.wait(ends, timeout=HEARTBEAT_S, return_when=FIRST_COMPLETED)
                if done or not await sender.keep_alive():
                    break
            has_left = leaving.done() and not sender.has_ended
        finally:
            pump.cancel()
            leaving.cancel()
            await asyncio.gather(pump, leaving, return_exceptions=True)
        if has_left and reply.on_disconnect and self._served:
            with suppress(errors.EventgraphError):  # As when its thread is gone.
                await asyncio.get_running_loop().run_in_executor(self._pool, reply.on_disconnect)


class _Sender:
    """Sends one run's reply. The next part is read only once the client has taken the last."""

    def __init__(self, reply: runs.Followed, send: Send) -> None:
        self._reply, self._send = reply, send
        self._sending_since: float | None = None
        self.has_ended = False

    async def pump(self, reads: ThreadPoolExecutor) -> None:
        reply, last = self._reply, b""
        headers = {**reply.headers, "cache-control": "no-store", "x-accel-buffering": "no"}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": encoded})
        await self._write(reply.opening)
        try:
            async with aclosing(follow_batches(reply.reader, reads)) as batches:
                async for batch in batches:
                    await self._write(b"".join(batch))
        except (errors.RunCancelled, errors.UnknownThread):
            last = reply.if_dropped
        except OSError:
            return  # The client has left.
        except Exception:
            logger.exception("A stream has broken off.")
            return
        self.has_ended = True
        await self._send({"type": "http.response.body", "body": last})

    async def keep_alive(self) -> bool:
        """False if the client has stopped reading."""
        if self._sending_since is not None:
            return monotonic() < self._sending_since + STALL_S
        with suppress(TimeoutError, OSError):
            async with asyncio.timeout(STALL_S):
                await self._write(self._reply.heartbeat * (not self.has_ended))
                return True
        return False

    async def _write(self, data: bytes) -> None:
        if data:
            self._sending_since = monotonic()
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
            self._sending_since = None


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _unassigned() -> Graph:
    graph = Graph({}, name="(unassigned)")
    graph.add_node("none", lambda state: None)
    graph.add_edge(START, "none")
    return graph


def _after(served: Served, thread: str, status: Status) -> None:
    if status not in FINISHED:
        with suppress(errors.UnknownThread):
            runs.clear_way(served.engines, served.log, thread)


_signature = cache(get_type_hints)


def _perform(
    function: Callable[[ApiCall, Any], Any], call: ApiCall, request: Request, raw: bytearray
) -> Response | runs.Followed:
    body, query = decoded(raw), request.query_params
    given: Any = {n: _items(query.getlist(n)) if n in _LISTS else query[n] for n in query}
    given = {name: value for name, value in given.items() if value}
    if function is not threads.mail and body not in (msgspec.UNSET, None):
        given = given | body if isinstance(body, dict) else body
    _, kind, _ = _signature(function).values()
    match reply := function(replace(call, body=body), parse(given, kind)):
        case runs.Followed():
            return reply
        case runs.Accepted():
            return _json(reply.body, headers=reply.headers)
        case None:
            return Response(status_code=204)
    return _json(reply)


def _items(values: list[str]) -> Any:
    """A list in a URL. Python's client repeats its name, and JavaScript's sends it as JSON."""
    if len(values) == 1 and values[0].startswith("["):
        return decoded(bytearray(values[0].encode()))
    return [*filter(None, values)]


def _json(data: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    body = data if isinstance(data, bytes) else msgspec.json.encode(data)
    return Response(
        body, status, {"cache-control": "no-store", **(headers or {})}, "application/json"
    )


def _failure(error: Exception, call: ApiCall | None) -> Response:
    """The library's errors may suggest others' threads, or name files. Those are not passed on."""
    message = str(error)
    headers: Mapping[str, str] | None = None
    match error:
        case Refusal():
            status = error.status
            headers = {"www-authenticate": "Bearer"} if status == 401 else None
        case HTTPException():  # From `user_of`.
            status, message, headers = error.status_code, str(error.detail), error.headers
        case errors.UnknownThread():
            status, message = 404, "There is no such thread."
        case errors.InvalidArgument() | errors.InvalidValue() | errors.UnknownChannel():
            status = 422
        case errors.LimitExceeded():
            status = 422
        case RecursionError():
            status, message = 422, "The request is nested too deeply."
        case errors.EventgraphError() if not isinstance(error, errors.StorageError):
            status = 409
        case _:
            logger.error("A request has failed.", exc_info=error)
            status = 503 if isinstance(error, errors.StorageError) else 500
            message = "The request has failed. The server's log says why."
    message = to_data(message.replace(call.prefix, "") if call else message)
    return _json({"detail": message, "message": message}, status, headers)
