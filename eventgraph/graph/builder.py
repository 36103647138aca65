"""What a workflow's author declares: a `Graph`, its channels, and what its nodes may return.

A graph only collects what it is given. `program.compile_graph` checks it when an engine is built.
The last part of this module is for the layers that make graphs for their users, or look into them.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar, cast

from msgspec import UNSET, Struct, StructMeta
from msgspec.structs import replace

from eventgraph.core.errors import (
    EventgraphError,
    InvalidArgument,
    InvalidGraph,
    UnknownNode,
    suggest,
)
from eventgraph.core.limits import Limits, check_count
from eventgraph.core.porting import (
    COMMAND_HINTS,
    COMMAND_KEYWORDS,
    EDGE_KEYWORDS,
    GRAPH_HINTS,
    GRAPH_KEYWORDS,
    NODE_KEYWORDS,
    RETRY_KEYWORDS,
    check_keywords,
    hinting,
    with_hints,
)
from eventgraph.core.showing import Displayed, bounded

# Channels and their reducers.


T = TypeVar("T")
K = TypeVar("K")

Reducer = Callable[[Any, Any], Any]


def overwrite(old: T, new: T) -> T:
    """Keep the last write. Once declared, that also settles between parallel tasks."""
    return new


def append(old: list[T], new: list[T] | T) -> list[T]:
    """Add a list's items, or any other value as one item."""
    return old + (new if isinstance(new, list) else [new])


def merge(old: dict[K, T], new: dict[K, T]) -> dict[K, T]:
    """Add a dict's keys, replacing those that are there."""
    return old | new


def add(old: Any, new: Any) -> Any:
    """Add a number."""
    return old + new


BUILT_IN: dict[str, Reducer] = {f.__name__: f for f in (overwrite, append, merge, add)}


@bounded
@dataclass(frozen=True)
class Channel:
    """A named part of the state.

    `reducer` is `overwrite`, `append`, `merge`, `add` or any `f(old, new)`. By default it is the
    one that annotates `type`. With none, a write replaces the value, and parallel tasks must not
    differ on it. Without `initial`, such a channel or an overwritten one starts as None, and any
    other as its type's empty value.
    """

    type: Any = Any
    _: KW_ONLY
    reducer: Reducer | None = None
    initial: Any = UNSET


@bounded
@dataclass(frozen=True)
class Replace:
    """A write that sets the channel to `value`, bypassing its reducer."""

    value: Any


@bounded
@dataclass(frozen=True)
class ChannelKey(Generic[T]):
    """A channel's name with the type to read it as: `ChannelKey("notes", list[str])`."""

    name: str
    type: type[T]


# What a node returns to steer the run, and what happens when it fails or is abandoned.


class _HintingStruct(StructMeta):
    """Explains the keywords and attributes that only LangGraph's class of the same name has."""

    if not TYPE_CHECKING:

        def __call__(cls, *args, **kwargs):
            if kwargs:
                check_keywords(kwargs, COMMAND_KEYWORDS)
            return super().__call__(*args, **kwargs)

        def __getattr__(cls, name):
            hint = COMMAND_HINTS.get(name, "")
            raise AttributeError(f"{cls.__name__} has no attribute {name!r}. {hint}".strip())


@bounded
class Send(Struct, frozen=True, metaclass=_HintingStruct):
    """Runs `node` later in this step, on the state with `input` written to a private copy."""

    node: str
    input: Mapping[str, Any] = {}


@bounded
class Command(Struct, frozen=True, kw_only=True, metaclass=_HintingStruct):
    """A node's writes, together with where to go and what to fan out."""

    update: Mapping[str, Any] | Sequence[tuple[str, Any]] | None = None
    """A dict of writes, or (channel, value) pairs, which may repeat a channel."""
    goto: str | Sequence[str] | None = None
    """One or several nodes, or END. Replaces this task's edges and condition."""
    sends: Sequence[Send] = ()


