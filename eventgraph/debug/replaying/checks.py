"""Comparing what today's graph does with what a recorded step did.

Each `_check` function compares one thing: a task's attempts, a subgraph's inputs or outputs, a
reducer or a route. It raises `Differs`. A `Checker` goes through a step in task order, calls them
under the offline guard, and gives the first difference its place in the report.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import UNSET, to_builtins
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels, needs_change
from eventgraph.core.codec.wire import REDACTED, Wire, to_json
from eventgraph.core.errors import EventgraphError, GraphChanged, NodeTimeout
from eventgraph.core.events import TaskKey, Write
from eventgraph.core.fold import AppliedWrite, preview_writes
from eventgraph.core.rules import route_input, route_step
from eventgraph.core.state import Frame, Task, Thread
from eventgraph.core.topology import END, START
from eventgraph.debug.replaying.host import NodeCaller, RecordedAttempt, RecordedEffects, shown_at
from eventgraph.debug.replaying.offline import OfflineGuard
from eventgraph.debug.replaying.reports import (
    Differs,
    Failure,
    ReplayPlace,
    ReplayReport,
    by_channel,
    described,
    expect,
    expect_failure,
    failing,
    mismatch,
)
from eventgraph.engine.outcomes import Done, Errored, Outcome, cause_of, fault_of
from eventgraph.engine.skips import result_instead
from eventgraph.engine.steps import choose_targets, subgraph_inputs, subgraph_outputs
from eventgraph.engine.values import StateReader, private_copy
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import Function, Program, Subgraph


@dataclass
class ReplayScope:
    """A recorded frame, beside the part of today's graph that stands for it.

    `frame` is the fold's own, so it moves on with the log.
    """

    frame: Frame
    origin: "Program | tuple[ReplayScope, TaskKey]"
    """Today's graph or, for a subgraph, the task that hosts it."""
    attempts: dict[TaskKey, RecordedAttempt] = field(default_factory=dict)

    @property
    def hosts(self) -> tuple[str, ...]:
        if isinstance(self.origin, Program):
            return ()
        outer, (host, _) = self.origin
        return (*outer.hosts, host)

    @cached_property
    def reader(self) -> StateReader:
        if isinstance(self.origin, Program):
            return StateReader(self.origin)
        outer, (host, _) = self.origin
        return StateReader(outer.subgraph(host).program)

    def body(self, node: str) -> Function | Subgraph:
        if node not in self.reader.program.nodes:
            raise Differs("graph", f"the graph has no node {node!r}.")
        return self.reader.program.nodes[node].body

    def subgraph(self, node: str) -> Subgraph:
        if not isinstance(body := self.body(node), Subgraph):
            raise Differs("graph", f"the node {node!r} is no longer a subgraph.")
        return body

    def function(self, node: str) -> Function:
        if not isinstance(body := self.body(node), Function):
            raise Differs("graph", f"the node {node!r} has become a subgraph.")
        return body

    def widened(self, channels: Channels) -> Channels:
        """With the initial value of each channel that only today's graph has."""
        initial = Channels.initial(self.reader.program.topology.channels)
        return Channels(initial.cells | channels.cells, channels.counter)

    def received(self, channels: Channels, send: int | None) -> Channels:
        """What a task got, where its step began on `channels`. For a Send, reducers run."""
        channels = self.widened(channels)
        if send is None:
            return channels
        frame = self.frame
        channels = self.written(channels, (((n, None), frame.tasks[n]) for n in frame.ready))
        dispatch = frame.sends()[send]
        return private_copy(self.reader, channels, self._declared(dispatch.input), dispatch.node)

    def written(self, channels: Channels, tasks: Iterable[tuple[TaskKey, Task]]) -> Channels:
        """`channels` after these tasks' recorded writes, by today's reducers."""
        for (node, _), task in tasks:
            channels = private_copy(self.reader, channels, self._declared(task.writes), node)
        return channels

    def _declared(self, writes: list[Write]) -> list[Write]:
        return [write for write in writes if write.channel in self.reader.program.channels]


