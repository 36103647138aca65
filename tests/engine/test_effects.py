import asyncio
import threading
import time
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import pytest

import eventgraph as eg
from eventgraph import END, Command, NodeFailed, Retry, Send, Usage
from eventgraph.agents import create_react_graph
from eventgraph.core.state import format_1_kind
from eventgraph.debug import replay
from eventgraph.models import ScriptedProvider, ToolCall, model_calls
from tests.engines import chain
from tests.stores import events_text, store_of


class Crash(BaseException):
    """Cuts an effect off before its end is logged."""


class World:
    """Counts calls, and raises what it is told to, once each."""

    def __init__(self, *troubles):
        self.calls, self.troubles = [], list(troubles)

    def __call__(self, *args, **kwargs):
        self.calls.append(args)
        if self.troubles and (trouble := self.troubles.pop(0)):
            raise trouble
        return len(self.calls)


@pytest.fixture(params=["effect", "aeffect"])
def acting(request):
    """Makes a node that makes one effect, sync or async, then calls `after`."""

    def build(function, after=lambda: None, **options):
        def node(state, ctx):
            result = ctx.effect("pay", function, state["x"], **options)
            return (after(), {"log": [result]})[1]

        async def anode(state, ctx):
            result = await ctx.aeffect("pay", function, state["x"], **options)
            return (after(), {"log": [result]})[1]

        return node if request.param == "effect" else anode

    return build


def broken(engine, error=NodeFailed, **options):
    with pytest.raises(error) as caught:
        engine.run({"x": 1}, thread="t", **options)
    return caught.value


def test_a_result_is_replayed_when_the_task_runs_again(acting, open_engine):
    pay = World()
    engine = open_engine(chain(a=acting(pay, World(OSError))))
    broken(engine)
    assert (engine.recover("t").values["log"], pay.calls) == ([1], [(1,)])


def test_an_effect_that_raised_runs_again(acting, open_engine):
    engine = open_engine(chain(a=acting(World(OSError))))
    broken(engine)
    assert engine.recover("t").values["log"] == [2]
    assert [type(each.end).__name__ for each in engine.log.effects("t")] == [
        "EffectFailed",
        "EffectCompleted",
    ]


@pytest.mark.parametrize(("answer", "result"), [("retry", 2), ({"result": 9}, 9)])
def test_an_effect_in_doubt_pauses_with_a_question(answer, result, acting, open_engine):
    pay = World(Crash)
    engine = open_engine(chain(a=acting(pay, returns=int)))
    broken(engine, Crash)
    (question,) = engine.recover("t").interrupts
    assert (question.kind, question.value["effect"], len(pay.calls)) == ("effect", "pay", 1)
    for wrong in (True, "again", {"result": "9"}):
        with pytest.raises(eg.InvalidValue):
            engine.resume("t", wrong)
    assert engine.resume("t", answer).values["log"] == [result]


def test_a_retry_that_is_cut_off_too_is_asked_about_anew(acting, open_engine):
    engine = open_engine(chain(a=acting(World(Crash, Crash))))
    broken(engine, Crash)
    engine.recover("t")
    with pytest.raises(Crash):
        engine.resume("t", "retry")
    assert engine.recover("t").interrupted


def test_a_repeatable_effect_is_never_in_doubt(acting, open_engine):
    engine = open_engine(chain(a=acting(World(Crash), repeatable=True)))
    broken(engine, Crash)
    assert engine.recover("t").values["log"] == [2]


def test_other_arguments_raise_unless_repeatable_or_fresh(acting, open_engine):
    engine = open_engine(chain(a=acting(World(), World(OSError))))
    broken(engine)
    engine.update_state("t", {"x": 2})
    with pytest.raises(NodeFailed, match=r"run with \(1\).*called with \(2\)"):
        engine.recover("t")
    assert engine.recover("t", fresh=["pay"]).values["log"] == [2]

    engine = open_engine(chain(a=acting(World(), World(OSError), repeatable=True)), ":memory:")
    broken(engine)
    engine.update_state("t", {"x": 2})
    assert engine.recover("t").values["log"] == [2]


