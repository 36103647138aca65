"""Runs, their streams and their questions, through the real client."""

import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, UnprocessableEntityError

import eventgraph as eg
from eventgraph.debug import replay, verify
from eventgraph.serve import AgentServer, runs
from tests.serve import graphs
from tests.serve.serving import TOKEN, data, say, sdk, serving, texts
from tests.waiting import until

EVERY_MODE = ["values", "updates", "messages-tuple", "messages", "custom", "tools"]


def begin(client, thread, gate, item="a", **options):
    """A run that waits at its gate."""
    run = client.runs.create(thread, "tally", input={"items": [item], "gate": str(gate)}, **options)
    until(lambda: status(client, run) == "running")
    return run


def status(client, run):
    return client.runs.get(run["thread_id"], run["run_id"])["status"]


def test_a_chat_streams_its_tokens_under_the_id_of_the_finished_message(client, thread):
    created = []
    options = {"stream_mode": EVERY_MODE, "on_run_created": created.append}
    parts = list(client.runs.stream(thread, "agent", input=say("hi there", id="mine"), **options))
    assert (parts[0].event, parts[-1].event) == ("metadata", "end")
    assert created == [{"run_id": parts[0].data["run_id"], "thread_id": thread}]
    first, last = data(parts, "values")
    question, reply = last["messages"]
    assert first["messages"] == [question]
    assert (question["id"], question["type"], reply["type"]) == ("mine", "human", "ai")
    chunks = [chunk for chunk, _ in data(parts, "messages")]
    assert [chunk["content"] for chunk in chunks] == ["You", " said", " hi", " there"]
    assert {chunk["id"] for chunk in chunks} == {reply["id"]}
    assert data(parts, "messages/partial")[-1][0]["content"] == reply["content"]
    assert data(parts, "updates") == [{"model": {"messages": [reply]}}]
    assert data(parts, "custom") == []
    assert client.threads.get_state(thread)["values"] == last


def test_a_client_that_sends_the_whole_chat_again_doubles_nothing(client, thread):
    earlier = client.runs.wait(thread, "agent", input=say("one", id="1"))["messages"]
    again = {"messages": earlier + say("two")["messages"]}
    assert texts(client.runs.wait(thread, "agent", input=again))[1:3] == ["You said one", "two"]


def test_every_event_of_a_stream_is_a_place_to_go_on_from(client, thread):
    stream = client.runs.stream(thread, "agent", input=say("remember tea"), stream_mode=EVERY_MODE)
    parts = list(stream)
    assert [each["event"] for each in data(parts, "tools")] == ["on_tool_start", "on_tool_end"]
    for index, part in enumerate(parts[:-1]):
        rest = client.runs.join_stream(thread, parts[0].data["run_id"], last_event_id=part.id)
        assert [each[:2] for each in rest] == [each[:2] for each in parts[index + 1 :]]


def test_a_client_that_drops_while_the_run_goes_on_misses_nothing(client, thread, gate):
    input = {"items": ["a"], "gate": str(gate)}
    stream = client.runs.stream(thread, "tally", input=input, stream_mode="custom")
    seen = list(islice(stream, 3))
    stream.close()
    gate.touch()
    seen += client.runs.join_stream(thread, seen[0].data["run_id"], last_event_id=seen[-1].id)
    assert data(seen, "custom") == [{when: n} for when in ("before", "after") for n in range(3)]


def test_a_client_that_reads_nothing_holds_up_no_run(db):
    @eg.workflow
    def flood():
        for _ in range(400):
            eg.progress("x" * 50_000)

    with serving(AgentServer(flood, log=db, token=TOKEN)) as url, sdk(url) as client:
        body = b'{"assistant_id": "flood", "stream_mode": "custom", "if_not_exists": "create"}'
        head = f"POST /threads/t/runs/stream HTTP/1.1\r\nHost: localhost\r\nx-api-key: {TOKEN}"
        with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as stalled:
            stalled.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
            assert stalled.recv(12) == b"HTTP/1.1 200"
            until(lambda: client.runs.list("t")[0]["status"] == "success")


