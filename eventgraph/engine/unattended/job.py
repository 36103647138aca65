"""A worker's turn on one thread."""

from enum import Enum, auto

from eventgraph.core.due import is_due
from eventgraph.core.errors import InvalidValue, ThreadBusy, UnknownThread
from eventgraph.core.events import Extension, Fault, Released
from eventgraph.core.redacted import REDACTED, REDACTION_NAMESPACE
from eventgraph.core.snapshots import dump
from eventgraph.core.status import Status
from eventgraph.engine.control import RunControl
from eventgraph.engine.drivers.sync import Engine
from eventgraph.engine.options import RunOptions
from eventgraph.log.clock import now_us
from eventgraph.log.journal import Journal
from eventgraph.log.lineage import Lineage
from eventgraph.log.listing import refold
from eventgraph.log.store import Listing
from eventgraph.log.timeline import entries

CRASHES_IN_COMPANY = 2
"""After so many in a row a thread runs alone, so that the next crash is nobody else's."""


class Untaken(Enum):
    GONE = auto()
    """Another caller got there first."""
    SUSPECT = auto()
    """It has to run alone."""


class Job:
    """After `perform`, it has an `end` or an `error`."""

    def __init__(self, engine: Engine, listing: Listing, *, alone: bool) -> None:
        self.listing, self.thread = listing, listing.name
        self.control = RunControl()
        self.end: Released | Untaken | None = None
        self.error: BaseException | None = None
        self._engine, self._alone = engine, alone
        self._journal: Journal | None = None

    @property
    def needs_solitude(self) -> bool:
        """It does until it gets somewhere."""
        return self._alone and (self._journal is None or self._journal.thread.crashes > 0)

    def perform(self, options: RunOptions, max_crashes: int) -> None:
        try:
            self.end = self._continue(options, max_crashes)
        except (ThreadBusy, UnknownThread):
            self.end = Untaken.GONE
        except BaseException as error:
            self.error = error

    def _continue(self, given: RunOptions, max_crashes: int) -> Released | Untaken:
        engine, threads = self._engine, self._engine._threads
        lineage = threads.lineage(self.thread)
        if lineage.row.copied or lineage.row.reached > self.listing.summary.position:
            return Untaken.GONE
        self._journal = journal = threads.reopen(lineage)
        # Its name may have gone to another graph's thread since it was listed.
        is_ours = journal.thread.top.topology.name == engine.graph.name
        if not (is_ours and is_due(journal.thread, now_us())):
            refold(threads, self.thread)  # A summary that is wrong would offer it for ever.
            return Untaken.GONE
        engine._calls.check_is_ours(journal, given.get("renames"))
        _check_not_redacted(lineage, journal)
        crashes = journal.thread.crashes + 1 if journal.status is Status.CRASHED else 0
        if crashes >= max_crashes:
            return _give_up(journal, crashes)
        if crashes >= CRASHES_IN_COMPANY and not self._alone:
            return Untaken.SUSPECT
        options = engine._options(given | {"control": self.control, "park": True})
        start = engine._calls.take(journal, options)
        try:
            engine._finish(start)
        except BaseException:
            if journal.broken or journal.thread.owner:  # Otherwise the log has how it ended.
                raise
        assert journal.thread.released is not None
        return journal.thread.released


def _check_not_redacted(lineage: Lineage, journal: Journal) -> None:
    """Whether to go on with "[REDACTED]" in place of a value is for a person to decide."""
    for entry in entries(lineage, journal.thread.position - 1):
        event = entry.event
        is_last = isinstance(event, Extension) and event.namespace == REDACTION_NAMESPACE
        if is_last and REDACTED.encode() in dump(journal.thread):
            raise InvalidValue(
                f"Thread {journal.name!r} was redacted, and its nodes would be given {REDACTED} as "
                "a value. Update its state, or continue it with `resume` or `recover`.",
                thread=journal.name,
            )


def _give_up(journal: Journal, crashes: int) -> Released:
    unfinished = (node for (node, _), task in journal.thread.top.in_order() if not task.result)
    message = (
        f"Gave up after {crashes} crashes in a row with no progress. It probably kills its "
        "process, as running out of memory does."
    )
    journal.record(end := Released(Status.FAILED, next(unfinished, None), Fault("Crash", message)))
    journal.flush()
    return end
