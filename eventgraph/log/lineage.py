"""A thread's chain of commits, read through the threads that it was forked from, and checked.

A fork stores only its own commits. So a thread's history is a row of segments, from its oldest
ancestor's to its own, and one hash chain runs through them all. `Lineage.read` follows that chain a
page at a time, and tells damage from a deletion or a redaction that came in between two pages.

Events and snapshots come with their large values, unless they are read from an `outline`.
"""

import re
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import chain
from math import inf
from typing import NamedTuple, Self

from eventgraph.core.errors import CorruptLog, ThreadBusy, UnknownThread
from eventgraph.core.events import Event, Forked
from eventgraph.core.state import Thread
from eventgraph.log.large import BadValue, ContentReader
from eventgraph.log.packing import UNREADABLE, Unpacker
from eventgraph.log.store import (
    PAGE_BYTES_MAX,
    Call,
    Commit,
    ReadStore,
    ThreadRow,
    commit_hash,
    root_hash,
    snapshot_digest,
)
from eventgraph.log.views import LATEST, checkpoint_id

_PAGE_COMMITS = 256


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
        self._segments = [_Segment(row, LATEST)]
        for parent in () if row.parent is None else store.ancestors(row):
            self._segments.insert(0, _Segment(parent, min(row.base, self._segments[0].last)))
            row = parent
        if row.parent is not None:
            raise self.damage(1, "the thread that it was forked from is missing")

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
            row.name == thread and position <= last for row, last in self._segments
        )

    def length(self) -> int:
        """The last position so far."""
        last = self.commit_at(LATEST)
        return last.last if last else 0

    def sources(self) -> list[tuple[int, int]]:
        """The id of the thread that was forked, then of its source, each with the fork point."""
        return [(row.id, last) for row, last in reversed(self._segments[:-1])]

    def holder(self, position: int) -> ThreadRow:
        """The thread, this one or an ancestor, that stores this position."""
        return next(row for row, last in self._segments if position <= last)

    def child(self, position: int) -> ThreadRow | None:
        """The thread delegated to at this position: this one's, or else the nearest ancestor's."""
        callers = (row for row, last in reversed(self._segments) if position <= last)
        return next(filter(None, (self._store.child(Call(r.id, position)) for r in callers)), None)

    def hash_before(self, position: int) -> bytes:
        """What the commit that starts at `position` follows in the chain."""
        before = self.commit_at(position - 1)
        return before.hash if before else root_hash(self._segments[0].row.name)

    def commit_at(self, position: int) -> Commit | None:
        """The commit that holds `position`, or the last one. Its hash is not checked."""
        for row, last in reversed(self._segments):
            if row.base < min(position, last):
                return self._store.commit_at(row.id, min(position, last))
        return None

    def snapshot(self, position: int, before_step: int) -> Thread | None:
        """The nearest usable snapshot. A damaged or stale one is passed over."""
        for row, last in reversed(self._segments):
            found = self._store.snapshot(row.id, min(position, last), before_step)
            commit = found and self._store.commit_at(row.id, found.position)
            if found and commit and found.digest == snapshot_digest(commit.hash, found.state):
                try:
                    thread = self.unpacker().state(found.state)
                except (CorruptLog, *UNREADABLE):
                    continue
                if (thread.position, thread.step) == (found.position, found.step):
                    return thread
        return None

    def read(
        self, start: int = 1, unpacker: Unpacker | None = None
    ) -> Iterator[tuple[Commit, Sequence[Event]]]:
        """The commits from the one that holds `start`, each with its events, up to a fork point.

        The events before `start` are outlines. Raises `CorruptLog` on reaching a commit that breaks
        the chain or has lost a value, and not before.
        """
        unpack = (unpacker or self.unpacker()).events
        position = 1
        if start > 1 and (holder := self.commit_at(start)):
            position = holder.position
        previous = self.hash_before(position)
        for row, last in self._segments:
            for commit in chain.from_iterable(self._pages(row.id, position, last)):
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

    def _pages(self, thread: int, first: int, last: int) -> Iterator[list[Commit]]:
        """Unchecked, but the next page is read only once the caller has accepted the last."""
        while first <= last:
            page = self._store.read(thread, first, last, _PAGE_COMMITS)
            yield page
            if len(page) < _PAGE_COMMITS and sum(len(c.events) for c in page) < PAGE_BYTES_MAX:
                return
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
