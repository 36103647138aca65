"""A parent's task tools, and the children that they run."""

import asyncio
import threading
from itertools import repeat

import pytest

from eventgraph import (
    InvalidArgument,
    InvalidResume,
    NodeFailed,
    RunCancelled,
    RunControl,
    StorageError,
    Usage,
    UsageAccumulator,
)
from eventgraph.agents import (
    Child,
    Delegation,
    Failed,
    SubagentRefused,
    ValidationError,
    create_react_graph,
    tool,
)
from eventgraph.debug import verify
from eventgraph.models import ScriptedProvider
from tests.agents.scripts import GO, calls, contents
from tests.agents.subagents.cast import (
    Finding,
    Topic,
    agent,
    asked,
    echo,
    failing_once,
    model,
    pay,
    tasks,
    tick,
)
from tests.stores import store_of

PAY = calls(("pay", {"amount": 1}))


@pytest.fixture
def boss(open_engine):
    def build(provider, *subagents, tools=(), **bounds):
        graph = create_react_graph(
            provider,
            tools,
            instructions="boss",
            subagents=subagents,
            delegation=Delegation(**bounds),
        )
        return open_engine(graph)

    return build


def answer(result):
    return result.output["final_response"]


def test_only_the_input_and_the_report_cross(boss):
    both = calls(
        ("task", {"subagent_type": "writer", "description": "Write."}),
        ("task_judge", {"name": "cats"}),
        ("task_adder", {"input": [1, 2]}),
    )
    provider = model(
        boss=[both, echo], writer=["Words."], judge=['{"text": "ok", "score": 3}'], adder=["3"]
    )
    judge, adder = agent("judge", input=Topic, output=Finding), agent("adder", input=list[int])
    engine, spent = boss(provider, agent("writer"), judge, adder, tools=[tick]), UsageAccumulator()
    result = engine.run(GO, thread="t", usage=spent)

    assert answer(result) == 'Words. | {"text": "ok", "score": 3} | 3'
    assert result.usage == spent.usage == engine.state("t").usage == Usage(50, 25)
    specs = {spec.name: spec for spec in asked(provider, "boss")[0].tools}
    assert list(specs) == ["tick", "task", "task_judge", "task_adder"]
    assert specs["task"].parameters["required"] == ["subagent_type", "description"]
    assert list(specs["task_judge"].parameters["properties"]) == ["name", "words"]
    (request,) = asked(provider, "writer")
    assert (contents(request.messages), request.tools) == (["writer", "Write."], ())
    children = {(c.agent, c.depth, c.tool_call_id) for c in engine.log.children("t")}
    assert children == {("writer", 1, "c0"), ("judge", 1, "c1"), ("adder", 1, "c2")}


def test_a_bound_agent_keeps_its_provider(boss, log):
    own = agent("a").bind(model(a=["Own."]), log)
    assert answer(boss(model(boss=[tasks("a"), echo]), own).run(GO)) == "Own."


@pytest.mark.parametrize(
    ("tools", "subagents"),
    [
        ([], [agent("a"), agent("a", input=Topic)]),
        ([tool(tick, name="task")], [agent("a")]),
        ([tool(tick, name="task_a")], [agent("a", input=Topic)]),
        ([], [tick]),
    ],
)
def test_clashing_names_fail_at_build(tools, subagents):
    with pytest.raises(InvalidArgument):
        create_react_graph(model(), tools, subagents=subagents)


def test_a_call_id_that_a_server_reuses_starts_a_child_of_its_own(boss):
    engine = boss(model(boss=[tasks("a"), tasks("a"), echo], a=["Done."]), agent("a"))
    engine.run(GO, thread="t")
    first, second = engine.log.children("t")
    assert (first.tool_call_id, first.thread != second.thread) == (second.tool_call_id, True)


def test_bad_calls_and_refusals_are_tool_errors(boss):
    bad = calls(
        ("task", {"subagent_type": "b", "description": "Go."}),
        ("task", {"description": "Go."}),
        ("task_typed", {"words": "many"}),
        ("task", {"subagent_type": "a", "description": "Go."}),
        ("task", {"subagent_type": "guarded", "description": "Go."}),
    )
    guarded = agent("guarded", input_guardrails=[lambda _text: "never"])
    provider = model(boss=[bad, echo], a=[OSError("down")])
    engine = boss(provider, agent("a"), agent("typed", input=Topic), guarded)
    told = answer(engine.run(GO, thread="t")).split(" | ")
    wanted = ["no subagent 'b'", "'subagent_type' is missing", "'words'", "OSError: down", "never"]
    assert all(t.startswith("Error") and w in t for t, w in zip(told, wanted, strict=True))
    assert [child.agent for child in engine.log.children("t")] == ["a"]


def test_by_policy_a_refusal_fails_the_parent_whose_recover_continues_the_child(boss):
    provider = model(boss=[tasks("a"), echo], a=[calls(("tick", {})), failing_once("Done.")])
    engine = boss(provider, agent("a", tools=[tick]), on_refusal="fail")
    with pytest.raises(NodeFailed) as raised:
        engine.run(GO, thread="t")
    assert isinstance(raised.value.__cause__, SubagentRefused)
    assert isinstance(raised.value.__cause__.outcome.reason, Failed)
    result = engine.recover("t")
    assert (answer(result), result.usage) == ("Done.", Usage(40, 20))
    assert (len(asked(provider, "a")), len(engine.log.children("t"))) == (3, 1)


