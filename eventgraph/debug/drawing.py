"""A graph's nodes and edges, with the path that a thread took through them.

`draw` and `draw_graph` give a `Drawing`, which is plain data that the TUI lays out. `to_mermaid`
and `to_dot` write one as source, in which names are only ever labels, and are escaped.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from eventgraph.core import events as ev
from eventgraph.core.limits import check_kind
from eventgraph.core.showing import Displayed, bounded
from eventgraph.core.topology import END, START, NodeSpec, Topology
from eventgraph.debug.text import safe_line
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import compile_graph
from eventgraph.log.access import read_thread
from eventgraph.log.log import Log
from eventgraph.log.workflows import WorkflowStep

EdgeKind = Literal["edge", "route", "goto", "send"]


@bounded
class DrawnNode(Struct):
    name: str
    spec: NodeSpec
    inner: "Drawing | None" = None
    """Its subgraph, with all of its runs added up."""
    runs: int = 0
    """How many of its tasks committed."""
    first: int | None = None
    """The position at which it first began, so that one drawing serves every earlier cursor."""
    state: Literal["next", "waiting", "failed"] | None = None
    """How it stands in the step that has not committed."""


@bounded
class DrawnEdge(Struct):
    source: str
    target: str
    kind: EdgeKind
    """A goto, a Send, and a route that the graph does not list are known only once taken."""
    labels: list[str] = []
    taken: int = 0
    first: int | None = None
    """The position at which it was first taken."""


@bounded
class Drawing(Struct, Displayed):
    """`nodes` begins with START and ends with END."""

    name: str
    nodes: list[DrawnNode]
    edges: list[DrawnEdge]


def draw_graph(graph: Graph) -> Drawing:
    """The graph as declared."""
    return _DrawingBuilder(compile_graph(graph).topology).drawing()


def draw(log: Log, thread: str, *, at: int | str | None = None) -> Drawing:
    """The graph that the thread follows at `at`, with the path taken up to there.

    A workflow is drawn as its steps, by name, in the order in which they followed each other.
    """
    reader = read_thread(log, thread).outline()
    end = reader.fold(at).thread
    if end.is_workflow:
        return _draw_workflow(
            end.top.topology.name, reader.workflow_steps(until=end.position).steps
        )
    top = _DrawingBuilder(end.top.topology)
    trackers = {ev.TOP: _ScopeTracker(top, end.top.topology)}
    events = (event for _, events in reader.read() for event in events)
    for position, event in zip(range(1, end.position + 1), events, strict=False):
        if isinstance(event, ev.GraphAdopted):
            trackers[ev.TOP].topology = reader.topologies(event.digest)
        elif isinstance(event, ev.Updated) and event.rerouting:
            trackers[ev.TOP].reroute(event.rerouting.routes, position)
        elif isinstance(event, ev.Abandoned):
            trackers[ev.TOP].tasks.clear()
        elif isinstance(event, ev.TaskEvent | ev.Routed) and (tracker := trackers.get(event.scope)):
            if not isinstance(event, ev.SubgraphEntered):
                tracker.follow(event, position)
            elif inner := tracker.builder.inner.get(event.node):
                trackers[position] = _ScopeTracker(inner, inner.topology)
    for scope, frame in end.frames.items():
        if tracker := trackers.get(scope):
            tracker.mark(frame.ready)
    return top.drawing()


class _DrawingBuilder:
    """Builds one graph's drawing. It leaves out what only an earlier graph of the thread had."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        specs = {START: NodeSpec(), **topology.nodes, END: NodeSpec()}
        self.nodes = {name: DrawnNode(name, spec) for name, spec in specs.items()}
        self.inner = {
            name: _DrawingBuilder(spec.subgraph) for name, spec in specs.items() if spec.subgraph
        }
        self._edges: dict[tuple[str, str, EdgeKind], DrawnEdge] = {}
        for source, targets in topology.edges.items():
            for target in targets:
                self._edge(source, target, "edge")
        for source, routes in topology.conditions.items():
            for label, targets in routes.items():
                for target in targets:
                    self._edge(source, target, "route").labels.append(label)

    def take(self, source: str, target: str, kind: EdgeKind, position: int) -> None:
        if source in self.nodes and target in self.nodes:
            edge = self._edge(source, target, kind)
            edge.taken, edge.first = edge.taken + 1, edge.first or position
            if target == END:
                self.begin(END, position)

    def take_back(self, source: str, target: str) -> None:
        if (edge := self._edges.get((source, target, "route"))) and edge.taken:
            edge.taken -= 1
            edge.first = edge.first if edge.taken else None

    def begin(self, name: str, position: int) -> None:
        if node := self.nodes.get(name):
            node.first = node.first or position

    def drawing(self) -> Drawing:
        for name, builder in self.inner.items():
            self.nodes[name].inner = builder.drawing()
        return Drawing(self.topology.name, list(self.nodes.values()), list(self._edges.values()))

    def _edge(self, source: str, target: str, kind: EdgeKind) -> DrawnEdge:
        if (source, target, kind) not in self._edges:
            self._edges[source, target, kind] = DrawnEdge(source, target, kind)
        return self._edges[source, target, kind]


