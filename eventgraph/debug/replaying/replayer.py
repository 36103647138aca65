"""`replay`: follows a thread's events, and has each step checked just before it commits.

The thread is folded as its events are read. So at each commit the fold holds what the step's tasks
were given and what they did, and a `Checker` runs today's nodes on that. Every task starts from the
recorded state, never from another task's replayed result.

- Each task runs on the state that it had received: first the attempts that `Retry` got past and
  those that paused before a resume, then the last. A retried attempt must make the same calls, fail
  again if an effect made it fail, and still have a try left. A failure outside effects need not
  recur there. A paused attempt may make a call or ask a question as a later one did, since the code
  may have been changed during the pause.
- The last attempt must also make the calls whose results it recalled from before a pause, a crash,
  a time-out or an effect's failure.
- Tasks run one at a time on the calling thread, without time-outs. Nodes that wait for each other
  outside effects will hang. An effect that the node stopped waiting for raises `TimeoutError`.
- After a failure outside effects that was recovered, the code is taken to have been fixed. The
  effects from before that failure need not recur.
- A redacted span matches anything. What was computed from the secret, such as its length or its
  place in a sorted list, does not.
- Steps recorded under a node's or a channel's old name diverge. Start after them with `--step`.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

from eventgraph.core import events as ev
from eventgraph.core.errors import InvalidArgument, UnknownCheckpoint, UnknownNode, suggest
from eventgraph.core.state import Thread
from eventgraph.core.topology import Topology
from eventgraph.debug.exports import Source, opened
from eventgraph.debug.replaying.checks import Checker, Diverged, ReplayScope
from eventgraph.debug.replaying.host import AttemptEnd, NodeCaller, RecordedAttempt, Wrap
from eventgraph.debug.replaying.offline import OfflineGuard
from eventgraph.debug.replaying.reports import ReplayReport, include
from eventgraph.graph.builder import Graph, declared_nodes
from eventgraph.graph.program import Program, compile_graph
from eventgraph.log.access import listing_of, read_thread
from eventgraph.log.log import Log
from eventgraph.log.reader import ThreadReader, ends_step
from eventgraph.log.store import Query
from eventgraph.log.workflows import WorkflowStep

Path = tuple[str, ...]


def replay(
    graph: Graph,
    log: Source,
    thread: str | None = None,
    *,
    first: int = 0,
    last: int | None = None,
    node: str | None = None,
    context: Any = None,
    wrap: Wrap | None = None,
) -> ReplayReport:
    """Run today's code against a recorded thread, and report the first difference.

    `log` is a `Log`, or the path of a log or an export; `thread` may be left out if there
    is only one, as in an export. Effects, model replies and answers come from the log, which is
    not written. Code outside effects runs one task at a time, on this OS thread. If it tries to use
    the network, start a program or change a file, that is refused, and is the divergence.

    The thread's delegated children are replayed after it. To replay only one, name it.

    `first` and `last` bound the steps, and `node` picks one node or subgraph. `context` reaches
    `ctx.context`. `wrap` decorates each node function that runs, for a debugger or a profiler.
    """
    if first < 0 or (last is not None and last < first):
        raise InvalidArgument(f"Steps {first} to {last} are no range. They count up from 0.")
    with opened(log) as source:
        name = _only_thread(source) if thread is None else thread
        reader = read_thread(source, name)
        if reader.row.caller:
            compile_graph(graph)  # Only a valid graph can be searched.
            graph = graph_named(graph, source.topology(name).name) or graph
        program, report = compile_graph(graph), ReplayReport(name)
        if node is not None and node not in (known := set(_node_names(program.topology))):
            message = f"The graph has no node {node!r}. {suggest(node, known)}"
            raise UnknownNode(message, target=node)
        steps = reader.outline().workflow_steps().steps if reader.is_workflow() else []
        folded, guard = _before_step(reader, first, steps), OfflineGuard()
        later_runs = (s for s in steps if s.kind == "input" and last is not None and s.step > last)
        stop = next((step.position for step in later_runs), None)
        with closing(node_caller(reader, context, wrap)) as caller, suppress(Diverged):
            checker = Checker(folded, caller, guard, report, node)
            follower = _Follower(program, folded, checker)
            for entry in reader.follow(folded):
                if entry.position == stop:
                    break
                follower.follow(entry.event, reader.holder(entry.position).name)
                if last is not None and not steps and ends_step(entry.event) == last:
                    break
            else:
                follower.finish()
            begun = {at: path for at, path in follower.children.items() if node in (None, *path)}
            members = dict(_subagents(graph)) if begun else {}
            graphs = {at: checker.child_graphs.get(at, members.get(begun[at])) for at in begun}
            _replay_children(graphs, source, report, context=context, wrap=wrap)
        if report.ok:
            report.skipped += guard.left_running()
            report.divergence = guard.refused
        if steps:
            _name_steps(report, steps, folded.shown_step)
    return report


def node_caller(reader: ThreadReader, context: Any, wrap: Wrap | None) -> NodeCaller:
    """For the nodes of this thread. If it has a workspace, they get a temporary one."""
    above: ThreadReader | None = reader
    while above and not above.has_workspace():
        above = above.caller()
    if above is None:
        return NodeCaller(context, wrap)
    from eventgraph.debug.replaying.folder import ReplayFolder  # Not every system has workspaces.

    return NodeCaller(context, wrap, ReplayFolder(reader))


def _name_steps(report: ReplayReport, steps: list[WorkflowStep], reached: int) -> None:
    """Place a workflow's findings at its own steps. The fold had `reached` the end of their run."""
    run = list(takewhile(lambda step: step.kind != "input", steps[reached::-1]))
    if (found := report.divergence) and not found.child:
        ending = [s for s in steps[reached + 1 : reached + 2] if s.kind == "return"]
        at = next((step for step in run if step.slot == found.slot), None)
        at = at or next(iter(ending), steps[reached])
        report.divergence = replace(found, step=at.step, call=at.name)
    if failure := report.failure:
        raised = (step for step in run if step.error and str(step.error) == str(failure.fault))
        number, name = next(((step.step, step.name) for step in raised), (reached, None))
        report.failure = replace(failure, step=number, call=name)


