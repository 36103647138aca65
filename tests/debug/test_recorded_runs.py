"""The runs against a real model, exported to `fixtures/runs`, as regression tests."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from eventgraph import Engine, debug
from eventgraph.debug.pytest_plugin import RecordedRun
from eventgraph.models import OpenAIProvider
from tests.engines import chain
from tests.live import weather

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def provider():
    """The recorded provider, aimed at a port of ours on which nothing is served."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        yield OpenAIProvider(base_url=url, model="local", api_key="", settings=weather.SETTINGS)


@pytest.mark.recorded_runs(FIXTURES / "runs", pattern="react-*.jsonl")
def test_react(recorded_run, provider):
    assert recorded_run.replay(weather.react_graph(provider)).tasks >= 3


@pytest.mark.recorded_runs(FIXTURES / "runs", pattern="plan-*.jsonl")
def test_plan_and_execute(recorded_run, provider):
    assert recorded_run.replay(weather.plan_execute_graph(provider)).tasks >= 3


def test_one_changed_word_is_shown_with_its_step(provider, tmp_path):
    path = shutil.copy(FIXTURES / "live" / "weather.db", tmp_path)
    assert debug.replay(weather.react_graph(provider), path, "react-openai").ok
    changed = weather.react_graph(provider, weather.INSTRUCTIONS.replace("helpful", "terse"))
    found = debug.replay(changed, path, "react-openai").divergence
    assert (found.step, found.kind) == (1, "model_request")
    assert "messages[0].content: You are a [-helpful-]{+terse+} assistant." in str(found)


TESTS = """
import pytest
from eventgraph import START, Channel, Graph

@pytest.mark.recorded_runs({folder!r})
def test_runs(recorded_run):
    graph = Graph(dict(x=Channel()))
    graph.add_node("a", lambda state: dict(x=abs(state["x"])))
    graph.add_edge(START, "a")
    recorded_run.replay(graph)
"""


@pytest.mark.parametrize(
    ("folder", "shown"),
    [("runs", ["test_runs[minus]", "~ x: -1 -> 1", "1 failed, 1 passed"]), ("rnus", ["No file"])],
)
def test_the_plugin_as_a_user_meets_it(tmp_path, folder, shown):
    (tmp_path / "runs").mkdir()
    (tmp_path / "test_it.py").write_text(TESTS.format(folder=folder))
    with Engine(chain(a=lambda s: {"x": s["x"]}), ":memory:") as engine:
        for thread, x in (("plus", 1), ("minus", -1)):
            engine.run({"x": x}, thread=thread)
            debug.export_thread(engine.log, thread, tmp_path / "runs" / f"{thread}.jsonl")
    command = [sys.executable, "-m", "pytest"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert [text for text in shown if text not in done.stdout] == []


def test_a_recording_in_which_nothing_can_run_fails(tmp_path):
    path = tmp_path / "t.jsonl"
    graph = chain(a=lambda state: debug.export_thread(engine.log, "t", path) and None)
    with Engine(graph, ":memory:") as engine:
        engine.run(thread="t")
    with pytest.raises(AssertionError, match="no task that can be run"):
        RecordedRun(path).replay(graph)


def test_every_public_name_is_there():
    assert all(getattr(debug, name) for name in debug.__all__)