# Checking what happens between tasks: reducers and routes. Each function raises `Differs`.

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def _check_reducer(scope: ReplayScope, applied: AppliedWrite, writer: str) -> None:
    name = applied.write.channel
    plan = scope.reader.program.channels.get(name)
    if plan is None:
        raise Differs("graph", f"the graph has no channel {name!r}.")
    reducer = scope.frame.topology.channels[name].reducer
    if plan.spec.reducer != reducer or needs_change(applied.write, reducer):
        channels = private_copy(
            scope.reader, Channels({name: applied.old}), [applied.write], writer
        )
        summary = f"the reducer of channel {name!r} makes something else of its write."
        recorded, made = applied.new.value, channels.cells[name].value
        if mismatch("reducer", summary, recorded, made):
            expect("reducer", summary, _without_derived_ids(recorded), made)


def _without_derived_ids(recorded: Wire) -> Wire:
    """A reducer may derive ids from a text, as a hosted app's does. A redaction changes those."""
    text = to_json(recorded).decode()
    return json.loads(_UUID.sub(REDACTED, text)) if REDACTED in text else recorded


def _chosen_after(scope: ReplayScope, channels: Channels, source: str) -> list[str]:
    """Where today's condition leads, if the source has one."""
    has_condition = source in scope.reader.program.conditions
    return choose_targets(scope.reader, channels, source) if has_condition else []


def _check_route(scope: ReplayScope, source: str, chosen: list[str], event: ev.Routed) -> None:
    """An edge and a condition that lead to the same node are the same."""
    old = [*scope.frame.topology.edges.get(source, ()), *event.routes.get(source, ())]
    new = [*scope.reader.program.topology.edges.get(source, ()), *chosen]
    expect("route", "it leads elsewhere.", _targets(old), _targets(new))


def _check_next(
    scope: ReplayScope,
    results: list[ev.TaskCompleted],
    chosen: dict[str, list[str]],
    event: ev.Routed,
) -> None:
    """With the routes alike, barriers and failure exits can still make a difference."""
    topology = scope.reader.program.topology
    if isinstance(event, ev.TurnStarted):
        routing = route_input(topology, chosen.__getitem__)
    else:
        for barrier in scope.frame.signals:
            scope.body(barrier)
        routing = route_step(replace(scope.frame, topology=topology), results, chosen.__getitem__)
    old, new = _sequel(event.next, event.ending), _sequel(routing["next"], routing["ending"])
    expect("route", "what follows its step differs.", old, new)


def _targets(nodes: list[str]) -> Wire:
    return {"next": sorted(set(nodes) - {END}) or [END]}


def _sequel(nodes: list[str], ending: ev.Ending | None) -> Wire:
    return {"next": nodes, "ending": to_builtins(ending)}


# Checking one task against today's graph. Each function raises `Differs`.


def _check_function(
    caller: NodeCaller, scope: ReplayScope, key: ev.TaskKey, task: Task
) -> Exception | None:
    """Run the task's attempts again. Gives the exception, if the last one fails as it did."""
    attempt = scope.attempts[key]
    for number, (earlier, as_it_was) in enumerate(attempt.retried, 1):
        if earlier.asked:
            later = [each for _, each in attempt.retried[number:]] + [task]
            _check_paused(caller, scope, key, earlier, as_it_was, later)
        elif not _timed_out(earlier):
            _check_retried(caller, scope, key, earlier, as_it_was)
    return _check_outcome(scope, key, attempt, task, *_perform(caller, scope, key, attempt, task))


def _check_paused(
    caller: NodeCaller,
    scope: ReplayScope,
    key: ev.TaskKey,
    attempt: RecordedAttempt,
    task: Task,
    later: list[Task],
) -> None:
    """Two departures are left to the last attempt, which shows whether the log has them.

    A node with branches may do more than it did then, since how far the others get before one
    pauses depends on timing. And a call or question may be as in a `later` attempt on the same
    state: then the code changed during the pause, and no one version could match both.
    """
    outcome, effects = _perform(caller, scope, key, attempt, task)
    try:
        _check_outcome(scope, key, attempt, task, outcome, effects)
    except Differs as found:
        if found.kind not in ("effect", "model_request", "question") or found.replayed is UNSET:
            raise
        if found.recorded is UNSET:
            is_excused = effects.has_branches
        else:
            is_same_state = not scope.attempts[key].follows_update
            is_excused = is_same_state and found.replayed in (
                shown_at(each, found.slot) for each in later
            )
        if not is_excused:
            raise


