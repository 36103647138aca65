"""How the calls of a reply run."""

import asyncio
import gc
import threading
from dataclasses import dataclass
from datetime import date

import pydantic
import pytest

from eventgraph import Context, InvalidResume, RunCancelled, RunControl
from eventgraph.agents import ToolError, create_react_graph, tool
from eventgraph.models import Message, ScriptedProvider, ToolCall
from tests.agents.scripts import GO, add, calls, contents, results


@pytest.fixture
def agent(open_engine):
    """An engine whose model makes these calls, then says "Done.", and that model."""

    def build(tools, reply):
        provider = ScriptedProvider([reply, "Done."])
        return open_engine(create_react_graph(provider, tools)), provider

    return build


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    @tool(approval=True)
    def send(to: str):
        sent.append(to)
        return f"sent to {to}"

    return send


def test_calls_overlap_and_their_results_keep_call_order(agent):
    second_done = threading.Event()

    def first():
        return second_done.wait(30)

    async def second():
        second_done.set()
        return "second"

    engine, provider = agent([first, second], calls(("first", {}), ("second", {})))
    engine.run(GO)
    told = results(provider.requests[1].messages)
    assert [(m.tool_call_id, m.content) for m in told] == [("c0", "true"), ("c1", "second")]


@dataclass
class Visit:
    day: date


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"é": [1, None]}, '{"é": [1, null]}'),
        (Visit(date(2020, 1, 2)), '{"day": "2020-01-02"}'),
        ({(1, 2): 3}, '{"[1, 2]": 3}'),
        ({"error": "only data"}, '{"error": "only data"}'),
        ("odd \udc80 name", "odd \udc80 name"),
    ],
)
def test_any_value_becomes_text(agent, value, text):
    engine, _ = agent([tool(lambda: value, name="get")], ToolCall("get"))
    (told,) = results(engine.run(GO).values["messages"])
    assert (told.content, told.is_error) == (text, False)


def crash():
    raise KeyError("boom")


async def refuse():
    raise ToolError("Closed today.")


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (ToolCall("ad"), "Error: Unknown tool 'ad'. Did you mean 'add'?"),
        (ToolCall("add", {"a": 1}), "Error: Invalid arguments. 'b' is missing."),
        (ToolCall("add", {"a": 1, "b": 2}, error="Cut off."), "Error: Cut off."),
        (ToolCall("crash"), "Error: KeyError: 'boom'"),
        (ToolCall("refuse"), "Error: Closed today."),
        (ToolCall("send", {"to": 1}), "Error: Invalid arguments. 'to': Expected `str`, got `int`."),
    ],
)
def test_a_bad_call_is_an_error_result_for_the_model(agent, send, call, text):
    engine, provider = agent([add, crash, refuse, send], call)
    assert engine.run(GO).output["final_response"] == "Done."
    (told,) = results(provider.requests[1].messages)
    assert (told.content, told.is_error) == (text, True)


def test_tool_may_change_its_arguments_without_changing_the_conversation(agent):
    def shuffle(items):
        items.reverse()
        return items

    engine, _ = agent([shuffle], ToolCall("shuffle", {"items": [1, 2]}))
    _, reply, told, _ = engine.run(GO).values["messages"]
    assert (reply.tool_calls[0].arguments, told.content) == ({"items": [1, 2]}, "[2, 1]")


def test_tool_gets_the_context_and_may_ask(agent):
    def greet(ctx: Context):
        return f"{ctx.context} {ctx.interrupt('Who?')}"

    async def count(ctx):
        return ctx.interrupt("How many?", returns=int)

    engine, _ = agent([greet, count], calls(("greet", {}), ("count", {})))
    who, many = engine.run(GO, thread="t").interrupts
    assert (who.value, many.value) == ("Who?", "How many?")
    result = engine.resume("t", answers={who.id: "Ada", many.id: 2}, context="Hello")
    assert contents(results(result.values["messages"])) == ["Hello Ada", "2"]


@pytest.mark.parametrize(
    ("answer", "recipients", "text"),
    [
        (True, ["bob"], "sent to bob"),
        (False, [], "Error: The user rejected this call, so it was not run."),
        ({"reject": "Not Bob."}, [], "Reason: Not Bob."),
        ({"arguments": {"to": "eve"}}, ["eve"], 'changed the arguments to {"to": "eve"}'),
        ({"arguments": {}}, [], "'to' is missing"),
    ],
)
def test_answers_to_an_approval(agent, send, sent, answer, recipients, text):
    engine, _ = agent([send], calls(("send", {"to": "bob"})))
    paused = engine.run(GO, thread="t")
    assert paused.interrupt_value == {"tool": "send", "arguments": {"to": "bob"}, "call_id": "c0"}
    assert paused.values["messages"][-1].tool_calls
    assert (sent, paused.output["final_response"]) == ([], None)

    (told,) = results(engine.resume("t", answer).values["messages"])
    assert (sent, told.is_error) == (recipients, not recipients)
    assert text in told.content


@pytest.mark.parametrize("answer", ["no", 1, None, {}, {"reject": "x", "arguments": {}}])
def test_any_other_answer_is_refused(agent, send, sent, answer):
    engine, _ = agent([send], ToolCall("send", {"to": "bob"}))
    engine.run(GO, thread="t")
    with pytest.raises(InvalidResume):
        engine.resume("t", answer)
    assert (sent, engine.state("t").status) == ([], "interrupted")


