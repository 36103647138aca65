"""The step rules: what may run now, and what a finished step makes ready.

They are pure functions of a folded frame. The engine asks `gate` whether a step may begin, runs the
ready nodes, asks `send_gate`, runs their Sends, and commits what `route_step` gives. A node is then
ready if an edge, a condition or a `goto` leads to it; a barrier also needs all of its signals.
A deferred node is held, among the signals, for as long as any other node is ready.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, NamedTuple, TypedDict

from eventgraph.core.codec.wire import Wire, equivalent
from eventgraph.core.errors import InvalidGraph
from eventgraph.core.events import Ending, Rerouting, Stall, TaskCompleted
from eventgraph.core.state import Frame, Task
from eventgraph.core.status import Status
from eventgraph.core.topology import END, START, Topology

STEPS_PER_CALL = 1000

Condition = Callable[[str], list[str]]
"""Gives the targets that a source's condition chooses."""

Reroute = Callable[[Topology, Condition], Rerouting | None]
"""Routes the last step or input again. None means that what it chose stands."""


class Breakpoint(NamedTuple):
    when: Literal["before", "after"]
    node: str


def steps_allowed(frame: Frame, per_turn: int | None) -> int:
    """For a call that sets no limit. Only a pause at a graph's own limit renews that limit."""
    if per_turn is None:
        return STEPS_PER_CALL
    return per_turn - (frame.step - frame.turn_step) % per_turn


def gate(frame: Frame, *, steps_left: int, safe_point: bool) -> Breakpoint | Status | None:
    """Why the next step may not begin: a new breakpoint, or a status to return."""
    if frame.pause:
        return Status.INTERRUPTED
    if frame.pause_after:
        return Breakpoint("after", frame.pause_after)
    if frame.ending:
        return frame.ending.status
    if safe_point and not frame.tasks:
        return Status.SAFE_POINT
    if steps_left <= 0:
        return Status.STEP_LIMIT
    for node in frame.ready:
        if frame.topology.nodes[node].interrupt_before and node not in frame.passed:
            return Breakpoint("before", node)
    return None


def send_gate(frame: Frame) -> Breakpoint | None:
    """The breakpoint that holds the step's Sends back. Each node has one, however many it gets."""
    if frame.send_tasks:
        return None
    for node in dict.fromkeys(send.node for send in frame.sends()):
        pauses_due = 2 if node in frame.ready else 1
        if frame.topology.nodes[node].interrupt_before and frame.passed.count(node) < pauses_due:
            return Breakpoint("before", node)
    return None


def contested_writes(
    tasks: Sequence[Task], is_guarded: Callable[[str], bool]
) -> tuple[str, list[int]] | None:
    """The first guarded channel that parallel tasks leave different, and which of them wrote it."""
    left: dict[str, dict[int, Wire]] = {}
    for index, task in enumerate(tasks):
        for write in task.writes:
            if is_guarded(write.channel):
                left.setdefault(write.channel, {})[index] = write.value
    for channel, values in left.items():
        first, *others = values.values()
        if not all(equivalent(first, other) for other in others):
            return channel, list(values)
    return None


class Routing(TypedDict):
    """The fields of a `Routed` event that say what comes next."""

    routes: dict[str, list[str]]
    next: list[str]
    signals: dict[str, list[str]]
    reached_end: bool
    ending: Ending | None


def route_input(topology: Topology, condition: Condition) -> Routing:
    """A run's first step, which keeps the order of the start edges."""
    return _route(topology, [TaskCompleted(START)], condition, {}, False, list)


def route_step(frame: Frame, results: Sequence[TaskCompleted], condition: Condition) -> Routing:
    """What follows a step whose tasks gave `results`, in task order."""
    return _route(frame.topology, results, condition, frame.signals, frame.reached_end, sorted)


