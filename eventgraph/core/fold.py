"""The fold: the one function from events to state, for live runs and stored threads alike.

`apply` is pure. It does no I/O and runs none of the user's code, since whatever that code decided
(routes, the outcomes of custom reducers) is in the events. Here one node adds 2 to a channel:

    >>> graph = Topology("sum", {"total": ChannelSpec("int", "add", 0)}, {"n": NodeSpec()}, {}, {})
    >>> thread, applied = Thread(), []
    >>> def fold(*events):
    ...     for event in events:
    ...         apply(thread, event, lambda digest: graph, applied)
    ...     return thread.step, thread.top.channels.cells["total"].value
    >>> fold(ev.GraphAdopted("digest"), ev.ChannelWritten("total", 1), ev.TurnStarted(next=["n"]))
    (0, 1)
    >>> fold(ev.TaskStarted("n"), ev.ChannelWritten("total", 2, node="n"), ev.TaskCompleted("n"))
    (0, 1)
    >>> fold(ev.StepCommitted(step=1, trace=["n"]))
    (1, 3)
    >>> [(each.task, each.old.value, each.new.value) for each in applied]
    [(None, 0, 1), (('n', None), 1, 3)]

A write is only held when it is folded. It takes effect with the input, update or step commit that
follows, and is discarded if its task fails or starts again first. So every prefix of a log folds to
a state from which the thread can go on.

Each type of event has one handler, in the tables at the end. The fold passes over any other type.
"""

from collections.abc import Callable, Collection, Iterable
from hashlib import sha256
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.channels import Cell, Channels, needs_change, resolve
from eventgraph.core.codec.wire import Wire, equivalent
from eventgraph.core.events import Usage
from eventgraph.core.evolution import adopt
from eventgraph.core.spending import add_spending, spending_of
from eventgraph.core.state import (
    KEYS_MAX,
    NOTE,
    PAUSED,
    QUESTION,
    RETRY,
    Effect,
    Frame,
    LoggedChild,
    Pause,
    Question,
    ShownWrite,
    SkippedTask,
    Task,
    TaskOrigin,
    Thread,
    effect_slot,
    format_1_kind,
    stored_key,
)
from eventgraph.core.status import BROKEN, FINISHED, Status
from eventgraph.core.topology import Topology

TopologyLookup = Callable[[str], Topology]
"""Finds a topology by its digest."""


class AppliedWrite(Struct, frozen=True):
    """A write that has taken effect, with its channel just before and just after it."""

    write: ev.Write
    scope: int
    task: ev.TaskKey | None
    """None for a caller's write, and for a subgraph's input."""
    old: Cell
    new: Cell


_Report: TypeAlias = list[AppliedWrite] | None


def apply(
    thread: Thread, event: ev.Event, topologies: TopologyLookup, applied: _Report = None
) -> None:
    """Advance `thread` by one event. The writes that take effect with it are added to `applied`."""
    thread.position += 1
    if len(thread.frames) > 1:
        thread.note_change_in(event.scope)
    if handler := _HANDLERS.get(type(event)):
        handler(thread, event)
    elif writer := _WRITING_HANDLERS.get(type(event)):
        writer(thread, event, applied)
    elif isinstance(event, ev.GraphAdopted):
        adopt(thread, topologies(event.digest), event.renames)
        thread.graph, thread.is_workflow = event.digest, thread.top.topology.is_workflow


def writes_due(thread: Thread, event: ev.Routed | ev.Updated) -> list[ev.Write]:
    """The writes that `event` applies in its scope, in order, if it is the next to be folded."""
    if type(event) is not ev.StepCommitted:
        return thread.staged
    frame = thread.frames[event.scope]
    writes: list[ev.Write] = []
    for node in frame.ready:
        writes += frame.tasks[node].writes
    for send in range(len(frame.send_tasks)):
        writes += frame.send_tasks[send].writes
    return writes


def preview_writes(thread: Thread, event: ev.Routed | ev.Updated) -> list[AppliedWrite]:
    """What folding `event` next would report of its own scope. `thread` stays as it is."""
    frame, applied = replace(thread.frames[event.scope]), list[AppliedWrite]()
    authors = _authors(frame) if type(event) is ev.StepCommitted else None
    _write(frame, event.scope, writes_due(thread, event), event.changes, applied, authors)
    return applied


