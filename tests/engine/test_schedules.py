"""Schedules and priorities, under workers in this process and in killed ones."""

import threading
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

import eventgraph as eg
from eventgraph import Engine, Log, Worker, debug
from eventgraph.log.access import ledgers_of, listing_of
from eventgraph.log.cron import next_time
from eventgraph.log.ledgers import Ledgers
from eventgraph.log.store import Query
from tests.engines import chain
from tests.processes import die, run_until_killed
from tests.stores import sql
from tests.waiting import until

HOUR = 3600


def noting():
    return chain(note=lambda state: {"log": state["x"]})


GRAPH = noting().name


@pytest.fixture
def engine(location):
    with Engine(noting(), location, durability="normal") as engine:
        yield engine


def drain(engine):
    """Gives the `x` of each thread, oldest first."""
    Worker(engine).run(drain=True)
    infos = sorted(engine.log.threads(), key=lambda info: info.created)
    assert {info.status for info in infos} <= {"completed"}
    return [engine.state(info.thread).values["x"] for info in infos]


def test_each_tick_starts_a_thread_with_the_input(engine, clock):
    made = engine.log.schedule("s", GRAPH, every=HOUR, input={"x": (1, b"2")}, metadata={"a": 1})
    assert made.next_run == made.created + timedelta(hours=1)
    assert drain(engine) == []
    for ticks in (1, 2):
        clock.move(HOUR)
        assert drain(engine) == drain(engine) == [(1, b"2")] * ticks
    [now] = engine.log.schedules()
    assert (now.runs, now.metadata) == (2, {"a": 1})
    assert len(engine.log.threads(metadata={"a": 1})) == 2
    assert now.last_thread == f"s-{made.next_run + timedelta(hours=1):%Y%m%dT%H%M%SZ}"
    assert debug.verify(engine.log).ok


@pytest.mark.parametrize(("catch_up", "runs"), [("one", 1), ("all", 5), ("none", 0)])
def test_missed_ticks(engine, clock, catch_up, runs):
    made = engine.log.schedule("s", GRAPH, every=HOUR, input={"x": 1}, catch_up=catch_up)
    clock.move(5.5 * HOUR)
    assert drain(engine) == [1] * runs
    assert engine.log.schedules()[0].next_run == made.created + timedelta(hours=6)


def test_a_schedule_is_paused_changed_ended_and_removed(engine, clock):
    log = engine.log
    made = log.schedule("s", GRAPH, every=HOUR, input={"x": 1})
    clock.move(HOUR / 2)
    assert log.schedule("s", GRAPH, every=HOUR, input={"x": 1}) == made
    assert log.schedule("s", GRAPH, every=HOUR, input={"x": 2}).next_run == made.next_run
    assert log.pause_schedule("s").next_run is None
    clock.move(2 * HOUR)
    end = made.created + timedelta(hours=3.5)
    assert log.schedule("s", GRAPH, every=HOUR, input={"x": 2}).paused
    assert drain(engine) == []
    assert log.resume_schedule("s").next_run == made.created + timedelta(hours=3)
    log.schedule("s", GRAPH, every=HOUR, input={"x": 3}, until=end)
    for _ in range(2):
        clock.move(HOUR)
        assert drain(engine) == [3]
    assert log.schedules()[0].next_run is None
    log.remove_schedule("s")
    assert log.schedules() == []
    with pytest.raises(eg.InvalidArgument, match="no schedule 's'"):
        log.remove_schedule("s")


def test_a_refused_tick_says_why_and_stops_nothing_else(engine, clock, caplog):
    engine.log.schedule("bad", GRAPH, every=HOUR, input={"y": 1})
    engine.log.schedule("good", GRAPH, every=HOUR, input={"x": 1})
    engine.log.schedule("other", "a graph of another worker", every=HOUR)
    clock.move(HOUR)
    assert drain(engine) == [1]
    bad, _, other = engine.log.schedules()
    assert "no channel 'y'" in bad.error
    assert bad.error in caplog.text
    assert (bad.runs, other.runs, other.error) == (0, 0, None)


