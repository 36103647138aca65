"""What every screen of rows can do: copy or save the selected value."""

from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec import UNSET
from textual.screen import Screen

from eventgraph import InvalidArgument
from eventgraph.debug.browsing.stored import Wire, as_json
from eventgraph.tui.screens.prompt import Prompt
from eventgraph.tui.text import counted
from eventgraph.tui.widgets.rowlist import RowList

T = TypeVar("T")


class RowScreen(Screen[T]):
    def selected_value(self) -> Wire:
        row = self.focused.row if isinstance(self.focused, RowList) else None
        return row.value if row else UNSET

    def action_copy(self) -> None:
        if text := self._selected_json():
            self.app.copy_to_clipboard(text)
            self.notify(f"Copied {counted(len(text), 'character')}. If it did not arrive, press w.")

    def action_save(self) -> None:
        if text := self._selected_json():
            save = partial(self._save, text)
            self.app.push_screen(Prompt("Save as", "A new file", save, text="value.json"))

    def _selected_json(self) -> str:
        if (value := self.selected_value()) is UNSET:
            self.notify("Select a row that holds a value first.")
            return ""
        return as_json(value)

    def _save(self, text: str, name: str) -> None:
        try:
            with Path(name).expanduser().open("x", encoding="utf-8") as file:
                file.write(text + "\n")
        except FileExistsError:
            raise InvalidArgument("That file exists already. Choose another name.") from None
        except (OSError, ValueError, RuntimeError) as error:
            raise InvalidArgument(f"It cannot be saved there: {error}") from None
        self.notify(f"Saved to {name}.")
