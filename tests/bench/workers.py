"""Threads a second that 1, 2 and 4 worker processes finish, on each store, and an idle one's CPU.

Run from the top folder, with the `postgres` extra and a server's binaries, on Linux:
python -m tests.bench.workers
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from eventgraph import Channel, Engine, add
from tests.engines import chain
from tests.postgres import Server

THREADS, IDLE_S = 1000, 10
WAITS_S = {"instant": 0, "waiting": 0.1}


def node(state):
    time.sleep(state["wait"])
    return {"n": 1}


graph = chain({"wait": Channel(float), "n": Channel(int, reducer=add)}, a=node, b=node, c=node)


def start(stack, location, *options):
    command = [sys.executable, "-m", "eventgraph", "worker", f"{__spec__.name}:graph", *options]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    worker = subprocess.Popen(command, env=os.environ | {"EVENTGRAPH_DB": location}, **streams)
    stack.enter_context(worker)
    stack.callback(worker.terminate)
    return worker


def throughput(location, workers, wait):
    """From the first claim to the last commit, so that starting Python is left out."""
    with Engine(graph, location) as engine, ExitStack() as stack:
        threads = [engine.submit({"wait": wait}).thread for _ in range(THREADS)]
        for worker in [start(stack, location, "--drain") for _ in range(workers)]:
            assert worker.wait() == 0
        assert {engine.state(thread).values["n"] for thread in threads} == {3}
        entries = [entry for thread in threads for entry in engine.log.events(thread)]
    first = min(entry.time for entry in entries if entry.event.type == "claimed")
    return THREADS / (max(entry.time for entry in entries) - first).total_seconds()


def idle_share(location):
    def cpu_s():
        fields = Path(f"/proc/{worker.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    with ExitStack() as stack:
        worker = start(stack, location)
        time.sleep(3)
        before = cpu_s()
        time.sleep(IDLE_S)
        return (cpu_s() - before) / IDLE_S


def main():
    with tempfile.TemporaryDirectory() as folder, Server(fsync=True) as server:
        stores = {
            "SQLite": lambda: str(Path(tempfile.mkdtemp(dir=folder), "runs.db")),
            "PostgreSQL": server.empty_database,
        }
        for store, new_log in stores.items():
            for kind, wait in WAITS_S.items():
                rates = [throughput(location := new_log(), n, float(wait)) for n in (1, 2, 4)]
                print(f"{store:11}{kind:8}", *(f"{rate:6.0f}" for rate in rates), flush=True)
            print(f"{store:11}idle     {idle_share(location):.1%} of a core", flush=True)


if __name__ == "__main__":
    main()
