"""All that one seed draws: a graph, its settings, a finishing order, and the crashes and faults."""

import random
import sys
import tempfile
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from pathlib import Path
from unittest.mock import patch

import apsw

from eventgraph.engine.sync import SyncDriver
from tests.simulation.disk import Disk, Fault, Operation, Platter
from tests.simulation.graphs import Drawing
from tests.simulation.life import Life
from tests.simulation.world import Note, World
from tests.stores import snapshot_with_every_commit

_FAULTS = ["full disk", "write error", "read error", "failed sync"]
_COMMIT = Note("commit")


class Failure(AssertionError):
    pass


def simulate(seed, kind=None):
    """Raises `Failure`, or gives a count of what was tried."""
    scenario = (kind or Scenario)(seed)
    try:
        with scenario.patched():
            scenario.explore()
    except Exception as error:
        raise Failure(
            f"Seed {seed} fails after [{', '.join(scenario.story)}]: {error!r}\n"
            f"To see it again: python -m tests.simulation {scenario.flags}--seed {seed}"
        ) from error
    return scenario.figures


class Scenario:
    life_class, flags = Life, ""

    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        drawing = Drawing(rng, self)
        self.graph, self.features, self.performed = (
            drawing.graph,
            drawing.features,
            drawing.performed,
        )
        self.turns, self.concurrency = rng.choice([1, 1, 2]), rng.choice([1, 2, 8])
        self.durability = rng.choice(["full", "full", "full", "normal"])
        self.driver = rng.choice(["sync", "sync", "sync", "async"])
        self.is_ordered = self.driver == "sync" and rng.random() < 0.8
        """Whether the seed picks the order in which sync tasks finish, or the OS does."""
        self._snapshots = rng.choice([snapshot_with_every_commit, nullcontext])
        self._checkpoint_pages = rng.choice([9, 999])
        self.figures, self.story = Counter(graphs=1), []

    @property
    def world(self):
        return self._life.world

    def note(self, note):
        self._life.note(note)

    @contextmanager
    def patched(self):
        memory = Path("/dev/shm")
        with ExitStack() as stack:
            folder = tempfile.TemporaryDirectory(dir=memory if memory.is_dir() else None)
            self.path = Path(stack.enter_context(folder), "runs.db")
            self.disk = stack.enter_context(Disk())
            self.earlier_threads = set(threading.enumerate())
            for target, value in self._replacements().items():
                stack.enter_context(patch(target, value))
            stack.enter_context(self._snapshots())
            if self.is_ordered:
                stack.enter_context(patch.object(SyncDriver, "launch_and_wait", self._launcher()))
            yield

    def explore(self):
        rng = self._rng
        undisturbed = self.live(Platter(), World())
        self._crash(undisturbed, _boundaries(undisturbed.timeline) | self._inside(undisturbed, 12))
        if self.durability == "full":
            self._crash(undisturbed, set(rng.sample(_before_syncs(undisturbed), 2)), twice=True)
        for kind in _FAULTS * 2:
            fault = Fault(kind, rng.randrange(_calls(undisturbed, kind)), rng.choice([1, 3, 10**9]))
            self.story = [repr(fault)]
            life = self.live(Platter(), World(), fault)
            if fault.struck:
                self.figures[kind] += 1
                # A commit that was reported as failed may be whole on the disk.
                self._crash(life, self._inside(life, 1) | _first(life, "failed sync"))

    def explore_briefly(self, crashes):
        undisturbed = self.live(Platter(), World())
        moments = sorted(_boundaries(undisturbed.timeline))
        self._crash(undisturbed, set(self._rng.sample(moments, crashes)))

    def live(self, platter, world, fault=None):
        self._life = life = self.life_class(self, platter, world, random.Random(self._rng.random()))
        outcome = life.live(fault) | {"work": set(life.world.done)}
        if not self.story:
            self._undisturbed = outcome
            assert not self.figures["effects in doubt"], "an effect is in doubt, with no crash"
        assert outcome == self._undisturbed, _difference(outcome, self._undisturbed)
        return life

    def _crash(self, life, moments, *, twice=False, power_loss=0.7):
        """Crash the life at each of these moments and recover, which may crash in its turn.

        `twice` is a kill, and then a power loss as soon as the recovery has read the log.
        """
        rng, story = self._rng, self.story
        platter, world = life.start[0].after_kill(), life.start[1].copy()
        for moment, entry in enumerate(life.timeline, 1):
            platter.play(entry, rng) if isinstance(entry, Operation) else world.play(entry)
            if moment not in moments:
                continue
            loses_power = self.durability == "full" and not twice and rng.random() < power_loss
            kind = "power loss" if loses_power else "kill"
            self.story = [*story, f"{kind} at {moment}"]
            left = platter.after_power_loss(rng) if loses_power else platter.after_kill()
            recovery = self.live(left, world)
            self.figures.update(["crashes", kind, *["crashes after trouble"] * bool(story)])
            if twice:
                self._crash(recovery, _first(recovery, "finished"), power_loss=1)
            elif rng.random() < 0.15:
                self._crash(recovery, {min(self._inside(recovery, 3))})
        self.story = story

    def _inside(self, life, count):
        return {self._rng.randint(1, len(life.timeline)) for _ in range(count)}

    def _replacements(self):
        def watch(connection):
            connection.set_commit_hook(lambda: self._life.note(_COMMIT) or False)
            connection.wal_autocheckpoint(self._checkpoint_pages)

        # How long a task took is logged, and would change the size of a commit from run to run.
        clocks = [
            f"{name}.monotonic"
            for name, module in list(sys.modules.items())
            if name.startswith("eventgraph.engine.") and hasattr(module, "monotonic")
        ]
        return dict.fromkeys(clocks, lambda: 1.0) | {
            "apsw.connection_hooks": [*apsw.connection_hooks, watch],
            "eventgraph.engine.run.PROGRESS_BATCH_S": 3600,
            # apsw reports each error of a VFS here, as well as to SQLite.
            "sys.unraisablehook": lambda report, default=sys.unraisablehook: (
                isinstance(report.exc_value, apsw.Error) or default(report)
            ),
        }

    def _launcher(self):
        """In place of worker threads: some of the tasks that hold a slot finish, then a commit."""
        wait = SyncDriver.launch_and_wait

        def launch(driver):
            rng, running = self._life.rng, vars(driver).setdefault("running", [])
            for attempt in driver.run.take_attempts():
                if attempt.function.is_async:
                    driver.spawn(attempt, None)
                else:
                    running.append(attempt)
            if not running:
                return wait(driver)
            rng.shuffle(running)
            for _ in range(rng.randint(1, len(running))):
                copy_context().run(running.pop().call)
            return None

        return launch


def _boundaries(timeline):
    """The moments just before each commit, and those between it and the first thing it allows."""
    moments, committing = set(), False
    for moment, entry in enumerate(timeline, 1):
        if isinstance(entry, Note):
            if committing or entry == _COMMIT:
                moments.add(moment)
            committing = entry == _COMMIT
    return moments


def _before_syncs(life):
    return [n for n, entry in enumerate(life.timeline) if entry.kind == "sync"]


def _first(life, kind):
    return set([n for n, entry in enumerate(life.timeline, 1) if entry.kind == kind][:1])


def _calls(life, fault):
    """About how many calls there are for such a fault to strike."""
    kinds = Counter(entry.kind for entry in life.timeline)
    return {"failed sync": kinds["sync"], "read error": kinds["commit"] * 3}.get(
        fault, kinds["write"]
    )


def _difference(found, undisturbed):
    name = next(name for name in found if found[name] != undisturbed[name])
    return f"the result differs in {name}: {found[name]}, and undisturbed {undisturbed[name]}"
