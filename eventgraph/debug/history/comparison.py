"""Diff: two places in one thread, or two threads from where they part."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import dropwhile, islice

from msgspec import UNSET, Struct

from eventgraph.core.events import StepCommitted
from eventgraph.debug.history.transitions import ChannelWrite, Source, transitions
from eventgraph.debug.history.values import Difference, differences
from eventgraph.log.lineage import Lineage
from eventgraph.log.log import Log
from eventgraph.log.views import ThreadState


class ChannelDiff(Struct, frozen=True):
    channel: str
    versions: tuple[int | None, int | None]
    """Before and after. None on a side whose graph lacks the channel."""
    differences: list[Difference]


class Diff(Struct, frozen=True):
    """How the values differ between two checkpoints."""

    before: str
    after: str
    steps: tuple[int, int]
    channels: list[ChannelDiff]
    unchanged: list[str]


class Move(Struct, frozen=True):
    """An input, a step or an update."""

    source: Source
    step: int
    position: int
    nodes: list[str]
    """A step's part of the execution trace."""
    writes: list[ChannelWrite]


Pair = tuple[Move | None, Move | None]


class ThreadDiff(Struct, frozen=True):
    """Two threads, from their first move that differs."""

    threads: tuple[str, str]
    shared: int
    """How many events they share through forking."""
    moves: list[Pair]
    """Side by side. Empty if they made the same moves."""
    truncated: bool
    ends: Diff
    """Between their latest states."""


def diff_states(before: ThreadState, after: ThreadState) -> Diff:
    """Compare two states that a `Log` gave, of one thread or of two."""
    channels, unchanged = [], []
    for name in before.values | after.values:
        if found := differences(before.values.get(name, UNSET), after.values.get(name, UNSET)):
            versions = before.versions.get(name), after.versions.get(name)
            channels.append(ChannelDiff(name, versions, found))
        else:
            unchanged.append(name)
    steps = before.step, after.step
    return Diff(before.checkpoint_id, after.checkpoint_id, steps, channels, unchanged)


def diff_steps(
    log: Log, thread: str, before: int | str | None = None, after: int | str | None = None
) -> Diff:
    """Compare two step numbers or checkpoint ids.

    `after` defaults to the thread's end, and `before` to the step before `after`.
    """
    later = log.state(thread, at=after)
    earlier = log.state(thread, at=max(later.step - 1, 0) if before is None else before)
    return diff_states(earlier, later)


def diff_threads(log: Log, left: str, right: str, *, limit: int = 100) -> ThreadDiff:
    """Compare a fork with its parent, or any two threads. Gives at most `limit` pairs of moves."""
    shared = _shared(log._threads.lineage(left), log._threads.lineage(right))
    pairs = _side_by_side(_moves(log, left, shared), _moves(log, right, shared))
    moves = list(islice(dropwhile(_alike, pairs), limit + 1))
    ends = diff_states(log.state(left), log.state(right))
    return ThreadDiff((left, right), shared, moves[:limit], len(moves) > limit, ends)


def _shared(left: Lineage, right: Lineage) -> int:
    """A commit's hash covers all that precedes it, so the parting is found by bisection."""

    def parted(position: int) -> bool:
        return left.commit_at(position) != right.commit_at(position)

    return bisect_left(range(1, min(left.length(), right.length()) + 1), True, key=parted)


def _moves(log: Log, thread: str, after: int) -> Iterator[Move]:
    for each in transitions(log._threads.lineage(thread), log._threads.topologies, after):
        nodes = each.event.trace if isinstance(each.event, StepCommitted) else []
        writes = [applied.write for applied in each.applied()]
        yield Move(each.source, each.step, each.position, nodes, writes)


def _side_by_side(lefts: Iterator[Move], rights: Iterator[Move]) -> Iterator[Pair]:
    """Steps face steps. An input or an update that one side lacks faces nothing."""
    left, right = next(lefts, None), next(rights, None)
    while left or right:
        pair = left, right
        if left and right and (left.source == "step") != (right.source == "step"):
            pair = (None, right) if left.source == "step" else (left, None)
        yield pair
        left = next(lefts, None) if pair[0] else left
        right = next(rights, None) if pair[1] else right


def _alike(pair: Pair) -> bool:
    left, right = pair
    return bool(left and right and not differences(_substance(left), _substance(right)))


def _substance(move: Move) -> list[object]:
    return [
        move.source,
        move.nodes,
        *([w.node, w.channel, w.value, w.replace] for w in move.writes),
    ]