def test_questions_at_any_depth_are_answered_through_the_parent_under_stable_ids(boss):
    twice = calls(("pay", {"amount": 1}), ("pay", {"amount": 2}))
    provider = model(boss=[tasks("mid"), echo], mid=[tasks("low"), echo], low=[twice, echo])
    engine = boss(provider, agent("mid", subagents=[agent("low", tools=[pay])]), max_depth=2)
    one, two = engine.run(GO, thread="t").interrupts
    assert [q.value["arguments"] for q in (one, two)] == [{"amount": 1}, {"amount": 2}]
    assert [info.thread for info in engine.log.inbox()] == ["t"]
    with pytest.raises(InvalidResume):
        engine.resume("t", "perhaps")

    assert engine.resume("t", answers={two.id: True}).interrupts == [one]
    (mid,) = engine.log.children("t")
    (low,) = engine.log.children(mid.thread)
    assert (low.depth, len(engine.log.state(low.thread).interrupts)) == (2, 1)
    assert engine.resume("t").interrupts == [one]
    engine.log.answer("t", {one.id: {"reject": "no"}})
    result = engine.ensure(GO, thread="t")
    assert answer(result).endswith("Reason: no | paid 2")
    assert (result.usage, len(provider.requests)) == (Usage(60, 30), 6)
    assert verify(engine.log).ok


def test_cancelling_the_parent_cancels_the_child(boss):
    control = RunControl()

    @tool(repeatable=True)
    async def wait() -> str:
        if not control.cancelled:
            control.cancel()
            await asyncio.Event().wait()
        return "waited"

    provider = model(boss=[tasks("a"), echo], a=[calls(("wait", {})), echo])
    engine = boss(provider, agent("a", tools=[wait]))
    with pytest.raises(RunCancelled):
        engine.run(GO, thread="t", control=control)
    assert [info.status for info in engine.log.threads()] == ["cancelled"] * 2
    result = engine.recover("t")
    assert (answer(result), result.usage) == ("waited", Usage(40, 20))


@pytest.mark.parametrize(
    ("limit", "status", "child_calls", "told"),
    [
        ({"token_budget": 40}, "budget_exhausted", 2, "token limit"),
        ({"max_steps": 7}, "completed", 3, "step limit"),
    ],
)
def test_a_childs_limits_are_capped_by_what_the_parent_has_left(
    boss, limit, status, child_calls, told
):
    provider = model(boss=[tasks("a"), echo], a=[calls(("tick", {}))])
    result = boss(provider, agent("a", tools=[tick])).run(GO, **limit)
    assert (result.status, len(asked(provider, "a"))) == (status, child_calls)
    assert told in result.values["messages"][2].content


def test_extra_children_wait(boss):
    pair, live, seen = threading.Barrier(2, timeout=60), [], []

    def work(_request):
        live.append(1)
        pair.wait()
        seen.append(len(live))
        pair.wait()
        live.pop()
        return "Done."

    engine = boss(model(boss=[tasks(*"aaaaaa"), echo], a=[work]), agent("a"), max_live_children=2)
    assert answer(engine.run(GO)).count("Done.") == 6
    assert max(seen) == 2


def test_going_past_a_bound_is_a_tool_error(boss):
    provider = model(
        boss=[tasks("big", "mid"), tasks("big", "big"), echo],
        big=["é" * 100],
        mid=[tasks("low"), echo],
    )
    mid = agent("mid", subagents=[agent("low")])
    engine = boss(provider, agent("big"), mid, max_task_calls=3, max_report_bytes=150)
    told = answer(engine.run(GO, thread="t")).split(" | ")
    wanted = ["200 bytes", "depth limit", "200 bytes", "limit of 3 task calls"]
    assert all(w in t for t, w in zip(told, wanted, strict=True))
    assert len(engine.log.children("t")) == 3


def test_a_delegated_child_can_only_be_read(boss, open_engine):
    provider, payer = model(boss=[tasks("a"), echo], a=[PAY, echo]), agent("a", tools=[pay])
    engine = boss(provider, payer)
    engine.run(GO, thread="t")
    log, (child,) = engine.log, engine.log.children("t")
    name, bound = child.thread, payer.bind(provider, log)
    own, state = open_engine(bound.graph), log.state(name)
    answers = {state.interrupts[0].id: True}
    for attempt in (
        lambda: own.run(GO, thread=name),
        lambda: own.ensure(GO, thread=name),
        lambda: own.resume(name, True),
        lambda: own.recover(name),
        lambda: own.abandon(name),
        lambda: own.update_state(name, GO),
        lambda: log.answer(name, answers),
        lambda: log.delete(name),
        lambda: bound.run("Go.", thread=name),
        lambda: bound.resume(child, answers),
        lambda: bound.resume(Child(name, "a"), answers),
        lambda: bound.recover(child),
    ):
        with pytest.raises(ValidationError, match="delegated child"):
            attempt()
    assert log.state(name) == state
    assert [info.delegated_by for info in log.threads(graph="a")] == ["t"]


