"""Memory in runs, replays and experiments."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest

from eventgraph import (
    Engine,
    InvalidArgument,
    Log,
    MemoryConflict,
    NodeFailed,
    Retry,
    StorageError,
    debug,
    memory,
    step,
    workflow,
)
from eventgraph.agents import create_react_graph, memory_tools
from eventgraph.models import ScriptedProvider, ToolCall
from tests.engines import chain
from tests.processes import die, run_until_killed
from tests.stores import store_of

NS = ("shop",)


def add_one(state, ctx):
    ctx.memory.put(NS, "n", (n := ctx.memory.get(NS, "n", 0)) + 1)
    return {"x": n + 1}


def test_threads_share_items_and_a_replay_sees_what_the_run_saw(any_engine):
    async def add_ten(state, ctx):
        await asyncio.gather(*(ctx.memory.aupdate(NS, "n", lambda n: n + 5) for _ in range(2)))
        return {"log": [hit.value for hit in await ctx.memory.asearch(NS)]}

    engine = any_engine(graph := chain(one=add_one, ten=add_ten))
    assert [engine.run(thread=name).values["log"] for name in "ab"] == [[11], [22]]
    item = engine.log.memory.item(NS, "n")
    assert item.thread == "b"
    assert debug.replay(graph, engine.log, "a").ok
    assert engine.log.memory.item(NS, "n") == item


def die_after_the_write(location):
    engine = Engine(chain(one=add_one), location)
    append = (kind := type(store_of(engine.log))).append

    def dying(store, batch):
        stored = append(store, batch)
        return die() if b'"type":"memory"' in batch[0].commit.events else stored

    kind.append = dying
    engine.run(thread="t")


def test_a_write_that_a_kill_hid_from_its_thread_is_not_made_again(location):
    run_until_killed(die_after_the_write, location)
    with Engine(chain(one=add_one), location) as engine:
        assert engine.log.memory.item(NS, "n").thread == "t"
        engine.log.memory.put(NS, "n", 50)
        engine.log.memory.purge()
        assert engine.recover("t").values["x"] == 1
        assert engine.log.memory.get(NS, "n") == 50


def test_a_node_cannot_take_an_outage_for_a_failed_write(open_engine, monkeypatch):
    def node(state, ctx):
        with suppress(StorageError):
            return add_one(state, ctx)

    def failing(store, batch):
        stored = append(store, batch)
        if b'"type":"memory"' in batch[0].commit.events:
            raise StorageError("The connection was lost.")
        return stored

    engine = open_engine(chain(one=node))
    append = (kind := type(store_of(engine.log))).append
    monkeypatch.setattr(kind, "append", failing)
    with pytest.raises(StorageError):
        engine.run(thread="t")
    assert engine.recover("t").values["x"] == engine.log.memory.get(NS, "n") == 1


def meddled_with(db, times=1):
    turns = count()

    def node(state, ctx):
        n = ctx.memory.get(NS, "n", 0)
        if next(turns) < times:
            with Log(db) as other:
                other.memory.update(NS, "n", lambda n: n + 100, 0)
        ctx.memory.put(NS, "n", n + 1)

    return node


def test_a_stale_write_fails_and_recovery_reads_again(open_engine, db):
    engine = open_engine(graph := chain(add=meddled_with(db)))
    with pytest.raises(NodeFailed) as failure:
        engine.run(thread="t")
    assert isinstance(failure.value.__cause__, MemoryConflict)
    assert engine.log.memory.get(NS, "n") == 100
    assert debug.replay(graph, engine.log, "t").ok
    engine.recover("t")
    assert engine.log.memory.get(NS, "n") == 101


def test_a_retry_reads_again(open_engine, db):
    graph = chain(add=(meddled_with(db, 2), {"retry": Retry(3, pause=0)}))
    (engine := open_engine(graph)).run(thread="t")
    assert engine.log.memory.get(NS, "n") == 201
    assert debug.replay(graph, engine.log, "t").ok


def test_a_read_of_an_earlier_step_counts_until_the_turn_ends(open_engine):
    def load(state, ctx):
        if state["x"] == "read":
            ctx.memory.get(NS, "n")
        engine.log.memory.put(NS, "n", "theirs")

    def save(state, ctx):
        ctx.memory.put(NS, "n", "ours")

    engine = open_engine(chain(load=load, save=save))
    with pytest.raises(NodeFailed, match="since it was read"):
        engine.run({"x": "read"}, thread="t")
    engine.abandon("t")
    engine.run({"x": "blind"}, thread="t")
    assert engine.log.memory.get(NS, "n") == "ours"


def test_a_conflict_with_an_earlier_steps_read_names_ways_out_that_work(open_engine):
    rivals = iter([10])

    def load(state, ctx):
        seen = ctx.memory.get(NS, "n", 0)
        for value in rivals:
            engine.log.memory.put(NS, "n", value)
        return {"x": seen}

    def save(state, ctx):
        ctx.memory.put(NS, "n", state["x"] + 1)

    engine = open_engine(chain(first=lambda state: None, load=load, save=save))
    with pytest.raises(NodeFailed, match="fork the thread with at=1,"):
        engine.run(thread="t")
    with pytest.raises(NodeFailed, match=r'recover with fresh="memory\.put"'):
        engine.recover("t")
    engine.fork("t", at=1, to="again")
    engine.resume("again")
    assert engine.log.memory.get(NS, "n") == 11
    engine.recover("t", fresh="memory.put")
    assert engine.log.memory.get(NS, "n") == 1


def test_a_workflow_needs_no_context_and_a_retried_step_writes_once(db):
    tries = count()

    @step(retry=Retry(2, pause=0))
    def visit(fails: bool) -> None:
        memory.update(NS, "n", lambda n: n + 1, 0)
        if fails and not next(tries):
            raise ConnectionError

    @workflow
    def visits(fails: bool) -> None:
        visit(fails)

    with Engine(visits, db, durability="normal") as engine, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: engine.run({"fails": n == 0}), range(12)))
        assert (engine.log.memory.get(NS, "n"), next(tries)) == (12, 2)
    with pytest.raises(InvalidArgument, match="Outside a run"):
        memory.get(NS, "n")


def test_an_experiment_reads_its_own_writes_and_leaves_memory_alone(open_engine):
    def write(state, ctx):
        ctx.memory.put(NS, "drink", state["x"])
        ctx.memory.put(NS, "same", "water")
        if state["x"] == "coffee":
            ctx.memory.delete(NS, "old")

    def read(state, ctx):
        everything = sorted(hit.value for hit in ctx.memory.search(NS))
        return {"log": [ctx.memory.get(NS, "drink"), everything]}

    engine = open_engine(graph := chain(write=write, read=read))
    engine.log.memory.put(NS, "old", "milk")
    source = engine.run({"x": "tea"}, thread="t")
    engine.log.memory.delete(NS, "same")
    real = engine.log.memory.search(NS)
    for name in "same", "changed":
        engine.log.fork("t", at=0, to=name, experiment=True)
    assert engine.resume("same").values == source.values
    engine.update_state("changed", {"x": "coffee"})
    engine.resume("changed", max_steps=1)
    engine.log.fork("changed", to="its fork")
    for name in "changed", "its fork":
        assert engine.resume(name).values["log"] == ["coffee", ["coffee", "water"]]
    assert engine.log.memory.search(NS) == real
    assert debug.replay(graph, engine.log, "changed").ok


def agent(*script):
    tools = memory_tools(lambda ctx: ("users", ctx.context))
    return create_react_graph(provider := ScriptedProvider(script), tools), provider


def results(provider):
    return [m.content for m in provider.requests[-1].messages if m.role == "tool"]


def test_a_model_remembers_recalls_and_forgets_only_in_its_namespace(open_engine):
    graph, provider = agent(
        ToolCall("remember", {"fact": "Ada drinks tea"}),
        ToolCall("recall", {"query": "Who drinks what?"}),
        ToolCall("recall", {"query": "drinks", "place": ["users", "bob"]}),
        ToolCall("forget", {"key": "../bob/secret"}),
        ToolCall("forget", {"key": "[old]"}),
        "Done.",
    )
    engine = open_engine(graph)
    engine.log.memory.put(("users", "bob"), "secret", "Bob drinks gin")
    engine.log.memory.put(("users", "ada"), "old", "Ada is new here")
    engine.run({"messages": ["Hello"]}, context="ada")
    _, recalled, *refused, forgotten = results(provider)
    assert recalled.endswith("] Ada drinks tea")
    assert "gin" not in "".join([recalled, *refused])
    assert forgotten == "Forgotten."
    assert [hit.value for hit in engine.log.memory.search(())] == [
        "Ada drinks tea",
        "Bob drinks gin",
    ]
    with pytest.raises(InvalidArgument, match="empty namespace"):
        memory_tools(())


def test_a_trial_reads_the_real_memory_and_its_own_writes(db):
    recall = ToolCall("recall", {"query": "drinks"})
    with Engine(agent(recall, "Nothing.")[0], db) as engine:
        engine.log.memory.put(("users", "ada"), "k", "Ada drinks milk")
        engine.run({"messages": ["Hello"]}, thread="t", context="ada")
        graph, provider = agent(ToolCall("remember", {"fact": "Ada drinks tea"}), recall, "Tea.")
        debug.evaluate(graph, engine.log, "t", context="ada")
        assert all(drink in results(provider)[1] for drink in ("milk", "tea"))
        assert [hit.value for hit in engine.log.memory.search(())] == ["Ada drinks milk"]


def test_a_what_if_runs_a_recorded_step_again_if_it_read_what_has_changed(db):
    @step(repeatable=True)
    def look() -> str:
        return memory.get(NS, "drink")

    def node(state, ctx):
        ctx.memory.put(NS, "drink", state["x"])
        return {"log": [look()]}

    with Engine(chain(order=node), db) as engine:
        engine.run({"x": "tea"}, thread="t")
        branch = debug.what_if(engine, "t", at=0, values={"x": "coffee"})
        assert engine.log.state(branch.thread).values["log"] == ["coffee"]
        assert engine.log.memory.get(NS, "drink") == "tea"
