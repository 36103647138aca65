"""An agent's own state and typed answer, and tools that write channels or hand over."""

import asyncio
import threading
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from itertools import repeat
from typing import Annotated, Literal, TypedDict

import pytest

from eventgraph import (
    END,
    START,
    Channel,
    Command,
    EventgraphError,
    Graph,
    InvalidArgument,
    NodeFailed,
    RunCancelled,
    RunControl,
    UnknownNode,
    Usage,
    append,
)
from eventgraph.agents import (
    AgentState,
    ModelNode,
    ToolNode,
    create_react_graph,
    has_tool_calls,
    tool,
)
from eventgraph.debug import replay
from eventgraph.models import Message, Messages, ScriptedProvider
from tests.agents.scripts import GO, add, calls, contents, results
from tests.engines import chain, graph_of
from tests.waiting import until


@dataclass(frozen=True)
class Booking:
    day: date
    seats: tuple[int, ...]


class Notes(AgentState):
    notes: Annotated[list[str], append]
    last: str
    booking: Booking


def note(ctx, text: str):
    return f"After {list(ctx.state['notes'])}", Command(update={"notes": text})


def set_last(text: str):
    return Command(update={"last": text})


def go(to: str):
    return Command(goto=to)


def hand_written(provider, tools, **options):
    node = ToolNode(tools, **options)
    graph = Graph(Notes, on_abandon=node.on_abandon)
    graph.add_node("model", ModelNode(provider, tools))
    graph.add_node("tools", node)
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", has_tool_calls, {True: "tools", False: END})
    graph.add_edge("tools", "model")
    return graph


def ready_made(provider, tools, **options):
    return create_react_graph(provider, tools, state=Notes, **options)


@pytest.fixture(params=[ready_made, hand_written])
def agent(request, open_engine):
    """Opens an engine on an agent. Its thread "t" must replay once the test is over."""
    opened = []

    def build(script, tools, **options):
        graph = request.param(ScriptedProvider(script), tools, **options)
        for name in ("left", "right"):
            graph.add_node(name, lambda state, name=name: {"notes": name})
        opened.append((graph, open_engine(graph)))
        return opened[-1][1]

    yield build
    for graph, engine in opened:
        assert replay(graph, engine.log, "t").ok


@pytest.mark.parametrize(("parallel", "seen"), [(True, "After []"), (False, "After ['a']")])
def test_writes_apply_in_call_order(agent, parallel, seen):
    reply = calls(("note", {"text": "a"}), ("note", {"text": "b"}))
    values = agent([reply, "Ok."], [note], parallel_tools=parallel).run(GO, thread="t").values
    assert values["notes"] == ["a", "b"]
    assert contents(values["messages"][2:]) == ["After []", seen, "Ok."]


def test_a_command_keeps_its_types_and_is_not_run_again(agent):
    ran, booking = [], Booking(date(2030, 1, 2), (4, 5))

    async def book():
        ran.append(1)
        return Command(update={"booking": booking, "messages": "Booked by the tool."})

    engine = agent([calls(("book", {})), "Ok."], [book])
    values = engine.run(GO, thread="t").values
    assert (values["booking"], ran) == (booking, [1])
    assert contents(values["messages"][2:]) == ["Done.", "Booked by the tool.", "Ok."]


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize(("first", "notes"), [("right", ["a", "right"]), (END, ["a"])])
def test_the_first_hand_over_wins_and_the_model_is_not_asked(agent, parallel, first, notes):
    reply = calls(("note", {"text": "a"}), ("go", {"to": first}), ("go", {"to": "left"}))
    engine = agent([reply, "Next turn."], [note, go], parallel_tools=parallel)
    values = engine.run(GO, thread="t").values
    assert values["notes"] == notes
    assert [each.is_error for each in results(values["messages"])] == [False, False, not parallel]
    assert engine.run(GO, thread="t").values["messages"][-1].content == "Next turn."


def test_parallel_writes_with_no_reducer_lose_nothing_silently(open_engine):
    ran = []

    def once(text: str):
        ran.append(text)
        return set_last(text)

    provider = ScriptedProvider([calls(("once", {"text": "a"}), ("once", {"text": "b"})), "Ok."])
    with pytest.raises(EventgraphError, match="no reducer"):
        open_engine(ready_made(provider, [once])).run(GO, thread="t")
    state = {"last": Channel(str, reducer=lambda old, new: (old or "") + new)}
    mended = open_engine(create_react_graph(provider, [once], state=state))
    assert (mended.recover("t").values["last"], sorted(ran)) == ("ab", ["a", "b"])


@pytest.mark.parametrize("command", [Command(update={"nope": 1}), Command(goto="nope")])
def test_a_command_that_cannot_apply_is_an_error_result(agent, command):
    engine = agent([calls(("bad", {})), "Ok."], [tool(lambda: command, name="bad")])
    (result,) = results(engine.run(GO, thread="t").values["messages"])
    assert result.is_error
    assert "The tool ran" in result.content
    assert "'nope'" in result.content


