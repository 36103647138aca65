"""A graph as the log records it: its structure, without its code."""

from hashlib import sha256
from typing import Final

from msgspec import UNSET, Struct, UnsetType

from eventgraph.core.codec.wire import Wire
from eventgraph.core.showing import bounded

START: Final = "__start__"
END: Final = "__end__"

BUILT_IN_REDUCERS = frozenset({"overwrite", "append", "merge", "add"})
CUSTOM = "custom:"
"""Precedes the function's name in the name of any other reducer."""


class ChannelSpec(Struct, frozen=True, omit_defaults=True):
    type: str
    """The declared type's name, for people to read."""
    reducer: str
    initial: Wire = None
    layout: Wire = None
    """The type as data, if it has classes, so that a later graph can tell how they changed."""
    write_layout: Wire = None
    """The same for what a custom reducer takes."""


class NodeSpec(Struct, frozen=True, omit_defaults=True):
    wait_for: tuple[str, ...] = ()
    failure_exit: str | None = None
    interrupt_before: bool = False
    interrupt_after: bool = False
    subgraph: "Topology | None" = None
    workflow: bool = False
    """It is a workflow's function, and its graph's only node."""
    defer: bool = False


@bounded
class Topology(Struct, frozen=True):
    name: str
    channels: dict[str, ChannelSpec]
    nodes: dict[str, NodeSpec]
    edges: dict[str, list[str]]
    """The targets of each source, in the order declared."""
    conditions: dict[str, dict[str, list[str]]]
    """The routes of each source with a condition. Empty where the condition names its targets."""
    runner: str | UnsetType = UNSET
    """The other framework that runs the thread, which no engine then may."""

    @property
    def is_workflow(self) -> bool:
        return len(self.nodes) == 1 and next(iter(self.nodes.values())).workflow


def digest_of(text: bytes) -> str:
    """The name under which a log stores a topology's JSON, once."""
    return sha256(text).hexdigest()[:32]
