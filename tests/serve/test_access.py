"""Who gets in, what each user sees, and the bounds on a request."""

from contextlib import suppress

import httpx
import pytest
import uvicorn
from fastapi import FastAPI
from langgraph_sdk.client import SyncLangGraphClient

import eventgraph as eg
from eventgraph.serve import AgentServer, app, guard
from tests.serve import graphs
from tests.serve.serving import TOKEN, connect, listening, say, sdk, texts

SECRET = "ada-secret"
USERS = {"key-a": "ada", "key-b": "bob", "key-c": "cy"}
ITEM = {"input": {"items": ["a"]}}
YEARLY = {"schedule": "0 0 1 1 *", **ITEM}

CALLS = [
    lambda c, t, r, p, k: c.http.get("/info"),
    lambda c, t, r, p, k: c.assistants.search(),
    lambda c, t, r, p, k: c.assistants.count(),
    lambda c, t, r, p, k: c.assistants.get("tally"),
    lambda c, t, r, p, k: c.assistants.get_graph("tally"),
    lambda c, t, r, p, k: c.assistants.get_schemas("tally"),
    lambda c, t, r, p, k: c.threads.search(ids=[t]),
    lambda c, t, r, p, k: c.threads.count(metadata={"title": SECRET}),
    lambda c, t, r, p, k: c.crons.search(),
    lambda c, t, r, p, k: c.crons.count(),
    lambda c, t, r, p, k: c.store.get_item(["notes"], "k"),
    lambda c, t, r, p, k: c.store.search_items([]),
    lambda c, t, r, p, k: c.store.list_namespaces(),
    lambda c, t, r, p, k: c.threads.get(t),
    lambda c, t, r, p, k: c.threads.update(t, metadata={"title": "new"}),
    lambda c, t, r, p, k: c.threads.copy(t),
    lambda c, t, r, p, k: c.threads.get_state(t),
    lambda c, t, r, p, k: c.threads.get_state(t, {"checkpoint_id": p}),
    lambda c, t, r, p, k: c.threads.get_state(t, checkpoint_id=p),
    lambda c, t, r, p, k: c.threads.get_history(t),
    lambda c, t, r, p, k: c.threads.update_state(t, {"items": ["x"]}),
    lambda c, t, r, p, k: c.http.post(f"/threads/{t}/mail", json={"n": 1}),
    lambda c, t, r, p, k: c.runs.list(t),
    lambda c, t, r, p, k: c.runs.get(t, r),
    lambda c, t, r, p, k: c.runs.join(t, r),
    lambda c, t, r, p, k: list(c.runs.join_stream(t, r)),
    lambda c, t, r, p, k: c.runs.cancel(t, r),
    lambda c, t, r, p, k: c.runs.create(t, "tally", **ITEM),
    lambda c, t, r, p, k: c.runs.wait(t, "tally", **ITEM),
    lambda c, t, r, p, k: list(c.runs.stream(t, "tally", **ITEM)),
    lambda c, t, r, p, k: c.crons.create_for_thread(t, "tally", **YEARLY),
    lambda c, t, r, p, k: c.crons.update(k, enabled=False),
    lambda c, t, r, p, k: c.crons.delete(k),
    lambda c, t, r, p, k: c.threads.delete(t),
    lambda c, t, r, p, k: c.threads.create(thread_id=t),
    lambda c, t, r, p, k: c.runs.create(None, "tally", **ITEM),
    lambda c, t, r, p, k: c.runs.wait(None, "tally", **ITEM),
    lambda c, t, r, p, k: list(c.runs.stream(None, "tally", **ITEM)),
    lambda c, t, r, p, k: c.crons.create("tally", **YEARLY),
    lambda c, t, r, p, k: c.store.put_item(["notes"], "k", {"text": "new"}),
    lambda c, t, r, p, k: c.store.delete_item(["notes"], "k"),
]
"""A call for each route, given a client and the ids of a thread, run, checkpoint and cron."""
READS = 13
"""So many calls come first that name no thread or cron."""


@pytest.fixture(scope="module")
def mounted(tmp_path_factory):
    """A server inside a FastAPI app, its log, and its URL."""
    with eg.Log(tmp_path_factory.mktemp("users") / "runs.db", durability="normal") as log:
        server = AgentServer(
            *graphs.ALL, log=log, user_of=lambda r: USERS.get(r.headers.get("x-api-key"))
        )
        site = FastAPI(lifespan=server.lifespan)
        site.mount("/agent", server)
        with listening(uvicorn.Server(uvicorn.Config(site, log_config=None, ws="none"))) as url:
            yield server, log, f"{url}/agent"


def sweep(url, key, ids):
    """The response to each call."""
    responses = []
    with connect(url, key) as http:
        http.event_hooks["response"] = [lambda r: (r.is_success or r.read(), responses.append(r))]
        client, results = SyncLangGraphClient(http), []
        for call in CALLS:
            with suppress(httpx.HTTPStatusError):
                results.append(call(client, *ids))
    assert len(responses) == len(CALLS)
    return responses, results


