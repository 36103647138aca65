"""Ctrl-C and SIGTERM, as a request to stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from eventgraph import RunControl

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def cancel_on_signal() -> Iterator[RunControl]:
    """Gives a control that the first signal cancels."""
    control = RunControl()
    with on_signal(control.cancel):
        yield control


@contextmanager
def on_signal(stop: Callable[[], None]) -> Iterator[None]:
    """The first signal calls `stop`. A second one ends the process."""

    def handle(*_signal: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        stop()

    previous = {number: signal.signal(number, handle) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
