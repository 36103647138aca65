"""A dialog that writes to the log. It says what it will append, and asks once."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Static

from eventgraph import EventgraphError
from eventgraph.tui.loader import Loader
from eventgraph.tui.screens.dialog import Dialog
from eventgraph.tui.text import BAD, FAINT, line
from eventgraph.tui.widgets.footer import Footer, Hint

T = TypeVar("T")


class Form(Dialog[T]):
    """It is dismissed with what the write returned. If that is refused, what was typed stays."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "cancel", priority=True),
        Binding("ctrl+s", "submit", priority=True),
    ]

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title, self._footer = title, Footer()
        self._outlook = Static(id="outlook")
        self._writer: Loader[T] = Loader(self, self._written, self._refuse)

    def fields(self) -> ComposeResult:
        raise NotImplementedError

    def plan(self) -> tuple[str, Callable[[], T]]:
        """What would be appended, in words, and the call that does it. Raises if there is none."""
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = line(self._title)
            yield from self.fields()
            yield self._outlook
            yield self._footer

    def offer(self, *hints: Hint) -> None:
        self._footer.show(hints, always=[Hint("Esc", "cancel", "cancel")])

    def preview(self) -> None:
        try:
            self._outlook.update(line((self.plan()[0], FAINT)))
        except EventgraphError as error:
            self._refuse(error)

    def action_submit(self) -> None:
        try:
            _, write = self.plan()
        except EventgraphError as error:
            self._refuse(error)
        else:
            if self.is_active and not self._writer.is_busy:
                self._writer.request(write)

    def action_cancel(self) -> None:
        if not self._writer.is_busy:  # It is too late for that.
            self.dismiss()

    def _written(self, result: T) -> None:
        self.dismiss(result)

    def _refuse(self, error: EventgraphError) -> None:
        self._outlook.update(line((str(error), BAD)))
