"""All that one seed draws: a graph, its settings, a finishing order, and the crashes and faults."""

import random
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from pathlib import Path
from unittest.mock import patch

import apsw

from eventgraph.engine.sync import SyncDriver
from tests.engines import KINDS
from tests.simulation.disk import Disk, Fault, Operation, Platter, folder_in_memory
from tests.simulation.graphs import Drawing
from tests.simulation.life import Life
from tests.simulation.world import Note, World
from tests.stores import snapshot_with_every_commit

_FAULTS = ["full disk", "write error", "read error", "failed sync"]
_COMMIT = Note("commit")
_STORM_CRASHES_MAX = 30
_SAMPLE_SIZE = 1200
"""A sample's crashes times its run's commits, so that large graphs do not take all the time."""


class Failure(AssertionError):
    pass


def simulate(seed, kind=None, *, sampled=False):
    """Raises `Failure`, or gives a count of what was tried."""
    scenario = (kind or Scenario)(seed)
    try:
        with scenario.patched():
            scenario.explore_a_sample() if sampled else scenario.explore()
    except Exception as error:
        flags = f"--only {scenario.name}{'' if sampled else ' --every-commit'} --seed {seed}"
        raise Failure(
            f"Seed {seed} fails after [{', '.join(scenario.story)}]: {error!r}\n"
            f"To see it again: python -m tests.simulation {flags}"
        ) from error
    return scenario.figures


