"""The top line: where the cursor is, and how many questions wait."""

from pathlib import Path

from textual.content import Content
from textual.style import Style
from textual.widget import Widget

from eventgraph import Log
from eventgraph.log.locations import is_url
from eventgraph.tui.loader import Loader
from eventgraph.tui.scene import Scene
from eventgraph.tui.text import FAINT, STRONG, WAITING, Part, counted, line, shortened

_COUNTED_MAX = 99
_NAME_CELLS_MIN = 12
_FILE_CELLS_MAX = 24
_OFFLINE = " OFFLINE ", "bold $text-error on $error-muted"


class Header(Widget):
    ALLOW_SELECT = False

    def __init__(self, log: Log, *, writable: bool) -> None:
        super().__init__()
        self._log, self._writable = log, writable
        self._scene: Scene | None = None
        self._unread: str | None = None
        self._questions = 0
        self._is_offline = False
        self._loader = Loader(self, self._counted, lambda _error: None)  # The panes report it.
        self.auto_links = False

    def on_mount(self) -> None:
        self.reload()

    def show(self, scene: Scene | None, *, thread: str | None = None) -> None:
        """With no scene, `thread` is one that cannot be read."""
        self._scene, self._unread, self._is_offline = scene, thread, False
        self.refresh()

    def go_offline(self) -> None:
        """Until the next scene, what is on the screen may be out of date."""
        self._is_offline = True
        self.refresh()

    def reload(self) -> None:
        self._loader.request(self._count)

    def render(self) -> Content:
        count = f"{_COUNTED_MAX}+" if self._questions > _COUNTED_MAX else self._questions
        inbox = line((f"inbox {count}", f"bold {WAITING}" if self._questions else FAINT))
        right = line(
            _OFFLINE if self._is_offline else _mode(self._scene) if self._scene else "",
            ("  read-only" * (not self._writable), FAINT),
            "  ",
            inbox.stylize(Style.from_meta({"@click": "app.inbox"})),
            " ",
        )
        room = self.size.width - right.cell_length - 2
        return line(" ", self._crumbs(room).truncate(room, ellipsis=True, pad=True), " ", right)

    def _crumbs(self, room: int) -> Content:
        """Where they do not all fit, the file goes first, and then the event."""
        file = (shortened(_log_name(self._log.path), _FILE_CELLS_MAX), FAINT)
        if (scene := self._scene) is None:
            return _joined([file, (self._unread, STRONG)] if self._unread else [file])
        thread, step = scene.place.thread, f"step {scene.place.step:,} of {scene.last_step:,}"
        event = f"event {scene.place.position:,} of {scene.head:,}"
        wanted = min(line(thread).cell_length, _NAME_CELLS_MIN)
        options: list[tuple[list[Part], list[Part]]] = [
            ([file], [step, event]),
            ([], [step, event]),
            ([], [step]),
        ]
        for before, after in options:
            spare = room - _joined([*before, "", *after]).cell_length
            if spare >= (line(thread).cell_length if before else wanted):
                break
        return _joined([*before, (shortened(thread, max(spare, wanted)), STRONG), *after])

    def _count(self) -> int:
        return sum(len(info.interrupts) for info in self._log.inbox(limit=_COUNTED_MAX + 1))

    def _counted(self, questions: int) -> None:
        self._questions = questions
        self.refresh()


def _log_name(path: str) -> str:
    """A file without its folder, or a URL's server and database."""
    if not is_url(path):
        return Path(path).name
    return path.partition("://")[2].partition("?")[0].rpartition("@")[2] or "PostgreSQL"


def _joined(crumbs: list[Part]) -> Content:
    return line((" > ", FAINT)).join(map(line, crumbs))


def _mode(scene: Scene) -> Content:
    if scene.is_live:
        return line((" LIVE ", "bold $text-success on $success-muted"))
    if scene.is_head and scene.is_damaged:
        return line((" DAMAGED ", "bold $text-error on $error-muted"))
    if scene.is_head:
        return line((" HEAD ", "bold $text-primary on $primary-muted"))
    steps, events = scene.last_step - scene.place.step, scene.head - scene.place.position
    behind = counted(steps, "step") if steps else counted(events, "event")
    return line(
        (" PAST ", "bold $text-warning on $warning-muted"),
        (f" {behind} behind", FAINT),
        (f", {scene.unseen:,} new" if scene.unseen else "", WAITING),
    )
