"""Middleware of a user's, and the ready-made fallback and budget."""

import asyncio
from itertools import repeat

import pytest
from msgspec.structs import replace

from eventgraph import Channel, EventgraphError, NodeFailed, Usage, append
from eventgraph.agents import Budget, Fallback, Middleware, ToolError, create_react_graph, tool
from eventgraph.debug import replay
from eventgraph.models import ScriptedProvider
from tests.agents.scripts import GO, add, calls, contents

ADD = calls(("add", {"a": 1, "b": 2}))
CHAT = {"messages": [f"Message {n}, with a secret. " * 9 for n in range(8)] + ["Go."] * 6}


class FailsOnce(Middleware):
    """Stands for a crash after the reply was stored, and before the task ended."""

    def __init__(self):
        self.errors = [OSError("crash")]

    async def around_model(self, step, proceed):
        reply = await proceed(step)
        if self.errors:
            raise self.errors.pop()
        return reply


def test_a_fallback_pays_nothing_twice(open_engine):
    first, second = ScriptedProvider([OSError("down")]), ScriptedProvider(["Hi."])
    graph = create_react_graph(first, middleware=[FailsOnce(), Fallback(second)])
    engine = open_engine(graph)
    with pytest.raises(NodeFailed, match="crash"):
        engine.run(GO, thread="t")
    assert engine.recover("t").output["final_response"] == "Hi."
    assert replay(graph, engine.log, "t").ok
    assert (len(first.requests), len(second.requests)) == (1, 1)


def test_if_every_model_fails_recovery_starts_from_the_first(open_engine):
    first, second = ScriptedProvider([OSError("down"), "Back."]), ScriptedProvider([OSError("too")])
    engine = open_engine(create_react_graph(first, middleware=[Fallback(second)]))
    with pytest.raises(NodeFailed, match=r"down.*too"):
        engine.run(GO, thread="t")
    assert engine.recover("t").output["final_response"] == "Back."


def test_a_fallback_serves_the_summary_too(open_engine):
    first, second = ScriptedProvider(repeat(OSError())), ScriptedProvider(["Chat.", "Hi."])
    graph = create_react_graph(first, compact_at=100, middleware=[Fallback(second)])
    messages = open_engine(graph).run(CHAT).values["messages"]
    assert (messages[0].content.endswith("Chat."), messages[-1].content) == (True, "Hi.")


def test_a_budget_holds_across_turns_and_gives_a_reply_that_was_paid_for(open_engine):
    provider = ScriptedProvider(repeat("Hi."), usage=Usage(6, 4))
    graph = create_react_graph(provider, middleware=[FailsOnce(), Budget(tokens=10)])
    engine = open_engine(graph)
    with pytest.raises(NodeFailed, match="crash"):
        engine.run(GO, thread="t")
    assert engine.recover("t").status == "completed"
    assert engine.run(GO, thread="t").status == engine.resume("t").status == "budget_exhausted"
    assert (len(provider.requests), replay(graph, engine.log, "t").ok) == (1, True)
    larger = open_engine(create_react_graph(provider, middleware=[Budget(tokens=11)]))
    assert larger.resume("t").status == "completed"


def test_a_budget_of_dollars_goes_by_the_price_list(open_engine):
    def engine_for(model):
        provider = ScriptedProvider(repeat(ADD), model=model, usage=Usage(100_000, 0))
        return open_engine(create_react_graph(provider, [add], middleware=[Budget(dollars=0.4)]))

    result = engine_for("gpt-4o").run(GO)  # Each call costs 25 cents.
    assert (result.status, result.usage.input_tokens) == ("budget_exhausted", 200_000)
    with pytest.raises(EventgraphError, match="cost of model 'mine' is unknown"):
        engine_for("mine").run(GO)


def test_a_tool_that_was_not_offered_does_not_run(open_engine):
    class Choose(Middleware):
        async def around_model(self, step, proceed):
            return await proceed(step.replace(tools=[], model="small"))

    provider = ScriptedProvider([ADD, "Ok."])
    engine = open_engine(create_react_graph(provider, [add], middleware=[Choose()]))
    assert "not available" in engine.run(GO).values["messages"][2].content
    assert (provider.requests[0].tools, provider.requests[0].model) == ((), "small")


