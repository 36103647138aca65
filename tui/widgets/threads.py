"""The table of threads. A page is shown at once, and its findings and the survey follow."""

from dataclasses import dataclass
from functools import partial
from itertools import islice

from textual import events
from textual.content import Content
from textual.message import Message

from eventgraph import EventgraphError, Log, ThreadInfo
from eventgraph.debug import Hit
from eventgraph.debug.browsing.threads import (
    PageStart,
    ThreadPage,
    thread_count,
    thread_infos,
    thread_page,
    with_ancestors,
)
from eventgraph.debug.diagnosis.overview import ListedThread
from eventgraph.debug.diagnosis.survey import (
    LEADERS_MAX,
    LogSurvey,
    SurveyReport,
    ThreadLines,
    ThreadQuery,
)
from eventgraph.debug.text import counted
from eventgraph.tui.filters import TypedFilter
from eventgraph.tui.loader import BackgroundLoader, Pace
from eventgraph.tui.rows import Row, RowSheet, Unfold
from eventgraph.tui.text import BAD, FAINT, NAME, STRONG, WAITING, line
from eventgraph.tui.views.table import NUMBERED_MAX, ThreadTable
from eventgraph.tui.widgets.rowlist import Caption, RowList

_PAGE_THREADS = 100
_HITS_MAX = 1000
_ASSESSED_AT_ONCE = 30
_ORDERS = "finding", "age", "time", "tokens"
_TALLY_STYLES = {"failed": BAD, "suspect": WAITING, "waiting": WAITING, "running": NAME}
_NO_THREADS = (
    "This log has no threads yet. They appear here as soon as they start.\n\n"
    "For a log to play with, quit and run: eventgraph demo"
)
_NO_REPORT = SurveyReport([], {}, 0, False, False)
_NO_PAGE = ThreadPage([], None, None)


@dataclass(frozen=True)
class _CountedPage:
    page: ThreadPage
    total: int
    hits: dict[str, Hit]
    """The first in each thread that holds the text which is wanted."""


