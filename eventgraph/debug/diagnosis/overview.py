"""The thread list with each thread's time, tokens and findings, filtered and sorted by those.

Threads are assessed a page at a time, as their lines are taken. So the first page costs the same in
any log, unless a filter passes over many threads or a sort needs them all.
"""

import operator
import re
from collections.abc import Callable, Generator, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple, get_args

from eventgraph.core.errors import InvalidArgument
from eventgraph.debug.browsing.threads import position_of
from eventgraph.debug.costs import Bill, bill_of
from eventgraph.debug.diagnosis.assessing import Assessor
from eventgraph.debug.diagnosis.findings import Finding, FindingKind
from eventgraph.debug.text import SECONDS
from eventgraph.log.log import Log
from eventgraph.log.views import ThreadInfo

KINDS: tuple[str, ...] = tuple(kind for kind in get_args(FindingKind) if kind != "cause")

_PAGE_THREADS = 200
_UNCACHED_EVENTS_MAX = 20_000
"""So many events are read quickly enough to leave no cache beside the log."""
_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_BOUND = re.compile(r"([<>]=?)? ?(\d{1,15}(?:\.\d{1,9})?) ?([a-z]*)")
_TIME_UNITS = {"": 1, "ms": 0.001, **SECONDS}
_TOKEN_UNITS = {"": 1, "k": 10**3, "m": 10**6}


class ListedThread(NamedTuple):
    info: ThreadInfo
    seconds: float | None
    """How long it has run, without its pauses. None if it cannot be read."""
    bill: Bill | None
    tools: list[str]
    """The tools, or a workflow's steps, that it and its subagents have called."""
    findings: list[Finding]

    @property
    def tokens(self) -> int | None:
        return self.bill.usage.total_tokens if self.bill else 0


class Threshold(NamedTuple):
    """A condition such as "over 2"."""

    compare: Callable[[float, float], bool]
    amount: float

    def admits(self, value: float | None) -> bool:
        return value is not None and self.compare(value, self.amount)


def parse_time(text: str) -> Threshold:
    return _bound(text, _TIME_UNITS, "a time such as >2s, <500ms or 3m")


def parse_tokens(text: str) -> Threshold:
    return _bound(text, _TOKEN_UNITS, "a number of tokens such as >50k, <2000 or 1m")


def _bound(text: str, units: Mapping[str, float], wanted: str) -> Threshold:
    """With no sign, it means "at least"."""
    match = _BOUND.fullmatch(text.strip().lower())
    if not match or match[3] not in units:
        raise InvalidArgument(f"{text!r} is not {wanted}.")
    return Threshold(_COMPARISONS[match[1] or ">="], float(match[2]) * units[match[3]])


class LineFilter(NamedTuple):
    has: str | None = None
    """A kind of finding, "finding" for any, or "none"."""
    tool: str | None = None
    time: Threshold | None = None
    tokens: Threshold | None = None

    def admits(self, line: ListedThread) -> bool:
        kinds = {"finding" if line.findings else "none", *(each.kind for each in line.findings)}
        return (
            self.has in (None, *kinds)
            and self.tool in (None, *line.tools)
            and (self.time is None or self.time.admits(line.seconds))
            and (self.tokens is None or self.tokens.admits(line.tokens))
        )


def _gravity(line: ListedThread) -> tuple[bool, int]:
    if not line.findings:
        return True, len(KINDS)
    return not line.findings[0].evidence.get("fatal"), KINDS.index(line.findings[0].kind)


ORDERS: Mapping[str, Callable[[ListedThread], Any] | None] = {
    "age": None,
    "finding": _gravity,
    "time": lambda line: -(line.seconds or 0),
    "tokens": lambda line: -(line.tokens or 0),
}
"""The key of each order. The list comes by age, which also settles ties."""


def thread_lines(log: Log, infos: Iterable[ThreadInfo]) -> Generator[ListedThread, None, None]:
    """A line for each of the threads, in their order. Close it if it is left unfinished."""
    assessor, rest, events = Assessor(log), iter(infos), 0
    try:
        while page := list(islice(rest, _PAGE_THREADS)):
            was_cached = events > _UNCACHED_EVENTS_MAX
            events += sum(position_of(info.checkpoint_id) for info in page)
            if events > _UNCACHED_EVENTS_MAX and not was_cached:
                assessor = Assessor(log, cached=True)
            assessments = assessor.assess_named(info.thread for info in page)
            for info in page:
                if (each := assessments.get(info.thread)) is None:
                    yield ListedThread(info, None, None, [], [])
                else:
                    findings = assessor.findings(each)
                    yield ListedThread(info, each.seconds, bill_of(log, info), each.tools, findings)
    finally:
        assessor.close()
