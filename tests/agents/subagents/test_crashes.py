"""A parent killed with SIGKILL, against a server that counts requests."""

import threading
from collections import Counter

from eventgraph import Engine
from eventgraph.agents import create_react_graph
from eventgraph.core.events import Asked, TaskCompleted
from eventgraph.debug import replay, verify
from eventgraph.models import OpenAIProvider, ToolCall
from tests.agents.scripts import GO, contents, results
from tests.agents.subagents.cast import agent, pay, tasks, tick
from tests.models.servers import ModelServer, Says
from tests.processes import calling

SCRIPTS = {
    "boss": [Says(calls=tasks("quick", "payer", "slow").tool_calls), Says("All done.")],
    "quick": [Says("Quick.")],
    "payer": [Says(calls=[ToolCall("pay", {"amount": 1}, "c0")]), Says("Paid.")],
    "slow": [Says(calls=[ToolCall("tick", {}, "c0")]), Says("Slow.")],
}


def build(url):
    provider = OpenAIProvider(base_url=url, model="m", api_key="")
    subagents = [agent("quick"), agent("payer", tools=[pay]), agent("slow", tools=[tick])]
    return create_react_graph(provider, instructions="boss", subagents=subagents)


def run_parent(db, url):
    with Engine(build(url), db) as engine:
        engine.run(GO, thread="t")


def turn_of(request):
    messages = request.json["messages"]
    return messages[0]["content"], sum(message["role"] == "assistant" for message in messages)


def wait_until_one_has_reported_and_one_waits(log):
    for _ in log.changes(timeout=0.05):
        seen = {(type(e.event), getattr(e.event, "send", None)) for e in log.events("t")}
        if {(TaskCompleted, 0), (Asked, 1)} <= seen:
            return


def test_a_parent_with_three_children_survives_sigkill(open_engine, log, db):
    in_mid_call, killed = threading.Event(), threading.Event()

    def respond(received):
        name, turn = turn_of(received)
        if (name, turn) == ("slow", 1):
            in_mid_call.set()
            killed.wait(60)
        return SCRIPTS[name][turn]

    with ModelServer(otherwise=respond) as server:
        with calling(run_parent, db, server.url):
            assert in_mid_call.wait(60)
            wait_until_one_has_reported_and_one_waits(log)
        killed.set()
        children = log.children("t")
        statuses = {child.agent: log.state(child.thread).status for child in children}
        assert statuses == {"quick": "completed", "payer": "interrupted", "slow": "crashed"}

        engine = open_engine(build(server.url))
        assert engine.recover("t").interrupt_value["tool"] == "pay"
        result = engine.resume("t", True)

    assert contents(results(result.values["messages"])) == ["Quick.", "Paid.", "Slow."]
    assert (log.children("t"), len(log.threads())) == (children, 4)
    sent = Counter(map(turn_of, server.requests))
    assert (len(sent), [turn for turn in sent if sent[turn] > 1]) == (7, [("slow", 1)])
    assert (result.usage.input_tokens, result.usage.output_tokens) == (70, 35)
    assert verify(log).ok
    assert replay(build(server.url), log, "t").ok
