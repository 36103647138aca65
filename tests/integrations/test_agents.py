"""Agents of five libraries, killed on both sides of every commit, approved, and replayed.

Events become durable a commit at a time, so those are all the logs that a kill can leave. The
libraries are slow to import, so one process imports each, and forks for every life of its agent.
"""

import gc
import json
import os
import shutil
import signal
import sys
import traceback
from itertools import count
from pathlib import Path

import pytest

import eventgraph
from eventgraph import Engine, Log
from eventgraph.debug import replay
from eventgraph.models import ToolCall, model_calls
from tests.integrations.agents import BUILDERS, KEY
from tests.models.servers import ModelServer, Says
from tests.processes import die
from tests.stores import store_of
from tests.sweeps import sweep

INSTRUCTIONS, QUESTION, ANSWER = "You work at a help desk.", "Refund order 17.", "It is refunded."
RESULTS = {"look_up": "Order 17 came broken.", "pay": "Paid back."}


def model(request):
    if RESULTS["pay"].encode() in request.body:
        return Says(ANSWER)
    calls = [ToolCall("look_up", {"order": 17}, "c1"), ToolCall("refund", {"order": 17}, "c2")]
    return Says(calls=calls)


def desk(library, url, instructions=INSTRUCTIONS):
    def act(name):
        with Path("acts").open("a") as acts:
            print(name, file=acts)
        return RESULTS[name]

    def look_up(order: int) -> str:
        """Find an order."""
        return act("look_up")

    @eventgraph.step
    def pay(order: int) -> str:
        return act("pay")

    def refund(order: int) -> str:
        """Refund an order."""
        return pay(order) if eventgraph.interrupt({"refund": order}) else "Refused."

    if library == "pydantic_ai":  # Its capability logs every tool, and `pay` inside `refund`.
        from pydantic_ai import Tool

        tools = [look_up, Tool(refund, metadata={"eventgraph": {"repeatable": True}})]
    else:
        tools = [eventgraph.step(look_up), refund]
    return BUILDERS[library](url, instructions, tools)


def acts_in(folder):
    return (folder / "acts").read_text().split() if (folder / "acts").exists() else []


def live(graph, folder, may_approve, fatal=None):
    """Take the thread as far as it goes. Moments count from 0: before a commit, then after it."""
    os.chdir(folder)
    with Engine(graph, "runs.db", durability="normal") as engine:
        store, moments = store_of(engine.log), count()
        append = store.append

        def mortal_append(*args, **kwargs):
            if next(moments) == fatal:
                die()
            stored = append(*args, **kwargs)
            return die() if next(moments) == fatal else stored

        store.append = mortal_append
        result = engine.ensure({"question": QUESTION}, thread="t")
        while result.interrupts and (may_approve or result.interrupts[0].kind == "effect"):
            asked = result.interrupts[0]
            result = engine.resume("t", answers={asked.id: answer_to(asked)})


def answer_to(asked):
    """A person approves, and looks up what became of a tool in doubt."""
    if asked.kind != "effect":
        return True
    name = asked.value["effect"].rpartition("/")[2].removeprefix("tool:")
    return {"result": RESULTS[name]} if name in acts_in(Path()) else "retry"


def serve(library, url, warm_folder):
    """Carries out each line of its input, and answers with a line."""
    live(desk(library, url), warm_folder, True)  # The libraries import much on first use.
    graph = desk(library, url)  # Its client has no connection yet that forks would share.
    gc.freeze()
    print("null", flush=True)
    for line in sys.stdin:
        command, folder, *arguments = json.loads(line)
        if command == "replay":
            changed = desk(library, url, *arguments) if arguments else graph
            report = replay(changed, f"{folder}/runs.db", "t")
            print(json.dumps([report.ok, str(report)]), flush=True)
        elif child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        else:
            try:
                live(graph, folder, *arguments)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)


def replies_in(folder):
    with Log(folder / "runs.db") as log:
        return [call for call in model_calls(log, "t") if call.reply] if log.threads() else []


def state_in(folder):
    with Log(folder / "runs.db") as log:
        return log.state("t")


@pytest.mark.parametrize("library", sweep(sorted(BUILDERS), first=2))
def test_an_agent_survives_every_kill_and_replays(library, spawn, tmp_path):
    def ask(*command):
        print(json.dumps(command, default=str), file=parent.stdin, flush=True)
        return json.loads(parent.stdout.readline())

    def kill_everywhere(start, may_approve):
        """Gives the folder of the first life that met no fatal moment."""
        for moment in count():
            folder = shutil.copytree(start, tmp_path / f"{may_approve}-{moment}")
            if (status := ask("live", folder, may_approve, moment)) == 0:
                return folder
            assert status == -signal.SIGKILL
            killed.append(folder)
            recorded = len(replies_in(folder))
            server.requests.clear()
            assert ask("live", folder, True) == 0
            assert state_in(folder).values["result"] == ANSWER
            assert len(server.requests) == 2 - recorded
            assert sorted(acts_in(folder)) == ["look_up", "pay"]
        return None

    killed = []
    with ModelServer(otherwise=model) as server:
        parent = spawn(serve, library, server.url, tmp_path)
        assert json.loads(parent.stdout.readline()) is None
        (empty := tmp_path / "empty").mkdir()
        paused = kill_everywhere(empty, False)
        assert [asked.value for asked in state_in(paused).interrupts] == [{"refund": 17}]
        assert "pay" not in acts_in(paused)
        folder = kill_everywhere(paused, True)
    assert len(killed) >= 20

    first, second = replies_in(folder)
    assert [m.content for m in first.request.messages] == [INSTRUCTIONS, QUESTION]
    assert [tool.name for tool in first.request.tools] == ["look_up", "refund"]
    assert [call.name for call in first.reply.message.tool_calls] == ["look_up", "refund"]
    assert [m.content for m in second.request.messages[-2:]] == list(RESULTS.values())
    assert second.reply.usage.total_tokens == 15
    assert not any(KEY.encode() in file.read_bytes() for file in folder.glob("runs.db*"))
    for each in folder, *killed[::5]:
        is_ok, report = ask("replay", each)
        assert is_ok, report
    is_ok, report = ask("replay", folder, "You work at a bank.")
    assert not is_ok
    assert "the model request 'model' differs" in report
    assert "help desk" in report
    assert "bank" in report
