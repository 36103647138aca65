"""The demo: kill an audit, recover it, answer it, fork it, and check the log."""

import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eventgraph import Engine, EventgraphError, Log, NodeCompleted, NodeStarted
from eventgraph.examples.audit import graph

_STEP_OF_THE_READS = 1


@dataclass(frozen=True)
class DemoStep:
    """One thing that happened. Every fact is read from the log or the disk."""

    name: str
    template: str
    facts: dict[str, Any]
    ok: bool = True

    def __str__(self) -> str:
        return self.template.format(**self.facts)


def play(folder: Path, db: str, report: Path, thread: str) -> Iterator[DemoStep]:
    """Audit `folder` on the new `thread`, and yield each step of the demo as it ends."""
    with Engine(graph, db) as engine:
        pid = _kill_halfway(db, thread, str(folder), str(report))
        finished = {read.args[1] for read in engine.log.effects(thread) if read.end}
        yield DemoStep(
            "kill",
            "Process {pid} audited {folder} and got SIGKILL after {finished} files. "
            "Thread {thread} is {status}.",
            _facts(engine, thread, pid=pid, folder=str(folder), finished=len(finished)),
        )
        yield _recover(engine, thread)
        yield _answer(engine, thread, report)
        yield _fork(engine, thread, report)
        yield check(engine.log, thread, finished)


def check(log: Log, thread: str, finished: set[str]) -> DemoStep:
    """Check that no file in `finished` was read again. Each read is logged before it begins."""
    reads = _reads(log, thread)
    twice = [name for name in finished if reads[name] > 1]
    return DemoStep(
        "check",
        "The log holds {reads} reads of {files} files. The kill cut {cut_short} short. "
        "Of the {finished} files finished before it, {read_twice} were read twice.",
        {
            "reads": reads.total(),
            "files": len(reads),
            "cut_short": sum(effect.end is None for effect in log.effects(thread)),
            "finished": len(finished),
            "read_twice": len(twice),
        },
        ok=not twice,
    )


def _recover(engine: Engine, thread: str) -> DemoStep:
    before = _reads(engine.log, thread)
    duplicates = engine.recover(thread).channel("duplicates")
    reads = _reads(engine.log, thread) - before
    return DemoStep(
        "recover",
        "This process read the other {reads} files and found {duplicates} sets of duplicates. "
        "The thread is {status}: it asks whether to write a report.",
        _facts(engine, thread, reads=reads.total(), duplicates=len(duplicates)),
    )


def _answer(engine: Engine, thread: str, report: Path) -> DemoStep:
    engine.resume(engine.state(thread), True)
    return DemoStep(
        "answer",
        "Told yes, it wrote {bytes:,} bytes to {report}. The thread is {status}.",
        _facts(engine, thread, report=str(report), bytes=report.stat().st_size),
    )


def _fork(engine: Engine, thread: str, report: Path) -> DemoStep:
    fork = engine.fork(thread, at=_STEP_OF_THE_READS, to=f"{thread}-fork")
    inherited, written = _reads(engine.log, fork.thread), report.stat().st_mtime_ns
    (question,) = engine.resume(fork.thread).interrupts
    held = engine.resume(question, True).interrupts
    for effect in held:
        engine.resume(effect, {"result": None})
    reads = _reads(engine.log, fork.thread) - inherited
    return DemoStep(
        "fork",
        "Thread {thread} went on from step {step}, read {reads} files and was told yes too. "
        "It held {held} write, which its source had done, and was told to skip it. It is {status}.",
        _facts(engine, fork.thread, step=fork.step, reads=reads.total(), held=len(held)),
        ok=len(held) == 1 and report.stat().st_mtime_ns == written,
    )


def _reads(log: Log, thread: str) -> Counter[str]:
    return Counter(effect.args[1] for effect in log.effects(thread) if effect.key == "measure")


def _facts(engine: Engine, thread: str, **facts: Any) -> dict[str, Any]:
    return {"thread": thread, "status": engine.state(thread).status, **facts}


# An audit in a child process, which is killed once half of its files are read.


_READS_AT_ONCE = 4


def _kill_halfway(db: str, thread: str, folder: str, report: str) -> int:
    """Run the audit in a child process, kill it halfway, and return its process id."""
    command = [sys.executable, "-P", "-m", __name__, thread, folder, report]
    env = os.environ | {"EVENTGRAPH_DB": db}  # Others can see a command line, and so a password.
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        try:
            is_halfway = child.stdout.readline()
        finally:
            child.kill()
    if not is_halfway or child.returncode == 0:
        raise EventgraphError(f"The audit of {folder!r} ended before the kill. Has it any files?")
    return child.pid


def _run_until_halfway(db: str, thread: str, folder: str, report: str) -> None:
    total = completed = 0
    with Engine(graph, db, max_concurrency=_READS_AT_ONCE) as engine:
        for event in engine.stream({"folder": folder, "report": report}, thread=thread):
            if isinstance(event, NodeStarted):
                total = event.total
            completed += isinstance(event, NodeCompleted) and event.node == "read"
            if completed and completed >= total // 2:
                # A stream starts no task while its consumer waits, so the run cannot outrun the
                # kill. If the parent dies instead, its pipe closes and the run is cancelled.
                print("halfway", flush=True)
                sys.stdin.read()
                return


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    _run_until_halfway(os.environ["EVENTGRAPH_DB"], *sys.argv[1:])
