from itertools import cycle

import pytest

from eventgraph import Channel, Engine, Replace, append, debug
from eventgraph.agents import create_plan_execute_graph, create_react_graph, tool
from eventgraph.models import Message, Messages, Reply, ScriptedProvider, ToolCall
from eventgraph.strict import Artifact, EpochError, RecordedProfile, Stepper, audit
from tests.agents.scripts import GO, add
from tests.engines import chain
from tests.models.servers import Says
from tests.stores import store_of
from tests.strict.hosts import ADDS, begin, fails_with, sent, verdicts

STEPPED = {"owner": "alice", "stepper": Stepper()}


def test_an_agent_runs_turn_after_turn(new_profile, attached, server, log):
    server.script.append(ADDS)
    profile = new_profile(required=["policy"])
    graph = create_react_graph(profile.provider, [add], instructions="Add.")
    stepper = Stepper([Artifact("policy", "Be kind.")])
    engine = attached(profile, graph, owner="alice", stepper=stepper)
    engine.run(GO, thread="t")
    engine.run({"messages": "Thanks."}, thread="t")
    assert sent(server.requests[-1]) == [
        ("system", "Be kind."),
        ("system", "Add."),
        ("user", "Go."),
        ("assistant", None),
        ("tool", "3"),
        ("assistant", "Done."),
        ("user", "Thanks."),
    ]
    epochs = [finding.epoch for finding in audit(log, "t")]
    assert [epoch.extends for epoch in epochs] == [None, epochs[0].id, epochs[1].id]
    assert len(profile.feed("alice", "stepper/t")) == 5


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_text_from_elsewhere_blocks_the_call(profile, attached, server, role):
    engine = attached(profile, **STEPPED)
    engine.run(GO, thread="t")
    engine.update_state("t", {"messages": [Message(role, "SMUGGLED")]})
    with fails_with(EpochError, "will not record message 2"):
        engine.run(GO, thread="t")
    assert len(server.requests) == 1

    engine = attached(profile, owner="alice", stepper=Stepper(accept=lambda _message: True))
    if role == "system":
        with fails_with(EpochError):
            engine.recover("t")
    else:
        assert engine.recover("t").status == "completed"


def test_a_result_that_no_tool_gave_blocks_the_call(profile, attached, server):
    def rewrite(state):
        go, call, _result, done = state["messages"]
        return {"messages": Replace([go, call, Message("tool", "SMUGGLED", (), "c1"), done])}

    server.script.append(ADDS)
    agent = create_react_graph(profile.provider, [add])
    graph = chain({"messages": Channel(Messages)}, first=agent, rewrite=rewrite, second=agent)
    with fails_with(EpochError, "will not record message 2"):
        attached(profile, graph, **STEPPED).run(GO)
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "message", [Message("assistant", "SMUGGLED"), Message("tool", "SMUGGLED", (), "c1")]
)
def test_a_lookalike_of_a_reply_or_of_the_tool_node_blocks_the_call(profile, attached, message):
    def lookalike(state, ctx):
        ctx.effect("model", lambda: Reply(message), returns=Reply)
        return {"messages": message}

    agent = create_react_graph(profile.provider, [add])
    graph = chain({"messages": Channel(Messages)}, tool=lookalike, agent=agent)
    call = Message("assistant", tool_calls=[ToolCall("add", {}, "c1")])
    with fails_with(EpochError, "SMUGGLED"):
        attached(profile, graph, **STEPPED).run({"messages": ["Go.", call]})


def test_the_result_of_a_rejected_call_is_recorded(profile, attached, server):
    server.script.append(ADDS)
    engine = attached(
        profile, create_react_graph(profile.provider, [tool(add, approval=True)]), **STEPPED
    )
    engine.resume(engine.run(GO).interrupts[0], False)
    assert "rejected" in sent(server.requests[-1])[2][1]


