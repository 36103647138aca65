"""The tools of an MCP server, through the official client.

Images, audio and embedded files in a result become the message's `media`. A link is named, and
never fetched. Structured content follows the text as JSON, unless the text says the same.
"""

import asyncio
import json
import shlex
import sys
from base64 import b64decode
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eventgraph.agents.doubt import GATEWAY_GAVE_UP, CallLost, is_unsent
from eventgraph.agents.schemas import to_text
from eventgraph.agents.tools import Tool, ToolError, tool
from eventgraph.core.errors import EventgraphError, InDoubt, InvalidArgument, suggest
from eventgraph.core.showing import bounded
from eventgraph.extras import missing_extra
from eventgraph.models.fitting import acceptable_name, distinct_name
from eventgraph.models.http.exchange import is_loopback
from eventgraph.models.media import Media

if TYPE_CHECKING:  # The client is optional, and takes seconds to import.
    import httpx2
    import mcp
    from anyio.from_thread import BlockingPortal
    from mcp_types import CallToolResult, ContentBlock

    from eventgraph.agents.mcp_sessions import Sessions

Tools = list[Tool[..., Any]]

_EVENT_BYTES_MAX = 128 * 2**20  # The client's own 1 MiB is less than one screenshot.
_UNREAD_ANSWERS = ("Unexpected content type", "server answered a request with 202")
"""The client reports these under the code of a server's refusal."""
_EMPTY_CURSOR_SINCE = "2026-07-28"
"""From this version of the protocol "" is a cursor. Earlier servers end their list with it."""


