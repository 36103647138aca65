"""The stream of a run that somebody else runs, made from the thread's events.

An `AttachedReader` folds the thread on by itself, and has its `Wording` word each event: as
`stream` would have, or in a server's protocol. It never waits: `follow` does, by blocking, and
`AsyncEngine.attach` by awaiting.

Each event has a `position`, from which a later reader goes on:

    "41"    the log's event 41
    "41.7"  the seventh value of progress after event 41

Progress reaches a reader in the runner's process before it is stored, so a crash may lose some that
was seen, and other events then take its places in the log. That is why progress is counted from
the last other event, which is always stored.
"""

import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Generic, NamedTuple, Never, Protocol, Self, TypeAlias, TypeVar

from msgspec.structs import force_setattr, replace

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import (
    InvalidArgument,
    RunCancelled,
    UnknownCheckpoint,
    UnknownThread,
    WaitTimeout,
)
from eventgraph.core.state import Frame, Thread, due_us, effect_slot
from eventgraph.core.status import BROKEN, FINISHED, Status
from eventgraph.engine.results import (
    TOOL_CALL,
    NodeCompleted,
    NodeErrored,
    NodeProgress,
    NodeRetry,
    NodeSkipped,
    NodeStarted,
    RunResult,
    StepCompleted,
    StreamEvent,
    SubgraphEvent,
    ToolCompleted,
    ToolStarted,
    last_event,
)
from eventgraph.engine.upgrades import as_declared
from eventgraph.engine.values import LazyState, StateReader, private_copy
from eventgraph.graph.program import Program, Subgraph
from eventgraph.log.access import following, journals_of, read_thread
from eventgraph.log.ctrl_c import WAIT_SLICE_S
from eventgraph.log.following import Tail, ThreadFollower
from eventgraph.log.journal import Journal
from eventgraph.log.log import Log
from eventgraph.log.reader import Folded, FoldedEvent
from eventgraph.log.views import parse_checkpoint_id, run_id, to_seconds
from eventgraph.log.waiting import Seen, worker_continues

Position: TypeAlias = str | int | Seen
"""A stream event's `position`, the position of an event in the log, or a state or result."""

_POSITION = re.compile(r"([0-9]{1,18})(?:\.([0-9]{1,18}))?")
_RUN = re.compile(r"r([1-9][0-9]{0,17})")
_FROM_OUTSIDE = ev.MetadataSet, ev.Mailed, ev.Enqueued, ev.CancelRequested, ev.Extension
"""The events that reach a paused thread, and leave it as it stands."""
_BATCH_EVENTS = 256
"""How many events a reader holds for its consumer."""


T_co = TypeVar("T_co", covariant=True)
Place: TypeAlias = tuple[int, int]
"""A position: the last event that is no progress, and how many values of progress came since."""


class Wording(Protocol[T_co]):
    """What a reader is told. Each call takes the thread as it is just after the event."""

    @property
    def awaits_mail(self) -> bool:
        """Whether the stream stays open while its run waits for mail with no time-out."""

    def event(self, folded: FoldedEvent) -> Iterable[T_co]: ...

    def progress(self, thread: Thread, task: ev.Address, value: Wire, place: Place) -> T_co: ...

    def end(self, thread: Thread, status: Status, place: Place) -> Iterable[T_co]: ...


