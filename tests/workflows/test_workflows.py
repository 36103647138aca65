"""A function as a graph: its input, its result, and what is at hand inside it."""

import asyncio
from dataclasses import dataclass

import eventgraph
from eventgraph import step, workflow
from eventgraph.debug import replay


@dataclass
class Order:
    item: str
    count: int = 1


def test_a_workflow_pauses_and_goes_on_under_another_engine_with_its_types(any_engine):
    made = []

    @step
    def double(order: Order) -> Order:
        made.append(order)
        return Order(order.item, order.count * 2)

    @workflow
    async def buy(order: Order, *, note="none") -> list[Order]:
        doubled = await asyncio.to_thread(double, order)
        return [order, doubled] if eventgraph.interrupt(note, returns=bool) else []

    asked = any_engine(buy).run({"order": {"item": "tea"}}, thread="t")
    assert asked.interrupt_value == "none"
    engine = any_engine(buy)
    assert engine.resume(asked, True).values["result"] == [Order("tea"), Order("tea", 2)]
    assert made == [Order("tea")]
    assert replay(buy, engine.log, "t").ok
