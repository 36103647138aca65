"""Results, states and events as JSON."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any, TypedDict

import msgspec
import pytest
from pydantic import BaseModel

import eventgraph as eg
from eventgraph import Engine, to_data
from eventgraph.agents import create_react_graph
from eventgraph.models import ScriptedProvider
from tests.engines import chain


@dataclass
class Line:
    price: Decimal


class Order(BaseModel):
    placed: datetime


class Rich(TypedDict):
    order: Order
    lines: list[Line]
    other: Any


def strict(data):
    """As a web framework writes it."""
    return json.loads(json.dumps(data, allow_nan=False, ensure_ascii=False).encode())


def test_every_kind_of_value_becomes_plain_json():
    other = {(1, 2): b"\xff", 3: {float("nan")}, "path": PurePosixPath("/a"), "odd": "\ud800"}
    order = Order(placed=datetime(2030, 1, 2, tzinfo=UTC))
    update = {"order": order, "lines": [Line(Decimal("1.10"))], "other": other}
    with Engine(chain(Rich, a=lambda state: update), ":memory:") as engine:
        *events, step, end = engine.stream(thread="t")
        expected = {
            "order": {"placed": "2030-01-02T00:00:00Z"},
            "lines": [{"price": "1.10"}],
            "other": {"[1,2]": "/w==", "3": ["nan"], "path": "/a", "odd": "\\ud800"},
        }
        assert strict(to_data(end))["result"]["values"] == expected
        assert strict(to_data(step))["state"] == expected
        assert strict(to_data(engine.state("t")))["values"] == expected
        assert [each["type"] for each in to_data(events)] == ["NodeStarted", "NodeCompleted"]
        assert not any("state" in each for each in to_data(events))
        assert strict(
            to_data([engine.log.threads(), engine.log.history("t"), engine.log.events("t")])
        )
    with pytest.raises(eg.InvalidValue, match="no JSON form"):
        to_data(object())


def test_an_error_has_no_traceback():
    graph = chain(a=(lambda state: 1 / 0, {"retry": eg.Retry(2, 0)}))
    with Engine(graph, ":memory:") as engine:
        events = []
        with pytest.raises(eg.NodeFailed) as raised:
            events.extend(engine.stream(thread="t"))
        data = strict(to_data([*events, engine.state("t"), raised.value]))
    assert (
        data[1]["error"]
        == data[-2]["error"]
        == {"type": "ZeroDivisionError", "message": "division by zero"}
    )
    assert (data[-1]["type"], data[-1]["node"]) == ("NodeFailed", "a")
    assert __file__ not in json.dumps(data)
    assert isinstance(events[1].cause, ZeroDivisionError)
    assert json.dumps(msgspec.to_builtins(events))


def test_msgspec_takes_an_agents_results_and_events_too():
    with Engine(create_react_graph(ScriptedProvider(["Hello."])), ":memory:") as engine:
        events = list(engine.stream({"messages": "Hi"}))
    for data in (to_data(events), msgspec.to_builtins(events)):
        assert strict(data)[-1]["type"] == "Completed"
        assert strict(data)[-1]["result"]["values"]["messages"][-1]["content"] == "Hello."