def test_no_route_tells_or_changes_anything_of_another_user(mounted):
    server, log, url = mounted
    with sdk(url, "key-a") as ada:
        thread = ada.threads.create(metadata={"title": SECRET})["thread_id"]
        run = ada.runs.create(thread, "tally", input={"items": [SECRET]})["run_id"]
        ada.runs.join(thread, run)
        place = ada.threads.get_state(thread)["checkpoint"]["checkpoint_id"]
        cron = ada.crons.create("tally", metadata={"title": SECRET}, **YEARLY)["cron_id"]
        ada.store.put_item(["notes"], "k", {"text": SECRET})
        ada.store.put_item([SECRET], "k", {})
    ids, [name] = (
        (thread, run, place, cron),
        (i.thread for i in log.threads(metadata={"title": SECRET})),
    )

    def what_ada_has():
        schedules = [s for s in log.schedules() if s.name.endswith(cron)]
        return log.events(name), schedules, log.memory.search(["~ada"])

    before = what_ada_has()
    for key in None, "wrong":
        assert {response.status_code for response in sweep(url, key, ids)[0]} == {401}
    stored_ids = name, run, place, before[1][0].name
    for key, tried in ("key-b", ids), ("key-c", stored_ids):
        responses, results = sweep(url, key, tried)
        assert results[6:READS] == [[], 0, [], 0, None, {"items": []}, {"namespaces": []}]
        assert {response.status_code for response in responses[READS:-7]} == {404}
        assert all(response.is_success for response in responses[-7:])
        assert SECRET not in str(results) + "".join(r.text for r in responses if r.is_error)
    assert what_ada_has() == before

    responses, results = sweep(url, "key-a", ids)
    assert [r.request.url.path for r in responses if r.is_error] == []
    assert name not in str(results)
    asked = [(r.request.method, r.request.url.path.removeprefix("/agent")) for r in responses]
    for route in server.routes:
        assert any(m in route.methods and route.path_regex.match(p) for m, p in asked), route


def test_no_route_answers_without_the_token(base):
    for key in None, "", "wrong", TOKEN[:-1]:
        assert {r.status_code for r in sweep(base, key, "trpk")[0]} == {401}
    with connect(base, None) as http:
        assert http.get("/no-such-route").status_code == 401
        assert http.get("/info", headers={"authorization": f"Bearer {TOKEN}"}).is_success


def test_an_agent_remembers_for_each_user_apart(mounted):
    with sdk(mounted[2], "key-a") as ada, sdk(mounted[2], "key-b") as bob:
        ada.runs.wait(None, "agent", input=say("remember green tea"))
        assert "green tea" in texts(ada.runs.wait(None, "agent", input=say("recall")))[-1]
        assert "green tea" not in texts(bob.runs.wait(None, "agent", input=say("recall")))[-1]
        assert [item["value"] for item in ada.store.search_items(["facts"])["items"]] == [
            "green tea"
        ]
        with pytest.raises(httpx.HTTPStatusError, match="the server's own"):
            bob.threads.create(metadata={"eventgraph.user": "ada"})


def test_other_hosts_and_origins_are_refused(base):
    preflight = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    with connect(base) as http:
        assert http.get("/info", headers={"host": "other.example"}).status_code == 400
        for origin in "https://other.example", "null":
            refused = http.get("/info", headers={"origin": origin})
            assert (refused.status_code, "access-control-allow-origin" in refused.headers) == (
                403,
                False,
            )
        allowed = http.options("/threads", headers={"origin": "https://ui.example", **preflight})
        assert allowed.headers["access-control-allow-origin"] == "https://ui.example"
        assert http.get("/info", headers={"origin": base}).is_success


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[]",
        b"\xff",
        b"[" * 100_000,
        b'{"assistant_id": 1}',
        b'{"assistant_id": "agent", "input": {"messages": [{"id": [1]}]}}',
        b'{"assistant_id": "agent", "input": {"messages": [7, null, {"type": "human"}]}}',
        b'{"assistant_id": "agent", "input": {"messages": {"role": "x", "content": [{}]}}}',
        b'{"assistant_id": "tally", "input": {"items": ' + b"[" * 300 + b"]" * 300 + b"}}",
    ],
    ids=range(9),
)
def test_a_bad_body_is_refused_and_stores_nothing(base, log, body):
    before = log.threads()
    with connect(base) as http:
        assert http.post("/runs", content=body).status_code == 422
    assert log.threads() == before


def test_bodies_and_streams_are_bounded(base, client, thread, gate, monkeypatch):
    monkeypatch.setattr(guard, "BODY_BYTES_MAX", 1000)
    monkeypatch.setattr(app, "STREAMS_MAX", 1)
    with connect(base) as http:
        for content in b" " * 1001, iter([b" " * 600] * 2):
            assert http.post("/threads", content=content).status_code == 413
        next(held := client.runs.stream(thread, "tally", input={"items": ["a"], "gate": str(gate)}))
        assert http.post("/runs/stream", json={"assistant_id": "tally"}).status_code == 429
        held.close()


def test_a_fault_of_the_server_s_tells_the_caller_nothing(base, log, monkeypatch, caplog):
    monkeypatch.setattr(log.memory, "item", lambda *_: {}[SECRET])
    with connect(base) as http:
        response = http.get("/store/items", params={"key": "k"})
    assert (response.status_code, SECRET in response.text, SECRET in caplog.text) == (
        500,
        False,
        True,
    )


@pytest.mark.parametrize("options", [{}, {"token": " "}, {"token": "t", "origins": ["*"]}])
def test_a_server_cannot_be_left_open(db, options):
    with pytest.raises(eg.InvalidArgument):
        AgentServer(graphs.tally, log=db, **options)
