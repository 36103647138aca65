"""`Durability`, by pydantic-ai's own conformance suite and by what it logs."""

import asyncio
from datetime import date
from itertools import count

import pytest
from pydantic_ai import Agent, BinaryContent, ModelRetry, RunContext
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import RequestUsage

import eventgraph
from eventgraph import AsyncEngine, Engine, Log, NodeFailed
from eventgraph.core.events import EffectCompleted, EffectFailed
from eventgraph.debug import replay, what_if
from eventgraph.integrations.http import async_client
from eventgraph.integrations.pydantic_ai import Durability
from eventgraph.models import Message, Reply, model_calls
from tests.models.servers import ModelServer, Says, error
from tests.stores import events_text


class Conformer:
    """Runs an agent in a workflow, and recovers it in a fork that ends with one of its effects."""

    name = "eventgraph"

    def __init__(self, db):
        self._db, self._names = db, map(str, count())

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        @eventgraph.workflow
        async def converse(prompt: str) -> str:
            return (await agent.run(prompt)).output

        self._workflow, self._input = converse, {"prompt": prompt}
        return await self._finish(next(self._names))

    async def recover(self, run, *, after=None):
        with Log(self._db) as log:
            ends = [e for e in log.scan(run.id) if isinstance(e.event, EffectCompleted)]
            last, fork = ends[(after or 0) - 1], next(self._names)
            log.fork(run.id, at=f"{run.id}@{last.position}", to=fork, effects={"*": "live"})
        return await self._finish(fork)

    async def _finish(self, thread):
        async with AsyncEngine(self._workflow, self._db, durability="normal") as engine:
            try:
                output = (await engine.ensure(self._input, thread=thread)).values["result"]
            except NodeFailed as failure:
                output = failure.__cause__
            events = [entry.event for entry in engine.log.scan(thread)]
        units = [event.key for event in events if isinstance(event, EffectCompleted)]
        failed = [event.key for event in events if isinstance(event, EffectFailed)]
        return EngineRun(thread, output, units, failed=failed)


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, db):
        return Conformer(db)


def scripted(*calls):
    """A model that makes one call a turn, and then repeats the last result."""

    def respond(messages, _info):
        if (turn := len(messages) // 2) < len(calls):
            return ModelResponse([ToolCallPart(*calls[turn])])
        return ModelResponse([TextPart(str(messages[-1].parts[0].content))])

    return FunctionModel(respond)


def approved(agent, prompt="Go.", **options):
    @eventgraph.workflow
    async def converse() -> str:
        output = (await agent.run(prompt, **options)).output
        eventgraph.interrupt(output)
        return output

    return converse


def test_a_tool_is_logged_with_its_arguments_and_result_but_not_its_dependencies(any_engine):
    days = []

    def book(ctx: RunContext[str], day: date, repeatable: bool) -> dict:
        days.append(day)
        if day.day == 1:
            raise ModelRetry("We are closed then.")
        return {"room": 7}

    calls = [("book", {"day": f"2030-01-0{n}", "repeatable": True}) for n in (1, 2)]
    agent = Agent(scripted(*calls), deps_type=str, tools=[book], capabilities=[Durability()])
    graph = approved(agent, deps="the-password", model_settings={"extra_headers": {"k": "sk-1"}})
    engine = any_engine(graph)
    assert engine.resume(engine.run(thread="t"), True).values["result"] == "{'room': 7}"
    assert days == [date(2030, 1, 1), date(2030, 1, 2)]
    booked = [effect for effect in engine.log.effects("t") if effect.kind == "tool"][-1]
    assert (booked.key, booked.result) == ("tool:book", {"room": 7})
    assert booked.kwargs == {"day": date(2030, 1, 2), "repeatable": True}
    stored = events_text(engine.log)
    assert "the-password" not in stored
    assert "sk-1" not in stored
    assert replay(graph, engine.log, "t").ok


def test_a_tool_that_is_a_step_is_logged_once(db):
    @eventgraph.step(repeatable=True)
    def add(a: int, b: int) -> int:
        return a + b

    agent = Agent(scripted(("add", {"a": 1, "b": 2})), tools=[add], capabilities=[Durability()])
    with Engine(approved(agent), db) as engine:
        assert engine.run(thread="t").interrupt_value == "3"
        assert [effect.key for effect in engine.log.effects("t")] == ["model", "add", "model"]


def test_outside_a_run_it_is_the_plain_agent(db):
    agent = Agent(scripted(("round", {})), capabilities=[Durability()])
    agent.tool_plain(name="round")(lambda: 4)
    assert asyncio.run(agent.run("Go.")).output == "4"


def test_an_image_is_part_of_the_request(db):
    def shown(data):
        agent = Agent(scripted(), capabilities=[Durability()])
        return approved(agent, ["Look.", BinaryContent(data, media_type="image/png")])

    with Engine(shown(b"\xff\xfe one"), db) as engine:
        engine.run(thread="t")
        (call,) = model_calls(engine.log, "t")
    assert call.request.messages[0].media[0].data == b"\xff\xfe one"
    assert replay(shown(b"\xff\xfe two"), db, "t").divergence.kind == "model_request"


def test_reasoning_is_counted_whichever_vendor_reported_it(db):
    usage = RequestUsage(input_tokens=3, output_tokens=9, output_reasoning_tokens=7)
    model = FunctionModel(lambda *_: ModelResponse([TextPart("Hi.")], usage=usage))
    with Engine(approved(Agent(model, capabilities=[Durability()])), db) as engine:
        engine.run(thread="t")
        (call,) = model_calls(engine.log, "t")
    assert call.reply.usage.reasoning_tokens == 7


def test_a_what_if_changes_a_reply(db):
    with Engine(approved(Agent(scripted(), capabilities=[Durability()])), db) as engine:
        assert engine.run(thread="t").interrupt_value == "Go."
        other = what_if(engine, "t", reply=Reply(Message("assistant", "Stop.")))
    assert other.interrupt_value == "Stop."


def test_with_a_recording_client_too_a_streamed_call_counts_once_and_recovers(open_engine):
    with ModelServer(error(400), Says("Hello there.")) as server:
        provider = OpenAIProvider(base_url=server.url, api_key="k", http_client=async_client())
        agent = Agent(OpenAIChatModel("m", provider=provider), capabilities=[Durability()])

        @eventgraph.workflow
        async def converse() -> str:
            async with agent.run_stream("Hi.") as result:
                output = await result.get_output()
            eventgraph.interrupt(output)
            return output

        engine = open_engine(converse)
        with pytest.raises(NodeFailed, match="400"):
            engine.run(thread="t")
        assert engine.resume(engine.recover("t"), True).values["result"] == "Hello there."
    assert len(server.requests) == 2
    assert [call.reply is None for call in model_calls(engine.log, "t")] == [True, False]
    assert engine.log.state("t").usage.total_tokens == 15
