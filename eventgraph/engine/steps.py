"""The steps of one graph during one call: the thread's own graph, or a subgraph.

A step runs in two waves: the ready nodes, then the Sends that they returned. Each task saves its
result as it ends. Once all have, their writes are tried on a `Draft` in task order, the conditions
choose on that, and one `StepCommitted` event applies it all. `core.rules` decides what runs next,
and this module calls the user's code for it.

A step that was paused goes on where it stood. Its Sends that are still parked are left as they are,
so that each of a thousand answers costs the work of one task.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, NamedTuple

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Mismatch, identical, to_json
from eventgraph.core.errors import EventgraphError, InvalidValue, NoRoute, suggest
from eventgraph.core.events import (
    TOP,
    ChannelShared,
    ChannelWritten,
    Event,
    TurnStarted,
    Updated,
    Write,
)
from eventgraph.core.rules import (
    Breakpoint,
    Reroute,
    contested_writes,
    gate,
    route_input,
    route_step,
    send_gate,
    steps_allowed,
)
from eventgraph.core.status import BROKEN, FINISHED, Status
from eventgraph.core.topology import CUSTOM, END
from eventgraph.engine.attempts import RunningCall
from eventgraph.engine.batches import BatchMember, Wave
from eventgraph.engine.outcomes import (
    ASKED,
    ASLEEP,
    STOPPED,
    Done,
    Errored,
    Halted,
    Outcome,
    cause_of,
    fault_of,
    raised,
)
from eventgraph.engine.results import (
    StepCompleted,
    StreamEvent,
    SubgraphEvent,
    last_event,
    result_at,
)
from eventgraph.engine.scheduler import All, DurableWait, Fiber, Sleep
from eventgraph.engine.tasks import TaskRunner
from eventgraph.engine.values import (
    Draft,
    LazyState,
    StateReader,
    check_sends,
    goto_targets,
    node_writes,
    private_copy,
    written_value,
)
from eventgraph.graph.builder import Replace, Send
from eventgraph.graph.program import Program, Subgraph
from eventgraph.log.clock import next_look, now_us


class _WriteConflict(NamedTuple):
    """Parallel tasks that wrote different values to a channel with no reducer."""

    writers: list[TaskRunner]
    error: InvalidValue


class GraphRun:
    """Runs the graph whose frame is `scope`. `deadline` is when a subgraph's node times out.

    `members` are the Sends that it runs inside.
    """

    def __init__(
        self,
        run: RunningCall,
        reader: StateReader,
        scope: int,
        emit: Callable[[StreamEvent], None],
        deadline: float = inf,
        hosts: tuple[str, ...] = (),
        members: tuple[BatchMember, ...] = (),
    ) -> None:
        self.run, self.reader, self.program = run, reader, reader.program
        self.scope, self.frame = scope, run.journal.thread.frames[scope]
        self.emit, self.deadline, self.members = emit, deadline, members
        self.hosts = hosts
        """The nodes whose subgraphs it is inside."""
        self.trace: list[str] = []
        """The tasks of the steps that it has committed."""
        self.steps_left = 0

    def steps(self, limit: int | None) -> Fiber[Errored | Halted]:
        """Run steps until the graph ends, pauses or fails."""
        control = self.run.options.control if self.scope == ev.TOP else None
        self.steps_left = (
            steps_allowed(self.frame, self.program.max_steps) if limit is None else limit
        )
        while True:
            safe_point = self.run.wants_safe_point(self.scope)
            stop = gate(self.frame, steps_left=self.steps_left, safe_point=safe_point)
            if isinstance(stop, Breakpoint):
                self.run.journal.record(ev.BreakpointHit(*stop, self.scope))
            elif stop:
                return Halted(stop)
            elif self.run.is_stopping:
                return STOPPED
            elif trouble := (yield from self._step()):
                return trouble
            else:
                self.steps_left -= 1
                if control and self.run.streaming:
                    yield Sleep(0)  # Let the consumer see this step, and stop the run on it.

    def last_event(self, status: Status) -> StreamEvent:
        result = result_at(self.run.journal, self.reader, status, self.trace, self.scope)
        return last_event(result, LazyState(self.reader, self.frame.channels))

    def _step(self) -> Fiber[Errored | Halted | None]:
        frame = self.frame
        if self.run.journal.thread.queue and not frame.tasks:
            self.run.steer(self.scope, self.reader)
        draft = Draft(self.reader, frame.channels)
        tasks = [TaskRunner(self, node, None, frame.channels) for node in frame.ready]
        try:
            if trouble := (yield from self._wave(tasks, draft)):
                return trouble
            if frame.send_tasks and (parked := self._still_parked()):
                if trouble := (yield from self._beside_parked(parked, tasks, draft.channels)):
                    return trouble
                tasks += (sent := self._send_tasks(tasks, draft.channels))
                for task in sent:
                    task.announce()
                self._accept(sent, draft)
            elif sent := self._send_tasks(tasks, draft.channels):
                if stop := send_gate(frame):
                    self.run.journal.record(ev.BreakpointHit(*stop, self.scope))
                    return Halted(Status.INTERRUPTED)
                if trouble := (yield from self._wave(sent, draft)):
                    return trouble
                tasks += sent
            self._commit(tasks, draft)
        except EventgraphError as error:
            return Errored(cause_of(error), error)
        return None

    def _wave(self, tasks: Sequence[TaskRunner], draft: Draft) -> Fiber[Errored | Halted | None]:
        """Run each task to its own end. If all succeed, write their results to `draft`."""
        if len(tasks) > 1 and self._has_ended(tasks) and (conflict := self._conflict(tasks)):
            # The step failed on this conflict before. Run the writers again: they may be mended.
            for task in conflict.writers:
                self._drop_result(task, conflict.error)
        if len(tasks) == 1 and tasks[0].send is None:
            tasks[0].announce()
            outcomes = [(yield from tasks[0].fiber(None))]
        else:
            wave = Wave(self.deadline, [task.node for task in tasks if task.send is not None])
            outcomes = yield All(self._fibers(tasks, wave))
            outcomes = wave.reported(outcomes)
        if self.run.is_stopping or any(outcomes):
            return self._trouble(outcomes)
        self._accept(tasks, draft)
        return None

    def _fibers(self, tasks: Sequence[TaskRunner], wave: Wave) -> list[Fiber[Any]]:
        for task in tasks:
            task.member = None if task.send is None else wave.join(task.send)
            task.announce()
        # Those that failed before come last, or a stretch of bad input would stop every recovery.
        in_turn = sorted(tasks, key=lambda task: task.folded.failure is not None)
        return [task.fiber(wave) for task in in_turn]

    def _trouble(self, outcomes: Sequence[Errored | Halted | None]) -> Errored | Halted | None:
        """A failure counts before a question, that before another pause, and a sleep last."""
        troubles = [STOPPED] if self.run.is_stopping else filter(None, outcomes)
        return min(
            troubles,
            key=lambda t: (not isinstance(t, Errored), t != ASKED, t == ASLEEP),
            default=None,
        )

    def _still_parked(self) -> set[int]:
        """The Sends that this call has nothing to do for, unless an answer or a deadline comes."""
        run, sends, now = self.run, self.run.journal.thread.sends(self.scope), now_us()
        is_unseen = sends.last_question and run.is_unseen(sends.last_question)
        if is_unseen or run.journal.status in BROKEN or run.options.choices or self.deadline < inf:
            return set()  # Each has a time-out to put off, or a choice or a time limit to follow.
        parked = sends.parked - {send for send, at in sends.deadlines.items() if at <= now}
        if run.streaming:  # A stream shows where each subgraph stands.
            return {send for send in parked if self.frame.send_tasks[send].inner is None}
        return parked

    def _beside_parked(
        self, parked: set[int], senders: Sequence[TaskRunner], channels: Channels
    ) -> Fiber[Errored | Halted | None]:
        """Run the other Sends, while one fiber waits for all that are `parked`."""
        run, sends = self.run, self.run.journal.thread.sends(self.scope)
        wave, asks = Wave(self.deadline, sends.nodes), not parked.isdisjoint(sends.asking)
        one_per_node = {sends.nodes[send]: send for send in parked}
        members = [wave.join(send) for send in one_per_node.values()]
        deadline = min((at for send, at in sends.deadlines.items() if send in parked), default=inf)
        run.is_held_up |= asks

        def wait() -> Fiber[list[Errored | Halted | None]]:
            if (yield DurableWait(next_look((deadline - now_us()) / 1e6), for_answer=asks)):
                run.is_held_up = True
                for batch, number in members:
                    batch.end(number, succeeded=False)
                return [ASKED if asks else ASLEEP]
            try:
                woken = self._send_tasks(senders, channels, parked)
            except EventgraphError as error:
                return [Errored(cause_of(error), error)]
            return list((yield All(self._fibers(woken, wave))))

        others = set(range(len(sends.nodes))) - parked - (set() if run.streaming else sends.done)
        fibers = self._fibers(self._send_tasks(senders, channels, others), wave)
        *outcomes, waited = yield All([*fibers, wait()])
        return self._trouble(wave.reported([*outcomes, *waited]))

    def _accept(self, tasks: Sequence[TaskRunner], draft: Draft) -> None:
        """Write the results of a wave to `draft`."""
        if len(tasks) > 1 and (conflict := self._conflict(tasks)):
            raise conflict.error
        if tasks[0].send is None and tasks[0].received is not self.frame.channels:
            draft.channels = self.frame.channels.copy()  # It was steered while its subgraph ran.
        for task in tasks:
            try:
                draft.write(task.folded.writes, task.node)
            except EventgraphError as error:
                self._drop_result(task, error)
                raise

    def _has_ended(self, tasks: Sequence[TaskRunner]) -> bool:
        folded = (self.frame.task(task.node, task.send) for task in tasks)
        return all(task and task.result for task in folded)

    def _conflict(self, tasks: Sequence[TaskRunner]) -> _WriteConflict | None:
        """The conflict by which a wave that has ended would lose a write, if there is one."""
        if tasks[0].send is None and self.frame.send_tasks:
            return None  # The first wave was accepted, and Sends have begun on its writes.
        plans = self.program.channels
        folded = [each for task in tasks if (each := self.frame.task(task.node, task.send))]
        found = contested_writes(folded, lambda name: not plans[name].has_declared_reducer)
        if found is None:
            return None
        channel, writers = found[0], [tasks[index] for index in found[1]]
        names = [ev.task_name(w.node, w.send) for w in writers]
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        error = InvalidValue(
            f"The parallel tasks {', '.join(map(repr, names[:5]))}{more} wrote different values to "
            f"channel {channel!r}, which has no reducer, so all but one would be lost. Give it "
            "one, as in Annotated[list[T], append], or have them write separate channels. To "
            "keep only the last in task order, declare Annotated[T, overwrite].",
            node=writers[-1].node,
            channel=channel,
        )
        return _WriteConflict(writers, error)

    def _send_tasks(
        self, senders: Sequence[TaskRunner], channels: Channels, only: Container[int] | None = None
    ) -> list[TaskRunner]:
        tasks, first = [], 0
        for sender in senders:
            if not (sends := _result(sender).sends):
                continue
            try:
                check_sends(self.program, sender.node, first + len(sends))
                for index, send in enumerate(sends, first):
                    if only is None or index in only:
                        received = private_copy(self.reader, channels, send.input, sender.node)
                        tasks.append(TaskRunner(self, send.node, index, received))
            except EventgraphError as error:
                self._drop_result(sender, error)
                raise
            first += len(sends)
        return tasks

    def _drop_result(self, task: TaskRunner, error: EventgraphError) -> None:
        """Drop a result that a reducer or a limit refused, so that a mended node runs again."""
        if task.send is None and self.frame.send_tasks:
            return  # The first wave was accepted, and Sends have begun on its writes.
        fault = fault_of(cause_of(error))
        self.run.journal.record(ev.TaskFailed(*task.address, error=fault))

    def _commit(self, tasks: Sequence[TaskRunner], draft: Draft) -> None:
        frame = self.frame
        condition = partial(choose_targets, self.reader, draft.channels)
        results, trace = [], []
        for task in tasks:
            results.append(_result(task))
            trace.append(task.node if task.send is None else f"{task.node}[send]")
        routing = route_step(frame, results, condition)
        self.run.journal.record(
            ev.StepCommitted(
                frame.step + 1, trace, scope=self.scope, changes=draft.changes, **routing
            )
        )
        self.trace += trace
        if self.run.streaming:
            state = LazyState(self.reader, frame.channels)
            self.emit(StepCompleted(frame.step, [task.node for task in tasks], state=state))

    def descend(self, host: TaskRunner, subgraph: Subgraph, deadline: float) -> Fiber[Outcome]:
        """Run the subgraph of `host`, from its start or from where it had got to."""
        reader = StateReader(subgraph.program)
        try:
            scope = self._enter(host, subgraph, reader)
            emit, hosts = partial(host.emit, SubgraphEvent), (*self.hosts, host.node)
            inner = GraphRun(self.run, reader, scope, emit, deadline, hosts, host.members)
            outcome = yield from inner.steps(subgraph.max_steps)
            if isinstance(outcome, Errored) or outcome == STOPPED:
                return outcome
            if self.run.streaming:
                inner.emit(inner.last_event(outcome.status))
            if outcome.status not in FINISHED:
                return outcome
            writes = subgraph_outputs(self.program, host.node, subgraph, inner.frame.exports)
            ending = inner.frame.ending
            goto = goto_targets(self.program, host.node, ending.goto if ending else ())
        except EventgraphError as error:
            error.node = error.node or host.node
            return Errored(cause_of(error), error)
        if outcome.status is Status.COMPLETED:
            return Done(writes, goto or None)
        return Done(writes, ending=ending)

    def _enter(self, host: TaskRunner, subgraph: Subgraph, reader: StateReader) -> int:
        journal, task = self.run.journal, host.folded
        frames = journal.thread.frames
        if task.inner is not None and (frames[task.inner].ready or frames[task.inner].ending):
            return task.inner
        writes = subgraph_inputs(self.reader, host.received, host.node, subgraph)
        journal.record(ev.SubgraphEntered(*host.address))
        scope = journal.thread.position
        for event in input_events(reader, frames[scope].channels, writes, scope):
            journal.record(_by_reference(event, subgraph, self.frame.channels, self.scope))
        return scope


def _result(task: TaskRunner) -> ev.TaskCompleted:
    result = task.folded.result
    assert result is not None
    return result


# Calling a graph's conditions, and turning a run's input into events.


def choose_targets(reader: StateReader, channels: Channels, source: str) -> list[str]:
    """The targets that the condition after `source` chooses."""
    state = reader.state(channels)
    try:
        chosen = reader.program.conditions[source].route(state)
    except Exception as cause:
        raise raised(cause, source, f"The condition after {source!r}").error from cause
    return _targets(reader.program, source, chosen)


def _targets(program: Program, source: str, label: Any) -> list[str]:
    routes = program.conditions[source].routes
    if routes is None:
        if isinstance(label, str) and (label == END or label in program.nodes):
            return [str.__str__(label)]
    else:
        try:
            return routes[label]
        except (KeyError, TypeError):
            pass
    if isinstance(label, set | frozenset):
        label = sorted(label, key=str)
    if isinstance(label, list | tuple):
        return [target for each in label for target in _targets(program, source, each)]
    if isinstance(label, Send):
        hint = "Return Sends from a node, in Command(sends=[...])."
    elif routes is not None and "default" in routes:
        return routes["default"]
    else:
        hint = suggest(label, [*program.nodes, END] if routes is None else map(str, routes))
    raise NoRoute(
        f"The condition after {source!r} gave {label!r}, which has no route. {hint}",
        node=source,
        label=label,
    )


def input_events(
    reader: StateReader, channels: Channels, writes: list[Write], scope: int = TOP
) -> list[Event]:
    draft = _drafted(reader, channels, writes)
    routing = route_input(reader.program.topology, partial(choose_targets, reader, draft.channels))
    return [*_written(writes, scope), TurnStarted(scope=scope, changes=draft.changes, **routing)]


def update_events(
    reader: StateReader, channels: Channels, writes: list[Write], reroute: Reroute | None = None
) -> list[Event]:
    draft = _drafted(reader, channels, writes)
    condition = partial(choose_targets, reader, draft.channels)
    rerouting = reroute(reader.program.topology, condition) if reroute else None
    return [*_written(writes, TOP), Updated(draft.changes, rerouting)]


def _drafted(reader: StateReader, channels: Channels, writes: list[Write]) -> Draft:
    draft = Draft(reader, channels)
    draft.write(writes, None)
    reader.state(draft.channels)  # Raises if a stored value no longer fits its declared type.
    return draft


def _written(writes: list[Write], scope: int) -> list[Event]:
    return [ChannelWritten(w.channel, w.value, w.replace, scope=scope) for w in writes]


# What crosses between a graph and a subgraph. Values are checked again against their new type.


_BYTES_WORTH_SHARING = 256


def subgraph_inputs(
    outer: StateReader, received: Channels, host: str, subgraph: Subgraph
) -> list[Write]:
    writes = []
    for source, target in subgraph.input_map.items():
        value = outer.value(source, received.cells[source])
        if _would_reduce(subgraph.program, target):
            with suppress(InvalidValue):  # What the channel cannot hold is for its reducer.
                writes += node_writes(subgraph.program, host, [(target, Replace(value))])
                continue
        if value is not None or _takes_none(subgraph.program, target):
            writes += node_writes(subgraph.program, host, [(target, value)])
        elif subgraph.program.channels[target].spec.reducer == "overwrite":
            writes.append(Write(target, None))  # Any channel may be None before its first write.
    return writes


def _would_reduce(inner: Program, channel: str) -> bool:
    """Whether a plain write would leave the channel with something else than what is written.

    A topology file's format says that a subgraph's input goes through the reducers all the same.
    """
    spec = inner.channels[channel].spec
    adds_to_something = spec.reducer != "overwrite" and bool(spec.initial)
    return inner.updates_reach_subgraphs and (spec.reducer.startswith(CUSTOM) or adds_to_something)


def check_input(inner: Program, host: str, write: Write) -> None:
    """Raise `InvalidValue` unless the subgraph's channel can hold this stored value as it is."""
    try:
        written_value(inner, write)
    except InvalidValue as error:
        message = f"The update would reach the paused subgraph {host!r}. {error}"
        raise InvalidValue(f"{message} Nothing was stored.", **vars(error)) from None


