"""What a node may rely on when it runs again: the same branches, winners and answers."""

import asyncio
import enum
import gc
import itertools
import json
import random
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from urllib.error import HTTPError, URLError

import httpx
import pydantic
import pytest

import eventgraph as eg
from eventgraph import NodeFailed, Retry
from eventgraph.agents import TypedAgent
from eventgraph.debug import replay, what_if
from eventgraph.models import ScriptedProvider, call_model
from tests.engines import chain


def what_if_on(graph, log, thread, **change):
    with eg.Engine(graph, log) as engine:
        return what_if(engine, thread, **change)


# The engine's own errors stick.


@pytest.mark.parametrize("nested", [False, True])
def test_a_task_that_swallows_effect_changed_fails_and_does_no_more(open_engine, nested):
    amounts, done = [5], []

    def node(state, ctx):
        def pay():
            with suppress(Exception):
                ctx.effect("pay", done.append, amounts[0])
            if amounts == [5]:
                ctx.interrupt("Go on?")

        ctx.effect("outer", pay) if nested else pay()
        ctx.effect("after", done.append, "after")

    engine = open_engine(chain(n=node))
    engine.run(thread="t")
    amounts[0] = 6
    for call in (lambda: engine.resume("t", True), lambda: engine.recover("t")):
        with pytest.raises(NodeFailed) as failed:
            call()
        assert type(failed.value.__cause__) is eg.EffectChanged
    assert done == [5]


def test_a_task_that_swallows_the_refusal_of_a_result_fails(open_engine):
    def node(state, ctx):
        with suppress(Exception):
            ctx.effect("pay", object)

    with pytest.raises(eg.InvalidValue, match="result of effect 'pay'"):
        open_engine(chain(n=node)).run()


def test_an_effect_that_swallows_a_pause_has_no_result(open_engine):
    def node(state, ctx):
        def ask():
            with suppress(BaseException):
                return ctx.interrupt("Which?")
            return "nobody's"

        return {"x": ctx.effect("ask", ask)}

    engine = open_engine(chain(n=node))
    assert engine.resume(engine.run(), "mine").values["x"] == "mine"


# A pause lets effects in flight finish.


@pytest.mark.parametrize("kind", ["async", "sync", "thread", "nested", "just begun"])
def test_a_question_in_a_task_group_leaves_no_effect_in_doubt(open_engine, kind):
    done, begun, asked = [], threading.Event(), threading.Event()

    def work():
        begun.set()
        assert asked.wait(30)
        threading.Event().wait(0.05)
        done.append(1)

    async def node(state, ctx):
        async def awork():
            await asyncio.to_thread(work)
            if kind == "nested":
                ctx.progress("nearly")
                await ctx.aeffect("inner", int)

        async def approve():
            if kind != "just begun":
                await asyncio.to_thread(begun.wait, 30)
            try:
                ctx.interrupt("Refund?")
            finally:
                asked.set()

        async with asyncio.TaskGroup() as group:
            if kind == "thread":
                group.create_task(asyncio.to_thread(ctx.effect, "work", work))
            else:
                group.create_task(ctx.aeffect("work", work if kind == "sync" else awork))
            group.create_task(approve())

    graph = chain(n=node)
    engine = open_engine(graph)
    assert (engine.resume(engine.run(thread="t"), True).status, done) == ("completed", [1])
    assert replay(graph, engine.log, "t").ok


def test_a_time_out_still_ends_a_pausing_task(open_engine):
    async def node(state, ctx):
        async def approve():
            ctx.interrupt("Refund?")

        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.aeffect("hang", asyncio.Event().wait))
            group.create_task(approve())

    with pytest.raises(NodeFailed, match="timed out"):
        open_engine(chain(n=(node, {"timeout": 0.2}))).run()


# A caught failure is part of the record.


class Declined(Exception):
    def __init__(self, code, *, card):
        super().__init__(f"declined with {code}")
        self.code, self.card, self.client = code, card, object()


class Crash(BaseException):
    pass


def raising(error, calls):
    def function():
        calls.append("card")
        raise error

    return function


