"""Findings of a thread that is still running, on each store."""

from itertools import repeat

from eventgraph import Engine
from eventgraph.agents import TypedAgent, create_react_graph
from eventgraph.debug import evaluate, triage, why
from eventgraph.models import ScriptedProvider, ToolCall


def test_triage_sees_a_subagent_go_wrong_while_its_parent_waits(location):
    seen = []

    def look() -> str:
        seen.append([group.name for group in triage(location)])
        return "nothing"

    def fetch() -> str:
        raise ValueError("down")

    calls = [ToolCall("look", {}), ToolCall("fetch", {}), ToolCall("look", {}), "None found."]
    clerk = TypedAgent("clerk", "Finds.", model=ScriptedProvider(calls), tools=[look, fetch])
    delegate = ToolCall("task", {"subagent_type": "clerk", "description": "Find it."})
    graph = create_react_graph(ScriptedProvider([delegate, "Done."]), subagents=[clerk])
    with Engine(graph, location) as engine:
        engine.run({"messages": "Hi"}, thread="t")
    assert seen == [[], [why(location, "t")[0].name]]
    brief = create_react_graph(ScriptedProvider(repeat("No.")), subagents=[clerk])
    assert evaluate(brief, location, "t").trials[0].new.answer == "No."
