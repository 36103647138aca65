"""The commands show what happened, also where that is not what was planned."""

import pytest

import eventgraph
from eventgraph import Engine, NodeFailed
from eventgraph.debug.text import brief_traceback
from tests.engines import chain
from tests.processes import die, run_until_killed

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


CODER = """
from eventgraph.agents import create_react_graph, workspace_tools
from eventgraph.models import ScriptedProvider, ToolCall

provider = ScriptedProvider(["Hello.", ToolCall("shell", {"command": "seq 30; exit 2"}), "Done."])
graph = create_react_graph(provider, workspace_tools(shell_approval=False))
"""


def test_a_chat_s_commands_and_turns_are_shown(cli):
    (cli.folder / "coder.py").write_text(CODER)
    (cli.folder / "work").mkdir()
    done = cli("chat", "coder.py:graph", "--workspace", "work", "--thread", "t", stdin=b"Hi\nGo\n")
    assert "  | (21 earlier lines)\n  | 22\n" in done.stderr
    assert "  | 30\n  | (Exit status 2.)\n" in done.stderr
    rows = [line.split() for line in cli("history", "t").stdout.splitlines()[1:]]
    assert [row[row.index("messages") - 1] for row in rows] == [
        *("(input)", "model", "(input)", "model", "shell", "model")
    ]
    events = cli.lines("events", "t", "--after", "3", "--limit", "2")
    assert [entry["position"] for entry in events] == [4, 5]


@eventgraph.step
def pay(amount: int) -> None:
    die()


@eventgraph.workflow
def checkout() -> None:
    pay(5)


def crash_while_paying(db):
    Engine(checkout, db).run(thread="t")


def test_a_workflow_in_doubt_says_so_in_words_and_has_no_result(cli):
    run_until_killed(crash_while_paying, db := str(cli.folder / "eventgraph.db"))
    with Engine(checkout, db) as engine:
        engine.recover("t")
    shown = cli("show", "t").stdout
    assert 'pay {"amount": 5} was interrupted, and may or may not have happened.' in shown
    assert "null" not in shown


def test_our_frames_are_left_out_of_a_traceback_from_another_machine():
    ours = '  File "/srv/lib/eventgraph/agents/tool_calls.py", line 1, in f\n    call()\n'
    theirs = '  File "/srv/eventgraph/app.py", line 2, in g\n    1 / 0'
    assert brief_traceback(ours + theirs) == f"  ... in eventgraph\n{theirs}"


def test_another_framework_s_agent_is_pointed_to_a_workflow():
    with pytest.raises(eventgraph.InvalidGraph, match=r"got Agent\. .*@eventgraph.workflow"):
        Engine(type("Agent", (), {})(), ":memory:")
