"""The threads that a thread has delegated to."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from eventgraph.core import events as ev
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import CorruptLog, InvalidArgument, UnknownCheckpoint
from eventgraph.core.events import (
    TOP,
    AnyEvent,
    ChildAdvanced,
    ChildStarted,
    Event,
    Forked,
    StepCommitted,
    TurnStarted,
)
from eventgraph.core.fold import TopologyLookup, apply
from eventgraph.core.state import LoggedChild, Thread, effect_slot, load
from eventgraph.core.topology import Topology, digest_of
from eventgraph.log.store import (
    Call,
    Commit,
    Store,
    ThreadRow,
    commit_hash,
    root_hash,
    snapshot_digest,
)
from eventgraph.log.views import LATEST, Entry, Step, checkpoint_id, parse_checkpoint_id, to_time

# The topologies of a log, by digest.


class Topologies:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, Topology] = {}
        self.texts: dict[str, bytes] = {}
        """The JSON of those offered by an engine, to be stored with the event that names one."""

    def offer(self, topology: Topology) -> str:
        """Make a topology available to this log's threads. Returns its digest."""
        text = msgspec.json.encode(topology)
        digest = digest_of(text)
        self._known[digest], self.texts[digest] = topology, text
        return digest

    def __call__(self, digest: str) -> Topology:
        if digest not in self._known:
            text = self._store.topology(digest)
            if text is None or digest_of(text) != digest:
                raise CorruptLog(
                    f"The stored graph {digest!r} is missing or damaged. An engine built on the "
                    "same graph can still open its threads."
                )
            self._known[digest] = msgspec.json.decode(text, type=Topology)
        return self._known[digest]


# One thread's commits, through the threads that it was forked from, checked as they are read.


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
                    thread = load(found.state)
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


# Folding a stored thread, to its end or to a place in its past.


MALFORMED = (LookupError, TypeError, ValueError, AttributeError, StopIteration, AssertionError)
"""What the fold raises on an event that does not follow from those before it."""


class Folded(Struct):
    thread: Thread
    hash: bytes = b""
    """Of the commit that holds the last event folded."""
    time_us: int = 0
    folded_bytes: int = 0
    """How much log was read after the snapshot."""


def fold_to(lineage: Lineage, topologies: TopologyLookup, at: int | str | None = None) -> Folded:
    """Fold up to `at`: a step number, a checkpoint id, or None for the end."""
    position, step = _target(lineage, at)
    thread = lineage.snapshot(position, step) or Thread()
    result = Folded(thread)
    # Start at the snapshot's own commit, for its hash, and to check the chain from there.
    for commit, events in lineage.read(max(thread.position, 1)):
        result.hash, result.time_us = commit.hash, commit.time_us
        result.folded_bytes += len(commit.events)
        if commit.position <= thread.position:
            events = events[thread.position - commit.position + 1 :]
        near = commit.last >= position or commit.step >= step
        try:
            for event in events:
                apply(thread, event, topologies)
                if near and (thread.position == position or ends_step(event) == step):
                    return result
        except MALFORMED as error:
            raise _does_not_follow(lineage, thread, error) from error
        if thread.position == position:
            return result
    if at is None:
        return result
    name = lineage.row.name
    raise UnknownCheckpoint(
        f"Thread {name!r} has not reached {'step ' * isinstance(at, int)}{at!r}. It has steps 0 to "
        f"{thread.step}, and its last checkpoint is {checkpoint_id(name, thread.position)!r}.",
        thread=name,
        at=at,
    )


def walk(
    lineage: Lineage, topologies: TopologyLookup, after: int = 0
) -> Iterator[tuple[Thread, Event]]:
    """Each event past `after`, with the thread just after it: one object, which changes."""
    thread = lineage.snapshot(after, LATEST) or Thread()
    for commit, events in lineage.read(thread.position + 1):
        for event in events[max(thread.position - commit.position + 1, 0) :]:
            try:
                apply(thread, event, topologies)
            except MALFORMED as error:
                raise _does_not_follow(lineage, thread, error) from error
            if thread.position > after:
                yield thread, event


def fold_commits(lineage: Lineage, topologies: TopologyLookup) -> Iterator[tuple[Thread, Commit]]:
    """Each commit of the thread's own, with the thread just after it. No snapshot is used."""
    thread = Thread()
    for commit, events in lineage.read():
        try:
            for event in events:
                apply(thread, event, topologies)
        except MALFORMED as error:
            raise _does_not_follow(lineage, thread, error) from error
        if thread.position > lineage.row.base:
            yield thread, commit


def _does_not_follow(lineage: Lineage, thread: Thread, error: Exception) -> CorruptLog:
    return lineage.damage(thread.position, f"it does not follow from what precedes it ({error!r})")


def ends_step(event: Event) -> int | None:
    """The step of the thread's own graph that this event commits. An input gives 0."""
    if isinstance(event, StepCommitted | TurnStarted) and event.scope == TOP:
        return event.step if isinstance(event, StepCommitted) else 0
    return None


