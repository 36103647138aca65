"""The time, as eventgraph reads it and waits for it. A test can move it with a `Clock`.

Dates and logged deadlines come from `now_us`. Time-outs and pauses that a user has asked for are
measured by `monotonic`, and whoever waits for one asks `real_wait` how long to block:

    deadline = monotonic() + pause
    while monotonic() < deadline:
        time.sleep(real_wait(deadline))

Polling, and waits for locks and servers, use the `time` module, since no test can hurry those.
"""

import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, datetime, timedelta
from itertools import count
from math import inf, isfinite
from typing import TYPE_CHECKING, Self

from eventgraph.core.errors import InvalidArgument

if TYPE_CHECKING:
    import asyncio

_WAIT_S_MAX = 30.0
"""The wall clock is read this often, since it runs on while the machine is suspended."""
_MOVED_POLL_S = 0.01
"""How soon a wait notices that a test has moved the clock."""
PATIENCE_S = 2.0
"""How long a skip lets running work go on, before it takes the clock to that work's time-out."""

_clocks: list["Clock"] = []
"""The clocks whose `with` blocks are open. The last one gives the time."""
time_outs: set[Callable[[], float]] = set()
"""Each gives when the first of some running work times out, which a skip must not just pass."""


class Clock:
    """Within `with Clock() as clock`, the time of every engine, worker and log in this process.

    With `skip_waits` it moves by itself, to the end of a retry's pause, or of a sleep that is all
    that a run waits for. Without `ticks` it stands still between moves, but for a microsecond at
    each reading, which keeps events in order. Python's own `time` and `datetime` are left alone.
    """

    def __init__(self, *, skip_waits: bool = True, ticks: bool = True) -> None:
        self._readings_us = None if ticks else count(_real_us())
        self._stopped_at = time.monotonic()
        self.skip_waits = skip_waits
        self._ahead_us = 0
        self._passed_s = 0.0
        """The sum of the moves forward, since a monotonic clock never goes back."""
        self._lock = threading.RLock()
        self._held_by: tuple[float, float] = inf, 0.0
        """The time-out that a skip would pass, and the real time at which that was first so."""

    def now(self) -> datetime:
        """The time in UTC."""
        return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=self._now_us())

    def _now_us(self) -> int:
        return (next(self._readings_us) if self._readings_us else _real_us()) + self._ahead_us

    def _monotonic(self) -> float:
        return (self._stopped_at if self._readings_us else time.monotonic()) + self._passed_s

    def move(self, by: float | timedelta) -> None:
        """Go forward by seconds or a timedelta, or back if it is negative. From any OS thread."""
        seconds = by.total_seconds() if isinstance(by, timedelta) else by
        if not (isinstance(seconds, int | float) and isfinite(seconds)):
            raise InvalidArgument(
                f"`move` takes seconds or a timedelta, not {by!r}. `move_to` takes a datetime."
            )
        with self._lock:
            self._ahead_us += round(seconds * 1e6)
            self._passed_s += max(seconds, 0)

    def move_to(self, moment: datetime) -> None:
        """Go to `moment`, such as a result's `deadline`. Without a time zone it is local time."""
        if not isinstance(moment, datetime):
            raise InvalidArgument(f"`move_to` takes a datetime, not {moment!r}.")
        with self._lock:
            self.move(moment.astimezone(UTC) - self.now() + timedelta(microseconds=1))

    def _skip_to(self, until: float) -> bool:
        """Says whether it moved. Work that is running is not timed out by another's pause."""
        with self._lock:
            now = monotonic()
            first = min((due for read in time_outs.copy() if (due := read()) > now), default=inf)
            if first < until:
                if first != self._held_by[0]:
                    self._held_by = first, time.monotonic()
                if time.monotonic() < self._held_by[1] + PATIENCE_S:
                    return False
            self.move(max(min(first, until) - now, 0) + 1e-6)  # Past it, however floats round.
            return first >= until

    def __enter__(self) -> Self:
        if _clocks:
            self._ahead_us += _clocks[-1]._ahead_us
            self._passed_s += _clocks[-1]._passed_s
        _clocks.append(self)
        return self

    def __exit__(self, *_error: object) -> None:
        _clocks.remove(self)

    def __repr__(self) -> str:
        return f"<Clock at {self.now():%Y-%m-%d %H:%M:%S} UTC>"


# Reading the time.


def now_us() -> int:
    """The wall clock, in microseconds since 1970."""
    if _clocks:
        for clock in _clocks[-1:]:  # Another OS thread may just have left it.
            return clock._now_us()
    return _real_us()


def _real_us() -> int:
    return time.time_ns() // 1000


def monotonic() -> float:
    if _clocks:
        for clock in _clocks[-1:]:  # Another OS thread may just have left it.
            return clock._monotonic()
    return time.monotonic()


def next_look(left_s: float) -> float:
    """The `monotonic` time at which to look again at a wall-clock deadline, `left_s` from now."""
    return monotonic() + (left_s if _clocks else min(left_s, _WAIT_S_MAX))


# Waiting.


def real_wait(until: float, *, is_idle: bool = True) -> float:
    """How many seconds to block, on the way to a `monotonic` time.

    Without `is_idle`, the caller also waits for work that takes real time, so nothing is skipped.
    """
    left = max(until - monotonic(), 0)
    for clock in _clocks[-1:]:
        if is_idle and clock.skip_waits and clock._skip_to(until):
            return 0
        return min(left, _MOVED_POLL_S)
    return left


def skip_towards(until_us: int) -> None:
    """For one who polls, and finds that nothing can happen before this time of `now_us`."""
    if _clocks and (left_us := until_us - now_us()) > 0:
        real_wait(monotonic() + left_us / 1e6)


def sleep(seconds: float) -> None:
    deadline = monotonic() + seconds
    while monotonic() < deadline:
        time.sleep(real_wait(deadline))


async def asleep(seconds: float) -> None:
    import asyncio  # It is slow to import.

    deadline = monotonic() + seconds
    await asyncio.sleep(real_wait(deadline))
    while monotonic() < deadline:
        await asyncio.sleep(real_wait(deadline))


# Time-outs.


@contextmanager
def timed_work(deadline: float) -> Iterator[None]:
    """The block runs work that times out at this `monotonic` time."""
    time_outs.add(first_time_out := lambda: deadline)
    try:
        yield
    finally:
        time_outs.discard(first_time_out)


def was_moved_past(deadline: float) -> bool:
    """Whether work that has just ended counts as timed out all the same, as a test intends."""
    return bool(_clocks) and monotonic() > deadline


@asynccontextmanager
async def limited_by(limit: "asyncio.Timeout") -> AsyncIterator[None]:
    """`async with limit`, which also expires when the clock is moved past it."""
    import asyncio  # It is slow to import.

    async with limit:
        if not _clocks or (when := limit.when()) is None:
            yield
            return
        loop = asyncio.get_running_loop()
        deadline = monotonic() + when - loop.time()

        async def watch() -> None:
            while monotonic() < deadline:
                await asyncio.sleep(_MOVED_POLL_S)
            if not limit.expired():
                limit.reschedule(loop.time())

        watcher = loop.create_task(watch())
        try:
            with timed_work(deadline):
                yield
            while monotonic() > deadline and not limit.expired():
                await asyncio.sleep(_MOVED_POLL_S)
        finally:
            watcher.cancel()
