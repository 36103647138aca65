"""An MCP server: over stdio or, given a listening socket's descriptor, over HTTP."""

import os
import sys

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

server = MCPServer("shop", log_level="CRITICAL")


@server.tool(name="math.add")
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def shop_name() -> str:
    return os.environ["SHOP"]


@server.tool()
def die() -> None:
    os._exit(1)


@server.tool(name="pages.read")
async def read_pages(ctx: Context) -> str:
    await ctx.report_progress(1)  # So the result comes as an event of a stream.
    return "x" * 2**21


for name in "pages_read", "long" * 20 + "1", "long" * 20 + "2":
    server.add_tool(lambda: None, name=name)


if len(sys.argv) > 1:
    uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="critical")
else:
    server.run()
