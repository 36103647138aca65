"""Finding and ending the processes that a killed run has left in its folder.

A process is known by a *mark*, a variable in its environment. No process id is ever stored, so none
can be mistaken for a later process's.
"""

import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

_SWEEPS_MAX = 20


def mark_of(folder: Path, call: str = "") -> str:
    """The mark of every command that runs in the folder or, with `call`, of one of them."""
    digest = sha256(os.fsencode(f"{folder}\0{call}")).hexdigest()
    return f"EVENTGRAPH_SHELL_{digest[:32].upper()}"


def end_marked(mark: str) -> None:
    """Kill the processes that have the mark, and their descendants."""
    import psutil  # It is slow to import.

    for _ in range(_SWEEPS_MAX):
        doomed = []
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if mark in (process := psutil.Process(pid)).environ():
                    doomed += [process, *process.children(recursive=True)]
        if not doomed:
            return
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()  # It first checks that the id still belongs to that process.
