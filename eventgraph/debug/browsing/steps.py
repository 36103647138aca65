"""What happened in one step: its tasks in time, its writes and its model replies."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from eventgraph.core import events as ev
from eventgraph.core.codec.wire import Wire
from eventgraph.core.usage import Usage
from eventgraph.log.replay import ends_step
from eventgraph.log.views import Entry

Outcome = Literal["running", "completed", "retried", "failed", "asked", "slept", "stopped"]
TaskPath = tuple[ev.TaskKey, ...]
"""A task, after the hosts of the subgraphs that it is in."""

_OUTCOMES: dict[type[ev.Event], Outcome] = {
    ev.TaskCompleted: "completed",
    ev.TaskRetried: "retried",
    ev.TaskFailed: "failed",
    ev.Asked: "asked",
    ev.Slept: "slept",
}


class Try(Struct):
    """One attempt at a task, in seconds of its step."""

    start: float
    end: float
    position: int
    """Of the event that ended it or, until then, of the one that began it."""
    outcome: Outcome = "running"
    error: ev.Fault | None = None


class TaskRecord(Struct):
    path: TaskPath
    first: int
    tries: list[Try] = []
    streamed: list[str] = []
    """The text that it has sent as progress, since its last effect or attempt ended."""


class RecordedReply(Struct, frozen=True):
    """A model's reply. `call` is the position at which its request was logged."""

    call: int
    position: int
    step: int
    message: Wire
    usage: Usage


class StepRecord(Struct, eq=False):
    """The events after the commit of one step, up to and with that of the next.

    So a step holds the input or update that led to it, and a thread's last may be uncommitted.
    """

    number: int
    first: int
    last: int
    committed: bool = False
    seconds: float = 0.0
    """For how long a call was at work on it. The waits between calls do not count."""
    kinds: set[str] = set()
    """The types of its events, outside subgraphs."""
    tasks: list[TaskRecord] = []
    hosts: dict[int, TaskPath] = {}
    """The task that each scope is a visit of."""
    commits: dict[int, list[int]] = {}
    """For each scope, the positions at which writes took effect."""
    writers: dict[tuple[int, str], list[str | None]] = {}
    """The nodes that wrote, by scope and channel. None is the caller."""
    replies: list[RecordedReply] = []
    effects: list[str] = []
    """The key of each effect that began."""
    asides: list[Entry] = []
    """What it logged of its children, and for the layers above the engine."""

    def count(self, outcome: Outcome) -> int:
        return sum(each.outcome == outcome for task in self.tasks for each in task.tries)

    @property
    def tokens(self) -> int:
        return sum(reply.usage.total_tokens or 0 for reply in self.replies)


def scope_of(event: ev.Event) -> int:
    return getattr(event, "scope", ev.TOP)


def read_step(number: int, first: int, entries: Iterable[Entry]) -> StepRecord:
    """Sum up `entries`, which begin at position `first`, as far as the commit of step `number`."""
    reader = _StepReader(StepRecord(number, first, first - 1, hosts={ev.TOP: ()}))
    for entry in entries:
        reader.read(entry)
        if ends_step(entry.event) == number:
            reader.step.committed = True
            break
    return reader.step


class _StepReader:
    def __init__(self, step: StepRecord) -> None:
        self.step = step
        self._previous: Entry | None = None
        self._tasks: dict[ev.Address, TaskRecord] = {}
        self._calls: dict[tuple[TaskPath, str, int], int] = {}

    def read(self, entry: Entry) -> None:
        step, event, scope = self.step, entry.event, scope_of(entry.event)
        if self._previous and self._tasks and not isinstance(event, ev.Claimed | ev.Forked):
            is_idle = isinstance(self._previous.event, ev.Released | ev.Answered | ev.Forked)
            step.seconds += 0 if is_idle else (entry.time - self._previous.time).total_seconds()
        self._previous, step.last = entry, entry.position
        if scope == ev.TOP:
            step.kinds.add(event.type)
        if isinstance(event, ev.ChildEvent | ev.Extension):
            step.asides.append(entry)
        match event:
            case ev.TaskEvent():
                self._read_task(event, entry.position)
            case ev.ChannelWritten(channel=channel, node=node):
                step.writers.setdefault((scope, channel), []).append(node)
            case ev.ChannelShared(channel=channel):
                step.writers.setdefault((scope, channel), []).append(None)
            case ev.Routed() | ev.Updated():
                step.commits.setdefault(scope, []).append(entry.position)
            case ev.Released() | ev.Claimed() | ev.Forked():
                self._stop_tasks()

    def _read_task(self, event: ev.TaskEvent, position: int) -> None:
        now, task = self.step.seconds, self._task(event, position)
        match event:
            case ev.TaskStarted():
                task.tries.append(Try(now, now, position))
            case ev.TaskCompleted() | ev.TaskRetried() | ev.TaskFailed() | ev.Asked() | ev.Slept():
                self._end_try(task, event, position)
            case ev.SubgraphEntered():
                self.step.hosts[position] = task.path
            case ev.Progressed(values=values):
                task.streamed += (value for value in values if isinstance(value, str))
            case ev.EffectStarted():
                self.step.effects.append(event.key)
                self._calls[task.path, event.key, event.occurrence] = position
            case ev.EffectCompleted():
                task.streamed.clear()
                self._read_result(task, event, position)

    def _task(self, event: ev.TaskEvent, position: int) -> TaskRecord:
        """A node that a subgraph's loop has come back to is a new task."""
        key = event.address
        task, commits = self._tasks.get(key), self.step.commits.get(event.scope, [0])
        if task is None or (event.scope != ev.TOP and task.first < commits[-1]):
            path = (*self.step.hosts.get(event.scope, ()), (event.node, event.send))
            self._tasks[key] = task = TaskRecord(path, position)
            self.step.tasks.append(task)
        return task

    def _end_try(self, task: TaskRecord, event: ev.TaskEvent, position: int) -> None:
        """A commit's time says when it ended, and its own duration when it really began."""
        now = self.step.seconds
        is_open = task.tries and task.tries[-1].outcome == "running"
        began = task.tries.pop().start if is_open else now
        if microseconds := getattr(event, "us", 0):
            began = max(now - microseconds / 1e6, 0.0)
        error = getattr(event, "error", None)
        task.tries.append(Try(began, now, position, _OUTCOMES[type(event)], error))
        task.streamed.clear()
        if isinstance(event, ev.TaskRetried):
            task.tries.append(Try(now + event.pause, now + event.pause, position))

    def _read_result(self, task: TaskRecord, event: ev.EffectCompleted, position: int) -> None:
        call = self._calls.get((task.path, event.key, event.occurrence))
        match event.result:
            case {"message": {"role": "assistant"} as message} if call and event.usage:
                reply = RecordedReply(call, position, self.step.number, message, event.usage)
                self.step.replies.append(reply)

    def _stop_tasks(self) -> None:
        for task in self._tasks.values():
            if task.tries and (last := task.tries[-1]).outcome == "running":
                last.end = self.step.seconds
                last.outcome, last.start = "stopped", min(last.start, last.end)
