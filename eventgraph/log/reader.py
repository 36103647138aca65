"""The thread reader: a stored thread as events, as states, as steps, and with its relatives.

Everything that reads a thread does it through a `ThreadReader`, and all folding of stored events
goes through one loop, `ThreadReader._fold`. In this example the node "count" adds 2 to an input:

    >>> reader = read_thread(log, "t")
    >>> for each in reader.walk():
    ...     for applied in each.writes:
    ...         print(each.event.type, applied.task, applied.old.value, "->", applied.new.value)
    input None 0 -> 1
    step ('count', None) 1 -> 3
    >>> [path for entry, path in reader.entries_with_paths() if entry.event.type == "started"]
    [(('count', None),)]
    >>> reader.fold(at=0).thread.top.channels.cells["total"].value
    1

    To get                                             Call
    the events, with no fold                           `entries`, `entries_with_paths`
    each event with its writes and the state after it  `walk`
    each event with the whole state before it          `follow`
    the state at a step, a checkpoint or the end       `fold`, `fold_with_status`
    the state at a position                            `thread_at`, `advance`
    the state after each commit, without snapshots     `fold_commits`
    summaries                                          `steps`, `effects`, `workflow_steps`
    relatives                                          `children`, `child_at`, `callers`, `sources`
    any of these without reading large values          `outline`, first

A reader checks the hash chain as it goes, and raises `CorruptLog` on reaching damage, not before.
It keeps no position of its own, so OS threads can share one, and each read sees the latest commit.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

import msgspec
from msgspec import Struct

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import CorruptLog, InvalidArgument, UnknownCheckpoint, ValidationError
from eventgraph.core.events import Event
from eventgraph.core.fold import AppliedWrite, TopologyLookup, apply, settled_status
from eventgraph.core.showing import bounded
from eventgraph.core.state import LoggedChild, Thread, effect_slot
from eventgraph.core.status import FINISHED, Status
from eventgraph.core.topology import Topology, digest_of
from eventgraph.log.fork_points import ForkPoints
from eventgraph.log.lineage import Lineage
from eventgraph.log.snapshots import Prefixes
from eventgraph.log.store import (
    Commit,
    ReadStore,
    Store,
    ThreadRow,
)
from eventgraph.log.views import LATEST, Entry, Step, checkpoint_id, parse_checkpoint_id, to_time
from eventgraph.log.workflows import WorkflowSteps


class Topologies:
    """The topologies of a log. Call it with a digest to get one."""

    def __init__(self, store: ReadStore) -> None:
        self._store = store
        self._known: dict[str, Topology] = {}
        self.texts: dict[str, bytes] = {}
        """The JSON of each offered topology, to be stored with the event that names it."""

    def offer(self, topology: Topology) -> str:
        """Make a topology available to this log's threads. Returns its digest."""
        text = msgspec.json.encode(topology)
        digest = digest_of(text)
        self._known[digest], self.texts[digest] = topology, text
        return digest

    def __call__(self, digest: str) -> Topology:
        if digest not in self._known:
            text = self._store.topology(digest)
            if text is None or digest_of(text) != digest:
                raise CorruptLog(
                    f"The stored graph {digest!r} is missing or damaged. An engine built on the "
                    "same graph can still open its threads."
                )
            self._known[digest] = msgspec.json.decode(text, type=Topology)
        return self._known[digest]


MALFORMED = (LookupError, TypeError, ValueError, AttributeError, StopIteration, AssertionError)
"""What the fold raises on an event that does not follow from those before it."""

TaskPath: TypeAlias = tuple[ev.TaskKey, ...]
"""A task, after the tasks that host its subgraph, from the outermost down."""

_NO_CHANNELS = Channels({})
_MAY_NAME_TASK = (ev.TaskEvent, ev.ChannelWritten, ev.Extension, ev.FilesChanged)
_MAY_DISCARD_WRITES = frozenset({ev.TaskFailed, ev.Abandoned, ev.Claimed})


