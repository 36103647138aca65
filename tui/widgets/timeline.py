"""The steps of a thread. Its selection is the cursor, so to move here is to travel."""

import time
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from textual import events
from textual.content import Content
from textual.message import Message
from textual.widget import Widget

from eventgraph import Log
from eventgraph.tui import cursor
from eventgraph.tui.cursor import FAILURE, FORK, QUESTION, RETRY, SLEEP, Landmarks, Motion
from eventgraph.tui.loader import Loader
from eventgraph.tui.rows import Travel
from eventgraph.tui.scene import Scene
from eventgraph.tui.text import BAD, FAINT, FUTURE, KEY, NAME, STRONG, WAITING, line
from eventgraph.tui.widgets.rowlist import RowList

# The steps of a thread. Its selection is the cursor, so to move here is to travel.


@dataclass
class Moved(Message):
    """The user wants the cursor elsewhere."""

    motion: Motion


class Timeline(RowList):
    """It holds only the rows near the cursor. The bar under it stands in for a scrollbar."""

    def __init__(self) -> None:
        super().__init__(id="timeline")
        self.border_title = "Timeline"
        self.unfolded = False

    def show_scene(self, scene: Scene) -> None:
        self.show(scene.timeline, select=next(row.key for row in scene.timeline if row.current))

    def action_move(self, rows: int) -> None:
        self.post_message(Moved((cursor.by_events if self.unfolded else cursor.by_steps)(rows)))

    def action_first(self) -> None:
        self.post_message(Moved(cursor.to_position(1) if self.unfolded else cursor.to_step(0)))

    def action_last(self) -> None:
        self.post_message(Moved(cursor.to_head))

    def click_row(self, index: int) -> None:
        intent = self.rows[index].intent
        if index == self.index:
            self.action_choose()
        elif isinstance(intent, Travel):
            self.post_message(Moved(cursor.to_position(intent.position)))

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        event.prevent_default()
        self.action_move(1)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        event.prevent_default()
        self.action_move(-1)


# The whole thread as one line, to click or drag along.


_SIGN_STYLES = {
    FORK: KEY,
    SLEEP: WAITING,
    RETRY: WAITING,
    QUESTION: WAITING,
    FAILURE: BAD,
}
"""Where two share a cell, the later is drawn."""

_LEAD = " 0 "
_LULL_S = 0.3


class Bar(Widget):
    ALLOW_SELECT = False

    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log
        self._scene: Scene | None = None
        self._landmarks: Landmarks | None = None
        self._mark: int | None = None
        self._shown_at = 0.0
        self._loader = Loader(self, self._read_some, lambda _error: None)  # The panes report it.

    def show(self, scene: Scene | None, *, mark: int | None = None) -> None:
        self._scene, self._mark, self._shown_at = scene, mark, time.monotonic()
        if scene and not (self._landmarks and self._landmarks.thread == scene.place.thread):
            self._landmarks = Landmarks(self._log, scene.place.thread)
            self.survey()
        self.refresh()

    def survey(self) -> None:
        """Look for signs in what has been appended."""
        if self._landmarks:
            self._loader.request(self._landmarks.read_on)

    def render(self) -> Content:
        if self._scene is None or self._landmarks is None:
            return Content()
        here = self._cell(self._scene.place.step)
        cells = [("━", NAME)] * here + [("─", FUTURE)] * (self._cells - here)
        for sign, style in _SIGN_STYLES.items():
            for cell in self._cells_of(self._landmarks.signs.get(sign, [])):
                cells[cell] = sign, f"bold {style}"
        if self._mark is not None:
            cells[self._cell(self._mark)] = "m", STRONG
        cells[here] = "●", KEY
        return line((_LEAD, FAINT), *_runs(cells), (self._tail, FAINT))

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self.capture_mouse()
        self._drag(event)

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self.app.mouse_captured is self:
            self._drag(event)

    def on_mouse_up(self) -> None:
        self.release_mouse()

    def _drag(self, event: events.MouseEvent) -> None:
        share = (event.x - len(_LEAD)) / max(self._cells - 1, 1)
        self.post_message(Moved(cursor.to_step(round(share * self._last))))

    def _read_some(self, is_more: bool) -> None:
        if not is_more:
            self.refresh()
        elif time.monotonic() - self._shown_at < _LULL_S:  # Scrubbing comes first.
            self.set_timer(_LULL_S, self.survey)
        else:
            self.survey()

    @property
    def _last(self) -> int:
        return self._scene.last_step if self._scene else 0

    @property
    def _tail(self) -> str:
        return f" {self._last:,} "

    @property
    def _cells(self) -> int:
        return max(self.size.width - len(_LEAD) - len(self._tail), 1)

    def _cell(self, step: int) -> int:
        return min(step, self._last) * (self._cells - 1) // max(self._last, 1)

    def _cells_of(self, steps: list[int]) -> Iterator[int]:
        """The cells in which any of the steps lie, however many steps there are."""
        index = 0
        while index < len(steps):
            yield (cell := self._cell(steps[index]))
            index = bisect_left(steps, cell + 1, index, key=self._cell)


def _runs(cells: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    return ((sign * len(list(run)), style) for (sign, style), run in groupby(cells))
