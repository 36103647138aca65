"""What a client may set for a run or an update, and whose memory a run then has."""

from itertools import repeat
from pathlib import Path

import pytest
from langgraph_sdk.errors import ConflictError, UnprocessableEntityError

import eventgraph as eg
from eventgraph.agents import TypedAgent, create_react_graph, memory_tools
from eventgraph.debug import replay, verify
from eventgraph.models import ScriptedProvider, ToolCall
from eventgraph.serve import AgentServer
from tests.serve import graphs
from tests.serve.serving import TOKEN, command, data, say, sdk, serving, texts
from tests.waiting import until


def _tell(state, ctx):
    until(lambda: not state["gate"] or Path(state["gate"]).exists())
    if state["items"][-1] == "ask":
        ctx.interrupt("Go on?")
    return {"items": [(ctx.context or {}).get("model", "none")]}


telling = eg.Graph(graphs.Tally, name="telling")
telling.add_node("tell", _tell)
telling.add_edge(eg.START, "tell")

chain = eg.Graph(graphs.Tally, name="chain")
for before, name in zip([eg.START, "a", "b"], "abc", strict=True):
    chain.add_node(name, lambda state, *, n=name: {"items": [n]}, interrupt_before=name == "b")
    chain.add_edge(before, name)


@pytest.fixture(scope="module")
def base(log):
    with serving(AgentServer(telling, chain, log=log, token=TOKEN)) as url:
        yield url


def test_each_run_has_the_context_of_its_own_request(client, thread, gate):
    settings = [{"context": {"model": "x"}}, {"config": {"configurable": {"model": "y"}}}, {}]
    input = {"items": ["-"], "gate": str(gate)}
    made = [client.runs.create(thread, "telling", input=input, **each) for each in settings]
    gate.touch()
    assert client.runs.join(thread, made[-1]["run_id"])["items"][1::2] == ["x", "y", "none"]


@pytest.mark.parametrize(("context", "model"), [(None, "x"), ({"model": "y"}, "y")])
def test_an_answer_keeps_the_context_unless_it_brings_one(client, thread, context, model):
    client.runs.wait(thread, "telling", input={"items": ["ask"]}, context={"model": "x"})
    values = client.runs.wait(thread, "telling", command={"resume": True}, context=context)
    assert values["items"] == ["ask", model]


@pytest.mark.parametrize(
    "settings",
    [
        {"context": {"openai_api_key": "SECRET"}},
        {"context": {"servers": [{"headers": {"Authorization": "SECRET"}}]}},
        {"config": {"configurable": {"apiKeys": {"openai": "SECRET"}}}},
        {"config": {"configurable": {"x-githubToken": "SECRET"}}},
    ],
)
def test_a_credential_is_refused_and_not_stored(client, thread, settings):
    with pytest.raises(UnprocessableEntityError, match="credential") as refusal:
        client.runs.create(thread, "telling", input={"items": ["-"]}, **settings)
    assert "SECRET" not in str(refusal.value)
    assert client.runs.list(thread) == []
    harmless = {"max_tokens": "9", "session_id": "s", "pageToken": "p", "api_key": "", "key": "k"}
    client.runs.wait(thread, "telling", input={"items": ["-"]}, context=harmless)


def test_a_user_is_told_only_the_class_of_a_node_s_error(db):
    app = AgentServer(graphs.tally, log=db, user_of=lambda request: "ada")
    with serving(app) as url, sdk(url) as client:
        thread = client.threads.create()["thread_id"]
        parts = list(client.runs.stream(thread, "tally", input={"items": ["fail"]}))
        joined = client.runs.join(thread, parts[0].data["run_id"])
        for told in parts, joined, client.threads.get_history(thread):
            assert ("ValueError" in str(told), "It broke" in str(told)) == (True, False)


def test_no_client_adds_to_the_server_s_own_context(db):
    app = AgentServer(telling, log=db, token=TOKEN, context_for=lambda _: {"model": "ours"})
    with serving(app) as url, sdk(url) as client:
        with pytest.raises(UnprocessableEntityError, match=r"context\.admin"):
            client.runs.create(None, "telling", input={"items": ["-"]}, context={"admin": True})
        assert client.runs.wait(None, "telling", input={"items": ["-"]})["items"][-1] == "ours"


def test_a_hosted_app_reads_a_client_s_settings_from_its_config(db):
    from langgraph.graph import MessagesState, StateGraph

    from eventgraph.integrations.langgraph import host

    def talk(state, config):
        return {"messages": ("ai", config["configurable"]["model"])}

    app = host(StateGraph(MessagesState).add_node(talk).set_entry_point("talk").compile(), name="a")
    with serving(AgentServer(app, log=db, token=TOKEN)) as url, sdk(url) as client:
        config = {"configurable": {"model": "x"}, "recursion_limit": 25}
        assert texts(client.runs.wait(None, "a", input=say("Hi"), config=config)) == ["Hi", "x"]


