"""A reply that calls an `ordered` tool has its calls run one by one."""

import json
import threading

from eventgraph import END, START, Graph
from eventgraph.agents import (
    AgentState,
    ModelNode,
    ToolNode,
    create_plan_execute_graph,
    create_react_graph,
    has_tool_calls,
    tool,
)
from eventgraph.models import ScriptedProvider
from tests.agents.scripts import GO, calls, contents, results

NOTES = [("note", {"text": text}) for text in "abcde"]


def noting():
    """A tool that notes each text with the step in which it ran."""
    steps = []

    @tool(ordered=True)
    def note(text: str, ctx):
        steps.append((text, ctx.step))

    return note, steps


def are_one_by_one(steps):
    return [text for text, _ in steps] == list("abcde") and len({step for _, step in steps}) == 5


def test_the_calls_of_a_react_agent_do_not_count_as_model_calls(open_engine):
    note, steps = noting()
    graph = create_react_graph(ScriptedProvider([calls(*NOTES), "Ok."]), [note], max_model_calls=2)
    assert open_engine(graph).run(GO).output["final_response"] == "Ok."
    assert are_one_by_one(steps)


def test_a_reply_without_one_stays_parallel(open_engine):
    barrier = threading.Barrier(2)

    def meet():
        barrier.wait(60)
        return "Met."

    model = ScriptedProvider([calls(("meet", {}), ("meet", {})), "Ok."])
    result = open_engine(create_react_graph(model, [meet, noting()[0]])).run(GO)
    assert contents(results(result.values["messages"])) == ["Met.", "Met."]


def test_a_tool_node_keeps_the_order(open_engine):
    note, steps = noting()
    graph = Graph(AgentState)
    graph.add_node("model", ModelNode(ScriptedProvider([calls(*NOTES), "Ok."]), [note]))
    graph.add_node("tools", ToolNode([note]))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", has_tool_calls, {True: "tools", False: END})
    graph.add_edge("tools", "model")
    assert open_engine(graph).run(GO).values["messages"][-1].content == "Ok."
    assert are_one_by_one(steps)


def test_an_executor_has_room_for_them(open_engine):
    note, steps = noting()
    model = ScriptedProvider([json.dumps(["Note."]), calls(*NOTES), "Noted.", "Ok."])
    graph = create_plan_execute_graph(model, [note], "Plan.", "Do.", "Say.", max_step_iterations=2)
    assert open_engine(graph).run(GO).status == "completed"
    assert [text for text, _ in steps] == list("abcde")