def test_tool_calls_are_reviewed_together_as_approval_uis_do(client, thread, log):
    parts = list(client.runs.stream(thread, "agent", input=say("refund 1 2 3")))
    [asked] = data(parts, "values")[-1]["__interrupt__"]
    assert [each["args"]["order"] for each in asked["value"]["action_requests"]] == [1, 2, 3]
    assert asked["value"]["review_configs"][0]["allowed_decisions"] == ["approve", "edit", "reject"]
    assert client.threads.get_state(thread)["interrupts"] == [asked]
    assert list(client.threads.get(thread)["interrupts"].values()) == [[asked]]
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"order": 9}}}
    decisions = [{"type": "approve"}, edit, {"type": "reject", "message": "Too old."}]
    with pytest.raises(UnprocessableEntityError, match="each of 3"):
        client.runs.create(thread, "agent", command={"resume": {"decisions": decisions[:1]}})
    values = client.runs.wait(thread, "agent", command={"resume": {"decisions": decisions}})
    one, two, three = texts(values)[2:5]
    assert (one, two[:10], three[-8:]) == ("Refunded 1", "Refunded 9", "Too old.")
    second, first = client.runs.list(thread)
    assert (first["status"], second["status"]) == ("interrupted", "success")
    assert list(client.runs.join_stream(thread, first["run_id"])) == parts
    assert client.runs.join(thread, first["run_id"])["__interrupt__"] == [asked]
    assert replay(graphs.agent, log, thread).ok
    assert verify(log).ok


def test_the_same_bare_resume_answers_each_question_in_turn(client, thread, log):
    client.runs.wait(thread, "twice", input={"what": "Go"})
    assert "__interrupt__" in client.runs.wait(thread, "twice", command={"resume": False})
    assert client.runs.wait(thread, "twice", command={"resume": False})["result"] == [False, False]
    assert len(log.history(thread)) == 4  # It shows as a workflow, though it began with no graph.
    with pytest.raises(ConflictError, match="no open question"):
        client.runs.create(thread, "twice", command={"resume": True})


@pytest.mark.parametrize("by", ["id", "checkpoint"])
def test_an_answer_that_is_sent_twice_does_not_reach_the_next_question(client, thread, by):
    [asked] = client.runs.wait(thread, "twice", input={"what": "Go"})["__interrupt__"]
    seen = client.threads.get_state(thread)["checkpoint"]
    answer = {"command": {"resume": {asked["id"]: True}}}
    if by == "checkpoint":
        answer = {"command": {"resume": True}, "checkpoint": seen}
    client.runs.wait(thread, "twice", **answer)
    with pytest.raises(ConflictError, match="not pending"):
        client.runs.create(thread, "twice", **answer)
    assert client.threads.get_state(thread)["interrupts"][0]["value"] == "Sure?"


def test_a_run_with_no_input_passes_a_breakpoint(client, thread):
    parts = list(client.runs.stream(thread, "careful", input={"items": ["a"]}))
    assert data(parts, "values")[-1]["__interrupt__"] == []
    assert client.threads.get_state(thread)["next"] == ["work"]
    client.threads.update_state(thread, {"items": ["b"]})
    assert client.runs.wait(thread, "careful")["items"] == ["a", "b", "B"]
    with pytest.raises(ConflictError, match="no paused run"):
        client.runs.create(thread, "careful")
    assert client.threads.get_state(thread, subgraphs=True)["next"] == []


def test_a_new_message_drops_a_question_and_a_bad_one_does_not(client, thread):
    client.runs.wait(thread, "agent", input=say("refund 1"))
    with pytest.raises(UnprocessableEntityError, match="mesages"):
        client.runs.create(thread, "agent", input={"mesages": []})
    with pytest.raises(ConflictError):
        client.runs.create(thread, "agent", input=say("no"), multitask_strategy="reject")
    assert client.threads.get(thread)["status"] == "interrupted"
    assert texts(client.runs.wait(thread, "agent", input=say("no")))[-1] == "You said no"


