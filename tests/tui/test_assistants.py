"""Mail, queued runs, cancelling, schedules, limits, memory, and the inbox's filter."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from eventgraph import START, Channel, Engine, Graph, Status, step, workflow
from eventgraph.cli.views import status_cell
from eventgraph.tui.text import status_word
from tests.tui import assistants
from tests.tui.driving import NARROW, TIMEOUT_S, using

pytestmark = pytest.mark.anyio


def test_each_status_has_the_word_of_the_commands():
    assert [status_word(each)[0].lower() for each in Status] == [
        status_cell(each).text for each in Status
    ]


async def test_mail_and_queued_runs_are_shown_sent_and_cancelled(db):
    assistants.build(db)
    async with using(db, NARROW) as user:
        await user.sees("waits for mail, 1 unread")
        await user.go_to("unpaid")
        await user.sees("Waits for mail on payments", "1 unread message on notes", "[b]Hurry[/b]")
        await user.click('{"item": "milk"}')
        await user.press("X")
        await user.sees("out of the queue")
        await user.press("enter")
        await user.sees("not in the queue", without=["1 queued run"])
        await user.press("M")
        await user.type([*"oops", "enter"])
        await user.sees("JSON", "payments", without=["Sent to"])
        await user.press("ctrl+u")
        await user.type([*'{"amount": 7}', "enter"])
        await user.sees("Sent to unpaid.")
        await user.press("g", "X")
        await user.sees("It can be recovered")
        await user.press("enter")
        await user.sees("unpaid is cancelled.")
        with Engine(assistants.desk_graph(), db) as engine:
            assert engine.recover("unpaid").values == {"item": "tea", "paid": 7}
        await user.go_to("paid")
        await user.go_to("1")
        await user.sees("Received on payments", '{"amount": 5}', "memory.put")


async def test_the_overview_has_schedules_limits_and_memory(db):
    assistants.build(db)
    async with using(db, NARROW, read_only=True) as user:
        await user.press("O")
        await user.sees("morning desk 0 7 * * * (Europe/Paris) in", "gpu 0 of 1", "users/ada paid")
        await user.type(["/", *"coffee", "enter"])
        await user.sees("0 items for coffee", without=["green tea"])
        await user.press("/")
        await user.type([*"green", "enter"])
        await user.sees("1 item for green", "by paid")
        await user.press("G", "k", "enter")
        await user.sees("paid > step 1 of 1")


@pytest.mark.parametrize("covered", ["node", "effect", "step"])
async def test_a_wait_for_a_limit_shows_as_waiting(db, covered):
    holds, leave = threading.Event(), threading.Event()

    def fetch():
        holds.set()
        assert leave.wait(TIMEOUT_S)

    graph = Graph({"n": Channel(int)}, name="news")
    graph.add_node("work", lambda _state, ctx: ctx.effect("fetch", fetch))
    graph.add_edge(START, "work")
    if covered == "step":
        fetching = step(fetch)

        @workflow
        def graph():
            fetching()

    with Engine(graph, db) as engine, ThreadPoolExecutor() as pool:
        engine.log.limit("gpu", concurrency=1, **{"nodes" if covered == "node" else "steps": "*"})
        try:
            runs = [pool.submit(engine.run, thread="first")]
            assert holds.wait(TIMEOUT_S)
            engine.submit(thread="second")
            runs.append(pool.submit(engine.resume, "second"))
            async with using(db, NARROW, thread="second", poll_s=0.05) as user:
                await user.sees("waiting", "for the limit gpu")
                await user.press("O")
                await user.sees("runs first", "waits second")
                await user.press("escape")
                leave.set()
                await user.sees("completed", "waited", without=["waiting"])
        finally:
            leave.set()
        assert [run.result().status for run in runs] == ["completed"] * 2


async def test_the_inbox_is_filtered_by_metadata(db):
    graph = Graph({"n": Channel(int)})
    graph.add_node("ask", lambda _state, ctx: ctx.interrupt(f"For {ctx.thread}?"))
    graph.add_edge(START, "ask")
    with Engine(graph, db) as engine:
        engine.run(thread="ours", metadata={"team": 7})
        engine.run(thread="theirs", metadata={"team": 8})
    async with using(db, NARROW) as user:
        await user.type(["/", *"meta:team=7", "enter"])
        await user.press("i")
        await user.sees("Inbox (1) team=7", "For ours?", without=["theirs"])
        await user.press("/")
        await user.type([*"team=8", "enter"])
        await user.sees("For theirs?", without=["For ours?"])
        await user.press("/", "backspace", "enter")
        await user.sees("Inbox (2)")
