"""A workflow's thread is read, forked and varied by its steps."""

import asyncio
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import eventgraph
from eventgraph import Engine, Log, NodeFailed, Status, UnknownCheckpoint, debug
from tests.debug import newsroom
from tests.debug.newsroom import article, doubling, mailing, ran


@pytest.fixture
def engine(db):
    with Engine(article, db, durability="normal") as engine:
        newsroom.write_article(engine)
        yield engine


def test_history_has_each_call_with_its_arguments_and_outcome(any_engine):
    engine = any_engine(article)
    newsroom.write_article(engine)
    steps = engine.log.history("t")
    assert [(step.step, step.name) for step in steps] == list(enumerate(newsroom.STEPS))
    assert (steps[3].kwargs, steps[3].result) == ({"query": "owls", "page": 2}, ["owls-2"])
    assert [step.parent for step in steps[1:5]] == [None, 1, 1, None]
    assert (steps[9].status, steps[9].error.type) == ("failed", "ValueError")
    assert (steps[10].args, steps[10].result) == (["Publish unchecked?"], True)
    assert (steps[7].usage.total_tokens, steps[12].result) == (120, "5 printed")
    assert steps[1].seconds >= steps[2].seconds + steps[3].seconds - 1e-6
    assert engine.log.state("t").step == engine.log.threads()[0].step == 12
    assert engine.log.state("t", at=5).checkpoint_id == steps[5].checkpoint_id
    with pytest.raises(UnknownCheckpoint, match="steps 0 to 12"):
        engine.log.state("t", at=13)


def test_further_runs_count_on(open_engine):
    engine = open_engine(doubling)
    engine.run({"count": 1}, thread="t")
    engine.run({"count": 2}, thread="t")
    names = [step.name for step in engine.log.history("t")]
    assert names == ["input", "double", "return", "input", "double", "double", "return"]
    assert debug.replay(doubling, engine.log, "t", first=4, last=4).tasks == 1


AFTER = {
    0: "research, search 1, search 2, fetch a, fetch b, fetch c, model, model, check, publish 5",
    1: "fetch a, fetch b, fetch c, model, model, check, publish 5",
    2: "research, search 2, fetch a, fetch b, fetch c, model, model, check, publish 5",
    3: "fetch a, fetch b, fetch c, model, model, check, publish 5",
    4: "fetch b, fetch c, model, model, check, publish 5",
    5: "fetch c, model, model, check, publish 5",
    6: "model, model, check, publish 5",
    7: "model, check, publish 5",
    8: "check, publish 5",
    9: "publish 5",
    10: "publish 5",
    11: "",
}
"""What runs in a fork at each step."""


def test_a_fork_at_any_step_runs_only_what_follows(open_engine):
    engine = open_engine(article)
    newsroom.write_article(engine)
    before = engine.log.events("t")
    for step in engine.log.history("t")[:-1]:
        fork = engine.log.fork("t", at=step.checkpoint_id, effects={"*": "live"})
        assert fork.status in (Status.SAFE_POINT, Status.INTERRUPTED)
        result = engine.resume(fork.thread)
        if result.interrupts:
            assert result.interrupt_value == "Publish unchecked?"
            result = engine.resume(fork.thread, answer=True)
        assert result.values["result"] == "5 printed"
        assert sorted(ran) == sorted(filter(None, AFTER[step.step].split(", "))), step.step
        ran.clear()
    assert engine.log.events("t") == before


@pytest.mark.parametrize(("at", "held"), [(2, "research"), (5, "fetch"), (10, "publish")])
def test_a_fork_asks_before_it_repeats_its_source(engine, at, held):
    engine.log.fork("t", at=at, to="f")
    (question,) = engine.resume("f").interrupts
    assert (question.value["effect"], question.value["held"], ran) == (held, True, [])
    assert [step.name for step in engine.log.history("f") if step.status == "held"] == [held]


def test_a_fork_goes_on_with_an_edited_input(engine):
    engine.log.fork("t", at=10, to="f", effects={"publish": "live"})
    engine.update_state("f", {"copies": 7})
    assert (engine.resume("f").values["result"], ran) == ("7 printed", ["publish 7"])


def test_a_fork_at_any_event_leaves_no_finished_step_in_doubt(engine):
    for entry in engine.log.events("t")[4:]:
        fork = engine.log.fork("t", at=f"t@{entry.position}", experiment=True)
        if fork.status is not Status.COMPLETED:
            asked = [each.value for each in engine.resume(fork.thread).interrupts]
            assert asked in ([], ["Publish unchecked?"]), entry
    assert ran == []


def test_a_step_that_the_source_has_not_ended_is_in_doubt(db):
    began, may_end = threading.Event(), threading.Event()

    @eventgraph.step
    def pay() -> bool:
        began.set()
        return may_end.wait(60)

    @eventgraph.workflow
    def paying() -> bool:
        return pay()

    with Engine(paying, db) as engine:
        source = threading.Thread(target=engine.run, kwargs={"thread": "t"})
        source.start()
        try:
            assert began.wait(60)
            assert (engine.log.history("t")[1].status, engine.log.threads()[0].step) == (
                "running",
                1,
            )
            engine.log.fork("t", at=1, to="f")
            assert "held" not in engine.resume("f").interrupt_value
            assert engine.log.history("f")[1].status == "in_doubt"
        finally:
            may_end.set()
            source.join()


def die_in_a_step(db):
    @eventgraph.step
    def pay() -> None:
        os._exit(0)

    @eventgraph.workflow
    def paying() -> None:
        newsroom.double(1)
        pay()

    Engine(paying, db).run(thread="t")