def _replay_children(
    graphs: dict[int, Graph | None], log: Log, report: ReplayReport, **options: Any
) -> None:
    """`graphs` has today's graph, if it is known, by the position at which each child began."""
    if not graphs:
        return
    for logged, child in read_thread(log, report.thread).children():
        if not (report.ok and logged.position in graphs):
            continue
        if not child.is_living():
            report.skipped.append(f"child {child.name!r}: it has been deleted.")
        elif graph := graphs[logged.position]:
            include(report, replay(graph, log, child.name, **options))
        else:
            report.skipped.append(f"child {child.name!r}: replay it with its agent's `graph`.")


def _before_step(reader: ThreadReader, step: int, steps: list[WorkflowStep]) -> Thread:
    """A workflow, which has `steps`, can only run again from the input before that step."""
    if 0 < step < len(steps):
        return reader.thread_at(next(s.position for s in steps[step::-1] if s.kind == "input"))
    try:
        return reader.fold(step if steps else step - 1).thread if step else reader.thread_at(1)
    except UnknownCheckpoint:  # It names the step before the one that was asked for.
        name, last = reader.name, reader.fold().thread.shown_step
        message = f"Thread {name!r} has no step {step}. It has steps 0 to {last}."
        raise UnknownCheckpoint(message, thread=name, at=step) from None


def _subagents(graph: Graph) -> Iterator[tuple[Path, Graph]]:
    """Each one's graph, under the path to a node that can run it followed by the agent's id."""
    for path, node in declared_nodes(graph):
        yield from (((*path, child.name), child) for child in node.subagents)


def graph_named(graph: Graph, name: str) -> Graph | None:
    """This graph or a subagent's, at any depth."""
    if graph.name == name:
        return graph
    return next(filter(None, (graph_named(child, name) for _, child in _subagents(graph))), None)


