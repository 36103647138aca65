"""Placing a directed graph on a grid of cells: nodes in layers, and wires between them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

Point = tuple[int, int]
Edge = tuple[str, str]

_GAP = 2


@dataclass(frozen=True)
class Layout:
    nodes: dict[str, Point]
    """Where each node's left end is."""
    wires: dict[Edge, list[Point]]
    """The corners of each edge, from the cell beside its source to that beside its target."""


@dataclass(eq=False)
class _Item:
    """A node or, without a name, the place where an edge passes through a layer."""

    name: str | None
    width: int = 1
    x: int = 0
    above: "list[_Link]" = field(default_factory=list)
    below: "list[_Link]" = field(default_factory=list)


@dataclass(eq=False)
class _Link:
    """An edge's way from one layer to the next."""

    upper: _Item
    lower: _Item
    rises: bool
    top: int = 0
    bottom: int = 0
    corners: list[Point] = field(default_factory=list)


def lay_out(widths: Mapping[str, int], edges: Sequence[Edge]) -> Layout:
    """The first node goes at the top and the last at the bottom. No edge may be a self-loop."""
    depths = _depths(list(widths), edges)
    items = {name: _Item(name, width) for name, width in widths.items()}
    layers: dict[int, list[_Item]] = defaultdict(list)
    for name, item in items.items():
        layers[depths[name]].append(item)
    chains = {edge: _chain(edge, items, depths, layers) for edge in edges}
    nodes: dict[str, Point] = {}
    y = 0
    for depth in sorted(layers):
        _place(layers[depth])
        if depth:
            y = _wire([link for item in layers[depth] for link in item.above], y + 1)
        nodes |= {item.name: (item.x, y) for item in layers[depth] if item.name is not None}
    left = min(item.x for layer in layers.values() for item in layer)
    wires = {}
    for (source, target), chain in chains.items():
        corners = [(x - left, y) for link in chain for x, y in link.corners]
        wires[source, target] = corners if depths[source] < depths[target] else corners[::-1]
    return Layout({name: (x - left, y) for name, (x, y) in nodes.items()}, wires)


def _depths(nodes: list[str], edges: Sequence[Edge]) -> dict[str, int]:
    """The longest way to each node, leaving out the edges that close a loop."""
    targets: dict[str, list[str]] = defaultdict(list)
    for source, target in edges:
        targets[source].append(target)
    order = _forward_order(nodes, targets)
    depths = dict.fromkeys(nodes, 1) | {nodes[0]: 0}
    rank = {name: index for index, name in enumerate(order)}
    for source in order:
        for target in targets[source]:
            if rank[target] > rank[source]:
                depths[target] = max(depths[target], depths[source] + 1)
    return depths | {nodes[-1]: max(depths[name] for name in nodes[:-1]) + 1}


def _forward_order(nodes: list[str], targets: Mapping[str, list[str]]) -> list[str]:
    """Reversed depth-first finishing order, in which only the edges of loops point backwards."""
    finished: list[str] = []
    seen: set[str] = set()
    stack = [("", iter(nodes))]
    while stack:
        following = next((each for each in stack[-1][1] if each not in seen), None)
        if following is None:
            finished.append(stack.pop()[0])
        else:
            seen.add(following)
            stack.append((following, iter(targets[following])))
    return finished[-2::-1]


def _chain(
    edge: Edge, items: dict[str, _Item], depths: dict[str, int], layers: dict[int, list[_Item]]
) -> list[_Link]:
    upper, lower = sorted(edge, key=depths.__getitem__)
    passes = []
    for depth in range(depths[upper] + 1, depths[lower]):
        passes.append(_Item(None))
        layers[depth].append(passes[-1])
    links = [
        _Link(*pair, rises=upper != edge[0])
        for pair in pairwise([items[upper], *passes, items[lower]])
    ]
    for link in links:
        link.upper.below.append(link)
        link.lower.above.append(link)
    return links


def _place(layer: list[_Item]) -> None:
    """Put each item under what leads to it, as nearly as its neighbours allow."""

    def under(item: _Item, default: float) -> float:
        return fmean([link.upper.x + link.upper.width // 2 for link in item.above] or [default])

    layer.sort(key=lambda item: under(item, float("inf")))
    for upper in {link.upper for item in layer for link in item.above}:
        upper.below.sort(key=lambda link: layer.index(link.lower))
        for link, x in zip(upper.below, _ports(upper, len(upper.below)), strict=True):
            link.top = x
    runs: list[tuple[list[_Item], list[float]]] = []  # Items that touch, and where each wants it.
    for item in layer:
        wish = fmean([link.top for link in item.above] or [_end(runs) + item.width / 2])
        runs.append(([item], [wish - item.width // 2]))
        while len(runs) > 1 and fmean(runs[-1][1]) < _end(runs[:-1]):
            (items, wishes), (more, theirs) = runs[-2], runs.pop()
            wishes += [each - _extent(items) for each in theirs]
            items += more
    for items, wishes in runs:
        for index, item in enumerate(items):
            item.x = int(fmean(wishes) // 1) + _extent(items[:index])
            _receive(item)


def _extent(items: list[_Item]) -> int:
    return sum(item.width + _GAP for item in items)


def _end(runs: list[tuple[list[_Item], list[float]]]) -> float:
    return fmean(runs[-1][1]) + _extent(runs[-1][0]) if runs else 0


def _ports(item: _Item, count: int) -> list[int]:
    stride = 2 if 2 * count - 1 <= item.width else 1
    first = item.x + item.width // 2 - stride * (count - 1) // 2
    return [first + stride * index for index in range(count)]


def _receive(item: _Item) -> None:
    """Wires come straight down where they all can."""
    item.above.sort(key=lambda link: link.top)
    tops = [link.top for link in item.above]
    fits = all(item.x <= x < item.x + item.width for x in tops)
    for link, x in zip(item.above, tops if fits else _ports(item, len(tops)), strict=True):
        link.bottom = x


def _wire(links: list[_Link], y: int) -> int:
    """Give each link that moves sideways a row to do it in. Returns the row of the next layer."""
    rows: dict[_Link, int] = {}
    waiting = [link for link in links if link.top != link.bottom]
    waiting.sort(key=lambda link: link.top if link.bottom < link.top else -link.top)
    while waiting:
        tops = {link.top for link in waiting}  # A wire must leave a column before another enters.
        link = next((each for each in waiting if each.bottom not in tops), waiting[0])
        waiting.remove(link)
        rows[link] = 1 + max((rows[other] for other in rows if _overlap(link, other)), default=-1)
    rises = any(link.rises and link.upper.name is not None for link in rows)  # Room for arrows.
    last = y + rises + max(rows.values(), default=-1) + 1
    for link in links:
        turn = y + rises + rows.get(link, -rises)
        link.corners = [(link.top, y), (link.top, turn), (link.bottom, turn), (link.bottom, last)]
    return last + 1


def _overlap(a: _Link, b: _Link) -> bool:
    return max(min(a.top, a.bottom), min(b.top, b.bottom)) <= min(
        max(a.top, a.bottom), max(b.top, b.bottom)
    )
