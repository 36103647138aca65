"""A function as an effect: what is logged of it, and its retries and time-outs."""

import asyncio
import inspect
import threading
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest

import eventgraph
from eventgraph import (
    EffectChanged,
    Engine,
    InvalidArgument,
    Limits,
    NodeFailed,
    Retry,
    step,
    workflow,
)
from eventgraph.debug import replay
from tests.processes import die, run_until_killed

AT_ONCE = Retry(tries=3, pause=0)


def _arguments(engine):
    return {effect.key: effect.kwargs for effect in engine.log.effects("t")}


def test_a_step_looks_like_its_function():
    async def look(city: str, *, days: int = 1) -> str:
        """The weather."""
        return city * days

    wrapped = step(timeout=1)(look)
    assert inspect.iscoroutinefunction(wrapped)
    assert inspect.signature(wrapped) == inspect.signature(look)
    assert (wrapped.__name__, wrapped.__doc__) == ("look", "The weather.")
    assert asyncio.run(wrapped("a", days=2)) == "aa"


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"retry": 3}, "Give a Retry"),
        ({"retry": Retry(fresh="x")}, "only a node"),
        ({"timeout": 0}, "positive"),
        ({"name": ""}, "text"),
        ({"omit": ["tokn"]}, "token"),
    ],
)
def test_bad_options_are_refused_where_the_step_is_defined(options, advice):
    with pytest.raises(InvalidArgument, match=advice):
        step(**options)(lambda token: None)


def test_a_generator_is_refused():
    with pytest.raises(InvalidArgument, match="generator"):
        step(lambda: (yield))


def test_arguments_are_logged_by_name_without_objects_clients_or_omitted_ones(open_engine):
    RunContext = dataclass(
        type(
            "RunContext", (), {"__module__": "pydantic_ai.tools", "__annotations__": {"deps": str}}
        )
    )
    lock = threading.Lock()

    @dataclass
    class Shop:
        secret: str

        @step(omit=["token"])
        def pay(self, ctx, clients, token, *rest, returns, **extra):
            return (self.secret, ctx.deps, clients["a"], token) == ("s3", "d3", lock, "t0k")

    @workflow
    def flow():
        return Shop("s3").pay(RunContext("d3"), {"a": lock, "b": 1}, "t0k", 7, returns=8, key=9)

    engine = open_engine(flow)
    assert engine.run(thread="t").values["result"] is True
    assert _arguments(engine) == {
        "Shop.pay": {
            "self": "<Shop>",
            "ctx": "<RunContext>",
            "clients": {"a": "<lock>", "b": 1},
            "token": "<str>",
            "rest": (7,),
            "returns": 8,
            "extra": {"key": 9},
        }
    }


def test_data_past_a_limit_is_refused_and_not_left_out(open_engine):
    @dataclass
    class Page:
        text: str

    send = step(lambda page: None)
    flow = workflow(limits=Limits(value_size=500))(lambda: send(Page("x" * 600)))
    with pytest.raises(eventgraph.LimitExceeded):
        open_engine(flow).run()


def test_other_arguments_after_a_pause_are_refused(open_engine):
    pay, amounts = step(name="pay")(lambda amount: amount), count()
    engine = open_engine(workflow(lambda: [pay(next(amounts)), eventgraph.interrupt("Go?")]))
    with pytest.raises(NodeFailed) as raised:
        engine.resume(engine.run(), True)
    assert isinstance(raised.value.__cause__, EffectChanged)


def test_two_steps_of_one_name_keep_their_own_results_in_any_order(open_engine):
    def mail():
        def send(to):
            return "mailed"

        return step(send)

    def post():
        def send(to):
            return "posted"

        return step(send)

    order = [mail(), post()]

    @workflow
    def flow():
        sent = [send("Ann") for send in order]
        eventgraph.interrupt("Go?")
        return sent

    asked = open_engine(flow).run()
    order.reverse()
    assert open_engine(flow).resume(asked, True).values["result"] == ["posted", "mailed"]


