"""`stream(children=True)` yields what subagents do, while they do it."""

import threading

from eventgraph import Completed, Interrupted, NodeProgress, NodeStarted, SubagentEvent
from eventgraph.agents import Delegation, TypedAgent, create_react_graph, tool
from eventgraph.models import ScriptedProvider, ToolCall
from tests.agents.scripts import GO
from tests.engines import chain


def task(agent):
    return ToolCall("task", {"subagent_type": agent, "description": "Go."})


def family(look):
    reader = TypedAgent(
        "reader", "Reads.", tools=[look], model=ScriptedProvider([ToolCall("look"), "Read."])
    )
    aide = TypedAgent(
        "aide", "Helps.", subagents=[reader], model=ScriptedProvider([task("reader"), "Helped."])
    )
    parent = ScriptedProvider([task("aide"), "Done."])
    return create_react_graph(parent, subagents=[aide], delegation=Delegation(max_depth=2))


def of_children(events, kind):
    return [e for e in events if isinstance(e, SubagentEvent) and isinstance(e.event, kind)]


def test_a_grandchilds_event_arrives_while_it_runs(open_engine):
    seen = threading.Event()

    def look(ctx):
        ctx.progress({"page": 1})
        return seen.wait(60)

    engine, events = open_engine(family(look)), []
    for event in engine.stream(GO, thread="t", children=True):
        events.append(event)
        match event:
            case SubagentEvent(path=("aide", "reader"), event=NodeProgress(value={"page": 1})):
                seen.set()
    reader, aide = of_children(events, Completed)
    assert (reader.path, aide.path) == (("aide", "reader"), ("aide",))
    assert reader.state["messages"][-2].content == "true"
    assert [child.thread for child in engine.log.children("t")] == [aide.thread]
    assert isinstance(events[-1], Completed)


def test_only_the_calls_that_ask_for_them_get_them(open_engine):
    engine = open_engine(family(tool(lambda: "Seen.", name="look", approval=True)))
    assert not of_children(engine.stream(GO, thread="t"), object)
    events = list(engine.stream_resume("t", True, children=True))
    assert [each.path for each in of_children(events, Completed)] == [("aide", "reader"), ("aide",)]


def test_a_childs_pause_is_an_event(open_engine):
    engine = open_engine(family(tool(lambda: "Seen.", name="look", approval=True)))
    paused = of_children(engine.stream(GO, children=True), Interrupted)
    assert [each.path for each in paused] == [("aide", "reader"), ("aide",)]


def test_an_agent_that_a_node_of_a_subgraph_runs(open_engine, log):
    bound = TypedAgent("aide", "Helps.").bind(ScriptedProvider(["Helped."]), log)
    inner = chain(ask=lambda _state, ctx: {"x": bound.run("Go.", context=ctx).report})
    started = of_children(open_engine(chain(inner=inner)).stream(children=True), NodeStarted)
    assert (started[0].path, started[0].event.node) == (("aide",), "model")
