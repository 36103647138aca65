"""The events that `stream` yields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from eventgraph.core.status import FINISHED
from eventgraph.engine.results import RunResult


@dataclass(frozen=True)
class StreamEvent:
    state: Mapping[str, Any] = field(kw_only=True, repr=False, compare=False)
    """Read-only, and free when unread. What the node received, unless the event says otherwise."""


@dataclass(frozen=True)
class NodeStarted(StreamEvent):
    step: int
    node: str
    send: int | None = field(default=None, kw_only=True)
    """Which Send of the step this task is, if it is one. The other task events have it too."""


@dataclass(frozen=True)
class NodeProgress(StreamEvent):
    step: int
    node: str
    value: Any
    send: int | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class NodeRetry(StreamEvent):
    """Try number `attempt` failed. The next begins in `pause` seconds."""

    step: int
    node: str
    attempt: int
    cause: Exception
    pause: float
    send: int | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class NodeCompleted(StreamEvent):
    """`state` is this node's own result on the state that it received."""

    step: int
    node: str
    send: int | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class SubgraphEvent(StreamEvent):
    """An event of the graph inside `node`."""

    step: int
    node: str
    event: StreamEvent
    send: int | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class StepCompleted(StreamEvent):
    """`nodes` has the node of each task, in task order. `state` is the combined state."""

    step: int
    nodes: list[str]


@dataclass(frozen=True)
class Completed(StreamEvent):
    """The last event of a run that finished. `state` is the last committed state."""

    result: RunResult


@dataclass(frozen=True)
class Interrupted(StreamEvent):
    """The last event of a run that paused. `state` is the last committed state."""

    next_nodes: list[str]
    result: RunResult


def last_event(result: RunResult, state: Mapping[str, Any]) -> Completed | Interrupted:
    if result.status in FINISHED:
        return Completed(result, state=state)
    return Interrupted(result.next_nodes, result, state=state)