class _ScopeTracker:
    """Follows the events of one scope, and marks what they did on its graph's drawing."""

    def __init__(self, builder: _DrawingBuilder, topology: Topology) -> None:
        self.builder, self.topology = builder, topology
        self.tasks: dict[ev.TaskKey, ev.TaskEvent] = {}
        """The latest event of each task of the step in flight."""
        self._routes: dict[str, list[str]] = {}

    def reroute(self, routes: dict[str, list[str]], position: int) -> None:
        """Draw these in place of the routes of the last commit."""
        for source, targets in self._routes.items():
            for target in targets:
                self.builder.take_back(source, target)
        for source, targets in routes.items():
            for target in targets:
                self.builder.take(source, target, "route", position)
        self._routes = routes

    def follow(self, event: ev.TaskEvent | ev.Routed, position: int) -> None:
        if isinstance(event, ev.Routed):
            self._commit(event, position)
        elif isinstance(
            event, ev.TaskStarted | ev.TaskCompleted | ev.TaskFailed | ev.Asked | ev.Slept
        ):
            self.tasks[event.node, event.send] = event
            self.builder.begin(event.node, position)

    def mark(self, ready: list[str]) -> None:
        nodes = self.builder.nodes
        for name in ready:
            if name in nodes:
                nodes[name].state = "next"
        for event in self.tasks.values():
            if (node := nodes.get(event.node)) and node.state != "failed":
                if isinstance(event, ev.TaskFailed):
                    node.state = "failed"
                elif isinstance(event, ev.Asked | ev.Slept):
                    node.state = "waiting"

    def _commit(self, event: ev.Routed, position: int) -> None:
        results = [task for task in self.tasks.values() if isinstance(task, ev.TaskCompleted)]
        if isinstance(event, ev.TurnStarted):
            results = [ev.TaskCompleted(START)]
            self.builder.begin(START, position)
        for result in results:
            if node := self.builder.nodes.get(result.node):
                node.runs += 1
            for target, kind in self._ways_out(result, event):
                self.builder.take(result.node, target, kind, position)
        self.tasks.clear()
        self._routes = event.routes

    def _ways_out(
        self, result: ev.TaskCompleted, event: ev.Routed
    ) -> Iterator[tuple[str, EdgeKind]]:
        yield from ((send.node, "send") for send in result.sends)
        if result.goto is not None:
            yield from ((target, "goto") for target in result.goto)
        else:
            yield from ((target, "edge") for target in self.topology.edges.get(result.node, ()))
            yield from ((target, "route") for target in event.routes.get(result.node, ()))


# Workflows


_STEP_STATES: dict[str, Literal["next", "waiting", "failed"]] = {
    "running": "next",
    "waiting": "waiting",
    "held": "waiting",
    "in_doubt": "waiting",
    "failed": "failed",
}


def _draw_workflow(name: str, steps: list[WorkflowStep]) -> Drawing:
    runs: list[list[WorkflowStep]] = []
    called: dict[int, list[WorkflowStep]] = defaultdict(list)
    returns: list[int] = []
    for step in steps:
        if step.kind == "input":
            runs.append([])
            returns.append(0)
        elif step.kind == "return":
            returns[-1] = step.position
        else:
            (runs[-1] if step.parent is None else called[step.parent]).append(step)
    drawing = _draw_calls(name, list(zip(runs, returns, strict=True)), called)
    drawing.nodes[0].first = steps[0].position if steps else None
    return drawing


def _draw_calls(
    name: str, runs: list[tuple[list[WorkflowStep], int]], called: dict[int, list[WorkflowStep]]
) -> Drawing:
    """`runs` has the steps of each call of one function, with the position of its end or 0."""
    by_name: dict[str, list[WorkflowStep]] = defaultdict(list)
    for steps, _ in runs:
        for step in steps:
            by_name[step.name].append(step)
    builder = _DrawingBuilder(Topology(name, {}, dict.fromkeys(by_name, NodeSpec()), {}, {}))
    for steps, ended in runs:
        builder.begin(START, steps[0].position if steps else ended)
        for source, target, position in _successions(steps, ended):
            builder.take(source, target, "edge", position)
    for own_name, calls in by_name.items():
        node = builder.nodes[own_name]
        node.runs, node.first = len(calls), calls[0].position
        node.state = _STEP_STATES.get(calls[-1].status)
        if inner := [(called[call.step], call.ended) for call in calls if call.step in called]:
            node.inner = _draw_calls(own_name, inner, called)
    return builder.drawing()


