"""Keeping the scene in step with the cursor, the user's choices and the log."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from textual.widget import Widget

from eventgraph import EventgraphError, Log
from eventgraph.debug import Drawing, draw
from eventgraph.debug.browsing.recording import Recording
from eventgraph.log.views import checkpoint_id
from eventgraph.tui.cursor import Motion, Place, Seek, to_position
from eventgraph.tui.loader import Loader, is_outage
from eventgraph.tui.scene import Choices, Room, Scene, Traveller

_EVENTS_SOUGHT_AT_ONCE = 5000
_EVENTS_SOUGHT_IN_SILENCE = 10 * _EVENTS_SOUGHT_AT_ONCE


class Navigator:
    """Lives on the UI's thread. Each change asks for a new scene, which goes to `show`."""

    def __init__(
        self,
        owner: Widget,
        log: Log,
        room: Callable[[], Room],
        show: Callable[[Scene], None],
        fail: Callable[[EventgraphError], None],
    ) -> None:
        self.scene: Scene | None = None
        self.choices = Choices()
        self._owner, self._log, self._room = owner, log, room
        self._show, self._fail = show, fail
        self._traveller: Traveller | None = None
        self._drawing: Drawing | None = None
        self._drawn_to = 0
        self._scenes = Loader(owner, self._arrived, fail)
        self._drawings = Loader(owner, self._drawn, self._not_drawn)
        self._seeks: Loader[Callable[[], None]] = Loader(owner, lambda then: then(), fail)

    @property
    def thread(self) -> str | None:
        return self._traveller.thread if self._traveller else None

    @property
    def is_seeking(self) -> bool:
        return self._seeks.is_busy

    def open(self, thread: str) -> None:
        """With the cursor at its head."""
        if thread != self.thread:
            self._traveller = Traveller(self._log, thread)
            self.scene, self._drawing, self._drawn_to = None, None, 0
            for loader in (self._scenes, self._drawings, self._seeks):
                loader.drop()
            self.reload()

    def move(self, motion: Motion) -> None:
        self.stop_seeking()
        self._order(lambda traveller: traveller.move(motion))

    def toggle_following(self) -> None:
        self._order(Traveller.toggle_following)

    def refresh(self) -> None:
        self._order(Traveller.refresh)

    def choose(self, **changes: Any) -> None:
        """The keywords are fields of `Choices`."""
        self.choices = replace(self.choices, **changes)
        self.reload()

    def reload(self) -> None:
        if self._traveller:
            look = partial(self._traveller.look, self.choices, self._room(), self._drawing)
            self._scenes.request(look)

    def seek(self, seek: Seek, missing: str) -> None:
        """Move to what it finds, or else say that it is `missing`. Any other move gives it up."""
        if self.scene:
            self.stop_seeking()
            self._keep_seeking(self._sought(seek, self.scene.place), missing, 0)

    def stop_seeking(self) -> None:
        self._seeks.drop()

    def _order(self, order: Callable[[Traveller], None]) -> None:
        if self._traveller:
            order(self._traveller)
            self.reload()

    def _arrived(self, scene: Scene) -> None:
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

    def _sought(self, seek: Seek, start: Place) -> Iterator[int | None]:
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
