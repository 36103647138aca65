"""Before a deploy: which threads a graph could not continue."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from eventgraph.core.errors import CorruptLog, GraphChanged, ThreadBusy, UnknownThread
from eventgraph.core.evolution import adopt, obstacles
from eventgraph.core.showing import bounded
from eventgraph.core.status import FINISHED, Status
from eventgraph.debug.exports import Source, opened
from eventgraph.engine.upgrades import MEND_STEP, MEND_VALUE, check_types, upgrades
from eventgraph.engine.values import StateReader
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import Program, compile_graph
from eventgraph.log.access import read_thread
from eventgraph.log.log import Log

_MEND_LOG = "`eventgraph verify` says what is damaged. Restore the thread from a backup."
_MEND_GRAPH = (
    "Pass renames={old: new} for what was renamed, let the run end under the earlier graph, or "
    "abandon it."
)
_MEND_REDUCER = "Restore the reducer, or set a value that suits it under the earlier graph."


@bounded
@dataclass(frozen=True)
class Stranded:
    """A thread that the graph could not continue or, if it has finished, give another turn."""

    thread: str
    status: Status
    reasons: list[str]
    remedy: str
    """What to do about it."""


def check(
    graph: Graph, log: Source, *, renames: Mapping[str, str] | None = None, name: str | None = None
) -> list[Stranded]:
    """The threads that `graph` would refuse, given `renames`. No node runs.

    It looks at the threads of the graph called `name`, which defaults to the name of `graph`.
    """
    program = compile_graph(graph)
    with opened(log) as source:
        return [
            Stranded(info.thread, status, *found)
            for status in sorted(Status, key=lambda status: status in FINISHED)
            for info in source.threads(status=status, graph=graph.name if name is None else name)
            if (found := _trouble(program, source, info.thread, renames or {}, status in FINISHED))
        ]


def _trouble(
    program: Program, log: Log, name: str, renames: Mapping[str, str], finished: bool
) -> tuple[list[str], str] | None:
    """The reasons and the remedy, from the checks that the thread's next call would make."""
    try:
        thread = read_thread(log, name).fold().thread
    except UnknownThread:
        return None  # It was deleted meanwhile.
    except ThreadBusy:  # It was redacted meanwhile.
        return _trouble(program, log, name, renames, finished)
    except CorruptLog as error:
        return [str(error)], _MEND_LOG
    if reasons := obstacles(thread, program.topology, renames, finished=finished):
        return reasons, _MEND_REDUCER if finished else _MEND_GRAPH
    before = {scope: frame.topology for scope, frame in thread.frames.items()}
    adopt(thread, program.topology, renames)
    found = upgrades(thread, program, before, renames)
    if reasons := [*found.misfits.values(), *found.in_flight]:
        return _clauses(reasons), MEND_STEP if found.in_flight else MEND_VALUE
    thread.top.channels = thread.top.channels.copy()
    for write in found.writes:
        thread.top.channels.write(write, "overwrite")
    try:
        check_types(StateReader(program), thread, values=True)
    except GraphChanged as error:
        return _clauses(error.differences), MEND_VALUE if finished else MEND_STEP
    return None


def _clauses(sentences: Iterable[str]) -> list[str]:
    return [sentence.removesuffix(".") for sentence in sentences]
