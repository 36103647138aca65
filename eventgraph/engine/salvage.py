"""What a graph keeps of an abandoned step."""

from collections.abc import Iterator

from eventgraph.core.codec.outside import plain
from eventgraph.core.events import Event
from eventgraph.core.state import Frame
from eventgraph.engine.reading import Reader
from eventgraph.engine.routing import update_events
from eventgraph.engine.writing import caller_writes, written_value
from eventgraph.graph.abandoned import AbandonedTask
from eventgraph.graph.program import Program


def salvage(program: Program, frame: Frame) -> list[Event]:
    """The update that the graph's `on_abandon` asks for."""
    if program.on_abandon is None:
        return []
    reader = Reader(program)
    values = program.on_abandon(reader.state(frame.channels), list(_tasks(program, frame)))
    writes = caller_writes(program, values, ignore_unknown=False)
    return update_events(reader, frame.channels, writes) if writes else []


def _tasks(program: Program, frame: Frame) -> Iterator[AbandonedTask]:
    sends = frame.sends()
    for (node, send), task in frame.in_order():
        effects = task.effects.values()
        sent = None if send is None else sends[send].input
        yield AbandonedTask(
            node,
            None if sent is None else {w.channel: written_value(program, w) for w in sent},
            [(w.channel, written_value(program, w)) for w in task.writes] if task.result else None,
            {e.key: plain(e.completed.result) for e in effects if e.completed},
            [effect.key for effect in effects if effect.in_flight],
        )
