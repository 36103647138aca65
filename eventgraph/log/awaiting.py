"""Waiting until a thread needs no more of a worker."""

import time
from contextlib import suppress
from datetime import timedelta
from math import inf

import msgspec

from eventgraph.core.due import due_us
from eventgraph.core.errors import WaitTimeout
from eventgraph.core.state import Thread
from eventgraph.core.status import Status
from eventgraph.log.clock import now_us, to_seconds
from eventgraph.log.journal import Journal
from eventgraph.log.store import Summary
from eventgraph.log.summaries import asks_while_running
from eventgraph.log.threads import Threads
from eventgraph.log.views import to_time

_PAUSE_S_MIN, _PAUSE_S_MAX = 0.002, 0.1
_HOLD_UP_US_MAX = 1_000_000


class Vigil:
    """`look`, and sleep for `next_pause` until that gives the thread.

    A look reads one summary. That costs less than hearing of every commit to a busy log.
    """

    def __init__(self, threads: Threads, name: str, timeout: float | timedelta | None) -> None:
        self._threads, self._name = threads, name
        self._timeout = inf if timeout is None else to_seconds("timeout", timeout)
        self._began = time.monotonic()

    def block(self) -> Journal:
        while (journal := self.look()) is None:
            time.sleep(self.next_pause())
        return journal

    def look(self) -> Journal | None:
        """The thread, only to be read, if it has ended or waits for a person."""
        threads = self._threads
        lineage = threads.lineage(self._name)
        summary = threads.store.summary(lineage.row.id)
        is_left = lineage.row.copied or any(row.copied for row in threads.callers(lineage.row))
        goes_on = summary and _goes_on(summary.status, summary.due_us) and not _may_hurry(summary)
        if goes_on and not is_left:
            return None
        replayed, status = threads.load(lineage)
        hurries = status is Status.RUNNING and _hurries(replayed.thread)
        if not (is_left or hurries) and _goes_on(status, due_us(replayed.thread)):
            return None
        journal = threads.journal(self._name, lineage.row.id, replayed)
        journal.status = status
        return journal

    def next_pause(self) -> float:
        """Raises `WaitTimeout` once the time is up."""
        waited = time.monotonic() - self._began
        if waited < self._timeout:
            return min(max(waited / 10, _PAUSE_S_MIN), _PAUSE_S_MAX, self._timeout - waited)
        replayed, status = self._threads.load(self._threads.lineage(self._name))
        advice = "Wait again" if status is Status.RUNNING else "See that a worker runs its graph"
        if (due := due_us(replayed.thread) or 0) > now_us():
            advice = f"It wakes at {to_time(due):%Y-%m-%d %H:%M:%S} UTC"
        raise WaitTimeout(
            f"Thread {self._name!r} is still {status} after {self._timeout:g} s. {advice}.",
            thread=self._name,
            status=status,
        )


def _goes_on(status: str, due: int | None) -> bool:
    """A question that has time left is a person's turn, though it would time out without one."""
    return due is not None and (status != Status.INTERRUPTED or due <= now_us())


def _may_hurry(summary: Summary) -> bool:
    with suppress(msgspec.DecodeError):
        return asks_while_running(summary)
    return False


def _hurries(thread: Thread) -> bool:
    """Whether a question's time is running out while the tasks beside it hold the pause up."""
    for waiting in thread.waiting():
        if (asked := waiting.question) and asked.deadline_us and asked.timeout_us:
            left_us = asked.deadline_us - now_us()
            if 0 < left_us < asked.timeout_us - min(asked.timeout_us // 5, _HOLD_UP_US_MAX):
                return True
    return False
