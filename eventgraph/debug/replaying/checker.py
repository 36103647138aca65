"""Going through a step in task order, and giving each finding its place."""

from collections.abc import Iterator
from contextlib import contextmanager

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
from eventgraph.core.errors import EventgraphError, GraphChanged
from eventgraph.core.state import Task, Thread
from eventgraph.core.topology import START
from eventgraph.debug.history.transitions import Transition
from eventgraph.debug.replaying import steps, tasks
from eventgraph.debug.replaying.matching import Differs, expect_failure, failing
from eventgraph.debug.replaying.reports import Failure, Place, ReplayReport
from eventgraph.debug.replaying.scopes import Scope
from eventgraph.debug.replaying.stage import Stage
from eventgraph.debug.replaying.takes import Take
from eventgraph.engine.stepping.outcomes import cause_of
from eventgraph.graph.builder import Graph


class Diverged(Exception):
    """Ends the replay. The report has the divergence."""


class Checker:
    """`thread` is the fold's own, and stands just before the event that is being checked."""

    def __init__(
        self, thread: Thread, stage: Stage, report: ReplayReport, only: str | None
    ) -> None:
        self._thread, self._stage, self._report, self._only = thread, stage, report, only
        self.child_graphs: dict[int, Graph] = {}
        """Of the agents that nodes ran, by the position at which each one's child began."""

    def commit(self, scope: Scope, event: ev.Routed | ev.Updated) -> None:
        """Check an input, a step or an update."""
        if isinstance(event, ev.StepCommitted):
            for key, task in scope.frame.in_order():
                self._task(scope, key, task)
        elif isinstance(scope.origin, tuple) and self._selects(scope, START):
            with self._at(*scope.origin):
                tasks.check_inputs(*scope.origin, self._thread.staged)
        channels = self._reducers(scope, event)
        if isinstance(event, ev.Routed):
            self._routes(scope, channels, event)

    def unfinished(self, scopes: dict[int, Scope], scope: Scope, fault: ev.Fault | None) -> None:
        """Check the step that the log ends in. `fault` is what it failed with, if it did."""
        begun = scope.frame.in_order()
        for key, task in begun:
            if task.inner is not None and not task.result:
                self.unfinished(scopes, scopes[task.inner], scope.takes.get(key, Take()).fault)
            else:
                self._task(scope, key, task)
        if fault and begun and all(task.result for _, task in begun):
            self._failed_route(scope, fault)
        elif fault and not begun and isinstance(scope.origin, tuple):
            self.skip(*scope.origin, "it failed between its subgraph's steps")

    def _task(self, scope: Scope, key: ev.TaskKey, task: Task) -> None:
        take = scope.takes.get(key, Take())
        if not self._selects(scope, key[0]):
            return
        with self._at(scope, key):
            if task.inner is not None:
                tasks.check_outputs(scope, key[0], task, self._thread.frames[task.inner].exports)
            elif take.end is None:
                self.skip(scope, key, "the log does not hold its end")
            elif tasks.timed_out(take):
                self.skip(scope, key, "it timed out")
            elif scope.frame.topology.nodes[key[0]].subgraph:
                self.skip(scope, key, "it failed before its subgraph began")
            else:
                self._report.tasks += 1
                for earlier in (each for each, _ in take.retried if tasks.timed_out(each)):
                    self.skip(scope, key, f"its attempt {earlier.number} timed out")
                error = tasks.check_function(self._stage, scope, key, task)
                self._note_agents(task)
                self._note_failure(scope, key, take.fault, error)

    def _note_agents(self, task: Task) -> None:
        for slot, graph in self._stage.agents.items():
            if child := task.children.get(slot):
                self.child_graphs[child.position] = graph

    def _reducers(self, scope: Scope, event: ev.Routed | ev.Updated) -> Channels:
        """Gives the channels as the log has them after the event."""
        thread, channels = self._thread, scope.frame.channels.copy()
        change = Transition(thread.position, thread.step, event, scope.frame, thread.staged)
        for applied in change.applied():
            write = applied.write
            channels.cells[write.channel] = applied.new
            if self._selects(scope, node := write.node or START):
                with self._at(scope, (node, write.send)):
                    steps.check_reducer(scope, applied, node)
        return channels

    def _routes(self, scope: Scope, channels: Channels, event: ev.Routed) -> None:
        results = (
            [ev.TaskCompleted(START)] if isinstance(event, ev.TurnStarted) else _results(scope)
        )
        chosen = {}
        for source in self._sources(scope, results):
            with self._at(scope, (source, None)):
                chosen[source] = steps.chosen_after(scope, scope.widened(channels), source)
                steps.check_route(scope, source, chosen[source], event)
        if self._only is None:
            with self._at(scope, (results[0].node, None)):
                steps.check_next(scope, results, chosen, event)

    def _failed_route(self, scope: Scope, fault: ev.Fault) -> None:
        """Every task succeeded, so it was a condition that raised."""
        sources = self._sources(scope, _results(scope))
        for source in sources:
            with self._at(scope, (source, None)):
                channels = scope.written(
                    scope.widened(scope.frame.channels), scope.frame.in_order()
                )
                try:
                    steps.chosen_after(scope, channels, source)
                except EventgraphError as error:
                    expect_failure(fault, cause_of(error))
                    self._note_failure(scope, (source, None), fault, cause_of(error))
                    return
        if sources and self._only is None:
            with self._at(scope, (sources[0], None)):
                expect_failure(fault, None)

    def _sources(self, scope: Scope, results: list[ev.TaskCompleted]) -> list[str]:
        routed = dict.fromkeys(result.node for result in results if result.goto is None)
        return [source for source in routed if self._selects(scope, source)]

    def _selects(self, scope: Scope, node: str) -> bool:
        return self._only in (None, node, *scope.hosts)

    def skip(self, scope: Scope, key: ev.TaskKey, reason: str) -> None:
        if self._selects(scope, key[0]):
            self._report.skipped.append(f"{self._place(scope, key).where}: {reason}.")

    def _note_failure(
        self, scope: Scope, key: ev.TaskKey, fault: ev.Fault | None, error: Exception | None
    ) -> None:
        if fault and error and not self._report.failure:
            self._report.failure = Failure(
                **vars(self._place(scope, key)), fault=fault, error=error
            )

    def _place(self, scope: Scope, key: ev.TaskKey) -> Place:
        path = (*scope.hosts, key[0])
        return Place(self._thread.step + (path != (START,)), path, key[1])

    @contextmanager
    def _at(self, scope: Scope, key: ev.TaskKey) -> Iterator[None]:
        """Whatever goes wrong in the block is a divergence at this task."""
        guard, place = self._stage.guard, self._place(scope, key)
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


def _results(scope: Scope) -> list[ev.TaskCompleted]:
    return [task.result for _, task in scope.frame.in_order() if task.result]
