"""The routes of assistants. Each graph is one, by its name, and no request makes or changes any."""

from contextlib import suppress
from typing import Literal

from msgspec import Struct

from eventgraph.agents.schemas import object_schema
from eventgraph.debug.drawing import draw_graph
from eventgraph.graph.schema import channel_types
from eventgraph.serve.calls import (
    ApiCall,
    Json,
    Limit,
    NoArguments,
    Offset,
    Order,
    has_all,
    page_of,
    unsupported,
)


def info(_call: ApiCall, _given: NoArguments) -> Json:
    return {"flags": {"assistants": True, "crons": True}, "host": {"kind": "self-hosted"}}


def _shown_assistant(call: ApiCall, name: str) -> Json:
    return {
        **dict.fromkeys(("assistant_id", "graph_id", "name"), call.engine(name).graph.name),
        **dict.fromkeys(("created_at", "updated_at"), call.served.started),
        "description": None,
        "config": {},
        "context": {},
        "metadata": {"created_by": "system"},  # By which UIs find a graph's default assistant.
        "version": 1,
    }


def get(call: ApiCall, _given: NoArguments) -> Json:
    return _shown_assistant(call, call.path["assistant_id"])


class AssistantQuery(Struct):
    metadata: Json = {}
    graph_id: str | None = None
    name: str = ""


class AssistantSearch(AssistantQuery):
    limit: Limit = 10
    offset: Offset = 0
    sort_by: Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"] = "created_at"
    sort_order: Order = "desc"
    select: list[str] = []


def _matches(call: ApiCall, given: AssistantQuery) -> list[Json]:
    names = (name for name in call.served.engines if given.name.lower() in name.lower())
    found = (_shown_assistant(call, name) for name in names if given.graph_id in (None, name))
    return [each for each in found if has_all(each["metadata"], given.metadata)]


def search(call: ApiCall, given: AssistantSearch) -> list[Json]:
    return page_of(_matches(call, given), given)


def count(call: ApiCall, given: AssistantQuery) -> int:
    return len(_matches(call, given))


class GraphQuery(Struct):
    xray: bool | int = False


def graph(call: ApiCall, given: GraphQuery) -> Json:
    drawing = draw_graph(call.engine(call.path["assistant_id"]).graph)
    if given.xray and any(node.inner for node in drawing.nodes):
        raise unsupported("`xray`", "Use `eventgraph draw` to see inside subgraphs.")
    nodes = [{"id": n.name, "type": "runnable", "data": {"name": n.name}} for n in drawing.nodes]
    edges = [
        {"source": edge.source, "target": edge.target, "conditional": edge.kind != "edge"}
        for edge in drawing.edges
    ]
    return {"nodes": nodes, "edges": edges}


def schemas(call: ApiCall, _given: NoArguments) -> Json:
    served = call.engine(call.path["assistant_id"]).graph
    types, described = channel_types(served), {}
    for name, kind in types.items():
        with suppress(TypeError):  # A type with no JSON schema is shown as one that takes anything.
            object_schema({name: kind})
            described[name] = kind
    schema = object_schema(described)
    schema["properties"] = {name: schema["properties"].get(name, {}) for name in types}
    return {
        "graph_id": served.name,
        **dict.fromkeys(("input_schema", "output_schema", "state_schema"), schema),
        **dict.fromkeys(("config_schema", "context_schema")),
    }
