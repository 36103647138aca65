"""The threads that a thread has delegated to."""

from collections.abc import Iterator

from eventgraph.core.events import ChildAdvanced, ChildStarted
from eventgraph.log.lineage import Lineage
from eventgraph.log.store import ThreadRow
from eventgraph.log.timeline import entries


def delegations(lineage: Lineage) -> Iterator[tuple[int, ChildStarted, ThreadRow]]:
    """Each child, with the position and the event that started it."""
    starts: dict[int, ChildStarted] = {}
    latest: dict[tuple[object, ...], int] = {}
    heard_of: set[int] = set()
    for entry in entries(lineage, 0):
        if isinstance(event := entry.event, ChildStarted | ChildAdvanced):
            name = event.scope, event.node, event.send, event.slot
            if isinstance(event, ChildAdvanced):
                heard_of.add(latest[name])
            else:
                starts[entry.position], latest[name] = event, entry.position
    for position, start in starts.items():
        row = lineage.child(position)
        # A fork taken before a child's first commit has no share in that child.
        if row and (position in heard_of or row.caller == lineage.row.id):
            yield position, start, row
