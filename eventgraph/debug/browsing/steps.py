"""What happened in one step: its tasks, their tries and their calls. It needs no fold.

Times are seconds since the epoch, so that the records of any steps and threads share one axis.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import UNSET, Struct

from eventgraph.core import events as ev
from eventgraph.core.admission import ADMITTED, WAITING
from eventgraph.core.codec.wire import Wire
from eventgraph.core.events import Usage
from eventgraph.core.large import readable
from eventgraph.core.state import PAUSED, effect_slot, format_1_kind
from eventgraph.debug.diagnosis.activity import AGENTS_NOTE, INVALID, tool_error
from eventgraph.log.forks import own_key
from eventgraph.log.reader import TaskPath, ends_step
from eventgraph.log.views import Entry
from eventgraph.log.workflows import WorkflowStep, enclosing_slots, step_names

Outcome = Literal[
    "running",
    "completed",
    "retried",
    "failed",
    "skipped",
    "asked",
    "slept",
    "awaits",
    "limited",
    "stopped",
]

_OUTCOMES: dict[type[ev.Event], Outcome] = {
    ev.TaskCompleted: "completed",
    ev.TaskRetried: "retried",
    ev.TaskFailed: "failed",
    ev.Asked: "asked",
    ev.Slept: "slept",
}


class Try(Struct):
    """One attempt at a task or a call."""

    start: float
    end: float
    position: int
    """The position of the event that ended it or, until then, of the one that began it."""
    outcome: Outcome = "running"
    error: ev.Fault | None = None


class CallRecord(Struct, eq=False):
    """An effect of a task, or a tool call that was not fit to run."""

    kind: ev.EffectKind
    name: str
    slot: str
    first: int
    arguments: Wire = UNSET
    """Unset if they are stored as a change to earlier ones: `Recording.arguments_of` has those."""
    result: Wire = UNSET
    usage: Usage | None = None
    tries: list[Try] = []
    positions: list[int] = []
    """Those of its own events."""
    calls: list["CallRecord"] = []


class LimitWait(Struct, eq=False):
    """A task's wait for shared limits: its own, or that of the call `name`."""

    limits: list[str]
    name: str
    slot: str
    time: Try


class LimitWaits:
    """Pairs the events with which waits for limits begin and end."""

    def __init__(self) -> None:
        self._open: dict[tuple[object, ...], Try] = {}

    def read(self, entry: Entry) -> LimitWait | None:
        """The wait that the event begins, if any. Its `time` changes when it ends."""
        event, now = entry.event, entry.time.timestamp()
        if isinstance(event, ev.Released | ev.Claimed | ev.Forked):
            for time in self._open.values():
                time.outcome = "stopped"
                time.end = now if isinstance(event, ev.Released) else time.end
            self._open.clear()
        if not isinstance(event, ev.Extension) or event.namespace not in (WAITING, ADMITTED):
            return None
        data = event.data
        place = event.node, event.send, event.scope, (slot := str(data.get("slot")))
        if event.namespace == WAITING:
            self._open[place] = time = Try(now, now, entry.position)
            name = step_names(data["key"])[-1] if data.get("key") else ""
            return LimitWait([str(each) for each in data["limits"]], name, slot, time)
        if ended := self._open.pop(place, None):
            ended.start, ended.end, ended.outcome = now - data.get("us", 0) / 1e6, now, "completed"
        return None


class TaskRecord(Struct, eq=False):
    path: TaskPath
    scope: int
    first: int
    tries: list[Try] = []
    positions: list[int] = []
    """Those of its own events, without its calls'."""
    calls: list[CallRecord] = []
    tasks: list["TaskRecord"] = []
    """Those of the subgraph that it hosts."""
    writes: list[ev.ChannelWritten] = []
    question: Wire = UNSET
    """The last that it asked."""
    waits: list[LimitWait] = []
    received: list[int] = []
    """The positions of the messages that it got."""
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
    kinds: set[str] = set()
    """The types of its events, outside subgraphs."""
    tasks: list[TaskRecord] = []
    """With those of its subgraphs."""
    hosts: dict[int, TaskPath] = {}
    """The path of the task that hosts each scope."""
    commits: dict[int, list[int]] = {}
    """For each scope, the positions at which writes took effect."""
    writers: dict[tuple[int, str], list[str | None]] = {}
    """The nodes that wrote, by scope and channel. None is the caller."""
    replies: list[RecordedReply] = []
    asides: list[Entry] = []
    """What it logged of its children, and for the layers above the engine."""
    call: WorkflowStep | None = None
    """In a workflow, the step itself. Its events then run from the previous one's checkpoint."""


