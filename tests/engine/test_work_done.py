"""What a call costs, counted in work and never in time."""

import gc
import heapq
import operator
import random
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Annotated, Any

import pytest
from pydantic import AfterValidator

from eventgraph import (
    END,
    Channel,
    Command,
    Engine,
    InvalidValue,
    LimitExceeded,
    Limits,
    Log,
    NodeProgress,
    NodeStarted,
    RunCancelled,
    Send,
    StepCompleted,
    ThreadBusy,
    Worker,
    merge,
)
from eventgraph.agents import create_react_graph, tool
from eventgraph.core.codec.wire import FrozenList
from eventgraph.engine.attempts import Attempt
from eventgraph.log import recent
from eventgraph.log.access import journals_of
from eventgraph.models import Delta, ScriptedProvider, model_calls
from tests.agents.scripts import GO, add, calls, contents
from tests.engines import KINDS, chain
from tests.stores import counted_commits
from tests.waiting import until


def calls_in(function):
    """How many Python functions it calls on this OS thread."""
    count = 0

    def note(_frame, event, _argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def union(old, new):
    return {**old, **new}


def agent(tools=(add,)):
    def reply(request):
        return "Three." if request.messages[-1].role == "tool" else calls(("add", {"a": 1, "b": 2}))

    return create_react_graph(ScriptedProvider([reply] * 500), tools)


def cost_of_a_write(channel, held, write):
    """`write` is given the length of the channel."""
    graph = chain({"out": channel}, a=lambda state: {"out": write(len(state["out"]))})
    graph.add_conditional_edges("a", lambda state: END)  # It reads on the OS thread that counts.
    with Engine(graph, ":memory:") as engine:
        engine.run({"out": held}, thread="t")
        engine.run(thread="t")
        stream = engine.stream(thread="t")  # Its last event, the result, copies the value.
        return calls_in(lambda: next(each for each in stream if type(each) is StepCompleted))


@pytest.mark.parametrize("reducer", [merge, union])
@pytest.mark.parametrize(
    ("kind", "key"), [(dict, str), (dict, int), (dict[int, list], int), (dict | None, str)]
)
def test_a_write_to_a_dict_costs_the_same_whatever_it_holds(reducer, kind, key):
    def cost(count):
        held = {key(n): [n] for n in range(count)}
        channel = Channel(kind, reducer=reducer, initial={})
        return cost_of_a_write(channel, held, lambda n: {key(n - 2): [0], key(n): [1]})

    assert cost(500) < 1.3 * cost(50)


@pytest.mark.parametrize("kind", [list, Any, Sequence[list], list[list] | None])
def test_a_write_to_a_list_costs_the_same_whatever_it_holds(kind):
    def cost(count):
        channel = Channel(kind, reducer=operator.add)
        return cost_of_a_write(channel, [[n] for n in range(count)], lambda n: [[n]])

    assert cost(500) < 1.3 * cost(50)


@dataclass
class Finding:
    number: int


def test_adding_to_a_list_of_mutable_items_costs_the_same_whatever_it_holds():
    def cost(count):
        schema = {"out": Channel(list[Finding], reducer=operator.add)}
        with Engine(chain(schema, a=lambda state: {"out": [Finding(-1)]}), ":memory:") as engine:
            engine.run({"out": list(map(Finding, range(count)))}, thread="t")
            engine.run(thread="t")
            stream = engine.stream(thread="t")
            spent = calls_in(lambda: next(each for each in stream if type(each) is StepCompleted))
            *_, last = stream
            assert last.result.values["out"] == list(map(Finding, [*range(count), -1, -1, -1]))
            with pytest.raises(InvalidValue, match="'out'"):
                engine.run({"out": ["No finding."]}, thread="t")
        return spent

    assert cost(500) < 1.3 * cost(50)


@pytest.mark.parametrize("kind", [list, list | None, Any])
def test_a_list_that_its_reducer_has_pushed_on_keeps_the_item(kind):
    def push(old, new):
        heapq.heappush(old, new)
        return old

    graph = chain({"out": Channel(kind, reducer=push, initial=[2])}, a=lambda state: {"out": 1})
    with Engine(graph, ":memory:") as engine:
        assert engine.run(thread="t").values == engine.log.state("t").values == {"out": [1, 2]}


def without_nones(old, new):
    return {key: value for key, value in ((old or {}) | new).items() if value is not None}


@pytest.mark.parametrize("reducer", [without_nones, merge])
@pytest.mark.parametrize("seed", range(9))
def test_a_dict_is_what_its_reducer_made_of_it(seed, reducer):
    rng, expected = random.Random(seed), {}

    def check(state):
        assert repr(dict(state["out"])) == repr(expected)

    keys = ["a", "b", "c", "d", "$", 1, 2, "1", True, 2.0, (1,)][: 3 + seed]
    values = [1, 1.0, True, None, [1], [1, 2], (1,), {"x": 1}]
    channel = Channel([dict, dict | None, Any][seed % 3], reducer=reducer)
    with Engine(chain({"out": channel}, a=check), ":memory:") as engine:
        for _ in range(40):
            write = {rng.choice(keys): rng.choice(values) for _ in range(rng.randint(1, 3))}
            expected = expected | write if reducer is merge else reducer(expected, write)
            engine.run({"out": write}, thread="t")
            assert repr(engine.log.state("t").values["out"]) == repr(expected)


@pytest.mark.parametrize(
    ("kind", "reducer", "write"),
    [
        (dict, union, lambda n: {f"k{n}": "x" * 100}),
        (dict, union, lambda n: {n: "x" * 100}),
        (Sequence[str], operator.add, lambda n: ["x" * 110]),
    ],
)
def test_a_reducer_cannot_grow_a_value_past_the_limit_by_small_writes(kind, reducer, write):
    graph = chain({"out": Channel(kind, reducer=reducer)}, a=lambda state: None)
    graph.limits = Limits(value_size=1000)
    with Engine(graph, ":memory:") as engine:
        for n in range(8):
            engine.run({"out": write(n)}, thread="t")
        with pytest.raises(LimitExceeded):
            engine.run({"out": write(8)}, thread="t")


def test_a_turn_costs_the_same_late_on_a_new_engine_and_among_many_conversations():
    graph = agent()
    with Log(":memory:") as log:

        def turn(thread):
            return calls_in(lambda: Engine(graph, log).run(GO, thread=thread))

        early = min(turn("long") for _ in range(4))
        engine, late = Engine(graph, log), []
        for _ in range(20):
            engine.run(GO, thread="long")
        for _ in range(3):  # One of them may store a snapshot.
            for n in range(18):
                engine.run(GO, thread=f"other{n}")
            late.append(turn("long"))
        assert min(late[1:]) < 1.3 * early


def test_a_turn_costs_the_same_with_many_tools():
    def cost(count):
        others = [tool(add, name=f"add{n}") for n in range(count)]
        with Engine(agent([add, *others]), ":memory:") as engine:
            return min(calls_in(lambda: engine.run(GO, thread="t")) for _ in range(4))

    assert cost(20) < 1.1 * cost(0)


def test_a_turn_leaves_no_copy_of_its_conversation_to_the_garbage_collector():
    with Engine(agent(), ":memory:") as engine:
        engine.run(GO, thread="t")
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            engine.run(GO, thread="t")
            gc.collect()
            assert FrozenList not in map(type, gc.garbage)
        finally:
            gc.set_debug(0)
            gc.garbage.clear()


def test_a_snapshot_does_not_have_the_conversation_decoded_again(snapshot_pace):
    snapshot_pace(1)

    def cost(earlier):
        with Engine(agent(), ":memory:") as engine:
            engine.run({"messages": ["Hello."] * earlier}, thread="t")
            return max(calls_in(lambda: engine.run(GO, thread="t")) for _ in range(40))

    assert cost(1000) < 1.5 * cost(10)


def test_a_changed_tool_spec_is_logged_as_it_was_sent():
    adder = tool(add)
    with Engine(agent([adder]), ":memory:") as engine:
        engine.run(GO, thread="t")
        adder.spec.parameters["title"] = "New"
        engine.run(GO, thread="t")
        logged = [call.request.tools[0].parameters for call in model_calls(engine.log, "t")]
    assert [each.get("title") == "New" for each in logged] == [False, False, True, True]


def test_a_tools_result_is_stored_before_the_provider_sees_it(open_engine, db):
    class Looking(ScriptedProvider):
        def prepare(self, request):
            if request.messages[-1].role == "tool":
                with Log(db, readonly=True) as other:
                    effects = list(other.effects("t"))
                stored.append([each.result for each in effects if each.kind == "tool"])
            return super().prepare(request)

    stored, model = [], Looking([calls(("say", {})), "Done."])
    say = tool(lambda: "Paid.", name="say", description="Say it.")
    open_engine(create_react_graph(model, [say])).run(GO, thread="t")
    assert stored[0] == ["Paid."]


def stored_replies(db):
    with Log(db, readonly=True) as other:
        return sum(call.reply is not None for call in model_calls(other, "t"))


@pytest.mark.parametrize("checked", ["answer", "class", "validator"])
def test_a_reply_is_stored_before_the_users_types_check_it(open_engine, db, checked):
    def look(value=None):
        stored.append(stored_replies(db))
        return value

    @dataclass
    class Order:
        n: int

        def __post_init__(self):
            look()

    def buy(order: list[Order] | None = None):
        """Buy them."""

    def count(n: Annotated[int, AfterValidator(look)]):
        """Count them."""

    stored, (script, options) = (
        [],
        {
            "answer": (['{"n": 1}'], {"output": Order}),
            "class": ([calls(("buy", {"order": [{"n": 1}]})), "Done."], {"tools": [buy]}),
            "validator": ([calls(("count", {"n": 1})), "Done."], {"tools": [count]}),
        }[checked],
    )
    open_engine(create_react_graph(ScriptedProvider(script), **options)).run(GO, thread="t")
    assert stored[0] == 1


def test_a_summary_is_stored_before_the_provider_sees_it(open_engine, db):
    class Looking(ScriptedProvider):
        def prepare(self, request):
            stored.append((stored_replies(db), len(self.requests)))
            return super().prepare(request)

    stored, said = [], [("user", "word " * 100), ("assistant", "word " * 100)] * 5
    graph = create_react_graph(Looking(["In short."] * 9), compact_at=1000)
    open_engine(graph).run({"messages": [*said, "Go."]}, thread="t")
    assert (1, 1) in stored
    assert (0, 1) not in stored


@pytest.mark.parametrize("kind", KINDS)
def test_a_turn_takes_few_flushes_and_all_is_stored_before_anything_acts(
    tmp_path, monkeypatch, kind
):
    seen = []

    def look():
        with Log(tmp_path / "runs.db", readonly=True) as other:
            said = other.state("t").values["messages"]
            seen.append((other.events("t")[-1].event.kind, len(said)))

    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return look() or a + b

    script = [lambda _: look() or calls(("add", {"a": 1, "b": 2})), lambda _: look() or "Three."]
    graph = create_react_graph(ScriptedProvider(script * 2), [add])
    with closing(KINDS[kind](graph, tmp_path / "runs.db")) as engine:
        engine.run(GO, thread="t")
        store, flushes = journals_of(engine.log).store, []
        append = store.append
        monkeypatch.setattr(store, "append", lambda batch: flushes.append(batch) or append(batch))
        engine.run(GO, thread="t")
    assert seen[:3] == [("model", 1), ("tool", 2), ("model", 3)]
    assert seen[3:] == [("model", 5), ("tool", 6), ("model", 7)]
    assert len(flushes) <= 5


@pytest.mark.parametrize("kind", KINDS)
def test_an_agent_sends_its_calls_without_a_change_of_os_thread(monkeypatch, kind):
    callers, call = {}, Attempt.call

    def note(attempt):
        callers[attempt.task.node] = threading.current_thread().name
        return call(attempt)

    monkeypatch.setattr(Attempt, "call", note)
    with closing(KINDS[kind](agent(), ":memory:")) as engine:
        list(engine.stream(GO))
    on_pool = {node for node, name in callers.items() if name == "eventgraph-pool"}
    assert (set(callers), on_pool) == ({"model", "tools", "tool"}, {"model", "tool"})


@pytest.mark.parametrize("kind", KINDS)
def test_a_turn_that_loses_the_race_for_its_thread_asks_no_model(tmp_path, monkeypatch, kind):
    asked = []
    loser = create_react_graph(ScriptedProvider([lambda _: asked.append(1) or "Late."]), [])
    winner = create_react_graph(ScriptedProvider(["One.", "Two."]), [])
    db = tmp_path / "runs.db"
    with Engine(winner, db) as rival, closing(KINDS[kind](loser, db)) as engine:
        rival.run(GO, thread="t")
        store = journals_of(engine.log).store
        claim = store.claim
        monkeypatch.setattr(store, "claim", lambda: rival.run(GO, thread="t") and claim())
        with pytest.raises(ThreadBusy):
            engine.run(GO, thread="t")
        state = rival.state("t")
    assert (asked, state.status) == ([], "completed")
    assert contents(state.values["messages"]) == ["Go.", "One.", "Go.", "Two."]


def test_a_reply_is_stored_while_the_consumer_of_a_stream_is_away():
    is_away = threading.Event()
    provider = ScriptedProvider([lambda _: is_away.wait() and "Hello."])
    complete = provider.complete
    provider.complete = lambda request, on_delta: on_delta(Delta("He")) or complete(request)
    with Engine(create_react_graph(provider, []), ":memory:") as engine:
        for event in engine.stream(GO, thread="t"):
            if isinstance(event, NodeProgress):
                is_away.set()
                until(lambda: any(call.reply for call in model_calls(engine.log, "t")))
        assert contents(engine.state("t").values["messages"]) == ["Go.", "Hello."]


@pytest.mark.parametrize("kind", KINDS)
def test_cancelling_does_not_wait_for_a_provider_that_blocks(kind):
    began, released = threading.Event(), threading.Event()
    provider = ScriptedProvider(["Hi.", lambda _: began.set() or (released.wait() and "Late.")])
    with closing(KINDS[kind](create_react_graph(provider, []), ":memory:")) as engine:
        engine.run(GO, thread="t")
        with ThreadPoolExecutor(1) as pool:
            cancelled = pool.submit(lambda: began.wait() and engine.log.cancel("t"))
            with pytest.raises(RunCancelled):
                engine.run(GO, thread="t")
            released.set()
            cancelled.result()
        assert contents(engine.state("t").values["messages"]) == ["Go.", "Hi.", "Go."]


def test_a_kept_thread_follows_the_turns_of_another_process(tmp_path):
    graph = agent()
    with Engine(graph, tmp_path / "runs.db") as one, Engine(graph, tmp_path / "runs.db") as other:
        for n in range(4):
            one.submit({"messages": f"Submitted {n}."}, thread="t")
            Worker(other).run(drain=True)
            result = one.run({"messages": f"Run {n}."}, thread="t")
        said = [f"{how} {n}." for n in range(4) for how in ("Submitted", "Run")]
        assert contents(result.values["messages"])[::4] == said
        assert result.values == other.state("t").values


def test_a_state_that_is_read_after_its_stream_does_not_reach_the_next_turn(tmp_path):
    def split(state):
        if state["x"] == ["ask"]:
            return Command(update={"x": ["draft"]}, sends=[Send("ask", {})])
        return {"seen": state["x"]}

    graph = chain({"x": Channel(list), "seen": Channel(list)}, split=split)
    graph.add_node("ask", lambda state, ctx: ctx.interrupt("Sure?"))
    with Engine(graph, tmp_path / "runs.db") as one, Engine(graph, tmp_path / "runs.db") as other:
        one.run({"x": ["first"]}, thread="t")
        events = list(one.stream({"x": ["ask"]}, thread="t"))
        sent = next(each for each in events if type(each) is NodeStarted and each.node == "ask")
        assert sent.state["x"] == ["draft"]
        other.abandon("t")
        assert one.run({"x": ["new"]}, thread="t").values["seen"] == ["new"]


def test_a_task_that_outlives_its_run_stores_nothing_of_the_next_call():
    began, go, ended = threading.Event(), threading.Event(), threading.Event()

    def linger(ctx):
        with suppress(BaseException):
            ctx.effect("wait", lambda: began.set() or go.wait(), repeatable=True)
        ended.set()

    def node(state, ctx):
        if state["x"]:
            threading.Thread(target=linger, args=[ctx]).start()
            began.wait()

    def refuse(old, new):
        go.set()
        ended.wait()
        raise ValueError("no")

    with Log(":memory:") as log:
        for x in 0, 1:
            Engine(chain({"x": Channel(int)}, a=node), log).run({"x": x}, thread="t")
        stored = log.events("t")
        edited = chain({"x": Channel(int), "y": Channel(int, reducer=refuse)}, a=node)
        with pytest.raises(InvalidValue, match="Nothing was stored"):
            Engine(edited, log).run({"y": 1}, thread="t")
        assert log.events("t") == stored


def test_kept_threads_are_bounded_by_their_size(monkeypatch):
    monkeypatch.setattr(recent, "KEPT_BYTES_MAX", 500_000)
    with Engine(chain(a=lambda state: None), ":memory:") as engine:
        for thread in "abcd":
            engine.run({"x": thread * 100_000}, thread=thread)  # The state has it as input too.
        cache = recent.RecentJournals()
        journals = [journals_of(engine.log).open(name) for name in "abcd"]
        for journal in journals:
            cache.keep(journal)
        kept = [journal.name for journal in journals if cache.take(journal.id)]
    assert kept == ["c", "d"]


def test_a_new_engine_sees_what_was_changed_in_the_graphs_own_arguments():
    schema = {"x": Channel(list, initial=[1])}
    graph = chain(schema, a=lambda state: None)

    def values():
        with Engine(graph, ":memory:") as engine:
            return engine.run().values

    assert values() == {"x": [1]}
    schema["x"].initial.append(2)
    assert values() == {"x": [1, 2]}
    schema["y"] = Channel(int, initial=0)
    assert values() == {"x": [1, 2], "y": 0}


def test_a_queued_input_does_not_fold_those_before_it():
    with Engine(chain(work=lambda state: None), ":memory:") as engine:
        engine.submit(thread="t")
        with counted_commits(engine.log) as read:
            for number in range(30):
                state = engine.submit(thread="t", if_busy="enqueue", key=str(number))
                assert state.queued[number:] == [state.run]
        assert len(read) < 30
