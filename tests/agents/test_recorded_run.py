"""The log of real runs in `fixtures/live`."""

import shutil
from pathlib import Path

import pytest

from eventgraph import Engine, Log
from eventgraph.models import ScriptedProvider, model_calls
from tests.agents.scripts import contents
from tests.live import weather

FIXTURE = Path(__file__).parents[2] / "fixtures" / "live" / "weather.db"


@pytest.fixture
def log(tmp_path):
    """A copy, since even a reader of an SQLite file may leave side files next to it."""
    with Log(shutil.copy(FIXTURE, tmp_path), readonly=True) as log:
        yield log


def test_fixture_is_one_small_file_that_names_no_machine():
    assert list(FIXTURE.parent.iterdir()) == [FIXTURE]
    data = FIXTURE.read_bytes()
    assert len(data) < 200_000
    assert not any(trace in data for trace in (b"/tmp", b"/home", b"/work", b".gguf", b"127.0"))


@pytest.mark.parametrize(
    ("thread", "build", "said"),
    [
        ("react-openai", weather.react_graph, weather.QUESTION),
        ("react-anthropic", weather.react_graph, weather.QUESTION),
        ("plan-execute", weather.plan_execute_graph, weather.OBJECTIVE),
    ],
)
def test_todays_agents_make_the_recorded_requests(log, thread, build, said):
    recorded = list(model_calls(log, thread))
    provider = ScriptedProvider([call.reply for call in recorded])
    with Engine(build(provider), ":memory:") as engine:
        result = engine.run({"messages": said})

    asked = [(request.messages, request.tools) for request in provider.requests]
    assert asked == [(call.request.messages, call.request.tools) for call in recorded]
    state = log.state(thread)
    assert (state.status, state.usage) == ("completed", result.usage)
    stored = [message.get("content", "") for message in state.values["messages"]]
    assert stored == contents(result.values["messages"])
