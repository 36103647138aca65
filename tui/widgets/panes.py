"""The three panes, and which of them there is room for."""

from itertools import pairwise

from textual import events
from textual.app import ComposeResult
from textual.containers import Container
from textual.content import Content
from textual.style import Style

from eventgraph import Log
from eventgraph.tui import keys
from eventgraph.tui.rows import Key, RowSheet
from eventgraph.tui.scene import TABS, PaneSizes, ThreadScene
from eventgraph.tui.text import FAINT, line
from eventgraph.tui.widgets.rowlist import RowList
from eventgraph.tui.widgets.threads import ThreadPane
from eventgraph.tui.widgets.timeline import Timeline


class Detail(RowList):
    """The pane with the tabs. Each tab keeps its own selection and scroll position."""

    def __init__(self) -> None:
        super().__init__(id="detail")
        self._tab = "State"
        self._left_at: dict[str, tuple[int, int]] = {}
        self._current: Key | None = None
        self._titled = self._tab, False
        self.border_title = _tabs(*self._titled)

    def show_scene(self, scene: ThreadScene) -> None:
        if (titled := (scene.tab, scene.has_workspace)) != self._titled:
            self._titled, self.border_title = titled, _tabs(*titled)
        if scene.tab != self._tab:
            self._left_at[self._tab] = self.index, self.scroll_offset.y
            self._tab = scene.tab
            index, top = self._left_at.get(scene.tab, (0, 0))
            self.rows, self._current = (), None
            self.show(scene.detail)
            self.select(index, top=top, reveal=False)
        current = next((row.key for row in scene.detail if row.current), None)
        self.show(scene.detail, select=current if current != self._current else None)
        self._current = current

    def say(self, message: str, style: str = FAINT) -> None:
        sheet = RowSheet(self.text_width)
        sheet.note(message, style)
        self.show(sheet.rows)

    @property
    def shows_selection(self) -> bool:
        return self.has_focus


def _tabs(active: str, has_workspace: bool) -> Content:
    """With Files there is little room, so the brackets take the place of spaces."""
    shown = [name for name in TABS if name != "Files" or has_workspace or name == active]
    title = _tab(shown[0], is_active=shown[0] == active)
    for previous, name in pairwise(shown):
        gap = "" if "Files" in shown and active in (previous, name) else " "
        title += line(gap, _tab(name, is_active=name == active))
    return title


def _tab(name: str, *, is_active: bool) -> Content:
    """A tab's title, which can be clicked. The letter that is its key is underlined."""
    action = f"tab({name!r})"
    letter = next(
        name.lower().index(key.shown.lower()) for key in keys.in_browser() if key.action == action
    )
    text = line((f"[{name}]", "bold $text-accent") if is_active else (name, f"not bold {FAINT}"))
    text = text.stylize("underline", letter + is_active, letter + is_active + 1)
    return text.stylize(Style.from_meta({"@click": f"screen.{action}"}))


class Panes(Container):
    """Marks one pane as `active`. The style sheet hides those that do not fit beside it."""

    def __init__(self, log: Log, *, writable: bool) -> None:
        super().__init__(classes="-on-threads")
        self.threads = ThreadPane(log, writable=writable)
        self.timeline, self.detail = Timeline(), Detail()
        self.active: RowList = self.threads

    def compose(self) -> ComposeResult:
        yield from self._all

    def activate(self, pane: RowList) -> None:
        self.active = pane
        self.update_classes({f"-on-{each.id}": each is pane for each in self._all})
        self.screen.set_focus(pane)

    def cycle(self, way: int) -> None:
        self.activate(self._all[(self._all.index(self.active) + way) % len(self._all)])

    def reveal_detail(self) -> None:
        """For a key that changes what the detail pane shows, while that is hidden."""
        if not self.detail.display:
            self.activate(self.detail if self.has_class("-zoomed") else self.timeline)

    def reveal_thread(self) -> None:
        if not (self.detail.display or self.timeline.display):
            self.activate(self.timeline)

    def highlight(self, text: str) -> None:
        for pane in (self.timeline, self.detail):
            pane.highlighted = text
            pane.refresh()

    def sizes(self) -> PaneSizes:
        return PaneSizes(
            self.timeline.text_width, self.detail.text_width, self.timeline.size.height + 1
        )

    def on_thread_pane_counted(self, message: ThreadPane.Counted) -> None:
        self.set_class(not message.total, "-empty")

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        pane = event.widget
        if isinstance(pane, RowList) and pane is not self.active and pane is self.screen.focused:
            self.activate(pane)

    @property
    def _all(self) -> list[RowList]:
        return [self.threads, self.timeline, self.detail]
