"""Reading costs what its job needs. These count work, and `tests/bench/growth.py` times it."""

import json
import random
from unittest.mock import patch

import pytest

from eventgraph import Channel, Engine, InvalidValue, LimitExceeded, Log, append, debug, merge
from eventgraph.agents import create_react_graph
from eventgraph.debug import blaming
from eventgraph.debug.diagnosis import activity
from eventgraph.debug.diagnosis.assessing import Assessor
from eventgraph.engine import values
from eventgraph.log.access import read_thread
from eventgraph.models import ScriptedProvider, ToolCall
from tests.debug.diagnosis import faults
from tests.log.test_large_values import loop
from tests.stores import counted_commits, store_of

SECRET = "sk-live-81xWv47"
STEPS = 60


def counter(steps=STEPS):
    return loop(steps, lambda _, number: SECRET if number == 1 else str(number), Channel())


@pytest.mark.parametrize(
    ("job", "passes"),
    [(debug.verify, 1), (lambda log: debug.redact(log, SECRET, dry_run=True), 2)],
    ids=["verify", "redact"],
)
def test_what_forks_inherit_is_not_read_again(job, passes, snapshot_pace):
    snapshot_pace(1024)
    with Engine(counter(), ":memory:") as engine:
        engine.run(thread="t")
        for step in range(41, STEPS + 1):
            engine.fork(engine.fork("t", at=step).thread)
        with counted_commits(engine.log) as read:
            job(engine.log)
    assert len(read) < passes * (STEPS + 40 * 6)


def test_triage_reads_little_for_each_fork():
    with Engine(counter(200), ":memory:") as engine:
        engine.run(thread="t")
        for step in random.Random(0).sample(range(150, 200), 20):
            engine.fork(engine.fork("t", at=step).thread)
        with counted_commits(engine.log) as read:
            debug.triage(engine.log)
    assert len(read) < 200 + 40 * 40


def test_forks_that_are_read_together_have_the_findings_that_each_has_alone(monkeypatch):
    monkeypatch.setattr(activity, "EVENTS_PER_MARK", 1)
    with Log(":memory:") as log:
        rng, runs = random.Random(0), faults.generate(log, 3, 16)
        for run in runs:
            for end in rng.choices(range(4, read_thread(log, run.thread).length() + 1), k=2):
                log.fork(log.fork(run.thread, at=f"{run.thread}@{end}").thread)
            log.fork(run.thread)
        together = list(Assessor(log).assess_all())
        assert sum(bool(each.settled) for each in together) > 10
        for each in together:
            assert each == Assessor(log).assess(read_thread(log, each.thread).row.id)


def test_stats_reads_little_for_each_fork_and_counts_each_task_once(snapshot_pace):
    snapshot_pace(1024)
    with Engine(counter(), ":memory:") as engine:
        engine.run(thread="t")
        alone = debug.stats(engine.log)
        for _ in range(20):
            engine.fork("t")
        with counted_commits(engine.log) as read:
            assert debug.stats(engine.log) == alone
    assert len(read) < STEPS + 20 * 10


def test_forks_at_every_position_are_redacted_and_verified():
    with Engine(counter(4), ":memory:") as engine:
        engine.run(thread="t")
        log, ends = engine.log, range(1, read_thread(engine.log, "t").length() + 1)
        for end in ends:
            engine.fork(engine.fork("t", at=f"t@{end}", to=f"f{end}").thread, at=f"t@{end}")
        assert debug.verify(log).ok
        changed = debug.redact(log, SECRET).positions
        for end in ends:
            assert changed.get(f"f{end}", []) == [each for each in changed["t"] if each <= end]
        assert debug.search(log, SECRET) == []
        assert debug.verify(log).ok


def test_the_last_of_a_chain_of_forks_is_read_without_the_first():
    with Engine(counter(1), ":memory:") as engine:
        thread = engine.run().thread
        for _ in range(40):
            thread = engine.run(thread=engine.fork(thread).thread).thread
        store = store_of(engine.log)
        with patch.object(store, "ancestors", wraps=store.ancestors) as ancestors:
            assert engine.log.state(thread).step == 41
        assert sum(call.args[1] for call in ancestors.call_args_list) < 10