def _timed_out(attempt: RecordedAttempt) -> bool:
    return attempt.fault is not None and attempt.fault.type == NodeTimeout.__name__


def _check_outcome(
    scope: ReplayScope,
    key: ev.TaskKey,
    attempt: RecordedAttempt,
    task: Task,
    outcome: Outcome,
    effects: RecordedEffects,
) -> Exception | None:
    if effects.differs:
        raise effects.differs
    error = outcome.cause if isinstance(outcome, Errored) else None
    if attempt.fault and isinstance(outcome, Done):
        error = _refusal(scope, key, outcome)
    expect_failure(attempt.fault, error)
    if isinstance(outcome, Done) and not attempt.fault:
        effects.check_nothing_is_left_out()
        _check_result(task, outcome)
    elif attempt.fault:
        _check_calls_before_failure(scope, key, attempt, effects)
    return error


def _check_calls_before_failure(
    scope: ReplayScope, key: ev.TaskKey, attempt: RecordedAttempt, effects: RecordedEffects
) -> None:
    """When one branch of an async node fails, how far the others have got depends on timing."""
    if not (attempt.faults and scope.function(key[0]).is_async):
        effects.check_nothing_is_left_out()


def _check_inputs(outer: ReplayScope, key: ev.TaskKey, recorded: list[ev.Write]) -> None:
    host, send = key
    received = outer.received(outer.frame.channels, send)
    writes = subgraph_inputs(outer.reader, received, host, outer.subgraph(host))
    # Format 1 gave every input to its channel's reducer, so only the values are compared.
    old, new = ([ev.Write(w.channel, w.value) for w in each] for each in (recorded, writes))
    expect("write", "its subgraph's input differs.", by_channel(old), by_channel(new))


def _check_outputs(outer: ReplayScope, host: str, task: Task, exports: list[ev.Write]) -> None:
    writes = subgraph_outputs(outer.reader.program, host, outer.subgraph(host), exports)
    expect("write", "its subgraph's output differs.", by_channel(task.writes), by_channel(writes))


def _perform(
    caller: NodeCaller, scope: ReplayScope, key: ev.TaskKey, attempt: RecordedAttempt, task: Task
) -> tuple[Outcome, RecordedEffects]:
    node, send = key
    assert attempt.end is not None
    effects = RecordedEffects(task, attempt, concurrent=scope.function(node).is_async)
    received = scope.received(attempt.end.channels, send)
    scope.reader.state(received)  # A value that no longer fits its type is not the node's fault.
    return caller.call(scope.reader, scope.frame.step + 1, key, received, attempt, effects), effects


def _check_retried(
    caller: NodeCaller, scope: ReplayScope, key: ev.TaskKey, attempt: RecordedAttempt, task: Task
) -> None:
    """The attempt may fail in any way, since the thread kept nothing of it but its effects.

    It need not fail at all, unless an effect made it: a failure outside effects comes and goes.
    """
    assert attempt.fault is not None
    outcome, effects = _perform(caller, scope, key, attempt, task)
    if effects.differs and effects.differs.kind != "failure":
        raise effects.differs
    if isinstance(outcome, Errored) and not effects.differs:
        retry = scope.reader.program.nodes[key[0]].retry
        if retry is None or attempt.number >= retry.tries:
            summary = f"its attempt {attempt.number} fails, and is no longer retried."
            raise Differs("failure", summary, error=outcome.cause)
        if described(fault_of(outcome.cause)) == described(attempt.fault):
            _check_calls_before_failure(scope, key, attempt, effects)
    elif any(described(fault) == described(attempt.fault) for fault in attempt.faults.values()):
        summary = f"its attempt {attempt.number} no longer fails with its effect."
        raise Differs("failure", summary, described(attempt.fault))
    elif isinstance(outcome, Done):
        effects.check_nothing_is_left_out()


def _check_result(task: Task, done: Done) -> None:
    assert task.result is not None
    writes = [*task.pause_writes, *done.writes]
    expect("write", "its writes differ.", by_channel(task.writes), by_channel(writes))
    expect("route", "its Command differs.", _command(task.result), _command(done))


