"""Threads that wait for a worker, sleep, or have a question with a time-out."""

import pytest

from eventgraph import Engine, Log, Worker
from tests.tui import timers
from tests.tui.driving import using

pytestmark = pytest.mark.anyio


def deadline(db, thread):
    with Log(db, readonly=True) as log:
        return f"{log.state(thread).deadline.astimezone():%Y-%m-%d %H:%M:%S}"


async def test_each_wait_says_when_it_ends(db, size):
    timers.build(db)
    async with using(db, size) as user:
        await user.sees("submitted", "napping sleeping", "asking interrupted")
        assert user.screen.count("in 2d") >= 2
        await user.press("G", "enter")
        await user.sees("1 z nap sleeps", f"Sleeps until {deadline(db, 'napping')} (in 2d)")
        await user.press("p")
        await user.sees("z nap")
        await user.press("r")
        await user.sees("It will still")
        await user.press("escape", "s", "escape", "2")
        times_out = f"Times out at {deadline(db, 'asking')} (in 2d)"
        await user.sees("? confirm", times_out)
        await user.press("i")
        await user.sees("times out in 2d", times_out)
        await user.press("a")
        await user.sees("Approve", times_out)


async def test_a_worker_s_run_is_followed_from_its_submission(db):
    timers.build(db)
    async with using(db, thread="queued") as user:
        await user.sees("It waits for a worker")
        with Engine(timers.reminder_graph(), db) as engine:
            Worker(engine).run(drain=True)
        await user.sees("seen false", without=["Submitted"])
        await user.press("h", "h", "enter", "z")
        await user.sees("nap sleeps", "nap wakes")
        await user.press("l", "enter")
        await user.sees("confirm times out")


async def test_a_question_that_has_timed_out_takes_no_answer(db, clock):
    graph = timers.reminder_graph()
    clock.move(-3600)
    with Engine(graph, db) as engine:
        engine.run({"sleep": 0.0, "timeout": 60.0}, thread="late")
    clock.move(3600)
    async with using(db, thread="late", graph=graph) as user:
        await user.sees("(due)", "r run", without=["a answer"])
        await user.press("a")
        await user.sees("The question has timed out")
        await user.press("i")
        await user.sees('"Seen it?" timed out')
        await user.press("escape", "r", "enter")
        await user.sees("late is completed.", "seen false")
