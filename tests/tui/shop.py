"""A log with a little of everything, made by real runs."""

import time
from contextlib import suppress
from typing import Annotated, TypedDict

from eventgraph import (
    END,
    START,
    Channel,
    Command,
    Engine,
    Graph,
    NodeFailed,
    Retry,
    Send,
    Usage,
    add,
    append,
)
from eventgraph.agents import create_react_graph, tool
from eventgraph.models import ScriptedProvider, ToolCall


class Refund(TypedDict):
    order: str
    items: list[str]
    item: str
    amount: Annotated[int, add]
    policy: dict[str, int]
    notes: Annotated[list[str], append]
    receipt: str


PRICES = {"kettle": 40, "toaster": 25, "blender": 335}


def refund_graph(pace_s=0.0):
    """Parallel nodes, Sends, a retry, a subgraph, a loop, a question and an effect."""

    def work(units):
        if pace_s:
            time.sleep(units * pace_s)

    def lookup(state):
        work(2)
        if state["order"] == "lost":
            raise LookupError("no such order")
        return Command(sends=[Send("price", {"item": item}) for item in state["items"]])

    def price(state):
        work(len(state["item"]) - 4)
        return {"amount": PRICES[state["item"]]}

    def policy(state, ctx):
        work(2)
        if ctx.attempt == 1:
            raise ConnectionError("the policy service is down")
        return {"policy": {"limit": 100, "days": 30}}

    def history(state):
        work(3)
        return {"notes": "no earlier refunds"}

    def approve(state, ctx):
        if not ctx.interrupt({"refund": state["amount"], "limit": 100}, returns=bool):
            return Command(update={"notes": "refused"}, goto=END)
        return {"notes": "approved"}

    def pay(state, ctx):
        work(4)
        return {"receipt": ctx.effect("pay", lambda amount: f"paid {amount}", state["amount"])}

    def score(state):
        work(1)
        return {"risk": 1}

    fraud = Graph({"risk": Channel(int, reducer=add), "notes": Channel(list[str], reducer=append)})
    fraud.add_node("score", score)
    fraud.add_node("verdict", lambda state: {"notes": f"risk {state['risk']} of 10"})
    fraud.add_edge(START, "score")
    fraud.add_conditional_edges(
        "score", lambda state: "score" if state["risk"] < 2 else "verdict", ["score", "verdict"]
    )

    graph = Graph(Refund, name="refund")
    for node in (lookup, price, history, approve, pay):
        graph.add_node(node.__name__, node)
    graph.add_node("policy", policy, retry=Retry(tries=2, pause=2 * pace_s))
    graph.add_node("fraud", fraud)
    graph.add_edge(START, "lookup")
    for check in ("policy", "history"):
        graph.add_edge("price", check)
        graph.add_edge(check, "fraud")
    graph.add_conditional_edges(
        "fraud",
        lambda state: "large" if state["amount"] > state["policy"]["limit"] else "small",
        {"large": "approve", "small": "pay"},
    )
    graph.add_edge("approve", "pay")
    graph.add_edge("pay", END)
    return graph


@tool
def find_order(order: str) -> dict:
    """Look an order up."""
    return {"order": order, "items": ["kettle"], "total": 40}


@tool(approval=True)
def send_refund(order: str, amount: int) -> str:
    """Pay money back."""
    return f"refunded {amount} for {order}"


def support_graph():
    def reply(request):
        match sum(message.role == "tool" for message in request.messages):
            case 0:
                return ToolCall("find_order", {"order": "A-17"})
            case 1:
                return ToolCall("send_refund", {"order": "A-17", "amount": 40})
        return "Sorry about the kettle. The money is on its way back to your card, within 3 days."

    provider = ScriptedProvider([reply] * 20, usage=Usage(412, 37))
    instructions = "You work at the help desk of a shop."
    return create_react_graph(
        provider, [find_order, send_refund], instructions=instructions, name="support"
    )


def build(path, pace_s=0.0):
    """The newest thread is order-17, which waits for an approval at step 4."""
    with Engine(support_graph(), path, durability="normal") as engine:
        for thread in ("chat-1", "chat-2"):
            engine.run({"messages": "My kettle from order A-17 arrived broken."}, thread=thread)
        engine.resume("chat-1", True)
    with Engine(refund_graph(pace_s), path, durability="normal") as engine:
        engine.run({"order": "A-15", "items": ["kettle", "toaster"]}, thread="order-15")
        engine.fork("order-15", at=2, to="what-if", effects={"pay": "live"})
        engine.update_state("what-if", {"amount": 10})
        engine.resume("what-if")
        with suppress(NodeFailed):
            engine.run({"order": "lost"}, thread="order-16")
        engine.run({"order": "A-17", "items": list(PRICES)}, thread="order-17")
