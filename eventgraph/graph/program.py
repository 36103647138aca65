"""A graph, checked and made ready to run.

`compile_graph` turns a `Graph` into a `Program`, which is all that the engine and replay read. Its
`topology` is the part that is plain data: the log stores it, and the fold follows it. The rest is
the user's code, and the shapes that check values, which exist only in the process.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from inspect import Parameter, iscoroutinefunction
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from eventgraph.core.codec.shapes import is_text
from eventgraph.core.errors import InvalidGraph, LimitExceeded, suggest
from eventgraph.core.limits import Limits
from eventgraph.core.porting import NODE_PARAMETERS, object_hint
from eventgraph.core.rules import check_signal
from eventgraph.core.topology import END, START, NodeSpec, Topology
from eventgraph.graph.builder import (
    Condition,
    Graph,
    Node,
    OnAbandon,
    OnError,
    Retry,
    Route,
    WorkflowSchema,
)
from eventgraph.graph.schema import ChannelPlan, can_take, plan_channels, signature_of

_INJECTED = re.compile(r"\b(RunnableConfig|Runtime|BaseStore|StreamWriter)\b")


class Function(Struct, frozen=True):
    """A node's function, with how to call it."""

    call: Callable[..., Any]
    takes_context: bool
    is_async: bool
    remote: bool = False
    is_quiet: bool = False
    keep: OnAbandon | None = None
    """`is_quiet` and `keep` mean what they do on `DeclaredNode`."""


class Subgraph(Struct, frozen=True):
    """A graph that runs as one node, with the channels that cross in and out."""

    program: "Program"
    input_map: Mapping[str, str]
    output_map: Mapping[str, str]
    max_steps: int | None


class NodePlan(Struct, frozen=True):
    body: Function | Subgraph
    retry: Retry | None
    timeout: float | None
    on_error: OnError | None


class ConditionPlan(Struct, frozen=True):
    route: Route
    routes: dict[Any, list[str]] | None


class Program(Struct, frozen=True):
    topology: Topology
    channels: dict[str, ChannelPlan]
    nodes: dict[str, NodePlan]
    conditions: dict[str, ConditionPlan]
    outputs: dict[str, Callable[[Any], Any]]
    max_steps: int | None
    on_abandon: OnAbandon | None
    limits: Limits
    updates_reach_subgraphs: bool
    """False for a topology file, whose format says that they do not."""
    required_input: tuple[str, ...] | None
    """A workflow's parameters that have no default. None for any other graph."""
    outer_nodes: frozenset[str]
    """Those of the graphs around it, which a `goto` may name. A topology file's has none."""


def compile_graph(graph: Graph, hosts: tuple[Graph, ...] = ()) -> Program:
    """Raises `InvalidGraph` for the first thing that would keep the graph from running."""
    if not isinstance(graph, Graph):
        hint = object_hint(graph) or (
            " To run a function, or another framework's agent, call it in an @eventgraph.workflow."
        )
        raise InvalidGraph(f"Expected a Graph, got {type(graph).__name__}.{hint}")
    if not is_text(graph.name):
        raise InvalidGraph(f"A graph's name is text, not {graph.name!r}.")
    if not _is_limit(graph._max_steps):
        raise InvalidGraph(f"A graph's max_steps is a positive integer, not {graph._max_steps!r}.")
    limits = (hosts[0] if hosts else graph).limits
    if not isinstance(limits, Limits):
        raise InvalidGraph(f"A graph's limits are a Limits, not {limits!r}.")
    if len(hosts) > limits.subgraph_depth:
        raise LimitExceeded(
            f"Graph {hosts[0].name!r} nests subgraphs more than {limits.subgraph_depth} deep. "
            "Flatten them, or raise its Limits(subgraph_depth=...).",
            limit=limits.subgraph_depth,
        )
    channels = plan_channels(graph._schema)
    if clash := graph._outputs.keys() & {"channels", "global_version", "_eventgraph"}:
        raise InvalidGraph(f"The output key {min(clash)!r} is reserved. Choose another name.")
    nodes: dict[str, NodePlan] = {}
    for node in graph._nodes:
        _check_node(node, nodes)
        nodes[node.name] = NodePlan(
            _body(node, channels, (*hosts, graph)),
            node.retry,
            node.timeout,
            _on_error(node, channels),
        )
    conditions: dict[str, ConditionPlan] = {}
    for condition in graph._conditions:
        conditions[condition.source] = _condition(condition, nodes, conditions)
    required = graph._schema.required if isinstance(graph._schema, WorkflowSchema) else None
    topology = Topology(
        graph.name,
        {name: plan.spec for name, plan in channels.items()},
        {node.name: _spec(node, nodes, is_workflow=required is not None) for node in graph._nodes},
        _edges(graph._edges, nodes),
        {
            source: {str(label): targets for label, targets in (plan.routes or {}).items()}
            for source, plan in conditions.items()
        },
    )
    _check_structure(topology)
    outputs = dict(graph._outputs)
    return Program(
        topology,
        channels,
        nodes,
        conditions,
        outputs,
        graph._max_steps,
        graph._on_abandon,
        limits,
        not graph._is_from_file,
        required,
        frozenset(node.name for host in hosts if not graph._is_from_file for node in host._nodes),
    )


