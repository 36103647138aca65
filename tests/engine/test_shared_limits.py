"""Limits that all threads and processes of a log share."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import pytest

import eventgraph as eg
from eventgraph import Engine, Log, Worker, debug
from eventgraph.agents import create_react_graph, tool
from eventgraph.core.admission import LimitRule, Queue, QueueChange, QueueTicket
from eventgraph.log.access import ledgers_of
from eventgraph.models import Message, Reply, ScriptedProvider, ToolCall, call_model
from tests.engines import chain
from tests.stores import sql
from tests.waiting import until


class Door:
    """A function that notes who is in it, and stays until the door is opened."""

    def __init__(self):
        self.entered, self.most, self._inside = [], 0, 0
        self._lock, self._open = threading.Lock(), threading.Event()
        self.open = self._open.set

    def __call__(self, who=None):
        with self._lock:
            self.entered.append(who)
            self._inside += 1
            self.most = max(self.most, self._inside)
        assert self._open.wait(60)
        with self._lock:
            self._inside -= 1


@pytest.fixture
def door():
    yield (door := Door())
    door.open()


@pytest.fixture
def pool(door):
    with ThreadPoolExecutor(8) as pool:
        yield pool
        door.open()


@pytest.fixture
def log(db):
    with Log(db, durability="normal") as log:
        yield log


def use(log, name="l"):
    return next(limit for limit in log.limits() if limit.name == name)


def calling(function, key="call"):
    return chain(work=lambda state, ctx: {"x": ctx.effect(key, function, ctx.thread)})


@pytest.mark.parametrize("target", [{"steps": "call"}, {"nodes": "work"}])
def test_logs_share_the_places_and_waiters_go_in_order(location, door, pool, target):
    with ExitStack() as stack:
        graph = calling(door)
        engines = [stack.enter_context(Engine(graph, location, durability="normal")) for _ in "ab"]
        log, runs = engines[0].log, []
        log.limit("l", concurrency=1, **target)
        for n in range(5):
            runs.append(pool.submit(engines[n % 2].run, thread=str(n)))
            until(lambda n=n: len(use(log).waiting) == n and door.entered)
        assert (use(log).running, use(log).waiting) == (["0"], list("1234"))
        door.open()
        assert {run.result().status for run in runs} == {"completed"}
        assert (door.entered, door.most) == (list("01234"), 1)
        until(lambda: not use(log).running)
        assert use(log).calls == 5
        assert debug.verify(log).ok
        assert debug.replay(graph, log, "4").ok


def test_async_calls_wait_without_holding_up_their_loop(open_engine):
    inside, most = [], []

    async def call(n):
        inside.append(n)
        most.append(len(inside))
        while len(most) < 3:
            await asyncio.sleep(0.001)
        inside.remove(n)
        return n

    async def work(state, ctx):
        return {"x": await asyncio.gather(*(ctx.aeffect("call", call, n) for n in range(9)))}

    engine = open_engine(chain(work=work))
    engine.log.limit("l", concurrency=3, steps="*")
    assert engine.run().values["x"] == list(range(9))
    assert max(most) == 3


def hold_for_ever(location):
    Engine(calling(lambda _: print("in", flush=True) or sys.stdin.read()), location).run(thread="h")


def test_a_killed_holder_frees_its_place_and_a_killed_waiter_is_not_in_doubt(location, spawn, pool):
    with Engine(calling(str), location, durability="normal") as engine:
        engine.log.limit("l", concurrency=1, steps="call")
        holder = spawn(hold_for_ever, location)
        assert holder.stdout.readline() == "in\n"
        waiter = spawn(wait_for_ever, location)
        until(lambda: use(engine.log).waiting == ["w"])
        run = pool.submit(engine.run, thread="t")
        until(lambda: use(engine.log).waiting == ["w", "t"])
        waiter.kill()
        until(lambda: use(engine.log).waiting == ["t"])
        holder.kill()
        assert run.result().status == "completed"
        assert engine.recover("w").status == "completed"


def wait_for_ever(location):
    Engine(calling(str), location).run(thread="w")


def test_a_holder_lends_its_place_to_one_inner_call_at_a_time(log, door, pool):
    def work(state, ctx):
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(lambda n: ctx.effect("call", door, n), range(3)))

    log.limit("l", concurrency=1, nodes="*", steps="*")
    run = pool.submit(Engine(chain(work=work), log).run)
    until(lambda: len(use(log).waiting) == 2)
    door.open()
    assert (run.result().status, door.most, len(door.entered)) == ("completed", 1, 3)


def test_a_step_may_call_steps_and_other_runs_under_its_own_limit(open_engine):
    def work(state, ctx):
        def outer():
            with ThreadPoolExecutor(1) as threads:
                threads.submit(ctx.effect, "beside", str).result()
            Engine(calling(str), engine.log).run()
            return ctx.effect("inner", str, 1)

        return {"x": ctx.effect("outer", outer)}

    engine = open_engine(chain(work=work))
    engine.log.limit("l", concurrency=1, nodes="*", steps="*")
    assert engine.run().values["x"] == "1"


def crossed(log, **options):
    """Two nodes that each hold one limit, and then want the other's."""
    both, tries = threading.Barrier(2, timeout=60), count()

    def then(key):
        def node(state, ctx):
            if next(tries) < 2:
                both.wait()
            return {"log": [ctx.effect(key, str, key)]}

        return node

    log.limit("a", concurrency=1, nodes="one", steps="a")
    log.limit("b", concurrency=1, nodes="two", steps="b")
    graph = eg.Graph({"log": eg.Channel(list, reducer=eg.append)})
    for name, key in ("one", "b"), ("two", "a"):
        graph.add_node(name, then(key), **options)
        graph.add_edge(eg.START, name)
    return Engine(graph, log)