def test_a_caught_failure_takes_the_same_branch_after_a_pause_and_in_replay(any_engine):
    tried = []

    @step(retry=AT_ONCE)
    def card():
        tried.append(1)
        raise ConnectionError("declined")

    @workflow
    def checkout():
        try:
            paid = card()
        except ConnectionError as error:
            paid = f"transfer, as {error}"
        eventgraph.interrupt("Ship?")
        return paid

    engine = any_engine(checkout)
    assert engine.resume(engine.run(thread="t"), True).values["result"] == "transfer, as declined"
    assert len(tried) == 3
    assert replay(checkout, engine.log, "t").ok


def test_a_sync_workflow_awaits_steps_on_a_loop_of_its_own(open_engine):
    ran = []

    @step
    def inner(n):
        ran.append(n)
        return n * 2

    @step
    async def outer(n):
        return await asyncio.to_thread(inner, n) + inner(n + 10)

    async def both():
        return await asyncio.gather(outer(1), outer(2))

    flow = workflow(lambda: [asyncio.run(both()), eventgraph.interrupt("Go?")][0])
    engine = open_engine(flow)
    assert engine.resume(engine.run(thread="t"), True).values["result"] == [24, 28]
    assert sorted(ran) == [1, 2, 11, 12]
    assert replay(flow, engine.log, "t").ok


def test_tries_share_an_idempotency_key_and_recover_grants_them_all_again(any_engine):
    keys = []

    @step(retry=AT_ONCE)
    async def pay(amount):
        keys.append((eventgraph.idempotency_key("pay"), eventgraph.idempotency_key("other")))
        if len(keys) < 6:
            raise OSError("down")
        return amount

    @workflow
    async def flow():
        return [await pay(1), await pay(2)]

    engine = any_engine(flow)
    with pytest.raises(NodeFailed, match="down"):
        engine.run(thread="t")
    assert len(keys) == 3
    assert engine.recover("t").values["result"] == [1, 2]
    assert keys[:6] == [keys[0]] * 6
    assert len({*keys[0], *keys[6]}) == 4
    assert replay(flow, engine.log, "t").ok


def test_a_retry_repeats_only_the_inner_steps_that_are_repeatable_or_failed(open_engine):
    ran = []

    def noting(name, fails_at=(), **options):
        @step(name=name, **options)
        def note():
            ran.append(name)
            if ran.count(name) in fails_at:
                raise OSError(name)

        return note

    charge, look = noting("charge", [1], retry=AT_ONCE), noting("look", repeatable=True)
    ship = noting("ship", [1, 2])
    order = step(retry=AT_ONCE)(lambda: [charge(), charge(), look(), ship()])
    assert open_engine(workflow(order)).run().status == "completed"
    assert ran == ["charge"] * 3 + ["look", "ship"] * 3


def _flaky(tally, dies_at):
    @step(repeatable=True, retry=Retry(tries=4, pause=0))
    def fetch():
        with Path(tally).open("a") as file:
            file.write("x")
        if len(Path(tally).read_text()) == dies_at:
            die()
        raise OSError("down")

    return workflow(name="flaky")(lambda: fetch())


def die_in_the_third_try(db, tally):
    Engine(_flaky(tally, 3), db).run(thread="t")


def test_the_count_of_tries_outlives_a_crash(db, tmp_path):
    run_until_killed(die_in_the_third_try, db, tally := tmp_path / "tally")
    with Engine(_flaky(tally, None), db) as engine, pytest.raises(NodeFailed, match="down"):
        engine.recover("t")
    assert len(tally.read_text()) == 5  # Four tries, and the one that the crash cut short.


def test_a_pause_between_tries_is_not_waited_again_and_ends_with_the_run(open_engine):
    control, tried = eventgraph.RunControl(), []

    def is_worth_it(error):
        control.cancel()
        return True

    @step(retry=Retry(pause=3600, max_pause=3600, when=is_worth_it))
    def fetch():
        tried.append(1)
        return 1 / (len(tried) - 1)

    engine = open_engine(workflow(fetch))
    with pytest.raises(eventgraph.RunCancelled):
        engine.run(thread="t", control=control)
    assert engine.recover("t").values["result"] == 1


@pytest.fixture
def released():
    """An event for a function to hang on, until the test has ended."""
    yield (event := threading.Event())
    event.set()


