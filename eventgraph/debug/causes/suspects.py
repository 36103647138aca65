"""What the log says of a failure: the task as a case, and where each of its inputs came from.

An input is a channel that the task read, or the result of one of its effects. Each has a history
of earlier values, and those are what the experiments try.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.channels import Cell, Channels
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.state import QUESTION, Effect, Task, Thread
from eventgraph.core.topology import START
from eventgraph.debug.causes.rerunning import TOKEN, KnownAnswer, KnownCall, TaskCase, with_token
from eventgraph.debug.replaying.checks import ReplayScope
from eventgraph.graph.program import Program
from eventgraph.log.forks import idempotency_token, own_key
from eventgraph.log.reader import ThreadReader

_VERSIONS_MAX = 10_000
"""How far back a channel's history is kept."""
_PEERS_MAX = 3
_RESULTS_MAX = 10


class Origin(NamedTuple):
    """Who gave an input a value."""

    step: int
    position: int
    node: str | None
    """None for a caller."""
    send: int | None = None


class Version(NamedTuple):
    cell: Cell
    origin: Origin | None = None
    """None for an initial value, and for one that a like task or call had."""


@dataclass(frozen=True)
class TaskInput:
    """One input of a case, with its values oldest first. The task got the last."""

    name: str
    versions: list[Version]
    call: int | None = None
    """For an effect's result, its index among the case's calls."""

    def set_in(self, case: TaskCase, value: Wire) -> TaskCase:
        if self.call is None:
            return replace(case, values=case.values | {self.name: value})
        calls = list(case.calls)
        calls[self.call] = replace(calls[self.call], result=value)
        return replace(case, calls=calls)


@dataclass(frozen=True)
class FailedTask:
    """The innermost task that a thread's last call failed in, or the node before its condition."""

    reader: ThreadReader
    thread: Thread
    scopes: list[int]
    hosts: list[ev.TaskKey]
    key: ev.TaskKey
    fault: ev.Fault
    attempt: int = 1
    is_condition: bool = False

    @property
    def task(self) -> Task:
        task = self.thread.frames[self.scopes[-1]].task(*self.key)
        return task if task and not self.is_condition else Task(0)

    @property
    def folder(self) -> str | None:
        """Its thread's workspace, or that of a thread above."""
        above: ThreadReader | None = self.reader
        while above and not above.has_workspace():
            above = above.caller()
        bound = above.fold().thread.workspace if above else None
        return str(plain(bound.folder)) if bound else None

    @property
    def step(self) -> int:
        return self.thread.shown_step + (not self.thread.is_workflow)


def failed_task(reader: ThreadReader) -> FailedTask | None:
    thread = reader.fold().thread
    if not (thread.released and thread.released.error):
        return None
    faults, attempts = _ends_of_last_call(reader, thread)
    scopes, hosts, fault = [ev.TOP], list[ev.TaskKey](), thread.released.error
    while True:
        frame, scope = thread.frames[scopes[-1]], scopes[-1]
        failed = [(key, task) for key, task in frame.in_order() if (*key, scope) in faults]
        if not failed:
            ran = [node for (node, _), _ in frame.in_order()] or [START]
            routed = [node for node in ran if node in frame.topology.conditions]
            node = thread.released.node if thread.released.node in routed else (routed or ran)[0]
            return FailedTask(reader, thread, scopes, hosts, (node, None), fault, is_condition=True)
        key, task = next((each for each in failed if faults[*each[0], scope] == fault), failed[0])
        fault = faults[*key, scope]
        if task.inner is None:
            attempt = attempts.get((*key, scope), 1)
            return FailedTask(reader, thread, scopes, hosts, key, fault, attempt)
        scopes.append(task.inner)
        hosts.append(key)


def _ends_of_last_call(
    reader: ThreadReader, thread: Thread
) -> tuple[dict[ev.Address, ev.Fault], dict[ev.Address, int]]:
    """The tasks of the step in flight that have failed, and the attempt that each has reached."""
    faults: dict[ev.Address, ev.Fault] = {}
    attempts: dict[ev.Address, int] = {}
    first = min((task.position for _, task in thread.tasks()), default=thread.position)
    for entry in reader.entries(first - 1):
        match event := entry.event:
            case ev.TaskStarted():
                faults.pop(event.address, None)
                attempts.pop(event.address, None)
            case ev.TaskRetried():
                attempts[event.address] = event.attempt + 1
            case ev.TaskFailed():
                faults[event.address] = event.error
            case ev.TaskCompleted():  # It was skipped, or fell back.
                faults.pop(event.address, None)
    return faults, attempts


def case_of(failed: FailedTask, program: Program) -> TaskCase:
    """`program` is today's graph for the thread, whose reducers make what a Send received."""
    scope, task = _scope_of(failed, program), failed.task
    return TaskCase(
        failed.thread.top.topology.name,
        tuple(node for node, _ in (*failed.hosts, failed.key)),
        {name: cell.value for name, cell in _received(failed, scope).cells.items()},
        failed.reader.name,
        scope.frame.step + 1,
        failed.key[1],
        failed.attempt,
        failed.is_condition,
        [_known(task, slot, effect) for slot, effect in _ended_effects(task).items()],
        {
            slot: KnownAnswer(asked.value, asked.answer, asked.expects, asked.timed_out)
            for slot, asked in task.questions.items()
            if asked.answered and (slot.startswith(QUESTION) or asked.topic is not None)
        },
        task.draws,
        notes=failed.thread.replayed_notes,
    )


