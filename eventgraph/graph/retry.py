"""When a failed node is tried again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from eventgraph.core.errors import EventgraphError, InvalidArgument


@dataclass(frozen=True)
class Retry:
    """Up to `tries` attempts. The first wait is `pause` seconds, and each is `factor` times longer.

    `when` limits retries to some errors: exception classes, or a function of the exception.
    `fresh` names effects whose recorded results are discarded before the next attempt.
    Questions, cancellation and the engine's own errors are never retried.
    """

    tries: int = 3
    pause: float = 1.0
    factor: float = 2.0
    max_pause: float = 30.0
    when: Callable[[Any], bool] | type[Exception] | tuple[type[Exception], ...] | None = None
    fresh: Sequence[str] = ()

    def __post_init__(self) -> None:
        if type(self.tries) is not int or self.tries < 1:
            raise InvalidArgument(
                f"Retry(tries={self.tries!r}): count the first attempt too, so give 1 or more."
            )
        for name in ("pause", "factor", "max_pause"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not value >= 0:
                raise InvalidArgument(f"Retry({name}={value!r}): give a number, 0 or more.")
        if math.isinf(self.pause):
            raise InvalidArgument("Retry(pause=inf) would never try again. Give tries=1 instead.")
        if not (self.when is None or callable(self.when) or isinstance(self.when, tuple)):
            raise InvalidArgument("Retry(when=...) takes exception classes, or a function.")
        if isinstance(self.fresh, str):
            object.__setattr__(self, "fresh", (self.fresh,))


def pause_after(retry: Retry, attempt: int, error: Exception) -> float | None:
    """Seconds to wait after failed attempt number `attempt`, or None to give up."""
    if attempt >= retry.tries or (isinstance(error, EventgraphError) and not error.retryable):
        return None
    when = retry.when
    if when and not (isinstance(error, when) if isinstance(when, type | tuple) else when(error)):
        return None
    try:
        return float(min(retry.pause * retry.factor ** (attempt - 1), retry.max_pause))
    except OverflowError:
        return retry.max_pause if retry.pause else 0.0
