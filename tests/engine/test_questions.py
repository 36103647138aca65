from dataclasses import dataclass
from typing import Literal

import pytest

from eventgraph import Command, InvalidResume, InvalidValue, NodeFailed, Retry, Send
from tests.engines import chain, parallel


@dataclass
class Verdict:
    choice: Literal["yes", "no"]
    limit: int = 0

    def __post_init__(self):
        if self.limit < 0:
            raise ValueError("negative")


def asks(question, **options):
    return lambda state, ctx: {"log": [ctx.interrupt(question, **options)]}


@pytest.mark.parametrize("answer", [None, {}, False, (1, b"2")])
def test_any_value_is_an_answer(answer, open_engine):
    engine = open_engine(chain(a=asks("?")))
    engine.run(thread="t")
    assert engine.resume("t", answer).values["log"] == [answer]


def test_a_node_asks_several_questions_in_turn(open_engine):
    engine = open_engine(chain(a=lambda s, ctx: {"x": [ctx.interrupt("?"), ctx.interrupt("?")]}))
    first, second = engine.run(thread="t"), engine.resume("t", 1)
    assert first.interrupt_id != second.interrupt_id
    assert engine.resume("t", 2).values["x"] == [1, 2]


@pytest.mark.parametrize("answer", [Verdict("yes", 2), {"choice": "yes", "limit": 2}])
def test_an_answer_is_rebuilt_as_its_declared_type(answer, open_engine):
    engine = open_engine(chain(a=lambda s, ctx: {"x": repr(ctx.interrupt("?", returns=Verdict))}))
    engine.run(thread="t")
    assert engine.resume("t", answer).values["x"] == repr(Verdict("yes", 2))


def test_answers_are_all_checked_before_any_is_stored_even_without_the_graph(open_engine):
    engine = open_engine(parallel(a=asks("a"), b=asks("b", returns=list[Verdict])))
    a, b = (each.id for each in engine.run(thread="t").interrupts)
    before = engine.state("t")
    for answer in (
        engine.log.answer,
        lambda thread, answers: engine.resume(thread, answers=answers),
    ):
        with pytest.raises(InvalidValue, match=r"at \[0\]\.choice"):
            answer("t", {a: 1, b: [{"choice": "maybe"}]})
        with pytest.raises(InvalidResume, match="not pending"):
            answer("t", {a: 1, "q0": 2})
    assert engine.state("t") == before


def test_an_answer_that_the_class_itself_refuses_is_asked_for_again(open_engine):
    engine = open_engine(chain(a=lambda s, ctx: {"x": ctx.interrupt("?", returns=Verdict).limit}))
    engine.run(thread="t")
    (again,) = engine.resume("t", {"choice": "no", "limit": -1}).interrupts
    assert "negative" in again.refusal
    assert engine.log.inbox()[0].interrupts == [again]
    assert engine.resume("t", {"choice": "no", "limit": 1}).values["x"] == 1


def test_an_answer_given_with_an_update_binds_to_the_new_question(open_engine):
    def pay(state, ctx):
        return {"log": [ctx.interrupt(["pay", state["x"]]), ctx.interrupt("sure?"), state["x"]]}

    engine = open_engine(chain(pay=pay))
    engine.run({"x": 400}, thread="t")
    assert engine.resume("t", "ok", update={"x": 40}).interrupt_value == "sure?"
    engine.fork("t", to="changed")
    assert engine.resume("t", "yes").values["log"] == ["ok", "yes", 40]
    engine.update_state("changed", {"x": 4000})
    assert engine.resume("changed", "yes").interrupt_value == ["pay", 4000]
    assert engine.resume("changed", "ok").interrupt_value == "sure?"


def test_an_answer_outlives_a_failure_of_its_task(open_engine):
    divisors = iter([0, 2])
    engine = open_engine(chain(a=lambda s, ctx: {"x": ctx.interrupt("?") / next(divisors)}))
    engine.run(thread="t")
    with pytest.raises(NodeFailed):
        engine.resume("t", 8)
    assert engine.recover("t").values["x"] == 4


def test_a_question_is_neither_swallowed_nor_retried(open_engine):
    attempts = []

    def node(state, ctx):
        attempts.append(ctx.attempt)
        try:
            ctx.interrupt("?")
        except BaseException:
            return {"x": "carried on"}

    result = open_engine(chain(a=(node, {"retry": Retry(pause=0)}))).run()
    assert (result.interrupted, result.values["x"], attempts) == (True, None, [1])


def test_a_subgraph_shows_all_its_questions_at_any_depth_under_stable_ids(open_engine):
    innermost = chain(fan=lambda state: Command(sends=[Send("ask", {"x": n}) for n in (1, 2)]))
    innermost.add_node("ask", lambda state, ctx: {"log": [ctx.interrupt(state["x"])]})
    engine = open_engine(chain(outer=parallel(middle=innermost, other=asks(3))))
    one, two, three = engine.run(thread="t").interrupts
    assert [(q.node, q.value) for q in (one, two, three)] == [("outer", n) for n in (1, 2, 3)]
    assert two.path == ["outer", "middle", "ask"]
    assert engine.resume("t", answers={two.id: "b"}).interrupts == [one, three]
    assert engine.log.inbox()[0].interrupts == [one, three]
    assert engine.resume("t", answers={one.id: "a", three.id: "c"}).values["log"] == list("abc")


def test_a_breakpoint_takes_no_answer_but_an_update(open_engine):
    engine = open_engine(chain(a=(lambda s: {"log": [s["x"]]}, {"interrupt_before": True})))
    paused = engine.run(thread="t")
    assert (paused.breakpoint, paused.interrupt_node, paused.interrupt_id) == ("before", "a", None)
    with pytest.raises(InvalidResume, match="takes no answer"):
        engine.resume("t", None)
    assert engine.resume("t", update={"x": 1}).values["log"] == [1]
