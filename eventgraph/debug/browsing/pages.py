"""The thread list, a page at a time in either direction."""

from itertools import islice
from typing import NamedTuple

from msgspec import Struct

from eventgraph.core.status import Status
from eventgraph.log.listing import list_threads
from eventgraph.log.log import Log
from eventgraph.log.store import Query
from eventgraph.log.views import ThreadInfo, to_microseconds


class ThreadFilter(Struct, frozen=True):
    name_contains: str | None = None
    status: Status | None = None
    graph: str | None = None

    def admits(self, info: ThreadInfo) -> bool:
        is_named = (self.name_contains or "").lower() in info.thread.lower()
        return is_named and self.status in (None, info.status) and self.graph in (None, info.graph)


class PageStart(Struct, frozen=True):
    """Where a page begins: just past the thread `after`, or else at one end of the list."""

    after: ThreadInfo | None = None
    backwards: bool = False
    """The page reaches from there towards newer threads."""


class ThreadPage(NamedTuple):
    threads: list[ThreadInfo]
    """Newest first."""
    newer: PageStart | None
    older: PageStart | None


def thread_page(log: Log, wanted: ThreadFilter, start: PageStart, size: int) -> ThreadPage:
    query = Query(
        graph=wanted.graph,
        name_contains=wanted.name_contains,
        oldest_first=start.backwards,
        after=(to_microseconds(start.after.updated), start.after.thread) if start.after else None,
    )
    found = list(islice(list_threads(log._threads, query, wanted.status), size + 1))
    if start.after and not found:  # They have all moved up, or been deleted.
        return thread_page(log, wanted, PageStart(), size)
    threads = found[:size]
    behind = PageStart(threads[0], not start.backwards) if start.after else None
    ahead = PageStart(threads[-1], start.backwards) if len(found) > size else None
    if start.backwards:
        return ThreadPage(threads[::-1], newer=ahead, older=behind)
    return ThreadPage(threads, newer=behind, older=ahead)


def thread_count(log: Log) -> int:
    return log._threads.store.count()