def sum_up_step(number: int, first: int, entries: Iterable[tuple[Entry, TaskPath]]) -> StepRecord:
    """Sum up `entries`, which begin at position `first`, as far as the commit of step `number`."""
    reader = _StepReader(StepRecord(number, first, first - 1, hosts={ev.TOP: ()}))
    for entry, path in entries:
        reader.read(entry, path)
        if ends_step(entry.event) == number:
            reader.step.committed = True
            break
    return reader.step


def sum_up_call(
    call: WorkflowStep, first: int, entries: Iterable[tuple[Entry, TaskPath]]
) -> StepRecord:
    reader = _StepReader(StepRecord(call.step, first, first - 1, hosts={ev.TOP: ()}, call=call))
    for entry, path in entries:
        reader.read(entry, path)
    step = reader.step
    step.committed = call.status == "completed"
    step.asides = [each for each in step.asides if not isinstance(each.event, ev.ChildEvent)]
    return step


def call_error(event: ev.Event) -> ev.Fault | None:
    """The error with which the event ends a call. A tool's effect completes even if it raises."""
    if isinstance(event, ev.EffectFailed):
        return None if event.void or event.error == PAUSED else event.error
    if isinstance(event, ev.EffectCompleted) and _is_tool(event.key):
        return tool_error(readable(event.result))
    return None


def _is_tool(key: str) -> bool:
    return own_key(key).startswith("tool:")


