"""What a caller holds to steer a run from outside, and to count its tokens."""

import threading
from collections.abc import Callable

from eventgraph.core.usage import Usage


class RunControl:
    """Stops the runs that it is given to. Callable from any OS thread, or a signal handler.

    A request is permanent, so give the call that continues the thread a new control, or none.
    """

    def __init__(self) -> None:
        self.cancelled = False
        self.safe_point_requested = False
        self._cancellers: set[Callable[[], object]] = set()
        self._wakers: set[Callable[[], object]] = set()

    def cancel(self) -> None:
        """Stop now. The call raises `RunCancelled`, and the thread is recoverable."""
        self.cancelled = True
        for cancel in self._cancellers.copy():
            cancel()

    def request_safe_point(self) -> None:
        """Let the step in flight commit, then return `safe_point`. `resume` goes on from there.

        A sleep is not waited out: the call returns `sleeping`.
        """
        self.safe_point_requested = True
        for wake in self._wakers.copy():
            wake()


class UsageAccumulator:
    """Adds up the model replies of the calls that it is given to, whether or not they fail."""

    def __init__(self) -> None:
        self.usage = Usage()
        self._lock = threading.Lock()

    def add(self, usage: Usage) -> None:
        with self._lock:
            self.usage += usage

    @property
    def input_tokens(self) -> int | None:
        return self.usage.input_tokens

    @property
    def output_tokens(self) -> int | None:
        return self.usage.output_tokens

    @property
    def total_tokens(self) -> int | None:
        return self.usage.total_tokens

    @property
    def cached_tokens(self) -> int | None:
        return self.usage.cached_tokens

    @property
    def reasoning_tokens(self) -> int | None:
        return self.usage.reasoning_tokens

    def __repr__(self) -> str:
        return f"<UsageAccumulator {self.usage!r}>"
