"""The rows of `growth.py` that read a log. Each gives the CPU seconds of one unit of its job."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common import TEXT, THREAD, look_up

from eventgraph import END, START, Channel, Engine, Graph, Log, add, append, debug, merge
from eventgraph.agents import create_react_graph
from eventgraph.models import ScriptedProvider, ToolCall
from eventgraph.strict import Stepper, StrictRuntimeProfile

Job = Callable[[Log], object]
SECRET = "sk-live-81xWv47"


def cpu_s(job: Callable[[], object]) -> float:
    began = time.process_time()
    job()
    return time.process_time() - began


@contextmanager
def new_log() -> Iterator[Log]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Log(Path(folder) / "bench.db", durability="normal") as log,
    ):
        yield log


def looping(channel: Channel, write: Callable[[Any, int], Any], steps: int) -> Graph:
    """Each run takes so many steps, which write to `x`."""
    graph = Graph({"n": Channel(int, reducer=add), "x": channel}, max_steps=steps + 1)
    graph.add_node("step", lambda state: {"n": 1, "x": write(state["x"], state["n"] or 0)})
    graph.add_edge(START, "step")
    graph.add_conditional_edges("step", lambda state: "step" if state["n"] % steps else END)
    return graph


def chatting(steps: int) -> Graph:
    return looping(Channel(list, reducer=append), lambda _, n: [{"text": f"{n} {TEXT}"}], steps)


def agent(rounds: int, model: Callable[[ScriptedProvider], Any] = lambda model: model) -> Graph:
    script = [*(ToolCall("look_up", {"key": str(n)}) for n in range(rounds)), "Done."]
    return create_react_graph(model(ScriptedProvider(script)), [look_up])


# Logs of a given size.


def chat(log: Log, size: int) -> None:
    Engine(chatting(size), log).run(thread=THREAD)


def table(log: Log, size: int) -> None:
    graph = looping(Channel(dict, reducer=merge), lambda _, n: {f"k{n}": TEXT}, size)
    Engine(graph, log).run(thread=THREAD)


def document(log: Log, size: int) -> None:
    """A text of 100 kB, of which each step rewrites a line."""
    lines = [f"{n} {TEXT}" for n in range(500)]

    def revise(_old: str, n: int) -> str:
        lines[n * 7 % len(lines)] = f"revision {n} {TEXT}"
        return "\n".join(lines)

    Engine(looping(Channel(str), revise, size), log).run(thread=THREAD)


def twins(log: Log, size: int) -> None:
    chat(log, size)
    Engine(chatting(size), log).run(thread="twin")


def forked(log: Log, size: int) -> None:
    """A fork for every 20 steps."""
    engine = Engine(looping(Channel(str), lambda _, n: SECRET if n == 1 else TEXT, size), log)
    engine.run(thread=THREAD)
    for step in range(20, size + 1, 20):
        engine.fork(THREAD, at=step)


def chain(log: Log, size: int) -> None:
    """Forks of forks, with 10 steps on each. The last is THREAD."""
    engine = Engine(looping(Channel(int), lambda _, n: n, 10), log)
    thread = engine.run().thread
    for left in reversed(range(size)):
        thread = engine.run(thread=engine.fork(thread, to=None if left else THREAD).thread).thread


def crowd(log: Log, size: int) -> None:
    engine = Engine(chatting(1), log)
    for thread in (THREAD, *(f"t{n}" for n in range(size))):
        engine.run(thread=thread)


def questions(log: Log, size: int) -> None:
    graph = Graph({"x": Channel(str)})
    graph.add_node("ask", lambda state, ctx: {"x": ctx.interrupt(TEXT)})
    graph.add_edge(START, "ask")
    engine = Engine(graph, log)
    for _ in range(size):
        engine.run()


def agent_turn(log: Log, size: int) -> None:
    Engine(agent(size), log).run({"messages": TEXT}, thread=THREAD, max_steps=10 * size)


# Jobs.


def round_trip(log: Log) -> None:
    with tempfile.TemporaryDirectory() as folder:
        debug.export_thread(log, THREAD, Path(folder) / "t.jsonl")
        debug.import_thread(log, Path(folder) / "t.jsonl", to="copy")


def per_unit(fill: Callable[[Log, int], None], job: Job) -> Callable[[int], float]:
    return _Row(fill, job, is_once=False)


def once(fill: Callable[[Log, int], None], job: Job) -> Callable[[int], float]:
    """For a job that the size should not change. It is the least of a few calls."""
    return _Row(fill, job, is_once=True)


class _Row:
    def __init__(self, fill: Callable[[Log, int], None], job: Job, *, is_once: bool) -> None:
        self.fill, self.job, self.is_once = fill, job, is_once

    def __call__(self, size: int) -> float:
        with new_log() as log:
            self.fill(log, size)
            if self.is_once:
                return min(cpu_s(lambda: self.job(log)) for _ in range(5))
            return cpu_s(lambda: self.job(log)) / size


def fork_of_fork(size: int) -> float:
    with new_log() as log:
        return cpu_s(lambda: chain(log, size)) / size


def replay(size: int) -> float:
    with new_log() as log:
        agent_turn(log, size)
        return cpu_s(lambda: debug.replay(agent(size), log, THREAD)) / size


def strict(size: int) -> float:
    """For each message that is sent, since every call reads and digests all of its request."""
    with new_log() as log:
        profiles = []

        def guarded(model: ScriptedProvider) -> Any:
            profiles.append(StrictRuntimeProfile(model, log, max_input_tokens=10**9))
            return profiles[0].provider

        engine = Engine(agent(size, guarded), log)
        profiles[0].attach(engine, owner="owner", stepper=Stepper())
        return cpu_s(lambda: engine.run({"messages": TEXT}, max_steps=10 * size)) / (size + 1) ** 2


# Name: (function, small size, unit). The large size is ten times that.
_SMALL: dict[str, tuple[Callable[[int], float], int, str]] = {
    "state": (per_unit(chat, lambda log: log.state(THREAD)), 500, "message"),
    "history": (per_unit(chat, lambda log: log.history(THREAD)), 300, "step"),
    "verify": (per_unit(chat, debug.verify), 300, "step"),
    "verify_forks": (per_unit(forked, debug.verify), 200, "step"),
    "redact_forks": (per_unit(forked, lambda log: debug.redact(log, SECRET)), 200, "step"),
    "fork_chain": (fork_of_fork, 20, "fork"),
    "read_chain": (once(chain, lambda log: log.state(THREAD)), 20, "read"),
    "verify_chain": (per_unit(chain, debug.verify), 20, "fork"),
    "replay": (replay, 40, "round"),
    "search_one": (
        once(crowd, lambda log: debug.search(log, "word", thread=THREAD)),
        200,
        "search",
    ),
    "strict": (strict, 10, "message"),
    "blame": (per_unit(chat, lambda log: debug.blame(log, THREAD, "x")), 300, "write"),
    "blame_key": (per_unit(table, lambda log: debug.blame(log, THREAD, "x.k1")), 300, "write"),
    "blame_item": (per_unit(chat, lambda log: debug.blame(log, THREAD, "x[1]")), 300, "write"),
    "diff": (per_unit(twins, lambda log: debug.diff_threads(log, THREAD, "twin")), 200, "step"),
    "why": (per_unit(agent_turn, lambda log: debug.why(log, THREAD)), 40, "round"),
    "effects": (per_unit(agent_turn, lambda log: sum(1 for _ in log.effects(THREAD))), 40, "round"),
    "state_agent": (per_unit(agent_turn, lambda log: log.state(THREAD)), 40, "round"),
    "verify_agent": (per_unit(agent_turn, debug.verify), 40, "round"),
    "triage": (per_unit(crowd, debug.triage), 100, "thread"),
    "stats": (per_unit(forked, debug.stats), 200, "step"),
    "threads": (once(crowd, lambda log: log.threads(limit=50)), 200, "page"),
    "inbox": (per_unit(questions, lambda log: log.inbox()), 100, "question"),
    "export": (per_unit(chat, round_trip), 300, "step"),
    "export_large": (per_unit(document, round_trip), 30, "step"),
}
ROWS = {
    name: (function, size, 10 * size, f"us a {unit}", 1e6)
    for name, (function, size, unit) in _SMALL.items()
}
