"""A fork does not do again what its source did, and an experiment does not act at all."""

import asyncio
import threading
from dataclasses import dataclass

import pytest

import eventgraph as eg
from eventgraph import Log, Retry, Worker
from eventgraph.debug import (
    branch_off,
    export_thread,
    import_thread,
    redact,
    replay,
    search,
    verify,
)
from eventgraph.log.forks import LoggedEffects
from tests.engines import chain


class Bank:
    def __init__(self):
        self.paid, self.errors = [], []

    def pay(self, amount):
        if self.errors:
            raise self.errors.pop()
        self.paid.append(amount)
        return f"receipt {len(self.paid)}"

    def node(self, state, ctx):
        return {"log": ctx.effect("pay", self.pay, state["x"])}

    async def anode(self, state, ctx):
        return {"log": await ctx.aeffect("pay", self.pay, state["x"])}


def approve(state, ctx):
    ctx.interrupt("Pay?")


def answer(engine, thread, value):
    (question,) = engine.state(thread).interrupts
    return engine.resume(thread, answers={question.id: value})


def held(result):
    return [q.value["effect"] for q in result.interrupts if q.kind == "effect" and q.value["held"]]


def experiment(engine, thread="t", **change):
    with branch_off(engine.log, thread, **{"to": "f", **change}) as branch:
        return engine.resume(branch.thread, **branch.arguments)


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def engine(open_engine, location, bank):
    """Its thread `t` has paid 5."""
    engine = open_engine(chain(pay=bank.node), location)
    engine.run({"x": 5}, thread="t")
    return engine


@pytest.fixture
def asking(open_engine, bank):
    """Its thread `t` waits for leave to pay 5."""
    engine = open_engine(chain(approve=approve, pay=bank.anode))
    engine.run({"x": 5}, thread="t")
    return engine


@pytest.mark.parametrize("amount", [5, 6])
@pytest.mark.parametrize(
    ("told", "log"), [("retry", ["receipt 2"]), ({"result": "mine"}, ["mine"])]
)
@pytest.mark.sampled
def test_a_fork_holds_what_its_source_performed(engine, bank, amount, told, log):
    engine.fork("t", at=0, to="f")
    result = engine.resume("f", update={"x": amount})
    assert (held(result), bank.paid) == (["pay"], [5])
    assert result.interrupt_value["arguments"]["args"] == [amount]
    assert replay(chain(pay=bank.node), engine.log, "f").ok
    assert answer(engine, "f", told).values["log"] == log
    assert bank.paid == ([5, amount] if told == "retry" else [5])
    assert replay(chain(pay=bank.node), engine.log, "f").ok


def test_replay_compares_a_held_call(engine, bank):
    engine.fork("t", at=0, to="f")
    engine.resume("f")
    for node in (lambda s, ctx: ctx.effect("pay", bank.pay, 7), lambda s: None):
        assert replay(chain(pay=node), engine.log, "f").divergence.kind == "effect"


def test_no_fork_point_and_no_call_pays_again(engine, bank):
    for entry in engine.log.events("t")[3:]:
        for call in ("resume", "recover", "ensure"):
            fork = engine.fork("t", at=f"t@{entry.position}")
            if call == "ensure":
                engine.ensure({"x": 5}, thread=fork.thread)
            elif fork.status != "completed":
                getattr(engine, call)(fork.thread)
    assert bank.paid == [5]


def test_a_fork_of_a_fork_holds_what_either_source_performed(engine, bank):
    engine.fork("t", at=0, to="f", effects={"pay": "live"})
    engine.fork("f", to="g")
    assert held(engine.resume("g")) == ["pay"]
    assert engine.resume("f").status == "completed"
    assert bank.paid == [5, 5]


def test_a_fork_whose_source_is_deleted_still_holds(engine, bank):
    engine.fork("t", at=0, to="f")
    engine.fork("t", to="later")
    engine.log.delete("t")
    assert "cannot be read" in engine.resume("f").interrupt_value["reason"]
    assert engine.run({"x": 7}, thread="later").status == "completed"
    assert bank.paid == [5, 7]


@pytest.mark.parametrize("source_pays", [False, True])
@pytest.mark.parametrize("exports", [0, 1, 2])
def test_what_the_source_does_after_the_fork_was_taken_counts(
    asking, open_engine, bank, tmp_path, source_pays, exports
):
    asking.fork("t", to="f")
    if source_pays:
        answer(asking, "t", True)
    for number in range(exports):
        export_thread(asking.log, "f", path := tmp_path / f"{number}.jsonl")
        asking = open_engine(chain(approve=approve, pay=bank.anode), tmp_path / f"{number}.db")
        import_thread(asking.log, path)
        assert verify(asking.log).ok
    asking.fork("f", at=0, to="g")
    assert held(answer(asking, "f", True)) == ["pay"] * source_pays
    asking.resume("g")
    assert held(answer(asking, "g", True)) == ["pay"]
    assert bank.paid == [5]


