"""A graph's program and fingerprint, made once for all the engines that are built on it.

A server may build an engine for each request. Checking the graph again would then cost about as
much as a step or two. So the graph keeps the outcome, for as long as all that it was given,
including its lists and dicts, is as it was.
"""

from collections.abc import Iterable, Mapping
from operator import is_
from typing import Any

from msgspec import Struct, structs

from eventgraph.graph.builder import Channel, Graph, Node
from eventgraph.graph.fingerprints import GraphFingerprint, graph_fingerprint
from eventgraph.graph.program import Program, compile_graph

_KEPT_AS = "_prepared"
_DEPTH_MAX, _PARTS_MAX = 32, 100_000
_ATOMS = frozenset({str, bool, int, type(None)})
_SEQUENCES = list, tuple, set
_END = object()


class PreparedGraph(Struct, frozen=True):
    program: Program
    fingerprint: GraphFingerprint | None
    parts: list[object]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A graph that is copied or sent away leaves it behind.


def prepare_graph(graph: Graph) -> PreparedGraph:
    """Raises `InvalidGraph`, as `compile_graph` does."""
    kept: PreparedGraph | None = getattr(graph, "__dict__", {}).get(_KEPT_AS)
    parts: list[object] = []
    is_whole = isinstance(graph, Graph) and _list_parts(graph, parts, 0)
    if kept and is_whole and len(parts) == len(kept.parts) and all(map(is_, parts, kept.parts)):
        return kept
    prepared = PreparedGraph(compile_graph(graph), graph_fingerprint(graph), parts)
    vars(graph)[_KEPT_AS] = prepared
    return prepared


def _list_parts(value: object, parts: list[object], depth: int) -> bool:
    """Add the value and all that it holds. False if that is too much to be worth comparing."""
    inner: Iterable[object]
    if isinstance(value, Graph):
        inner = [part for name, part in vars(value).items() if name != _KEPT_AS]
    elif isinstance(value, Node):
        inner = structs.astuple(value)
    elif isinstance(value, Channel):
        inner = [value.initial]
    elif isinstance(value, Mapping):
        inner = [*value, *value.values()]
    else:
        inner = value if isinstance(value, _SEQUENCES) else ()
    parts.append(value)
    for part in inner:
        if type(part) in _ATOMS:
            parts.append(part)
        elif (
            depth > _DEPTH_MAX or len(parts) > _PARTS_MAX or not _list_parts(part, parts, depth + 1)
        ):
            return False
    parts.append(_END)
    return True
