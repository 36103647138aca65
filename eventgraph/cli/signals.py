"""Ctrl-C and SIGTERM, as the cancellation of a run."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from eventgraph import RunControl

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def cancel_on_signal() -> Iterator[RunControl]:
    """Gives a control that the first signal cancels. A second one ends the process."""
    control = RunControl()

    def cancel(*_signal: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        control.cancel()

    previous = {number: signal.signal(number, cancel) for number in _SIGNALS}
    try:
        yield control
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
