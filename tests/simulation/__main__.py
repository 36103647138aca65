"""The simulation at length: `python -m tests.simulation [--crashes N] [--jobs J]`.

Each seed draws one scenario. The run fails if a promise is broken, or if it is long and some kind
of event was in no log that a crash left. It prints its figures on SIGTERM and Ctrl-C too.
"""

import argparse
import gc
import logging
import os
import random
import signal
import sys
import textwrap
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from itertools import count, islice

from tests.simulation.clockwork import ClockworkScenario
from tests.simulation.contents import all_kinds
from tests.simulation.mail import MailScenario
from tests.simulation.scenario import Failure, Scenario, simulate
from tests.simulation.stories import STORIES

# Their number is prime, so a scenario that goes by the seed's remainder still sees each remainder.
_TURNS = [*[Scenario] * 12, *[MailScenario] * 3, *STORIES, ClockworkScenario]
_KINDS = {kind.name: kind for kind in _TURNS}
_LONG_RUN_CRASHES = 3000
_FAILURES_MAX = 10
_TALLY_S = 60


def run_seed(seed, given):
    began, kind = time.process_time(), _KINDS.get(given.only) or _TURNS[seed % len(_TURNS)]
    figures = simulate(seed, kind, sampled=not given.every_commit)
    figures[f"crashes in {kind.name}"] = figures["crashes"]
    figures["CPU ms"] = round((time.process_time() - began) * 1000)
    return figures


def soak(given):
    figures, seeds, stop = Counter(failures=0), count(given.first), threading.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: stop.set())
    print(f"Simulation, from seed {given.first}", flush=True)
    began = told = time.monotonic()
    with ProcessPoolExecutor(given.jobs, initializer=_prepare_worker) as pool:
        running = set()
        try:
            while not stop.is_set() and figures["failures"] < _FAILURES_MAX:
                if figures["crashes"] < given.crashes:
                    new = islice(seeds, given.jobs - len(running))
                    running |= {pool.submit(run_seed, seed, given) for seed in new}
                if not running:
                    break
                done, running = wait(running, timeout=1, return_when=FIRST_COMPLETED)
                for future in done:
                    try:
                        figures.update(future.result())
                    except Failure as failure:
                        print(failure, flush=True)
                        figures["failures"] += 1
                if time.monotonic() > told + _TALLY_S:
                    told = time.monotonic()
                    print(_summary(figures, told - began), flush=True)
        finally:
            missed = report(figures, time.monotonic() - began)
    must_cover = figures["crashes"] >= _LONG_RUN_CRASHES and not given.only
    return bool(figures["failures"] or stop.is_set() or (must_cover and missed))


def report(figures, seconds):
    """Gives the kinds of event that no crash left in a log."""
    for name in sorted(name for name in figures if isinstance(name, str)):
        print(f"{figures[name]:>11,}  {name}")
    held = {kind: figures["held", kind] for kind in sorted(all_kinds())}
    listed = ", ".join(f"{kind}={crashes:,}" for kind, crashes in held.items() if crashes)
    print(textwrap.fill(f"Crashes that left each kind of event in the log: {listed}", 100))
    if missed := [kind for kind, crashes in held.items() if not crashes]:
        print(textwrap.fill(f"In no log: {', '.join(missed)}", 100))
    covered = f"{len(held) - len(missed)} of {len(held)} kinds of event"
    print(f"{_summary(figures, seconds)}, {covered}", flush=True)
    return missed


def _summary(figures, seconds):
    each = figures["CPU ms"] / max(figures["crashes"], 1)
    return (
        f"{figures['crashes']:,} crashes and {figures['failures']} failures in {seconds:,.0f} s, "
        f"{each:.0f} ms of CPU a crash"
    )


def _prepare_worker():
    for number in signal.SIGTERM, signal.SIGINT:  # It ends its seed, and is then told to leave.
        signal.signal(number, signal.SIG_IGN)
    # Scenarios provoke these: a changed draft, and a run cut off before it awaits a tool.
    logging.getLogger("eventgraph").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    gc.freeze()
    gc.set_threshold(50_000)


def main():
    parser = argparse.ArgumentParser(description="Crash runs of every kind on a simulated disk.")
    parser.add_argument("--crashes", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--first", type=int, default=random.randrange(10**9), help="first seed")
    parser.add_argument("--seed", type=int, help="run this seed alone, with its traceback")
    parser.add_argument("--only", choices=_KINDS, help="draw no other kind of scenario")
    parser.add_argument(
        "--every-commit", action="store_true", help="crash each scenario at all of its commits"
    )
    given = parser.parse_args()
    if given.seed is None:
        return soak(given)
    began = time.monotonic()
    report(run_seed(given.seed, given), time.monotonic() - began)
    return 0


if __name__ == "__main__":
    sys.exit(main())