def test_a_failure_is_told_without_a_traceback_and_blocks_no_later_run(client, thread):
    parts = list(client.runs.stream(thread, "tally", input={"items": ["fail"]}))
    assert parts[-1][:2] == ("error", {"error": "ValueError", "message": "It broke."})
    assert client.threads.get(thread)["status"] == "error"
    assert client.threads.get_state(thread)["tasks"][0]["error"] == "ValueError: It broke."
    assert client.runs.wait(thread, "tally", input={"items": ["b"]})["items"][-1] == "B"
    assert [run["status"] for run in client.runs.list(thread)] == ["success", "error"]
    assert client.runs.join(thread, parts[0].data["run_id"]) == {"__error__": parts[-1].data}


def test_queued_runs_go_in_order_also_past_one_that_fails(client, thread, gate):
    begin(client, thread, gate)
    made = [client.runs.create(thread, "tally", input={"items": [n]}) for n in ("fail", "x", "c")]
    assert {run["status"] for run in made} == {"pending"}
    client.runs.cancel(thread, made[1]["run_id"])
    gate.touch()
    assert client.runs.join(thread, made[2]["run_id"])["items"] == ["a", "A", "fail", "c", "C"]
    assert [status(client, run) for run in made] == ["error", "interrupted", "success"]


@pytest.mark.parametrize(
    ("strategy", "items"), [("interrupt", ["a", "b", "B"]), ("rollback", ["b", "B"])]
)
def test_a_run_takes_the_place_of_a_busy_thread_s(client, thread, gate, strategy, items):
    first = begin(client, thread, gate)
    input = {"items": ["b"], "gate": ""}
    with pytest.raises(ConflictError, match="reject"):
        client.runs.create(thread, "tally", input=input, multitask_strategy="reject")
    values = client.runs.wait(thread, "tally", input=input, multitask_strategy=strategy)
    assert [item for item in values["items"] if item != "A"] == items
    assert status(client, first) == "interrupted"


def test_of_a_burst_of_rollbacks_only_one_is_left(client, thread, gate):
    def send(item):
        input = {"items": [item], "gate": str(gate)}
        return client.runs.create(thread, "tally", input=input, multitask_strategy="rollback")

    with ThreadPoolExecutor(4) as pool:
        last = max(run["run_id"] for run in pool.map(send, "abcd"))
    gate.touch()
    item, done = client.runs.join(thread, last)["items"]
    assert done == item.upper()


def test_a_cancelled_run_ends_its_stream_and_can_be_rolled_back(client, thread, gate):
    client.runs.wait(thread, "tally", input={"items": ["z"]})
    run = begin(client, thread, gate)
    client.runs.cancel(thread, run["run_id"], wait=True, action="rollback")
    assert list(client.runs.join_stream(thread, run["run_id"]))[-1].event == "end"
    shown = client.threads.get(thread)
    assert (shown["status"], shown["values"]["items"]) == ("idle", ["z", "Z"])


def test_a_client_that_leaves_cancels_its_run_if_it_said_so(client, thread, gate):
    input = {"items": ["a"], "gate": str(gate)}
    stream = client.runs.stream(thread, "tally", input=input, on_disconnect="cancel")
    run = next(stream).data
    stream.close()
    until(lambda: status(client, run) == "interrupted")


def test_a_queue_is_bounded(client, thread, gate, monkeypatch):
    monkeypatch.setattr(runs, "QUEUED_MAX", 1)
    begin(client, thread, gate)
    client.runs.create(thread, "tally", input={"items": ["b"]})
    with pytest.raises(httpx.HTTPStatusError, match="which is the most") as refusal:
        client.runs.create(thread, "tally", input={"items": ["c"]})
    assert refusal.value.response.status_code == 429


def test_a_webhook_wakes_a_run_once(client, thread, log):
    run = client.runs.create(thread, "order", input={"item": "tea"}, metadata={"by": "shop"})
    hook = {"params": {"topic": "payments"}, "headers": {"Idempotency-Key": "evt_1"}}
    until(lambda: log.state(thread).awaits)
    stream = client.runs.join_stream(thread, run["run_id"])
    assert [part.event for part in islice(stream, 2)] == ["metadata", "values"]
    sent = [client.http.post(f"/threads/{thread}/mail", json={"amount": n}, **hook) for n in (5, 6)]
    assert sent == [{"stored": True}, {"stored": False}]
    assert data(stream, "values")[-1]["result"] == "tea: 5"
    assert client.runs.get(thread, run["run_id"])["metadata"] == {"by": "shop"}