class ThreadPane(RowList):
    """Posts `Selected` for whichever thread a new page, filter or order lands on, too."""

    @dataclass
    class Summed(Message):
        """What the top line is to say of the log."""

        summary: Content
        order: str

    @dataclass
    class Assessed(Message):
        """The line of the thread that it was told to `attend`."""

        listed: ListedThread

    def __init__(self, log: Log, pace: Pace, *, writable: bool) -> None:
        super().__init__(id="threads")
        self.titles, self.preview = Caption(classes="titles"), Caption(id="preview")
        self.wanted, self._order = TypedFilter(), _ORDERS[0]
        self._log, self._writable, self._start = log, writable, PageStart()
        self._hits: tuple[TypedFilter, dict[str, Hit]] | None = None
        self._listing: _CountedPage | None = None
        self._table: ThreadTable | None = None
        self._landing: int | None = 0
        """The row to stay on while rows come in, until the user moves."""
        self._unfolded: set[object] = set()
        self._assessor = ThreadLines(log, pace.give_way)
        self._survey: LogSurvey | None = None
        self._report, self._is_behind = _NO_REPORT, False
        self._lines: dict[str, ListedThread] = {}
        self._attended: ThreadInfo | None = None
        self._is_attended = True
        self._asked: set[str] = set()
        """The threads of the page that have been assessed since it was read."""
        self._loader = BackgroundLoader(self, self._arrived, self._failed)
        self._surveyor = BackgroundLoader(self, self._assessed, self._not_assessed)

    def reload(self) -> None:
        self._loader.request(partial(self._read, self.wanted, self._start))

    def filter(self, wanted: TypedFilter) -> None:
        self.wanted, self.highlighted = wanted, wanted.text or ""
        self._start_again()
        if wanted.text is not None:
            self._say("Searching every thread…", FAINT)

    def sort(self) -> None:
        self._order = _ORDERS[(_ORDERS.index(self._order) + 1) % len(_ORDERS)]
        self._start_again()

    def point_at(self, thread: str) -> None:
        self._landing = None
        self.show(self.rows, select=(thread,))
        self._show_preview()

    def come_back_to(self, thread: str) -> None:
        """Show the table again, at `thread`. It is not laid out while it is out of sight."""
        self._lay_out()
        if self._landing is None:
            self.point_at(thread)
            self.action_move(0)
        self._assess()

    def attend(self, info: ThreadInfo) -> None:
        """Assess this thread before any other."""
        if info != self._attended or not self._is_attended:
            self._attended, self._is_attended = info, False
            self._assess()

    @property
    def shows_selection(self) -> bool:
        return self._table is not None

    @property
    def has_seen_all(self) -> bool:
        return self._report.has_seen_all

    def line_of(self, thread: str) -> ListedThread | None:
        leading = (each for group in self._report.leaders for each in group.lines)
        return next((e for e in leading if e.info.thread == thread), self._lines.get(thread))

    def hit_in(self, thread: str) -> Hit | None:
        return self._listing.hits.get(thread) if self._listing else None

    def next_finding(self) -> bool:
        """Select the next thread that has one, going round. Returns whether there is any."""
        for distance in range(1, len(self.rows) + 1):
            index = (self.index + distance) % len(self.rows)
            thread = thread_of(self.rows[index])
            if thread is not None and (listed := self.line_of(thread)) and listed.findings:
                self.action_move(index - self.index)
                return True
        return False

    def action_move(self, rows: int) -> None:
        page = self._listing.page if self._listing and self._query.lists_the_rest else _NO_PAGE
        if rows > 0 and page.older and self.index == len(self.rows) - 1:
            self._turn(page.older, landing=0)
        elif rows < 0 and page.newer and self.index == 0:
            self._turn(page.newer, landing=-1)
        elif self._table:
            self._landing, index = None, self.index + rows
            is_title = 0 < index < len(self.rows) - 1 and self.rows[index].key is None
            super().action_move(rows + is_title * (1 if rows > 0 else -1))
            self._show_preview()

    def action_first(self) -> None:
        self._turn(PageStart(), landing=0)

    def action_last(self) -> None:
        is_last = self._listing and not (self._listing.page.older and self._query.lists_the_rest)
        self._turn(self._start if is_last else PageStart(backwards=True), landing=-1)

    def action_choose(self) -> None:
        if self.row and isinstance(self.row.intent, Unfold):
            self._unfolded.add(self.row.intent.key)
            self._lay_out()
            self.action_move(0)
        else:
            super().action_choose()

    def click_row(self, index: int) -> None:
        self._landing = None
        super().click_row(index)
        self._show_preview()

    def on_key(self, event: events.Key) -> None:
        """A digit opens the thread that has it in the margin."""
        groups = self._table.leaders[:NUMBERED_MAX] if self._table else ()
        for number, group in enumerate(groups, 1):
            if event.character == str(number):
                self.point_at(group.lines[0].info.thread)
                self.action_choose()

    def on_resize(self) -> None:
        self._lay_out()
        self._assess()

    # Reading a page

    @property
    def _query(self) -> ThreadQuery:
        among = list(self._listing.hits) if self._listing and self.wanted.text is not None else None
        return ThreadQuery(self.wanted.listed, self.wanted.assessed, self._order, among)

    def _start_again(self) -> None:
        self._listing, self._survey, self._report = None, None, _NO_REPORT
        self._turn(PageStart(), landing=0)

    def _turn(self, start: PageStart, *, landing: int) -> None:
        self._start, self._landing = start, landing
        self._loader.drop()
        self.reload()

    def _read(self, wanted: TypedFilter, start: PageStart) -> _CountedPage:
        """Unfiltered, a page also has the ancestors of its threads, for them to stand under."""
        log, hits = self._log, self._text_matches(wanted)
        if wanted.text is not None:
            infos = filter(wanted.listed.admits, thread_infos(log, hits))
            page = ThreadPage(list(infos), None, None)
        else:
            page = thread_page(log, wanted.listed, start, _PAGE_THREADS)
        if not wanted.typed:
            page = page._replace(threads=with_ancestors(log, page.threads))
        return _CountedPage(page, thread_count(log), hits)

    def _text_matches(self, wanted: TypedFilter) -> dict[str, Hit]:
        """The log is searched each time a filter is entered, and not at each of its commits."""
        if wanted.text is None:
            return {}
        if self._hits is None or self._hits[0] is not wanted:
            from eventgraph.debug.searching import search

            hits: dict[str, Hit] = {}
            for hit in search(self._log, wanted.text, limit=_HITS_MAX, index=self._writable):
                if hit.position < hits.setdefault(hit.thread, hit).position:
                    hits[hit.thread] = hit
            self._hits = wanted, hits
        return self._hits[1]

    def _arrived(self, listing: _CountedPage) -> None:
        has_shrunk = self._listing is not None and listing.total < self._listing.total
        self._listing, self._asked = listing, set()
        if not listing.page.newer:
            self._start = PageStart()
        if self._survey is None or has_shrunk:
            self._survey, self._report = (
                LogSurvey(self._log, self._assessor, self._query),
                _NO_REPORT,
            )
        else:
            self._survey.catch_up()
            self._is_behind = True
        listed = {info.thread for info in listing.page.threads}
        self._lines = {name: each for name, each in self._lines.items() if name in listed}
        self._lay_out()
        self._assess()

    def _failed(self, error: EventgraphError) -> None:
        self._listing = self._survey = None
        self._say(str(error), BAD)

    # Findings

    def _assess(self) -> None:
        """The open thread, then the rows in sight, the rest of the page, and the whole log."""
        if self._surveyor.is_reading:
            return
        survey, page = self._survey, self._listing.page.threads if self._listing else []
        top = self.scroll_offset.y
        in_sight = {thread_of(row) for row in self.rows[top : top + self.size.height]}
        unasked = (info for info in page if info.thread not in self._asked)
        infos = sorted(unasked, key=lambda info: info.thread not in in_sight)[:_ASSESSED_AT_ONCE]
        if self._attended and not self._is_attended:
            self._is_attended = True
            self._surveyor.request(partial(self._assess_some, [self._attended], None))
        elif survey and self.display and (infos or self._is_behind or not self._report.is_done):
            self._is_behind &= bool(infos)
            self._asked.update(info.thread for info in infos)
            self._surveyor.request(partial(self._assess_some, infos, survey))

    def _assess_some(
        self, infos: list[ThreadInfo], survey: LogSurvey | None
    ) -> tuple[list[ListedThread], LogSurvey | None, SurveyReport]:
        lines = self._assessor.of(infos)
        if survey is None:
            return lines, None, _NO_REPORT
        survey.note(lines)
        return lines, survey, survey.report() if lines else survey.read_on()

    def _assessed(self, found: tuple[list[ListedThread], LogSurvey | None, SurveyReport]) -> None:
        (lines, survey, report), earlier = found, self._report
        is_news = any(self._lines.get(each.info.thread) != each for each in lines)
        self._lines.update((each.info.thread, each) for each in lines)
        if survey is None:
            self.post_message(self.Assessed(lines[0]))
        elif survey is self._survey:
            self._report = report
        if is_news or self._report.leaders != earlier.leaders or self._report.is_done:
            self._lay_out()
        self._sum_up()
        self._assess()

    def _not_assessed(self, _error: EventgraphError) -> None:
        """The page reports what is wrong with the log, and its next reading tries again."""
        self._attended = None

    # Showing

    def _lay_out(self) -> None:
        if self._listing is None or not self.display:
            return
        page, report, typed = self._listing.page, self._report, self.wanted.typed
        rest = page.threads if self._query.lists_the_rest else []
        leaders = [] if page.newer and rest else report.leaders
        self._sum_up()
        if not (rest or leaders):
            is_sure = report.has_seen_all or not page.threads
            none = "No thread matches. Esc clears the filter." if typed else _NO_THREADS
            self._say(none if is_sure else "Reading the threads…", FAINT)
            return
        others = self._listing.total - sum(report.tally.values())
        title = (
            f"{others:,} without findings" if report.has_seen_all and not typed else "The others"
        )
        hits = self._listing.hits
        self._table = ThreadTable(leaders, rest, title, self._lines, hits, self._unfolded)
        sheet, before = RowSheet(self.text_width), self.row and self.row.key
        self.titles.show(line(" ", self._table.show(sheet)))
        self.show(sheet.rows)
        if self._landing is not None:
            self.select(self._landing % len(self.rows))
        if self.row and self.row.key != before:
            self.post_message(self.Selected(self, self.row))
        self._show_preview()

    def _sum_up(self) -> None:
        if self._listing is None:
            return
        report, (page, total) = self._report, (self._listing.page, self._listing.total)
        facts = [line((counted(total, "thread"), STRONG))]
        if self.wanted.typed:
            leading = sum(group.total for group in report.leaders)
            count = len(page.threads) if self._query.lists_the_rest else leading
            is_whole = not (page.newer or page.older) or (
                report.has_seen_all and count < LEADERS_MAX
            )
            found = counted(count, "match", "matches") if is_whole else ""
            facts = [line((f"/{self.wanted.typed}", WAITING)), line((found, STRONG))]
        else:
            tally = ((what, report.tally.get(what), style) for what, style in _TALLY_STYLES.items())
            facts += (line((f"{count:,} {what}", style)) for what, count, style in tally if count)
        if not report.has_seen_all and page.threads:
            share = f" {report.seen / total:.0%}" if page.older and 0 < report.seen < total else ""
            facts.append(line((f"looking for findings…{share}", f"bold {WAITING}")))
        self.post_message(self.Summed(line("  ").join(facts), self._order))

    def _show_preview(self) -> None:
        """The whole of what the selected row's last column has the start of."""
        sheet, thread = RowSheet(self.text_width), thread_of(self.row) if self.row else None
        if self._table and thread is not None and (listed := self.line_of(thread)):
            sheet.note(line(self._table.note(listed.info, listed, with_age=True)).plain, "")
        self.preview.show(Content("\n").join(line(" ", row.text) for row in islice(sheet.rows, 2)))

    def _say(self, message: str, style: str) -> None:
        sheet, self._table = RowSheet(self.text_width), None
        sheet.note(message, style)
        self.show(sheet.rows)
        self.titles.show(line())
        self._show_preview()


def thread_of(row: Row) -> str | None:
    return row.value if row.key and isinstance(row.value, str) else None
