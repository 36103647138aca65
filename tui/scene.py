"""What is to be seen of one thread, and how it is kept in step with the cursor and the log.

A `ThreadScene` holds all that the panes draw. It is a function of the log, the cursor's position
and the user's `Choices`. The `Navigator`, on the UI's thread, takes each key's order and asks for
a new scene. A `SceneReader` builds that on another OS thread, so no key waits for the log.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

from textual.content import Content
from textual.widget import Widget

from eventgraph import CorruptLog, EventgraphError, Log, Status, ThreadInfo
from eventgraph.core.codec.wire import Wire
from eventgraph.debug import Drawing, Finding, draw
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.trace import Trace
from eventgraph.debug.diagnosis.overview import ListedThread
from eventgraph.log.store import is_outage
from eventgraph.log.views import checkpoint_id
from eventgraph.tui.cursor import (
    CursorView,
    Motion,
    NearbyWrites,
    PathHistory,
    Seek,
    ThreadPlace,
    to_position,
)
from eventgraph.tui.loader import BackgroundLoader
from eventgraph.tui.outline import OutlineRow, Spot, TraceOutline
from eventgraph.tui.rows import Folds, OpenThread, Pick, Row, RowSheet
from eventgraph.tui.text import BAD
from eventgraph.tui.views.call import show_call
from eventgraph.tui.views.changes import show_blame, show_diff
from eventgraph.tui.views.chat import show_chat
from eventgraph.tui.views.event import event_data, show_event
from eventgraph.tui.views.files import show_files
from eventgraph.tui.views.graph import show_graph
from eventgraph.tui.views.state import show_state
from eventgraph.tui.views.subagents import way_into
from eventgraph.tui.views.trace import findings_on, show_trace, trace_titles

_VIEWS: dict[str, Callable[[RowSheet, CursorView], None]] = {
    "State": show_state,
    "Diff": show_diff,
    "Blame": show_blame,
    "Chat": show_chat,
    "Graph": show_graph,
    "Event": show_event,
    "Files": show_files,
}
TABS = "Call", *_VIEWS

_EVENTS_SOUGHT_AT_ONCE = 5000
_EVENTS_SOUGHT_IN_SILENCE = 10 * _EVENTS_SOUGHT_AT_ONCE


@dataclass(frozen=True)
class Choices:
    """What the user has chosen to see. Scrubbing changes none of it."""

    tab: str | None = None
    """Call, until one is chosen."""
    path: str | None = None
    sought: str = ""
    mark: ThreadPlace | None = None
    folds: Folds = field(default_factory=dict)
    has_entered_detail: bool = False

    @property
    def needs_values(self) -> bool:
        """Until the user looks closer, the largest values are left unread."""
        return bool(self.has_entered_detail or self.tab or self.folds)


@dataclass(frozen=True)
class PaneSizes:
    trace_width: int
    detail_width: int
    height: int
    """The most rows that the trace may show."""


@dataclass(frozen=True)
class SlowFacts:
    """What takes the whole thread to learn. It is read apart, and scenes have it once it is."""

    drawing: Drawing | None = None
    listed: ListedThread | None = None
    history: PathHistory | None = None
    runs: Sequence[tuple[float, float]] = ()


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
    path: str | None
    listed: ListedThread | None
    spot: Spot
    """Where the selected row is, which may be in a subagent's thread."""
    findings_here: list[Finding]
    event: Wire
    child: OpenThread | None
    """Opens the subagent that is nearest to the cursor."""
    is_damaged: bool
    """The thread is longer than `head`, but cannot be read further."""
    is_outline: bool
    """The rows of `detail` may hold stand-ins for values."""
    has_workspace: bool
    runner: str | None
    """The other framework that alone runs and answers the thread."""
    awaits_mail: bool
    titles: Content
    trace: list[Row]
    trace_length: int
    """How many rows there are, of which `trace` has those near the cursor."""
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
        self._drawn: dict[Hashable, Content] = {}

    def move(self, motion: Motion, *, on_event: bool = False, inner: Spot | None = None) -> None:
        def carry_out() -> int:
            self._outline.aim(on_event=on_event, inner=inner)
            return motion(self.recording, self._position)

        self._travel(carry_out)

    def move_rows(self, count: int) -> None:
        def carry_out() -> int:
            rows, selected, _ = self._outline.lay_out(self._position)
            return self._outline.pick(rows[min(max(selected + count, 0), len(rows) - 1)])

        self._travel(carry_out)

    def pick(self, pick: Pick) -> None:
        def carry_out() -> int:
            rows = self._outline.lay_out(self._position).rows
            row = next((row for row in rows if row.key == pick.key), None)
            at = self._outline.pick(row) if row else self._outline.reveal(pick.key, self._position)
            return (
                at if pick.inner in (None, pick.key) else self._outline.reveal(pick.inner or (), at)
            )

        self._travel(carry_out)

    def toggle_row(self) -> None:
        self._travel(lambda: self._outline.toggle(self._outline.lay_out(self._position).row))

    def _travel(self, find: Callable[[], int]) -> None:
        def carry_out() -> None:
            self._position = find()
            self._following = self._position == self.recording.head

        self._orders.append(carry_out)

    def toggle_following(self) -> None:
        def carry_out() -> None:
            self._following = not self._following

        self._orders.append(carry_out)

    def refresh(self) -> None:
        self._orders.append(lambda: self.recording.refresh())

    def read(self, choices: Choices, sizes: PaneSizes, facts: SlowFacts) -> ThreadScene:
        """A damaged thread is shown as far as it is whole."""
        while True:
            try:
                if choices.needs_values:
                    self.recording.load_values()
                self._outline.findings = facts.listed.findings if facts.listed else ()
                self._outline.trace.runs = facts.runs
                self._follow_head()
                while self._orders:
                    self._orders.popleft()()
                    self._follow_head()
                return self._scene(choices, sizes, facts)
            except CorruptLog as damage:
                self.recording.stop_before(damage)

    @cached_property
    def recording(self) -> Recording:
        return Recording(self.log, self.thread, outline=True)

    @cached_property
    def _nearby_writes(self) -> NearbyWrites:
        return NearbyWrites(self.recording)

    @cached_property
    def _outline(self) -> TraceOutline:
        return TraceOutline(Trace(self.recording))

    def _follow_head(self) -> None:
        head = self.recording.head
        if self._following or self._position > head:
            self._position = self._seen = head

    def _scene(self, choices: Choices, sizes: PaneSizes, facts: SlowFacts) -> ThreadScene:
        recording, findings, tab = self.recording, self._outline.findings, choices.tab or TABS[0]
        cursor = CursorView(
            *(recording, self._position, self._nearby_writes, choices.path, choices.mark),
            *(facts.drawing, findings, facts.history),
        )
        layout, trace = self._outline.lay_out(self._position), RowSheet(sizes.trace_width)
        show_trace(trace, cursor, layout, sizes.height, self._drawn)
        row, own = layout.row, _in_own_thread(cursor, layout.row, choices)
        detail = RowSheet(sizes.detail_width, choices.folds, choices.sought)
        if recording.damage:
            detail.note(str(recording.damage), BAD)
        if tab in _VIEWS:
            _VIEWS[tab](detail, cursor)
        else:
            show_call(detail, own, row)
        at_head = CursorView(recording, recording.head, self._nearby_writes)
        return ThreadScene(
            info=recording.info,
            place=cursor.place,
            head=recording.head,
            last_step=at_head.place.step,
            following=self._following,
            unseen=max(recording.head - self._seen, 0),
            tab=tab,
            channel=cursor.channel,
            path=cursor.path,
            listed=facts.listed,
            spot=(own.recording.thread, own.position),
            findings_here=findings_on(row._replace(is_open=True), findings),
            event=event_data(cursor.entry.event),
            child=way_into(cursor, child) if (child := cursor.subagent) else None,
            is_damaged=recording.damage is not None,
            is_outline=not choices.needs_values,
            has_workspace=cursor.moment.has_workspace,
            runner=cursor.moment.runner,
            awaits_mail=any(each.topic is not None for each in cursor.moment.sleeps),
            titles=trace_titles(sizes.trace_width, layout.axis),
            trace=trace.rows,
            trace_length=len(layout.rows),
            detail=detail.rows,
        )


