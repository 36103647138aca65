"""A model comes back with all that pydantic knows of it, and with its foreign values."""

import enum
from collections import OrderedDict, defaultdict, deque
from datetime import date
from fractions import Fraction
from ipaddress import IPv4Address
from typing import Annotated, Any
from uuid import uuid4

import numpy as np
import pytest
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PlainSerializer,
    RootModel,
    SecretStr,
    create_model,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic_core import core_schema

from eventgraph import Channel, Engine, InvalidValue, Limits, Log, append
from eventgraph.debug import redact, replay
from tests.core.codec.test_values import store
from tests.engines import chain

Vector = Annotated[np.ndarray, BeforeValidator(np.asarray), PlainSerializer(np.ndarray.tolist)]


class Mode(enum.StrEnum):
    FAST = "fast"


class Patch(BaseModel):
    title: str | None = None
    assignee: str | None = None
    id: str = Field(default_factory=lambda: uuid4().hex)


class Loose(BaseModel):
    source: str = Field(None)
    tags: list[str] = ()
    day: date = "2030-01-31"
    mode: str = Mode.FAST
    id: str = Field(default_factory=uuid4)
    parent: "Loose" = None
    modes: list[str] = [Mode.FAST]
    patch: dict = Patch(id="1")


class Embedded(BaseModel, arbitrary_types_allowed=True, frozen=True):
    vectors: list[Vector] = Field(alias="Vectors")
    note: str = None
    score: Annotated[float, PlainSerializer(round)] = 0.25


class Handle:
    def __init__(self, name):
        self.name = name

    def __repr__(self):
        return f"Handle({self.name!r})"


class ByField(BaseModel, arbitrary_types_allowed=True):
    handle: Handle
    doubled: Annotated[int, BeforeValidator(lambda n: n * 2)] = 0

    @field_serializer("handle", when_used="json")
    def write(self, handle):
        return handle.name

    @field_validator("handle", mode="before")
    @classmethod
    def read(cls, given):
        return Handle(given) if isinstance(given, str) else given


class ByModel(BaseModel, arbitrary_types_allowed=True):
    left: Handle
    right: Handle

    @model_serializer
    def write(self):
        return f"{self.left.name}/{self.right.name}"

    @model_validator(mode="before")
    @classmethod
    def read(cls, given):
        return dict(zip(("left", "right"), map(Handle, given.split("/")), strict=True))


class Known(BaseModel, strict=True):
    address: IPv4Address
    share: Fraction


class Code(str):
    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        text = core_schema.plain_serializer_function_ser_schema(str)
        return core_schema.no_info_after_validator_function(cls, handler(str), serialization=text)


class Coded(BaseModel, arbitrary_types_allowed=True, extra="allow"):
    codes: dict[str, Code | None]
    origin: Vector = np.zeros(2)


class Outer(BaseModel):
    patches: list[Patch]
    inner: Embedded | None = None


MODELS = [
    Patch(assignee=None),
    Patch(title="a", id="1"),
    Loose(),
    Loose(source="a", parent=Loose()),
    Embedded(Vectors=[[1.5, float("nan")], [1]]),
    ByField(handle="a", doubled=1),
    ByModel.model_validate("a/b"),
    Known(address=IPv4Address("127.0.0.1"), share=Fraction(1, 3)),
    Coded(codes={"a": "b", "$": None}, more=1),
    RootModel[IPv4Address]("127.0.0.1"),
    Outer(patches=[Patch(title=None)], inner=Embedded(Vectors=[[1]])),
]


def facts(model):
    inner = [facts(patch) for patch in getattr(model, "patches", ())]
    return repr(model), model.model_fields_set, inner


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_a_model_comes_back_as_itself(model, db):
    assert [facts(copy) for copy in store(int | type(model), model, db)] == [facts(model)] * 3


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_a_model_is_an_input_an_argument_a_result_and_an_answer(model, open_engine):
    kind, calls = type(model), []

    def work(state, ctx):
        result = ctx.effect("echo", lambda m: calls.append(m) or m, state["x"][0], returns=kind)
        return {"x": [result, ctx.interrupt(result, returns=kind | None)]}

    graph = chain({"x": Channel(list[kind], reducer=append)}, work=work)
    engine = open_engine(graph)
    values = engine.resume(engine.run({"x": [model]}, thread="t"), model).values
    assert [facts(copy) for copy in values["x"]] == [facts(model)] * 3
    assert len(calls) == 1


