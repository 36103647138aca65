"""A call that is under way when its tool is removed or changed."""

import pytest

from eventgraph import Log
from eventgraph.agents import create_react_graph, tool
from eventgraph.models import ScriptedProvider
from tests.agents.scripts import GO, add, calls, results
from tests.agents.subagents.cast import agent, model, pay, tasks

ADD = calls(("add", {"a": 1, "b": 2}))
GUARDED = tool(add, approval=True)
BEGAN = "may have taken effect"


def other_parameters(text: str):
    raise AssertionError("It must not run.")


@pytest.fixture
def react(open_engine, db):
    """Builds engines on one log, each with the tools of its day."""
    provider = ScriptedProvider([ADD, "Done.", "Done."])
    with Log(db, durability="normal") as log:
        yield lambda *tools: open_engine(create_react_graph(provider, tools), log)


def cut_after(engine, event_type):
    """Leave a thread "cut" as a crash would, just after that event of its tool's effect."""
    prefix = engine.run(GO, thread="t").checkpoint_id.rstrip("0123456789")
    events = (e for e in engine.log.events("t") if e.event.type == event_type)
    position = next(e.position for e in events if e.event.key == "tool:add")
    engine.fork("t", at=f"{prefix}{position}", to="cut")


def told(result):
    assert result.status == "completed"
    (message,) = results(result.values["messages"])
    return message.content


def test_a_tool_removed_while_it_awaits_approval_gives_an_error_result(react):
    react(GUARDED).run(GO, thread="t")
    said = told(react().resume("t", True))
    assert said == "Error: The tool 'add' has been removed, so the call cannot run."


@pytest.mark.parametrize(
    ("answer", "said"),
    [(False, "Error: The user rejected"), ({"arguments": {"a": 5, "b": 5}}, "10")],
)
def test_an_answer_holds_though_the_tool_needs_no_approval_any_more(react, answer, said):
    react(GUARDED).run(GO, thread="t")
    assert told(react(add).resume("t", answer)).startswith(said)


@pytest.mark.parametrize("now", [(), (tool(other_parameters, name="add"),)])
def test_a_call_in_flight_that_cannot_go_on_may_have_taken_effect(react, now):
    cut_after(react(add), "effect_started")
    assert BEGAN in told(react(*now).recover("cut"))


@pytest.mark.parametrize("now", [(), (tool(other_parameters, name="add"),), (GUARDED,)])
def test_a_stored_result_is_given_whatever_became_of_the_tool(react, now):
    cut_after(react(add), "effect_completed")
    assert told(react(*now).recover("cut")) == "3"


@pytest.mark.parametrize("now", [(), (tool(add, repeatable=True),)])
def test_so_is_a_result_that_a_person_supplied(react, now):
    cut_after(react(add), "effect_started")
    assert react(add).recover("cut").interrupted
    assert told(react(*now).resume("cut", {"result": "seven"})) == "seven"


def test_a_removed_tool_cannot_be_retried(react):
    cut_after(react(add), "effect_started")
    react(add).recover("cut")
    assert BEGAN in told(react().resume("cut", "retry"))


@pytest.mark.parametrize("left", [[], [agent("other")]])
def test_a_removed_subagent_may_have_done_part_of_its_task(open_engine, db, left):
    provider = model(boss=[tasks("payer"), "Done."], payer=[calls(("pay", {"amount": 1}))])

    def boss(team):
        return open_engine(create_react_graph(provider, instructions="boss", subagents=team), db)

    assert boss([agent("payer", tools=[pay])]).run(GO, thread="t").interrupted
    assert BEGAN in told(boss(left).resume("t", True))