def facts(error):
    names = ("args", "code", "card", "errno", "filename", "returncode", "pos", "start")
    members = [facts(each) for each in getattr(error, "exceptions", ())]
    return type(error), str(error), [repr(getattr(error, name, None)) for name in names], members


@pytest.mark.parametrize(
    "error",
    [
        Declined(51, card={"last": (4, 2)}),
        KeyError("k"),
        FileNotFoundError(2, "No such file", "a.txt"),
        ConnectionError("down"),
        subprocess.CalledProcessError(3, ["pay"]),
        json.JSONDecodeError("bad", "{", 1),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        ExceptionGroup("both", [KeyError("k"), OSError(5, "io")]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_caught_failure_is_raised_again_as_it_was(open_engine, error):
    calls, seen = [], []

    def node(state, ctx):
        try:
            ctx.effect("card", raising(error, calls))
        except Exception as caught:
            seen.append(facts(caught))
        ctx.interrupt("Ship it?")

    graph = chain(n=node)
    engine = open_engine(graph)
    engine.resume(engine.run(thread="t"), True)
    assert replay(graph, engine.log, "t").ok
    assert (calls, seen) == (["card"], [facts(error)] * 4)


def refused_by_a_server():
    httpx.Response(402, request=httpx.Request("GET", "http://shop.test")).raise_for_status()


def refused_by_pydantic():
    pydantic.TypeAdapter(int).validate_python("five")


def refused_by_a_class_that_goes():
    class Fleeting(LookupError):
        pass

    raise Fleeting(object())


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (refused_by_a_server, httpx.HTTPStatusError),
        (refused_by_pydantic, pydantic.ValidationError),
        (refused_by_a_class_that_goes, LookupError),
    ],
)
def test_an_error_that_is_not_plain_data_is_still_caught(open_engine, function, kind):
    names = []

    def node(state, ctx):
        try:
            ctx.effect("call", function)
        except kind as error:
            names.append(type(error).__name__)
        ctx.interrupt("Go on?")

    engine = open_engine(chain(n=node))
    asked = engine.run()
    gc.collect()
    engine.resume(asked, True)
    assert names == [names[0]] * 2


@pytest.mark.parametrize("trouble", [OSError, Crash])
@pytest.mark.parametrize("where", ["node", "effect"])
def test_a_fallback_is_kept_after_a_retry_or_a_crash(open_engine, trouble, where):
    calls, troubles = [], [trouble()]

    def flaky():
        if troubles:
            raise troubles.pop()

    def node(state, ctx):
        try:
            ctx.effect("card", raising(Declined(51, card=1), calls))
        except Declined:
            ctx.effect("transfer", calls.append, "transfer")
            flaky() if where == "node" else ctx.effect("mail", flaky, repeatable=True)

    engine = open_engine(chain(n=(node, {"retry": Retry(2, pause=0)})))
    with suppress(Crash):
        engine.run(thread="t")
    assert (engine.ensure(thread="t").status, calls) == ("completed", ["card", "transfer"])


@pytest.mark.parametrize("how", ["cleanup", "wrapped", "implicit", "gathered"])
def test_a_failure_that_ended_the_attempt_runs_again(open_engine, how):
    failed = set()

    async def once(name):
        if name not in failed:
            failed.add(name)
            raise OSError(name)

    async def node(state, ctx):
        try:
            names = "abc" if how == "gathered" else "a"
            await asyncio.gather(*(ctx.aeffect("call", once, name) for name in names))
        except OSError as error:
            if how == "implicit":
                raise ValueError("no")  # noqa: B904
            if how != "gathered":
                await ctx.aeffect("cleanup", int)
            if how == "wrapped":
                raise ValueError("no") from error
            raise

    assert open_engine(chain(n=(node, {"retry": Retry(2, pause=0)}))).run().status == "completed"


def test_fresh_discards_a_caught_failure_and_the_error_says_so(open_engine):
    troubles = [OSError()]

    def call():
        if troubles:
            raise troubles.pop()

    def node(state, ctx):
        with suppress(OSError):
            return ctx.effect("call", call)
        raise ValueError("gave up")

    engine = open_engine(chain(n=node))
    with pytest.raises(NodeFailed) as failed:
        engine.run(thread="t")
    assert "fresh=['call']" in failed.value.__notes__[0]
    assert engine.recover("t", fresh=["call"]).status == "completed"


def test_a_what_if_gets_the_failure_that_its_source_caught(open_engine):
    calls = []

    def node(state, ctx):
        try:
            ctx.effect("card", raising(Declined(51, card=1), calls))
        except Declined as error:
            return {"log": [error.code, state["x"]]}

    graph = chain(n=node)
    engine = open_engine(graph)
    engine.run({"x": 1}, thread="t")
    tried = what_if_on(graph, engine.log, "t", at=0, values={"x": 2})
    assert (engine.state(tried.thread).values["log"], calls) == ([51, 2], ["card"])


# An answer holds for what the person saw.


@pytest.mark.parametrize("second", ["Refund 10", "Refund 900"])
def test_a_question_is_asked_again_only_if_an_effect_before_it_changed(open_engine, second):
    model, day = ScriptedProvider(["Refund 10", second]), ["Monday"]

    def node(state, ctx):
        draft = call_model(ctx, model, f"It is {day[0]}.").message.content
        return {"x": ctx.interrupt("Send it?", returns=bool) and draft}

    graph = chain(n=node)
    engine = open_engine(graph)
    asked = engine.run(thread="t")
    day[0] = "a later day of the week"
    result = engine.resume(asked, True)
    if second != "Refund 10":
        assert "'model' has run again" in result.interrupts[0].refusal
        with pytest.raises(eg.InvalidResume):
            engine.resume(asked, True)
        result = engine.resume(result, True)
    assert result.values["x"] == second
    assert replay(graph, engine.log, "t").ok


def test_an_effect_after_the_question_may_change(open_engine):
    def node(state, ctx):
        ctx.interrupt("Go?")
        assert ctx.effect("try", int, ctx.attempt, repeatable=True) == 2

    engine = open_engine(chain(n=(node, {"retry": Retry(2, pause=0)})))
    assert engine.resume(engine.run(), True).status == "completed"


# Concurrent calls find their own results, which come back in the order in which they ended.


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("arguments", ["equal", "own", "keyed"])
@pytest.mark.sampled
def test_branches_keep_their_results_in_any_order(open_engine, seed, arguments):
    rng, uploads = random.Random(seed), []

    async def node(state, ctx):
        async def branch(name):
            await asyncio.sleep(rng.random() / 100)
            if arguments == "equal":
                await ctx.aeffect("download", str, name)
                await asyncio.sleep(rng.random() / 100)
            args = {"equal": [], "own": [name], "keyed": [name, ctx.idempotency_key("up")]}
            return await ctx.aeffect(
                "up", lambda *_: uploads.append(name) or name, *args[arguments]
            )

        links = await asyncio.gather(*map(branch, "abcd"))
        ctx.interrupt("Save?")
        return {"x": links}

    graph = chain(n=node)
    engine = open_engine(graph)
    assert engine.resume(engine.run(thread="t"), True).values["x"] == list("abcd")
    assert sorted(uploads) == list("abcd")
    assert replay(graph, engine.log, "t").ok


def test_a_branch_whose_arguments_changed_is_refused(open_engine):
    amounts = [1, 2]

    async def node(state, ctx):
        await asyncio.gather(*(ctx.aeffect("pay", int, amount) for amount in amounts))
        ctx.interrupt("Done?")

    engine = open_engine(chain(n=node))
    asked = engine.run()
    amounts[1] = 3
    with pytest.raises(NodeFailed, match="EffectChanged"):
        engine.resume(asked, True)


@pytest.mark.parametrize("on", ["loop", "threads"])
def test_a_race_has_the_same_winner_after_a_pause_in_replay_and_in_a_what_if(open_engine, on):
    winners, has_won, is_asked = [], threading.Event(), threading.Event()

    def offer(name):
        if name == "barge":
            is_asked.set()
        assert (has_won if name == "barge" else is_asked).wait(30)
        return name

    def finish(ctx, winner):
        winners.append(winner)
        ctx.interrupt("Collected?")

    async def on_loop(state, ctx):
        offers = [asyncio.create_task(ctx.aeffect("ask", offer, n)) for n in ("barge", "van")]
        (first,), _ = await asyncio.wait(offers, return_when=asyncio.FIRST_COMPLETED)
        has_won.set()
        await asyncio.gather(*offers)
        finish(ctx, first.result())

    def on_threads(state, ctx):
        with ThreadPoolExecutor(2) as pool:
            offers = [pool.submit(ctx.effect, "ask", offer, n) for n in ("barge", "van")]
            first = next(as_completed(offers))
            has_won.set()
        finish(ctx, first.result())

    graph = chain(n=on_loop if on == "loop" else on_threads)
    engine = open_engine(graph)
    engine.resume(engine.run(thread="t"), True)
    assert replay(graph, engine.log, "t").ok
    tried = what_if_on(graph, engine.log, "t", at=0, values={"x": 2})
    engine.resume(tried.thread, True)
    assert winners == ["van"] * 6


def test_branches_keep_their_answers_and_idempotency_keys_in_any_order(open_engine):
    order, keys = ["a", "b"], []

    def send(name, headers):
        keys.append((name, headers["key"]))
        if len(keys) <= 2:
            raise OSError

    async def node(state, ctx):
        async def branch(name):
            headers = {"key": ctx.idempotency_key("send")}
            await ctx.aeffect("send", send, name, headers)

        async def ask(name):
            return name, ctx.interrupt(name)

        if ctx.attempt == 2:
            order.reverse()
        await asyncio.gather(*map(branch, order))
        return {"x": dict(await asyncio.gather(*map(ask, order)))}

    engine = open_engine(chain(n=(node, {"retry": Retry(3, pause=0)})))
    second = engine.resume(engine.run(), "B")
    order.reverse()
    result = engine.resume(second, "A")
    assert result.values["x"] == {"a": "A", "b": "B"}
    assert (len(keys), len(set(keys)), len({key for _, key in keys})) == (4, 2, 2)


def test_a_cancelled_loser_that_runs_again_does_not_win(open_engine):
    winners = []

    async def barge():
        if not winners:
            await asyncio.Event().wait()
        return "barge"

    async def node(state, ctx):
        async def van():
            await asyncio.sleep(0.1)
            return await ctx.aeffect("van", str, "van")

        offers = [*map(asyncio.create_task, [ctx.aeffect("barge", barge, repeatable=True), van()])]
        (first,), (loser,) = await asyncio.wait(offers, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        await asyncio.wait([loser])
        winners.append(first.result())
        ctx.interrupt("Collected?")

    graph = chain(n=node)
    engine = open_engine(graph)
    engine.resume(engine.run(thread="t"), True)
    assert replay(graph, engine.log, "t").ok
    assert winners == ["van"] * 3


def test_subagents_in_branches_keep_their_reports_and_the_answer_after_them(tmp_path):
    order, serial, log = ["a", "b"], itertools.count(), eg.Log(tmp_path / "agents.db")
    model = ScriptedProvider(itertools.repeat(lambda request: f"report {next(serial)}"))
    clerk = TypedAgent("clerk", "Reports.", input=str, output=str).bind(model, log)
    seen = []

    async def node(state, ctx):
        outcomes = await asyncio.gather(*(clerk.arun(name, context=ctx) for name in order))
        seen.append({name: each.report for name, each in zip(order, outcomes, strict=True)})
        ctx.interrupt("File them?")

    graph = chain(n=node)
    with log, eg.Engine(graph, log) as engine:
        asked = engine.run(thread="t")
        engine.fork("t", to="fork")
        order.reverse()
        assert engine.resume(asked, True).status == "completed"
        assert engine.resume("fork", True).status == "completed"
        assert replay(graph, log, "t").ok
    assert (seen, next(serial)) == ([seen[0]] * 5, 2)


def test_a_result_that_a_person_gave_does_not_overtake_a_recorded_one(open_engine):
    async def node(state, ctx):
        won = asyncio.Event()

        async def lost():
            await won.wait()
            raise eg.InDoubt("No reply.")

        async def offer(name, function):
            await ctx.aeffect(name, function)
            order.append(name)
            won.set()

        order = []
        await asyncio.gather(offer("barge", lost), offer("van", int))
        return {"x": order}

    engine = open_engine(chain(node=node))
    engine.run(thread="t")
    assert engine.resume("t", {"result": 1}).values["x"] == ["van", "barge"]


class Reason(enum.Enum):
    DECLINED = 1


class Refusal(Exception):
    reason = None

    def __init__(self, reason):
        super().__init__("declined")
        self.reason = reason


def status_error():
    request = httpx.Request("GET", "http://127.0.0.1/")
    return httpx.HTTPStatusError("no", request=request, response=httpx.Response(402))


def falling_back(make_error, is_final, paid):
    def card():
        raise make_error()

    def node(state, ctx):
        try:
            ctx.effect("card", card)
        except Exception as error:
            way = "transfer" if is_final(error) else "invoice"
            ctx.effect(way, paid.append, way)
        ctx.interrupt("Ship it?")

    return chain(pay=node)


@pytest.mark.parametrize(
    ("make_error", "is_final"),
    [
        (lambda: Refusal(Reason.DECLINED), lambda e: e.reason is Reason.DECLINED),
        (lambda: ValueError(Reason.DECLINED), lambda e: e.args[0] is Reason.DECLINED),
        (status_error, lambda e: e.response.status_code == 402),
        (lambda: HTTPError("u", 402, "no", {}, None), lambda e: e.code == 402),
        (
            lambda: URLError(ConnectionRefusedError(111, "no")),
            lambda e: isinstance(e.reason, ConnectionRefusedError) and e.reason.errno == 111,
        ),
    ],
)
def test_a_caught_error_keeps_what_nodes_choose_by(make_error, is_final, open_engine):
    paid = []
    engine = open_engine(falling_back(make_error, is_final, paid))
    assert (engine.resume(engine.run(), True).status, paid) == ("completed", ["transfer"])


def test_an_attribute_that_was_lost_pays_no_second_way(open_engine):
    paid = []
    engine = open_engine(falling_back(lambda: Refusal(object()), lambda e: e.reason, paid))
    with pytest.raises(NodeFailed, match="performed effect 'transfer', and now calls 'invoice'"):
        engine.resume(engine.run(thread="t"), True)
    assert paid == ["transfer"]
    assert engine.recover("t", fresh=["transfer"]).status == "completed"
    assert paid == ["transfer", "invoice"]


def test_a_pause_does_not_wait_for_ever_for_a_repeatable_effect_that_was_cancelled(open_engine):
    async def node(state, ctx):
        began = asyncio.Event()

        async def heartbeat():
            began.set()
            await asyncio.Event().wait()

        beating = asyncio.create_task(ctx.aeffect("heartbeat", heartbeat, repeatable=True))
        await began.wait()
        try:
            ctx.interrupt("Go on?")
        finally:
            beating.cancel()

    assert open_engine(chain(a=node)).run().interrupt_value == "Go on?"


def test_a_failure_that_its_branch_wrapped_runs_again_whatever_other_branches_did(open_engine):
    calls = []

    async def node(state, ctx):
        failed = asyncio.Event()

        async def flaky():
            calls.append("flaky")
            if len(calls) == 1:
                raise ConnectionError

        async def wrapping():
            try:
                await ctx.aeffect("flaky", flaky)
            except ConnectionError:
                raise RuntimeError("wrapped")  # noqa: B904
            finally:
                failed.set()

        async def other():
            await failed.wait()
            await ctx.aeffect("other", asyncio.sleep, 0)

        for error in filter(
            None, await asyncio.gather(wrapping(), other(), return_exceptions=True)
        ):
            raise error

    engine = open_engine(chain(a=(node, {"retry": Retry(tries=2, pause=0)})))
    assert (engine.run().status, calls) == ("completed", ["flaky", "flaky"])