def test_a_worker_holds_too(asking, bank, db):
    answer(asking, "t", True)
    asking.fork("t", at=0, to="f")
    (question,) = asking.resume("f").interrupts
    asking.log.answer("f", {question.id: True})
    with eg.Engine(chain(approve=approve, pay=bank.anode), db) as other:
        Worker(other).run(drain=True)
        assert (held(other.state("f")), bank.paid) == (["pay"], [5])
        other.log.answer("f", {other.state("f").interrupts[0].id: "retry"})
        Worker(other).run(drain=True)
    assert bank.paid == [5, 5]


def test_later_turns_of_a_fork_are_its_own_work(engine, bank):
    engine.fork("t", at=0, to="f")
    engine.resume("f")
    answer(engine, "f", {"result": "mine"})
    assert engine.run({"x": 5}, thread="f").status == "completed"
    engine.fork("t", at=0, to="g")
    engine.abandon("g")
    assert held(engine.run({"x": 6}, thread="g")) == ["pay"]


def test_an_effect_that_raised_in_the_source_runs(open_engine, bank):
    engine, bank.errors = open_engine(chain(pay=bank.node)), [OSError("down")]
    with pytest.raises(eg.NodeFailed):
        engine.run({"x": 5}, thread="t")
    engine.fork("t", at=0, to="f")
    assert (engine.resume("f").status, bank.paid) == ("completed", [5])


def test_leave_to_run_covers_retries_and_is_not_passed_on(open_engine, bank):
    engine = open_engine(chain(pay=(bank.node, {"retry": Retry(tries=2, pause=0)})))
    engine.run({"x": 5}, thread="t")
    engine.fork("t", at=0, to="f")
    engine.resume("f")
    bank.errors = [OSError("down")]
    assert (answer(engine, "f", "retry").status, bank.paid) == ("completed", [5, 5])
    for entry in engine.log.events("f")[3:]:
        if (fork := engine.fork("f", at=f"f@{entry.position}")).status != "completed":
            engine.resume(fork.thread)
    assert bank.paid == [5, 5]


@pytest.mark.parametrize(
    ("amount", "effects", "log", "paid"),
    [
        (5, None, ["receipt 1"], [5]),
        (6, None, [], [5]),
        (5, {"pay": "held"}, [], [5]),
        (5, {"pay": "live"}, ["receipt 2"], [5, 5]),
        (6, {"*": "live"}, ["receipt 2"], [5, 6]),
        (6, {"pay": "recorded", "*": "live"}, [], [5]),
        (6, {"pay": {"result": "stub"}}, ["stub"], [5]),
        (6, {"never reached": "live"}, [], [5]),
    ],
)
@pytest.mark.sampled
def test_each_treatment_in_an_experiment(engine, bank, amount, effects, log, paid):
    result = experiment(engine, values={"x": amount}, effects=effects)
    assert (result.values["log"], bank.paid, held(result)) == (log, paid, ["pay"] * (not log))
    assert replay(chain(pay=bank.node), engine.log, "f").ok


@pytest.mark.parametrize(
    "effects", [{"pay": "skip"}, {"pay": {"value": 1}}, ["pay"], {1: "live"}, {"Pay": "held"}]
)
def test_a_bad_choice_leaves_no_fork(engine, effects):
    with pytest.raises(eg.InvalidArgument):
        engine.fork("t", effects=effects)
    assert len(engine.log.threads()) == 1


def test_an_experiment_stays_one(asking, open_engine, bank, tmp_path):
    answer(asking, "t", True)
    experiment(asking)
    export_thread(asking.log, "f", tmp_path / "f.jsonl")
    graph = chain(approve=approve, pay=bank.anode)
    later, elsewhere = open_engine(graph), open_engine(graph, tmp_path / "other.db")
    later.fork("f", to="g")
    later.fork("f", at="f@4", to="early")
    later.resume("early")
    for thread in ("g", "early", "f"):
        assert answer(later, thread, True).values["log"] == ["receipt 1"]
    later.run({"x": 5}, thread="f")  # The result has been used, so a second payment is held.
    assert held(answer(later, "f", True)) == ["pay"]
    import_thread(elsewhere.log, tmp_path / "f.jsonl")
    assert (held(answer(elsewhere, "f", True)), bank.paid) == (["pay"], [5])


def test_equal_calls_get_their_results_in_order_across_pauses(open_engine, bank):
    engine = open_engine(chain(a=bank.node))
    for _ in range(3):
        engine.run({"x": 5}, thread="t")
    engine.fork("t", at=0, to="f", experiment=True)
    engine.resume("f")
    engine.run({"x": 5}, thread="f")
    engine.fork("f", at=1, to="g")
    for _ in range(2):
        result = engine.run({"x": 5}, thread="g")
    assert (result.values, bank.paid) == (engine.state("t").values, [5, 5, 5])


def test_sends_and_subgraphs_find_their_own_results(open_engine, bank):
    sends = [eg.Send("inner", {"x": amount}) for amount in (1, 2, 2, 3)]
    graph = chain(split=lambda s: eg.Command(sends=sends))
    graph.add_node("inner", lambda s, ctx: {"log": ctx.effect("pay", bank.pay, s["x"])})
    engine = open_engine(chain(outer=graph))
    log = engine.run(thread="t").values["log"]
    assert (experiment(engine).values["log"], len(bank.paid)) == (log, 4)


