"""Closing an engine while it runs: what has acted is recorded, and nothing more acts."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from eventgraph import AsyncEngine, Engine, Log, RunCancelled, StorageError
from eventgraph.agents import TypedAgent, create_react_graph
from eventgraph.models import ScriptedProvider, ToolCall
from tests.engines import chain, is_closing
from tests.waiting import until


class Bank:
    """A payment takes until `free` is set."""

    def __init__(self):
        self.began, self.free, self.paid = threading.Event(), threading.Event(), []

    def pay(self, amount: int) -> int:
        self.began.set()
        self.free.wait(60)
        self.paid.append(amount)
        return amount

    async def apay(self, amount):
        return await asyncio.to_thread(self.pay, amount)

    def graph(self, kind):
        def node(state, ctx):
            return {"log": [ctx.effect("pay", self.pay, amount) for amount in (1, 2)]}

        async def anode(state, ctx):
            return {"log": [await ctx.aeffect("pay", self.apay, amount) for amount in (1, 2)]}

        return chain(a=node if kind == "sync" else anode)


def close_during_a_payment(driver, graph, location, bank, input=None, **options):
    """The payment ends once the engine has begun to close, unless it has a time-out."""

    def release(engine):
        until(lambda: is_closing(engine))
        if not options:
            bank.free.set()

    async def main():
        engine = AsyncEngine(graph, location)
        running = asyncio.create_task(engine.run(input, thread="t"))
        await asyncio.to_thread(bank.began.wait, 60)
        await asyncio.gather(engine.close(**options), asyncio.to_thread(release, engine))
        bank.free.set()
        await running

    def blocking():
        engine = Engine(graph, location)
        with ThreadPoolExecutor() as pool:
            running = pool.submit(engine.run, input, thread="t")
            bank.began.wait(60)
            pool.submit(release, engine)
            engine.close(**options)
            bank.free.set()
            running.result()

    with pytest.raises(RunCancelled, match="recover"):
        asyncio.run(main()) if driver == "async" else blocking()
    with Log(location) as log:
        assert log.state("t").status == "cancelled"


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("driver", ["sync", "async"])
@pytest.mark.sampled
def test_the_effect_in_flight_is_recorded_and_the_next_does_not_begin(driver, kind, location):
    bank = Bank()
    close_during_a_payment(driver, bank.graph(kind), location, bank)
    assert bank.paid == [1]
    with Engine(bank.graph(kind), location) as engine:
        assert engine.recover("t").values["log"] == bank.paid == [1, 2]


@pytest.mark.parametrize("driver", ["sync", "async"])
@pytest.mark.sampled
def test_an_effect_that_outlasts_the_time_out_is_in_doubt(driver, location):
    bank = Bank()
    close_during_a_payment(driver, bank.graph("sync"), location, bank, timeout=0)
    with Engine(bank.graph("sync"), location) as engine:
        assert [each.kind for each in engine.recover("t").interrupts] == ["effect"]


@pytest.mark.parametrize("driver", ["sync", "async"])
def test_a_subagents_tool_is_recorded_too(driver, location):
    bank = Bank()
    payments = [ToolCall("pay", {"amount": amount}) for amount in (1, 2)]
    clerk = TypedAgent("clerk", "Pays.", tools=[bank.pay])
    model = ScriptedProvider(
        [
            ToolCall("task", {"subagent_type": "clerk", "description": "Pay."}),
            *payments,
            "Paid.",
            "Done.",
        ]
    )
    graph = create_react_graph(model, subagents=[clerk])
    close_during_a_payment(driver, graph, location, bank, {"messages": "Go."})
    assert bank.paid == [1]
    with Engine(graph, location) as engine:
        assert (engine.recover("t").output["final_response"], bank.paid) == ("Done.", [1, 2])


def test_closing_from_inside_an_effect_records_it(location):
    """As a signal handler does, which Python runs in the middle of whatever is running."""
    paid = []

    def pay():
        engine.close()
        paid.append(5)

    graph = chain(a=lambda state, ctx: ctx.effect("pay", pay))
    engine = Engine(graph, location)
    with pytest.raises(RunCancelled):
        engine.run(thread="t")
    with pytest.raises(StorageError, match="closed"):
        engine.state("t")
    with Engine(graph, location) as later:
        assert (later.recover("t").status, paid) == ("completed", [5])