class Folded(Struct):
    """A folded thread, with what a journal needs to go on from there."""

    thread: Thread
    hash: bytes = b""
    """The hash of the commit that holds the last event folded."""
    time_us: int = 0
    event_bytes: int = 0
    large_bytes: int = 0
    """How much was read after the snapshot, of events and of their large values."""
    prefixes: Prefixes = {}
    """What the thread's own snapshots hold of its lists."""
    is_chained: bool = False
    """It is a fork of a fork, and was read through those for lack of a snapshot of its own."""


class FoldedCommit(NamedTuple):
    thread: Thread
    commit: Commit
    events: Sequence[Event]
    large_bytes: int
    """The size of the large values in its events."""


class FoldedEvent(Struct, frozen=True):
    """An event with all that the fold knows of it. The first four fields are those of `Entry`."""

    position: int
    step: int
    time: datetime
    event: Event
    path: TaskPath
    """The path of its task or, for an event of no task, of its subgraph's host, if any."""
    writes: list[AppliedWrite]
    """The writes that took effect with it. Only inputs, step commits and updates have any."""
    before: Channels
    """The channels of the event's scope. These and `after` never change, so they can be kept."""
    after: Channels
    thread: Thread
    """The whole state just after it. A walk has one such object, which the next event changes."""


@bounded
@dataclass
class EffectRecord:
    """One call of an effect. With no `end` it is under way, or in doubt."""

    position: int
    step: int
    start: ev.EffectStarted
    kind: ev.EffectKind
    stored_arguments: Wire
    end: ev.EffectCompleted | ev.EffectFailed | None = None

    @property
    def node(self) -> str:
        return self.start.node

    @property
    def key(self) -> str:
        return self.start.key

    @property
    def args(self) -> list[Any]:
        return list(plain(self.stored_arguments["args"]))

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(plain(self.stored_arguments["kwargs"]))

    @property
    def result(self) -> Any:
        """The result as plain data, or None unless the call completed."""
        return plain(self.end.result) if isinstance(self.end, ev.EffectCompleted) else None


class ChildRecord(LoggedChild):
    """A logged child, with how it last stood and the tokens that it has used."""

    status: Status = Status.RUNNING
    tokens: int = 0


