"""An audit in a child process, which is killed once half of its files are read."""

import os
import signal
import subprocess
import sys

from eventgraph import Engine, EventgraphError, NodeCompleted, NodeStarted
from eventgraph.examples.audit import graph

_READS_AT_ONCE = 4


def kill_halfway(db: str, thread: str, folder: str, report: str) -> int:
    """Returns the id that the process had."""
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
    started = completed = 0
    with Engine(graph, db, max_concurrency=_READS_AT_ONCE) as engine:
        for event in engine.stream({"folder": folder, "report": report}, thread=thread):
            started += isinstance(event, NodeStarted) and event.node == "read"
            completed += isinstance(event, NodeCompleted) and event.node == "read"
            if completed and completed >= started // 2:
                # A stream starts no task while its consumer waits, so the run cannot outrun the
                # kill. If the parent dies instead, its pipe closes and the run is cancelled.
                print("halfway", flush=True)
                sys.stdin.read()
                return


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    _run_until_halfway(os.environ["EVENTGRAPH_DB"], *sys.argv[1:])
