"""Past a limit comes `LimitExceeded`, and the thread stays usable."""

import re
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pytest
from msgspec import Struct

from eventgraph import (
    Channel,
    Command,
    Engine,
    InvalidArgument,
    LimitExceeded,
    Limits,
    NodeFailed,
    Send,
    append,
)
from tests.engines import chain, parallel


def limited(graph, **limits):
    graph.limits = Limits(**limits)
    return graph


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_a_runaway_is_stopped_within_a_cap_on_memory_and_time(tmp_path, pytestconfig):
    from tests.engine.runaway import RUNAWAYS

    command = [sys.executable, "-m", "tests.engine.runaway", tmp_path / "log.db"]
    ran = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert ran.stdout.splitlines() == [f"{name}: completed" for name in RUNAWAYS], ran.stderr


@dataclass
class Page:
    text: str


class Note(Struct, omit_defaults=True):
    text: str
    author: str = "nobody"


class TaggedNote(Note, tag="note"):
    pass


@pytest.mark.parametrize(
    ("kind", "largest", "larger"),
    [
        (str, "a" * 100, "a" * 101),
        (bytes, b"a" * 100, b"a" * 101),
        (int, 2**799, 2**807),
        (Decimal, Decimal("1" * 100), Decimal("1" * 101)),
        (Path, Path("a" * 100), Path("a" * 101)),
        (list[int], [0] * 12, [0] * 13),
        (dict[str, str], {"a" * 42: "b" * 42}, {"a" * 43: "b" * 42}),
        (Page, Page("a" * 92), Page("a" * 93)),
        (Note, Note("a" * 92), Note("a" * 93)),
        (list[Note], [Note("a" * 75, "b")], [Note("a" * 76, "b")]),
        (TaggedNote, TaggedNote("a" * 80), TaggedNote("a" * 81)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_size_of_a_value(kind, largest, larger):
    graph = limited(chain({"x": Channel(kind)}, idle=lambda state: None), value_size=100)
    with Engine(graph, ":memory:") as engine:
        assert engine.run({"x": largest}, thread="t").values == {"x": largest}
        with pytest.raises(LimitExceeded, match=r"channel 'x'.*100 bytes.*value_size") as caught:
            engine.run({"x": larger}, thread="t")
        assert caught.value.limit == 100
        assert engine.state("t").values == {"x": largest}


def test_the_depth_of_a_value():
    with Engine(limited(chain(idle=lambda state: None), value_depth=2), ":memory:") as engine:
        assert engine.run({"x": [[1]]}).values["x"] == [[1]]
        with pytest.raises(LimitExceeded, match="more than 2 deep"):
            engine.run({"x": [[[1]]]})


def test_what_a_reducer_makes_is_bounded():
    schema = {"x": Channel(reducer=lambda old, new: new * 60, initial="")}
    graph = limited(chain(schema, write=lambda state: {"x": "ab"}), value_size=100)
    with Engine(graph, ":memory:") as engine, pytest.raises(LimitExceeded, match="reducer"):
        engine.run()


def test_a_list_may_grow_past_the_size_and_still_be_passed_to_an_effect():
    graph = chain(
        {"log": Channel(reducer=append), "x": Channel()},
        count=lambda state, ctx: {"x": ctx.effect("count", len, state["log"])},
    )
    with Engine(limited(graph, value_size=500), ":memory:") as engine:
        for turn in range(10):
            result = engine.run({"log": [{"text": str(turn) * 100}]}, thread="t")
    assert result.values["x"] == 10


def test_an_answer_that_is_too_large_leaves_the_question_open():
    graph = limited(chain(ask=lambda state, ctx: {"x": ctx.interrupt("?")}), value_size=100)
    with Engine(graph, ":memory:") as engine:
        engine.run(thread="t")
        with pytest.raises(LimitExceeded):
            engine.resume("t", "a" * 101)
        assert engine.resume("t", "a").values["x"] == "a"


def test_the_sends_of_a_step_count_together(tmp_path):
    def fan_out(state):
        return Command(sends=[Send("work")] * 2)

    graph = parallel(first=fan_out, second=fan_out)
    graph.add_node("work", lambda state: {"log": 1})
    with Engine(limited(graph, sends=3), tmp_path / "log.db") as engine:
        with pytest.raises(LimitExceeded, match=r"'second'.*3 Sends"):
            engine.run(thread="t")
        with Engine(limited(graph, sends=4), engine.log) as raised:
            assert raised.recover("t").values["log"] == [1] * 4


def tower(floors):
    graph = chain(top=lambda state: {"x": "reached"})
    for _ in range(floors):
        graph = chain(inner=graph)
    return graph


def test_the_depth_of_subgraphs():
    with Engine(tower(32), ":memory:") as engine:
        assert engine.run().values["x"] == "reached"
    with pytest.raises(LimitExceeded, match="more than 32 deep"):
        Engine(tower(5000), ":memory:")
    with Engine(limited(tower(40), subgraph_depth=40), ":memory:") as engine:
        assert engine.run().values["x"] == "reached"


def test_a_subgraph_is_held_to_its_hosts_limits():
    with Engine(limited(tower(2), value_size=3), ":memory:") as engine:
        with pytest.raises(LimitExceeded) as caught:
            engine.run()
        assert caught.value.node == "top"


@pytest.mark.parametrize("limits", [{"sends": 0}, {"value_size": 1e6}, {"value_depth": 129}])
def test_a_limit_that_cannot_hold_is_refused(limits):
    with pytest.raises(InvalidArgument, match=next(iter(limits))):
        Limits(**limits)


def test_a_long_exception_is_stored_with_its_two_ends(open_engine):
    def fail(state):
        raise ValueError("first" + "a" * 10**6 + "last")

    engine = open_engine(chain(fail=fail))
    with pytest.raises(NodeFailed) as caught:
        engine.run(thread="t")
    assert len(str(caught.value.__cause__)) == 10**6 + 9
    fault = engine.state("t").error
    assert re.fullmatch(r"firsta+\n\(900,009 characters are left out\)\na+last", fault.message)
    assert "in fail" in fault.traceback
    assert len(fault.traceback) < 101_000