def test_abandoning_keeps_the_writes_of_calls_that_ran(agent):
    reply = calls(("note", {"text": "a"}), ("add", {"a": 1, "b": 2}), ("note", {"text": "b"}))
    engine = agent([reply], [note, tool(add, approval=True)])
    engine.run(GO, thread="t")
    values = engine.abandon("t").values
    assert values["notes"] == ["a", "b"]
    assert [each.is_error for each in results(values["messages"])] == [False, True, False]


def test_calls_keep_their_order_across_an_approval(agent):
    reply = calls(("set_last", {"text": "x"}), ("note", {"text": "a"}))
    engine = agent([reply, "Ok."], [tool(set_last, approval=True), note], parallel_tools=False)
    engine.run(GO, thread="t")
    assert [effect.key for effect in engine.log.effects("t")] == ["model"]
    assert engine.resume("t", True).values["notes"] == ["a"]


def test_a_message_added_at_a_pause_follows_the_results(agent):
    engine = agent([calls(("add", {"a": 1, "b": 2})), "Ok."], [tool(add, approval=True)])
    engine.run(GO, thread="t")
    messages = engine.resume("t", True, update={"messages": "Hurry."}).values["messages"]
    assert contents(messages) == ["Go.", "", "3", "Hurry.", "Ok."]


@pytest.mark.parametrize("parallel", [True, False])
def test_a_draft_that_a_tool_shows_at_its_pause_follows_the_results(agent, parallel):
    def review(ctx):
        return ctx.interrupt("Fine?", update={"messages": Message("assistant", "Draft.")})

    script = [calls(("review", {}), ("add", {"a": 1, "b": 2})), lambda r: r.messages[2].content]
    engine = agent(script, [review, add], parallel_tools=parallel)
    engine.run(GO, thread="t")
    messages = engine.resume("t", "Yes.").values["messages"]
    assert contents(messages) == ["Go.", "", "Yes.", "3", "Draft.", "Yes."]


def test_the_bound_on_model_calls_is_exact_when_calls_run_one_by_one(open_engine):
    replies = (calls(*[("add", {"a": n, "b": b}) for b in range(3)]) for n in range(99))
    provider = ScriptedProvider(replies)
    graph = create_react_graph(provider, [add], parallel_tools=False, max_model_calls=2)
    engine = open_engine(graph)
    assert (engine.run(GO, thread="t").status, len(provider.requests)) == ("step_limit", 2)
    assert (engine.resume("t").status, len(provider.requests)) == ("step_limit", 4)
    assert replay(graph, engine.log, "t").ok


@pytest.mark.parametrize("repeatable", [True, False])
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_tool_past_its_timeout_is_stopped_and_in_doubt(agent, kind, repeatable):
    stopped, never = threading.Event(), threading.Event()

    def blocks(ctx):
        while not ctx.cancelled:
            never.wait(0.005)
        stopped.set()

    async def awaits():
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    function = blocks if kind == "sync" else awaits
    slow = tool(function, name="slow", timeout=0.02, repeatable=repeatable)
    result = agent([calls(("slow", {})), "Ok."], [slow]).run(GO, thread="t")
    assert stopped.wait(60)
    told = result.values["messages"][2].content if repeatable else result.interrupt_value["reason"]
    assert "timed out after 0.02 s" in told


@pytest.mark.parametrize("timeout", [None, 600])
def test_a_sync_tool_learns_that_the_run_is_cancelled(open_engine, timeout):
    control, seen = RunControl(), []

    def work(ctx):
        seen.append(ctx.cancelled)
        control.cancel()
        until(lambda: ctx.cancelled)
        seen.append(True)

    provider = ScriptedProvider([calls(("work", {}))])
    engine = open_engine(create_react_graph(provider, [tool(work, timeout=timeout)]))
    with pytest.raises(RunCancelled):
        engine.run(GO, control=control)
    until(lambda: seen == [False, True])


def test_instructions_read_the_state_as_each_tool_left_it(open_engine):
    provider = ScriptedProvider([calls(("set_last", {"text": "b"})), "Ok."])
    graph = ready_made(provider, [set_last], instructions=lambda s, ctx: s["last"] + ctx.thread)
    open_engine(graph).run({**GO, "last": "a"}, thread="t")
    assert [request.messages[0].content for request in provider.requests] == ["at", "bt"]


class Verdict(TypedDict):
    score: int


def test_a_wrong_answer_is_corrected_and_no_answer_outlives_its_turn(open_engine):
    script = ['{"score": "high"}', '{"score": 3}', calls(("add", {"a": 1, "b": 2}))]
    provider = ScriptedProvider(script)
    graph = create_react_graph(provider, [tool(add, approval=True)], output=Verdict)
    engine = open_engine(graph)
    result = engine.run(GO, thread="t")
    assert result.output["structured_response"] == {"score": 3}
    assert "score" in provider.requests[1].messages[-1].content
    assert [each.role for each in result.values["messages"]] == ["user", "assistant"] * 2
    assert engine.run(GO, thread="t").values["structured_response"] is None
    assert replay(graph, engine.log, "t").ok


