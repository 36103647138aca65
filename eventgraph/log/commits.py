"""Group commit: whoever waits first writes everything that is queued, in one transaction."""

import sys
import threading
from collections import deque

from eventgraph.core.errors import StorageError
from eventgraph.log.store import Append, Store

WRITE_EVENT = "eventgraph.write"
"""The audit event before a change to a log that outlives the process, for a replay to refuse."""


class Ticket:
    """A queued append. Once `done`, it has a `thread` id, an `error`, or has lost a race."""

    __slots__ = ("append", "done", "error", "thread")

    def __init__(self, append: Append) -> None:
        self.append = append
        self.done = False
        self.thread: int | None = None
        self.error: StorageError | None = None


class CommitQueue:
    is_audited = False

    def __init__(self, store: Store) -> None:
        self._store = store
        self._queued: deque[Ticket] = deque()
        self._writing = threading.Lock()

    def audit(self) -> None:
        if self.is_audited:
            sys.audit(WRITE_EVENT)

    def submit(self, append: Append) -> Ticket:
        self.audit()
        self._queued.append(ticket := Ticket(append))
        return ticket

    def wait(self, ticket: Ticket) -> None:
        """Block until the ticket, and every one before it, is done."""
        with self._writing:
            if not ticket.done:
                self._write(list(self._queued.copy()))

    def _write(self, batch: list[Ticket]) -> None:
        # Tickets leave the queue last. If Ctrl-C lands here the next waiter repeats the write,
        # which the store accepts.
        try:
            outcomes = self._store.append([ticket.append for ticket in batch])
        except StorageError as error:
            outcomes = [error] * len(batch)
        for ticket, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, StorageError):
                ticket.error, ticket.done = outcome, True
            else:
                ticket.thread, ticket.done = outcome, True
        for _ in batch:
            self._queued.popleft()
