"""A thread's line in the thread list: made with a commit, and read back without a fold."""

import msgspec

from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire, to_json
from eventgraph.core.state import Thread, Waiting, due_us
from eventgraph.core.status import FINISHED, Status
from eventgraph.log.store import Listing, Summary
from eventgraph.log.views import (
    Interrupt,
    ThreadInfo,
    checkpoint_id,
    end_of_wait,
    to_deadline,
    to_time,
)


class _Open(msgspec.Struct, array_like=True):
    """An `Interrupt`, as it is stored."""

    id: str
    path: list[str]
    kind: str
    value: Wire = None
    refusal: str | None = None
    deadline_us: int | None = None


class _Waits(msgspec.Struct):
    """What `Summary.interrupts` holds."""

    open: list[_Open] = []
    deadline_us: int | None = None
    asks: bool | msgspec.UnsetType = msgspec.UNSET
    """It runs, and had a question open. They come and go too fast to be listed here."""


_NO_WAITS = _Waits()


def summarise(thread: Thread, time_us: int) -> Summary:
    waiting = thread.waiting() if thread.status is Status.INTERRUPTED else ()
    waits = _Waits(list(map(_stored, waiting)), thread.deadline_us)
    if thread.status is Status.RUNNING and thread.asks:
        waits.asks = True
    return Summary(
        thread.position,
        time_us,
        thread.status.value,
        thread.top.topology.name,
        thread.owner,
        None if waits == _NO_WAITS else to_json(waits),
        due_us(thread),
    )


def asks_while_running(summary: Summary) -> bool:
    stored = summary.interrupts if summary.status == Status.RUNNING else None
    return stored is not None and msgspec.json.decode(stored, type=_Waits).asks is True


def describe(listing: Listing, summary: Summary, status: Status) -> ThreadInfo:
    """Raises `msgspec.DecodeError` if the summary is damaged."""
    stored = summary.interrupts
    waits = msgspec.json.decode(stored, type=_Waits) if stored else _NO_WAITS
    return ThreadInfo(
        thread=listing.name,
        status=status,
        graph=summary.graph,
        step=listing.step,
        checkpoint_id=checkpoint_id(listing.name, listing.last),
        created=to_time(listing.created_us),
        updated=to_time(listing.summary.time_us),
        interrupts=[_shown(listing.name, row) for row in waits.open],
        forked_from=listing.parent and checkpoint_id(listing.parent, listing.base),
        delegated_by=listing.caller,
        deadline=end_of_wait(status, waits.deadline_us),
        copied=None if status in FINISHED else listing.copied,
    )


def _stored(waiting: Waiting) -> _Open:
    asked = waiting.question
    details = (asked.value, asked.refusal, asked.deadline_us) if asked else ()
    return _Open(waiting.id, list(waiting.path), waiting.kind, *details)


def _shown(thread: str, row: _Open) -> Interrupt:
    value, deadline = plain(row.value), to_deadline(row.deadline_us)
    return Interrupt(row.id, row.path[0], value, row.path, row.kind, row.refusal, deadline, thread)
