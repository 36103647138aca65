"""`Graph`: a workflow as its author declares it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from eventgraph.core.limits import Limits
from eventgraph.graph.abandoned import AbandonedTask
from eventgraph.graph.channels import Channel
from eventgraph.graph.retry import Retry
from eventgraph.graph.signposts import ON_GRAPH, no_attribute

OnAbandon = Callable[[Any, list[AbandonedTask]], Mapping[str, Any] | None]
Route = Callable[[Any], Any]
Routes = Mapping[Any, str | Sequence[str]] | Sequence[str]


class Node(Struct, frozen=True):
    name: str
    body: "Callable[..., Any] | Graph"
    retry: Retry | None
    timeout: float | None
    wait_for: Sequence[str]
    failure_exit: str | None
    interrupt_before: bool
    interrupt_after: bool
    input_map: Mapping[str, str] | None
    output_map: Mapping[str, str] | None
    max_steps: int | None
    remote: bool


class Condition(NamedTuple):
    source: str
    route: Route
    routes: Routes | None


class Graph:
    """Channels, nodes and edges. An engine checks it when built, and refuses later edits.

    `schema` is a TypedDict, whose keys may be `Annotated[type, reducer]`, or `{name: Channel}`.
    `outputs` adds flat keys to a result's `output`, each a function of the final values.
    `max_steps` bounds a turn, or a visit, across its questions and failures, unless the call sets
    a limit. Resuming from that pause allows as many again. `on_abandon(state, tasks)`
    may return writes that keep something of the step that `abandon` drops. `limits`, which is
    also an attribute, holds for its subgraphs too.
    """

    def __init__(
        self,
        schema: type | Mapping[str, Channel],
        *,
        name: str = "graph",
        outputs: Mapping[str, Callable[[Any], Any]] | None = None,
        max_steps: int | None = None,
        on_abandon: OnAbandon | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.name, self.limits = name, limits or Limits()
        self._max_steps, self._on_abandon = max_steps, on_abandon
        self._schema = schema
        self._outputs = dict(outputs or {})
        self._nodes: list[Node] = []
        self._edges: list[tuple[str, str]] = []
        self._conditions: list[Condition] = []
        self._default_name = "graph"
        self._made_from: tuple[object, ...] = ()
        """What a factory was given. It tells apart the graphs that keep its default name."""

    def add_node(
        self,
        name: str,
        function_or_graph: "Callable[..., Any] | Graph",
        *,
        retry: Retry | None = None,
        timeout: float | None = None,
        wait_for: Sequence[str] = (),
        failure_exit: str | None = None,
        interrupt_before: bool = False,
        interrupt_after: bool = False,
        input_map: Mapping[str, str] | None = None,
        output_map: Mapping[str, str] | None = None,
        max_steps: int | None = None,
        remote: bool = False,
    ) -> None:
        """Add `f(state)` or `f(state, ctx)`, sync or async, or a graph to run as one task.

        `timeout` is in seconds, for each attempt. `wait_for` makes the node a barrier, ready once
        all those nodes have led to it. `failure_exit` is a code: the run ends with it after this
        node. For a subgraph, `input_map` is `{outer: inner}`, `output_map` is `{inner: outer}`,
        and `max_steps` bounds each visit. A `remote` function runs on the engine's executor.
        """
        self._nodes.append(
            Node(
                name,
                function_or_graph,
                retry,
                timeout,
                wait_for,
                failure_exit,
                interrupt_before,
                interrupt_after,
                input_map,
                output_map,
                max_steps,
                remote,
            )
        )

    def add_edge(self, source: str, target: str) -> None:
        """Make `target` ready whenever `source` has run. Either may be START or END."""
        self._edges.append((source, target))

    def add_conditional_edges(
        self, source: str, route: Route, routes: Routes | None = None
    ) -> None:
        """After `source`, go where `route(state)` says: to one label or a list of them.

        `routes` maps labels to nodes, and its key "default" takes any other label. Without it,
        labels are the names of nodes, or END.
        """
        self._conditions.append(Condition(source, route, routes))

    @property
    def _outline(self) -> tuple[object, ...]:
        """Differs after any edit, since nodes, edges and conditions can only be added."""
        return self.name, self.limits, len(self._nodes), len(self._edges), len(self._conditions)

    def _with_subgraphs(self) -> Iterator["Graph"]:
        yield self
        for node in self._nodes:
            if isinstance(node.body, Graph):
                yield from node.body._with_subgraphs()

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self._nodes)} nodes>"

    if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.

        def __getattr__(self, name: str) -> object:
            raise no_attribute(self, name, ON_GRAPH)
