"""Typical user code. pytest runs it, and `make lint` checks it with mypy and with pyright.

Both fail on a `type: ignore` that is not needed, so each one marks a mistake that they catch.
"""

import asyncio
import operator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict, assert_type

import pytest

from eventgraph import (
    END,
    START,
    AsyncEngine,
    ChannelKey,
    Command,
    Completed,
    Context,
    Engine,
    Graph,
    Retry,
    RunResult,
    Send,
    append,
)
from eventgraph.agents import tool
from eventgraph.debug import replay
from eventgraph.models import (
    Message,
    Messages,
    Request,
    ScriptedProvider,
    Settings,
    ToolCall,
    acall_model,
)


@dataclass(frozen=True)
class Forecast:
    city: str
    high: int


class State(TypedDict):
    messages: Messages
    call: ToolCall
    forecasts: Annotated[list[Forecast], append]
    turns: Annotated[int, operator.add]


@tool
def forecast(city: str) -> Forecast:
    """Get tomorrow's weather."""
    return Forecast(city, 21)


def plan(state: State, ctx: Context) -> Command:
    assert_type(ctx.interrupt("Go on?", returns=bool), bool)
    return Command(sends=[Send("act", {"call": call}) for call in state["messages"][-1].tool_calls])


def act(state: State, ctx: Context) -> dict[str, Any]:
    call = state["call"]
    found = assert_type(ctx.effect("look", forecast, returns=Forecast, **call.arguments), Forecast)
    return {"forecasts": found, "messages": Message("tool", f"{found.high}", tool_call_id=call.id)}


def route(state: State) -> Literal["plan", "__end__"]:
    return "plan" if state["messages"][-1].tool_calls else END


def build() -> Graph:
    asks = Message("assistant", tool_calls=[ToolCall("forecast", {"city": "Oslo"})])
    provider = ScriptedProvider([asks, lambda request: request.messages[-1].content])

    async def think(state: State, ctx: Context) -> dict[str, Any]:
        brief = {"role": "system", "content": "Be brief."}
        request = Request([brief, *state["messages"]], [forecast.spec], Settings(stop=["\n"]))
        return {"messages": (await acall_model(ctx, provider, request)).message, "turns": 1}

    graph = Graph(State, name="weather")
    graph.add_node("think", think, retry=Retry(when=(OSError, ValueError)))
    graph.add_node("plan", plan)
    graph.add_node("act", act)
    graph.add_edge(START, "think")
    graph.add_conditional_edges("think", route)
    graph.add_edge("act", "think")
    return graph


def test_a_typed_program_runs() -> None:
    with Engine(build(), ":memory:") as engine:
        engine.run({"messages": "A coat?"}, thread="t", max_steps=10)
        result = engine.resume("t", True)
        found = assert_type(result.channel(ChannelKey("forecasts", list[Forecast])), list[Forecast])
        assert (found, result.values["turns"]) == ([Forecast("Oslo", 21)], 2)
        assert replay(engine.graph, engine.log, "t").ok


def test_a_typed_program_streams() -> None:
    async def main() -> RunResult | None:
        result = None
        async with AsyncEngine(build(), ":memory:") as engine:
            assert_type(await engine.run({"messages": "A coat?"}, thread="t"), RunResult)
            async for event in engine.stream_resume("t", True):
                match event:
                    case Completed(last):
                        result = assert_type(last, RunResult)
        return result

    result = asyncio.run(main())
    assert result is not None
    assert result.values["messages"][-1].content == "21"


def test_mistakes_are_caught_before_they_run() -> None:
    with Engine(build(), ":memory:") as engine:
        with pytest.raises(AttributeError):
            engine.graph.compile()  # type: ignore[attr-defined]
        with pytest.raises(AttributeError):
            engine.invoke({})  # type: ignore[attr-defined]
        with pytest.raises(TypeError):
            engine.run({}, thread_id="t")  # type: ignore[call-arg]
        with pytest.raises(TypeError):
            engine.run({"messages": "A coat?"})["messages"]  # type: ignore[index]
    with pytest.raises(ValueError, match="not a role"):
        Message("robot", "Hi")  # type: ignore[arg-type]
    with pytest.raises(TypeError):
        forecast(town="Oslo")  # type: ignore[call-arg]
