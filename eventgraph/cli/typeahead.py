"""What a person types at a chat's terminal while the agent works."""

import os
import select
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_POLL_S = 0.02
_LINE_BYTES_MAX = 2**16


@contextmanager
def hearing(take: Callable[[str], None]) -> Iterator[None]:
    """During the block, `take` gets each line that is typed, on another OS thread. Ctrl-D is /quit.

    A pipe's lines are a script, each meant for the prompt that comes next, so they are left alone.
    """
    if sys.platform == "win32" or not sys.stdin.isatty():
        yield
        return
    ended, keyboard = threading.Event(), sys.stdin.fileno()

    def listen() -> None:
        while not ended.is_set():
            if select.select([keyboard], [], [], _POLL_S)[0]:
                if not (typed := os.read(keyboard, _LINE_BYTES_MAX)):
                    return take("/quit")
                take(typed.decode(sys.stdin.encoding, errors="replace").strip())
        return None

    (listener := threading.Thread(target=listen, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        listener.join()
