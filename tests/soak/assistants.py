"""Three workers that are killed in turn run schedules, a shared limit, mail and memory together.

    python -m tests.soak.assistants [sqlite|postgres] [TICKS] [KILLS]

Each tick makes a limited call, counts itself in memory and mails one listener, which counts too.
"""

import os
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from datetime import timedelta
from importlib import import_module
from pathlib import Path

from eventgraph import END, START, Channel, Command, Engine, Graph, Log, Worker, append
from eventgraph.debug import verify
from tests.postgres import Server
from tests.processes import calling
from tests.waiting import until

EVERY = timedelta(seconds=0.05)
COUNTS = ("counts",)


def work(location, folder):
    def call():
        """It fails if it sees another call under way, in a process that is not marked as killed."""
        own = Path(folder, f"{os.getpid()}.{threading.get_ident()}.call")
        own.touch()
        time.sleep(0.01)  # It gives a call that should be waiting the chance to show.
        others = {path.name.split(".")[0] for path in own.parent.glob("*.call") if path != own}
        own.unlink()
        assert all(Path(folder, f"{pid}.killed").exists() for pid in others)

    def tick(state, ctx):
        ctx.effect("call", call, repeatable=True)
        ctx.memory.update(COUNTS, "ticks", lambda n: n + 1, 0)
        ctx.effect("send", lambda: log.send("inbox", ctx.thread, key=ctx.thread), repeatable=True)

    log = Log(location, durability="normal")
    engines = Engine(_graph("tick", tick), log), Engine(_graph("listen", listen), log)
    Worker(*engines, concurrency=3, max_crashes=1000).run()


def listen(state, ctx):
    message = ctx.receive()
    ctx.memory.update(COUNTS, "heard", lambda n: n + 1, 0)
    is_last = len(state["got"]) + 1 == state["wanted"]
    return Command(update={"got": [message]}, goto=END if is_last else "listen")


def _graph(name, node):
    graph = Graph({"wanted": Channel(int), "got": Channel(list, reducer=append)}, name=name)
    graph.add_node(name, node)
    graph.add_edge(START, name)
    return graph


def live(location, folder, ticks, kills):
    """Raises `AssertionError` unless all happened once, and within the limit."""
    with Engine(_graph("listen", listen), location) as engine, ExitStack() as stack:
        log = engine.log

        def start():
            return stack.enter_context(calling(work, location, folder))

        def wait_for(completed):
            def is_reached():
                time.sleep(0.05)
                assert all(worker.poll() is None for worker in workers), "A worker has ended."
                assert not (failed := log.threads(status="failed")), failed
                return len(log.threads(status="completed")) >= completed

            until(is_reached, timeout=600)

        engine.submit({"wanted": ticks}, thread="inbox")
        log.limit("l", concurrency=1, steps="call")
        options = {"graph_name": "tick", "every": EVERY, "catch_up": "all"}
        first = log.schedule("s", **options).next_run
        log.schedule("s", **options, until=first + EVERY * (ticks - 1))
        workers = [start() for _ in range(3)]
        for kill in range(1, kills + 1):
            wait_for(ticks * kill // (kills + 1))
            (folder / f"{workers[0].pid}.killed").touch()
            workers.pop(0).kill()
            if kill < kills:
                workers.append(start())
        wait_for(ticks + 1)
        names = sorted(info.thread for info in log.threads() if info.thread != "inbox")
        assert len(names) == log.schedules()[0].runs == ticks
        assert sorted(engine.state("inbox").values["got"]) == names
        assert [log.memory.get(COUNTS, key) for key in ("ticks", "heard")] == [ticks, ticks]
        assert verify(log).ok


def main(store="sqlite", ticks="200", kills="10"):
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        server = stack.enter_context(Server(fsync=True)) if store == "postgres" else None
        location = server.empty_database() if server else str(Path(name, "runs.db"))
        live(location, Path(name), int(ticks), int(kills))
    print(f"{store}: under {kills} kills, each of {ticks} ticks ran, counted and was heard once.")


if __name__ == "__main__":
    import_module(__spec__.name).main(*sys.argv[1:])  # A child finds `work` by its module's name.
