"""Time `why` on a long thread, and `triage` on many, each as a command in a fresh process.

    python tests/bench/findings.py [--steps 10000] [--threads 10000] [--folder FOLDER]

Logs that FOLDER has already are used as they are. Needs Linux or macOS.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import eventgraph
from eventgraph import Engine, Usage
from eventgraph.agents import create_react_graph
from eventgraph.models import ScriptedProvider, ToolCall

_FAULTY_EVERY = 50


def get_order(order: int) -> str:
    """Get an order."""
    if order < 0:
        raise ValueError("no such order")
    return f"Order {order} has been shipped."


def build_agent(path: Path, steps: int) -> None:
    """One turn of `steps` steps, in whose middle a tool raises."""
    rounds = steps // 2
    calls = [ToolCall("get_order", {"order": -1 if n == rounds // 2 else n}) for n in range(rounds)]
    model = ScriptedProvider([*calls, "Done."], usage=Usage(200, 20))
    graph = create_react_graph(model, [get_order], max_model_calls=steps)
    with Engine(graph, path, durability="normal") as engine:
        engine.run({"messages": "Check them all."}, thread="long")


def build_workflow(path: Path, steps: int) -> None:
    """As many steps, of which the last raises."""
    fetch = eventgraph.step(get_order)

    @eventgraph.workflow
    def check_all() -> None:
        for order in range(steps - 1):
            fetch(order)
        with suppress(ValueError):
            fetch(-1)

    with Engine(check_all, path, durability="normal") as engine:
        engine.run(thread="long")


def build_tickets(path: Path, threads: int) -> None:
    """Runs of an agent with one tool call each, which raises in one run of fifty."""
    orders = (-1 if n % _FAULTY_EVERY == 0 else n for n in count())
    script = (said for n in orders for said in (ToolCall("get_order", {"order": n}), "Shipped."))
    graph = create_react_graph(ScriptedProvider(script, usage=Usage(200, 20)), [get_order])
    with Engine(graph, path, durability="normal") as engine:
        for number in range(threads):
            engine.run({"messages": f"Where is my order {number}?"}, thread=f"ticket-{number}")


def measure(title: str, path: Path, *arguments: str) -> list[dict]:
    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    command = [sys.executable, "-m", "eventgraph", *arguments, "--json", "--db", str(path)]
    cpu, wall = cpu_seconds(), time.perf_counter()
    lines = subprocess.check_output(command).splitlines()
    print(f"{title:<40} {cpu_seconds() - cpu:6.2f} s CPU {time.perf_counter() - wall:6.2f} s wall")
    return list(map(json.loads, lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--threads", type=int, default=10_000)
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for kind, build in ("agent", build_agent), ("workflow", build_workflow):
            if not (path := folder / f"{kind}-{args.steps}.db").exists():
                build(path, args.steps)
            found = measure(f"why, {kind} of {args.steps:,} steps", path, "why", "long")
            assert found[0]["name"] == "get_order"
        if not (path := folder / f"tickets-{args.threads}.db").exists():
            build_tickets(path, args.threads)
        Path(f"{path}-triage").unlink(missing_ok=True)
        measure("threads --limit 50", path, "threads", "--limit", "50")
        for title in f"triage, {args.threads:,} threads", "triage, from its cache":
            groups = measure(title, path, "triage")
            assert groups[0]["count"] == len(range(0, args.threads, _FAULTY_EVERY))


if __name__ == "__main__":
    main()