class Scenario:
    life_class, name = Life, "graphs"

    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self.seed, self.features = seed, set()
        self._draw(rng)
        self.turns, self.concurrency = rng.choice([1, 1, 2]), rng.choice([1, 2, 8])
        self.durability = rng.choice(["full", "full", "full", "normal"])
        self.driver = rng.choice(["sync", "sync", "sync", "async"])
        self.is_ordered = self.driver == "sync" and rng.random() < 0.8
        """Whether the seed picks the order in which sync tasks finish, or the OS does."""
        self._snapshots = rng.choice([snapshot_with_every_commit, nullcontext])
        self._checkpoint_pages = rng.choice([9, 999])
        self.figures, self.story = Counter(scenarios=1), []

    def _draw(self, rng):
        drawn = Drawing(rng, self)
        self.graph, self.features, self.performed = drawn.graph, drawn.features, drawn.performed

    def open_engine(self, log):
        return KINDS[self.driver](self.graph, log, max_concurrency=self.concurrency)

    @property
    def world(self):
        return self._life.world

    def note(self, note):
        self._life.note(note)

    @contextmanager
    def patched(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(folder_in_memory()))
            self.path = self.folder / "log" / "runs.db"
            self.path.parent.mkdir()
            self.disk = stack.enter_context(Disk())
            self.earlier_threads = set(threading.enumerate())
            for target, value in self._replacements().items():
                stack.enter_context(patch(target, value))
            stack.enter_context(self._snapshots())
            if self.is_ordered:
                stack.enter_context(patch.object(SyncDriver, "launch_and_wait", self._launcher()))
            yield

    def explore(self):
        """Crash at every commit, and inside some. Each recovery runs to the end."""
        undisturbed = self.live(Platter(), World())
        self._crash(undisturbed, _boundaries(undisturbed.timeline) | self._inside(undisturbed, 12))
        self._crash_twice(undisturbed, 2)
        for kind in _FAULTS * 2:
            self._fail(undisturbed, kind)

    def explore_a_sample(self):
        """One of the things that `explore` tries, and then storms, in which a crash costs less."""
        rng, undisturbed = self._rng, self.live(Platter(), World())
        match rng.randrange(3):
            case 0:
                self._crash(undisturbed, self._any_moment(undisturbed))
            case 1:
                self._crash_twice(undisturbed, 1)
            case 2:
                self._fail(undisturbed, rng.choice(_FAULTS))
        # Few storms last until the end, where a plot has its rarest events.
        self._crash(undisturbed, {rng.choice(sorted(_boundaries(undisturbed.timeline))[-6:])})
        commits = undisturbed.timeline.count(_COMMIT)
        while self.figures["crashes"] < max(_SAMPLE_SIZE // commits, 5):
            self._storm(undisturbed)

    def explore_briefly(self, crashes):
        undisturbed = self.live(Platter(), World())
        moments = sorted(_boundaries(undisturbed.timeline))
        self._crash(undisturbed, set(self._rng.sample(moments, crashes)))

    def live(self, platter, world, fault=None, *, is_short=False):
        rng = random.Random(self._rng.random())
        self._life = life = self.life_class(self, platter, world, rng, is_short=is_short)
        life.live(fault)
        if not self.story:
            self._undisturbed = life.outcome
            assert not self.figures["effects in doubt"], "an effect is in doubt, with no crash"
        if outcome := life.outcome:
            assert outcome == self._undisturbed, _difference(outcome, self._undisturbed)
        return life

    def _fail(self, undisturbed, kind):
        rng = self._rng
        fault = Fault(kind, rng.randrange(_calls(undisturbed, kind)), rng.choice([1, 3, 10**9]))
        self.story = [repr(fault)]
        life = self.live(Platter(), World(), fault)
        if fault.struck:
            self.figures[kind] += 1
            # A commit that was reported as failed may be whole on the disk.
            self._crash(life, self._inside(life, 1) | _first(life, "failed sync"))

    def _crash(self, life, moments, power_loss=0.7):
        """Crash the life at each of these moments and recover, which may crash in its turn."""
        for left, world in self._remains(life, moments, power_loss):
            recovery = self.live(left, world)
            if self._rng.random() < 0.15:
                self._crash(recovery, {min(self._inside(recovery, 3))})

    def _crash_twice(self, life, count):
        """A kill before a sync, and then a power loss as soon as the recovery has read the log."""
        if self.durability == "full":
            moments = set(self._rng.sample(_before_syncs(life), count))
            for left, world in self._remains(life, moments, power_loss=0):
                recovery = self.live(left, world)
                self._crash(recovery, _first(recovery, "finished"), power_loss=1)

    def _storm(self, life):
        """Crash a life, and then every call of its recovery, until the thread ends anyway.

        Each life checks that nothing is lost or done again, and the last checks the result.
        """
        storm = f"a storm from crash {self.figures['crashes']}"
        for crashes in range(1, _STORM_CRASHES_MAX + 1):
            self.story = [storm, f"{crashes - 1} crashes in it"]
            left, world = next(self._remains(life, self._any_moment(life), power_loss=0.7))
            self.figures["crashes within storms"] += 1
            life = self.live(left, world, is_short=crashes < _STORM_CRASHES_MAX)
            if life.outcome:
                break

    def _remains(self, life, moments, power_loss):
        """The files and the world that a crash at each of these moments leaves."""
        rng, story = self._rng, self.story
        platter, world = life.start[0].after_kill(), life.start[1].copy()
        for moment, entry in enumerate(life.timeline, 1):
            platter.play(entry, rng) if isinstance(entry, Operation) else world.play(entry)
            if moment not in moments:
                continue
            loses_power = self.durability == "full" and power_loss and rng.random() < power_loss
            kind = "power loss" if loses_power else "kill"
            self.story = [*story, f"{kind} at {moment}"]
            self.figures.update(["crashes", kind, *["crashes after trouble"] * bool(story)])
            yield platter.after_power_loss(rng) if loses_power else platter.after_kill(), world
        self.story = story

    def _any_moment(self, life):
        """Mostly at a commit, since most of the others are within the closing of the log."""
        at_commits = sorted(_boundaries(life.timeline))
        if at_commits and self._rng.random() < 0.7:
            return {self._rng.choice(at_commits)}
        return self._inside(life, 1)

    def _committing(self):
        self.note(_COMMIT)

    def _inside(self, life, count):
        return {self._rng.randint(1, len(life.timeline)) for _ in range(count)}

    def _replacements(self):
        def watch(connection):
            connection.set_commit_hook(lambda: self._committing() or False)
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
    ours, theirs = found[name], undisturbed[name]
    if isinstance(ours, set):
        ours, theirs = ours - theirs, theirs - ours
    return f"the result differs in {name}: {ours}, and undisturbed {theirs}"
