"""Three real workers, which are killed in turn, fire one schedule and share one limit."""

import os
import threading
import time
from datetime import timedelta
from pathlib import Path

from eventgraph import Engine, Log, Worker
from eventgraph.debug import verify
from tests.engines import chain
from tests.waiting import until

TICKS = 40


def work(location, folder):
    def call():
        """It fails if it sees another call under way, in a process that is not marked as killed."""
        own = Path(folder, f"{os.getpid()}.{threading.get_ident()}.call")
        own.touch()
        time.sleep(0.01)  # It gives a call that should be waiting the chance to show.
        others = {path.name.split(".")[0] for path in own.parent.glob("*.call") if path != own}
        own.unlink()
        assert all(Path(folder, f"{pid}.killed").exists() for pid in others)

    graph = chain(work=lambda state, ctx: ctx.effect("call", call, repeatable=True))
    Worker(Engine(graph, location, durability="normal"), concurrency=3).run()


def test_no_kill_doubles_a_tick_or_exceeds_a_limit(location, tmp_path, spawn):
    with Log(location) as log:
        log.limit("l", concurrency=1, steps="call")
        options = {"graph_name": chain(work=str).name, "every": 0.05, "catch_up": "all"}
        first = log.schedule("s", **options).next_run
        log.schedule("s", **options, until=first + timedelta(seconds=0.05) * (TICKS - 1))
        workers = [spawn(work, location, tmp_path) for _ in range(3)]
        for ended, worker in zip((5, 15), workers, strict=False):
            until(lambda ended=ended: len(log.threads(status="completed")) >= ended)
            (tmp_path / f"{worker.pid}.killed").touch()
            worker.kill()
        until(lambda: sum(i.status in ("completed", "failed") for i in log.threads()) >= TICKS)
        assert [info.status for info in log.threads()] == ["completed"] * TICKS
        assert log.schedules()[0].runs == TICKS
        assert verify(log).ok
