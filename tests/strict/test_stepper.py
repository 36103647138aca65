from itertools import cycle

import pytest

from eventgraph import Channel, Engine, append, debug
from eventgraph.agents import create_plan_execute_graph, create_react_graph
from eventgraph.models import Message, Messages, ScriptedProvider
from eventgraph.strict import Artifact, EpochError, RecordedProfile, Stepper, audit
from tests.agents.scripts import GO, add
from tests.engines import chain
from tests.models.servers import Says
from tests.strict.hosts import ADDS, fails_with, sent, verdicts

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
    assert len(profile.feed("alice", "t")) == 5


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
    engine.fork("t", at=2, to="f")
    engine.resume("f")
    assert server.requests[2].body == server.requests[1].body
    assert [finding.epoch.feed for finding in audit(log, "f")] == ["t", "f"]
    assert verdicts(log, "f") == ["verified"] * 2


def test_a_redacted_thread_goes_on_in_a_new_epoch(profile, attached, server, log):
    engine = attached(profile, **STEPPED)
    engine.run({"messages": "It is sk-very-secret."}, thread="t")
    debug.redact(log, "sk-very-secret")
    engine.run(GO, thread="t")
    assert sent(server.requests[1])[0] == ("user", "It is [REDACTED].")
    assert verdicts(log) == ["redacted", "verified"]


def test_500_turns_cost_linear_space(log):
    profile = RecordedProfile(ScriptedProvider(cycle(["Fine."])), log)
    size, sizes = log._threads.store.housekeeping.size, []
    with Engine(create_react_graph(profile.provider, instructions="Chat. " * 500), log) as engine:
        profile.attach(engine, **STEPPED)
        for turn in range(500):
            engine.run({"messages": f"Turn {turn}."}, thread="t")
            if turn % 250 == 249:
                log._threads.store.housekeeping.compact()
                sizes.append(size())
    assert sizes[1] < 2.2 * sizes[0]
    assert sizes[1] < 500 * 5000