def test_of_holders_that_want_each_others_limits_one_is_refused(log):
    engine = crossed(log)
    with pytest.raises(eg.NodeFailed, match="would wait for ever for the shared limit"):
        engine.run(thread="t")
    assert engine.recover("t").values["log"] == ["b", "a"]


def test_a_retry_gets_past_a_deadlock(log):
    assert crossed(log, retry=eg.Retry(5, pause=0)).run().values["log"] == ["b", "a"]


def test_a_deadlock_refuses_nobody_who_only_waits_behind_it():
    queue, rules = Queue(), dict.fromkeys("abc", LimitRule(concurrency=1))
    holders = {name: QueueTicket("", 1, [name]) for name in "abc"}
    wants = {"ab": "b", "ba": "a", "ca": "a"}
    waiters = {id: QueueTicket("", 1, [name], within=[id[0]]) for id, name in wants.items()}
    for joined in holders, waiters:
        queue.apply(QueueChange(0, joined=joined))
        verdicts = queue.admit(rules, 0)
    assert (verdicts.admitted, verdicts.deadlocked) == ({}, "ba")


def test_calls_a_minute_and_recorded_calls_take_none(log, clock, pool):
    def work(state, ctx):
        ctx.effect("call", str)
        ctx.interrupt("Go on?")

    engine = Engine(chain(work=work), log)
    log.limit("l", calls_per_minute=2, steps="call")
    paused = [engine.run(), engine.run()]
    third = pool.submit(engine.run, thread="t")
    until(lambda: use(log).waiting == ["t"])
    assert engine.resume(paused[0], True).status == "completed"
    assert (use(log).calls, use(log).waiting) == (2, ["t"])
    clock.move(63)
    assert third.result().status == "interrupted"


def test_tokens_a_minute_count_what_calls_are_likely_to_spend(log, clock, pool):
    reply = Reply(Message("assistant", "Hi"), usage=eg.Usage(300, 100))
    provider = ScriptedProvider([reply] * 4)
    engine = Engine(chain(ask=lambda state, ctx: call_model(ctx, provider, "?") and None), log)
    log.limit("l", tokens_per_minute=1000, models=provider.model or "*")
    runs = [pool.submit(engine.run) for _ in range(4)]
    until(lambda: sum(run.done() for run in runs) == 2 and len(use(log).waiting) == 2)
    assert use(log).tokens == 800
    clock.move(63)
    assert {run.result().status for run in runs} == {"completed"}


def test_a_limit_covers_a_tool_by_its_name(log, door, pool):
    @tool
    def look(n: int) -> str:
        """Look."""
        return str(door(n))

    calls = tuple(ToolCall("look", {"n": n}, str(n)) for n in range(3))
    provider = ScriptedProvider([Message("assistant", "", tool_calls=calls), "Done."])
    log.limit("l", concurrency=2, tools="look")
    run = pool.submit(Engine(create_react_graph(provider, [look]), log).run, {"messages": ["Go"]})
    until(lambda: len(use(log).waiting) == 1 and len(door.entered) == 2)
    door.open()
    assert (run.result().status, door.most) == ("completed", 2)


