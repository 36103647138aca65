"""Ctrl-C during a sync run.

Python raises KeyboardInterrupt between any two instructions, which could leave a lock held or a
step half recorded. So while the engine's own code is running, the run is asked to stop instead,
and raises it once that is logged.
"""

import signal
import threading
from types import FrameType
from typing import Any

from eventgraph.engine.durable.context import Context
from eventgraph.engine.stepping.attempt import Attempt
from eventgraph.engine.stepping.run import Run

_OURS = ("eventgraph.engine.", "eventgraph.log.", "eventgraph.core.")
_CALLS_USER_CODE = (Attempt._invoke.__code__, Context.effect.__code__)


class OrderlyInterrupt:
    """Takes the place of Python's default handler, never of one that the program set."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._replaced: Any = None
        self._pressed = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if handler is signal.default_int_handler or isinstance(handler, OrderlyInterrupt):
                self._replaced = handler
                signal.signal(signal.SIGINT, self)

    def __exit__(self, *_error: object) -> None:
        replaced, self._replaced = self._replaced, None
        if replaced and (meanwhile := signal.signal(signal.SIGINT, replaced)) is not self:
            signal.signal(signal.SIGINT, meanwhile)

    def __call__(self, _number: int, frame: FrameType | None) -> None:
        insisted, self._pressed = self._pressed, True
        while frame and not frame.f_globals.get("__name__", "").startswith(_OURS):
            frame = frame.f_back
        if insisted or frame is None or frame.f_code in _CALLS_USER_CODE:
            raise KeyboardInterrupt
        self._run.abort(KeyboardInterrupt())

    def __repr__(self) -> str:
        return "<eventgraph's handler for Ctrl-C>"
