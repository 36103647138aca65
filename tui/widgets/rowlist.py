"""The one list that every pane is made of. It draws only the rows that can be seen."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from textual import events
from textual.binding import BindingType
from textual.content import Content, Span
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.style import Style
from textual.visual import Visual
from textual.widget import Widget

from eventgraph.tui import keys
from eventgraph.tui.rows import Key, OpenThread, Row, RowSheet, Unfold
from eventgraph.tui.text import FAINT, KEY, line

_MARGIN_ROWS = 3
_STRIPS_KEPT = 1000
_BLANK = Content()
_HIT = "$background on $warning"


class _LineLook(NamedTuple):
    """All that decides how a line is drawn."""

    text: str
    spans: tuple[Span, ...]
    is_selected: bool
    style: Style
    width: int
    highlighted: str


class Caption(Widget):
    """Text above or below a list. To change it costs no new layout."""

    ALLOW_SELECT = False
    _text = _BLANK

    def show(self, text: Content) -> None:
        if not text.is_same(self._text):
            self._text = text
            self.refresh()

    def render(self) -> Content:
        return self._text


class RowList(ScrollView, can_focus=True, inherit_bindings=False):
    BINDINGS: ClassVar[list[BindingType]] = keys.bindings(keys.IN_LISTS)
    COMPONENT_CLASSES: ClassVar[set[str]] = {"row-list--selected"}
    ALLOW_SELECT = False

    @dataclass
    class Selected(Message):
        """The user moved to this row."""

        source: "RowList"
        row: Row

    @dataclass
    class Chosen(Message):
        """The user pressed Enter on this row, or clicked it again."""

        source: "RowList"
        row: Row

    @dataclass
    class Resized(Message):
        """The list's rows need laying out again."""

    def __init__(self, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.rows: Sequence[Row] = ()
        self.index = 0
        self.highlighted = ""
        """The text to pick out, in any case."""
        self._strips: dict[_LineLook, Strip] = {}
        self._drawn: dict[int, _LineLook] = {}
        self.auto_links = False

    @property
    def row(self) -> Row | None:
        return self.rows[self.index] if self.rows else None

    @property
    def text_width(self) -> int:
        """The width, less the selection's gutter, a margin and the scrollbar."""
        return max(self.size.width - 2 - self.styles.scrollbar_size_vertical, 20)

    def show(self, rows: Sequence[Row], *, select: Key | None = None) -> None:
        """Rows that were there before stay in their place, and so does the selection."""
        places = {row.key: index for index, row in enumerate(rows) if row.key is not None}
        old, top = self.row, self.scroll_offset.y
        kept = places.get(old.key) if old and old.key else None
        index = places.get(select, kept) if select else kept
        if top and kept is not None:  # At the very top, new rows come into view instead.
            top += kept - self.index
        self.rows = rows
        self.virtual_size = Size(0, len(rows))
        self.select(self.index if index is None else index, top=top, reveal=select is not None)

    def select(self, index: int, *, top: int | None = None, reveal: bool = True) -> None:
        self.index = max(min(index, len(self.rows) - 1), 0)
        top, height = self.scroll_offset.y if top is None else top, self.size.height
        if reveal:
            margin = min(_MARGIN_ROWS, (height - 1) // 2)
            top = max(min(top, self.index - margin), self.index + margin + 1 - height)
        self.scroll_target_y = self.scroll_y = max(min(top, len(self.rows) - height), 0)
        for y in range(height):  # Painting is most of what a key costs.
            if self._look(y) != self._drawn.get(y):
                self.refresh_line(self.scroll_offset.y + y)

    def render_line(self, y: int) -> Strip:
        self._drawn[y] = look = self._look(y)
        if look not in self._strips:
            if len(self._strips) > _STRIPS_KEPT:
                self._strips.clear()
            self._strips[look] = self._strip(look)
        return self._strips[look]

    @property
    def shows_selection(self) -> bool:
        return True

    def action_move(self, rows: int) -> None:
        self.select(self.index + rows)
        if self.row:
            self.post_message(self.Selected(self, self.row))

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(self.size.height - 1, 1))

    def action_first(self) -> None:
        self.action_move(-self.index)

    def action_last(self) -> None:
        self.action_move(len(self.rows) - 1 - self.index)

    def action_choose(self) -> None:
        if self.row:
            self.post_message(self.Chosen(self, self.row))

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is not None and (index := self.scroll_offset.y + offset.y) < len(self.rows):
            self.click_row(index)

    def click_row(self, index: int) -> None:
        if index == self.index:
            self.action_choose()
        else:
            self.select(index, reveal=False)  # It stays under the pointer, for a second click.
            self.post_message(self.Selected(self, self.rows[index]))
            # It looks like a link, and acts as one.
            if isinstance(self.rows[index].intent, OpenThread):
                self.action_choose()

    def on_resize(self) -> None:
        self.select(self.index)
        self.post_message(self.Resized())

    def _look(self, y: int) -> _LineLook:
        index = self.scroll_offset.y + y
        text = self.rows[index].text if index < len(self.rows) else _BLANK
        is_selected = index == self.index and bool(self.rows) and self.shows_selection
        style = self.get_visual_style("row-list--selected") if is_selected else self.visual_style
        spans = tuple(text.spans)
        return _LineLook(text.plain, spans, is_selected, style, self.size.width, self.highlighted)

    def _strip(self, look: _LineLook) -> Strip:
        text = line(("▌" if look.is_selected else " ", KEY), Content(look.text, list(look.spans)))
        if look.highlighted:
            pattern = re.compile(re.escape(look.highlighted), re.IGNORECASE)
            text = text.highlight_regex(pattern, style=_HIT)
        text = text.truncate(look.width)
        return Visual.to_strips(self, text, look.width, 1, look.style, pad=True)[0]


class Page(RowList):
    """Rows that lay themselves out again when they are resized, or a value is unfolded."""

    def __init__(self, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self._fill: Callable[[RowSheet], object] = lambda _sheet: None
        self._folds: dict[Key, int] = {}

    def fill(self, view: Callable[[RowSheet], object]) -> None:
        """`view` runs on the UI's thread, so it must not read the log."""
        self._fill = view
        self._lay_out()

    def say(self, text: str, style: str = FAINT) -> None:
        """Show only this message."""
        self.fill(lambda sheet: sheet.note(text, style))

    def action_choose(self) -> None:
        if self.row and isinstance(intent := self.row.intent, Unfold):
            self._folds[intent.key] = intent.count
            self._lay_out()
        else:
            super().action_choose()

    def on_resize(self) -> None:
        self._lay_out()

    def _lay_out(self) -> None:
        sheet = RowSheet(self.text_width, self._folds)
        self._fill(sheet)
        self.show(sheet.rows)


class TextPage(Page):
    """A page for reading, which shows a selection only while it has the focus."""

    @property
    def shows_selection(self) -> bool:
        return self.has_focus