def _route(
    topology: Topology,
    results: Sequence[TaskCompleted],
    condition: Condition,
    held: dict[str, list[str]],
    reached_end: bool,
    order: Callable[[Iterable[str]], list[str]],
) -> Routing:
    ready: dict[str, None] = {}
    routes: dict[str, list[str]] = {}
    signals: dict[str, set[str]] = {}
    followed: set[str] = set()
    outside: list[str] = []
    ending = None
    for result in results:
        source = result.node
        if ending is None and (result.ending or source not in followed):
            ending = result.ending or _exit(topology, source)
        if result.goto is not None:
            for target in result.goto:
                if target in topology.nodes or target == END:
                    ready[target] = None
                elif target not in outside:
                    outside.append(target)
        elif source not in followed:
            followed.add(source)
            targets = topology.edges.get(source, [])
            if source in topology.conditions:
                routes[source] = condition(source)
                targets = targets + routes[source]
            for target in targets:
                if target != END and topology.nodes[target].wait_for:
                    check_signal(topology, source, target)
                    signals.setdefault(target, set()).add(source)
                else:
                    ready[target] = None
    if END in ready:
        del ready[END]
        reached_end = True
    waiting = _open_barriers(topology, held, signals, ready) if held or signals else {}
    if ending is None and len(ready) > 1:
        for node in _held_back(topology, ready):
            del ready[node]
            waiting[node] = sorted(topology.nodes[node].wait_for)  # It opens again at each step.
    if ending is None and outside:
        ending = Ending(Status.COMPLETED, goto=outside)
    if ending is None and not ready:
        ending = _natural_end(topology, {} if reached_end else waiting)
    return {
        "routes": routes,
        "next": [] if ending else order(ready),
        "signals": waiting,
        "reached_end": reached_end,
        "ending": ending,
    }


def _open_barriers(
    topology: Topology,
    held: dict[str, list[str]],
    signals: dict[str, set[str]],
    ready: dict[str, None],
) -> dict[str, list[str]]:
    """Add to `ready` the barriers that have all their signals. Returns the others' signals."""
    waiting = {}
    for barrier in sorted(held.keys() | signals.keys()):
        sources = {*held.get(barrier, ()), *signals.get(barrier, ())}
        if sources.issuperset(topology.nodes[barrier].wait_for):
            ready[barrier] = None
        else:
            waiting[barrier] = sorted(sources)
    return waiting


def _held_back(topology: Topology, ready: Collection[str]) -> list[str]:
    """The deferred nodes that must wait: for any other node, or for a deferred one before them."""
    deferred = [node for node in ready if topology.nodes[node].defer]
    if len(deferred) < len(ready):
        return deferred
    after = {node: _nodes_after(topology, node) for node in deferred}
    return [b for b in after if any(b in after[a] and a not in after[b] for a in after)]


def _nodes_after(topology: Topology, node: str) -> set[str]:
    """Those to which its declared edges and routes can lead."""
    found, pending = set[str](), [node]
    while pending:
        source = pending.pop()
        routes = topology.conditions.get(source, {}).values()
        new = set(topology.edges.get(source, ())).union(*routes) - found
        found |= new
        pending += new
    return found


def check_signal(topology: Topology, source: str, barrier: str) -> None:
    """Refuse an edge into a barrier from a node that it does not wait for."""
    wait_for = topology.nodes[barrier].wait_for
    if wait_for and source not in wait_for:
        raise InvalidGraph(
            f"Node {barrier!r} waits for {list(wait_for)}, but {source!r} leads to it too. "
            f"If {source!r} runs before it, add it to its wait_for. To loop back to it, use "
            "Command(goto=...).",
            node=barrier,
        )


def _exit(topology: Topology, node: str) -> Ending | None:
    code = None if node == START else topology.nodes[node].failure_exit
    return None if code is None else Ending(Status.FAILURE_EXIT, node, code)


def _natural_end(topology: Topology, waiting: dict[str, list[str]]) -> Ending:
    stalls = []
    for barrier, received in waiting.items():
        wait_for = sorted(topology.nodes[barrier].wait_for)
        stalls.append(Stall(barrier, wait_for, received, sorted(set(wait_for) - set(received))))
    return Ending(Status.BARRIER_STALLED, stalls=stalls) if stalls else Ending(Status.COMPLETED)