def test_running_workers_fire_each_tick_once_and_the_ledger_stays_short(location, clock):
    with ExitStack() as stack:
        for _ in range(3):
            engine = stack.enter_context(Engine(noting(), location, durability="normal"))
            stack.enter_context(Worker(engine))
        log = engine.log
        made = log.schedule("s", GRAPH, every=HOUR, input={"x": 1}, catch_up="all")
        clock.move(105 * HOUR)
        until(lambda: len(log.threads(status="completed")) >= 105)
    times = (made.created + timedelta(hours=n) for n in range(1, 106))
    assert sorted(i.thread for i in log_threads(location)) == [
        f"s-{t:%Y%m%dT%H%M%SZ}" for t in times
    ]
    with Log(location) as log:
        assert ledgers_of(log).length("schedule/s") < 10
    assert sql(location, "SELECT count(*) FROM threads WHERE deleted") == [(1,)]


def log_threads(location):
    with Log(location) as log:
        return log.threads()


def die_in_a_tick(location):
    """The thread is submitted by then, and the tick is not yet noted."""
    Ledgers.append = lambda *_: die()
    Worker(Engine(noting(), location)).run()


def test_a_kill_inside_a_tick_neither_loses_nor_doubles_it(engine, location, clock):
    clock.move(-HOUR)
    engine.log.schedule("s", GRAPH, every=HOUR, input={"x": 1})
    clock.move(HOUR)
    run_until_killed(die_in_a_tick, location)
    assert engine.log.threads() == []
    assert drain(engine) == [1]


def test_a_backup_fires_nothing_until_it_is_taken_up(engine, clock, tmp_path):
    engine.log.schedule("s", GRAPH, every=HOUR, input={"x": 1})
    debug.backup(engine.log, tmp_path / "copy.db")
    clock.move(HOUR)
    with Engine(noting(), tmp_path / "copy.db") as copy:
        assert copy.log.schedule("s", GRAPH, every=HOUR, input={"x": 2}).copied == "backup"
        assert drain(copy) == []
        debug.take_up(copy.log)
        assert drain(copy) == [2]
    assert drain(engine) == [1]


def test_a_redacted_input_is_not_run(engine, clock):
    engine.log.schedule("s", GRAPH, every=HOUR, input={"x": "token hunter2"})
    debug.redact(engine.log, "hunter2")
    clock.move(HOUR)
    assert drain(engine) == []
    [found] = engine.log.schedules()
    assert found.input == {"x": "token [REDACTED]"}
    assert "redacted" in found.error


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "either"),
        ({"every": 1, "cron": "* * * * *"}, "either"),
        ({"every": 0}, "at least"),
        ({"every": float("nan")}, "seconds"),
        ({"every": 1, "timezone": "UTC"}, "goes with"),
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "0 0 30 2 *"}, "Bad day"),
        ({"cron": "0 7 * * *", "timezone": "../Mars"}, "Europe/Paris"),
        ({"every": 1, "catch_up": True}, "catch_up"),
        ({"every": 1, "input": [1]}, "a dict"),
        ({"every": 1, "input": {"x": object()}}, "input"),
        ({"every": 1, "priority": 10**7}, "priority"),
    ],
)
def test_a_bad_schedule_is_refused(options, words):
    with Log(":memory:") as log:
        with pytest.raises(eg.EventgraphError, match=words):
            log.schedule("s", GRAPH, **options)
        assert log.schedules() == []


def ticks(cron, zone, start, days):
    time, found = start, []
    while (time := next_time(cron, zone, time)) < start + timedelta(days=days):
        found.append(time)
    return found


