import threading
from datetime import date

import pytest

import eventgraph as eg
from eventgraph import Engine, Usage, UsageAccumulator
from eventgraph.agents import create_react_graph
from eventgraph.debug import branch_off, draw, replay, what_if
from eventgraph.models import Message, Reply, ScriptedProvider, ToolCall, call_model
from tests.cli.shell import Shell
from tests.engines import chain, graph_of, parallel


def says(*texts):
    return ScriptedProvider([Reply(Message("assistant", t), usage=Usage(10, 1)) for t in texts])


@pytest.fixture
def world():
    provider, posted = says("draft", "title", "live"), []

    def model(prompt):
        return lambda s, ctx: {"log": call_model(ctx, provider, prompt(s)).message.content}

    graph = chain(
        look=lambda s, ctx: {"log": str(ctx.effect("when", date, 2020, 1, 1, returns=date))},
        write=model(lambda s: f"Write about {s['x']}"),
        ask=lambda s, ctx: {"log": ctx.interrupt("ok?", returns=str)},
        name=model(lambda s: "Give a title"),
        post=lambda s, ctx: ctx.effect("post", posted.append, list(s["log"])),
    )
    with Engine(graph, ":memory:") as engine:
        engine.run({"x": "cats"}, thread="t")
        engine.resume("t", "yes")
        yield engine, provider, posted


def test_only_a_changed_request_goes_to_the_model(world):
    engine, provider, posted = world
    spent = UsageAccumulator()
    result = what_if(engine, "t", values={"x": "dogs"}, options={"usage": spent})
    assert result.values["log"] == ["2020-01-01", "live"]
    assert (len(provider.requests), spent.total_tokens, len(posted)) == (3, 11, 1)


@pytest.mark.parametrize(
    ("change", "log"),
    [
        ({"answer": "no"}, ["2020-01-01", "draft", "no", "title"]),
        ({"reply": "mine", "node": "name"}, ["2020-01-01", "draft", "yes", "mine"]),
        ({"at": 3, "values": {"log": ["set"]}}, ["set", "title"]),
        ({"result": "1999-12-31"}, ["1999-12-31", "draft"]),
        ({"at": 3}, ["2020-01-01", "draft", "yes", "title"]),
    ],
)
def test_each_kind_of_change(world, change, log):
    engine, provider, posted = world
    spent, source = UsageAccumulator(), engine.log.events("t")
    result = what_if(engine, "t", to="f", options={"usage": spent}, **change)
    assert (result.thread, result.values["log"]) == ("f", log)
    assert (len(provider.requests), spent.total_tokens) == (2, 0)
    assert len(posted) == 1
    is_held = any(each.kind == "effect" for each in result.interrupts)
    assert is_held == (log[-1] in ("title", "mine") and log != posted[0])
    assert engine.log.events("t") == source
    assert replay(engine.graph, engine.log, "f").ok


@pytest.mark.parametrize(
    "change",
    [
        {"answer": 5},
        {"at": 4, "answer": "no"},
        {"result": 1, "key": "other"},
        {"values": {"nope": 1}},
        {"at": 5, "values": {"x": 1}},
        {"answer": "no", "reply": "too"},
    ],
)
def test_a_refused_change_leaves_no_fork(world, change):
    engine, *_ = world
    with pytest.raises(eg.EventgraphError):
        what_if(engine, "t", **change)
    assert [info.thread for info in engine.log.threads()] == ["t"]


def test_an_effect_under_way_beside_the_edit_is_not_repeated():
    began, edited, charges = threading.Event(), threading.Event(), []

    def charge():
        charges.append(began.set())
        return edited.wait(30)

    def look(state, ctx):
        began.wait(30)
        return {"x": ctx.effect("look", edited.set)}

    graph = parallel(pay=lambda s, ctx: {"log": ctx.effect("charge", charge)}, look=look)
    with Engine(graph, ":memory:") as engine:
        engine.run(thread="t")
        result = what_if(engine, "t", result="other", key="look")
    assert (result.values, len(charges)) == ({"x": "other", "log": [True]}, 1)


def test_an_agent_with_another_tool_result_or_another_tool_call():
    cities = []

    async def weather(city: str) -> str:
        """Look up the weather."""
        cities.append(city)
        return "sunny"

    def echo(request):
        return f"It is {request.messages[-1].content}."

    call = ToolCall("weather", {"city": "Paris"})
    graph = create_react_graph(ScriptedProvider([call, echo, echo, echo]), [weather])
    with Engine(graph, ":memory:") as engine:
        engine.run({"messages": "Weather?"}, thread="t")
        rainy = what_if(engine, "t", result="rainy", key="tool:weather")
        assert (rainy.values["messages"][-1].content, cities) == ("It is rainy.", ["Paris"])
        rome = Message("assistant", tool_calls=(ToolCall("weather", {"city": "Rome"}),))
        assert what_if(engine, "t", reply=rome).interrupt_value["effect"] == "tool:weather"
        assert cities == ["Paris"]
        what_if(engine, "t", reply=rome, effects={"tool:weather": "live"})
        assert all(replay(graph, engine.log, info.thread).ok for info in engine.log.threads())
    assert cities == ["Paris", "Rome"]


SHOP = """
from eventgraph import START, Channel, Graph

def pay(amount):
    with open("paid", "a") as file:
        file.write(f"{amount} ")
    return "receipt"

graph = Graph({"amount": Channel(int), "receipt": Channel(str)}, name="shop")
graph.add_node("pay", lambda s, ctx: {"receipt": ctx.effect("tool:pay", pay, s["amount"])})
graph.add_edge(START, "pay")
"""