def _check_on_error(scope: ReplayScope, key: ev.TaskKey, task: Task, error: Exception) -> None:
    """The task has failed as it did. What its node makes of that must be the same too."""
    node, send = key
    if scope.reader.program.nodes[node].on_error is None:
        raise Differs("failure", "it fails, and its node no longer has an on_error.", error=error)
    end = scope.attempts[key].end
    assert end is not None
    done = result_instead(scope.reader, node, send, scope.received(end.channels, send), error)
    if isinstance(done, Errored):
        raise done.error
    _check_result(task, done)


def _command(result: ev.TaskCompleted | Done) -> Wire:
    sends = [{"node": send.node, "input": by_channel(send.input)} for send in result.sends]
    return {"goto": result.goto and sorted(result.goto), "sends": sends}


def _refusal(scope: ReplayScope, key: ev.TaskKey, done: Done) -> Exception | None:
    """What a reducer raises on the task's result, which the log shows as the task's failure."""
    node, _ = key
    tasks = scope.frame.in_order()
    earlier = tasks[: [other for other, _ in tasks].index(key)]
    try:
        channels = scope.written(scope.widened(scope.frame.channels), earlier)
        channels = private_copy(scope.reader, channels, done.writes, node)
        for dispatch in done.sends:
            private_copy(scope.reader, channels, dispatch.input, node)
    except EventgraphError as error:
        return cause_of(error)
    return None


class Diverged(Exception):
    """Ends the replay. The report has the divergence."""


