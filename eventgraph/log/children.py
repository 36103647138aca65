"""The threads that a thread has delegated to."""

from collections.abc import Iterator

from eventgraph.core.events import ChildAdvanced, ChildStarted
from eventgraph.core.state import Delegate
from eventgraph.log.lineage import Lineage
from eventgraph.log.store import ThreadRow
from eventgraph.log.timeline import entries


def delegates(lineage: Lineage) -> list[Delegate]:
    """What the thread has logged of each child, over its whole history."""
    found: list[Delegate] = []
    latest: dict[tuple[object, ...], Delegate] = {}
    for entry in entries(lineage, 0):
        if isinstance(event := entry.event, ChildStarted | ChildAdvanced):
            name = *event.address, event.slot
            if isinstance(event, ChildStarted):
                latest[name] = Delegate(entry.position, event, event.reached)
                found.append(latest[name])
            latest[name].reached = event.reached
    return found


def children(lineage: Lineage) -> Iterator[tuple[Delegate, ThreadRow]]:
    """Those that it owns and that are stored, with their rows. A fork's may be deleted ones."""
    for delegate in delegates(lineage):
        row = lineage.child(delegate.position)
        # A fork taken before a child's first commit has no share in that child.
        if row and (delegate.reached or row.caller == lineage.row.id):
            yield delegate, row
