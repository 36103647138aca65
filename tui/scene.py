"""What is to be seen of one thread: a function of the log, the cursor and the user's choices."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from eventgraph import CorruptLog, Log, Status, ThreadInfo
from eventgraph.core.codec.wire import Wire
from eventgraph.debug import Drawing
from eventgraph.debug.browsing.recording import Recording
from eventgraph.tui.cursor import Blames, CursorView, Motion, Place
from eventgraph.tui.rows import Folds, Open, Row, Sheet
from eventgraph.tui.text import BAD
from eventgraph.tui.views.changes import show_blame, show_diff
from eventgraph.tui.views.chat import conversation, show_chat
from eventgraph.tui.views.event import event_data, show_event
from eventgraph.tui.views.graph import show_graph
from eventgraph.tui.views.state import show_state
from eventgraph.tui.views.timeline import show_timeline
from eventgraph.tui.views.work import show_work, way_into

TABS: dict[str, Callable[[Sheet, CursorView], None]] = {
    "State": show_state,
    "Diff": show_diff,
    "Event": show_event,
    "Blame": show_blame,
    "Chat": show_chat,
    "Graph": show_graph,
    "Work": show_work,
}


@dataclass(frozen=True)
class Choices:
    """What the user has chosen to see. Scrubbing changes none of it."""

    tab: str | None = None
    """With none, a conversation opens as Chat and any other thread as State."""
    unfolded: bool = False
    channel: str | None = None
    mark: Place | None = None
    folds: Folds = field(default_factory=dict)


@dataclass(frozen=True)
class Room:
    timeline_width: int
    detail_width: int
    height: int


@dataclass(frozen=True)
class Scene:
    info: ThreadInfo
    place: Place
    head: int
    last_step: int
    """The last one in which anything happened, besides the end of a run."""
    following: bool
    unseen: int
    """How many events have come in since the cursor left the head."""
    tab: str
    channel: str | None
    event: Wire
    child: Open | None
    """The way into the subagent that is nearest to the cursor."""
    is_damaged: bool
    """The thread is longer than `head`, but cannot be read further."""
    timeline: list[Row]
    detail: list[Row]

    @property
    def is_head(self) -> bool:
        return self.place.position == self.head

    @property
    def is_live(self) -> bool:
        return self.following and not self.is_damaged and self.info.status is Status.RUNNING


class Traveller:
    """The cursor in one thread. Orders may come from any OS thread, and `look` carries them out.

    So a held key moves the cursor as often as it repeats, and only the last position is read.
    """

    def __init__(self, log: Log, thread: str) -> None:
        self.log, self.thread = log, thread
        self._orders: deque[Callable[[], None]] = deque()
        self._position = self._seen = 0
        self._following = True
        self._first_tab: str | None = None

    def move(self, motion: Motion) -> None:
        def carry_out() -> None:
            self._position = motion(self._recording, self._position)
            self._following = self._position == self._recording.head

        self._orders.append(carry_out)

    def toggle_following(self) -> None:
        def carry_out() -> None:
            self._following = not self._following

        self._orders.append(carry_out)

    def refresh(self) -> None:
        self._orders.append(lambda: self._recording.refresh())

    def look(self, choices: Choices, room: Room, drawing: Drawing | None) -> Scene:
        """A damaged thread is shown as far as it is whole."""
        while True:
            try:
                self._keep_up()
                while self._orders:
                    self._orders.popleft()()
                    self._keep_up()
                return self._scene(choices, room, drawing)
            except CorruptLog as damage:
                self._recording.stop_before(damage)

    @cached_property
    def _recording(self) -> Recording:
        return Recording(self.log, self.thread)

    @cached_property
    def _blames(self) -> Blames:
        return Blames(self._recording)

    def _keep_up(self) -> None:
        head = self._recording.head
        if self._following or self._position > head:
            self._position = self._seen = head

    def _spot(self, position: int, choices: Choices, drawing: Drawing | None = None) -> CursorView:
        return CursorView(
            self._recording, position, self._blames, choices.channel, choices.mark, drawing
        )

    def _scene(self, choices: Choices, room: Room, drawing: Drawing | None) -> Scene:
        recording, spot = self._recording, self._spot(self._position, choices, drawing)
        self._first_tab = self._first_tab or ("Chat" if conversation(spot.moment) else "State")
        tab = choices.tab or self._first_tab
        timeline, detail = Sheet(room.timeline_width), Sheet(room.detail_width, choices.folds)
        show_timeline(timeline, spot, unfolded=choices.unfolded, reach=room.height)
        if recording.damage:
            detail.note(str(recording.damage), BAD)
        TABS[tab](detail, spot)
        return Scene(
            info=recording.info,
            place=spot.place,
            head=recording.head,
            last_step=self._spot(recording.head, choices).place.step,
            following=self._following,
            unseen=max(recording.head - self._seen, 0),
            tab=tab,
            channel=spot.channel,
            event=event_data(spot.entry),
            child=way_into(spot, child) if (child := spot.subagent) else None,
            is_damaged=recording.damage is not None,
            timeline=timeline.rows,
            detail=detail.rows,
        )
