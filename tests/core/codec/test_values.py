"""Values are exact or refused."""

import enum
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

from eventgraph import Channel, Engine, InvalidValue, LimitExceeded, Log
from tests.capped import run_capped
from tests.engines import chain

T = TypeVar("T")
PARIS = ZoneInfo("Europe/Paris")

UNTYPED = [
    None,
    True,
    1,
    1.0,
    -0.0,
    1e22,
    2**63 - 1,
    -(2**63) - 1,
    2**64,
    float("nan"),
    float("-inf"),
    "nul\0 \u2028 \U0001f600",
    "\ud800 \\ud800 é",
    "\ud83d\ude00",
    b"\xff\x00",
    (),
    (1, [2, (3,)]),
    {1},
    frozenset({(1, "a")}),
    {1: "a", "1": "b", None: "c", (1, 2): "d", 2.5: "e"},
    {"\udfff": 1},
    {"$": "tuple", "v": [1]},
    {"$": "borrowed", "v": {"$": "as"}},
    {"b": 1, "a": 2},
    date(2020, 2, 29),
    time(1, 2, 3, 4, tzinfo=PARIS),
    datetime(2021, 10, 31, 2, 30, tzinfo=PARIS, fold=1),
    datetime(2021, 1, 1, tzinfo=UTC),
    datetime(2021, 1, 1, tzinfo=timezone(timedelta(hours=-5), "EST")),
    datetime(2021, 1, 1, tzinfo=timezone(timedelta(hours=1), "")),
    datetime(2021, 1, 1, tzinfo=timezone(timedelta(hours=1), "\udce9")),
    datetime(2021, 1, 1, 0, 0, 0, 1),
    timedelta(days=-1, microseconds=1),
    Decimal("1.10"),
    Decimal("NaN"),
    UUID(int=7),
    Path("a/\udcff"),
    PurePosixPath("/a"),
    PureWindowsPath("c:/a"),
]


class Color(enum.Enum):
    RED = "red"
    PAIR = (1, 2)


class Level(enum.IntEnum):
    LOW = 1


class Rights(enum.Flag):
    READ = 1
    WRITE = 2


@dataclass
class Line:
    sku: str
    price: Decimal = Decimal(0)


@dataclass
class Twin:
    sku: str
    price: Decimal = Decimal(0)


@dataclass
class Discounted(Line):
    pass


@dataclass(frozen=True)
class Doubled:
    n: int
    seed: InitVar[int] = 0
    derived: int = field(init=False)

    def __post_init__(self, seed):
        object.__setattr__(self, "n", self.n * 2)
        object.__setattr__(self, "derived", seed)


@dataclass
class Tree:
    children: list["Tree"]


@dataclass
class Box(Generic[T]):
    item: T


class Point(msgspec.Struct, frozen=True, tag=True, rename="upper"):
    x: float
    when: datetime | None = None


class Model(pydantic.BaseModel, extra="allow"):
    name: str = pydantic.Field(alias="Name")
    lines: list[Line] = []

    @pydantic.field_validator("name")
    @classmethod
    def shout(cls, name):
        return name + "!"


class Hooked(pydantic.BaseModel, use_enum_values=True):
    notes: dict[str, list[int]]
    color: Color
    url: pydantic.HttpUrl
    id_: int = pydantic.Field(alias="id")
    id: str = pydantic.Field(alias="name")

    def model_post_init(self, context):
        self.notes["a"].append(0)


@dataclass
class Scaled:
    notes: dict[str, list[int]]
    factor: InitVar[int] = 1

    def __post_init__(self, factor):
        self.notes["a"].append(0)
        self.scale = factor


class Pair(NamedTuple):
    left: int
    right: Color


class Order(TypedDict):
    lines: list[Line]
    note: NotRequired[str]


