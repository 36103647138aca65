"""The values that a context draws, the tokens that it counts, and the keys of a thread's copies."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta
from itertools import repeat
from pathlib import Path

import pytest

import eventgraph as eg
from eventgraph import Command, Engine, Log, Retry, Send, Usage, debug
from eventgraph.agents import TypedAgent, create_react_graph, tool
from eventgraph.models import Message, ScriptedProvider, ToolCall
from tests.engines import chain, graph_of, parallel
from tests.processes import die, run_until_killed


def draw(ctx):
    return [ctx.now(), ctx.uuid(), ctx.random()]


def test_values_hold_across_a_retry_a_pause_an_import_and_a_replay(any_engine, clock, tmp_path):
    seen = []

    def node(state, ctx):
        seen.append(draw(ctx) + draw(ctx))
        if len(seen) == 1:
            raise OSError
        ctx.effect("inside", draw_and_forget(ctx))
        ctx.interrupt("Go?")
        return {"x": seen[-1] + draw(ctx)}

    def draw_and_forget(ctx):
        return lambda: len(draw(ctx))

    graph = chain(node=(node, {"retry": Retry(pause=0)}))
    engine = any_engine(graph)
    engine.run(thread="t")
    debug.export_thread(engine.log, "t", tmp_path / "t.jsonl")
    debug.import_thread(engine.log, tmp_path / "t.jsonl", to="copy")
    clock.move(3600)
    ours, theirs = (engine.resume(name, True).values["x"] for name in ("t", "copy"))
    assert debug.replay(graph, engine.log, "t").ok
    assert debug.replay(graph, engine.log, "copy").ok
    assert all(each == seen[0] for each in seen)
    assert ours[6] - ours[0] >= timedelta(hours=1)
    assert (ours[0].tzinfo, ours[1].version, 0 <= ours[2] < 1) == (UTC, 4, True)
    assert len({*ours[1::3], theirs[7]}) == len({*ours[2::3], theirs[8]}) == 4


def crashing(notes, dies):
    def node(state, ctx):
        stored = draw(ctx)
        ctx.effect("flush", int)
        with Path(notes).open("a") as file:
            print(stored, ctx.uuid(), ctx.random(), file=file)
        if dies:
            die()

    return chain(node=node)


def run_and_die(db, notes):
    Engine(crashing(notes, dies=True), db).run(thread="t")


def test_values_hold_across_a_crash(db, tmp_path):
    run_until_killed(run_and_die, db, notes := tmp_path / "notes")
    with Engine(crashing(notes, dies=False), db) as engine:
        engine.recover("t")
    before, after = notes.read_text().splitlines()
    assert before == after


def test_drawing_commits_nothing(open_engine):
    def node(state, ctx):
        before = len(engine.log.events("t"))
        draw(ctx)
        return {"x": len(engine.log.events("t")) - before}

    engine = open_engine(chain(node=node))
    assert engine.run(thread="t").values["x"] == 0


def test_a_what_if_gets_its_sources_values_and_a_fork_its_own():
    paid = []

    def pay(state, ctx):
        values = draw(ctx)
        ctx.effect("pay", lambda *_: paid.append(draw(ctx)), *values)
        return {"log": [values]}

    def fan(state):
        return Command(sends=[Send("pay", {"x": n}) for n in range(3)])

    graph = chain(first=fan, second=fan)
    graph.add_node("pay", pay)
    with Engine(graph, ":memory:") as engine:
        source = engine.run(thread="t").values["log"]
        result = debug.what_if(engine, "t", values={"x": "other"}, to="w")
        assert (result.status, result.values["log"], len(paid)) == ("completed", source, 6)
        assert debug.what_if(engine, "w", at=1).values["log"] == source
        assert debug.replay(graph, engine.log, "w").ok
        engine.fork("t", at=0, to="f", effects={"*": "live"})
        forked = engine.resume("f").values["log"]
    assert len({values[1] for values in source + forked}) == 12


def test_added_usage_counts_once_for_each_time_that_it_was_spent(any_engine):
    def node(state, ctx):
        def call_sdk():
            ctx.add_usage(Usage(10, 1))
            if ctx.attempt == 1:
                raise OSError

        ctx.effect("sdk", call_sdk)
        ctx.interrupt("Go?")

    graph, total = chain(node=(node, {"retry": Retry(pause=0)})), eg.UsageAccumulator()
    engine = any_engine(graph)
    engine.run(thread="t", usage=total)
    assert engine.resume("t", True, usage=total).usage == total.usage == Usage(20, 2)
    assert debug.stats(engine.log)[0].usage == engine.state("t").usage == Usage(20, 2)


def test_added_usage_meets_the_token_budget(open_engine):
    def node(state, ctx):
        for _ in range(5):
            ctx.effect("sdk", lambda: ctx.add_usage(Usage(10)))

    result = open_engine(chain(node=node)).run(token_budget=15)
    assert (result.status, result.usage) == ("budget_exhausted", Usage(20))


@pytest.mark.parametrize(
    ("usage", "problem"), [(Usage(1), "outside an effect"), (5, "takes a"), (Usage(-1), "takes a")]
)
def test_usage_is_refused_where_it_would_be_miscounted(usage, problem, open_engine):
    with pytest.raises(eg.EventgraphError, match=problem):
        open_engine(chain(node=lambda state, ctx: ctx.add_usage(usage))).run()


@pytest.fixture(params=["import", "backup"])
def copy_of(request, tmp_path):
    def copy(log):
        if request.param == "backup":
            debug.backup(log, tmp_path / "copy.db")
        else:
            debug.export_thread(log, "t", tmp_path / "t.jsonl")
            with Log(tmp_path / "copy.db") as other:
                debug.import_thread(other, tmp_path / "t.jsonl")
        return tmp_path / "copy.db"

    return copy


@pytest.mark.parametrize("way", ["resume", "answer", "take_up"])
def test_a_copy_keeps_only_the_keys_of_effects_that_had_begun(way, copy_of, db):
    keys = []

    def node(state, ctx):
        def begun():
            keys.append(ctx.idempotency_key("begun"))
            if len(keys) == 1:
                raise eg.InDoubt("No reply.")

        ctx.effect("begun", begun)
        return {"x": ctx.idempotency_key("later")}

    graph = chain(node=node)
    with Engine(graph, db) as engine:
        paused = engine.run(thread="t")
        with Engine(graph, copy_of(engine.log)) as other:
            answers = {paused.interrupts[0].id: "retry"}
            if way == "take_up":
                debug.take_up(other.log)
            elif way == "answer":
                other.log.answer("t", answers)
                answers = {}
            later = engine.resume("t", "retry"), other.resume("t", answers=answers)
            assert debug.verify(other.log).ok
    assert (len(keys), len(set(keys))) == (3, 1)
    assert later[0].values["x"] != later[1].values["x"]


def test_the_next_turn_of_a_finished_copy_has_its_own_keys(copy_of, db):
    graph = chain(node=lambda state, ctx: {"x": ctx.idempotency_key("pay")})
    with Engine(graph, db) as engine:
        engine.run(thread="t")
        with Engine(graph, copy_of(engine.log)) as other:
            debug.take_up(other.log)
            assert engine.run(thread="t").values != other.run(thread="t").values


def test_the_subagent_of_a_copy_has_its_own_keys_and_reports_its_tokens(copy_of, db):
    keys = set()

    def pay(ctx: eg.Context) -> str:
        ctx.add_usage(Usage(7))
        keys.add(ctx.idempotency_key("tool:pay"))
        return "paid"

    def reply(request):
        if request.messages[-1].role == "tool":
            return "Done."
        call = "task", {"subagent_type": "payer", "description": "Pay."}
        is_child = request.messages[0].content.startswith("payer")
        return Message("assistant", "", [ToolCall(*(("pay", {}) if is_child else call), "c0")])

    payer = TypedAgent("payer", "Pays.", prompt="payer", tools=[tool(pay, approval=True)])
    graph = create_react_graph(ScriptedProvider(repeat(reply), usage=Usage()), subagents=[payer])
    with Engine(graph, db) as engine:
        engine.run({"messages": "Go."}, thread="t")
        with Engine(graph, copy_of(engine.log)) as other:
            assert [each.resume("t", True).usage for each in (engine, other)] == [Usage(7)] * 2
    assert len(keys) == 2


def test_a_sleep_until_a_past_time_returns_at_once_and_keeps_its_turn(any_engine, clock):
    def node(state, ctx):
        ctx.sleep(datetime(2000, 1, 1, tzinfo=UTC) - ctx.now())
        ctx.sleep(-1)
        ctx.sleep(60)

    graph = chain(node=node)
    engine = any_engine(graph)
    assert engine.run(thread="t", park=True).status == "sleeping"
    clock.move(61)
    assert engine.resume("t", park=True).status == "completed"
    assert debug.replay(graph, engine.log, "t").ok


def test_a_task_that_timed_out_keeps_its_place_until_it_ends(open_engine):
    order, release = [], threading.Event()

    def slow(state, ctx):
        order.append("began")
        if ctx.attempt == 1:
            release.wait(60)
        order.append("ended")

    engine = open_engine(chain(slow=(slow, {"timeout": 0.2, "retry": Retry(tries=9, pause=0)})))
    for event in engine.stream(max_concurrency=1):
        if isinstance(event, eg.NodeRetry):
            threading.Timer(0.1, release.set).start()
    assert order[:4] == ["began", "ended"] * 2


def test_a_subgraph_times_out_while_a_hung_task_has_the_only_place(open_engine):
    release = threading.Event()

    def hang(state):
        release.wait()

    graph = graph_of(inner=(parallel(a=hang, b=hang), {"timeout": 0.05}))
    graph.add_edge(eg.START, "inner")
    try:
        with pytest.raises(eg.NodeFailed, match="timed out"):
            open_engine(graph).run(max_concurrency=1)
    finally:
        release.set()


def test_branches_keep_their_values_whichever_ended_first(open_engine):
    seen = []

    async def node(state, ctx):
        fast_is_back = asyncio.Event()

        async def slow():
            await ctx.aeffect("slow", fast_is_back.wait)
            return ctx.uuid()

        async def fast():
            await ctx.aeffect("fast", int)
            fast_is_back.set()
            return ctx.uuid()

        seen.append(await asyncio.gather(slow(), fast()))
        ctx.interrupt("Go?")
        return {"x": seen[-1]}

    graph = chain(node=node)
    engine = open_engine(graph)
    engine.run(thread="t")
    assert engine.resume("t", True).values["x"] == seen[0]
    assert debug.replay(graph, engine.log, "t").ok
    with Engine(graph, engine.log) as other:
        assert debug.what_if(other, "t").status == "interrupted"
    assert seen[-1] == seen[0]
