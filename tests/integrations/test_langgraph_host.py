"""`host`: a LangGraph app under our engine gives what it gives under LangGraph."""

import operator
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import interrupt

from eventgraph import Engine, InvalidArgument, NodeFailed, Worker, debug, step
from eventgraph.integrations.langgraph import host
from tests.integrations.langgraph_apps import (
    Notes,
    approving_chat,
    chain,
    chat,
    diary,
    fan_out,
    on,
    said,
)


@dataclass
class Item:
    name: str


class Shop(TypedDict, total=False):
    total: Annotated[int, operator.add]
    stock: Annotated[dict, operator.or_]
    item: Item
    visits: int
    scratch: Annotated[str, UntrackedValue]


def shop():
    return chain(
        Shop,
        pick=lambda s: {"item": Item("pen"), "visits": s.get("visits", 0) + 1, "scratch": "ink"},
        pay=lambda s: {"total": 2, "stock": {s["item"].name: [s["scratch"]] * s["visits"]}},
    )


def remembering():
    inner = chain(Notes, count=lambda s: {"notes": [len(s["notes"])]}).compile(checkpointer=True)
    return chain(Notes, ask=lambda s: {"notes": [inner.invoke({"notes": ["in"]})["notes"][-1]]})


@pytest.mark.parametrize(
    ("builder", "input"),
    [
        (shop, {"total": 5, "stock": {"cup": []}}),
        (fan_out, {"notes": ["go"]}),
        (diary, {"notes": ["day"]}),
        (remembering, {"notes": []}),
    ],
)
def test_each_turn_gives_langgraphs_values(open_engine, builder, input):
    app, graph = builder().compile(InMemorySaver()), host(builder().compile())
    engine = open_engine(graph)
    for _ in range(3):
        expected = app.invoke(input, on("t"))
        expected.pop("scratch", None)
        assert engine.run(input, thread="t").values == expected
    assert debug.replay(graph, engine.log, "t").ok


def test_a_chat_has_langchains_messages_and_reads_as_ours(any_engine):
    engine = any_engine(graph := host(approving_chat().compile()))
    for input in [("user", "Hi")], HumanMessage("Again", id="mine"):
        result = engine.run({"messages": input}, thread="t")
        assert [(each.node, list(each.value)) for each in result.interrupts] == [
            ("tools", ["order"])
        ]
        result = engine.resume(result, "yes")
    messages = result.values["messages"]
    assert said(messages)[:5] == ["Hi", "", "They said yes.", "Answer 3.", "Again"]
    assert (type(messages[-1]), messages[4].id) == (AIMessage, "mine")
    assert len({message.id for message in messages}) == 8
    assert engine.log.state("t").values["messages"][2]["role"] == "tool"
    assert debug.blame(engine.log, "t", "messages[2]")[-1].node == "tools"
    assert debug.replay(graph, engine.log, "t").ok
    assert debug.verify(engine.log).ok
    state = engine.update_state("t", {"messages": RemoveMessage("mine")})
    assert "Again" not in said(state.values["messages"])


def test_a_question_repeats_no_node_that_has_finished(db):
    runs = Counter()

    def counted(name, answer=lambda: "done"):
        return lambda state: runs.update([name]) or {"notes": [f"{name} {answer()}"]}

    def two_questions():
        return interrupt("First?") + interrupt("Second?")

    inner = chain(Notes, before=counted("before"), asks=counted("asks", two_questions)).compile()
    graph = host(fan_out(left=inner, right=counted("right")).compile())
    with Engine(graph, db) as engine:
        engine.submit({"notes": []}, thread="t")
        for question, answer in ("First?", "a"), ("Second?", "b"):
            Worker(engine).run(drain=True)
            (asked,) = engine.log.state("t").interrupts
            assert asked.value == question
            engine.log.answer(asked, answer)
        Worker(engine).run(drain=True)
        assert engine.state("t").values == {
            "notes": ["before done", "asks ab", "right done", "join"]
        }
        assert (runs["before"], runs["right"]) == (1, 1)
        assert debug.replay(graph, engine.log, "t").ok


def test_a_step_before_a_question_runs_once(open_engine):
    paid = []

    @step
    def pay(order: int) -> int:
        paid.append(order)
        return len(paid)

    def tool(order):
        return str([pay(order), interrupt("More?"), pay(order), interrupt("Done?")])

    engine = open_engine(graph := host(chat(tool).compile()))
    result = engine.resume(engine.resume(engine.run({"messages": "Hi"}, thread="t"), "a"), "b")
    assert (said(result.values["messages"])[2], paid) == ("[1, 'a', 2, 'b']", [1, 1])
    assert debug.replay(graph, engine.log, "t").ok


def test_breakpoints_forks_failures_and_async_nodes(db):
    async def reply(state, runtime):
        return {"messages": AIMessage(f"{12 // runtime.context['parts']} each")}

    builder = chain(MessagesState, think=lambda state: None, reply=reply)
    with Engine(host(builder.compile(interrupt_before=["reply"])), db) as engine:
        paused = engine.run({"messages": "Share it."}, thread="t")
        assert (paused.status, paused.next_nodes) == ("interrupted", ["reply"])
        engine.fork("t", to="fork")
        with pytest.raises(NodeFailed, match="by zero"):
            engine.resume("t", context={"parts": 0})
        assert said(engine.recover("t", context={"parts": 3}).values["messages"])[1] == "4 each"
        assert said(engine.resume("fork", context={"parts": 2}).values["messages"])[1] == "6 each"


def test_a_turn_takes_the_same_space_however_long_the_chat(db):
    sizes, builder = [], chain(MessagesState, reply=lambda state: {"messages": AIMessage("Yes.")})
    for _ in range(3):
        with Engine(host(builder.compile()), db, durability="normal") as engine:
            for _ in range(5):
                engine.run({"messages": "Hi"}, thread="t")
            sizes.append(sum(map(len, debug.export_lines(engine.log, "t"))))
    assert sizes[2] - sizes[1] < 1.05 * (sizes[1] - sizes[0])


def test_only_a_compiled_app_is_hosted():
    with pytest.raises(InvalidArgument, match=r"builder\.compile\(\)"):
        host(StateGraph(Notes))
