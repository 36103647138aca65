"""numpy's scalars, and the containers of `collections`."""

import operator
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import date
from itertools import count
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import pytest

from eventgraph import Channel, Engine, InvalidGraph, InvalidValue, Log, add, append, merge
from tests.core.codec.test_values import store
from tests.engines import chain


@dataclass
class Tally:
    n: int = 0


@pytest.mark.parametrize(
    ("declared", "value", "expected"),
    [
        (float, np.array([1.0, 2.0]).mean(), 1.5),
        (float, np.float32(0.25), 0.25),
        (float, np.float64("nan"), float("nan")),
        (int, np.uint64(2**64 - 1), 2**64 - 1),
        (bool, np.float64(0.9) > 0.5, True),
        (str, np.str_("a"), "a"),
        (date, np.datetime64("2030-01-31"), date(2030, 1, 31)),
        (int | bool | None, np.True_, True),
        (Literal["a", "b"], np.str_("b"), "b"),
        (Annotated[int, msgspec.Meta(gt=0)], np.int8(1), 1),
        (Annotated[float, add], np.float64(2), 2.0),
        (Annotated[list[int], append], np.int64(2), [2]),
        (dict[int, list[float]], {np.int32(1): [np.float16(2)]}, {1: [2.0]}),
        (Tally, Tally(np.int64(3)), Tally(3)),
        (Counter[int], Counter(np.array([7, 7])), Counter({7: 2})),
    ],
)
def test_a_numpy_scalar_is_stored_as_the_declared_plain_type(declared, value, expected, db):
    assert {repr(copy) for copy in store(declared, value, db)} == {repr(expected)}


@pytest.mark.parametrize(
    ("declared", "value", "message"),
    [
        (int, np.float64(1), "expected int, got numpy.float64"),
        (int, np.True_, "expected int, got numpy.bool"),
        (int, np.timedelta64(1, "ns"), "numpy.timedelta64"),
        (date | None, np.datetime64("NaT", "D"), "numpy.datetime64"),
        (float, np.array([1.0]), "numpy.ndarray"),
        (Any, np.True_, r"numpy.bool is stored only where bool is declared.*\.item\(\)"),
        (Counter[str], {"a": 1}, r"expected Counter\[str\], got dict"),
        (dict, Counter("a"), "got Counter"),
        (deque[int], deque(["a"]), r"\[0\]: expected int"),
        (defaultdict[str, int], defaultdict(count().__next__), "default_factory"),
        (defaultdict[str, date], defaultdict(lambda: date.today()), "default_factory"),
        (Annotated[defaultdict[str, int], merge], defaultdict(lambda: 1), "`merge` keeps no"),
    ],
)
def test_what_would_not_come_back_is_refused(declared, value, message, db):
    with pytest.raises(InvalidValue, match=message):
        store(declared, value, db)


CONTAINERS = [
    (Counter[str], Counter("abb")),
    (Counter, Counter({(1, 2): -1, "$": 0.5})),
    (OrderedDict[str, Tally], OrderedDict(b=Tally(), a=Tally(1))),
    (deque[Tally], deque([Tally()])),
    (deque, deque([1, [2]], maxlen=3)),
    (defaultdict[str, list[int]], defaultdict(list, a=[1])),
    (defaultdict[str, int], defaultdict(None, a=1)),
    (defaultdict, defaultdict(set, {1: {2}})),
    (dict | Counter[str], Counter("a")),
    (defaultdict[str, Tally], defaultdict(Tally, a=Tally(1))),
    (list[int] | deque[int], deque([1])),
    (list[Counter[str]], [Counter("a")]),
]


@pytest.mark.parametrize(("declared", "value"), [*CONTAINERS, (Counter | dict, {"a": 1})], ids=str)
def test_a_declared_container_comes_back_as_itself(declared, value, db):
    assert {repr(copy) for copy in store(declared, value, db)} == {repr(value)}


@pytest.mark.parametrize(("declared", "value"), CONTAINERS, ids=str)
def test_a_container_is_an_argument_a_result_and_an_answer(declared, value, open_engine):
    calls = []

    def work(state, ctx):
        result = ctx.effect("echo", lambda *a: calls.append(a) or value, value, returns=declared)
        return {"x": [result, ctx.interrupt(np.int64(1), returns=declared)]}

    engine = open_engine(chain({"x": Channel(list[declared])}, work=work))
    paused = engine.run(thread="t")
    assert repr(engine.resume(paused, value).values["x"]) == repr([value, value])
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("declared", "factory"),
    [
        (Tally, Tally),
        (float, int),
        (int, lambda: 5),
        (list[int], lambda: [0, 0]),
        (defaultdict[str, int], lambda: defaultdict(int)),
        (defaultdict[str, int], lambda: defaultdict(float)),
    ],
)
def test_a_defaultdict_keeps_its_default_when_written_again(declared, factory):
    graph = chain(
        {"x": Channel(defaultdict[str, declared])},
        first=lambda state: {"x": defaultdict(factory)},
        again=lambda state: {"x": state["x"]},
    )
    with Engine(graph, ":memory:") as engine:
        copy = engine.run().values["x"]
    assert repr(copy["new"]) == repr(factory())
    assert isinstance(copy["new"], int) or copy["new"] is not copy["other"]


def test_containers_work_with_reducers_and_as_input(db):
    def slide(old, new):
        old.append(new)
        return old

    def meddle(state):
        state["words"]["z"] = 9
        state["groups"]["a"].append(9)

    schema = {
        "words": Channel(Counter[str], reducer=operator.add),
        "recent": Channel(deque[Tally], reducer=slide, initial=deque(maxlen=1)),
        "groups": Channel(defaultdict[str, list[int]], reducer=merge),
        "given": Channel(OrderedDict[str, date]),
    }
    graph = chain(
        schema,
        a=lambda state: {"words": Counter("ab"), "recent": Tally(1), "groups": {"a": [1]}},
        meddle=meddle,
        b=lambda state: {"words": Counter("a"), "recent": Tally(len(state["groups"]["a"]) + 1)},
    )
    with Engine(graph, db) as engine:
        values = engine.run({"given": {"d": "2030-01-31"}}, thread="t").values
    assert repr(values) == repr(
        {
            "words": Counter("aab"),
            "recent": deque([Tally(2)], maxlen=1),
            "groups": defaultdict(list, a=[1]),
            "given": OrderedDict(d=date(2030, 1, 31)),
        }
    )
    with Log(db, readonly=True) as log:
        assert log.state("t").values["words"] == {"a": 2, "b": 1}


@pytest.mark.parametrize("declared", [Annotated[deque, append], Annotated[defaultdict, merge]])
def test_a_reducer_that_would_lose_a_limit_or_a_factory_is_refused(declared):
    with pytest.raises(InvalidGraph, match="give a function"):
        Engine(chain({"x": Channel(declared)}, a=lambda state: None), ":memory:")
