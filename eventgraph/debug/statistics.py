"""Time, retries and tokens, by node."""

from collections.abc import Iterable

from msgspec import Struct, field

from eventgraph.core import events as ev
from eventgraph.core.events import Usage
from eventgraph.log.log import Log
from eventgraph.log.reader import Lineage

Path = tuple[str, ...]


class NodeStats(Struct):
    """What one node's tasks came to. A subgraph's time includes that of its nodes."""

    graph: str
    path: Path
    """The node, after the hosts of the subgraphs that it is in."""
    completed: int = 0
    retries: int = 0
    failures: int = 0
    questions: int = 0
    effects: int = 0
    seconds: float = 0.0
    """Of the attempts that completed or failed. The log has no time for one that paused."""
    max_seconds: float = 0.0
    usage: Usage = field(default_factory=Usage)


def stats(log: Log, threads: str | Iterable[str] | None = None) -> list[NodeStats]:
    """One line for each node that has begun, in one thread, in several, or in all.

    What several of the threads share through forking is counted once.
    """
    if threads is None:
        threads = [info.thread for info in log.threads()]
    lineages = map(log._threads.lineage, [threads] if isinstance(threads, str) else threads)
    tally = _Tally(log)
    for lineage in sorted(lineages, key=lambda each: each.row.id):
        tally.add(lineage)
    return sorted(tally.nodes.values(), key=lambda node: (node.graph, node.path))


class _Tally:
    def __init__(self, log: Log) -> None:
        self.nodes: dict[tuple[str, Path], NodeStats] = {}
        self._topologies = log._threads.topologies
        self._counted: dict[bytes, int] = {}
        """How many events of each commit. A fork may hold only the first few."""

    def add(self, lineage: Lineage) -> None:
        graph = ""
        hosts: dict[int, Path] = {ev.TOP: ()}
        for commit, events in lineage.read():
            counted = self._counted.get(commit.hash, 0)
            self._counted[commit.hash] = max(counted, len(events))
            for index, event in enumerate(events):
                if isinstance(event, ev.GraphAdopted):
                    graph = self._topologies(event.digest).name
                elif isinstance(event, ev.TaskEvent):
                    path = (*hosts[event.scope], event.node)
                    if isinstance(event, ev.SubgraphEntered):
                        hosts[commit.position + index] = path
                    elif index >= counted:
                        if (graph, path) not in self.nodes:
                            self.nodes[graph, path] = NodeStats(graph, path)
                        _count(self.nodes[graph, path], event)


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
        case ev.EffectCompleted(usage=Usage() as usage):
            node.usage += usage
