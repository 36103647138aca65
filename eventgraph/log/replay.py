"""Folding a stored thread, to its end or to a place in its past."""

from collections.abc import Iterator

from msgspec import Struct

from eventgraph.core.errors import CorruptLog, InvalidArgument, UnknownCheckpoint
from eventgraph.core.events import TOP, Event, StepCommitted, TurnStarted
from eventgraph.core.fold import Topologies, apply
from eventgraph.core.state import Thread
from eventgraph.log.lineage import Lineage
from eventgraph.log.positions import LATEST, checkpoint_id, parse_checkpoint_id
from eventgraph.log.store import Commit

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, StopIteration, AssertionError)
"""What the fold raises on an event that does not follow from those before it."""


class Replayed(Struct):
    thread: Thread
    hash: bytes = b""
    """Of the commit that holds the last event folded."""
    time_us: int = 0
    folded_bytes: int = 0
    """How much log was read after the snapshot."""


def replay(lineage: Lineage, topologies: Topologies, at: int | str | None = None) -> Replayed:
    """Fold up to `at`: a step number, a checkpoint id, or None for the end."""
    position, step = _target(lineage, at)
    thread = lineage.snapshot(position, step) or Thread()
    result = Replayed(thread)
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
    lineage: Lineage, topologies: Topologies, after: int = 0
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


def refold(lineage: Lineage, topologies: Topologies) -> Iterator[tuple[Thread, Commit]]:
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
