"""Snapshots of lists that grow: what they save, and that they are never believed when wrong."""

import random
from unittest.mock import patch

import msgspec
import pytest

from eventgraph import Channel, Engine, Log, Replace, append
from eventgraph.debug import rebuild, redact, verify
from eventgraph.log.access import read_thread
from eventgraph.log.snapshots import checksum
from eventgraph.log.store import snapshot_digest
from eventgraph.log.views import LATEST
from tests.log.test_large_values import loop
from tests.stores import counted_commits, snapshot_with_every_commit, sql, store_of

SECRET = "sk-live-81xWv47"


def message(_old, number):
    return [{"text": f"{SECRET if number == 40 else number} " + "word " * 200}]


def chat(steps, reducer=append):
    return loop(steps, message, Channel(reducer=reducer))


def snapshots(log, thread="t"):
    """Oldest first."""
    found, id = [], read_thread(log, thread).row.id
    while each := store_of(log).snapshot(id, found[0].position - 1 if found else LATEST, LATEST):
        found.insert(0, each)
    return found


@pytest.fixture
def ran(location):
    """The log of a chat of 100 messages, and those."""
    with Engine(chat(100), location, durability="normal") as engine:
        yield engine.log, engine.run(thread="t").values["x"]


@pytest.mark.parametrize("reducer", [append, lambda old, new: (old or []) + new])
def test_a_chat_is_read_from_few_commits_and_stored_only_once_more(reducer):
    with Engine(chat(200, reducer), ":memory:") as engine:
        messages = engine.run(thread="t").values["x"]
        with counted_commits(engine.log) as read:
            assert engine.state("t").values["x"] == messages
            assert engine.state("t", at=120).values["x"] == messages[:120]
        assert len(read) < 60
        stored = sum(len(each.state) for each in snapshots(engine.log))
        assert stored < 1.2 * len(msgspec.json.encode(messages))


def test_the_parts_of_a_chat_are_read_several_at_a_time(ran):
    log, messages = ran
    store = store_of(log)
    with patch.object(store, "snapshot_states", wraps=store.snapshot_states) as reads:
        assert log.state("t").values["x"] == messages
    assert 0 < reads.call_count <= 2 < len(snapshots(log)) - 3


def test_a_chat_that_is_reopened_for_each_turn_goes_on_from_its_snapshots(db):
    graph = loop(1, lambda *_: message(None, 0) * 3, Channel(reducer=append))
    for _ in range(40):
        with Engine(graph, db, durability="normal") as engine:
            messages = engine.run(thread="t").values["x"]
    with Log(db) as log:
        assert len(snapshots(log)) > 4
        assert sum(len(each.state) for each in snapshots(log)) < 1200 * len(messages)
        assert log.state("t").values["x"] == messages
        assert verify(log).ok


@pytest.mark.parametrize("seed", range(3))
def test_lists_that_are_also_cut_and_replaced_read_as_they_ran(seed):
    rng = random.Random(seed)
    items = [1, 1.0, True, "a", {"large": [1]}, "long " * 1000, ["many"] * 1000]

    def write(_old, _number):
        new = rng.choices(items, k=rng.randrange(3))
        return Replace(new) if rng.random() < 0.1 else new

    def window(old, new):
        return ((old or []) + new)[-8:]

    graph = loop(30, write, Channel(reducer=[append, window, append][seed]))
    with Engine(graph, ":memory:") as engine:
        with snapshot_with_every_commit():
            engine.run(thread="t")
        reader, states = read_thread(engine.log, "t"), {}
        for thread, *_ in reader.fold_commits():
            states[thread.position] = repr(thread.top.channels.cells["x"].value)
        for position, state in states.items():
            assert repr(reader.snapshot(position, LATEST).top.channels.cells["x"].value) == state
        assert verify(engine.log).ok


def test_a_damaged_part_is_passed_over_found_and_rebuilt(ran, location):
    log, messages = ran
    third = snapshots(log)[2]
    sql(
        location,
        f"UPDATE snapshots SET state = replace(state, 'word', 'ward') WHERE step = {third.step}",
    )
    with counted_commits(log) as read:
        assert log.state("t").values["x"] == messages
    assert 100 - third.step < len(read) < 100
    assert [(p.position, p.in_cache) for p in verify(log).problems] == [(third.position, True)]
    assert rebuild(log) == []
    assert verify(log).ok
    assert log.state("t").values["x"] == messages


def test_a_missing_part_only_slows_reading(ran, location):
    log, messages = ran
    sql(location, f"DELETE FROM snapshots WHERE step = {snapshots(log)[2].step}")
    assert log.state("t").values["x"] == messages
    assert verify(log).ok


def test_verify_finds_a_link_to_the_wrong_part_whose_digests_are_right(db):
    with Engine(chat(60), db, durability="normal") as engine:
        engine.run(thread="t")
        first, *_, last = snapshots(engine.log)
        document = msgspec.json.decode(last.state)
        document["links"]["x"][:2] = first.position, checksum(first.state)
        state = msgspec.json.encode(document)
        digest = snapshot_digest(store_of(engine.log).commit_at(1, last.position).hash, state)
        change = "UPDATE snapshots SET state = ?, digest = ? WHERE position = ?"
        sql(db, change, state.decode(), digest, last.position)
        assert [problem.position for problem in verify(engine.log).problems] == [last.position]


def test_a_redaction_reaches_every_part_and_a_fork_outlives_its_source(ran):
    log, messages = ran
    log.fork("t", at=70, to="fork")
    assert any(SECRET.encode() in each.state for each in snapshots(log))
    redact(log, SECRET)
    assert not any(SECRET.encode() in each.state for each in snapshots(log))
    log.delete("t")
    with counted_commits(log) as read:
        kept = log.state("fork").values["x"]
    assert len(read) < 25
    assert sum(new != old for new, old in zip(kept, messages[:70], strict=True)) == 1
    assert verify(log).ok
