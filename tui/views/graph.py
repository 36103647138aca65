"""The Graph tab: the graph as a picture, with the path taken as far as the cursor.

`lay_out` places the nodes in layers on a grid of cells, and routes a wire for each edge. A `Canvas`
draws the wires with box characters. `show_graph` styles both by what the thread has reached.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import floor, inf
from statistics import fmean

from textual.content import Content

from eventgraph import END, START
from eventgraph.core import events as ev
from eventgraph.debug import Drawing, DrawnEdge, DrawnNode
from eventgraph.debug.text import node_name
from eventgraph.tui.cursor import CursorView
from eventgraph.tui.rows import RowSheet
from eventgraph.tui.text import FAINT, FUTURE, GOOD, KEY, Part, line, shortened

_NAME_CELLS_MAX = 20
_LOOKS = {
    "cursor": ("●", "bold $text-accent on $accent-muted"),
    "failed": ("✗", "bold $text-error on $error-muted"),
    "waiting": ("?", "bold $text-warning on $warning-muted"),
    "sleeping": ("z", "bold $text-warning on $warning-muted"),
    "visited": ("✓", "$text-success on $success-muted"),
    "unvisited": ("○", f"{FAINT} on $panel"),
}


def show_graph(sheet: RowSheet, cursor: CursorView) -> None:
    drawing = cursor.drawing
    if drawing is None:
        sheet.note("Reading the path that the thread took…")
        return
    levels = [(drawing, drawing.name)]
    for host, _ in cursor.hosts:
        outer, title = levels[-1]
        inner = next((node.inner for node in outer.nodes if node.name == host), None)
        levels += [(inner, f"{title} > {host}")] if inner else []
    for depth, (drawing, title) in reversed(list(enumerate(levels))):
        sheet.heading(title, right=("● cursor  ━ taken", FAINT))
        _show_picture(
            sheet, cursor, drawing, _at_cursor(cursor, depth), follow=depth == len(levels) - 1
        )
        _show_edges(sheet, cursor, drawing)


def _at_cursor(cursor: CursorView, depth: int) -> Collection[str]:
    """The nodes that the cursor is in, in the graph that lies `depth` subgraphs down."""
    event = cursor.entry.event
    if call := cursor.step.call:
        return [{"input": START, "return": END}.get(call.kind) or (*call.callers, call.name)[0]]
    if depth < len(cursor.hosts):
        return [cursor.hosts[depth][0]]
    if node := getattr(event, "node", None):
        return [node]
    if isinstance(event, ev.StepCommitted):
        return [name.removesuffix("[send]") for name in event.trace]
    if isinstance(event, ev.TurnStarted) or not cursor.latest_work.tasks:
        return [START]
    return [task.path[0][0] for task in cursor.latest_work.tasks if task.first <= cursor.position]


def _show_picture(
    sheet: RowSheet, cursor: CursorView, drawing: Drawing, current: Collection[str], *, follow: bool
) -> None:
    loops = {edge.source for edge in drawing.edges if edge.source == edge.target}
    edges = [edge for edge in drawing.edges if edge.source != edge.target]
    pairs = list(dict.fromkeys((edge.source, edge.target) for edge in edges))
    taken = {(edge.source, edge.target) for edge in edges if _is_reached(edge, cursor)}
    wires = Counter(name for pair in pairs for name in pair)
    labels = {
        node.name: _label(node, cursor, node.name in current, node.name in loops, wires[node.name])
        for node in drawing.nodes
        if node.name != END or wires[END]
    }
    layout = lay_out({name: text.cell_length for name, text in labels.items()}, pairs)
    canvas = Canvas()
    for pair in sorted(pairs, key=taken.__contains__):
        rises = layout.nodes[pair[0]][1] > layout.nodes[pair[1]][1]
        style = GOOD if pair in taken else FUTURE
        canvas.wire(layout.wires[pair], style, heavy=pair in taken, rises=rises)
    for name, text in labels.items():
        canvas.label(layout.nodes[name], text)
    lines = canvas.lines()
    focus = next((name for name in labels if name in current), START)
    x, focus_y = layout.nodes[focus]
    spare = sheet.width - max(text.cell_length for text in lines)
    pan = min(max(x + (labels[focus].cell_length - sheet.width) // 2, 0), max(-spare, 0))
    for y, text in enumerate(lines):
        is_current = follow and y == focus_y
        key = ("graph", drawing.name, y)
        sheet.add(text[pan:], indent=max(spare // 2, 0), key=key, current=is_current)


def _label(
    node: DrawnNode, cursor: CursorView, is_current: bool, loops: bool, wires: int
) -> Content:
    if cursor.is_head and node.state in ("failed", "waiting"):
        asks = any(node.name in each.path for each in cursor.moment.questions)
        sleeps = any(node.name in each.path for each in cursor.moment.sleeps)
        is_asleep = node.state == "waiting" and sleeps and not asks
        sign, style = _LOOKS["sleeping" if is_asleep else node.state]
    else:
        reached = "visited" if _is_reached(node, cursor) else "unvisited"
        sign, style = _LOOKS["cursor" if is_current else reached]
    name = shortened(node_name(node.name), _NAME_CELLS_MAX)
    text = f" {sign} {name}{' ⊞' * bool(node.inner)}{' ↺' * loops} "
    return line((text.center(wires), style))


def _show_edges(sheet: RowSheet, cursor: CursorView, drawing: Drawing) -> None:
    sheet.heading(("Edges", FAINT), right=("times taken" * cursor.is_head, FAINT))
    for edge in drawing.edges:
        is_taken = _is_reached(edge, cursor)
        labels = ", ".join(label for label in edge.labels if label != edge.target)
        how = f"if {labels}" if labels else "" if edge.kind == "edge" else edge.kind
        way = f"{node_name(edge.source)} → {node_name(edge.target)}"
        times = f"{edge.taken:,}" if cursor.is_head else "✓"
        text = line(way, (f"  {how}", KEY if is_taken else FAINT))
        sheet.add(text if is_taken else text.stylize(FUTURE), right=(times * is_taken, GOOD))


def _is_reached(part: DrawnNode | DrawnEdge, cursor: CursorView) -> bool:
    return part.first is not None and part.first <= cursor.position


# Placing nodes and wires on the grid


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
class _GridItem:
    """A node or, without a name, the place where an edge passes through a layer."""

    name: str | None
    width: int = 1
    x: int = 0
    above: "list[_EdgeSegment]" = field(default_factory=list)
    below: "list[_EdgeSegment]" = field(default_factory=list)

    @property
    def is_node(self) -> bool:
        return self.name is not None

    @property
    def middle(self) -> int:
        return self.x + self.width // 2


@dataclass(eq=False)
class _EdgeSegment:
    """An edge's way from one layer to the next."""

    upper: _GridItem
    lower: _GridItem
    rises: bool
    top: int = 0
    bottom: int = 0
    corners: list[Point] = field(default_factory=list)


