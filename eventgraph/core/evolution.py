"""Moving a thread onto an edited graph.

`obstacles` says what would be lost or stranded, such as a pending node that is gone, and is asked
before anything is stored. `adopt` is the move itself, which the fold makes at `GraphAdopted`.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from eventgraph.core.channels import Cell, Channels
from eventgraph.core.codec.shapes import dict_pairs
from eventgraph.core.codec.wire import Wire
from eventgraph.core.events import TOP, Ending, Write
from eventgraph.core.state import Frame, Task, Thread
from eventgraph.core.status import Status
from eventgraph.core.topology import CUSTOM, Topology

Renames = Mapping[str, str]


def obstacles(thread: Thread, new: Topology, renames: Renames, *, finished: bool) -> list[str]:
    """Why the thread cannot go on under `new`. A finished one has no pending work to protect."""
    return list(dict.fromkeys(_obstacles(thread, TOP, new, renames, finished, "")))


def _obstacles(
    thread: Thread, scope: int, new: Topology, renames: Renames, finished: bool, inside: str
) -> Iterator[str]:
    frame = thread.frames[scope]
    node_name, channel_name = _namers(frame, new, renames)
    mendable = _troubled_channels(frame)
    for name in _written_channels(frame):
        old, spec = frame.topology.channels.get(name), new.channels.get(channel_name[name])
        if spec is None:
            if old and not finished:
                yield f"the written channel {name!r}{inside} is gone"
        elif old is None or finished or name in mendable:
            cell = frame.channels.cells[name]
            if cell.version and not _suits(spec.reducer, cell.value):
                yield f"the value of {name!r}{inside} does not suit the reducer {spec.reducer!r}"
        elif not _same_reducer(old.reducer, spec.reducer, renames):
            yield f"the reducer of {name!r}{inside} was {old.reducer!r} and is {spec.reducer!r}"
    if finished:
        return
    for name in _pending_nodes(frame):
        if node_name[name] not in new.nodes:
            yield f"the pending node {name!r}{inside} is gone"
    for name in frame.signals:
        barrier = new.nodes.get(node_name[name])
        if barrier and frame.signals[name] and not (barrier.wait_for or barrier.defer):
            yield f"the half-signalled node {name!r}{inside} is no longer a barrier"
    for (name, _), task in frame.in_order():
        if task.result is None and (node := new.nodes.get(node_name[name])):
            if task.inner is not None and node.subgraph:
                where = f" in {name!r}{inside}"
                yield from _obstacles(thread, task.inner, node.subgraph, renames, False, where)
            elif task.inner is not None:
                yield f"the node {name!r}{inside} is no longer a subgraph"
            elif node.subgraph and (task.questions or task.effects):
                yield f"the node {name!r}{inside} has become a subgraph"


def _same_reducer(old: str, new: str, renames: Renames) -> bool:
    if not (old.startswith(CUSTOM) and new.startswith(CUSTOM)):
        return new == old
    old, new = old.removeprefix(CUSTOM), new.removeprefix(CUSTOM)
    if new in (old, renames.get(old)):
        return True
    # A reducer with no name is called like `<lambda py311 3f2a9c01>`, after its bytecode. That says
    # nothing under another Python, and format 1 has only the first word.
    was, now = old.strip("<>").split(), new.strip("<>").split()
    return was[:1] == now[:1] and was[1:2] != now[1:2]


def _troubled_channels(frame: Frame) -> set[str]:
    """The channels on which the step in flight may have failed, which a new reducer may mend."""
    tasks = [task for _, task in frame.in_order()]
    writers = Counter(
        name for task in tasks if task.result for name in {write.channel for write in task.writes}
    )
    specs = frame.topology.channels
    contested = (name for name, count in writers.items() if count > 1)
    refused = (name for task in tasks for name in task.refused if name in specs)
    return {
        *(name for name in contested if specs[name].reducer == "overwrite"),
        *(name for name in refused if specs[name].reducer.startswith(CUSTOM)),
    }


def _suits(reducer: str, value: Wire) -> bool:
    if reducer == "append":
        return type(value) is list
    if reducer == "add":
        return type(value) in (int, float) or (type(value) is dict and dict_pairs(value) is None)
    return reducer != "merge" or dict_pairs(value) is not None


def _written_channels(frame: Frame) -> Iterator[str]:
    yield from (name for name, cell in frame.channels.cells.items() if cell.version)
    yield from (each.write.channel for each in frame.shown)
    for _, task in frame.in_order():
        yield from (write.channel for write in task.pause_writes)
        if task.result:
            yield from (write.channel for write in task.writes)
            yield from (write.channel for send in task.result.sends for write in send.input)


def _pending_nodes(frame: Frame) -> Iterator[str]:
    yield from frame.ready
    yield from frame.signals
    for _, task in frame.in_order():
        if task.result:
            yield from (send.node for send in task.result.sends)
            yield from (to for to in task.result.goto or () if to in frame.topology.nodes)


class _Names(dict[str, str]):
    """The new name of each old one.

    One `renames` serves nodes and channels at every depth, so an entry applies only where the old
    name has gone from the graph, and the new one is there and not `in_use` by the thread.
    """

    def __init__(self, new: Collection[str], in_use: Collection[str], renames: Renames) -> None:
        super().__init__()
        for before, after in renames.items():
            free = after not in in_use and after not in self.values()
            if before not in new and after in new and free:
                self[before] = after

    def __missing__(self, name: str) -> str:
        return name


def _namers(frame: Frame, new: Topology, renames: Renames) -> tuple[_Names, _Names]:
    return (
        _Names(new.nodes, set(_pending_nodes(frame)), renames),
        _Names(new.channels, set(_written_channels(frame)), renames),
    )


def adopt(thread: Thread, new: Topology, renames: Renames, scope: int = TOP) -> None:
    """Carry the thread's state over to `new`. No written value is lost or changed."""
    frame = thread.frames.get(scope)
    if frame is None:
        idle = Ending(Status.COMPLETED)
        thread.frames[scope] = Frame(new, Channels.initial(new.channels), ending=idle)
        return
    nodes, channels = _namers(frame, new, renames)
    for (name, _), task in frame.in_order():
        if task.inner is not None and task.result is None:
            inner = new.nodes[nodes[name]].subgraph
            assert inner is not None
            adopt(thread, inner, renames, task.inner)
        _rename_task(task, nodes, channels)
    frame.channels = Channels(_carried_cells(frame, new, channels), frame.channels.counter)
    frame.topology, frame.index = new, None
    frame.tasks = {nodes[name]: task for name, task in frame.tasks.items()}
    frame.ready = [nodes[name] for name in frame.ready]
    frame.passed = [nodes[name] for name in frame.passed]
    frame.signals = {
        nodes[barrier]: [nodes[source] for source in sources]
        for barrier, sources in frame.signals.items()
    }
    frame.pause_after = frame.pause_after and nodes[frame.pause_after]
    frame.pause = frame.pause and replace(frame.pause, node=nodes[frame.pause.node])
    frame.exports = _renamed(frame.exports, channels)
    if scope == TOP:
        thread.input = _renamed(thread.input, channels)
        for run, queued in thread.queue.items():
            thread.queue[run] = replace(queued, writes=_renamed(queued.writes, channels))
        _rename_shown(thread, channels)


