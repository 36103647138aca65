"""What is to be seen of one thread, and how it is kept in step with the cursor and the log.

A `ThreadScene` holds all that the panes draw. It is a function of the log, the cursor's position
and the user's `Choices`. The `Navigator`, on the UI's thread, takes each key's order and asks for
a new scene. A `SceneReader` builds that on another OS thread, so no key waits for the log.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

from textual.widget import Widget

from eventgraph import CorruptLog, EventgraphError, Log, Status, ThreadInfo
from eventgraph.core.codec.wire import Wire
from eventgraph.debug import Drawing, draw
from eventgraph.debug.browsing.recording import Recording
from eventgraph.log.views import checkpoint_id
from eventgraph.tui.cursor import CursorView, Motion, NearbyWrites, Seek, ThreadPlace, to_position
from eventgraph.tui.loader import BackgroundLoader, is_outage
from eventgraph.tui.rows import Folds, OpenThread, Row, RowSheet
from eventgraph.tui.text import BAD
from eventgraph.tui.views.call import show_call
from eventgraph.tui.views.changes import show_blame, show_diff
from eventgraph.tui.views.chat import conversation, show_chat
from eventgraph.tui.views.event import event_data, show_event
from eventgraph.tui.views.files import show_files
from eventgraph.tui.views.graph import show_graph
from eventgraph.tui.views.state import show_state, show_stoppage
from eventgraph.tui.views.timeline import show_timeline
from eventgraph.tui.views.work import show_subagents, show_work, way_into


def _show_work(sheet: RowSheet, cursor: CursorView) -> None:
    if call := cursor.step.call:
        show_call(sheet, cursor, call)
        show_subagents(sheet, cursor, cursor.subagents)
        show_stoppage(sheet, cursor)
    else:
        show_work(sheet, cursor)


TABS: dict[str, Callable[[RowSheet, CursorView], None]] = {
    "State": show_state,
    "Diff": show_diff,
    "Event": show_event,
    "Blame": show_blame,
    "Chat": show_chat,
    "Graph": show_graph,
    "Work": _show_work,
    "Files": show_files,
}

_EVENTS_SOUGHT_AT_ONCE = 5000
_EVENTS_SOUGHT_IN_SILENCE = 10 * _EVENTS_SOUGHT_AT_ONCE


@dataclass(frozen=True)
class Choices:
    """What the user has chosen to see. Scrubbing changes none of it."""

    tab: str | None = None
    """With none, a conversation opens as Chat, a workflow as Work, and any other as State."""
    unfolded: bool = False
    channel: str | None = None
    mark: ThreadPlace | None = None
    folds: Folds = field(default_factory=dict)
    has_entered_detail: bool = False

    @property
    def needs_values(self) -> bool:
        """Until the user looks closer, the largest values are left unread."""
        return bool(self.has_entered_detail or self.tab or self.folds)


@dataclass(frozen=True)
class PaneSizes:
    timeline_width: int
    detail_width: int
    height: int


@dataclass(frozen=True)
class ThreadScene:
    info: ThreadInfo
    place: ThreadPlace
    head: int
    last_step: int
    """The last step in which anything happened, besides the end of a run."""
    following: bool
    unseen: int
    """How many events have come in since the cursor left the head."""
    tab: str
    channel: str | None
    event: Wire
    child: OpenThread | None
    """Opens the subagent that is nearest to the cursor."""
    is_damaged: bool
    """The thread is longer than `head`, but cannot be read further."""
    is_outline: bool
    """The rows of `detail` may hold stand-ins for values."""
    has_workspace: bool
    timeline: list[Row]
    detail: list[Row]

    @property
    def is_head(self) -> bool:
        return self.place.position == self.head

    @property
    def is_live(self) -> bool:
        return self.following and not self.is_damaged and self.info.status is Status.RUNNING


class SceneReader:
    """Holds the cursor in one thread, and reads the scene there.

    Orders may come from any OS thread, and wait until `read` carries them out. So a held key
    moves the cursor as often as it repeats, and only the last position is read.
    """

    def __init__(self, log: Log, thread: str) -> None:
        self.log, self.thread = log, thread
        self._orders: deque[Callable[[], None]] = deque()
        self._position = self._seen = 0
        self._following = True
        self._first_tab: str | None = None

    def move(self, motion: Motion) -> None:
        def carry_out() -> None:
            self._position = motion(self.recording, self._position)
            self._following = self._position == self.recording.head

        self._orders.append(carry_out)

    def toggle_following(self) -> None:
        def carry_out() -> None:
            self._following = not self._following

        self._orders.append(carry_out)

    def refresh(self) -> None:
        self._orders.append(lambda: self.recording.refresh())

    def read(self, choices: Choices, sizes: PaneSizes, drawing: Drawing | None) -> ThreadScene:
        """A damaged thread is shown as far as it is whole."""
        while True:
            try:
                if choices.needs_values:
                    self.recording.load_values()
                self._follow_head()
                while self._orders:
                    self._orders.popleft()()
                    self._follow_head()
                return self._scene(choices, sizes, drawing)
            except CorruptLog as damage:
                self.recording.stop_before(damage)

    @cached_property
    def recording(self) -> Recording:
        return Recording(self.log, self.thread, outline=True)

    @cached_property
    def _nearby_writes(self) -> NearbyWrites:
        return NearbyWrites(self.recording)

    def _follow_head(self) -> None:
        head = self.recording.head
        if self._following or self._position > head:
            self._position = self._seen = head

    def _view_at(
        self, position: int, choices: Choices, drawing: Drawing | None = None
    ) -> CursorView:
        return CursorView(
            self.recording, position, self._nearby_writes, choices.channel, choices.mark, drawing
        )

    def _scene(self, choices: Choices, sizes: PaneSizes, drawing: Drawing | None) -> ThreadScene:
        recording, cursor = self.recording, self._view_at(self._position, choices, drawing)
        self._first_tab = self._first_tab or _first_tab(cursor)
        tab = choices.tab or self._first_tab
        timeline, detail = (
            RowSheet(sizes.timeline_width),
            RowSheet(sizes.detail_width, choices.folds),
        )
        show_timeline(timeline, cursor, unfolded=choices.unfolded, reach=sizes.height)
        if recording.damage:
            detail.note(str(recording.damage), BAD)
        TABS[tab](detail, cursor)
        return ThreadScene(
            info=recording.info,
            place=cursor.place,
            head=recording.head,
            last_step=self._view_at(recording.head, choices).place.step,
            following=self._following,
            unseen=max(recording.head - self._seen, 0),
            tab=tab,
            channel=cursor.channel,
            event=event_data(cursor.entry.event),
            child=way_into(cursor, child) if (child := cursor.subagent) else None,
            is_damaged=recording.damage is not None,
            is_outline=not choices.needs_values,
            has_workspace=cursor.moment.has_workspace,
            timeline=timeline.rows,
            detail=detail.rows,
        )


def _first_tab(cursor: CursorView) -> str:
    steps = cursor.recording.workflow_steps
    if conversation(cursor.moment) or any(step.kind == "model" for step in steps):
        return "Chat"
    return "Work" if steps else "State"


class Navigator:
    """Lives on the UI's thread. Each change asks for a new scene, which goes to `show`."""

    def __init__(
        self,
        owner: Widget,
        log: Log,
        sizes: Callable[[], PaneSizes],
        show: Callable[[ThreadScene], None],
        fail: Callable[[EventgraphError], None],
    ) -> None:
        self.scene: ThreadScene | None = None
        self.choices = Choices()
        self._owner, self._log, self._sizes = owner, log, sizes
        self._show, self._fail = show, fail
        self._reader: SceneReader | None = None
        self._drawing: Drawing | None = None
        self._drawn_to = 0
        self._scenes = BackgroundLoader(owner, self._arrived, fail)
        self._drawings = BackgroundLoader(owner, self._drawn, self._not_drawn)
        self._seeks: BackgroundLoader[Callable[[], None]] = BackgroundLoader(
            owner, lambda then: then(), fail
        )

    @property
    def thread(self) -> str | None:
        return self._reader.thread if self._reader else None

    @property
    def is_seeking(self) -> bool:
        return self._seeks.is_busy

    def open(self, thread: str) -> None:
        """Show the thread, with the cursor at its head."""
        if thread != self.thread:
            self._reader = SceneReader(self._log, thread)
            self.scene, self._drawing, self._drawn_to = None, None, 0
            for loader in (self._scenes, self._drawings, self._seeks):
                loader.drop()
            self.reload()

    def move(self, motion: Motion) -> None:
        self.stop_seeking()
        self._order(lambda reader: reader.move(motion))

    def toggle_following(self) -> None:
        self._order(SceneReader.toggle_following)

    def refresh(self) -> None:
        self._order(SceneReader.refresh)

    def choose(self, **changes: Any) -> None:
        """The keywords are fields of `Choices`."""
        self.choices = replace(self.choices, **changes)
        self.reload()

    def reload(self) -> None:
        if self._reader:
            read = partial(self._reader.read, self.choices, self._sizes(), self._drawing)
            self._scenes.request(read)

    def seek(self, seek: Seek, missing: str) -> None:
        """Move to what it finds, or else say that it is `missing`. Any other move gives it up."""
        if self.scene:
            self.stop_seeking()
            self._keep_seeking(self._sought(seek, self.scene.place), missing, 0)

    def stop_seeking(self) -> None:
        self._seeks.drop()

    def _order(self, order: Callable[[SceneReader], None]) -> None:
        if self._reader:
            order(self._reader)
            self.reload()

    def _arrived(self, scene: ThreadScene) -> None:
        self.scene = scene
        self._show(scene)
        if scene.tab == "Graph" and scene.head != self._drawn_to:
            self._drawn_to, thread = scene.head, scene.place.thread
            head = checkpoint_id(thread, scene.head)
            self._drawings.request(partial(draw, self._log, thread, at=head))

    def _drawn(self, drawing: Drawing) -> None:
        self._drawing = drawing
        self.reload()

    def _not_drawn(self, error: EventgraphError) -> None:
        if is_outage(error):  # The next scene asks again.
            self._drawn_to = 0
        self._fail(error)

    def _sought(self, seek: Seek, start: ThreadPlace) -> Iterator[int | None]:
        yield from seek(Recording(self._log, start.thread), start.position)

    def _seek_on(self, found: Iterator[int | None], missing: str, read: int) -> Callable[[], None]:
        """Reads one more stretch, and gives what the UI's thread is to do next."""
        count = 0
        for position in islice(found, _EVENTS_SOUGHT_AT_ONCE):
            if position is not None:
                return partial(self.move, to_position(position))
            count += 1
        if count < _EVENTS_SOUGHT_AT_ONCE:
            return partial(self._owner.app.notify, missing)
        return partial(self._keep_seeking, found, missing, read + count)

    def _keep_seeking(self, found: Iterator[int | None], missing: str, read: int) -> None:
        if read == _EVENTS_SOUGHT_IN_SILENCE:
            self._owner.app.notify("Still looking. Esc gives up.")
        self._seeks.request(partial(self._seek_on, found, missing, read))
