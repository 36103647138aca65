"""What a log holds besides its threads: schedules, shared limits and memory."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import ClassVar, NamedTuple, Self

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content

from eventgraph import EventgraphError, Log, MemoryItem, Schedule, SharedLimit
from eventgraph.debug.text import age, counted, value_data
from eventgraph.debug.timetables import LIMIT_COLUMNS, SCHEDULE_COLUMNS, limit_row, schedule_row
from eventgraph.tui import keys
from eventgraph.tui.loader import BackgroundLoader
from eventgraph.tui.rows import OpenThread, RowSheet
from eventgraph.tui.screens.dialogs import Dialog, Prompt, RowScreen
from eventgraph.tui.text import BAD, FAINT, NAME, STRONG, WAITING, column, line
from eventgraph.tui.widgets.bars import Footer, Hint
from eventgraph.tui.widgets.rowlist import RowList, TextPage

_ITEMS_MAX = 50
_THREADS_MAX = 10
_CELL_MAX = 32


class _Shared(NamedTuple):
    schedules: list[Schedule]
    limits: list[SharedLimit]
    sought: str
    items: list[MemoryItem]

    @classmethod
    def read(cls, log: Log, sought: str) -> Self:
        items = log.memory.search((), sought or None, limit=_ITEMS_MAX)
        return cls(log.schedules(), log.limits(), sought, items)


class Overview(RowScreen[str], Dialog[str]):
    """It is dismissed with a thread's id if the user chooses to open one."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape,q,O", "dismiss"),
        Binding("slash", "search", priority=True),
        *keys.bindings(keys.COPYING),
    ]

    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log, self._sought = log, ""
        self._page = TextPage()
        self._page.border_title = "Overview"
        self._loader = BackgroundLoader(self, self._arrived, self._failed)

    def compose(self) -> ComposeResult:
        yield self._page
        yield Footer(
            Hint("Enter", "unfold, or open the thread"),
            Hint("/", "search memory", "search"),
            Hint("y", "copy", "copy"),
            Hint("Esc", "back", "dismiss"),
        )

    def on_mount(self) -> None:
        self._page.say("Reading…")
        self.reload()

    def reload(self) -> None:
        self._loader.request(partial(_Shared.read, self._log, self._sought))

    async def action_search(self) -> None:
        hint = "Words in an item. With none, the newest are listed"
        await self.app.push_screen(Prompt("Search memory", hint, self._search, text=self._sought))

    def on_row_list_chosen(self, message: RowList.Chosen) -> None:
        if isinstance(message.row.intent, OpenThread):
            self.dismiss(message.row.intent.thread)

    def _search(self, text: str) -> None:
        self._sought = text.strip()
        self.reload()

    def _arrived(self, shared: _Shared) -> None:
        self._page.fill(partial(_show, shared))

    def _failed(self, error: EventgraphError) -> None:
        self._page.say(str(error), BAD)


def _show(shared: _Shared, sheet: RowSheet) -> None:
    _show_schedules(sheet, shared.schedules)
    _show_limits(sheet, shared.limits)
    _show_memory(sheet, shared.items, shared.sought)


def _show_schedules(sheet: RowSheet, schedules: list[Schedule]) -> None:
    titles, *rows = _table(SCHEDULE_COLUMNS, [schedule_row(each) for each in schedules])
    sheet.heading(titles if rows else ("No schedules", FAINT))
    for row, each in zip(rows, schedules, strict=True):
        sheet.add(row, key=("schedule", each.name), intent=_opening(each.last_thread))
        if each.error:
            sheet.note(each.error, BAD, indent=2)


def _show_limits(sheet: RowSheet, limits: list[SharedLimit]) -> None:
    """Under each are the threads that hold it, and then those that wait, in their order."""
    titles, *rows = _table(LIMIT_COLUMNS, [limit_row(each) for each in limits])
    sheet.heading(titles if rows else ("No shared limits", FAINT))
    for row, each in zip(rows, limits, strict=True):
        sheet.add(row, key=("limit", each.name))
        for word, style, threads in ("runs", NAME, each.running), ("waits", WAITING, each.waiting):
            for thread, calls in list(Counter(threads).items())[:_THREADS_MAX]:
                sheet.add(
                    (f"{word:<6}", style),
                    thread,
                    (f"  {calls:,} calls" * (calls > 1), FAINT),
                    indent=2,
                    key=("limit", each.name, word, thread),
                    intent=OpenThread(thread),
                )


def _show_memory(sheet: RowSheet, items: list[MemoryItem], sought: str) -> None:
    count = counted(len(items), "item")
    if len(items) == _ITEMS_MAX:
        count = f"the {'best' if sought else 'newest'} {count}"
    title = f"MEMORY  {count}" + f" for {sought}" * bool(sought)
    sheet.heading(title if items or sought else ("Nothing in memory", FAINT))
    for item in items:
        key, value = ("memory", item.namespace, item.key), value_data(item.value)
        sheet.add(
            ("/".join(item.namespace), FAINT),
            (f" {item.key}", f"{STRONG} {NAME}"),
            right=(f"by {item.thread or 'a caller'}, {age(item.updated)}", FAINT),
            key=key,
            value=value,
            intent=_opening(item.thread),
        )
        sheet.value("", value, (*key, "value"), open_levels=0)


def _opening(thread: str | None) -> OpenThread | None:
    return OpenThread(thread) if thread else None


def _table(titles: Sequence[str], rows: list[tuple[str, ...]]) -> list[Content]:
    """The line of titles, and then one for each row. The last column takes what room is left."""
    *padded, last = zip([title.upper() for title in titles], *rows, strict=True)
    columns = [*(column(cells, _CELL_MAX) for cells in padded), [line(cell) for cell in last]]
    return [line(" ").join(cells) for cells in zip(*columns, strict=True)]