def test_a_repeatable_effect_is_recorded_or_else_live(open_engine, bank):
    engine = open_engine(
        chain(a=lambda s, ctx: {"log": ctx.effect("get", bank.pay, s["x"], repeatable=True)})
    )
    engine.run({"x": 5}, thread="t")
    assert experiment(engine).values["log"] == ["receipt 1"]
    assert experiment(engine, to="g", values={"x": 6}).values["log"] == ["receipt 2"]
    assert held(experiment(engine, to="h", effects={"get": "held"})) == ["get"]
    assert answer(engine, "h", "retry").values["log"] == ["receipt 3"]


def test_a_choice_for_an_inner_effect_is_not_hidden_by_a_recorded_outer_one(open_engine, bank):
    def node(state, ctx):
        def order():
            return ctx.effect("pay", bank.pay, 5)

        return {"log": ctx.effect("order", order, repeatable=True)}

    engine = open_engine(chain(a=node))
    engine.run(thread="t")
    assert experiment(engine, effects={"pay": {"result": "stub"}}).values["log"] == ["stub"]
    assert experiment(engine, to="g", result="one", key="order#0/pay").values["log"] == ["one"]
    engine.fork("t", at=0, to="h")
    assert (held(engine.resume("h")), bank.paid) == (["order#0/pay"], [5])
    assert replay(chain(a=node), engine.log, "h").ok


def test_a_result_that_no_longer_fits_is_not_given(engine, open_engine, location, bank):
    @dataclass
    class Receipt:
        id: int

    today = open_engine(
        chain(pay=lambda s, ctx: {"x": ctx.effect("pay", bank.pay, 5, returns=Receipt).id}),
        location,
    )
    assert held(experiment(today)) == ["pay"]
    assert experiment(today, to="g", effects={"pay": {"result": {"id": 7}}}).values["x"] == 7
    with pytest.raises(eg.InvalidValue, match="stub of effect 'pay'"):
        experiment(today, to="h", effects={"pay": {"result": "text"}})


def test_concurrent_effects_are_held_in_order_and_no_loop_reads_the_sources(
    open_engine, bank, monkeypatch
):
    async def node(state, ctx):
        return {"log": await asyncio.gather(*(ctx.aeffect("pay", bank.pay, n) for n in (1, 2, 3)))}

    loops, catch_up = [], LoggedEffects.catch_up
    monkeypatch.setattr(
        LoggedEffects,
        "catch_up",
        lambda self: loops.append(asyncio._get_running_loop()) or catch_up(self),
    )
    engine = open_engine(chain(a=node))
    engine.run(thread="t")
    engine.fork("t", at=0, to="f")
    result = engine.resume("f")
    for amount in (1, 2, 3):
        assert result.interrupt_value["arguments"]["args"] == [amount]
        assert replay(chain(a=node), engine.log, "f").ok
        result = answer(engine, "f", {"result": amount})
    assert (result.values["log"], len(bank.paid), set(loops)) == ([1, 2, 3], 3, {None})


def test_a_payment_that_a_running_source_has_begun_is_held(open_engine, bank, db):
    began, go_on = threading.Event(), threading.Event()

    def pay():
        bank.pay(began.set())
        go_on.wait(30)

    graph = chain(pay=lambda s, ctx: ctx.effect("pay", pay))
    with eg.Engine(graph, db) as source:
        (runner := threading.Thread(target=source.run, kwargs={"thread": "t"})).start()
        try:
            began.wait(30)
            engine = open_engine(graph)
            engine.fork("t", at=0, to="f")
            assert held(engine.resume("f")) == ["pay"]
        finally:
            go_on.set()
            runner.join()


def test_a_stub_is_searched_redacted_and_checked_on_import(engine, tmp_path):
    engine.fork("t", at=0, to="f", effects={"pay": {"result": [b"!", "card hunter2"]}})
    assert [hit.thread for hit in search(engine.log, "hunter2")] == ["f"]
    redact(engine.log, "hunter2")
    export_thread(engine.log, "f", path := tmp_path / "f.jsonl")
    assert "hunter2" not in path.read_text()
    assert engine.resume("f").values["log"] == [b"!", "card [REDACTED]"]
    path.write_text(path.read_text().replace('"bytes"', '"no such tag"'))
    with Log(":memory:") as other, pytest.raises(eg.InvalidValue, match="cannot be imported"):
        import_thread(other, path)


def test_a_redacted_key_is_still_held(open_engine, bank):
    engine = open_engine(chain(a=lambda s, ctx: {"x": ctx.effect("pay:hunter2", bank.pay, 5)}))
    engine.run(thread="t")
    engine.fork("t", at=0, to="f")
    redact(engine.log, "hunter2")
    assert (len(held(engine.resume("f"))), bank.paid) == (1, [5])
