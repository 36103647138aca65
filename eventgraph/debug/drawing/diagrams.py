"""A drawing as Mermaid or DOT source. Names are only ever labels, and are escaped."""

import re
from collections.abc import Iterator

from eventgraph.core.topology import END, START
from eventgraph.debug.drawing.drawings import Drawing, DrawnEdge, DrawnNode
from eventgraph.debug.text import safe_line

_TAKEN = "#2e7d32"
_FILLS = {"ran": "#c8e6c9", "next": "#bbdefb", "waiting": "#fff59d", "failed": "#ffcdd2"}
_ENDS = {START: "START", END: "END"}


def to_mermaid(drawing: Drawing) -> str:
    """A flowchart. The edges that were taken are thick, and the others dotted unless static."""
    styles = [f"classDef {state} fill:{fill},color:#000" for state, fill in _FILLS.items()]
    return "\n  ".join(["flowchart TD", *_mermaid(drawing, "n"), *styles]) + "\n"


def to_dot(drawing: Drawing) -> str:
    """A Graphviz digraph. The edges that were taken are thick, and those not static dashed."""
    return "\n  ".join([f"digraph {_dot_text(drawing.name)} {{", *_dot(drawing, "n")]) + "\n}\n"


def _mermaid(drawing: Drawing, prefix: str) -> Iterator[str]:
    ids = _ids(drawing, prefix)
    for node in drawing.nodes:
        own, label, state = ids[node.name], _mermaid_text(_node_label(node)), _state(node)
        shape = f"([{label}])" if node.name in _ENDS else f"[{label}]"
        yield own + shape + (f":::{state}" if state else "")
        if node.inner:
            yield f"subgraph {own}_inside [{_mermaid_text(node.name)}]"
            yield from (f"  {line}" for line in _mermaid(node.inner, f"{own}_"))
            yield "end"
            yield f"{own} -.- {own}_inside"
    for edge in drawing.edges:
        arrow = "==>" if edge.taken else "-->" if edge.kind == "edge" else "-.->"
        if label := _edge_label(edge):
            arrow += f"|{_mermaid_text(label)}|"
        yield f"{ids[edge.source]} {arrow} {ids[edge.target]}"


def _dot(drawing: Drawing, prefix: str) -> Iterator[str]:
    ids = _ids(drawing, prefix)
    for node in drawing.nodes:
        own, state = ids[node.name], _state(node)
        shape = "oval" if node.name in _ENDS else "box"
        fill = f', style=filled, fillcolor="{_FILLS[state]}"' if state else ""
        yield f"{own} [label={_dot_text(_node_label(node))}, shape={shape}{fill}];"
        if node.inner:
            yield f"subgraph cluster_{own} {{"
            yield f"  label={_dot_text(node.name)};"
            yield from (f"  {line}" for line in _dot(node.inner, f"{own}_"))
            yield "}"
            yield f"{own} -> {own}_0 [style=dotted, arrowhead=none];"
    for edge in drawing.edges:
        style = "" if edge.kind == "edge" else ", style=dashed"
        style += f', penwidth=2, color="{_TAKEN}"' if edge.taken else ""
        label = _dot_text(_edge_label(edge))
        yield f"{ids[edge.source]} -> {ids[edge.target]} [label={label}{style}];"


def _ids(drawing: Drawing, prefix: str) -> dict[str, str]:
    return {node.name: f"{prefix}{index}" for index, node in enumerate(drawing.nodes)}


def _state(node: DrawnNode) -> str | None:
    return node.state or ("ran" if node.first else None)


def _node_label(node: DrawnNode) -> str:
    state = f" ({node.state})" if node.state else ""
    return _ENDS.get(node.name) or f"{node.name}{_times(node.runs)}{state}"


def _edge_label(edge: DrawnEdge) -> str:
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