def test_a_retry_discards_only_the_fresh_results(open_engine):
    kept, fresh, fail = World(), World(), World(OSError)

    def node(state, ctx):
        results = [ctx.effect("kept", kept), ctx.effect("fresh", fresh)]
        fail()
        return {"x": results}

    engine = open_engine(chain(a=(node, {"retry": Retry(pause=0, fresh=["fresh"])})))
    assert engine.run().values["x"] == [1, 2]


def test_occurrences_and_nested_effects_replay_in_their_own_places(open_engine):
    world = World()

    def node(state, ctx):
        inner = ctx.effect("outer", lambda: [ctx.effect("n", world), ctx.interrupt("inside")])
        return {"x": [inner, ctx.effect("n", world), ctx.effect("n", world), ctx.interrupt("out")]}

    engine = open_engine(chain(a=node))
    assert engine.run(thread="t").interrupt_value == "inside"
    assert engine.resume("t", "i").interrupt_value == "out"
    assert engine.resume("t", "o").values["x"] == [[1, "i"], 2, 3, "o"]


def test_an_attempt_that_timed_out_logs_nothing_more(open_engine):
    release, ended = threading.Event(), threading.Event()

    def node(state, ctx):
        try:
            ctx.effect("slow", release.wait)
        finally:
            if ctx.attempt == 1:
                ended.set()

    engine = open_engine(chain(a=(node, {"timeout": 0.3, "retry": Retry(pause=0)})))
    paused = engine.run(thread="t")
    release.set()
    assert ended.wait(10)
    assert paused.interrupt_value["effect"] == "slow"
    assert engine.state("t").checkpoint_id == paused.checkpoint_id


def test_idempotency_keys_hold_across_retries_and_differ_in_forks(open_engine):
    keys = []

    def node(state, ctx):
        def pay(key):
            assert ctx.idempotency_key("pay") == key
            keys.append(key)
            raise OSError

        ctx.effect("pay", pay, ctx.idempotency_key("pay"))

    engine = open_engine(chain(a=(node, {"retry": Retry(tries=2, pause=0)})))
    broken(engine)
    engine.fork("t", to="after")
    engine.fork("t", at=0, to="before")
    for thread in ("t", "after", "before"):
        with pytest.raises(NodeFailed, match="OSError"):
            engine.recover(thread)
    assert keys == [keys[0]] * 6 + [keys[6]] * 2
    assert keys[0] != keys[6]


def test_each_task_and_occurrence_has_its_own_idempotency_key(open_engine):
    def pay(state, ctx):
        return {"log": [ctx.effect("pay", lambda: ctx.idempotency_key("pay")) for _ in range(2)]}

    graph = chain(fan=lambda state: Command(sends=[Send("pay"), Send("pay")]))
    graph.add_node("pay", pay)
    engine = open_engine(graph)
    assert len({key for _ in range(2) for key in engine.run().values["log"]}) == 8


def test_a_fork_taken_during_an_effect_is_in_doubt_and_holds_no_claim(open_engine):
    engine = open_engine(chain(a=lambda s, ctx: ctx.effect("pay", ctx.context) and None))
    engine.run(thread="t", context=lambda: engine.log.fork("t", to="fork").status.value)
    assert engine.state("fork").status == "crashed"
    assert engine.recover("fork", context=int).interrupts[0].kind == "effect"


def test_an_argument_or_result_that_cannot_be_stored_is_refused(acting, open_engine):
    with pytest.raises(eg.InvalidValue, match="call of effect 'pay' in node 'a'"):
        open_engine(chain(a=acting(World(), client=object()))).run()
    with pytest.raises(eg.InvalidValue, match="result of effect 'pay' in node 'a'"):
        open_engine(chain(a=acting(lambda x: object()))).run()


def test_an_async_function_needs_aeffect(open_engine):
    with pytest.raises(NodeFailed, match="aeffect"):
        open_engine(chain(a=lambda s, ctx: ctx.effect("nap", asyncio.sleep, 0))).run()