def _rename_shown(thread: Thread, channels: _Names) -> None:
    """Rename what the writes made at pauses come to in the thread's own graph."""

    def renamed(write: Write) -> Write:
        return replace(write, channel=channels[write.channel])

    thread.top.shown = [
        replace(each, write=renamed(each.write), outcome=each.outcome and renamed(each.outcome))
        for each in thread.top.shown
    ]
    for _, task in thread.tasks():
        for asked in task.questions.values():
            asked.writes = [replace(w, outer=w.outer and renamed(w.outer)) for w in asked.writes]


def _carried_cells(frame: Frame, new: Topology, channels: _Names) -> dict[str, Cell]:
    cells = Channels.initial(new.channels).cells
    for name, cell in frame.channels.cells.items():
        if cell.version:
            cells[channels[name]] = cell
        elif (spec := new.channels.get(name)) and name not in channels.values():
            old = frame.topology.channels[name]
            if (old.type, old.reducer) == (spec.type, spec.reducer):
                cells[name] = cell  # A new initial value is for new threads.
    return cells


def _rename_task(task: Task, nodes: _Names, channels: _Names) -> None:
    task.writes = _renamed(task.writes, channels)
    for asked in task.questions.values():
        asked.writes = [replace(w, write=_renamed([w.write], channels)[0]) for w in asked.writes]
    if result := task.result:
        task.result = replace(
            result,
            node=nodes[result.node],
            goto=result.goto and [nodes[target] for target in result.goto],
            sends=[
                replace(send, node=nodes[send.node], input=_renamed(send.input, channels))
                for send in result.sends
            ],
        )


def _renamed(writes: list[Write], channels: _Names) -> list[Write]:
    return [replace(write, channel=channels[write.channel]) for write in writes]
