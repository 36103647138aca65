"""The tools of a real MCP server."""

import asyncio
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import mcp
import pytest

from eventgraph import AsyncEngine, Engine, EventgraphError, InvalidArgument
from eventgraph.agents import McpTools, create_react_graph
from eventgraph.agents.tools.mcp import _list_tools
from eventgraph.models import ScriptedProvider
from tests.agents.scripts import GO, calls, contents, results

COMMAND = [sys.executable, Path(__file__).with_name("mcp_server.py")]


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        with subprocess.Popen([*COMMAND, str(fd)], pass_fds=[fd]) as process:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            process.kill()


def test_stdio_tools_run_fail_and_wait_for_approval(db):
    reply = calls(("math_add", {"a": 1, "b": 2}), ("math_add", {"a": "x"}), ("shop_name", {}))
    provider = ScriptedProvider([reply, calls(("die", {})), "Done."])
    with (
        McpTools(COMMAND, env={"SHOP": "Acme"}, approval=["shop_name"]) as tools,
        Engine(create_react_graph(provider, tools), db) as engine,
    ):
        assert engine.run(GO, thread="t").interrupt_value["tool"] == "shop_name"
        added, refused, named, died = results(engine.resume("t", True).values["messages"])

    spec = provider.requests[0].tools[0]
    assert (spec.description, spec.parameters["required"]) == ("Add two numbers.", ["a", "b"])
    assert contents([added, named]) == ["3", "Acme"]
    assert refused.is_error
    assert died.is_error


def test_http_tools_serve_an_async_engine(url, db):
    provider = ScriptedProvider([calls(("shop_math_add", {"a": 1, "b": 2})), "Done."])

    async def run():
        async with (
            McpTools(url, prefix="shop_") as tools,
            AsyncEngine(create_react_graph(provider, tools), db) as engine,
        ):
            return await engine.run(GO)

    assert contents(results(asyncio.run(run()).values["messages"])) == ["3"]
    with pytest.raises(InvalidArgument, match="Did you mean 'die'"), McpTools(url, approval="dye"):
        pass


def test_all_that_the_protocol_allows_of_names_and_results_is_usable(url, monkeypatch):
    # Servers of the older protocol answer every call with a stream.
    monkeypatch.setattr(mcp, "Client", partial(mcp.Client, mode="legacy"))
    with McpTools(url) as tools:
        dotted, plain, *long = tools[3:]
        assert len({each.name for each in tools}) == len(tools)
        assert (plain.name, [len(each.name) for each in long]) == ("pages_read", [64, 64])
        assert len(asyncio.run(dotted.function())) == 2**21


@pytest.mark.parametrize(("version", "names"), [("2025-11-25", "ab"), ("2026-07-28", "abc")])
def test_pages_are_followed_to_the_end_and_not_in_circles(version, names):
    pages = {None: ("a", "2"), "2": ("b", ""), "": ("c", "2")}

    async def list_tools(cursor):
        name, following = pages[cursor]
        return SimpleNamespace(tools=[SimpleNamespace(name=name)], next_cursor=following)

    client = SimpleNamespace(protocol_version=version, list_tools=list_tools)
    assert "".join(each.name for each in asyncio.run(_list_tools(client))) == names


def test_the_missing_extra_comes_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(EventgraphError, match=r"pip install '.*\[mcp\]"), McpTools(COMMAND):
        pass


def test_server_that_does_not_start_is_a_plain_error():
    with pytest.raises(EventgraphError, match="did not list"), McpTools([sys.executable, "-c", ""]):
        pass
