"""A long conversation's records are checked once, and yet no later change to one goes unseen."""

from contextlib import closing, suppress
from itertools import repeat
from unittest.mock import patch

import apsw
import pytest

from eventgraph import FrozenState
from eventgraph.models import Message, ScriptedProvider, ToolCall
from eventgraph.strict import RecordedProfile, Stepper, Tampered, feeds
from tests.agents.scripts import GO
from tests.strict.hosts import ADDS, begin, edit_and_rechain, edit_rows, fails_with, verdicts

LONG = "word " * 2000


def execute(db, sql):
    with closing(apsw.Connection(str(db))) as connection:
        connection.execute(sql)
        assert connection.changes()


def test_a_record_is_digested_when_it_is_written_and_once_more(profile, attached, server, log):
    server.script.extend([ADDS] * 2)
    engine = attached(profile, owner="alice", stepper=Stepper())
    with patch.object(feeds, "digest_of", wraps=feeds.digest_of) as digest_of:
        for _ in range(5):
            engine.run(GO, thread="t")
    assert digest_of.call_count == 2 * len(profile.feed("alice", "stepper/t"))
    assert verdicts(log) == ["verified"] * 7


@pytest.mark.parametrize(
    "change",
    [
        lambda db, log: edit_rows(db, "Pay 5.", "Pay 9."),
        lambda db, log: edit_and_rechain(log, "Pay 5.", "Pay 9."),
        lambda db, log: execute(db, "DELETE FROM commits WHERE instr(events, 'Pay 5.')"),
        lambda db, log: execute(db, "DELETE FROM large_values"),
    ],
    ids=["edited", "rechained", "removed", "large value"],
)
def test_a_change_to_a_record_that_was_sent_blocks_the_next_call(
    profile, attached, server, db, log, change
):
    begin(profile, "Pay 5.", LONG, "Now.")
    engine = attached(profile, owner="alice")
    engine.run(GO, thread="first")
    change(db, log)
    with fails_with(Tampered):
        engine.run(GO, thread="second")
    assert len(server.requests) == 1


def test_no_reader_can_change_what_a_later_call_sends(attached, log):
    def meddle(messages):
        items = messages[1].tool_calls[0].arguments["items"]
        seen.append(list(items))
        with suppress(FrozenState):
            items.append("smuggled")
        return "Done."

    seen, model = [], ScriptedProvider(repeat(lambda request: meddle(request.messages)))
    profile = RecordedProfile(model, log)
    asks = Message("assistant", tool_calls=[ToolCall("buy", {"items": ["figs"]}, "c1")])
    feed = begin(profile, "Go.", asks, Message("tool", "Bought.", tool_call_id="c1"))
    meddle([record.message for record in feed.records()])
    engine = attached(profile, owner="alice")
    engine.run(GO, thread="first")
    engine.run(GO, thread="t")
    assert (seen, verdicts(log)) == ([["figs"]] * 3, ["verified"])
