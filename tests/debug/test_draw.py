import pytest

from eventgraph import END, START, Command, Engine, NodeFailed, Send
from eventgraph.debug import draw, draw_graph, to_dot, to_mermaid
from tests.engines import chain, graph_of


def looping():
    graph = graph_of(
        plan=lambda s: Command(sends=[Send("work", {}), Send("work", {})]),
        work=lambda s: {"log": 1},
        judge=lambda s: None,
        host=chain(inner=lambda s: 1 / 0),
    )
    graph.add_edge(START, "plan")
    graph.add_edge("work", "judge")
    routes = {"again": "plan", "on": "host", "stop": END}
    graph.add_conditional_edges("judge", lambda s: "again" if len(s["log"]) < 4 else "on", routes)
    return graph


@pytest.fixture
def log():
    with Engine(looping(), ":memory:") as engine:
        with pytest.raises(NodeFailed):
            engine.run(thread="t")
        yield engine.log


def taken(drawing):
    return {(e.source, e.target, e.kind): e.taken for e in drawing.edges}


def test_the_path_taken(log):
    drawing = draw(log, "t")
    assert taken(drawing) == {
        (START, "plan", "edge"): 1,
        ("plan", "work", "send"): 4,
        ("work", "judge", "edge"): 4,
        ("judge", "plan", "route"): 1,
        ("judge", "host", "route"): 1,
        ("judge", END, "route"): 0,
    }
    nodes = {node.name: node for node in drawing.nodes}
    assert [nodes[name].runs for name in ("plan", "work", "host")] == [2, 4, 0]
    assert [node.state for node in nodes["host"].inner.nodes] == [None, "failed", None]


def test_an_earlier_step_and_a_graph_that_never_ran(log):
    drawing = draw(log, "t", at=1)
    assert [node.name for node in drawing.nodes if node.state == "next"] == ["judge"]
    assert taken(drawing)["judge", "plan", "route"] == 0
    assert set(taken(draw_graph(looping())).values()) == {0}


def test_mermaid_and_dot_mark_the_path(log):
    mermaid, dot = to_mermaid(draw(log, "t")), to_dot(draw(log, "t"))
    assert 'n1 ==>|"send x4"| n2' in mermaid
    assert 'n3 -.->|"stop"| n5' in mermaid
    assert 'n4_1["inner (failed)"]:::failed' in mermaid
    assert 'n1 -> n2 [label="send x4", style=dashed, penwidth=2' in dot


def test_names_stay_text():
    drawing = draw_graph(chain(**{'a"]\n<b>\\N&lt;': lambda s: None}))
    assert 'n1["a#34;#93;#92;n#60;b#62;#92;N#38;lt#59;"]' in to_mermaid(drawing)
    assert r'label="a\"]\\n<b>\\N&amp;lt;"' in to_dot(drawing)