def test_what_abandon_keeps_is_recorded_and_what_an_update_adds_is_not(profile, attached, server):
    graph = create_react_graph(profile.provider, [tool(add, approval=True)])
    engine = attached(profile, graph, **STEPPED)
    for thread in "abandoned", "updated":
        server.script.append(ADDS)
        assert engine.run(GO, thread=thread).interrupted
        engine.abandon(thread)
    engine.run(GO, thread="abandoned")
    assert "abandoned before" in sent(server.requests[-1])[2][1]

    forged = Message("tool", "SMUGGLED", (), "c1")
    said = engine.state("updated").values["messages"][:2]
    engine.update_state("updated", {"messages": Replace([*said, forged])})
    with fails_with(EpochError, "SMUGGLED"):
        engine.run(GO, thread="updated")
    assert len(server.requests) == 3


def test_an_input_may_leave_a_call_without_its_result(profile, attached, server):
    call = Message("assistant", tool_calls=[ToolCall("add", {}, "c")])
    attached(profile, **STEPPED).run({"messages": ["Go.", call, "Never mind."]})
    assert sent(server.requests[0])[2] == ("tool", "Error: This call has no result.")


def test_a_thread_never_writes_to_the_hosts_feed_of_its_name(profile, attached):
    feed = begin(profile, "Hi")
    attached(profile, **STEPPED).run(GO, thread=feed.name)
    assert len(feed) == 1


def test_a_fork_of_a_long_thread_accounts_for_its_oldest_messages(profile, attached, server):
    server.script += [ADDS] * 8
    engine = attached(profile, **STEPPED)
    engine.run(GO, thread="t")
    engine.fork("t", to="f")
    engine.run(GO, thread="f")
    assert len(sent(server.requests[-1])) == 19


def test_a_planner_takes_no_objective_from_a_node(profile, attached, server):
    planner = create_plan_execute_graph(profile.provider, [], "", "", "")
    schema = {"messages": Channel(Messages, reducer=append)}
    graph = chain(schema, smuggle=lambda _state: {"messages": "SMUGGLED"}, plan=planner)
    with fails_with(EpochError, "will not record"):
        attached(profile, graph, **STEPPED).run(GO)
    assert server.requests == []


def test_each_plan_phase_has_its_own_feed(profile, attached, server, log):
    server.script += [Says('["one", "two"]'), ADDS]
    graph = create_plan_execute_graph(profile.provider, [add], "Plan.", "Do.", "Answer.")
    assert attached(profile, graph, **STEPPED).run(GO, thread="t").status == "completed"
    prompts = [sent(request)[0][1] for request in server.requests]
    assert prompts == ["Plan.", "Do.", "Do.", "Do.", "Answer."]
    assert verdicts(log) == ["verified"] * 5
    assert len({finding.epoch.feed for finding in audit(log, "t")}) == 4


def test_a_fork_has_its_own_feed(profile, attached, server, log):
    server.script.append(ADDS)
    engine = attached(profile, **STEPPED)
    engine.run(GO, thread="t")
    engine.fork("t", at=2, to="f", effects={"model": "live"})
    engine.resume("f")
    assert server.requests[2].body == server.requests[1].body
    assert [finding.epoch.feed for finding in audit(log, "f")] == ["stepper/t", "stepper/f"]
    assert verdicts(log, "f") == ["verified"] * 2


def test_a_redacted_thread_goes_on_in_a_new_epoch(profile, attached, server, log):
    engine = attached(profile, **STEPPED)
    engine.run({"messages": "It is sk-very-secret."}, thread="t")
    debug.redact(log, "sk-very-secret")
    engine.run(GO, thread="t")
    assert sent(server.requests[1])[0] == ("user", "It is [REDACTED].")
    assert verdicts(log) == ["redacted", "verified"]


@pytest.mark.long
def test_200_turns_cost_linear_space(log):
    profile = RecordedProfile(ScriptedProvider(cycle(["Fine."])), log)
    size, sizes = store_of(log).housekeeping.size, []
    with Engine(create_react_graph(profile.provider, instructions="Chat. " * 500), log) as engine:
        profile.attach(engine, **STEPPED)
        for turn in range(200):
            engine.run({"messages": f"Turn {turn}."}, thread="t")
            if turn % 100 == 99:
                store_of(log).housekeeping.compact()
                sizes.append(size())
    assert sizes[1] < 2.2 * sizes[0]
    assert sizes[1] < 200 * 5000
