"""A CPU-bound fan-out on OS threads, on two processes, and on a two-worker Dask cluster.

Run from the top folder, with the `dask` extra: python -m tests.bench.cluster
"""

import logging
import os
import signal
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from distributed import Client, LocalCluster

from eventgraph import Engine
from tests.engine.heavy import fan_out

TASKS, ROUNDS, REPEATS = 16, 10_000_000, 3


def crunch(state):
    return {"done": sum(n * n % 7 for n in range(ROUNDS)) + state["n"]}


def timed(executor, expected):
    with (
        tempfile.TemporaryDirectory() as folder,
        Engine(fan_out(crunch), Path(folder, "runs.db"), executor=executor) as engine,
    ):
        began = time.perf_counter()
        assert engine.run({"n": TASKS}).values["done"] == expected
        return time.perf_counter() - began


def main():
    first = crunch({"n": 0})["done"]
    expected = [first + n for n in range(TASKS)]

    def median(executor):
        return statistics.median(timed(executor, expected) for _ in range(REPEATS))

    def show(name, seconds):
        print(f"{name:28}{seconds:6.2f} s {threads / seconds:5.2f}x")

    show("threads", threads := median(None))
    with ProcessPoolExecutor(2, mp_context=get_context("spawn")) as pool:
        show("2 processes", median(pool))
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        show("2 Dask workers", seconds := median(client))
        victim = next(iter(client.run(os.getpid).values()))
        threading.Timer(seconds / 2, os.kill, (victim, signal.SIGKILL)).start()
        show("one of them killed halfway", timed(client, expected))


if __name__ == "__main__":
    main()