def _hanging(kind, released, **options):
    def hang() -> int:
        released.wait()

    async def ahang() -> int:
        await asyncio.Event().wait()

    return step(name="hang", timeout=0.01, **options)(hang if kind == "sync" else ahang)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_step_that_times_out_is_in_doubt_and_is_not_retried(open_engine, released, kind):
    flow = workflow(_hanging(kind, released, retry=AT_ONCE))
    asked = open_engine(flow).run(thread="t")
    assert asked.interrupt_value["reason"] == "Step 'hang' timed out after 0.01 s."
    engine = open_engine(flow)
    assert engine.resume(asked, {"result": 7}).values["result"] == 7
    assert list(_arguments(engine)) == ["hang"]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_repeatable_step_that_times_out_is_retried_and_then_raises(open_engine, released, kind):
    engine = open_engine(workflow(_hanging(kind, released, repeatable=True, retry=AT_ONCE)))
    with pytest.raises(NodeFailed, match="TimeoutError"):
        engine.run(thread="t")
    assert list(_arguments(engine)) == ["hang", "hang~try2", "hang~try3"]


def test_a_time_out_leaves_the_unrepeatable_step_inside_in_doubt(open_engine):
    charged = []

    @step
    async def charge():
        charged.append(1)
        await asyncio.Event().wait()

    @step(repeatable=True, retry=AT_ONCE, timeout=0.01)
    async def order():
        return await asyncio.shield(charge())

    asked = open_engine(workflow(order)).run()
    assert asked.interrupt_value["effect"] == "order#0/charge"
    assert len(charged) <= 1


def test_a_function_that_has_timed_out_can_call_no_further_step(open_engine, released):
    charged, ended = [], threading.Event()
    charge = step(lambda: charged.append(1))

    @step(repeatable=True, timeout=0.01)
    def slow():
        released.wait()
        try:
            charge()
        finally:
            ended.set()

    @workflow
    def flow():
        with pytest.raises(TimeoutError):
            slow()
        released.set()
        ended.wait()

    assert open_engine(flow).run().status == "completed"
    assert charged == []


@pytest.mark.parametrize(
    ("drift", "reason"), [("prompt", "other arguments"), ("path", "no longer makes"), (None, None)]
)
def test_a_recorded_reply_that_goes_unused_is_warned_of_once(open_engine, caplog, drift, reason):
    ask, clock = step(name="ask", repeatable=True)(lambda prompt: prompt), count()

    @workflow
    def flow():
        tick = next(clock)
        for _ in range(2 - tick if drift == "path" else 2):
            ask(tick if drift == "prompt" else eventgraph.now())
        eventgraph.interrupt("Go?")

    engine = open_engine(flow)
    engine.resume(engine.run(), True)
    assert [reason in message for message in caplog.messages] == [True] * bool(drift)


def test_a_question_in_one_step_lets_the_others_of_its_task_group_finish(open_engine):
    sent = []

    @step
    async def send(begun, asked):
        begun.set()
        await asked.wait()
        sent.append(1)

    @step
    async def confirm(begun, asked):
        await begun.wait()
        asked.set()
        return eventgraph.interrupt("Go?")

    @workflow
    async def flow():
        begun, asked = asyncio.Event(), asyncio.Event()
        if sent:
            begun.set()
        async with asyncio.TaskGroup() as group:
            group.create_task(send(begun, asked))
            answer = group.create_task(confirm(begun, asked))
        return answer.result()

    engine = open_engine(flow)
    assert engine.resume(engine.run(), "yes").values["result"] == "yes"
    assert sent == [1]


def test_a_try_that_changes_its_argument_is_still_the_same_call_after_a_pause(open_engine):
    @step(retry=AT_ONCE)
    def drain(items):
        return 1 / items.pop()

    engine = open_engine(workflow(lambda: [drain([2, 0]), eventgraph.interrupt("Go?")][0]))
    assert engine.resume(engine.run(), True).values["result"] == 0.5


def test_a_result_whose_class_is_not_declared_is_refused_with_the_way_out(open_engine):
    @dataclass
    class Receipt:
        number: int

    with pytest.raises(eventgraph.InvalidValue) as raised:
        open_engine(workflow(step(lambda: Receipt(1)))).run()
    assert "return hint" in raised.value.__notes__[0]
