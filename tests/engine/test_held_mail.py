"""Mail for a runner that does not respond is stored, and still arrives once and in order."""

import os
import signal
import sys

import pytest

from eventgraph import Engine, LimitExceeded, Log, Worker, debug
from eventgraph.log.access import ledgers_of, mail_of
from eventgraph.log.offers import OfferWatcher
from tests.engine.test_mail import GOT, listen
from tests.engines import chain
from tests.waiting import until


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr("eventgraph.log.mail.HOLD_AFTER_S", 0.01)


@pytest.fixture
def _deaf(monkeypatch):
    """The runners of this process hear of no offer."""
    monkeypatch.setattr(OfferWatcher, "watch", lambda *_: True)


def listener(first):
    return chain(GOT, first=lambda state: first() and None, listen=listen)


def run_when_told(location):
    def wait():
        print("running", flush=True)
        sys.stdin.readline()

    print(Engine(listener(wait), location).run(thread="t").status, flush=True)


@pytest.mark.parametrize("fate", ["continued", "killed"])
@pytest.mark.sampled
def test_a_stopped_runners_mail_arrives(location, spawn, fate):
    child = spawn(run_when_told, location)
    assert child.stdout.readline() == "running\n"
    child.send_signal(signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)
    sent = ["a", {"large": "x" * 100_000, "bytes": b"\xff"}, "end"]
    with Engine(listener(lambda: None), location) as engine:
        log = engine.log
        assert [log.send("t", value, "news", key=f"k{n}") for n, value in enumerate(sent)] == [
            1
        ] * 3
        assert not log.send("t", "again", "news", key="k0")
        if fate == "killed":
            child.kill()
            until(lambda: engine.state("t").status == "crashed")
            assert engine.recover("t").status == "completed"
        else:
            child.send_signal(signal.SIGCONT)
            until(lambda: engine.state("t").unread == {"news": 3})
            assert child.communicate("\n")[0] == "completed\n"
        assert log.send("t", "later", "other")
        state = engine.state("t")
        assert (state.values["got"], state.unread) == (sent, {"other": 1})
        assert mail_of(log).held.threads() == []
        assert debug.verify(log).ok


@pytest.mark.usefixtures("_deaf")
def test_a_receive_finds_held_mail(any_engine):
    engine = any_engine(listener(lambda: [engine.log.send("t", m, "news") for m in ("a", "end")]))
    assert engine.run(thread="t").values["got"] == ["a", "end"]
    assert debug.replay(listener(lambda: None), engine.log, "t").ok


@pytest.mark.usefixtures("_deaf")
@pytest.mark.parametrize("by", ["its runner", "a worker"])
def test_mail_that_is_still_held_when_the_run_ends_is_forwarded(db, monkeypatch, by):
    monkeypatch.setattr("eventgraph.engine.mail.HOLD_AFTER_S", 0 if by == "its runner" else 1e9)
    with Engine(chain(send=lambda state: engine.log.send("t", 1, "news") and None), db) as engine:
        engine.run(thread="t")
        if by == "a worker":
            assert engine.state("t").unread == {}
            Worker(engine).run(drain=True)
        assert engine.state("t").unread == {"news": 1}


@pytest.mark.usefixtures("_deaf")
def test_held_mail_is_limited_backed_up_redacted_and_deleted(db, tmp_path, monkeypatch):
    def send(state):
        engine.log.send("t", "pin s3cret-pin-42", "news")
        with pytest.raises(LimitExceeded, match="Nothing was stored"):
            engine.log.send("t", "too many", "news")

    monkeypatch.setattr("eventgraph.engine.mail.HOLD_AFTER_S", 1e9)
    monkeypatch.setattr("eventgraph.log.held_mail.HELD_MAX", 1)
    with Engine(chain(send=send), db) as engine:
        engine.run(thread="t")
        debug.redact(engine.log, "s3cret-pin-42")
        debug.backup(engine.log, tmp_path / "copy.db")
        engine.log.delete("t")
        assert ledgers_of(engine.log).names() == []
    with Log(tmp_path / "copy.db") as copy:
        mail_of(copy).forward_all()
        mail = [entry.event.value for entry in copy.scan("t") if entry.event.type == "mail"]
        assert mail == ["pin [REDACTED]"]
