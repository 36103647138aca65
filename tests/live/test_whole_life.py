"""One agent on a real model, through a kill, an approval and a what-if. Its tool runs once."""

import json
import sys
from pathlib import Path

from eventgraph import Engine
from eventgraph.agents import create_react_graph, tool
from eventgraph.debug import replay, what_if
from eventgraph.models import OpenAIProvider, model_calls
from tests.live.weather import INSTRUCTIONS, QUESTION, SETTINGS
from tests.processes import die, run_until_killed


class Dying(OpenAIProvider):
    """Its process is killed as it is about to send a tool's result."""

    def prepare(self, request):
        if request.messages[-1].role == "tool":
            die()
        return super().prepare(request)


def agent(provider, folder):
    @tool(approval=True)
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        with (folder / "calls.txt").open("a") as calls:
            print(city, file=calls)
        return "Sunny, 21 C"

    return create_react_graph(provider, [get_weather], instructions=INSTRUCTIONS)


def approve_and_die(folder, question):
    """The provider's options come on stdin, since they may hold a key."""
    provider = Dying(**json.load(sys.stdin), settings=SETTINGS)
    Engine(agent(provider, Path(folder)), Path(folder, "runs.db")).resume(question, True)


def test_a_kill_an_approval_and_a_what_if_run_the_tool_once(live_options, tmp_path):
    calls = tmp_path / "calls.txt"
    graph = agent(OpenAIProvider(**live_options), tmp_path)
    with Engine(graph, tmp_path / "runs.db") as engine:
        asked = engine.run({"messages": QUESTION}, thread="t")
        assert (asked.interrupt_value["arguments"], calls.exists()) == ({"city": "Paris"}, False)

        server = json.dumps({k: v for k, v in live_options.items() if k != "settings"})
        run_until_killed(approve_and_die, tmp_path, f"t:{asked.interrupt_id}", stdin=server)
        assert (engine.state("t").status, calls.read_text()) == ("crashed", "Paris\n")
        assert "sunny" in engine.recover("t").output["final_response"].lower()

        same = what_if(engine, "t", answer=True)
        assert "sunny" in same.output["final_response"].lower()

        other = what_if(engine, "t", answer={"arguments": {"city": "Oslo"}})
        assert other.interrupt_value["effect"] == "tool:get_weather"
        engine.resume(other, {"result": "Snowing, -3 C"})
        *_, last = model_calls(engine.log, other.thread)
        assert last.request.messages[-1].content.startswith("Snowing, -3 C")
        assert last.reply.usage.output_tokens > 0

        assert replay(graph, engine.log, "t").ok
    assert calls.read_text() == "Paris\n"
