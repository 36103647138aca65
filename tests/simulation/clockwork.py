"""Crashes a worker that fires a schedule, and whose runs share a limit.

Each life catches up on the same ticks. Whatever the moment of the crash, every tick ends as exactly
one thread, and calls never overlap beyond the limit or outrun its minute.
"""

import random
import threading
import time
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

from eventgraph import Engine, Log, Worker
from eventgraph.debug import verify
from eventgraph.log.clock import Clock
from tests.engines import parallel
from tests.simulation.contents import events_in, tally
from tests.simulation.disk import Disk, Operation, Platter, folder_in_memory

_HOUR = timedelta(hours=1)
_CRASHES = 8
_CALL = "call"
"""Stands in a timeline where a limited call began."""


class ClockworkScenario:
    """It has what `simulate` needs of a `Scenario`. Real workers order its timeline."""

    name = "clockwork"

    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self.figures, self.story = Counter(scenarios=1), []
        self._ticks, self._places = rng.randint(2, 4), rng.randint(1, 2)
        self._target = rng.choice([{"steps": "call"}, {"nodes": "*"}])
        self._graph = parallel(a=self._node, b=self._node)
        self._lock, self._inside, self._most = threading.Lock(), 0, 0
        self._began = time.monotonic()

    @contextmanager
    def patched(self):
        with (
            folder_in_memory() as folder,
            Disk() as self._disk,
            Clock(skip_waits=False) as self._clock,
            # Ledgers begin anew so often that crashes strike there too.
            patch("eventgraph.log.schedules.TICKS_KEPT", 3),
            patch("eventgraph.log.shared_limits.ENTRIES_KEPT", 4),
        ):
            self._path = Path(folder, "runs.db")
            yield

    def explore(self):
        rng = self._rng
        self._begin(Platter())
        with Log(self._path) as log:
            log.limit("l", concurrency=self._places, calls_per_minute=1000, **self._target)
            made = log.schedule("s", self._graph.name, every=_HOUR, catch_up="all")
        times = (made.created + _HOUR * (n + 1) for n in range(self._ticks))
        self._threads = [f"s-{time:%Y%m%dT%H%M%SZ}" for time in times]
        self._clock.move(_HOUR * self._ticks)
        ready, timeline = len(self._timeline), self._timeline
        self._work(calls_before=0)
        moments = set(rng.sample(range(ready, len(timeline)), _CRASHES))
        platter, calls = Platter(), 0
        for moment, entry in enumerate(list(timeline)):
            if isinstance(entry, Operation):
                platter.play(entry, rng)
            calls += entry == _CALL
            if moment in moments:
                kind = "power loss" if rng.random() < 0.5 else "kill"
                self.story = [f"{kind} at {moment}"]
                self._begin(
                    platter.after_kill() if kind == "kill" else platter.after_power_loss(rng)
                )
                self._work(calls)
                self.figures.update(["crashes", kind])

    explore_a_sample = explore

    def _begin(self, platter):
        for path in self._path.parent.iterdir():
            path.unlink()
        for name, data in platter.cached.items():
            self._path.with_name(name).write_bytes(data)
        self._timeline = []
        self._disk.record = self._timeline.append

    def _work(self, calls_before):
        with Engine(self._graph, self._path) as engine:
            self.figures.update(tally(engine.log, events_in(engine.log)) if self.story else ())
            Worker(engine).run(drain=True)
            log = engine.log
            found = sorted((info.thread, info.status) for info in log.threads())
            assert found == [(t, "completed") for t in self._threads], "a tick is lost or doubled"
            assert log.schedules()[0].runs == self._ticks, "a tick is lost or doubled"
            assert self._most <= self._places, "the limit is exceeded"
            [limit] = log.limits()
            assert limit.running + limit.waiting == [], "a place is never given back"
            calls = calls_before + self._timeline.count(_CALL)
            is_same_minute = time.monotonic() - self._began < 55
            assert limit.calls >= calls or not is_same_minute, "a call does not count in its minute"
            assert verify(log).ok, "the log does not verify"

    def _node(self, _state, ctx):
        ctx.effect("call", self._call, repeatable=True)

    def _call(self):
        with self._lock:
            self._timeline.append(_CALL)
            self._inside += 1
            self._most = max(self._most, self._inside)
        time.sleep(0.003)  # It gives a call that should be waiting the chance to show.
        with self._lock:
            self._inside -= 1