def settled_status(thread: Thread) -> Status | None:
    """How a run stands without its runner, if this position is between two steps."""
    frame = thread.top
    if frame.pause:
        return Status.INTERRUPTED
    if frame.ending and not frame.pause_after:
        return frame.ending.status
    return None if frame.tasks else Status.SAFE_POINT


def _submitted(thread: Thread, event: ev.Submitted) -> None:
    thread.status, thread.released = Status.SUBMITTED, None
    thread.next_run = thread.position
    _remember_key(thread, event)
    thread.code, thread.needs_context = event.code or thread.code, False
    thread.priority = event.priority
    thread.cut = thread.shelved = False


def _resumed(thread: Thread, _event: ev.Resumed) -> None:
    thread.status, thread.owner, thread.released = Status.SUBMITTED, None, None
    thread.cut = thread.shelved = thread.is_cancelling = False
    thread.crashes = 0
    if not thread.is_between_turns:
        thread.run = thread.position
    for frame in thread.frames.values():
        frame.pause = None


def _claimed(thread: Thread, event: ev.Claimed) -> None:
    thread.crashes = thread.crashes + 1 if thread.status is Status.RUNNING else 0
    thread.status, thread.owner = Status.RUNNING, event.owner
    thread.released, thread.by_worker = None, event.worker
    thread.cut = thread.shelved = False
    thread.is_cancelling &= event.worker
    thread.seed = thread.seed or event.owner
    thread.code = event.code or thread.code
    thread.needs_context = event.context or (thread.needs_context and event.call != "run")
    if event.call == "run":
        thread.priority = 0
    if event.experiment and thread.policy is None:
        thread.policy = ev.EffectPolicy(experiment=True)
    if event.call == "resume" and not event.worker:  # A breakpoint waits for a person.
        for frame in thread.frames.values():
            frame.pause = None


def _released(thread: Thread, event: ev.Released) -> None:
    thread.status, thread.owner, thread.released = event.status, None, event
    thread.is_cancelling = False
    _await_next_turn(thread)


def _await_next_turn(thread: Thread) -> None:
    if thread.queue and thread.status in FINISHED:
        thread.status, thread.is_between_turns = Status.SUBMITTED, True
        thread.needs_context = thread.cut = thread.shelved = False
        thread.priority = next(iter(thread.queue.values())).priority


def _drop_queued(thread: Thread, run: int) -> None:
    """Between turns, the status was that of the first in the queue."""
    is_next = thread.is_between_turns and run == next(iter(thread.queue))
    del thread.queue[run]
    if is_next and (ending := thread.top.ending):
        thread.status, thread.is_between_turns, thread.released = ending.status, False, None
        _await_next_turn(thread)


def _mailed(thread: Thread, event: ev.Mailed) -> None:
    thread.mail.setdefault(event.topic, {})[thread.position] = event.value
    _remember_key(thread, event)


def _enqueued(thread: Thread, event: ev.Enqueued) -> None:
    thread.queue[thread.position] = event
    _remember_key(thread, event)
    _await_next_turn(thread)


def _remember_key(thread: Thread, event: ev.Mailed | ev.Enqueued | ev.Submitted) -> None:
    if event.key is not None:
        thread.keys[stored_key(event)] = thread.position
        if len(thread.keys) > KEYS_MAX:
            del thread.keys[next(iter(thread.keys))]


def _dequeued(thread: Thread, event: ev.Dequeued) -> None:
    del thread.queue[event.run]
    if not event.steers:
        thread.next_run, thread.is_between_turns = event.run, False


def _cancel_requested(thread: Thread, event: ev.CancelRequested) -> None:
    if event.run in thread.queue:
        _drop_queued(thread, event.run)
    else:
        thread.is_cancelling |= thread.can_cancel(event.run)