def test_a_search_in_one_thread_reads_no_other(location):
    with Engine(counter(2), location, durability="normal") as engine:
        for number in range(10):
            engine.run(thread=f"t{number}")
        engine.fork("t3", to="fork")
        with counted_commits(engine.log) as read:
            hits = debug.search(engine.log, SECRET, thread="t3")
        assert len(read) < 15
        everywhere = debug.search(engine.log, SECRET)
        assert hits == [hit for hit in everywhere if hit.thread == "t3"] != []
        assert debug.search(engine.log, SECRET, thread="t3") == hits
        assert len(debug.search(engine.log, SECRET, thread="fork")) == len(hits)
        assert debug.search(engine.log, SECRET) == everywhere


def test_a_replay_decodes_each_message_once():
    def look(page: int) -> str:
        return f"page {page}"

    script = [*(ToolCall("look", {"page": page}) for page in range(20)), "Done."]
    graph = create_react_graph(ScriptedProvider(script), [look])
    with Engine(graph, ":memory:") as engine:
        messages = engine.run({"messages": "Read."}, thread="t", max_steps=99).values["messages"]
        with patch.object(values, "read_stored", wraps=values.read_stored) as decode:
            assert debug.replay(graph, engine.log, "t").divergence is None
    lists = (call.args[1] for call in decode.call_args_list if isinstance(call.args[1], list))
    assert len(messages) <= sum(map(len, lists)) < 2 * len(messages)


def test_blame_of_a_whole_chat_loads_few_snapshots(snapshot_pace):
    snapshot_pace(1)
    graph = loop(200, lambda _, number: [number], Channel(reducer=append))
    with Engine(graph, ":memory:") as engine:
        engine.run(thread="t")
        store = store_of(engine.log)
        with patch.object(store, "commit_at", wraps=store.commit_at) as look_up:
            writes = debug.blame(engine.log, "t", "x")
        assert [write.step for write in writes] == list(range(1, 201))
        assert look_up.call_count < 40


def test_blame_of_one_key_does_not_look_into_each_version_of_the_dict():
    graph = loop(STEPS, lambda _, number: {f"k{number % 50}": number}, Channel(reducer=merge))
    with Engine(graph, ":memory:") as engine:
        engine.run(thread="t")
        with patch.object(blaming, "part_at", wraps=blaming.part_at) as looked_into:
            writes = debug.blame(engine.log, "t", "x.k3")
        assert [write.value for write in writes] == [3, 53]
        assert looked_into.call_count < 10


@pytest.fixture
def revised(tmp_path):
    """A log whose thread rewrites a line of a large text at each step, and its export."""
    lines = [f"ligne {number} — 日本語の文章です" for number in range(500)]

    def revise(_old, number):
        lines[number * 7] = f"ligne {number * 7} ‽ 日木語の文章です"
        return "\n".join(lines)

    with Engine(loop(30, revise, Channel()), ":memory:") as engine:
        engine.run(thread="t")
        debug.export_thread(engine.log, "t", path := tmp_path / "t.jsonl")
        yield engine.log, path


def test_an_export_holds_a_rewritten_value_once(revised):
    log, path = revised
    assert path.stat().st_size < 3 * len(log.state("t").values["x"].encode())
    with debug.open_export(path) as copy:
        assert copy.events("t") == log.events("t")
        assert b"".join(debug.export_lines(copy, "t")) == path.read_bytes()


def test_a_change_to_an_edited_event_is_refused(revised):
    _, path = revised
    path.write_bytes(path.read_bytes().replace(b"ligne 499", b"ligne 999"))
    with Log(":memory:") as log, pytest.raises(InvalidValue, match="does not fit event"):
        debug.import_thread(log, path)


def test_a_change_cannot_make_a_line_of_any_length(revised):
    _, path = revised
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    next(line for line in lines if line["kind"] == "change")["parts"] = [[0, 10_000]] * 1000
    path.write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(LimitExceeded, match="max_line_chars"):
        debug.open_export(path, max_line_chars=100_000)