def _target(lineage: Lineage, at: int | str | None) -> tuple[int, int]:
    """The position and the step to stop at, whichever is not LATEST."""
    name = lineage.row.name
    if at is None:
        return LATEST, LATEST
    if type(at) is not int and not isinstance(at, str):
        raise InvalidArgument(f"`at` is a step number or a checkpoint id, not {at!r}.")
    if isinstance(at, int) and at >= 0:
        return LATEST, min(at, LATEST)
    parsed = parse_checkpoint_id(at)
    if parsed and lineage.shares(*parsed):
        return parsed[1], LATEST
    raise UnknownCheckpoint(
        f"{at!r} is no place in thread {name!r}. Give a step number from 0 up, or one of its "
        f"checkpoint ids, such as {checkpoint_id(name, 1)!r}.",
        thread=name,
        at=at,
    )


# A thread as a list of events, or of steps. Neither needs a fold.


def entries(lineage: Lineage, after: int) -> Iterator[Entry]:
    step = None
    for commit, events in lineage.read(after + 1):
        if step is None:
            step = _step_before(lineage, commit.position)
        time = to_time(commit.time_us)
        for position, event in enumerate(events, commit.position):
            step = ends_step(event) or step
            if position > after:
                yield Entry(position, step + _is_inside_step(event), time, event)


def _step_before(lineage: Lineage, position: int) -> int:
    before = lineage.commit_at(position - 1)
    if before is None or before.last < position:
        return before.step if before else 0
    # We were forked in the middle of that commit, and its step may be one that we never took.
    *_, last = islice(entries(lineage, before.position - 1), position - before.position)
    return last.step - _is_inside_step(last.event)


def _is_inside_step(event: ev.Event) -> bool:
    if isinstance(event, ev.ChannelWritten | ev.Extension) and event.node is not None:
        return True
    return isinstance(event, ev.TaskEvent) or getattr(event, "scope", ev.TOP) != ev.TOP


def steps(lineage: Lineage) -> Iterator[Step]:
    name, begun = lineage.row.name, False
    written: dict[str, None] = {}
    for commit, events in lineage.read():
        for position, event in enumerate(events, commit.position):
            if type(event) is ev.ChannelWritten:
                if event.scope == ev.TOP and (event.node is not None or not begun):
                    written[event.channel] = None
            elif isinstance(event, ev.Routed) and event.scope == ev.TOP:
                if isinstance(event, ev.StepCommitted) or not begun:
                    step = event.step if isinstance(event, ev.StepCommitted) else 0
                    trace = event.trace if isinstance(event, ev.StepCommitted) else []
                    place = checkpoint_id(name, position), to_time(commit.time_us)
                    yield Step(step, trace, list(written), event.next, *place)
                begun, written = True, {}


# A thread's effects, each with its whole arguments and its end.


@dataclass
class EffectRecord:
    """One call of an effect. With no `end` it is under way, or in doubt."""

    position: int
    step: int
    start: ev.EffectStarted
    kind: ev.EffectKind
    stored_arguments: Wire
    end: ev.EffectCompleted | ev.EffectFailed | None = None

    @property
    def node(self) -> str:
        return self.start.node

    @property
    def key(self) -> str:
        return self.start.key

    @property
    def args(self) -> list[Any]:
        return list(plain(self.stored_arguments["args"]))

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(plain(self.stored_arguments["kwargs"]))

    @property
    def result(self) -> Any:
        """As plain data. None unless it completed."""
        return plain(self.end.result) if isinstance(self.end, ev.EffectCompleted) else None


def effects(lineage: Lineage, topologies: TopologyLookup, after: int) -> Iterator[EffectRecord]:
    """In the order of their starts, each once its end is known."""
    queue: deque[EffectRecord] = deque()
    unended: dict[tuple[object, ...], EffectRecord] = {}
    for thread, event in walk(lineage, topologies, after):
        if isinstance(event, ev.EffectEvent):
            slot = effect_slot(event.key, event.occurrence)
            name = *event.address, slot
            if isinstance(event, ev.EffectStarted):
                task = thread.frames[event.scope].task(event.node, event.send)
                assert task is not None
                effect = task.effects[slot]
                unended[name] = EffectRecord(
                    thread.position, thread.step + 1, event, effect.kind, effect.arguments
                )
                queue.append(unended[name])
            elif isinstance(event, ev.EffectCompleted | ev.EffectFailed) and name in unended:
                unended.pop(name).end = event
        elif isinstance(event, ev.Abandoned) or ends_step(event) is not None:
            unended.clear()
        while queue and (queue[0].end or not unended):
            yield queue.popleft()
    yield from queue


# The threads that a thread has delegated to.


def delegates(lineage: Lineage) -> list[LoggedChild]:
    """What the thread has logged of each child, over its whole history."""
    found: list[LoggedChild] = []
    latest: dict[tuple[object, ...], LoggedChild] = {}
    for entry in entries(lineage, 0):
        if isinstance(event := entry.event, ChildStarted | ChildAdvanced):
            name = *event.address, event.slot
            if isinstance(event, ChildStarted):
                latest[name] = LoggedChild(entry.position, event, event.reached)
                found.append(latest[name])
            latest[name].reached = event.reached
    return found


def children(lineage: Lineage) -> Iterator[tuple[LoggedChild, ThreadRow]]:
    """Those that it owns and that are stored, with their rows. A fork's may be deleted ones."""
    for delegate in delegates(lineage):
        row = lineage.child(delegate.position)
        # A fork taken before a child's first commit has no share in that child.
        if row and (delegate.reached or row.caller == lineage.row.id):
            yield delegate, row