def _forked(thread: Thread, event: ev.Forked) -> None:
    thread.seed, thread.staged, thread.shelved = event.seed, [], True
    thread.last_answer, thread.is_cancelling, thread.next_run = None, False, 0
    for run in reversed(list(thread.queue)):  # Those are its source's runs.
        _drop_queued(thread, run)
    _leave_folder(thread)
    if thread.status in (Status.RUNNING, Status.SUBMITTED):
        inside_a_step = Status.SAFE_POINT if thread.is_workflow else Status.CRASHED
        thread.status = settled_status(thread) or inside_a_step
        thread.owner, thread.cut = None, True
    thread.policy = event.effects or ev.EffectPolicy()
    later = max(thread.policy.later_steps, thread.status not in FINISHED)
    thread.source_steps = max(thread.source_steps, thread.step + later)
    for _, task in thread.tasks():
        for effect in task.effects.values():
            effect.allowed = False


def _reseeded(thread: Thread, event: ev.Reseeded) -> None:
    thread.seed = sha256(f"{thread.seed} {event.salt}".encode()).hexdigest()[:32]
    thread.salt = event.salt
    _leave_folder(thread)


def _metadata_set(thread: Thread, event: ev.MetadataSet) -> None:
    merged = (thread.metadata or {}) | event.values
    thread.metadata = {key: value for key, value in merged.items() if value is not None}


def _leave_folder(thread: Thread) -> None:
    """A fork or a copy keeps the files, and has no claim on the folder."""
    if thread.workspace:
        thread.workspace, thread.rewind_from = replace(thread.workspace, seal=""), 0


def _workspace_bound(thread: Thread, event: ev.WorkspaceBound) -> None:
    thread.workspace = event


def _rewound(thread: Thread, _event: ev.Rewound) -> None:
    thread.rewind_from = thread.position


def _files_restored(thread: Thread, _event: ev.FilesRestored) -> None:
    thread.rewind_from = 0


def _updated(thread: Thread, event: ev.Updated, applied: _Report) -> None:
    frame = thread.top
    writes, thread.staged = thread.staged, []
    _write(frame, ev.TOP, writes, event.changes, applied)
    if event.takes_over:
        _drop_pause_writes(thread, {write.channel for write in writes})
    if new := event.rerouting:
        frame.ready, frame.signals = new.next, new.signals
        frame.reached_end, frame.ending = new.reached_end, new.ending
    for each in event.inward:
        inner = thread.frames[each.scope]
        if each.reduces:
            passed = [ev.Write(each.channel, w.value) for w in writes if w.channel == each.source]
        else:
            passed = [ev.Write(each.channel, frame.channels.cells[each.source].value, replace=True)]
            inner.exports = [write for write in inner.exports if write.channel != each.channel]
        _write(inner, each.scope, passed, (), applied)


def _drop_pause_writes(thread: Thread, channels: Collection[str]) -> None:
    thread.top.shown = [each for each in thread.top.shown if each.write.channel not in channels]
    for _, task in thread.tasks():
        for asked in task.questions.values() if task.result is None else ():
            asked.writes = [
                w for w in asked.writes if not (w.outer and w.outer.channel in channels)
            ]


def _abandoned(thread: Thread, _event: ev.Abandoned) -> None:
    if thread.is_between_turns:
        del thread.queue[next(iter(thread.queue))]
    for _, task in thread.tasks():
        for wait in task.questions.values():
            if wait.unseen_message and wait.topic is not None:  # It is unread again.
                unread = thread.mail.get(wait.topic, {}) | {wait.unseen_message: wait.answer}
                thread.mail[wait.topic] = dict(sorted(unread.items()))
    _advance(thread, thread.top, ev.Routed(ending=ev.Ending(Status.ABANDONED)))
    thread.status, thread.owner, thread.released = Status.ABANDONED, None, None
    thread.cut = thread.is_between_turns = thread.is_cancelling = False
    _await_next_turn(thread)


def _turn_started(thread: Thread, event: ev.TurnStarted, applied: _Report) -> None:
    frame = thread.frames[event.scope]
    writes, thread.staged = thread.staged, []
    _write(frame, event.scope, writes, event.changes, applied)
    _advance(thread, frame, event)
    frame.turn_step = frame.step
    if event.scope == ev.TOP:
        thread.input, thread.usage, thread.last_answer = writes, Usage(), None
        thread.run, thread.next_run = thread.next_run or thread.position, 0
        thread.spenders, thread.skipped = {}, []
        thread.steps_begun += 1


