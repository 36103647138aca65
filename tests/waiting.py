"""Waiting for another thread or process, without guessing how long it takes."""

import time


def until(condition, *, timeout=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "It did not come about."
        time.sleep(0.005)
    return value