def _in_own_thread(cursor: CursorView, row: OutlineRow, choices: Choices) -> CursorView:
    """The cursor or, for the row of a subagent, one at that row in the subagent's thread."""
    if (recording := row.trace.recording) is cursor.recording:
        return cursor
    if choices.needs_values:
        recording.load_values()
    position = row.event or row.node.position
    return CursorView(recording, position, NearbyWrites(recording), findings=cursor.findings)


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
        self._facts = SlowFacts()
        self._followed: tuple[str, int] | None = None
        """The path whose history was last asked for, and from where."""
        self._drawn_to = 0
        self._on_event = False
        self._scenes = BackgroundLoader(owner, self._arrived, fail)
        self._drawings = BackgroundLoader(owner, self._drawn, self._not_drawn)
        self._histories = BackgroundLoader(owner, self._followed_back, fail)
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
            self.scene, self._facts, self._drawn_to, self._followed = None, SlowFacts(), 0, None
            self.choices = replace(self.choices, path=None)
            for loader in (self._scenes, self._drawings, self._histories, self._seeks):
                loader.drop()
            self.reload()

    def move(self, motion: Motion, *, on_event: bool = False, inner: Spot | None = None) -> None:
        """The row that has the event is selected, or the event itself, or a subagent's row."""
        self.steer(lambda reader: reader.move(motion, on_event=on_event, inner=inner))

    def steer(self, order: Callable[[SceneReader], None]) -> None:
        self.stop_seeking()
        self._order(order)

    def take(self, listed: ListedThread) -> None:
        """Learn the thread's findings."""
        if listed.info.thread == self.thread and listed != self._facts.listed:
            self._facts = replace(self._facts, listed=listed)
            self.reload()

    def take_runs(self, thread: str, runs: Sequence[tuple[float, float]]) -> None:
        """Learn when the thread was being run. A single run has no pause to leave out."""
        if thread == self.thread and len(runs) > max(len(self._facts.runs), 1):
            self._facts = replace(self._facts, runs=runs)
            self.reload()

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
            read = partial(self._reader.read, self.choices, self._sizes(), self._facts)
            self._scenes.request(read)

    def seek(self, seek: Seek, missing: str, *, on_event: bool = False) -> None:
        """Move to what it finds, or else say that it is `missing`. Any other move gives it up."""
        if self.scene:
            self.stop_seeking()
            self._on_event = on_event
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
        if scene.tab == "Blame" and scene.path and scene.path != scene.channel:
            self._follow_back(scene, scene.path)

    def _follow_back(self, scene: ThreadScene, path: str) -> None:
        history, wanted = self._facts.history, (path, scene.place.position)
        if wanted != self._followed and not (history and history.covers(*wanted)):
            self._followed = wanted
            read = partial(PathHistory.read, self._log, scene.place, scene.head, path)
            self._histories.request(read)

    def _followed_back(self, history: PathHistory) -> None:
        self._facts = replace(self._facts, history=history)
        self.reload()

    def _drawn(self, drawing: Drawing) -> None:
        self._facts = replace(self._facts, drawing=drawing)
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
                return partial(self.move, to_position(position), on_event=self._on_event)
            count += 1
        if count < _EVENTS_SOUGHT_AT_ONCE:
            return partial(self._owner.app.notify, missing)
        return partial(self._keep_seeking, found, missing, read + count)

    def _keep_seeking(self, found: Iterator[int | None], missing: str, read: int) -> None:
        if read == _EVENTS_SOUGHT_IN_SILENCE:
            self._owner.app.notify("Still looking. Esc gives up.")
        self._seeks.request(partial(self._seek_on, found, missing, read))
