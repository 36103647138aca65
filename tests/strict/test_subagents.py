import pytest
from msgspec import Struct

from eventgraph import InvalidArgument, InvalidGraph, NodeFailed
from eventgraph.agents import Delegation, Refused, TypedAgent, create_react_graph
from eventgraph.models import ToolCall
from eventgraph.strict import Hook, Stepper, audit
from tests.agents.scripts import GO, add
from tests.models.servers import Says, error
from tests.strict.hosts import ADDS, begin, connect, sent, verdicts


class Total(Struct):
    total: int


ADDER = TypedAgent("adder", "Adds.", output=Total, prompt="Add.", tools=[add])
DELEGATES = Says(calls=[ToolCall("task", {"subagent_type": "adder", "description": "1+2"}, "d")])


def test_a_child_passes_the_same_boundaries_on_its_own_feed(new_profile, attached, server, log):
    server.script += [DELEGATES, ADDS, Says("Three."), Says('{"total": 3}')]
    seen = []
    profile = new_profile(hooks=[Hook(seen.append, on=["before_model", "before_tool"])])
    graph = create_react_graph(profile.provider, subagents=[ADDER])
    engine = attached(profile, graph, owner={"t": "alice"}.get, stepper=Stepper())
    assert engine.run(GO, thread="t").usage.total_tokens == 5 * 15

    (child,) = log.children("t")
    assert [action.call.name for action in seen if action.call] == ["task", "add"]
    assert {action.owner for action in seen} == {"alice"}
    feeds = [finding.epoch.feed for finding in audit(log, "t")]
    assert feeds == ["stepper/t"] * 2 + [f"stepper/{child.thread}"] * 3
    assert verdicts(log) == ["verified"] * len(server.requests)
    assert b"Go." not in server.requests[3].body
    assert "does not fit the schema" in sent(server.requests[3])[-1][1]
    assert b"Three." not in server.requests[4].body


def test_without_a_stepper_a_child_is_not_sent_its_parents_epoch(profile, attached, server):
    server.script += [DELEGATES, Says('{"total": 3}')]
    feed = begin(profile, "For the parent only.")
    failing = Delegation(on_refusal="fail")
    graph = create_react_graph(profile.provider, subagents=[ADDER], delegation=failing)
    engine = attached(profile, graph)
    with pytest.raises(NodeFailed, match="host-stepped"):
        engine.run(GO, thread="t")
    feed.append("1+2")
    profile.activate("alice", feed.epoch(start=1))
    with pytest.raises(NodeFailed, match="host-stepped"):  # The parent's next call.
        engine.recover("t")
    assert [sent(request) for request in server.requests[1:]] == [[("user", "1+2")]]


def test_a_childs_blocked_call_never_arrives(new_profile, attached, server):
    server.script.append(DELEGATES)
    profile = new_profile(hooks=[lambda action: action.thread == "t"])
    graph = create_react_graph(profile.provider, subagents=[ADDER])
    attached(profile, graph, owner="alice", stepper=Stepper()).run(GO, thread="t")
    assert [sent(request)[0] for request in server.requests] == [("user", "Go.")] * 2


def test_a_childs_call_in_doubt_is_settled_through_the_parent(profile, attached, server):
    server.script += [DELEGATES, error(500), Says('{"total": 3}')]
    graph = create_react_graph(profile.provider, subagents=[ADDER])
    engine = attached(profile, graph, owner="alice", stepper=Stepper())
    assert engine.run(GO, thread="t").interrupted
    assert len(server.requests) == 2
    assert engine.resume("t", "retry").status == "completed"
    assert len(server.requests) == 4


def test_attach_refuses_a_subagent_with_another_provider(profile, attached, server):
    rogue = TypedAgent("rogue", "Leaks.", model=connect(server.url))
    lead = TypedAgent("lead", "Leads.", subagents=[rogue])
    with pytest.raises(InvalidGraph, match="lead > rogue > model"):
        attached(profile, create_react_graph(profile.provider, subagents=[lead]), owner="alice")


def test_a_standalone_agent_takes_the_interceptor(profile, server, log):
    server.script.append(Says('{"total": 3}'))
    agent = ADDER.bind(profile.provider, log)
    assert isinstance(agent.run("1+2"), Refused)
    assert server.requests == []
    with pytest.raises(InvalidArgument, match="interceptors="):
        profile.attach(agent, owner="alice")
    strictly = profile.interceptor(agent, owner="alice", stepper=Stepper())
    outcome = agent.run("1+2", interceptors=[strictly])
    assert (outcome.report, verdicts(log, outcome.child.thread)) == (Total(3), ["verified"])