@pytest.mark.parametrize("zone", ["America/New_York", "Europe/Berlin", "Australia/Lord_Howe"])
def test_daylight_saving_neither_skips_nor_doubles_a_run(zone):
    start = datetime(2027, 1, 1, 12, tzinfo=ZoneInfo(zone)).astimezone(UTC)
    daily = {"30 1 * * *": 1, "30 2 * * *": 1, "0 30 2 * * *": 1, "*/20 2 * * *": 3}
    for cron, each_day in daily.items():
        assert len(ticks(cron, zone, start, 365)) == 365 * each_day, cron


@pytest.mark.parametrize("cron", ["0 * * * *", "0 0-23 * * *"])
@pytest.mark.parametrize("start", [(2027, 3, 13), (2027, 11, 6)])
def test_an_hourly_schedule_keeps_to_elapsed_time(cron, start):
    times = ticks(cron, "America/New_York", datetime(*start, tzinfo=UTC), 3)
    assert {b - a for a, b in pairwise(times)} == {timedelta(hours=1)}


@pytest.mark.parametrize(
    ("cron", "days"),
    [("0 0 * * sat-sun", [2, 3]), ("0 0 * * SUN-SUN", [3]), ("@weekly", [3]), ("@monthly", [])],
)
def test_cron_has_weekends_and_nicknames(cron, days):
    assert [time.day for time in ticks(cron, "UTC", datetime(2027, 1, 1, tzinfo=UTC), 7)] == days


def test_a_time_that_fired_before_the_clocks_went_back_does_not_come_again():
    again = datetime(2027, 11, 7, 1, 10, fold=1, tzinfo=ZoneInfo("America/New_York"))
    found = next_time("30 1 * * *", "America/New_York", again.astimezone(UTC))
    assert found == datetime(2027, 11, 8, 6, 30, tzinfo=UTC)


def test_a_worker_takes_higher_priorities_first_even_if_they_come_later(location):
    order, began, go = [], threading.Event(), threading.Event()

    def note(state):
        order.append(state["x"])
        began.set()
        go.wait(60)

    with Engine(chain(note=note), location, durability="normal") as engine:
        for x, priority in [("low", -1), ("a", 0), ("high", 5), ("b", 0), ("mid", 2)]:
            engine.submit({"x": x}, priority=priority)
        with Worker(engine, concurrency=1):
            began.wait(60)
            engine.submit({"x": "urgent"}, priority=9)
            go.set()
            until(lambda: len(order) == 6)
        assert debug.verify(engine.log).ok
    assert order == ["high", "urgent", "mid", "a", "b", "low"]


def test_a_queue_of_several_pages_is_listed_by_priority(engine):
    for x in range(210):
        engine.submit({"x": x}, thread=str(x), priority=x % 3)
    query = Query(due_from_us=-2, due_by_us=0, oldest_first=True)
    listed = [int(listing.name) for listing in listing_of(engine.log).listings(query)]
    assert listed == sorted(range(210), key=lambda x: -(x % 3))


def test_ticks_become_turns_of_a_given_thread_even_while_it_is_busy(location, clock):
    began, go = threading.Event(), threading.Event()

    def note(_state):
        began.set()
        go.wait(60)
        return {"log": "tick"}

    with Engine(chain(note=note), location, durability="normal") as engine, Worker(engine):
        engine.log.schedule("s", GRAPH, every=HOUR, thread="t")
        for ticks in (1, 2, 3):
            clock.move(HOUR)
            until(lambda ticks=ticks: engine.log.schedules()[0].runs == ticks)
            began.wait(60)
        go.set()
        until(lambda: engine.state("t").values["log"] == ["tick"] * 3)
        assert [info.thread for info in engine.log.threads()] == ["t"]


def test_a_kill_after_a_turn_is_queued_does_not_double_it(engine, location, clock):
    clock.move(-HOUR)
    engine.log.schedule("s", GRAPH, every=HOUR, input={"x": 1}, thread="t")
    clock.move(HOUR)
    run_until_killed(die_in_a_tick, location)
    drain(engine)
    assert (engine.state("t").values["log"], engine.log.schedules()[0].runs) == ([1], 1)
