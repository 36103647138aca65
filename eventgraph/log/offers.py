"""Hears of what other callers leave for the threads that this process runs.

One OS thread serves all the runs of a log, with one small read for them all. It exists only while
something runs, and a run that is over within `POLL_S` is never looked for.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

from eventgraph.core.errors import EventgraphError
from eventgraph.log.store import Mailbox

POLL_S = 0.02
_POLL_S_MIN = 0.001
"""After an offer the pause grows from this, since its poster may well have more."""

Taker = Callable[[list[bytes]], None]


class OfferWatcher:
    """Hands each offer for a watched thread to that thread's taker, on an OS thread of its own."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._takers: dict[int, Taker] = {}
        self._poller: threading.Thread | None = None
        self._has_new_taker = False
        """Since the last look. Runs that follow each other then need no new OS thread."""
        self._lock, self._hurried = threading.Lock(), threading.Event()

    def watch(self, thread: int, take: Taker) -> bool:
        """False if the system has no OS thread to spare, so that the caller must try again."""
        with self._lock:
            self._takers[thread], self._has_new_taker = take, True
            if self._poller is None or not self._poller.is_alive():  # As in a forked process.
                self._poller = threading.Thread(target=self._poll, name="eventgraph-mail")
                self._poller.daemon = True
                try:
                    self._poller.start()
                except RuntimeError:
                    return False
        return True

    def forget(self, thread: int, take: Taker) -> None:
        with self._lock:
            if self._takers.get(thread) == take:  # Its next run may have begun.
                del self._takers[thread]

    def hurry(self) -> None:
        """This process has just left an offer."""
        if self._takers:
            self._hurried.set()

    def _poll(self) -> None:
        pause = POLL_S
        while True:
            self._hurried.wait(pause)
            self._hurried.clear()
            with self._lock:
                if not (self._takers or self._has_new_taker):
                    self._poller = None
                    return
                self._has_new_taker = False
            pause = _POLL_S_MIN if self._hand_out() else min(pause * 1.5, POLL_S)

    def _hand_out(self) -> bool:
        found = False
        with suppress(EventgraphError):  # The runs' next commits meet the same error.
            for thread in self._mailbox.threads_with_offers() if self._takers else ():
                if thread in self._takers:
                    offers = [offer for _, offer in self._mailbox.take_offers(thread)]
                    if take := self._takers.get(thread):
                        take(offers)
                    found = True
        return found