def test_arguments_taken_from_state_or_repeated_are_stored_once(open_engine):
    def node(state, ctx):
        ctx.effect("see", lambda *_: None, [{"n": 0}, *state["log"]], "PROMPT" + "." * 300)
        return {"log": [{"text": f"<{ctx.step}>"}]}

    graph = chain(a=node)
    graph.add_conditional_edges("a", lambda state: "a" if len(state["log"]) < 20 else END)
    engine = open_engine(graph)
    log = engine.run(thread="t").values["log"]
    calls = [each.args for each in engine.log.effects("t")]
    assert calls == [[[{"n": 0}, *log[:n]], "PROMPT" + "." * 300] for n in range(20)]
    stored = events_text(engine.log)
    assert (stored.count("<3>"), stored.count("PROMPT")) == (1, 1)


@dataclass
class Reply:
    usage: Usage


def test_usage_is_counted_once_and_a_budget_pauses_before_the_next_call(open_engine):
    def node(state, ctx):
        for _ in range(3):
            ctx.effect("model", lambda: Reply(Usage(6, 4)), returns=Reply)

    engine, mine = open_engine(chain(s=chain(a=node))), eg.UsageAccumulator()
    paused = engine.run(thread="t", token_budget=15, usage=mine)
    assert (paused.status, paused.usage.total_tokens) == ("budget_exhausted", 20)
    assert engine.resume("t", usage=mine).usage == Usage(18, 12) == mine.usage


def test_an_interceptor_may_supply_the_result(acting, open_engine):
    @contextmanager
    def canned(call):
        call.supply([call.key, call.arguments["args"]])
        yield

    pay = World()
    result = open_engine(chain(a=acting(pay))).run({"x": 1}, interceptors=[canned])
    assert (result.values["log"], pay.calls) == ([["pay", [1]]], [])


def test_a_budget_pause_inside_an_effect_leaves_no_doubt(open_engine):
    def node(state, ctx):
        ctx.effect("tool", lambda: ctx.effect("model", Reply, Usage(1), returns=Reply) and None)

    engine = open_engine(chain(a=node))
    assert engine.run(thread="t", token_budget=0).status == "budget_exhausted"
    assert engine.resume("t").status == "completed"


def test_a_subgraph_is_not_run_again_because_a_reducer_refused_its_result(open_engine):
    pay, bug = World(), World(OSError)
    inner = chain(a=lambda state, ctx: {"x": ctx.effect("pay", pay)})
    schema = {"x": eg.Channel(reducer=lambda old, new: bug() and new)}
    engine = open_engine(chain(schema, s=inner))
    with pytest.raises(NodeFailed, match="reducer"):
        engine.run(thread="t")
    assert (engine.recover("t").values, len(pay.calls)) == ({"x": 1}, 1)


def test_an_effect_in_flight_ends_although_another_branch_has_ended_the_node(open_engine):
    pay = World()

    async def node(state, ctx):
        began, failed = asyncio.Event(), asyncio.Event()

        async def slow():
            began.set()
            await failed.wait()
            await asyncio.sleep(0.02)
            return pay()

        async def other():
            if ctx.attempt == 1:
                await began.wait()
                failed.set()
                raise OSError

        return {"x": await asyncio.gather(ctx.aeffect("pay", slow), other())}

    result = open_engine(chain(a=(node, {"retry": Retry(pause=0)}))).run()
    assert (result.values["x"], len(pay.calls)) == ([1, None], 1)


def test_a_cancelled_run_still_saves_the_result_of_a_quick_sync_effect(open_engine):
    control = eg.RunControl()

    def pay():
        control.cancel()
        time.sleep(0.05)
        return "paid"

    async def node(state, ctx):
        return {"x": await ctx.aeffect("pay", pay)}

    engine = open_engine(chain(a=node))
    broken(engine, eg.RunCancelled, control=control)
    assert engine.recover("t").values["x"] == "paid"


