from pathlib import Path

import pytest

from eventgraph import Engine
from eventgraph.debug import replay
from eventgraph.examples.support import graph

RECEIPT = Path("refunds", "17.txt")


@pytest.fixture
def engine(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Engine(graph, db, durability="normal") as engine:
        yield engine


def say(engine, text):
    return engine.run({"messages": text}, thread="t")


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Where is my parcel?", "Which order is it?"),
        ("What was order 18?", "Order 18 is a teapot, for 24.50."),
        ("Refund order 99.", "Error: There is no order 99."),
    ],
)
def test_what_needs_no_approval_is_answered_at_once(engine, text, answer):
    assert say(engine, text).output["final_response"] == answer


def test_a_refund_waits_for_approval_and_is_paid_once(engine):
    assert say(engine, "Refund order 17.").interrupt_value["arguments"] == {"number": 17}
    assert not RECEIPT.exists()
    assert engine.resume("t", True).output["final_response"] == "Refunded 40.00 for order 17."
    say(engine, "Refund order 17 again.")
    assert "refunded already" in engine.resume("t", True).output["final_response"]
    assert RECEIPT.read_text() == "40.00\n"

    RECEIPT.unlink()
    assert replay(graph, engine.log, "t").ok
    assert not RECEIPT.exists()


def test_a_rejected_refund_is_not_paid(engine):
    say(engine, "Refund order 17.")
    assert "Too late" in engine.resume("t", {"reject": "Too late"}).output["final_response"]
    assert not RECEIPT.exists()
