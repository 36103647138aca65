"""An answer reaches the question that its giver saw: once, and while other tasks still run."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import pytest

import eventgraph as eg
from eventgraph import Command, InvalidResume, Log, Send
from eventgraph.debug import replay, verify
from tests.engines import chain, parallel
from tests.waiting import until


def approving(paid, returns=bool):
    def pay(state, ctx):
        for amount in (5, 5000):
            if ctx.interrupt({"pay": amount}, returns=returns):
                ctx.effect("pay", paid.append, amount)

    return chain(pay=pay)


NAMES = {
    "result": lambda engine, result: result,
    "state": lambda engine, result: engine.state("t"),
    "listing": lambda engine, result: engine.log.inbox()[0],
    "interrupt": lambda engine, result: result.interrupts[0],
    "listed interrupt": lambda engine, result: engine.log.inbox()[0].interrupts[0],
    "text": lambda engine, result: f"t:{result.interrupt_id}",
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled
def test_a_named_answer_that_is_sent_twice_approves_once(name, any_engine):
    paid = []
    engine = any_engine(approving(paid))
    first = NAMES[name](engine, engine.run(thread="t"))
    second = NAMES[name](engine, engine.resume(first, True))
    for call in (engine.resume, engine.log.answer):
        with pytest.raises(InvalidResume, match="not pending"):
            call(first, True)
    assert paid == [5]
    engine.log.answer(second, True)
    assert (engine.resume("t").status, paid) == ("completed", [5, 5000])


@pytest.mark.parametrize("returns", [bool, bool | str, Any, Literal[True, False]])
@pytest.mark.sampled
def test_a_bare_approval_that_may_be_a_repeat_is_refused(returns, any_engine):
    paid = []
    any_engine(approving(paid, returns)).run(thread="t")
    second = any_engine(approving(paid, returns)).resume("t", True)
    engine = any_engine(approving(paid, returns))
    with pytest.raises(InvalidResume, match=f"sent twice.*'t:{second.interrupt_id}'"):
        engine.resume("t", True)
    assert (engine.resume("t", False).status, paid) == ("completed", [5])
    engine.run(thread="t")
    assert engine.resume("t", False).interrupted  # A new turn has no answer before it.


def test_a_bare_retry_that_is_sent_twice_runs_one_effect_in_doubt(any_engine):
    tries = []

    def pay():
        tries.append(1)
        raise eg.InDoubt("no reply")

    engine = any_engine(chain(a=lambda state, ctx: ctx.effect("pay", pay)))
    engine.run(thread="t")
    again = engine.resume("t", "retry")
    with pytest.raises(InvalidResume, match="sent twice"):
        engine.resume("t", "retry")
    assert len(tries) == 2
    assert engine.resume(again, {"result": None}).status == "completed"


def test_other_questions_take_the_same_bare_answer_again(any_engine):
    engine = any_engine(chain(a=lambda s, ctx: {"log": [ctx.interrupt(n) for n in "12"]}))
    engine.run(thread="t")
    engine.resume("t", "yes")
    assert engine.resume("t", "yes").values["log"] == ["yes", "yes"]


def test_a_thread_whose_name_looks_like_a_question_is_that_thread(any_engine):
    engine = any_engine(chain(a=lambda state, ctx: {"x": ctx.interrupt("?")}))
    name = f"t:{engine.run(thread='t').interrupt_id}"
    engine.run(thread=name)
    assert engine.resume(name, 1).thread == name
    assert engine.state("t").interrupts


class Beside:
    """A task that asks, and one that runs until the first has used its answers."""

    def __init__(self, count=1, **options):
        self.told, self.count, self.options = threading.Event(), count, options

    def ask(self, state, ctx):
        given = [ctx.interrupt(n, returns=int, **self.options) for n in range(self.count)]
        self.told.set()
        return {"x": given}

    def work(self, state):
        return {"log": self.told.wait(60)}

    def graph(self, shape="flat"):
        if shape == "flat":
            return parallel(ask=self.ask, work=self.work)
        if shape == "nested":
            return parallel(host=chain(ask=self.ask), work=self.work)
        graph = chain(split=lambda state: Command(sends=[Send("ask", {}), Send("work", {})]))
        graph.add_node("ask", self.ask)
        graph.add_node("work", self.work)
        return graph


@pytest.mark.parametrize("shape", ["flat", "nested", "sent"])
@pytest.mark.sampled
def test_questions_are_seen_and_answered_while_a_sibling_runs(shape, any_engine, location):
    engine = any_engine(graph := Beside(count=2).graph(shape))
    with ThreadPoolExecutor() as pool, Log(location) as log:
        running = pool.submit(engine.run, thread="t")
        for number in range(2):
            (info,) = until(log.inbox)
            assert (info.status, info.interrupts[0].value) == ("running", number)
            assert info.interrupts == log.state("t").interrupts == log.threads()[0].interrupts
            with pytest.raises(eg.InvalidValue, match="expected int"):
                log.answer(info, "ten")
            log.answer(info, 10 + number)
        assert running.result().values == {"x": [10, 11], "log": [True]}
        assert log.inbox() == []
        assert verify(log).ok
        assert replay(graph, log, "t").ok


def test_of_rival_answers_only_the_one_that_was_taken_succeeds(any_engine, location):
    def answer(question, value):
        try:
            log.answer(question, value)
        except InvalidResume:
            return []
        return [value]

    engine = any_engine(Beside().graph())
    with ThreadPoolExecutor(5) as pool, Log(location) as log:
        running = pool.submit(engine.run, thread="t")
        (info,) = until(log.inbox)
        taken = [value for values in pool.map(answer, [info] * 4, range(4)) for value in values]
        assert running.result().values["x"] == taken


def test_an_answer_that_no_runner_takes_is_refused_and_withdrawn(db, monkeypatch):
    beside = Beside()
    monkeypatch.setattr("eventgraph.log.offers.OfferWatcher.watch", lambda *_: True)
    monkeypatch.setattr("eventgraph.log.waiting.RUNNER_WAIT_S", 0.1)
    with ThreadPoolExecutor() as pool, eg.Engine(beside.graph(), db) as engine:
        running = pool.submit(engine.run, thread="t")
        with pytest.raises(eg.ThreadBusy, match="answer again"):
            engine.log.answer(until(engine.log.inbox)[0], 1)
        beside.told.set()
        assert running.result().interrupted


def test_a_question_does_not_time_out_while_its_caller_is_held_up(any_engine, clock):
    def ask(state, ctx):
        return {"x": ctx.interrupt("Stop?", timeout=3600, default="unseen")}

    def slow(state):
        until(engine.log.inbox)
        time.sleep(0.1)
        clock.move(7200)

    engine = any_engine(parallel(ask=ask, slow=slow))
    assert engine.resume(engine.run(), "seen").values["x"] == "seen"


def test_a_short_time_out_is_put_off_for_as_long_as_the_call_goes_on(any_engine):
    def ask(state, ctx):
        return {"x": ctx.interrupt("Stop?", timeout=0.5, default="unseen")}

    def slow(state):
        first = until(engine.log.inbox)[0].interrupts[0].deadline
        until(lambda: engine.log.state("t").interrupts[0].deadline > first)

    engine = any_engine(parallel(ask=ask, slow=slow))
    assert engine.run(thread="t").interrupt_value == "Stop?"


def test_a_question_that_a_failure_hid_has_its_time_again(any_engine, clock):
    def ask(state, ctx):
        return {"x": ctx.interrupt("Stop?", timeout=3600, default="unseen")}

    with pytest.raises(eg.NodeFailed):
        any_engine(parallel(ask=ask, work=lambda state: 1 / 0)).run(thread="t")
    clock.move(7200)
    engine = any_engine(parallel(ask=ask, work=lambda state: None))
    assert engine.resume(engine.recover("t"), "seen").values["x"] == "seen"
