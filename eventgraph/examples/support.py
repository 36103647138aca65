"""A help desk: an agent that looks orders up, and refunds one once a person has approved.

The input is `{"messages": "Please refund order 17."}`. A refund is a file in the folder `refunds`.
`graph` follows rules in place of a model. For a real one, call `build("openai:NAME")`.
"""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from eventgraph import Graph
from eventgraph.agents import ToolError, create_react_graph, tool
from eventgraph.debug.caseless import fold
from eventgraph.models import Message, Provider, Reply, Request, ToolCall

INSTRUCTIONS = (
    "You work at a shop's help desk. Look an order up before you speak of it. "
    "Refund it only if the customer asks you to."
)


@dataclass(frozen=True)
class Order:
    number: int
    item: str
    price: Decimal


ORDERS = [Order(17, "kettle", Decimal("40.00")), Order(18, "teapot", Decimal("24.50"))]


@tool(repeatable=True)  # It only reads, so after a crash it simply runs again.
def look_up(number: int) -> Order:
    """Find an order.

    Args:
        number: The order's number.
    """
    for order in ORDERS:
        if order.number == number:
            return order
    raise ToolError(f"There is no order {number}.")


@tool(approval=True)  # Not repeatable: if a crash catches it, a person says whether it paid.
def refund(number: int) -> str:
    """Refund an order in full.

    Args:
        number: The order's number.
    """
    order, receipt = look_up(number), Path("refunds", f"{number}.txt")
    receipt.parent.mkdir(exist_ok=True)
    try:
        with receipt.open("x", encoding="utf-8") as file:
            file.write(f"{order.price}\n")
    except FileExistsError:
        raise ToolError(f"Order {number} has been refunded already.") from None
    return f"Refunded {order.price} for order {number}."


def build(provider: Provider | str) -> Graph:
    return create_react_graph(
        provider, [look_up, refund], instructions=INSTRUCTIONS, name="support"
    )


class Rules(Provider):
    """Stands in for a model. It keeps no state, so any process can carry a conversation on."""

    model = "rules"

    def complete(self, request: Request, on_delta: object = None) -> Reply:
        last = request.messages[-1]
        if last.role == "user":
            number = re.search(r"\b\d{1,9}\b", last.content)
            return _call("look_up", int(number[0])) if number else _say("Which order is it?")
        if last.is_error or last.name == "refund":
            return _say(last.content)
        order = json.loads(last.content)
        wish = next(message for message in reversed(request.messages) if message.role == "user")
        if "refund" in fold(wish.content):
            return _call("refund", order["number"])
        return _say(f"Order {order['number']} is a {order['item']}, for {order['price']}.")


def _say(text: str) -> Reply:
    return Reply(Message("assistant", text))


def _call(name: str, number: int) -> Reply:
    return Reply(Message("assistant", tool_calls=[ToolCall(name, {"number": number})]))


graph = build(Rules())
