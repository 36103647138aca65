"""What the panes stand on, without Textual: positions, steps, pages, and how much is read."""

import random
from dataclasses import replace

import msgspec
import pytest

from eventgraph import END, START, Channel, Engine, Graph, Log, append
from eventgraph.core import events as ev
from eventgraph.core.codec.untyped import plain
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.threads import (
    PageStart,
    ThreadFilter,
    nested,
    thread_info,
    thread_page,
    with_ancestors,
)
from eventgraph.debug.browsing.values import glimpse
from eventgraph.log.sqlite.store import SqliteStore
from eventgraph.tui import cursor
from eventgraph.tui.rows import RowSheet
from eventgraph.tui.scene import TABS, Choices, PaneSizes, SceneReader, SlowFacts
from eventgraph.tui.views.event import describe, show_event
from tests.tui import agents, timers

SIZES = PaneSizes(60, 50, 4)


def values(moment):
    return {name: plain(held.value) for name, held in moment.top.channels.items()}


def looping(steps):
    graph = Graph({"items": Channel(list[str], reducer=append)})
    graph.add_node("add", lambda _, ctx: {"items": f"item {ctx.step} " + "x" * 400})
    graph.add_edge(START, "add")
    graph.add_conditional_edges("add", lambda s: "add" if len(s["items"]) < steps else END)
    return graph


@pytest.fixture(scope="module")
def long_log():
    with Engine(looping(3000), ":memory:") as engine:
        engine.run(thread="long", max_steps=3000)
        yield engine.log


def test_every_position_in_any_order_has_the_log_s_own_state(shop_db):
    with Log(shop_db, readonly=True) as log:
        for info in log.threads():
            recording = Recording(log, info.thread)
            for position in random.Random(0).choices(range(1, recording.head + 1), k=150):
                state = log.state(info.thread, at=f"{info.thread}@{position}")
                assert values(recording.moment(position)) == state.values


def test_steps_end_where_the_history_says_in_a_fork_taken_anywhere(shop_db):
    with Log(shop_db) as log:
        for position in range(1, Recording(log, "order-15").head + 1):
            fork = log.fork("order-15", at=f"order-15@{position}").thread
            for line in reversed(log.history(fork)):
                assert f"{fork}@{Recording(log, fork).step(line.step).last}" == line.checkpoint_id
            recording = Recording(log, fork)
            assert recording.step(recording.last_step).last == recording.head


def test_every_tab_can_show_every_position(shop_db):
    timers.build(shop_db)
    agents.delegate(shop_db)
    with Log(shop_db) as log:
        log.delete("chat-2")  # It is the start of chat-1.
        log.fork("order-15", at="order-15@1", to="early")
        for info in log.threads():
            reader = SceneReader(log, info.thread)
            for position in range(1, Recording(log, info.thread).head + 1):
                reader.move(cursor.to_position(position), on_event=bool(position % 2))
                for tab in TABS:
                    scene = reader.read(Choices(tab), SIZES, SlowFacts())
                    assert [row.current for row in scene.trace].count(True) == 1
                    assert all(row.text.cell_length <= SIZES.detail_width for row in scene.detail)


def test_bookmarks_give_the_same_state_as_a_fresh_fold(long_log):
    recording = Recording(long_log, "long")
    for step in (3000, 2999, 700, 2000, 701, 1):
        moment = recording.moment(recording.step(step).last)
        assert values(moment) == long_log.state("long", at=step).values


@pytest.mark.parametrize("tab", ["Call", "State", "Diff", "Blame", "Chat"])
def test_a_scrub_reads_little_of_a_long_thread_without_snapshots(long_log, monkeypatch, tab):
    reader, commits = SceneReader(long_log, "long"), []
    reader.read(Choices(tab), SIZES, SlowFacts())
    read = SqliteStore.read
    monkeypatch.setattr(SqliteStore, "read", lambda *a: commits.extend(got := read(*a)) or got)
    for _ in range(10):
        reader.move(cursor.by_steps(-1))
        scene = reader.read(Choices(tab), SIZES, SlowFacts())
    assert scene.place.step == 2991
    assert len(commits) < 10 * 1500