def _check_node(node: Node, earlier: Collection[str]) -> None:
    name = node.name
    if not (is_text(name) and name):
        raise InvalidGraph(f"A node's name is non-empty text: add_node(name, f). Got {name!r}.")
    problem = None
    if name in (START, END):
        problem = "has a reserved name. Choose another"
    elif name in earlier:
        problem = "is added twice. Give each node a name of its own"
    elif not isinstance(node.retry, Retry | None):
        problem = f"has retry={node.retry!r}. Give a Retry, such as Retry(tries=3)"
    elif not (node.timeout is None or (isinstance(node.timeout, int | float) and node.timeout > 0)):
        problem = f"has timeout={node.timeout!r}. Give a positive number of seconds"
    elif not (node.failure_exit is None or is_text(node.failure_exit)):
        problem = f"has failure_exit={node.failure_exit!r}. Give a code, such as 'refused'"
    elif not _is_limit(node.max_steps):
        problem = f"has max_steps={node.max_steps!r}. Give a positive integer"
    elif node.remote and isinstance(node.body, Graph):
        problem = "is a subgraph, which cannot be remote. Mark the nodes inside it"
    if problem:
        raise InvalidGraph(f"Node {name!r} {problem}.", node=name)


def _on_error(node: Node, channels: Collection[str]) -> OnError | None:
    given = node.on_error
    if isinstance(given, Mapping):
        for name in given.keys() - channels:
            raise InvalidGraph(
                f"The on_error of node {node.name!r} names the unknown channel {name!r}. "
                + suggest(name, channels),
                node=node.name,
            )
        return dict(given)
    is_function = callable(given) and not is_async_callable(given) and can_take(given, 2)
    if not (given is None or is_function or (isinstance(given, str) and given == "skip")):
        raise InvalidGraph(
            f'Node {node.name!r} has on_error={given!r}. Give "skip", a dict of writes, or a plain '
            "function f(state, error).",
            node=node.name,
        )
    return given


def _is_limit(steps: object) -> bool:
    return steps is None or (type(steps) is int and steps > 0)


def _body(node: Node, outer: Collection[str], hosts: tuple[Graph, ...]) -> Function | Subgraph:
    if not isinstance(node.body, Graph):
        for option in ("input_map", "output_map", "max_steps"):
            if getattr(node, option) is not None:
                message = f"Node {node.name!r} has {option}, which only a subgraph takes."
                raise InvalidGraph(message, node=node.name)
        if (declared := node.declared) and not node.remote:
            function = _function(node.name, declared.blocking or node.body, remote=False)
            return replace(function, is_quiet=declared.is_quiet, keep=declared.keep)
        return _function(node.name, node.body, remote=bool(node.remote))
    if node.body in hosts:
        message = f"Node {node.name!r} holds a graph that contains it. Loop with an edge instead."
        raise InvalidGraph(message, node=node.name)
    try:
        program = compile_graph(node.body, hosts)
    except InvalidGraph as error:
        raise InvalidGraph(f"In the subgraph {node.name!r}: {error}", **vars(error)) from None
    inner = program.channels
    return Subgraph(
        program,
        _channel_map(node, "input_map", outer, inner),
        _channel_map(node, "output_map", inner, outer),
        node.max_steps,
    )


def _channel_map(
    node: Node, option: str, sources: Collection[str], targets: Collection[str]
) -> dict[str, str]:
    mapping = getattr(node, option)
    if mapping is None:
        return {name: name for name in sources if name in targets}
    for names, known in ((mapping.keys(), sources), (mapping.values(), targets)):
        for name in names:
            if name not in known:
                raise InvalidGraph(
                    f"The {option} of node {node.name!r} names the unknown channel {name!r}. "
                    + suggest(name, known),
                    node=node.name,
                )
    return dict(mapping)


def is_async_callable(function: Any) -> bool:
    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)


