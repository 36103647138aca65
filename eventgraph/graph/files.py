"""Graphs from topology files: JSON that gives a graph's structure, and names its code.

The structs below are the file's format.
"""

from collections.abc import Callable, Collection, Mapping
from os import PathLike
from pathlib import Path
from sys import float_info
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, field

from eventgraph.core.errors import InvalidGraph, InvalidValue, suggest
from eventgraph.core.jsontext import parse_json
from eventgraph.graph.builder import BUILT_IN, Channel, Graph, Retry, Route

T = TypeVar("T")
NodeTypes = Mapping[str, Callable[[str, dict[str, Any]], "Callable[..., Any] | Graph"]]

_BY_NAME = ("channels", "nodes", "failure_exits", "node_retry_policies")


class _Strict(Struct, forbid_unknown_fields=True):
    pass


class _ChannelEntry(_Strict):
    reducer: str = "overwrite"
    initial: Any = UNSET


class _BarrierEntry(_Strict):
    wait_for: list[str]


class _NodeEntry(Struct):
    """Any other key is for the node's type."""

    type: str
    barrier: _BarrierEntry | None = None
    timeout: float | None = None


class _SubgraphEntry(_NodeEntry, forbid_unknown_fields=True, kw_only=True):
    definition: dict[str, Any]
    input_map: dict[str, str] | None = None
    output_map: dict[str, str] | None = None
    max_steps: int | None = None


class _EdgeEntry(_Strict):
    source: str = field(name="from")
    target: str = field(name="to")


class _ConditionEntry(_Strict, kw_only=True):
    source: str = field(name="from")
    condition: str
    routes: dict[str, str | list[str]]


class _ExitEntry(_Strict):
    code: str


class _RetryEntry(_Strict):
    max_retries: Annotated[int, Meta(ge=0)] = 0
    initial_delay_ms: Annotated[float, Meta(ge=0, le=float_info.max)] = 1000
    backoff_multiplier: Annotated[float, Meta(ge=0)] = 2
    max_delay_ms: Annotated[float, Meta(ge=0)] = 30_000

    def retry(self) -> Retry:
        pause, longest = self.initial_delay_ms / 1000, self.max_delay_ms / 1000
        return Retry(self.max_retries + 1, pause, self.backoff_multiplier, longest)


class _TopologyFile(_Strict):
    nodes: dict[str, dict[str, Any]]
    schema_version: Literal[1] = 1
    name: str | None = None
    description: str = ""
    channels: dict[str, _ChannelEntry] = {}
    edges: list[_EdgeEntry] = []
    conditional_edges: list[_ConditionEntry] = []
    interrupt_before: list[str] = []
    interrupt_after: list[str] = []
    failure_exits: dict[str, _ExitEntry] = {}
    retry_policy: _RetryEntry | None = None
    node_retry_policies: dict[str, _RetryEntry] = {}


def load_graph(
    source: Mapping[str, Any] | str | PathLike[str],
    *,
    node_types: NodeTypes | None = None,
    conditions: Mapping[str, Route] | None = None,
) -> Graph:
    """Build a graph from a topology: a dict, or the path of a JSON file.

    `node_types[type](name, spec)` gives each node's function, and `conditions[name](state)` each
    condition's label. A topology only ever names code; it never imports any.
    """
    loader = _GraphLoader(
        {} if node_types is None else node_types, {} if conditions is None else conditions
    )
    if isinstance(source, Mapping):
        return loader.graph(source, "The topology", "graph")
    path = Path(source)
    where = f"The topology file {str(path)!r}"
    try:
        return loader.graph(parse_json(path.read_bytes(), where), where, path.stem)
    except OSError as error:
        raise InvalidGraph(f"{where} cannot be read: {error.strerror}.") from error
    except InvalidValue as error:
        raise InvalidGraph(str(error)) from None