def _step_committed(thread: Thread, event: ev.StepCommitted, applied: _Report) -> None:
    frame, writes = thread.frames[event.scope], writes_due(thread, event)
    authors = None if applied is None else _authors(frame)
    _write(frame, event.scope, writes, event.changes, applied, authors)
    if event.scope != ev.TOP:
        frame.exports += writes
    else:
        thread.steps_begun += 1
    nodes, ran = frame.topology.nodes, frame.ready
    _advance(thread, frame, event)
    frame.step = event.step
    for node in ran:
        if nodes[node].interrupt_after:
            frame.pause_after = node
            break


def _authors(frame: Frame) -> list[ev.TaskKey]:
    """The task of each write of the step in flight."""
    return [key for key, task in frame.in_order() for _ in task.writes]


def _write(
    frame: Frame,
    scope: int,
    writes: list[ev.Write],
    changes: Iterable[ev.Change],
    applied: _Report,
    authors: list[ev.TaskKey] | None = None,
) -> None:
    """Every write goes through here. `authors` has the task of each one, if tasks made them."""
    channels, specs, outcomes = frame.channels.copy(), frame.topology.channels, iter(changes)
    cells = channels.cells
    for write in writes:
        reducer, old = specs[write.channel].reducer, cells[write.channel]
        channels.write(write, reducer, next(outcomes) if needs_change(write, reducer) else None)
        if applied is not None:
            author = authors[channels.counter - frame.channels.counter - 1] if authors else None
            applied.append(AppliedWrite(write, scope, author, old, cells[write.channel]))
    frame.channels = channels


def _advance(thread: Thread, frame: Frame, event: ev.Routed) -> None:
    if len(thread.frames) > 1:
        _close_scopes(thread, [*frame.tasks.values(), *frame.send_tasks.values()])
    if frame.send_tasks:
        frame.index = None
    frame.tasks, frame.send_tasks, frame.passed, frame.shown = {}, {}, [], []
    frame.ready, frame.signals, frame.ending = event.next, event.signals, event.ending
    frame.reached_end, frame.pause_after, frame.pause = event.reached_end, None, None


def _close_scopes(thread: Thread, tasks: Iterable[Task]) -> None:
    for task in tasks:
        if task.inner is not None:
            inner, task.inner = thread.frames.pop(task.inner), None
            _close_scopes(thread, [*inner.tasks.values(), *inner.send_tasks.values()])


def _breakpoint_hit(thread: Thread, event: ev.BreakpointHit) -> None:
    frame = thread.frames[event.scope]
    frame.pause = Pause(event.when, event.node, thread.position)
    if event.when == "after":
        frame.pause_after = None
    else:
        frame.passed.append(event.node)


def _channel_written(thread: Thread, event: ev.ChannelWritten) -> None:
    write = ev.Write(event.channel, event.value, event.replace)
    (thread.staged if event.node is None else _task(thread, event).writes).append(write)


def _channel_shared(thread: Thread, event: ev.ChannelShared) -> None:
    source = thread.frames[event.source_scope].channels.cells[event.source]
    thread.staged.append(ev.Write(event.channel, source.value, event.replace))


def _task(thread: Thread, event: ev.TaskEvent | ev.ChannelWritten) -> Task:
    """The event's task, to be changed."""
    frame = thread.frames[event.scope]
    if event.send is None:
        return frame.tasks[event.node or ""]
    task = frame.send_tasks[event.send]
    if frame.index:
        frame.index.stale.add(event.send)
    return task


def _task_started(thread: Thread, event: ev.TaskStarted) -> None:
    frame = thread.frames[event.scope]
    if task := frame.task(event.node, event.send):
        task.writes = []  # A fork may have cut in between these and their completion.
        for wait in task.questions.values() if task.has_new_answer else ():
            wait.unseen_message = 0
        task.has_new_answer, task.failure = False, None
    elif event.send is None:
        frame.tasks[event.node] = Task(thread.position)
    else:
        frame.send_tasks[event.send] = Task(thread.position)
    if event.send is not None and frame.index:
        frame.index.stale.add(event.send)