def test_a_recursion_limit_holds_for_its_run(client, thread):
    client.runs.wait(thread, "chain", input={"items": []})
    parts = list(client.runs.stream(thread, "chain", config={"recursion_limit": 1, "tags": ["t"]}))
    assert data(parts, "error")[0]["error"] == "GraphRecursionError"
    assert client.runs.wait(thread, "chain")["items"] == ["a", "b", "c"]


@pytest.mark.parametrize(("node", "rest"), [("a", ["b", "c"]), ("b", ["c"]), ("c", [])])
def test_an_update_as_a_node_goes_on_after_that_node(client, thread, log, node, rest):
    client.runs.wait(thread, "chain", input={"items": []})
    client.threads.update_state(thread, {"items": ["mine"]}, as_node=node)
    assert client.threads.get_state(thread)["next"] == rest[:1]
    assert client.runs.wait(thread, "chain")["items"] == ["a", "mine", *rest]
    assert replay(chain, log, thread).ok
    assert verify(log).ok
    client.threads.update_state(thread, {"items": ["last"]}, as_node="c")
    for wrong in "a", "nobody":
        with pytest.raises(UnprocessableEntityError, match="as_node"):
            client.threads.update_state(thread, {"items": ["lost"]}, as_node=wrong)
    assert client.threads.get_state(thread)["values"]["items"][-1] == "last"


def test_an_update_as_the_end_resolves_a_question(client, thread):
    client.runs.wait(thread, "telling", input={"items": ["ask"]})
    with pytest.raises(UnprocessableEntityError, match="has begun"):
        client.threads.update_state(thread, {}, as_node="tell")
    client.threads.update_state(thread, None, as_node="__end__")
    shown = client.threads.get(thread)
    assert (shown["status"], shown["interrupts"]) == ("idle", {})


def test_a_run_with_no_thread_adds_none_to_the_list_unless_it_is_kept(client):
    before = client.threads.count()
    client.runs.wait(None, "telling", input={"items": ["-"]})
    assert client.threads.count() == before
    client.runs.wait(None, "telling", input={"items": ["-"]}, on_completion="keep")
    client.threads.copy(client.runs.create(None, "telling", input={"items": ["-"]})["thread_id"])
    assert client.threads.count() == before + 2


def test_a_list_in_a_url_may_be_json(client, thread):
    run = client.runs.create(thread, "telling", input={"items": ["-"]})["run_id"]
    path, params = f"/threads/{thread}/runs/{run}/stream", {"stream_mode": '["updates","custom"]'}
    assert len(data(client.http.stream(path, "GET", params=params), "updates")) == 1


def test_a_subagent_also_in_a_copy_has_only_its_user_s_memory(db):
    def delegate(request):
        last = request.messages[-1]
        if last.role == "tool":
            return last.content
        return ToolCall("task", {"subagent_type": "clerk", "description": last.content})

    model = ScriptedProvider(repeat(graphs.answer))
    clerk = TypedAgent("clerk", "Keeps notes.", tools=memory_tools(("facts",)), model=model)
    boss = create_react_graph(ScriptedProvider(repeat(delegate)), subagents=[clerk], name="boss")
    app = AgentServer(boss, log=db, user_of=lambda request: request.headers["x-api-key"])
    with serving(app) as url, sdk(url, "ada") as ada, sdk(url, "bob") as bob:
        for client, drink in (ada, "tea"), (bob, "milk"):
            client.runs.wait("t", "boss", input=say(f"remember {drink}"), if_not_exists="create")
        copy = bob.threads.copy("t")["thread_id"]
        recalled = texts(bob.runs.wait(copy, "boss", input=say("recall")))[-1]
        assert ("milk" in recalled, "tea" in recalled) == (True, False)
        assert {each["thread_id"] for each in bob.threads.search()} == {"t", copy}
        assert [each["value"] for each in ada.store.search_items([])["items"]] == ["tea"]


def test_an_answer_that_was_accepted_outlives_a_kill_and_is_taken_once(db):
    with command(db, "twice") as (process, url), sdk(url) as client:
        asked = client.runs.wait("t", "twice", input={"what": "Go"}, if_not_exists="create")
        answer = {"resume": {asked["__interrupt__"][0]["id"]: True}}
        run = client.runs.create("t", "twice", command=answer)["run_id"]
        process.kill()
    with serving(AgentServer(graphs.twice, log=db, token=TOKEN)) as url, sdk(url) as client:
        assert client.runs.join("t", run)["__interrupt__"][0]["value"] == "Sure?"
        with pytest.raises(ConflictError):
            client.runs.create("t", "twice", command=answer)
        assert client.runs.wait("t", "twice", command={"resume": False})["result"] == [True, False]