class _GraphLoader:
    def __init__(self, node_types: NodeTypes, conditions: Mapping[str, Route]) -> None:
        self._node_types, self._conditions = node_types, conditions

    def graph(self, data: Any, where: str, name: str) -> Graph:
        file = _convert(_normalised(data), _TopologyFile, where)
        for key in ("interrupt_before", "interrupt_after", "failure_exits", "node_retry_policies"):
            for node in getattr(file, key):
                _look_up(file.nodes, node, f"{where} has, under {key}, the unknown node")
        channels = {
            channel: Channel(
                reducer=_look_up(BUILT_IN, spec.reducer, f"{where} has the unknown reducer"),
                initial=spec.initial,
            )
            for channel, spec in file.channels.items()
        }
        graph = Graph(channels, name=file.name or name)
        graph._is_from_file, graph._made_from = True, (repr(file),)
        for node in file.nodes:
            self._add_node(graph, file, node, f"{where}, at node {node!r},")
        for edge in file.edges:
            graph.add_edge(edge.source, edge.target)
        for branch in file.conditional_edges:
            unknown = f"{where} has, after {branch.source!r}, the unknown condition"
            route = _look_up(self._conditions, branch.condition, unknown)
            graph.add_conditional_edges(branch.source, route, branch.routes)
        return graph

    def _add_node(self, graph: Graph, file: _TopologyFile, name: str, where: str) -> None:
        spec = file.nodes[name]
        node = _convert({**spec, "barrier": _without_notes(spec.get("barrier"))}, _NodeEntry, where)
        options: dict[str, Any] = {}
        body: Callable[..., Any] | Graph
        if node.type == "subgraph":
            host = _convert(_without_notes(spec), _SubgraphEntry, where)
            body = self.graph(host.definition, where, name)
            options = {key: getattr(host, key) for key in ("input_map", "output_map", "max_steps")}
        else:
            body = _look_up(self._node_types, node.type, f"{where} has the unknown type")(
                name, spec
            )
        policy = file.node_retry_policies.get(name, file.retry_policy)
        graph.add_node(
            name,
            body,
            retry=policy.retry() if policy else None,
            timeout=node.timeout,
            wait_for=node.barrier.wait_for if node.barrier else (),
            failure_exit=file.failure_exits[name].code if name in file.failure_exits else None,
            interrupt_before=name in file.interrupt_before,
            interrupt_after=name in file.interrupt_after,
            **options,
        )


def _without_notes(entry: Any) -> Any:
    """A note is any value under a key that begins with `_` or `x-`."""
    if not isinstance(entry, Mapping):
        return entry
    return {key: value for key, value in entry.items() if not _is_note(key)}


def _is_note(key: object) -> bool:
    return isinstance(key, str) and key.startswith(("_", "x-"))


def _normalised(data: Any) -> Any:
    """A topology without its notes, and with the conditions among its `edges` listed apart.

    Whatever is malformed stays as it is, for the format's structs to refuse.
    """
    if not isinstance(file := _without_notes(data), dict):
        return file
    for key, part in file.items():
        if key == "retry_policy":
            file[key] = _without_notes(part)
        elif key in ("edges", "conditional_edges") and isinstance(part, list | tuple):
            file[key] = list(map(_without_notes, part))
        elif key in _BY_NAME and isinstance(part, Mapping):
            # A name may begin as a note does. Its entry is then an object, which a note is not.
            file[key] = {
                name: entry if key == "nodes" else _without_notes(entry)
                for name, entry in part.items()
                if isinstance(entry, Mapping) or not _is_note(name)
            }
    edges, conditions = file.get("edges", []), file.get("conditional_edges", [])
    if isinstance(edges, list) and isinstance(conditions, list):
        file["edges"] = [edge for edge in edges if not _is_conditional(edge)]
        file["conditional_edges"] = [
            {key: value for key, value in edge.items() if (key, value) != ("type", "conditional")}
            for edge in filter(_is_conditional, edges)
        ] + conditions
    return file


def _is_conditional(edge: object) -> bool:
    return isinstance(edge, dict) and ("condition" in edge or edge.get("type") == "conditional")


def _convert(data: Any, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidGraph(f"{where} is malformed: {error}.") from None


def _look_up(known: Mapping[str, T], name: str, complaint: str) -> T:
    try:
        return known[name]  # Not `in`: a mapping may make its entries on demand.
    except KeyError:
        names = known if isinstance(known, Collection) else ()
        raise InvalidGraph(f"{complaint} {name!r}. {suggest(name, names)}") from None
