"""What a running call gives its caller: a `RunResult`, the events of a stream, and its usage."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import msgspec
from msgspec import Struct

from eventgraph.core.channels import Channels
from eventgraph.core.codec.declared import shape_of
from eventgraph.core.codec.shapes import fits
from eventgraph.core.codec.untyped import SHOWN
from eventgraph.core.codec.wire import Mismatch, Reading, Wire, to_json
from eventgraph.core.errors import UnknownChannel, suggest
from eventgraph.core.events import TOP, Ending, Fault, Usage
from eventgraph.core.porting import EVENT_HINTS, RESULT_HINTS, hinting
from eventgraph.core.showing import Displayed, bounded
from eventgraph.core.status import FINISHED, Status
from eventgraph.engine.values import StateReader
from eventgraph.graph.builder import ChannelKey
from eventgraph.log.journal import Journal
from eventgraph.log.tasks import TaskInfo, failures_of
from eventgraph.log.views import (
    SHOW_QUESTIONS,
    Interrupt,
    checkpoint_id,
    interrupts_of,
    to_deadline,
)

T = TypeVar("T")


@bounded
@dataclass(frozen=True)
class RunResult(Displayed):
    """Where a running call has left its thread."""

    thread: str
    status: Status
    values: dict[str, Any]
    execution_trace: list[str]
    """The tasks of the steps that this call committed. A Send is `node[send]`."""
    next_nodes: list[str]
    """The nodes that a resume enters."""
    interrupts: list[Interrupt]
    checkpoint_id: str
    usage: Usage
    breakpoint: Literal["before", "after"] | None
    interrupt_node: str | None
    """The node at the breakpoint, or that of the first question."""
    deadline: datetime | None
    """When the first of the thread's sleeps ends, or of its open questions times out."""
    failures: list[TaskInfo]
    """The run's tasks that failed, and were skipped or fell back."""
    if TYPE_CHECKING:  # `result_at` sets them. As they are no fields, no encoder meets them.
        _channels: Channels = field(init=False)
        _flat: dict[str, Any] = field(init=False)

    @property
    def output(self) -> dict[str, Any]:
        """Every channel with its version, the write counter, and the graph's flat keys."""
        channels = {
            name: {"value": self.values[name], "version": cell.version}
            for name, cell in self._channels.cells.items()
        }
        return {"channels": channels, "global_version": self._channels.counter, **self._flat}

    @property
    def interrupt_id(self) -> str | None:
        return self.interrupts[0].id if self.interrupts else None

    @property
    def interrupt_value(self) -> Any:
        return self.interrupts[0].value if self.interrupts else None

    @property
    def interrupted(self) -> bool:
        return self.status is Status.INTERRUPTED

    @property
    def max_steps_exhausted(self) -> bool:
        return self.status is Status.STEP_LIMIT

    @property
    def barrier_stalled(self) -> bool:
        return self.status is Status.BARRIER_STALLED

    @property
    def failure_exited(self) -> bool:
        return self.status is Status.FAILURE_EXIT

    @property
    def safe_point_reached(self) -> bool:
        return self.status is Status.SAFE_POINT

    def has_channel(self, key: str | ChannelKey[Any]) -> bool:
        name = _name(key)
        return name in self._channels.cells or name in self._flat

    @overload
    def channel(self, key: ChannelKey[T]) -> T: ...
    @overload
    def channel(self, key: str) -> Any: ...
    def channel(self, key: str | ChannelKey[Any]) -> Any:
        """A channel's value, or else a flat key's. A `ChannelKey` converts it to its type.

        Raises `UnknownChannel` for a missing name, and `InvalidValue` for a wrong type.
        """
        name = self._known(key)
        if isinstance(key, str):
            return self.values[name] if name in self._channels.cells else self._flat[name]
        shape = shape_of(key.type)
        try:
            wire = self._wire(name)
            return shape.decode(wire, Reading(lax=not fits(shape, wire)))
        except Mismatch as mismatch:
            subject = f"Read as {shape.name}, channel {name!r}"
            raise mismatch.error(subject, thread=self.thread, channel=name) from None

    @overload
    def try_channel(self, key: ChannelKey[T]) -> T | None: ...
    @overload
    def try_channel(self, key: str) -> Any: ...
    def try_channel(self, key: str | ChannelKey[Any]) -> Any:
        """Like `channel`, but None for a missing name."""
        return self.channel(key) if self.has_channel(key) else None

    def channel_raw(self, key: str | ChannelKey[Any]) -> Any:
        """The value as the JSON data that the log holds."""
        return msgspec.json.decode(to_json(self._wire(self._known(key))))

    if not TYPE_CHECKING:
        __getattr__ = hinting(RESULT_HINTS)

        def __getitem__(self, key: object) -> object:
            raise TypeError(
                "A RunResult is not a dict. The state is its `values`, and the open questions "
                "are its `interrupts`."
            )

    def _known(self, key: str | ChannelKey[Any]) -> str:
        name = _name(key)
        if self.has_channel(name):
            return name
        hint = suggest(name, [*self._channels.cells, *self._flat])
        message = f"The result has no channel {name!r}. {hint}"
        raise UnknownChannel(message, thread=self.thread, channel=name)

    def _wire(self, name: str) -> Wire:
        cell = self._channels.cells.get(name)
        return cell.value if cell else SHOWN.encode(self._flat[name])


