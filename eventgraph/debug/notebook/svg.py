"""A drawing as SVG, which needs no program, script or network to be shown.

Nodes stand in rows, each below those that lead to it. An edge that passes a row gets a place of its
own there, so it crosses no node. Each subgraph is drawn below its graph.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from html import escape
from itertools import islice, pairwise
from statistics import fmean

from eventgraph.core.topology import END, START
from eventgraph.debug.drawing import FILLS, Drawing, DrawnEdge, edge_label, node_label, state_of
from eventgraph.debug.text import clipped, counted, safe_line

NODES_MAX, EDGES_MAX, GRAPHS_MAX = 60, 120, 6

_PASSES_MAX = 400
"""Beyond so many places for passing edges, further ones go straight."""
_LABEL_CHARS_MAX = 32
_CHAR_PX, _NODE_PX, _ROW_PX, _GAP_PX = 7.3, 30, 38, 24


@dataclass(eq=False)
class _Placement:
    """The place of a node, or of an edge as it passes a row."""

    row: int
    width: float = 0
    x: float = 0
    above: list["_Placement"] = field(default_factory=list)

    @property
    def y(self) -> float:
        return _ROW_PX * (self.row + 1.1)


def to_svg(drawing: Drawing) -> str:
    panels = list(islice(_with_subgraphs(drawing, drawing.name), GRAPHS_MAX + 1))
    more = "<p>Further subgraphs are left out.</p>" * (len(panels) > GRAPHS_MAX)
    return "".join(f"<div>{_panel(*panel)}</div>" for panel in panels[:GRAPHS_MAX]) + more


def _with_subgraphs(drawing: Drawing, title: str) -> Iterator[tuple[Drawing, str]]:
    yield drawing, title
    for node in drawing.nodes:
        if node.inner:
            yield from _with_subgraphs(node.inner, f"inside {node.name}")


def _panel(drawing: Drawing, title: str) -> str:
    nodes = {node.name: node for node in drawing.nodes[:NODES_MAX]}
    edges = [e for e in drawing.edges if e.source in nodes and e.target in nodes][:EDGES_MAX]
    title = _label(title)
    if (len(nodes), len(edges)) != (len(drawing.nodes), len(drawing.edges)):
        title += f" (part of {counted(len(drawing.nodes) - 2, 'node')})"
    elif not any(edge.target == END for edge in edges):
        nodes.pop(END, None)
    labels = {name: _label(node_label(node)) for name, node in nodes.items()}
    rows = _rows(list(nodes), edges)
    spots = {name: _Placement(2 * rows[name], _width(labels[name]) + _GAP_PX) for name in nodes}
    routes = _routes(spots, edges)
    everything = list(dict.fromkeys([*spots.values(), *(s for route in routes for s in route)]))
    width = max(_arrange(everything), _width(title)) + 2 * _GAP_PX
    height = max(spot.y for spot in everything) + _NODE_PX
    parts = [f'<text x="10" y="16" text-anchor="start" fill="#666">{escape(title)}</text>']
    parts += map(_edge, edges, routes)
    for name, spot in spots.items():
        box = f'x="{spot.x - spot.width / 2:.0f}" y="{spot.y - _NODE_PX / 2:.0f}"'
        size = (
            f'width="{spot.width:.0f}" height="{_NODE_PX}" rx="{15 if name in (START, END) else 4}"'
        )
        fill, line = FILLS.get(state_of(nodes[name]) or "", "#f5f5f5"), 1 + bool(nodes[name].inner)
        parts.append(f'<rect {box} {size} fill="{fill}" stroke="#555" stroke-width="{line}"/>')
        parts.append(_text(spot.x, spot.y, labels[name]))
    return (
        f'<svg role="img" width="{width:.0f}" viewBox="0 0 {width:.0f} {height:.0f}" '
        'style="max-width:100%;height:auto;background:#fff" font-family="monospace" '
        f'font-size="12" text-anchor="middle">{"".join(parts)}</svg>'
    )


def _rows(names: list[str], edges: list[DrawnEdge]) -> dict[str, int]:
    """By the longest way to each node, leaving out the edges that close a loop."""
    before: dict[str, list[str]] = {}

    def visit(name: str, path: tuple[str, ...]) -> None:
        before[name] = []
        for target in (edge.target for edge in edges if edge.source == name):
            if target not in (*path, name):
                if target not in before:
                    visit(target, (*path, name))
                before[target].append(name)

    for name in names:
        if name not in before:
            visit(name, ())
    rows: dict[str, int] = {}
    for name in TopologicalSorter(before).static_order():
        rows[name] = max((rows[each] + 1 for each in before[name]), default=int(name != START))
    if END in rows:
        rows[END] = 1 + max(row for name, row in rows.items() if name != END)
    return rows


def _routes(spots: dict[str, _Placement], edges: list[DrawnEdge]) -> list[list[_Placement]]:
    """Each edge's spots, from its source on. Nodes have the even rows, and labels the odd ones."""
    routes, passes = [], 0
    for edge in edges:
        source, target = spots[edge.source], spots[edge.target]
        top, bottom = sorted((source, target), key=lambda spot: spot.row)
        rows = range(top.row + 1, max(bottom.row, top.row + 2))
        between = [_Placement(row) for row in (rows if passes < _PASSES_MAX else rows[:1])]
        between[0].width, passes = _width(_label(edge_label(edge))), passes + len(between)
        route = [top, *between, bottom]
        for upper, lower in pairwise(route):
            lower.above += [upper] if upper.row < lower.row else []
        routes.append(route if top is source else route[::-1])
    return routes