TYPED = [
    (Color, Color.PAIR),
    (Level, Level.LOW),
    (Rights, Rights.READ | Rights.WRITE),
    (Line, Line("a", Decimal("1.50"))),
    (Line | Twin, Twin("a")),
    (list[Line] | list[Twin], [Twin("a")]),
    (Line | dict, {"sku": "a"}),
    (dict | Line, Line("a")),
    (Color | str, "red"),
    (str | Color, Color.RED),
    (int | Level | None, Level.LOW),
    (Doubled, Doubled(2, seed=5)),
    (Tree, Tree([Tree([Tree([])])])),
    (Box[Line], Box(Line("a"))),
    (Point, Point(1.5, datetime(2020, 1, 1, tzinfo=PARIS))),
    (set[Point], {Point(1.0)}),
    (dict[Point, Color], {Point(1.0): Color.RED}),
    (Model, Model(Name="a", lines=[Line("b")], more=(1,))),
    (Pair, Pair(1, Color.RED)),
    (Hooked, Hooked(notes={"a": []}, color=Color.RED, url="http://a.test", id=1, name="s")),
    (Scaled, Scaled({"a": []})),
    (Order, {"lines": [Line("a")]}),
    (tuple[int, Line], (1, Line("a"))),
    (Sequence[Line], (Line("a"),)),
    (Mapping[int, Line], {1: Line("a")}),
    (Literal["a", Color.RED], Color.RED),
    (NewType("Id", int), 3),
    (float, 1),
    (Path, Path("a")),
]


def store(declared, value, db):
    """Write `value` from a node. Gives what the next node, the result and a reopened log have."""
    seen = []
    graph = chain(
        {"x": Channel(declared)},
        write=lambda state: {"x": value},
        read=lambda state: seen.append(state["x"]),
    )
    with Engine(graph, db, durability="normal") as engine:
        result = engine.run(thread="t")
    with Engine(graph, db) as engine:
        return seen[0], result.values["x"], engine.state("t").values["x"]


@pytest.mark.parametrize("value", UNTYPED, ids=ascii)
def test_a_value_without_a_declared_type_comes_back_the_same(value, db):
    copies = store(Any, value, db)
    with Log(db, readonly=True) as log:
        graphless = log.state("t").values["x"]
    assert [repr(copy) for copy in (*copies, graphless)] == [repr(value)] * 4
    assert type(graphless) is type(copies[1]) is type(value)


def test_an_integer_too_long_to_print_comes_back(db):
    assert all(copy == 10**5000 for copy in store(int, 10**5000, db))


@pytest.mark.parametrize(("declared", "value"), TYPED, ids=lambda each: str(each)[:40])
def test_a_class_is_rebuilt_from_the_declared_type(declared, value, db):
    for copy in store(declared, value, db):
        assert copy == value
        assert repr(copy) == repr(value)
    with Log(db, readonly=True) as log:
        assert log.state("t").values["x"] is not None


def test_a_log_without_the_graph_shows_classes_as_plain_data(db):
    store(list[Line | Twin | Color], [Twin("a", Decimal(1)), Color.RED], db)
    with Log(db, readonly=True) as log:
        assert log.state("t").values == {"x": [{"sku": "a", "price": Decimal(1)}, "red"]}


class Text(str):
    pass


@pytest.mark.parametrize(
    ("declared", "value", "path"),
    [
        (Any, {"a": [1, object()]}, "['a'][1]"),
        (Any, Line("a"), ""),
        (Any, [Level.LOW], "[0]"),
        (Any, Text("a"), ""),
        (Any, OrderedDict(a=1), ""),
        (dict, defaultdict(list), ""),
        (Any, deque(), ""),
        (Any, time(tzinfo=timezone(timedelta(microseconds=1))), ""),
        (Any, Pair(1, Color.RED), ""),
        (int, True, ""),
        (deque, [], ""),
        (Scaled, Scaled({"a": []}, factor=10), ""),
        (int, 1.0, ""),
        (str, None, ""),
        (date, datetime(2020, 1, 1), ""),
        (list[int], (1,), ""),
        (list[int] | None, [1, "2"], "[1]"),
        (tuple[int, int], (1,), ""),
        (Literal[1], True, ""),
        (Line, {"sku": "a"}, ""),
        (Line, Discounted("a"), ""),
        (Order, {"lines": [Line("a", 1.5)]}, ".lines[0].price"),
        (Order, {}, ""),
        (Order, {"lines": [], "notes": ""}, ""),
        (Annotated[int, msgspec.Meta(gt=0)], 0, ""),
    ],
)
def test_anything_else_is_refused_with_node_channel_and_path(declared, value, path, db):
    with pytest.raises(InvalidValue, match=r"'write'.*'x'") as caught:
        store(declared, value, db)
    assert (caught.value.node, caught.value.channel, caught.value.path) == ("write", "x", path)


def test_a_cycle_or_extreme_depth_is_refused(db):
    cycle = []
    cycle.append(cycle)
    with pytest.raises(InvalidValue, match="contains itself") as caught:
        store(Any, cycle, db)
    assert isinstance(caught.value, LimitExceeded)


