"""What a node may rely on when it runs again: the same branches, winners and answers."""

import asyncio
import threading
from contextlib import suppress

import pytest

import eventgraph as eg
from eventgraph import NodeFailed
from eventgraph.debug import replay
from tests.engines import chain

# The engine's own errors stick.


@pytest.mark.parametrize("nested", [False, True])
def test_a_task_that_swallows_effect_changed_fails_and_does_no_more(open_engine, nested):
    amounts, done = [5], []

    def node(state, ctx):
        def pay():
            with suppress(Exception):
                ctx.effect("pay", done.append, amounts[0])
            if amounts == [5]:
                ctx.interrupt("Go on?")

        ctx.effect("outer", pay) if nested else pay()
        ctx.effect("after", done.append, "after")

    engine = open_engine(chain(n=node))
    engine.run(thread="t")
    amounts[0] = 6
    for call in (lambda: engine.resume("t", True), lambda: engine.recover("t")):
        with pytest.raises(NodeFailed) as failed:
            call()
        assert type(failed.value.__cause__) is eg.EffectChanged
    assert done == [5]


def test_a_task_that_swallows_the_refusal_of_a_result_fails(open_engine):
    def node(state, ctx):
        with suppress(Exception):
            ctx.effect("pay", object)

    with pytest.raises(eg.InvalidValue, match="result of effect 'pay'"):
        open_engine(chain(n=node)).run()


def test_an_effect_that_swallows_a_pause_has_no_result(open_engine):
    def node(state, ctx):
        def ask():
            with suppress(BaseException):
                return ctx.interrupt("Which?")
            return "nobody's"

        return {"x": ctx.effect("ask", ask)}

    engine = open_engine(chain(n=node))
    assert engine.resume(engine.run(), "mine").values["x"] == "mine"


# A pause lets effects in flight finish.


@pytest.mark.parametrize("kind", ["async", "sync", "thread", "nested", "just begun"])
def test_a_question_in_a_task_group_leaves_no_effect_in_doubt(open_engine, kind):
    done, begun, asked = [], threading.Event(), threading.Event()

    def work():
        begun.set()
        assert asked.wait(30)
        threading.Event().wait(0.05)
        done.append(1)

    async def node(state, ctx):
        async def awork():
            await asyncio.to_thread(work)
            if kind == "nested":
                ctx.progress("nearly")
                await ctx.aeffect("inner", int)

        async def approve():
            if kind != "just begun":
                await asyncio.to_thread(begun.wait, 30)
            try:
                ctx.interrupt("Refund?")
            finally:
                asked.set()

        async with asyncio.TaskGroup() as group:
            if kind == "thread":
                group.create_task(asyncio.to_thread(ctx.effect, "work", work))
            else:
                group.create_task(ctx.aeffect("work", work if kind == "sync" else awork))
            group.create_task(approve())

    graph = chain(n=node)
    engine = open_engine(graph)
    assert (engine.resume(engine.run(thread="t"), True).status, done) == ("completed", [1])
    assert replay(graph, engine.log, "t").ok


def test_a_time_out_still_ends_a_pausing_task(open_engine):
    async def node(state, ctx):
        async def approve():
            ctx.interrupt("Refund?")

        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.aeffect("hang", asyncio.Event().wait))
            group.create_task(approve())

    with pytest.raises(NodeFailed, match="timed out"):
        open_engine(chain(n=(node, {"timeout": 0.2}))).run()
