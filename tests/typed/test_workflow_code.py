"""Workflows and steps keep their types. As with the other user code, `make lint` checks it."""

import asyncio
from datetime import datetime
from typing import assert_type

import pytest

import eventgraph
from eventgraph import Engine, Retry, step, workflow


@step
def price(item: str, *, count: int = 1) -> int:
    return len(item) * count


@step(repeatable=True, retry=Retry())
async def describe(item: str) -> str:
    return item.title()


@workflow(name="buy")
async def buy(item: str) -> str:
    assert_type(eventgraph.now(), datetime)
    count = assert_type(eventgraph.interrupt("How many?", returns=int), int)
    return f"{assert_type(await describe(item), str)}: {assert_type(price(item, count=count), int)}"


class Shop:
    @step
    def stock(self, item: str) -> int:
        return 2

    @workflow
    def worth(self, item: str) -> int:
        return assert_type(self.stock(item), int) * price(item)


def test_a_typed_workflow_runs() -> None:
    with Engine(buy, ":memory:") as engine:
        assert engine.resume(engine.run({"item": "tea"}), 2).values["result"] == "Tea: 6"
    assert assert_type(Shop().worth("tea"), int) == 6


def test_wrong_calls_are_caught_before_they_run() -> None:
    with pytest.raises(TypeError):
        price(name="tea")  # type: ignore[call-arg]
    with pytest.raises(TypeError):
        asyncio.run(buy())  # type: ignore[call-arg]
