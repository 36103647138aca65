"""A topology gives a graph that runs, or `InvalidGraph`."""

import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from eventgraph import Engine, InvalidGraph, NoRoute, load_graph
from tests.conformance.cases import CASES
from tests.fuzz import drawing
from tests.fuzz.seeds import for_seeds


class Always(dict):
    def __missing__(self, name):
        return lambda state: "default"


def outcome(source):
    node_types = {"script": lambda name, spec: lambda state: None}
    graph = load_graph(source, node_types=node_types, conditions=Always())
    with Engine(graph, ":memory:") as engine:
        with suppress(NoRoute):
            engine.run(thread="t", max_steps=3)
        state = engine.log.state("t")
        return engine.log.events("t")[0].event, state.status, state.values


def topology(rng):
    def trimmed(data):
        kept = {key: value for key, value in data.items() if key != "do"}
        return kept | {"max_steps": 3} if "definition" in data else kept

    return json.loads(json.dumps(rng.choice(CASES)["graph"]), object_hook=trimmed)


@for_seeds(50)
def test_a_topology_file_gives_the_same_graph_however_it_is_saved(rng):
    data = topology(rng) | {"name": drawing.text(rng) or "g"}
    with TemporaryDirectory() as folder:
        content = json.dumps(data, indent=rng.choice([None, 2, "\t"]), ensure_ascii=False)
        (path := Path(folder, "graph.json")).write_bytes(drawing.saved(rng, content))
        assert outcome(path) == outcome(data)


@for_seeds(500)
def test_a_damaged_topology_is_refused_or_runs(rng):
    data = topology(rng)
    for _ in range(rng.randint(1, 2)):
        drawing.harm_data(rng, data)
    odd = rng.choice([float("inf"), float("nan"), 10**400, -1, 0, "\ud800", ""])
    node = rng.choice([*data["nodes"].values(), {}]) if type(data.get("nodes")) is dict else {}
    if rng.random() < 0.1:
        delay = rng.choice(["initial_delay_ms", "max_delay_ms", "backoff_multiplier"])
        data |= rng.choice([{"retry_policy": {delay: odd}}, {"name": odd}, {odd: 1}])
    elif rng.random() < 0.1 and type(node) is dict:
        node[rng.choice(["timeout", "type", "max_steps"])] = odd
    with suppress(InvalidGraph):
        assert outcome(data)[1] not in ("running", "crashed")
