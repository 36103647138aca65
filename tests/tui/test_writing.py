"""Answering, forking and continuing: the only ways in which the interface changes a log."""

from typing import Literal

import pytest

from eventgraph import START, Channel, Engine, Graph, InvalidValue, Log, StorageError
from eventgraph.core.events import Answered
from tests.engines import chain
from tests.tui import shop
from tests.tui.driving import NARROW, WIDE, using

pytestmark = pytest.mark.anyio


def answers(db, thread):
    with Log(db, readonly=True) as log:
        return [each.event.answer for each in log.scan(thread) if type(each.event) is Answered]


def state(db, thread):
    with Log(db, readonly=True) as log:
        return log.state(thread)


def one_node(node):
    graph = Graph({"result": Channel()}, name="one")
    graph.add_node("ask", node)
    graph.add_edge(START, "ask")
    return graph


async def test_the_inbox_approves_and_rejects_across_threads(shop_db, size):
    async with using(shop_db, size) as user:
        await user.press("i")
        await user.sees("Inbox (2)", "chat-2 tool", "order-17 approve", '→ send_refund {"order"')
        await user.press("a", "j", "j", "enter")
        await user.type("too late")
        await user.sees('Appends the answer {"reject": "too late"}', without=["Enter send"])
        await user.press("ctrl+s")
        await user.sees("Inbox (1)", "eventgraph resume GRAPH chat-2")
        await user.press("a")
        await user.sees("refund: 400", "Appends the answer true", "Enter send")
        await user.press("enter")
        await user.sees("No open questions.")
    assert answers(shop_db, "chat-2") == [{"reject": "too late"}]
    assert answers(shop_db, "order-17") == [True]


async def test_approving_a_tool_for_good(shop_db):
    async with using(shop_db, thread="chat-2") as user:
        await user.press("a", "G", "k")
        await user.sees("every later call of this tool", 'Appends the answer "always"')


async def test_editing_a_tool_call_s_arguments(shop_db, size):
    async with using(shop_db, size, thread="chat-2") as user:
        await user.press("a", "G", "enter", "down", "down", "down", "end", "backspace", "ctrl+s")
        await user.sees("Answered")
    assert answers(shop_db, "chat-2") == [{"arguments": {"order": "A-17", "amount": 4}}]


async def test_a_refused_answer_keeps_what_was_typed(db, size):
    graph = one_node(lambda _, ctx: {"result": ctx.interrupt("How many?", returns=int)})
    with Engine(graph, db) as engine:
        engine.run(thread="t")
        async with using(db, size, thread="t") as user:
            await user.press("a", "enter", "end", "backspace")
            await user.type('"nine"')
            await user.press("ctrl+s")
            await user.sees("expected int", '"nine"')
            await user.press("ctrl+u", "9")
            engine.resume("t", 7)
            await user.press("ctrl+s")
            await user.sees("no question to answer", "│ 9 ")
    assert answers(db, "t") == [7]


async def test_text_is_typed_bare_and_choices_are_offered(db):
    def ask(_state, ctx):
        name = ctx.interrupt("Name?", returns=str)
        return {"result": [name, ctx.interrupt("Size?", returns=Literal["S", "L"])]}

    graph = one_node(ask)
    with Engine(graph, db) as engine:
        engine.run(thread="t")
    async with using(db, thread="t", graph=graph) as user:
        await user.press("a", "enter")
        await user.type('Ada "q"')
        await user.press("ctrl+s")
        await user.sees("Size?")
        await user.press("a", "j", "enter")
        await user.sees("t is completed.")
    assert state(db, "t").values["result"] == ['Ada "q"', "L"]


async def test_settling_an_effect_in_doubt(db, size):
    graph = one_node(lambda _, ctx: {"result": ctx.effect("pay", object)})  # It cannot be stored.
    with Engine(graph, db) as engine:
        with pytest.raises(InvalidValue, match="cannot be stored"):
            engine.run(thread="t")
        engine.recover("t")
    async with using(db, size, graph=graph) as user:
        await user.press("i")
        await user.sees("in doubt:")
        await user.press("a")
        await user.sees("Run it again", 'Appends the answer "retry"')
        await user.press("j", "enter", "down", "end", *["backspace"] * 4, "1", "ctrl+s")
        await user.sees("t is completed.")
    assert state(db, "t").values["result"] == 1


