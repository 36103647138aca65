"""The tools of an MCP server, through the official client."""

import asyncio
import shlex
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eventgraph.agents.schemas import to_text
from eventgraph.agents.tool_calls import GATEWAY_GAVE_UP, is_unsent
from eventgraph.agents.tools import Tool, ToolError, tool
from eventgraph.core.errors import EventgraphError, InDoubt, InvalidArgument, suggest
from eventgraph.extras import missing_extra
from eventgraph.models.http.exchange import is_loopback
from eventgraph.models.http.provider import acceptable_name, distinct_name

if TYPE_CHECKING:  # The client is optional, and takes seconds to import.
    import httpx2
    import mcp
    from anyio.from_thread import BlockingPortal
    from mcp_types import CallToolResult, ContentBlock

Tools = list[Tool[..., Any]]

_EVENT_BYTES_MAX = 128 * 2**20  # The client's own 1 MiB is less than one screenshot.
_UNREAD_ANSWERS = ("Unexpected content type", "server answered a request with 202")
"""The client reports these under the code of a server's refusal."""
_EMPTY_CURSOR_SINCE = "2026-07-28"
"""From this version of the protocol "" is a cursor. Earlier servers end their list with it."""


@dataclass(repr=False)
class McpTools:
    """`with McpTools(server) as tools:`, or `async with`, connects for the length of the block.

    `server` is the URL of a streamable HTTP server, which gets `headers`, or the command of a
    stdio server, which gets `env` and only the most basic of this process's variables. `approval`
    and `repeatable` hold for all tools, or name some; what a server says of itself is not trusted.
    `prefix` goes before each name. The client has a thread of its own, so any engine can use it.
    A call that gets no answer within `timeout`, or loses its connection, is in doubt.
    """

    server: str | Sequence[str | Path]
    _: KW_ONLY
    approval: bool | Collection[str] = False
    repeatable: bool | Collection[str] = False
    prefix: str = ""
    env: Mapping[str, str] | None = None
    headers: Mapping[str, str] | None = None
    timeout: float = 600.0
    _exits: ExitStack = field(default_factory=ExitStack, init=False)

    def __enter__(self) -> Tools:
        if find_spec("mcp") is None:
            raise missing_extra("mcp", "Using MCP tools")
        from anyio.from_thread import start_blocking_portal

        with ExitStack() as exits:
            portal = exits.enter_context(start_blocking_portal())
            with _reporting_failure():
                connection = portal.wrap_async_context_manager(self._connect())
                client, offered = connection.__enter__()
            # Shown an error of the block, the client would wrap it in an exception group.
            exits.callback(connection.__exit__, None, None, None)
            self._check_names([each.name for each in offered])
            names = _acceptable_names([self.prefix + each.name for each in offered])
            tools = [self._tool(portal, client, *pair) for pair in zip(offered, names, strict=True)]
            self._exits = exits.pop_all()
        return tools

    def __exit__(self, *_error: object) -> None:
        self._exits.close()

    async def __aenter__(self) -> Tools:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *_error: object) -> None:
        await asyncio.to_thread(self.__exit__)

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[tuple["mcp.Client", list["mcp.Tool"]]]:
        from mcp import Client

        async with AsyncExitStack() as exits:
            client = Client(await self._transport(exits), read_timeout_seconds=self.timeout)
            await exits.enter_async_context(client)
            yield client, await list_all_tools(client)

    async def _transport(self, exits: AsyncExitStack) -> Any:
        import httpx2
        from mcp import StdioServerParameters
        from mcp.client.streamable_http import streamable_http_client

        server = self.server
        if isinstance(server, str) and server.startswith(("http://", "https://")):
            proxied = not is_loopback(httpx2.URL(server).host)
            http = httpx2.AsyncClient(headers=self.headers, timeout=self.timeout, trust_env=proxied)
            http.event_hooks["response"].append(_fail_if_gateway_gave_up)
            await exits.enter_async_context(http)
            return streamable_http_client(
                server,
                http_client=http,
                max_sse_event_size=_EVENT_BYTES_MAX,
                keep_open_on_network_error=True,
            )
        command, *args = shlex.split(server) if isinstance(server, str) else map(str, server)
        return StdioServerParameters(command=command, args=args, env=dict(self.env or {}))

    def _check_names(self, offered: Collection[str]) -> None:
        """A misspelt name must not leave a tool to run unapproved."""
        for choice in (self.approval, self.repeatable):
            for name in sorted(_chosen(choice, offered).difference(offered)):
                hint = suggest(name, offered)
                raise InvalidArgument(f"The MCP server has no tool {name!r}. {hint}")

    def _tool(
        self, portal: "BlockingPortal", client: "mcp.Client", offered: "mcp.Tool", shown_as: str
    ) -> Tool[..., Any]:
        name = offered.name

        async def call(**arguments: Any) -> str:
            pending = portal.start_task_soon(partial(client.call_tool, name, arguments))
            try:
                result = await asyncio.wrap_future(pending)
            except Exception as error:
                failure = ToolError if _is_refusal(error) else InDoubt
                raise failure(f"{type(error).__name__}: {error}") from error
            return _text(result)

        return tool(
            call,
            name=shown_as,
            description=offered.description,
            schema=offered.input_schema,
            approval=name in _chosen(self.approval, [name]),
            repeatable=name in _chosen(self.repeatable, [name]),
        )


