"""The program that wrote fixtures/format-1/log.db. It stands for a user's, so it never changes."""

import os
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

from eventgraph import END, START, Command, Graph, Retry, Send, Usage, add, append, merge
from eventgraph.agents import TypedAgent, create_react_graph, tool
from eventgraph.models import ScriptedProvider, ToolCall

EXACT = [
    *((1, "two"), {3}, frozenset({4}), {5: "five", "$": 6}, 2**80, float("inf"), "\ud800"),
    *(date(2026, 3, 1), time(9, 30), timedelta(days=1, microseconds=2), Decimal("0.10")),
    *(datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")), UUID(int=7)),
    *(Path("a/b"), PurePosixPath("c/d"), PureWindowsPath("e/f"), b"\0\xff"),
    *("Straße 😀", None, True, 1e22),
]
PADDING = "Enough words that this is stored as a change, or by reference. " * 6


class Size(Enum):
    LARGE = "large"


@dataclass
class Box:
    size: Size


@dataclass
class Bag:
    size: Size


def join(old, new):
    return old + new


def keep_two(old, new):
    return [*old, new][-2:]


def amend(old, new):
    return old | new


class Order(TypedDict):
    exact: Any
    parcel: Box | Bag | None
    item: int
    total: Annotated[int, add]
    notes: Annotated[list[str], append]
    stock: Annotated[dict[str, int], merge]
    text: Annotated[str, join]
    lines: Annotated[list[str], join]
    recent: Annotated[list[str], keep_two]
    form: Annotated[dict[str, str], amend]


def plan(state, ctx):
    ctx.progress("planning")
    ctx.record("shop.note", {"planned": True})
    update = {"exact": EXACT, "parcel": Bag(Size.LARGE), "form": {"terms": PADDING}}
    return Command(update=update, sends=[Send("pick", {"item": n}) for n in range(3)])


def pick(state, ctx):
    def count():
        if ctx.attempt == 1 and state["item"] == 1:
            raise OSError("The shelf is stuck.")
        return state["item"] + 1

    found, line = ctx.effect("count", count), f"{state['item']}: {PADDING}"
    stock = {f"item {state['item']}": found}
    return {"total": found, "stock": stock, "text": line, "lines": [line], "recent": line}


def approve(state, ctx):
    ctx.sleep(0)
    size = ctx.interrupt({"total": state["total"]}, returns=Size)
    return {"notes": size.value, "form": {"size": size.value}}


def ship(state, ctx):
    def post():
        if ctx.context == "crash":
            os._exit(9)
        if ctx.context == "fail":
            raise ConnectionError("The carrier is down.")
        return "posted"

    label = ctx.effect("label", lambda: f"label by {ctx.context}", repeatable=True)
    return {"notes": [label, ctx.effect("post", post)]}


def order_graph():
    desk = Graph(Order, name="desk")
    desk.add_node("approve", approve)
    desk.add_edge(START, "approve")
    graph = Graph(Order, name="order")
    graph.add_node("plan", plan)
    graph.add_node("pick", pick, retry=Retry(tries=2, pause=0))
    graph.add_node("desk", desk, input_map={"total": "total", "text": "text"})
    graph.add_node("ship", ship, wait_for=["desk"])
    graph.add_node("refuse", lambda state: None, failure_exit="refused", interrupt_before=True)
    graph.add_edge(START, "plan")
    graph.add_conditional_edges("pick", lambda state: "refuse" if state["total"] > 9 else "desk")
    graph.add_edge("desk", "ship")
    graph.add_edge("ship", END)
    return graph


@tool(approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return f"Refunded {order}."


def model():
    """A parent that delegates, and a child that calls its tool."""

    def reply(request):
        last, is_child = request.messages[-1], request.tools[0].name == "refund"
        if last.role == "tool":
            return f"Done: {last.content}"
        task = {"subagent_type": "clerk", "description": "Refund order 7."}
        return ToolCall("refund", {"order": 7}) if is_child else ToolCall("task", task)

    return ScriptedProvider([reply] * 99, usage=Usage(10, 5))


def agent_graph(provider):
    clerk = TypedAgent("clerk", "Refunds orders.", tools=[refund])
    return create_react_graph(provider, subagents=[clerk], name="agent")
