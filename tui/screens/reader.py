"""Something to read, over the browser: the help, a comparison or a request."""

from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

from textual.app import ComposeResult
from textual.binding import BindingType

from eventgraph import EventgraphError
from eventgraph.tui import keys
from eventgraph.tui.loader import Loader
from eventgraph.tui.screens.dialog import Dialog
from eventgraph.tui.screens.rows import RowScreen
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.text import BAD
from eventgraph.tui.widgets.footer import Footer, Hint
from eventgraph.tui.widgets.page import Document

T = TypeVar("T")


class Reader(RowScreen[None], Dialog[None], Generic[T]):
    """Shows `view` of what `read` gives, which may take its time."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape,q,question_mark", "dismiss"),
        *keys.bindings(keys.COPYING),
    ]

    def __init__(
        self,
        title: str,
        read: Callable[[], T],
        view: Callable[[Sheet, T], None],
        *,
        has_values: bool = True,
    ) -> None:
        super().__init__()
        self._read, self._view, self._has_values = read, view, has_values
        self._page = Document()
        self._page.border_title = title

    def compose(self) -> ComposeResult:
        yield self._page
        of_values = [
            Hint("Enter", "unfold"),
            *(Hint(k.shown, k.hint, k.action) for k in keys.COPYING),
        ]
        moves = Hint("Esc", "back", "dismiss"), Hint("j/k", "move"), Hint("PgDn", "more")
        yield Footer(*moves, *of_values * self._has_values)

    def on_mount(self) -> None:
        self._page.fill(lambda sheet: sheet.note("Reading…"))
        Loader(self, self._arrived, self._failed).request(self._read)

    def _arrived(self, subject: T) -> None:
        self._page.fill(lambda sheet: self._view(sheet, subject))

    def _failed(self, error: EventgraphError) -> None:
        self._page.fill(lambda sheet: sheet.note(str(error), BAD))
