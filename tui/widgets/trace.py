"""The two widgets that move the cursor in time: the trace, and the bar under the panes."""

import time
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, islice

from textual import events
from textual.content import Content
from textual.message import Message
from textual.widget import Widget

from eventgraph import CorruptLog, Entry, Log
from eventgraph.core import events as ev
from eventgraph.debug.browsing.recording import skim
from eventgraph.debug.browsing.steps import call_error
from eventgraph.debug.browsing.threads import forks_of, position_of
from eventgraph.debug.browsing.trace import RunTimes
from eventgraph.log.access import read_thread
from eventgraph.log.workflows import WorkflowSteps
from eventgraph.tui import cursor
from eventgraph.tui.cursor import Motion
from eventgraph.tui.loader import BackgroundLoader
from eventgraph.tui.rows import Pick
from eventgraph.tui.scene import SceneReader, ThreadScene
from eventgraph.tui.text import BAD, FAINT, FUTURE, KEY, NAME, STRONG, WAITING, line
from eventgraph.tui.widgets.rowlist import Caption, RowList


@dataclass
class Moved(Message):
    """The user wants the cursor elsewhere."""

    motion: Motion


@dataclass
class Steered(Message):
    """The user wants another row of the trace, or this one folded or unfolded."""

    order: Callable[[SceneReader], None]


class TracePane(RowList):
    """The rows near the cursor, which is its selection. The `Bar` serves as its scrollbar."""

    def __init__(self) -> None:
        super().__init__(id="trace")
        self.titles = Caption(classes="titles")

    def show_scene(self, scene: ThreadScene) -> None:
        self.titles.show(scene.titles)
        self.show(scene.trace, select=next(row.key for row in scene.trace if row.current))

    def action_move(self, rows: int) -> None:
        self.post_message(Steered(lambda reader: reader.move_rows(rows)))

    def action_first(self) -> None:
        self.post_message(Moved(cursor.to_step(0)))

    def action_last(self) -> None:
        self.post_message(Moved(cursor.to_head))

    def action_choose(self) -> None:
        self.post_message(Steered(SceneReader.toggle_row))

    def click_row(self, index: int) -> None:
        intent = self.rows[index].intent
        if index == self.index:
            self.action_choose()
        elif isinstance(intent, Pick):
            self.post_message(Steered(lambda reader: reader.pick(intent)))

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        event.prevent_default()
        self.action_move(1)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        event.prevent_default()
        self.action_move(-1)


_FAILURE, _QUESTION, _RETRY, _SLEEP, _FORK = "✗", "?", "r", "z", "f"

_EVENTS_AT_ONCE = 2000
_FORKS_MAX = 100
_SIGNS: dict[type[ev.Event], str] = {
    ev.TaskFailed: _FAILURE,
    ev.Asked: _QUESTION,
    ev.BreakpointHit: _QUESTION,
    ev.TaskRetried: _RETRY,
    ev.Slept: _SLEEP,
    ev.Forked: _FORK,
}
_SIGN_STYLES = {
    _FORK: KEY,
    _SLEEP: WAITING,
    _RETRY: WAITING,
    _QUESTION: WAITING,
    _FAILURE: BAD,
}
"""Where two signs share a cell, the later one here is drawn."""

_LEAD = " 0 "
_IDLE_S = 0.3


class _StepSigns:
    """Finds the steps that get a sign on the bar, a stretch at a time, so that nothing waits."""

    def __init__(self, log: Log, thread: str) -> None:
        self.log, self.thread = log, thread
        self.reached = 0
        self.steps: dict[str, list[int]] = defaultdict(list)
        """The steps that have each sign, in order."""
        self.times = RunTimes()
        self._calls: WorkflowSteps | None = None

    def read_on(self) -> bool:
        """Returns whether there may be more to read."""
        start, reader = self.reached, read_thread(self.log, self.thread).outline()
        with suppress(CorruptLog):  # An error is left to the panes, which report it.
            if self._calls or (not start and reader.is_workflow()):
                self._calls = reader.workflow_steps(self._calls, until=start + _EVENTS_AT_ONCE)
            for entry in islice(skim(self.log, self.thread, after=start), _EVENTS_AT_ONCE):
                self.reached = entry.position
                self.times.read(entry)
                if sign := _SIGNS.get(type(entry.event)):
                    self._add(sign, self._step_of(entry))
                elif call_error(entry.event):
                    self._add(_FAILURE, self._step_of(entry))
        if self.reached - start == _EVENTS_AT_ONCE:
            return True
        self._add_forks()
        return False

    def _add(self, sign: str, step: int) -> None:
        steps = self.steps[sign]
        if steps[-1:] != [step]:
            insort(steps, step)  # A workflow's steps may end in any order.

    def _step_of(self, entry: Entry) -> int:
        return self._calls.at(entry.position).step if self._calls else entry.step

    def _add_forks(self) -> None:
        if forks := forks_of(self.log, self.thread, _FORKS_MAX):
            places = (position_of(fork.forked_from) for fork in forks if fork.forked_from)
            entries = (
                skim(self.log, self.thread, after=at - 1) for at in places if at <= self.reached
            )
            steps = {self._step_of(next(each)) for each in entries}
            self.steps[_FORK] = sorted({*self.steps[_FORK], *steps})


class Bar(Widget):
    """The whole thread as one line, to click or drag along."""

    ALLOW_SELECT = False

    @dataclass
    class Timed(Message):
        """It has been through the thread, which was being run in these stretches of time."""

        thread: str
        runs: list[tuple[float, float]]

    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log
        self._scene: ThreadScene | None = None
        self._signs: _StepSigns | None = None
        self._mark: int | None = None
        self._shown_at = 0.0
        # An error is left to the panes, which report it.
        self._loader = BackgroundLoader(self, self._read_some, lambda _error: None)

    def show(self, scene: ThreadScene | None, *, mark: int | None = None) -> None:
        self._scene, self._mark, self._shown_at = scene, mark, time.monotonic()
        if scene and not (self._signs and self._signs.thread == scene.place.thread):
            self._signs = _StepSigns(self._log, scene.place.thread)
            self.reload()
        self.refresh()

    def reload(self) -> None:
        """Look for signs in what has been appended."""
        if self._signs:
            self._loader.request(self._signs.read_on)

    def render(self) -> Content:
        if self._scene is None or self._signs is None:
            return Content()
        here = self._cell(self._scene.place.step)
        cells = [("━", NAME)] * here + [("─", FUTURE)] * (self._cells - here)
        for finding in self._scene.listed.findings if self._scene.listed else ():
            cells[self._cell(finding.step)] = "!", f"bold {WAITING}"
        for sign, style in _SIGN_STYLES.items():
            for cell in self._cells_of(self._signs.steps.get(sign, [])):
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
        if not is_more and self._signs:
            self.post_message(self.Timed(self._signs.thread, self._signs.times.stretches.copy()))
            self.refresh()
        elif time.monotonic() - self._shown_at < _IDLE_S:  # Scrubbing comes first.
            self.set_timer(_IDLE_S, self.reload)
        else:
            self.reload()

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
