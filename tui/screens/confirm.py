"""A question that Enter answers."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Vertical
from textual.widgets import Static

from eventgraph.tui.screens.dialog import Dialog
from eventgraph.tui.text import STRONG, line
from eventgraph.tui.widgets.footer import Footer, Hint


class Confirm(Dialog[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        ("enter", "dismiss(True)"),
        ("escape", "dismiss(False)"),
    ]

    def __init__(self, title: str, message: str, verb: str, *, command: str = "") -> None:
        super().__init__()
        self._title, self._message, self._verb, self._command = title, message, verb, command

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = line(self._title)
            yield Static(line(self._message))
            if self._command:
                yield Static(line((self._command, STRONG)))
            yield Footer(
                Hint("Enter", self._verb, "dismiss(True)"), Hint("Esc", "back", "dismiss(False)")
            )
