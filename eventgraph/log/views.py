"""What a log shows of its threads: their ids, their times, and the records that callers get.

`ThreadState` is made from a folded thread. `ThreadInfo` is made from a summary, which a journal
stores with a commit so that listing needs no fold.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from operator import getitem
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from eventgraph.core.codec.shapes import is_text
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire, to_json
from eventgraph.core.errors import InvalidArgument
from eventgraph.core.events import TOP, Event, Fault, Spending, Usage
from eventgraph.core.large import Cutter
from eventgraph.core.porting import RESULT_HINTS, config_hint, hinting
from eventgraph.core.showing import Displayed, as_row, bounded
from eventgraph.core.state import Thread, Waiting, due_us
from eventgraph.core.status import FINISHED, Status
from eventgraph.log.clock import now_us as now_us
from eventgraph.log.metadata import as_text, label, plain_metadata
from eventgraph.log.store import Listing, Summary
from eventgraph.log.tasks import SendCounts, TaskInfo, failures_of, progress_of

# Names for threads, and for places in them.


LATEST = 2**62
"""A position or step beyond any real one."""


def new_thread_id() -> str:
    return os.urandom(8).hex()


def check_thread_id(thread: str) -> None:
    if not (is_text(thread) and thread) or "\0" in thread:
        raise InvalidArgument(
            f"A thread's id is non-empty text, without NUL or lone surrogates; got {thread!r}."
            + config_hint(thread)
        )


def child_thread_id(parent: str, agent: str, position: int) -> str:
    return f"{parent}/{agent}.{position}"


def checkpoint_id(thread: str, position: int) -> str:
    return f"{thread}@{position}"


def run_id(position: int) -> str:
    return f"r{position}"


def parse_checkpoint_id(at: object) -> tuple[str, int] | None:
    thread, _, position = at.rpartition("@") if isinstance(at, str) else ("", "", "")
    valid = thread and position.isascii() and position.isdecimal() and len(position) < 19
    return (thread, int(position)) if valid else None


# The wall clock, by which deadlines are set and kept.


_YEARS_MAX = 1000
_SECONDS_MAX = _YEARS_MAX * 365 * 86400


def to_seconds(name: str, duration: float | timedelta) -> float:
    """Check the argument `name`, which is a length of time."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not (is_number and 0 <= seconds <= _SECONDS_MAX):
        raise InvalidArgument(
            f"`{name}` is a number of seconds or a timedelta, from 0 up to {_YEARS_MAX:,} years, "
            f"not {duration!r}."
        )
    return seconds


def deadline_after(name: str, duration: float | timedelta) -> int:
    return now_us() + round(to_seconds(name, duration) * 1e6)


# Times, and the records that callers get.


_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)

SHOW_QUESTIONS = (Status.INTERRUPTED, Status.RUNNING)
"""The statuses that show open questions. A broken thread's come up again once it is recovered."""


def to_time(time_us: int) -> datetime:
    return _EPOCH + time_us * _MICROSECOND


def to_deadline(deadline_us: int | None) -> datetime | None:
    return None if deadline_us is None else to_time(deadline_us)


def end_of_wait(status: Status, deadline_us: int | None) -> datetime | None:
    """No deadline wakes a thread that has failed or was cancelled."""
    return None if status in (Status.FAILED, Status.CANCELLED) else to_deadline(deadline_us)


def to_microseconds(time: datetime) -> int:
    return (time.astimezone(UTC) - _EPOCH) // _MICROSECOND


