import random
from itertools import islice

import pytest

from eventgraph import END, START, Channel, Command, Engine, Replace, Send, UnknownChannel, append
from eventgraph.debug import blame, blame_items, diff_steps, write_differences, writes_after
from eventgraph.debug.comparison import difference_lines
from tests.cli.shell import Shell
from tests.engine.test_random_graphs import SCHEMA, random_graph, random_write, stream_to_the_end
from tests.engines import chain, graph_of
from tests.stores import store_of


def fan_out():
    graph = graph_of(
        plan=lambda s: Command(sends=[Send("read", {"x": name}) for name in "ab"]),
        read=lambda s: {"log": [s["x"], s["x"].upper()]},
    )
    graph.add_edge(START, "plan")
    return graph


def test_each_write_has_its_step_task_and_version():
    with Engine(fan_out(), ":memory:") as engine:
        engine.run({"log": ["in"]}, thread="t")
        engine.update_state("t", {"log": "late"})
        found = blame(engine.log, "t", "log")
        assert [(w.source, w.step, w.node, w.send, w.version, w.value) for w in found] == [
            ("input", 0, None, None, 1, ["in"]),
            ("step", 1, "read", 0, 2, ["a", "A"]),
            ("step", 1, "read", 1, 3, ["b", "B"]),
            ("update", 1, None, None, 4, "late"),
        ]
        assert blame(engine.log, "t", "log", at=1, limit=2) == found[1:3]
        assert list(writes_after(engine.log, "t", "log", found[0].position)) == found[1:]
        items = blame_items(engine.log, "t", "log", at=1)
        assert [(i.value, i.write.send) for i in items[1:]] == list(
            zip("aAbB", [0, 0, 1, 1], strict=True)
        )
        with pytest.raises(UnknownChannel, match="Did you mean 'log'"):
            blame(engine.log, "t", "logs")


@pytest.mark.parametrize(
    ("channel", "nodes", "expected"),
    [
        (Channel(list, initial=[0]), [[0, 1], [0, 1, 2]], [None, "a", "b"]),
        (Channel(list, reducer=lambda old, new: (old + new)[-3:]), [[1, 2, 3], [4]], list("aab")),
        (Channel(reducer=append), [[1, 2, 3], Replace([1, 9, 3])], list("aba")),
        (Channel(), ["text", [1]], ["b"]),
    ],
)
def test_an_item_belongs_to_the_write_that_first_had_it(channel, nodes, expected):
    graph = chain({"v": channel}, a=lambda s: {"v": nodes[0]}, b=lambda s: {"v": nodes[1]})
    with Engine(graph, ":memory:") as engine:
        engine.run(thread="t")
        items = blame_items(engine.log, "t", "v")
    assert [item.write and item.write.node for item in items] == expected


def test_a_renamed_channel_keeps_its_history(db):
    with Engine(chain({"old": Channel()}, a=lambda s: {"old": 1}), db) as engine:
        engine.run(thread="t")
    with Engine(chain({"new": Channel()}, a=lambda s: {"new": 2}), db) as engine:
        engine.run(thread="t", renames={"old": "new"})
        assert [(w.channel, w.value) for w in blame(engine.log, "t", "new")] == [
            ("old", 1),
            ("new", 2),
        ]


@pytest.mark.parametrize("seed", range(8))
def test_every_version_is_blamed_once_across_snapshots(seed, snapshot_pace):
    snapshot_pace(1)
    rng = random.Random(seed)
    with Engine(random_graph(rng), ":memory:") as engine:
        for _ in range(3):
            list(
                stream_to_the_end(engine, engine.stream(dict([random_write(rng)]), thread="t"), "t")
            )
        log, state = engine.log, engine.state("t")
        versions = [write.version for name in SCHEMA for write in blame(log, "t", name)]
        assert sorted(versions) == list(range(1, state.global_version + 1))
        for name in ("items", "window", "sorted"):
            assert blame(log, "t", name) == list(writes_after(log, "t", name, 0))
            assert [item.value for item in blame_items(log, "t", name)] == state.values[name]


def test_a_long_thread_is_read_only_near_the_writes(snapshot_pace, monkeypatch):
    snapshot_pace(4096)
    graph = chain({"n": Channel(int), "once": Channel()}, count=lambda s: {"n": s["n"] + 1})
    graph.add_conditional_edges("count", lambda s: "count" if s["n"] < 4000 else END)
    with Engine(graph, ":memory:") as engine:
        engine.run({"n": 0, "once": 1}, thread="t", max_steps=5000)
        store, pages = store_of(engine.log), []
        read = store.read
        monkeypatch.setattr(store, "read", lambda *args: pages.append(args) or read(*args))
        assert [w.value for w in blame(engine.log, "t", "once")] == [1]
        assert [w.value for w in blame(engine.log, "t", "n", at=2000, limit=2)] == [1999, 2000]
        assert len(list(islice(writes_after(engine.log, "t", "n", 9000), 2))) == 2
        assert len(pages) < 12  # The whole thread is 16.


WORDS = [f"w{number}" for number in range(6000)]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"a": [1], "b": 2}, {"a": [1, 5]}, ["+ a[1]: 5", "- b: 2"]),
        (WORDS, ["new", *WORDS], ['+ [0]: "new"']),
        (WORDS, [*WORDS[1:], "new"], ['- [0]: "w0"', '+ [5999]: "new"']),
        ([0] * 5000, [1, *[0] * 4998, 2], ["~ [0]: 0 -> 1", "~ [4999]: 0 -> 2"]),
        ("Answer in English.", "Answer in French.", ["~ Answer in [-English-]{+French+}."]),
    ],
)
def test_blame_and_diff_say_what_changed_inside_an_overwritten_value(db, old, new, expected):
    with Engine(chain(a=lambda state: {"x": new}), db) as engine:
        engine.run({"x": old}, thread="t")
        first, second = blame(engine.log, "t", "x")
        (channel,) = diff_steps(engine.log, "t").channels
    assert (write_differences(first), second.before, second.value) == (None, old, new)
    assert write_differences(second) == channel.differences
    assert list(difference_lines(channel.differences)) == expected


def test_the_command_shows_each_change_to_a_long_text(db):
    old = " ".join(WORDS)
    with Engine(
        chain(a=lambda s: {"x": old.replace("w7 ", "").replace("w5990", "z")}), db
    ) as engine:
        engine.run({"x": old}, thread="t")
    cli = Shell(db.parent)
    shown = cli("blame", "t", "x", "--db", db.name).stdout
    assert "w6 [-w7 -]w8" in shown
    assert "w5989 [-w5990-]{+z+} w5991" in shown
    written = cli.lines("blame", "t", "x", "--db", db.name)
    assert [len(write.get("differences", ())) for write in written] == [0, 1]
