"""The program that wrote fixtures/format-2. It stands for a user's, so it never changes."""

import asyncio
import os
import signal
import threading
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field, make_dataclass
from datetime import timedelta
from itertools import repeat
from typing import Annotated, Any, TypedDict
from uuid import UUID, uuid4

import pydantic

import eventgraph
from eventgraph import END, START, Command, Graph, Retry, Send, Usage, append
from eventgraph.agents import TypedAgent, create_react_graph, tool, workspace_tools
from eventgraph.models import (
    Media,
    Message,
    Reply,
    Request,
    ScriptedProvider,
    Settings,
    Thought,
    ToolCall,
    call_model,
)
from eventgraph.models.provider import ModelRetry, on_retry

PAGE = "".join(f"Line {n} of a page that is large enough to be stored once.\n" for n in range(72))
LARGE = {"text": PAGE, "bytes": bytes(range(256)) * 16, "data": list(range(1100))}
NEVER = timedelta(days=365_000)


def graph_of(name, schema, *path, **options):
    """The functions of `path` as nodes, one after another. `options` are by a node's name."""
    graph, names = Graph(schema, name=name), [node.__name__ for node in path]
    for node, source in zip(path, [START, *names], strict=False):
        graph.add_node(node, **options.get(node.__name__, {}))
        graph.add_edge(source, node.__name__)
    return graph


# An order: each new event of a task, from a Send in a subgraph


def join(old: str, new: str) -> str:
    return old + new


class Order(TypedDict):
    terms: str
    text: Annotated[str, join]
    notes: Annotated[list[str], append]


class Declined(Exception):
    def __init__(self, reason):
        super().__init__(reason)
        self.code = 402


def order_graph(*, quotes_have_ids=True):
    ids = [("id", UUID, field(default_factory=uuid4))] if quotes_have_ids else []
    quote_class = make_dataclass("Quote", [("price", int), *ids])

    def charge():
        raise ExceptionGroup("No card works.", [Declined("expired")])

    def check(state, ctx):
        def look_up():
            ctx.add_usage(Usage(10, 5, cache_write_tokens=3))
            if ctx.attempt == 1 or ctx.context == "fail":
                raise Declined("busy")
            return quote_class(7)

        def file(name):
            (ctx.workspace / name).write_text("Checked.\n")

        ctx.now(), ctx.uuid(), ctx.random()
        with suppress(ExceptionGroup):
            ctx.effect("charge", charge)
        quote = ctx.effect("quote", look_up, returns=quote_class)
        for name in "first.txt", "second.txt":
            ctx.effect("file", file, name, repeatable=True)
        payment = ctx.receive("payments")
        offer = ctx.interrupt("What do you offer?", returns=quote_class)
        draft = {"text": " Draft.", "notes": ["drafted"]}
        verdict = ctx.interrupt("Send it?", timeout=NEVER, update=draft)
        return {"notes": [f"{quote.price} {payment} {offer.price} {verdict}"]}

    def split(state):
        return Command(sends=[Send("check", {})], goto="ship")

    desk = graph_of("desk", Order, split)
    desk.add_node(check, retry=Retry(tries=2, pause=0))
    graph = Graph(Order, name="order")
    graph.add_node("desk", desk)
    graph.add_node("ship", lambda state: {"notes": ["shipped"]}, defer=True)
    graph.add_edge(START, "desk")
    return graph


# Values


class Profile(pydantic.BaseModel):
    name: str
    language: str = "en"


@dataclass
class Entry:
    words: int


def tally(old: list[Entry], new: Entry) -> list[Entry]:
    return [*old, new]


class Shelf(TypedDict):
    large: Any
    page: str
    profile: Profile | None
    recent: deque[int] | None
    index: defaultdict[str, Any] | None
    entries: Annotated[list[Entry], tally]


VALUES = {
    "large": LARGE,
    "profile": Profile(name="Ada", language="en"),
    "recent": deque([1, 2], maxlen=2),
    "index": defaultdict(list, a=[1]),
}


def shelf_graph():
    """Each turn changes a large page a little."""

    def edit(state):
        turn = len(state["entries"])
        return {"page": f"{PAGE}Turn {turn}.", "entries": Entry(turn)}

    return graph_of("shelf", Shelf, edit)


# A batch, and a graph that runs it as a child


class Batch(TypedDict):
    item: int
    done: Annotated[list[str], append]


def batch_graph(on_error):
    def plan(state):
        return Command(sends=[Send("read", {"item": n}) for n in range(2)])

    def read(state):
        return {"done": f"{1 // state['item']} read"}

    graph = graph_of("batch", Batch, plan)
    graph.add_node(read, on_error=on_error)
    return graph


def foreman_graph():
    def delegate(state):
        return {"done": eventgraph.run_graph(batch_graph({"done": "unread"}), {})["done"]}

    return graph_of("foreman", Batch, delegate)


# A gate, for what-ifs that change a route or a result


def gate_graph():
    def weigh(state, ctx):
        return {"done": [ctx.effect("weigh", str, side) for side in ("left", "right")]}

    routes = [["weigh"], [END], ["enter", "weigh"]]
    graph = Graph(Batch, name="gate")
    graph.add_node(weigh)
    graph.add_node("enter", lambda state: {"done": "entered"}, wait_for=[START, "weigh"])
    graph.add_conditional_edges(START, lambda state: routes[state["item"]])
    graph.add_edge("weigh", "enter")
    return graph


# A diary, whose snapshots link to each other


def diary_graph():
    def write(state):
        return {"done": f"Day {len(state['done'])}. " * 20}

    return graph_of("diary", Batch, write)


# A counter, which is posted to while it runs