def _scope_of(failed: FailedTask, program: Program) -> ReplayScope:
    scope = ReplayScope(failed.thread.top, program)
    for number, host in zip(failed.scopes[1:], failed.hosts, strict=True):
        scope = ReplayScope(failed.thread.frames[number], (scope, host))
    return scope


def _received(failed: FailedTask, scope: ReplayScope) -> Channels:
    frame = scope.frame
    if failed.is_condition:
        return scope.written(scope.widened(frame.channels), frame.in_order())
    return scope.received(frame.channels, failed.key[1])


def _ended_effects(task: Task) -> dict[str, Effect]:
    return {slot: each for slot, each in task.effects.items() if each.completed or each.failure}


def _known(task: Task, slot: str, effect: Effect) -> KnownCall:
    token = idempotency_token(effect.seed, task.position, slot)
    arguments = with_token(effect.arguments, token, TOKEN)
    if done := effect.completed:
        return KnownCall(effect.key, arguments, done.result, done.returns)
    return KnownCall(effect.key, arguments, failure=effect.failure)


def suspects_of(failed: FailedTask, program: Program) -> list[TaskInput]:
    """The inputs that someone has written, the most recently written first."""
    histories = _committed_versions(failed)
    _add_uncommitted_versions(histories, failed, _scope_of(failed, program))
    channels = failed.thread.frames[failed.scopes[-1]].channels.cells
    found = [TaskInput(name, list(each)) for name, each in histories.items() if name in channels]
    found += _results(failed)
    return sorted(found, key=lambda each: each.versions[-1].origin or (), reverse=True)


Histories = defaultdict[str, deque[Version]]


def _committed_versions(failed: FailedTask) -> Histories:
    """A subgraph's channel carries on the history of the one of that name around it."""
    histories: Histories = defaultdict(lambda: deque(maxlen=_VERSIONS_MAX))
    for move in failed.reader.walk(only=(ev.Routed, ev.Updated)):
        for applied in (each for each in move.writes if each.scope in failed.scopes):
            versions = histories[applied.write.channel]
            if not versions:
                versions.append(Version(applied.old))
            node, send = applied.task or (None, None)
            versions.append(Version(applied.new, Origin(move.step, move.position, node, send)))
    return histories


def _add_uncommitted_versions(histories: Histories, failed: FailedTask, scope: ReplayScope) -> None:
    """A Send or a condition also sees what its own step has written."""
    frame, send = scope.frame, failed.key[1]
    if send is None and not failed.is_condition:
        return
    tasks = [(key, task) for key, task in frame.in_order() if failed.is_condition or key[1] is None]
    channels = scope.widened(frame.channels)
    for key, task in tasks:
        before, channels = channels, scope.written(channels, [(key, task)])
        for name in {write.channel: None for write in task.writes if write.channel in before.cells}:
            histories[name] = histories[name] or deque([Version(before.cells[name])])
            origin = Origin(failed.step, task.position, *key)
            histories[name].append(Version(channels.cells[name], origin))
    if send is None:
        return
    sends = frame.sends()
    senders = [(key, t) for key, t in tasks for _ in (t.result.sends if t.result else ())]
    (sender, _), task = senders[send]
    sound = [i for i, t in frame.send_tasks.items() if t.result and sends[i].node == failed.key[0]]
    peers = [scope.received(frame.channels, index) for index in sorted(sound)[:_PEERS_MAX]]
    received = scope.received(frame.channels, send)
    for name in {
        write.channel: None for write in sends[send].input if write.channel in channels.cells
    }:
        histories[name] = histories[name] or deque([Version(channels.cells[name])])
        histories[name].extend(Version(peer.cells[name]) for peer in peers)
        origin = Origin(failed.step, task.position, sender)
        histories[name].append(Version(received.cells[name], origin))


def _results(failed: FailedTask) -> list[TaskInput]:
    """The task's latest results. Their earlier values are what earlier calls of the key gave."""
    steps = failed.reader.outline().workflow_steps() if failed.thread.is_workflow else None
    earlier: defaultdict[str, deque[Version]] = defaultdict(lambda: deque(maxlen=_PEERS_MAX))
    found: deque[TaskInput] = deque(maxlen=_RESULTS_MAX)
    for index, effect in enumerate(_ended_effects(failed.task).values()):
        if effect.completed and effect.key == own_key(effect.key):
            cell = Cell(0, effect.completed.result)
            step = steps.at(effect.began).step if steps else failed.step
            latest = Version(cell, Origin(step, effect.ended, *failed.key))
            versions = earlier[effect.key] or [Version(Cell(0, UNSET))]
            found.append(TaskInput(effect.key, [*versions, latest], index))
            earlier[effect.key].append(Version(cell))
    return list(found)
