"""Finding the providers that a graph's built-in nodes hold."""

from collections.abc import Iterator

from eventgraph.agents.loop import ToolLoop
from eventgraph.agents.model import Model
from eventgraph.core.errors import InvalidGraph
from eventgraph.graph.builder import Graph
from eventgraph.models.provider import Provider


def check_consumers(graph: Graph, provider: Provider) -> None:
    """Raise `InvalidGraph` if a built-in node, in a subgraph or subagent too, holds another."""
    for path, model in _models(graph):
        if model.provider is not provider:
            where = " > ".join(path)
            message = f"Node {where!r} holds another provider. Give it `profile.provider`."
            raise InvalidGraph(message, node=path[-1])


def _models(graph: Graph, *hosts: str) -> Iterator[tuple[tuple[str, ...], Model]]:
    holders: dict[int, tuple[str, object]] = {}  # A tool loop is behind several nodes.
    for node in graph._nodes:
        holder = getattr(node.body, "__self__", node.body)
        holders.setdefault(id(holder), (node.name, holder))
    for name, holder in holders.values():
        if isinstance(holder, Graph):
            yield from _models(holder, *hosts, name)
        if isinstance(model := getattr(holder, "model", None), Model):
            yield (*hosts, name), model
        if isinstance(holder, ToolLoop) and holder.team:
            for member in holder.team.members:
                yield from _models(member.graph, *hosts, member.agent.id)
