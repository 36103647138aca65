"""A wide step whose Sends wait: each goes on in its turn, at the cost of one task."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from eventgraph import START, Command, Engine, InvalidResume, NodeCompleted, Send
from eventgraph.debug import replay, verify
from tests.engine.test_work_done import calls_in
from tests.engines import chain, graph_of
from tests.stores import counted_commits
from tests.waiting import until


def fanning_out(width, work, **options):
    sends = [Send("work", {"x": x}) for x in range(width)]
    graph = graph_of(split=lambda state: Command(sends=sends), work=(work, options))
    graph.add_edge(START, "split")
    return graph


def asking(state, ctx):
    return {"log": [[state["x"], ctx.interrupt({"x": state["x"]})]]}


def inside_subgraphs(work):
    """The node, in a Send of a subgraph of a subgraph, as an agent's tool may be."""
    inner = graph_of(split=lambda s: Command(sends=[Send("work", {"x": s["x"]})]), work=work)
    inner.add_edge(START, "split")
    return chain(host=inner)


@pytest.fixture(params=[lambda work: work, inside_subgraphs], ids=["node", "subgraphs"])
def placed(request):
    return request.param


def test_an_answer_runs_no_task_but_its_own(placed):
    def cost(width):
        with Engine(fanning_out(width, placed(asking)), ":memory:") as engine:
            result = engine.resume(engine.run(), True)
            return calls_in(lambda: engine.resume(result, True))

    assert cost(120) - cost(40) < 2 * 80  # The result lists each question.


def test_answers_for_a_worker_do_not_fold_the_thread_again():
    with Engine(fanning_out(60, asking), ":memory:") as engine:
        asked = engine.run().interrupts
        with counted_commits(engine.log) as read:
            for number, question in enumerate(asked[:5], 1):
                assert engine.log.answer(question, True).interrupts == asked[number:]
        assert not read


def test_a_wake_runs_no_task_but_its_own(clock, placed):
    def cost(width):
        graph = fanning_out(width, placed(lambda state, ctx: ctx.sleep(1000 * (1 + state["x"]))))
        with Engine(graph, ":memory:") as engine:
            engine.run(thread="t", park=True)
            clock.move(1001)
            calls = calls_in(lambda: engine.resume("t", park=True))
            assert engine.state("t").progress.done == 1
            return calls

    assert cost(120) - cost(40) < 2 * 80


@pytest.mark.parametrize("seed", range(2))
def test_what_a_resume_shows_is_what_the_log_holds(seed, any_engine, placed):
    def work(state, ctx):
        answers = [ctx.interrupt([state["x"], n]) for n in range(state["x"] % 3)]
        return {"log": [answers]}

    rng, graph = random.Random(seed), fanning_out(36, placed(work))
    engine = any_engine(graph)
    result = engine.run(thread="t")
    while result.interrupts:
        chosen = rng.sample(result.interrupts, min(rng.randint(1, 8), len(result.interrupts)))
        result = engine.resume("t", answers={each.id: each.value for each in chosen})
        assert result.interrupts == engine.state("t").interrupts
        assert result.interrupts == engine.log.threads()[0].interrupts
    assert result.values["log"] == [[[x, n] for n in range(x % 3)] for x in range(36)]
    assert len(result.execution_trace) == 37
    assert verify(engine.log).ok
    assert replay(graph, engine.log, "t").ok


def test_an_edit_of_a_question_shows_in_no_later_result():
    with Engine(fanning_out(40, asking), ":memory:") as engine:
        first = engine.run()
        first.interrupts[1].value["x"] = "edited"
        assert engine.resume(first, True).interrupt_value == {"x": 1}


def test_a_parked_send_is_answered_while_a_resumed_one_runs(open_engine, placed):
    began, ended = threading.Event(), threading.Event()

    def work(state, ctx):
        answer = ctx.interrupt(state["x"])
        (began if state["x"] == 0 else ended).set()
        assert ended.wait(60)
        return {"log": [answer]}

    engine = open_engine(fanning_out(3, placed(work)))
    first, second, third = engine.run(thread="t").interrupts
    with ThreadPoolExecutor(1) as pool:
        resumed = pool.submit(engine.resume, first, "a")
        until(began.is_set)
        engine.log.answer(second, "b")
        assert resumed.result().interrupts == [third]
    assert engine.resume(third, "c").values["log"] == ["a", "b", "c"]


def test_a_parked_question_times_out_while_a_resumed_send_runs(open_engine, clock, placed):
    timed_out = threading.Event()

    def work(state, ctx):
        answer = ctx.interrupt(state["x"], timeout=1000, default="late")
        if state["x"] == 0:
            clock.move(2000)
            assert timed_out.wait(60)
        timed_out.set()
        return {"log": [answer]}

    engine = open_engine(fanning_out(2, placed(work)))
    assert engine.resume(engine.run(), "early").values["log"] == ["early", "late"]


def test_a_stream_shows_the_sends_that_had_ended(open_engine):
    engine = open_engine(fanning_out(3, asking))
    second = engine.resume(engine.run(), "a")
    events = [each for each in engine.stream_resume(second, "b") if type(each) is NodeCompleted]
    assert [(each.send, each.restored) for each in events] == [(None, True), (0, True), (1, False)]


def test_a_failure_beside_parked_sends_is_skipped(open_engine, placed):
    work = placed(lambda state, ctx: {"log": [1 / ctx.interrupt(0)]})
    graph = fanning_out(3, work, on_error="skip")
    engine = open_engine(graph)
    result = engine.resume(engine.run(), 0)
    assert [(each.send, each.status) for each in result.failures] == [(0, "skipped")]
    assert engine.resume(engine.resume(result, 1), 2).values["log"] == [1, 0.5]


def test_plain_questions_that_were_open_together_take_the_same_bare_answer(open_engine):
    engine = open_engine(fanning_out(2, asking))
    engine.run(thread="t")
    engine.resume("t", True)
    assert engine.resume("t", True).values["log"] == [[0, True], [1, True]]


def test_an_untyped_yes_that_is_sent_twice_pays_once(open_engine, placed):
    def pay(state, ctx):
        if ctx.interrupt({"pay": state["x"]}):
            ctx.effect("pay", paid.append, state["x"])

    paid, engine = [], open_engine(fanning_out(2, placed(pay)))
    engine.run(thread="t")
    engine.resume("t", True)
    with pytest.raises(InvalidResume, match="sent twice"):
        engine.resume("t", True)
    assert paid == [0]


def test_approvals_that_were_open_together_refuse_a_double_click(open_engine):
    engine = open_engine(fanning_out(2, lambda s, ctx: {"log": [ctx.interrupt(0, returns=bool)]}))
    engine.run(thread="t")
    engine.resume("t", True)
    with pytest.raises(InvalidResume, match="sent twice"):
        engine.resume("t", True)
