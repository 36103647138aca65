"""Time the commands on a large log, each in a fresh process, with its peak memory.

    python tests/bench/large_log.py [--events 1000000] [--log FILE]

A FILE that exists is used as it is; otherwise it is built and kept. `build` serves other
benchmarks too. Needs Linux or macOS.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from eventgraph import END, START, Channel, Engine, Graph, Log

LONG_THREAD = "long"
EVENTS_PER_STEP = 5
EVENTS_PER_SHORT_THREAD = 19

_SHORT_STEPS = 3
_ASKING_EVERY = 100
_SAMPLES = 3
_WORDS = [f"{a}{b}{c}" for a in "bdfgklmnprst" for b in ("an", "el", "is", "or") for c in "aeiou"]


def build(path: Path, *, long_steps: int, short_threads: int) -> None:
    """Run one thread of `long_steps` steps, and many of three, through the real engine.

    Each step writes `count` and a line of prose to `note`, which ends "ticket-THREAD-STEP". One
    short thread in a hundred stops at a question.
    """
    with Engine(_graph(), path, durability="normal") as engine:
        if long_steps:
            engine.run({"steps": long_steps}, thread=LONG_THREAD, max_steps=long_steps)
        for index in range(short_threads):
            asks = index % _ASKING_EVERY == 0
            engine.run({"steps": _SHORT_STEPS, "asks": asks}, thread=f"short-{index}")


def _graph() -> Graph:
    draw = random.Random(0)

    def work(state, ctx):
        count = state["count"] + 1
        if state["asks"] and count == state["steps"]:
            ctx.interrupt({"approve": state["note"]})
        prose = " ".join(draw.choices(_WORDS, k=12))
        return {"count": count, "note": f"{prose} ticket-{ctx.thread}-{count}."}

    channels = {
        "steps": Channel(int),
        "asks": Channel(bool, initial=False),
        "count": Channel(int, initial=0),
        "note": Channel(str),
    }
    graph = Graph(channels, name="tickets")
    graph.add_node("work", work)
    graph.add_edge(START, "work")
    graph.add_conditional_edges("work", lambda s: "work" if s["count"] < s["steps"] else END)
    return graph


def _measure(log: Path, arguments: list[str]) -> tuple[float, float]:
    """The seconds that a command takes, start-up included, and its peak memory in MB."""
    command = [sys.executable, "-m", "eventgraph", *arguments, "--db", str(log)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        remarks = child.stderr.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed:\n{remarks}")
    return time.perf_counter() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def _report(log: Path) -> None:
    with Log(log, readonly=True) as opened:
        middle = opened.state(LONG_THREAD).step // 2
    Path(f"{log}-search").unlink(missing_ok=True)
    once = ["search builds-the-index", f"export {LONG_THREAD}", "verify"]
    repeated = [
        "threads --limit 50",
        "threads",
        "inbox",
        f"show {LONG_THREAD}",
        f"show {LONG_THREAD} --at {middle}",
        f"blame {LONG_THREAD} note --limit 50",
        "blame short-1 note",
        f"search ticket-{LONG_THREAD}-{middle}.",
        f"search {_WORDS[0]}",
    ]
    print(f"{'command':<32}{'seconds':>9}{'peak MB':>9}")
    for command in [*once, *repeated]:
        samples = _SAMPLES if command in repeated else 1
        seconds, megabytes = min(_measure(log, command.split()) for _ in range(samples))
        print(f"{command:<32}{seconds:>9.2f}{megabytes:>9.0f}", flush=True)
    for file in (log, Path(f"{log}-search")):
        print(f"{file.name}: {file.stat().st_size / 1e6:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--threads", type=int, help="Short ones. Default: one for 100 events.")
    parser.add_argument("--log", type=Path)
    options = parser.parse_args()
    short = options.events // 100 if options.threads is None else options.threads
    steps = max((options.events - short * EVENTS_PER_SHORT_THREAD) // EVENTS_PER_STEP, 2)
    with tempfile.TemporaryDirectory() as folder:
        log = options.log or Path(folder, "large.db")
        if not log.exists():
            print(f"Building a thread of {steps:,} steps and {short:,} short ones", flush=True)
            # In another process, since a child's peak memory starts at its parent's.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(build, log, long_steps=steps, short_threads=short).result()
        _report(log)


if __name__ == "__main__":
    main()
