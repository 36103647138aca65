"""`host`: a LangGraph app under our engine gives what it gives under LangGraph."""

import operator
import threading
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, TypedDict
from uuid import uuid4

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels import EphemeralValue, Topic, UntrackedValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import MessagesState, StateGraph
from langgraph.managed import IsLastStep, RemainingSteps
from langgraph.types import interrupt

from eventgraph import (
    Engine,
    InvalidArgument,
    NodeFailed,
    Worker,
    current_context,
    debug,
    step,
    uuid,
)
from eventgraph.integrations.langgraph import carrying, host
from eventgraph.integrations.langgraph.carrying import FinishedTasks
from tests.integrations.langgraph_apps import (
    Diary,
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


class Board(TypedDict, total=False):
    posts: Annotated[list, Topic(str, accumulate=True)]
    flash: Annotated[str, EphemeralValue]


def board():
    return chain(Board, post=lambda s: {"posts": s["flash"], "flash": "Read."})


def remembering():
    inner = chain(Notes, count=lambda s: {"notes": [len(s["notes"])]}).compile(checkpointer=True)
    return chain(Notes, ask=lambda s: {"notes": [inner.invoke({"notes": ["in"]})["notes"][-1]]})


@pytest.mark.parametrize(
    ("builder", "input"),
    [
        (shop, {"total": 5, "stock": {"cup": []}}),
        (fan_out, {"notes": ["go"]}),
        (diary, {"notes": ["day"]}),
        (board, {"posts": "Hi", "flash": "News!"}),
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


def failing_once_after(finished):
    """A function that raises in its first call, once `finished` is set."""
    calls = []

    def fail():
        calls.append(1)
        if len(calls) == 1:
            assert finished.wait(60)
            raise ValueError("Try again.")

    return fail


@pytest.fixture
def finished(monkeypatch):
    """Set once one of LangGraph's tasks has been stored as finished."""
    event, add = threading.Event(), FinishedTasks.add
    monkeypatch.setattr(FinishedTasks, "add", lambda *args: (add(*args), event.set()))
    return event


def test_a_failure_repeats_no_parallel_node_that_has_finished(db, finished, caplog):
    runs, fail = Counter(), failing_once_after(finished)

    @step
    def sample() -> int:
        runs.update(["sample"])
        return runs["sample"]

    def left(state):
        runs.update(["left"])
        return {"notes": [sample()]}

    graph = host(fan_out(left, lambda state: fail() or {"notes": [sample()]}).compile())
    with Engine(graph, db) as engine, pytest.raises(NodeFailed, match="Try again"):
        engine.run({"notes": []}, thread="t")
    with Engine(graph, db) as engine:
        assert engine.recover("t").values == {"notes": [1, 2, "join"]}
        assert (runs["left"], caplog.records) == (1, [])
        assert sorted(engine.run({"notes": []}, thread="t").values["notes"][3:5]) == [3, 4]


def test_nor_one_that_drew_an_id_and_wrote_a_file(open_engine, finished, tmp_path):
    fail, runs = failing_once_after(finished), []

    def draw(state):
        return {"notes": [str(uuid())]}

    def left(state):
        runs.append(1)
        (current_context().workspace / "left.txt").write_text("Done.")
        return draw(state)

    (folder := tmp_path / "folder").mkdir()
    engine = open_engine(host(fan_out(left, lambda s: fail() or draw(s)).compile()))
    with pytest.raises(NodeFailed, match="Try again"):
        engine.run({"notes": []}, thread="t", workspace=folder)
    assert (len(set(engine.recover("t").values["notes"])), runs) == (3, [1])
    noted = next(e for e in engine.log.events("t") if "langgraph finished" in str(e.event))
    assert engine.log.files("t", at=f"t@{noted.position}")["left.txt"] == b"Done."


@pytest.mark.parametrize("draws", [False, True])
def test_a_stored_note_without_drawn_values_gives_none_away(db, finished, monkeypatch, draws):
    """Such a note lists only the effects of the node that had finished."""
    fail, runs, to_json = failing_once_after(finished), [], carrying.to_json

    def draw(state):
        return {"notes": [str(uuid() if draws else uuid4())]}

    def without_draws(note):
        return to_json([*note[:3], {}] if note[-1] == "whole" else note)

    graph = host(
        fan_out(lambda s: runs.append(1) or draw(s), lambda s: fail() or draw(s)).compile()
    )
    with Engine(graph, db) as engine:
        monkeypatch.setattr(carrying, "to_json", without_draws)
        with pytest.raises(NodeFailed, match="Try again"):
            engine.run({"notes": []}, thread="t")
        monkeypatch.setattr(carrying, "to_json", to_json)
        assert (len(set(engine.recover("t").values["notes"])), len(runs)) == (3, 1 + draws)


def test_nor_one_that_finished_from_its_recorded_steps_before_a_second_failure(db, finished):
    runs, pay, has_paid, recoveries = [], step(lambda: 1), threading.Event(), 0

    def left(state):
        runs.append(paid := pay())
        has_paid.set()
        assert recoveries
        return {"notes": [paid]}

    def right(state):
        assert (finished if recoveries else has_paid).wait(60)
        assert recoveries == 2
        return {"notes": [2]}

    with Engine(host(fan_out(left, right).compile()), db) as engine:
        with pytest.raises(NodeFailed):
            engine.run({"notes": []}, thread="t")
        recoveries = 1
        with pytest.raises(NodeFailed):
            engine.recover("t")
        recoveries = 2
        assert engine.recover("t").values["notes"] == [1, 2, "join"]
    assert len(runs) == 2


def test_an_entrypoint_is_hosted_and_its_tasks_run_once(db, finished):
    doubled, fail = [], failing_once_after(finished)

    @task
    def double(number):
        doubled.append(number)
        return number * 2

    @entrypoint()
    def total(number, *, previous=None):
        twice = double(number).result()
        fail()
        return twice + interrupt("Plus?") + (previous or 0)

    with Engine(graph := host(total), db) as engine:
        with pytest.raises(NodeFailed, match="'total' raised ValueError"):
            engine.run({"input": 2}, thread="t")
        assert engine.resume(engine.recover("t"), 1).values == {"input": 2, "output": 5}
        engine.submit({"input": 10}, thread="t")
        Worker(engine).run(drain=True)
        assert engine.resume("t", 0).values["output"] == 25
        assert (graph.name, doubled) == ("total", [2, 10])
        assert debug.replay(graph, engine.log, "t").ok
        assert doubled[2:] == [2, 10]


def test_a_question_keeps_the_order_of_parallel_writes_to_a_delta_channel(open_engine):
    builder = chain(Diary, left=lambda state: {"notes": [interrupt("Which?")]})
    builder.add_node("right", lambda state: {"notes": ["right"]}).set_entry_point("right")
    engine = open_engine(host(builder.compile()))
    assert engine.resume(engine.run({"notes": []}), "left").values == {"notes": ["left", "right"]}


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


class Countdown(TypedDict):
    seen: Annotated[list, operator.add]
    left: RemainingSteps
    is_last: IsLastStep


def test_remaining_steps_count_down_as_in_langgraph():
    builder = StateGraph(Countdown).set_entry_point("work")
    builder.add_node("work", lambda state: {"seen": [[state["left"], state["is_last"]]]})
    builder.add_conditional_edges("work", lambda state: "work" if state["left"] > 1 else "__end__")
    app = builder.compile().with_config(recursion_limit=4)
    seen = app.invoke({"seen": []})["seen"]
    assert seen == [[3, False], [2, False], [1, True]]
    with Engine(graph := host(app), ":memory:") as engine:
        for turns in 1, 2:
            result = engine.run({"seen": []}, thread="t")
            assert (result.status, result.values["seen"]) == ("completed", seen * turns)
        assert debug.replay(graph, engine.log, "t").ok


def test_only_a_compiled_app_is_hosted():
    with pytest.raises(InvalidArgument, match=r"builder\.compile\(\)"):
        host(StateGraph(Notes))
    with pytest.raises(InvalidArgument, match="whose state has keys"):
        host(chain(Annotated[list, operator.add], a=lambda state: []).compile())