@pytest.fixture
def taken(log, door, pool):
    """The one place of the step "call" and the node "held" is taken until the door opens."""
    log.limit("l", concurrency=1, steps="call", nodes="held")
    pool.submit(Engine(calling(door), log).run, thread="holder")
    until(lambda: door.entered)


WAITERS = {
    "step": calling(str),
    "node": chain(held=lambda state: None),
    "subgraph": chain(held=chain(inner=lambda state: None)),
}


@pytest.mark.usefixtures("taken")
@pytest.mark.parametrize("graph", WAITERS.values(), ids=WAITERS)
def test_a_waiter_can_be_cancelled_and_goes_when_the_limit_is_removed(
    log, pool, open_engine, graph
):
    engine, control = open_engine(graph, log), eg.RunControl()
    run = pool.submit(engine.run, thread="t", control=control)
    until(lambda: use(log).waiting == ["t"])
    control.cancel()
    assert isinstance(run.exception(), eg.RunCancelled)
    until(lambda: not use(log).waiting)
    run = pool.submit(engine.recover, "t")
    until(lambda: use(log).waiting == ["t"])
    log.remove_limit("l")
    assert run.result().status == "completed"


@pytest.mark.usefixtures("taken")
@pytest.mark.parametrize("graph", WAITERS.values(), ids=WAITERS)
def test_a_worker_that_stops_leaves_its_waiters_to_the_next(log, door, graph):
    engine = Engine(graph, log)
    engine.submit(thread="t")
    with Worker(engine):
        until(lambda: use(log).waiting == ["t"])
    assert log.state("t").status == "safe_point"
    door.open()
    Worker(engine).run(drain=True)
    assert log.state("t").status == "completed"


@pytest.mark.usefixtures("taken")
def test_a_nodes_time_out_begins_once_it_has_its_place(log, door, pool, clock):
    run = pool.submit(Engine(chain(held=(lambda state: None, {"timeout": 600})), log).run)
    until(lambda: use(log).waiting)
    clock.move(6000)
    door.open()
    assert run.result().status == "completed"


def test_the_queue_stays_short_and_survives_damage(location):
    def work(state, ctx):
        for n in range(state["x"]):
            ctx.effect("call", str, n)

    with Engine(chain(work=work), location, durability="normal") as engine:
        engine.log.limit("l", concurrency=1, steps="call")
        engine.run({"x": 270})
        assert ledgers_of(engine.log).length("limits/queue") <= 256
    assert sql(location, "SELECT count(*) FROM threads WHERE deleted") == [(2,)]
    sql(location, "UPDATE commits SET events = replace(events, 'second', 'secund')")
    with Engine(chain(work=work), location, durability="normal") as engine:
        assert engine.run({"x": 1}).status == "completed"
        assert debug.verify(engine.log).ok


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"concurrency": 1}, "at least one of models"),
        ({"models": "*"}, "at least one of concurrency"),
        ({"concurrency": 0, "models": "*"}, "1 or more"),
        ({"concurrency": 1, "tools": [print]}, "takes names"),
    ],
)
def test_a_bad_limit_is_refused(log, options, words):
    with pytest.raises(eg.InvalidArgument, match=words):
        log.limit("l", **options)
    assert log.limits() == []


@pytest.mark.usefixtures("taken")
@pytest.mark.parametrize("graph", WAITERS.values(), ids=WAITERS)
def test_a_wait_shows_as_waiting_and_not_as_slow_work(log, door, pool, clock, graph):
    run = pool.submit(Engine(graph, log).run, thread="t")
    until(lambda: log.limits()[0].waiting and log.events("t")[-1].event.type == "extension")
    clock.move(30)
    [waiting] = debug.why(log, "t")
    assert "is waiting for the limit l" in waiting.summary
    door.open()
    run.result()
    [waited] = debug.why(log, "t")
    assert (waited.kind, waited.evidence["limits"]) == ("wait", ["l"])
    assert sum(line.waited_seconds for line in debug.stats(log, "t")) >= 30
