"""What is kept of subgraphs and of tools' results, when their thread is abandoned."""

from itertools import repeat

import pytest

from eventgraph import Channel, InvalidValue, NodeFailed, append
from eventgraph.agents import (
    AgentState,
    ModelNode,
    ToolNode,
    create_plan_execute_graph,
    create_react_graph,
    tool,
)
from eventgraph.debug import verify
from eventgraph.models import Messages, ScriptedProvider
from tests.agents.scripts import GO, add, calls, contents, results
from tests.engines import chain, parallel

SCHEMA = {"messages": Channel(Messages, reducer=append)}
TOOLS = [add, tool(add, name="ask", approval=True)]
SCRIPT = [
    calls(("add", {"a": 1, "b": 1})),
    calls(("add", {"a": 2, "b": 2}), ("ask", {"a": 3, "b": 3})),
]


@pytest.mark.parametrize("levels", [1, 2])
def test_a_react_subgraph_keeps_the_results_of_the_tools_that_ran(open_engine, levels):
    graph = create_react_graph(ScriptedProvider([*SCRIPT, "Hello."]), TOOLS)
    for _ in range(levels):
        graph = chain(SCHEMA, inner=graph)
    engine = open_engine(graph)
    assert engine.run(GO, thread="t").interrupted
    two, four, never = contents(results(engine.abandon("t").values["messages"]))
    assert (two, four, "abandoned" in never) == ("2", "4", True)
    assert len(engine.run(GO, thread="t").values["messages"]) == 8


def test_so_does_one_that_finished_in_the_dropped_step(open_engine):
    agent = create_react_graph(ScriptedProvider([SCRIPT[0], "Two."]), TOOLS)
    engine = open_engine(parallel(SCHEMA, agent=agent, wait=lambda _, ctx: ctx.interrupt("?")))
    engine.run(GO, thread="t")
    assert contents(engine.abandon("t").values["messages"]) == ["Go.", "", "2", "Two."]


def test_a_tool_node_keeps_them_in_a_graph_of_ones_own(open_engine):
    model = ModelNode(ScriptedProvider([SCRIPT[1]]), TOOLS)
    engine = open_engine(chain(AgentState, model=model, tools=ToolNode(TOOLS)))
    assert engine.run(GO, thread="t").interrupted
    four, never = contents(results(engine.abandon("t").values["messages"]))
    assert (four, "abandoned" in never) == ("4", True)


def ask(state, ctx):
    ctx.interrupt("Go on?", update={"log": "draft"})


def test_any_subgraph_keeps_the_steps_that_it_committed(open_engine):
    paused = chain(inner=chain(pay=lambda state: {"log": "paid", "x": 1}, ask=ask))
    engine = open_engine(parallel(a=paused, b=chain(ship=lambda state: {"log": "shipped"})))
    engine.run({"log": "ordered"}, thread="t")
    assert engine.abandon("t").values == {"x": 1, "log": ["ordered", "paid", "shipped"]}
    assert verify(engine.log).ok


@pytest.mark.parametrize(
    "x", [Channel(), Channel(str), Channel(reducer=lambda old, new: new / 0)], ids=range(3)
)
def test_writes_that_failed_the_step_do_not_stand_in_the_way(open_engine, x):
    def writing(value):
        return chain(write=lambda state: {"x": value, "log": value})

    schema = {"x": x, "log": Channel(reducer=append)}
    engine = open_engine(parallel(schema, a=writing(1), b=writing(2)))
    with pytest.raises((NodeFailed, InvalidValue)):
        engine.run(thread="t")
    assert engine.abandon("t").values == {"x": None, "log": [1, 2]}


def test_plan_and_execute_keeps_them_as_a_past_step(open_engine):
    provider = ScriptedProvider(['["Add up"]', *SCRIPT])
    engine = open_engine(create_plan_execute_graph(provider, TOOLS, "", "", ""))
    engine.run(GO, thread="t")
    (past,) = engine.abandon("t").values["past_steps"]
    assert (past["step"], past["result"].splitlines()[1:3]) == ("Add up", ["add: 2", "add: 4"])


def test_plan_and_execute_abandoned_at_any_position_takes_a_new_turn(open_engine):
    def answer(request):
        prompt, asked, *rounds = contents(request.messages)
        replies = {"plan": '["Add up"]', "do": "Added." if rounds else SCRIPT[0]}
        return replies.get(prompt, asked.partition("\n")[0])

    graph = create_plan_execute_graph(ScriptedProvider(repeat(answer)), TOOLS, "plan", "do", "say")
    engine = open_engine(graph, ":memory:")
    engine.run({"messages": "First."}, thread="t")
    first_turn, kept = engine.log.events("t")[-1].position, []
    engine.run({"messages": "Second."}, thread="t")
    for entry in engine.log.events("t", after=first_turn):
        if (fork := engine.fork("t", at=f"t@{entry.position}", effects={"*": "live"})).next_nodes:
            values = engine.abandon(fork.thread).values
            assert values["final_response"] is None
            if values["objective"] == "Second.":
                kept.append(len(values["past_steps"]))
            result = engine.run({"messages": "Third."}, thread=fork.thread)
            assert result.output["final_response"] == "Objective: Third."
            assert result.values["past_steps"] == [{"step": "Add up", "result": "Added."}]
    assert (kept == sorted(kept), set(kept)) == (True, {0, 1})
