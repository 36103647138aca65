import json

import pytest

from eventgraph import Engine, InvalidGraph, load_graph

TOPOLOGY = {
    "schema_version": 1,
    "channels": {"log": {"reducer": "append"}},
    "nodes": {"greet": {"type": "say", "text": "héllo"}},
    "edges": [{"from": "__start__", "to": "greet"}],
}
NODE_TYPES = {"say": lambda name, spec: lambda state: {"log": [name, spec["text"]]}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_a_graph_named_after_it(encoding, tmp_path):
    path = tmp_path / "hello.json"
    path.write_bytes(json.dumps(TOPOLOGY, ensure_ascii=False).encode(encoding))
    graph = load_graph(path, node_types=NODE_TYPES)
    with Engine(graph, ":memory:") as engine:
        assert (graph.name, engine.run().values) == ("hello", {"log": ["greet", "héllo"]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema_version": 2}, "schema_version"),
        ({"edgs": []}, "edgs"),
        ({"\ud800": []}, "malformed"),
        ({"retry_policy": {"initial_delay_ms": float("inf")}}, "initial_delay_ms"),
        ({"nodes": {"greet": {"type": "sai"}}}, "'greet'.*Did you mean 'say'"),
        ({"channels": {"log": {"reducer": "apend"}}}, "Did you mean 'append'"),
        ({"interrupt_before": ["gret"]}, "interrupt_before.*Did you mean 'greet'"),
        ({"conditional_edges": [{"from": "greet", "condition": "c", "routes": {}}]}, "'c'"),
    ],
)
def test_a_faulty_topology_names_its_fault(change, message):
    with pytest.raises(InvalidGraph, match=message):
        load_graph(TOPOLOGY | change, node_types=NODE_TYPES)


def test_a_missing_or_broken_file_is_named(tmp_path):
    path = tmp_path / "graph.json"
    with pytest.raises(InvalidGraph, match=r"graph\.json.*No such file"):
        load_graph(path)
    path.write_text("{\n,")
    with pytest.raises(InvalidGraph, match=r"graph\.json.*line 2"):
        load_graph(path)
