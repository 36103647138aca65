"""A thread's tokens and their cost, over all its runs and with those of its subagents.

The thread's summary has its tokens by model, which is nearly always enough. Its events are read
only where calls to one model had different rates: by their length, their date or their hour.
"""

from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from functools import reduce
from operator import add
from typing import NamedTuple

from eventgraph.core.events import Event, Spending, Usage
from eventgraph.core.large import REPLY_BYTES_MAX
from eventgraph.core.spending import spending_of
from eventgraph.core.status import Status
from eventgraph.log.access import read_thread
from eventgraph.log.log import Log
from eventgraph.log.reader import ThreadReader
from eventgraph.log.views import ThreadInfo


class Bill(NamedTuple):
    usage: Usage
    cost: Decimal | None
    """In US dollars. None unless every call's cost is known."""


def bill_of(log: Log, info: ThreadInfo) -> Bill | None:
    """None if the thread has called no model."""
    lines = info.spending
    if info.status in (Status.RUNNING, Status.CRASHED):  # Its summary dates from the run's start.
        lines = _outline(log, info).fold().thread.spending
    if not lines:
        return None
    from eventgraph.models import prices  # The model layer is slow to import.

    first = None if info.forked_from else info.created  # A fork inherits earlier calls.
    if all(prices.has_one_price(line, first, info.updated) for line in lines):
        cost = _cost((line, info.updated) for line in lines)
    else:
        entries = _outline(log, info).entries()
        cost = _cost((line, each.time) for each in entries for line in spending_of(each.event))
    return Bill(reduce(add, (line.usage for line in lines)), cost)


def _outline(log: Log, info: ThreadInfo) -> ThreadReader:
    return read_thread(log, info.thread).outline(REPLY_BYTES_MAX)


def event_cost(event: Event, time: datetime) -> Decimal | None:
    """The cost of the calls whose tokens the event counts."""
    return _cost((line, time) for line in spending_of(event))


def dollars(cost: Decimal | None) -> str:
    """Such as "$12.50" or "$0.0031", never rounded to zero. Empty if the cost is not known."""
    if cost is None:
        return ""
    if 0 < cost < Decimal("0.0001"):
        return "<$0.0001"
    return f"${cost:,.2f}" if cost >= 1 else f"${cost:.4f}"


def _cost(calls: Iterable[tuple[Spending, datetime]]) -> Decimal | None:
    from eventgraph.models import prices

    return prices.total(prices.cost_of(line, time) for line, time in calls)