class AttachedReader(Generic[T_co]):
    """One reader's place in a thread. Making it checks the call, and `read` blocks on the log."""

    def __init__(
        self,
        log: Log,
        name: str,
        wording: Wording[T_co],
        after: Position | None = None,
        run: str | None = None,
        timeout: float | timedelta | None = None,
    ) -> None:
        self._log, self._name, self._wording = log, name, wording
        self._timeout_s = inf if timeout is None else to_seconds("timeout", timeout)
        self._reader = read_thread(log, name)
        self._length = self._reader.length()
        self._place = None if after in (None, "") else self._checked(after)
        self._run = 0 if run is None else self._checked_run(run)
        self._thread: Thread | None = None
        self._unread: Iterator[T_co] | None = None
        self._anchor = self._stored = self._sent = 0
        """The last event that is no progress, and how many values since were read, and given."""
        self._has_news = False
        """Whether the reader has yet to be told how the thread stands."""
        self._heard_at = monotonic()
        self.has_ended = False

    def _checked(self, after: Any) -> tuple[int, int]:
        checkpoint = parse_checkpoint_id(getattr(after, "checkpoint_id", after))
        if checkpoint and self._reader.shares(*checkpoint):
            after = checkpoint[1]
        found = _POSITION.fullmatch(str(after)) if type(after) in (str, int) else None
        if found is None:
            raise InvalidArgument(
                f"`after` is the `position` of an event of thread {self._name!r}, such as '41', or "
                f"a state or result of it, not {after!r:.80}.",
                thread=self._name,
            )
        if int(found[1]) > self._length:
            raise UnknownCheckpoint(
                f"Thread {self._name!r} has not reached position {found[0]}. Attach without "
                "`after`, to read its latest run from the start.",
                thread=self._name,
                at=found[0],
            )
        return int(found[1]), int(found[2] or 0)

    def _checked_run(self, run: str) -> int:
        found = _RUN.fullmatch(run) if isinstance(run, str) else None
        if found and (position := int(found[1])) <= self._length:
            match next(self._reader.outline().entries(position - 1)).event:
                case ev.Submitted() | ev.Enqueued() | ev.Resumed():
                    return position
                case ev.TurnStarted() if self._reader.outline().thread_at(position).run == position:
                    return position
        message = f"Thread {self._name!r} has no run {run!r:.80}. `log.runs` lists those it has."
        raise InvalidArgument(message, thread=self._name)

    @contextmanager
    def following(self, wake: Callable[[], object]) -> Iterator[ThreadFollower]:
        self._follower, self._heard_at = ThreadFollower(self._reader.row.id, wake), monotonic()
        with following(self._log, self._follower):
            yield self._follower

    @property
    def must_read(self) -> bool:
        return self._follower.is_behind or self._unread is not None

    def read(self) -> list[T_co]:
        """The next events from the log. An error is raised once those before it are given."""
        if self._unread is None:
            self._follower.is_behind = False
            self._unread = self._stored_events()
        batch: list[T_co] = []
        try:
            for event in self._unread:
                batch.append(event)
                if len(batch) == _BATCH_EVENTS:
                    return batch
        except Exception as error:
            if not batch:
                raise
            self._unread = _raising(error)
            return batch
        self._unread = None
        return batch

    def unstored(self) -> list[T_co]:
        """The next progress of a run in this process. It does not block."""
        thread = self._thread
        if thread is None or self._unread or not self._is_wanted(thread):
            return []
        return [told for tail in self._follower.tails for told in self._from_tail(thread, tail)]

    def _from_tail(self, thread: Thread, tail: Tail) -> list[T_co]:
        if tail.after != self._anchor and tail.begins != thread.position:
            return []  # Something that is not stored yet comes first.
        first = self._sent - (tail.stored if tail.after == self._anchor else self._stored)
        values = tail.values[first : first + _BATCH_EVENTS] if first >= 0 else []
        told = [self._progress(thread, address, value) for address, value in values]
        self._follower.heard = self._anchor, self._sent
        return told

    def patience(self, *, has_heard: bool) -> float:
        """How many more seconds to wait for an event."""
        if has_heard:
            self._heard_at = monotonic()
        elif monotonic() >= self._heard_at + self._timeout_s:
            raise WaitTimeout(
                f"Thread {self._name!r} has had no event for {self._timeout_s:g} s. See that a "
                "worker runs its graph, and attach again after the last position.",
                thread=self._name,
                status=self._thread.status if self._thread else None,
            )
        return self._heard_at + self._timeout_s - monotonic()

    def _begin(self) -> Thread:
        if self._place is None and not self._run:
            self._run = self._reader.outline().thread_at(self._length).current_run
        self._has_news = self._place is None
        self._place = position, sent = self._place or (self._run or self._length, 0)
        # What became of a queued run shows only from its start on.
        self._anchor = min(position, self._run - 1) if self._run else position
        self._sent = sent if self._anchor == position else 0
        return self._reader.thread_at(self._anchor)

    def _is_wanted(self, thread: Thread) -> bool:
        return self._run in (0, thread.run)

    def _stored_events(self) -> Iterator[T_co]:
        """All that the log has beyond what was read. They end with the run, or where it waits."""
        self._reader = reader = read_thread(self._log, self._name)
        if reader.row.id != self._follower.thread:
            raise UnknownThread(f"Thread {self._name!r} has been deleted.", thread=self._name)
        self._thread = thread = self._thread or self._begin()
        before = _ThreadBefore.of(thread)
        for each in reader.walk(thread):
            if type(each.event) is ev.Resumed and self._run == before.run != thread.current_run:
                yield from self._superseded(before)
            else:
                yield from self._told(each, was_over=before.is_between_turns)
            if self.has_ended:
                return
            before = _ThreadBefore.of(thread)
        self._follower.length = thread.position
        is_copy = reader.row.copied or any(row.copied for row in reader.callers())
        is_in_line = self._run not in (0, thread.current_run)
        is_asleep = thread.status is Status.SLEEPING and not thread.shelved
        stays = is_in_line or (is_asleep and self._wording.awaits_mail)
        if is_copy or not (stays or worker_continues(thread.status, due_us(thread))):
            status = Status.CRASHED if thread.status is Status.RUNNING else thread.status
            if status in BROKEN or (self._has_news and status not in FINISHED):
                yield from self._wording.end(thread, status, (self._anchor, self._sent))
            self.has_ended = True

    def _superseded(self, before: "_ThreadBefore") -> Iterator[T_co]:
        """The run ended as it stood, since another has just taken its turn over."""
        if self._has_news or before.status in BROKEN:
            paused = self._reader.thread_at(before.position)
            yield from self._wording.end(paused, before.status, (self._anchor, self._sent))
        self.has_ended = True

    def _told(self, folded: FoldedEvent, *, was_over: bool) -> Iterator[T_co]:
        """What the reader is told of an event that has just been folded."""
        thread, event = folded.thread, folded.event
        place, sent = self._place or (0, 0)
        is_new = thread.position > place and self._is_wanted(thread)
        if type(event) is ev.Progressed and is_new:
            for value in event.values:
                self._stored += 1
                if self._stored > self._sent:
                    yield self._progress(thread, event.address, value)
            return
        self._anchor, self._stored = thread.position, 0
        self._sent = sent if thread.position == place else 0
        self._has_news |= is_new and not isinstance(event, _FROM_OUTSIDE)
        if type(event) is ev.Dequeued and event.steers and event.run == self._run:
            self._run = thread.run
        if not was_over and self._is_wanted(thread) and (status := _final_status(thread, event)):
            if is_new:
                yield from self._wording.end(thread, status, (self._anchor, self._sent))
            self.has_ended = True
        elif self._run and not (
            self._run in thread.queue or self._run in (thread.run, thread.next_run)
        ):
            raise RunCancelled(
                f"Run {run_id(self._run)!r} of thread {self._name!r} was taken out of the queue.",
                thread=self._name,
            )
        elif is_new:
            yield from self._wording.event(folded)

    def _progress(self, thread: Thread, address: ev.Address, value: Wire) -> T_co:
        self._sent += 1
        return self._wording.progress(thread, address, value, (self._anchor, self._sent))


