"""A thread's events, each seen before it is folded."""

from collections.abc import Iterator

from eventgraph.core.errors import UnknownCheckpoint
from eventgraph.core.events import Event
from eventgraph.core.state import Thread
from eventgraph.log.log import Log
from eventgraph.log.replay import replay, walk
from eventgraph.log.timeline import entries


def upcoming(log: Log, name: str, step: int) -> tuple[Thread, Iterator[tuple[str, Event]]]:
    """The thread just before `step`, and the events from there, each with its author's name.

    The thread is one object. It takes in each event when the next is asked for.
    """
    lineage, topologies = log._threads.lineage(name), log._threads.topologies
    try:
        start = replay(lineage, topologies, step - 1).thread.position if step else 1
    except UnknownCheckpoint:  # It names the step before the one that was asked for.
        message = f"Thread {name!r} has no step {step}. It has steps 0 to {log.state(name).step}."
        raise UnknownCheckpoint(message, thread=name, at=step) from None
    folding = walk(lineage, topologies, start - 1)
    thread, _ = next(folding)

    def events() -> Iterator[tuple[str, Event]]:
        for entry in entries(lineage, start):
            yield lineage.holder(entry.position).name, entry.event
            if next(folding, None) is None:  # The thread is running, and the scan saw further.
                return

    return thread, events()