class ThreadReader(Lineage):
    """One thread, with the history that it inherits. `row` is as it was when this was made."""

    _store: Store

    def __init__(self, store: Store, topologies: TopologyLookup, row: ThreadRow) -> None:
        super().__init__(store, row)
        self.topologies = topologies

    # Events, without a fold.

    def entries(self, after: int = 0) -> Iterator[Entry]:
        """The events past position `after`."""
        step = None
        for commit, events in self.read(after + 1):
            if step is None:
                step = self._step_before(commit.position)
            time = to_time(commit.time_us)
            for position, event in enumerate(events, commit.position):
                step = ends_step(event) or step
                if position > after:
                    yield Entry(position, step + _is_inside_step(event), time, event)

    def entries_with_paths(self, after: int = 0) -> Iterator[tuple[Entry, TaskPath]]:
        """Like `entries`, each with the path that `FoldedEvent.path` describes."""
        hosts: dict[int, TaskPath] = {}
        for entry in self.entries(after):
            yield entry, self._path(entry.position, entry.event, hosts)

    def _step_before(self, position: int) -> int:
        before = self.commit_at(position - 1)
        if before is None or before.last < position:
            return before.step if before else 0
        # The fork point is inside that commit, whose step may be one that the fork never took.
        *_, last = islice(self.outline().entries(before.position - 1), position - before.position)
        return last.step - _is_inside_step(last.event)

    def _path(self, position: int, event: Event, hosts: dict[int, TaskPath]) -> TaskPath:
        """`hosts` remembers the path of each open scope's host, from one event to the next."""
        path: TaskPath = ()
        if (scope := event.scope) != ev.TOP:
            path = hosts.get(scope) or self._read_host(scope, position, hosts)
        elif type(event) is ev.StepCommitted:
            hosts.clear()
        if isinstance(event, _MAY_NAME_TASK) and event.node is not None:
            path = (*path, (event.node, event.send))
            if type(event) is ev.SubgraphEntered:
                hosts[position] = path
        return path

    def _read_host(self, scope: int, used_at: int, hosts: dict[int, TaskPath]) -> TaskPath:
        """A scope is the position of the event that opened it, which may precede what was read."""
        opening = next(self.outline().entries(scope - 1)).event if 0 < scope < used_at else None
        return self._path(scope, opening, hosts) if type(opening) is ev.SubgraphEntered else ()

    # The state at one place.

    def fold(self, at: int | str | None = None) -> Folded:
        """The thread at a step number, at a checkpoint id, or at its end for None."""
        position, step = self._target(at)
        thread, prefixes = self._nearest_snapshot(position, step)
        folded = Folded(thread or Thread(), prefixes=prefixes)
        if (base := self.row.base) and folded.thread.position <= base <= position:
            folded.is_chained = self.holder(base).parent is not None
        if self._fold_until(folded, position, step) or at is None:
            return folded
        raise self._not_reached(at, folded.thread)

    def fold_with_status(self, at: int | str | None = None) -> tuple[Folded, Status]:
        """Like `fold`, with the status to show: a thread whose runner is dead has crashed."""
        reached = None
        while True:
            folded = self.fold(at)
            thread = folded.thread
            if thread.owner is None:
                return folded, thread.status
            alive = self._store.is_alive(thread.owner)
            if alive and at is None:
                return folded, Status.RUNNING
            if self.length() == thread.position and not alive:
                return folded, Status.CRASHED
            if at is not None:
                settled = settled_status(thread)
                return folded, settled if settled in FINISHED else Status.RUNNING
            if thread.position == reached:
                raise self.disorder(thread.position + 1)
            reached = thread.position  # The runner did not die: it finished during the fold.

    def thread_at(self, position: int) -> Thread:
        """The state just after the event at `position`. At 0 it is empty."""
        return self.fold(checkpoint_id(self.name, position)).thread if position else Thread()

    def advance(self, thread: Thread, position: int) -> None:
        """Fold an earlier state of this thread on to `position`, or to the end if that is first."""
        if thread.position < position:
            self._fold_until(Folded(thread), position, LATEST)

    def fold_on(self, thread: Thread) -> Folded:
        """Fold an earlier state of this thread on to its end."""
        self._fold_until(folded := Folded(thread), LATEST, LATEST)
        return folded

    def _target(self, at: int | str | None) -> tuple[int, int]:
        """The position and the step to stop at, whichever is not LATEST."""
        if at is None:
            return LATEST, LATEST
        if type(at) is not int and not isinstance(at, str):
            raise InvalidArgument(f"`at` is a step number or a checkpoint id, not {at!r}.")
        if isinstance(at, int) and at >= 0:
            if at and self.is_workflow():
                return self._workflow_checkpoint(at), LATEST
            return LATEST, min(at, LATEST)
        parsed = parse_checkpoint_id(at)
        if parsed and self.shares(*parsed):
            return parsed[1], LATEST
        raise UnknownCheckpoint(
            f"{at!r} is no place in thread {self.name!r}. Give a step number from 0 up, or one of "
            f"its checkpoint ids, such as {checkpoint_id(self.name, 1)!r}.",
            thread=self.name,
            at=at,
        )

    def _workflow_checkpoint(self, step: int) -> int:
        read = WorkflowSteps(self.name)
        try:
            self.outline().workflow_steps(read)
        except CorruptLog:
            if step >= len(read.steps):
                raise
        if step >= len(read.steps):
            raise self._not_reached(step, read.thread)
        return read.steps[step].last

    def _not_reached(self, at: int | str, end: Thread) -> UnknownCheckpoint:
        name, last = self.name, checkpoint_id(self.name, end.position)
        return UnknownCheckpoint(
            f"Thread {name!r} has not reached {'step ' * isinstance(at, int)}{at!r}. It has steps "
            f"0 to {end.shown_step}, and its last checkpoint is {last!r}.",
            thread=name,
            at=at,
        )

    def _fold_until(self, folded: Folded, position: int, step: int) -> bool:
        """Fold up to `position` or the commit of `step`. False if the thread ends before both."""
        thread, unpacker = folded.thread, self.unpacker()
        unpacker.reads_files = False
        # Start at the commit that is already folded, for its hash, and to check the chain from it.
        for commit, events in self.read(max(thread.position, 1), unpacker):
            folded.hash, folded.time_us = commit.hash, commit.time_us
            folded.event_bytes += len(commit.events)
            folded.large_bytes = unpacker.loaded_bytes
            if commit.position <= thread.position or commit.last > position:
                first = commit.position - 1
                events = events[thread.position - first : position - first]
            if commit.step >= step and step in (ends := [ends_step(event) for event in events]):
                self._fold(thread, events[: ends.index(step) + 1])
                return True
            self._fold(thread, events)
            if thread.position == position:
                return True
        return False

    def _fold(
        self, thread: Thread, events: Sequence[Event], applied: list[AppliedWrite] | None = None
    ) -> None:
        topologies = self.topologies
        try:
            for event in events:
                apply(thread, event, topologies, applied)
        except MALFORMED as error:
            problem = f"it does not follow from what precedes it ({error!r})"
            raise self.damage(thread.position, problem) from error
        except CorruptLog:  # A graph is missing. A redaction replaces one, and the event too.
            if event not in (entry.event for entry in islice(self.entries(thread.position - 1), 1)):
                raise self.redacted() from None
            raise

    # Events together with states.

    def walk(
        self, after: int | Thread = 0, *, only: tuple[type[Event], ...] = (Event,)
    ) -> Iterator[FoldedEvent]:
        """The events past a position, each with its writes and the state around it.

        `after` may also be a state of this thread, which is then folded on. Events of other types
        than `only` are folded in bulk and left out, which is about twice as fast.
        """
        if isinstance(after, Thread):
            thread = after
        else:
            self.advance(thread := self.snapshot(after, LATEST) or Thread(), after)
            if thread.position < after:
                return
        stops: tuple[type[Event], ...] = (*only, ev.SubgraphEntered)
        hosts: dict[int, TaskPath] = {}
        unpacker = self.unpacker()
        unpacker.reads_files = issubclass(ev.FilesChanged, only)
        for commit, events in self.read(thread.position + 1, unpacker):
            folded, time = thread.position + 1 - commit.position, None
            for index, event in enumerate(events):
                if isinstance(event, stops) and index >= folded:
                    if index > folded:
                        self._fold(thread, events[folded:index])
                    folded, time = index + 1, time or to_time(commit.time_us)
                    each = self._fold_one(thread, event, time, hosts)
                    if isinstance(event, only):
                        yield each
            self._fold(thread, events[folded:])

    def _fold_one(
        self, thread: Thread, event: Event, time: datetime, hosts: dict[int, TaskPath]
    ) -> FoldedEvent:
        frames, scope = thread.frames, event.scope
        writes: list[AppliedWrite] = []
        before = frames[scope].channels if scope in frames else _NO_CHANNELS
        self._fold(thread, (event,), writes)
        after = frames[scope].channels if scope in frames else _NO_CHANNELS
        position = thread.position
        step = thread.shown_step if thread.is_workflow else thread.step + _is_inside_step(event)
        path = self._path(position, event, hosts)
        return FoldedEvent(position, step, time, event, path, writes, before, after, thread)

    def follow(self, thread: Thread) -> Iterator[Entry]:
        """The events after the state `thread`. Each is folded into it when the next is asked for.

        So while the caller looks at an event, `thread` is the whole state just before it.
        """
        for entry in self.entries(thread.position):
            yield entry
            self._fold(thread, (entry.event,))

    def fold_commits(
        self, start: Thread | None = None, points: ForkPoints[Thread] | None = None
    ) -> Iterator[FoldedCommit]:
        """Each commit of the thread's own, with the state just after it. No snapshot is used.

        `start` is the state at its fork point. It leaves with `points` what its own forks need.
        """
        thread, unpacker = start or Thread(), self.unpacker()
        for commit, events in self.read(thread.position + 1, unpacker):
            large_bytes, unpacker.loaded_bytes = unpacker.loaded_bytes, 0
            for run in points.runs(self, commit, events, thread) if points else [events]:
                self._fold(thread, run)
            if thread.position > self.row.base:
                yield FoldedCommit(thread, commit, events, large_bytes)

    def steps(self) -> Iterator[Step]:
        """The first input and then each committed step, with the channels that it wrote.

        Folding would double the time that this takes. So a step's writes are listed as they were
        logged, unless a failure or a new call came between them and the commit. Some may then have
        been discarded, and the fold says which took effect.
        """
        thread, has_input, must_fold = Thread(), False, False
        written: dict[str, None] = {}
        skipped: dict[ev.Address, str] = {}
        for commit, events in self.outline().read():
            for position, event in enumerate(events, commit.position):
                if type(event) is ev.ChannelWritten:
                    if event.scope == ev.TOP and (event.node is not None or not has_input):
                        written[event.channel] = None
                elif type(event) in _MAY_DISCARD_WRITES:
                    must_fold = bool(written)
                    if type(event) is ev.TaskFailed:  # A reducer may have refused its fallback.
                        skipped.pop(event.address, None)
                    elif type(event) is ev.Abandoned:
                        skipped.clear()
                elif type(event) is ev.TaskCompleted and event.instead:
                    skipped[event.address] = ev.task_name(event.node, event.send)
                elif isinstance(event, ev.Routed) and event.scope == ev.TOP:
                    if isinstance(event, ev.StepCommitted) or not has_input:
                        if must_fold:
                            written = self._channels_written(thread, position, event)
                        step = event.step if isinstance(event, ev.StepCommitted) else 0
                        trace = event.trace if isinstance(event, ev.StepCommitted) else []
                        place = checkpoint_id(self.name, position), to_time(commit.time_us)
                        gone = [
                            skipped[a] for a in sorted(skipped, key=lambda a: (a[1] or 0, a[0]))
                        ]
                        yield Step(step, trace, list(written), event.next, *place, gone)
                    has_input, must_fold, written, skipped = True, False, {}, {}

    def is_workflow(self) -> bool:
        """Whether the thread began as a workflow's. It is read only up to its first input."""
        is_workflow = False
        with suppress(CorruptLog):  # Whatever is read next reports it.
            for _, events in self.outline().read(first_page=1):
                for graph in (event for event in events if type(event) is ev.GraphAdopted):
                    is_workflow = self.topologies(graph.digest).is_workflow
                if any(type(event) not in (ev.GraphAdopted, ev.MetadataSet) for event in events):
                    break
        return is_workflow

    def workflow_steps(
        self, read: WorkflowSteps | None = None, *, until: int = LATEST
    ) -> WorkflowSteps:
        """A workflow's steps. Given those that were `read` earlier, it adds what has come since."""
        read = read or WorkflowSteps(self.name)
        thread = read.thread
        for entry in islice(self.entries(thread.position), max(until - thread.position, 0)):
            self._fold(thread, (entry.event,))
            read.take(entry.event, entry.time)
        is_alive = thread.owner is not None and self._store.is_alive(thread.owner)
        if not is_alive and thread.position == self.length():
            read.stop("running")
        return read

    def _channels_written(self, thread: Thread, position: int, event: Event) -> dict[str, None]:
        """Fold `thread` on through `event`, which is at `position`."""
        applied: list[AppliedWrite] = []
        self.outline().advance(thread, position - 1)
        self._fold(thread, (event,), applied)
        return {each.write.channel: None for each in applied}

    def effects(self, after: int = 0) -> Iterator[EffectRecord]:
        """The effects begun past `after`, in the order of their starts, each once it has ended."""
        queue: deque[EffectRecord] = deque()
        unended: dict[tuple[object, ...], EffectRecord] = {}
        step = 0
        for each in self.walk(after, only=(ev.EffectEvent, ev.Abandoned)):
            if (begun := each.thread.step + _is_inside_step(each.event)) != step:
                step, unended = begun, {}  # What an earlier step left in doubt will never end.
                yield from queue
                queue.clear()
            if isinstance(event := each.event, ev.EffectEvent):
                slot = effect_slot(event.key, event.occurrence)
                name = *event.address, slot
                if isinstance(event, ev.EffectStarted):
                    task = each.thread.frames[event.scope].task(event.node, event.send)
                    assert task is not None
                    call = task.effects[slot].kind, task.effects[slot].arguments
                    unended[name] = EffectRecord(each.position, each.step, event, *call)
                    queue.append(unended[name])
                elif isinstance(event, ev.EffectCompleted | ev.EffectFailed) and name in unended:
                    unended.pop(name).end = event
            while queue and queue[0].end:
                yield queue.popleft()
        yield from queue

    # Relatives.

    def is_living(self) -> bool:
        """False for a deleted thread, which is only kept for its forks to stand on."""
        named = self._store.find(self.name)
        return named is not None and named.id == self.row.id

    def callers(self) -> list[ThreadRow]:
        """The thread that delegated to this one, then the one above that, and so on."""
        return callers_of(self._store, self.row)

    def has_workspace(self) -> bool:
        """False too if the thread is damaged, which whatever is read next reports."""
        with suppress(CorruptLog):
            return self.outline().fold().thread.workspace is not None
        return False

    def caller(self) -> "ThreadReader | None":
        """The thread that delegated to this one."""
        rows = self.callers()
        return ThreadReader(self._store, self.topologies, rows[0]) if rows else None

    def check_not_delegated(self) -> None:
        """Raise `ValidationError` for a delegated child, which only its parent may change."""
        check_not_delegated(self._store, self.row)

    def logged_children(self) -> list[ChildRecord]:
        """What the thread has logged of each child, over its whole history."""
        commits = (enumerate(events, commit.position) for commit, events in self.outline().read())
        return children_in(chain.from_iterable(commits))

    def children(self) -> Iterator[tuple[LoggedChild, "ThreadReader"]]:
        """The children that it owns and that are stored. A fork's may be deleted threads."""
        for logged in self.logged_children():
            child = self.child_at(logged.position)
            # A fork taken before a child's first commit has no share in that child.
            if child and (logged.reached or child.row.caller == self.row.id):
                yield logged, child

    def child_at(self, position: int, named: str | None = None) -> "ThreadReader | None":
        """The child begun at `position`: its own, an ancestor's, or else the thread `named`."""
        row = self.child(position) or (self._store.find(named) if named else None)
        return ThreadReader(self._store, self.topologies, row) if row else None