def _name(key: str | ChannelKey[Any]) -> str:
    return key.name if isinstance(key, ChannelKey) else key


def result_at(
    journal: Journal, reader: StateReader, status: Status, trace: list[str], scope: int = TOP
) -> RunResult:
    """The result of the graph in `scope`, as the journal stands."""
    thread = journal.thread
    frame = thread.frames[scope]
    channels = frame.as_shown(frame.channels)
    if frame.shown:  # The run's reader knows other values by the same versions.
        reader = StateReader(reader.program)
    values = reader.copies(channels)
    flat = {key: project(values) for key, project in reader.program.outputs.items()}
    if frame.ending and status in (Status.BARRIER_STALLED, Status.FAILURE_EXIT):
        flat["_eventgraph"] = {status.value: _details(frame.ending)}
    interrupts = interrupts_of(journal.name, thread, scope) if status in SHOW_QUESTIONS else []
    waits = frame.pause or (interrupts[0] if interrupts else None)
    result = RunResult(
        thread=journal.name,
        status=status,
        values=values,
        execution_trace=trace,
        next_nodes=[] if status in FINISHED else frame.next_nodes,
        interrupts=interrupts,
        checkpoint_id=checkpoint_id(journal.name, thread.position),
        usage=thread.usage,
        breakpoint=frame.pause.when if frame.pause else None,
        interrupt_node=waits.node if waits else None,
        deadline=to_deadline(thread.deadline_us),
        failures=failures_of(thread) if scope == TOP else [],
    )
    vars(result).update(_channels=channels, _flat=flat)
    return result


def _details(ending: Ending) -> Any:
    if ending.status is Status.FAILURE_EXIT:
        return {"node": ending.node, "code": ending.code}
    return msgspec.to_builtins(ending.stalls)


class UsageAccumulator:
    """Adds up the model replies of the calls that it is given to, whether or not they fail."""

    def __init__(self) -> None:
        self.usage = Usage()
        self._lock = threading.Lock()

    def add(self, usage: Usage) -> None:
        with self._lock:
            self.usage += usage

    @property
    def input_tokens(self) -> int | None:
        return self.usage.input_tokens

    @property
    def output_tokens(self) -> int | None:
        return self.usage.output_tokens

    @property
    def total_tokens(self) -> int | None:
        return self.usage.total_tokens

    @property
    def cached_tokens(self) -> int | None:
        return self.usage.cached_tokens

    @property
    def cache_write_tokens(self) -> int | None:
        return self.usage.cache_write_tokens

    @property
    def reasoning_tokens(self) -> int | None:
        return self.usage.reasoning_tokens

    def __repr__(self) -> str:
        return f"<UsageAccumulator {self.usage!r}>"