def test_a_log_shows_plain_data_which_replays_and_can_be_redacted(db):
    model = ByField(handle="my hunter2secret")
    graph = chain({"x": Channel(ByField)}, write=lambda state: {"x": model})
    with Engine(graph, db) as engine:
        engine.run(thread="t")
    with Log(db) as log:
        assert log.state("t").values == {"x": {"handle": "my hunter2secret", "doubled": 0}}
        assert replay(graph, log, "t").ok
        redact(log, "hunter2secret")
    with Engine(graph, db) as engine:
        assert engine.state("t").values["x"].handle.name == "my [REDACTED]"


def test_a_model_stored_as_its_fields_alone_is_still_the_same_input_and_write(db):
    def graph(declared, value):
        return chain({"x": Channel(declared)}, write=lambda state: {"x": value})

    model = Patch(assignee=None)
    with Engine(graph(dict, dict(model)), db) as engine:  # As format 1 stored every model.
        engine.run({"x": dict(model)}, thread="t")
    with Engine(graph(Patch, model), db) as engine:
        assert replay(graph(Patch, model), engine.log, "t").ok
        assert engine.ensure({"x": model}, thread="t").values["x"].id == model.id


@pytest.mark.parametrize(
    ("declare", "hold"),
    [
        (lambda kind: list[kind | None], lambda model: [model]),
        (lambda kind: deque[kind], lambda model: deque([model], maxlen=2)),
        (lambda kind: OrderedDict[int, kind], lambda model: OrderedDict({0: model})),
        (lambda kind: defaultdict[int, kind], lambda model: defaultdict(None, {0: model})),
    ],
)
def test_such_a_model_outlives_a_change_of_its_fields(declare, hold, db):
    def version(**fields):
        config = {"arbitrary_types_allowed": True}
        return create_model("Doc", __config__=config, v=(Vector, ...), note=(str, None), **fields)

    old = version(gone=(int, 0))
    new = version(id=(str, Field(default_factory=lambda: uuid4().hex)))
    seen = []

    def graph(kind):
        return chain({"x": Channel(declare(kind))}, read=lambda state: seen.append(state["x"][0]))

    with Engine(graph(old), db) as engine:
        engine.run({"x": hold(old(v=[1], gone=0))}, thread="t")
    for _ in range(2):
        with Engine(graph(new), db) as engine:
            engine.run(thread="t")
    assert [(doc.v.tolist(), doc.note, doc.id) for doc in seen[1:]] == [([1], None, seen[1].id)] * 2


def test_a_change_to_a_foreign_value_reaches_no_other_node():
    graph = chain(
        {"x": Channel(Embedded), "seen": Channel(int)},
        meddle=lambda state: state["x"].vectors[0].fill(9),
        read=lambda state: {"seen": state["x"].vectors[0][0]},
    )
    with Engine(graph, ":memory:") as engine:
        assert engine.run({"x": {"Vectors": [[1]]}}).values["seen"] == 1


def test_the_size_limit_counts_what_a_serializer_gives():
    graph = chain({"x": Channel(Embedded)}, a=lambda state: None)
    graph.limits = Limits(value_size=1000)
    with Engine(graph, ":memory:") as engine, pytest.raises(InvalidValue, match="larger than"):
        engine.run({"x": Embedded(Vectors=[np.zeros(1000)])})


def holding(hint, value):
    config = {"arbitrary_types_allowed": True}
    return create_model("Holder", __config__=config, x=(hint, None)).model_construct(x=value)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (holding(Vector, np.float32([1])), "comes back as another value"),
        (holding(SecretStr, SecretStr("a")), "comes back as another value"),
        (holding(Annotated[Handle, PlainSerializer(str)], Handle("a")), "does not validate"),
        (holding(Handle, Handle("a")), "serializer and validator"),
        (holding(int, "1"), "expected int"),
        (holding(Any, Patch()), "declare its type"),
    ],
)
def test_a_value_that_its_serializer_would_change_is_refused(model, message, db):
    with pytest.raises(InvalidValue, match=rf"(?s)at \.x: .*{message}"):
        store(type(model), model, db)
