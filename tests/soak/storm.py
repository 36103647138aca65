"""Real processes on one log, under a hail of signals: `python -m tests.soak.storm [--kills N]`."""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM

from eventgraph import Engine, Log
from eventgraph.debug import verify
from tests.soak import writers
from tests.soak.writers import EXPECTED, GRAPH, OPEN_THREADS, ROUNDS
from tests.tui.terminal import TIMEOUT_S, Terminal

WRITERS = 8
WAL_BYTES_MAX = 16 * 2**20
_SIGNALS = [SIGKILL] * 7 + [SIGTERM, SIGINT, SIGSTOP]
_KEEPER_KILL_CHANCE = 0.05
_FORK = multiprocessing.get_context("fork")  # A writer is then at work within milliseconds.


class Storm:
    def __init__(self, folder, rng):
        self.figures, self.faults = Counter(), []
        self._folder, self._rng, self._db = folder, rng, folder / "runs.db"
        self._tally = _FORK.RawArray("q", OPEN_THREADS + 1)
        self._upkeep_rounds = _FORK.RawValue("q")
        self._ended = set()
        (folder / "marks").mkdir()
        (folder / "faults").touch()
        (folder / "acknowledged").touch()
        (folder / "link.db").symlink_to("runs.db")
        (folder / "here").symlink_to(".")
        names = ["runs.db", "link.db", "here/runs.db", "marks/../runs.db"]
        self._spellings = [os.path.relpath(self._db), *(folder / name for name in names)]

    def rage(self, kills):
        crew = [self._writer() for _ in range(WRITERS)]  # They race to create the log, too.
        try:
            self._wait(lambda: any(self._tally[:-1]))
            crew.append(self._keeper())
            crew.append(_start(writers.read, self._folder, self._db))
            with Terminal("tui", "--db", self._db) as self._tui:
                self._tui.expect("THREAD")
                while self.figures["SIGKILL"] < kills or not all(map(self._was_sent, _SIGNALS)):
                    self._watch(self._rng.uniform(0, 0.1))
                    victim = self._rng.randrange(WRITERS)
                    crew[victim] = self._strike(crew[victim], self._rng.choice(_SIGNALS))
                    if self._rng.random() < _KEEPER_KILL_CHANCE:
                        crew[WRITERS] = self._kill_keeper(crew[WRITERS])
                self._expect(self._wait(lambda: self._upkeep_rounds.value), "no upkeep has ended")
                self._check_tui()
            self._expect(crew[-1].is_alive(), "the reader has died")
        finally:
            for process in crew:
                self._ended.add(process.pid)
                process.kill()
                process.join()

    def survey(self):
        with Log(self._db) as log, Engine(GRAPH, log) as engine:
            writers.prune_doomed(log)
            statuses = {info.thread: info.status for info in log.threads()}
            for thread in (self._folder / "acknowledged").read_text().split():
                self._expect(statuses.get(thread) == "completed", f"{thread} has lost its end")
            for thread in statuses:
                writers.finish(engine, self._folder, thread)
                self._expect(log.state(thread).values["done"] == EXPECTED, f"{thread} is wrong")
                writers.check(log.state(thread).values)
                self._check_work(thread, [entry.event for entry in log.scan(thread)])
            found = verify(log)
        self.faults += [problem.message for problem in found.problems]
        self.faults += (self._folder / "faults").read_text().splitlines()
        self._expect(self.figures["largest WAL, in bytes"] <= WAL_BYTES_MAX, "the WAL is too large")
        self._expect(not list(self._folder.glob("runs.db-*")), "side files are left")
        self.figures.update(threads=found.threads, events=found.events, ThreadBusy=self._tally[-1])
        self.figures["backups and prunings"] = self._upkeep_rounds.value
        self.figures["log, in bytes"] = self._db.stat().st_size

    def _check_work(self, thread, events):
        marks = writers.marks(self._folder, thread)
        payments = [name for name, _ in marks if name.startswith("payment")]
        self._expect(payments == [f"payment{n}" for n in range(ROUNDS)], f"{thread}: {payments}")
        last = {}
        for task, pid in marks:
            if task in last:
                self.figures["tasks run again, their result unsaved"] += 1
                self._expect(last[task] in self._ended, f"{thread}: {task} ran again for nothing")
            last[task] = int(pid)
        kinds = Counter(event.type for event in events)
        self._expect(kinds["completed"] == len(EXPECTED), f"{thread}: a saved task ran again")
        self.figures["runs cut off"] += kinds["claimed"] - kinds["released"]
        self.figures["effects in doubt"] += kinds["asked"] - 1

    def _strike(self, victim, sent):
        """Gives the process that is to take its place."""
        self._expect(victim.is_alive(), f"a writer has ended by itself, with {victim.exitcode}")
        self.figures[sent.name] += 1
        if victim.is_alive():
            os.kill(victim.pid, sent)
            if sent is SIGSTOP:
                self._watch(self._rng.uniform(0, 0.4))
                os.kill(victim.pid, SIGCONT)
                return victim
        self._ended.add(victim.pid)
        # Python drops a KeyboardInterrupt that it raises in a finaliser, so a person presses again.
        if not self._wait(lambda: not victim.is_alive(), 10) and sent is SIGINT:
            self.figures["second SIGINT"] += 1
            os.kill(victim.pid, sent)
        if not self._wait(lambda: not victim.is_alive()):
            self.faults.append(f"a writer has outlived {sent.name}")
            victim.kill()
        self._expect(victim.exitcode in (0, -sent), f"{sent.name} gave {victim.exitcode}")
        return self._writer()

    def _writer(self):
        return _start(writers.write, self._folder, self._rng.choice(self._spellings), self._tally)

    def _keeper(self):
        return _start(writers.keep_up, self._folder, self._db, self._upkeep_rounds)

    def _kill_keeper(self, keeper):
        self._expect(keeper.is_alive(), f"the upkeep has ended by itself, with {keeper.exitcode}")
        self.figures["upkeep killed"] += 1
        keeper.kill()
        keeper.join()
        return self._keeper()

    def _was_sent(self, sent):
        return self.figures[sent.name] > 0

    def _watch(self, seconds):
        deadline = time.monotonic() + seconds
        with suppress(TimeoutError):
            while self._tui.read(deadline):
                pass
        with suppress(FileNotFoundError):
            size = Path(f"{self._db}-wal").stat().st_size
            self.figures["largest WAL, in bytes"] = max(self.figures["largest WAL, in bytes"], size)

    def _wait(self, is_so, seconds=TIMEOUT_S):
        deadline = time.monotonic() + seconds
        while not is_so() and time.monotonic() < deadline:
            time.sleep(0.002)
        return is_so()

    def _check_tui(self):
        self._expect(self._tui.quit()[0] == 0, "the TUI has failed")
        for word in ("Unexpected", "Traceback", "damaged", "locked", "cannot"):
            self._expect(word.encode() not in self._tui.output, f"the TUI has said {word!r}")

    def _expect(self, is_so, fault):
        if not is_so:
            self.faults.append(fault)


def _start(target, *arguments):
    """The process lets signals in once it is running our code."""
    process = _FORK.Process(target=target, args=arguments, daemon=True)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGINT, SIGTERM])
    process.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return process


def main():
    parser = argparse.ArgumentParser(description="Kill real processes that share one log.")
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    given = parser.parse_args()
    print(
        f"Storm of {WRITERS} writers, upkeep, a reader and the TUI: seed {given.seed}",
        flush=True,
    )
    signal.signal(SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        storm = Storm(Path(folder), random.Random(given.seed))
        storm.rage(given.kills)
        storm.survey()
    storm.figures.update(faults=len(storm.faults), seconds=round(time.monotonic() - began))
    for name, figure in sorted(storm.figures.items()):
        print(f"{figure:>11,}  {name}")
    for fault in storm.faults:
        print(fault)
    return bool(storm.faults)


if __name__ == "__main__":
    sys.exit(main())
