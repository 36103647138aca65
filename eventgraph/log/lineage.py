"""A thread's chain of commits, read through the threads that it was forked from, and checked.

A fork stores only its own commits. So a thread's history is a row of segments, from its oldest
ancestor's to its own, and one hash chain runs through them all. `Lineage.read` follows that chain a
page at a time, and tells damage from a deletion or a redaction that came in between two pages.

Events and snapshots come with their large values, unless they are read from an `outline`.
"""

import re
from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial
from itertools import chain, islice
from math import inf
from typing import NamedTuple, Self

from eventgraph.core.errors import CorruptLog, ThreadBusy, UnknownThread
from eventgraph.core.events import Event, Forked
from eventgraph.core.state import Thread
from eventgraph.log import snapshots
from eventgraph.log.large import BadValue, ContentReader
from eventgraph.log.packing import UNREADABLE, Unpacker, may_refer
from eventgraph.log.snapshots import BrokenLink, Prefixes
from eventgraph.log.store import (
    PAGE_BYTES_MAX,
    Call,
    Commit,
    ReadStore,
    Snapshot,
    ThreadRow,
    commit_hash,
    root_hash,
    snapshot_digest,
)
from eventgraph.log.views import LATEST, checkpoint_id

_PAGE_COMMITS = 256
_ANCESTORS_AT_ONCE = 6
"""Times the number that are known already."""


class _Segment(NamedTuple):
    """The part of a thread's history that one stored thread holds."""

    row: ThreadRow
    last: int
    """The last position that the thread takes from `row`."""