def children_in(events: Iterable[tuple[int, Event]]) -> list[ChildRecord]:
    """What these events, each with its position, say of children. They begin at a step's start."""
    found: list[ChildRecord] = []
    latest: dict[tuple[object, ...], ChildRecord] = {}
    for position, event in events:
        if not isinstance(event, ev.ChildEvent):
            continue
        slot = *event.address, event.slot
        if isinstance(event, ev.ChildStarted):
            latest[slot] = ChildRecord(position, event, event.reached)
            found.append(latest[slot])
        elif isinstance(event, ev.ChildAdvanced):
            child = latest[slot]
            child.reached, child.status = event.reached, Status.RUNNING
            child.tokens += (event.usage.total_tokens or 0) if event.usage else 0
        elif isinstance(event, ev.ChildStopped):
            latest[slot].status = event.status
    return found


def callers_of(store: ReadStore, row: ThreadRow) -> list[ThreadRow]:
    """`ThreadReader.callers`, also for a thread that is too damaged to have a reader."""
    caller = store.row(row.caller) if row.caller and row.caller < row.id else None
    return [caller, *callers_of(store, caller)] if caller else []


def check_not_delegated(store: ReadStore, row: ThreadRow) -> None:
    if callers := callers_of(store, row):
        raise ValidationError(
            f"Thread {row.name!r} is a delegated child, so it can only be read or forked. Run, "
            f"answer or delete {callers[-1].name!r} instead. Nothing was stored.",
            thread=row.name,
        )


def ends_step(event: Event) -> int | None:
    """The step of the thread's own graph that this event commits. An input gives 0."""
    if isinstance(event, ev.Routed) and event.scope == ev.TOP:
        return event.step if isinstance(event, ev.StepCommitted) else 0
    return None


def _is_inside_step(event: Event) -> bool:
    return (isinstance(event, _MAY_NAME_TASK) and event.node is not None) or event.scope != ev.TOP