class _StepReader:
    def __init__(self, step: StepRecord) -> None:
        self.step = step
        self._now = 0.0
        self._tasks: dict[ev.Address, TaskRecord] = {}
        self._hosts: dict[int, TaskRecord] = {}
        self._calls: dict[tuple[TaskRecord, str], CallRecord] = {}
        self._waits = LimitWaits()

    def read(self, entry: Entry, path: TaskPath) -> None:
        step, event, scope = self.step, entry.event, entry.event.scope
        if isinstance(event, ev.Released | ev.Claimed | ev.Forked):
            self._stop(entry.time.timestamp() if isinstance(event, ev.Released) else self._now)
        self._now, step.last = entry.time.timestamp(), entry.position
        if scope == ev.TOP:
            step.kinds.add(event.type)
        if isinstance(event, ev.ChildEvent | ev.Extension):
            step.asides.append(entry)
        wait = self._waits.read(entry)
        match event:
            case ev.TaskEvent():
                self._read_task(event, entry.position, path)
            case ev.ChannelWritten(channel=channel, node=node):
                step.writers.setdefault((scope, channel), []).append(node)
                if node is not None and (task := self._tasks.get((node, event.send, scope))):
                    self._read_write(task, event, entry.position)
            case ev.Extension(node=str(node)) if event.namespace in (WAITING, ADMITTED):
                task = self._task(ev.TaskStarted(node, event.send, scope), entry.position, path)
                task.positions.append(entry.position)
                task.waits += filter(None, [wait])
            case ev.ChannelShared(channel=channel):
                step.writers.setdefault((scope, channel), []).append(None)
            case ev.Routed() | ev.Updated():
                step.commits.setdefault(scope, []).append(entry.position)
        if scope in self._hosts and not getattr(event, "node", None):
            self._hosts[scope].positions.append(entry.position)

    def _read_task(self, event: ev.TaskEvent, position: int, path: TaskPath) -> None:
        task = self._task(event, position, path)
        if isinstance(event, ev.EffectEvent) and (call := self._call(task, event, position)):
            self._read_call(task, call, event, position)
            return
        owner = self._calls.get((task, event.slot)) if isinstance(event, ev.ChildEvent) else None
        (owner or task).positions.append(position)
        match event:
            case ev.TaskStarted():
                task.tries.append(Try(self._now, self._now, position))
            case ev.TaskCompleted() | ev.TaskRetried() | ev.TaskFailed() | ev.Asked() | ev.Slept():
                self._end_try(task, event, position)
            case ev.Received(message=int(message)):
                task.received.append(message)
            case ev.SubgraphEntered():
                self.step.hosts[position], self._hosts[position] = task.path, task
            case ev.Progressed(values=values):
                task.streamed += (value for value in values if isinstance(value, str))

    def _task(self, event: ev.TaskEvent, position: int, path: TaskPath) -> TaskRecord:
        """A node that a subgraph's loop has come back to is a new task."""
        key = event.address
        task, commits = self._tasks.get(key), self.step.commits.get(event.scope, [0])
        if task is None or (event.scope != ev.TOP and task.first < commits[-1]):
            self._tasks[key] = task = TaskRecord(path, event.scope, position)
            self.step.tasks.append(task)
            if host := self._hosts.get(event.scope):
                host.tasks.append(task)
        return task

    def _end_try(self, task: TaskRecord, event: ev.TaskEvent, position: int) -> None:
        """The attempt ended at its commit's time, and began as long before as it says it took."""
        now = self._now
        if isinstance(event, ev.TaskCompleted) and event.instead and task.tries:
            task.tries[-1].outcome = "skipped"  # It has just failed, and its step goes on.
            return
        is_open = task.tries and task.tries[-1].outcome == "running"
        began = task.tries.pop().start if is_open else now
        if microseconds := getattr(event, "us", 0):
            began = now - microseconds / 1e6
        error = getattr(event, "error", None)
        task.tries.append(Try(began, now, position, _OUTCOMES[type(event)], error))
        task.streamed.clear()
        match event:
            case ev.TaskRetried(pause=pause):
                task.tries.append(Try(now + pause, now + pause, position))
            case ev.Asked(question=question):
                task.question = readable(question)
            case ev.Slept(topic=str()):
                task.tries[-1].outcome = "awaits"

    def _read_write(self, task: TaskRecord, event: ev.ChannelWritten, position: int) -> None:
        """A tool call that is invalid or rejected is no effect: it only gets a result."""
        task.writes.append(event)
        task.positions.append(position)
        match event.value:
            case [{"role": "tool", "name": str(name)} as message] if event.send is not None:
                if not task.calls:
                    text = readable(message.get("content"))
                    is_invalid = message.get("is_error") and task.question is UNSET
                    error = ev.Fault(INVALID, str(text)) if is_invalid else None
                    end = Try(self._now, self._now, position, _outcome(error), error)
                    task.calls.append(CallRecord("tool", name, "", position, {}, text, None, [end]))

    def _call(self, task: TaskRecord, event: ev.EffectEvent, position: int) -> CallRecord | None:
        slot = effect_slot(event.key, event.occurrence)
        is_new = isinstance(event, ev.EffectStarted) and (task, slot) not in self._calls
        if is_new and isinstance(event, ev.EffectStarted) and not slot.startswith(AGENTS_NOTE):
            kind = event.kind or format_1_kind(event.key, event.arguments)
            call = CallRecord(kind, step_names(event.key)[-1], slot, position)
            outer = self._calls.get((task, next(enclosing_slots(event.key), "")))
            (outer or task).calls.append(call)
            self._calls[task, slot] = call
        return self._calls.get((task, slot))

    def _read_call(
        self, task: TaskRecord, call: CallRecord, event: ev.EffectEvent, position: int
    ) -> None:
        call.positions.append(position)
        if isinstance(event, ev.EffectStarted):
            call.tries.append(Try(self._now, self._now, position))
            if event.op is None and call.kind != "model":
                call.arguments = event.arguments
            return
        is_plain_result = isinstance(event, ev.EffectCompleted) and call.kind != "tool"
        last, error = call.tries[-1], None if is_plain_result else call_error(event)
        began, last.position = last.position, position
        if last.outcome == "running":
            last.end = self._now
        is_void = isinstance(event, ev.EffectFailed) and not error
        last.outcome, last.error = "stopped" if is_void else _outcome(error), error
        if isinstance(event, ev.EffectCompleted):
            task.streamed.clear()
            call.result, call.usage = event.result, event.usage
            match event.result:  # In format 1, only its result may show that it is a model's.
                case {"message": {"role": "assistant"} as message} if event.usage:
                    call.kind, number = "model", self.step.number
                    reply = RecordedReply(began, position, number, readable(message), event.usage)
                    self.step.replies.append(reply)

    def _stop(self, time: float) -> None:
        of_tasks = (task.tries for task in self._tasks.values())
        for tries in (*of_tasks, *(call.tries for call in self._calls.values())):
            if tries and (last := tries[-1]).outcome == "running":
                last.outcome, last.start, last.end = "stopped", min(last.start, time), time


def _outcome(error: ev.Fault | None) -> Outcome:
    return "failed" if error else "completed"