def _task_completed(thread: Thread, event: ev.TaskCompleted) -> None:
    task = _task(thread, event)
    task.result, thread.crashes = event, 0
    if event.instead:
        assert task.failure is not None
        origin, step = thread.frames[event.scope].origin_of(event.node, event.send), thread.step + 1
        thread.skipped.append(
            SkippedTask(task.position, step, origin, task.failure, event.instead, task.writes)
        )
        task.questions = {}
        _close_scopes(thread, [task])


def _task_failed(thread: Thread, event: ev.TaskFailed) -> None:
    task = _task(thread, event)
    task.refused = [write.channel for write in task.writes] if task.result else []
    if task.result and task.result.instead:
        thread.skipped = [each for each in thread.skipped if each.position != task.position]
    task.writes, task.result, task.failure = [], None, event.error
    _attempt_failed(thread, event)


def _attempt_failed(thread: Thread, event: ev.TaskFailed | ev.TaskRetried) -> None:
    """Format 1 does not say which failures were caught, so all of its effects' run again."""
    for slot, effect in _task(thread, event).effects.items():
        if effect.failure and (slot in event.uncaught or not effect.failure.classes):
            effect.failure = None
        elif slot in event.uncaught:  # A read of memory, which a write found to be stale.
            effect.completed = None


def _subgraph_entered(thread: Thread, event: ev.SubgraphEntered) -> None:
    task = _task(thread, event)
    topology = thread.frames[event.scope].topology.nodes[event.node].subgraph
    if topology is None:
        raise LookupError(f"{event.node!r} is no subgraph")
    _close_scopes(thread, [task])
    task.inner = thread.position
    origin = thread.frames[event.scope].origin_of(event.node, event.send)
    thread.frames[task.inner] = Frame(topology, Channels.initial(topology.channels), origin=origin)


def _asked(thread: Thread, event: ev.Asked) -> None:
    task = _task(thread, event)
    if old := task.questions.get(event.slot):  # Later answers followed from the old question.
        later = (q for q in task.questions.values() if q.position >= old.position)
        dropped = {q.position for q in later if not q.has_message}
        task.questions = {s: q for s, q in task.questions.items() if q.position not in dropped}
        thread.top.shown = [each for each in thread.top.shown if each.asked not in dropped]
    elif not (event.child or event.slot in task.effects):
        thread.steps_begun += 1
    writes = [replace(w, outer=w.write) if event.scope == ev.TOP else w for w in event.writes]
    thread.top.shown += (ShownWrite(thread.position, w.outer, w.outcome) for w in writes if w.outer)
    task.questions[event.slot] = Question(
        thread.position,
        event.question,
        event.expects,
        event.refusal,
        event.child,
        event.deadline_us,
        event.timeout_us,
        writes=writes,
    )


def _postponed(thread: Thread, event: ev.Postponed) -> None:
    _task(thread, event).questions[event.slot].deadline_us = event.deadline_us


def _slept(thread: Thread, event: ev.Slept) -> None:
    sleep = Question(thread.position, None, None, child=event.child, deadline_us=event.deadline_us)
    _task(thread, event).questions[event.slot], sleep.topic = sleep, event.topic
    thread.steps_begun += event.child is None


def _received(thread: Thread, event: ev.Received) -> None:
    task = _task(thread, event)
    if (wait := task.questions.get(event.slot)) is None:
        wait = task.questions[event.slot] = Question(thread.position, None, None, topic=event.topic)
        thread.steps_begun += 1
    elif event.message is not None:
        task.has_new_answer, wait.unseen_message, thread.shelved = True, event.message, False
    wait.answered, wait.timed_out = True, event.message is None
    if event.message is not None:
        wait.answer = thread.mail[event.topic].pop(event.message)
        if not thread.mail[event.topic]:
            del thread.mail[event.topic]
    if thread.status not in BROKEN:
        thread.released = None


def _woke(thread: Thread, event: ev.Woke) -> None:
    question = _task(thread, event).questions[event.slot]
    question.answered = question.timed_out = True
    thread.released = None


def _reworded(thread: Thread, event: ev.Reworded) -> None:
    question = _task(thread, event).questions[event.slot]
    question.value, question.unbound = event.question, False