@dataclass(frozen=True)
class Retry:
    """Up to `tries` attempts. The first wait is `pause` seconds, and each is `factor` times longer.

    `when` limits retries to some errors: exception classes, or a function of the exception.
    `fresh` names effects whose recorded results are discarded before the next attempt.
    Questions, cancellation and the engine's own errors are never retried.

    If a model's server sent `Retry-After`, the wait is at least that. Where it asks for more than
    both ten minutes and `max_pause`, the node fails at once, to be recovered later.
    """

    tries: int = 3
    pause: float = 1.0
    factor: float = 2.0
    max_pause: float = 30.0
    when: Callable[[Any], bool] | type[Exception] | tuple[type[Exception], ...] | None = None
    fresh: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_count("tries", self.tries, least=1, advice="Count the first attempt too.")
        for name in ("pause", "factor", "max_pause"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not value >= 0:
                raise InvalidArgument(f"Retry({name}={value!r}): give a number, 0 or more.")
        if math.isinf(self.pause):
            raise InvalidArgument("Retry(pause=inf) would never try again. Give tries=1 instead.")
        if not (self.when is None or callable(self.when) or isinstance(self.when, tuple)):
            raise InvalidArgument("Retry(when=...) takes exception classes, or a function.")
        if isinstance(self.fresh, str):
            object.__setattr__(self, "fresh", (self.fresh,))


if not TYPE_CHECKING:
    Retry.__init__ = with_hints(RETRY_KEYWORDS)(Retry.__init__)

_RETRY_AFTER_S_MAX = 600.0


def pause_after(retry: Retry, attempt: int, error: Exception) -> float | None:
    """Seconds to wait after failed attempt number `attempt`, or None to give up."""
    if attempt >= retry.tries or (isinstance(error, EventgraphError) and not error.retryable):
        return None
    when = retry.when
    if when and not (isinstance(error, when) if isinstance(when, type | tuple) else when(error)):
        return None
    asked = _retry_after(error)
    if asked > (longest := max(_RETRY_AFTER_S_MAX, retry.max_pause)):
        error.add_note(
            f"The server asks for a wait of {asked:,.0f} s, and a Retry waits up to "
            f"{longest:,.0f} s. Recover the thread later, or raise `max_pause`."
        )
        return None
    try:
        pause = min(retry.pause * retry.factor ** (attempt - 1), retry.max_pause)
    except OverflowError:
        pause = retry.max_pause if retry.pause else 0.0
    return float(max(pause, asked))


def _retry_after(error: BaseException | None) -> float:
    """The wait that a server asked for, in this error or in one that it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, EventgraphError) and (asked := getattr(error, "retry_after", None)):
            return float(asked)
        seen.add(id(error))
        error = error.__cause__
    return 0.0


@bounded
class AbandonedTask(Struct, frozen=True):
    """For `on_abandon`: a task of the step that `abandon` drops, with what it had got done."""

    node: str
    input: dict[str, Any] | None
    """The input of the task's Send, if the task is one."""
    writes: list[tuple[str, Any]] | None
    """None unless it had finished."""
    results: dict[str, Any]
    """The last result of each of its effects, by key, as plain data."""
    in_doubt: list[str]
    """The keys of its effects that began and never ended."""


# The graph.


OnAbandon = Callable[[Any, list[AbandonedTask]], Mapping[str, Any] | list[dict[str, Any]] | None]
OnError = Literal["skip"] | Mapping[str, Any] | Callable[[Any, Exception], Any]
Route = Callable[[Any], Any]
Routes = Mapping[Any, str | Sequence[str]] | Sequence[str]


class Node(Struct, frozen=True):
    """The arguments of one `add_node`, still unchecked."""

    name: str
    body: "Callable[..., Any] | Graph"
    retry: Retry | None
    on_error: OnError | None
    timeout: float | None
    wait_for: Sequence[str]
    defer: bool
    failure_exit: str | None
    interrupt_before: bool
    interrupt_after: bool
    input_map: Mapping[str, str] | None
    output_map: Mapping[str, str] | None
    max_steps: int | None
    remote: bool
    declared: "DeclaredNode | None"


class Condition(NamedTuple):
    source: str
    route: Route
    routes: Routes | None


class Graph(Displayed):
    """Channels, nodes and edges. An engine checks it when built, and refuses later edits.

    `schema` is a TypedDict, whose keys may be `Annotated[type, reducer]`, or `{name: Channel}`.
    `outputs` adds flat keys to a result's `output`, each a function of the final values.
    `max_steps` bounds a turn, or a run as a subgraph, across its questions and failures, unless the
    call sets a limit. Resuming from that pause allows as many again. `on_abandon(state, tasks)` may
    return writes that keep something of the step that `abandon` drops. `limits`, which is also an
    attribute, holds for its subgraphs too.
    """

    @with_hints(GRAPH_KEYWORDS)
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
        self._is_from_file = False
        self._default_name = "graph"
        self._made_from: tuple[object, ...] = ()
        """See `set_origin`."""

    @with_hints(NODE_KEYWORDS)
    def add_node(
        self,
        name: "str | Callable[..., Any] | Graph",
        function_or_graph: "Callable[..., Any] | Graph | None" = None,
        *,
        retry: Retry | None = None,
        on_error: OnError | None = None,
        timeout: float | None = None,
        wait_for: Sequence[str] = (),
        defer: bool = False,
        failure_exit: str | None = None,
        interrupt_before: bool = False,
        interrupt_after: bool = False,
        input_map: Mapping[str, str] | None = None,
        output_map: Mapping[str, str] | None = None,
        max_steps: int | None = None,
        remote: bool = False,
    ) -> None:
        """Add `f(state)` or `f(state, ctx)`, sync or async, or a graph to run as one task.

        Without a name it has its own. With `defer` it runs only once no other node is ready.
        `on_error` is what follows the last retry, in place of failing the step: "skip", a dict of
        writes, or `f(state, error)`, which returns what a node may. The run's `failures` list it.

        `timeout` is in seconds, for each attempt. `wait_for` makes the node a barrier, ready once
        all those nodes have led to it. `failure_exit` is a code: the run ends with it after this
        node. For a subgraph, `input_map` is `{outer: inner}`, `output_map` is `{inner: outer}`,
        and `max_steps` bounds each run. A `remote` function runs on the engine's executor.
        """
        if function_or_graph is None:
            name, function_or_graph = _own_name(name), cast("Graph", name)
        declared = function_or_graph if isinstance(function_or_graph, DeclaredNode) else None
        self._nodes.append(
            Node(
                cast(str, name),
                declared.function if declared else function_or_graph,
                retry,
                on_error,
                timeout,
                wait_for,
                defer,
                failure_exit,
                interrupt_before,
                interrupt_after,
                input_map,
                output_map,
                max_steps,
                remote,
                declared,
            )
        )

    @with_hints(EDGE_KEYWORDS)
    def add_edge(self, source: str, target: str) -> None:
        """Make `target` ready whenever `source` has run. Either may be START or END."""
        self._edges.append((source, target))

    @with_hints(EDGE_KEYWORDS)
    def add_conditional_edges(
        self,
        source: str,
        route: Route,
        routes: Routes | None = None,
        *,
        path_map: Routes | None = None,
    ) -> None:
        """After `source`, go where `route(state)` says: to one label or a list of them.

        `routes` maps labels to nodes, and its key "default" takes any other label. Without it,
        labels are the names of nodes, or END. `path_map` is another name for it.
        """
        if routes is not None and path_map is not None:
            raise InvalidArgument("`path_map` is another name for `routes`. Give only one.")
        self._conditions.append(Condition(source, route, path_map if routes is None else routes))

    def __repr__(self) -> str:
        return f"<Graph {self.name!r:.200}: {len(self._nodes)} nodes>"

    if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.
        __getattr__ = hinting(GRAPH_HINTS)


def _own_name(body: object) -> str:
    name = body.name if isinstance(body, Graph) else getattr(body, "__name__", None)
    if not isinstance(name, str) or name == "<lambda>":
        raise InvalidGraph(
            f"Use add_node(name, f), or add_node(f) if the function has a name. Got {body!r:.80}."
        )
    return name


# For the layers above.


@dataclass(frozen=True)
class DeclaredNode:
    """A node's function together with what it uses, to be given to `add_node` in its place."""

    function: Callable[..., Any]
    _: KW_ONLY
    providers: Sequence[object] = ()
    """The providers of the models that the node calls, which a strict profile checks."""
    subagents: Sequence[Graph] = ()
    """The graphs that it may run as child threads, each named after its agent, for replay."""
    blocking: Callable[..., Any] | None = None
    """An async `function` as a sync one, for the engine to call where that spares it a loop."""
    is_quiet: bool = False
    """Outside its effects it neither acts nor waits, so it need not wait for a flush."""
    keep: OnAbandon | None = None
    """The `on_abandon` of a step that it has tasks in, unless the graph has its own."""

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class WorkflowSchema(Mapping[str, Channel]):
    """The channels of a workflow. Each turn is a new call, which inherits none of their values."""

    @property
    @abstractmethod
    def required(self) -> tuple[str, ...]:
        """The channels that each input must give."""


def declared_nodes(graph: Graph, *hosts: str) -> Iterator[tuple[tuple[str, ...], DeclaredNode]]:
    """The declared nodes of a graph and its subgraphs, each with its path of node names."""
    for node in graph._nodes:
        if isinstance(node.body, Graph):
            yield from declared_nodes(node.body, *hosts, node.name)
        elif node.declared:
            yield (*hosts, node.name), node.declared


def with_node(graph: Graph, name: str | Sequence[str], body: Callable[..., Any] | Graph) -> Graph:
    """A copy of `graph` in which a node has another body, and keeps its edges and options.

    A list of names leads to a node inside a subgraph.
    """
    first, *rest = [name] if isinstance(name, str) else name or [""]
    names = [node.name for node in graph._nodes]
    if first not in names:
        message = f"Graph {graph.name!r} has no node {first!r}. {suggest(first, names)}"
        raise UnknownNode(message, node=first)
    node = graph._nodes[index := names.index(first)]
    if rest:
        if not isinstance(node.body, Graph):
            raise UnknownNode(f"Node {first!r} is no subgraph, so it has no nodes.", node=first)
        body = with_node(node.body, rest, body)
    declared = body if isinstance(body, DeclaredNode) else None
    node = replace(node, body=declared.function if declared else body, declared=declared)
    if not isinstance(body, Graph):
        node = replace(node, input_map=None, output_map=None, max_steps=None)
    other = copy(graph)
    other._nodes = [*graph._nodes[:index], node, *graph._nodes[index + 1 :]]
    other._edges, other._conditions = [*graph._edges], [*graph._conditions]
    return other


def set_origin(graph: Graph, default_name: str, *made_from: object) -> None:
    """For a factory: say what it was given, which tells apart its graphs of the default name."""
    graph._default_name, graph._made_from = default_name, made_from


class EditDetector:
    """Notices edits to a graph or its subgraphs, from the moment that it is made."""

    def __init__(self, graph: Graph) -> None:
        self._outlines = [(each, _outline(each)) for each in _with_subgraphs(graph)]

    def edited_graph(self) -> Graph | None:
        for graph, outline in self._outlines:
            if _outline(graph) != outline:
                return graph
        return None


def _outline(graph: Graph) -> tuple[object, ...]:
    """Differs after any edit, since nodes, edges and conditions can only be added."""
    return graph.name, graph.limits, len(graph._nodes), len(graph._edges), len(graph._conditions)


def _with_subgraphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph._nodes:
        if isinstance(node.body, Graph):
            yield from _with_subgraphs(node.body)
