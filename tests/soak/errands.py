"""The graph that `drain` has its workers run. Each real effect leaves a line in $RECEIPTS."""

import os
import time
from typing import Annotated, TypedDict

from eventgraph import START, Command, Graph, Send, add, append

PARTS = 3


class Errand(TypedDict):
    n: int
    total: Annotated[int, add]
    paid: Annotated[list[str], append]


def pay(key):
    receipts = os.open(os.environ["RECEIPTS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    time.sleep(0.02)  # Kills land on both sides of the deed.
    os.write(receipts, f"{key}\n".encode())
    os.close(receipts)
    time.sleep(0.02)
    return key


def split(state):
    return Command(sends=[Send("part", {"n": state["n"] + n}) for n in range(PARTS)])


def part(state):
    time.sleep(0.1)
    return {"total": state["n"]}


def settle(state, ctx):
    deposit = ctx.effect("deposit", pay, f"{ctx.thread}/deposit")
    ctx.sleep(0.2)
    if ctx.interrupt("Pay the rest?", returns=bool):
        return {"paid": [deposit, ctx.effect("rest", pay, f"{ctx.thread}/rest")]}
    return None


graph = Graph(Errand, name="errand")
for node in (split, part, settle):
    graph.add_node(node.__name__, node)
graph.add_edge(START, "split")
graph.add_edge("part", "settle")
