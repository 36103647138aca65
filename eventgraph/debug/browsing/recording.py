"""Random access to one thread, by step or by event, at a cost that ignores its length.

A `Recording` gives two things. A `Moment` is the state just after one event, folded from the
nearest known state. A `StepRecord` is what happened in one step, which needs no fold.

Steps are read as outlines, without their largest values. So are moments, where that is asked for.
A workflow's steps are its calls. Those are read once, in full, and then as they are appended.
"""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace

from eventgraph.core import events as ev
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import CorruptLog, UnknownThread
from eventgraph.core.events import TOP, Usage
from eventgraph.core.large import readable
from eventgraph.core.state import Effect, Frame, Question, Thread, Waiting
from eventgraph.core.status import Status
from eventgraph.core.topology import ChannelSpec
from eventgraph.debug.browsing.steps import (
    CallRecord,
    LimitWait,
    LimitWaits,
    StepRecord,
    TaskRecord,
    sum_up_call,
    sum_up_step,
)
from eventgraph.debug.browsing.threads import position_of, thread_info
from eventgraph.debug.revisions import FileChanges
from eventgraph.log.access import read_thread
from eventgraph.log.log import Log
from eventgraph.log.reader import ThreadReader, ends_step
from eventgraph.log.views import LATEST, Entry, to_deadline
from eventgraph.log.workflows import WorkflowStep, WorkflowSteps

_BOOKMARK_EVERY_EVENTS = 512
_BOOKMARKS_MAX = 256
_BOOKMARK_TASKS_MAX = 64  # A state in the middle of a wider step costs too much to copy.
_MAIL_SHOWN = 3
_STEPS_KEPT = 2048
_STEPS_READ_BACK = 16
_EVENTS_READ_BACK = 2000
_OUTLINE_BYTES_MAX = 2**18


# The state at one position


class Held(NamedTuple):
    """What a channel holds. `spec` is None once the graph has dropped the channel."""

    value: Wire
    version: int
    spec: ChannelSpec | None


class PendingWrite(NamedTuple):
    """A write that has yet to take effect. A caller's has no task."""

    task: ev.TaskKey | None
    channel: str
    value: Wire


class OpenQuestion(Struct, frozen=True):
    """A question that waits for its answer, or a sleep, which only its deadline answers."""

    id: str
    path: tuple[str, ...]
    kind: str
    value: Wire
    expects: Wire
    """The answer's type, as `type_spec` describes it."""
    refusal: str | None
    """Why the node did not take the last answer."""
    deadline: datetime | None
    agent: str | None
    """The subagent that waits, if the task only passes that on."""
    topic: str | None = None
    """Set if it is a wait for mail."""


class UnreadMail(NamedTuple):
    """The messages on one topic that no task has received."""

    topic: str
    total: int
    oldest: dict[int, Wire]
    """By position."""


class ScopeState(Struct, frozen=True):
    """The thread's own graph, or one run of a subgraph."""

    step: int
    channels: dict[str, Held]
    pending: list[PendingWrite]
    ready: list[str]


class Moment(Struct, frozen=True):
    """A thread just after one event. Its values are as stored, for `values.py` to look into."""

    position: int
    top: ScopeState
    inner: ScopeState | None
    """The subgraph that the event belongs to."""
    questions: list[OpenQuestion]
    sleeps: list[OpenQuestion]
    released: ev.Released | None
    usage: Usage
    has_workspace: bool
    unread: list[UnreadMail]
    queued: list[tuple[int, ev.Enqueued]]
    """The inputs that wait their turn, each with its position."""
    is_cancelling: bool
    runner: str | None
    """The other framework that alone runs and answers the thread."""


