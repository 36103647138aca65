"""Time a workflow's steps beside the floor and DBOS, and resuming after many of them.

    make bench-workflows [ARGS="--steps 2000 --samples 5 --dir /on/a/real/disk"]

A step that is not repeatable needs two flushes: its start before the function runs, and its result
before the workflow sees it. The floor makes those with bare apsw. DBOS stores only the result, and
is left out if it is not installed. Each sample is a fresh process, and the fastest counts. The
program fails if a target is missed.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import apsw
import msgspec

import eventgraph

FLOOR_RATIO_MAX = 1.5
RESUME_STEPS, RESUME_S_MAX = 10_000, 1.0
GROWTH_MAX = 1.5
"""How many times more a step may cost to resume, in a run that is four times as long."""

_PRAGMAS = ("PRAGMA journal_mode = WAL", "PRAGMA synchronous = FULL")


class Sample(NamedTuple):
    wall: float
    cpu: float


Case = Callable[[Path, int], Sample]


def _timed(run: Callable[[], int], expected: int) -> Sample:
    wall, cpu = time.perf_counter(), time.process_time()
    result = run()
    sample = Sample(time.perf_counter() - wall, time.process_time() - cpu)
    if result != expected:
        raise AssertionError(f"It counted to {result}, not {expected}.")
    return sample


@eventgraph.step
def increment(n: int) -> int:
    return n + 1


@eventgraph.step
async def aincrement(n: int) -> int:
    return n + 1


@eventgraph.workflow
def count(steps: int, pause: bool = False) -> int:
    n = 0
    while n < steps:
        n = increment(n)
    if pause:
        eventgraph.interrupt("Go on?")
    return n


@eventgraph.workflow
async def acount(steps: int, pause: bool = False) -> int:
    n = 0
    while n < steps:
        n = await aincrement(n)
    if pause:
        eventgraph.interrupt("Go on?")
    return n


def floor(path: Path, steps: int) -> Sample:
    db, encode = apsw.Connection(str(path)), msgspec.json.Encoder().encode
    for statement in (*_PRAGMAS, "CREATE TABLE log (step INTEGER, body BLOB)"):
        db.execute(statement).fetchall()

    def run() -> int:
        n = 0
        while n < steps:
            db.execute("INSERT INTO log VALUES (?, ?)", (n, encode({"started": {"n": n}})))
            n += 1
            db.execute("INSERT INTO log VALUES (?, ?)", (n, encode({"result": n})))
        return n

    return _timed(run, steps)


def dbos(path: Path, steps: int) -> Sample:
    from common import Setup
    from peer_dbos import Adapter

    adapter = Adapter(Setup(path, "full"))
    try:
        return _timed(adapter.loop(steps), steps)
    finally:
        adapter.close()


def ours(path: Path, steps: int, flow: eventgraph.Graph = count) -> Sample:
    with eventgraph.Engine(flow, path) as engine:
        return _timed(lambda: engine.run({"steps": steps}).values["result"], steps)


def ours_async(path: Path, steps: int) -> Sample:
    return ours(path, steps, acount)


def ours_on_async_engine(path: Path, steps: int) -> Sample:
    with asyncio.Runner() as runner:
        engine = eventgraph.AsyncEngine(acount, path)
        sample = _timed(lambda: runner.run(engine.run({"steps": steps})).values["result"], steps)
        runner.run(engine.close())
    return sample


def resume(path: Path, steps: int, flow: eventgraph.Graph = count) -> Sample:
    """A new engine reads the log, and runs the workflow from its top to its end."""
    with eventgraph.Engine(flow, path, durability="normal") as engine:
        engine.run({"steps": steps, "pause": True}, thread="t")
    with eventgraph.Engine(flow, path) as engine:
        return _timed(lambda: engine.resume("t", True).values["result"], steps)


def resume_async(path: Path, steps: int) -> Sample:
    return resume(path, steps, acount)


def _sample(case: Case, steps: int, parent: str | None) -> Sample:
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        ProcessPoolExecutor(1, get_context("spawn")) as process,
    ):
        return process.submit(case, Path(folder, "log.db"), steps).result()


def _best(cases: list[Case], steps: int, options: argparse.Namespace) -> dict[Case, Sample]:
    """The cases take turns, so that a slow spell of the disk falls on all of them."""
    rounds = [[_sample(case, steps, options.dir) for case in cases] for _ in range(options.samples)]
    best = {}
    for case, samples in zip(cases, zip(*rounds, strict=True), strict=True):
        best[case] = wall, cpu = Sample(*map(min, zip(*samples, strict=True)))
        print(f"{case.__name__:22}{steps:8,}{wall:10.3f}{cpu:10.3f}", flush=True)
    return best


def _running_targets(options: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    """Each figure in words, and whether it meets its target."""
    cases, peers = [ours, ours_async, ours_on_async_engine], [dbos] if find_spec("dbos") else []
    best = _best([floor, *peers, *cases], options.steps, options)
    for case in cases:
        ratio = best[case].wall / best[floor].wall
        yield f"{case.__name__} takes {ratio:.2f}x the floor's time", ratio <= FLOOR_RATIO_MAX
        for peer in peers:
            ratio = best[case].wall / best[peer].wall
            yield f"{case.__name__} takes {ratio:.2f}x DBOS's time", ratio < 1


def _resuming_targets(options: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    cases: list[Case] = [resume, resume_async]
    short, long = (_best(cases, steps, options) for steps in (RESUME_STEPS, 4 * RESUME_STEPS))
    for case in cases:
        wall, growth = short[case].wall, long[case].cpu / short[case].cpu / 4
        yield f"{case.__name__} takes {wall:.2f} s", wall < RESUME_S_MAX
        yield f"{case.__name__} costs {growth:.2f}x a step at 4x the steps", growth <= GROWTH_MAX


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--dir", help="where the logs go, in place of the temporary folder")
    parser.add_argument("--only", choices=["run", "resume"])
    options = parser.parse_args()
    print(f"{'':22}{'steps':>8}{'wall s':>10}{'CPU s':>10}")
    parts = {"run": _running_targets, "resume": _resuming_targets}
    targets = dict(
        t for name, part in parts.items() if options.only in (None, name) for t in part(options)
    )
    for figure, is_met in targets.items():
        print("ok    " if is_met else "MISSED", figure)
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    main()