@dataclass(frozen=True)
class _Cluster:
    """Items that stand side by side, and where each would have the cluster start."""

    items: list[_GridItem]
    starts: list[float]

    @property
    def start(self) -> int:
        """The mean of what its nodes prefer. Wires count only where it has no node."""
        pairs = zip(self.items, self.starts, strict=True)
        return floor(fmean([start for item, start in pairs if item.is_node] or self.starts))

    @property
    def end(self) -> int:
        return self.start + sum(item.width + _GAP for item in self.items)

    def joined(self, following: "_Cluster") -> "_Cluster":
        theirs = [start - (self.end - self.start) for start in following.starts]
        return _Cluster(self.items + following.items, self.starts + theirs)


def lay_out(widths: Mapping[str, int], edges: Sequence[Edge]) -> Layout:
    """The first node goes at the top, and END at the bottom. No edge may be a self-loop."""
    depths = _depths(list(widths), edges)
    items = {name: _GridItem(name, width) for name, width in widths.items()}
    layers: dict[int, list[_GridItem]] = defaultdict(list)
    for name, item in items.items():
        layers[depths[name]].append(item)
    chains = {edge: _chain(edge, items, depths, layers) for edge in edges}
    nodes: dict[str, Point] = {}
    y = 0
    for depth in sorted(layers):
        _place(layers[depth])
        if depth:
            y = _route([segment for item in layers[depth] for segment in item.above], y + 1)
        nodes |= {item.name: (item.x, y) for item in layers[depth] if item.name is not None}
    left = min(item.x for layer in layers.values() for item in layer)
    wires = {}
    for (source, target), chain in chains.items():
        corners = [(x - left, y) for segment in chain for x, y in segment.corners]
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
    if END in depths:
        depths[END] = max(depth for name, depth in depths.items() if name != END) + 1
    return depths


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
    edge: Edge,
    items: dict[str, _GridItem],
    depths: dict[str, int],
    layers: dict[int, list[_GridItem]],
) -> list[_EdgeSegment]:
    upper, lower = sorted(edge, key=depths.__getitem__)
    passes = []
    for depth in range(depths[upper] + 1, depths[lower]):
        passes.append(_GridItem(None))
        layers[depth].append(passes[-1])
    segments = [
        _EdgeSegment(*pair, rises=upper != edge[0])
        for pair in pairwise([items[upper], *passes, items[lower]])
    ]
    for segment in segments:
        segment.upper.below.append(segment)
        segment.lower.above.append(segment)
    return segments


def _place(layer: list[_GridItem]) -> None:
    """Put each item under what leads to it, as nearly as its neighbours allow."""
    layer.sort(key=lambda item: fmean([segment.upper.middle for segment in item.above] or [inf]))
    for upper in {segment.upper for item in layer for segment in item.above}:
        upper.below.sort(key=lambda segment: layer.index(segment.lower))
        for segment, x in zip(upper.below, _ports(upper), strict=True):
            segment.top = x
    clusters: list[_Cluster] = []
    for item in layer:
        cluster = _Cluster(
            [item], [_preferred_x(item) if item.above else clusters[-1].end if clusters else 0]
        )
        while clusters and cluster.start < clusters[-1].end:
            cluster = clusters.pop().joined(cluster)
        clusters.append(cluster)
    for cluster in clusters:
        x = cluster.start
        for item in cluster.items:
            item.x, x = x, x + item.width + _GAP
            _attach_incoming(item)


