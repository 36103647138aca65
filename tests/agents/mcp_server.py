"""An MCP server: over stdio or, given a listening socket's descriptor, over HTTP."""

import asyncio
import os
import sys
from base64 import b64encode
from pathlib import Path

import uvicorn
from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp_types import (
    BlobResourceContents,
    CallToolResult,
    EmbeddedResource,
    ImageContent,
    ResourceLink,
    TextContent,
)
from starlette.responses import Response

server = MCPServer("shop", log_level="CRITICAL")


@server.tool(name="math.add")
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def shop_name() -> str:
    return os.environ["SHOP"]


@server.tool()
async def pay(ledger: str, then: str) -> None:
    with Path(ledger).open("a") as file:
        file.write("x")
    if then == "die":
        os._exit(1)
    if then == "refuse":
        raise MCPError(-32603, "No funds.")
    await asyncio.Event().wait()


@server.tool(name="pages.read")
async def read_pages(ctx: Context) -> str:
    await ctx.report_progress(1)  # So the result comes as an event of a stream.
    return "x" * 2**21


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def items() -> list[str]:
    return ["pen", "ink"]


@server.tool()
def report() -> CallToolResult:
    chart = b64encode(b"a chart").decode()
    file = BlobResourceContents(
        uri="file:///q3.pdf", mime_type="application/pdf", blob=b64encode(b"%PDF-").decode()
    )
    blocks = [
        TextContent(text="Found 2."),
        ImageContent(data=chart, mime_type="image/png"),
        EmbeddedResource(resource=file),
        ResourceLink(name="more", uri="shop://more"),
    ]
    return CallToolResult(content=blocks, structured_content={"ids": [7, 8], "chart": chart})


for name in "pages_read", "long" * 20 + "1", "long" * 20 + "2":
    server.add_tool(lambda: None, name=name)


app = server.streamable_http_app()


async def gateway(scope, receive, send):
    """Gives up on the calls of `pay`, for a client that asks for that."""
    if {(b"x-gateway", b"slow"), (b"mcp-name", b"pay")} <= set(scope.get("headers", ())):
        await Response(status_code=504)(scope, receive, send)
    else:
        await app(scope, receive, send)


if len(sys.argv) > 1:
    uvicorn.run(gateway, fd=int(sys.argv[1]), log_level="critical")
else:
    server.run()
