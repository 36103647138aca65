"""The wall clock, by which deadlines are set and kept."""

import time
from datetime import timedelta

from eventgraph.core.errors import InvalidArgument

_YEARS_MAX = 1000
_SECONDS_MAX = _YEARS_MAX * 365 * 86400


def now_us() -> int:
    return time.time_ns() // 1000


def to_seconds(name: str, duration: float | timedelta) -> float:
    """Check the argument `name`, which is a length of time."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not (is_number and 0 <= seconds <= _SECONDS_MAX):
        raise InvalidArgument(
            f"`{name}` is a number of seconds or a timedelta, from 0 up to {_YEARS_MAX:,} years, "
            f"not {duration!r}."
        )
    return seconds


def deadline_after(name: str, duration: float | timedelta) -> int:
    return now_us() + round(to_seconds(name, duration) * 1e6)
