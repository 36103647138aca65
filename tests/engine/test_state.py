"""Reducers, and state that cannot be changed behind the log."""

import copy
import heapq
import json
import operator
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, TypedDict

import msgspec
import pytest

from eventgraph import (
    END,
    Channel,
    Command,
    FrozenState,
    InvalidValue,
    NodeFailed,
    Replace,
    Send,
    add,
    append,
    merge,
)
from tests.engines import chain, parallel


@dataclass
class Cart:
    items: list[str]


@dataclass(frozen=True)
class Note:
    tags: list[str]


def keep_two(old, new: Note):
    return [*old, new][-2:]


class Reduced(TypedDict):
    total: Annotated[float, add]
    money: Annotated[Decimal, add]
    scores: Annotated[dict[int | str, int], merge]
    both: Annotated[list[str], operator.add]
    best: Annotated[int, max]
    seen: Annotated[set[str], operator.or_]
    notes: Annotated[list[Note], keep_two]


def test_reducers_combine_writes_in_task_order_and_fold_without_the_graph(open_engine):
    def writer(n):
        return lambda state: {
            "total": n + 0.5,
            "money": Decimal("0.10"),
            "scores": {n: n, "last": n},
            "both": [str(n)],
            "best": n % 3,
            "seen": {str(n)},
            "notes": Note([str(n)]),
        }

    engine = open_engine(parallel(Reduced, a=writer(1), b=writer(2), c=writer(3)))
    expected = {
        "total": 7.5,
        "money": Decimal("0.30"),
        "scores": {1: 1, "last": 3, 2: 2, 3: 3},
        "both": ["1", "2", "3"],
        "best": 2,
        "seen": {"1", "2", "3"},
    }
    assert engine.run(thread="t").values == expected | {"notes": [Note(["2"]), Note(["3"])]}
    assert engine.log.state("t").values == expected | {"notes": [{"tags": ["2"]}, {"tags": ["3"]}]}


def test_replace_bypasses_the_reducer_as_one_write(open_engine):
    engine = open_engine(chain(a=lambda s: {"log": [1, 2]}, b=lambda s: {"log": Replace([3])}))
    assert engine.run().output["channels"]["log"] == {"value": [3], "version": 2}


def test_a_custom_reducer_that_only_adds_costs_no_more_than_append(open_engine, tmp_path):
    def size(reducer):
        path = tmp_path / f"{reducer.__name__}.db"
        graph = chain(
            {"log": Channel(list[str], reducer=reducer)}, a=lambda s: {"log": ["x" * 500]}
        )
        graph.add_conditional_edges("a", lambda state: "a" if len(state["log"]) < 300 else END)
        engine = open_engine(graph, path)
        engine.run()
        engine.close()
        return path.stat().st_size

    assert size(lambda old, new: old + new) < 1.25 * size(append)


def test_a_write_that_its_reducer_refuses_is_not_saved(open_engine):
    values, runs = iter(["bad", 2]), []
    schema = {"x": Channel(reducer=operator.add, initial=0)}
    graph = parallel(
        schema, a=lambda s: runs.append(1) or {"x": 1}, b=lambda s: {"x": next(values)}
    )
    engine = open_engine(graph)
    with pytest.raises(NodeFailed, match="reducer of channel 'x'") as caught:
        engine.run(thread="t")
    assert (caught.value.node, type(caught.value.__cause__)) == ("b", TypeError)
    assert (engine.recover("t").values, runs) == ({"x": 3}, [1])


def test_a_reducer_must_give_the_declared_type(open_engine):
    schema = {"x": Channel(int, reducer=lambda old, new: "text")}
    with pytest.raises(InvalidValue, match="reducer of channel 'x'"):
        open_engine(chain(schema, a=lambda state: {"x": 1})).run()


@pytest.mark.parametrize(
    "mutate",
    [
        lambda state: state.update(x=1),
        lambda state: state["log"].append(1),
        lambda state: state["log"][0]["k"].sort(),
        lambda state: state["log"][0].pop("k"),
        lambda state: operator.iadd(state["log"], [1]),
        lambda state: state["x"][0].clear(),
    ],
)
def test_a_mutation_raises_and_says_what_to_return(mutate, open_engine):
    with pytest.raises(NodeFailed, match="Return the change") as caught:
        open_engine(chain(a=mutate)).run({"x": ([1],), "log": [{"k": [2, 1]}]})
    assert isinstance(caught.value.__cause__, FrozenState)


