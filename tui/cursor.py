"""The cursor: a position in one thread, what can be read there, and the ways in which it moves.

A view is handed a `CursorView`, and asks it for the event, the step and the state at the cursor.
A key becomes a `Motion`, which computes the next position, or a `Seek`, which searches for it.
Nothing here needs Textual.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, takewhile
from typing import NamedTuple, Self, TypeAlias

from msgspec.structs import asdict, replace

from eventgraph import Entry, InvalidArgument, Log, Status
from eventgraph.core import events as ev
from eventgraph.core.status import BROKEN
from eventgraph.debug import ChannelWrite, Drawing, Finding, blame, writes_after
from eventgraph.debug.browsing.clues import values_named_by
from eventgraph.debug.browsing.recording import Moment, Recording, skim
from eventgraph.debug.browsing.steps import StepRecord, call_error
from eventgraph.debug.browsing.threads import child_of, thread_info, thread_infos
from eventgraph.debug.paths import split_path
from eventgraph.debug.searching import text_of
from eventgraph.debug.text import value_data
from eventgraph.log.reader import ChildRecord, TaskPath, children_in
from eventgraph.log.views import checkpoint_id

WRITES_EACH_WAY = 12
"""How many writes the Blame tab shows on each side of the cursor."""
ID_CHARS = 12
"""How much of an epoch's id is shown, as by `eventgraph audit`."""

_WRITES_READ = 200
_STEPS_READ_AHEAD = 80


