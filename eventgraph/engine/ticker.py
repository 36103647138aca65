"""A worker's clock: it fires the schedules of the worker's graphs as they come due.

It keeps only the time at which to look at each schedule next. Whether a tick is really due is
decided in the transaction that submits it, so any number of workers may try.
"""

import logging
from collections.abc import Mapping
from math import inf
from time import monotonic

from eventgraph.core.errors import EventgraphError
from eventgraph.engine.sync import BaseEngine
from eventgraph.log.access import schedules_of
from eventgraph.log.log import Log
from eventgraph.log.schedules import Schedule
from eventgraph.log.store import is_outage
from eventgraph.log.views import now_us, to_microseconds

_LOOK_S = 0.1
"""The least time between two looks for schedules that have changed."""
_FIRING_S = 0.25
"""After firing for so long, the worker gets a turn to start the threads."""

logger = logging.getLogger("eventgraph.worker")


class Ticker:
    """Fires schedules until `until_us`, which a worker that drains sets to when it began."""

    until_us = inf

    def __init__(self, log: Log, engines: Mapping[str, BaseEngine]) -> None:
        self._schedules = schedules_of(log)
        self._graphs = {name: engine._calls for name, engine in engines.items()}
        self._due_us: dict[str, int] = {}
        self._first_us = inf
        self._since, self._next_look = 0, 0.0

    @property
    def is_behind(self) -> bool:
        return self._first_us <= min(now_us(), self.until_us)

    def begin(self, *, drain: bool) -> None:
        self.until_us, self._next_look = now_us() if drain else inf, 0.0

    def fire(self) -> float:
        """Fire what is due. Gives the time by which to call it again. Raises an outage."""
        began, alarm = monotonic(), inf
        if began >= self._next_look:
            self._since, changed = self._schedules.changed(self._since)
            self._next_look = began + _LOOK_S
            if changed:
                self._due_us |= dict.fromkeys(changed, 0)
                self._first_us = 0
        else:
            alarm = self._next_look
        if self.is_behind:
            latest = min(now_us(), self.until_us)
            for due, name in sorted((due, name) for name, due in self._due_us.items()):
                if due > latest or monotonic() > began + _FIRING_S:
                    break
                self._visit(name, latest)
            self._first_us = min(self._due_us.values(), default=inf)
        if self._first_us > self.until_us:
            return alarm
        return min(alarm, monotonic() + (self._first_us - now_us()) / 1e6)

    def _visit(self, name: str, latest_us: float) -> None:
        try:
            schedule = self._schedules.find(name)
            if (due := self._next_us(schedule)) is not None and due <= latest_us:
                if fired := self._schedules.fire(name, self._graphs):
                    _report(fired)
                due = self._next_us(fired or self._schedules.find(name))
            elif schedule and schedule.copied and schedule.graph in self._graphs:
                logger.warning("Schedule %r is a copy, and fires only once it is resumed.", name)
        except EventgraphError as error:
            if is_outage(error):
                raise
            logger.error("Schedule %r is passed over: %s", name, error)
            due = None
        if due is None:
            del self._due_us[name]
        else:
            self._due_us[name] = due

    def _next_us(self, schedule: Schedule | None) -> int | None:
        if schedule and schedule.next_run and schedule.graph in self._graphs:
            return to_microseconds(schedule.next_run)
        return None


def _report(schedule: Schedule) -> None:
    if schedule.error:
        logger.error("Schedule %r could not start a run: %s", schedule.name, schedule.error)