def test_state_is_list_and_dict_to_other_libraries_and_copies_are_free(open_engine):
    def node(state):
        assert json.loads(json.dumps(state)) == msgspec.json.decode(msgspec.json.encode(state))
        mine = copy.deepcopy(state)
        mine["log"][0]["k"].append(2)
        return {"x": [mine["log"], state]}

    result = open_engine(chain(a=node)).run({"log": [{"k": [1]}]})
    assert result.values["x"] == [[{"k": [1, 2]}], {"x": None, "log": [{"k": [1]}]}]


def test_changing_a_value_after_handing_it_over_changes_nothing(open_engine):
    given, returned = [1], [2]
    graph = chain(
        a=lambda state: given.append(0) or {"log": [returned]},
        b=lambda state: returned.append(0),
        c=lambda state: {"log": [state["x"], state["log"][0]]},
    )
    engine = open_engine(graph)
    engine.run({"x": given}, thread="t").values["log"].clear()
    assert engine.state("t").values["log"] == [[2], [1], [2]]


@pytest.mark.parametrize(
    "read",
    [
        lambda state: state,
        dict,
        lambda state: {**state},
        lambda state: state.copy(),
        lambda state: state | {},
        lambda state: dict(state.items()),
        lambda state: dict(zip(state, state.values(), strict=True)),
        lambda state: {key: state.get(key) for key in state},
    ],
)
def test_each_task_gets_mutable_objects_of_its_own(read, open_engine):
    def change(state):
        values = read(state)
        values["cart"].items.append("b")
        values["tags"][0].add("b")
        return {"log": [len(state["cart"].items), len(state["tags"][0])]}

    schema = {"cart": Channel(Cart), "tags": Channel(), "log": Channel(reducer=append)}
    result = open_engine(chain(schema, a=change, b=change)).run(
        {"cart": Cart(["a"]), "tags": [{"a"}]}
    )
    assert result.values == {"cart": Cart(["a"]), "tags": [{"a"}], "log": [2, 2, 2, 2]}


def test_frozen_objects_are_shared_and_frozen_inside(open_engine):
    seen = []

    def node(state):
        seen.append(state["notes"][0])
        return {"notes": Note([])}

    graph = chain({"notes": Channel(list[Note], reducer=append)}, a=node, b=node)
    open_engine(graph).run({"notes": [Note(["a"])]})
    assert seen[0] is seen[1]
    with pytest.raises(FrozenState):
        seen[0].tags.append("b")


def test_a_sends_input_goes_through_a_custom_reducer_privately(open_engine):
    schema = {"n": Channel(int, reducer=operator.add), "log": Channel(reducer=append)}
    graph = chain(
        schema, a=lambda s: Command(update={"n": 1}, sends=[Send("w", {"n": n}) for n in (10, 20)])
    )
    graph.add_node("w", lambda state: {"log": state["n"]})
    assert open_engine(graph).run().values == {"n": 1, "log": [11, 21]}


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("done", "Return None, a dict"),
        ([Send("a")], r"Command\(sends"),
        (Command(update=[1]), "pairs"),
    ],
)
def test_a_wrong_kind_of_result_says_what_to_return(returned, message, open_engine):
    with pytest.raises(InvalidValue, match=message):
        open_engine(chain(a=lambda state: returned)).run()


def test_a_reducer_counts_inside_an_optional_too(open_engine):
    schema = TypedDict("Schema", {"log": Annotated[list[int], append] | None})  # noqa: UP013
    result = open_engine(chain(schema, a=lambda state: {"log": [2]})).run({"log": [1]})
    assert result.values["log"] == [1, 2]


def test_a_node_may_hand_back_the_whole_state(open_engine):
    schema = {"a": Channel(int), "unwritten": Channel(str)}
    result = open_engine(chain(schema, n=lambda state: {**state, "a": 2})).run()
    assert result.values == {"a": 2, "unwritten": None}


def test_a_heap_operation_on_state_reaches_no_other_task(open_engine):
    def pop(state):
        return {"log": heapq.heappop(state["x"])}

    assert open_engine(chain(a=pop, b=pop)).run({"x": [1, 2]}).values["log"] == [1, 1]