class NearbyWrites:
    """The writes to one channel around the cursor, kept while the cursor stays among them."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._channel: str | None = None
        self._writes: list[ChannelWrite] = []

    def around(self, channel: str, position: int, version: int) -> list[ChannelWrite]:
        """Oldest first, with values as stored. The one that made `version` is among them."""
        recording = self._recording
        if channel != self._channel or not self._covers(version):
            ahead = min(recording.step_at(position).number + _STEPS_READ_AHEAD, recording.last_step)
            self._read(channel, recording.step(ahead).last)
        if not self._covers(version):
            self._read(channel, position)
        return self._writes

    def _covers(self, version: int) -> bool:
        versions = [write.version for write in self._writes]
        if len(versions) < _WRITES_READ:  # These are the first that were ever made.
            return version in (0, *versions)
        return version in versions[WRITES_EACH_WAY:]

    def _read(self, channel: str, position: int) -> None:
        log, thread = self._recording.log, self._recording.thread
        writes = blame(log, thread, channel, at=checkpoint_id(thread, position), limit=_WRITES_READ)
        self._writes = [replace(write, value=value_data(write.value)) for write in writes]
        self._channel = channel


class PathHistory(NamedTuple):
    """The latest writes up to `position` that changed what is at a path, oldest first."""

    path: str
    position: int
    writes: list[ChannelWrite]

    @classmethod
    def read(cls, log: Log, place: "ThreadPlace", head: int, path: str) -> Self:
        """Read the writes to `path`, which may take a pass over the whole thread."""
        for position in (head, place.position):
            writes = _writes_until(log, place.thread, path, position, _WRITES_READ)
            if (history := cls(path, position, writes)).covers(path, place.position):
                break
        return history

    def covers(self, path: str, position: int) -> bool:
        is_whole = len(self.writes) < _WRITES_READ
        has_begun = is_whole or self.writes[0].position <= position
        return path == self.path and has_begun and position <= self.position


def _writes_until(
    log: Log, thread: str, path: str, position: int, limit: int
) -> list[ChannelWrite]:
    try:
        return blame(log, thread, path, at=checkpoint_id(thread, position), limit=limit)
    except InvalidArgument:  # Nothing has been at that path yet.
        return []


class Subagent(ChildRecord):
    """A child that a step delegated to, as far as the step had logged it at the cursor."""

    thread: str | None = None
    """None before its first commit, and once it is deleted."""

    def belongs_to(self, event: ev.Event) -> bool:
        """Whether the event is about this child, or is another of the task that runs it."""
        if isinstance(event, ev.ChildEvent):
            return _slot(event) == _slot(self.start)
        return isinstance(event, ev.TaskEvent) and event.address == self.start.address


def subagents(recording: Recording, step: StepRecord, position: int) -> list[Subagent]:
    log, thread = recording.log, recording.thread
    found = [
        Subagent(**asdict(child), thread=child_of(log, thread, child.position, child.start))
        for child in _children(step, position)
    ]
    parent = Status.COMPLETED if step.committed else recording.info.status
    if position >= step.last and parent is not Status.RUNNING:
        for child in found:
            if child.status is Status.RUNNING:  # The parent's run ended before the child's did.
                child.status = parent if parent is Status.CRASHED else Status.CANCELLED
    return found


def _children(step: StepRecord, position: int) -> list[ChildRecord]:
    is_whole = step.call is not None and position >= step.last
    so_far = takewhile(lambda entry: is_whole or entry.position <= position, step.asides)
    return children_in((entry.position, entry.event) for entry in so_far)


def _slot(event: ev.ChildEvent) -> tuple[object, ...]:
    return *event.address, event.slot


@dataclass(frozen=True)
class ThreadPlace:
    """A position that is remembered, such as the mark."""

    thread: str
    position: int
    step: int

    @property
    def checkpoint_id(self) -> str:
        return checkpoint_id(self.thread, self.position)


@dataclass(frozen=True)
class CursorView:
    """What a view may ask about the cursor's position. Each fact is read on first use."""

    recording: Recording
    position: int
    nearby_writes: NearbyWrites
    selected: str | None = None
    """The channel, or the path inside one, that the user last selected."""
    mark: ThreadPlace | None = None
    drawing: Drawing | None = None
    findings: Sequence[Finding] = ()
    history: PathHistory | None = None

    @cached_property
    def entry(self) -> Entry:
        return self.recording.entry(self.position)

    @cached_property
    def step(self) -> StepRecord:
        return self.recording.step_at(self.position)

    @cached_property
    def moment(self) -> Moment:
        return self.recording.moment(self.position)

    @cached_property
    def subagents(self) -> list[Subagent]:
        return subagents(self.recording, self.latest_work, self.position)

    @property
    def subagent(self) -> Subagent | None:
        """The cursor's task's subagent, or else the step's first unfinished one, or its first."""
        event = self.entry.event
        own = [child for child in self.subagents if child.belongs_to(event)]
        unfinished = [child for child in self.subagents if child.status is not Status.COMPLETED]
        return next(iter(own[-1:] or unfinished or self.subagents), None)

    @property
    def place(self) -> ThreadPlace:
        return ThreadPlace(self.recording.thread, self.position, self.latest_work.number)

    @property
    def is_head(self) -> bool:
        return self.position == self.recording.head

    @property
    def latest_work(self) -> StepRecord:
        """The cursor's step or, where all that follows a step is the end of its run, that step."""
        step = self.step
        is_epilogue = step.number and not (step.tasks or step.writers or step.committed)
        return self.recording.step(step.number - 1) if is_epilogue else step

    @property
    def hosts(self) -> TaskPath:
        """The tasks whose subgraphs the cursor is in."""
        return self.step.hosts.get(self.entry.event.scope, ())

    @cached_property
    def appended(self) -> frozenset[str]:
        """The channels whose writes are appended."""
        channels = self.moment.top.channels.items()
        return frozenset(
            name for name, (_, _, spec) in channels if spec and spec.reducer == "append"
        )

    @cached_property
    def path(self) -> str | None:
        """The selected path, or else what a failure here names, or else a whole channel.

        That is the cursor's event's, or else the one written last.
        """
        channels = self.moment.top.channels
        if self.selected and self._channel_of(self.selected) in channels:
            return self.selected
        failed = self.entry.event if isinstance(self.entry.event, ev.TaskFailed) else None
        if (ending := failed or self.moment.released) and ending.error:
            state = {name: held.value for name, held in channels.items()}
            for path, _ in values_named_by(ending.error, state):
                return path
        if (name := _text_field(self.entry.event, "channel")) in channels:
            return name
        return max(channels, key=lambda name: channels[name].version, default=None)

    @property
    def channel(self) -> str | None:
        return self.path and self._channel_of(self.path)

    def _channel_of(self, path: str) -> str:
        try:
            return split_path(path, self.moment.top.channels)[0]
        except InvalidArgument:  # A key that is too long to be written out.
            return ""


def _text_field(event: ev.Event, name: str) -> str:
    """The field `name` of an event of any type, or "" unless it has one that holds text."""
    value = getattr(event, name, None)
    return value if isinstance(value, str) else ""


# Motions and seeks


Motion: TypeAlias = Callable[[Recording, int], int]
"""Gives the new position from the old. It is quick, whatever the length of the thread."""

Seek: TypeAlias = Callable[[Recording, int], Iterator[int | None]]
"""Yields the position that it finds, and None as it reads, so that it can be given up."""


def to_position(position: int) -> Motion:
    return lambda recording, _: min(max(position, 1), recording.head)


def to_head(recording: Recording, _position: int) -> int:
    return recording.head


