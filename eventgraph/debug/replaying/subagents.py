"""Finding today's graphs of the subagents that a graph delegates to."""

from collections.abc import Iterator

from eventgraph.agents.loop import ToolLoop
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import Program, Subgraph, compile_graph

Path = tuple[str, ...]


def subagents(program: Program, hosts: Path = ()) -> Iterator[tuple[Path, Graph]]:
    """Each graph, under the path to a node that can run it followed by the agent's id."""
    for name, node in program.nodes.items():
        if isinstance(node.body, Subgraph):
            yield from subagents(node.body.program, (*hosts, name))
        elif isinstance(loop := getattr(node.body.call, "__self__", None), ToolLoop) and loop.team:
            yield from (((*hosts, name, each.agent.id), each.graph) for each in loop.team.members)


def graph_named(graph: Graph, name: str) -> Graph | None:
    """This graph or a subagent's, at any depth."""
    if graph.name == name:
        return graph
    found = (graph_named(inner, name) for _, inner in subagents(compile_graph(graph)))
    return next(filter(None, found), None)