@bounded
@dataclass(repr=False)
class McpTools:
    """`with McpTools(server) as tools:`, or `async with`, connects for the length of the block.

    `server` is the URL of a streamable HTTP server, which gets `headers`, or the command of a
    stdio server, which gets `env` and only the most basic of this process's variables. `approval`
    and `repeatable` hold for all tools, or name some; what a server says of itself is not trusted.
    `prefix` goes before each name. The client has a thread of its own, so any engine can use it.
    A call that gets no answer within `timeout`, or loses its HTTP connection, is in doubt. One
    whose process ends is an error result, and no call like it then runs without approval. The next
    call starts a new process or session, if the old one is gone.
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

        from eventgraph.agents.mcp_sessions import open_sessions, root_cause

        with ExitStack() as exits:
            portal = exits.enter_context(start_blocking_portal())
            held = portal.wrap_async_context_manager(open_sessions(self._connect))
            sessions = held.__enter__()
            # Shown an error of the block, its task group would wrap it in an exception group.
            exits.callback(held.__exit__, None, None, None)
            try:
                offered = portal.call(sessions.tools)
            except Exception as error:
                message = f"The MCP server did not list its tools: {root_cause(error)}"
                raise EventgraphError(message) from error
            self._check_names([each.name for each in offered])
            names = _acceptable_names([self.prefix + each.name for each in offered])
            pairs = zip(offered, names, strict=True)
            tools = [self._tool(portal, sessions, *pair) for pair in pairs]
            self._exits = exits.pop_all()
        return tools

    def __exit__(self, *_error: object) -> None:
        self._exits.close()

    async def __aenter__(self) -> Tools:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *_error: object) -> None:
        await asyncio.to_thread(self.__exit__)

    @asynccontextmanager
    async def _connect(
        self, on_end: Callable[[], None]
    ) -> AsyncIterator[tuple["mcp.Client", list["mcp.Tool"]]]:
        from mcp import Client

        async with AsyncExitStack() as exits:
            client = Client(await self._transport(exits, on_end), read_timeout_seconds=self.timeout)
            await exits.enter_async_context(client)
            yield client, await list_all_tools(client)

    async def _transport(self, exits: AsyncExitStack, on_end: Callable[[], None]) -> Any:
        import httpx2
        from mcp import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        from eventgraph.agents.mcp_sessions import watched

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
        command, *args = split_command(server) if isinstance(server, str) else map(str, server)
        process = StdioServerParameters(command=command, args=args, env=dict(self.env or {}))
        return watched(stdio_client(process), on_end)

    def _check_names(self, offered: Collection[str]) -> None:
        """A misspelt name must not leave a tool to run unapproved."""
        for choice in (self.approval, self.repeatable):
            for name in sorted(_chosen(choice, offered).difference(offered)):
                hint = suggest(name, offered)
                raise InvalidArgument(f"The MCP server has no tool {name!r}. {hint}")

    def _tool(
        self, portal: "BlockingPortal", sessions: "Sessions", offered: "mcp.Tool", shown_as: str
    ) -> Tool[..., Any]:
        from eventgraph.agents.mcp_sessions import NotSent, ProcessEnded

        name = offered.name

        async def call(**arguments: Any) -> str | list[str | Media]:
            pending = portal.start_task_soon(sessions.call, name, arguments)
            try:
                result = await asyncio.wrap_future(pending)
            except NotSent as error:
                raise ToolError(f"The call was not sent. {error}") from error
            except ProcessEnded as error:
                raise CallLost("The MCP server's process ended during the call.") from error
            except Exception as error:
                failure = ToolError if _is_refusal(error) else InDoubt
                raise failure(f"{type(error).__name__}: {error}") from error
            return _read_result(result)

        return tool(
            call,
            name=shown_as,
            description=offered.description,
            schema=offered.input_schema,
            approval=name in _chosen(self.approval, [name]),
            repeatable=name in _chosen(self.repeatable, [name]),
        )


def split_command(command: str, platform: str = sys.platform) -> list[str]:
    """Its words. On Windows a backslash is part of a path, and only double quotes group."""
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if platform == "win32":
        words.escape, words.quotes = "", '"'
    return list(words)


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


# A call's result.


def _read_result(result: "CallToolResult") -> str | list[str | Media]:
    """Its text, followed by its media if it has any."""
    blocks = [_read_block(block) for block in result.content]
    texts = [block for block in blocks if isinstance(block, str)]
    media = [block for block in blocks if isinstance(block, Media)]
    if (data := result.structured_content) is not None and not _is_said(data, texts):
        texts.append(_without_payloads(to_text(data), result.content))
    if result.is_error:
        raise ToolError("\n".join([*texts, *map(repr, media)]) or "The tool failed.")
    return ["\n".join(texts), *media] if media else "\n".join(texts)


def _read_block(block: "ContentBlock") -> str | Media:
    """A link is only named: what it points to is never fetched."""
    content = getattr(block, "resource", block)
    if (text := getattr(content, "text", None)) is not None:
        return str(text)
    uri = str(getattr(content, "uri", ""))
    if (payload := _payload(block)) is None:
        return f"[{block.type}: {uri}]"
    kind = getattr(content, "mime_type", None) or "application/octet-stream"
    try:
        return Media(kind, b64decode(payload), name=uri.rpartition("/")[2])
    except (ValueError, EventgraphError) as problem:  # The call has run, so the rest still counts.
        return f"[{block.type} left out: {problem}]"


def _payload(block: "ContentBlock") -> str | None:
    """The base64 text of an image, a sound or an embedded file."""
    return getattr(block, "data", None) or getattr(getattr(block, "resource", None), "blob", None)


def _without_payloads(text: str, blocks: Sequence["ContentBlock"]) -> str:
    """Structured content may repeat an image, which is of no use to a model as text."""
    for payload in filter(None, map(_payload, blocks)):
        text = text.replace(f'"{payload}"', '"(attached)"')
    return text


def _is_said(data: Any, texts: Sequence[str]) -> bool:
    """Whether the text blocks hold the structured content already, as the protocol advises.

    The official server wraps what is no object as `{"result": ...}`, and gives a list a block for
    each item.
    """
    inner = data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data
    if any(_spells(text, data) or _spells(text, inner) for text in texts):
        return True
    is_itemised = isinstance(inner, list) and 0 < len(inner) == len(texts)
    return is_itemised and all(map(_spells, texts, inner))


def _spells(text: str, value: Any) -> bool:
    with suppress(ValueError, RecursionError):
        return bool(text == value or json.loads(text) == value)
    return False
