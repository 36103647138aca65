"""Approval rules, standing approvals, and calls that might repeat a lost one."""

from itertools import repeat

import pytest

from eventgraph import Channel, Engine
from eventgraph.agents import create_react_graph, tool
from eventgraph.agents.doubt import CallLost
from eventgraph.debug import export_thread, import_thread, rebuild, redact, replay, verify
from eventgraph.models import Messages, ScriptedProvider, ToolCall
from tests.agents.scripts import results
from tests.engines import chain


def obey(request):
    """A model that makes the call which the user spells, as in "pay to=ann cents=5"."""
    if not request.tools or request.messages[-1].role != "user":
        return "Ok."
    name, *pairs = request.messages[-1].content.split()
    return ToolCall(name, dict(pair.split("=") for pair in pairs))


def agent(*tools, **options):
    return create_react_graph(ScriptedProvider(repeat(obey)), tools, **options)


def asks(engine, said, thread="t"):
    questions = engine.run({"messages": said}, thread=thread).interrupts
    return any("call_id" in question.value for question in questions)


def pay(to: str = "", cents: int = 0):
    if to == "crash":
        raise CallLost("The process ended.")
    return "Paid."


def test_a_rule_decides_and_one_that_raises_asks(open_engine, caplog):
    engine = open_engine(agent(tool(pay, approval=lambda given: 100 / given["cents"] < 1)))
    assert [asks(engine, f"pay cents={n}", str(n)) for n in (5, 500, 0)] == [False, True, True]
    assert [effect.key for effect in engine.log.effects("0")] == ["model"]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("nested", [False, True])
def test_always_holds_for_that_tool_in_later_turns_and_later_forks(open_engine, nested):
    graph = agent(tool(pay, approval=True), tool(pay, name="wire", approval=True))
    graph = chain({"messages": Channel(Messages)}, agent=graph) if nested else graph
    engine = open_engine(graph)
    assert asks(engine, "pay cents=1")
    engine.fork("t", to="before")
    engine.resume("t", "always")
    engine.fork("t", to="after")
    engine.abandon("before")
    reopened = open_engine(graph)
    asked = [asks(reopened, "pay cents=2", thread) for thread in ("after", "t", "before", "new")]
    assert asked == [False, False, True, True]
    assert asks(reopened, "wire cents=2")
    assert replay(graph, engine.log, "t").ok


@pytest.mark.parametrize(
    ("said", "is_asked"),
    [("pay to=crash", True), ("pay to=bo cents=5", True), ("pay", True), ("pay to=bo", False)],
)
def test_a_call_like_a_lost_one_asks_even_after_a_summary(open_engine, said, is_asked):
    graph = agent(tool(pay, approval=lambda given: given["to"] == "ann"), compact_at=20)
    engine = open_engine(graph)
    assert asks(engine, "pay to=ann")
    engine.resume("t", "always")
    lost = engine.run({"messages": "pay to=crash cents=5"}, thread="t").values["messages"][-2]
    assert (lost.is_error, "may or may not" in lost.content) == (True, True)
    for n in (1, 2):
        messages = engine.run({"messages": f"pay cents={n}"}, thread="t").values["messages"]
    assert lost not in results(messages)
    assert asks(open_engine(graph), said) == is_asked
    assert replay(graph, engine.log, "t").ok


def test_only_always_ends_the_asking_about_a_lost_call(open_engine):
    engine = open_engine(agent(pay))
    assert not asks(engine, "pay to=crash cents=5")
    for answer in (True, "always"):
        assert (
            "lost" in engine.run({"messages": "pay cents=5"}, thread="t").interrupt_value["reason"]
        )
        assert engine.resume("t", answer).values["messages"][-2].content == "Paid."
    assert not asks(engine, "pay cents=5")


def test_always_outlasts_a_restart_a_redaction_and_an_export(location, tmp_path):
    graph = agent(tool(pay, approval=True))
    with Engine(graph, location) as engine:
        assert asks(engine, "pay to=hunter2-hunter2")
        engine.resume("t", "always")
        redact(engine.log, "hunter2-hunter2")
        rebuild(engine.log)
        export_thread(engine.log, "t", tmp_path / "t.jsonl")
    with Engine(graph, location) as engine, Engine(graph, tmp_path / "other.db") as other:
        import_thread(other.log, tmp_path / "t.jsonl")
        for each in (engine, other):
            assert (asks(each, "pay"), asks(each, "pay", "new")) == (False, True)
            assert verify(each.log).ok
