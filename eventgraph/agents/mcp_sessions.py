"""Keeping a session with an MCP server, through lost processes and expired sessions.

A call that finds no living session starts one. A call that was sent is never sent again, with one
exception: a server that answers "no such session" has not run it.

This module imports the client, so it is itself imported late.
"""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import anyio
import mcp
from anyio.abc import TaskGroup, TaskStatus
from mcp_types import CONNECTION_CLOSED, CallToolResult

Connect = Callable[
    [Callable[[], None]], AbstractAsyncContextManager[tuple[mcp.Client, list[mcp.Tool]]]
]
"""Opens a client and lists its tools. It is given a function to call if the server goes away."""

_logger = logging.getLogger("eventgraph.mcp")


class NotSent(Exception):
    """A call reached no session, so it has not run."""


class ProcessEnded(Exception):
    """A call was sent and not answered, and its server's process is gone."""


class _McpSession:
    """Once lost it takes no new call, and it closes when those under way have ended."""

    _client: mcp.Client
    tools: list[mcp.Tool]

    def __init__(self) -> None:
        self.is_lost = False
        self._calls = 0
        self._has_lost_output = False
        self._is_over, self._has_closed = anyio.Event(), anyio.Event()

    async def hold(self, connect: Connect, *, task_status: TaskStatus[None]) -> None:
        """A client must be opened and closed by one task, which outlives any call."""
        is_open = False
        try:
            async with connect(self._server_gone) as (self._client, self.tools):
                is_open = True
                task_status.started()
                await self._is_over.wait()
        except Exception:
            if not is_open:
                raise
            _logger.info("An MCP session ended with an error.", exc_info=True)
        finally:
            self.is_lost = True
            self._has_closed.set()

    async def call(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        try:
            return await self._send(name, arguments)
        except mcp.MCPError as error:
            if not (self._has_lost_output and error.code == CONNECTION_CLOSED):
                raise
            await self._has_closed.wait()  # That ends a process which only closed its output.
            raise ProcessEnded from error

    async def _send(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        if all(tool.name != name for tool in self.tools):
            raise NotSent(f"The MCP server no longer has the tool {name!r}.")
        self._calls += 1
        try:
            return await self._client.call_tool(name, arguments)
        except mcp.SessionNotFoundError:
            self.is_lost = True
            raise
        finally:
            self._calls -= 1
            self._close_if_idle()

    def close(self) -> None:
        self.is_lost = True
        self._is_over.set()

    def _server_gone(self) -> None:
        if not self.is_lost:
            self.is_lost = self._has_lost_output = True
            _logger.info("An MCP server's process has ended. The next call starts another.")
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        if self.is_lost and not self._calls:
            self.close()


class Sessions:
    """One session after another, on one event loop."""

    def __init__(self, connect: Connect, tasks: TaskGroup) -> None:
        self._connect, self._tasks = connect, tasks
        self._current: _McpSession | None = None
        self._starting = anyio.Lock()

    async def tools(self) -> list[mcp.Tool]:
        return (await self._living()).tools

    async def call(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        with suppress(mcp.SessionNotFoundError):
            return await self._call_once(name, arguments)
        return await self._call_once(name, arguments)

    async def _call_once(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        try:
            session = await self._living()
        except Exception as error:
            raise NotSent(f"The MCP server cannot be reached: {root_cause(error)}") from error
        return await session.call(name, arguments)

    async def _living(self) -> _McpSession:
        async with self._starting:
            if self._current is None or self._current.is_lost:
                session = _McpSession()
                await self._tasks.start(session.hold, self._connect)
                self._current = session
            return self._current

    def close(self) -> None:
        """End the living session as the protocol asks, or else cancel one that is starting."""
        if self._current and not self._current.is_lost:
            self._current.close()
        else:
            self._tasks.cancel_scope.cancel()


@asynccontextmanager
async def open_sessions(connect: Connect) -> AsyncIterator[Sessions]:
    async with anyio.create_task_group() as tasks:
        sessions = Sessions(connect, tasks)
        try:
            yield sessions
        finally:
            sessions.close()


@asynccontextmanager
async def watched(
    transport: AbstractAsyncContextManager[Any], on_end: Callable[[], None]
) -> AsyncIterator[Any]:
    """The transport, but `on_end` is called as soon as the server's output ends.

    The client gives one error for a process that died during a call and for one that was dead
    before it. Only in the first case may the call have taken effect.
    """
    relayed, received = anyio.create_memory_object_stream[Any]()

    async def relay(output: Any) -> None:
        with relayed, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in output:
                await relayed.send(message)
            on_end()

    with relayed, received:
        async with transport as (output, input), anyio.create_task_group() as tasks:
            tasks.start_soon(relay, output)
            yield received, input
            tasks.cancel_scope.cancel()


def root_cause(error: BaseException) -> str:
    """The error within the groups that the client's tasks put around it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}"
