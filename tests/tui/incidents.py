"""A log of 64 threads, in which six have each gone wrong in another way.

    python -m tests.tui.incidents FILE

Time is simulated, so nothing sleeps.
"""

import random
import sys
from contextlib import suppress

from eventgraph import END, START, Channel, Command, Engine, Graph, Log, NodeFailed, Send, Usage
from eventgraph.agents import TypedAgent, create_react_graph, tool
from eventgraph.models import Message, Reply, ScriptedProvider, ToolCall
from tests.debug.diagnosis.faults import simulated_clock

ANSWER = "**Order 17** ships today:\n- see [the tracker](https://t.example)\n- or call `0800`"


def support_graph(clock, order, plot=None):
    def get_order(order: int) -> str:
        """Look an order up."""
        clock.move(0.02)
        if plot == "raises":
            raise ConnectionError("the order service reset the connection")
        return "pending" if plot == "loop" else f"order {order}: a kettle"

    def track(order: int) -> str:
        """Find the parcel."""
        clock.move(6 if plot == "slow" else 0.03)
        return "in the van"

    @tool(repeatable=True)
    def search_kb(q: str) -> str:
        """Search the manual."""
        clock.move(0.01)
        if plot == "subagent":
            raise TimeoutError("kb index timed out")
        return "Returns within 30 days. " * (11_000 if plot == "tokens" else 1)

    @tool(approval=True)
    def refund(amount: int) -> str:
        """Pay money back."""
        return "paid"

    def model(*script):
        def entry(said):
            def reply(request):
                clock.move(0.05)
                is_text = isinstance(said, str)
                message = Message(
                    "assistant", said if is_text else "", tool_calls=() if is_text else (said,)
                )
                read = 200 + sum(len(each.content) // 4 + 20 for each in request.messages)
                return Reply(message, model="gpt-4o", usage=Usage(read, 20))

            return reply

        return ScriptedProvider(map(entry, script))

    look_up, search = (
        ToolCall("get_order", {"order": order}),
        ToolCall("search_kb", {"q": "customs fees"}),
    )
    script = {
        "loop": [look_up] * 7,
        "slow": [look_up, ToolCall("track", {"order": order})],
        "tokens": [look_up, search],
        "subagent": [ToolCall("task", {"subagent_type": "policy", "description": "Fees?"})],
        "asks": [look_up, ToolCall("refund", {"amount": 440})],
        "tracks": [ToolCall("track", {"order": order})],
    }.get(plot, [look_up])
    policy = TypedAgent(
        "policy", "Knows the rules.", tools=[search_kb], model=model(search, "30 days.")
    )
    tools = [get_order, track, search_kb, refund]
    return create_react_graph(model(*script, ANSWER), tools, subagents=[policy], name="support")


def batch_graph(clock):
    def parse(state):
        clock.move(0.001)
        int(state["doc"])

    docs = ["n/a" if index == 137 else str(index) for index in range(200)]
    graph = Graph({"doc": Channel(str)}, name="batch")
    graph.add_node("split", lambda _: Command(sends=[Send("parse", {"doc": doc}) for doc in docs]))
    graph.add_node("parse", parse)
    graph.add_edge(START, "split")
    return graph


def billing_graph():
    """Step 5 sets a part of `terms` to 0, by which step 35 divides."""

    def post(state):
        terms = state["terms"]
        parts = 0 if state["line"] == 4 else terms["tax"]["parts"]
        tax = {**terms["tax"], "parts": parts}
        return {"line": state["line"] + 1, "terms": {"tax": tax, "posted": state["line"] + 1}}

    def close(state):
        return {"share": 100 / state["terms"]["tax"]["parts"]}

    terms = {"tax": {"rate": 20, "parts": 4}, "posted": 0}
    channels = {"line": Channel(int, initial=0), "terms": Channel(dict, initial=terms)}
    graph = Graph(channels | {"share": Channel(float)}, name="billing")
    graph.add_node("post", post)
    graph.add_node("close", close)
    graph.add_edge(START, "post")
    graph.add_conditional_edges("post", lambda state: "post" if state["line"] < 34 else "close")
    graph.add_edge("close", END)
    return graph


def build(path):
    plots = {12: "loop", 15: "subagent", 19: "slow", 24: "tokens", 31: "raises", 37: "asks"}
    rng = random.Random(0)
    with Log(path, durability="normal") as log, simulated_clock() as clock:
        clock.move(400 * 86400 - 3700)  # So that the last thread has just run.
        for graph, thread in ((batch_graph(clock), "batch-3"), (billing_graph(), "bill-2")):
            with Engine(graph, log) as engine, suppress(NodeFailed):
                engine.run(thread=thread, max_concurrency=1)
        for number in range(61):  # A subagent's thread makes it 64.
            graph = support_graph(
                clock, 4000 + number, plots.get(number, rng.choice([None, "tracks"]))
            )
            with Engine(graph, log) as engine:
                engine.run({"messages": "Where is my order?"}, thread=f"ticket-{4000 + number}")
            clock.move(60)


if __name__ == "__main__":
    build(sys.argv[1])
