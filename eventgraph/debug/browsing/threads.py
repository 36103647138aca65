"""The thread list as an interface needs it: one line, a page, or a family tree.

A thread is listed under the one that delegated to it or, failing that, the one it was forked from.
Where several lines are read, their questions have stand-ins for large values.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from msgspec import Struct

from eventgraph.core.errors import UnknownThread
from eventgraph.core.events import ChildStarted
from eventgraph.core.status import Status
from eventgraph.log.access import listing_of, read_thread
from eventgraph.log.log import Log
from eventgraph.log.metadata import matches
from eventgraph.log.store import Query
from eventgraph.log.views import ThreadInfo, to_microseconds


def thread_info(log: Log, thread: str, *, outline: bool = False) -> ThreadInfo:
    """One thread's line of the list, found by the time under which it is listed."""
    queries = [Query(name_contains=thread)]  # A scan, in case the thread has just moved on.
    if listed := listing_of(log).summary(thread):
        then = Query(name_contains=thread, since_us=listed.time_us, before_us=listed.time_us + 1)
        running = Query(name_contains=thread, status=listed.status)
        queries.insert(0, running if listed.status == Status.RUNNING else then)
    for query in queries:
        for info in listing_of(log).infos(query, outline=outline):
            if info.thread == thread:
                return info
    raise UnknownThread(f"Thread {thread!r} has been deleted.", thread=thread)


def thread_infos(log: Log, threads: Iterable[str]) -> Iterator[ThreadInfo]:
    """The lines of those threads that still exist."""
    for thread in threads:
        with suppress(UnknownThread):
            yield thread_info(log, thread, outline=True)


# Pages


class ThreadFilter(Struct, frozen=True):
    name_contains: str | None = None
    status: Status | None = None
    graph: str | None = None
    metadata: tuple[tuple[str, str], ...] = ()
    """Keys of the thread's metadata, each with the text of its value."""

    def admits(self, info: ThreadInfo) -> bool:
        if not matches(info.metadata, dict(self.metadata)):
            return False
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
        metadata=dict(wanted.metadata),
        name_contains=wanted.name_contains,
        oldest_first=start.backwards,
        after=(to_microseconds(start.after.updated), start.after.thread) if start.after else None,
    )
    found = list(islice(listing_of(log).infos(query, wanted.status, outline=True), size + 1))
    if start.after and not found:  # They have all moved up, or been deleted.
        return thread_page(log, wanted, PageStart(), size)
    threads = found[:size]
    behind = PageStart(threads[0], not start.backwards) if start.after else None
    ahead = PageStart(threads[-1], start.backwards) if len(found) > size else None
    if start.backwards:
        return ThreadPage(threads[::-1], newer=ahead, older=behind)
    return ThreadPage(threads, newer=behind, older=ahead)


def thread_count(log: Log) -> int:
    return listing_of(log).count()


def question_count(log: Log, threads_max: int) -> int:
    """How many questions are open, in no more than so many threads."""
    infos = listing_of(log).infos(Query(with_interrupts=True), outline=True)
    return sum(islice(filter(None, (len(info.interrupts) for info in infos)), threads_max))


def asking_threads(log: Log, metadata: Mapping[str, str], limit: int) -> list[ThreadInfo]:
    """Like `Log.inbox`, for metadata that was typed, in which 7 and "7" are the same."""
    query = Query(with_interrupts=True, oldest_first=True, metadata=dict(metadata))
    return list(islice((info for info in listing_of(log).infos(query) if info.interrupts), limit))


def forks_of(log: Log, thread: str, limit: int) -> list[ThreadInfo]:
    return list(islice(listing_of(log).infos(Query(parent=thread), outline=True), limit))


# Families


class Member(NamedTuple):
    info: ThreadInfo
    branches: tuple[bool, ...]
    """For each level below its root, whether another sibling follows there."""


def parent_of(info: ThreadInfo) -> str | None:
    """The thread that this one is listed under: the one that delegated to it, or its origin."""
    return info.delegated_by or origin_of(info)


def origin_of(info: ThreadInfo) -> str | None:
    """The thread that this one was forked from."""
    return info.forked_from.rpartition("@")[0] if info.forked_from else None


def child_of(log: Log, thread: str, position: int, start: ChildStarted) -> str | None:
    """The thread that the event at `position` delegated to, if it exists."""
    child = read_thread(log, thread).child_at(position, start.thread)
    return child.name if child and child.is_living() else None


def position_of(checkpoint_id: str) -> int:
    return int(checkpoint_id.rpartition("@")[2])


def with_ancestors(log: Log, threads: Iterable[ThreadInfo]) -> list[ThreadInfo]:
    """The threads, then those of their ancestors that were not among them."""
    family = list(threads)
    seen: set[str | None] = {None, *(info.thread for info in family)}
    for info in family:  # It grows meanwhile.
        if (parent := parent_of(info)) and parent not in seen:
            seen.add(parent)
            family += thread_infos(log, [parent])
    return family


def nested(threads: list[ThreadInfo]) -> Iterator[Member]:
    """Each thread under its parent. A family stands where its first member stood."""
    by_name = {info.thread: info for info in threads}
    children: dict[str | None, list[ThreadInfo]] = defaultdict(list)
    placed: set[str] = set()
    for first in threads:
        info: ThreadInfo | None = first
        while info and info.thread not in placed:
            placed.add(info.thread)
            parent = by_name.get(parent_of(info) or "")
            if parent and not info.delegated_by and parent.created > info.created:
                parent = None  # It only has the name of the real parent, which was deleted.
            children[parent.thread if parent else None].append(info)
            info = parent
    stack = [Member(root, ()) for root in reversed(children[None])]
    while stack:
        yield (member := stack.pop())
        for index, child in enumerate(reversed(children[member.info.thread])):
            stack.append(Member(child, (*member.branches, index > 0)))