async def _fail_if_gateway_gave_up(response: "httpx2.Response") -> None:
    """The client would drop the status, and report an error as if the server had answered."""
    import httpx2

    if response.status_code in GATEWAY_GAVE_UP:
        raise httpx2.ReadError(f"A gateway answered {response.status_code}.")


def _is_refusal(error: Exception) -> bool:
    """Whether the call was never sent, or the server answered it with an error of its own.

    An answer that cannot be read, or that does not fit the tool's schema, is neither.
    """
    from mcp import MCPError
    from mcp_types import CONNECTION_CLOSED, PARSE_ERROR, REQUEST_TIMEOUT

    if not isinstance(error, MCPError):
        return False
    # Failing to reconnect to a stream has the same cause as failing to send, but other words.
    if is_unsent(error.__cause__) and error.message.startswith("HTTP request failed"):
        return True
    is_unanswered = error.code in (CONNECTION_CLOSED, PARSE_ERROR, REQUEST_TIMEOUT)
    return not (is_unanswered or error.message.startswith(_UNREAD_ANSWERS))


async def list_all_tools(client: "mcp.Client") -> list["mcp.Tool"]:
    """Follow the pages to their end, or until a cursor repeats."""
    tools: dict[str, mcp.Tool] = {}
    seen_cursors: set[str | None] = (
        {None} if client.protocol_version >= _EMPTY_CURSOR_SINCE else {None, ""}
    )
    cursor = None
    while True:
        page = await client.list_tools(cursor=cursor)
        tools |= {each.name: each for each in page.tools}
        if (cursor := page.next_cursor) in seen_cursors:
            return list(tools.values())
        seen_cursors.add(cursor)


def _acceptable_names(names: Sequence[str]) -> list[str]:
    """MCP allows dots and 128 characters, so two of its names may come to the same."""
    plain = {name: acceptable_name(name) for name in names}
    uses = Counter(plain.values())
    return [
        new if new == old or uses[new] == 1 else distinct_name(old) for old, new in plain.items()
    ]


def _chosen(choice: bool | Collection[str], offered: Collection[str]) -> set[str]:
    if isinstance(choice, bool):
        return set(offered if choice else ())
    return {choice} if isinstance(choice, str) else set(choice)


@contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        message = f"The MCP server did not list its tools: {type(cause).__name__}: {cause}"
        raise EventgraphError(message) from error


def _text(result: "CallToolResult") -> str:
    text = "\n".join(map(_block_text, result.content))
    if not text and result.structured_content is not None:
        text = to_text(result.structured_content)
    if result.is_error:
        raise ToolError(text or "The tool failed.")
    return text


def _block_text(block: "ContentBlock") -> str:
    content = getattr(block, "resource", block)
    if (text := getattr(content, "text", None)) is not None:
        return str(text)
    return f"[{block.type}: {getattr(content, 'uri', 'left out, since messages hold only text')}]"