def test_an_answer_that_never_fits_fails_and_can_be_asked_for_again(open_engine):
    cut_off = Message("assistant", '{"score": 1}', partial=True)
    provider = ScriptedProvider([cut_off, *repeat("No.", 2), '{"score": 3}'])
    engine = open_engine(create_react_graph(provider, output=Verdict))
    with pytest.raises(EventgraphError, match="still does not fit"):
        engine.run(GO, thread="t")
    assert engine.recover("t", fresh=["model"]).values["structured_response"] == {"score": 3}


@pytest.mark.parametrize(
    "options",
    [
        {"state": int},
        {"state": {"messages": Channel(list, reducer=max)}},
        {"instructions": lambda state: ""},
        {"output": threading.Lock()},
        {"middleware": [print]},
        {"max_result_chars": 5},
    ],
)
def test_a_wrong_option_is_refused_at_build(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        create_react_graph(ScriptedProvider([]), **options)


def test_a_tool_node_says_which_schema_it_needs(open_engine):
    graph = graph_of({"messages": Channel(Messages)}, tools=ToolNode([add]))
    graph.add_edge(START, "tools")
    with pytest.raises(EventgraphError, match="AgentState"):
        open_engine(graph).run(GO)


@pytest.mark.parametrize("parallel_tools", [True, False])
def test_text_that_a_tool_adds_keeps_no_later_call_from_running(agent, parallel_tools):
    def remark():
        return Command(update={"messages": Message("assistant", "By the way.")})

    script = [calls(("remark", {}), ("add", {"a": 1, "b": 2})), "Ok."]
    result = agent(script, [remark, add], parallel_tools=parallel_tools).run(GO, thread="t")
    assert contents(result.values["messages"])[2:] == ["Done.", "3", "By the way.", "Ok."]


def test_text_added_at_a_pause_costs_an_abandoned_turn_no_result(agent):
    script = [calls(("set_last", {"text": "a"}), ("add", {"a": 1, "b": 2})), "Ok."]
    engine = agent(script, [set_last, tool(add, approval=True)])
    engine.run(GO, thread="t")
    engine.update_state("t", {"messages": Message("assistant", "Please hold.")})
    engine.abandon("t")
    values = engine.run(GO, thread="t").values
    assert [message.is_error for message in values["messages"][2:4]] == [False, True]
    assert (len(results(values["messages"])), values["last"]) == (2, "a")


def test_a_turn_that_got_no_reply_has_no_answer(open_engine):
    provider = ScriptedProvider(['{"score": 3}', OSError("down")], usage=Usage(9, 1))
    engine = open_engine(create_react_graph(provider, output=Verdict))
    engine.run(GO, thread="t")
    assert engine.run(GO, thread="t", token_budget=0).output["structured_response"] is None
    with pytest.raises(NodeFailed, match="down"):
        engine.resume("t")
    assert engine.abandon("t").values["structured_response"] is None


@pytest.mark.parametrize(
    ("output", "text", "answer", "is_enforced"),
    [
        (Verdict, '{"score": 3}', {"score": 3}, True),
        (list[Verdict], '[{"score": 3}]', [{"score": 3}], False),
        (Verdict | None, "null", None, False),
        (Literal["spam", "ham"], "spam\n", "spam", False),
    ],
)
def test_only_an_objects_schema_goes_to_the_server(open_engine, output, text, answer, is_enforced):
    provider = ScriptedProvider([text])
    result = open_engine(create_react_graph(provider, output=output)).run(GO)
    assert result.output["structured_response"] == answer
    assert (provider.requests[0].schema is not None) == is_enforced


def desk(reception, billing="billing"):
    """After `reception` comes `survey`, unless it hands over."""
    graph = chain(Notes, reception=reception, survey=survey)
    graph.add_node(billing, create_react_graph(ScriptedProvider(["It is paid."]), name="billing"))
    return graph


def survey(state):
    return {"notes": "surveyed"}


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("parallel_tools", [True, False])
def test_a_tool_hands_over_to_a_node_around_its_agent(open_engine, parallel_tools, is_nested):
    provider = ScriptedProvider([calls(("note", {"text": "a"}), ("go", {"to": "billing"}))])
    inner = ready_made(provider, [note, tool(go, approval=True)], parallel_tools=parallel_tools)
    graph = desk(chain(Notes, agent=inner, survey=survey) if is_nested else inner)
    with closing(open_engine(graph)) as engine:
        engine.run(GO, thread="t")
    engine = open_engine(graph)
    values = engine.resume("t", True).values
    assert contents(values["messages"])[2:] == ["After []", "Done.", "It is paid."]
    assert values["notes"] == ["a"]
    assert replay(graph, engine.log, "t").ok


def test_a_hand_over_to_a_node_that_has_gone_since_is_not_passed_over(open_engine):
    def leave(state):
        return Command(goto="billing")

    inner = chain(Notes, leave=(leave, {"interrupt_after": True}))
    with closing(open_engine(desk(inner))) as engine:
        engine.run(GO, thread="t")
    with pytest.raises(UnknownNode, match="billing"):
        open_engine(desk(inner, billing="accounts")).resume("t")
    assert open_engine(desk(inner)).recover("t").values["messages"][-1].content == "It is paid."
