"""The rows of `growth.py` that read a log. Each gives the CPU seconds of one unit of its job."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common import TEXT, THREAD, Row, look_up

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
    def cost(size: int) -> float:
        with new_log() as log:
            fill(log, size)
            return cpu_s(lambda: job(log)) / size

    return cost


def once(fill: Callable[[Log, int], None], job: Job) -> Callable[[int], float]:
    """For a job that the size should not change. It is the least of a few calls."""

    def cost(size: int) -> float:
        with new_log() as log:
            fill(log, size)
            return min(cpu_s(lambda: job(log)) for _ in range(5))

    return cost


def fork_of_fork(size: int) -> float:
    with new_log() as log:
        return cpu_s(lambda: chain(log, size)) / size


def replay(size: int) -> float:
    with new_log() as log:
        agent_turn(log, size)
        return cpu_s(lambda: debug.replay(agent(size), log, THREAD)) / size


def strict(size: int) -> float:
    with new_log() as log:
        profiles = []

        def guarded(model: ScriptedProvider) -> Any:
            profiles.append(StrictRuntimeProfile(model, log, max_input_tokens=10**9))
            return profiles[0].provider

        engine = Engine(agent(size, guarded), log)
        profiles[0].attach(engine, owner="owner", stepper=Stepper())
        return cpu_s(lambda: engine.run({"messages": TEXT}, max_steps=10 * size)) / (size + 1)


def blaming(path: str) -> Job:
    return lambda log: debug.blame(log, THREAD, path)


def read_state(log: Log) -> None:
    log.state(THREAD)


ROWS = {
    "state": Row(per_unit(chat, read_state), 300, "A message of a chat that is read"),
    "state_agent": Row(per_unit(agent_turn, read_state), 30, "A tool round of a turn that is read"),
    "history": Row(per_unit(chat, lambda log: log.history(THREAD)), 300, "A step"),
    "effects": Row(
        per_unit(agent_turn, lambda log: sum(1 for _ in log.effects(THREAD))), 30, "A tool round"
    ),
    "verify": Row(per_unit(chat, debug.verify), 300, "A step"),
    "verify_agent": Row(per_unit(agent_turn, debug.verify), 30, "A tool round"),
    "verify_forks": Row(per_unit(forked, debug.verify), 200, "A step, with a fork for every 20"),
    "redact_forks": Row(per_unit(forked, lambda log: debug.redact(log, SECRET)), 200, "The same"),
    "stats_forks": Row(per_unit(forked, debug.stats), 200, "The same"),
    "triage_forks": Row(per_unit(forked, debug.triage), 200, "The same"),
    "fork_chain": Row(fork_of_fork, 20, "A fork of a fork, and its 10 steps"),
    "read_chain": Row(once(chain, read_state), 20, "Reading the last of those"),
    "verify_chain": Row(per_unit(chain, debug.verify), 20, "One of those"),
    "triage_chain": Row(per_unit(chain, debug.triage), 20, "The same"),
    "replay": Row(replay, 30, "A tool round"),
    "strict": Row(strict, 10, "A model call under a strict profile"),
    "search_one": Row(
        once(crowd, lambda log: debug.search(log, "word", thread=THREAD)),
        200,
        "A search in one of the threads",
    ),
    "blame": Row(per_unit(chat, blaming("x")), 300, "A write to a list"),
    "blame_item": Row(per_unit(chat, blaming("x[1]")), 300, "The same, for one item"),
    "blame_key": Row(per_unit(table, blaming("x.k1")), 300, "A write to a dict, for one key"),
    "diff": Row(
        per_unit(twins, lambda log: debug.diff_threads(log, THREAD, "twin")), 200, "A step"
    ),
    "why": Row(per_unit(agent_turn, lambda log: debug.why(log, THREAD)), 30, "A tool round"),
    "triage": Row(per_unit(crowd, debug.triage), 100, "A thread"),
    "threads": Row(once(crowd, lambda log: log.threads(limit=50)), 200, "A page of the threads"),
    "inbox": Row(per_unit(questions, lambda log: log.inbox()), 100, "A question"),
    "export": Row(per_unit(chat, round_trip), 200, "A step, exported and imported"),
    "export_large": Row(per_unit(document, round_trip), 20, "The same, if it edits a large text"),
}
