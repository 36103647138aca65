"""Four workers drain a log while they are killed and its server is restarted.

    python -m tests.soak.drain [sqlite|postgres] [THREADS]

This process is the person: it answers the questions, and settles an effect in doubt by looking at
the receipts. So no receipt may appear twice.
"""

import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from eventgraph import Engine, InvalidResume, StorageError, ThreadBusy
from eventgraph.debug import verify
from tests.postgres import Server
from tests.processes import running
from tests.soak.errands import PARTS, graph

WORKERS = 4
KILL_EVERY_S, RESTART_EVERY_KILLS = 1.0, 6
DRAIN_S_MAX = 900


def drain(location, folder, threads, server=None):
    """Gives a count of what happened. Raises `AssertionError` if any thread ends wrong."""
    receipts, seen, chance = folder / "receipts", Counter(), random.Random(0)
    receipts.touch()
    with Engine(graph, location) as engine, ExitStack() as stack:
        for n in range(threads):
            engine.submit({"n": n}, thread=f"t{n}")

        def start():
            command = [sys.executable, "-m", "eventgraph", "worker", "tests.soak.errands:graph"]
            env = os.environ | {"EVENTGRAPH_DB": location, "RECEIPTS": str(receipts)}
            return stack.enter_context(running(command, env=env, stdout=output, stderr=output))

        output = stack.enter_context((folder / "output").open("ab"))
        workers, began = [start() for _ in range(WORKERS)], time.monotonic()
        next_kill = began + 2 * KILL_EVERY_S
        while len(engine.log.threads(status="completed")) < threads:
            assert time.monotonic() < began + DRAIN_S_MAX, "The log did not drain."
            for info in engine.log.threads(status="failed"):
                raise AssertionError(engine.state(info.thread))
            _answer(engine.log, receipts, seen)
            time.sleep(0.05)
            if time.monotonic() > next_kill:
                workers.pop(chance.randrange(WORKERS)).kill()
                workers.append(start())
                seen["kills"] += 1
                if server and seen["kills"] % RESTART_EVERY_KILLS == 2:
                    server.restart(crash=seen["restarts"] % 2 == 0)
                    seen["restarts"] += 1
                next_kill = time.monotonic() + KILL_EVERY_S * chance.uniform(0.5, 1.5)
        seen["seconds"] = round(time.monotonic() - began)
        _check(engine, receipts, threads, seen)
    assert "Traceback" not in (said := (folder / "output").read_text()), said[-3000:]
    return seen


def _answer(log, receipts, seen):
    for info in log.inbox():
        (question,) = info.interrupts
        answer = True
        if question.kind == "effect":
            key = f"{info.thread}/{question.value['effect']}"
            answer = {"result": key} if key in receipts.read_text().split() else "retry"
        with suppress(InvalidResume, ThreadBusy, StorageError):
            log.answer(info.thread, {question.id: answer})
            seen["effects in doubt"] += question.kind == "effect"


def _check(engine, receipts, threads, seen):
    expected = Counter()
    for n in range(threads):
        values, keys = engine.state(f"t{n}").values, [f"t{n}/deposit", f"t{n}/rest"]
        assert (values["total"], values["paid"]) == (sum(range(n, n + PARTS)), keys), values
        expected.update(keys)
        events = (entry.event for entry in engine.log.events(f"t{n}"))
        seen["recoveries"] += sum(e.type == "claimed" and e.call == "recover" for e in events)
    paid = Counter(receipts.read_text().split())
    assert paid == expected, f"Repeated: {paid - expected}. Missing: {expected - paid}."
    assert verify(engine.log).ok


def main(store="sqlite", threads="1000"):
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        server = stack.enter_context(Server(fsync=True)) if store == "postgres" else None
        location = server.empty_database() if server else str(Path(name, "runs.db"))
        seen = drain(location, Path(name), int(threads), server)
    print(f"{store}: {threads} threads ended right, no effect twice.", dict(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