def to_step(number: int) -> Motion:
    return lambda recording, _: recording.step(min(max(number, 0), recording.last_step)).last


def by_events(count: int) -> Motion:
    return lambda recording, position: to_position(position + count)(recording, position)


def by_steps(count: int) -> Motion:
    """To the end of another step. From inside one, its own end is the first stop forwards."""

    def move(recording: Recording, position: int) -> int:
        step = recording.step_at(position)
        number = step.number + count - (count > 0 and position < step.last)
        return to_step(number)(recording, position) if number >= 0 or position >= step.last else 1

    return move


def parse_target(log: Log, typed: str) -> tuple[str | None, Motion | None]:
    """The thread and the place that "4", "#32", "order-17" or "order-17@32" names.

    Raises `UnknownThread`. A thread whose id looks like a number is reached as "17@".
    """
    if match := re.fullmatch(r"(#?)([0-9]{1,18})", typed):
        return None, (to_position if match[1] else to_step)(int(match[2]))
    match = re.fullmatch(r"(.+)@([0-9]{0,18})", typed, re.DOTALL)
    if match and not any(thread_infos(log, [typed])):
        return thread_info(log, match[1]).thread, to_position(int(match[2])) if match[2] else None
    return thread_info(log, typed).thread, None


def next_trouble(recording: Recording, position: int) -> Iterator[int | None]:
    """Seeks a failed task or call, a retry, a question or a breakpoint."""
    return _matching(_onwards(recording, position), _is_trouble)


def next_hit(text: str, *, backwards: bool = False) -> Seek:
    """Seeks an event that holds `text`, in any case, in its values or its names."""
    wanted, around = text.casefold(), _backwards if backwards else _onwards

    def holds(event: ev.Event) -> bool:
        names = _text_field(event, "node"), _text_field(event, "channel")
        return any(wanted in each.casefold() for each in (*names, text_of(event)))

    return lambda recording, position: _matching(around(recording, position), holds)


def previous_write(path: str) -> Seek:
    def seek(recording: Recording, position: int) -> Iterator[int | None]:
        if position > 1:
            for write in _writes_until(recording.log, recording.thread, path, position - 1, 1):
                yield write.position

    return seek


def next_write(path: str) -> Seek:
    def seek(recording: Recording, position: int) -> Iterator[int | None]:
        for write in writes_after(recording.log, recording.thread, path, position):
            yield write.position

    return seek


def _is_trouble(event: ev.Event) -> bool:
    if isinstance(event, ev.Released):
        return event.status in BROKEN
    kinds = ev.TaskFailed | ev.TaskRetried | ev.Asked | ev.BreakpointHit
    return isinstance(event, kinds) or call_error(event) is not None


def _matching(entries: Iterator[Entry], test: Callable[[ev.Event], bool]) -> Iterator[int | None]:
    return (entry.position if test(entry.event) else None for entry in entries)


def _onwards(recording: Recording, position: int) -> Iterator[Entry]:
    """The events from there to the head, then round from the start."""
    again = takewhile(lambda entry: entry.position <= position, recording.scan(after=0))
    return chain(recording.scan(after=position), again)


def _backwards(recording: Recording, position: int) -> Iterator[Entry]:
    from_head = recording.scan_back(before=recording.head + 1)
    again = takewhile(lambda entry: entry.position >= position, from_head)
    return chain(recording.scan_back(before=position), again)


# The receipts of the strict runtime, found without importing it


def dispatched_epoch(event: ev.Event) -> str | None:
    """The start of the epoch's id, if the event is the receipt that precedes a model call."""
    match event:
        case ev.Extension(namespace="strict.dispatch", data={"epoch": epoch}):
            return str(epoch)[:ID_CHARS]
    return None


def epoch_of_call(recording: Recording, step: StepRecord, position: int) -> str | None:
    """The `dispatched_epoch` of the model call that began at `position`, if it has a receipt."""
    for entry in reversed(step.asides):
        epoch = dispatched_epoch(entry.event) if entry.position < position else None
        if epoch and call_after(recording, entry) == position:
            return epoch
    return None


def call_after(recording: Recording, receipt: Entry) -> int | None:
    """Where the call began that the receipt announces, unless the run was stopped before it."""
    for entry in skim(recording.log, recording.thread, after=receipt.position):
        if isinstance(entry.event, ev.Claimed):
            break
        if isinstance(entry.event, ev.EffectStarted) and _task(entry.event) == _task(receipt.event):
            return entry.position
    return None


def _task(event: ev.Event) -> list[object]:
    return [getattr(event, name) for name in ("scope", "node", "send")]
