"""What a `Log` does without a graph, on each store."""

from datetime import UTC, datetime

import pytest

import eventgraph as eg
from eventgraph import END, Engine, Log
from eventgraph.log.locations import is_url
from tests.engines import chain
from tests.stores import sql


def counter(steps):
    graph = chain(a=lambda state: {"x": (state["x"] or 0) + 1})
    graph.add_conditional_edges("a", lambda state: "a" if state["x"] < steps else END)
    return graph


@pytest.fixture
def filled(location):
    """A log with the threads done, asks and fails, and the fork `child` of done at step 2."""

    def moody(state, ctx):
        return {"x": ctx.interrupt({"ok": (1,)}) if state["x"] else 1 / 0}

    with Engine(counter(4), location, durability="normal") as engine:
        engine.run(thread="done")
        engine.fork("done", at=2, to="child")
    with Engine(chain(b=moody), location, durability="normal") as engine:
        engine.run({"x": 1}, thread="asks")
        with pytest.raises(eg.NodeFailed):
            engine.run(thread="fails")
    return location


def test_threads_are_listed_newest_first_filtered_and_paged(filled):
    with Log(filled, readonly=True) as log:
        threads = log.threads()
        assert [(t.thread, t.status, t.step) for t in threads] == [
            ("fails", "failed", 0),
            ("asks", "interrupted", 0),
            ("child", "safe_point", 2),
            ("done", "completed", 4),
        ]
        assert log.threads(after=threads[0], limit=2) == threads[1:3]
        assert log.threads(status="interrupted") == log.inbox() == [threads[1]]
        assert log.threads(forked_from="done") == log.threads(name_contains="HIL") == [threads[2]]
        assert log.threads(before=threads[2].updated) == [threads[3]]
        assert log.threads(since=datetime.now(UTC)) == log.threads(graph="other") == []
        assert threads[2].forked_from == log.state("done", at=2).checkpoint_id
        assert threads[1].interrupts == log.state("asks").interrupts


def test_history_has_a_line_for_each_step(filled):
    with Log(filled, readonly=True) as log:
        lines = [(s.step, s.nodes, s.writes, s.next_nodes) for s in log.history("child")]
    assert lines == [(0, [], [], ["a"]), (1, ["a"], ["x"], ["a"]), (2, ["a"], ["x"], ["a"])]


def test_events_are_the_same_from_any_position(filled):
    with Engine(counter(4), filled) as engine:
        engine.fork("done", at="done@5", to="early")
        for thread in ("child", "early"):
            engine.recover(thread)
            entries = engine.log.events(thread)
            assert [entry.position for entry in entries] == list(range(1, len(entries) + 1))
            for after in range(len(entries) + 2):
                assert engine.log.events(thread, after=after) == entries[after:]
        assert [(e.step, e.event.type) for e in engine.log.events("done", after=2, limit=6)] == [
            (0, "input"),
            *[(1, kind) for kind in ("started", "write", "completed", "step")],
            (2, "started"),
        ]


def test_plain_sql_gets_one_row_for_each_event(filled):
    with Log(filled, readonly=True) as log:
        entries = [(entry.position, entry.event.type) for entry in log.events("done")]
    query = "SELECT position, type FROM events WHERE thread = 'done' ORDER BY position"
    assert sql(filled, query) == entries


@pytest.mark.parametrize("readonly", [True, False])
@pytest.mark.parametrize(
    "harm",
    [
        "DROP TABLE summaries",
        "DELETE FROM summaries",
        "UPDATE summaries SET position = 1, status = 'completed'",
        "UPDATE summaries SET interrupts = '[', status = 'nonsense'",
        "DROP TABLE snapshots",
    ],
)
@pytest.mark.sampled
def test_without_its_caches_a_log_says_the_same(harm, readonly, filled):
    def everything():
        with Log(filled, readonly=readonly) as log:
            return log.threads(), log.inbox(), log.state("child")

    before = everything()
    sql(filled, harm)
    if readonly and harm.startswith("DROP") and is_url(filled):  # Only a writer can restore it.
        with pytest.raises(eg.CorruptLog, match="`rebuild` repairs it"):
            everything()
        Log(filled).close()
    assert everything() == before


def test_a_damaged_snapshot_is_passed_over(location):
    with Engine(counter(700), location, durability="normal") as engine:
        engine.run(thread="t")
    assert sql(
        location, "UPDATE snapshots SET state = replace(state, '\"x\":[', '\"x\":[1') RETURNING 1"
    )
    with Log(location) as log:
        assert log.state("t").versions["x"] == log.state("t", at=700).values["x"] == 700


def test_a_fork_stores_the_same_whatever_the_history(tmp_path):
    def stored(steps):
        db = tmp_path / f"{steps}.db"
        with Engine(counter(steps), db, durability="normal") as engine:
            engine.run(thread="t")
            engine.fork("t", to="fork")
        return sql(db, "SELECT length(events) FROM commits WHERE thread = 2"), sql(
            db, "SELECT * FROM snapshots WHERE thread = 2"
        )

    assert stored(2) == stored(900)


def test_forks_outlive_a_deleted_parent_whose_name_is_free_again(filled):
    with Engine(counter(4), filled) as engine:
        log = engine.log
        log.fork("child", at=1, to="grandchild")
        log.delete("done")
        log.delete("child")
        with pytest.raises(eg.UnknownThread):
            log.state("done")
        assert engine.run({"x": 10}, thread="done").values["x"] == 11
        assert engine.resume("grandchild").execution_trace == ["a"] * 3
        for info in log.threads():
            log.delete(info.thread)
    assert sql(filled, "SELECT count(*) FROM commits UNION SELECT count(*) FROM threads") == [(0,)]


@pytest.mark.parametrize(
    "harm",
    [
        "UPDATE commits SET events = replace(events, '\"value\":3', '\"value\":8') WHERE step = 3",
        "UPDATE commits SET time_us = 7 WHERE step = 3",
        "DELETE FROM commits WHERE step = 3",
        "DELETE FROM commits WHERE step >= 3",
    ],
)
def test_damage_is_refused_and_what_precedes_it_is_read_and_forked(harm, filled):
    sql(filled, harm)
    with Engine(counter(4), filled) as engine:
        with pytest.raises(eg.CorruptLog, match="'done' is damaged") as caught:
            engine.state("done")
        fork = engine.fork("done", at=f"done@{caught.value.position - 1}")
        assert fork.values["x"] == 2
        assert engine.recover(fork.thread).values["x"] == 4
        engine.log.delete("done")


def test_a_moved_fork_point_is_noticed(filled):
    sql(filled, "UPDATE threads SET base = base + 1 WHERE name = 'child'")
    with Log(filled) as log, pytest.raises(eg.CorruptLog):
        log.state("child")


@pytest.mark.parametrize("thread", ["a b/'\"c", "名前@3", "-x", "long" * 1000], ids=range(4))
def test_any_text_is_a_thread_id(thread, location):
    with Engine(counter(1), location) as engine:
        result = engine.run(thread=thread)
        assert engine.state(thread, at=result.checkpoint_id).thread == thread


@pytest.mark.parametrize("thread", ["", 7, "\ud800", "a\0"], ids=ascii)
def test_anything_else_is_refused(thread):
    with Engine(counter(1), ":memory:") as engine, pytest.raises(eg.InvalidArgument):
        engine.run(thread=thread)
