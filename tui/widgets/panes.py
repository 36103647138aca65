"""The three panes: the table of threads, or else the trace above the tabs."""

from textual import events
from textual.app import ComposeResult
from textual.containers import Container
from textual.content import Content
from textual.style import Style

from eventgraph import Log
from eventgraph.tui import keys
from eventgraph.tui.loader import Pace
from eventgraph.tui.rows import Key, RowSheet
from eventgraph.tui.scene import TABS, PaneSizes, ThreadScene
from eventgraph.tui.text import FAINT, line
from eventgraph.tui.widgets.rowlist import RowList
from eventgraph.tui.widgets.threads import ThreadPane
from eventgraph.tui.widgets.trace import TracePane


class Detail(RowList):
    """The pane with the tabs. Each tab keeps its own selection and scroll position."""

    def __init__(self) -> None:
        super().__init__(id="detail")
        self._tab = TABS[0]
        self._left_at: dict[str, tuple[int, int]] = {}
        self._current: Key | None = None
        self._spot: object = None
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
        if scene.tab == TABS[0] and scene.spot != self._spot:  # Another row is read from its top.
            self.rows = ()
            self.select(0, top=0)
        self._spot = scene.spot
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
    shown = [name for name in TABS if name != "Files" or has_workspace or name == active]
    return line(" ").join(_tab(name, is_active=name == active) for name in shown)


def _tab(name: str, *, is_active: bool) -> Content:
    """A tab's title, which can be clicked. The letter that is its key, if any, is underlined."""
    action = f"tab({name!r})"
    key = next(key.shown for key in keys.in_browser() if key.action == action)
    text = line((f"[{name}]", "bold $text-accent") if is_active else (name, f"not bold {FAINT}"))
    if (letter := name.lower().find(key.lower())) >= 0:
        text = text.stylize("underline", letter + is_active, letter + is_active + 1)
    return text.stylize(Style.from_meta({"@click": f"screen.{action}"}))


class Panes(Container):
    """Marks one pane as `active`. The style sheet hides those that do not fit beside it."""

    def __init__(self, log: Log, pace: Pace, *, writable: bool) -> None:
        super().__init__(classes="-on-threads")
        self.threads = ThreadPane(log, pace, writable=writable)
        self.trace, self.detail = TracePane(), Detail()
        self.active: RowList = self.threads
        self._trace_length, self._tab = 0, TABS[0]

    def compose(self) -> ComposeResult:
        self.threads.titles.add_class("of-threads")
        self.trace.titles.add_class("of-trace")
        yield from (self.threads.titles, self.threads, self.threads.preview)
        yield from (self.trace.titles, self.trace, self.detail)

    def show_scene(self, scene: ThreadScene) -> None:
        self._trace_length, self._tab = scene.trace_length, scene.tab
        self._share_height()
        self.trace.show_scene(scene)
        self.detail.show_scene(scene)

    def toggle_zoom(self) -> None:
        self.toggle_class("-zoomed")
        self._share_height()

    def on_resize(self) -> None:
        self._share_height()

    def _share_height(self) -> None:
        """The trace takes what its rows need, up to its share, which is less above a long tab."""
        share = self._trace_rows_max * (3 if self._tab == TABS[0] else 2) // 3
        height = (
            self._trace_rows_max if self._is_trace_alone else max(min(self._trace_length, share), 1)
        )
        if (now := self.trace.styles.height) is None or now.cells != height:
            self.trace.styles.height = height

    @property
    def _is_trace_alone(self) -> bool:
        return self.has_class("-zoomed") and self.active is self.trace

    @property
    def _trace_rows_max(self) -> int:
        room = self.size.height - 1
        return room if self._is_trace_alone else room * 9 // 20

    def activate(self, pane: RowList) -> None:
        self.active = pane
        self.update_classes({f"-on-{each.id}": each is pane for each in self._all})
        self.screen.set_focus(pane)
        self._share_height()

    def cycle(self, way: int) -> None:
        self.activate(self._all[(self._all.index(self.active) + way) % len(self._all)])

    def reveal_detail(self) -> None:
        """For a key that changes what the detail pane shows, while that is hidden."""
        if not self.detail.display:
            self.activate(self.detail if self.has_class("-zoomed") else self.trace)

    def reveal_thread(self) -> None:
        if not (self.detail.display or self.trace.display):
            self.activate(self.trace)

    def highlight(self, text: str) -> None:
        for pane in (self.trace, self.detail):
            pane.highlighted = text
            pane.refresh()

    def sizes(self) -> PaneSizes:
        """They do not depend on which panes are in sight."""
        width = max(self.size.width - 2, 20)
        return PaneSizes(width, width - 1, self._trace_rows_max + 1)

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        pane = event.widget
        if isinstance(pane, RowList) and pane is not self.active and pane is self.screen.focused:
            self.activate(pane)

    @property
    def _all(self) -> list[RowList]:
        return [self.threads, self.trace, self.detail]
