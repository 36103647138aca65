"""A `deepagents` agent with two approvals, under `Saver` and `host`, killed every few commits.

The libraries are slow to import, so one process imports them, and forks for each life of the agent.
"""

import asyncio
import gc
import json
import os
import signal
import traceback
from itertools import count
from pathlib import Path

from eventgraph import Engine, Log, debug
from eventgraph.models import ToolCall
from tests.models.servers import ModelServer, Says
from tests.processes import die
from tests.stores import store_of
from tests.tui.driving import using

INPUT = {"messages": [{"role": "user", "content": "Refund orders 1 and 2."}]}
APPROVAL = {"decisions": [{"type": "approve"}]}
COMMITS_A_LIFE = 5
"""No fewer than one step takes, so that each life gets further."""


def model(request):
    done = sum(message["role"] == "tool" for message in request.json["messages"])
    if done == 2:
        return Says("Both are refunded.")
    return Says(calls=[ToolCall("refund", {"order": done + 1}, f"call-{done}")])


def agent(url, prompt="You work at a help desk.", *, pays=True):
    from deepagents import create_deep_agent
    from langchain_openai import ChatOpenAI

    from eventgraph.integrations.http import client

    def refund(order: int) -> str:
        """Refund an order."""
        if pays:  # A replay would refuse that, as this plain tool is no step.
            with Path("refunds").open("a") as refunds:
                print(order, file=refunds)
        return f"Order {order} is refunded."

    llm = ChatOpenAI(model="m", base_url=url, api_key="sk-not-a-real-key", http_client=client())
    return create_deep_agent(llm, [refund], system_prompt=prompt, interrupt_on={"refund": True})


def under_saver(app, log):
    from langgraph.types import Command

    from eventgraph.integrations.langgraph import Saver

    app.checkpointer, config = Saver(log), {"configurable": {"thread_id": "t"}}
    config["max_concurrency"] = 1  # No commit is then under way while a tool runs.
    while (state := app.get_state(config)).tasks or not state.metadata:
        asks = any(task.interrupts and task.result is None for task in state.tasks)
        given = Command(resume=APPROVAL) if asks else None if state.metadata else INPUT
        app.invoke(given, config, durability="sync")


def under_host(app, log):
    from eventgraph.integrations.langgraph import host

    with Engine(host(app), log) as engine:
        result = engine.ensure(INPUT, thread="t")
        while result.interrupts:
            result = engine.resume(result, APPROVAL)


def live(app, way, commits):
    """Go on with the thread, and die just after so many commits."""
    with Log("runs.db", durability="normal") as log:
        store, made = store_of(log), count(1)
        append = store.append

        def mortal_append(*args, **kwargs):
            stored = append(*args, **kwargs)
            return die() if next(made) == commits else stored

        store.append = mortal_append
        {"saver": under_saver, "host": under_host}[way](app, log)


def lives(url, folder):
    """Prints how often each way was killed, and what its replays find."""
    os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
    from eventgraph.integrations.langgraph import host

    os.chdir(folder)
    live(agent(url), "host", None)  # The libraries import much on first use.
    app, kills = agent(url), {}  # Its client has no connection yet that forks would share.
    gc.freeze()
    for way in "saver", "host":
        (Path(folder) / way).mkdir()
        os.chdir(Path(folder) / way)
        for kills[way] in range(50):
            if (child := os.fork()) == 0:
                try:
                    live(app, way, COMMITS_A_LIFE)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
                break
    apps = agent(url, pays=False), agent(url, "You work at a bank.")
    same, changed = (debug.replay(host(each), "runs.db", "t") for each in apps)
    print(json.dumps([kills, same.ok or str(same), str(changed)]))


def test_it_finishes_across_kills_and_reads_as_a_chat(spawn, tmp_path):
    with ModelServer(otherwise=model) as server:
        kills, same, changed = json.loads(spawn(lives, server.url, tmp_path).stdout.read())
    assert len(server.requests) == 3 * 3  # Each run made its three, and none again.
    assert min(kills.values()) >= 3
    assert same is True
    assert "[-help desk-]{+bank+}" in changed
    for way in kills:
        assert (tmp_path / way / "refunds").read_text().split() == ["1", "2"]
        with Log(tmp_path / way / "runs.db") as log:
            state, events = log.state("t"), [entry.event for entry in log.scan("t")]
            assert debug.verify(log).ok
        assert state.status == "completed"
        assert [(each["role"], each["content"]) for each in state.values["messages"]] == [
            ("user", "Refund orders 1 and 2."),
            *(("assistant", ""), ("tool", "Order 1 is refunded.")),
            *(("assistant", ""), ("tool", "Order 2 is refunded.")),
            ("assistant", "Both are refunded."),
        ]
        asked = [each.question["action_requests"][0] for each in events if each.type == "asked"]
        assert [each["args"] for each in asked] == [{"order": 1}, {"order": 2}]
        assert [each.answer for each in events if each.type == "answered"] == [APPROVAL] * 2
        chat = asyncio.run(chat_of(tmp_path / way / "runs.db"))
        assert [chat.count(each) for each in ("→ refund {", "Both are refunded.")] == [2, 2]


async def chat_of(db):
    """The Chat tab, under the end of the trace."""
    async with using(db, (100, 50), thread="t") as user:
        await user.press("t")
        return user.screen
