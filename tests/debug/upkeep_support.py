"""Logs to look after, and ways to harm and inspect them."""

from eventgraph import END, Channel, Engine, Log, Usage, append
from eventgraph.agents import create_react_graph
from eventgraph.models import ScriptedProvider, ToolCall
from tests.engines import chain


def counter(steps, note="note"):
    def count(state):
        return {"x": state["x"] + 1, "log": [f"{note} {state['x']}"]}

    graph = chain({"x": Channel(int, initial=0), "log": Channel(reducer=append)}, count=count)
    graph.add_conditional_edges("count", lambda state: "count" if state["x"] < steps else END)
    return graph


def asking():
    return chain(ask=lambda state, ctx: {"log": [ctx.interrupt({"about": state["x"]})]})


def run(graph, log, thread, input=None, **options):
    with Engine(graph, log, durability="normal") as engine:
        return engine.run(input, thread=thread, **options)


def everything(log):
    """Each thread's events and state."""
    return {t.thread: (log.events(t.thread), log.state(t.thread)) for t in log.threads()}


def agent_log(db):
    """A log with the thread "agent", which has called a tool."""

    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    script = [ToolCall("add", {"a": 1, "b": 2}), "It is three."]
    agent = create_react_graph(ScriptedProvider(script, usage=Usage(10, 5)), [add])
    log = Log(db, durability="normal")
    run(agent, log, "agent", {"messages": "A private question"})
    return log