def test_a_crashed_workflow_shows_where_it_stopped(db):
    code = f"from tests.debug.test_workflow_steps import die_in_a_step; die_in_a_step({str(db)!r})"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
    with Log(db) as log:
        assert [step.status for step in log.history("t")[1:]] == ["completed", "stopped"]
        assert [(info.status, info.step) for info in log.threads()] == [(Status.CRASHED, 2)]


def test_a_slow_step_beside_the_point_is_kept(open_engine):
    @eventgraph.workflow
    async def racing() -> list[str]:
        done = asyncio.Event()

        @eventgraph.step
        async def slow() -> str:
            ran.append("slow")
            await done.wait()
            return "slow"

        async def quick():
            fetched = await newsroom.fetch("a")
            done.set()
            return fetched

        return list(await asyncio.gather(slow(), quick()))

    engine = open_engine(racing)
    engine.run(thread="t")
    ran.clear()
    engine.log.fork("t", at=2, to="f")
    assert (engine.resume("f").values["result"], ran) == (["slow", "A"], [])


def test_a_fork_at_the_step_that_failed_tries_it_again(open_engine):
    outcomes = iter([0, 4])

    @eventgraph.step
    def share() -> int:
        return 8 // next(outcomes)

    @eventgraph.workflow
    def sharing() -> int:
        return share()

    engine = open_engine(sharing)
    with pytest.raises(NodeFailed):
        engine.run(thread="t")
    engine.log.fork("t", at=1, to="f")
    assert engine.resume("f").values["result"] == 2


@pytest.mark.parametrize("at", [0, 5, 10])
def test_what_if_an_input_had_been_another(engine, at):
    result = debug.what_if(engine, "t", at=at, values={"copies": 6})
    if result.interrupt_value == "Publish unchecked?":
        result = engine.resume(result.thread, answer=True)
    assert result.interrupt_value["arguments"]["kwargs"] == {"text": "Draft 3.", "copies": 6}
    assert ran == []


def test_an_earlier_step_that_a_changed_input_reaches_is_held(engine):
    result = debug.what_if(engine, "t", at=6, values={"topic": "bats"})
    assert (result.interrupt_value["effect"], result.interrupt_value["held"]) == ("research", True)
    engine.resume(result.thread, answer="retry")
    assert ran == ["research", "search 1", "search 2", "model", "model"]


def test_what_if_a_step_had_given_another_result(engine):
    result = debug.what_if(engine, "t", key="check", result=None, to="f")
    assert (result.values["result"], ran) == ("5 printed", [])
    left, right = debug.diff_threads(engine.log, "t", "f").moves[0]
    assert (left.step, left.call.status, right.call.status) == (9, "failed", "completed")


def test_the_same_reply_at_another_cost_is_no_difference(engine):
    debug.what_if(engine, "t", reply="Draft 1.", to="f")
    engine.resume("f", answer=True)
    assert debug.diff_threads(engine.log, "t", "f").moves == []


def test_a_stub_inside_a_step_needs_leave_to_run_that_one(engine):
    result = debug.what_if(engine, "t", at=2, key="search", result=[], to="f")
    assert (result.interrupt_value["effect"], result.interrupt_value["held"]) == ("research", True)
    engine.resume("f", answer="retry")
    assert (engine.log.history("f")[3].result, ran) == ([], ["research"])


def test_stats_have_a_line_for_each_step(engine):
    engine.log.fork("t", at=2)
    engine.log.fork("t", at=5, to="f")
    assert engine.log.history("f")[4].seconds is None
    lines = {line.path[1:]: line for line in debug.stats(engine.log)}
    assert (lines["research", "search"].completed, lines["check",].failures) == (2, 1)
    assert (lines["research",].completed, lines["fetch",].completed) == (1, 3)
    assert (lines["model",].usage.total_tokens, lines[()].usage.total_tokens) == (240, 0)


def test_each_try_is_a_step(open_engine):
    engine = open_engine(mailing)
    with pytest.raises(NodeFailed):
        engine.run(thread="t")
    tries = [(step.name, step.tries, step.status) for step in engine.log.history("t")[2:]]
    assert tries == [("post", 1, "failed"), ("post", 2, "failed")]
    assert [(s.retries, s.failures) for s in debug.stats(engine.log) if "post" in s.path] == [
        (1, 2)
    ]
    assert "at step 3, 'post'" in str(debug.replay(mailing, engine.log, "t"))


def test_search_and_drawing_name_the_steps(engine):
    assert [(hit.step, hit.node) for hit in debug.search(engine.log, "owls-2")] == [(3, "search")]
    drawing = debug.draw(engine.log, "t")
    assert [node.runs for node in drawing.nodes if node.name == "fetch"] == [3]
    assert ("fetch", "model") in [(edge.source, edge.target) for edge in drawing.edges]
    assert drawing.nodes[1].inner.nodes[1].name == "search"


def test_replay_names_the_step_that_differs(open_engine):
    engine = open_engine(doubling)
    engine.run({"count": 4}, thread="t")

    def changed(numbers, extra=0):
        @eventgraph.workflow(name="doubling")
        def today(count: int) -> int:
            return sum(map(newsroom.double, numbers)) + extra

        found = debug.replay(today, engine.log, "t").divergence
        return found.step, found.call

    assert changed([0, 1, 9, 3]) == (3, "double")
    assert changed([0, 1, 2]) == (4, "double")
    assert changed([0, 1, 2, 3], extra=1) == (5, "return")
