"""The thread list and the inbox, read from summaries, which are repaired where they are wrong."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from eventgraph.core.errors import CorruptLog, UnknownThread
from eventgraph.core.status import Status
from eventgraph.log.store import Listing, Query, Store, Summary
from eventgraph.log.summaries import asks_while_running, describe, summarise
from eventgraph.log.threads import Threads
from eventgraph.log.views import ThreadInfo, interrupts_of

_PAGE_THREADS = 200


def list_threads(threads: Threads, query: Query, status: Status | None) -> Iterator[ThreadInfo]:
    restore_summaries(threads)
    if status is not None:  # Only a lock tells these two apart.
        query = replace(query, status="running" if status is Status.CRASHED else status.value)
    for listing in listings(threads.store, query):
        with suppress(UnknownThread):  # Deleted meanwhile.
            info = _info(threads, listing)
            if status in (None, info.status):
                yield info


def restore_summaries(threads: Threads) -> None:
    for name in threads.store.unlisted():
        with suppress(UnknownThread, CorruptLog):  # `verify` names it.
            repair_summary(threads, name)


def listings(store: Store, query: Query) -> Iterator[Listing]:
    while True:
        page = store.page(query, _PAGE_THREADS)
        yield from page
        if len(page) < _PAGE_THREADS:
            return
        query = replace(query, after=(page[-1].summary.time_us, page[-1].name))


def _info(threads: Threads, listing: Listing) -> ThreadInfo:
    summary = listing.summary
    with suppress(ValueError, IndexError, OverflowError, msgspec.DecodeError):
        status = Status(summary.status)
        if status is not Status.RUNNING and summary.position == listing.last:
            return describe(listing, summary, status)
        if status is Status.RUNNING and threads.store.is_alive(summary.owner or ""):
            info = describe(listing, summary, status)
            return _with_questions(threads, info) if asks_while_running(summary) else info
        if status is Status.RUNNING and _unmoved(threads, listing):
            return describe(listing, summary, Status.CRASHED)
    return describe(listing, *repair_summary(threads, listing.name))


def _with_questions(threads: Threads, info: ThreadInfo) -> ThreadInfo:
    replayed, _ = threads.load(threads.lineage(info.thread))
    return dataclasses.replace(info, interrupts=interrupts_of(info.thread, replayed.thread))


def _unmoved(threads: Threads, listing: Listing) -> bool:
    """Whether the owner is gone without a word, and did not just finish while we were reading."""
    return threads.lineage(listing.name).row.reached == listing.summary.position


def repair_summary(threads: Threads, name: str) -> tuple[Summary, Status]:
    """Make the thread's summary anew from its events, and store it."""
    lineage = threads.lineage(name)
    replayed, status = threads.load(lineage)
    summary = summarise(replayed.thread, replayed.time_us)
    threads.store.summarise(lineage.row.id, summary)
    return summary, status