def _only_thread(log: Log) -> str:
    listed = listing_of(log).infos(Query(), outline=True)
    threads = list(islice((info for info in listed if not info.delegated_by), 2))
    if len(threads) != 1:
        raise InvalidArgument(f"The log {log.path!r} does not hold just one thread, so name one.")
    return threads[0].thread


def _node_names(topology: Topology) -> Iterator[str]:
    for name, spec in topology.nodes.items():
        yield name
        if spec.subgraph:
            yield from _node_names(spec.subgraph)


class _Follower:
    """Sees each event before the fold applies it to `thread`."""

    def __init__(self, program: Program, thread: Thread, checker: Checker) -> None:
        self._thread, self._checker = thread, checker
        self._scopes = {ev.TOP: ReplayScope(thread.top, program)}
        self._hosts: dict[int, tuple[ReplayScope, ev.TaskKey]] = {}
        self.children: dict[int, Path] = {}
        """By the position at which each began: the path to its node, then its agent."""

    def follow(self, event: ev.Event, author: str) -> None:
        """`author` is the thread that recorded the event, which may be an ancestor."""
        if isinstance(event, ev.TaskEvent):
            self._follow_task(event, author)
        elif isinstance(event, ev.Routed):
            self._checker.commit(self._scope(event.scope), event)
            self._end_step(event.scope)
        elif isinstance(event, ev.Abandoned):
            top = self._scopes[ev.TOP]
            for key in top.attempts:
                self._checker.skip(top, key, "its step was abandoned")
            self._end_step(ev.TOP)
        elif isinstance(event, ev.Updated):
            self._checker.commit(self._scopes[ev.TOP], event)
            for scope in self._scopes.values():
                for key, attempt in scope.attempts.items():
                    attempt.note_update(scope.frame.task(*key))

    def finish(self) -> None:
        scopes = {number: self._scope(number) for number in self._thread.frames}
        released = self._thread.released
        self._checker.unfinished(scopes, scopes[ev.TOP], released.error if released else None)

    def _follow_task(self, event: ev.TaskEvent, author: str) -> None:
        scope, key = self._scope(event.scope), (event.node, event.send)
        task = scope.frame.task(*key)
        if key not in scope.attempts or task is None:
            scope.attempts[key] = RecordedAttempt()
        attempt, circumstances = (
            scope.attempts[key],
            (scope.frame.channels, author, self._thread.seed),
        )
        if isinstance(event, ev.TaskRetried) and task:
            attempt.keep_retried(AttemptEnd(event, *circumstances), task)
        elif isinstance(event, ev.TaskStarted) and task:
            attempt.keep_paused(task)
        if scope.frame.topology.nodes[event.node].subgraph:
            if isinstance(event, ev.TaskRetried):
                self._checker.skip(
                    scope, key, f"the step at which its visit {event.attempt} failed"
                )
        elif isinstance(event, ev.TaskStarted) and attempt.failure:
            self._checker.skip(
                scope, key, f"its failure with {attempt.failure.type}, since recovered"
            )
        attempt.follow(event)
        if isinstance(event, ev.TaskStarted | ev.TaskRetried):
            attempt.began, attempt.notes = self._thread.position + 1, self._thread.replayed_notes
        if isinstance(event, ev.TaskCompleted) and event.instead:
            return  # The attempt ended with its failure.
        if isinstance(event, ev.TaskCompleted | ev.TaskFailed | ev.Asked | ev.Slept):
            attempt.end = AttemptEnd(event, *circumstances)
        elif isinstance(event, ev.SubgraphEntered):
            self._hosts[self._thread.position + 1] = scope, key
        elif isinstance(event, ev.ChildStarted):
            self.children[self._thread.position + 1] = *scope.hosts, event.node, event.agent

    def _scope(self, number: int) -> ReplayScope:
        if number not in self._scopes:
            self._scopes[number] = ReplayScope(self._thread.frames[number], self._hosts.pop(number))
        return self._scopes[number]

    def _end_step(self, number: int) -> None:
        self._scopes[number].attempts.clear()
        if number == ev.TOP:
            self._scopes = {ev.TOP: self._scopes[ev.TOP]}
