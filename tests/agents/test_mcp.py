"""The tools of a real MCP server."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import mcp
import pytest

from eventgraph import AsyncEngine, Engine, EventgraphError, InvalidArgument
from eventgraph.agents import McpTools, create_react_graph
from eventgraph.agents.mcp import list_all_tools, split_command
from eventgraph.models import Media, ScriptedProvider
from tests.agents.scripts import GO, calls, contents, results
from tests.waiting import until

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


def test_call_that_loses_its_connection_is_in_doubt(url, paying):
    with McpTools(url) as tools:
        result, paid = paying(tools, "die")
    assert (result.interrupt_value["effect"], paid) == ("tool:pay", 1)


def test_call_that_loses_its_process_is_not_repeated_unasked(paying):
    with McpTools(COMMAND) as tools:
        result, paid = paying(tools, "die")
    assert "may or may not" in result.values["messages"][2].content
    assert (result.interrupt_value["tool"], paid) == ("pay", 1)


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
    with pytest.raises(InvalidArgument, match="Did you mean 'pay'"), McpTools(url, approval="payy"):
        pass


def test_all_that_the_protocol_allows_of_names_and_results_is_usable(url, monkeypatch):
    # Servers of the older protocol answer every call with a stream.
    monkeypatch.setattr(mcp, "Client", partial(mcp.Client, mode="legacy"))
    with McpTools(url) as tools:
        dotted, (plain, *long) = tools[3], tools[-3:]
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


def call(tools, name):
    return asyncio.run(next(each for each in tools if each.name == name).function())


def test_a_lost_process_is_replaced_and_no_call_is_repeated(tmp_path, caplog):
    caplog.set_level(logging.INFO, "eventgraph.mcp")
    ledger = tmp_path / "ledger"
    dying = calls(("pay", {"ledger": str(ledger), "then": "die"}))
    provider = ScriptedProvider([dying, calls(("pid", {}), ("pid", {})), "Done."])
    with (
        McpTools(COMMAND) as tools,
        Engine(create_react_graph(provider, tools), ":memory:") as engine,
    ):
        _, first, second = results(engine.run(GO).values["messages"])
        assert (first.content, ledger.read_text()) == (second.content, "x")

        caplog.clear()
        os.kill(int(first.content), signal.SIGKILL)  # No call is under way, so none is in doubt.
        until(lambda: "has ended" in caplog.text)
        last = int(call(tools, "pid"))
        assert last != int(first.content)
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)


def test_calls_that_find_their_session_gone_run_once_in_a_new_one(monkeypatch, tmp_path):
    monkeypatch.setattr(mcp, "Client", partial(mcp.Client, mode="legacy"))  # It has sessions.
    ledger = tmp_path / "ledger"
    pay = "pay", {"ledger": str(ledger), "then": "refuse"}
    provider = ScriptedProvider([calls(pay, pay, pay), "Done."])
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as exits:

        def serve():
            fd = listener.fileno()
            process = exits.enter_context(subprocess.Popen([*COMMAND, str(fd)], pass_fds=[fd]))
            exits.callback(process.kill)
            return process

        first = serve()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        with McpTools(address, headers={"connection": "close"}) as tools:
            first.kill()
            first.wait()
            serve()
            with Engine(create_react_graph(provider, tools), ":memory:") as engine:
                answered = results(engine.run(GO).values["messages"])
    assert ["No funds" in each.content for each in answered] == [True] * 3
    assert ledger.read_text() == "xxx"


def test_a_server_that_does_not_start_again_gives_an_error_result(tmp_path, paying):
    script = tmp_path / "server.py"
    script.write_bytes(COMMAND[1].read_bytes())
    with McpTools([sys.executable, script]) as tools:
        script.write_text("")
        paying(tools, "die")
        result, paid = paying(tools, "die")
    assert "The call was not sent" in results(result.values["messages"])[0].content
    assert paid == 1


def test_structured_content_and_media_reach_the_model(url):
    provider = ScriptedProvider([calls(("report", {}), ("items", {})), "Done."])
    with McpTools(url) as tools, Engine(create_react_graph(provider, tools), ":memory:") as engine:
        engine.run(GO)
    report, items = results(provider.requests[1].messages)
    assert report.content.splitlines() == [
        "Found 2.",
        "[resource_link: shop://more]",
        '{"ids": [7, 8], "chart": "(attached)"}',
    ]
    assert report.media == (
        Media("image/png", b"a chart"),
        Media("application/pdf", b"%PDF-", "q3.pdf"),
    )
    assert items.content == "pen\nink"  # Its structured content says the same.


@pytest.mark.parametrize(
    ("platform", "command", "words"),
    [
        ("win32", r"py C:\tools\server.py #1", ["py", r"C:\tools\server.py", "#1"]),
        ("win32", r'"C:\My Tools\s.exe" \\nas\a', [r"C:\My Tools\s.exe", r"\\nas\a"]),
        ("win32", r"py C:\O'Neil\s.py", ["py", r"C:\O'Neil\s.py"]),
        ("linux", r"py my\ server.py 'a b'", ["py", "my server.py", "a b"]),
    ],
)
def test_a_command_is_split_as_its_platform_would(platform, command, words):
    assert split_command(command, platform) == words
