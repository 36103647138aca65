"""Following a thread's events, and having each step checked just before it commits."""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from eventgraph.core import events as ev
from eventgraph.core.errors import InvalidArgument, UnknownNode, suggest
from eventgraph.core.state import Thread
from eventgraph.core.topology import Topology
from eventgraph.debug.exchange.sources import Source, opened
from eventgraph.debug.replaying.checker import Checker, Diverged
from eventgraph.debug.replaying.reports import ReplayReport, include
from eventgraph.debug.replaying.scopes import Scope
from eventgraph.debug.replaying.stage import Stage, Wrap
from eventgraph.debug.replaying.subagents import Path, graph_named, subagents
from eventgraph.debug.replaying.takes import End, Take
from eventgraph.debug.replaying.upcoming import upcoming
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import Program, compile_graph
from eventgraph.log.children import children
from eventgraph.log.listing import list_threads
from eventgraph.log.log import Log
from eventgraph.log.replay import ends_step
from eventgraph.log.store import Query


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
        with closing(Stage(source, context, wrap)) as stage, suppress(Diverged):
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
            scope.takes[key] = Take()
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
