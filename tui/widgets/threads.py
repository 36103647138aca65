"""The list of threads: a page at a time, filtered, with forks and subagents under parents."""

import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from textual.message import Message

from eventgraph import EventgraphError, InvalidArgument, Log, Status, ThreadInfo
from eventgraph.core.errors import suggest
from eventgraph.debug.browsing.threads import (
    Member,
    PageStart,
    ThreadFilter,
    ThreadPage,
    nested,
    parent_of,
    thread_count,
    thread_infos,
    thread_page,
    with_ancestors,
)
from eventgraph.debug.costs import Bill, bill_of, dollars
from eventgraph.debug.text import age, counted, time_left
from eventgraph.tui.loader import BackgroundLoader
from eventgraph.tui.rows import RowSheet
from eventgraph.tui.text import BAD, FAINT, line, shortened, standing, status_word
from eventgraph.tui.widgets.rowlist import RowList

_PAGE_THREADS = 100
_HITS_MAX = 1000
_LEVELS_DRAWN_MAX = 4
_NO_THREADS = (
    "This log has no threads yet. They appear here as soon as they start.\n\n"
    "For a log to play with, quit and run: eventgraph demo"
)
_STATUSES = {status_word(each)[0].lower(): each for each in Status} | {s.value: s for s in Status}


@dataclass(frozen=True)
class TypedFilter:
    """A filter as it was typed, and what it means."""

    typed: str = ""
    filter: ThreadFilter = field(default_factory=ThreadFilter)
    text: str | None = None
    """What some event of the thread must hold."""


def parse_filter(typed: str) -> TypedFilter:
    """`status:`, `graph:` and `text:` terms. All else is part of the thread's id."""
    try:
        words = shlex.split(typed)
    except ValueError:
        words = typed.split()
    pairs = (word.partition(":") for word in words)
    terms = {
        name: value for name, _, value in pairs if name in ("status", "graph", "text") and value
    }
    name = " ".join(word for word in words if word.partition(":")[0] not in terms)
    status = terms.get("status", "").lower()
    if status and status not in _STATUSES:
        raise InvalidArgument(f"{status!r} is not a status. {suggest(status, _STATUSES)}")
    wanted = ThreadFilter(name or None, _STATUSES.get(status), terms.get("graph"))
    return TypedFilter(typed.strip(), wanted, terms.get("text"))


def _read_page(
    log: Log, wanted: TypedFilter, start: PageStart, among: list[str] | None
) -> ThreadPage:
    """Unfiltered, a page also has the ancestors of its threads, for them to stand under."""
    if among is not None:
        infos = thread_infos(log, among)
        return ThreadPage(list(filter(wanted.filter.admits, infos)), None, None)
    page = thread_page(log, wanted.filter, start, _PAGE_THREADS)
    return page if wanted.typed else page._replace(threads=with_ancestors(log, page.threads))


def _threads_holding(log: Log, text: str, *, index: bool) -> list[str]:
    """The threads that hold `text`. Without `index` the log is scanned, and no file is written."""
    from eventgraph.debug.searching import search

    return list(
        dict.fromkeys(hit.thread for hit in search(log, text, limit=_HITS_MAX, index=index))
    )


_Bills = dict[str, tuple[str, Bill | None]]
"""By thread: the checkpoint id up to which it has been billed, and the bill."""


def _read_bills(log: Log, threads: list[ThreadInfo], known: _Bills) -> _Bills:
    bills: _Bills = {}
    for info in threads:
        if info.thread in known and known[info.thread][0] == info.checkpoint_id:
            bills[info.thread] = known[info.thread]
        else:
            with suppress(EventgraphError):  # Opening the thread shows what is wrong with it.
                bills[info.thread] = info.checkpoint_id, bill_of(log, info)
    return bills


def _spent(bill: Bill | None, *, is_wide: bool) -> str:
    if bill is None:
        return ""
    tokens = f"{bill.usage.total_tokens:,} tok" if is_wide and bill.usage.total_tokens else ""
    return "".join(f"{part}  " for part in (tokens, dollars(bill.cost)) if part)


def _show_threads(sheet: RowSheet, threads: list[ThreadInfo], bills: _Bills) -> None:
    for member in nested(threads):
        info = member.info
        word, style = standing(info)
        facts = line((word, style), (f" {_when(info):>3}", FAINT))
        if sheet.width >= 60:
            about = f"{shortened(info.graph, 16)}  {counted(info.step, 'step'):>13}  "
            facts = line((about, FAINT), (f"{word:<9}", style), (f"{_when(info):>7}", FAINT))
        _, bill = bills.get(info.thread, ("", None))
        facts = line((_spent(bill, is_wide=sheet.width >= 80), FAINT), facts)
        tree = _tree_lines(member)
        above = f"{info.delegated_by}/" if member.branches and info.delegated_by else ""
        name = shortened(
            info.thread.removeprefix(above), sheet.width - facts.cell_length - len(tree) - 1
        )
        sheet.add((tree, FAINT), name, right=facts, key=(info.thread,), value=info.thread)


def _when(info: ThreadInfo) -> str:
    """How long until its sleep or time-out ends, or else how long since it changed."""
    if info.copied:  # No worker will wake it.
        return "copy"
    is_waiting = info.status in (Status.SLEEPING, Status.INTERRUPTED)
    return time_left(info.deadline) if info.deadline and is_waiting else age(info.updated)


