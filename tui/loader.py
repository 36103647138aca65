"""Reading the log off the UI's thread."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from textual.dom import DOMNode

from eventgraph import EventgraphError

T = TypeVar("T")

_QUIET_S = 0.2
_CALLS_UNHINDERED = 5000


class BackgroundLoader(Generic[T]):
    """Makes one read at a time. Of those asked for meanwhile, only the last is made.

    `show` and `fail` are called on the UI's thread. A read's error never closes the app.
    """

    def __init__(
        self,
        owner: DOMNode,
        show: Callable[[T], object],
        fail: Callable[[EventgraphError], object],
    ) -> None:
        self._owner, self._show, self._fail = owner, show, fail
        self._wanted: Callable[[], T] | None = None
        self._is_stale = False
        self.is_busy = False
        self._is_loading = False

    @property
    def is_reading(self) -> bool:
        """Unlike `is_busy`, it is false while the last result is being shown."""
        return self._is_loading or self._wanted is not None

    def request(self, read: Callable[[], T]) -> None:
        self._wanted = read
        if not self.is_busy:
            self.is_busy = True
            self._owner.run_worker(self._drain)  # type: ignore[arg-type]

    def drop(self) -> None:
        """Show nothing of what has been asked for so far."""
        self._wanted, self._is_stale = None, True

    async def _drain(self) -> None:
        thread = ThreadPoolExecutor(1)  # Not shared, so that no slow read holds up another.
        try:
            while read := self._wanted:
                self._wanted, self._is_stale = None, False
                await self._load(read, thread)
        finally:
            self.is_busy = False
            thread.shutdown(wait=False)

    async def _load(self, read: Callable[[], T], thread: ThreadPoolExecutor) -> None:
        self._is_loading = True
        try:
            result = await asyncio.get_running_loop().run_in_executor(thread, read)
        except (Exception, SystemExit) as error:  # A user's node may raise anything.
            self._is_loading = False
            if self._is_wanted:
                self._fail(_explained(error))
        else:
            self._is_loading = False
            if self._is_wanted:
                self._show(result)

    @property
    def _is_wanted(self) -> bool:
        return self._owner.is_attached and self._owner.app.is_running and not self._is_stale


class Pace:
    """Holds long reads back while keys are being pressed, since both need the interpreter."""

    def __init__(self) -> None:
        self._quiet_from = 0.0
        self._calls = 0

    def note_key(self) -> None:
        self._quiet_from = time.monotonic() + _QUIET_S

    def give_way(self) -> None:
        """Call it often. A read that is short is never held back."""
        self._calls += 1
        while self._calls > _CALLS_UNHINDERED and time.monotonic() < self._quiet_from:
            time.sleep(_QUIET_S / 4)


def _explained(error: BaseException) -> EventgraphError:
    return error if isinstance(error, EventgraphError) else EventgraphError(f"Unexpected {error!r}")
