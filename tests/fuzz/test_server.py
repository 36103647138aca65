"""A request with any argument wrong is answered or refused, and never fails the server."""

import json

import pytest

from eventgraph import Log
from eventgraph.serve import AgentServer
from tests.fuzz import drawing
from tests.fuzz.seeds import for_seeds
from tests.serve import graphs
from tests.serve.serving import TOKEN, connect, say, serving

RUN = {
    "assistant_id": "agent",
    "input": say("Hi", id="m1"),
    "metadata": {"a": 1},
    "config": {"configurable": {"a": 1}, "recursion_limit": 9},
    "multitask_strategy": "interrupt",
}
EDIT = {"type": "edit", "edited_action": {"name": "refund", "args": {"order": 2}}}
BLOCKS = [{"type": "text", "text": "Hi"}, {"type": "image", "mimeType": "a/b", "base64": "AA=="}]
ITEM = {"namespace": ["a", "b"], "key": "k", "value": {"n": 1}}
REQUESTS = [
    ("POST /threads", {"thread_id": "new", "metadata": {"a": [1]}, "if_exists": "do_nothing"}),
    ("POST /threads/search", {"metadata": {"a": 1}, "values": {"a": 1}, "ids": ["a"], "limit": 2}),
    ("PATCH /threads/{}", {"metadata": {"a": {"b": 1}}}),
    ("POST /threads/{}/runs", RUN),
    ("POST /threads/{}/runs", RUN | {"input": say(BLOCKS), "stream_mode": ["values"]}),
    (
        "POST /threads/{}/runs",
        {"assistant_id": "agent", "command": {"resume": {"decisions": [EDIT]}}},
    ),
    ("POST /threads/{}/state", {"values": say("No", id="eg-message-0"), "as_node": "model"}),
    (
        "POST /threads/{}/state",
        {"values": {"messages": [{"type": "remove", "id": "a"}, ["ai", "b"]]}},
    ),
    ("POST /threads/{}/history", {"before": {"configurable": {"checkpoint_id": "a"}}, "limit": 2}),
    ("POST /threads/{}/state/checkpoint", {"checkpoint": {"checkpoint_id": "a"}}),
    ("POST /threads/{}/mail", {"amount": [1]}),
    (
        "POST /runs/crons",
        {"assistant_id": "agent", "schedule": "0 0 1 1 *", "timezone": "UTC", "enabled": False}
        | {"end_time": "2200-01-01T00:00:00Z", "input": say("Hi"), "metadata": {"a": 1}},
    ),
    ("PUT /store/items", ITEM),
    (
        "POST /store/items/search",
        {"namespace_prefix": ["a"], "query": "k", "filter": {"n": {"$gt": 0}}},
    ),
    ("POST /store/namespaces", {"prefix": ["a"], "suffix": ["*"], "max_depth": 1}),
]


@pytest.fixture(scope="module")
def http():
    with Log(":memory:") as log:
        app = AgentServer(graphs.agent, log=log, token=TOKEN)
        with serving(app) as url, connect(url) as http:
            http.post("/threads", json={"thread_id": "asks"})
            body = {"assistant_id": "agent", "input": say("refund 1")}
            assert "__interrupt__" in http.post("/threads/asks/runs/wait", json=body).json()
            yield http


@for_seeds(40, "http")
def test_a_damaged_request_is_answered_or_refused(rng, http):
    route, body = json.loads(json.dumps(rng.choice(REQUESTS)))
    for _ in range(rng.randint(1, 2)):
        drawing.harm_data(rng, body)
    thread = http.post("/threads/asks/copy").json()["thread_id"] if "{}" in route else "asks"
    reply = http.request(*route.format(thread).split(), content=json.dumps(body))
    assert reply.status_code in (200, 204, 404, 409, 422), (route, body)
    assert http.get(f"/threads/{thread}/state").status_code == 200, (route, body)
