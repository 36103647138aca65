"""The main screen: it turns keys into moves of the cursor, and scenes into panes."""

from functools import partial
from typing import ClassVar

from msgspec import UNSET
from textual.app import ComposeResult
from textual.binding import BindingType

from eventgraph import EventgraphError, Log
from eventgraph.core.codec.wire import Wire
from eventgraph.debug.browsing.threads import parent_of, position_of
from eventgraph.debug.text import safe_line
from eventgraph.tui import cursor, keys
from eventgraph.tui.loader import is_outage
from eventgraph.tui.rows import Answer, Blame, OpenThread, Row, ShowRequest, Travel, Unfold
from eventgraph.tui.scene import Navigator, ThreadScene
from eventgraph.tui.screens.dialogs import Prompt, RowScreen, TextScreen, show_help
from eventgraph.tui.text import BAD
from eventgraph.tui.views.changes import Comparison, show_comparison
from eventgraph.tui.widgets.bars import ALWAYS, Footer, HeaderBar, hints_for
from eventgraph.tui.widgets.panes import Panes
from eventgraph.tui.widgets.rowlist import RowList
from eventgraph.tui.widgets.threads import parse_filter
from eventgraph.tui.widgets.timeline import Bar, Moved
from eventgraph.tui.write_dialogs import WriteDialogs

_FILTER_HINT = 'Part of an id, status:failed, graph:NAME, text:"words in any event"'


