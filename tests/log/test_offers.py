"""Messages from any process to a thread's runner."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from eventgraph import Log, debug
from tests.debug.upkeep_support import asking, run
from tests.stores import sql, store_of


@pytest.fixture
def logs(location):
    """Two openings of a log whose threads "a" and "b" have the ids 1 and 2."""
    with Log(location, durability="normal") as one, Log(location, durability="normal") as other:
        for name in "ab":
            run(asking(), one, name, {"x": 1})
        yield one, other


@pytest.fixture
def stores(logs):
    return [store_of(log) for log in logs]


def test_a_threads_offers_are_taken_once_and_oldest_first(stores):
    caller, runner = stores
    for thread, token in [(1, "z"), (2, "z"), (1, "gone"), (1, "a")]:
        caller.offer(thread, token, b"\0\xff" + token.encode())
    assert [caller.withdraw(1, "gone"), caller.withdraw(1, "gone")] == [True, False]
    assert runner.take_offers(1) == [("z", b"\0\xffz"), ("a", b"\0\xffa")]
    assert runner.take_offers(1) == []
    assert [caller.withdraw(1, "z"), caller.withdraw(2, "z")] == [False, True]


def test_an_offer_is_either_taken_or_withdrawn(stores):
    caller, runner = stores
    tokens = list(map(str, range(100)))
    with ThreadPoolExecutor(1) as pool:
        for token in tokens:
            caller.offer(1, token, b"")
            taken = pool.submit(runner.take_offers, 1)
            assert caller.withdraw(1, token) + len(taken.result()) == 1


def test_a_look_for_offers_waits_for_no_writer(stores):
    with ThreadPoolExecutor(1) as pool, stores[0].edit():
        assert [pool.submit(store.take_offers, 1).result(20) for store in stores] == [[], []]


def test_offers_go_with_their_thread_and_a_deleted_one_takes_none(logs, stores, location):
    logs[0].fork("a")
    stores[0].offer(1, "before", b"")
    logs[0].delete("a")
    stores[0].offer(1, "after", b"")
    assert sql(location, "SELECT * FROM offered_answers") == []


def test_no_copy_has_an_offer_and_none_outlasts_a_redaction(logs, stores, tmp_path):
    stores[0].offer(1, "token", b"sk-Zq81xWv47 " * 500)
    debug.backup(logs[0], copy := tmp_path / "copy.db")
    assert b"sk-Zq81xWv47" not in copy.read_bytes() + b"".join(debug.export_lines(logs[0], "a"))
    debug.redact(logs[0], "sk-Zq81xWv47")
    assert stores[0].take_offers(1) == []
