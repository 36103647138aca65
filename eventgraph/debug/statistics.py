"""Time, retries and tokens, by node."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from msgspec import Struct, field

from eventgraph.core import events as ev
from eventgraph.core.events import Usage
from eventgraph.log.access import read_thread
from eventgraph.log.log import Log
from eventgraph.log.reader import ThreadReader


class NodeStats(Struct):
    """What one node's tasks came to. A subgraph's time includes that of its nodes."""

    graph: str
    path: tuple[str, ...]
    """The node, after the hosts of the subgraphs that it is in."""
    completed: int = 0
    retries: int = 0
    failures: int = 0
    questions: int = 0
    effects: int = 0
    seconds: float = 0.0
    """The time of the attempts that completed or failed. The log has none for one that paused."""
    max_seconds: float = 0.0
    usage: Usage = field(default_factory=Usage)


def stats(log: Log, threads: str | Iterable[str] | None = None) -> list[NodeStats]:
    """One line for each node that has begun, in one thread, in several, or in all.

    What several of the threads share through forking is counted once.
    """
    if threads is None:
        threads = [info.thread for info in log.threads()]
    names = [threads] if isinstance(threads, str) else threads
    nodes: dict[tuple[str, tuple[str, ...]], NodeStats] = {}
    for graph, path, event in _task_events(read_thread(log, name) for name in names):
        if (graph, path) not in nodes:
            nodes[graph, path] = NodeStats(graph, path)
        _count(nodes[graph, path], event)
    return [nodes[key] for key in sorted(nodes)]


def _task_events(
    readers: Iterable[ThreadReader],
) -> Iterator[tuple[str, tuple[str, ...], ev.TaskEvent]]:
    """Each event of a task, with its graph and its node's path. One that forks share comes once."""
    # A commit is known by its thread's name and its time, which an import's copy of it has too.
    last_seen: dict[tuple[str, datetime], int] = {}
    for reader in readers:
        graph = ""
        for entry, path in reader.entries_with_paths():
            if isinstance(event := entry.event, ev.GraphAdopted):
                graph = reader.topologies(event.digest).name
            elif isinstance(event, ev.TaskEvent):
                is_own = entry.position > reader.row.base
                commit = (reader.row if is_own else reader.holder(entry.position)).name, entry.time
                if entry.position > last_seen.get(commit, 0):
                    last_seen[commit] = entry.position
                    yield graph, tuple([node for node, _ in path]), event


def _count(node: NodeStats, event: ev.TaskEvent) -> None:
    match event:
        case ev.TaskCompleted() | ev.TaskRetried() | ev.TaskFailed():
            node.completed += isinstance(event, ev.TaskCompleted)
            node.retries += isinstance(event, ev.TaskRetried)
            node.failures += isinstance(event, ev.TaskFailed)
            node.seconds += event.us / 1e6
            node.max_seconds = max(node.max_seconds, event.us / 1e6)
        case ev.Asked():
            node.questions += 1
        case ev.EffectStarted():
            node.effects += 1
        case ev.EffectCompleted(usage=Usage() as usage) | ev.Spent(usage=usage):
            node.usage += usage
