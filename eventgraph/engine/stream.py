"""The events that `stream` yields."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from eventgraph.core.status import FINISHED
from eventgraph.engine.results import RunResult


class StreamEvent(Struct, frozen=True, kw_only=True):
    state: Mapping[str, Any]
    """Read-only, and free when unread. What the node received, unless the event says otherwise."""

    def __repr__(self) -> str:
        shown = (name for name in self.__struct_fields__ if name != "state")
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"


class NodeStarted(StreamEvent, frozen=True):
    step: int
    node: str
    send: int | None = None
    """Which Send of the step this task is, if it is one. The other task events have it too."""


class NodeProgress(StreamEvent, frozen=True):
    step: int
    node: str
    value: Any
    send: int | None = None


class NodeRetry(StreamEvent, frozen=True):
    """Try number `attempt` failed. The next begins in `pause` seconds."""

    step: int
    node: str
    attempt: int
    cause: Exception
    pause: float
    send: int | None = None


class NodeCompleted(StreamEvent, frozen=True):
    """`state` is this node's own result on the state that it received."""

    step: int
    node: str
    send: int | None = None


class SubgraphEvent(StreamEvent, frozen=True):
    """An event of the graph inside `node`."""

    step: int
    node: str
    event: StreamEvent
    send: int | None = None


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
