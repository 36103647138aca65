"""The main screen: it turns keys into moves of the cursor, and scenes into panes."""

from collections import deque
from dataclasses import replace
from functools import partial
from typing import ClassVar

from msgspec import UNSET
from textual.app import ComposeResult
from textual.binding import BindingType

from eventgraph import EventgraphError, Log
from eventgraph.core.codec.wire import Wire
from eventgraph.debug import Finding
from eventgraph.debug.browsing.clues import TracedValue
from eventgraph.debug.browsing.threads import parent_of, position_of
from eventgraph.debug.text import safe_line
from eventgraph.log.store import is_outage
from eventgraph.tui import cursor, keys
from eventgraph.tui.filters import FILTER_HINT, TypedFilter, parse_filter
from eventgraph.tui.loader import Pace
from eventgraph.tui.outline import spot_of
from eventgraph.tui.rows import (
    Answer,
    Blame,
    Cancel,
    OpenThread,
    Pick,
    Row,
    ShowRequest,
    Travel,
    Unfold,
)
from eventgraph.tui.scene import Navigator, ThreadScene
from eventgraph.tui.screens.dialogs import Prompt, RowScreen, TextScreen, show_help
from eventgraph.tui.screens.why import WhyScreen
from eventgraph.tui.text import BAD
from eventgraph.tui.views.changes import Comparison, show_comparison
from eventgraph.tui.widgets.bars import ALWAYS, Footer, HeaderBar, hints_for
from eventgraph.tui.widgets.panes import Panes
from eventgraph.tui.widgets.rowlist import RowList
from eventgraph.tui.widgets.threads import ThreadPane, thread_of
from eventgraph.tui.widgets.trace import Bar, Moved, Steered
from eventgraph.tui.write_dialogs import WriteDialogs

_JUMPS_KEPT = 100


