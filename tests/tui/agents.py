"""Logs of agents that delegate, and of agents under a strict profile."""

from eventgraph import Engine, Log, Usage
from eventgraph.agents import TypedAgent, create_react_graph
from eventgraph.models import ScriptedProvider, ToolCall
from eventgraph.strict import Artifact, StrictRuntimeProfile
from tests.tui.shop import find_order, send_refund


def delegate(path):
    """The thread "desk" has two children: one has reported, and one waits for an approval."""

    def reply(request):
        match [(message.role, message.content) for message in request.messages][-1]:
            case "user", "Find A-17.":
                return ToolCall("find_order", {"order": "A-17"})
            case "user", "Refund A-17.":
                return ToolCall("send_refund", {"order": "A-17", "amount": 40})
            case "user", _:
                jobs = {"finder": "Find A-17.", "payer": "Refund A-17."}
                calls = [
                    ToolCall("task", {"subagent_type": agent, "description": job})
                    for agent, job in jobs.items()
                ]
                return {"content": "", "tool_calls": calls}
        return "It is done."

    subagents = [
        TypedAgent("finder", "Finds orders.", tools=[find_order]),
        TypedAgent("payer", "Pays refunds.", tools=[send_refund]),
    ]
    provider = ScriptedProvider([reply] * 20, usage=Usage(412, 37))
    graph = create_react_graph(provider, [], subagents=subagents, name="desk")
    with Engine(graph, path, durability="normal") as engine:
        engine.run({"messages": "My kettle arrived broken."}, thread="desk")
    return graph


def ask_strictly(path):
    """The thread "strict" presents one message, and its epoch sends others. Returns the epoch."""
    with Log(path) as log:
        profile = StrictRuntimeProfile(ScriptedProvider(["It is 3."]), log, max_input_tokens=8000)
        feed = profile.feed("alice", "chat")
        feed.append({"role": "user", "content": "What is 1 + 2?"})
        epoch = feed.epoch(artifacts=[Artifact("role", "You are a careful clerk.")])
        profile.activate("alice", epoch)
        with Engine(create_react_graph(profile.provider, []), log) as engine:
            profile.attach(engine)
            engine.run({"messages": "Smuggled text"}, thread="strict")
    return epoch