# The events that `stream` yields.


@bounded
class StreamEvent(Struct, frozen=True, kw_only=True, tag=True):
    state: Mapping[str, Any]
    """Read-only, and free when unread. What the node received, unless the event says otherwise."""
    position: str | None = None
    """On an event of `attach`, what to pass as `after` for exactly the events that follow it."""

    __not_in_repr__ = ("state", "position")

    if not TYPE_CHECKING:
        __getattr__ = hinting(EVENT_HINTS)


class NodeStarted(StreamEvent, frozen=True):
    """The task has its turn, and begins to run."""

    step: int
    node: str
    send: int | None = None
    """Which Send of the step this task is, if it is one. The other task events have it too."""
    total: int = 0
    """How many Sends the step has, if this task is one."""


class NodeProgress(StreamEvent, frozen=True):
    step: int
    node: str
    value: Any
    send: int | None = None


class NodeRetry(StreamEvent, frozen=True, dict=True):
    """Try number `attempt` failed. The next begins in `pause` seconds."""

    step: int
    node: str
    attempt: int
    error: Fault
    pause: float
    send: int | None = None

    @cached_property
    def cause(self) -> Exception:
        """The exception, which is no field since it is not data. From `attach`, a stand-in."""
        return Exception(str(self.error))


class NodeErrored(StreamEvent, frozen=True):
    """The task's last try failed. If its step goes on without it, `NodeSkipped` follows."""

    step: int
    node: str
    error: Fault
    send: int | None = None
    total: int = 0


class NodeSkipped(StreamEvent, frozen=True):
    """The step goes on without a task that failed. `state` has its fallback, if it has one."""

    step: int
    node: str
    error: Fault
    fell_back: bool
    send: int | None = None
    total: int = 0
    restored: bool = False


TOOL_CALL = "tool_call"
"""The channel in which an agent sends a task its tool call."""


class ToolStarted(StreamEvent, frozen=True):
    """A tool's function is called, after any approval."""

    step: int
    node: str
    name: str
    arguments: dict[str, Any]
    call_id: str
    send: int | None = None


class ToolCompleted(StreamEvent, frozen=True):
    """A call has the result that the model will read, whether or not its tool ran."""

    step: int
    node: str
    name: str
    arguments: dict[str, Any]
    call_id: str
    result: str
    is_error: bool
    send: int | None = None


class NodeCompleted(StreamEvent, frozen=True):
    """`state` is this node's own result on the state that it received."""

    step: int
    node: str
    send: int | None = None
    total: int = 0
    restored: bool = False
    """Its result was in the log, so it did not run, and has no `NodeStarted`."""


class SubgraphEvent(StreamEvent, frozen=True):
    """An event of the graph inside `node`."""

    step: int
    node: str
    event: StreamEvent
    send: int | None = None


class SubagentEvent(StreamEvent, frozen=True):
    """An event of a subagent, at any depth, in a stream with `children=True`. `state` is its."""

    path: tuple[str, ...]
    """The ids of the agents, from the thread's own subagent down to the one that it comes from."""
    thread: str
    """That agent's thread, which tells parallel calls on one agent apart."""
    event: StreamEvent


class StepCompleted(StreamEvent, frozen=True):
    """`nodes` has the node of each task, in task order. `state` is the combined state."""

    step: int
    nodes: list[str]


class Completed(StreamEvent, frozen=True):
    """The last event of a run that finished. `state` is the last committed state."""

    result: RunResult


class Interrupted(StreamEvent, frozen=True):
    """The last event of a run that paused. `state` is the last committed state."""

    next_nodes: list[str]
    result: RunResult


def last_event(result: RunResult, state: Mapping[str, Any]) -> Completed | Interrupted:
    if result.status in FINISHED:
        return Completed(result, state=state)
    return Interrupted(result.next_nodes, result, state=state)
