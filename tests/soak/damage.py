"""Change each byte of a log in turn, and cut it short: `python -m tests.soak.damage`."""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from eventgraph import END, Engine, EventgraphError, Log
from eventgraph.debug import verify
from tests.engines import chain
from tests.stores import frequent_snapshots, root_page

THREADS = "done", "asks", "fork", "forj"  # The last two are one bit apart.


def _count(state, ctx):
    if state["x"] == 12:
        ctx.interrupt("go on?")
    return {"x": state["x"] + 1, "log": f"note {state['x']}"}


GRAPH = chain(count=_count)
GRAPH.add_conditional_edges("count", lambda state: "count" if state["x"] % 5 else END)


class Wrong(AssertionError):
    pass


class Specimen:
    """A small log with forks, snapshots and a question, and all that it says while it is whole."""

    def __init__(self, folder):
        self._db, self.figures = folder / "runs.db", Counter()
        with frequent_snapshots(), Engine(GRAPH, self._db) as engine:
            engine.run({"x": 0}, thread="done")
            engine.run({"x": 10}, thread="asks")
            engine.fork("done", at=2, to="fork")
            engine.fork("done", at=3, to="forj")
            for end in "ab":  # A large value, and a change to it.
                engine.update_state("forj", {"x": "large " * 700 + end})
        self.commits_root = root_page(self._db, "commits").start
        self.whole = self._db.read_bytes()
        self._truth = self._answers(self.whole)
        assert EventgraphError not in self._truth.values()

    def change(self, offset, rng):
        bits = rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)])
        self.put(offset, self.whole[offset] ^ bits)

    def put(self, offset, value):
        data = bytearray(self.whole)
        data[offset] = value
        self._check(data, f"byte {offset} changed from {self.whole[offset]} to {data[offset]}")

    def cut(self, length):
        self._check(self.whole[:length], f"the file cut to {length} bytes")

    def _check(self, data, harm):
        try:
            answers = self._answers(data)
        except Exception as error:
            raise Wrong(f"With {harm}: {error!r}") from error
        refused = [name for name, answer in answers.items() if answer is EventgraphError]
        wrong = {name for name in answers.keys() - refused if answers[name] != self._truth[name]}
        # The lists are not checked against the events, unless by `verify`.
        if answers.get("verify") is not True:
            wrong -= {"verify", "threads", "inbox"}
        # A result needs a write, and one byte of SQLite's header makes a sound file read-only.
        unread = [name for name in refused if not name.startswith("the result")]
        if unread and answers.get("verify") is True:
            raise Wrong(f"With {harm}, the log verifies, and yet {unread[0]} is refused")
        if wrong:
            name = min(wrong)
            raise Wrong(f"With {harm}, {name} is {answers[name]}, not {self._truth[name]}")
        self.figures["refused, at least in part" if refused else "answered rightly"] += 1

    def _answers(self, data):
        for path in self._db.parent.iterdir():
            path.unlink()
        self._db.write_bytes(data)
        log = _attempt(partial(Log, self._db, durability="normal"))
        if log is EventgraphError:
            return {"open": log}
        with log, Engine(GRAPH, log) as engine:
            calls = {
                "verify": lambda: verify(log).ok,
                "threads": log.threads,
                "inbox": log.inbox,
            }
            for thread in THREADS:
                calls[f"the state of {thread}"] = partial(log.state, thread)
                calls[f"step 1 of {thread}"] = partial(log.state, thread, at=1)
                calls[f"the events of {thread}"] = partial(log.events, thread)
            calls["the result of asks"] = lambda: engine.resume("asks", True).values
            calls["the result of fork"] = lambda: engine.resume("fork").values
            return {name: _attempt(call) for name, call in calls.items()}


def _attempt(call):
    try:
        return call()
    except EventgraphError:
        return EventgraphError


def main():
    parser = argparse.ArgumentParser(description="Damage a log in every place.")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--every", type=int, default=1, help="try only every so many bytes")
    given = parser.parse_args()
    print(f"Damage, with seed {given.seed}", flush=True)
    rng, began, memory = random.Random(given.seed), time.monotonic(), Path("/dev/shm")
    with tempfile.TemporaryDirectory(dir=memory if memory.is_dir() else None) as folder:
        specimen = Specimen(Path(folder))
        figures, size = specimen.figures, len(specimen.whole)
        harms = [partial(specimen.change, at, rng) for at in range(0, size, given.every)]
        harms += [partial(specimen.cut, length) for length in range(1, size, 16 * given.every + 1)]
        for harm in harms:
            try:
                harm()
            except Wrong as wrong:
                print(str(wrong)[:500], flush=True)
                figures["wrong"] += 1
    figures.update(files=len(harms), wrong=0, seconds=round(time.monotonic() - began))
    for name, figure in sorted(figures.items()):
        print(f"{figure:>9,}  {name}")
    return bool(figures["wrong"])


if __name__ == "__main__":
    sys.exit(main())
