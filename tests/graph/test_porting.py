"""Each habit from LangGraph works, or gets an error that shows our spelling."""

import operator
from typing import Annotated, TypedDict

import langgraph.graph
import langgraph.types
import pytest
from langchain_core import messages as lc
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver

from eventgraph import (
    END,
    START,
    Channel,
    Command,
    Engine,
    EventgraphError,
    Graph,
    InvalidGraph,
    NodeFailed,
    Retry,
    Send,
    add,
    debug,
    load_graph,
)
from eventgraph.agents import ToolNode
from eventgraph.models import Message, Messages, ToolCall
from eventgraph.testing import crash_test
from tests.engines import chain, graph_of

CHAT = {"messages": Channel(Messages)}
CONFIG = {"configurable": {"thread_id": "t"}}


def run(graph, input=None):
    with Engine(graph, ":memory:") as engine:
        return engine.run(input)


def mark(state, ctx):
    return {"log": ctx.node}


def wired(edges, **options):
    """`edges` is like "S>a a>b", in which S is the start."""
    pairs = [edge.split(">") for edge in edges.split()]
    names = sorted({name for pair in pairs for name in pair} - {"S"})
    graph = graph_of(**{name: (mark, options.get(name, {})) for name in names})
    for source, target in pairs:
        graph.add_edge(START if source == "S" else source, target)
    return graph


def test_a_node_is_named_after_its_function_and_routes_are_a_path_map():
    graph = graph_of()
    graph.add_node(mark)
    graph.add_node(ToolNode([]))
    graph.add_conditional_edges(START, lambda state: 1, path_map={1: "mark", 2: "tools"})
    assert run(graph).values["log"] == ["mark"]


DEFER = {"defer": True}


@pytest.mark.parametrize(
    ("edges", "options", "order"),
    [
        ("S>a S>b b>c a>j c>j x>j", {"j": DEFER}, "abcj"),
        ("S>j S>a a>b", {"j": DEFER}, "abj"),
        ("S>a a>i a>j i>b b>j", {"i": DEFER, "j": DEFER}, "aibj"),
        ("S>a S>b a>j b>j a>c c>d", {"j": {**DEFER, "wait_for": ["a", "b"]}}, "abcdj"),
    ],
)
def test_a_deferred_node_runs_once_when_nothing_else_is_ready(edges, options, order):
    assert "".join(run(wired(edges, **options)).values["log"]) == order


def test_a_deferred_join_holds_across_a_pause_a_crash_a_loop_and_a_replay(any_engine):
    graph = wired("S>r a>j b>c c>j", j=DEFER, c={"interrupt_before": True})
    graph.add_conditional_edges("r", lambda state: ["a"] if "j" in state["log"] else ["a", "b"])
    graph.add_conditional_edges("j", lambda state: END if state["log"].count("j") > 1 else "r")
    engine = any_engine(graph)
    assert engine.run(thread="t").next_nodes == ["c"]
    assert "".join(engine.resume("t").values["log"]) == "rabcjraj"
    assert debug.replay(graph, engine.log, "t").ok


def test_a_deferred_join_holds_across_a_failure_an_update_and_a_fork(open_engine):
    graph, errors = wired("S>a S>b a>j", j=DEFER), [ValueError("Once.")]

    def flaky(state):
        if errors:
            raise errors.pop()
        return {"log": ["f"]}

    graph.add_node(flaky)
    graph.add_edge("b", "flaky")
    engine = open_engine(graph)
    with pytest.raises(NodeFailed):
        engine.run(thread="t")
    engine.fork("t", at=1, to="fork")
    engine.update_state("fork", {"log": ["u"]})
    assert "".join(engine.recover("t").values["log"]) == "abfj"
    assert "".join(engine.resume("fork").values["log"]) == "abufj"


def test_a_deferred_join_outlives_any_crash():
    assert not crash_test(wired("S>a S>b b>c a>j c>j", j=DEFER)).problems


def test_an_optional_channel_takes_its_first_write():
    class State(TypedDict):
        names: Annotated[list[str] | None, operator.add]
        best: Annotated[int | None, max]
        own: Annotated[int | None, lambda old, new: (old or 100) + new]

    write = {"names": ["a"], "best": 3, "own": 1}
    values = run(chain(State, a=lambda state: write), write).values
    assert values == {"names": ["a", "a"], "best": 3, "own": 102}


@pytest.mark.parametrize("entry", ["short", "long" * 100])
def test_a_subgraph_starts_from_its_parents_value(any_engine, entry):
    schema = {
        "stack": Channel(list, reducer=lambda old, new: [*old, new]),
        "total": Channel(int, reducer=add, initial=10),
        "seen": Channel(),
    }
    inner = chain(
        schema, look=lambda s, ctx: {"seen": [ctx.interrupt("?"), s["stack"], s["total"]]}
    )
    engine = any_engine(graph := chain(schema, inner=inner))
    asked = engine.run({"stack": entry, "total": 1}, thread="t")
    assert engine.resume(asked, 0).values == {
        "stack": [entry],
        "total": 11,
        "seen": [0, [entry], 11],
    }
    assert debug.replay(graph, engine.log, "t").ok


def test_a_topology_may_have_notes_and_inline_conditions():
    note = {"_why": "Because.", "x-at": [1, 2]}
    routes = {"good": "_accept", "bad": END}
    topology = {
        **note,
        "channels": {**note, "log": {"reducer": "append", **note}},
        "nodes": {**note, "judge": {"type": "mark", **note}, "_accept": {"type": "mark"}},
        "edges": [
            {"from": START, "to": "judge", **note},
            {"from": "judge", "type": "conditional", "condition": "ok", "routes": routes, **note},
        ],
        "retry_policy": {"max_retries": 1, **note},
    }
    code = {"node_types": {"mark": lambda *_: mark}, "conditions": {"ok": lambda state: "good"}}
    assert run(load_graph(topology, **code)).values["log"] == ["judge", "_accept"]
    with pytest.raises(InvalidGraph, match="unknown field `comment`"):
        load_graph({**topology, "comment": ""}, **code)


