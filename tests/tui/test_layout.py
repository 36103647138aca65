"""The drawing of any graph keeps its nodes apart, and its wires off them."""

import random
from itertools import pairwise

import pytest

from eventgraph import END, START
from eventgraph.tui.text import line
from eventgraph.tui.views.graph import Canvas, lay_out


def test_a_loop_is_drawn_with_an_arrow_back_up():
    widths = {START: 7, "model": 7, "tools": 7, "tool": 7}
    edges = [(START, "model"), ("model", "tools"), ("tools", "tool"), ("tool", "model")]
    layout, canvas = lay_out(widths, edges), Canvas()
    for edge in edges:
        canvas.wire(layout.wires[edge], "", heavy=False, rises=edge[0] == "tool")
    for name, place in layout.nodes.items():
        canvas.label(place, line(f"[{name.strip('_'):^5}]"))
    assert [each.plain for each in canvas.lines()] == [
        "[start]",
        "   ▽",
        "[model]",
        "  │ △",
        "  │ ╰────╮",
        "  ▽      │",
        "[tools]  │",
        "   │ ╭───╯",
        "   ▽ │",
        "[tool ]",
    ]


@pytest.mark.parametrize("seed", range(5))
def test_random_graphs(seed):
    draw = random.Random(seed)
    for _ in range(60):
        inner = [f"n{index}" for index in range(draw.randint(1, 9))]
        pairs = {(draw.choice([START, *inner]), draw.choice([*inner, END])) for _ in range(14)}
        edges = sorted(pair for pair in pairs if pair[0] != pair[1])
        widths = {name: draw.randint(14, 18) for name in (START, *inner, END)}
        layout = lay_out(widths, edges)
        owners = {}
        for name, (x, y) in layout.nodes.items():
            for cell in range(x, x + widths[name]):
                assert owners.setdefault((cell, y), name) == name
        for (source, target), corners in layout.wires.items():
            way = 1 if layout.nodes[source][1] < layout.nodes[target][1] else -1
            assert owners[corners[0][0], corners[0][1] - way] == source
            assert owners[corners[-1][0], corners[-1][1] + way] == target
            for (x0, y0), (x1, y1) in pairwise(corners):
                assert x0 == x1 or y0 == y1
                xs, ys = range(min(x0, x1), max(x0, x1) + 1), range(min(y0, y1), max(y0, y1) + 1)
                assert not any((x, y) in owners for x in xs for y in ys)