class Unread(Struct, frozen=True):
    """Given in place of a question's value, which is then read when it is first used."""

    read: Callable[[], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ([self.read()], 0)  # A pickle or a deep copy has the value itself.


class _ReadOnUse:
    """The descriptor of a dataclass's field that may be given as `Unread`."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: object) -> None:
        vars(instance)[self._name] = value

    def __get__(self, instance: object, _owner: type) -> Any:
        if instance is None:
            raise AttributeError(self._name)  # That tells `dataclass` that there is no default.
        if isinstance(value := vars(instance)[self._name], Unread):
            vars(instance)[self._name] = value = value.read()
        return value


@bounded
@dataclass(frozen=True)
class Interrupt:
    """An open question. A breakpoint inside a subgraph is one too, with the value None."""

    id: str
    node: str
    """The node of the thread's own graph, which for a subgraph's question is its host."""
    value: Any
    """`Log.threads` leaves a large one in the log, until it is used."""
    if not TYPE_CHECKING:
        value = _ReadOnUse()
    path: list[str]
    """The nodes from `node` down to the one that waits."""
    kind: str = "question"
    """One of "question", "effect" (held, or in doubt) and "breakpoint"."""
    refusal: str | None = None
    """If it is asked again because its type's own checks refused the last answer: why."""
    deadline: datetime | None = None
    """When it times out, and takes no answer any more."""
    thread: str = field(default="", compare=False, repr=False)
    """The thread that asks, so that `resume` and `answer` can take the question in its place."""


@bounded
@dataclass(frozen=True)
class ThreadState(Displayed):
    """A thread at one position."""

    thread: str
    status: Status
    step: int
    values: dict[str, Any]
    versions: dict[str, int]
    global_version: int
    interrupts: list[Interrupt]
    next_nodes: list[str]
    checkpoint_id: str
    usage: Usage
    """The tokens that the latest run has used."""
    error: Fault | None = None
    """Why a failed thread failed."""
    failed_node: str | None = None
    deadline: datetime | None = None
    """When the first of its sleeps ends, or of its open questions times out."""
    workspace: str | None = None
    """The folder that it works in. A fork or a copy has none until it runs."""
    metadata: dict[str, Any] = field(default_factory=dict)
    failures: list[TaskInfo] = field(default_factory=list)
    """The latest run's tasks that have failed, with those that were skipped or fell back."""
    progress: SendCounts | None = None
    """Set while a step with Sends is open."""
    run: str | None = field(default=None, compare=False)
    """The id of its latest run. From `submit`, that of the run which the input is."""
    queued: list[str] = field(default_factory=list)
    """The ids of the runs that wait their turn."""
    unread: dict[str, int] = field(default_factory=dict)
    """How many messages it has yet to receive, by topic."""
    awaits: list[str] = field(default_factory=list)
    """The topics on which it waits for mail."""

    if not TYPE_CHECKING:
        __getattr__ = hinting(RESULT_HINTS)


@bounded
@dataclass(frozen=True)
class ThreadInfo:
    """A line of the thread list."""

    thread: str
    status: Status
    graph: str
    step: int
    checkpoint_id: str
    created: datetime
    updated: datetime
    """The time of its last event."""
    interrupts: list[Interrupt]
    forked_from: str | None
    """For a fork, the checkpoint id that it was taken at."""
    delegated_by: str | None = None
    """For a subagent's thread, its parent, which alone continues it."""
    deadline: datetime | None = None
    """When the first of its sleeps ends, or of its open questions times out."""
    copied: str | None = field(default=None, compare=False)
    """On an unfinished copy, "import" or "backup". Workers leave it until it is taken up."""
    spending: list[Spending] = field(default_factory=list, compare=False, repr=False)
    """Its tokens by model, as of `updated`, with its subagents' and what it inherits."""
    unread: int = field(default=0, compare=False, repr=False)
    """How many messages it has yet to receive. A running thread's count lags."""
    metadata: dict[str, Any] = field(default_factory=dict)


@bounded
class Child(Struct, frozen=True):
    """A subagent's thread. It is plain data, which can be stored and used in another process."""

    thread: str
    agent: str
    depth: int = 0
    """How many parents stand above it."""
    tool_call_id: str | None = None


@bounded
class Step(Struct, frozen=True):
    """A line of a thread's history. Step 0 is the first input."""

    step: int
    nodes: list[str]
    """The step's part of the execution trace."""
    writes: list[str]
    """The channels that its tasks wrote, leaving out writes that were discarded."""
    next_nodes: list[str]
    checkpoint_id: str
    time: datetime
    skipped: list[str] = []
    """The tasks that failed, and that it went on without, such as "read[7]"."""


as_row(Step, *Step.__struct_fields__)


@bounded
class Entry(Struct, frozen=True):
    """An event, and where it stands in its thread."""

    position: int
    step: int
    """The step that it is part of or, for an event between steps, the last one committed."""
    time: datetime
    event: Event


def interrupts_of(name: str, thread: Thread, scope: int = TOP) -> list[Interrupt]:
    return [_interrupt(name, waiting) for waiting in thread.waiting(scope)]


def _interrupt(name: str, waiting: Waiting) -> Interrupt:
    """The one that the last caller got is used again, unless they have edited its value."""
    shown: Interrupt | None = waiting.shown
    stored = waiting.question and waiting.question.value
    if shown is None or vars(shown)["value"] != stored or shown.thread != name:
        waiting.shown = shown = _shown(name, _stored(waiting))
    return shown


def state_of(name: str, thread: Thread, status: Status, values: dict[str, Any]) -> ThreadState:
    frame, bound = thread.top, thread.workspace
    return ThreadState(
        thread=name,
        status=status,
        step=thread.shown_step,
        values=values,
        versions={channel: cell.version for channel, cell in frame.channels.cells.items()},
        global_version=frame.channels.counter,
        interrupts=interrupts_of(name, thread) if status in SHOW_QUESTIONS else [],
        next_nodes=[] if status in FINISHED else frame.next_nodes,
        checkpoint_id=checkpoint_id(name, thread.position),
        usage=thread.usage,
        error=thread.released.error if thread.released else None,
        failed_node=thread.released.node if thread.released else None,
        deadline=end_of_wait(status, thread.deadline_us),
        workspace=plain(bound.folder) if bound and bound.seal else None,
        metadata=plain_metadata(thread.metadata),
        failures=failures_of(thread),
        progress=progress_of(thread),
        run=run_id(thread.run) if thread.run else None,
        queued=list(map(run_id, thread.queue)),
        unread={topic: len(messages) for topic, messages in thread.mail.items()},
        awaits=thread.awaited_topics,
    )


def plain_state_of(name: str, thread: Thread, status: Status) -> ThreadState:
    cells = thread.top.as_shown(thread.top.channels).cells
    return state_of(name, thread, status, {key: plain(cell.value) for key, cell in cells.items()})


# A thread's line of the thread list: stored with a commit, and read back without a fold.


class _StoredInterrupt(Struct, array_like=True):
    """An `Interrupt`, as it is stored."""

    id: str
    path: list[str]
    kind: str
    value: Wire = None
    refusal: str | None = None
    deadline_us: int | None = None


class _Waits(Struct):
    """What `Summary.interrupts` holds."""

    open: list[_StoredInterrupt] = []
    deadline_us: int | None = None
    asks: bool | msgspec.UnsetType = msgspec.UNSET
    """The thread is running and had a question open. Those change too fast to be listed."""
    spending: list[Spending] | msgspec.UnsetType = msgspec.UNSET
    outlined: bool | msgspec.UnsetType = msgspec.UNSET
    """The questions have stand-ins for their large values, which only the events hold."""
    workflow_step: int | msgspec.UnsetType = msgspec.UNSET
    unread: int | msgspec.UnsetType = msgspec.UNSET
    metadata: dict[str, Wire] | msgspec.UnsetType = msgspec.UNSET


_NO_WAITS = _Waits()


def summarise(thread: Thread, time_us: int, *, outlined: bool = True) -> Summary:
    """Format 1 has summaries that are not `outlined`, with each question whole."""
    waits = _Waits([], thread.deadline_us)
    for waiting in thread.waiting() if thread.status is Status.INTERRUPTED else ():
        row, is_cut = (waiting.listed or _outlined(waiting)) if outlined else (_stored(waiting), 0)
        waits.open.append(row)
        waits.outlined = True if is_cut else waits.outlined
    if thread.status is Status.RUNNING and thread.asks:
        waits.asks = True
    if thread.spending:
        waits.spending = thread.spending
    if thread.metadata is not None:
        waits.metadata = thread.metadata
    if thread.mail:
        waits.unread = sum(map(len, thread.mail.values()))
    if thread.is_workflow:
        waits.workflow_step = thread.shown_step
    return Summary(
        thread.position,
        time_us,
        thread.status.value,
        thread.top.topology.name,
        thread.owner,
        None if waits == _NO_WAITS else to_json(waits),
        due_us(thread),
    )


def asks_while_running(summary: Summary) -> bool:
    stored = summary.interrupts if summary.status == Status.RUNNING else None
    return stored is not None and msgspec.json.decode(stored, type=_Waits).asks is True


def is_of_workflow(summary: Summary) -> bool:
    stored = summary.interrupts or b""
    if b'"workflow_step"' not in stored:
        return False
    return msgspec.json.decode(stored, type=_Waits).workflow_step is not msgspec.UNSET


def labels_of(summary: Summary) -> list[bytes] | None:
    """The labels of the thread's metadata. None if it has never had any."""
    if summary.interrupts and b'"metadata"' in summary.interrupts:
        with suppress(msgspec.DecodeError):  # Listing repairs the summary.
            stored = msgspec.json.decode(summary.interrupts, type=_Waits).metadata
            if stored is not msgspec.UNSET:
                return [label(key, as_text(plain(value))) for key, value in stored.items()]
    return None


def has_large_question(summary: Summary) -> bool:
    stored = summary.interrupts or b""
    return b'"outlined"' in stored and msgspec.json.decode(stored, type=_Waits).outlined is True


def describe(listing: Listing, summary: Summary, status: Status) -> ThreadInfo:
    """The line that a summary stands for. Raises `msgspec.DecodeError` if it is damaged."""
    stored = summary.interrupts
    waits = msgspec.json.decode(stored, type=_Waits) if stored else _NO_WAITS
    return ThreadInfo(
        thread=listing.name,
        status=status,
        graph=summary.graph,
        step=listing.step if waits.workflow_step is msgspec.UNSET else waits.workflow_step,
        checkpoint_id=checkpoint_id(listing.name, listing.last),
        created=to_time(listing.created_us),
        updated=to_time(listing.time_us),
        interrupts=[_shown(listing.name, row) for row in waits.open],
        forked_from=listing.parent and checkpoint_id(listing.parent, listing.base),
        delegated_by=listing.caller,
        deadline=end_of_wait(status, waits.deadline_us),
        copied=None if status in FINISHED else listing.copied,
        spending=waits.spending or [],
        unread=waits.unread or 0,
        metadata=plain_metadata(waits.metadata or None),
    )


def _stored(waiting: Waiting) -> _StoredInterrupt:
    asked = waiting.question
    details = (asked.value, asked.refusal, asked.deadline_us) if asked else ()
    return _StoredInterrupt(waiting.id, list(waiting.path), waiting.kind, *details)


def _outlined(waiting: Waiting) -> tuple[_StoredInterrupt, bool]:
    """Its row with stand-ins for large values, and whether it has any."""
    row, cutter = _stored(waiting), Cutter()
    row.value = cutter.cut(row.value)
    waiting.listed = row, bool(cutter.values)
    return row, bool(cutter.values)


def _shown(thread: str, row: _StoredInterrupt) -> Interrupt:
    value, deadline = plain(row.value), to_deadline(row.deadline_us)
    return Interrupt(row.id, row.path[0], value, row.path, row.kind, row.refusal, deadline, thread)