def test_each_call_is_approved_alone_while_the_others_run(agent, send, sent):
    free = tool(send, name="free", approval=False)
    reply = calls(("send", {"to": "a"}), ("free", {"to": "b"}), ("send", {"to": "c"}))
    engine, _ = agent([send, free], reply)
    first, last = engine.run(GO, thread="t").interrupts
    assert sent == ["b"]
    assert engine.resume("t", answers={last.id: True}).interrupts == [first]
    messages = engine.resume("t", True).values["messages"]
    assert sent == ["b", "c", "a"]
    assert contents(results(messages)) == ["sent to a", "sent to b", "sent to c"]


def test_abandon_keeps_the_results_of_the_tools_that_ran(agent, send, sent):
    engine, provider = agent([send, add], calls(("send", {"to": "a"}), ("add", {"a": 1, "b": 2})))
    engine.run(GO, thread="t")
    engine.abandon("t")
    result = engine.run({"messages": "Never mind."}, thread="t")

    _, _, unsent, added, user = provider.requests[1].messages
    assert (unsent.tool_call_id, unsent.is_error, sent) == ("c0", True, [])
    assert (added.content, user.content) == ("3", "Never mind.")
    assert results(result.values["messages"]) == [unsent, added]


def test_abandon_says_that_an_interrupted_call_may_have_happened(agent):
    control = RunControl()

    async def hang():
        control.cancel()
        await asyncio.Event().wait()

    engine, _ = agent([hang], ToolCall("hang"))
    with pytest.raises(RunCancelled):
        engine.run(GO, thread="t", control=control)
    assert "may or may not" in engine.abandon("t").values["messages"][-1].content


def test_abandon_at_every_position_leaves_one_result_for_each_call(open_engine):
    provider = ScriptedProvider([calls(("add", {"a": 1, "b": 2})), "Done."])
    engine = open_engine(create_react_graph(provider, [add]))
    prefix = engine.run(GO, thread="t").checkpoint_id.rstrip("0123456789")
    ran = False
    for entry in engine.log.events("t"):
        ran |= entry.event.type == "effect_completed" and entry.event.key == "tool:add"
        if entry.step == 2:
            fork = engine.fork("t", at=f"{prefix}{entry.position}")
            (told,) = results(engine.abandon(fork.thread).values["messages"])
            assert (told.content == "3") is ran
    assert ran


def test_sync_tool_that_ends_as_the_run_is_cancelled_is_saved(agent):
    control, runs = RunControl(), []

    def work():
        control.cancel()
        runs.append(1)

    engine, _ = agent([work], ToolCall("work"))
    with pytest.raises(RunCancelled):
        engine.run(GO, thread="t", control=control)
    assert (engine.recover("t").status, runs) == ("completed", [1])


def test_async_tool_that_is_cancelled_before_it_begins_leaves_no_warning(agent, recwarn):
    control = RunControl()

    @dataclass
    class Order:
        def __post_init__(self):  # As the arguments are checked.
            control.cancel()

    async def ship(order: Order):
        return "shipped"

    engine, _ = agent([ship], ToolCall("ship", {"order": {}}))
    with pytest.raises(RunCancelled):
        engine.run(GO, thread="t", control=control)
    assert contents(results(engine.recover("t").values["messages"])) == ["shipped"]
    gc.collect()
    assert not recwarn.list


def test_message_given_with_an_approval_follows_the_results(agent, send):
    engine, provider = agent([send], ToolCall("send", {"to": "a"}))
    engine.run(GO, thread="t")
    engine.resume("t", True, update={"messages": "And be brief."})
    assert contents(provider.requests[1].messages[2:]) == ["sent to a", "And be brief."]


def test_history_with_missing_and_stray_results_is_made_sendable(agent):
    engine, provider = agent([], "Fine.")
    history = [Message("tool", "stray", tool_call_id="x"), "Go.", calls(("add", {})), "Well?"]
    engine.run({"messages": history})
    sent = contents(provider.requests[0].messages)
    assert sent == ["Go.", "", "Error: This call has no result.", "Well?"]


@dataclass
class Positive:
    n: int

    def __post_init__(self):
        assert self.n > 0


def test_any_refusal_of_arguments_and_even_an_exit_is_an_error_result(agent):
    def check(value: Positive): ...

    def leave():
        raise SystemExit(2)

    engine, _ = agent([check, leave], calls(("check", {"value": {"n": -1}}), ("leave", {})))
    assert [message.is_error for message in results(engine.run(GO).values["messages"])] == [
        True
    ] * 2


def test_parameters_as_people_declare_them(agent):
    def find(tags: list, text: str = pydantic.Field("all"), limit: int = None):  # noqa: RUF013
        """Find things.

        Args:
            tags: Which ones.

            limit: How many.
        """
        yield from (text, limit)

    engine, provider = agent([find], calls(("find", {"tags": [], "limit": None})))
    assert contents(results(engine.run(GO).values["messages"])) == ['["all", null]']
    (spec,) = provider.requests[0].tools
    properties = spec.parameters["properties"]
    assert (spec.description, properties["tags"]["items"]) == ("Find things.", {})
    assert properties["limit"]["description"] == "How many."


def test_a_call_abandoned_midway_says_what_it_had_done(agent):
    def order(ctx: Context):
        ctx.effect("pay", int)
        ctx.interrupt("Ship it?")

    engine, _ = agent([order], calls(("order", {})))
    engine.run(GO, thread="t")
    assert "after: pay" in engine.abandon("t").values["messages"][-1].content
