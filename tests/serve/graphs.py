"""The graphs that the server's tests and its JavaScript check serve."""

import os
import time
from pathlib import Path
from typing import Annotated, TypedDict

import eventgraph as eg
from eventgraph.agents import create_react_graph, memory_tools, tool
from eventgraph.models import ScriptedProvider, ToolCall


@tool(approval=True)
def refund(order: int) -> str:
    """Pay an order back."""
    return f"Refunded {order}"


def answer(request):
    last = request.messages[-1]
    if last.role == "tool":
        return f"Done: {last.content}"
    match last.content.split():
        case ["refund", *orders]:
            return {"tool_calls": [ToolCall("refund", {"order": int(n)}, f"c{n}") for n in orders]}
        case ["remember", *words]:
            return ToolCall("remember", {"fact": " ".join(words)})
        case ["recall"]:
            return ToolCall("recall", {})
    return f"You said {last.content}"


agent = create_react_graph(
    ScriptedProvider(iter(lambda: answer, None)), [refund, *memory_tools(("facts",))], name="agent"
)


class Tally(TypedDict):
    items: Annotated[list[str], eg.append]
    gate: str


def _work(state, ctx):
    """It tells of its start, waits until the file `gate` exists, and tells of its end."""
    if state["items"][-1] == "fail":
        raise ValueError("It broke.")
    for number in range(3):
        ctx.progress({"before": number})
    while state["gate"] and not (Path(state["gate"]).exists() or ctx.cancelled):
        time.sleep(0.01)
    for number in range(3):
        ctx.progress({"after": number})
    return {"items": [state["items"][-1].upper()]}


tally = eg.Graph(Tally, name="tally")
tally.add_node("work", _work)
tally.add_edge(eg.START, "work")

careful = eg.Graph(Tally, name="careful")
careful.add_node("work", _work, interrupt_before=True)
careful.add_edge(eg.START, "work")


@eg.workflow
def twice(what: str):
    return [eg.interrupt(f"{what}?", returns=bool), eg.interrupt("Sure?", returns=bool)]


@eg.workflow
def order(item: str):
    return f"{item}: {eg.receive('payments')['amount']}"


@eg.step
def _process_id() -> int:
    return os.getpid()


@eg.workflow
def slow(gate: str):
    first = _process_id()
    eg.progress("begun")
    while not Path(gate).exists():
        time.sleep(0.01)
    return [first, os.getpid()]


ALL = agent, tally, careful, twice, order, slow
