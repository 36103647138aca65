"""The commands show what happened, also where that is not what was planned."""

import pytest

from eventgraph import Engine, NodeFailed
from tests.engines import chain

REFUNDS = """
from eventgraph.agents import create_react_graph, tool
from eventgraph.models import ScriptedProvider, ToolCall

@tool(approval=True)
def refund(amount: int) -> str:
    return "ok"

provider = ScriptedProvider([ToolCall("refund", {"amount": 440}), "Done."])
graph = create_react_graph(provider, [refund])
"""


def test_history_and_show_have_the_step_that_failed(cli):
    graph = chain(fine=lambda state: {"x": 1}, boom=lambda state: 1 / 0)
    with Engine(graph, cli.folder / "eventgraph.db") as engine, pytest.raises(NodeFailed):
        engine.run(thread="t")
    last = cli("history", "t").stdout.splitlines()[-1]
    assert last.startswith("2 ")
    assert last.endswith("boom     (failed: ZeroDivisionError: division by zero)")
    data = cli.lines("history", "t")[-1]
    assert (data["step"], data["nodes"], data["status"]) == (2, ["boom"], "failed")
    assert "ZeroDivisionError" in cli("show", "t", "--at", "2").stdout


def test_chat_shows_the_arguments_that_a_tool_ran_with(cli):
    (cli.folder / "refunds.py").write_text(REFUNDS)
    done = cli("chat", "refunds.py:graph", stdin=b'Refund\ne {"amount": 4}\n')
    assert '[refund {"amount": 4}]' in done.stderr
