"""The small screens that open over the browser: a confirmation, a prompt, a text and the help."""

import mimetypes
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from msgspec import UNSET
from textual.app import ComposeResult
from textual.await_complete import AwaitComplete
from textual.binding import BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen, Screen
from textual.widgets import Input, Static

from eventgraph import EventgraphError, InvalidArgument
from eventgraph.core.codec.wire import Wire
from eventgraph.debug.browsing.values import as_json
from eventgraph.debug.media import StoredMedia
from eventgraph.debug.text import counted, safe_line
from eventgraph.tui import keys
from eventgraph.tui.filters import FILTER_HINT
from eventgraph.tui.loader import BackgroundLoader
from eventgraph.tui.rows import RowSheet
from eventgraph.tui.text import BAD, FAINT, KEY, STRONG, line
from eventgraph.tui.widgets.bars import Footer, Hint
from eventgraph.tui.widgets.rowlist import RowList, TextPage

T = TypeVar("T")


class Dialog(ModalScreen[T]):
    """A screen over the browser, which closes once and closes only itself.

    Textual's `dismiss` pops whichever screen is on top, which a second quick key or a write that
    ends late would find to be another.
    """

    _close_on_return: Callable[[], object] | None = None

    def dismiss(self, result: T | None = None) -> AwaitComplete:
        if self.is_active:
            return super().dismiss(result)
        self._close_on_return = partial(self.dismiss, result)
        return AwaitComplete()

    def on_screen_resume(self) -> None:
        if self._close_on_return:
            self._close_on_return()


class Confirm(Dialog[bool]):
    """A question that Enter answers with yes, and Esc with no."""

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


class Prompt(Dialog[None]):
    """Asks for one line. If `accept` raises, it says why and keeps what was typed."""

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


class RowScreen(Screen[T]):
    """A screen of rows, whose selected value can be copied or saved."""

    def reload(self) -> None:
        """The log has changed. A screen that follows it reads again."""

    def selected_value(self) -> Wire:
        row = self.focused.row if isinstance(self.focused, RowList) else None
        return row.value if row else UNSET

    def action_copy(self) -> None:
        if text := self._selected_json():
            self.app.copy_to_clipboard(text)
            self.notify(f"Copied {counted(len(text), 'character')}. If it did not arrive, press w.")

    def action_save(self) -> None:
        if media := StoredMedia.of(self.selected_value()):
            self._save_media(media)
        elif text := self._selected_json():
            save = partial(self._save, f"{text}\n".encode())
            self.app.push_screen(Prompt("Save as", "A new file", save, text="value.json"))

    def _save_media(self, media: StoredMedia) -> None:
        """The name that the log gives it is not offered, since it could be any path."""
        if media.url:
            self.notify("The log has only its address, which is never fetched.")
            return
        name = f"media{mimetypes.guess_extension(media.type) or ''}"
        save = partial(self._save, media.data())
        self.app.push_screen(Prompt("Save as", "A new file", save, text=name))

    def _selected_json(self) -> str:
        if (value := self.selected_value()) is UNSET:
            self.notify("Select a row that holds a value first.")
            return ""
        return as_json(value)

    def _save(self, data: bytes, name: str) -> None:
        try:
            with Path(name).expanduser().open("xb") as file:
                file.write(data)
        except FileExistsError:
            raise InvalidArgument("That file exists already. Choose another name.") from None
        except (OSError, ValueError, RuntimeError) as error:
            raise InvalidArgument(f"It cannot be saved there: {error}") from None
        self.notify(f"Saved to {name}.")


class TextScreen(RowScreen[None], Dialog[None], Generic[T]):
    """Something to read. `read` runs off the UI's thread, and `view` lays out its result."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape,q,question_mark", "dismiss"),
        *keys.bindings(keys.COPYING),
    ]

    def __init__(
        self,
        title: str,
        read: Callable[[], T],
        view: Callable[[RowSheet, T], None],
        *,
        has_values: bool = True,
    ) -> None:
        super().__init__()
        self._read, self._view, self._has_values = read, view, has_values
        self._page = TextPage()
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
        self._page.say("Reading…")
        BackgroundLoader(self, self._arrived, self._failed).request(self._read)

    def _arrived(self, subject: T) -> None:
        self._page.fill(lambda sheet: self._view(sheet, subject))

    def _failed(self, error: EventgraphError) -> None:
        self._page.say(str(error), BAD)


_COLUMN_CELLS = 54
_PANES = {
    "threads": (
        "Threads with findings come first, like ones together. Enter goes to a thread's finding, "
        f"and so does the digit beside it. / filters by: {FILTER_HINT}."
    ),
    "trace": (
        "What the thread did, on one time axis. Enter unfolds repeats, Sends, subagents and, at "
        "last, events. The top line says PAST while the cursor is before the last event, and the "
        "later steps are then dim. Signs here and on the bar:\n! finding, "
        "✗ failure, ? question, r retry, z sleep, f fork, m mark."
    ),
    "detail": (
        "What the thread was at the cursor. Enter unfolds a value, goes to a write, opens a "
        "subagent, or shows the request behind a reply. Select a channel, or a part of one, for b "
        "to blame it and for < to go to its last change."
    ),
}


def show_help(sheet: RowSheet, pane: str, *, writable: bool) -> None:
    """What the pane is for, and then every key."""
    sheet.heading(pane.capitalize())
    sheet.note(_PANES[pane], "")
    groups = {"Move": keys.IN_LISTS, **keys.GROUPS}
    lines = []
    for title, group in groups.items():
        lines += [line(), line((title, STRONG))]
        lines += [line((f" {k.shown:<10}", KEY), k.help) for k in group if writable or not k.writes]
    if sheet.width < 2 * _COLUMN_CELLS:
        left, right = lines, []
    else:
        half = min(
            (i for i, each in enumerate(lines) if not each), key=lambda i: abs(2 * i - len(lines))
        )
        left, right = lines[:half], lines[half:]
    for ours, theirs in zip_longest(left, right, fillvalue=line()):
        sheet.add(ours.truncate(_COLUMN_CELLS, pad=True) if theirs else ours, theirs)