def _answered(thread: Thread, event: ev.Answered) -> None:
    task = _task(thread, event)
    question = task.questions[event.slot]
    question.answered, question.answer, question.unbound = True, event.answer, event.unbound
    task.has_new_answer, thread.last_answer, thread.shelved = True, event, False
    thread.answered_at, thread.released = thread.position, None


def _effect_started(thread: Thread, event: ev.EffectStarted) -> None:
    task, slot = _task(thread, event), effect_slot(event.key, event.occurrence)
    earlier = task.effects.get(slot)
    if earlier is None:
        thread.crashes = 0
        thread.steps_begun += slot not in task.questions  # A held one was counted as it asked.
    stored = thread.last_arguments.restore(event.key, event.lane, event.op, event.arguments)
    arguments = resolve(stored, thread.frames[event.scope].channels)
    kind = event.kind or format_1_kind(event.key, arguments)
    task.effects[slot] = effect = Effect(event.key, kind, arguments, (earlier or thread).seed)
    effect.after, effect.last_began = event.after, thread.position
    effect.repeatable = event.repeatable
    if earlier:
        effect.outcome, effect.began, effect.ended = earlier.outcome, earlier.began, earlier.ended
    if question := task.questions.pop(slot, None):
        effect.allowed = question.answer == RETRY
    elif earlier and earlier.allowed:
        effect.allowed = equivalent(earlier.arguments, arguments)


def _effect_ended(thread: Thread, event: ev.EffectCompleted | ev.EffectFailed) -> None:
    task, slot = _task(thread, event), effect_slot(event.key, event.occurrence)
    effect = task.effects[slot]
    effect.in_flight = False
    task.questions.pop(slot, None)
    if isinstance(event, ev.EffectCompleted):
        effect.completed = event
        _note_outcome(thread, task, effect, event)
        if event.usage is not None:
            _count_tokens(thread, event, event.usage)
        if (policy := thread.policy) and policy.stubs:  # A stub for one call is used up.
            call = task.position, event.key, event.occurrence
            left = [s for s in policy.stubs if (s.task, s.key, s.occurrence) != call]
            thread.policy = replace(policy, stubs=left)
    elif not event.void and event.error != PAUSED:
        effect.failure, effect.failed_at = event.error, thread.position
        _note_outcome(thread, task, effect, event)


def _note_outcome(
    thread: Thread, task: Task, effect: Effect, outcome: ev.EffectCompleted | ev.EffectFailed
) -> None:
    """An effect that now ends differently outdates the questions that were asked after it."""
    earlier, effect.outcome = effect.outcome, outcome
    if earlier is not None:
        if equivalent(_gist(effect.kind, earlier), _gist(effect.kind, outcome)):
            return
        for slot, asked in task.questions.items():
            if slot.startswith(QUESTION) and not asked.child and asked.position > effect.ended:
                asked.outdated_by = effect.key
    effect.began, effect.ended = effect.last_began, thread.position


def _gist(kind: ev.EffectKind, outcome: ev.EffectCompleted | ev.EffectFailed) -> Wire:
    """What a person could have been shown of an outcome."""
    if isinstance(outcome, ev.EffectFailed):
        return {"raised": str(outcome.error)}
    return [_without_accounts(outcome.result) if kind in ("model", "agent") else outcome.result]


def _without_accounts(result: Wire) -> Wire:
    """A reply or an agent's outcome, without its tokens, its server and the name of its thread."""
    match result:
        case list():
            return [_without_accounts(each) for each in result]
        case {"$": _, "v": named}:
            return _without_accounts(named)
        case dict():
            accounts = "usage", "server", "child"
            return {name: part for name, part in result.items() if name not in accounts}
    return result


def _upgraded(thread: Thread, event: ev.Upgraded) -> None:
    task = _task(thread, event)
    if event.answer:
        asked = task.questions[event.slot]
        asked.answer, asked.expects, asked.is_upgraded = event.value, event.returns, True
    elif (effect := task.effects[event.slot]).completed:
        effect.completed = replace(effect.completed, result=event.value, returns=event.returns)


def _effects_discarded(thread: Thread, event: ev.EffectsDiscarded) -> None:
    for effect in _task(thread, event).effects.values():
        if effect.key in event.keys:
            effect.completed = None
            if event.failures:
                effect.failure = None