@pytest.mark.parametrize(
    ("size", "graph"),
    [(NARROW, None), (WIDE, shop.refund_graph())],
    ids=["alone", "with its graph"],
)
async def test_forking_with_an_edit(shop_db, size, graph):
    async with using(shop_db, size, thread="order-17", graph=graph) as user:
        await user.press("h", "h", "h", "f")
        await user.sees("Fork order-17 after step 1", '"amount": 400,', "with no edits")
        await user.press("tab", "down", "end", "left", *["backspace"] * 3)
        await user.type('"x"')
        await user.press("ctrl+s")
        await user.sees("int", '"amount": "x",', without=["Appends"])
        await user.press(*["backspace"] * 3, "9")
        await user.sees("then replaces amount.")
        await user.press("ctrl+s")
        await user.press("s")
        await user.sees("order-17-fork > step", "amount 9")
        user.app.clear_notifications()
        await user.press("r")
        if graph:
            await user.sees("Runs the graph refund")
            await user.press("enter")
            await user.sees('receipt "paid 9"')
        else:
            await user.sees("eventgraph resume GRAPH order-17-fork")
            await user.press("enter")
            assert user.app.clipboard == "eventgraph resume GRAPH order-17-fork"
    assert state(shop_db, "order-17-fork").values["amount"] == 9
    assert state(shop_db, "order-17").values["amount"] == 400


async def test_a_recovery_that_fails_again_is_reported(shop_db):
    async with using(shop_db, thread="order-16", graph=shop.refund_graph()) as user:
        await user.press("r")
        await user.sees("Recover order-16")
        await user.press("enter", "o")
        await user.sees("lookup, try 2")


async def test_resuming_warns_of_a_question_that_it_leaves_open(shop_db):
    async with using(shop_db, thread="order-17") as user:
        await user.press("r")
        await user.sees("Its question stays open")


async def test_the_threads_of_another_graph_are_not_run(shop_db):
    async with using(shop_db, thread="chat-2", graph=shop.refund_graph()) as user:
        await user.press("a", "enter")
        await user.sees("eventgraph resume GRAPH chat-2")
    assert state(shop_db, "chat-2").status == "interrupted"


async def test_read_only_writes_nothing_to_the_log_or_beside_it(shop_db, size):
    before = shop_db.read_bytes()
    async with using(shop_db, size, thread="order-17", read_only=True) as user:
        await user.press("a", "f", "r")
        await user.sees("read-only", "? approve", without=["Appends", "Resume", "a answer", "fork"])
        await user.press("i", "a")
        await user.sees("Inbox (2)", without=["Appends", "a answer"])
        await user.press("escape", "escape", "/")
        await user.type('text:"paid 75"')
        await user.press("enter")
        await user.sees("what-if", "1 match")
    assert shop_db.read_bytes() == before
    assert [file.name for file in shop_db.parent.iterdir()] == [shop_db.name]


@pytest.mark.parametrize("size", [WIDE, NARROW])
async def test_forking_an_experiment_with_a_choice_and_settling_what_it_holds(db, size):
    paid = []
    graph = Graph({"receipt": Channel()}, name="pay")
    graph.add_node("pay", lambda s, ctx: {"receipt": ctx.effect("charge", paid.append, 5)})
    graph.add_edge(START, "pay")
    with Engine(graph, db) as engine:
        engine.run(thread="t")
    async with using(db, size, thread="t", graph=graph) as user:
        await user.press("h", "h", "f")
        await user.sees("Fork t after step 0", '{"charge": "default", "*": "default"}')
        await user.press("tab", "tab")
        await user.type('{"charge": "hold"}')
        await user.press("tab", "space", "ctrl+s")
        await user.sees("The choice for effect 'charge' is")
        await user.press("shift+tab")
        await user.type('{"charge": "held"}')
        await user.sees("recorded results")
        await user.press("ctrl+s")
        await user.sees("t-fork > step")
        await user.press("r")
        await user.sees("Runs the graph pay")
        await user.press("enter")
        await user.sees("effect held")
        await user.press("a")
        await user.sees("Give it a result", "Run it for real")
        await user.press("ctrl+s")
        await user.sees("t-fork is completed")
    with Log(db) as log:
        (forked,) = (e.event for e in log.events("t-fork") if e.event.type == "forked")
    assert (paid, forked.effects.experiment, forked.effects.held) == ([5], True, ["charge"])


async def test_an_answer_does_not_run_another_unnamed_graphs_thread(db):
    did = []
    archive = chain(act=lambda s, ctx: ctx.interrupt("Sure?", returns=bool) and did.append("keep"))
    erase = chain(act=lambda s, ctx: ctx.interrupt("Sure?", returns=bool) and did.append("erase"))
    with Engine(archive, db) as engine:
        engine.run(thread="t")
    async with using(db, thread="t", graph=erase) as user:
        await user.press("a")
        await user.sees("Approve")
        await user.press("enter")
        await user.sees("was begun by other code")
    assert did == []


async def test_a_refused_fork_that_cannot_be_deleted_still_says_why(shop_db, monkeypatch):
    def delete(_log, _thread):
        raise StorageError("The disk is full.")

    monkeypatch.setattr(Log, "delete", delete)
    async with using(shop_db, thread="order-17") as user:
        await user.press("h", "h", "h", "f", "tab", "down", "end", "left", *["backspace"] * 3)
        await user.type('"x"')
        await user.press("ctrl+s")
        await user.sees("int", "wholly deleted", "is full.", without=["Appends"])
