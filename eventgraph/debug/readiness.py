"""Before a deploy: which unfinished threads a graph could not continue."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from eventgraph.core.errors import CorruptLog, GraphChanged
from eventgraph.core.events import TOP
from eventgraph.core.evolution import adopt, obstacles
from eventgraph.core.state import Thread
from eventgraph.core.status import FINISHED, Status
from eventgraph.debug.exports import Source, opened
from eventgraph.engine.values import StateReader
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import Program, Subgraph, compile_graph
from eventgraph.log.access import read_thread
from eventgraph.log.log import Log


@dataclass(frozen=True)
class Stranded:
    """An unfinished thread that the graph could not continue."""

    thread: str
    status: Status
    reasons: list[str]


def check(
    graph: Graph, log: Source, *, renames: Mapping[str, str] | None = None, name: str | None = None
) -> list[Stranded]:
    """The unfinished threads that `graph` would refuse, given `renames`. No node runs.

    It looks at the threads of the graph called `name`, which defaults to the name of `graph`.
    """
    program = compile_graph(graph)
    with opened(log) as source:
        return [
            Stranded(info.thread, info.status, reasons)
            for status in Status
            if status not in FINISHED
            for info in source.threads(status=status, graph=graph.name if name is None else name)
            if (reasons := _reasons(program, source, info.thread, renames or {}))
        ]


def _reasons(program: Program, log: Log, name: str, renames: Mapping[str, str]) -> list[str]:
    try:
        thread = read_thread(log, name).fold().thread
    except CorruptLog as error:
        return [str(error)]
    if found := obstacles(thread, program.topology, renames, finished=False):
        return found
    adopt(thread, program.topology, renames)
    return list(_misfits(thread, TOP, program))


def _misfits(thread: Thread, scope: int, program: Program) -> Iterator[str]:
    """The stored values that break the types that are now declared."""
    frame, reader = thread.frames[scope], StateReader(program)
    for name in program.channels:
        try:
            reader.view(name, frame.channels.cells[name])
        except GraphChanged as error:
            yield from (difference.removesuffix(".") for difference in error.differences)
    for (node, _), task in frame.in_order():
        body = program.nodes[node].body
        if task.inner is not None and task.result is None and isinstance(body, Subgraph):
            yield from _misfits(thread, task.inner, body.program)
