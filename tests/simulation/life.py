"""One process's life: it finds some files, checks them, and runs the thread to its end."""

import threading
from contextlib import suppress

from eventgraph import EventgraphError, Log, StorageError
from eventgraph.debug import backup, verify
from eventgraph.log.store import NotErased
from tests.simulation.caller import THREAD, Caller
from tests.simulation.contents import events_in, receipts_in, tally
from tests.simulation.world import Note


class _CutShort(Exception):
    pass


class Life:
    """Its `timeline` has every disk operation and every note, in the order in which they happened.

    So a crash at any moment is a prefix of it, and nothing needs to be killed.
    """

    def __init__(self, scenario, platter, world, rng, *, is_short=False):
        """One that `is_short` ends after one call, since it is there to be crashed."""
        self.is_short, self.outcome, self._calls = is_short, None, 0
        self.rng, self.world, self.figures = rng, world.copy(), scenario.figures
        self.start, self.timeline = (platter, world), []
        self._scenario = scenario
        self._log = self._engine = None
        self._follows_crash = bool(platter.cached)

    def note(self, note):
        self.timeline.append(note)
        self.world.play(note)

    def live(self, fault=None):
        """Sets `outcome`, if it gets that far. A `fault` that strikes is reported and recovered."""
        disk = self._scenario.disk
        self._lay_files()
        try:
            disk.record, disk.fault = self.timeline.append, fault
            try:
                outcome = self._finish()
            except EventgraphError as error:
                if not (fault and fault.struck):
                    raise
                _check_is_reported(fault, error)
                disk.fault = None
                self._stop_engine()
                outcome = self._finish()
            disk.fault = None
            if "memory" in self._scenario.features:
                self._check_memory()
            problems = verify(self._log).problems
            assert not problems, f"the log does not verify: {problems}"
            if "large" in self._scenario.features and len(self.timeline) % 4 == 0:
                self._check_backup(outcome)
            # When a subgraph fails, an effect that is in doubt in it is dropped, done or not.
            is_settled = "skipped subgraph" not in self._scenario.features
            self.outcome = outcome | {"work": set(self.world.done) if is_settled else None}
        except _CutShort:
            pass
        finally:
            self._close()
        assert not self.world.broken, self.world.broken

    def next_call(self):
        """The engine for it."""
        self._calls += 1
        if self.is_short and self._calls > 1:
            self.note(Note("returned"))
            raise _CutShort
        return self.engine()

    def steps_for_a_call(self):
        return self.rng.choice([1, 1, 2] if self.is_short else [1, 100, 100, 100])

    def engine(self):
        """Now and then a new one, on a log that is opened anew."""
        if self.rng.random() < 0.05:
            self._close()
        scenario = self._scenario
        if self._engine is None:
            self._log = self._log or Log(scenario.path, durability=scenario.durability)
            self._engine = scenario.open_engine(self._log)
        return self._engine

    def _finish(self):
        self._check_nothing_is_lost(self.engine().log)
        scenario = self._scenario
        return Caller(self, scenario.turns, prunes="large" in scenario.features).finish()

    def _check_nothing_is_lost(self, log):
        saved = receipts_in(self._events(log))
        assert self.world.finished <= saved, "acknowledged work is lost"
        for (thread, _), (at, values) in self.world.shown.items():
            found = None
            with suppress(LookupError):
                found = log.state(thread, at=at).values
            assert found == values, "an acknowledged state is lost"
        self.note(Note("finished", saved))

    def _events(self, log):
        """The first look after a crash also counts what that has left."""
        events = events_in(log)
        if self._follows_crash:
            self._follows_crash = False
            self.figures.update(tally(log, events))
        return events

    def _check_memory(self):
        listed = self._log.memory.get((THREAD,), "all", [])
        assert len(listed) == len(set(listed)), "a write to memory was doubled"
        assert self.world.remembered <= set(listed), "a write to memory was lost"

    def _check_backup(self, outcome):
        """The copy is on no simulated disk, so its writes are no part of the timeline."""
        self._scenario.disk.record = lambda _: None
        copy = self._scenario.path.with_name("backup.db")
        backup(self._log, copy)
        with Log(copy, readonly=True) as log:
            assert verify(log).ok, "a backup does not verify"
            assert log.state(THREAD).values["page"] == outcome["values"]["page"], "a backup differs"
        self._scenario.disk.record = self.timeline.append
        self.figures["backups"] += 1

    def _lay_files(self):
        folder, files = self._scenario.path.parent, dict(self.start[0].cached)
        for path in folder.iterdir():
            path.unlink()
        if files and self.rng.random() < 0.3:  # It is never synced, so it may hold anything.
            files[f"{self._scenario.path.name}-shm"] = self.rng.randbytes(256) * 128
        for name, data in files.items():
            (folder / name).write_bytes(data)

    def _stop_engine(self):
        """Whoever settles an effect in doubt must wait until it can no longer happen."""
        engine, self._engine = self._engine, None
        if engine:
            engine.close()
        for thread in set(threading.enumerate()) - self._scenario.earlier_threads:
            # The log's watcher of mail runs no task, and idles for up to 40 ms before it ends.
            if thread.name != "eventgraph-mail":
                with suppress(RuntimeError):  # It is only just starting.
                    thread.join(60)

    def _close(self):
        self._stop_engine()
        log, self._log = self._log, None
        if log:
            log.close()


def _check_is_reported(fault, error):
    cause = error
    while isinstance(cause.__cause__, EventgraphError):  # In a subagent, it fails a node.
        cause = cause.__cause__
    assert type(cause) in (StorageError, NotErased), f"a {fault.kind} was reported as {error!r}"
    assert fault.kind != "full disk" or "disk is full" in str(error), error
