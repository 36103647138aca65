"""The first screen of a thread with large values, and looking closer."""

from unittest.mock import patch

import pytest

from eventgraph import Channel, Engine
from eventgraph.log.sql import SqlStore
from tests.engines import chain
from tests.tui.driving import using

pytestmark = pytest.mark.anyio


async def test_large_values_are_read_only_once_the_user_looks_closer(db):
    def fetch(state):
        return {"page": "once upon a time " * 60_000, "file": bytes(2_000_000)}

    def ask(state, ctx):
        ctx.interrupt({"approve": state["page"]})

    with Engine(chain({"page": Channel(), "file": Channel()}, fetch=fetch, ask=ask), db) as engine:
        engine.run(thread="t")
        engine.fork("t", at=1)
    read = SqlStore.value_chain
    with patch.object(SqlStore, "value_chain", autospec=True, side_effect=read) as reads:
        async with using(db, thread="t") as user:
            await user.sees("<1.0 MB of text>", "inbox 1")
            await user.press("h")
            await user.sees("1 fetch")
            await user.press("l")
            assert not reads.called
            await user.press("tab", "z")
            await user.sees("once upon a time", without=["<1.0 MB of text>"])