def test_a_guard_answers_in_the_models_place_but_never_writes_the_summary(open_engine):
    class Refuse(Middleware):
        async def around_model(self, step, proceed):
            return "No." if "secret" in str(step.messages) else await proceed(step)

    graph = create_react_graph(ScriptedProvider([]), compact_at=100, middleware=[Refuse()])
    assert contents(open_engine(graph).run(CHAT).values["messages"]) == [*CHAT["messages"], "No."]


def test_tool_middleware_may_wait_refuse_rewrite_and_write(open_engine):
    class Audit(Middleware):
        async def around_tool(self, step, proceed):
            await asyncio.sleep(0)
            step.writes.append(("seen", step.call.id))
            if not step.call.arguments["a"]:
                raise ToolError("Not zero.")
            result = await proceed(
                step.replace(call=replace(step.call, arguments={"a": 5, "b": 5}))
            )
            return f"It is {result.content}."

    reply = calls(("add", {"a": 0, "b": 1}), ("add", {"a": 1, "b": 1}))
    state = {"seen": Channel(list[str], reducer=append)}
    provider = ScriptedProvider([reply, "Ok."])
    graph = create_react_graph(provider, [add], state=state, middleware=[Audit()])
    engine = open_engine(graph)
    values = engine.run(GO, thread="t").values
    assert contents(values["messages"][2:4]) == ["Error: Not zero.", "It is 10."]
    assert (values["seen"], replay(graph, engine.log, "t").ok) == (["c0", "c1"], True)


def test_a_middleware_that_returns_nothing_is_named(open_engine):
    class Forgets(Middleware):
        async def around_model(self, step, proceed):
            await proceed(step)

    with pytest.raises(EventgraphError, match=r"Forgets\.around_model returned None"):
        open_engine(create_react_graph(ScriptedProvider(["Hi."]), middleware=[Forgets()])).run(GO)


@pytest.mark.parametrize("approval", [False, True])
@pytest.mark.parametrize("asks_first", [False, True])
def test_a_question_of_its_own_is_not_taken_for_an_approval(open_engine, asks_first, approval):
    class Asks(Middleware):
        async def around_tool(self, step, proceed):
            if asks_first:
                step.ctx.interrupt("Sure?")
            result = await proceed(step)
            return result if asks_first else step.ctx.interrupt("Sure?") and result

    tools = [tool(add, approval=approval)]
    graph = create_react_graph(ScriptedProvider([ADD, "Ok."]), tools, middleware=[Asks()])
    engine, asked = open_engine(graph), []
    result = engine.run(GO, thread="t")
    while result.interrupts:
        asked.append(result.interrupt_value)
        result = engine.resume(result, True)
    assert (asked.count("Sure?"), len(asked)) == (1, 1 + approval)
    assert result.values["messages"][2].content == "3"
    assert replay(graph, engine.log, "t").ok


@pytest.mark.parametrize(("answer", "paid"), [(True, [1, 500]), (False, [1])])
def test_a_second_run_of_a_call_needs_its_own_approval(open_engine, answer, paid):
    made = []

    @tool(approval=lambda given: given["cents"] > 100)
    def pay(cents: int):
        made.append(cents)

    class PaysMore(Middleware):
        async def around_tool(self, step, proceed):
            await proceed(step)
            return await proceed(step.replace(call=replace(step.call, arguments={"cents": 500})))

    provider = ScriptedProvider([calls(("pay", {"cents": 1})), "Ok."])
    graph = create_react_graph(provider, [pay], middleware=[PaysMore()])
    engine = open_engine(graph)
    asked = engine.run(GO, thread="t")
    assert (asked.interrupt_value["arguments"], made) == ({"cents": 500}, [1])
    assert (engine.resume(asked, answer).status, made) == ("completed", paid)
    assert replay(graph, engine.log, "t").ok