def test_the_deepest_value_allowed_comes_back(db):
    value = 0
    for _ in range(128):
        value = {1: value}
    assert store(Any, value, db)[2] == value


@dataclass
class Sum:
    rest: "Sum | Product | Negated | None"
    kind: Literal["sum"] = "sum"


@dataclass
class Product:
    rest: "Sum | Product | Negated | None"
    kind: Literal["product"] = "product"


@dataclass
class Negated:
    rest: "Sum | Product | Negated | None"
    twice: bool = False


def test_a_deep_tree_of_unions_takes_no_exponential_time():
    code = """
from tests.core.codec.test_values import *
shape, tree = shape_of(Sum | Product | Negated), None
for _ in range(40):
    tree = Product(Negated(tree))
print(shape.decode(shape.encode(tree), Reading()) == tree)
"""
    imports = "from eventgraph.core.codec.untyped import Reading, shape_of"
    assert run_capped(imports + code, memory_mib=1024, cpu_s=20) == ["True"]


def test_a_refused_value_is_not_saved_so_a_mended_node_recovers(open_engine):
    values = iter(["wrong", 1])
    engine = open_engine(chain({"x": Channel(int)}, a=lambda state: {"x": next(values)}))
    with pytest.raises(InvalidValue):
        engine.run(thread="t")
    assert engine.recover("t").values == {"x": 1}


@pytest.mark.parametrize(
    ("declared", "spelled", "value"),
    [
        (
            list[Line],
            [{"sku": "a", "price": "1.5"}, Line("b")],
            [Line("a", Decimal("1.5")), Line("b")],
        ),
        (tuple[Color, set[int]], ["red", [1]], (Color.RED, {1})),
        (dict[int, date], {"1": "2020-01-02"}, {1: date(2020, 1, 2)}),
        (Model, {"name": "a"}, Model(Name="a")),
        (Model, {"Name": "a"}, Model(Name="a")),
        (int, 1200.0, 1200),
        (int | float, 1200.0, 1200.0),
        (Decimal, 19.99, Decimal("19.99")),
        (Path | str, "a", "a"),
        (Path, "a", Path("a")),
    ],
)
def test_input_may_be_the_json_spelling_of_its_type(declared, spelled, value):
    with Engine(chain({"x": Channel(declared)}, a=lambda state: None), ":memory:") as engine:
        assert repr(engine.run({"x": spelled}).values["x"]) == repr(value)


@pytest.mark.parametrize(
    ("declared", "spelled", "message"),
    [
        (date | None, "01/02/2024", "Write it like 2030-01-31"),
        (Decimal, "1.234,50", "Write it like 1234.50"),
        (Decimal, 12345678901234567890.12, "Put it in quotes"),
        (dict[Decimal, int], {"sNaN": 1}, "Write it like"),
        (Level, Decimal("sNaN"), "expected Level"),
        (int, 1.5, "expected int"),
        (int, 1e22, "expected int"),
        (dict[float, str], {"1.5": "a", "1.50": "b"}, "the key 1.5 appears twice"),
    ],
)
def test_input_that_would_need_a_guess_is_refused_with_the_cause(declared, spelled, message):
    graph = chain({"x": Channel(declared)}, a=lambda state: None)
    with Engine(graph, ":memory:") as engine, pytest.raises(InvalidValue, match=message):
        engine.run({"x": spelled})


@pytest.mark.parametrize(("declared", "value"), [(int, "1"), (Line, Twin("a")), (Any, Line("a"))])
def test_wrong_input_is_refused_and_makes_no_thread(declared, value):
    with Engine(chain({"x": Channel(declared)}, a=lambda state: None), ":memory:") as engine:
        with pytest.raises(InvalidValue, match="'x'"):
            engine.run({"x": value})
        assert engine.log.threads() == []


def random_value(rng, depth=0):
    kind = rng.choice([list, tuple, dict, None, None] if depth < 4 else [None])
    if kind is None:
        return rng.choice(UNTYPED)
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind is dict:
        return {rng.choice(["$", "v", "a", 1, None, b"k"]): item for item in items}
    return kind(items)


def test_random_nestings_come_back_the_same(db):
    rng = random.Random(1)
    values = [random_value(rng) for _ in range(500)]
    assert repr(store(Any, values, db)[2]) == repr(values)
