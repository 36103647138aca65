"""A grid of cells on which wires join and cross."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from textual.content import Content

from eventgraph.tui.text import Part, line
from eventgraph.tui.views.layout import Point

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