def test_the_commands_pay_only_when_told_to(tmp_path):
    cli, paid = Shell(tmp_path), tmp_path / "paid"
    (tmp_path / "shop.py").write_text(SHOP)
    cli("run", "shop.py:graph", "--thread", "t", "--input", '{"amount": 5}')
    six = "whatif", "shop.py:graph", "t", "--values", '{"amount": 6}'
    assert "held effect" in cli(*six, exits=3).stderr
    stubbed = cli.json(*six, "--effect", 'tool:pay={"result": "a=b"}')
    assert stubbed["values"]["receipt"] == "a=b"
    assert "KEY=live" in cli(*six, "--effect", "tool:pay=skip", exits=2).stderr
    slip = cli("whatif", "shop.py:graph", "t", "--key", "pay", "--result", '"x"', exits=2)
    assert "Did you mean 'tool:pay'" in slip.stderr
    for name, flags, exits in [("f", [], 3), ("e", ["--experiment"], 0)]:
        cli("fork", "t", "--at", "0", "--to", name, *flags)
        cli("resume", "shop.py:graph", name, exits=exits)
    assert paid.read_text() == "5 "
    cli(*six, "--effect", "*=live")
    assert paid.read_text() == "5 6 "


@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize(("amount", "log"), [(7, ["pay"]), (400, ["review"]), (0, [])])
def test_new_values_reach_the_condition_after_their_step(open_engine, at, amount, log):
    def route(state):
        return eg.END if not state["x"] else "review" if state["x"] > 100 else "pay"

    graph = graph_of(pay=lambda s: {"log": "pay"}, review=lambda s: {"log": "review"})
    if at:
        graph.add_node("price", lambda s: {"x": 5})
        graph.add_edge(eg.START, "price")
    graph.add_conditional_edges("price" if at else eg.START, route)
    engine = open_engine(graph)
    engine.run({"x": 5}, thread="t")
    with branch_off(engine.log, "t", at=at, values={"x": amount}, to="f") as branch:
        result = engine.resume(branch.thread, **branch.arguments)
    assert (result.status, engine.log.state("f").values["log"]) == ("completed", log)
    assert replay(graph, engine.log, "f").ok
    taken = [e.target for e in draw(engine.log, "f").edges if e.kind == "route" and e.taken]
    assert taken == (log or [eg.END])


def test_an_experiment_that_is_killed_is_recovered_as_one(tmp_path):
    cli, killer = Shell(tmp_path), "import os, signal\nos.kill(os.getpid(), signal.SIGKILL)"
    source = SHOP.replace('START, "pay"', '"wait", "pay"')
    source += 'graph.add_node("wait", lambda s: exec(open("hook").read()))\n'
    (tmp_path / "shop.py").write_text(source + 'graph.add_edge(START, "wait")\n')
    (tmp_path / "hook").write_text("")
    cli("run", "shop.py:graph", "--thread", "t", "--input", '{"amount": 5}')
    (tmp_path / "hook").write_text(killer)
    cli("whatif", "shop.py:graph", "t", "--to", "f", exits=-9)
    (tmp_path / "hook").write_text("")
    assert cli.json("recover", "shop.py:graph", "f")["values"]["receipt"] == "receipt"
    assert (tmp_path / "paid").read_text() == "5 "


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_new_idempotency_key_makes_no_second_charge(repeatable, open_engine):
    charges = {}

    def pay(state, ctx):
        key = ctx.idempotency_key("pay")
        ctx.effect("pay", charges.setdefault, key, state["x"], repeatable=repeatable)

    engine = open_engine(chain(pay=pay))
    engine.run({"x": 5}, thread="t")
    with Engine(chain(pay=pay), engine.log) as experiments:
        assert what_if(experiments, "t", values={"log": ["a note"]}).status == "completed"
        assert what_if(experiments, "t", values={"x": 6}).interrupt_value["held"]
    assert list(charges.values()) == [5]


@pytest.mark.parametrize("way", ["closure", "inside", "async"])
def test_nor_does_a_key_that_is_no_argument(way, open_engine):
    charges = {}

    def pay(state, ctx):
        key = ctx.idempotency_key("pay") if way == "closure" else None

        def charge(amount):
            return charges.setdefault(key or ctx.idempotency_key("pay"), amount)

        return {"x": ctx.effect("pay", charge, state["x"], repeatable=True)}

    async def pay_later(state, ctx):
        async def charge(amount):
            return charges.setdefault(ctx.idempotency_key("pay"), amount)

        return {"x": await ctx.aeffect("pay", charge, state["x"], repeatable=True)}

    graph = chain(pay=pay_later if way == "async" else pay)
    engine = open_engine(graph)
    engine.run({"x": 5}, thread="t")
    with Engine(graph, engine.log) as experiments:
        assert what_if(experiments, "t", values={"log": ["a note"]}).status == "completed"
        first, second = (what_if(experiments, "t", values={"x": x}) for x in (6, 7))
        assert first.interrupt_value["held"]
        assert experiments.resume(first.thread).interrupt_value["held"]
        assert experiments.resume(first.thread, {"result": 0}).values["x"] == 0
        assert list(charges.values()) == [5]
        assert experiments.resume(second, "retry").values["x"] == 7
        what_if(experiments, "t", values={"x": 8}, effects={"pay": "live"})
    assert list(charges.values()) == [5, 7, 8]
    assert all(replay(graph, engine.log, each.thread).ok for each in (first, second))
