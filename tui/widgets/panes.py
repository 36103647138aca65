"""The three panes, and which of them there is room for."""

from textual import events
from textual.app import ComposeResult
from textual.containers import Container

from eventgraph import Log
from eventgraph.tui.scene import Room
from eventgraph.tui.widgets.detail import Detail
from eventgraph.tui.widgets.rowlist import RowList
from eventgraph.tui.widgets.threads import Threads
from eventgraph.tui.widgets.timeline import Timeline


class Panes(Container):
    """It only says which pane is `active`. The style sheet hides what does not fit beside it."""

    def __init__(self, log: Log, *, writable: bool) -> None:
        super().__init__(classes="-on-threads")
        self.threads = Threads(log, writable=writable)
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

    def room(self) -> Room:
        return Room(self.timeline.text_width, self.detail.text_width, self.timeline.size.height + 1)

    def on_threads_counted(self, message: Threads.Counted) -> None:
        self.set_class(not message.total, "-empty")

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        pane = event.widget
        if isinstance(pane, RowList) and pane is not self.active and pane is self.screen.focused:
            self.activate(pane)

    @property
    def _all(self) -> list[RowList]:
        return [self.threads, self.timeline, self.detail]
