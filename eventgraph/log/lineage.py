"""One thread's commits, through the threads that it was forked from, checked as they are read."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import msgspec

from eventgraph.core import snapshots
from eventgraph.core.errors import CorruptLog
from eventgraph.core.events import AnyEvent, Event, Forked
from eventgraph.core.state import Thread
from eventgraph.log.chain import commit_hash, root_hash, snapshot_digest
from eventgraph.log.positions import LATEST, checkpoint_id
from eventgraph.log.store import Call, Commit, Store, ThreadRow

_PAGE_COMMITS = 256


class _Segment(NamedTuple):
    row: ThreadRow
    last: int
    """The last position that the thread takes from `row`."""


class Lineage:
    def __init__(self, store: Store, row: ThreadRow) -> None:
        self._store, self.row = store, row
        self._segments = [_Segment(row, LATEST)]
        for parent in () if row.parent is None else store.ancestors(row):
            self._segments.insert(0, _Segment(parent, min(row.base, self._segments[0].last)))
            row = parent
        if row.parent is not None:
            raise self.damage(1, "the thread that it was forked from is missing")

    def shares(self, thread: str, position: int) -> bool:
        """Whether that position of that thread is one of ours, if it exists."""
        return position > 0 and any(
            row.name == thread and position <= last for row, last in self._segments
        )

    def length(self) -> int:
        """The last position so far."""
        last = self.commit_at(LATEST)
        return last.last if last else 0

    def holder(self, position: int) -> ThreadRow:
        """The thread, ours or an ancestor, that stores this position."""
        return next(row for row, last in self._segments if position <= last)

    def child(self, position: int) -> ThreadRow | None:
        """The thread delegated to at this position: our own, or else the nearest ancestor's."""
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
                    thread = snapshots.load(found.state)
                except (msgspec.DecodeError, RecursionError):
                    continue
                if (thread.position, thread.step) == (found.position, found.step):
                    return thread
        return None

    def read(self, start: int = 1) -> Iterator[tuple[Commit, Sequence[Event]]]:
        """The commits from the one that holds `start`, each with those of its events that are ours.

        Raises `CorruptLog` on reaching a commit that breaks the chain, and not before.
        """
        decode = _decoder()
        position = 1
        if start > 1 and (holder := self.commit_at(start)):
            position = holder.position
        previous = self.hash_before(position)
        for row, last in self._segments:
            while position <= last:
                page = self._store.read(row.id, position, last, _PAGE_COMMITS)
                for commit in page:
                    try:
                        fields = position, commit.last, commit.step, commit.time_us, commit.events
                        expected = position, commit_hash(previous, *fields)
                        whole = (commit.position, commit.hash) == expected
                        events = decode(commit.events) if whole else []
                    except (TypeError, OverflowError, RecursionError, msgspec.DecodeError) as error:
                        raise self._unreadable(position, error) from None
                    if not events or len(events) != commit.last - commit.position + 1:
                        raise self.damage(position, "an event there was changed or removed")
                    if position == row.base + 1 and (type(events[0]) is Forked) != (position > 1):
                        raise self.damage(position, "its fork point was changed")
                    previous, position = commit.hash, min(commit.last, last) + 1
                    yield (
                        commit,
                        events if commit.last <= last else events[: position - commit.position],
                    )
                if len(page) < _PAGE_COMMITS:
                    break
            if position <= (max(row.reached, row.base + 1) if last == LATEST else last):
                raise self.damage(position, "the events from there on are missing")

    def disorder(self, position: int) -> CorruptLog:
        """For what looks like another writer's commit, but is not there on a second look."""
        return self.damage(position, "its commits are stored out of order")

    def damage(self, position: int, problem: str) -> CorruptLog:
        name = self.row.name
        intact = checkpoint_id(name, position - 1)
        way_out = f"What precedes it can be read and forked, at {intact!r}."
        return CorruptLog(
            f"Thread {name!r} is damaged at position {position}: {problem}. "
            + (way_out if position > 1 else "Restore the log from a backup."),
            thread=name,
            position=position,
        )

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


@cache
def _decoder() -> Callable[[bytes], Sequence[Event]]:
    return msgspec.json.Decoder(list[AnyEvent]).decode  # Built late: it takes milliseconds.
