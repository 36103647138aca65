"""Assistants, threads, crons and the store, through the real client."""

from datetime import UTC, datetime

import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, UnprocessableEntityError

from tests.serve.serving import say, texts
from tests.waiting import until


def test_each_graph_is_an_assistant(client):
    assert [each["name"] for each in client.assistants.search(graph_id="tally")] == ["tally"]
    assert client.assistants.count() == 6
    edges = client.assistants.get_graph("tally")["edges"]
    assert (edges[0]["source"], edges[0]["target"]) == ("__start__", "work")
    schema = client.assistants.get_schemas("tally")["input_schema"]
    assert schema["properties"]["items"] == {"type": "array", "items": {"type": "string"}}
    assert "messages" in client.assistants.get_schemas("agent")["state_schema"]["properties"]
    with pytest.raises(NotFoundError, match="Did you mean 'tally'"):
        client.assistants.get("taly")
    with pytest.raises(NotFoundError, match="`POST /assistants` is not supported"):
        client.assistants.create("tally")


def test_threads_are_found_by_metadata_status_and_values(client):
    def found(**query):
        return [each["thread_id"] for each in client.threads.search(metadata={"set": 1}, **query)]

    for name in "cab":
        made = client.threads.create(thread_id=name, metadata={"set": 1})
        assert (made["status"], made["values"], made["metadata"]) == ("idle", None, {"set": 1})
    with pytest.raises(ConflictError):
        client.threads.create(thread_id="a")
    assert client.threads.create(thread_id="a", if_exists="do_nothing")["metadata"] == {"set": 1}
    assert client.threads.get_history("a") == []
    client.runs.wait("a", "twice", input={"what": "Go"})
    assert found() == ["a", "b", "c"]
    assert found(sort_by="created_at", sort_order="asc", offset=1, limit=1) == ["a"]
    assert found(status="interrupted") == found(values={"what": "Go"}) == ["a"]
    assert found(ids=["b", "z"]) == ["b"]
    client.threads.update("c", metadata={"seen": True})
    assert found(sort_by="state_updated_at") == ["a", "b", "c"] != found()
    assert client.runs.list("a", select=["cancel_reason"]) == [{"cancel_reason": None}]
    assert client.threads.update("b", metadata={"set": 2})["metadata"] == {"set": 2}
    client.threads.delete("c")
    assert client.threads.count(metadata={"set": 1}) == 1
    with pytest.raises(NotFoundError):
        client.threads.get("c")


def test_history_is_a_chain_of_states_that_pages(client, thread):
    for item in "ab":
        client.runs.wait(thread, "tally", input={"items": [item]})
    history = client.threads.get_history(thread)
    assert ["".join(s["values"].get("items", ())) for s in history] == [
        "aAbB",
        "aAb",
        "aA",
        "a",
        "",
    ]
    assert history[0] == client.threads.get_state(thread)
    assert [s["parent_checkpoint"] for s in history[:-1]] == [s["checkpoint"] for s in history[1:]]
    place = history[1]["checkpoint"]
    assert history[1]["next"] == ["work"]
    assert client.threads.get_state(thread, place) == history[1]
    assert client.threads.get_state(thread, checkpoint_id=place["checkpoint_id"]) == history[1]
    assert client.threads.get_history(thread, before=place, limit=2) == history[2:4]
    assert client.threads.get_history(thread, metadata={"source": "loop"}) == history[0:3:2]


def test_a_message_is_edited_by_its_id_and_a_copy_goes_its_own_way(client, thread):
    _, reply = client.runs.wait(thread, "agent", input=say("one", id="1"))["messages"]
    copy = client.threads.copy(thread)["thread_id"]
    changes = [
        {"type": "human", "id": "1", "content": "uno"},
        {"type": "remove", "id": reply["id"]},
    ]
    made = client.threads.update_state(thread, {"messages": changes})
    state = client.threads.get_state(thread)
    assert (texts(state["values"]), state["checkpoint"]) == (["uno"], made["checkpoint"])
    assert texts(client.runs.wait(copy, "agent", input=say("two")))[:3:2] == ["one", "two"]
    with pytest.raises(UnprocessableEntityError, match="as_node"):
        client.threads.update_state(thread, {}, as_node="nobody")


def test_a_run_from_an_earlier_checkpoint_edits_or_regenerates(client, thread):
    for text in "one", "two":
        client.runs.wait(thread, "agent", input=say(text))
    _, _, answered, asked, blank = (s["checkpoint"] for s in client.threads.get_history(thread))
    edited = client.runs.wait(thread, "agent", input=say("three"), checkpoint=answered)
    assert texts(edited) == ["one", "You said one", "three", "You said three"]
    assert texts(client.runs.wait(thread, "agent", checkpoint=asked)) == ["one", "You said one"]
    assert texts(client.runs.wait(thread, "agent", input=say("x"), checkpoint=blank))[0] == "x"


def test_a_picture_comes_back_as_it_was_sent(client, thread):
    picture = {"type": "image", "mime_type": "image/png", "base64": "YWI="}
    content = [{"type": "text", "text": "Look"}, picture]
    assert texts(client.runs.wait(thread, "agent", input=say(content)))[0] == content


def test_a_cron_fires_is_changed_and_is_deleted(client, thread):
    end = datetime(2999, 1, 1, tzinfo=UTC)
    options = {"schedule": "0 0 1 1 *", "input": {"items": ["t"]}, "end_time": end}
    cron = client.crons.create_for_thread(thread, "tally", enabled=False, **options)
    assert (cron["enabled"], cron["end_time"][:4], cron["thread_id"]) == (False, "2999", thread)
    cron = client.crons.update(cron["cron_id"], schedule="* * * * * *", enabled=True, end_time=None)
    assert (cron["end_time"], cron["payload"]["input"]) == (None, {"items": ["t"]})
    until(lambda: "T" in client.threads.get_state(thread)["values"].get("items", ()))
    assert [c["cron_id"] for c in client.crons.search(thread_id=thread)] == [cron["cron_id"]]
    client.crons.delete(cron["cron_id"])
    assert client.crons.count() == 0
    with pytest.raises(UnprocessableEntityError, match="itmes"):
        client.crons.create("tally", schedule="0 0 * * *", input={"itmes": []})


def test_the_store_is_the_log_s_memory(client, log):
    store = client.store
    store.put_item(["users", "ada"], "drink", {"text": "green tea", "cups": 2})
    store.put_item(["users", "bob", "old"], "drink", {"text": "coffee", "cups": 5})
    assert store.get_item(["users", "ada"], "drink")["value"] == log.memory.get(
        ("users", "ada"), "drink"
    )
    [hit] = store.search_items(["users"], query="tea")["items"]
    assert hit["namespace"] == ["users", "ada"]
    [hit] = store.search_items(["users"], filter={"cups": {"$gt": 2}})["items"]
    assert hit["value"]["text"] == "coffee"
    assert store.list_namespaces(["*", "bob"], max_depth=2)["namespaces"] == [["users", "bob"]]
    assert store.list_namespaces(suffix=["ada"])["namespaces"] == [["users", "ada"]]
    store.delete_item(["users", "ada"], "drink")
    assert store.get_item(["users", "ada"], "drink") is None
    with pytest.raises(UnprocessableEntityError, match="ttl"):
        store.put_item(["users"], "k", {}, ttl=5)
