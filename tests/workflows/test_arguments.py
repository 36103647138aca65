"""A step's arguments: what it changes in them, their credentials, and those left out of the log."""

import asyncio
import functools
import threading
from collections import Counter, deque
from dataclasses import dataclass, field

import pydantic
import pytest

import eventgraph
from eventgraph import Engine, InvalidValue, step, workflow
from eventgraph.debug import export_thread, import_thread, redact, replay
from tests.integrations.flows import run_twice, then_asks
from tests.stores import events_text


@dataclass
class Note:
    text: str


@dataclass
class Cart:
    items: list[str] = field(default_factory=list)
    total: int = 0


class Tally(pydantic.BaseModel):
    count: int = 0


def test_what_a_step_changes_in_its_arguments_is_changed_again_from_the_log(any_engine):
    ran = []

    @step
    def fill(notes: list[Note], cart, tally, seen: set[int], prices, last: deque[int], n: dict):
        ran.append(1)
        notes[1:] = [Note("b"), *notes[1:]]
        cart.total += 5
        tally.count += 1
        seen.add(len(notes))
        prices["new"] = prices.pop("old", 0) + 1
        last.append(len(notes))
        n["calls"] += 1

    def shop():
        items = ["tea"]
        given = [Note("a")], Cart(items), Tally(), set(), {"old": 1}, deque(maxlen=1), Counter()
        fill(*given)
        fill(*given)
        return [repr(given), given[1].items is items]

    engine = any_engine(flow := then_asks(shop))
    assert run_twice(engine) == shop()
    assert len(ran) == 4
    assert replay(flow, engine.log, "t").ok


def test_a_what_if_gets_the_changes_with_the_results_that_it_reuses(db):
    ran = []

    @step
    def reply(chat):
        ran.append(1)
        chat.append("Hello.")

    @workflow
    def flow():
        reply(chat := ["Hi."])
        return [*chat, eventgraph.interrupt("And?")]

    with Engine(flow, db) as engine:
        engine.resume(engine.run(thread="t"), "Bye.")
        engine.fork("t", at=0, to="f", experiment=True)
        asked = engine.recover("f")
        assert engine.resume(asked, "Stay.").values["result"] == ["Hi.", "Hello.", "Stay."]
    assert ran == [1]


def test_a_chat_that_a_step_extends_stores_only_what_is_new(open_engine):
    reply = step(lambda chat: chat.append(f"turn {len(chat)}"))

    def talk():
        chat = []
        return [reply(chat) for _ in range(3)] and chat

    run_twice(engine := open_engine(then_asks(talk)))
    changes = [effect.end.changed["chat"] for effect in engine.log.effects("t")]
    assert changes == [[n, [f"turn {n}"]] for n in range(3)]


def adding(item, hint, ran):
    @step(name="add")
    def add(items: hint):
        ran.append(1)
        items.append(item)

    def collect():
        add(items := [])
        return repr(items)

    return then_asks(collect)


@pytest.mark.parametrize("item", [Note("a"), Tally(count=2)])
def test_a_change_whose_class_has_no_hint_waits_for_one(open_engine, caplog, item):
    asked = (engine := open_engine(adding(item, list, ran := []))).run(thread="t")
    assert ["changed its argument 'items'" in each for each in caplog.messages] == [True]
    with pytest.raises(InvalidValue, match="as in list"):
        engine.resume(asked, True)
    mended = open_engine(adding(item, list[type(item)], ran)).recover("t")
    assert (mended.values["result"], ran) == (repr([item]), [1])


@pytest.mark.parametrize("item", [threading.Lock(), {"api_key": "SECRET"}])
def test_no_workflow_goes_on_without_a_change_that_the_log_cannot_hold(open_engine, item):
    add = step(name="add")(lambda items: items.append(item))
    engine = open_engine(then_asks(lambda: add(items := []) or len(items)))
    asked = engine.run(thread="t")
    with pytest.raises(InvalidValue, match="could not hold the change"):
        engine.resume(asked, True)
    assert "SECRET" not in events_text(engine.log)
    assert engine.recover("t", fresh=["add"]).values["result"] == 1


