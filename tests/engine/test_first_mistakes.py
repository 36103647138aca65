"""What a newcomer, often from LangGraph, tries first. Each error names the way on."""

import operator
from typing import Annotated, TypedDict

import pytest

from eventgraph import (
    START,
    AsyncEngine,
    Channel,
    Command,
    Engine,
    Graph,
    InvalidArgument,
    InvalidGraph,
    InvalidResume,
    InvalidValue,
    NodeFailed,
    Replace,
    Send,
    UnknownChannel,
    append,
)
from eventgraph.agents import create_react_graph, tool
from eventgraph.core.porting import ENGINE_HINTS, GRAPH_HINTS
from eventgraph.models import (
    Message,
    Messages,
    Request,
    ScriptedProvider,
    ToolCall,
    call_model,
)
from tests.engines import chain

HI, YES = Message("user", "hi"), Message("assistant", "yes")


class Chat(TypedDict):
    messages: Messages
    turns: int


def nothing(state):
    return None


def run(node, input=None, schema=Chat):
    graph = chain(schema, node=node)
    graph.add_node("helper", nothing)
    with Engine(graph, ":memory:") as engine:
        return engine.run(input)


@pytest.mark.parametrize("name", GRAPH_HINTS)
def test_a_graph_points_to_what_it_has_instead(name):
    with pytest.raises(
        AttributeError, match=rf"no attribute '{name}'\. .*(add_\w+|Engine|to_mermaid)\("
    ):
        getattr(chain(a=nothing), name)


@pytest.mark.parametrize("kind", [Engine, AsyncEngine])
def test_an_engine_points_to_what_it_has_instead(kind):
    with Engine(chain(a=nothing), ":memory:") as owner:
        engine = kind(owner.graph, owner.log)
        for name in ENGINE_HINTS:
            with pytest.raises(AttributeError, match=rf"no attribute '{name}'\. Use "):
                getattr(engine, name)
        with pytest.raises(AttributeError, match=r"no attribute 'rnu'$") as caught:
            engine.rnu()
        assert (caught.value.name, caught.value.obj) == ("rnu", engine)  # For "Did you mean".


@pytest.mark.parametrize(
    ("option", "way_on"),
    [
        ("config", "`thread`.*`context`"),
        ("thread_id", "`thread`"),
        ("recursion_limit", "`max_steps`"),
        ("stream_mode", "by its class"),
        ("max_step", "mean 'max_steps'"),
    ],
)
def test_an_unknown_option_names_ours(option, way_on, open_engine):
    with pytest.raises(TypeError, match=way_on):
        open_engine(chain(a=nothing)).run(**{option: 1})


def test_a_result_and_a_context_are_not_dicts():
    with pytest.raises(TypeError, match="its `values`"):
        run(nothing)["messages"]
    with pytest.raises(TypeError, match="its `interrupts`"):
        operator.contains(run(nothing), "__interrupt__")
    with pytest.raises(NodeFailed, match="is a Context, not a dict"):
        run(lambda state, config: config["configurable"])


@pytest.mark.parametrize(
    "node",
    [
        lambda state: state,
        lambda state: {**state, "turns": 1},
        lambda state: {"messages": [*state["messages"], YES]},
        lambda state: Command(update=state),
        lambda state: Command(update=[("messages", state["messages"])]),
        lambda state: Command(sends=[Send("helper", state)]),
    ],
)
@pytest.mark.parametrize("messages", [[HI], [HI, YES]])
def test_a_conversation_is_not_appended_to_itself(node, messages):
    with pytest.raises(InvalidValue, match=r"'node' wrote all .* 'messages' back .* Replace"):
        run(node, {"messages": messages})


def test_plain_data_is_appended_whatever_it_repeats():
    schema = {"rows": Channel(list[dict], reducer=append)}
    assert run(lambda state: state, {"rows": [{"a": 1}]}, schema).values["rows"] == [{"a": 1}] * 2


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda held: Replace([*held, YES]), [HI, YES]),
        (lambda held: [held[-1]], [HI, HI]),
        (lambda held: [Message("user", "hi"), YES], [HI, HI, YES]),
    ],
)
def test_a_message_may_still_be_repeated(write, expected):
    result = run(lambda state: {"messages": write(state["messages"])}, {"messages": HI})
    assert result.values["messages"] == expected


def test_the_reducers_of_the_operator_module_work():
    class Sums(TypedDict):
        names: Annotated[list[str], operator.add]
        count: Annotated[int, operator.add]

    both = {"names": ["a"], "count": 1}
    assert run(lambda state: both, both, Sums).values == {"names": ["a", "a"], "count": 2}


def test_an_error_about_none_names_the_unwritten_channels():
    with pytest.raises(NodeFailed, match=r"'NoneType' and 'int'\. .* Not yet written: 'turns'\.\n"):
        run(lambda state: {"turns": state.get("turns", 0) + 1})
    with pytest.raises(NodeFailed) as caught:
        run(lambda state: None + 1, {"turns": 1})
    assert "written" not in str(caught.value)


def test_the_keys_of_a_send_must_be_declared():
    with pytest.raises(UnknownChannel, match=r"'topic', which node 'node' sends to .* declare it"):
        run(lambda state: Command(sends=[Send("helper", {"topic": "cats"})]))


def test_a_condition_that_wants_more_than_the_state_is_refused_at_once():
    graph = chain(a=nothing)
    graph.add_conditional_edges("a", lambda state, config: "a")
    with pytest.raises(InvalidGraph, match=r"called as route\(state\)"):
        Engine(graph, ":memory:")


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (("usr", "hi"), "'usr' is not a role.*'user'"),
        ({"type": "note", "content": "hi"}, "a dict with 'role' and 'content'"),
    ],
)
def test_a_callers_bad_message_is_explained(message, cause):
    with pytest.raises(InvalidValue, match=rf"at \[0\]: .*{cause}"):
        run(nothing, {"messages": [message]})


def test_a_reply_is_not_a_message():
    def answer(state, ctx):
        return {"messages": call_model(ctx, ScriptedProvider(["yes"]), "hi")}

    with pytest.raises(InvalidValue, match="Give its `message`"):
        run(answer)


@tool(approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return "done"


def test_a_provider_takes_a_request_with_specs():
    with pytest.raises(InvalidArgument, match="takes a Request, not a str"):
        ScriptedProvider(["yes"]).complete("hi")
    with pytest.raises(InvalidArgument, match=r"tool\(function\)\.spec"):
        Request([HI], [refund])


def test_a_refused_answer_spells_out_the_classes_that_would_do(open_engine):
    model = ScriptedProvider([ToolCall("refund", {"order": 1})])
    engine = open_engine(create_react_graph(model, [refund]))
    engine.run({"messages": "hi"}, thread="t")
    with pytest.raises(InvalidResume, match=r'Rejection is \{"reject": str\}\. Edit is \{"argu'):
        engine.resume("t", "yes")


def test_a_failure_says_which_send_it_was(open_engine):
    graph = Graph({"n": Channel(int)})
    graph.add_node("fan", lambda _: Command(sends=[Send("divide", {"n": n}) for n in (2, 1, 0)]))
    graph.add_node("divide", lambda state: {"n": 2 // state["n"]})
    graph.add_edge(START, "fan")
    with pytest.raises(NodeFailed) as caught:
        open_engine(graph).run()
    assert "in the Send divide[2]" in caught.value.__notes__[0]