def counter_graph(meanwhile=lambda ctx: None, name="counter"):
    def serve(state, ctx):
        ctx.effect("serve", lambda: meanwhile(ctx))
        return {"done": f"served {state['item']}"}

    def tidy(state):
        return None

    return graph_of(name, Batch, serve, tidy)


def run_and_stop(location):
    """Its process stops within an effect, so that mail is held for it until it is killed."""

    def stop(_ctx):
        print("stopping", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)

    eventgraph.Engine(counter_graph(stop), location).run({"item": 1}, thread="crashed")


# Workflows


@eventgraph.step(repeatable=True)
def restock(basket: list[str]) -> None:
    basket.append("tea")


@eventgraph.step(repeatable=True)
async def price(item: str) -> int:
    await asyncio.sleep(0)
    return len(item)


@eventgraph.workflow(name="shop")
async def shop(user: str) -> str:
    restock(basket := ["milk"])
    prices = await asyncio.gather(*map(price, basket))
    await eventgraph.memory.aupdate(("users", user), "visits", lambda n: n + 1, default=0)
    return f"{basket} for {sum(prices)}: {eventgraph.interrupt('Pay?', returns=bool)}"


def slip_graph():
    """It forgets to await, so its effect is refused."""

    def slip(state, ctx):
        ctx.effect("nap", lambda: asyncio.sleep(0))

    return graph_of("slip", Batch, slip, slip={"interrupt_after": True})


def chatter(http, url):
    @eventgraph.workflow(name="chatter")
    def chat() -> str:
        messages = [{"role": "user", "content": PAGE[:600]}]
        for _ in range(2):
            body = {"model": "m", "messages": messages}
            reply = http.post(f"{url}/chat/completions", json=body).json()["choices"][0]["message"]
            messages = [*messages, {"role": "assistant", "content": reply["content"]}]
            messages.append({"role": "user", "content": "Go on."})
        return http.get(f"{url}/pages").json()["page"]

    return chat


def pair_graph():
    """Two effects are in flight together, and then two calls want one place of a shared limit."""
    both = threading.Barrier(2, timeout=60)

    def work(ctx):
        def write():
            both.wait()
            (ctx.workspace / ctx.node).write_text(ctx.node)

        ctx.effect("write", write, repeatable=True)
        both.wait()
        ctx.effect("print", threading.Event().wait, 0.3, repeatable=True)

    graph = Graph(Batch, name="pair")
    for name in "left", "right":
        graph.add_node(name, lambda state, ctx: work(ctx))
        graph.add_edge(START, name)
    return graph


# Agents


@tool(approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return f"Refunded {order}."


@tool(approval=True)
def close(order: int) -> str:
    """Close an order."""
    return f"Closed {order}."


def agent_graph():
    """It has a subagent write a file, refunds twice, and closes the order."""
    plan = [
        ToolCall("task", {"subagent_type": "scribe", "description": "Write."}, "c0"),
        ToolCall("refund", {"order": 1}, "c1"),
        ToolCall("refund", {"order": 2}, "c2"),
        ToolCall("close", {"order": 2}, "c3"),
    ]
    write = ToolCall("write_file", {"path": "note.txt", "content": "Noted."}, "c0")

    def reply(request):
        results = [each.content for each in request.messages if each.role == "tool"]
        calls = [write] if request.tools[0].name == "write_file" else plan
        left = calls[len(results) :]
        message = Message("assistant", "" if left else " ".join(results), tool_calls=left[:1])
        return Reply(
            message, usage=Usage(10, 5, cache_write_tokens=3), server="http://127.0.0.1/v1"
        )

    writes = [each for each in workspace_tools() if each.spec.name == "write_file"]
    scribe = TypedAgent("scribe", "Writes.", tools=writes)
    provider = ScriptedProvider(repeat(reply))
    return create_react_graph(provider, [refund, close], subagents=[scribe], name="agent")


def critic_graph():
    """One model call, with the fields that no other has. Its provider tries again by itself."""
    media = [
        Media("image/png", b"\x89PNG", "a.png", detail="low"),
        Media("image/png", url="http://127.0.0.1/a.png"),
    ]
    call = ToolCall("look", {}, "c1", "Its arguments are no JSON.", {"signature": "s"})
    thought = Thought("Hm.", "reasoning", server="http://127.0.0.1/v1", data={"id": "r1"})
    messages = [
        Message("user", "Judge these.", name="ada", media=media, id="m1"),
        Message("assistant", "I wi", tool_calls=[call], thoughts=[thought], partial=True),
        Message("tool", "It failed.", tool_call_id="c1", is_error=True),
    ]
    settings = Settings(top_p=0.9, stop=["\n"], tool_choice="none", extra={"seed": 1})

    def reply(_request):
        on_retry.get()(ModelRetry(1, "It is overloaded.", 503, 0))
        return '"Fine."'

    def judge(state, ctx):
        request = Request(messages, settings=settings, schema={"type": "string"})
        return {"done": call_model(ctx, ScriptedProvider([reply]), request).message.content}

    return graph_of("critic", Batch, judge)


def mail_app():
    """Two parallel nodes take a message each. The second waits until the first has finished."""
    from langgraph.graph import MessagesState, StateGraph

    def first(state):
        return {"messages": ("ai", eventgraph.receive("orders"))}

    def second(state):
        threading.Event().wait(0.3)
        return first(state)

    builder = StateGraph(MessagesState).add_node(first).add_node(second)
    return builder.set_entry_point("first").set_entry_point("second")


def langgraph_app():
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.types import interrupt

    def desk(state):
        return {"messages": ("ai", f"Refund: {interrupt('Refund it?')}.")}

    return StateGraph(MessagesState).add_node(desk).set_entry_point("desk")
