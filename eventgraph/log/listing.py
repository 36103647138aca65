"""The thread list and the inbox, read from summaries so that no thread has to be folded.

A summary is only a cache. One that is missing, damaged or behind its thread is made anew from the
events as the list is read. A summary has stand-ins for the large values in its questions, and the
caller chooses when those are read.
"""

import dataclasses
import heapq
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from eventgraph.core.codec.untyped import plain
from eventgraph.core.errors import CorruptLog, UnknownThread
from eventgraph.core.events import Asked
from eventgraph.core.large import REPLY_BYTES_MAX
from eventgraph.core.status import Status
from eventgraph.log.metadata import matches
from eventgraph.log.reader import Folded, ThreadReader
from eventgraph.log.store import Listing, Query, Summary
from eventgraph.log.threads import Readers, Threads
from eventgraph.log.views import (
    ThreadInfo,
    Unread,
    asks_while_running,
    describe,
    has_large_question,
    interrupts_of,
    is_of_workflow,
    summarise,
)

Lender: TypeAlias = Callable[[], AbstractContextManager[Readers]]
"""Gives a log's threads for a moment, at any later time."""

_PAGE_THREADS = 200


class ThreadList:
    """The threads of a log, as their summaries show them."""

    def __init__(self, threads: Threads) -> None:
        self._threads, self._store = threads, threads.store

    def infos(
        self,
        query: Query,
        status: Status | None = None,
        *,
        outline: bool = False,
        later: Lender | None = None,
    ) -> Iterator[ThreadInfo]:
        """The lines that match. A summary that is missing or wrong is repaired on the way.

        In an `outline`, questions may have stand-ins for their large values. With `later`, such
        questions are read from there on first use. Otherwise they are read now.
        """
        self.restore_summaries()
        if status is not None:  # A crashed thread is stored as running: only its claim differs.
            query = replace(query, status="running" if status is Status.CRASHED else status.value)
        for listing in self._by_last_event(query):
            with suppress(UnknownThread):  # Deleted meanwhile.
                info, summary = self._info(listing)
                if status not in (None, info.status) or not matches(info.metadata, query.metadata):
                    continue
                if summary.position < listing.last and is_of_workflow(summary):
                    info = self._with_latest_step(info)
                if info.interrupts and not outline and has_large_question(summary):
                    info = self._with_unread(info, later) if later else self._with_questions(info)
                yield info

    def _by_last_event(self, query: Query) -> Iterator[Listing]:
        """Like `listings`, by the time of each thread's last event.

        That is the time of its summary, except that a running call stores none for its steps. So
        the running threads are read first, and put in their places among the others.
        """
        if query.status not in (None, Status.RUNNING):
            return self.listings(query)
        untimed = replace(query, status=Status.RUNNING.value, since_us=None, after=None)
        running = {each.name: each for each in self.listings(untimed)}
        placed = [each for each in running.values() if _is_in_period(each, query)]
        placed.sort(key=_place, reverse=not query.oldest_first)
        stored = () if query.status else self.listings(query)
        others = (each for each in stored if each.name not in running)
        return heapq.merge(placed, others, key=_place, reverse=not query.oldest_first)

    def listings(self, query: Query) -> Iterator[Listing]:
        """The stored rows that match, unchecked, read a page at a time."""
        while True:
            page = self._store.page(query, _PAGE_THREADS)
            yield from page
            if len(page) < _PAGE_THREADS:
                return
            last = page[-1].summary
            query = replace(query, after=(last.time_us, page[-1].name), due_from_us=last.due_us)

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
        folded, status = _with_whole_questions(reader)
        summary = summarise(folded.thread, folded.time_us)
        self._store.summarise(reader.row.id, summary)
        return summary, status

    def _info(self, listing: Listing) -> tuple[ThreadInfo, Summary]:
        """The line, and the summary that it was made from."""
        summary = listing.summary
        with suppress(ValueError, IndexError, OverflowError, msgspec.DecodeError):
            status = Status(summary.status)
            if status is not Status.RUNNING and summary.position == listing.last:
                return describe(listing, summary, status), summary
            if status is Status.RUNNING and self._store.is_alive(summary.owner or ""):
                info = describe(listing, summary, status)
                return self._with_questions(info) if asks_while_running(summary) else info, summary
            if status is Status.RUNNING and self.is_unmoved(listing):
                return describe(listing, summary, Status.CRASHED), summary
        summary, status = self.repair_summary(listing.name)
        return describe(listing, summary, status), summary

    def _with_questions(self, info: ThreadInfo) -> ThreadInfo:
        folded, _ = _with_whole_questions(self._threads.reader(info.thread))
        return dataclasses.replace(info, interrupts=interrupts_of(info.thread, folded.thread))

    def _with_latest_step(self, info: ThreadInfo) -> ThreadInfo:
        """A running call stores no summary for the steps that a workflow takes."""
        with suppress(CorruptLog):  # `verify` reports the damage.
            thread = self._threads.reader(info.thread).outline().fold().thread
            return dataclasses.replace(info, step=thread.shown_step)
        return info

    def _with_unread(self, info: ThreadInfo, later: Lender) -> ThreadInfo:
        thread = self._threads.reader(info.thread).row.id  # Its name may pass to another thread.
        interrupts = [
            dataclasses.replace(each, value=Unread(partial(_question, later, thread, each.id)))
            for each in info.interrupts
        ]
        return dataclasses.replace(info, interrupts=interrupts)

    def is_unmoved(self, listing: Listing) -> bool:
        """False if the thread has been claimed, released or deleted since it was listed."""
        row = self._store.find(listing.name)
        return row is not None and row.reached <= listing.summary.position


def _place(listing: Listing) -> tuple[int, str]:
    return listing.time_us, listing.name


def _is_in_period(listing: Listing, query: Query) -> bool:
    if query.since_us is not None and listing.time_us < query.since_us:
        return False
    if query.before_us is not None and listing.time_us >= query.before_us:
        return False
    if query.after is None:
        return True
    return _place(listing) > query.after if query.oldest_first else _place(listing) < query.after


def _question(lend: Lender, thread: int, question_id: str) -> Any:
    """The value of a question, answered since or not. A breakpoint's is None."""
    position = int(question_id.removeprefix("q"))
    with lend() as threads:
        reader = threads.reader_of(thread).outline(whole="asked")
        event = next(reader.entries(position - 1)).event
    return plain(event.question) if isinstance(event, Asked) else None


def _with_whole_questions(reader: ThreadReader) -> tuple[Folded, Status]:
    """An outline of the thread's state, in which the open questions are whole."""
    folded, status = reader.outline(REPLY_BYTES_MAX).fold_with_status()
    unread = {each.position: each.question for each in folded.thread.waiting() if each.question}
    if unread:
        for entry in reader.outline(whole="asked").entries(min(unread) - 1):
            if isinstance(entry.event, Asked) and entry.position in unread:
                unread.pop(entry.position).value = entry.event.question
                if not unread:
                    break
    return folded, status