class Lineage:
    """A thread's commits, read through the threads that it was forked from, and checked."""

    def __init__(self, store: ReadStore, row: ThreadRow) -> None:
        self._store, self.row, self.name = store, row, row.name
        self._bytes_max, self._whole = inf, ""
        self._known: tuple[_Segment, ...] = (_Segment(row, LATEST),)
        """The newest segments, newest first. Older ones are looked up when they are needed."""

    def _newest_first(self) -> Iterator[_Segment]:
        known = self._known
        yield from known
        while (row := known[-1].row).parent is not None:
            older, last = [], known[-1].last
            for parent in self._store.ancestors(row, _ANCESTORS_AT_ONCE * len(known)):
                older.append(_Segment(parent, last := min(row.base, last)))
                row = parent
            if not older:
                raise self.damage(1, "the thread that it was forked from is missing")
            self._known = known = (*known, *older)
            yield from older

    def _segments_from(self, position: int) -> list[_Segment]:
        """The segment that holds `position`, and the later ones."""
        segments = []
        for segment in self._newest_first():
            segments.append(segment)
            if segment.row.base < position:
                break
        return segments[::-1]

    def outline(self, bytes_max: int = 0, *, whole: str = "") -> Self:
        """The same thread, with stand-ins for the large values, which are then never read.

        Those of up to `bytes_max` are read all the same, but for bytes and long texts, and so are
        all in the events of the type `whole`. Nothing that an outline gives may be stored again.
        """
        outline = copy(self)
        outline._bytes_max, outline._whole = bytes_max, whole
        return outline

    def unpacker(self) -> Unpacker:
        return Unpacker(self._store, self._bytes_max, self._whole)

    def large_value(self, digest: bytes, position: int) -> bytes:
        """The content of a large value that the event at `position` refers to."""
        try:
            return ContentReader(self._store.value_chain).content(digest)
        except BadValue as error:
            self._check_not_deleted()
            raise CorruptLog(
                f"Thread {self.name!r} was redacted since it was read, or is damaged at position "
                f"{position}: {error}. Read it again, or verify the log.",
                thread=self.name,
                position=position,
            ) from None

    def shares(self, thread: str, position: int) -> bool:
        """Whether that position of that thread, if it exists, is part of this one's history."""
        return position > 0 and any(
            row.name == thread and position <= last for row, last in self._newest_first()
        )

    def length(self) -> int:
        """The last position so far."""
        last = self.commit_at(LATEST)
        return last.last if last else 0

    def sources(self) -> list[tuple[int, int]]:
        """The id of the thread that was forked, then of its source, each with the fork point."""
        return [(row.id, last) for row, last in self._newest_first()][1:]

    def holder(self, position: int) -> ThreadRow:
        """The thread, this one or an ancestor, that stores this position."""
        return self._segments_from(position)[0].row

    def child(self, position: int) -> ThreadRow | None:
        """The thread delegated to at this position: this one's, or else the nearest ancestor's."""
        callers = (row for row, _ in reversed(self._segments_from(position)))
        return next(filter(None, (self._store.child(Call(r.id, position)) for r in callers)), None)

    def hash_before(self, position: int) -> bytes:
        """What the commit that starts at `position` follows in the chain."""
        before = self.commit_at(position - 1)
        return before.hash if before else root_hash(self.holder(0).name)

    def commit_at(self, position: int) -> Commit | None:
        """The commit that holds `position`, or the last one. Its hash is not checked."""
        for row, last in self._newest_first():
            if row.base < min(position, last):
                return self._store.commit_at(row.id, min(position, last))
        return None

    def snapshot(self, position: int, before_step: int) -> Thread | None:
        """The nearest usable snapshot. A damaged or stale one is passed over."""
        return self._nearest_snapshot(position, before_step)[0]

    def _nearest_snapshot(self, position: int, before_step: int) -> tuple[Thread | None, Prefixes]:
        """Also gives what the thread's next snapshot can build on."""
        for row, last in self._newest_first():
            end = min(position, last)
            while row.base < end and (found := self._store.snapshot(row.id, end, before_step)):
                try:
                    thread, prefixes = self._load(row.id, found)
                except BrokenLink as broken:
                    end = min(broken.position, found.position) - 1
                except (CorruptLog, *UNREADABLE):
                    break
                else:
                    return thread, prefixes if row is self.row else {}
        return None, {}

    def _load(self, thread: int, snapshot: Snapshot) -> tuple[Thread, Prefixes]:
        commit = self._store.commit_at(thread, snapshot.position)
        if commit and snapshot.digest == snapshot_digest(commit.hash, snapshot.state):
            states_from = partial(self._store.snapshot_states, thread)
            folded, prefixes = snapshots.load(snapshot, states_from, self.unpacker())
            if (folded.position, folded.step) == (snapshot.position, snapshot.step):
                return folded, prefixes
        raise CorruptLog("The snapshot is not that of its commit.")

    def read(
        self, start: int = 1, unpacker: Unpacker | None = None, *, first_page: int = 32
    ) -> Iterator[tuple[Commit, Sequence[Event]]]:
        """The commits from the one that holds `start`, each with its events, up to a fork point.

        The events before `start` are outlines. Raises `CorruptLog` on reaching a commit that breaks
        the chain or has lost a value, and not before. Many reads end early, so the store is asked
        for `first_page` commits, and then for twice as many each time.
        """
        unpack = (unpacker or self.unpacker()).events
        position = 1
        if start > 1 and (holder := self.commit_at(start)):
            position = holder.position
        previous = self.hash_before(position)
        for row, last in self._segments_from(position):
            for commit in chain.from_iterable(self._pages(row.id, position, last, first_page)):
                try:
                    fields = position, commit.last, commit.step, commit.time_us, commit.events
                    expected = position, commit_hash(previous, *fields)
                    intact = (commit.position, commit.hash) == expected
                    first, stop = start - position, last + 1 - position
                    events = unpack(commit.events, first, stop) if intact else []
                except BadValue as error:
                    raise self._lost_value(commit, error) from None
                except UNREADABLE as error:
                    raise self._unreadable(position, error) from None
                if not events or len(events) != commit.last - commit.position + 1:
                    if self.hash_before(position) != previous:
                        raise self.redacted()
                    raise self.damage(position, "an event there was changed or removed")
                if position == row.base + 1 and (type(events[0]) is Forked) != (position > 1):
                    raise self.damage(position, "its fork point was changed")
                previous, position = commit.hash, min(commit.last, last) + 1
                yield (
                    commit,
                    events if commit.last <= last else events[: position - commit.position],
                )
            if position <= (max(row.reached, row.base + 1) if last == LATEST else last):
                raise self.damage(position, "the events from there on are missing")

    def still_holds(self, commits: list[Commit]) -> bool:
        """Whether consecutive commits of its own, which `read` gave, are stored as they were."""
        pages = self._pages(self.row.id, commits[0].position, commits[-1].last, _PAGE_COMMITS)
        try:
            if list(islice(chain.from_iterable(pages), len(commits))) != commits:
                return False
            unpack = self.unpacker().events
            return all(unpack(commit.events) for commit in commits if may_refer(commit.events))
        except (BadValue, *UNREADABLE):
            return False

    def _pages(self, thread: int, first: int, last: int, size: int) -> Iterator[list[Commit]]:
        """Unchecked, but the next page is read only once the caller has accepted the last."""
        size = min(size, _PAGE_COMMITS)
        while first <= last:
            page = self._store.read(thread, first, last, size)
            yield page
            if len(page) < size and sum(len(c.events) for c in page) < PAGE_BYTES_MAX:
                return
            size = min(2 * size, _PAGE_COMMITS)
            first = page[-1].last + 1

    def disorder(self, position: int) -> CorruptLog:
        """The error for what looked like another writer's commit, but cannot be found."""
        return self.damage(position, "its commits are stored out of order")

    def redacted(self) -> ThreadBusy:
        """The error for a history that is no longer what was read of it."""
        self._check_not_deleted()
        message = f"Thread {self.name!r} was redacted while it was read. Read it again."
        return ThreadBusy(message, thread=self.name)

    def damage(self, position: int, problem: str) -> CorruptLog:
        self._check_not_deleted()
        name = self.row.name
        intact = checkpoint_id(name, position - 1)
        way_out = f"What precedes it can be read and forked, at {intact!r}."
        return CorruptLog(
            f"Thread {name!r} is damaged at position {position}: {problem}. "
            + (way_out if position > 1 else "Restore the log from a backup."),
            thread=name,
            position=position,
        )

    def _check_not_deleted(self) -> None:
        """What a deletion took from under this reader is no damage."""
        now = self._store.row(self.row.id)
        was_unlisted = now and self.row.reached and not now.reached
        if now is None or (was_unlisted and self._store.find(self.name) != now):
            message = f"Thread {self.name!r} was deleted while it was read."
            raise UnknownThread(message, thread=self.name)

    def _lost_value(self, commit: Commit, error: BadValue) -> CorruptLog | ThreadBusy:
        if self.commit_at(commit.position) != commit:
            return self.redacted()
        return self.damage(commit.position, str(error))

    def _unreadable(self, position: int, error: Exception) -> CorruptLog:
        """Events are decoded only once their hash is right, so an unknown word is no damage."""
        if (unknown := unknown_word(error)) is None:
            return self.damage(position, f"its events cannot be read: {error}")
        return CorruptLog(
            f"Thread {self.row.name!r} was written by a newer release of eventgraph: the commit at "
            f"position {position} has {unknown}, which this one does not know. Upgrade eventgraph.",
            thread=self.row.name,
            position=position,
        )


def unknown_word(error: Exception) -> str | None:
    """What a decoder refused, if that was a type of event, a status or another fixed word."""
    found = re.fullmatch(r"Invalid (?:enum )?value ('\w+') - at `.*\.(\w+)`", str(error))
    return f"the {found[2]} {found[1]}" if found else None
