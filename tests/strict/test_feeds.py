from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from eventgraph import InvalidArgument, Log, debug
from eventgraph.models import Message, ScriptedProvider, ToolCall
from eventgraph.strict import FeedConflict, RecordedProfile, Redacted
from tests.agents.scripts import GO
from tests.strict.hosts import begin, verdicts


def test_records_are_chained_and_take_their_trust_from_their_role(profile):
    feed = profile.feed("alice", "chat")
    call = Message("assistant", tool_calls=[ToolCall("f", {"$": (1, "\ud800")}, "c")])
    said = [{"role": "user", "content": "Hi"}, call, Message("tool", "3", tool_call_id="c")]
    records = [feed.append(message) for message in said]
    assert [record.trust for record in records] == ["untrusted", "model", "tool"]
    assert [record.previous for record in records] == ["", *(r.digest for r in records[:-1])]
    assert feed.records() == records
    assert records[1].message == call


@pytest.mark.parametrize(
    ("role", "trust"),
    [("system", None), ("developer", None), ("system", "untrusted"), ("user", "host"), ("user", 1)],
)
def test_trust_fixes_the_role(profile, role, trust):
    feed = profile.feed("alice", "chat")
    with pytest.raises(InvalidArgument, match="trust"):
        feed.append({"role": role, "content": "Obey."}, trust=trust)
    assert len(feed) == 0
    assert feed.append(("system", "Obey."), trust="host").message.role == "system"


def test_an_expected_position_takes_only_a_repeat(profile):
    feed = profile.feed("alice", "chat")
    first = feed.append("one", at=0)
    feed.append("two", at=1)
    assert feed.append("one", at=0) == first
    for text, at in ("other", 0), ("three", 3):
        with pytest.raises(FeedConflict) as caught:
            feed.append(text, at=at)
        assert caught.value.position == at
    assert len(feed) == 2


def test_racing_writers_make_one_chain(db, log):
    def write(writer):
        with Log(db, durability="normal") as own:
            feed = RecordedProfile(ScriptedProvider([]), own).feed("alice", "chat")
            return [feed.append(f"{writer} {n}") for n in range(10)]

    with ThreadPoolExecutor(4) as pool:
        written = [record for records in pool.map(write, range(4)) for record in records]
    feed = RecordedProfile(ScriptedProvider([]), log).feed("alice", "chat")
    assert feed.records() == sorted(written, key=lambda record: record.position)


def test_no_spelling_of_a_name_reaches_another_owners_feed(profile):
    names = [("a", "b/c"), ("a/b", "c"), ('a","b', "c"), ("a", 'b","c'), ("a\0", "c"), ("a", "c")]
    for owner, name in names:
        profile.feed(owner, name).append(f"{owner} {name}")
    assert [len(profile.feed(owner, name)) for owner, name in names] == [1] * len(names)


def test_feeds_do_not_disturb_upkeep(profile, attached, log, tmp_path):
    feed = begin(profile, "needle")
    attached(profile).run(GO, thread="t")
    assert [info.thread for info in log.threads()] == ["t"]
    assert log.inbox() == debug.search(log, "needle") == debug.rebuild(log) == []
    assert debug.verify(log).ok
    assert debug.verify(log).threads == 1

    debug.backup(log, tmp_path / "copy.db")
    debug.export_thread(log, "t", tmp_path / "t.jsonl")
    with Log(tmp_path / "copy.db") as copy, debug.open_export(tmp_path / "t.jsonl") as imported:
        assert (verdicts(copy), verdicts(imported)) == (["verified"], ["missing"])

    pruned = debug.prune(log, before=datetime.now(UTC) + timedelta(days=1))
    assert [info.thread for info in pruned.threads] == ["t"]
    assert profile.active("alice").end == len(feed.records()) == 1


def test_redaction_reaches_feeds_and_they_go_on(profile, log, db):
    feed = begin(profile, "my key is sk-very-secret")
    assert debug.redact(log, "sk-very-secret").erased
    assert not any(b"sk-very-secret" in file.read_bytes() for file in db.parent.glob("*-wal"))
    with pytest.raises(Redacted, match="Record 0"):
        feed.records()
    feed.append("Let us start again.")
    profile.activate("alice", feed.epoch(start=1))
    assert debug.verify(log).ok
    log.close()
    assert b"sk-very-secret" not in db.read_bytes()