class Browser(RowScreen[None]):
    """Opens at the thread `first`, or at the newest. Without `writes` it is read-only."""

    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = keys.bindings(keys.in_browser(), at_once=True)
    """Each acts at once, so that text pasted right after a prompt's key reaches the prompt."""

    def __init__(self, log: Log, writes: WriteDialogs | None, first: str | None) -> None:
        super().__init__()
        self._log, self._writes, self._first = log, writes, first
        self._header, self._footer = HeaderBar(log, writable=writes is not None), Footer()
        self._panes, self._bar = Panes(log, writable=writes is not None), Bar(log)
        self.navigator = Navigator(self, log, self._panes.sizes, self._show, self._show_error)
        self._ways_back: dict[str, OpenThread] = {}
        """For each subagent's thread, the place from which it was last opened."""

    def compose(self) -> ComposeResult:
        yield from (self._header, self._panes, self._bar, self._footer)

    def on_mount(self) -> None:
        if self._first is None:
            self._panes.threads.action_first()
            self._panes.activate(self._panes.threads)
        else:
            self.land_on(self._first)

    def open(self, thread: str) -> None:
        self._panes.threads.point_at(thread)
        self.navigator.open(thread)

    def land_on(self, thread: str) -> None:
        self.open(thread)
        self._panes.threads.rewind()
        self._panes.activate(self._panes.timeline)

    def reload(self) -> None:
        """Read again, since the log has changed."""
        self.navigator.refresh()
        self._panes.threads.reload()
        self._header.reload()
        self._bar.reload()

    def selected_value(self) -> Wire:
        scene, active = self.navigator.scene, self._panes.active
        if active is self._panes.detail and scene and scene.is_outline:
            return UNSET  # Its values are still being read.
        if active is not self._panes.timeline:
            return super().selected_value()
        return scene.event if scene else UNSET

    # What the panes report

    def on_moved(self, message: Moved) -> None:
        self.navigator.move(message.motion)

    def on_row_list_resized(self) -> None:
        self.navigator.reload()

    def on_descendant_focus(self) -> None:
        if self.focused is self._panes.detail and not self.navigator.choices.has_entered_detail:
            self.navigator.choose(has_entered_detail=True)
        self._show_hints()

    def on_row_list_selected(self, message: RowList.Selected) -> None:
        if message.source is self._panes.threads and message.row.key:
            self.open(message.row.value)
        elif message.row.channel not in (None, self.navigator.choices.channel):
            self.navigator.choose(channel=message.row.channel)

    def on_row_list_chosen(self, message: RowList.Chosen) -> None:
        if message.source is self._panes.threads and message.row.key:
            self.open(message.row.value)
            self._panes.activate(self._panes.timeline)
        elif message.source is self._panes.timeline:
            self._unfold(not self.navigator.choices.unfolded)
        else:
            self._carry_out(message.row)

    # Travel

    def action_step(self, count: int) -> None:
        self._panes.reveal_thread()
        self.navigator.move(cursor.by_steps(count))

    def action_event(self, count: int) -> None:
        self._unfold(True)
        self.navigator.move(cursor.by_events(count))

    def action_follow(self) -> None:
        self.navigator.toggle_following()

    async def action_go_to(self) -> None:
        hint = "A step, #event, thread or thread@event"
        await self.app.push_screen(Prompt("Go to", hint, self._go_to))

    def action_trouble(self) -> None:
        self._unfold(True)
        self.navigator.seek(cursor.next_trouble, "This thread has no failure, retry or question.")

    def action_write(self, way: int) -> None:
        if (scene := self.navigator.scene) and (channel := scene.channel) is not None:
            seek = cursor.next_write(channel) if way > 0 else cursor.previous_write(channel)
            self.navigator.choose(channel=channel)
            self.navigator.seek(seek, f"No {'later' if way > 0 else 'earlier'} write to {channel}.")

    def action_child(self) -> None:
        row = self._panes.detail.row if self._panes.active is self._panes.detail else None
        if row and isinstance(row.intent, OpenThread):
            self._open_child(row.intent)
        elif (scene := self.navigator.scene) and scene.child:
            self._open_child(scene.child)
        else:
            self.notify("No subagent has begun in this step.")

    def action_parent(self) -> None:
        if (scene := self.navigator.scene) and (way := self._way_up(scene)):
            self._open_at(way)
        else:
            self.notify("This thread is neither a subagent's nor a fork.")

    async def action_search(self) -> None:
        panes = self._panes
        if panes.active is panes.threads:
            typed = panes.threads.wanted.typed
            prompt = Prompt("Filter the threads", _FILTER_HINT, self._filter, text=typed)
        else:
            hint = "Literal text, in any case. Then n and N go from hit to hit"
            prompt = Prompt("Search this thread", hint, self._search, text=panes.detail.highlighted)
        await self.app.push_screen(prompt)

    def action_hit(self, way: int) -> None:
        if text := self._panes.detail.highlighted or self._panes.threads.wanted.text:
            self._panes.highlight(text)
            self._unfold(True)
            seek = cursor.next_hit(text, backwards=way < 0)
            self.navigator.seek(seek, f"No event of this thread holds {text}.")

    # Look

    def action_tab(self, tab: str) -> None:
        self._panes.reveal_detail()
        self.navigator.choose(tab=tab)
        if tab == "Blame" and (scene := self.navigator.scene):  # It stays while the cursor moves.
            self.navigator.choose(channel=scene.channel)

    def action_request(self) -> None:
        row = self._panes.detail.row if self._panes.active is self._panes.detail else None
        self._show_request(row.intent if row and isinstance(row.intent, ShowRequest) else None)

    def action_mark(self) -> None:
        if scene := self.navigator.scene:
            mark = None if self.navigator.choices.mark == scene.place else scene.place
            self.navigator.choose(mark=mark)
            self.notify("Marked. Move, then press d or c." if mark else "The mark is cleared.")

    def action_compare(self) -> None:
        if scene := self.navigator.scene:
            read = partial(Comparison.read, self._log, self.navigator.choices.mark, scene.place)
            self.app.push_screen(TextScreen("Compare", read, show_comparison))

    def action_copy_position(self) -> None:
        if scene := self.navigator.scene:
            self.app.copy_to_clipboard(safe_line(scene.place.checkpoint_id))
            self.notify(f"Copied {scene.place.checkpoint_id}.")

    # Act

    def action_answer(self) -> None:
        if self._writes and (thread := self.navigator.thread):
            self._writes.answer(thread)

    def action_fork(self) -> None:
        if self._writes and (scene := self.navigator.scene):
            self._writes.fork(scene.place, scene.channel)

    def action_go_on(self) -> None:
        if self._writes and (thread := self.navigator.thread):
            self._writes.go_on(thread)
            self.navigator.move(cursor.to_head)

    # Window

    def action_pane(self, way: int) -> None:
        self._panes.cycle(way)

    def action_zoom(self) -> None:
        self._panes.toggle_class("-zoomed")

    def action_back(self) -> None:
        panes = self._panes
        if self.navigator.is_seeking:
            self.navigator.stop_seeking()
        elif panes.detail.highlighted:
            panes.highlight("")
        elif panes.has_class("-zoomed"):
            self.action_zoom()
        elif panes.active is not panes.threads:
            panes.cycle(-1)
        elif panes.threads.wanted.typed:
            panes.threads.rewind()

    def action_help(self) -> None:
        view = partial(show_help, writable=self._writes is not None)
        pane = str(self._panes.active.id)
        self.app.push_screen(TextScreen("Help", lambda: pane, view, has_values=False))

    def _show(self, scene: ThreadScene) -> None:
        mark = self.navigator.choices.mark
        self._header.show(scene)
        self._panes.timeline.show_scene(scene)
        self._panes.detail.show_scene(scene)
        self._bar.show(
            scene, mark=mark.step if mark and mark.thread == scene.place.thread else None
        )
        self._show_hints()

    def _show_error(self, error: EventgraphError) -> None:
        if self.navigator.scene is None:
            self._header.show(None, thread=self.navigator.thread)
            self._bar.show(None)
            self._panes.timeline.show([])
        if is_outage(error):
            self._header.go_offline()
        self._panes.detail.say(str(error), BAD)
        self._show_hints()

    def _show_hints(self) -> None:
        pane, scene = self._panes.active.id, self.navigator.scene
        offered = hints_for(
            pane,
            scene,
            writable=self._writes is not None,
            has_parent=bool(scene and self._way_up(scene)),
            has_mark=self.navigator.choices.mark is not None,
        )
        self._footer.show(offered, always=ALWAYS)

    def _unfold(self, unfolded: bool) -> None:
        self._panes.reveal_thread()
        self._panes.timeline.unfolded = unfolded
        self.navigator.choose(unfolded=unfolded)

    def _carry_out(self, row: Row) -> None:
        match row.intent:
            case Unfold(key, count):
                self.navigator.choose(folds={**self.navigator.choices.folds, key: count})
            case Travel(position):
                self.navigator.move(cursor.to_position(position))
            case OpenThread() as child:
                self._open_child(child)
            case Blame(channel):
                self.navigator.choose(channel=channel)
            case Answer(thread, question) if self._writes:
                self._writes.answer(thread, question)
            case ShowRequest() as request:
                self._show_request(request)

    def _open_child(self, child: OpenThread) -> None:
        if scene := self.navigator.scene:
            position = None if scene.is_head else scene.place.position
            self._ways_back[child.thread] = OpenThread(scene.place.thread, position)
        self._open_at(child)

    def _way_up(self, scene: ThreadScene) -> OpenThread | None:
        info = scene.info
        if info.thread in self._ways_back:
            return self._ways_back[info.thread]
        if (parent := parent_of(info)) is None:
            return None
        origin = None if info.delegated_by else info.forked_from
        return OpenThread(parent, position_of(origin) if origin else None)

    def _open_at(self, way: OpenThread) -> None:
        self.land_on(way.thread)
        if way.position is not None:
            self.navigator.move(cursor.to_position(way.position))

    def _show_request(self, request: ShowRequest | None) -> None:
        from eventgraph.tui.views.request import read_request, show_request  # Slow to import.

        if scene := self.navigator.scene:
            read = partial(read_request, self._log, scene.place, request)
            self.app.push_screen(TextScreen("Request", read, show_request))

    def _filter(self, typed: str) -> None:
        self._panes.threads.filter(parse_filter(typed))

    def _search(self, text: str) -> None:
        self._panes.highlight(text)
        if text:
            self.navigator.choose(tab="Event")
            self.action_hit(1)

    def _go_to(self, typed: str) -> None:
        if not (typed := typed.strip()):
            return
        thread, motion = cursor.parse_target(self._log, typed)
        if thread is not None:
            self.land_on(thread)
        if motion is not None:
            self._unfold(not typed.isdecimal())
            self.navigator.move(motion)
