"""The pane with the tabs."""

from textual.content import Content
from textual.style import Style

from eventgraph.tui import keys
from eventgraph.tui.rows import Key
from eventgraph.tui.scene import TABS, Scene
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.text import FAINT, line
from eventgraph.tui.widgets.rowlist import RowList


class Detail(RowList):
    """Each tab keeps its own selection and scroll position."""

    def __init__(self) -> None:
        super().__init__(id="detail")
        self._tab = "State"
        self._left_at: dict[str, tuple[int, int]] = {}
        self._current: Key | None = None
        self.border_title = _tabs(self._tab)

    def show_scene(self, scene: Scene) -> None:
        if scene.tab != self._tab:
            self._left_at[self._tab] = self.index, self.scroll_offset.y
            self._tab, self.border_title = scene.tab, _tabs(scene.tab)
            index, top = self._left_at.get(scene.tab, (0, 0))
            self.rows, self._current = (), None
            self.show(scene.detail)
            self.select(index, top=top, reveal=False)
        current = next((row.key for row in scene.detail if row.current), None)
        self.show(scene.detail, select=current if current != self._current else None)
        self._current = current

    def say(self, message: str, style: str = FAINT) -> None:
        sheet = Sheet(self.text_width)
        sheet.note(message, style)
        self.show(sheet.rows)

    @property
    def shows_selection(self) -> bool:
        return self.has_focus


def _tabs(active: str) -> Content:
    return Content(" ").join(_tab(name, is_active=name == active) for name in TABS)


def _tab(name: str, *, is_active: bool) -> Content:
    """It can be clicked, and the letter that is its key is underlined."""
    action = f"tab({name!r})"
    letter = next(
        name.lower().index(key.shown) for key in keys.in_browser() if key.action == action
    )
    text = line((f"[{name}]", "bold $text-accent") if is_active else (name, f"not bold {FAINT}"))
    text = text.stylize("underline", letter + is_active, letter + is_active + 1)
    return text.stylize(Style.from_meta({"@click": f"screen.{action}"}))
