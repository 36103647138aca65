"""Rows that lay themselves out again when they are resized, or a value in them is unfolded."""

from collections.abc import Callable

from eventgraph.tui.rows import Key, Unfold
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.widgets.rowlist import RowList


class Page(RowList):
    def __init__(self, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self._fill: Callable[[Sheet], object] = lambda _sheet: None
        self._folds: dict[Key, int] = {}

    def fill(self, view: Callable[[Sheet], object]) -> None:
        """`view` runs on the UI's thread, so it must not read the log."""
        self._fill = view
        self._lay_out()

    def action_choose(self) -> None:
        if self.row and isinstance(intent := self.row.intent, Unfold):
            self._folds[intent.key] = intent.count
            self._lay_out()
        else:
            super().action_choose()

    def on_resize(self) -> None:
        self._lay_out()

    def _lay_out(self) -> None:
        sheet = Sheet(self.text_width, self._folds)
        self._fill(sheet)
        self.show(sheet.rows)


class Document(Page):
    """A page for reading, which shows a selection only while it has the focus."""

    @property
    def shows_selection(self) -> bool:
        return self.has_focus
