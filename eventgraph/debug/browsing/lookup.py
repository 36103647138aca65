"""A named thread's line of the thread list, without reading the whole list."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from eventgraph.core.errors import UnknownThread
from eventgraph.log.listing import list_threads
from eventgraph.log.log import Log
from eventgraph.log.store import Query
from eventgraph.log.views import ThreadInfo


def thread_info(log: Log, thread: str) -> ThreadInfo:
    """One thread's line of the list, found by the time under which it is listed."""
    queries = [Query(name_contains=thread)]  # A scan, in case the thread has just moved on.
    if listed := log._threads.store.summary(log._threads.lineage(thread).row.id):
        queries.insert(0, Query(since_us=listed.time_us, before_us=listed.time_us + 1))
    for query in queries:
        for info in list_threads(log._threads, query, None):
            if info.thread == thread:
                return info
    raise UnknownThread(f"Thread {thread!r} has been deleted.", thread=thread)


def thread_infos(log: Log, threads: Iterable[str]) -> Iterator[ThreadInfo]:
    """Of those that still exist."""
    for thread in threads:
        with suppress(UnknownThread):
            yield thread_info(log, thread)
