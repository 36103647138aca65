"""One agent on a real model, through a kill, an approval and a what-if. Each tool runs once."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from eventgraph import Engine
from eventgraph.agents import create_react_graph, tool
from eventgraph.debug import replay, what_if
from eventgraph.models import OpenAIProvider, model_calls
from tests.live.weather import INSTRUCTIONS, QUESTION, SETTINGS

BOOKING = "Book a table in Paris."


class Dying(OpenAIProvider):
    """Its process is killed as it is about to send a tool's result."""

    def prepare(self, request):
        if request.messages[-1].role == "tool":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().prepare(request)


def agent(provider, folder):
    def note(call):
        with (folder / "calls.txt").open("a") as calls:
            print(call, file=calls)

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        note(f"weather {city}")
        return "Sunny, 21 C"

    @tool(approval=True)
    def book_table(city: str) -> str:
        """Book a restaurant table in a city."""
        note(f"book {city}")
        return "Booked, reference 4711"

    return create_react_graph(provider, [get_weather, book_table], instructions=INSTRUCTIONS)


def test_a_kill_an_approval_and_a_what_if_run_each_tool_once(live_options, tmp_path):
    def calls():
        return (tmp_path / "calls.txt").read_text().splitlines()

    server = json.dumps({k: v for k, v in live_options.items() if k != "settings"})
    child = subprocess.run([sys.executable, "-m", __name__, str(tmp_path)], input=server, text=True)
    assert (child.returncode, calls()) == (-signal.SIGKILL, ["weather Paris"])

    graph = agent(OpenAIProvider(**live_options), tmp_path)
    with Engine(graph, tmp_path / "runs.db") as engine:
        assert engine.state("t").status == "crashed"
        assert "sunny" in engine.recover("t").output["final_response"].lower()

        asked = engine.run({"messages": BOOKING}, thread="t")
        assert asked.interrupt_value["tool"] == "book_table"
        assert calls() == ["weather Paris"]
        assert engine.resume(asked, True).status == "completed"
        assert calls() == ["weather Paris", "book Paris"]

        same = what_if(engine, "t", answer=True)
        assert same.status == "completed"
        assert "Booked, reference 4711" in [m.content for m in same.values["messages"]]

        other = what_if(engine, "t", answer={"arguments": {"city": "Rome"}})
        assert other.interrupt_value["effect"] == "tool:book_table"
        assert engine.resume(other, {"result": "Rome is full"}).thread == other.thread
        *_, last = model_calls(engine.log, other.thread)
        assert last.request.messages[-1].content == "Rome is full"
        assert last.reply is not None

        assert replay(graph, engine.log, "t").ok
    assert calls() == ["weather Paris", "book Paris"]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    provider = Dying(**json.load(sys.stdin), settings=SETTINGS)
    Engine(agent(provider, folder), folder / "runs.db").run({"messages": QUESTION}, thread="t")
