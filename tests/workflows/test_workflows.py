"""A function as a graph: its input, its result, and what is at hand inside it."""

from __future__ import annotations

import asyncio
import runpy
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

import eventgraph
from eventgraph import (
    Channel,
    Context,
    Engine,
    GraphChanged,
    IncompleteRun,
    InvalidArgument,
    InvalidGraph,
    InvalidValue,
    Log,
    NodeFailed,
    Worker,
    append,
    arun_graph,
    run_graph,
    step,
    workflow,
)
from eventgraph.debug import replay
from tests.engines import chain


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


def test_hints_may_name_a_local_class_or_one_that_only_a_type_checker_has(open_engine):
    class City(BaseModel):
        name: str

    @workflow
    def visit(city: City, /, guide: Unknown = None) -> City:  # noqa: F821
        return City(name=city.name + guide)

    result = open_engine(visit).run({"city": {"name": "Os"}, "guide": "lo"})
    assert result.values["result"] == City(name="Oslo")


def test_a_workflow_may_change_its_arguments_and_gets_them_anew_after_a_pause(open_engine):
    @workflow
    def chat(messages: list[dict]):
        messages[0]["seen"] = messages[0].get("seen", 0) + 1
        messages.append({"text": eventgraph.interrupt("Say?")})
        return messages

    engine = open_engine(chat)
    result = engine.resume(engine.run({"messages": [{}]}), "hi")
    assert result.values["result"] == [{"seen": 1}, {"text": "hi"}]


def test_a_second_run_is_a_new_call_that_inherits_no_argument_or_result(open_engine):
    @workflow
    def greet(name: str, greeting: str = "Hello") -> str:
        return f"{greeting} {name}{eventgraph.interrupt('End with?')}"

    engine = open_engine(greet)
    first = engine.resume(engine.run({"name": "Ann", "greeting": "Hi"}, thread="t"), "!")
    assert first.values["result"] == "Hi Ann!"
    with pytest.raises(InvalidValue, match="needs 'name'"):
        engine.run({}, thread="t")
    assert engine.run({"name": "Bo"}, thread="t").values["result"] is None
    assert engine.resume("t", ".").values["result"] == "Hello Bo."
    assert engine.ensure({"name": "Bo"}, thread="t").values["result"] == "Hello Bo."
    assert replay(greet, engine.log, "t").ok


def test_a_default_that_cannot_be_stored_is_passed_as_it_is(open_engine):
    lock = threading.Lock()

    @workflow
    def guarded(ctx: Context, guard=lock, limit: int | None = 3):
        return [guard is lock, limit, ctx.thread]

    assert open_engine(guarded).run({"limit": None}, thread="t").values["result"] == [
        True,
        None,
        "t",
    ]


def test_a_paused_run_keeps_the_default_that_it_began_with(open_engine):
    def version(default):
        @workflow
        def pay(amount=default):
            eventgraph.interrupt("Go?")
            return amount

        return pay

    open_engine(version(1)).run(thread="t")
    engine = open_engine(version(2))
    assert engine.resume("t", True).values["result"] == 1
    engine.run(thread="t")
    assert engine.resume("t", "again").values["result"] == 2


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda *items: 0, "list or a dict"),
        (lambda result: 0, "Rename"),
        (lambda self: 0, "instance"),
    ],
)
def test_parameters_that_cannot_be_channels_are_refused(function, advice):
    with pytest.raises(InvalidGraph, match=advice):
        Engine(workflow(function), ":memory:")


def test_a_method_is_a_workflow_of_its_object(open_engine):
    @dataclass
    class Shop:
        price: int

        @workflow
        def quote(self, count: int) -> int:
            return self.price * count

    assert open_engine(Shop(3).quote).run({"count": 2}).values["result"] == Shop(2).quote(3) == 6


def test_time_ids_and_chance_are_the_same_after_a_sleep(open_engine, clock):
    drawn = []

    @workflow
    def nap():
        drawn.append((eventgraph.now(), eventgraph.uuid(), eventgraph.random()))
        eventgraph.sleep(3600)

    assert open_engine(nap).run(thread="t", park=True).status == "sleeping"
    clock.move(3601)
    assert open_engine(nap).resume("t").status == "completed"
    assert drawn[0] == drawn[1]


def test_outside_a_run_all_is_plain_but_a_question():
    @workflow
    async def total(count, ask=False):
        await eventgraph.asleep(0)
        eventgraph.progress("on the way")
        return (
            eventgraph.interrupt("Sure?") if ask else [step(abs)(count), eventgraph.uuid().version]
        )

    assert asyncio.run(total(-2)) == [2, 4]
    with pytest.raises(InvalidArgument, match="outside a run"):
        asyncio.run(total(1, ask=True))


