"""The rows of `growth.py` that run graphs. Each gives the CPU seconds of one unit of its job."""

import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import measure
import ours
from batches import microseconds_per_send
from common import THREAD, Message, Row, Setup, Sync
from measure import timed

from eventgraph import END, START, Channel, Command, Engine, Graph, Send, Worker, merge


@contextmanager
def adapter(sync: Sync = "full") -> Iterator[ours.Adapter]:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(ours.Adapter(Setup(Path(folder) / "bench.db", sync))) as peer,
    ):
        yield peer


def workload(name: str, size: int) -> float:
    with adapter() as peer:
        return measure.OPERATIONS[name](peer, size)["cpu_s"] / size


def custom_reducer(size: int) -> float:
    """The chat through `old + new`, less the time spent in that function."""
    copying = 0.0

    def concatenate(old: list[Message], new: list[Message]) -> list[Message]:
        nonlocal copying
        began = time.thread_time()
        both = old + new
        copying += time.thread_time() - began
        return both

    class Chat(ours.Counter):
        items: Annotated[list[Message], concatenate]

    with adapter() as peer:
        peer.chat_schema = Chat
        return (measure.chat(peer, size)["cpu_s"] - copying) / size


def fill(peer: ours.Adapter, threads: int) -> None:
    run = peer.short()
    for number in range(threads):
        run(f"old{number}")


def crowded(threads: int) -> float:
    """`short` in a file that holds so many threads already."""
    with adapter("normal") as filler:
        fill(filler, threads)
        with closing(ours.Adapter(Setup(filler.setup.path, "full"))) as peer:
            return measure.short(peer, 500)["cpu_s"] / 500


def open_and_read(path: Path) -> None:
    with ours.Log(path) as log:
        log.state(THREAD)


def reopen(steps: int) -> float:
    """The mean over threads of about this length, since it varies with the last snapshot."""
    times = []
    with adapter("normal") as peer:
        peer.loop(steps)()
        for _ in range(20):
            steps += 17
            times.append(timed(partial(open_and_read, peer.setup.path))[1]["cpu_s"])
            engine = ours.Engine(ours.looping(ours.Counter, ours.increment, steps), peer.log)
            engine.run(thread=THREAD)
    return sum(times) / len(times)


def peak_bytes(threads: int) -> float:
    with adapter("normal") as peer:
        fill(peer, threads)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def fanning_out(width: int, work: Callable[..., Any], **channels: Channel) -> Engine:
    graph = Graph({"i": Channel(int), **channels})
    graph.add_node("split", lambda _: Command(sends=[Send("work", {"i": i}) for i in range(width)]))
    graph.add_node("work", work)
    graph.add_edge(START, "split")
    return Engine(graph, ":memory:")


def dict_reducer(key: Callable[[int], Any], width: int) -> float:
    """Sends into a dict through `{**old, **new}`, less the time spent in that function."""
    copying = 0.0

    def union(old: dict[str, int], new: dict[str, int]) -> dict[str, int]:
        nonlocal copying
        began = time.thread_time()
        both = {**old, **new}
        copying += time.thread_time() - began
        return both

    out = Channel(dict, reducer=union)
    with fanning_out(width, lambda state: {"out": {key(state["i"]): 1}}, out=out) as engine:
        return (timed(engine.run)[1]["cpu_s"] - copying) / width


def merging(steps: int) -> float:
    """Each step merges one key."""
    graph = Graph({"i": Channel(int, initial=0), "out": Channel(reducer=merge)})
    graph.add_node("a", lambda state: {"i": state["i"] + 1, "out": {f"k{state['i']}": {"a": 1}}})
    graph.add_edge(START, "a")
    graph.add_conditional_edges("a", lambda state: "a" if state["i"] < steps else END)
    with Engine(graph, ":memory:") as engine:
        return timed(lambda: engine.run(max_steps=steps))[1]["cpu_s"] / steps


def answering(questions: int) -> float:
    """One of a step's open questions at a time."""
    with fanning_out(questions, lambda state, ctx: ctx.interrupt(state["i"]) and None) as engine:
        asked = engine.run().interrupts[:10]
        return timed(lambda: [engine.resume(each, True) for each in asked])[1]["cpu_s"] / 10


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


ROWS = {
    "loop": Row(partial(workload, "loop"), 1_000, "A step"),
    "fanout": Row(partial(workload, "fanout"), 1_000, "A Send"),
    "batch": Row(microseconds_per_send, 2_000, "A Send, if a tenth are skipped", scale=1),
    "chat": Row(partial(workload, "chat"), 1_000, "A message"),
    "custom": Row(custom_reducer, 1_000, "A message through `old + new`"),
    "dict": Row(partial(dict_reducer, str), 150, "A Send into `{**old, **new}`"),
    "dict_numbers": Row(partial(dict_reducer, int), 150, "The same, if its keys are numbers"),
    "merge": Row(merging, 500, "A step that merges a key"),
    "concurrent": Row(partial(workload, "concurrent"), 100, "A thread, all at once"),
    "react": Row(partial(workload, "react"), 100, "A turn"),
    "answers": Row(answering, 100, "One answer among open questions"),
    "sleepers": Row(beside_sleepers, 500, "A worker's job beside sleepers"),
    "crowded": Row(crowded, 1_000, "A new thread among others"),
    "reopen": Row(reopen, 1_000, "Opening a log and reading a thread of so many steps"),
    "peak": Row(peak_bytes, 1_000, "The process after so many threads", "MB", 1e-6),
}