def test_credentials_reach_the_function_and_not_the_log_and_may_be_rotated(open_engine):
    @dataclass
    class Settings:
        openai_api_key: str
        region: str

    keys, lock = iter(["SECRET-1", "SECRET-2"]), threading.Lock()

    @step
    def call(password, settings, headers, mixed):
        return len({password, settings.openai_api_key, headers[0]["X-Api-Key"], mixed["Cookie"]})

    def flow():
        key = next(keys)
        return call(key, Settings(key, "eu"), [{"X-Api-Key": key}], {"Cookie": key, "lock": lock})

    assert run_twice(engine := open_engine(then_asks(flow))) == 1
    assert "SECRET" not in events_text(engine.log)
    assert next(engine.log.effects("t")).kwargs["settings"]["region"] == "eu"


def test_a_model_that_holds_a_client_is_logged_as_its_class(open_engine):
    class Chat(pydantic.BaseModel):  # As LangChain's are.
        client: object
        _calls: int = 0

    ask = step(lambda model: 1)
    (engine := open_engine(workflow(lambda: ask(Chat(client=threading.RLock()))))).run(thread="t")
    assert next(engine.log.effects("t")).kwargs == {"model": "<Chat>"}


def test_concurrent_calls_on_different_objects_keep_their_results_in_any_order(any_engine):
    class Account:
        def __init__(self, number):
            self.number = number

        @step
        async def balance(self) -> int:
            return self.number * 100

    orders = iter([[1, 2, 3], [3, 1, 2], [2, 3, 1]])

    async def balances():
        order = next(orders)
        found = await asyncio.gather(*(Account(number).balance() for number in order))
        return sorted(map(list, zip(order, found, strict=True)))

    engine = any_engine(then_asks(balances))
    assert run_twice(engine) == [[1, 100], [2, 200], [3, 300]]


def test_concurrent_calls_on_an_object_that_has_changed_are_not_made_again(open_engine):
    class Meter:
        count = 0

        @step
        async def read(self, name) -> str:
            self.count += 1
            return name

    meter = Meter()

    async def both():
        return await asyncio.gather(meter.read("a"), meter.read("b"), meter.read("a"))

    assert run_twice(open_engine(then_asks(both))) == ["a", "b", "a"]
    assert meter.count == 3


def test_an_async_function_under_a_plain_decorator_is_an_async_step(open_engine):
    ran = []

    async def fetch(n: int) -> int:
        ran.append(n)
        return n

    traced = step(functools.wraps(fetch)(lambda n: fetch(n)))

    async def flow():
        return await traced(7)

    assert run_twice(open_engine(then_asks(flow))) == 7
    assert ran == [7]


def test_concurrent_steps_that_fill_one_list_fill_it_again(open_engine):
    @step
    async def add(found, n):
        await asyncio.sleep(0)
        found.append(n)

    async def collect():
        found = []
        await asyncio.gather(*(add(found, n) for n in range(20)))
        return found

    engine = open_engine(flow := then_asks(collect))
    assert sorted(run_twice(engine)) == list(range(20))
    assert replay(flow, engine.log, "t").ok


def test_a_large_change_outlives_redaction_an_export_and_a_fork(any_engine, tmp_path):
    page = "word " * 20_000
    fetch = step(name="fetch")(lambda pages: pages.append(f"{page}hunter2hunter2"))

    @workflow
    def flow():
        fetch(pages := [])
        eventgraph.interrupt("Go?")
        return pages

    (engine := any_engine(flow)).run(thread="t")
    redact(engine.log, "hunter2hunter2")
    export_thread(engine.log, "t", tmp_path / "t.jsonl")
    import_thread(engine.log, tmp_path / "t.jsonl", to="copy")
    engine.fork("copy", to="fork")
    (kept,) = engine.resume("fork", True).values["result"]
    assert kept.startswith(page)
    assert "hunter2" not in kept
