"""Ctrl-C in a process that lives on, as a notebook does, leaves no lock held."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest

from eventgraph import Engine, Log
from tests.engines import chain
from tests.stores import store_of

GRAPH = chain(a=lambda state: None)
TAKING_LOCKS = "ctrl_c", "connections", "locks", "guard", "contextlib", "threading"


@pytest.fixture(autouse=True)
def default_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@contextmanager
def pressing_at_a_new_place(tried):
    """Send SIGINT where Python would handle it, at the first such place that is not in `tried`."""

    def press(frame, event, _argument):
        module = frame.f_globals.get("__name__", "").rpartition(".")[2]
        place = frame.f_code, frame.f_lasti, frame.f_back.f_code
        if event in ("call", "c_return") and module in TAKING_LOCKS and place not in tried:
            sys.setprofile(None)
            tried.add(place)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(press)
    try:
        yield
    finally:
        sys.setprofile(None)


# Python reports and drops a KeyboardInterrupt that lands in a finalizer.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "call",
    [lambda engine, name: engine.submit(thread=name), lambda engine, _: engine.log.threads()],
    ids=["write", "read"],
)
def test_ctrl_c_at_any_point_leaves_no_lock_held(call, location):
    tried, errors = set(), []
    with (
        Engine(GRAPH, location, durability="normal") as engine,
        Engine(GRAPH, location, durability="normal") as other,
        ThreadPoolExecutor(1) as elsewhere,
    ):
        for number in count():
            try:
                with pressing_at_a_new_place(tried):
                    call(engine, f"t{number}")
            except KeyboardInterrupt as error:
                errors.append(error)  # A shell keeps the traceback, and all that it holds.
            for each in (other, engine):
                assert elsewhere.submit(each.submit).result(60).status == "submitted"
            if len(tried) == number:
                break
    assert len(errors) > 10


def test_a_programs_own_handler_gets_the_press_once_the_lock_is_free(location):
    seen = []
    signal.signal(signal.SIGINT, handler := lambda *_: seen.append("pressed"))
    with Log(location) as log, store_of(log).edit():
        signal.raise_signal(signal.SIGINT)
        seen.append("committing")
    assert signal.signal(signal.SIGINT, signal.default_int_handler) is handler
    assert seen == ["committing", "pressed"]


def test_ctrl_c_ends_a_wait_for_another_writer(db):
    def press_in_the_wait(frame, event, argument):
        if event == "c_return" and argument.__name__ == "sleep":
            signal.raise_signal(signal.SIGINT)

    with Engine(GRAPH, db) as engine, Log(db) as holder, store_of(holder).edit():
        sys.setprofile(press_in_the_wait)
        try:
            with pytest.raises(KeyboardInterrupt):
                engine.submit()
        finally:
            sys.setprofile(None)


def test_a_press_that_wakes_no_wait_still_stops_a_run(db):
    """As on Windows: the signal goes to another OS thread, so the main one sleeps on."""
    over = threading.Event()

    def press(state):
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        over.wait()

    with Engine(chain(a=(press, {"timeout": 3600})), db) as engine:
        with pytest.raises(KeyboardInterrupt):
            engine.run(thread="t")
        over.set()
        assert engine.state("t").status == "cancelled"
