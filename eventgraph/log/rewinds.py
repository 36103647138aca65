"""Going back within one thread: the events that bring back the state of an earlier checkpoint.

Nothing is removed from the log. A workspace's `rewind` adds the files to these events, and a server
uses them to roll a run back, or to regenerate a message.
"""

from collections.abc import Iterator

from eventgraph.core import events as ev
from eventgraph.core.codec.wire import identical
from eventgraph.core.state import NOTE, Thread
from eventgraph.log.reader import ThreadReader


def events_to_go_back(reader: ThreadReader, then: Thread, now: Thread) -> Iterator[ev.Event]:
    """One update, which gives today's channels their earlier values. A newer one starts afresh.

    The notes that tasks read as part of their state go back too, such as a hosted app's private
    keys. Any other stays, such as a standing approval.
    """
    earlier = then.replayed_notes
    for key, text in (dict.fromkeys(now.replayed_notes, "") | earlier).items():
        if text != now.notes.get(key):
            yield ev.Extension(NOTE, [key, text])
    values = {name: cell.value for name, cell in then.top.as_shown(then.top.channels).cells.items()}
    for entry in reader.outline().entries(then.position):
        if type(event := entry.event) is ev.GraphAdopted:
            values = {event.renames.get(name, name): value for name, value in values.items()}
    for name, spec in now.top.topology.channels.items():
        value = values.get(name, spec.initial)
        if not identical(value, now.top.channels.cells[name].value):
            yield ev.ChannelWritten(name, value, replace=True)
    yield ev.Updated()
