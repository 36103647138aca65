"""How soon a message reaches a waiting thread, and what waiting threads cost an idle worker.

Run from the top folder, on Linux: python -m tests.bench.mail [sqlite|postgres] [WAITING] [MESSAGES]

The worker is `eventgraph worker`, with default settings, in a process of its own. Half of the
waiting threads have a time-out. A latency runs from the call of `send` to the return of `receive`.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from eventgraph import START, Channel, Engine, Graph
from tests.postgres import Server
from tests.processes import running

IDLE_S = 10


def listen(state, ctx):
    sent = ctx.receive(timeout=state["timeout"])
    return {"latency": time.time() - sent}


graph = Graph({"timeout": Channel(), "latency": Channel(float)}, name="listener")
graph.add_node("listen", listen)
graph.add_edge(START, "listen")


def fill(location, waiting):
    with Engine(graph, location, durability="normal") as engine, ThreadPoolExecutor(4) as pool:

        def park(n):
            engine.run({"timeout": 86400 if n % 2 else None}, thread=f"t{n}", park=True)

        list(pool.map(park, range(waiting)))


def latencies_ms(engine, threads):
    chance = random.Random(0)
    for thread in threads:
        time.sleep(chance.uniform(0.02, 0.1))
        engine.log.send(thread, time.time())
        yield engine.wait(thread, timeout=60).values["latency"] * 1e3


def idle_share(worker):
    def cpu_s():
        fields = Path(f"/proc/{worker.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    before = cpu_s()
    time.sleep(IDLE_S)
    return (cpu_s() - before) / IDLE_S


def main(store="sqlite", waiting="100000", messages="200"):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        server = stack.enter_context(Server(fsync=True)) if store == "postgres" else None
        location = server.empty_database() if server else str(Path(folder, "runs.db"))
        fill(location, int(waiting))
        command = [sys.executable, "-m", "eventgraph", "worker", "tests.bench.mail:graph"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        env = os.environ | {"EVENTGRAPH_DB": location}
        worker = stack.enter_context(running(command, env=env, **quiet))
        with Engine(graph, location) as engine:
            threads = [f"t{n}" for n in range(int(messages) + 1)]
            _, *timed = latencies_ms(engine, threads)  # The first waits for the worker to start.
        cuts = statistics.quantiles(timed, n=20)
        print(f"{store}, beside {int(waiting):,} waiting threads")
        print(f"  latency      median {cuts[9]:.0f} ms, 95th percentile {cuts[18]:.0f} ms")
        print(f"  idle worker  {idle_share(worker):.1%} of a core")


if __name__ == "__main__":
    main(*sys.argv[1:])
