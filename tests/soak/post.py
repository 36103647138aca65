"""Three workers deliver mail while they are killed.

    python -m tests.soak.post [sqlite|postgres] [THREADS] [MESSAGES]

Senders post each thread's numbered messages in order, and some of them twice under one key.
"""

import os
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from eventgraph import END, START, Channel, Command, Engine, Graph, append
from eventgraph.debug import verify
from tests.postgres import Server
from tests.processes import ROOT, running

WORKERS, SENDERS = 3, 4
KILL_EVERY_S = 1.0
DRAIN_S_MAX = 1800


def listen(state, ctx):
    message = ctx.receive("post")
    time.sleep(0.02)  # Kills land between a message and its commit, and mail finds runners.
    is_last = len(state["got"]) + 1 == state["wanted"]
    return Command(update={"got": [message]}, goto=END if is_last else "listen")


graph = Graph({"wanted": Channel(int), "got": Channel(list, reducer=append)}, name="listener")
graph.add_node("listen", listen)
graph.add_edge(START, "listen")


def deliver(location, folder, threads, messages, kills_max=None):
    """Gives a count of what happened. Raises `AssertionError` unless each message came once."""
    seen, chance, each = Counter(), random.Random(0), messages // threads
    names = [f"t{n}" for n in range(threads)]
    with Engine(graph, location) as engine, ExitStack() as stack:
        log, output = engine.log, stack.enter_context((folder / "output").open("ab"))

        def start():
            command = [sys.executable, "-m", "eventgraph", "worker", "tests.soak.post:graph"]
            options = {"env": os.environ | {"EVENTGRAPH_DB": location}, "cwd": ROOT}
            command += ["--max-crashes", "1000"]
            return stack.enter_context(running(command, stdout=output, stderr=output, **options))

        def send(name):
            for n in range(each):
                assert log.send(name, n, topic="post", key=f"m{n}")
                assert n % 3 or not log.send(name, "again", topic="post", key=f"m{n}")

        for name in names:
            engine.submit({"wanted": each}, thread=name)
        workers, began = [start() for _ in range(WORKERS)], time.monotonic()
        while not log.threads(status="sleeping", limit=1):
            assert time.monotonic() < began + DRAIN_S_MAX, "No worker started."
            time.sleep(0.05)
        sent = stack.enter_context(ThreadPoolExecutor(SENDERS)).map(send, names)
        next_kill = 0
        while len(log.threads(status="completed")) < threads:
            assert time.monotonic() < began + DRAIN_S_MAX, "The mail was not delivered."
            assert not log.threads(status="failed")
            time.sleep(0.1)
            if time.monotonic() > next_kill and seen["kills"] != kills_max:
                workers.pop(chance.randrange(WORKERS)).kill()
                workers.append(start())
                seen["kills"] += 1
                next_kill = time.monotonic() + KILL_EVERY_S * chance.uniform(0.5, 1.5)
        list(sent)
        seen["seconds"] = round(time.monotonic() - began)
        for name in names:
            state = engine.state(name)
            assert (state.values["got"], state.unread) == (list(range(each)), {}), state
            events = (entry.event for entry in log.scan(name))
            seen["recoveries"] += sum(e.type == "claimed" and e.call == "recover" for e in events)
        assert verify(log).ok
    assert "Traceback" not in (said := (folder / "output").read_text()), said[-3000:]
    return seen


def main(store="sqlite", threads="1000", messages="10000"):
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        server = stack.enter_context(Server(fsync=True)) if store == "postgres" else None
        location = server.empty_database() if server else str(Path(name, "runs.db"))
        seen = deliver(location, Path(name), int(threads), int(messages))
    print(f"{store}: {messages} messages reached {threads} threads, each once.", dict(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
