"""A thread as its runs: each input that it was given, and what has become of it.

A run is named by the position of the event that brought its input, so a queued one has its id
before it begins, and keeps it.
"""

from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core import events as ev
from eventgraph.core.codec.untyped import plain
from eventgraph.core.showing import bounded
from eventgraph.core.state import Thread
from eventgraph.core.status import FINISHED, Status
from eventgraph.log.reader import ThreadReader
from eventgraph.log.store import Claims
from eventgraph.log.views import checkpoint_id, run_id


@bounded
class RunInfo(Struct, frozen=True):
    """One input of a thread, or one `submit_resume`."""

    id: str
    status: Status
    """A queued input is `submitted`, and one that was taken out of the queue `cancelled`."""
    created: datetime
    checkpoint_id: str | None = None
    """Where its turn ended, or has got to. None while it is queued."""
    steered: str | None = None
    """The run that it was handed to, whose status and checkpoint it shares."""
    updated: datetime | None = None
    """When it last stopped."""
    error: str | None = None
    """What it failed with, also once it is abandoned."""
    details: Any = None
    """What it was submitted with."""


def details_of(reader: ThreadReader, run: int) -> Any:
    """What the run at that position was submitted with."""
    event = next(reader.outline().entries(run - 1)).event if run else None
    if isinstance(event, ev.Submitted | ev.Enqueued | ev.Resumed):
        return plain(event.details)
    return None


def runs_of(reader: ThreadReader, claims: Claims) -> list[RunInfo]:
    """Oldest first."""
    thread, runs = Thread(), dict[str, RunInfo]()

    def note(run: int, status: Status, position: int = 0, **more: Any) -> None:
        if known := runs.get(run_id(run)):
            at = checkpoint_id(reader.name, position) if position else None
            runs[known.id] = replace(known, status=status, checkpoint_id=at, **more)

    # An outline leaves large values out, which `details` never are.
    for entry in reader.outline().follow(thread):  # Each comes just before it is folded.
        event, is_direct = entry.event, not thread.next_run
        if (
            isinstance(event, ev.Submitted | ev.Enqueued)
            or (isinstance(event, ev.Resumed) and not thread.is_between_turns)
            or (isinstance(event, ev.TurnStarted) and event.scope == ev.TOP and is_direct)
        ):
            details = None if isinstance(event, ev.TurnStarted) else plain(event.details)
            new = RunInfo(run_id(entry.position), Status.SUBMITTED, entry.time, details=details)
            runs[new.id] = new
        match event:
            case ev.Dequeued(steers=True):
                note(event.run, Status.RUNNING, steered=run_id(thread.run))
            case ev.Dequeued() if not thread.is_between_turns:  # One call runs both.
                note(thread.run, Status.COMPLETED, thread.position)
            case ev.CancelRequested() if event.run in thread.queue:
                note(event.run, Status.CANCELLED)
            case ev.Forked():
                for run in thread.queue:
                    del runs[run_id(run)]
            case ev.Resumed() if thread.status is Status.RUNNING:
                note(thread.run, Status.CRASHED, thread.position)
            case ev.Released() | ev.Abandoned():
                status, more = Status.ABANDONED, dict[str, Any](updated=entry.time)
                if isinstance(event, ev.Released):
                    status, more["error"] = event.status, event.error and str(event.error)
                position = 0 if thread.is_between_turns else entry.position
                note(thread.current_run, status, position, **more)
    if thread.cut or not (thread.is_between_turns or thread.status in FINISHED):
        is_dead = thread.owner and not claims.is_alive(thread.owner)
        has_crashed = is_dead and reader.length() == thread.position
        note(thread.run, Status.CRASHED if has_crashed else thread.status, thread.position)
    hosts = ((each, runs[each.steered or each.id]) for each in runs.values())
    return [replace(run, status=its.status, checkpoint_id=its.checkpoint_id) for run, its in hosts]
