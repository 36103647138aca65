"""Time, retries, tokens and cost, by node."""

from collections import deque
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from itertools import takewhile

from msgspec import Struct, field

from eventgraph.core import events as ev
from eventgraph.core.admission import ADMITTED
from eventgraph.core.events import Usage
from eventgraph.core.large import REPLY_BYTES_MAX
from eventgraph.core.showing import bounded
from eventgraph.core.state import PAUSED, Thread, format_1_kind
from eventgraph.debug.costs import event_cost
from eventgraph.debug.diagnosis.activity import tool_error
from eventgraph.debug.files import read_each
from eventgraph.log.access import read_thread
from eventgraph.log.log import Log
from eventgraph.log.reader import ThreadReader, children_in
from eventgraph.log.views import LATEST, Entry, ThreadInfo
from eventgraph.log.workflows import step_names, try_of

_MODEL_RETRIED = "model.retried"
"""The namespace in which a model call logs its provider's retries."""

_NodeKey = tuple[str, tuple[str, ...]]


@bounded
class NodeStats(Struct):
    """What one node's tasks came to. A subgraph's time includes that of its nodes."""

    graph: str
    path: tuple[str, ...]
    """The node, after the hosts of the subgraphs that it is in. A tool or a step follows it."""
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
    waited_seconds: float = 0.0
    """How long it and its calls waited for shared limits. `seconds` includes its calls' waits."""


