"""The commands for mail and busy threads, a worker's executor, and typing into a working chat."""

import os

from eventgraph import Log
from tests.waiting import until

FLOWS = '''
import os, pathlib, time
from eventgraph import Channel, Graph, START
from eventgraph.agents import create_react_graph, tool
from eventgraph.models import ScriptedProvider, ToolCall

def pid(state):
    return {"pid": os.getpid()}

graph = Graph({"got": Channel(), "pid": Channel(), "own": Channel()}, name="post")
graph.add_node("listen", lambda state, ctx: {"got": ctx.receive("news"), "own": os.getpid()})
graph.add_node("pid", pid, remote=True)
graph.add_edge(START, "listen")
graph.add_edge("listen", "pid")

@tool
def wait() -> str:
    """Wait."""
    pathlib.Path("began").touch()
    while not os.path.exists("go"):
        time.sleep(0.01)
    return "waited"

script = [ToolCall("wait", {}), lambda request: "Heard: " + request.messages[-1].content]
agent = create_react_graph(ScriptedProvider(script), [wait])
'''


def test_send_enqueue_cancel_and_a_worker_with_an_executor(cli):
    (cli.folder / "post.py").write_text(FLOWS)
    waits = cli("run", "post.py:graph", "--thread", "t", exits=3)
    assert "eventgraph send t JSON --topic news" in waits.stderr
    queued = cli.json("submit", "post.py:graph", "--thread", "t", "--if-busy", "enqueue")
    assert cli.json("cancel", "t", "--run", queued["run"])["queued"] == []
    assert cli.json("send", "t", '{"a": 1}', "--topic", "news", "--key", "k")["stored"]
    cli("worker", "post.py:graph", "--drain", "--executor", "processes:1")
    assert [run["status"] for run in cli.lines("runs", "t")] == ["completed", "cancelled"]
    with Log(cli.folder / "eventgraph.db") as log:
        values = log.state("t").values
    assert values["got"] == {"a": 1}
    assert values["pid"] != values["own"]


def test_a_line_typed_while_the_agent_works_steers_it(cli):
    (cli.folder / "post.py").write_text(FLOWS)
    keyboard, terminal = os.openpty()
    with (
        os.fdopen(keyboard, "wb", 0) as keys,
        cli.start("chat", "post.py:agent", "--thread", "t", stdin=terminal) as chat,
    ):
        os.close(terminal)
        keys.write(b"Go.\n")
        until((cli.folder / "began").exists)
        keys.write(b"Be brief.\n/quit\n")
        with Log(cli.folder / "eventgraph.db") as log:
            until(lambda: log.state("t").queued)
        (cli.folder / "go").touch()
        assert "Heard: Be brief." in chat.communicate(timeout=120)[0]
