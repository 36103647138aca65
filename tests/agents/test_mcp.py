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
from eventgraph.agents.mcp import list_all_tools
from eventgraph.models import ScriptedProvider
from tests.agents.scripts import GO, calls, contents, results

COMMAND = [sys.executable, Path(__file__).with_name("mcp_server.py")]


@pytest.fixture
def served():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        process = subprocess.Popen([*COMMAND, str(fd)], pass_fds=[fd])
    with process:
        yield process, f"http://127.0.0.1:{port}/mcp"
        process.kill()


@pytest.fixture
def url(served):
    return served[1]


@pytest.fixture
def paying(tmp_path):
    """Runs a model that calls `pay` twice. Gives the result, and how often the server paid."""
    ledger = tmp_path / "ledger"
    ledger.touch()

    def run(tools, then):
        call = calls(("pay", {"ledger": str(ledger), "then": then}))
        graph = create_react_graph(ScriptedProvider([call, call, "It failed."]), tools)
        with Engine(graph, ":memory:") as engine:
            return engine.run(GO), len(ledger.read_text())

    return run


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_call_that_loses_its_server_is_in_doubt(request, paying, transport):
    with McpTools(COMMAND if transport == "stdio" else request.getfixturevalue("url")) as tools:
        result, paid = paying(tools, "die")
    assert (result.interrupt_value["effect"], paid) == ("tool:pay", 1)


def test_call_that_times_out_is_in_doubt_unless_repeatable(url, paying):
    with McpTools(url):  # The server has started, so the short time-outs are for the calls alone.
        pass
    with McpTools(url, timeout=2) as tools:
        result, paid = paying(tools, "hang")
    assert (result.interrupt_value["effect"], paid) == ("tool:pay", 1)
    with McpTools(url, timeout=2, repeatable=True) as tools:
        result, paid = paying(tools, "hang")
    assert (result.output["final_response"], paid) == ("It failed.", 3)


def test_call_that_a_gateway_gave_up_on_is_in_doubt(url, paying):
    with McpTools(url, headers={"x-gateway": "slow"}) as tools:
        assert paying(tools, "refuse")[0].interrupt_value["effect"] == "tool:pay"


def test_call_that_is_refused_or_never_sent_is_an_error_result(served, paying):
    process, url = served
    with McpTools(url) as tools:
        refused, _ = paying(tools, "refuse")
        process.kill()
        process.wait()
        unsent, _ = paying(tools, "refuse")
    assert "No funds" in results(refused.values["messages"])[1].content
    assert "ConnectError" in results(unsent.values["messages"])[1].content


def test_stdio_tools_run_fail_and_wait_for_approval(db):
    reply = calls(("math_add", {"a": 1, "b": 2}), ("math_add", {"a": "x"}), ("shop_name", {}))
    provider = ScriptedProvider([reply, "Done."])
    with (
        McpTools(COMMAND, env={"SHOP": "Acme"}, approval=["shop_name"]) as tools,
        Engine(create_react_graph(provider, tools), db) as engine,
    ):
        assert engine.run(GO, thread="t").interrupt_value["tool"] == "shop_name"
        added, refused, named = results(engine.resume("t", True).values["messages"])

    spec = provider.requests[0].tools[0]
    assert (spec.description, spec.parameters["required"]) == ("Add two numbers.", ["a", "b"])
    assert contents([added, named]) == ["3", "Acme"]
    assert refused.is_error


def test_http_tools_serve_an_async_engine(url, db):
    provider = ScriptedProvider([calls(("shop_math_add", {"a": 1, "b": 2})), "Done."])

    async def run():
        async with (
            McpTools(url, prefix="shop_") as tools,
            AsyncEngine(create_react_graph(provider, tools), db) as engine,
        ):
            return await engine.run(GO)

    assert contents(results(asyncio.run(run()).values["messages"])) == ["3"]
    with pytest.raises(InvalidArgument, match="Did you mean 'pay'"), McpTools(url, approval="pai"):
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
    assert "".join(each.name for each in asyncio.run(list_all_tools(client))) == names


def test_the_missing_extra_comes_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(EventgraphError, match=r"pip install '.*\[mcp\]"), McpTools(COMMAND):
        pass


def test_server_that_does_not_start_is_a_plain_error():
    with pytest.raises(EventgraphError, match="did not list"), McpTools([sys.executable, "-c", ""]):
        pass