def stats(log: Log, threads: str | Iterable[str] | None = None) -> list[NodeStats]:
    """One line for each node that has begun, in one thread, in several, or in all.

    Each tool has a line too, as has each step of a workflow. Subagents count with their parent.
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
        self._counted: dict[int, int] = {}
        """For each stored thread, how far its history is counted."""

    def add_thread(self, info: ThreadInfo) -> None:
        reader = read_thread(self._log, info.thread)
        line = [(reader.row.id, reader.length()), *reader.sources()]
        counted = max(min(last, self._counted.get(thread, 0)) for thread, last in line)
        start = reader.outline().thread_at(counted)
        # A call or a child that is under way there can only be counted from its start.
        tasks = (task for _, task in start.tasks())
        if any(t.children or any(e.in_flight for e in t.effects.values()) for t in tasks):
            start = Thread()
        self._add_events(reader, start.position, start=start)
        for thread, last in line:
            self._counted[thread] = max(last, self._counted.get(thread, 0))

    def _add_events(
        self, reader: ThreadReader, after: int = 0, until: int = LATEST, start: Thread | None = None
    ) -> None:
        """The events past `after` and up to `until`, and what their children did.

        It reads on from the state `start`, or else from the first event.
        """
        reader, graph, is_workflow = reader.outline(REPLY_BYTES_MAX), "", False
        if start and start.frames:
            graph, is_workflow = start.top.topology.name, start.top.topology.is_workflow
        entries = reader.entries_with_paths(start.position if start else 0)
        began: dict[tuple[object, ...], datetime] = {}
        children: dict[tuple[ev.Address, str], ThreadReader | None] = {}
        for entry, path in takewhile(lambda e: e[0].position <= until, entries):
            event, nodes = entry.event, tuple([node for node, _ in path])
            if isinstance(event, ev.GraphAdopted):
                topology = reader.topologies(event.digest)
                graph, is_workflow = topology.name, topology.is_workflow
            elif isinstance(event, ev.Forked | ev.Claimed):
                began.clear()  # An end that follows is a source's, or a person's answer.
            elif isinstance(event, ev.ChildStarted):
                children[event.address, event.slot] = reader.child_at(entry.position, event.thread)
            if not (path and entry.position > after and _is_counted(event)):
                continue
            is_new = self._is_new(reader, entry)
            if isinstance(event, ev.EffectEvent) and (is_workflow or _is_tool_call(event)):
                call = *event.address, event.key, event.occurrence
                if isinstance(event, ev.EffectStarted):
                    began[call] = entry.time
                if is_new and call in began:
                    key = graph, (*nodes, *step_names(event.key))
                    self._add_call(key, event, began[call], entry.time, with_usage=is_workflow)
                if is_workflow:
                    continue
            if is_new and is_workflow and (step := _waiting_step(event)):
                _count(self._line((graph, (*nodes, *step_names(step)))), event)
            elif is_new:
                self._add((graph, nodes), event, entry.time)
                if type(event) is ev.ChildAdvanced and not children[event.address, event.slot]:
                    self._add_usage((graph, nodes), event, entry.time)  # The child was deleted.
        if children:
            self._add_children(reader, after, until)

    def _add_children(self, reader: ThreadReader, after: int, until: int) -> None:
        events = ((entry.position, entry.event) for entry in reader.outline().entries())
        for logged in children_in(takewhile(lambda pair: pair[0] <= until, events)):
            child = reader.child_at(logged.position, logged.start.thread)
            if child and logged.position > after:
                self._add_events(child, logged.start.reached, logged.reached)

    def _is_new(self, reader: ThreadReader, entry: Entry) -> bool:
        is_own = entry.position > reader.row.base
        commit = (reader.row if is_own else reader.holder(entry.position)).name, entry.time
        if is_new := entry.position > self._last_seen.get(commit, 0):
            self._last_seen[commit] = entry.position
        return is_new

    def _add_call(
        self,
        key: _NodeKey,
        event: ev.EffectEvent,
        began: datetime,
        time: datetime,
        *,
        with_usage: bool,
    ) -> None:
        """On the line of a workflow's step, or of a tool, whose tokens are on its node's."""
        _count(line := self._line(key), event)
        seconds = max((time - began).total_seconds(), 0.0)
        line.seconds, line.max_seconds = line.seconds + seconds, max(line.max_seconds, seconds)
        if isinstance(event, ev.EffectFailed):
            line.failures += not event.void and event.error != PAUSED
        elif isinstance(event, ev.EffectCompleted):
            has_failed = _is_tool_call(event) and tool_error(event.result) is not None
            line.failures += has_failed
            line.completed += not has_failed
            if with_usage:
                self._add_usage(key, event, time)
        else:
            line.retries += try_of(event.key) > 1

    def _add(self, key: _NodeKey, event: ev.Event, time: datetime) -> None:
        _count(self._line(key), event)
        if isinstance(event, ev.EffectCompleted | ev.Spent):
            self._add_usage(key, event, time)

    def _add_usage(
        self, key: _NodeKey, event: ev.EffectCompleted | ev.Spent | ev.ChildAdvanced, time: datetime
    ) -> None:
        if event.usage is None:
            return
        node = self._line(key)
        node.usage += event.usage
        if key in self._unpriced or (cost := event_cost(event, time)) is None:
            self._unpriced.add(key)
            node.cost = None
        else:
            node.cost = cost + (node.cost or 0)

    def _line(self, key: _NodeKey) -> NodeStats:
        if key not in self.nodes:
            self.nodes[key] = NodeStats(*key)
        return self.nodes[key]


def _is_counted(event: ev.Event) -> bool:
    if isinstance(event, ev.Extension):
        return event.namespace in (_MODEL_RETRIED, ADMITTED)
    return isinstance(event, ev.TaskEvent)


def _waiting_step(event: ev.Event) -> str | None:
    """The key of the effect, if this ends its wait for a limit."""
    match event:
        case ev.Extension(namespace, {"key": str(key)}) if namespace == ADMITTED:
            return key
    return None


def _is_tool_call(event: ev.EffectEvent) -> bool:
    """Only a call's start says its kind, so this goes by its key."""
    return format_1_kind(event.key, None) == "tool"


def _count(node: NodeStats, event: ev.Event) -> None:
    match event:
        case ev.TaskCompleted() | ev.TaskRetried() | ev.TaskFailed():
            node.completed += isinstance(event, ev.TaskCompleted) and not event.instead
            node.retries += isinstance(event, ev.TaskRetried)
            node.failures += isinstance(event, ev.TaskFailed)
            node.seconds += event.us / 1e6
            node.max_seconds = max(node.max_seconds, event.us / 1e6)
        case ev.Asked():
            node.questions += 1
        case ev.EffectStarted():
            node.effects += 1
        case ev.Extension(namespace, {"us": int(us)}) if namespace == ADMITTED:
            node.waited_seconds += us / 1e6
        case ev.Extension(namespace) if namespace == _MODEL_RETRIED:
            node.model_retries += 1
