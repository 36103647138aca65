import pytest

from eventgraph import END, START, NodeFailed, Usage, load_graph
from eventgraph.agents import create_plan_execute_graph, plan_empty, plan_execute_node_types, tool
from eventgraph.models import Message, Reply, ScriptedProvider, ToolCall
from tests.agents.scripts import GO, add, contents

ADD = ToolCall("add", {"a": 1, "b": 2})


@pytest.fixture
def agent(open_engine):
    def build(*script, tools=(add,), **options):
        provider = ScriptedProvider(script, usage=Usage(2, 1))
        graph = create_plan_execute_graph(provider, tools, "Plan.", "Do.", "Answer.", **options)
        return open_engine(graph), provider

    return build


def test_each_step_is_executed_in_turn(agent):
    engine, provider = agent('["sum", "check"]', ADD, "It is 3.", "Right.", "Three.")
    result = engine.run({"messages": ["Old.", ("assistant", "Ok."), "Add 1 and 2."]})

    assert result.execution_trace == ["planner", "executor", "executor", "responder"]
    past = [{"step": "sum", "result": "It is 3."}, {"step": "check", "result": "Right."}]
    assert (result.values["plan"], result.values["past_steps"]) == ([], past)
    assert result.values["final_response"] == result.output["final_response"] == "Three."
    assert result.values["messages"][3:] == [Message("assistant", "Three.")]
    assert result.usage.total_tokens == 15

    planner, _, after_tool, check, responder = provider.requests
    assert contents(planner.messages) == ["Plan.", "Add 1 and 2."]
    assert contents(after_tool.messages)[-1] == "3"
    assert [bool(request.tools) for request in (planner, check, responder)] == [False, True, False]
    for request, prompt, last in (check, "Do.", "check"), (responder, "Answer.", "Right."):
        system, brief = contents(request.messages)
        assert system == prompt
        assert all(part in brief for part in ("Add 1 and 2.", "It is 3.", last))


@pytest.mark.parametrize(("model", "asked"), [("", "scripted"), ("big", "big")])
def test_empty_plan_goes_straight_to_the_responder(agent, model, asked):
    engine, provider = agent("[]", "Hello.", model=model)
    assert engine.run(GO).execution_trace == ["planner", "responder"]
    assert {request.model for request in provider.requests} == {asked}


def test_step_that_reaches_its_bound_says_so(agent):
    engine, _ = agent('["loop"]', ADD, ADD, "Gave up.", max_step_iterations=2)
    (past,) = engine.run(GO).values["past_steps"]
    assert "limit of 2 model calls" in past["result"]
    assert past["result"].endswith("\nadd: 3")


def test_second_turn_has_no_stale_steps(agent):
    engine, provider = agent('["old"]', "stale", "One.", '["new"]', "fresh", "Two.")
    engine.run(GO, thread="t")
    result = engine.run({"messages": "Again."}, thread="t")
    assert result.values["past_steps"] == [{"step": "new", "result": "fresh"}]
    assert not any("stale" in m.content for each in provider.requests[3:] for m in each.messages)


def test_step_survives_an_approval_and_a_failure(agent):
    script = '["sum"]', ADD, OSError("down"), "It is 3.", "Three."
    engine, provider = agent(*script, tools=[tool(add, approval=True)])
    assert engine.run(GO, thread="t").interrupt_node == "executor"
    with pytest.raises(NodeFailed, match="down"):
        engine.resume("t", True)
    result = engine.recover("t")
    assert (result.output["final_response"], len(provider.requests)) == ("Three.", 5)


@pytest.mark.parametrize(("plan", "results"), [(["mine"], ["Did it."]), ([], [])])
def test_plan_can_be_edited_before_it_runs(agent, plan, results):
    engine, _ = agent('["theirs"]', *results, "Done.")
    engine.run(GO, thread="t", max_steps=1)
    result = engine.resume("t", update={"plan": plan})
    assert [past["step"] for past in result.values["past_steps"]] == plan


def test_input_without_a_user_message_fails_plainly(agent):
    engine, _ = agent()
    with pytest.raises(NodeFailed, match="no objective"):
        engine.run()


def test_node_types_serve_a_topology_file(open_engine):
    routes = {"empty": "answer", "has_steps": "work"}
    topology = {
        "channels": {
            "messages": {"reducer": "append"},
            "past_steps": {"reducer": "append"},
            **{name: {} for name in ("objective", "plan", "final_response")},
        },
        "nodes": {
            "think": {"type": "planner", "prompt": "Think.", "model": "big"},
            "work": {"type": "executor", "max_step_iterations": 1},
            "answer": {"type": "responder"},
        },
        "edges": [{"from": START, "to": "think"}, {"from": "answer", "to": END}],
        "conditional_edges": [
            {"from": node, "condition": "plan_empty", "routes": routes}
            for node in ("think", "work")
        ],
    }
    provider = ScriptedProvider(["1. sum", ADD, "Three."])
    node_types = plan_execute_node_types(provider, [add])
    graph = load_graph(topology, node_types=node_types, conditions={"plan_empty": plan_empty})
    result = open_engine(graph).run({"messages": [{"role": "user", "content": "Add."}]})

    assert result.execution_trace == ["think", "work", "answer"]
    assert result.values["messages"][-1] == {"role": "assistant", "content": "Three."}
    first = provider.requests[0]
    assert (first.model, first.messages[0].content) == ("big", "Think.")


def test_a_plan_that_was_cut_off_is_not_taken_for_an_empty_one(agent):
    engine, _ = agent(Reply(Message("assistant", '["a", "b'), "length"), "[]", "Nothing to do.")
    with pytest.raises(NodeFailed, match="cut off"):
        engine.run(GO, thread="t")
    assert engine.recover("t", fresh=["model"]).output["final_response"] == "Nothing to do."


def test_a_reply_with_no_plan_is_corrected_once(agent):
    engine, provider = agent("I would add them up.", '["Add"]', "3", "Three.")
    assert engine.run(GO).values["past_steps"] == [{"step": "Add", "result": "3"}]
    assert "JSON array" in provider.requests[1].messages[-1].content


def test_a_plan_that_cannot_be_read_is_not_an_empty_one(agent):
    engine, _ = agent('["a", "b', "Sorry.", "[]", "Nothing to do.")
    with pytest.raises(NodeFailed, match="twice gave no JSON array"):
        engine.run(GO, thread="t")
    assert engine.recover("t", fresh=["model"]).output["final_response"] == "Nothing to do."
