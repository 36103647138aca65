"""The thread list and the inbox, read from summaries so that no thread has to be folded.

A summary is only a cache. One that is missing, damaged or behind its thread is made anew from the
events as the list is read.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from eventgraph.core.errors import CorruptLog, UnknownThread
from eventgraph.core.status import Status
from eventgraph.log.store import Listing, Query, Summary
from eventgraph.log.threads import Threads
from eventgraph.log.views import ThreadInfo, asks_while_running, describe, interrupts_of, summarise

_PAGE_THREADS = 200


class ThreadList:
    """The threads of a log, as their summaries show them."""

    def __init__(self, threads: Threads) -> None:
        self._threads, self._store = threads, threads.store

    def infos(self, query: Query, status: Status | None = None) -> Iterator[ThreadInfo]:
        """The lines that match. A summary that is missing or wrong is repaired on the way."""
        self.restore_summaries()
        if status is not None:  # A crashed thread is stored as running: only its claim differs.
            query = replace(query, status="running" if status is Status.CRASHED else status.value)
        for listing in self.listings(query):
            with suppress(UnknownThread):  # Deleted meanwhile.
                info = self._info(listing)
                if status in (None, info.status):
                    yield info

    def listings(self, query: Query) -> Iterator[Listing]:
        """The stored rows that match, unchecked, read a page at a time."""
        while True:
            page = self._store.page(query, _PAGE_THREADS)
            yield from page
            if len(page) < _PAGE_THREADS:
                return
            query = replace(query, after=(page[-1].summary.time_us, page[-1].name))

    def count(self) -> int:
        return self._store.count()

    def summary(self, name: str) -> Summary | None:
        return self._store.summary(self._threads.reader(name).row.id)

    def wait(self, seen: object, timeout: float) -> object:
        """The log's version, as soon as a commit makes it differ from `seen`, or at `timeout`."""
        return self._store.wait(seen, timeout)

    def restore_summaries(self) -> None:
        """Give a summary to each thread that lacks one."""
        for name in self._store.unlisted():
            with suppress(UnknownThread, CorruptLog):  # `verify` reports the damage.
                self.repair_summary(name)

    def repair_summary(self, name: str) -> tuple[Summary, Status]:
        """Make the thread's summary anew from its events, and store it."""
        reader = self._threads.reader(name)
        folded, status = reader.fold_with_status()
        summary = summarise(folded.thread, folded.time_us)
        self._store.summarise(reader.row.id, summary)
        return summary, status

    def _info(self, listing: Listing) -> ThreadInfo:
        summary = listing.summary
        with suppress(ValueError, IndexError, OverflowError, msgspec.DecodeError):
            status = Status(summary.status)
            if status is not Status.RUNNING and summary.position == listing.last:
                return describe(listing, summary, status)
            if status is Status.RUNNING and self._store.is_alive(summary.owner or ""):
                info = describe(listing, summary, status)
                return self._with_questions(info) if asks_while_running(summary) else info
            if status is Status.RUNNING and self._is_unmoved(listing):
                return describe(listing, summary, Status.CRASHED)
        return describe(listing, *self.repair_summary(listing.name))

    def _with_questions(self, info: ThreadInfo) -> ThreadInfo:
        thread = self._threads.reader(info.thread).fold().thread
        return dataclasses.replace(info, interrupts=interrupts_of(info.thread, thread))

    def _is_unmoved(self, listing: Listing) -> bool:
        """False if the runner is gone only because it finished while the list was being read."""
        return self._threads.reader(listing.name).row.reached == listing.summary.position
