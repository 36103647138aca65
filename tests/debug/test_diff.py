import pytest
from msgspec import UNSET

from eventgraph import Engine
from eventgraph.debug import diff_steps, diff_threads
from eventgraph.debug.comparison import differences
from tests.engines import chain


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"a": 1, "b": [float("nan")]}, {"b": [float("nan")], "a": 1}, []),
        (1, True, [("changed", (), 1, True)]),
        ([1], (1,), [("changed", (), [1], (1,))]),
        ({"a": None}, {"b": 2}, [("removed", ("a",), None, UNSET), ("added", ("b",), UNSET, 2)]),
        ([1, 2, 3], [2, 3, 4], [("removed", (0,), 1, UNSET), ("added", (2,), UNSET, 4)]),
        ([0, {"k": "a"}], [0, {"k": "b"}], [("changed", (1, "k"), "a", "b")]),
        ([0] * 3000, [1] + [0] * 2999, [("changed", (0,), 0, 1)]),
    ],
    ids=range(7),
)
def test_differences(before, after, expected):
    assert [(d.kind, d.path, d.before, d.after) for d in differences(before, after)] == expected


@pytest.fixture
def engine():
    graph = chain(a=lambda s: {"log": "a"}, b=lambda s: {"log": s["x"]}, c=lambda s: None)
    with Engine(graph, ":memory:") as engine:
        engine.run({"x": 1}, thread="t")
        yield engine


def test_two_steps(engine):
    found = diff_steps(engine.log, "t", after=2)
    assert (found.steps, found.unchanged) == ((1, 2), ["x"])
    [channel] = found.channels
    assert (channel.channel, channel.versions) == ("log", (2, 3))
    assert [(d.kind, d.path, d.after) for d in channel.differences] == [("added", (1,), 1)]


def test_a_fork_parts_at_its_edit(engine):
    place = engine.state("t", at=1).checkpoint_id
    engine.fork("t", at=1, to="f")
    engine.resume("f", update={"x": 2})
    found = diff_threads(engine.log, "t", "f")
    assert place == f"t@{found.shared}"
    assert [(a and a.nodes, b and b.nodes) for a, b in found.moves] == [
        (None, []),
        (["b"], ["b"]),
        (["c"], ["c"]),
    ]
    assert [channel.channel for channel in found.ends.channels] == ["x", "log"]
    assert diff_threads(engine.log, "t", "f", limit=1).truncated


def test_unrelated_threads_part_where_they_first_differ(engine):
    engine.run({"x": 1}, thread="same")
    engine.run({"x": 2}, thread="other")
    assert diff_threads(engine.log, "t", "same").moves == []
    assert diff_threads(engine.log, "t", "t").moves == []
    assert diff_threads(engine.log, "t", "other").moves[0][1].source == "input"
