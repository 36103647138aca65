"""Time, retries, tokens and cost, by node."""

from collections import deque
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal

from msgspec import Struct, field

from eventgraph.core import events as ev
from eventgraph.core.events import Usage
from eventgraph.core.large import REPLY_BYTES_MAX
from eventgraph.core.state import PAUSED
from eventgraph.debug.costs import event_cost
from eventgraph.debug.files import read_each
from eventgraph.log.access import read_thread
from eventgraph.log.log import Log
from eventgraph.log.reader import ThreadReader
from eventgraph.log.views import Entry, ThreadInfo
from eventgraph.log.workflows import step_names, try_of

_MODEL_RETRIED = "model.retried"
"""The namespace in which a model call logs its provider's retries."""

_NodeKey = tuple[str, tuple[str, ...]]


class NodeStats(Struct):
    """What one node's tasks came to. A subgraph's time includes that of its nodes."""

    graph: str
    path: tuple[str, ...]
    """The node, after the hosts of the subgraphs that it is in. A workflow's steps follow it."""
    completed: int = 0
    retries: int = 0
    failures: int = 0
    questions: int = 0
    effects: int = 0
    seconds: float = 0.0
    """The time of the attempts that completed or failed. The log has none for one that paused."""
    max_seconds: float = 0.0
    usage: Usage = field(default_factory=Usage)
    """The tokens of its own calls. A subagent's are on the lines of that agent's nodes."""
    cost: Decimal | None = None
    """In US dollars. None if it called no model, or the cost of any call is not known."""
    model_retries: int = 0
    """The attempts that providers made again within its model calls."""


def stats(log: Log, threads: str | Iterable[str] | None = None) -> list[NodeStats]:
    """One line for each node that has begun, in one thread, in several, or in all.

    A workflow has a line for each of its steps too, by name.
    What several of the threads share through forking is counted once.
    """
    tally = _Tally(log)
    deque(read_each(log, threads, tally.add_thread), maxlen=0)
    return [tally.nodes[key] for key in sorted(tally.nodes)]


class _Tally:
    """Counts each event once, however often its thread or a fork of that is added."""

    def __init__(self, log: Log) -> None:
        self.nodes: dict[_NodeKey, NodeStats] = {}
        self._log = log
        self._unpriced: set[_NodeKey] = set()
        # A commit is known by its thread's name and its time, which an import's copy has too.
        self._last_seen: dict[tuple[str, datetime], int] = {}

    def add_thread(self, info: ThreadInfo) -> None:
        reader, graph = read_thread(self._log, info.thread).outline(REPLY_BYTES_MAX), ""
        is_workflow, began = False, dict[tuple[object, ...], datetime]()
        for entry, path in reader.entries_with_paths():
            if isinstance(event := entry.event, ev.GraphAdopted):
                topology = reader.topologies(event.digest)
                graph, is_workflow = topology.name, topology.is_workflow
            elif is_workflow and isinstance(event, ev.EffectEvent):
                call = *event.address, event.key, event.occurrence
                if isinstance(event, ev.EffectStarted):
                    began[call] = entry.time
                if call in began and self._is_new(reader, entry):
                    names = *(node for node, _ in path), *step_names(event.key)
                    self._add_step((graph, names), event, began[call], entry.time)
            elif isinstance(event, ev.TaskEvent) or (path and _is_model_retry(event)):
                if self._is_new(reader, entry):
                    self._add((graph, tuple([node for node, _ in path])), event, entry.time)
            elif is_workflow and isinstance(event, ev.Forked | ev.Claimed):
                began.clear()  # An end that follows is a source's, or a person's answer.

    def _is_new(self, reader: ThreadReader, entry: Entry) -> bool:
        is_own = entry.position > reader.row.base
        commit = (reader.row if is_own else reader.holder(entry.position)).name, entry.time
        if is_new := entry.position > self._last_seen.get(commit, 0):
            self._last_seen[commit] = entry.position
        return is_new

    def _add_step(
        self, key: _NodeKey, event: ev.EffectEvent, began: datetime, time: datetime
    ) -> None:
        self._add(key, event, time)
        step, seconds = self.nodes[key], max((time - began).total_seconds(), 0.0)
        step.seconds, step.max_seconds = step.seconds + seconds, max(step.max_seconds, seconds)
        if isinstance(event, ev.EffectFailed):
            step.failures += not event.void and event.error != PAUSED
        elif isinstance(event, ev.EffectCompleted):
            step.completed += 1
        else:
            step.retries += try_of(event.key) > 1

    def _add(self, key: _NodeKey, event: ev.Event, time: datetime) -> None:
        if key not in self.nodes:
            self.nodes[key] = NodeStats(*key)
        _count(node := self.nodes[key], event)
        if isinstance(event, ev.EffectCompleted | ev.Spent) and event.usage is not None:
            node.usage += event.usage
            if key in self._unpriced or (cost := event_cost(event, time)) is None:
                self._unpriced.add(key)
                node.cost = None
            else:
                node.cost = cost + (node.cost or 0)


def _is_model_retry(event: ev.Event) -> bool:
    return isinstance(event, ev.Extension) and event.namespace == _MODEL_RETRIED


def _count(node: NodeStats, event: ev.Event) -> None:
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
        case ev.Extension():
            node.model_retries += 1