class Browser(RowScreen[None]):
    """Opens at the thread `first`, or at the table. Without `writes` it is read-only."""

    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = keys.bindings(keys.in_browser(), at_once=True)
    """Each acts at once, so that text pasted right after a prompt's key reaches the prompt."""

    def __init__(
        self, log: Log, writes: WriteDialogs | None, first: str | None, pace: Pace
    ) -> None:
        super().__init__()
        self._log, self._writes, self._first = log, writes, first
        self._header, self._footer = HeaderBar(log, writable=writes is not None), Footer()
        self._panes, self._bar = Panes(log, pace, writable=writes is not None), Bar(log)
        self.navigator = Navigator(self, log, self._panes.sizes, self._show, self._show_error)
        self._ways_back: dict[str, OpenThread] = {}
        """For each subagent's thread, the place from which it was last opened."""
        self._jumps: deque[OpenThread | None] = deque(maxlen=_JUMPS_KEPT)
        """Where each began. None is the table."""
        self._finding: Finding | None = None
        """The one that was last gone to."""
        self._awaits_finding: str | None = None
        """A thread that was opened before its findings were known, and has been left alone."""

    def compose(self) -> ComposeResult:
        yield from (self._header, self._panes, self._bar, self._footer)

    def on_mount(self) -> None:
        if self._first is None:
            self._panes.activate(self._panes.threads)
        else:
            self.land_on(self._first)
        self._panes.threads.reload()

    def open(self, thread: str) -> None:
        self._panes.threads.point_at(thread)
        self.navigator.open(thread)

    def land_on(self, thread: str) -> None:
        self.open(thread)
        self._panes.activate(self._panes.trace)

    @property
    def wanted(self) -> TypedFilter:
        return self._panes.threads.wanted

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
        if active is not self._panes.trace:
            return super().selected_value()
        return scene.event if scene else UNSET

    # What the panes report

    def on_moved(self, message: Moved) -> None:
        self.navigator.move(message.motion)

    def on_steered(self, message: Steered) -> None:
        self.navigator.steer(message.order)

    def on_bar_timed(self, message: Bar.Timed) -> None:
        self.navigator.take_runs(message.thread, message.runs)

    def on_thread_pane_summed(self, message: ThreadPane.Summed) -> None:
        self._header.sum_up(message.summary, message.order)

    def on_thread_pane_assessed(self, message: ThreadPane.Assessed) -> None:
        listed, scene = message.listed, self.navigator.scene
        self.navigator.take(listed)
        if self._awaits_finding == listed.info.thread:
            self._awaits_finding = None
            if listed.findings and scene and scene.following:
                self._go_to_finding(listed.findings[0])

    def on_row_list_resized(self) -> None:
        self.navigator.reload()

    def on_descendant_focus(self) -> None:
        if self.focused is self._panes.detail and not self.navigator.choices.has_entered_detail:
            self.navigator.choose(has_entered_detail=True)
        is_on_table = self.focused is self._panes.threads
        self._header.turn_to(log=is_on_table)
        self._bar.display = not is_on_table
        if is_on_table and (thread := self.navigator.thread):
            self._panes.threads.come_back_to(thread)
        self._show_hints()

    def on_row_list_selected(self, message: RowList.Selected) -> None:
        if message.source is self._panes.threads:
            if (thread := thread_of(message.row)) and self._panes.active is message.source:
                self.navigator.open(thread)
        elif message.row.path not in (None, self.navigator.choices.path):
            self.navigator.choose(path=message.row.path)

    def on_row_list_chosen(self, message: RowList.Chosen) -> None:
        if message.source is not self._panes.threads:
            self._carry_out(message.row)
        elif (thread := thread_of(message.row)) is not None:
            self._open_from_table(thread)

    # Travel

    def action_step(self, count: int) -> None:
        self._panes.reveal_thread()
        self.navigator.move(cursor.by_steps(count))

    def action_event(self, count: int) -> None:
        self._panes.reveal_thread()
        self.navigator.move(cursor.by_events(count), on_event=True)

    def action_follow(self) -> None:
        self.navigator.toggle_following()

    async def action_go_to(self) -> None:
        hint = "A step, #event, thread or thread@event"
        await self.app.push_screen(Prompt("Go to", hint, self._go_to))

    def action_trouble(self) -> None:
        scene = self.navigator.scene
        if self._panes.active is self._panes.threads:
            if not self._panes.threads.next_finding():
                is_sure = self._panes.threads.has_seen_all
                self.notify("No thread here has a finding." if is_sure else "Still looking.")
        elif scene and scene.listed and (findings := scene.listed.findings):
            self._note_jump()
            is_at = (at for at, each in enumerate(findings) if each == self._finding)
            after = next(is_at, -1) if self._finding in scene.findings_here else -1
            self._go_to_finding(findings[(after + 1) % len(findings)])
        else:
            self._note_jump()
            missing = "This thread has no failure, retry or question."
            self.navigator.seek(cursor.next_trouble, missing)

    def action_return(self) -> None:
        if way := self._jumps.pop() if self._jumps else None:
            self._open_at(way)
        else:
            self._panes.activate(self._panes.threads)

    def action_write(self, way: int) -> None:
        if (scene := self.navigator.scene) and (path := self._path(scene)) is not None:
            seek = cursor.next_write(path) if way > 0 else cursor.previous_write(path)
            self._note_jump()
            self._panes.reveal_thread()
            self.navigator.choose(path=path)
            earlier = f"No earlier write to {path}: before this, it had its initial value."
            self.navigator.seek(seek, f"No later write to {path}." if way > 0 else earlier)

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
            prompt = Prompt("Filter the threads", FILTER_HINT, self._filter, text=typed)
        else:
            hint = "Literal text, in any case. Then n and N go from hit to hit"
            prompt = Prompt("Search this thread", hint, self._search, text=panes.detail.highlighted)
        await self.app.push_screen(prompt)

    def action_hit(self, way: int) -> None:
        if text := self._panes.detail.highlighted or self._panes.threads.wanted.text:
            self._note_jump()
            self._highlight(text)
            self._panes.reveal_thread()
            seek = cursor.next_hit(text, backwards=way < 0)
            self.navigator.seek(seek, f"No event of this thread holds {text}.", on_event=True)

    # Look

    def action_tab(self, tab: str) -> None:
        self._panes.reveal_detail()
        self.navigator.choose(tab=tab)
        if tab == "Blame" and (scene := self.navigator.scene):  # It stays while the cursor moves.
            self.navigator.choose(path=self._path(scene))

    def action_why(self) -> None:
        if thread := self.navigator.thread:
            graph = self._writes.graph if self._writes else None
            self.app.push_screen(WhyScreen(self._log, thread, graph), self._chose_finding)

    def action_sort(self) -> None:
        self._panes.activate(self._panes.threads)
        self._panes.threads.sort()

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

    def action_send(self) -> None:
        if self._writes and (thread := self.navigator.thread):
            self._writes.send(thread)

    def action_cancel(self) -> None:
        row = self._panes.detail.row if self._panes.active is self._panes.detail else None
        if row and isinstance(row.intent, Cancel):
            self._carry_out(row)
        elif self._writes and (thread := self.navigator.thread):
            self._writes.cancel(thread)

    # Window

    def action_pane(self, way: int) -> None:
        self._panes.cycle(way)

    def action_zoom(self) -> None:
        self._panes.toggle_zoom()

    def action_back(self) -> None:
        panes = self._panes
        if self.navigator.is_seeking:
            self.navigator.stop_seeking()
        elif panes.detail.highlighted:
            self._highlight("")
        elif panes.has_class("-zoomed"):
            self.action_zoom()
        elif panes.active is not panes.threads:
            panes.cycle(-1)
        elif panes.threads.wanted.typed:
            panes.threads.filter(TypedFilter())

    def action_help(self) -> None:
        view = partial(show_help, writable=self._writes is not None)
        pane = str(self._panes.active.id)
        self.app.push_screen(TextScreen("Help", lambda: pane, view, has_values=False))

    def _show(self, scene: ThreadScene) -> None:
        mark = self.navigator.choices.mark
        self._header.show(scene)
        self._panes.show_scene(scene)
        self._panes.threads.attend(scene.info)
        self._bar.show(
            scene, mark=mark.step if mark and mark.thread == scene.place.thread else None
        )
        self._show_hints()

    def _show_error(self, error: EventgraphError) -> None:
        if self.navigator.scene is None:
            self._header.show(None, thread=self.navigator.thread)
            self._bar.show(None)
            self._panes.trace.show([])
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

    def _path(self, scene: ThreadScene) -> str | None:
        row = self._panes.detail.row if self._panes.active is self._panes.detail else None
        return (row and row.path) or scene.path

    def _highlight(self, text: str) -> None:
        self._panes.highlight(text)
        self.navigator.choose(sought=text)

    def _note_jump(self) -> None:
        scene = self.navigator.scene
        if self._panes.active is self._panes.threads:
            self._jumps.append(None)
        elif scene:
            way = OpenThread(scene.place.thread, scene.place.position)
            self._jumps.extend([way] * (not self._jumps or self._jumps[-1] != way))

    def _open_from_table(self, thread: str) -> None:
        """At the text that the filter found, or else at the first finding, or else at the head."""
        table = self._panes.threads
        listed, hit = table.line_of(thread), table.hit_in(thread)
        self._note_jump()
        self.land_on(thread)
        if listed:
            self.navigator.take(listed)
        if hit:
            self._highlight(table.wanted.text or "")
            self.navigator.choose(tab="Event")
            self.navigator.move(cursor.to_position(hit.position), on_event=True)
        elif listed and listed.findings:
            self.navigator.choose(tab=None)
            self._go_to_finding(listed.findings[0])
        elif listed is None:
            self._awaits_finding = thread

    def _chose_finding(self, finding: Finding | TracedValue | None) -> None:
        if isinstance(finding, TracedValue) and finding.write:
            self._note_jump()
            self._panes.activate(self._panes.trace)
            self.navigator.choose(tab="Blame", path=finding.path)
            self.navigator.move(cursor.to_position(finding.write.position))
        elif isinstance(finding, Finding):
            self._note_jump()
            self.land_on(finding.thread)
            is_write = finding.kind == "cause" and " blame " in finding.command
            path = finding.evidence["path"] if is_write else None
            self.navigator.choose(tab="Blame" if path else None, path=path)
            self._go_to_finding(finding)

    def _go_to_finding(self, finding: Finding) -> None:
        """A question that is still open is answered at the head."""
        self._finding = finding
        is_open = finding.kind == "wait" and "count" not in finding.evidence
        motion = cursor.to_head if is_open else cursor.to_position(finding.position)
        self.navigator.move(motion, inner=None if is_open else spot_of(finding))

    def _carry_out(self, row: Row) -> None:
        match row.intent:
            case Unfold(key, count):
                self.navigator.choose(folds={**self.navigator.choices.folds, key: count})
            case Pick() as pick:
                self.navigator.steer(lambda reader: reader.pick(pick))
            case Travel(position):
                self._note_jump()
                self.navigator.move(cursor.to_position(position))
            case OpenThread() as child:
                self._open_child(child)
            case Blame(channel):
                self.navigator.choose(path=channel)
            case Answer(thread, question) if self._writes:
                self._writes.answer(thread, question)
            case Cancel(run) if self._writes and self.navigator.thread:
                self._writes.cancel(self.navigator.thread, run)
            case ShowRequest() as request:
                self._show_request(request)

    def _open_child(self, child: OpenThread) -> None:
        if scene := self.navigator.scene:
            position = None if scene.is_head else scene.place.position
            self._ways_back[child.thread] = OpenThread(scene.place.thread, position)
        self._note_jump()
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
            thread, position = scene.spot if scene.tab == "Call" else (None, 0)
            place = (
                replace(scene.place, thread=thread, position=position) if thread else scene.place
            )
            read = partial(read_request, self._log, place, request)
            self.app.push_screen(TextScreen("Request", read, show_request))

    def _filter(self, typed: str) -> None:
        self._panes.threads.filter(parse_filter(typed))

    def _search(self, text: str) -> None:
        self._highlight(text)
        if text:
            self.navigator.choose(tab="Event")
            self.action_hit(1)

    def _go_to(self, typed: str) -> None:
        if not (typed := typed.strip()):
            return
        thread, motion = cursor.parse_target(self._log, typed)
        self._note_jump()
        if thread is not None:
            self.land_on(thread)
        if motion is not None:
            self._panes.reveal_thread()
            self.navigator.move(motion, on_event=not typed.isdecimal())