@pytest.mark.parametrize("form", [lambda m: m, lambda m: m.model_dump(), lc.message_to_dict])
def test_langchains_messages_are_input(form):
    call = {"name": "look", "args": {"n": 1}, "id": "c1"}
    image = {"type": "image", "url": "https://example.com/a.png"}
    said = [
        lc.SystemMessage("Be brief."),
        lc.HumanMessage([{"type": "text", "text": "What is it?"}, image]),
        lc.AIMessage([{"type": "tool_use", **call}], tool_calls=[call]),
        lc.ToolMessage("No.", tool_call_id="c1", status="error"),
    ]
    graph = chain(CHAT, a=lambda state: {"messages": form(lc.AIMessageChunk("Sorry."))})
    system, user, *rest = run(graph, {"messages": list(map(form, said))}).values["messages"]
    assert (system, user.content) == (Message("system", "Be brief."), "What is it?")
    assert user.media[0].url == image["url"]
    assert rest == [
        Message("assistant", tool_calls=[ToolCall("look", {"n": 1}, "c1")]),
        Message("tool", "No.", tool_call_id="c1", is_error=True),
        Message("assistant", "Sorry."),
    ]


def test_human_and_ai_are_roles():
    said = [("human", "a"), {"role": "ai", "content": "b"}, Message("human", "c")]
    messages = run(chain(CHAT, a=lambda state: None), {"messages": said}).values["messages"]
    assert [message.role for message in messages] == ["user", "assistant", "user"]


def with_store(state, *, store): ...
def with_config(state, config: RunnableConfig = None): ...


HABITS = [
    ("from eventgraph import StateGraph", "Use Graph"),
    ("from eventgraph.graph import START", "Import from eventgraph"),
    ("Graph({}, input_schema=dict)", "Leave it out"),
    ("graph.add_node(lambda state: None)", r"add_node\(name, f\)"),
    ("graph.add_node('b', mark, retry_policy=1)", r"retry=Retry"),
    ("graph.add_sequence([mark])", "add_edge"),
    ("Retry(max_attempts=2)", "`tries`"),
    ("Command(resume=1)", r"engine\.resume"),
    ("Command(goto='a', graph=Command.PARENT)", "Leave `graph` out"),
    ("Send('a', arg={})", r"Send\(node, input\)"),
    ("Engine(graph, checkpointer=InMemorySaver())", "The log is the checkpointer"),
    ("Engine(graph, InMemorySaver())", "The log is the checkpointer"),
    ("Engine(langgraph.graph.StateGraph(dict), ':memory:')", "Build a Graph"),
    ("engine.run({}, CONFIG)", "Name the thread with `thread`"),
    ("engine.stream({}, CONFIG)", "Name the thread with `thread`"),
    ("engine.run(config=CONFIG)", "Name the thread with `thread`"),
    ("engine.state(CONFIG)", "Name the thread with `thread`"),
    ("engine.update_state(CONFIG, {})", "Name the thread with `thread`"),
    ("engine.update_state('t', {}, as_node='a')", "Leave it out"),
    ("engine.run(langgraph.types.Command(resume=1))", r"engine\.resume"),
    ("engine.run(interrupt_before=['a'])", "interrupt_before=True"),
    ("engine.run().get('x')", "`values`"),
    ("engine.state(engine.run().thread).next", "`next_nodes`"),
    ("list(engine.stream())[0].items()", "An event is no dict"),
    ("run(chain(a=lambda state: state.x))", r"state\['x'\]"),
    ("run(chain(a=lambda state, config: config.get('configurable')))", r"ctx\.thread"),
    ("run(chain(a=lambda state, runtime: runtime.store))", r"ctx\.memory"),
    ("run(chain(a=lambda state, writer: None))", r"ctx\.progress"),
    ("run(chain(a=with_store))", r"ctx\.memory"),
    ("run(chain(a=with_config))", r"ctx\.thread"),
    ("run(chain(a=lambda state: langgraph.types.Command(goto='a')))", "Import it from eventgraph"),
    ("run(chain(a=lambda state: [langgraph.types.Send('a', {})]))", "Import it from eventgraph"),
    ("run(chain(a=lambda state: langgraph.types.interrupt(1)))", r"ctx\.interrupt"),
    ("run(chain(a=lambda state: {'x': langgraph.types.Overwrite(1)}))", "Use Replace"),
    ("run(chain(langgraph.graph.MessagesState, a=mark))", "messages: Messages"),
    ("run(chain(CHAT, a=lambda state: {'messages': lc.RemoveMessage('1')}))", "Replace"),
    ("Message('ai').pretty_print()", r"message\.content"),
    ("ToolCall('f')['args']", "`arguments`"),
]
NAMES = Command, InMemorySaver, Retry, Send, Graph, langgraph
"""The habits use these."""


@pytest.mark.parametrize(("habit", "way_on"), HABITS)
def test_a_habit_is_shown_our_spelling(habit, way_on, open_engine):
    names = {"graph": chain(a=mark), "engine": open_engine(chain(a=mark))}
    with pytest.raises((EventgraphError, TypeError, AttributeError, ImportError), match=way_on):
        exec(habit, globals() | names)
