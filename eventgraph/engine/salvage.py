"""What a graph keeps of an abandoned step."""

from collections.abc import Iterator

from eventgraph.core.codec.outside import plain
from eventgraph.core.events import Event, Write
from eventgraph.core.state import Frame, Thread
from eventgraph.engine.stepping import subgraphs
from eventgraph.engine.stepping.routing import update_events
from eventgraph.engine.values.reading import Reader
from eventgraph.engine.values.writing import caller_writes, written_value
from eventgraph.graph.abandoned import AbandonedTask
from eventgraph.graph.program import Program, Subgraph


def salvages(program: Program) -> bool:
    """Whether the graph, or one inside it, has an `on_abandon`."""
    inner = (plan.body for plan in program.nodes.values() if isinstance(plan.body, Subgraph))
    return program.on_abandon is not None or any(salvages(body.program) for body in inner)


def salvage(program: Program, thread: Thread) -> list[Event]:
    """The update that the graph and its subgraphs ask for."""
    writes = _kept(program, thread, thread.top)
    return update_events(Reader(program), thread.top.channels, writes) if writes else []


def _kept(program: Program, thread: Thread, frame: Frame) -> list[Write]:
    writes: list[Write] = []
    for (node, _), task in frame.in_order():
        body = program.nodes[node].body
        if task.inner is None or not (isinstance(body, Subgraph) and salvages(body.program)):
            continue
        if task.result is None:
            inner = thread.frames[task.inner]
            exports = inner.exports + _kept(body.program, thread, inner)
            writes += subgraphs.outputs(program, node, body, exports)
        elif program.on_abandon is None:  # Otherwise it is shown these, and decides.
            writes += task.writes
    if program.on_abandon:
        state = Reader(program).state(frame.channels)
        values = program.on_abandon(state, list(_tasks(program, frame)))
        writes += caller_writes(program, values, ignore_unknown=False)
    return writes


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
