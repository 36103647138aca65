"""What a unit of work costs eventgraph at ten times the size. `python growth.py [ROW ...]`"""

import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import growth_running
import measure
import ours
import reading
from common import THREAD, Message, Setup, Sync

SAMPLES = 3
REPEAT_FOR_S = 2


@contextmanager
def adapter(sync: Sync = "full") -> Iterator[ours.Adapter]:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(ours.Adapter(Setup(Path(folder) / "bench.db", sync))) as peer,
    ):
        yield peer


def workload(name: str, size: int) -> float:
    with adapter() as peer:
        return measure.OPERATIONS[name](peer, size)["wall_s"] / size


def custom_reducer(size: int) -> float:
    """The chat through `old + new`, less the time spent in that function."""
    copying = 0.0

    def concatenate(old: list[Message], new: list[Message]) -> list[Message]:
        nonlocal copying
        began = time.perf_counter()
        both = old + new
        copying += time.perf_counter() - began
        return both

    class Chat(ours.Counter):
        items: Annotated[list[Message], concatenate]

    with adapter() as peer:
        peer.chat_schema = Chat
        return (measure.chat(peer, size)["wall_s"] - copying) / size


def fill(peer: ours.Adapter, threads: int) -> None:
    run = peer.short()
    for number in range(threads):
        run(f"old{number}")


def crowded(threads: int) -> float:
    """`short` in a file that holds so many threads already."""
    with adapter("normal") as filler:
        fill(filler, threads)
        with closing(ours.Adapter(Setup(filler.setup.path, "full"))) as peer:
            return measure.short(peer, 500)["wall_s"] / 500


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
            times.append(measure.timed(partial(open_and_read, peer.setup.path))[1]["wall_s"])
            engine = ours.Engine(ours.looping(ours.Counter, ours.increment, steps), peer.log)
            engine.run(thread=THREAD)
    return sum(times) / len(times)


def memory(threads: int) -> float:
    with adapter("normal") as peer:
        fill(peer, threads)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


# Name: (function, small size, large size, unit, its scale).
ROWS: dict[str, tuple[Callable[[int], float], int, int, str, float]] = {
    "loop": (partial(workload, "loop"), 2_000, 20_000, "us a step", 1e6),
    "fanout": (partial(workload, "fanout"), 1_000, 10_000, "us a Send", 1e6),
    "chat": (partial(workload, "chat"), 2_000, 20_000, "us a message", 1e6),
    "custom": (custom_reducer, 2_000, 20_000, "us a message", 1e6),
    "concurrent": (partial(workload, "concurrent"), 200, 2_000, "us a thread", 1e6),
    "react": (partial(workload, "react"), 200, 2_000, "us a turn", 1e6),
    "crowded": (crowded, 10_000, 100_000, "us a thread", 1e6),
    "reopen": (reopen, 1_000, 100_000, "us", 1e6),
    "memory": (memory, 10_000, 100_000, "MB at the peak", 1),
    **reading.ROWS,
    **growth_running.ROWS,
}


def least(function: Callable[[int], Any], size: int) -> float:
    """Each sample is a fresh process."""
    samples, deadline = [], time.monotonic() + REPEAT_FOR_S
    while len(samples) < SAMPLES and time.monotonic() < deadline:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            samples.append(pool.submit(function, size).result())
    return min(samples)


def main(names: list[str]) -> None:
    for name in names or ROWS:
        function, small, large, unit, scale = ROWS[name]
        a, b = (least(function, size) * scale for size in (small, large))
        print(f"{name:13} {small:>7,}: {a:8,.1f}  {large:>7,}: {b:8,.1f} {unit:15} {b / a:.2f}x")


if __name__ == "__main__":
    main(sys.argv[1:])
