"""A subagent that waits for its parent's mail, and works in its parent's folder and memory."""

from itertools import repeat
from pathlib import Path

from eventgraph import Context, Engine, Log, debug
from eventgraph.agents import TypedAgent, create_react_graph, tool
from eventgraph.models import ScriptedProvider, ToolCall
from tests.together.lives import (
    assert_replays,
    finish,
    killed_lives,
    pay,
    payments,
    with_kills,
)

MAIL = [("orders", "tea"), ("orders", "milk")]
REPORT = "tea and milk: paid"
ADA = {"eventgraph.user": "ada"}


def reply(request):
    if (last := request.messages[-1]).role == "tool":
        return last.content
    if request.tools[0].name == "task":
        return ToolCall("task", {"subagent_type": "buyer", "description": "Buy."}, id="c1")
    return ToolCall("buy", {}, id="c2")


def buyer(folder):
    @tool(repeatable=True)
    def buy(ctx: Context) -> str:
        """Buy what the next two messages ask for."""
        order = f"{ctx.receive('orders')} and {ctx.receive('orders')}"
        (ctx.workspace / "order.txt").write_text(order)
        ctx.memory.update(("orders",), ctx.thread.partition("/")[0], lambda n: n + 1, default=0)
        return f"{order}: {pay(str(folder))}"

    return TypedAgent("buyer", "Buys.", tools=[buy])


def shop(folder):
    return create_react_graph(
        ScriptedProvider(repeat(reply)), subagents=[buyer(folder)], name="shop"
    )


def life(location, thread, folder):
    (workspace := Path(folder, thread)).mkdir(exist_ok=True)
    with Engine(shop(folder), location, durability="normal") as engine:
        options = {"workspace": workspace, "metadata": ADA}
        finish(engine, thread, folder, {"messages": "Go."}, mail=MAIL, **options)


def assert_bought(log, thread):
    state = log.state(thread)
    assert REPORT in state.values["messages"][-1]["content"]
    assert state.unread == {}
    assert dict(log.files(thread)) == {"order.txt": b"tea and milk"}


@with_kills(31)
def test_after_a_kill_each_message_is_read_once(location, moments, tmp_path):
    for thread in killed_lives(life, location, tmp_path, moments):
        with Log(location) as log:
            assert_bought(log, thread)
            assert payments(tmp_path, thread) == 1
            assert log.memory.get(("~ada", "orders"), thread) == 1
            assert_replays(shop(tmp_path), log, thread)
    with Log(location) as log:
        assert log.memory.namespaces() == [("~ada", "orders")]
        assert debug.verify(log).ok


def test_an_experiment_gets_the_sources_mail_and_a_fork_its_own(location, tmp_path):
    life(location, "t", tmp_path)
    with Engine(shop(tmp_path), location, durability="normal") as engine:
        finish(engine, engine.fork("t", at=0, to="try", experiment=True).thread, tmp_path)
        finish(engine, engine.fork("t", at=0, to="real").thread, tmp_path, mail=MAIL)
        assert_bought(engine.log, "try")
        assert_bought(engine.log, "real")
        assert [payments(tmp_path, name) for name in ("t", "try", "real")] == [1, 0, 1]
        items = engine.log.memory.search(("~ada", "orders"))
        assert {item.key: item.value for item in items} == {"t": 1, "real": 1}