def _successions(steps: list[WorkflowStep], ended: int) -> Iterator[tuple[str, str, int]]:
    """A step follows those that ended last before it began. So concurrent ones stand abreast."""
    starts = [(step.position, True, step.name) for step in steps]
    ends = [(step.ended, False, step.name) for step in steps if step.ended]
    sources, newly_ended = [START], dict[str, None]()
    for position, is_start, name in sorted([*starts, *ends]) + [(ended, True, END)] * bool(ended):
        if is_start:
            sources, newly_ended = list(newly_ended) or sources, {}
            yield from ((source, name, position) for source in sources)
        else:
            newly_ended[name] = None


# Mermaid and DOT


_TAKEN = "#2e7d32"
FILLS = {"ran": "#c8e6c9", "next": "#bbdefb", "waiting": "#fff59d", "failed": "#ffcdd2"}
_ENDS = {START: "START", END: "END"}


def to_mermaid(drawing: Drawing | Graph) -> str:
    """A flowchart. The edges that were taken are thick, and the others dotted unless static."""
    drawing = _as_drawing(drawing)
    styles = [f"classDef {state} fill:{fill},color:#000" for state, fill in FILLS.items()]
    return "\n  ".join(["flowchart TD", *_mermaid(drawing, "n"), *styles]) + "\n"


def to_dot(drawing: Drawing | Graph) -> str:
    """A Graphviz digraph. The edges that were taken are thick, and those not static dashed."""
    drawing = _as_drawing(drawing)
    return "\n  ".join([f"digraph {_dot_text(drawing.name)} {{", *_dot(drawing, "n")]) + "\n}\n"


def _as_drawing(given: Drawing | Graph) -> Drawing:
    check_kind("drawing", given, Drawing | Graph, "a Graph, or what `draw` or `draw_graph` gives")
    return draw_graph(given) if isinstance(given, Graph) else given


def _mermaid(drawing: Drawing, prefix: str) -> Iterator[str]:
    ids = _ids(drawing, prefix)
    for node in drawing.nodes:
        own, label, state = ids[node.name], _mermaid_text(node_label(node)), state_of(node)
        shape = f"([{label}])" if node.name in _ENDS else f"[{label}]"
        yield own + shape + (f":::{state}" if state else "")
        if node.inner:
            yield f"subgraph {own}_inside [{_mermaid_text(node.name)}]"
            yield from (f"  {line}" for line in _mermaid(node.inner, f"{own}_"))
            yield "end"
            yield f"{own} -.- {own}_inside"
    for edge in drawing.edges:
        arrow = "==>" if edge.taken else "-->" if edge.kind == "edge" else "-.->"
        if label := edge_label(edge):
            arrow += f"|{_mermaid_text(label)}|"
        yield f"{ids[edge.source]} {arrow} {ids[edge.target]}"


def _dot(drawing: Drawing, prefix: str) -> Iterator[str]:
    ids = _ids(drawing, prefix)
    for node in drawing.nodes:
        own, state = ids[node.name], state_of(node)
        shape = "oval" if node.name in _ENDS else "box"
        fill = f', style=filled, fillcolor="{FILLS[state]}"' if state else ""
        yield f"{own} [label={_dot_text(node_label(node))}, shape={shape}{fill}];"
        if node.inner:
            yield f"subgraph cluster_{own} {{"
            yield f"  label={_dot_text(node.name)};"
            yield from (f"  {line}" for line in _dot(node.inner, f"{own}_"))
            yield "}"
            yield f"{own} -> {own}_0 [style=dotted, arrowhead=none];"
    for edge in drawing.edges:
        style = "" if edge.kind == "edge" else ", style=dashed"
        style += f', penwidth=2, color="{_TAKEN}"' if edge.taken else ""
        label = _dot_text(edge_label(edge))
        yield f"{ids[edge.source]} -> {ids[edge.target]} [label={label}{style}];"


def _ids(drawing: Drawing, prefix: str) -> dict[str, str]:
    return {node.name: f"{prefix}{index}" for index, node in enumerate(drawing.nodes)}


def state_of(node: DrawnNode) -> str | None:
    return node.state or ("ran" if node.first else None)


def node_label(node: DrawnNode) -> str:
    state = f" ({node.state})" if node.state else ""
    return _ENDS.get(node.name) or f"{node.name}{_times(node.runs)}{state}"


def edge_label(edge: DrawnEdge) -> str:
    name = edge.kind if edge.kind in ("goto", "send") else ", ".join(edge.labels)
    return f"{name}{_times(edge.taken)}".strip()


def _times(count: int) -> str:
    return f" x{count}" if count > 1 else ""


def _mermaid_text(text: str) -> str:
    """Mermaid reads HTML, Markdown and its own directives inside quotes, but not in entities."""
    escaped = re.sub(r"[^\w ,()]|\b_|_\b", lambda match: f"#{ord(match[0])};", safe_line(text))
    return f'"{escaped}"'


def _dot_text(text: str) -> str:
    escaped = safe_line(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return f'"{escaped}"'
