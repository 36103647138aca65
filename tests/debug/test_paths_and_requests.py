"""Blame along a path inside a value, and the model requests of two threads."""

from dataclasses import dataclass

import pytest
from msgspec import UNSET

from eventgraph import Channel, Engine, InvalidArgument, UnknownChannel, append
from eventgraph.agents import create_react_graph
from eventgraph.debug import blame, blame_items, diff_threads
from eventgraph.models import ScriptedProvider, ToolCall
from tests.cli.shell import Shell
from tests.engines import chain


@dataclass(frozen=True)
class Tax:
    parts: tuple[int, ...]


@pytest.fixture
def log(tmp_path):
    def writing(tax, **rest):
        return lambda state: {"terms": {"tax": tax, **rest}, "a.b": [{"n": len(state["a.b"])}]}

    graph = chain(
        {"terms": Channel(dict[str, Tax | int]), "a.b": Channel(list, reducer=append)},
        first=writing(Tax((1,)), days=1),
        other=writing(Tax((1,)), days=2),
        grows=writing(Tax((1, 2))),
        last=writing(Tax((1, 2)), fee=3),
    )
    with Engine(graph, tmp_path / "eventgraph.db") as engine:
        engine.run(thread="t")
        yield engine.log


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("terms.tax.parts", [("first", (1,)), ("grows", (1, 2))]),
        ("terms.tax.parts[1]", [("grows", 2)]),
        ('terms["tax"].parts.0', [("first", 1)]),
        ("terms.days", [("first", 1), ("other", 2), ("grows", UNSET)]),
        ("a.b[2].n", [("grows", 2)]),
        ("a.b[-1].n", [("first", 0), ("other", 1), ("grows", 2), ("last", 3)]),
    ],
)
def test_blame_lists_only_the_writes_that_changed_the_path(log, path, expected):
    assert [(write.node, write.value) for write in blame(log, "t", path)] == expected
    assert [write.node for write in blame(log, "t", path, limit=1)] == [expected[-1][0]]


def test_items_at_a_path(log):
    items = blame_items(log, "t", "terms.tax.parts")
    assert [(item.value, item.write.node) for item in items] == [(1, "first"), (2, "grows")]


def test_a_wrong_path_is_refused(log):
    with pytest.raises(InvalidArgument, match="Did you mean 'parts'"):
        blame(log, "t", "terms.tax.part")
    with pytest.raises(InvalidArgument, match="not a path"):
        blame(log, "t", "terms[tax")
    with pytest.raises(UnknownChannel, match="Did you mean 'terms'"):
        blame(log, "t", "term.tax")


def test_the_command_shows_a_removal(log, tmp_path):
    cli = Shell(tmp_path)
    assert cli("blame", "t", "terms.days").stdout.splitlines()[-1].endswith("- 2")
    last = cli.lines("blame", "t", "terms.days")[-1]
    assert (last["path"], last["before"], "value" in last) == (["days"], 2, False)


def test_diff_shows_each_difference_of_the_requests_once(tmp_path):
    def look() -> str:
        return "sunny"

    for tone in ("kind", "curt"):
        provider = ScriptedProvider([ToolCall("look", id=tone), "Sunny."])
        with Engine(create_react_graph(provider, [look]), tmp_path / "eventgraph.db") as engine:
            engine.run({"messages": f"Be {tone}."}, thread=tone)
            if tone == "curt":
                (found,) = diff_threads(engine.log, "kind", "curt").requests
                assert diff_threads(engine.log, "kind", "kind").requests == []
    assert [(d.path, d.after) for d in found.differences] == [
        (("messages", 0, "content"), "Be curt.")
    ]
    shown = Shell(tmp_path)("diff", "kind", "curt").stdout
    assert "differ, at kind step 1 and curt step 1:\n~ messages[0].content: Be [-kind-]" in shown
