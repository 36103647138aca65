"""The thread list: its filter, and its rows."""

import shlex
from dataclasses import dataclass, field

from eventgraph import InvalidArgument, Log, Status, ThreadInfo
from eventgraph.core.errors import suggest
from eventgraph.debug.browsing.families import Member, nested, parent_of, with_ancestors
from eventgraph.debug.browsing.lookup import thread_infos
from eventgraph.debug.browsing.pages import PageStart, ThreadFilter, ThreadPage, thread_page
from eventgraph.tui.sheet import Sheet
from eventgraph.tui.text import (
    FAINT,
    age,
    counted,
    line,
    shortened,
    standing,
    status_word,
    time_left,
)

PAGE_THREADS = 100

_HITS_MAX = 1000
_LEVELS_DRAWN_MAX = 4
_STATUSES = {status_word(each)[0].lower(): each for each in Status} | {s.value: s for s in Status}


@dataclass(frozen=True)
class Wanted:
    """A filter as it was typed, and what it means."""

    typed: str = ""
    filter: ThreadFilter = field(default_factory=ThreadFilter)
    text: str | None = None
    """What some event of the thread must hold."""


def parse_filter(typed: str) -> Wanted:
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
    return Wanted(typed.strip(), wanted, terms.get("text"))


def read_page(log: Log, wanted: Wanted, start: PageStart, among: list[str] | None) -> ThreadPage:
    """Unfiltered, a page also has the ancestors of its threads, for them to stand under."""
    if among is not None:
        infos = thread_infos(log, among)
        return ThreadPage(list(filter(wanted.filter.admits, infos)), None, None)
    page = thread_page(log, wanted.filter, start, PAGE_THREADS)
    return page if wanted.typed else page._replace(threads=with_ancestors(log, page.threads))


def mentioning(log: Log, text: str, *, index: bool) -> list[str]:
    """Without `index` the log is scanned, and no file is written."""
    from eventgraph.debug.searching.hits import search

    return list(
        dict.fromkeys(hit.thread for hit in search(log, text, limit=_HITS_MAX, index=index))
    )


def show_threads(sheet: Sheet, threads: list[ThreadInfo]) -> None:
    for member in nested(threads):
        info = member.info
        word, style = standing(info)
        facts = line((word, style), (f" {_when(info):>3}", FAINT))
        if sheet.width >= 60:
            about = f"{shortened(info.graph, 16)}  {counted(info.step, 'step'):>13}  "
            facts = line((about, FAINT), (f"{word:<9}", style), (f"{_when(info):>7}", FAINT))
        twigs = _twigs(member)
        above = f"{info.delegated_by}/" if member.branches and info.delegated_by else ""
        name = shortened(
            info.thread.removeprefix(above), sheet.width - facts.cell_length - len(twigs) - 1
        )
        sheet.add((twigs, FAINT), name, right=facts, key=(info.thread,), value=info.thread)


def _when(info: ThreadInfo) -> str:
    """How long until its sleep or time-out ends, or else how long since it changed."""
    if info.copied:  # No worker will wake it.
        return "copy"
    is_waiting = info.status in (Status.SLEEPING, Status.INTERRUPTED)
    return time_left(info.deadline) if info.deadline and is_waiting else age(info.updated)


def _twigs(member: Member) -> str:
    if not member.branches:
        return "↳ " if parent_of(member.info) else ""
    *outer, has_sibling = member.branches[-_LEVELS_DRAWN_MAX:]
    return "".join("│" if more else " " for more in outer) + ("├ " if has_sibling else "└ ")