class _Moments:
    """Folds from the nearest of the log's snapshots, its own bookmarks, and where it last was.

    The log takes no snapshot of a state that only grows, such as a long workflow's.
    """

    def __init__(self, reader: ThreadReader, *, outline: bool) -> None:
        self._reader = reader.outline(_OUTLINE_BYTES_MAX) if outline else reader
        self.is_outline = outline
        self._bookmarks: dict[int, Thread] = {}
        self._last = Thread()

    def at(self, position: int, scope: int) -> Moment:
        thread = self.folded(position)
        inner = thread.frames.get(scope) if scope != ev.TOP else None
        waits = [_opened(thread, each, each.question) for each in thread.waits() if each.question]
        questions = [each for each in waits if each.kind != "sleep"]
        sleeps = [each for each in waits if each.kind == "sleep"]
        top = _scope(thread.top, [] if inner else thread.staged)
        subgraph = _scope(inner, thread.staged) if inner else None
        if self.is_outline:
            questions = [replace(each, value=readable(each.value)) for each in questions]
            top, subgraph = _readable(top), subgraph and _readable(subgraph)
        return Moment(
            *(position, top, subgraph, questions, sleeps, thread.released, thread.usage),
            has_workspace=thread.workspace is not None,
            unread=[
                UnreadMail(topic, len(messages), dict(islice(messages.items(), _MAIL_SHOWN)))
                for topic, messages in thread.mail.items()
            ],
            queued=list(thread.queue.items()),
            is_cancelling=thread.is_cancelling,
            runner=thread.top.topology.runner or None,
        )

    def folded(self, position: int) -> Thread:
        """The thread at `position`. The next call may change the object that this one gives."""
        thread, self._last = self._nearest(position), Thread()  # An error may leave it half done.
        for stop in range(thread.position, position, _BOOKMARK_EVERY_EVENTS)[1:]:
            self._reader.advance(thread, stop)
            if not any(islice(thread.tasks(), _BOOKMARK_TASKS_MAX, None)):
                self._bookmark(thread)
        self._reader.advance(thread, position)
        self._last = thread
        return thread

    def _nearest(self, position: int) -> Thread:
        marked = max((each for each in self._bookmarks if each <= position), default=0)
        is_ahead = marked <= self._last.position <= position
        thread = self._last if is_ahead else _copy(self._bookmarks.get(marked, Thread()))
        if position - thread.position > 2 * _BOOKMARK_EVERY_EVENTS:
            snapshot = self._reader.snapshot(position, LATEST)
            if snapshot and snapshot.position > thread.position:
                self._bookmark(snapshot)
                return snapshot
        return thread

    def _bookmark(self, thread: Thread) -> None:
        self._bookmarks[thread.position] = _copy(thread)
        if len(self._bookmarks) > _BOOKMARKS_MAX:
            del self._bookmarks[max(self._bookmarks, key=lambda at: abs(at - thread.position))]


def _copy(part: Any) -> Any:
    """A copy for the fold to change. Cells and the items of lists never change, so are shared.

    So are effects, of which a workflow's task has thousands, and which no moment shows.
    """
    if type(part) is Effect:
        return part
    if isinstance(part, Struct) and not part.__struct_config__.frozen:
        return type(part)(*map(_copy, astuple(part)))
    if type(part) is dict:
        return {key: _copy(item) for key, item in part.items()}
    return part.copy() if type(part) is list else part


def _opened(thread: Thread, waiting: Waiting, asked: Question) -> OpenQuestion:
    task = thread.frames[waiting.scope].task(waiting.path[-1], waiting.send)
    child = task.children.get(asked.child) if task and asked.child else None
    return OpenQuestion(
        waiting.id,
        waiting.path,
        waiting.kind,
        asked.value,
        asked.expects,
        asked.refusal,
        to_deadline(asked.deadline_us),
        child.start.agent if child else None,
        asked.topic,
    )


def _scope(frame: Frame, staged: list[ev.Write]) -> ScopeState:
    specs = frame.topology.channels
    channels = {
        name: Held(cell.value, cell.version, specs.get(name))
        for name, cell in frame.as_shown(frame.channels).cells.items()
    }
    pending = [PendingWrite(None, write.channel, write.value) for write in staged]
    for key, task in frame.in_order():
        pending += (PendingWrite(key, write.channel, write.value) for write in task.writes)
    return ScopeState(frame.step, channels, pending, frame.ready)


def _readable(scope: ScopeState) -> ScopeState:
    return replace(
        scope,
        channels={name: h._replace(value=readable(h.value)) for name, h in scope.channels.items()},
        pending=[write._replace(value=readable(write.value)) for write in scope.pending],
    )


# The thread


def skim(log: Log, thread: str, *, after: int) -> Iterator[Entry]:
    """Like `Log.scan`, with stand-ins for all large values."""
    return read_thread(log, thread).outline().entries(after)


