"""A log on PostgreSQL: it outlasts an outage, and its password is never shown."""

import base64
import re

import pytest
from click.testing import CliRunner

from eventgraph import Engine, Log
from eventgraph.cli import main
from eventgraph.tui.writing import LogWriter
from tests.tui import shop
from tests.tui.driving import QUICK_POLLS, using
from tests.tui.terminal import Terminal


@pytest.mark.anyio
async def test_searching_forking_and_following_through_an_outage(postgres_server, url):
    shop.build(url)
    async with using(url, graph=shop.refund_graph(), **QUICK_POLLS) as user:
        await user.sees(f"127.0.0.1:{postgres_server.port}/runs", "6 threads", "inbox 2")
        await user.press("/")
        await user.type('text:"paid 75"')
        await user.press("enter")
        await user.sees("what-if", "1 match")
        await user.press("escape", "g", "j", "f", "enter")
        await user.sees("order-17-fork > step")
        await user.go_to("order-17")
        postgres_server.stop(crash=True)
        try:
            await user.sees("OFFLINE", without=["HEAD"])
            await user.press("a")
            assert postgres_server.password not in user.screen
        finally:
            postgres_server.start()
        with Engine(shop.refund_graph(), url) as engine:
            engine.resume("order-17", True)
        await user.sees('receipt "paid 400"', "HEAD", "inbox 1")


def test_the_password_is_neither_drawn_nor_copied(postgres_server, url):
    shop.build(url)
    with Terminal("tui", "order-17", "--db", url) as terminal:
        terminal.expect("? approve")
        for key, shown in [("a", "Approve"), ("\r", "Answered"), ("r", "copy the command")]:
            terminal.type(key)
            terminal.expect(shown)
        terminal.type("\r")
        terminal.expect("\x1b]52;c;")
        assert terminal.quit()[0] == 0
    copied = base64.b64decode(re.search(rb"\x1b]52;c;(.*?)\a", terminal.output)[1]).decode()
    public = url.replace(f":{postgres_server.password}", "")
    assert copied == f"eventgraph resume GRAPH order-17 --db {public}"
    assert postgres_server.password.encode() not in terminal.output
    with Log(url, readonly=True) as log:
        assert log.state("order-17").interrupts == []


def test_a_traceback_with_variables_would_not_show_the_password():
    assert "hunter2" not in repr(LogWriter("postgresql://ada:hunter2@127.0.0.1/runs", None, print))


def test_a_url_in_place_of_a_thread_is_explained_and_not_repeated():
    done = CliRunner().invoke(main, ["tui", "postgresql://ada:hunter2@host/runs"])
    assert (done.exit_code, "after --db" in done.output) == (2, True)
    assert "hunter2" not in done.output
