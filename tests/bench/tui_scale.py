"""Time the installed `eventgraph tui` on large logs, through a 120x30 pseudo-terminal.

    python -m tests.bench.tui_scale [--folder FOLDER] [--scale 1.0] [--logs NAME...]

A time runs from the start of the process, or from a key, until the terminal has been sent the
result. Logs that FOLDER already holds are used as they are. Needs Linux or macOS.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from eventgraph import END, START, Channel, Engine, Graph, Log, append
from tests.bench import large_log
from tests.tui.terminal import Terminal

_SURVEY_S_MAX = 1800
_STARTS = 3
_SCRUBS = 100
_TABS = {"o": "[Call]", "s": "[State]", "d": "[Diff]", "b": "[Blame]", "t": "[Chat]"}


def build_threads(path: Path, scale: float) -> None:
    large_log.build(path, long_steps=0, short_threads=int(100_000 * scale))


def build_events(path: Path, scale: float) -> None:
    steps = int(1_000_000 * scale) // large_log.EVENTS_PER_STEP
    large_log.build(path, long_steps=steps, short_threads=0)


def build_chat(path: Path, scale: float) -> None:
    """A state that only grows."""
    count = int(10_000 * scale)

    def speak(_state, ctx):
        role = "user" if ctx.step % 2 else "assistant"
        return {"messages": [{"role": role, "content": f"Message {ctx.step}. " + "word " * 40}]}

    graph = Graph({"messages": Channel(list[dict[str, str]], reducer=append)}, name="chat")
    graph.add_node("speak", speak)
    graph.add_edge(START, "speak")
    graph.add_conditional_edges("speak", lambda s: "speak" if len(s["messages"]) < count else END)
    with Engine(graph, path, durability="normal") as engine:
        engine.run(thread="chat", max_steps=count)


_LOGS = {
    "threads": (build_threads, "o"),
    "events": (build_events, "osdb"),
    "chat": (build_chat, "otdb"),
}


def _timed(terminal: Terminal, keys: str, *texts: str) -> float:
    began = time.perf_counter()
    terminal.type(keys)
    terminal.expect(*texts)
    return time.perf_counter() - began


def _start(path: Path, *thread: str, until: tuple[str, ...]) -> tuple[Terminal, float]:
    began = time.perf_counter()
    terminal = Terminal("tui", *thread, "--db", path)
    terminal.expect(*until)
    return terminal, time.perf_counter() - began


def _scrub(terminal: Terminal, last: int) -> list[float]:
    """Back and forth from the middle, where nothing has been read yet."""
    step = max(last // 2, 1)
    terminal.type(":")
    terminal.expect("Go to")
    _timed(terminal, f"{step}\r", f"step {step:,} of")
    seconds, reach = [], min(step, _SCRUBS // 2)
    for key, way in ([("h", -1)] * reach + [("l", 1)] * reach) * (_SCRUBS // (2 * reach)):
        step += way
        seconds.append(_timed(terminal, key, f"step {step:,} of"))
    _timed(terminal, "F", f"step {last:,} of")
    return seconds


def _report(name: str, path: Path, tabs: str) -> None:
    with Log(path, readonly=True) as log:
        newest = log.threads(limit=1)[0]
    last = newest.step
    starts, opens, scrubs, peaks = [], [], {}, []
    for run in range(_STARTS):
        terminal, seconds = _start(path, until=("FINDING", " steps"))  # The findings follow.
        with terminal:
            starts.append(seconds)
            if run == 0:  # The most that it holds is known once every thread has been assessed.
                _timed(terminal, "/", "Filter")
                terminal.type("has:error\r")
                terminal.expect("No thread matches", timeout_s=_SURVEY_S_MAX)
            peaks.append(terminal.quit()[1])
        terminal, seconds = _start(path, newest.thread, until=(f"step {last:,} of",))
        with terminal:
            opens.append(seconds)
            for tab in tabs if run == 0 else "":
                _timed(terminal, "e", "[Event]")
                _timed(terminal, tab, _TABS[tab])
                scrubs[_TABS[tab].strip("[]")] = _scrub(terminal, last)
            peaks.append(terminal.quit()[1])
    p95 = {tab: statistics.quantiles(each, n=20)[-1] * 1000 for tab, each in scrubs.items()}
    scrubbing = ", ".join(f"{tab} {ms:.0f}" for tab, ms in p95.items())
    waits = "".join(f"{statistics.median(each):>14.2f}" for each in (starts, opens))
    print(f"{name:<9}{waits}{max(peaks):>9.0f}  {scrubbing}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="Where to keep the logs.")
    parser.add_argument("--scale", type=float, default=1.0, help="Of the logs' sizes.")
    parser.add_argument("--logs", choices=_LOGS, nargs="+", default=list(_LOGS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        waits = f"{'first screen s':>14}{'open thread s':>14}"
        print(f"{'log':<9}{waits}{'peak MB':>9}  scrub ms, 95th percentile")
        for name in options.logs:
            build, tabs = _LOGS[name]
            if not (path := folder / f"{name}.db").exists():
                # In another process, since a child's peak memory starts at its parent's.
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    pool.submit(build, path, options.scale).result()
            _report(name, path, tabs)


if __name__ == "__main__":
    main()
