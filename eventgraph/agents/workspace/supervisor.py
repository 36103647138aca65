"""A small program that runs one shell command, and ends all the processes that the command starts.

    python supervisor.py COMMAND PARENT_PID MARK...

It stops when the command does, when its own standard input closes, or when its parent has died,
even by SIGKILL. The command writes to standard output, and its exit status goes to standard error.

The supervisor leads a process group of its own, which it kills last. On Linux it also adopts the
orphans that have left that group. It signals only its group and its own unreaped children, whose
ids no other process can have been given.

It is started as a script, and imports only the standard library, so that it starts quickly.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.01


def main(command: str, parent: str, *marks: str) -> None:
    stops = SimpleQueue[object]()  # It is safe in a signal handler.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stops.put(None))
    _adopt_orphans()
    shell = subprocess.Popen(
        command,
        shell=True,
        executable=shutil.which("bash"),
        env=os.environ | dict.fromkeys(marks, "1"),
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
    )
    threading.Thread(target=lambda: stops.put(os.read(0, 1)), daemon=True).start()
    try:
        while shell.poll() is None and _goes_on(stops, int(parent)):
            pass
        os.write(2, str(shell.poll()).encode())
    finally:
        _end_descendants()


def _goes_on(stops: SimpleQueue[object], parent: int) -> bool:
    """Wait a moment. A fork of the parent may hold the pipe open, so the parent is watched too."""
    with suppress(Empty):
        stops.get(timeout=_POLL_S)
        return False
    return os.getppid() == parent


def _adopt_orphans() -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _end_descendants() -> None:
    # Each round's victims leave their own children to this process.
    while sys.platform == "linux" and (killed := [pid for pid in _children() if _kill(pid)]):
        for pid in killed:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
    os.killpg(os.getpid(), signal.SIGKILL)


def _children() -> Iterator[int]:
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):  # It has just ended.
            _, parent, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                yield int(folder.name)


def _kill(pid: int) -> bool:
    """False for a process that may not be killed, such as one that `sudo` has started."""
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)
        return True
    return False


if __name__ == "__main__":
    main(*sys.argv[1:])
