"""Rows of `growth.py` for work that could grow with the square of a step or of a queue."""

import time
from collections.abc import Callable
from typing import Any

from batches import microseconds_per_send
from measure import timed

from eventgraph import END, START, Channel, Command, Engine, Graph, Send, Worker, merge


def fanning_out(width: int, work: Callable[..., Any], **channels: Channel) -> Engine:
    graph = Graph({"i": Channel(int), **channels})
    graph.add_node("split", lambda _: Command(sends=[Send("work", {"i": i}) for i in range(width)]))
    graph.add_node("work", work)
    graph.add_edge(START, "split")
    return Engine(graph, ":memory:")


def dict_reducer(width: int) -> float:
    """Sends into a dict through `{**old, **new}`, less the time spent in that function."""
    copying = 0.0

    def union(old: dict[str, int], new: dict[str, int]) -> dict[str, int]:
        nonlocal copying
        began = time.perf_counter()
        both = {**old, **new}
        copying += time.perf_counter() - began
        return both

    out = Channel(dict, reducer=union)
    with fanning_out(width, lambda state: {"out": {f"k{state['i']}": 1}}, out=out) as engine:
        return (timed(engine.run)[1]["wall_s"] - copying) / width


def merging(steps: int) -> float:
    """Each step merges one key."""
    graph = Graph({"i": Channel(int, initial=0), "out": Channel(reducer=merge)})
    graph.add_node("a", lambda state: {"i": state["i"] + 1, "out": {f"k{state['i']}": {"a": 1}}})
    graph.add_edge(START, "a")
    graph.add_conditional_edges("a", lambda state: "a" if state["i"] < steps else END)
    with Engine(graph, ":memory:") as engine:
        return timed(lambda: engine.run(max_steps=steps))[1]["wall_s"] / steps


def answering(questions: int) -> float:
    """One of a step's open questions at a time."""
    with fanning_out(questions, lambda state, ctx: ctx.interrupt(state["i"]) and None) as engine:
        asked = engine.run().interrupts[:10]
        return timed(lambda: [engine.resume(each, True) for each in asked])[1]["wall_s"] / 10


def beside_sleepers(sleepers: int) -> float:
    """A worker's job, in a log where so many threads sleep."""
    graph = Graph({"sleeps": Channel(bool)}, name="jobs")
    graph.add_node("a", lambda state, ctx: ctx.sleep(86_400) if state["sleeps"] else None)
    graph.add_edge(START, "a")
    with Engine(graph, ":memory:") as engine:
        for _ in range(sleepers):
            engine.run({"sleeps": True}, park=True)
        with Worker(engine):
            engine.wait(engine.submit().thread)
            _, sample = timed(lambda: [engine.wait(engine.submit().thread) for _ in range(20)])
    return sample["cpu_s"] / 20


ROWS: dict[str, tuple[Callable[[int], float], int, int, str, float]] = {
    "dict": (dict_reducer, 150, 1_500, "us a Send", 1e6),
    "merge": (merging, 500, 5_000, "us a step", 1e6),
    "answers": (answering, 100, 1_000, "us an answer", 1e6),
    "sleepers": (beside_sleepers, 1_000, 10_000, "us CPU a job", 1e6),
    "batch": (microseconds_per_send, 6_400, 64_000, "us CPU a Send", 1),
}
