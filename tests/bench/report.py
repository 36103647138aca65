"""The table and the chart of docs/speed.md. `python report.py SAMPLES.json CHART.svg`"""

import json
import sys
from math import log10
from pathlib import Path

from peers import FLOOR, PEERS, WORKLOADS, Result, figure

OURS, LANGGRAPH = "ours", "langgraph"
Times = dict[str, dict[str, float]]
"""The fastest wall time of each engine, by workload."""

_BAR, _GROUP, _LEFT, _DECADE = 11, 58, 96, 100
_SERIES = {
    "eventgraph": "#1f6feb",
    "best peer": "#d29922",
    "LangGraph": "#a371f7",
    "floor": "#8b949e",
}


def load(path: Path) -> Times:
    times: Times = {workload: {} for workload in WORKLOADS}
    for result in (Result(**row) for row in json.loads(path.read_text())):
        if result.sync == "full" and (least := result.least("wall_s")):
            times[result.workload][result.engine] = least * 1000
    return {workload: engines for workload, engines in times.items() if OURS in engines}


def best_peer(engines: dict[str, float]) -> str:
    return min(engines.keys() & PEERS, key=engines.__getitem__)


def table(times: Times) -> str:
    lines = [
        "| Workload | eventgraph | LangGraph | Best peer | Floor "
        "| vs LangGraph | vs best peer | x floor |",
        "|---|" + "---:|" * 7,
    ]
    for workload, engines in times.items():
        ours, best = engines[OURS], best_peer(engines)
        cells = [
            f"`{workload}`",
            figure(ours),
            figure(engines.get(LANGGRAPH)),
            f"{figure(engines[best])} ({best})",
            figure(engines.get(FLOOR)),
            figure(engines.get(LANGGRAPH), ours),
            figure(engines[best], ours),
            figure(ours, engines.get(FLOOR)),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(times: Times) -> str:
    """Bars on a logarithmic scale from 0.1 ms."""
    height = 50 + _GROUP * len(times)
    parts = [f'<rect width="760" height="{height}" fill="white"/>']
    for index, (name, colour) in enumerate(_SERIES.items()):
        x = _LEFT + 100 * index
        parts.append(f'<rect x="{x}" y="12" width="10" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{x + 14}" y="21">{name}</text>')
    parts.append(f'<text x="{_LEFT + 400}" y="21">ms, log scale; shorter is better</text>')
    for row, (workload, engines) in enumerate(times.items()):
        top = 40 + _GROUP * row
        parts.append(f'<text x="10" y="{top + 26}" font-weight="bold">{workload}</text>')
        shown = (OURS, best_peer(engines), LANGGRAPH, FLOOR)
        for index, (engine, colour) in enumerate(zip(shown, _SERIES.values(), strict=True)):
            if ms := engines.get(engine):
                y, width = top + (_BAR + 1) * index, max(round(_DECADE * (log10(ms) + 1)), 1)
                size = f'width="{width}" height="{_BAR}"'
                parts.append(f'<rect x="{_LEFT}" y="{y}" {size} fill="{colour}"/>')
                parts.append(f'<text x="{_LEFT + width + 4}" y="{y + 10}">{figure(ms)}</text>')
    frame = f'viewBox="0 0 760 {height}" font-family="sans-serif" font-size="11"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    measured = load(Path(sys.argv[1]))
    Path(sys.argv[2]).write_text(chart(measured))
    print(table(measured))
