"""An agent that a graph's node runs with its context."""

import asyncio
import time

import pytest

from eventgraph import NodeFailed, Retry, RunCancelled, RunControl, Usage, UsageAccumulator
from eventgraph.agents import Child, Reported, tool
from eventgraph.debug import replay
from tests.agents.scripts import calls
from tests.agents.subagents.cast import Finding, agent, echo, failing_once, model, pay, tick
from tests.engines import chain

PAY = calls(("pay", {"amount": 1}))


@pytest.fixture(params=["sync node", "async node"])
def node_of(request):
    def build(bound, thread):
        def writes(outcome):
            assert isinstance(outcome, Reported)
            return {"x": repr(outcome.report)}

        async def awaiting(_state, ctx):
            return writes(await bound.arun("Go.", thread=thread, context=ctx))

        def blocking(_state, ctx):
            return writes(bound.run("Go.", thread=thread, context=ctx))

        return blocking if request.param == "sync node" else awaiting

    return build


@pytest.mark.parametrize("thread", ["job", None])
def test_its_questions_failures_and_usage_reach_the_parent(open_engine, log, node_of, thread):
    provider = model(a=[PAY, failing_once('{"text": "ok", "score": 3}')])
    graph = chain(n=node_of(agent("a", tools=[pay], output=Finding).bind(provider, log), thread))
    engine, spent = open_engine(graph, log), UsageAccumulator()
    assert engine.run(thread="t", usage=spent).interrupt_value["tool"] == "pay"
    with pytest.raises(NodeFailed):
        engine.resume("t", True, usage=spent)
    result = engine.recover("t", usage=spent)
    assert result.values["x"] == repr(Finding("ok", 3))
    assert result.usage == spent.usage == Usage(20, 10)
    assert replay(graph, log, "t").ok
    assert len(provider.requests) == 3
    log.delete("t")
    assert [info.thread for info in log.threads()] == ([thread] if thread else [])


def test_replay_checks_the_child_that_a_node_ran(open_engine, log, node_of):
    def graph(tools):
        return chain(n=node_of(agent("a", tools=tools).bind(model(a=["Done."]), log), None))

    open_engine(graph([pay]), log).run(thread="t")
    report = replay(graph([pay]), log, "t")
    assert (report.ok, report.skipped) == (True, [])
    found = replay(graph([]), log, "t").divergence
    assert (found.child, found.kind) == (log.threads(graph="a")[0].thread, "model_request")


def test_a_stored_outcome_costs_the_parent_nothing(open_engine, log, node_of):
    bound = agent("a").bind(model(a=["Done."]), log)
    engine = open_engine(chain(n=node_of(bound, "job")), log)
    assert [engine.run().usage.total_tokens for _ in range(2)] == [15, 0]


def test_what_it_used_before_is_not_held_against_the_parents_budget(open_engine, log, node_of):
    bound = agent("a", tools=[tick]).bind(
        model(a=[calls(("tick", {})), failing_once("Done.")]), log
    )
    assert bound.run("Go.", thread="job").usage.total_tokens == 15
    result = open_engine(chain(n=node_of(bound, "job")), log).run(token_budget=10)
    assert (result.values["x"], result.usage.total_tokens) == ("'Done.'", 15)


def test_cancelling_the_parent_cancels_it(open_engine, log, node_of):
    control = RunControl()

    @tool(repeatable=True)
    def wait(ctx) -> str:
        if not control.cancelled:
            control.cancel()
            while not ctx.cancelled:
                time.sleep(0.001)
        return "waited"

    bound = agent("a", tools=[wait]).bind(model(a=[calls(("wait", {})), echo]), log)
    engine = open_engine(chain(n=node_of(bound, None)), log)
    with pytest.raises(RunCancelled):
        engine.run(thread="t", control=control)
    assert [info.status for info in log.threads()] == ["cancelled"] * 2
    result = engine.recover("t")
    assert (result.values["x"], result.usage) == ("'waited'", Usage(20, 10))


def test_one_node_runs_several_children_at_once(open_engine, log):
    bound = agent("a", tools=[pay]).bind(model(a=[PAY, echo]), log)

    async def both(_state, ctx):
        outcomes = await asyncio.gather(*(bound.arun(text, context=ctx) for text in "xy"))
        return {"x": [outcome.report for outcome in outcomes]}

    engine = open_engine(chain(n=both), log)
    result = engine.run(thread="t")
    while result.interrupted:
        result = engine.resume(result, True)
    assert (result.values["x"], result.usage) == (["paid 1"] * 2, Usage(40, 20))
    assert len(log.children("t")) == 2


def test_what_a_child_used_while_its_parent_was_away_counts_once(open_engine, log, node_of):
    bound = agent("a", tools=[pay]).bind(model(a=[PAY, echo]), log)
    engine = open_engine(chain(n=node_of(bound, "job")), log)
    engine.run(thread="t")
    bound.resume(Child("job", "a"), {log.state("job").interrupts[0].id: True})
    result = engine.resume("t", False)
    assert (result.values["x"], result.usage) == ("'paid 1'", Usage(20, 10))


def test_a_retry_after_a_time_out_goes_on_with_the_same_child(open_engine, log, node_of):
    stuck = [True]

    @tool(repeatable=True)
    async def wait() -> str:
        if stuck and stuck.pop():
            await asyncio.Event().wait()
        return "waited"

    bound = agent("a", tools=[wait]).bind(model(a=[calls(("wait", {})), echo]), log)
    options = {"timeout": 0.5, "retry": Retry(tries=50, pause=0)}
    result = open_engine(chain(n=(node_of(bound, None), options)), log).run(thread="t")
    assert (result.values["x"], result.usage) == ("'waited'", Usage(20, 10))
    assert len(log.children("t")) == 1