class Recording:
    """A thread as far as it had got at the last `refresh`. For one OS thread at a time.

    `head` is its last position, and `info` its line of the thread list. With `outline`, its
    moments have stand-ins for the largest values, until `load_values`.
    """

    def __init__(self, log: Log, thread: str, *, outline: bool = False) -> None:
        self.log, self.thread = log, thread
        self.damage: CorruptLog | None = None
        self.head = 0
        self._reader = read_thread(log, thread)
        self._outline = self._reader.outline(_OUTLINE_BYTES_MAX)
        self._moments = _Moments(self._reader, outline=outline)
        self.is_workflow = self._reader.is_workflow()
        self._calls = WorkflowSteps(thread)
        self._files: tuple[int, FileChanges] | None = None
        self._waits: list[LimitWait] = []
        self._wait_reader, self._waits_reached = LimitWaits(), 0
        self._steps_committed = 0
        self._latest_step: StepRecord | None = None
        self._cached_step = lru_cache(maxsize=_STEPS_KEPT)(self._read_step)
        self.moment = lru_cache(maxsize=4)(self._moment)
        self.info = thread_info(log, thread, outline=True)
        self._end_at(position_of(self.info.checkpoint_id))

    def refresh(self) -> None:
        """Take in what has been appended. Raises `UnknownThread` once the thread is deleted."""
        info = thread_info(self.log, self.thread, outline=True)
        if info.created != self.info.created:
            message = f"Thread {self.thread!r} has been deleted, and another has taken its id."
            raise UnknownThread(message, thread=self.thread)
        self.info = info
        if not self.damage:
            self._end_at(position_of(self.info.checkpoint_id))

    @property
    def is_outline(self) -> bool:
        return self._moments.is_outline

    def load_values(self) -> None:
        if self._moments.is_outline:
            self._moments = _Moments(self._reader, outline=False)
            self.moment.cache_clear()
            if self.is_workflow:
                self._calls = WorkflowSteps(self.thread)
                self._cached_step.cache_clear()

    def stop_before(self, damage: CorruptLog) -> None:
        """Let the thread end where it is still whole. Raises `damage` if that does not help."""
        if not damage.position or not 1 < damage.position <= self.head:
            raise damage
        self.damage = damage
        self._end_at(damage.position - 1)

    @property
    def last_step(self) -> int:
        """The number of the last step, which may be uncommitted."""
        return self.step_at(self.head).number

    @property
    def workflow_steps(self) -> list[WorkflowStep]:
        """Empty for a graph. Their values are outlines for as long as the moments' are."""
        if self.is_workflow and self._calls.thread.position < self.head:
            reader = self._outline if self._moments.is_outline else self._reader
            calls, self._calls = self._calls, WorkflowSteps(self.thread)  # It may end half done.
            self._calls = reader.workflow_steps(calls, until=self.head)
        if self.info.status is Status.CRASHED:
            self._calls.stop("running")
        return self._calls.steps

    @property
    def limit_waits(self) -> list[LimitWait]:
        """Those of the whole thread, for a workflow, in which a wait comes before its step."""
        for entry in self._skim(after=self._waits_reached):
            self._waits += filter(None, [self._wait_reader.read(entry)])
            self._waits_reached = entry.position
        return self._waits

    @property
    def file_changes(self) -> FileChanges:
        """The changes to the workspace's files, which are read again once the thread has grown."""
        if self._files is None or self._files[0] != self.head:
            self._files = self.head, FileChanges(self._reader, until=self.head)
        return self._files[1]

    def end_of_call(self, number: int) -> int:
        """A workflow step's last position: its checkpoint, unless the next step begins first."""
        steps = self.workflow_steps
        if number + 1 >= len(steps):
            return self.head
        return min(steps[number].last, steps[number + 1].position - 1)

    def step(self, number: int) -> StepRecord:
        if self.workflow_steps:
            return self._cached_step(number, self.head)
        is_final = max(number, 1) <= self._steps_committed
        self._latest_step = step = self._cached_step(number, None if is_final else self.head)
        return step

    def step_at(self, position: int) -> StepRecord:
        if steps := self.workflow_steps:
            return self.step(bisect_left(range(len(steps) - 1), position, key=self.end_of_call))
        step = self.step(self._steps_by(position))
        while position < step.first or position > step.last:
            step = self.step(step.number + (1 if step.committed and position > step.last else -1))
        return step

    def steps_back(self, number: int) -> Iterator[StepRecord]:
        """From that step to the first. It reads a few at a time, since forwards is quicker."""
        for top in range(number, -1, -_STEPS_READ_BACK):
            numbers = range(max(top - _STEPS_READ_BACK + 1, 0), top + 1)
            yield from reversed([self.step(each) for each in numbers])

    def input_of(self, task: TaskRecord) -> dict[str, Wire]:
        """What its Send gave it, by channel. Nothing if it is no Send."""
        if (send := task.path[-1][1]) is None:
            return {}
        sends = self._moments.folded(task.first).frames[task.scope].sends()[send : send + 1]
        return {write.channel: readable(write.value) for each in sends for write in each.input}

    def arguments_of(self, task: TaskRecord, call: CallRecord) -> Wire:
        """In full, where its event has only a change to earlier ones."""
        if not call.slot:
            return call.arguments
        folded = self._moments.folded(call.first).frames[task.scope].task(*task.path[-1])
        return folded.effects[call.slot].arguments if folded else None

    def entry(self, position: int) -> Entry:
        return next(self.scan(after=position - 1))

    def scan(self, *, after: int) -> Iterator[Entry]:
        """The events from there to the head. Any OS thread may call this and `scan_back`."""
        return islice(self._reader.entries(after), max(self.head - after, 0))

    def scan_back(self, *, before: int) -> Iterator[Entry]:
        for last in range(before - 1, 0, -_EVENTS_READ_BACK):
            after = max(last - _EVENTS_READ_BACK, 0)
            yield from reversed(list(islice(self.scan(after=after), last - after)))

    def settled(self, position: int) -> int | None:
        """The position of the input, step or update that made the state seen at `position`.

        In a workflow it is the checkpoint of the last step to have begun.
        """
        step = self.step_at(position)
        if step.call:
            number = step.number - (position < step.call.position)
            return self.workflow_steps[number].last if number >= 0 else None
        commits = [each for each in step.commits.get(TOP, ()) if each <= position]
        return max([step.first - 1, *commits]) or None

    def _skim(self, *, after: int) -> Iterator[Entry]:
        return islice(self._reader.outline().entries(after), max(self.head - after, 0))

    def _moment(self, position: int) -> Moment:
        return self._moments.at(position, next(self._skim(after=position - 1)).event.scope)

    def _read_step(self, number: int, _head: int | None) -> StepRecord:
        """`_head` only keys the cache, so that a step that may still grow is read again."""
        if self.workflow_steps:
            return self._read_call(self.workflow_steps[number])
        after = self._end_of(number - 1) if number else 0
        entries = islice(self._outline.entries_with_paths(after), max(self.head - after, 0))
        return sum_up_step(number, after + 1, entries)

    def _read_call(self, call: WorkflowStep) -> StepRecord:
        after = self.end_of_call(call.step - 1) if call.step else 0
        count = self.end_of_call(call.step) - after
        step = sum_up_call(call, after + 1, islice(self._outline.entries_with_paths(after), count))
        if call.kind in ("agent", "tool"):  # Its child may go on after the next step has begun.
            span = islice(self._skim(after=call.position), (call.ended or LATEST) - call.position)
            step.asides += (
                each
                for each in span
                if isinstance(each.event, ev.ChildEvent) and each.event.slot == call.slot
            )
        return step

    def _end_at(self, head: int) -> None:
        if head < self.head:
            self._calls = WorkflowSteps(self.thread)
            self._cached_step.cache_clear()
        if head != self.head:
            self.head, self._latest_step = head, None
            self._steps_committed = self._steps_by(head)

    def _steps_by(self, position: int) -> int:
        """How many steps have committed by the end of the commit that holds `position`."""
        commit = self._reader.commit_at(position)
        return commit.step if commit else 0

    def _end_of(self, number: int) -> int:
        if self._latest_step and self._latest_step.number == number:  # Reading forwards.
            return self._latest_step.last
        after = bisect_left(range(1, self.head + 1), number, key=self._steps_by)
        ends = (
            each.position for each in self._skim(after=after) if ends_step(each.event) == number
        )
        return next(ends, self.head)