def _function(name: str, function: Any, *, remote: bool) -> Function:
    try:
        declared = signature_of(function)
        parameters = list(declared.parameters.values())
        _check_nothing_is_injected(name, parameters)
        second = parameters[1] if len(parameters) > 1 else None
        # In `lambda state, i=i: ...` the second parameter is not asking for the context.
        takes_context = (
            second is not None
            and second.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
            and (second.default is Parameter.empty or second.name in ("ctx", "context"))
        )
        declared.bind(*[None] * (1 + takes_context))
    except ValueError:
        takes_context = False  # A built-in without a signature.
    except TypeError:
        raise InvalidGraph(
            f"Node {name!r} must be a function f(state) or f(state, ctx), or a Graph; "
            f"got {function!r}.{object_hint(function)}",
            node=name,
        ) from None
    # A remote function counts as sync, since an OS thread blocks while the executor runs it.
    return Function(function, takes_context, is_async_callable(function) and not remote, remote)


def _check_nothing_is_injected(node: str, parameters: list[Parameter]) -> None:
    """LangGraph fills parameters by their names. Refuse one that a context cannot serve."""
    for place, each in enumerate(parameters[1:], 1):
        if each.name not in NODE_PARAMETERS:
            continue
        if each.default is Parameter.empty:
            is_second = place == 1 and each.kind is not Parameter.KEYWORD_ONLY
            is_unfilled = not is_second or each.name in ("writer", "store")
        else:
            is_unfilled = each.default is None and bool(_INJECTED.search(str(each.annotation)))
        if is_unfilled:
            raise InvalidGraph(
                f"Node {node!r} takes `{each.name}`, but a node is f(state) or f(state, ctx). "
                + NODE_PARAMETERS[each.name],
                node=node,
            )


def _known(name: Any, nodes: Collection[str], sentinel: str, where: str) -> str:
    """`name` as plain text, if it is a node or the `sentinel`, which is START or END."""
    if isinstance(name, str) and (name == sentinel or name in nodes):
        return str.__str__(name)
    if isinstance(name, list | tuple):
        hint = "Add one edge for each; to join them, give the target wait_for=[...]."
    elif name in (START, END):
        hint = "START can only be a source, and END only a target."
    else:
        hint = suggest(name, nodes)
    raise InvalidGraph(f"{where} names the unknown node {name!r}. {hint}", node=name)


def _spec(node: Node, nodes: Mapping[str, NodePlan], *, is_workflow: bool) -> NodeSpec:
    sources = [node.wait_for] if isinstance(node.wait_for, str) else node.wait_for or ()
    where = f"The wait_for of node {node.name!r}"
    body = nodes[node.name].body
    return NodeSpec(
        tuple(dict.fromkeys(_known(source, nodes, START, where) for source in sources)),
        node.failure_exit,
        bool(node.interrupt_before),
        bool(node.interrupt_after),
        body.program.topology if isinstance(body, Subgraph) else None,
        is_workflow,
        defer=bool(node.defer),
    )


def _edges(declared: Sequence[tuple[str, str]], nodes: Collection[str]) -> dict[str, list[str]]:
    edges: dict[str, list[str]] = {}
    for source, target in declared:
        where = f"The edge from {source!r} to {target!r}"
        targets = edges.setdefault(_known(source, nodes, START, where), [])
        if _known(target, nodes, END, where) not in targets:
            targets.append(target)
    return edges


def _condition(
    condition: Condition, nodes: Collection[str], earlier: Collection[str]
) -> ConditionPlan:
    source, route, routes = condition
    where = f"The condition after {source!r}"
    _known(source, nodes, START, where)
    if source in earlier:
        message = f"{where} is added twice. Use one route, which may return several labels."
        raise InvalidGraph(message, node=source)
    if not callable(route) or is_async_callable(route):
        message = f"{where} must be a plain function route(state). Do async work in a node."
        raise InvalidGraph(message, node=source)
    if not can_take(route, 1):
        message = f"{where} is called as route(state), so it can require no other argument."
        raise InvalidGraph(message, node=source)
    if routes is None:
        return ConditionPlan(route, None)
    if not isinstance(routes, Mapping):
        routes = {target: target for target in routes}
    return ConditionPlan(
        route,
        {
            label: [
                _known(target, nodes, END, where)
                for target in (targets if isinstance(targets, list | tuple) else [targets])
            ]
            for label, targets in routes.items()
        },
    )


def _check_structure(topology: Topology) -> None:
    leads = {source: list(targets) for source, targets in topology.edges.items()}
    for source, routes in topology.conditions.items():
        leads.setdefault(source, []).extend(t for targets in routes.values() for t in targets)
    if START not in leads:
        raise InvalidGraph(
            f"Graph {topology.name!r} has no entry. Add one: graph.add_edge(START, first_node)."
        )
    for source, targets in leads.items():
        exits = source != START and topology.nodes[source].failure_exit is not None
        if exits and targets != [END]:
            message = f"Node {source!r} is a failure exit, so it can have no edges out."
            raise InvalidGraph(message, node=source)
        for target in targets:
            if target != END:
                check_signal(topology, source, target)