def test_a_fork_of_the_parent_forks_its_children_and_outlives_it(boss):
    provider = model(boss=[tasks("mid"), echo], mid=[tasks("low"), echo], low=[PAY, echo])
    engine = boss(provider, agent("mid", subagents=[agent("low", tools=[pay])]), max_depth=2)
    log, paused = engine.log, engine.run(GO, thread="t")
    originals = {info.thread: log.state(info.thread) for info in log.threads()}

    assert engine.fork("t", to="f").interrupts == paused.interrupts
    assert len(log.threads()) == 6
    result = engine.resume("f", True)
    assert (answer(result), result.usage, len(provider.requests)) == ("paid 1", Usage(60, 30), 6)
    assert {name: log.state(name) for name in originals} == originals

    log.delete("t")
    assert all(info.thread.startswith("f") for info in log.threads())
    engine.fork("f", at=paused.checkpoint_id, to="g")
    assert "rejected" in answer(engine.resume("g", False))
    assert (len(provider.requests), verify(log).ok) == (9, True)
    log.delete("f")
    log.delete("g")
    assert store_of(log).heads() == []


def test_a_fork_at_any_position_asks_only_for_the_replies_that_it_lacks(boss):
    provider = model(boss=[tasks("a"), echo], a=[calls(("tick", {})), echo])
    engine = boss(provider, agent("a", tools=[tool(tick, repeatable=True)]))
    whole = engine.run(GO, thread="t")
    for position in range(4, len(engine.log.events("t"))):
        fork, before = engine.fork("t", at=f"t@{position}"), len(provider.requests)
        result = engine.ensure(GO, thread=fork.thread)
        assert (answer(result), result.usage) == ("tock", whole.usage)
        assert len(provider.requests) - before == 4 - fork.usage.input_tokens // 10
        assert len(engine.log.children(fork.thread)) == 1


def test_a_childs_tool_in_doubt_is_settled_through_the_parent(boss):
    control = RunControl()

    async def post() -> str:
        control.cancel()
        await asyncio.Event().wait()

    provider = model(boss=[tasks("a"), echo], a=[calls(("post", {})), echo])
    engine = boss(provider, agent("a", tools=[post]))
    with pytest.raises(RunCancelled):
        engine.run(GO, thread="t", control=control)
    (doubt,) = engine.recover("t").interrupts
    assert (doubt.kind, doubt.value["effect"]) == ("effect", "tool:post")
    assert answer(engine.resume("t", {"result": "posted"})) == "posted"


def test_abandoning_the_parent_says_that_the_child_may_have_acted(boss):
    engine = boss(model(boss=[tasks("a")], a=[PAY]), agent("a", tools=[pay]))
    engine.run(GO, thread="t")
    assert "may have done part" in engine.abandon("t").values["messages"][-1].content
    assert engine.log.inbox() == []


def test_a_changed_child_fails_the_parent_and_is_not_told_to_its_model(boss):
    script = model(
        boss=[tasks("a"), echo], a=[calls(("task_b", {"name": "x"})), echo], b=[PAY, echo]
    )

    def with_input(kind):
        low = agent("b", input=kind, tools=[pay])
        return boss(script, agent("a", subagents=[low]), max_depth=2, on_refusal="fail")

    with_input(Topic).run(GO, thread="t")
    with pytest.raises(NodeFailed, match="another input"):
        with_input(dict[str, str]).resume("t", True)
    assert answer(with_input(Topic).recover("t")) == "paid 1"


@pytest.mark.parametrize("options", [{"subagents": agent("a")}, {"delegation": {"max_depth": 2}}])
def test_a_malformed_team_is_refused_at_build(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        create_react_graph(model(), **options)


def test_a_summary_does_not_reset_the_bound_on_task_calls(open_engine, log):
    def answer(request):
        if request.messages[0].content != "boss":
            return "A report, or a summary. " * 10
        return "Done." if request.messages[-1].is_error else tasks("scout")

    graph = create_react_graph(
        ScriptedProvider(repeat(answer)),
        instructions="boss",
        subagents=[agent("scout")],
        delegation=Delegation(max_task_calls=6),
        compact_at=100,
        max_model_calls=8,
    )
    engine = open_engine(graph, log)
    for children in (6, 12):
        result = engine.run(GO, thread="t")
        assert "Go." not in contents(result.values["messages"])
        assert (result.status, len(log.children("t"))) == ("completed", children)


def test_a_storage_error_in_a_child_is_never_told_to_the_model(boss):
    errors = [StorageError("disk I/O error")]
    provider = model(
        boss=[tasks("writer"), echo], writer=[lambda _: errors.pop() if errors else "Words."]
    )
    engine = boss(provider, agent("writer"))
    with pytest.raises(NodeFailed, match="disk I/O error"):
        engine.run(GO, thread="t")
    assert answer(engine.recover("t")) == "Words."