class _ThreadBefore(NamedTuple):
    """How a thread stood before an event."""

    position: int
    run: int
    status: Status
    is_between_turns: bool

    @classmethod
    def of(cls, thread: Thread) -> Self:
        status = Status.CRASHED if thread.status is Status.RUNNING else thread.status
        return cls(thread.position, thread.current_run, status, thread.is_between_turns)


def _final_status(thread: Thread, event: ev.Event) -> Status | None:
    """How the run under way finished, if it did so with this event."""
    match event:
        case ev.Released() if event.status in FINISHED:
            return event.status
        case ev.Abandoned() | ev.Dequeued(steers=False) if thread.top.ending:
            return thread.top.ending.status
    return None


def _raising(error: Exception) -> Iterator[Never]:
    yield from ()
    raise error


class StreamWording:
    """Turns a log's events into a stream's."""

    awaits_mail = False

    def __init__(
        self, log: Log, name: str, program: Program, result_of: Callable[[Journal], RunResult]
    ) -> None:
        self._log, self._name, self._program, self._result_of = log, name, program, result_of
        self._readers: dict[int, StateReader] = {}
        self._hosts: dict[int, ev.Address] = {}
        """The task that runs each subgraph under way."""

    def event(self, folded: FoldedEvent) -> Iterator[StreamEvent]:
        if worded := self._worded(folded.thread, folded.event):
            yield _placed(worded, (folded.position, 0))

    def progress(self, thread: Thread, task: ev.Address, value: Wire, place: Place) -> StreamEvent:
        return _placed(self.of_task(thread, task, NodeProgress, plain(value)), place)

    def end(self, thread: Thread, status: Status, place: Place) -> Iterator[StreamEvent]:
        """The stream's last event. For a thread that broke off, raise its error."""
        target = read_thread(self._log, self._name).row.id
        journal = journals_of(self._log).journal(self._name, target, Folded(thread))
        journal.status = status
        yield _placed(last_event(self._result_of(journal), self.state(thread, ev.TOP)), place)

    def _worded(self, thread: Thread, event: ev.Event) -> StreamEvent | None:
        match event:
            case ev.TaskRetried():
                fields = event.attempt, event.error, event.pause
                return self.of_task(thread, event.address, NodeRetry, *fields)
            case ev.TaskStarted() | ev.TaskFailed() | ev.TaskCompleted():
                return self._start_or_end(thread, event)
            case ev.EffectStarted(kind="tool", supplied=False):
                if call := tool_begun_by(thread, event):
                    return self.of_task(thread, event.address, ToolStarted, *call)
            case ev.ChannelWritten(node=str(node), send=int()):
                return self._tool_result(thread, (node, event.send, event.scope), event.value)
            case ev.StepCommitted():
                nodes = [name.removesuffix("[send]") for name in event.trace]
                step = StepCompleted(event.step, nodes, state=self.state(thread, event.scope))
                self._hosts.clear()
                return self._nested(thread, event.scope, step)
        return None

    def _tool_result(self, thread: Thread, task: ev.Address, written: Wire) -> StreamEvent | None:
        """A tool call's task writes its result as a message."""
        if type(written) is list and (call := tool_call_of(thread, task)):
            for said in plain(written):
                if isinstance(said, dict) and said.get("tool_call_id") == call.id:
                    result = said.get("content", ""), said.get("is_error", False)
                    return self.of_task(thread, task, ToolCompleted, *call, *result)
        return None

    def _start_or_end(self, thread: Thread, event: ev.TaskEvent) -> StreamEvent:
        frame = thread.frames[event.scope]
        results = () if event.send is None else (frame.tasks[node].result for node in frame.ready)
        total = sum(len(result.sends) for result in results if result)
        word = partial(self.of_task, thread, event.address, total=total)
        if isinstance(event, ev.TaskFailed):
            return word(NodeErrored, event.error)
        if not isinstance(event, ev.TaskCompleted):
            return word(NodeStarted)
        if event.instead and (task := frame.task(event.node, event.send)):
            return word(NodeSkipped, task.failure, event.instead == "fallback", with_result=True)
        return word(NodeCompleted, with_result=True)

    def of_task(
        self,
        thread: Thread,
        address: ev.Address,
        kind: Callable[..., StreamEvent],
        *fields: Any,
        with_result: bool = False,
        **named: Any,
    ) -> StreamEvent:
        node, send, scope = address
        task = thread.frames[scope].task(node, send)
        state = self.state(thread, scope, send, task.writes if task and with_result else None)
        step = thread.frames[scope].step + 1
        return self._nested(
            thread, scope, kind(step, node, *fields, send=send, state=state, **named)
        )

    def state(
        self,
        thread: Thread,
        scope: int,
        send: int | None = None,
        writes: list[ev.Write] | None = None,
    ) -> Mapping[str, Any]:
        if (program := self._program_of(thread, scope)) is None:
            return {}
        if (reader := self._readers.get(id(program))) is None:
            reader = self._readers[id(program)] = StateReader(program)
        frame = replace(thread.frames[scope])  # The fold moves on before the state is read.
        return LazyState(reader, partial(_channels, self._name, reader, frame, send, writes))

    def _nested(self, thread: Thread, scope: int, event: StreamEvent) -> StreamEvent:
        if scope == ev.TOP:
            return event
        return self.of_task(thread, self._host(thread, scope), SubgraphEvent, event)

    def _host(self, thread: Thread, scope: int) -> ev.Address:
        if scope not in self._hosts:
            self._hosts = {task.inner: address for address, task in thread.tasks() if task.inner}
        return self._hosts[scope]

    def _program_of(self, thread: Thread, scope: int) -> Program | None:
        """None for a subgraph that the engine's graph no longer has."""
        if scope == ev.TOP:
            return self._program
        node, _, outer_scope = self._host(thread, scope)
        outer = self._program_of(thread, outer_scope)
        plan = outer.nodes.get(node) if outer else None
        return plan.body.program if plan and isinstance(plan.body, Subgraph) else None


