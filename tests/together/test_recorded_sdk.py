"""The `openai` client on a recording transport, with memory and under a shared limit."""

import openai
import pytest

from eventgraph import Engine, Log, debug, memory, workflow
from eventgraph.integrations.http import client
from tests.models.servers import ModelServer, Says
from tests.together.lives import (
    assert_replays,
    finish,
    forks_of,
    killed_lives,
    pay,
    payments,
    with_kills,
)


def adviser(http, url, folder):
    sdk = openai.OpenAI(base_url=url, api_key="k", http_client=http)

    @workflow(name="adviser")
    def advise(user: str) -> str:
        visits = memory.update(("users", user), "visits", lambda n: n + 1, default=0)
        messages = [{"role": "user", "content": f"{user} visit {visits}"}]
        chunks = sdk.chat.completions.create(model="m", messages=messages, stream=True)
        advice = "".join(choice.delta.content or "" for each in chunks for choice in each.choices)
        memory.put(("users", user), "advice", advice)
        return f"{advice}: {pay(str(folder))}"

    return advise


@pytest.fixture
def server():
    def echo(request):
        return Says(f"Welcome, {request.json['messages'][0]['content']}")

    with ModelServer(otherwise=echo) as server:
        yield server


def life(location, thread, folder, url):
    with (
        client(verify=False) as http,  # Loading certificates would be most of the work.
        Engine(adviser(http, url, folder), location, durability="normal") as engine,
    ):
        engine.log.limit("gpu", concurrency=1, tokens_per_minute=10**6, models="m", steps="pay")
        if (
            engine.log.threads(name_contains=thread)
            and engine.state(thread).values["user"] != thread
        ):
            engine.update_state(thread, {"user": thread})  # A fork is another user's.
        finish(engine, thread, folder, {"user": thread})


@with_kills(16)
def test_a_kill_doubles_no_write_and_keeps_no_place(location, moments, tmp_path, server):
    for thread in killed_lives(life, location, tmp_path, moments, server.url):
        with Log(location) as log, client(verify=False) as http:
            advice = f"Welcome, {thread} visit 1"
            assert log.state(thread).values["result"] == f"{advice}: paid"
            items = log.memory.search(("users", thread))
            assert {item.key: item.value for item in items} == {"visits": 1, "advice": advice}
            assert payments(tmp_path, thread) == 1
            assert [(limit.running, limit.waiting) for limit in log.limits()] == [([], [])]
            assert_replays(adviser(http, server.url, tmp_path), log, thread)
        assert 1 <= sum(thread.encode() in request.body for request in server.requests) <= 2
    with Log(location) as log:
        assert debug.verify(log).ok


def test_experiments_send_and_write_nothing_and_a_fork_does(location, tmp_path, server):
    life(location, "ada", tmp_path, server.url)
    with (
        client(verify=False) as http,
        Engine(adviser(http, server.url, tmp_path), location, durability="normal") as engine,
    ):
        for fork in forks_of(engine.log, "ada", experiment=True):
            assert finish(engine, fork, tmp_path).values["result"] == "Welcome, ada visit 1: paid"
            assert payments(tmp_path, fork) == 0
        assert (len(server.requests), engine.log.memory.get(("users", "ada"), "visits")) == (1, 1)

        fork = engine.fork("ada", at=0).thread
        assert finish(engine, fork, tmp_path).values["result"] == "Welcome, ada visit 2: paid"
        assert engine.log.memory.item(("users", "ada"), "advice").thread == fork
