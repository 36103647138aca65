"""The attempts that a task made before it was resumed are replayed too."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

from eventgraph import Engine
from eventgraph.debug import replay
from tests.engines import chain


def quoting(first_currency):
    def ask(state, ctx):
        currency = ctx.context.pop(0) or first_currency
        ctx.effect("rate", str.lower, currency, repeatable=True)
        return {"x": ctx.interrupt("Go on?")}

    return chain(ask=ask)


def test_a_call_that_only_the_paused_attempt_made_is_checked():
    with Engine(quoting("EUR"), ":memory:") as engine:
        paused = engine.run(thread="t", context=[None])
        engine.resume(paused, True, context=["eur"])
        assert replay(quoting("EUR"), engine.log, "t", context=[None, "eur"]).ok
        found = replay(quoting("USD"), engine.log, "t", context=[None, "eur"]).divergence
    assert (found.kind, found.recorded["args"], found.replayed["args"]) == (
        "effect",
        ["EUR"],
        ["USD"],
    )


def asking(currency, question):
    def ask(state, ctx):
        ctx.effect("rate", str.lower, currency, repeatable=True)
        return {"x": ctx.interrupt(question)}

    return chain(ask=ask)


@pytest.mark.parametrize("deployed", [("eur", "Go on?"), ("EUR", "Shall I go on?")])
def test_the_code_that_was_deployed_during_a_pause_matches(db, deployed):
    with Engine(asking("EUR", "Go on?"), db) as engine:
        engine.run(thread="t")
    with Engine(asking(*deployed), db) as engine:
        if (result := engine.resume("t", True)).interrupts:
            engine.resume(result, True)
    assert replay(asking(*deployed), db, "t").ok
    assert not replay(asking("USD", "Now?"), db, "t").ok


def racing(*order, threaded):
    def desk(state, ctx):
        branches = {"ask": lambda: ctx.interrupt("Go on?"), "rate": lambda: ctx.effect("rate", int)}
        with ThreadPoolExecutor(1) as pool:
            for branch in map(branches.get, order):
                pool.submit(copy_context().run, branch).result() if threaded else branch()

    return chain(desk=desk)


@pytest.mark.parametrize("threaded", [True, False])
def test_only_a_branch_may_get_further_before_the_pause_than_it_did(threaded):
    with Engine(racing("ask", "rate", threaded=threaded), ":memory:") as engine:
        engine.resume(engine.run(thread="t"), True)
        assert replay(racing("rate", "ask", threaded=threaded), engine.log, "t").ok == threaded
