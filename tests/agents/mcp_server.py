"""An MCP server: over stdio or, given a listening socket's descriptor, over HTTP."""

import os
import sys

import uvicorn
from mcp.server import MCPServer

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


if len(sys.argv) > 1:
    uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="critical")
else:
    server.run()