def test_a_held_key_reads_only_where_it_ends(long_log):
    reader = SceneReader(long_log, "long")
    for _ in range(50):
        reader.move(cursor.by_steps(-1))
    assert reader.read(Choices(), SIZES, SlowFacts()).place.step == 2951
    assert reader.recording.moment.cache_info().misses == 1


def test_pages_meet_in_both_directions_and_forks_bring_their_parents():
    with Engine(looping(1), ":memory:") as engine:
        log = engine.log
        for index in range(7):
            engine.run(thread=f"t{index}")
        log.fork("t0", to="child")
        log.fork("child", to="grandchild")
        names = [info.thread for info in log.threads()]
        for backwards in (False, True):
            start, seen = PageStart(backwards=backwards), []
            while start:
                page = thread_page(log, ThreadFilter(), start, 4)
                listed = [info.thread for info in page.threads]
                seen, start = (
                    (listed + seen, page.newer) if backwards else (seen + listed, page.older)
                )
            assert seen == names
        newest = with_ancestors(log, log.threads(limit=3))
        assert [(each.info.thread, len(each.branches)) for each in nested(newest)] == [
            ("t0", 0),
            ("child", 1),
            ("grandchild", 2),
            ("t6", 0),
        ]


def test_a_subagent_s_thread_stands_under_its_caller_and_not_its_origin(shop_db):
    with Log(shop_db, readonly=True) as log:
        infos = [thread_info(log, name) for name in ("order-15", "order-17", "what-if")]
    infos[2] = replace(infos[2], delegated_by="order-17")
    assert [each.info.thread for each in nested(infos) if each.branches] == ["what-if"]
    assert [each.info.thread for each in nested(infos)][1:] == ["order-17", "what-if"]


def test_a_glimpse_shows_the_start_of_a_stored_value():
    assert glimpse([{"$": "tuple", "v": [1, 2]}, *range(10**6)], 16) == "[[1, 2], 0, 1, …"
    assert glimpse({"$": "decimal", "v": "1.50"}) == "1.50"


class Mailed(ev.TaskEvent, frozen=True, kw_only=True, tag="mail_sent"):
    to: str
    body: ev.Value
    error: str = ""
    bounce: ev.Fault | None = None


class Scheduled(ev.Event, frozen=True, tag="scheduled"):
    every_s: int
    channel: list[str]


@pytest.mark.parametrize(
    ("event", "in_a_line", "in_detail"),
    [
        (
            Mailed("notify", 2, to="ada", body={"text": "x" * 10**6}),
            f'notify[2] mail sent to="ada" body={{"text": "{"x" * 29}…',
            ["#7 mail_sent", 'to "ada"', "1,000,000 chars"],
        ),
        (
            Mailed("notify", to="\x1b", body=None, error="late"),
            r'notify mail sent to="\u001b" body=null error="late"',
            ['error "late"'],
        ),
        (
            Mailed("notify", to="", body=1, bounce=ev.Fault("OSError", "full")),
            'notify mail sent to="" body=1 bounce={"type": "OSError", "message": "full"}',
            ["OSError: full"],
        ),
        (Scheduled(60, ["a"]), 'scheduled every_s=60 channel=["a"]', ["every_s 60"]),
    ],
    ids=["a long value", "text called error", "a fault", "of no task"],
)
def test_an_event_of_a_new_type_is_shown_by_its_fields(event, in_a_line, in_detail):
    assert describe(event).plain == in_a_line
    with Engine(looping(1), ":memory:") as engine:
        recording = Recording(engine.log, engine.run().thread)
        stored = recording.entry(7)
        recording.entry = lambda _position: msgspec.structs.replace(stored, event=event)
        view, sheet = cursor.CursorView(recording, 7, None), RowSheet(60)
        show_event(sheet, view)
        assert view.channel in view.moment.top.channels
    detail = "\n".join(row.text.plain for row in sheet.rows)
    assert [text for text in in_detail if text not in detail] == []


def test_what_is_written_at_a_pause_is_in_the_state():
    graph = Graph({"draft": Channel(str)})
    graph.add_node("ask", lambda _, ctx: ctx.interrupt("Fine?", update={"draft": "Dear Ada"}))
    graph.add_edge(START, "ask")
    with Engine(graph, ":memory:") as engine:
        engine.run(thread="t")
        recording = Recording(engine.log, "t")
        assert values(recording.moment(recording.head)) == {"draft": "Dear Ada"}