def test_no_effect_runs_unless_its_start_is_stored(open_engine):
    pay = World()
    graph = chain(fan=lambda state: Command(sends=[Send("pay", {"x": n}) for n in range(40)]))
    graph.add_node("pay", lambda state, ctx: {"log": ctx.effect("pay", pay, state["x"])})
    engine = open_engine(graph)
    store = store_of(engine.log)
    append, fill = store.append, World(None, None, eg.StorageError("the disk is full"))

    def slow_disk(batch):
        time.sleep(0.002)
        return fill() and append(batch)

    store.append = slow_disk
    with pytest.raises(eg.StorageError, match="full"):
        engine.run(thread="t")
    assert set(pay.calls) <= {tuple(effect.args) for effect in engine.log.effects("t")}


def test_a_filtered_list_from_state_is_not_stored_again_at_each_call(open_engine):
    def node(state, ctx):
        ctx.effect("see", lambda items: None, items=state["log"][:1] + state["log"][2:])
        return {"log": [{"text": f"<{ctx.step}>" * 30}]}

    graph = chain(a=node)
    graph.add_conditional_edges("a", lambda state: "a" if len(state["log"]) < 40 else END)
    engine = open_engine(graph)
    engine.run(thread="t")
    assert events_text(engine.log).count("<9>" * 30) == 1


@pytest.mark.parametrize(("answer", "calls", "log"), [("retry", 2, [2]), ({"result": 7}, 1, [7])])
def test_a_function_that_may_have_acted_is_asked_about_and_not_retried(
    open_engine, acting, answer, calls, log
):
    world = World(eg.InDoubt("no reply in 5 s"))
    engine = open_engine(chain(a=(acting(world), {"retry": Retry(tries=3)})))
    (question,) = engine.run({"x": 1}, thread="t").interrupts
    assert (question.kind, question.value["reason"]) == ("effect", "no reply in 5 s")
    assert len(world.calls) == 1
    assert engine.resume("t", answer).values["log"] == log
    assert len(world.calls) == calls


def test_a_repeatable_function_that_may_have_acted_only_fails(open_engine, acting):
    engine = open_engine(chain(a=acting(World(eg.InDoubt("no reply")), repeatable=True)))
    with pytest.raises(NodeFailed, match="no reply"):
        engine.run({"x": 1}, thread="t")
    assert engine.recover("t").values["log"] == [2]


def test_each_effect_is_logged_with_the_kind_that_its_maker_gave(open_engine):
    def look_up(ctx: eg.Context) -> str:
        return ctx.effect("tool:inner", lambda model_request: "x", model_request={"messages": []})

    provider = ScriptedProvider([ToolCall("look_up", {}, "c1"), "done"])
    engine, seen = open_engine(create_react_graph(provider, [look_up])), []
    watch = [lambda call: nullcontext(seen.append(call.kind))]
    engine.run({"messages": "hi"}, thread="t", interceptors=watch)
    kinds = [effect.kind for effect in engine.log.effects("t")]
    assert kinds == seen == ["model", "tool", "plain", "model"]
    assert len(list(model_calls(engine.log, "t"))) == 2


@pytest.mark.parametrize(
    ("key", "kwargs", "kind"),
    [
        ("model", {"model_request": {"messages": {"$": "tuple", "v": []}}}, "model"),
        ("tool:ask#0/model", {"model_request": {"messages": {"$": "tuple", "v": []}}}, "model"),
        ("tool:pay", {}, "tool"),
        ("tool:pay#0/agent:clerk", {}, "agent"),
        ("tool:pay#0/charge", {}, "plain"),
        ("order", {"model_request": "sedan"}, "plain"),
        ("ask", {"model_request": {"messages": [{"role": "user"}]}}, "plain"),
    ],
)
def test_the_kind_of_a_format_1_effect_is_inferred(key, kwargs, kind):
    assert format_1_kind(key, {"args": [], "kwargs": kwargs}) == kind


def test_replay_takes_a_plain_effect_for_no_model_call_whatever_its_arguments(open_engine):
    def ordering(model):
        return chain(a=lambda s, ctx: ctx.effect("order", lambda **_: None, model_request=model))

    engine = open_engine(ordering("sedan"))
    engine.run(thread="t")
    assert replay(ordering("van"), engine.log, "t").divergence.kind == "effect"
