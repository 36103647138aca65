"""Workers leave a thread of an import or a backup until someone takes it up."""

from collections import Counter

import pytest

import eventgraph as eg
from eventgraph import Engine, Log, Worker, debug
from eventgraph.core.events import Claimed
from eventgraph.log.access import journals_of
from eventgraph.log.locations import is_url
from tests.debug.upkeep_support import everything
from tests.engines import chain
from tests.format_1.program import agent_graph, model
from tests.format_1.reading import FOLDER, lay_out

KINDS = ["queued", "crashed", "sleeping", "answered", "timed"]
SECRET = "sk-Zq81xWv47"
HOUR = 3600


@pytest.fixture
def paid():
    return Counter()


@pytest.fixture
def graph(paid):
    def hold(state, ctx):
        match state["x"]:
            case "sleeping":
                ctx.sleep(HOUR)
            case "answered" | "asks":
                ctx.interrupt("Pay?")
            case "timed":
                ctx.interrupt("Pay?", timeout=HOUR, default=True)

    return chain(hold=hold, pay=lambda state: paid.update([state["x"]]))


@pytest.fixture
def original(graph, location, clock):
    """A log with a thread of each kind that is due, and one that waits for an answer."""
    with Engine(graph, location, durability="normal") as engine:
        log = engine.log
        for kind in [*KINDS, "asks"]:
            engine.submit({"x": kind, "log": SECRET}, thread=kind)
            if kind not in ("queued", "crashed"):
                clock.move(-10_000)
                engine.resume(kind, park=True)
                clock.move(10_000)
        log.answer("answered", {log.state("answered").interrupts[0].id: True})
        journal = journals_of(log).open("crashed")
        journal.record(Claimed("gone.1", "resume"))
        journal.flush()
        yield log


@pytest.fixture(params=["import", "backup"])
def maker(request):
    return request.param


@pytest.fixture
def copy(maker, original, location, tmp_path, request):
    path = tmp_path / "copy.db"
    if maker == "backup":
        debug.backup(original, path)
    elif is_url(location):
        path = request.getfixturevalue("postgres_server").empty_database("copy")
    with Log(path, durability="normal") as log:
        for info in original.threads() if maker == "import" else ():
            debug.export_thread(original, info.thread, tmp_path / "t.jsonl", overwrite=True)
            debug.import_thread(log, tmp_path / "t.jsonl")
        yield log


def drain(graph, log):
    with Engine(graph, log) as engine:
        Worker(engine).run(drain=True)


def marks(log):
    return {info.thread: info.copied for info in log.threads() if info.copied}


def test_workers_do_the_work_once_until_the_copies_are_taken_up(graph, original, copy, maker, paid):
    before = everything(copy)
    assert before == everything(original)
    assert (marks(original), marks(copy)) == ({}, dict.fromkeys([*KINDS, "asks"], maker))
    assert [copy.wait(kind, timeout=0).status for kind in KINDS[:2]] == ["submitted", "crashed"]
    drain(graph, copy)
    drain(graph, original)
    assert (paid, everything(copy)) == (dict.fromkeys(KINDS, 1), before)

    assert [info.thread for info in debug.take_up(copy, "queued")] == ["queued"]
    drain(graph, copy)
    assert paid == dict.fromkeys(KINDS, 1) | {"queued": 2}

    assert {info.thread for info in debug.take_up(copy)} == {*KINDS[1:], "asks"}
    drain(graph, copy)
    assert (paid, marks(copy), debug.verify(copy).ok) == (dict.fromkeys(KINDS, 2), {}, True)


def test_looking_after_a_copy_takes_nothing_up(graph, copy, paid):
    with Engine(graph, copy) as engine:
        engine.update_state("queued", {"log": "a note"})
        engine.fork("sleeping")
        with pytest.raises(eg.NothingToRecover):
            engine.recover("queued")
    assert len(debug.redact(copy, SECRET).positions) == 7
    assert debug.rebuild(copy) == []
    drain(graph, copy)
    assert (paid, len(marks(copy))) == ({}, 6)


def test_a_call_on_a_copy_takes_up_that_thread_alone(graph, copy, paid, open_engine):
    engine = open_engine(graph, copy)
    engine.resume("queued")
    engine.recover("crashed")
    copy.answer("asks", {copy.state("asks").interrupts[0].id: True})
    engine.abandon("timed")
    engine.submit({"x": "anew"}, thread="timed")
    engine.submit({"x": "again"}, thread="queued")
    drain(graph, copy)
    assert paid == dict.fromkeys(["queued", "crashed", "asks", "anew", "again"], 1)
    assert marks(copy).keys() == {"sleeping", "answered"}


def test_a_child_waits_with_its_parent(location, tmp_path):
    with Engine(agent_graph(model()), ":memory:") as engine:
        question = engine.run({"messages": "Refund order 7."}, thread="t").interrupt_id
        engine.log.answer("t", {question: True})
        debug.export_thread(engine.log, "t", tmp_path / "t.jsonl")
    with Log(location) as log:
        debug.import_thread(log, tmp_path / "t.jsonl")
        (child,), before = log.children("t"), everything(log)
        drain(agent_graph(model()), log)
        assert everything(log) == before
        with pytest.raises(eg.ValidationError, match="delegated child"):
            debug.take_up(log, child.thread)
        debug.take_up(log, ["t"])
        drain(agent_graph(model()), log)
        assert {info.status for info in log.threads()} == {"completed"}


def test_a_reader_of_a_format_1_log_sees_a_copy_that_comes_after_the_migration(location):
    with Log(lay_out(location), readonly=True) as reader:
        assert [marks(reader) for _ in range(8)] == [{}] * 8  # The query is prepared by now.
        with Log(location) as log:
            debug.import_thread(log, FOLDER / "agent.jsonl", to="copy")
        assert marks(reader) == {"copy": "import"}
