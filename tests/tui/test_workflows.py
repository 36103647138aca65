"""A workflow is browsed and forked by its steps."""

import asyncio

import pytest

from eventgraph import Engine, Log
from tests.debug import newsroom
from tests.tui.driving import using

pytestmark = pytest.mark.anyio


def write(db):
    with Engine(newsroom.article, db) as engine:
        newsroom.write_article(engine)


@pytest.fixture
async def desk(db):
    await asyncio.to_thread(write, db)
    return db


async def test_the_cursor_moves_from_step_to_step(desk):
    async with using(desk, thread="t") as user:
        await user.press("t")
        await user.sees("step 12 of 12", "Draft 1.", "Shorter", "100 in, 20 out")
        await user.press("o", "h")
        await user.sees("Step 11 publish", "copies: 5", '"5 printed"')
        await user.go_to("1")
        await user.sees("Step 1 research", "It called", "page=2")
        await user.press("l", "l", "l", "l")
        await user.sees("Step 5 fetch", 'site: "b"', '"B"')
        await user.press("!")
        await user.sees("Step 9 check", "ValueError: the checker is down")
        await user.go_to("7")
        await user.press("t")
        await user.sees("Write about owls.", without=["step 8 ·"])
        await user.press("x")
        await user.sees("Request to scripted", "1 message")


async def test_every_tab_shows_a_nested_step(desk):
    async with using(desk, thread="t") as user:
        await user.go_to("2")
        tabs = {"s": "topic", "d": "page: 1", "e": "effect_completed", "b": "v1", "p": "publish"}
        for tab, text in tabs.items():
            await user.press(tab)
            await user.sees("step 2 of 12", text)


async def test_forking_at_a_step(desk):
    async with using(desk, thread="t", graph=newsroom.article) as user:
        await user.go_to("5")
        await user.press("f")
        await user.sees("Fork t after step 5")
        await user.press("ctrl+s")
        await user.sees("t-fork > step 5 of 5")
        user.app.clear_notifications()
        await user.press("r", "enter")
        await user.sees("step 6 of 6", "effect held")
        await user.press("c")
        await user.sees("From their first difference", "held")
    with Log(desk) as log:
        assert [step.result for step in log.history("t-fork")[4:]] == ["A", "B", None]
    assert newsroom.ran == []
