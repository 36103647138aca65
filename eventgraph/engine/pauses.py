"""The writes that a task makes as it pauses, with `ctx.interrupt(question, update=...)`.

They are stored once, in the `Asked` event, and applied in one of two ways:

- with the task's result, as the first of its writes; or
- ahead of a caller's update to the same channel, whose author has seen them (see `updates`).

Until then the channels stay as the step found them, so the node goes the same way when it runs
again, and parallel tasks do not see each other. A reader is shown them all the same, through
`Frame.shown`. A reader has no graph, so this module works out beforehand what each write comes to
in the thread's own graph, and what a custom reducer makes of it.
"""

from collections.abc import Iterator

from eventgraph.core.channels import needs_change
from eventgraph.core.events import TOP, Address, PauseWrite, Write
from eventgraph.core.state import Thread
from eventgraph.engine.steps import subgraph_outputs
from eventgraph.engine.values import StateReader, private_copy
from eventgraph.graph.program import Program, Subgraph


def pause_writes(
    program: Program, thread: Thread, address: Address, slot: str, writes: list[Write]
) -> list[PauseWrite]:
    """`writes` as the question in `slot` stores them. Raises if a type or a reducer refuses one."""
    node, _, scope = address
    hosts = list(_hosts(program, thread, scope))
    others = _others(thread, address, slot)
    channels = private_copy(StateReader(program), thread.top.channels, others, node)
    stored = []
    for write in writes:
        outer, outcome = [write], None
        for graph, host, subgraph in reversed(hosts):
            outer = subgraph_outputs(graph, host, subgraph, outer)
        for each in outer:  # There is none if a subgraph keeps the channel to itself.
            channels = private_copy(StateReader(program), channels, outer, node)
            if needs_change(each, program.channels[each.channel].spec.reducer):
                outcome = Write(each.channel, channels.cells[each.channel].value, replace=True)
        stored.append(PauseWrite(write, outer[0] if hosts and outer else None, outcome))
    return stored


def _others(thread: Thread, address: Address, slot: str) -> list[Write]:
    """What is shown already, less the writes of the questions that this one replaces."""
    node, send, scope = address
    task = thread.frames[scope].task(node, send)
    assert task is not None
    old = task.questions.get(slot)
    replaced = {q.position for q in task.questions.values() if old and q.position >= old.position}
    return [each.write for each in thread.top.shown if each.asked not in replaced]


def _hosts(program: Program, thread: Thread, scope: int) -> Iterator[tuple[Program, str, Subgraph]]:
    """The nodes that `scope` lies within, from the outermost, each with its graph and its body."""
    outside = {task.inner: address for address, task in thread.tasks()} if scope != TOP else {}
    nodes = []
    while scope != TOP:
        node, _, scope = outside[scope]
        nodes.append(node)
    for node in reversed(nodes):
        body = program.nodes[node].body
        assert isinstance(body, Subgraph)
        yield program, node, body
        program = body.program