def test_workflows_that_are_called_side_by_side_ask_their_own_questions(open_engine):
    priced = []

    @step
    async def price(item):
        priced.append(item)
        return len(item)

    @workflow
    async def buy(item):
        return await price(item) * eventgraph.interrupt(f"How many {item}?")

    @workflow
    async def shop():
        return await asyncio.gather(buy("figs"), buy("lemons"))

    result = open_engine(shop).run(thread="t")
    while result.interrupted:
        result = open_engine(shop).resume(result, 2 if "figs" in result.interrupt_value else 3)
    assert (result.values["result"], sorted(priced)) == ([8, 18], ["figs", "lemons"])


def _orders(ran, broken=()):
    def first(state):
        ran.append("first")
        return {"orders": Order(state["item"])}

    def second(state, ctx):
        if broken:
            raise OSError("down")
        return {"orders": Order("more", ctx.interrupt("How many?"))}

    schema = {
        "item": Channel(str),
        "orders": Channel(list[Order], reducer=append),
        "note": Channel(str),
    }
    return chain(schema, first=first, second=second)


def _calling(graph, kind):
    def outer():
        values = run_graph(graph, {"item": "tea"})
        return [values["orders"][1].count, values["note"], eventgraph.interrupt("And?")]

    async def aouter():
        values = await arun_graph(graph, {"item": "tea"})
        return [values["orders"][1].count, values["note"], eventgraph.interrupt("And?")]

    return workflow(outer if kind == "sync" else aouter)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_graph_that_a_workflow_runs_fails_asks_and_goes_on_where_it_was(open_engine, kind):
    ran, broken = [], [True]
    outer = _calling(_orders(ran, broken), kind)
    with pytest.raises(NodeFailed, match="down"):
        open_engine(outer).run(thread="t")
    broken.clear()
    assert open_engine(outer).recover("t").interrupt_value == "How many?"
    assert open_engine(outer).resume("t", 5).interrupt_value == "And?"
    engine = open_engine(outer)
    assert engine.resume("t", "done").values["result"] == [5, None, "done"]
    assert ran == ["first"]
    assert replay(outer, engine.log, "t").ok


def test_the_step_limit_pauses_a_workflow_inside_its_graph(open_engine):
    graph = chain(
        a=lambda state: {"log": 1}, b=lambda state: {"log": 2}, c=lambda state: {"log": 3}
    )
    engine = open_engine(workflow(name="outer")(lambda: run_graph(graph)["log"]))
    assert engine.run(thread="t", max_steps=2).status == "step_limit"
    assert engine.resume("t").values["result"] == [1, 2, 3]


def test_a_graph_runs_outside_any_run_and_an_exit_is_no_result():
    assert run_graph(chain(a=lambda state: {"x": state["x"] + 1}), {"x": 1})["x"] == 2
    with pytest.raises(IncompleteRun, match="failure_exit"):
        run_graph(chain(a=(lambda state: None, {"failure_exit": "no"})))


def test_a_workflow_is_a_subgraph_too(open_engine):
    graph = chain(double=(workflow(lambda x: x * 2), {"output_map": {"result": "x"}}))
    assert open_engine(graph).run({"x": 4}).values["x"] == 8


_PROGRAM = """
import eventgraph

WORD = {word!r}

@eventgraph.workflow
def main(name: str) -> str:
    return WORD + name
"""


def _program(folder, word):
    (path := folder / f"{word}.py").write_text(_PROGRAM.format(word=word))
    return runpy.run_path(str(path))["main"]


def test_a_worker_leaves_the_threads_of_a_namesake_alone(tmp_path, db):
    with Log(db) as log:
        hello, bye = (Engine(_program(tmp_path, word), log) for word in ("hello", "bye"))
        hello.submit({"name": "!"}, thread="h")
        bye.submit({"name": "!"}, thread="b")
        Worker(hello).run(drain=True)
        assert (log.state("h").values["result"], log.state("b").status) == ("hello!", "submitted")


def test_ensure_does_not_give_the_result_of_another_workflow(open_engine):
    open_engine(workflow(name="buy")(lambda x: 1)).ensure({"x": 0}, thread="t")
    sell = open_engine(workflow(name="sell")(lambda x: 2))
    with pytest.raises(GraphChanged, match="not by workflow 'sell'"):
        sell.ensure({"x": 0}, thread="t")
    assert sell.ensure({"x": 0}, thread="t", renames={"buy": "sell"}).values["result"] == 1


def test_the_command_runs_a_workflow(tmp_path, db):
    _program(tmp_path, "hello")
    command = [
        "run",
        f"{tmp_path / 'hello.py'}:main",
        "--input",
        '{"name": "!"}',
        "--thread",
        "t",
        "--db",
        db,
    ]
    subprocess.run([sys.executable, "-m", "eventgraph", *command], check=True, capture_output=True)
    with Log(db) as log:
        assert log.state("t").values["result"] == "hello!"


def test_a_called_workflow_keeps_its_own_retry(open_engine):
    divisors = [2, 0]

    @workflow(retry=eventgraph.Retry(pause=0))
    async def share(total: int) -> Order:
        return Order("tea", total // divisors.pop())

    @workflow
    async def outer():
        return (await share(6)).count

    assert open_engine(outer).run().values["result"] == 3