def _arrange(spots: list[_Placement]) -> float:
    """Put each spot near those above it, and give the width of them all."""
    rows = defaultdict[int, list[_Placement]](list)
    for spot in spots:
        rows[spot.row].append(spot)
    for _, row in sorted(rows.items()):
        wanted = {spot: fmean([each.x for each in spot.above] or [0]) for spot in row}
        edge = float("-inf")
        for spot in sorted(row, key=wanted.__getitem__):
            spot.x = max(wanted[spot], edge + spot.width / 2)
            edge = spot.x + spot.width / 2 + _GAP_PX
        shift = fmean(spot.x - wanted[spot] for spot in row)
        for spot in row:
            spot.x -= shift
    left = min(spot.x - spot.width / 2 for spot in spots)
    for spot in spots:
        spot.x += _GAP_PX - left
    return max(spot.x + spot.width / 2 for spot in spots) - _GAP_PX


def _edge(edge: DrawnEdge, route: list[_Placement]) -> str:
    points = [(spot.x, spot.y) for spot in route]
    for end, near in (0, 1), (-1, -2):  # It meets each node at the side that faces it.
        (x, y), (near_x, near_y) = points[end], points[near]
        reach = route[end].width / 2 - 12
        loop = (16 if end else -16) * (edge.source == edge.target)
        side = _NODE_PX / 2 if near_y > y else -_NODE_PX / 2
        points[end] = x + max(-reach, min(reach, (near_x - x) / 3 + loop)), y + side
    path = "M{:.0f} {:.0f}".format(*points[0])
    for (x0, y0), (x, y) in pairwise(points):
        path += f"C{x0:.0f} {(y0 + y) / 2:.0f} {x:.0f} {(y0 + y) / 2:.0f} {x:.0f} {y:.0f}"
    (x, y), back = points[-1], -7 if points[-1][1] > points[-2][1] else 7
    colour, weight = ("#2e7d32", 2) if edge.taken else ("#777", 1)
    dashes = "" if edge.kind == "edge" else ' stroke-dasharray="4 3"'
    label = min(route[1:-1], key=lambda spot: spot.row)
    return (
        f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{weight}"{dashes}/>'
        f'<path d="M{x:.0f} {y:.0f}l-4 {back}h8z" fill="{colour}"/>'
        + _text(label.x, label.y, _label(edge_label(edge)), halo=True)
    )


def _text(x: float, y: float, label: str, *, halo: bool = False) -> str:
    clear = ' stroke="#fff" stroke-width="5" paint-order="stroke"' * halo
    shown = escape(label).replace("$", "<tspan>$</tspan>")
    return f'<text x="{x:.0f}" y="{y + 4:.0f}"{clear}>{shown}</text>' if label else ""


def _label(name: str) -> str:
    return clipped(safe_line(name[: _LABEL_CHARS_MAX + 1]), _LABEL_CHARS_MAX)


def _width(label: str) -> float:
    return _CHAR_PX * sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in label)
