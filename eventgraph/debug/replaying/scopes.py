"""A recorded frame, beside the part of today's graph that stands for it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from eventgraph.core.channels import Channels
from eventgraph.core.events import TaskKey, Write
from eventgraph.core.state import Frame, Task
from eventgraph.debug.replaying.matching import Differs
from eventgraph.debug.replaying.takes import Take
from eventgraph.engine.values.draft import private
from eventgraph.engine.values.reading import Reader
from eventgraph.graph.program import Function, Program, Subgraph


@dataclass
class Scope:
    """`frame` is the fold's own, so it moves on with the log."""

    frame: Frame
    origin: "Program | tuple[Scope, TaskKey]"
    """Today's graph or, for a subgraph, the task that hosts it."""
    takes: dict[TaskKey, Take] = field(default_factory=dict)

    @property
    def hosts(self) -> tuple[str, ...]:
        if isinstance(self.origin, Program):
            return ()
        outer, (host, _) = self.origin
        return (*outer.hosts, host)

    @cached_property
    def reader(self) -> Reader:
        if isinstance(self.origin, Program):
            return Reader(self.origin)
        outer, (host, _) = self.origin
        return Reader(outer.subgraph(host).program)

    def body(self, node: str) -> Function | Subgraph:
        if node not in self.reader.program.nodes:
            raise Differs("graph", f"the graph has no node {node!r}.")
        return self.reader.program.nodes[node].body

    def subgraph(self, node: str) -> Subgraph:
        if not isinstance(body := self.body(node), Subgraph):
            raise Differs("graph", f"the node {node!r} is no longer a subgraph.")
        return body

    def function(self, node: str) -> Function:
        if not isinstance(body := self.body(node), Function):
            raise Differs("graph", f"the node {node!r} has become a subgraph.")
        return body

    def widened(self, channels: Channels) -> Channels:
        """With the initial value of each channel that only today's graph has."""
        initial = Channels.initial(self.reader.program.topology.channels)
        return Channels(initial.cells | channels.cells, channels.counter)

    def received(self, channels: Channels, send: int | None) -> Channels:
        """What a task got, where its step began on `channels`. For a Send, reducers run."""
        channels = self.widened(channels)
        if send is None:
            return channels
        frame = self.frame
        channels = self.written(channels, (((n, None), frame.tasks[n]) for n in frame.ready))
        dispatch = frame.sends()[send]
        return private(self.reader, channels, self._declared(dispatch.input), dispatch.node)

    def written(self, channels: Channels, tasks: Iterable[tuple[TaskKey, Task]]) -> Channels:
        """`channels` after these tasks' recorded writes, by today's reducers."""
        for (node, _), task in tasks:
            channels = private(self.reader, channels, self._declared(task.writes), node)
        return channels

    def _declared(self, writes: list[Write]) -> list[Write]:
        return [write for write in writes if write.channel in self.reader.program.channels]
