"""What reaches the server, and what does not."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from eventgraph import Engine, InvalidArgument, InvalidGraph, Retry, RunCancelled, RunControl, debug
from eventgraph.agents import create_plan_execute_graph, create_react_graph
from eventgraph.models import AnthropicProvider, Request, ServerMisconfigured, Settings, call_model
from eventgraph.strict import (
    Artifact,
    ContextTooLarge,
    EpochError,
    HostSteppedError,
    NotAttached,
    RecordedProfile,
    receipts,
)
from tests.agents.scripts import GO, add
from tests.engines import chain
from tests.models import wire
from tests.models.servers import Response, Says, error
from tests.strict.hosts import ADDS, begin, connect, fails_with, sent, verdicts


def asking(profile, prompt="Go.", **options):
    def ask(state, ctx):
        return {"x": call_model(ctx, profile.provider, prompt).message.content}

    return chain(ask=(ask, options))


def test_only_the_epoch_is_sent(profile, attached, server, log):
    artifacts = [
        Artifact("limit", "Be brief.", "constraint"),
        Artifact("faq", "Open at 9.", "document"),
        Artifact("role", "You are a clerk."),
    ]
    begin(profile, "When?", artifacts=artifacts).append("SMUGGLED later")
    graph = create_react_graph(profile.provider, [add], instructions="SMUGGLED instruction")
    smuggled = [("system", "SMUGGLED"), ("assistant", "SMUGGLED"), ("user", "SMUGGLED")]
    result = attached(profile, graph).run({"messages": smuggled}, thread="t")
    (request,) = server.requests
    assert b"SMUGGLED" not in request.body
    assert sent(request) == [
        ("system", "You are a clerk."),
        ("user", "[Document: faq]\nOpen at 9."),
        ("user", "When?"),
        ("system", "Be brief."),
    ]
    assert request.json["tools"][0]["function"]["name"] == "add"
    assert result.usage.total_tokens == 15
    (receipt,) = receipts(log, "t")
    assert (receipt.epoch, receipt.model) == (profile.active("alice").id, "m")
    assert receipt.provider == f"OpenAIProvider at {server.url}/chat/completions"
    assert receipt.outcome == "succeeded"


def test_settings_are_sent_and_enter_the_digest(profile, attached, server, log):
    begin(profile, "Hi")
    for thread, temperature in ("a", 1), ("b", 0.5):
        prompt = Request([], settings=Settings(temperature=temperature, extra={"seed": 7}))
        attached(profile, asking(profile, prompt)).run(thread=thread)
        assert server.requests[-1].json["temperature"] == temperature
        assert verdicts(log, thread) == ["verified"]
    assert receipts(log, "a")[0].request_digest != receipts(log, "b")[0].request_digest


def test_settings_cannot_replace_the_messages(profile, attached, server):
    begin(profile, "Hi")
    prompt = Request([], settings=Settings(extra={"messages": [{"role": "user", "content": "x"}]}))
    with fails_with(EpochError, "messages"):
        attached(profile, asking(profile, prompt)).run()
    assert server.requests == []


@pytest.mark.parametrize(
    ("options", "owner", "kind", "match"),
    [
        ({}, "bob", EpochError, "no active epoch"),
        ({"required": ["policy"]}, "alice", EpochError, "policy"),
        ({"max_input_tokens": 100}, "alice", ContextTooLarge, "Nothing is trimmed"),
    ],
)
def test_a_blocked_call_never_arrives(
    new_profile, attached, server, log, options, owner, kind, match
):
    profile = new_profile(**options)
    begin(profile, "word " * 100)
    with fails_with(kind, match):
        attached(profile, owner=owner).run(GO, thread="t")
    assert server.requests == receipts(log, "t") == []


def test_the_recorded_profile_has_no_ceiling(attached, server, log):
    profile = RecordedProfile(connect(server.url), log)
    begin(profile, "word " * 100_000)
    attached(profile).run(GO, thread="t")
    assert verdicts(log) == ["verified"]


def test_the_provider_is_useless_without_attach(profile, open_engine, server, log):
    begin(profile, "Hi")
    with fails_with(NotAttached, "attach"):
        open_engine(asking(profile), log).run(thread="t")
    with pytest.raises(NotAttached):
        profile.provider.complete(Request([]))
    assert server.requests == verdicts(log) == []


def test_attach_checks_providers_the_log_and_the_owner(profile, attached, server):
    raw = connect(server.url)
    for inner in create_react_graph(raw), create_plan_execute_graph(raw, [], "", "", ""):
        with pytest.raises(InvalidGraph, match="another provider"):
            attached(profile, chain(inner=inner), owner="alice")
    with Engine(asking(profile), ":memory:") as elsewhere, pytest.raises(InvalidArgument):
        profile.attach(elsewhere, owner="alice")
    with pytest.raises(EpochError, match="0 owners"):
        attached(profile)
    begin(profile, "Hi")
    begin(profile, "Hi", owner="bob")
    with pytest.raises(EpochError, match="2 owners"):
        attached(profile)


def test_react_stops_at_its_second_call_until_the_host_steps(new_profile, attached, server, log):
    server.script.append(ADDS)
    profile = new_profile()
    feed = begin(profile, "1 + 2?")
    with fails_with(HostSteppedError, "host-stepped contract"):
        attached(profile).run(GO, thread="t")

    restarted = new_profile()
    engine = attached(restarted)
    restarted.activate("alice", restarted.active("alice"))
    with fails_with(HostSteppedError):
        engine.recover("t")
    assert len(server.requests) == 1

    for message in log.state("t").values["messages"][1:]:
        feed.append(message)
    restarted.activate("alice", feed.epoch(extends=restarted.active("alice")))
    assert engine.recover("t").output["final_response"] == "Done."
    assert sent(server.requests[1]) == [("user", "1 + 2?"), ("assistant", None), ("tool", "3")]
    assert verdicts(log) == ["verified"] * 2
    assert debug.replay(create_react_graph(restarted.provider, [add]), log, "t").ok


@pytest.mark.parametrize("plan", ['["Add."]', "[]"])
def test_a_later_plan_phase_is_not_sent_the_planners_epoch(profile, attached, server, plan):
    server.script.append(Says(plan))
    begin(profile, "Make a plan.")
    with fails_with(HostSteppedError):
        attached(profile, create_plan_execute_graph(profile.provider, [], "P", "E", "R")).run(GO)
    assert len(server.requests) == 1


def test_the_contracts_error_is_never_retried(profile, attached, log):
    def two_turns(state, ctx):
        reply = call_model(ctx, profile.provider, "Go.")
        call_model(ctx, profile.provider, ["Go.", reply.message])

    begin(profile, "Hi")
    with fails_with(HostSteppedError):
        attached(profile, chain(ask=(two_turns, {"retry": Retry(pause=0)}))).run(thread="t")
    assert "retry" not in [entry.event.type for entry in log.events("t")]


def test_a_refused_request_fails_and_its_turn_may_be_retried(profile, attached, server, log):
    server.script.append(error(429))
    begin(profile, "Hi")
    result = attached(profile, asking(profile, retry=Retry(pause=0))).run(thread="t")
    assert result.values["x"] == "Done."
    assert [receipt.outcome for receipt in receipts(log, "t")] == ["failed", "succeeded"]


def test_a_spoilt_reply_fails_and_leaves_no_doubt(profile, attached, server, log):
    server.script.append(Says("<function=add></function>"))
    begin(profile, "Hi")
    engine = attached(profile)
    with fails_with(ServerMisconfigured):
        engine.run({"messages": "Hi"}, thread="t")
    assert engine.recover("t").output["final_response"] == "Done."
    assert [receipt.outcome for receipt in receipts(log, "t")] == ["failed", "succeeded"]


@pytest.mark.parametrize("trouble", [error(500), Response(status=None), Response([b"{"], cut=True)])
@pytest.mark.parametrize("answer", ["retry", "result"])
def test_nothing_in_doubt_is_resent_unasked(profile, attached, server, log, trouble, answer):
    server.script.append(trouble)
    begin(profile, "Hi")
    engine = attached(profile, asking(profile, retry=Retry(pause=0)))
    (question,) = engine.run(thread="t").interrupts
    assert question.kind == "effect"
    assert engine.resume("t").interrupted
    (receipt,) = receipts(log, "t")
    assert (receipt.outcome, len(server.requests)) == ("needs_reconciliation", 1)
    assert receipt.error

    found = {"result": {"message": {"role": "assistant", "content": "Done."}}}
    assert engine.resume("t", found if answer == "result" else answer).values["x"] == "Done."
    outcomes = ["settled"] if answer == "result" else ["needs_reconciliation", "succeeded"]
    assert [receipt.outcome for receipt in receipts(log, "t")] == outcomes
    assert verdicts(log) == ["verified"] * len(server.requests)


def test_a_call_that_its_node_gave_up_on_is_in_doubt(profile, attached, server):
    released = threading.Event()
    server.script.append(lambda _request: released.wait(60) and Says("Late."))
    begin(profile, "Hi")
    engine = attached(profile, asking(profile, timeout=0.5, retry=Retry(tries=20, pause=0)))
    try:
        assert engine.run(thread="t").interrupts[0].kind == "effect"
    finally:
        released.set()
    assert len(server.requests) <= 1


def test_a_call_cancelled_in_mid_reply_is_in_doubt(profile, attached, server, log):
    control, released = RunControl(), threading.Event()

    def chunks():
        yield wire.sse(wire.chunk(content="Half"))
        control.cancel()
        released.wait(60)
        yield wire.sse(wire.chunk(content=" done"))

    server.script.append(Response(chunks()))
    begin(profile, "Hi")
    engine = attached(profile)
    with pytest.raises(RunCancelled):
        engine.run(GO, thread="t", control=control)
    released.set()
    assert engine.recover("t").interrupts[0].kind == "effect"
    assert [receipt.outcome for receipt in receipts(log, "t")] == ["needs_reconciliation"]
    assert len(server.requests) == 1


def test_the_anthropic_format_gets_only_the_epoch_too(attached, server, log):
    profile = RecordedProfile(AnthropicProvider(base_url=server.url, model="m", api_key=""), log)
    begin(profile, "Hi", artifacts=[Artifact("a", "First."), Artifact("z", "Last.", "constraint")])
    attached(profile).run({"messages": [("system", "SMUGGLED"), "SMUGGLED"]}, thread="t")
    (request,) = server.requests
    assert b"SMUGGLED" not in request.body
    assert "Last." in str(request.json["system"])
    assert verdicts(log) == ["verified"]


def test_two_owners_run_at_once(profile, server, log):
    both = threading.Barrier(2, timeout=60)

    def meet(request):
        both.wait()
        return Says(sent(request)[0][1])

    server.otherwise, owners = meet, ["alice", "bob"]
    for owner in owners:
        begin(profile, f"I am {owner}.", owner=owner)
    with Engine(create_react_graph(profile.provider), log) as engine, ThreadPoolExecutor() as pool:
        profile.attach(engine, owner=lambda thread: thread)
        results = list(pool.map(lambda owner: engine.run(GO, thread=owner), owners))
    assert [result.output["final_response"] for result in results] == ["I am alice.", "I am bob."]
    assert [len(sent(request)) for request in server.requests] == [1, 1]