def test_a_run_needs_its_thread_unless_it_names_none_or_may_create_it(client, thread):
    input = {"items": ["a"]}
    assert client.runs.wait(None, "tally", input=input)["items"] == ["a", "A"]
    with pytest.raises(NotFoundError):
        client.runs.create("new", "tally", input=input)
    run = client.runs.create("new", "tally", input=input, if_not_exists="create")
    with pytest.raises(NotFoundError):
        client.runs.get(thread, run["run_id"])


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"webhook": "http://127.0.0.1/"}, "webhook"),
        ({"interrupt_before": ["work"]}, "interrupt_before"),
        ({"after_seconds": 5}, "after_seconds"),
        ({"stream_mode": "debug"}, "debug"),
        ({"context": {"workspace": "/"}}, "context"),
        ({"config": {"recursion_limit": 0}}, "config.recursion_limit"),
        ({"config": {"configurable": {"__pregel_send": 1}}}, "__pregel_send"),
        ({"config": {"configurable": {"workspace": "/"}}}, "configurable.workspace"),
        ({"command": {"goto": "work"}}, "command.goto"),
        ({"on_completion": "delete"}, "on_completion"),
        ({"params": {"workspace": "/"}}, "workspace"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(client, thread, options, name):
    with pytest.raises(UnprocessableEntityError, match=name):
        client.runs.create(thread, "tally", input={"items": ["a"]}, **options)
    assert client.runs.list(thread) == []


def test_a_subgraph_s_events_come_under_its_name_if_they_are_asked_for(db):
    outer = eg.Graph(graphs.Tally, name="outer")
    outer.add_node("inner", graphs.tally)
    outer.add_edge(eg.START, "inner")
    with serving(AgentServer(outer, log=db, token=TOKEN)) as url, sdk(url) as client:
        for nested, names in (False, ["updates"]), (True, ["updates|inner", "updates"]):
            options = {"stream_mode": "updates", "stream_subgraphs": nested}
            parts = list(client.runs.stream(None, "outer", input={"items": ["a"]}, **options))
            assert [part.event.partition(":")[0] for part in parts[1:-1]] == names


def test_a_hosted_app_streams_asks_and_keeps_its_ids(db):
    from langchain_core.language_models import GenericFakeChatModel
    from langgraph.config import get_stream_writer
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.types import interrupt

    from eventgraph.integrations.langgraph import host

    def talk(state):
        get_stream_writer()("thinking")
        return {"messages": GenericFakeChatModel(messages=iter(["So it is"])).invoke("?")}

    def check(state):
        return {"messages": ("ai", interrupt("Right?"))}

    builder = StateGraph(MessagesState).add_sequence([talk, check]).set_entry_point("talk")
    app = AgentServer(host(builder.compile(), name="app"), log=db, token=TOKEN)
    with serving(app) as url, sdk(url) as client:
        thread, input = client.threads.create()["thread_id"], say("Hi", id="mine")
        parts = list(client.runs.stream(thread, "app", input=input, stream_mode=EVERY_MODE))
        values = data(parts, "values")[-1]
        question, reply = values["messages"]
        assert (question["id"], reply["type"], data(parts, "custom")) == (
            "mine",
            "ai",
            ["thinking"],
        )
        chunks = [chunk for chunk, _ in data(parts, "messages")]
        assert [chunk["content"] for chunk in chunks if chunk["content"].strip()] == [
            "So",
            "it",
            "is",
        ]
        assert {chunk["id"] for chunk in chunks} == {reply["id"]}
        assert data(parts, "updates")[0] == {"talk": {"messages": [reply]}}
        assert values["__interrupt__"][0]["value"] == "Right?"
        assert texts(client.runs.wait(thread, "app", command={"resume": "Yes"}))[-1] == "Yes"
