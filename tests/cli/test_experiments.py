"""`why --graph`, `eval` and `mcp`, as commands."""

import asyncio
import json
from contextlib import suppress

import pytest
from mcp import Client, StdioServerParameters

from eventgraph import Engine, NodeFailed
from tests.cli.shell import COMMAND
from tests.engines import chain

APP = """
import os
from itertools import repeat
from eventgraph import START, Channel, Graph, Usage
from eventgraph.agents import create_react_graph
from eventgraph.models import ScriptedProvider

bill = Graph({"terms": Channel(dict)}, name="bill")
bill.add_node("spoil", lambda state: {"terms": {**state["terms"], "parts": 0}})
bill.add_node("share", lambda state: {"terms": {"each": 1 / state["terms"]["parts"]}})
bill.add_edge(START, "spoil")
bill.add_edge("spoil", "share")
agent = create_react_graph(ScriptedProvider(repeat(os.environ["SAYS"]), usage=Usage(3, 1)))

def is_french(run, recorded):
    return "Salut" in run.answer
"""


@pytest.fixture
def app(cli):
    (cli.folder / "app.py").write_text(APP)
    cli.env["SAYS"] = "Hello."
    return cli


def test_why_proves_a_cause_and_writes_a_test(app):
    app(
        "run", "app.py:bill", "--thread", "t", "--input", '{"terms": {"parts": 2, "x": 1}}', exits=1
    )
    cause, error = app.lines("why", "t", "--graph", "app.py:bill", "--test", "test_bill.py")
    assert (cause["kind"], cause["step"], error["kind"]) == ("cause", 1, "error")
    assert cause["summary"] == "spoil wrote terms.parts = 0 at step 1. With 2, the task passes."
    assert cause["evidence"]["input"] == {"terms": {"parts": 0}}
    assert "spoil" in app.paste(cause["command"]).stdout
    assert "rerun_task" in (app.folder / "test_bill.py").read_text()
    shown = app("why", "t", "--graph", "app.py:agent").stdout
    assert "not tested: This graph cannot run the task that failed" in shown


def test_eval_shows_both_sides(app):
    app("run", "app.py:agent", "--thread", "t", "--input", '{"messages": "Hi"}')
    app.env["SAYS"] = "Salut \x1b[2J"
    arguments = "app.py:agent", "t", "--score", "app.py:is_french", "--repeats", "2"
    rows = [line.split() for line in app("eval", *arguments).stdout.splitlines()]
    assert ["answer", '"Hello."', '"Salut', r'\u001b[2J"'] in rows
    assert ["score", "0", "1", "0.342", "to", "1", "1", "0.342", "to", "1", "2"] in rows
    app("export", "t", "--output", "t.jsonl")
    first, _, totals = app.lines("eval", *arguments, "--db", "t.jsonl")
    assert (first["old"]["answer"], first["new"]["usage"]["total_tokens"]) == ("Hello.", 4)
    assert totals["metrics"][0]["name"] == "completed"
    assert len(app.lines("threads")) == 1


def test_the_official_client_debugs_a_run_and_no_file_changes(cli):
    text = "long é 東京 " * 9000
    nodes = {f"n{n}": lambda state: {"log": [{"text": text[:3000]}]} for n in range(30)}
    graph = chain(big=lambda state: {"x": text}, **nodes, boom=lambda state: 1 / 0)
    with Engine(graph, cli.folder / "eventgraph.db") as engine:
        for thread in ("t", "u"):
            with suppress(NodeFailed):
                engine.run({"log": [thread]}, thread=thread)

        def files():  # Any reader of a SQLite file takes its locks in the shared-memory file.
            found = (path for path in cli.folder.rglob("*") if not path.name.endswith("-shm"))
            return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in found}

        before = files()
        asyncio.run(debug_by_mcp(cli, text, len(engine.log.events("t"))))
        assert files() == before


async def debug_by_mcp(cli, text, length):
    server = StdioServerParameters(
        command=COMMAND[0], args=[*COMMAND[1:], "mcp"], cwd=cli.folder, env=cli.env
    )
    async with Client(server) as client:

        async def pages(name, **arguments):
            found, offset = [], 0
            while offset is not None:
                result = await client.call_tool(name, arguments | {"offset": offset})
                assert not result.is_error, result.content
                assert len(result.content[0].text) <= 20_000
                found.append(json.loads(result.content[0].text))
                offset = found[-1]["next_offset"]
            return found

        async def items(name, **arguments):
            return [item for page in await pages(name, **arguments) for item in page["items"]]

        tools = (await client.list_tools()).tools
        assert all(tool.annotations.read_only_hint and tool.description for tool in tools)
        assert (await items("triage"))[0]["count"] == 2
        assert "boom" in (await items("why", thread="t"))[0]["summary"]
        assert [each["thread"] for each in await items("threads", limit=1)] == ["u", "t"]
        assert (await items("show", thread="t"))[0]["status"] == "failed"
        *committed, last = await items("history", thread="t")
        assert (len(committed), last["nodes"], last["status"]) == (32, ["boom"], "failed")
        assert (await items("show", thread="t", at=last["step"]))[0]["status"] == "failed"
        events = await items("events", thread="t", limit=10**6)
        assert [each["position"] for each in events] == list(range(1, length + 1))
        assert (await items("blame", thread="t", path="log[3].text"))[0]["node"] == "n2"
        assert len(await items("search", text="ZeroDivisionError", thread="t", limit=1)) == 2
        assert type((await items("diff_steps", thread="t"))[0]["path"]) is list
        assert await items("threads", status="done") == []
        assert (await client.call_tool("triage", {"graph": "typo"})).is_error
        assert (await items("diff_threads", thread="t", other="u"))[-1]["after"] == "u"
        assert await items("stats", thread="t")
        pieces = await pages("read_value", thread="t", path="x", at="1")
        assert json.loads("".join(piece["json"] for piece in pieces)) == text
        assert '"position": 1' in (await pages("read_event", thread="t", position=1))[0]["json"]
        for wrong in ({"thread": "app.py:graph"}, {"thread": "t", "offset": -1}):
            assert (await client.call_tool("why", wrong)).is_error
        assert "no thread" in (await client.call_tool("show", {"thread": "x"})).content[0].text
