"""A thread's line in the thread list: made with a commit, and read back without a fold."""

import msgspec

from eventgraph.core.codec.outside import plain
from eventgraph.core.codec.wire import Wire, to_json
from eventgraph.core.state import Thread
from eventgraph.core.status import Status
from eventgraph.log.positions import checkpoint_id
from eventgraph.log.store import Listing, Summary
from eventgraph.log.views import Interrupt, ThreadInfo, to_time


def summarise(thread: Thread, time_us: int) -> Summary:
    waiting = thread.waiting() if thread.status is Status.INTERRUPTED else ()
    rows = [
        (w.id, w.question and w.question.value, w.path, w.kind, w.question and w.question.refusal)
        for w in waiting
    ]
    return Summary(
        thread.position,
        time_us,
        thread.status.value,
        thread.top.topology.name,
        thread.owner,
        to_json(rows) if rows else None,
    )


def describe(listing: Listing, summary: Summary, status: Status) -> ThreadInfo:
    """Raises `msgspec.DecodeError` if the summary is damaged."""
    row = tuple[str, Wire, list[str], str, str | None]
    rows = msgspec.json.decode(summary.interrupts, type=list[row]) if summary.interrupts else []
    return ThreadInfo(
        thread=listing.name,
        status=status,
        graph=summary.graph,
        step=listing.step,
        checkpoint_id=checkpoint_id(listing.name, listing.last),
        created=to_time(listing.created_us),
        updated=to_time(listing.summary.time_us),
        interrupts=[Interrupt(id, at[0], plain(v), at, kind, why) for id, v, at, kind, why in rows],
        forked_from=listing.parent and checkpoint_id(listing.parent, listing.base),
        delegated_by=listing.caller,
    )
