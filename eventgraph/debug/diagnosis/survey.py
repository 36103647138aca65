"""The findings of a log that stays open and may grow, learnt a page at a time.

An interface shows the newest threads at once. `ThreadLines` gives their findings, and a `LogSurvey`
goes through the rest, keeping only the threads that lead its order. So neither waits for the whole
log, and memory does not grow with the number of sound threads.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import datetime
from time import monotonic
from typing import NamedTuple

from eventgraph.core.errors import CorruptLog, UnknownThread
from eventgraph.core.status import BROKEN, Status
from eventgraph.debug.browsing.threads import PageStart, ThreadFilter, thread_infos, thread_page
from eventgraph.debug.costs import bill_of
from eventgraph.debug.diagnosis.assessing import PEERS_MAX, Assessor
from eventgraph.debug.diagnosis.grouping import group_key
from eventgraph.debug.diagnosis.overview import ORDERS, LineFilter, ListedThread
from eventgraph.log.log import Log
from eventgraph.log.views import ThreadInfo

LEADERS_MAX = 500
_GROUP_THREADS_MAX = 100
_PAGE_THREADS = 100
_LINES_KEPT = 1000
_REST_FACTOR = 10
"""A running thread is read again only after so many times as long as it last took."""


class ThreadLines:
    """Assesses a thread again only once it has changed. `pace` is as for an `Assessor`."""

    def __init__(self, log: Log, pace: Callable[[], object] | None = None) -> None:
        self._log = log
        self._assessor, self._assessed = Assessor(log, pace=pace), 0
        self._known: OrderedDict[str, tuple[ListedThread, float]] = OrderedDict()
        """Each line, and when it is due to be read again if its thread runs."""

    def of(self, infos: Sequence[ThreadInfo]) -> list[ListedThread]:
        if self._assessed < PEERS_MAX and any(map(self._is_new, infos)):
            self._assessor.forget_norms()  # A young log's norms move.
        return [self._line(info) for info in infos]

    def _is_new(self, info: ThreadInfo) -> bool:
        if (known := self._known.get(info.thread)) is None:
            return True
        line, due = known
        if info.status is line.info.status is Status.RUNNING and monotonic() < due:
            return False
        return (info.checkpoint_id, info.status, info.created) != (
            line.info.checkpoint_id,
            line.info.status,
            line.info.created,
        )

    def _line(self, info: ThreadInfo) -> ListedThread:
        if self._is_new(info):
            began = monotonic()
            line = self._read(info)
            self._known[info.thread] = line, began + _REST_FACTOR * (monotonic() - began)
            self._assessed += info.status is not Status.RUNNING
        self._known.move_to_end(info.thread)
        if len(self._known) > _LINES_KEPT:
            self._known.popitem(last=False)
        return self._known[info.thread][0]._replace(info=info)

    def _read(self, info: ThreadInfo) -> ListedThread:
        try:
            if each := self._assessor.assess_named([info.thread]).get(info.thread):
                findings = self._assessor.findings(each)
                is_whole = all(one.evidence.get("type") != "CorruptLog" for one in findings)
                bill = bill_of(self._log, info) if is_whole else None
                return ListedThread(info, each.seconds, bill, each.tools, findings)
        except (UnknownThread, CorruptLog):
            pass  # Opening the thread shows what is wrong with it.
        return ListedThread(info, None, None, [], [])


class ThreadQuery(NamedTuple):
    listed: ThreadFilter = ThreadFilter()
    assessed: LineFilter = LineFilter()
    order: str = "finding"
    among: Sequence[str] | None = None
    """The only threads to consider."""

    @property
    def lists_the_rest(self) -> bool:
        """Whether the threads that do not lead can follow by age, with nothing assessed."""
        return self.order in ("finding", "age") and self.assessed == LineFilter()


class Leaders(NamedTuple):
    """Threads that stand together: a group as `triage` forms it, or else a single thread."""

    lines: list[ListedThread]
    total: int
    """How many there are. Only the latest have lines."""


class SurveyReport(NamedTuple):
    leaders: list[Leaders]
    tally: dict[str, int]
    """How many threads are "failed", "suspect", "waiting" and "running"."""
    seen: int
    has_seen_all: bool
    is_done: bool
    """It has also caught up with the latest changes."""


def concern_of(line: ListedThread) -> str | None:
    """Why a person should look at the thread. What a subagent did counts for its parent."""
    info = line.info
    if info.delegated_by:
        return None
    if info.status in (*BROKEN, Status.BARRIER_STALLED, Status.FAILURE_EXIT):
        return "failed"
    if info.interrupts:
        return "waiting"
    return "suspect" if line.findings else "running" if info.status is Status.RUNNING else None


class LogSurvey:
    """Call `read_on` until its report is done, and `catch_up` when the log has changed."""

    def __init__(self, log: Log, lines: ThreadLines, query: ThreadQuery) -> None:
        self.query = query
        self._log, self._lines = log, lines
        self._kept: dict[str, ListedThread] = {}
        self._concerns: dict[str, tuple[str, Hashable]] = {}
        """The concern and the group of each thread that has one."""
        self._next: PageStart | None = PageStart()
        self._seen = 0
        self._newest: datetime | None = None
        self._until: datetime | None = None
        """Threads that are older were seen in an earlier pass."""
        self._is_behind = False

    def catch_up(self) -> None:
        """Any OS thread may call it."""
        self._is_behind = True

    def read_on(self) -> SurveyReport:
        if self._next is None and self._is_behind:
            self._is_behind, self._next, self._until = False, PageStart(), self._newest
            self._recheck_running()
        if self._next is not None:
            self.note(self._lines.of(self._page(self._next)))
        return self.report()

    def note(self, lines: Iterable[ListedThread]) -> None:
        """Take in threads, out of turn too."""
        for line in lines:
            self._forget(thread := line.info.thread)
            if not (self.query.listed.admits(line.info) and self.query.assessed.admits(line)):
                continue
            if concern := concern_of(line):
                group = group_key(line.info.graph, line.findings[0]) if line.findings else thread
                self._concerns[thread] = concern, group
            if not self.query.lists_the_rest or (concern and self.query.order == "finding"):
                self._kept[thread] = line

    def report(self) -> SurveyReport:
        leaders = self._leaders()
        self._kept = {line.info.thread: line for each in leaders for line in each.lines}
        tally = Counter(concern for concern, _ in self._concerns.values())
        is_done = self._next is None and not self._is_behind
        return SurveyReport(
            leaders, dict(tally), self._seen, self._next is None or self._until is not None, is_done
        )

    def _page(self, start: PageStart) -> list[ThreadInfo]:
        if self.query.among is not None:
            self._next, self._kept, self._concerns = None, {}, {}
            return list(thread_infos(self._log, self.query.among))
        page = thread_page(self._log, self.query.listed, start, _PAGE_THREADS)
        self._next, infos = page.older, page.threads
        if not (page.newer or page.older):  # These are all, so any other has been deleted.
            self._kept, self._concerns = {}, {}
        self._seen += len(infos) * (self._until is None)
        if infos and start.after is None:
            self._newest = infos[0].updated
        if infos and self._until and infos[-1].updated < self._until:
            self._next = None
        return infos

    def _recheck_running(self) -> None:
        """A run may die, which moves it nowhere in the list."""
        names = [name for name, line in self._kept.items() if line.info.status is Status.RUNNING]
        for name in names:
            self._forget(name)
        self.note(self._lines.of(list(thread_infos(self._log, names))))

    def _forget(self, thread: str) -> None:
        self._kept.pop(thread, None)
        self._concerns.pop(thread, None)

    def _leaders(self) -> list[Leaders]:
        lines = sorted(self._kept.values(), key=lambda line: line.info.updated, reverse=True)
        if self.query.order != "finding":
            lines.sort(key=ORDERS[self.query.order] or (lambda _: 0))
            return [Leaders([line], 1) for line in lines[:LEADERS_MAX]]
        gravity = ORDERS["finding"]
        assert gravity
        lines.sort(key=lambda line: (concern_of(line) != "failed", gravity(line)))
        totals = Counter(group for _, group in self._concerns.values())
        groups: defaultdict[Hashable, list[ListedThread]] = defaultdict(list)
        for line in lines:
            groups[self._concerns.get(line.info.thread, ("", line.info.thread))[1]].append(line)
        leaders = (Leaders(each[:_GROUP_THREADS_MAX], totals[k] or 1) for k, each in groups.items())
        return list(leaders)[:LEADERS_MAX]
