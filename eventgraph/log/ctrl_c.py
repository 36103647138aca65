"""Putting Ctrl-C off while a lock is held.

Python raises KeyboardInterrupt between any two instructions, even on the first line of an
`__exit__`, so no `try` can promise to free a lock. A process that lives on, as a notebook does,
would then keep every other from writing. So whatever takes a lock of the log does it like this:

    with ctrl_c.deferred:           # From here, a press is only noted.
        while not lock.acquire(timeout=ctrl_c.WAIT_SLICE_S):
            ctrl_c.deferred.check() # Where it is safe, a long wait lets it through.
        try: ...
        finally: lock.release()
                                    # The program's own handler gets it here at the latest.
"""

import sys
import threading
from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]
from collections.abc import Callable
from types import CodeType, FrameType

# `signal` wraps these in conversions to enums, which take longer than a read of the log.

WAIT_SLICE_S = 0.25
"""The longest wait on a lock or a queue. On Windows, Ctrl-C does not interrupt one."""

interruptible: set[CodeType] = set()
"""Functions that may wait for long, and that clean up after a KeyboardInterrupt themselves."""

SignalHandler = Callable[[int, FrameType | None], object]


class DeferringHandler:
    """A handler of SIGINT that passes each press on to `respond`, once no lock is held."""

    def __init__(self, respond: SignalHandler) -> None:
        self._respond = respond

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if deferred.depth and not (frame and frame.f_code in interruptible):
            deferred.pending = self._respond
        else:
            deferred.pending = None
            self._respond(number, frame)


class _Deferral(threading.local):
    """A block that may be nested. Only the main OS thread gets signals, so only it does work."""

    depth = 0
    pending: SignalHandler | None = None
    _replaced: SignalHandler | None = None

    def __enter__(self) -> None:
        if self.depth:
            self.depth += 1
            return
        try:
            self.depth = 1
            handler = getsignal(SIGINT)
            if not isinstance(handler, DeferringHandler) and callable(handler) and _is_main():
                signal(SIGINT, DeferringHandler(handler))
                self._replaced = handler
        except BaseException:
            self.depth = 0
            raise

    def __exit__(self, *_error: object) -> None:
        if self.depth > 1:
            self.depth -= 1
            return
        try:
            if replaced := self._replaced:
                self._replaced = None
                signal(SIGINT, replaced)
        finally:
            self.depth = 0
            if self.pending:
                self.check()

    def check(self) -> None:
        """Let a press that was put off through. The caller must be ready for it to raise."""
        respond, self.pending = self.pending, None
        if respond:
            respond(SIGINT, sys._getframe())


def _is_main() -> bool:
    return threading.get_ident() == threading.main_thread().ident


deferred = _Deferral()


def acquire(lock: "threading.RLock") -> None:
    """Take the lock in a `deferred` block. If Ctrl-C is raised instead, it is not taken."""
    deferred.check()
    while not lock.acquire(True, WAIT_SLICE_S):
        deferred.check()
