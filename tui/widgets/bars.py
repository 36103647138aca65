"""The top line, which says where the cursor is, and the bottom line, which offers keys."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from textual.content import Content
from textual.style import Style
from textual.widget import Widget

from eventgraph import Log, Status
from eventgraph.debug.browsing.threads import question_count
from eventgraph.debug.costs import dollars
from eventgraph.debug.text import counted
from eventgraph.log.locations import is_url
from eventgraph.tui import keys
from eventgraph.tui.loader import BackgroundLoader
from eventgraph.tui.scene import ThreadScene
from eventgraph.tui.text import FAINT, KEY, STRONG, WAITING, Part, amount, line, shortened
from eventgraph.tui.views.table import verdict
from eventgraph.tui.writing import has_open_question, verb_for

_COUNTED_MAX = 99
_NAME_CELLS_MIN = 12
_FILE_CELLS_MAX = 24
_WIDE_CELLS = 110
_OFFLINE = " OFFLINE ", "bold $text-error on $error-muted"


class HeaderBar(Widget):
    """What the log holds or, in a thread, where the cursor is. And how many questions wait."""

    ALLOW_SELECT = False

    def __init__(self, log: Log, *, writable: bool) -> None:
        super().__init__()
        self._log, self._writable = log, writable
        self._scene: ThreadScene | None = None
        self._unread: str | None = None
        self._questions = 0
        self._summary, self._order, self._is_of_log = line(), "", True
        self._is_offline = False
        # An error is left to the panes, which report it.
        self._loader = BackgroundLoader(self, self._counted, lambda _error: None)
        self.auto_links = False

    def on_mount(self) -> None:
        self.reload()

    def show(self, scene: ThreadScene | None, *, thread: str | None = None) -> None:
        """With no scene, `thread` is one that cannot be read."""
        self._scene, self._unread, self._is_offline = scene, thread, False
        self.refresh()

    def sum_up(self, summary: Content, order: str) -> None:
        self._summary, self._order = summary, order
        self.refresh()

    def turn_to(self, *, log: bool) -> None:
        self._is_of_log = log
        self.refresh()

    def go_offline(self) -> None:
        """Until the next scene, what is on the screen may be out of date."""
        self._is_offline = True
        self.refresh()

    def reload(self) -> None:
        self._loader.request(self._count)

    def render(self) -> Content:
        """It says how far in the past the cursor is, unless that would crowd out the event."""
        whole = self._line(says_how_far=True)
        is_crowded = self._scene and f"event {self._scene.place.position:,} of" not in whole.plain
        return self._line(says_how_far=False) if is_crowded else whole

    def _line(self, *, says_how_far: bool) -> Content:
        count = f"{_COUNTED_MAX}+" if self._questions > _COUNTED_MAX else self._questions
        inbox = line((f"inbox {count}", f"bold {WAITING}" if self._questions else FAINT))
        right = line(
            _OFFLINE if self._is_offline else self._standing(says_how_far),
            ("  read-only" * (not self._writable), FAINT),
            "  ",
            inbox.stylize(Style.from_meta({"@click": "app.inbox"})),
            " ",
        )
        room = self.size.width - right.cell_length - 2
        return line(" ", self._crumbs(room).truncate(room, ellipsis=True, pad=True), " ", right)

    def _standing(self, says_how_far: bool) -> Part:
        if self._is_of_log:
            return f"sort: {self._order}" * bool(self._order), FAINT
        if (scene := self._scene) is None:
            return ""
        is_wide, bill = self.size.width >= _WIDE_CELLS, scene.listed and scene.listed.bill
        tokens = amount(bill.usage.total_tokens) if bill else ""
        spent = tokens and f"{tokens} tokens", dollars(bill.cost) if bill else ""
        figures = "".join(f"  {each}" for each in spent if each and is_wide)
        word = "" if scene.is_damaged else verdict(scene.info, scene.listed)
        return line(word, (figures, FAINT), "  ", _mode(scene, says_how_far))

    def _crumbs(self, room: int) -> Content:
        """The file, thread, step and event. To fit, it drops the file and then the event."""
        file = (shortened(_log_name(self._log.path), _FILE_CELLS_MAX), FAINT)
        if self._is_of_log:
            whole = line(file, "  ", self._summary)
            return whole if whole.cell_length <= room else self._summary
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
        return question_count(self._log, _COUNTED_MAX + 1)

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


def _mode(scene: ThreadScene, says_how_far: bool) -> Content:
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
        (f" {behind} behind" * says_how_far, FAINT),
        (f", {scene.unseen:,} new" if scene.unseen else "", WAITING),
    )


class Hint(NamedTuple):
    key: str
    word: str
    action: str = ""
    """What a click on it does."""


class Footer(Widget):
    """As many of its hints as fit. Those given as `always` are never dropped."""

    ALLOW_SELECT = False

    def __init__(self, *hints: Hint) -> None:
        super().__init__()
        self._hints: Sequence[Hint] = hints
        self._always: Sequence[Hint] = ()
        self.auto_links = False

    def show(self, hints: Sequence[Hint], *, always: Sequence[Hint] = ()) -> None:
        if (hints, always) != (self._hints, self._always):
            self._hints, self._always = hints, always
            self.refresh()

    def render(self) -> Content:
        hints, always = list(map(_hint, self._hints)), list(map(_hint, self._always))
        while hints and line(*hints, *always).cell_length > self.size.width:
            hints.pop()
        return line(*hints, *always)


def _hint(hint: Hint) -> Content:
    text = line(" ", (hint.key, KEY), (f" {hint.word} ", FAINT))
    action = hint.action if "." in hint.action else f"screen.{hint.action}"
    return text.stylize(Style.from_meta({"@click": action})) if hint.action else text


_BY_KEY = {key.shown: Hint(key.shown, key.hint, key.action) for key in keys.in_browser()} | {
    "h/l": Hint("h/l", "step"),
    ",/.": Hint(",/.", "event"),
    "</>": Hint("</>", "change"),
    "<": Hint("<", "last change", "write(-1)"),
    "finding": Hint("Enter", "go to it"),
    "open": Hint("Enter", "open"),
    "digits": Hint("1-9", "open"),
    "G": Hint("G", "latest"),
    "unfold": Hint("Enter", "unfold"),
    "filter": Hint("/", "filter", "search"),
}
_OF_TAB = {"Blame": "</>", "Chat": "x"}

ALWAYS = (_BY_KEY["?"], _BY_KEY["q"])


def hints_for(
    pane: str | None, scene: ThreadScene | None, *, writable: bool, has_parent: bool, has_mark: bool
) -> list[Hint]:
    """The keys that do something in this pane and scene, most useful first."""
    if scene is None:
        return [] if pane == "threads" else [_BY_KEY["Esc"]]
    urgent, of_tab = _urgent(scene), _OF_TAB.get(scene.tab, "")
    family = f"{'v' * bool(scene.child)} {'u' * has_parent}"
    compare = "c" * bool(has_mark or scene.info.forked_from)
    found = "! W" if scene.listed and scene.listed.findings else ""
    named = any(row.key and row.key[:2] == ("call", "named") for row in scene.detail)
    if pane == "threads":
        shown = f"{'finding digits' if found else 'open'} ! S filter {urgent} W i O {compare} f :"
    elif pane == "trace":
        back, past = "<" * bool(named and of_tab != "</>"), "G" * (not scene.is_head)
        shown = f"{back} {found} {urgent} {family} {of_tab} unfold h/l {past} Tab Esc Backspace"
        shown += f" {compare} / f m z"
    else:
        shown = f"h/l {urgent} {family} {of_tab} unfold b < Esc y {compare} d f z / i"
    barred = {key.shown for key in keys.in_browser() if key.writes and not writable}
    return [_BY_KEY[key] for key in shown.split() if key not in barred]


def _urgent(scene: ThreadScene) -> str:
    """The keys that the thread may be waiting for someone to press."""
    info = scene.info
    if scene.is_damaged:
        return ""
    if not scene.following and (scene.unseen or info.status is Status.RUNNING):
        return "F"
    if info.delegated_by or scene.runner:
        return ""
    if has_open_question(info):
        return "a"
    if info.status in (Status.RUNNING, Status.SUBMITTED):
        return "r X" if verb_for(info.status) else "X"
    if scene.awaits_mail:
        return "M X"
    return "r" if verb_for(info.status) else ""
