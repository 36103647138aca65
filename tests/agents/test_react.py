from itertools import count, repeat
from typing import TypedDict

import pytest

from eventgraph import Engine, NodeFailed, Usage
from eventgraph.agents import create_react_graph, tool
from eventgraph.debug import redact, replay, verify
from eventgraph.models import Message, Messages, ScriptedProvider, ToolCall, model_calls
from tests.agents.scripts import GO, add, contents
from tests.engines import chain
from tests.stores import events_text

ADD = ToolCall("add", {"a": 1, "b": 2}, "reused")
USAGE = Usage(10, 5, cached_tokens=4, reasoning_tokens=None)


def test_agent_uses_a_tool_then_takes_a_further_turn(open_engine):
    provider = ScriptedProvider([ADD, "Three.", ADD, "Still three."], usage=USAGE)
    engine = open_engine(create_react_graph(provider, [add], instructions="Be brief."))
    first = engine.run({"messages": [{"role": "user", "content": "1 + 2?"}]}, thread="t")
    assert first.execution_trace == ["model", "tools", "tool[send]", "model"]
    assert first.output["final_response"] == first.channel("final_response") == "Three."
    assert first.usage == Usage(20, 10, 8, None)

    second = engine.run({"messages": "Sure?"}, thread="t")
    said = ["1 + 2?", "", "3", "Three.", "Sure?", "", "3", "Still three."]
    assert contents(second.values["messages"]) == said
    assert contents(provider.requests[-1].messages) == ["Be brief.", *said[:-1]]
    assert provider.requests[-1].tools == (tool(add).spec,)
    assert [call.request for call in model_calls(engine.log, "t")] == provider.requests


def test_bound_on_model_calls_pauses_resumably(open_engine):
    provider = ScriptedProvider([*repeat(ADD, 7), "Done."])
    engine = open_engine(create_react_graph(provider, [add], max_model_calls=3))
    assert (engine.run(GO, thread="t").status, len(provider.requests)) == ("step_limit", 3)
    assert (engine.resume("t").status, len(provider.requests)) == ("step_limit", 6)
    assert engine.resume("t").output["final_response"] == "Done."


@pytest.mark.parametrize("nested", [False, True])
def test_the_bound_holds_for_a_turn_across_approvals_and_failures(open_engine, nested):
    provider = ScriptedProvider(["Hello.", ADD, OSError("down"), *repeat(ADD, 9)])
    graph = create_react_graph(provider, [tool(add, approval=True)], max_model_calls=3)
    engine = open_engine(chain(Outer, agent=graph) if nested else graph)
    engine.run(GO, thread="t")
    engine.run(GO, thread="t")
    with pytest.raises(NodeFailed):
        engine.resume("t", True)
    for go_on, replies in ((engine.recover, 3), (engine.resume, 6)):
        result = go_on("t")
        while result.interrupted:
            result = engine.resume(result, True)
        assert (result.status, len(provider.requests)) == ("step_limit", 2 + replies)


def test_token_budget_pauses_resumably(open_engine):
    provider = ScriptedProvider([ADD, ADD, "Done."], usage=USAGE)
    engine = open_engine(create_react_graph(provider, [add]))
    paused = engine.run(GO, thread="t", token_budget=20)
    assert (paused.status, len(provider.requests)) == ("budget_exhausted", 2)
    assert engine.resume("t", token_budget=100).usage.total_tokens == 45


def test_failed_model_call_recovers_without_repeating_anything(open_engine):
    provider = ScriptedProvider([ADD, ConnectionError("down"), "Done."], usage=USAGE)
    engine = open_engine(create_react_graph(provider, [add]))
    with pytest.raises(NodeFailed, match="down"):
        engine.run(GO, thread="t")
    result = engine.recover("t")
    assert (result.execution_trace, result.usage.total_tokens) == (["model"], 30)


def test_fork_at_an_approval_takes_the_other_answer(open_engine):
    provider = ScriptedProvider([ADD, *repeat(lambda request: request.messages[-1].content, 2)])
    engine = open_engine(create_react_graph(provider, [tool(add, approval=True)]))
    engine.run(GO, thread="t")
    engine.fork("t", to="other")
    assert engine.resume("t", True).output["final_response"] == "3"
    assert "rejected" in engine.resume("other", False).output["final_response"]


def test_result_written_by_the_caller_stands_in_for_the_call(open_engine):
    engine = open_engine(create_react_graph(ScriptedProvider([ADD, "Done."]), [add]))
    engine.run(GO, thread="t", max_steps=1)
    result = engine.resume("t", update={"messages": Message("tool", "4", tool_call_id="reused")})
    assert contents(result.values["messages"]) == ["Go.", "", "4", "Done."]


class Outer(TypedDict):
    messages: Messages
    length: int


def test_agent_is_a_subgraph_whose_questions_and_usage_reach_the_parent(open_engine):
    provider = ScriptedProvider([ADD, "Three."], usage=USAGE)
    agent = create_react_graph(provider, [tool(add, approval=True)])
    graph = chain(Outer, agent=agent, count=lambda state: {"length": len(state["messages"])})
    engine = open_engine(graph)
    assert engine.run(GO, thread="t").interrupts[0].path == ["agent", "tool"]
    result = engine.resume("t", True)
    assert contents(result.values["messages"]) == ["Go.", "", "3", "Three."]
    assert (result.values["length"], result.usage.total_tokens) == (4, 30)


@pytest.mark.parametrize("levels", [0, 2])
def test_long_conversation_costs_linear_space(tmp_path, levels):
    def size(turns):
        script = (entry for n in count() for entry in (ADD, f"Answer {n}. {'a' * 200}"))
        graph = create_react_graph(ScriptedProvider(script), [add], instructions="Rule. " * 200)
        for _ in range(levels):
            graph = chain(Outer, agent=graph)
        path = tmp_path / f"{turns}.db"
        with Engine(graph, path, durability="normal") as engine:
            for n in range(turns):
                engine.run({"messages": f"Question {n}. {'q' * 200}"}, thread="t")
            stored = events_text(engine.log)
        assert (stored.count("Question 3."), stored.count("Rule. " * 200)) == (1, 1)
        return path.stat().st_size

    assert size(80) < 2.3 * size(40)


def test_a_conversation_that_a_subgraph_shares_is_resumed_replayed_and_redacted(open_engine):
    provider = ScriptedProvider([ADD, "Three."])
    graph = chain(Outer, agent=create_react_graph(provider, [tool(add, approval=True)]))
    engine, long = open_engine(graph), "Go on. " * 100
    engine.run({"messages": f"{long}hunter2"}, thread="t")
    assert "shared" in [entry.event.type for entry in engine.log.events("t")]
    assert replay(graph, engine.log, "t").ok
    redact(engine.log, "hunter2")
    assert engine.resume("t", True).values["messages"][-1].content == "Three."
    sent = provider.requests[-1].messages[0].content
    assert (sent.startswith(long), "hunter2" in sent, verify(engine.log).ok) == (True, False, True)