def _preferred_x(item: _GridItem) -> float:
    """Where the item's left end would best be. A node lines up with nodes before wires."""
    nodes = [
        segment.upper.middle for segment in item.above if item.is_node and segment.upper.is_node
    ]
    return fmean(nodes or [segment.top for segment in item.above]) - item.width // 2


def _ports(item: _GridItem) -> list[int]:
    count = len(item.below)
    stride = 2 if 2 * count - 1 <= item.width else 1
    first = item.middle - stride * (count - 1) // 2
    return [first + stride * index for index in range(count)]


def _attach_incoming(item: _GridItem) -> None:
    """Each wire comes straight down, or else to the nearest cell that is left for it."""
    item.above.sort(key=lambda segment: segment.top)
    margin = int(item.width >= len(item.above) + 2)
    free, last = item.x + margin, item.x + item.width - margin - len(item.above)
    for index, segment in enumerate(item.above):
        segment.bottom = min(max(segment.top, free), last + index)
        free = segment.bottom + 1


def _route(segments: list[_EdgeSegment], y: int) -> int:
    """Give each segment that moves sideways a row to do it in. Returns the next layer's row."""
    rows: dict[_EdgeSegment, int] = {}
    waiting = [segment for segment in segments if segment.top != segment.bottom]
    waiting.sort(key=lambda segment: segment.top if segment.bottom < segment.top else -segment.top)
    while waiting:
        tops = {
            segment.top for segment in waiting
        }  # A wire must leave a column before another enters.
        segment = next((each for each in waiting if each.bottom not in tops), waiting[0])
        waiting.remove(segment)
        rows[segment] = 1 + max(
            (rows[other] for other in rows if _overlap(segment, other)), default=-1
        )
    # A wire that rises needs room for its arrow.
    rises = any(segment.rises and segment.upper.is_node for segment in rows)
    last = y + rises + max(rows.values(), default=-1) + 1
    for segment in segments:
        turn = y + rises + rows.get(segment, -rises)
        segment.corners = [
            (segment.top, y),
            (segment.top, turn),
            (segment.bottom, turn),
            (segment.bottom, last),
        ]
    return last + 1


def _overlap(a: _EdgeSegment, b: _EdgeSegment) -> bool:
    return max(min(a.top, a.bottom), min(b.top, b.bottom)) <= min(
        max(a.top, a.bottom), max(b.top, b.bottom)
    )


# Drawing wires that join and cross


_UP, _DOWN, _LEFT, _RIGHT = 1, 2, 4, 8
_LIGHT = " │││─╯╮┤─╰╭├─┴┬┼"
_HEAVY = " ┃┃┃━┛┓┫━┗┏┣━┻┳╋"
"""Indexed by the sum of the directions in which a cell is joined."""


class Canvas:
    def __init__(self) -> None:
        self._joints: dict[Point, int] = defaultdict(int)
        self._cells: dict[Point, tuple[str, str]] = {}
        self._labels: dict[Point, Content] = {}

    def wire(self, corners: Sequence[Point], style: str, *, heavy: bool, rises: bool) -> None:
        """A line through the corners, with an arrow at the last. Later wires lie on top."""
        (x, y), way = corners[0], -1 if rises else 1
        points = [(x, y - way), *_points(corners)]
        for before, here, after in zip(points, points[1:], points[2:], strict=False):
            self._joints[here] |= _towards(here, before) | _towards(here, after)
            self._cells[here] = (_HEAVY if heavy else _LIGHT)[self._joints[here]], style
        self._cells[points[-1]] = ("▲▼" if heavy else "△▽")[not rises], style

    def label(self, place: Point, text: Content) -> None:
        self._labels[place] = text

    def lines(self) -> list[Content]:
        rows: dict[int, dict[int, tuple[str, str] | Content]] = defaultdict(dict)
        for (x, y), cell in (self._cells | self._labels).items():
            rows[y][x] = cell
        return [line(*_parts(rows[y])) for y in range(max(rows) + 1)]


def _points(corners: Sequence[Point]) -> Iterator[Point]:
    yield corners[0]
    for (x, y), (to_x, to_y) in pairwise(corners):
        while (x, y) != (to_x, to_y):
            x, y = x + (to_x > x) - (to_x < x), y + (to_y > y) - (to_y < y)
            yield x, y


def _towards(here: Point, there: Point) -> int:
    if here[0] == there[0]:
        return _UP if there[1] < here[1] else _DOWN
    return _LEFT if there[0] < here[0] else _RIGHT


def _parts(row: dict[int, tuple[str, str] | Content]) -> Iterator[Part]:
    reached = 0
    for x, cell in sorted(row.items()):
        yield " " * (x - reached)
        yield cell
        reached = x + (cell.cell_length if isinstance(cell, Content) else 1)
