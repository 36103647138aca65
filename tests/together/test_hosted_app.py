"""A LangGraph app under the tools that explain a thread, and that take one back."""

import operator
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

import eventgraph
from eventgraph import Engine, Log, NodeFailed, debug
from eventgraph.integrations.langgraph import Saver, host
from eventgraph.serve import AgentServer
from tests.integrations.langgraph_apps import Notes, chain, on
from tests.serve.serving import TOKEN, sdk, serving
from tests.together.lives import finish, killed_lives, pay, payments, with_kills


class Bill(TypedDict):
    terms: dict
    share: float


def billing(folder):
    def waive(state):
        pay(str(folder))
        return {"terms": {**state["terms"], "parts": 0}}

    def bill(state):
        amount = eventgraph.receive("amounts")
        eventgraph.memory.put(("terms",), "latest", state["terms"])
        return {"share": amount / state["terms"]["parts"]}

    def extend(state):
        return {"terms": {**state["terms"], "days": 60}}

    return host(chain(Bill, waive=waive, extend=extend, bill=bill).compile(), name="billing")


def life(location, thread, folder):
    with Engine(billing(folder), location, durability="normal") as engine, suppress(NodeFailed):
        finish(engine, thread, folder, {"terms": {"parts": 4}}, mail=[("amounts", 100)])


def assert_explained(log, thread, folder):
    [finding] = debug.why(log, thread)
    assert finding.summary == "bill raised ZeroDivisionError: division by zero"
    [cause] = debug.find_cause(billing(folder), log, thread).causes
    assert (cause.node, cause.where, cause.before, cause.after) == ("waive", "terms.parts", 4, 0)
    assert log.memory.get(("terms",), "latest")["parts"] == 0  # No experiment wrote to it.


@with_kills(6)
def test_why_proves_the_cause_in_a_thread_that_was_killed(location, moments, tmp_path):
    for thread in killed_lives(life, location, tmp_path, moments):
        with Log(location) as log:
            assert_explained(log, thread, tmp_path)
        assert payments(tmp_path, thread) == 1


def test_a_fork_has_the_same_cause_and_a_what_if_mends_it(location, tmp_path):
    life(location, "t", tmp_path)
    with Engine(billing(tmp_path), location, durability="normal") as engine:
        engine.fork("t", at=2, to="fork")
        life(location, "fork", tmp_path)
        assert_explained(engine.log, "fork", tmp_path)
        mended = debug.what_if(engine, "t", at=2, values={"terms": {"parts": 5}})
        assert mended.values["share"] == 20


def tracking(wrap=lambda function: function):
    """It calls a tool as often as the user's message has words, with the first of them."""

    def track(carrier: str) -> str:
        """Find a parcel."""
        return {"post": "In transit."}[carrier]

    def model(state):
        words, rounds = state["messages"][0].content.split(), len(state["messages"]) // 2
        call = {"name": "track", "args": {"carrier": words[0]}, "id": f"c{rounds}"}
        return {"messages": AIMessage("", tool_calls=[call] if rounds < len(words) else [])}

    builder = StateGraph(MessagesState).add_node(model).add_edge(START, "model")
    builder.add_node(ToolNode([wrap(track)], handle_tool_errors=True)).add_edge("tools", "model")
    return builder.add_conditional_edges(
        "model", lambda state: "tools" if state["messages"][-1].tool_calls else END
    )


@pytest.mark.parametrize("way", ["saved", "hosted", "with steps"])
def test_why_sees_a_tool_that_fails_or_loops_behind_a_reply(way):
    def findings(text):
        with Log(":memory:") as log:
            if way == "saved":
                tracking().compile(checkpointer=Saver(log)).invoke({"messages": text}, on("t"))
            else:
                app = tracking() if way == "hosted" else tracking(eventgraph.step(name="track"))
                with Engine(host(app.compile()), log) as engine:
                    engine.run({"messages": text}, thread="t")
            return [(f.kind, f.summary.removeprefix("tools > ")) for f in debug.why(log, "t")]

    assert findings("post") == []
    assert findings("dhl") == [("error", "track raised KeyError: 'dhl'")]
    assert [kind for kind, _ in findings("post " * 8)] == ["loop"]


@pytest.mark.parametrize("beside", [[], ["other"]], ids=["alone", "in parallel"])
def test_a_node_that_langgraph_runs_again_has_the_same_mail_and_ids(open_engine, beside):
    @eventgraph.step
    def charge(order: str) -> None:
        charged.append(order)

    def sell(state):
        charge(str(eventgraph.uuid()))
        eventgraph.sleep(0)
        got = [eventgraph.receive("orders", timeout=0), eventgraph.interrupt("Ours?")]
        return {"notes": [*got, interrupt("First?"), interrupt("Second?")]}

    charged, builder = [], chain(Notes, sell=sell)
    for name in beside:
        builder.add_node(name, lambda state: {"notes": []}).add_edge(START, name)
    engine = open_engine(graph := host(builder.compile()))
    engine.submit({"notes": []}, thread="t")
    for item in "tea", "milk":
        engine.log.send("t", item, "orders")
    result = engine.resume("t")
    for answer in "abc":
        result = engine.resume(result, answer)
    assert result.values["notes"] == ["tea", "a", "b", "c"]
    assert (len(charged), engine.state("t").unread) == (1, {"orders": 1})
    assert debug.replay(graph, engine.log, "t").ok


class Counted(Notes):
    turns: Annotated[int, operator.add]


def counting():
    """Its count is a private key, which no channel of the thread holds."""

    def count(state: Counted):
        return {"turns": 1, "notes": [state["turns"]]}

    builder = StateGraph(Counted, input_schema=Notes, output_schema=Notes).add_node(count)
    builder.add_node("rest", lambda state: None).add_edge("count", "rest")
    return host(builder.add_edge(START, "count").compile(), name="counting")


@pytest.mark.parametrize("later_turns", [1, 2])
def test_a_rewind_takes_back_the_private_keys(db, tmp_path, later_turns):
    (folder := tmp_path / "project").mkdir()
    with Engine(counting(), db, durability="normal") as engine:
        first = engine.run({"notes": []}, thread="t", workspace=folder)
        for _ in range(later_turns):
            engine.run({"notes": []}, thread="t")
        debug.rewind(engine.log, "t", first.checkpoint_id)
        assert engine.run({"notes": []}, thread="t").values["notes"] == [0, 1]
        assert engine.run({"notes": []}, thread="t").values["notes"] == [0, 1, 2]
        assert debug.replay(engine.graph, engine.log, "t").ok


def test_a_served_run_from_an_earlier_checkpoint_has_its_private_keys(db):
    with serving(AgentServer(counting(), log=db, token=TOKEN)) as url, sdk(url) as client:
        thread = client.threads.create()["thread_id"]
        client.runs.wait(thread, "counting", input={"notes": ["a"]})
        first = client.threads.get_state(thread)["checkpoint"]
        client.runs.wait(thread, "counting", input={"notes": ["b"]})
        edited = client.runs.wait(thread, "counting", input={"notes": ["c"]}, checkpoint=first)
        assert edited["notes"] == ["a", 0, "c", 1]
