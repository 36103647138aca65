"""The agents against a real model. Its wording varies, so only key words are asserted."""

import os
import shutil
from pathlib import Path

import pytest

from eventgraph import Engine, NodeProgress
from eventgraph.models import OpenAIProvider, model_calls
from tests.live.weather import OBJECTIVE, QUESTION, plan_execute_graph, react_graph

FIXTURE = Path(__file__).parents[2] / "fixtures" / "live" / "weather.db"


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    """One log for all the runs, which replaces the fixture if that is asked for."""
    path = tmp_path_factory.mktemp("live") / FIXTURE.name
    yield path
    if os.environ.get("EVENTGRAPH_LIVE_RECORD") and path.exists():
        shutil.copyfile(path, FIXTURE)


def test_react_calls_a_tool_and_answers_from_its_result(provider, db, request):
    thread = f"react-{request.node.callspec.id}"
    with Engine(react_graph(provider), db) as engine:
        *events, last = engine.stream({"messages": QUESTION}, thread=thread)
        first, second = model_calls(engine.log, thread)

    result = last.result
    _, reply, weather, answer = result.values["messages"]
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [("get_weather", {"city": "Paris"})]
    assert weather.content == "Sunny, 21 C"
    assert "sunny" in result.output["final_response"].lower()
    streamed = [e.value for e in events if isinstance(e, NodeProgress) and isinstance(e.value, str)]
    assert "".join(streamed) == reply.content + answer.content
    assert result.usage == first.reply.usage + second.reply.usage
    assert result.usage.total_tokens > 0


def test_plan_and_execute_plans_uses_a_tool_and_responds(live_options, db):
    with Engine(plan_execute_graph(OpenAIProvider(**live_options)), db) as engine:
        result = engine.run({"messages": OBJECTIVE}, thread="plan-execute")
        keys = [effect.key for effect in engine.log.effects(result.thread)]

    steps = result.values["past_steps"]
    assert result.execution_trace == ["planner", *["executor"] * len(steps), "responder"]
    assert "tool:get_weather" in keys
    assert "sunny" in result.output["final_response"].lower()