def _drew(thread: Thread, event: ev.Drew) -> None:
    _task(thread, event).draws[event.slot] = event.text


def _extension(thread: Thread, event: ev.Extension) -> None:
    if event.namespace == NOTE:
        match event.data:
            case [str(key), str(text)]:
                thread.notes[key] = text


def _spent(thread: Thread, event: ev.Spent) -> None:
    _count_tokens(thread, event, event.usage)
    thread.spenders[event.key] = None


def _count_tokens(thread: Thread, event: ev.Event, usage: Usage) -> None:
    thread.usage += usage
    add_spending(thread.spending, spending_of(event))


def _child_started(thread: Thread, event: ev.ChildStarted) -> None:
    task = _task(thread, event)
    task.children[event.slot] = LoggedChild(thread.position, event, event.reached)
    _drop_relayed(task, event.slot, ())


def _child_advanced(thread: Thread, event: ev.ChildAdvanced) -> None:
    _task(thread, event).children[event.slot].reached = event.reached
    if event.progressed:
        thread.crashes = 0
    if event.usage is not None:
        _count_tokens(thread, event, event.usage)


def _child_stopped(thread: Thread, event: ev.ChildStopped) -> None:
    task = _task(thread, event)  # A child that broke off may have yet to be handed its mail.
    mail = [s for s, q in task.questions.items() if q.has_message and event.status in BROKEN]
    _drop_relayed(task, event.slot, [*event.open, *mail])
    if event.skipped:  # Each attempt of the task reports them again.
        child, above = (task.position, event.slot), thread.frames[event.scope].origin.path
        thread.skipped = [each for each in thread.skipped if (each.position, each.child) != child]
        for each in event.skipped:
            origin = TaskOrigin([*above, event.node, *each.path], each.send, each.input)
            outcome = each.error, each.instead, each.writes
            thread.skipped.append(
                SkippedTask(task.position, thread.step + 1, origin, *outcome, event.slot)
            )


def _drop_relayed(task: Task, child: str, kept: Collection[str]) -> None:
    task.questions = {s: q for s, q in task.questions.items() if q.child != child or s in kept}


_WRITING_HANDLERS: dict[type[ev.Event], Callable[..., None]] = {
    ev.Updated: _updated,
    ev.TurnStarted: _turn_started,
    ev.StepCommitted: _step_committed,
}

_HANDLERS: dict[type[ev.Event], Callable[..., None]] = {
    ev.Submitted: _submitted,
    ev.Resumed: _resumed,
    ev.Claimed: _claimed,
    ev.Released: _released,
    ev.Forked: _forked,
    ev.Reseeded: _reseeded,
    ev.MetadataSet: _metadata_set,
    ev.Abandoned: _abandoned,
    ev.Mailed: _mailed,
    ev.Enqueued: _enqueued,
    ev.Dequeued: _dequeued,
    ev.CancelRequested: _cancel_requested,
    ev.BreakpointHit: _breakpoint_hit,
    ev.ChannelWritten: _channel_written,
    ev.ChannelShared: _channel_shared,
    ev.TaskStarted: _task_started,
    ev.TaskCompleted: _task_completed,
    ev.TaskFailed: _task_failed,
    ev.TaskRetried: _attempt_failed,
    ev.SubgraphEntered: _subgraph_entered,
    ev.Asked: _asked,
    ev.Postponed: _postponed,
    ev.Slept: _slept,
    ev.Woke: _woke,
    ev.Received: _received,
    ev.Reworded: _reworded,
    ev.Answered: _answered,
    ev.EffectStarted: _effect_started,
    ev.EffectCompleted: _effect_ended,
    ev.EffectFailed: _effect_ended,
    ev.Upgraded: _upgraded,
    ev.EffectsDiscarded: _effects_discarded,
    ev.Drew: _drew,
    ev.Spent: _spent,
    ev.Extension: _extension,
    ev.ChildStarted: _child_started,
    ev.ChildAdvanced: _child_advanced,
    ev.ChildStopped: _child_stopped,
    ev.WorkspaceBound: _workspace_bound,
    ev.Rewound: _rewound,
    ev.FilesRestored: _files_restored,
}
