"""What a compiled graph tells a saver, which LangGraph itself never does.

That is its structure, which nodes a checkpoint leads to, and how to rebuild its delta channels.
"""

import sys
from functools import cached_property
from types import FrameType
from typing import Any

from langgraph.channels import DeltaChannel, EphemeralValue, LastValue
from langgraph.pregel import Pregel

from eventgraph.core.codec.untyped import bare
from eventgraph.core.codec.wire import Wire
from eventgraph.core.topology import CUSTOM, END, START, ChannelSpec, NodeSpec, Topology
from eventgraph.integrations.langgraph.checkpoints import SavedCheckpoint
from eventgraph.integrations.langgraph.values import GuardedSerializer, decode

SENDS = "__pregel_tasks"
RUNNER = "LangGraph"
UNKNOWN_APP = Topology(RUNNER, {}, {}, {}, {}, RUNNER)
ANY_CHANNEL = ChannelSpec("Any", f"{CUSTOM}unknown")

_UNREAD = "(encrypted)"
_TO_NODE = "branch:to:"
_CALLERS_SEARCHED_MAX = 12


def is_state(channel: str) -> bool:
    """False for the channels with which LangGraph steers a run."""
    return channel not in (START, SENDS) and not channel.startswith(("branch:", "join:", "start:"))


def calling_graph() -> Any:
    """The compiled graph whose method has called the saver, if one has."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_CALLERS_SEARCHED_MAX):
        if frame is None:
            break
        is_langgraphs = frame.f_globals.get("__name__") == Pregel.stream.__module__
        if is_langgraphs and isinstance(graph := frame.f_locals.get("self"), Pregel):
            return graph
        frame = frame.f_back
    return None


def sent_nodes(saved: SavedCheckpoint) -> list[str]:
    """The node of each `Send` that is due."""
    sends = bare(saved.values.get(SENDS))
    nodes = [bare(send) for send in sends] if type(sends) is list else []
    return [send[0] if type(send) is list and type(send[0]) is str else _UNREAD for send in nodes]


def next_nodes(saved: SavedCheckpoint, app: "App | None") -> list[str]:
    """Without the app, joins and the nodes of a bare `Pregel` are missed."""
    if app:
        nodes = list(app.triggered(saved))
    else:
        nodes = [name.removeprefix(_TO_NODE) for name in saved.values if name.startswith(_TO_NODE)]
    return list(dict.fromkeys([*sorted(nodes), *sent_nodes(saved)]))


class App:
    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.deltas = {
            name: channel
            for name, channel in graph.channels.items()
            if isinstance(channel, DeltaChannel)
        }

    @cached_property
    def topology(self) -> Topology:
        graph, builder = self.graph, getattr(self.graph, "builder", None)
        channels = {
            name: ChannelSpec(type_name(channel), CUSTOM + _reducer_name(channel))
            for name, channel in graph.channels.items()
            if is_state(name) and hasattr(channel, "checkpoint")
        }
        nodes = {name: NodeSpec() for name in graph.nodes if name != START}
        edges: dict[str, list[str]] = {}
        conditions: dict[str, dict[str, list[str]]] = {}
        if builder is not None:
            joins = [(source, to) for sources, to in builder.waiting_edges for source in sources]
            for source, target in sorted([*builder.edges, *joins]):
                edges.setdefault(source, []).append(target)
            for source, branches in builder.branches.items():
                for branch in branches.values():
                    routes = {str(label): [to] for label, to in (branch.ends or {}).items()}
                    conditions.setdefault(source, {}).update(routes)
            for source, node in builder.nodes.items():
                if ends := [to for to in node.ends or () if to in nodes or to == END]:
                    conditions.setdefault(source, {}).update({to: [to] for to in ends})
        return Topology(graph.name, channels, nodes, edges, conditions, RUNNER)

    def triggered(self, saved: SavedCheckpoint) -> set[str]:
        """The nodes with a trigger that holds a value which they have not seen."""
        versions, seen = saved.head["channel_versions"], saved.head["versions_seen"]
        return {
            node
            for name, value in saved.values.items()
            for node in self.graph.trigger_to_nodes.get(name, ())
            if versions.get(name) != seen.get(node, {}).get(name) and self._is_set(name, value)
        }

    def _is_set(self, name: str, value: Wire) -> bool:
        channel = self.graph.channels[name]
        if is_state(name) or type(channel) in (EphemeralValue, LastValue):
            return True
        try:
            return bool(channel.from_checkpoint(decode(GuardedSerializer(), value)).is_available())
        except NotImplementedError:  # It is encrypted.
            return False


def type_name(channel: Any) -> str:
    declared = channel.ValueType
    return str(getattr(declared, "__name__", None) or "Any")


def _reducer_name(channel: Any) -> str:
    reducer = getattr(channel, "operator", None) or getattr(channel, "reducer", None)
    return str(getattr(reducer, "__name__", type(channel).__name__))