class Checker:
    """`thread` is the fold's own, and stands just before the event that is being checked."""

    def __init__(
        self,
        thread: Thread,
        caller: NodeCaller,
        guard: OfflineGuard,
        report: ReplayReport,
        only: str | None,
    ) -> None:
        self._thread, self._caller, self._report, self._only = thread, caller, report, only
        self._guard = guard
        self.child_graphs: dict[int, Graph] = {}
        """The graphs of the agents that nodes ran, by the position at which each began."""

    def commit(self, scope: ReplayScope, event: ev.Routed | ev.Updated) -> None:
        """Check an input, a step or an update."""
        if isinstance(event, ev.StepCommitted):
            for key, task in scope.frame.in_order():
                self._task(scope, key, task)
        elif isinstance(scope.origin, tuple) and self._selects(scope, START):
            with self._at(*scope.origin):
                _check_inputs(*scope.origin, self._thread.staged)
        channels = self._reducers(scope, event)
        if isinstance(event, ev.Routed):
            self._routes(scope, channels, event)
        self._read_appends(scope, channels)

    def _read_appends(self, scope: ReplayScope, channels: Channels) -> None:
        """Decode new items now: once an effect has borrowed a list, the fold cannot tell them."""
        with self._at(scope, (START, None)), suppress(EventgraphError, Differs):
            reader = scope.reader
            for name in reader.program.channels.keys() & channels.cells.keys():
                if reader.program.channels[name].spec.reducer != "overwrite":
                    reader.view(name, channels.cells[name])

    def unfinished(
        self, scopes: dict[int, ReplayScope], scope: ReplayScope, fault: ev.Fault | None
    ) -> None:
        """Check the step that the log ends in. `fault` is what it failed with, if it did."""
        begun = scope.frame.in_order()
        for key, task in begun:
            if task.inner is not None and not task.result:
                self.unfinished(
                    scopes, scopes[task.inner], scope.attempts.get(key, RecordedAttempt()).fault
                )
            else:
                self._task(scope, key, task)
        if fault and begun and all(task.result for _, task in begun):
            self._failed_route(scope, fault)
        elif fault and not begun and isinstance(scope.origin, tuple):
            self.skip(*scope.origin, "it failed between its subgraph's steps")

    def _task(self, scope: ReplayScope, key: ev.TaskKey, task: Task) -> None:
        attempt = scope.attempts.get(key, RecordedAttempt())
        if not self._selects(scope, key[0]):
            return
        with self._at(scope, key):
            if task.inner is not None:
                _check_outputs(scope, key[0], task, self._thread.frames[task.inner].exports)
            elif task.result and task.result.by_person:
                self.skip(scope, key, "a person skipped it")
            elif task.result and task.failure and scope.frame.topology.nodes[key[0]].subgraph:
                self.skip(scope, key, "its subgraph failed, and the step went on without it")
            elif attempt.end is None:
                self.skip(scope, key, "the log does not hold its end")
            elif _timed_out(attempt):
                self.skip(scope, key, "it timed out")
            elif scope.frame.topology.nodes[key[0]].subgraph:
                self.skip(scope, key, "it failed before its subgraph began")
            else:
                self._report.tasks += 1
                for earlier in (each for each, _ in attempt.retried if _timed_out(each)):
                    self.skip(scope, key, f"its attempt {earlier.number} timed out")
                error = _check_function(self._caller, scope, key, task)
                self._note_agents(task)
                if task.result and error:
                    _check_on_error(scope, key, task, error)
                else:
                    self._note_failure(scope, key, attempt.fault, error)

    def _note_agents(self, task: Task) -> None:
        for slot, graph in self._caller.child_graphs.items():
            if child := task.children.get(slot):
                self.child_graphs[child.position] = graph

    def _reducers(self, scope: ReplayScope, event: ev.Routed | ev.Updated) -> Channels:
        """Gives the channels as the log has them after the event."""
        channels = scope.frame.channels.copy()
        for applied in preview_writes(self._thread, event):
            channels.cells[applied.write.channel] = applied.new
            node, send = applied.task or (START, None)
            if self._selects(scope, node):
                with self._at(scope, (node, send)):
                    _check_reducer(scope, applied, node)
        return channels

    def _routes(self, scope: ReplayScope, channels: Channels, event: ev.Routed) -> None:
        results = (
            [ev.TaskCompleted(START)] if isinstance(event, ev.TurnStarted) else _results(scope)
        )
        chosen = {}
        for source in self._sources(scope, results):
            with self._at(scope, (source, None)):
                chosen[source] = _chosen_after(scope, scope.widened(channels), source)
                _check_route(scope, source, chosen[source], event)
        if self._only is None:
            with self._at(scope, (results[0].node, None)):
                _check_next(scope, results, chosen, event)

    def _failed_route(self, scope: ReplayScope, fault: ev.Fault) -> None:
        """Every task succeeded, so it was a condition that raised."""
        sources = self._sources(scope, _results(scope))
        for source in sources:
            with self._at(scope, (source, None)):
                channels = scope.written(
                    scope.widened(scope.frame.channels), scope.frame.in_order()
                )
                try:
                    _chosen_after(scope, channels, source)
                except EventgraphError as error:
                    expect_failure(fault, cause_of(error))
                    self._note_failure(scope, (source, None), fault, cause_of(error))
                    return
        if sources and self._only is None:
            with self._at(scope, (sources[0], None)):
                expect_failure(fault, None)

    def _sources(self, scope: ReplayScope, results: list[ev.TaskCompleted]) -> list[str]:
        routed = dict.fromkeys(result.node for result in results if result.goto is None)
        return [source for source in routed if self._selects(scope, source)]

    def _selects(self, scope: ReplayScope, node: str) -> bool:
        return self._only in (None, node, *scope.hosts)

    def skip(self, scope: ReplayScope, key: ev.TaskKey, reason: str) -> None:
        if self._selects(scope, key[0]):
            self._report.skipped.append(f"{self._place(scope, key).where}: {reason}.")

    def _note_failure(
        self, scope: ReplayScope, key: ev.TaskKey, fault: ev.Fault | None, error: Exception | None
    ) -> None:
        if fault and error and not self._report.failure:
            self._report.failure = Failure(
                **vars(self._place(scope, key)), fault=fault, error=error
            )

    def _place(self, scope: ReplayScope, key: ev.TaskKey) -> ReplayPlace:
        path = (*scope.hosts, key[0])
        return ReplayPlace(self._thread.step + (path != (START,)), path, key[1])

    @contextmanager
    def _at(self, scope: ReplayScope, key: ev.TaskKey) -> Iterator[None]:
        """Whatever goes wrong in the block is a divergence at this task."""
        guard, place = self._guard, self._place(scope, key)
        differs = None
        try:
            with guard.at(place):
                yield
        except Differs as error:
            differs = error
        except GraphChanged as error:
            differs = Differs("graph", " ".join(error.differences))
        except EventgraphError as error:
            differs = failing(None, cause_of(error))
        if found := guard.refused or (differs and differs.at(place)):
            self._report.divergence = found
            raise Diverged


def _results(scope: ReplayScope) -> list[ev.TaskCompleted]:
    return [task.result for _, task in scope.frame.in_order() if task.result]
