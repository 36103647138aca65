"""Following a thread's events, and having each step checked just before it commits."""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from eventgraph.agents.loop import ToolLoop
from eventgraph.core import events as ev
from eventgraph.core.errors import InvalidArgument, UnknownCheckpoint, UnknownNode, suggest
from eventgraph.core.events import Event
from eventgraph.core.state import Thread
from eventgraph.core.topology import Topology
from eventgraph.debug.exports import Source, opened
from eventgraph.debug.replaying.checks import Checker, Diverged, Scope
from eventgraph.debug.replaying.host import End, RecordedAttempt, ReplayHost, Wrap
from eventgraph.debug.replaying.reports import ReplayReport, include
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import Program, Subgraph, compile_graph
from eventgraph.log.listing import list_threads
from eventgraph.log.log import Log
from eventgraph.log.reader import children, ends_step, entries, fold_to, walk
from eventgraph.log.store import Query

# A thread's events, each seen before it is folded.


def upcoming(log: Log, name: str, step: int) -> tuple[Thread, Iterator[tuple[str, Event]]]:
    """The thread just before `step`, and the events from there, each with its author's name.

    The thread is one object. It takes in each event when the next is asked for.
    """
    lineage, topologies = log._threads.lineage(name), log._threads.topologies
    try:
        start = fold_to(lineage, topologies, step - 1).thread.position if step else 1
    except UnknownCheckpoint:  # It names the step before the one that was asked for.
        message = f"Thread {name!r} has no step {step}. It has steps 0 to {log.state(name).step}."
        raise UnknownCheckpoint(message, thread=name, at=step) from None
    folding = walk(lineage, topologies, start - 1)
    thread, _ = next(folding)

    def events() -> Iterator[tuple[str, Event]]:
        for entry in entries(lineage, start):
            yield lineage.holder(entry.position).name, entry.event
            if next(folding, None) is None:  # The thread is running, and the scan saw further.
                return

    return thread, events()


# Finding today's graphs of the subagents that a graph delegates to.


Path = tuple[str, ...]


def subagents(program: Program, hosts: Path = ()) -> Iterator[tuple[Path, Graph]]:
    """Each graph, under the path to a node that can run it followed by the agent's id."""
    for name, node in program.nodes.items():
        if isinstance(node.body, Subgraph):
            yield from subagents(node.body.program, (*hosts, name))
        elif (
            isinstance(loop := getattr(node.body.call, "__self__", None), ToolLoop) and loop.source
        ):
            yield from (((*hosts, name, child.name), child) for child in loop.source.graphs)


def graph_named(graph: Graph, name: str) -> Graph | None:
    """This graph or a subagent's, at any depth."""
    if graph.name == name:
        return graph
    found = (graph_named(inner, name) for _, inner in subagents(compile_graph(graph)))
    return next(filter(None, found), None)


# Following a thread's events, and having each step checked just before it commits.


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
        if source._threads.lineage(name).row.caller:
            graph = graph_named(graph, source.topology(name).name) or graph
        program, report = compile_graph(graph), ReplayReport(name)
        if node is not None and node not in (known := set(_node_names(program.topology))):
            message = f"The graph has no node {node!r}. {suggest(node, known)}"
            raise UnknownNode(message, target=node)
        folded, events = upcoming(source, name, first)
        with closing(ReplayHost(source, context, wrap)) as stage, suppress(Diverged):
            checker = Checker(folded, stage, report, node)
            follower = _Follower(program, folded, checker)
            for author, event in events:
                follower.follow(event, author)
                if last is not None and ends_step(event) == last:
                    break
            else:
                follower.finish()
            begun = {at: path for at, path in follower.children.items() if node in (None, *path)}
            members = dict(subagents(program)) if begun else {}
            graphs = {at: checker.child_graphs.get(at, members.get(begun[at])) for at in begun}
            _replay_children(graphs, source, report, context=context, wrap=wrap)
        if report.ok:
            report.skipped += stage.guard.left_running()
            report.divergence = stage.guard.refused
    return report


def _replay_children(
    graphs: dict[int, Graph | None], log: Log, report: ReplayReport, **options: Any
) -> None:
    """`graphs` has today's graph, if it is known, by the position at which each child began."""
    if not graphs:
        return
    for delegate, row in children(log._threads.lineage(report.thread)):
        if not (report.ok and delegate.position in graphs):
            continue
        if not log._threads.is_living(row):
            report.skipped.append(f"child {row.name!r}: it has been deleted.")
        elif graph := graphs[delegate.position]:
            include(report, replay(graph, log, row.name, **options))
        else:
            report.skipped.append(f"child {row.name!r}: replay it with its agent's `graph`.")


def _only_thread(log: Log) -> str:
    listed = list_threads(log._threads, Query(), None)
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
        self._scopes = {ev.TOP: Scope(thread.top, program)}
        self._hosts: dict[int, tuple[Scope, ev.TaskKey]] = {}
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
            for key in top.takes:
                self._checker.skip(top, key, "its step was abandoned")
            self._end_step(ev.TOP)
        elif isinstance(event, ev.Updated):
            self._checker.commit(self._scopes[ev.TOP], event)
            for scope in self._scopes.values():
                for key, take in scope.takes.items():
                    take.note_update(scope.frame.task(*key))

    def finish(self) -> None:
        scopes = {number: self._scope(number) for number in self._thread.frames}
        released = self._thread.released
        self._checker.unfinished(scopes, scopes[ev.TOP], released.error if released else None)

    def _follow_task(self, event: ev.TaskEvent, author: str) -> None:
        scope, key = self._scope(event.scope), (event.node, event.send)
        task = scope.frame.task(*key)
        if key not in scope.takes or task is None:
            scope.takes[key] = RecordedAttempt()
        take, circumstances = scope.takes[key], (scope.frame.channels, author, self._thread.seed)
        if isinstance(event, ev.TaskRetried) and task:
            take.keep_retried(End(event, *circumstances), task)
        if scope.frame.topology.nodes[event.node].subgraph:
            if isinstance(event, ev.TaskRetried):
                self._checker.skip(
                    scope, key, f"the step at which its visit {event.attempt} failed"
                )
        elif isinstance(event, ev.TaskStarted) and take.failure:
            self._checker.skip(scope, key, f"its failure with {take.failure.type}, since recovered")
        take.follow(event)
        if isinstance(event, ev.TaskCompleted | ev.TaskFailed | ev.Asked | ev.Slept):
            take.end = End(event, *circumstances)
        elif isinstance(event, ev.SubgraphEntered):
            self._hosts[self._thread.position + 1] = scope, key
        elif isinstance(event, ev.ChildStarted):
            self.children[self._thread.position + 1] = *scope.hosts, event.node, event.agent

    def _scope(self, number: int) -> Scope:
        if number not in self._scopes:
            self._scopes[number] = Scope(self._thread.frames[number], self._hosts.pop(number))
        return self._scopes[number]

    def _end_step(self, number: int) -> None:
        self._scopes[number].takes.clear()
        if number == ev.TOP:
            self._scopes = {ev.TOP: self._scopes[ev.TOP]}
