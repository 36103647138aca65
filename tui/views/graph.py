"""The graph, with the path taken as far as the cursor, and the cursor's own nodes marked."""

from collections import Counter
from collections.abc import Collection

from textual.content import Content

from eventgraph import END, START
from eventgraph.core import events as ev
from eventgraph.debug import Drawing, DrawnEdge, DrawnNode
from eventgraph.debug.phrases import node_name
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.spot import Spot
from eventgraph.tui.text import FAINT, FUTURE, GOOD, KEY, line, shortened
from eventgraph.tui.views.canvas import Canvas
from eventgraph.tui.views.layout import lay_out

_NAME_CELLS_MAX = 20
_LOOKS = {
    "cursor": ("●", "bold $text-accent on $accent-muted"),
    "failed": ("✗", "bold $text-error on $error-muted"),
    "waiting": ("?", "bold $text-warning on $warning-muted"),
    "sleeping": ("z", "bold $text-warning on $warning-muted"),
    "visited": ("✓", "$text-success on $success-muted"),
    "unvisited": ("○", f"{FAINT} on $panel"),
}


def show_graph(sheet: Sheet, spot: Spot) -> None:
    drawing = spot.drawing
    if drawing is None:
        sheet.note("Reading the path that the thread took…")
        return
    levels = [(drawing, drawing.name)]
    for host, _ in spot.hosts:
        outer, title = levels[-1]
        inner = next((node.inner for node in outer.nodes if node.name == host), None)
        levels += [(inner, f"{title} > {host}")] if inner else []
    for depth, (drawing, title) in reversed(list(enumerate(levels))):
        sheet.heading(title, right=("● cursor  ━ taken", FAINT))
        _picture(sheet, spot, drawing, _at_cursor(spot, depth), follow=depth == len(levels) - 1)
        _edges(sheet, spot, drawing)


def _at_cursor(spot: Spot, depth: int) -> Collection[str]:
    """The nodes that the cursor is in, in the graph that lies `depth` subgraphs down."""
    event = spot.entry.event
    if depth < len(spot.hosts):
        return [spot.hosts[depth][0]]
    if node := getattr(event, "node", None):
        return [node]
    if isinstance(event, ev.StepCommitted):
        return [name.removesuffix("[send]") for name in event.trace]
    if isinstance(event, ev.TurnStarted) or not spot.latest_work.tasks:
        return [START]
    return [task.path[0][0] for task in spot.latest_work.tasks if task.first <= spot.position]


def _picture(
    sheet: Sheet, spot: Spot, drawing: Drawing, current: Collection[str], *, follow: bool
) -> None:
    loops = {edge.source for edge in drawing.edges if edge.source == edge.target}
    edges = [edge for edge in drawing.edges if edge.source != edge.target]
    pairs = list(dict.fromkeys((edge.source, edge.target) for edge in edges))
    taken = {(edge.source, edge.target) for edge in edges if _is_reached(edge, spot)}
    wires = Counter(name for pair in pairs for name in pair)
    labels = {
        node.name: _label(node, spot, node.name in current, node.name in loops, wires[node.name])
        for node in drawing.nodes
        if node.name != END or wires[END]
    }
    layout, canvas = (
        lay_out({name: text.cell_length for name, text in labels.items()}, pairs),
        Canvas(),
    )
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


def _label(node: DrawnNode, spot: Spot, is_current: bool, loops: bool, wires: int) -> Content:
    if spot.is_head and node.state in ("failed", "waiting"):
        asks = any(node.name in each.path for each in spot.moment.questions)
        sleeps = any(node.name in each.path for each in spot.moment.sleeps)
        is_asleep = node.state == "waiting" and sleeps and not asks
        sign, style = _LOOKS["sleeping" if is_asleep else node.state]
    else:
        reached = "visited" if _is_reached(node, spot) else "unvisited"
        sign, style = _LOOKS["cursor" if is_current else reached]
    name = shortened(node_name(node.name), _NAME_CELLS_MAX)
    text = f" {sign} {name}{' ⊞' * bool(node.inner)}{' ↺' * loops} "
    return line((text.center(wires), style))


def _edges(sheet: Sheet, spot: Spot, drawing: Drawing) -> None:
    sheet.heading(("Edges", FAINT), right=("times taken" * spot.is_head, FAINT))
    for edge in drawing.edges:
        is_taken = _is_reached(edge, spot)
        labels = ", ".join(label for label in edge.labels if label != edge.target)
        how = f"if {labels}" if labels else "" if edge.kind == "edge" else edge.kind
        way = f"{node_name(edge.source)} → {node_name(edge.target)}"
        times = f"{edge.taken:,}" if spot.is_head else "✓"
        text = line(way, (f"  {how}", KEY if is_taken else FAINT))
        sheet.add(text if is_taken else text.stylize(FUTURE), right=(times * is_taken, GOOD))


def _is_reached(part: DrawnNode | DrawnEdge, spot: Spot) -> bool:
    return part.first is not None and part.first <= spot.position
