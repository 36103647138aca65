"""The steps of a thread. Its selection is the cursor, so to move here is to travel."""

from dataclasses import dataclass

from textual import events
from textual.message import Message

from eventgraph.tui import cursor
from eventgraph.tui.cursor import Motion
from eventgraph.tui.rows import Travel
from eventgraph.tui.scene import Scene
from eventgraph.tui.widgets.rowlist import RowList


@dataclass
class Moved(Message):
    """The user wants the cursor elsewhere."""

    motion: Motion


class Timeline(RowList):
    """It holds only the rows near the cursor. The bar under it stands in for a scrollbar."""

    def __init__(self) -> None:
        super().__init__(id="timeline")
        self.border_title = "Timeline"
        self.unfolded = False

    def show_scene(self, scene: Scene) -> None:
        self.show(scene.timeline, select=next(row.key for row in scene.timeline if row.current))

    def action_move(self, rows: int) -> None:
        self.post_message(Moved((cursor.by_events if self.unfolded else cursor.by_steps)(rows)))

    def action_first(self) -> None:
        self.post_message(Moved(cursor.to_position(1) if self.unfolded else cursor.to_step(0)))

    def action_last(self) -> None:
        self.post_message(Moved(cursor.to_head))

    def click_row(self, index: int) -> None:
        intent = self.rows[index].intent
        if index == self.index:
            self.action_choose()
        elif isinstance(intent, Travel):
            self.post_message(Moved(cursor.to_position(intent.position)))

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        event.prevent_default()
        self.action_move(1)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        event.prevent_default()
        self.action_move(-1)
