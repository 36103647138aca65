"""The simulation at length: `python -m tests.simulation [--mail] [--crashes N] [--seed S]`."""

import argparse
import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from itertools import count, islice

from tests.simulation import scenario
from tests.simulation.clockwork import simulate_clockwork
from tests.simulation.mail import MailScenario
from tests.simulation.scenario import Failure


def simulate(seed, kind):
    """Each seed draws a graph, and then a schedule with a limit, unless `kind` is given."""
    if kind:
        return scenario.simulate(seed, kind)
    return scenario.simulate(seed) + simulate_clockwork(seed)


def soak(kind, seeds, crashes, jobs):
    figures = Counter(failures=0)
    with ProcessPoolExecutor(jobs) as pool:
        running = set()
        while running or figures["crashes"] < crashes:
            if figures["crashes"] < crashes:
                running |= {
                    pool.submit(simulate, s, kind) for s in islice(seeds, jobs - len(running))
                }
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in done:
                try:
                    figures.update(future.result())
                except Failure as failure:
                    print(failure, flush=True)
                    figures["failures"] += 1
            if figures["failures"] >= 10:
                break
    return figures


def main():
    parser = argparse.ArgumentParser(description="Crash random graphs on a simulated disk.")
    parser.add_argument("--seed", type=int, help="run this seed alone, with its traceback")
    parser.add_argument("--first", type=int, default=random.randrange(10**9), help="first seed")
    parser.add_argument(
        "--mail", dest="kind", action="store_const", const=MailScenario, help="draw mail instead"
    )
    parser.add_argument("--crashes", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    given = parser.parse_args()
    began = time.monotonic()
    if given.seed is None:
        print(f"Simulation, from seed {given.first}", flush=True)
        figures = soak(given.kind, count(given.first), given.crashes, given.jobs)
    else:
        figures = simulate(given.seed, given.kind)
    for name, figure in [*sorted(figures.items()), ("seconds", round(time.monotonic() - began))]:
        print(f"{figure:>9,}  {name}")
    return bool(figures["failures"])


if __name__ == "__main__":
    sys.exit(main())
