"""One string picks a model wherever an agent takes a provider."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from eventgraph import Engine, InvalidArgument
from eventgraph.agents import TypedAgent, create_plan_execute_graph, create_react_graph
from eventgraph.models import ScriptedProvider, compact_history
from eventgraph.strict import StrictRuntimeProfile
from tests.agents.scripts import GO

MODEL = "ollama:qwen3:8b"


class NamesItsModel(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        is_planner = request["messages"][0]["content"] == "Plan."
        choice = {
            "message": {"content": "[]" if is_planner else request["model"]},
            "finish_reason": "stop",
        }
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def ollama(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), NamesItsModel) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.server_port}")
        yield
        server.shutdown()


@pytest.mark.parametrize(
    "build",
    [
        lambda: create_react_graph(MODEL),
        lambda: create_plan_execute_graph(MODEL, [], "Plan.", "", ""),
        lambda: create_plan_execute_graph(ScriptedProvider([]), [], "Plan.", "", "", model=MODEL),
    ],
)
def test_a_graph_takes_one(build):
    with Engine(build(), ":memory:") as engine:
        assert engine.run(GO).output["final_response"] == "qwen3:8b"


@pytest.mark.parametrize(
    ("own", "given", "asked"),
    [
        ("", MODEL, "qwen3:8b"),
        ("phi4:3b", MODEL, "phi4:3b"),
        (MODEL, ScriptedProvider([]), "qwen3:8b"),
    ],
)
def test_a_typed_agent_takes_one(own, given, asked):
    with TypedAgent("a", "Answers.", model=own).bind(given, ":memory:") as agent:
        assert agent.run("Hi").report == asked


def test_compaction_and_a_profile_take_one():
    assert compact_history(["Hello"], MODEL, max_tokens=1, recent_keep=0).summary == "qwen3:8b"
    with StrictRuntimeProfile(MODEL, ":memory:", max_input_tokens=10) as profile:
        assert profile.provider.model == "qwen3:8b"


def test_a_bare_name_is_refused_with_the_forms():
    with pytest.raises(InvalidArgument, match="'openai:NAME'"):
        create_react_graph("gpt-4o")