class CalledTool(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str


def tool_call_of(thread: Thread, address: ev.Address) -> CalledTool | None:
    """The call that an agent has sent this task, as its model made it."""
    node, send, scope = address
    frame = thread.frames[scope]
    if send is None or TOOL_CALL not in frame.topology.channels:
        return None
    sent = {write.channel: write.value for write in frame.origin_of(node, send).input}
    if not (isinstance(call := plain(sent.get(TOOL_CALL)), dict) and "name" in call):
        return None
    return CalledTool(call["name"], call.get("arguments", {}), call.get("id", ""))


def tool_begun_by(thread: Thread, event: ev.EffectStarted) -> CalledTool | None:
    """With the arguments that the tool gets, which an approval may have edited."""
    task = thread.frames[event.scope].task(event.node, event.send)
    if task and (call := tool_call_of(thread, event.address)):
        match plain(task.effects[effect_slot(event.key, event.occurrence)].arguments):
            case {"args": [dict(arguments), *_]}:
                return call._replace(arguments=arguments)
    return None


def _placed(event: StreamEvent, place: Place) -> StreamEvent:
    position = f"{place[0]}.{place[1]}" if place[1] else str(place[0])
    force_setattr(event, "position", position)  # Nobody else has seen it yet.
    return event


def _channels(
    name: str, reader: StateReader, frame: Frame, send: int | None, writes: list[ev.Write] | None
) -> Channels:
    """What a task received, with its own `writes`. A Send also gets those of the first wave."""
    channels, earlier = as_declared(name, frame, reader.program), list[ev.Write]()
    if send is not None:
        earlier = [write for node in frame.ready for write in frame.tasks[node].writes]
        earlier += frame.sends()[send].input
    due = [w for w in (*earlier, *(writes or ())) if w.channel in reader.program.channels]
    return private_copy(reader, channels, due, None) if due else channels


def follow(attachment: AttachedReader[StreamEvent]) -> Generator[StreamEvent, None, None]:
    woken = threading.Event()
    with attachment.following(woken.set) as follower:
        while not attachment.has_ended:
            woken.clear()
            follower.is_woken = False
            is_reading = attachment.must_read
            yield from (batch := attachment.read() if is_reading else attachment.unstored())
            if batch or not is_reading:
                seconds = attachment.patience(has_heard=bool(batch))
                woken.wait(0 if batch else min(seconds, WAIT_SLICE_S))
