"""How threads descend from each other, by forking and by delegation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from eventgraph.core.events import ChildStarted
from eventgraph.debug.browsing.lookup import thread_infos
from eventgraph.log.log import Log
from eventgraph.log.views import ThreadInfo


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
    threads, named = log._threads, start.thread
    row = threads.store.find(named) if named else threads.lineage(thread).child(position)
    return row.name if row and threads.is_living(row) else None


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
                parent = None  # It has only taken the name of a deleted one.
            children[parent.thread if parent else None].append(info)
            info = parent
    stack = [Member(root, ()) for root in reversed(children[None])]
    while stack:
        yield (member := stack.pop())
        for index, child in enumerate(reversed(children[member.info.thread])):
            stack.append(Member(child, (*member.branches, index > 0)))