def _tree_lines(member: Member) -> str:
    if not member.branches:
        return "↳ " if parent_of(member.info) else ""
    *outer, has_sibling = member.branches[-_LEVELS_DRAWN_MAX:]
    return "".join("│" if more else " " for more in outer) + ("├ " if has_sibling else "└ ")


@dataclass(frozen=True)
class _CountedPage:
    page: ThreadPage
    total: int


class ThreadPane(RowList):
    """Posts `Selected` for whichever thread a new page or filter lands on, too."""

    @dataclass
    class Counted(Message):
        """Says how many threads the log has."""

        total: int

    def __init__(self, log: Log, *, writable: bool) -> None:
        super().__init__(id="threads")
        self.wanted = TypedFilter()
        self._log, self._writable, self._start = log, writable, PageStart()
        self._hits: tuple[TypedFilter, list[str]] | None = None
        self._listing: _CountedPage | None = None
        self._open: str | None = None
        self._landing: int | None = None
        """The row to land on once the page is read."""
        self._loader = BackgroundLoader(self, self._arrived, self._failed)
        self._bills: _Bills = {}
        self._biller = BackgroundLoader(self, self._billed, lambda _error: None)
        """Prices are slow to load, so a page is shown first and its costs follow."""
        self._titles = "Threads", ""
        self.border_title = "Threads"

    def reload(self) -> None:
        self._loader.request(partial(self._read, self.wanted, self._start))

    def filter(self, wanted: TypedFilter) -> None:
        self.wanted = wanted
        self._turn(PageStart(), landing=0)
        if wanted.text is not None:
            self._listing = None
            self._say("Searching every thread…", FAINT)

    def point_at(self, thread: str) -> None:
        """Select this thread, now or as soon as it is listed."""
        self._open, self._landing = thread, None
        self.show(self.rows, select=(thread,))

    def rewind(self) -> None:
        """Back to the newest threads, unfiltered, with the same one open."""
        self.wanted = TypedFilter()
        self._turn(PageStart(), landing=None)

    @property
    def shows_selection(self) -> bool:
        return self.row is not None and self.row.key is not None and self.row.value == self._open

    def action_move(self, rows: int) -> None:
        page = self._listing.page if self._listing else ThreadPage([], None, None)
        if rows > 0 and page.older and self.index == len(self.rows) - 1:
            self._turn(page.older, landing=0)
        elif rows < 0 and page.newer and self.index == 0:
            self._turn(page.newer, landing=-1)
        elif page.threads:
            super().action_move(rows)

    def action_first(self) -> None:
        self._turn(PageStart(), landing=0)

    def action_last(self) -> None:
        is_last = self._listing and not self._listing.page.older
        self._turn(self._start if is_last else PageStart(backwards=True), landing=-1)

    def on_resize(self) -> None:
        self._lay_out()

    def _turn(self, start: PageStart, *, landing: int | None) -> None:
        self._start, self._landing = start, landing
        self._loader.drop()
        self.reload()

    def _read(self, wanted: TypedFilter, start: PageStart) -> _CountedPage:
        page = _read_page(self._log, wanted, start, self._text_matches(wanted))
        return _CountedPage(page, thread_count(self._log))

    def _text_matches(self, wanted: TypedFilter) -> list[str] | None:
        """The log is searched each time a filter is entered, and not at each of its commits."""
        if wanted.text is None:
            return None
        if self._hits is None or self._hits[0] is not wanted:
            self._hits = wanted, _threads_holding(self._log, wanted.text, index=self._writable)
        return self._hits[1]

    def _arrived(self, listing: _CountedPage) -> None:
        is_new = self._open not in [info.thread for info in self._listed]
        self._listing = listing
        self.post_message(self.Counted(listing.total))
        if not listing.page.newer:
            self._start = PageStart()
        self._lay_out(reveal=is_new)
        self._biller.request(partial(_read_bills, self._log, listing.page.threads, self._bills))
        if self._landing is not None and listing.page.threads:
            self.select(self._landing % len(self.rows))
            self._landing = None
            self.post_message(self.Selected(self, self.rows[self.index]))

    def _billed(self, bills: _Bills) -> None:
        self._bills = bills
        if any(bill for _, bill in bills.values()):
            self._lay_out()

    def _failed(self, error: EventgraphError) -> None:
        self._listing = None
        self._say(str(error), BAD)

    @property
    def _listed(self) -> list[ThreadInfo]:
        return self._listing.page.threads if self._listing else []

    def _lay_out(self, *, reveal: bool = False) -> None:
        if self._listing is None:
            return
        (threads, newer, older), typed = self._listing.page, self.wanted.typed
        found = counted(len(threads), "match", "matches") if typed and not (newer or older) else ""
        titles = f"Threads ({self._listing.total:,})", f"/{typed}  {found}".rstrip() * bool(typed)
        if titles != self._titles:  # To set one repaints the whole pane.
            self._titles = titles
            self.border_title, self.border_subtitle = map(line, titles)
        if not threads:
            self._say("No thread matches. Esc clears the filter." if typed else _NO_THREADS, FAINT)
            return
        sheet = RowSheet(self.text_width)
        _show_threads(sheet, threads, self._bills)
        self.show(sheet.rows, select=(self._open,) if reveal else None)

    def _say(self, message: str, style: str) -> None:
        sheet = RowSheet(self.text_width)
        sheet.note(message, style)
        self.show(sheet.rows)
