"""A question with a one-line answer, at the foot of the screen."""

from collections.abc import Callable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Vertical
from textual.widgets import Input, Static

from eventgraph import EventgraphError
from eventgraph.debug.text import safe_line
from eventgraph.tui.screens.dialog import Dialog
from eventgraph.tui.text import BAD, FAINT, line


class Prompt(Dialog[None]):
    """If `accept` raises, the prompt says why and keeps what was typed."""

    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss")]

    def __init__(
        self, title: str, hint: str, accept: Callable[[str], object], *, text: str = ""
    ) -> None:
        super().__init__()
        self._title, self._accept = title, accept
        self._input = Input(safe_line(text), compact=True)
        self._hint = Static(line((hint, FAINT)))

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = self._title
            yield self._input
            yield self._hint

    def on_mount(self) -> None:
        self.set_focus(self._input)  # At once, for what has been typed ahead.

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if not self.is_active:
            return
        try:
            self._accept(event.value)
        except EventgraphError as error:
            self._hint.update(line((str(error), BAD)))
        else:
            self.dismiss()
