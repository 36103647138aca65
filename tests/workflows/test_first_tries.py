"""What somebody tries first who makes an agent durable, and is told."""

import httpx2
import pytest

from eventgraph import Engine, InvalidResume, interrupt, step, workflow
from eventgraph.debug import replay
from tests.models.servers import ModelServer, Says


def test_a_plain_call_says_once_that_nothing_is_recorded(caplog):
    double = workflow(lambda n: n * 2, name="called plainly")
    assert [double(1), double(2)] == [2, 4]
    assert ["nothing is recorded" in message for message in caplog.messages] == [True]


def test_a_call_in_a_run_is_not_warned_of(open_engine, caplog):
    inner = workflow(lambda n: n * 2, name="called in a run")
    assert (
        open_engine(workflow(lambda n: inner(n), name="outer")).run({"n": 1}).values["result"] == 2
    )
    assert caplog.messages == []


def test_each_wrong_guess_names_the_way():
    with Engine(workflow(lambda question: question, name="echo"), ":memory:") as engine:
        with pytest.raises(TypeError, match=r"run\(\{'question': \.\.\.\}\)"):
            engine.run(question="Hi")
        with pytest.raises(AttributeError, match=r'values\["result"\]'):
            _ = engine.run({"question": "Hi"}).result
    with pytest.raises(TypeError, match=r"interrupt.*returns=bool"):
        step(approval=True)


def test_an_approval_inside_a_step_takes_only_a_bool_and_acts_once(open_engine):
    charged = []

    @step
    def charge(cents: int) -> None:
        if interrupt(f"Charge {cents}?", returns=bool):
            charged.append(cents)

    engine = open_engine(workflow(lambda: [charge(1), charge(2)], name="shop"))
    asked = engine.run(thread="t")
    with pytest.raises(InvalidResume):
        engine.resume(asked, "no")
    assert engine.resume(engine.resume(asked, True), False).status == "completed"
    assert charged == [1]


def test_replay_finds_a_model_that_was_given_no_recording_client(open_engine):
    with ModelServer(Says("Hi.")) as server:

        @workflow
        def greet():
            request = {"model": "m", "messages": [{"role": "user", "content": "Hi."}]}
            return httpx2.post(f"{server.url}/chat/completions", json=request).status_code

        (engine := open_engine(greet)).run(thread="t")
        report = replay(greet, engine.log, "t")
    assert not report.ok
    assert "127.0.0.1" in str(report)
    assert len(server.requests) == 1