def _by_reference(event: Event, subgraph: Subgraph, outer: Channels, outer_scope: int) -> Event:
    """An input's event, without a large value that the host's graph holds already.

    Otherwise a growing list, such as a conversation, would be stored again each time
    that the subgraph is entered.
    """
    if type(event) is ChannelWritten and len(to_json(event.value)) >= _BYTES_WORTH_SHARING:
        for source, target in subgraph.input_map.items():
            if target == event.channel and identical(event.value, outer.cells[source].value):
                return ChannelShared(target, event.scope, source, outer_scope, event.replace)
    return event


def _takes_none(program: Program, channel: str) -> bool:
    plan = program.channels[channel]
    try:
        (plan.write_shape if plan.spec.reducer == "append" else plan.shape).encode(None)
    except Mismatch:
        return False
    return True


def subgraph_outputs(
    outer: Program, host: str, subgraph: Subgraph, exports: list[Write]
) -> list[Write]:
    return [
        _output(outer, host, subgraph, write)
        for write in exports
        if write.channel in subgraph.output_map and not (write.replace and write.value is None)
    ]


def _output(outer: Program, host: str, subgraph: Subgraph, write: Write) -> Write:
    target, inner = subgraph.output_map[write.channel], subgraph.program
    try:
        return node_writes(outer, host, [(target, written_value(inner, write))])[0]
    except InvalidValue:
        # Where plain data means the same to the subgraph, as with messages, the host may hold that.
        data = Replace(plain(write.value)) if write.replace else plain(write.value)
        with suppress(InvalidValue):
            node_writes(inner, host, [(write.channel, data)])
            return node_writes(outer, host, [(target, data)])[0]
        raise
