"""The bottom line: the keys that matter most here, as many as fit."""

from collections.abc import Sequence
from typing import NamedTuple

from textual.content import Content
from textual.style import Style
from textual.widget import Widget

from eventgraph.tui.text import FAINT, KEY, line


class Hint(NamedTuple):
    key: str
    word: str
    action: str = ""
    """What a click on it does."""


class Footer(Widget):
    ALLOW_SELECT = False

    def __init__(self, *hints: Hint) -> None:
        super().__init__()
        self._hints: Sequence[Hint] = hints
        self._always: Sequence[Hint] = ()
        self.auto_links = False

    def show(self, hints: Sequence[Hint], *, always: Sequence[Hint] = ()) -> None:
        if (hints, always) != (self._hints, self._always):
            self._hints, self._always = hints, always
            self.refresh()

    def render(self) -> Content:
        hints, always = list(map(_hint, self._hints)), list(map(_hint, self._always))
        while hints and line(*hints, *always).cell_length > self.size.width:
            hints.pop()
        return line(*hints, *always)


def _hint(hint: Hint) -> Content:
    text = line(" ", (hint.key, KEY), (f" {hint.word} ", FAINT))
    action = hint.action if "." in hint.action else f"screen.{hint.action}"
    return text.stylize(Style.from_meta({"@click": action})) if hint.action else text
