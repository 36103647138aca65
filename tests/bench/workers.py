"""Threads a second that 1, 2 and 4 worker processes finish, on each store, and an idle one's CPU.

A store's ceiling is the rate at which as many processes can commit the very same events with no
engine, each in batches as large as a worker's can be.

Run from the top folder, with the `postgres` extra and a server's binaries, on Linux:
python -m tests.bench.workers
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from eventgraph import Channel, Engine, Log, Worker, add
from eventgraph.engine.options import DEFAULT_CONCURRENCY
from eventgraph.log.access import journals_of, read_thread
from tests.engines import chain
from tests.postgres import Server

THREADS, WAITING_THREADS, WAIT_S, IDLE_S = 1500, 384, 0.1, 5
PROCESSES = 1, 2, 4


def node(state):
    time.sleep(state["wait"])
    return {"n": 1}


graph = chain({"wait": Channel(float), "n": Channel(int, reducer=add)}, a=node, b=node, c=node)


def submit(location, count, wait=0.0):
    with Engine(graph, location, durability="normal") as engine:
        return [engine.submit({"wait": wait}).thread for _ in range(count)]


def rate(location, threads):
    """From the first claim to the last commit, so that starting Python is left out."""
    with Log(location) as log:
        runs = [log.events(thread) for thread in threads]
    assert all(run[-1].event.status == "completed" for run in runs)
    first = min(entry.time for run in runs for entry in run if entry.event.type == "claimed")
    return len(threads) / (max(run[-1].time for run in runs) - first).total_seconds()


def in_processes(work, shares):
    """`work` gets a barrier, at which to wait until all are ready, and its share."""
    context = get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(shares), context) as pool:
        list(pool.map(partial(work, manager.Barrier(len(shares), timeout=120)), shares))


def drain(barrier, location):
    with Engine(graph, location) as engine:
        worker = Worker(engine)
        barrier.wait()
        worker.run(drain=True)


def throughput(count, wait, location, workers):
    threads = submit(location, count, wait)
    in_processes(drain, [location] * workers)
    return rate(location, threads)


def commits_of_a_run():
    """The events of each commit that a worker makes for one thread."""
    with Engine(graph, ":memory:") as engine:
        thread = engine.submit({"wait": 0.0}).thread
        Worker(engine).run(drain=True)
        return [events for _, events in read_thread(engine.log, thread).read()][1:]


def commit_only(location, barrier, threads):
    commits = commits_of_a_run()
    with Log(location) as log:
        journals = [journals_of(log).open(thread) for thread in threads]
        barrier.wait()
        for first in range(0, len(journals), DEFAULT_CONCURRENCY):
            batch = journals[first : first + DEFAULT_CONCURRENCY]
            for events in commits:
                for journal in batch:
                    for event in events:
                        journal.record(event)
                    journal.seal()
                for journal in batch:
                    journal.flush()


def ceiling(location, writers):
    threads = submit(location, THREADS)
    in_processes(partial(commit_only, location), [threads[n::writers] for n in range(writers)])
    return rate(location, threads)


def idle_share(location):
    def cpu_s():
        fields = Path(f"/proc/{worker.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    submit(location, 1)
    command = [sys.executable, "-m", "eventgraph", "worker", f"{__spec__.name}:graph"]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with ExitStack() as stack:
        worker = subprocess.Popen(command, env=os.environ | {"EVENTGRAPH_DB": location}, **streams)
        stack.enter_context(worker)
        stack.callback(worker.terminate)
        time.sleep(3)
        before = cpu_s()
        time.sleep(IDLE_S)
        return (cpu_s() - before) / IDLE_S


ROWS = {
    "Nodes wait 100 ms": partial(throughput, WAITING_THREADS, WAIT_S),
    "Nodes return at once": partial(throughput, THREADS, 0.0),
    "Ceiling: the commits alone": ceiling,
}


def main():
    with tempfile.TemporaryDirectory() as folder, Server(fsync=True) as server:
        stores = {
            "SQLite": lambda: str(Path(tempfile.mkdtemp(dir=folder), "runs.db")),
            "PostgreSQL": server.empty_database,
        }
        print("| Store | Work | 1 process | 2 | 4 |\n|---|---|---:|---:|---:|")
        for store, new_log in stores.items():
            for name, measure in ROWS.items():
                rates = " | ".join(f"{measure(new_log(), count):,.0f}" for count in PROCESSES)
                print(f"| {store} | {name} | {rates} |", flush=True)
        for store, new_log in stores.items():
            print(f"\nAn idle worker takes {idle_share(new_log()):.1%} of a core on {store}.")


if __name__ == "__main__":
    main()
