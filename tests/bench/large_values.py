"""Store 1 GB in values of 10 MB, and compare reading that log with one of small values.

    python tests/bench/large_values.py [--values 100] [--megabytes 10] [--kind bytes]

Each figure comes from a fresh process. It fails if storing takes 150 MB of memory or more. Needs
Linux or macOS.
"""

import argparse
import random
import resource
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from eventgraph import END, START, Channel, Engine, Graph, Log, add
from eventgraph.debug import verify

PEAK_MB_MAX = 150

_THREAD = "t"
_SMALL_BYTES = 100
_READS = {
    "threads": lambda log: log.threads(),
    "history": lambda log: log.history(_THREAD),
    "state": lambda log: log.state(_THREAD),
}


def _store(path: Path, count: int, size: int, kind: str) -> float:
    """Each step overwrites a channel with a value that has nothing in common with the last."""

    def fetch(state):
        draw = random.Random(state["n"]).randbytes
        return {"n": 1, "file": draw(size) if kind == "bytes" else draw(size // 2).hex()}

    graph = Graph({"n": Channel(int, reducer=add, initial=0), "file": Channel()})
    graph.add_node("fetch", fetch)
    graph.add_edge(START, "fetch")
    graph.add_conditional_edges("fetch", lambda state: "fetch" if state["n"] < count else END)
    began = time.perf_counter()
    with Engine(graph, path, durability="normal") as engine:
        result = engine.run(thread=_THREAD, max_steps=count)
    assert (result.values["n"], len(result.values["file"])) == (count, size)
    return time.perf_counter() - began


def _read(path: Path, name: str) -> float:
    with Log(path, readonly=True) as log:
        return min(timeit.repeat(lambda: _READS[name](log), number=1, repeat=10))


def _verify(path: Path) -> float:
    began = time.perf_counter()
    with Log(path, readonly=True) as log:
        assert verify(log).ok
    return time.perf_counter() - began


def _with_peak(job, *arguments) -> tuple[float, float]:
    seconds, peak = job(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def _measure(job, *arguments) -> tuple[float, float]:
    """The job's seconds, and its process's peak memory in MB."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_with_peak, job, *arguments).result()


def _print(name: str, large: tuple[float, float], small: tuple[float, float]) -> None:
    cells = (f"{seconds * 1000:>12,.2f}{peak:>9.0f}" for seconds, peak in (large, small))
    print(f"{name:<10}{''.join(cells)}", flush=True)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--values", type=int, default=100)
    parser.add_argument("--megabytes", type=int, default=10)
    parser.add_argument("--kind", choices=["bytes", "text"], default="bytes")
    given = parser.parse_args()
    print(f"{'':<10}{'large: ms':>12}{'peak MB':>9}{'small: ms':>12}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as folder:
        large, small = Path(folder, "large.db"), Path(folder, "small.db")
        stored = _measure(_store, large, given.values, given.megabytes * 10**6, given.kind)
        _print("store", stored, _measure(_store, small, given.values, _SMALL_BYTES, given.kind))
        for name in _READS:
            _print(name, _measure(_read, large, name), _measure(_read, small, name))
        _print("verify", _measure(_verify, large), _measure(_verify, small))
        print(f"The log of large values has {large.stat().st_size / 1e6:,.0f} MB.")
    return stored[1] >= PEAK_MB_MAX


if __name__ == "__main__":
    sys.exit(main())
