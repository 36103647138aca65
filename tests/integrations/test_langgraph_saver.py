"""`Saver`: what LangGraph gets back from it, and what every other reader makes of its threads."""

import asyncio
import enum
import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, TypedDict

import ormsgpack
import pydantic
import pytest
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import MessagesState
from langgraph.types import Command, Send

from eventgraph import Engine, InvalidArgument, Log, ValidationError, Worker, debug
from eventgraph.integrations.langgraph import Saver
from tests import engines
from tests.integrations.langgraph_apps import approving_chat, chain, chat, diary, fan_out, on, said
from tests.tui.driving import using


@pytest.fixture
def log(db):
    with Log(db, durability="normal") as log:
        yield log
        assert debug.verify(log).problems == []


def talk(app, turns, thread="t"):
    return [app.invoke({"messages": f"Question {n}?"}, on(thread)) for n in range(turns)][-1]


def stored_bytes(log, thread="t"):
    return sum(map(len, debug.export_lines(log, thread)))


def test_it_passes_the_conformance_suite(location):
    with Log(location, durability="normal") as log:

        @checkpointer_test(name="Saver")
        async def saver():
            yield Saver(log)

        results = asyncio.run(validate(saver)).results.values()
        assert [failure for each in results for failure in each.failures] == []
        assert sum(each.tests_passed for each in results) >= 81
        assert debug.verify(log).problems == []


# What LangGraph gets back


class Point(pydantic.BaseModel):
    x: int


@dataclass
class Box:
    content: Any


class Colour(enum.Enum):
    RED = "red"


def put(saver, value):
    checkpoint = empty_checkpoint() | {"channel_values": {"value": value}}
    latest = saver.get_tuple(on("t"))
    saver.put(latest.config if latest else on("t"), checkpoint, {}, {})


def got(log, **options):
    return Saver(log, **options).get(on("t"))["channel_values"]["value"]


def nested(depth):
    return [nested(depth - 1)] if depth else "bottom"


def test_values_come_back_as_from_langgraphs_serializer(log):
    values = [
        *(None, 2**63, float("inf"), b"a", bytearray(b"a"), {1, 2}, Decimal("1.10"), nested(90)),
        *({"$": "as", "v": 1}, {"lc": "human"}, {1: "a", (2, 3): "b"}, datetime.now(UTC)),
        *(Point(x=1), Box([Point(x=2)] * 5), Colour.RED, Send("node", {"a": b"b"})),
        HumanMessage([{"type": "text", "text": "Look"}, {"type": "image", "url": "x"}], id="1"),
        HumanMessage("Odd fields", blocks=1, role="x"),
        AIMessage("", tool_calls=[{"name": "f", "args": {"$": 1}, "id": "c"}], name="bot"),
        ToolMessage("No.", tool_call_id="c", status="error", artifact={"n": 1}),
        ChatMessage("Hi", role="critic"),
    ]
    saver = Saver(log)
    for value in *values, values, values[-5:-1], dict(enumerate(values)), {"all": values}:
        put(saver, value)
        assert got(log) == value
        assert type(got(log)) is type(value)


def test_every_checkpoint_of_a_list_that_is_edited_at_random_reads_back(log):
    draw, saver, items, versions = random.Random(1), Saver(log), [], []
    for number in range(80):
        start = draw.choice([0, len(items), draw.randint(0, len(items))])
        items[start : start + draw.randint(0, 2)] = [{"n": number}] * draw.randint(0, 3)
        versions.append({"all": list(items), "tail": items[-5:], "rows": [items[:4]] * 4})
        put(saver if number % 9 else Saver(log), versions[-1])
    found = [each.checkpoint["channel_values"]["value"] for each in Saver(log).list(on("t"))]
    assert found[::-1] == versions
    assert log.state("t").values["value"] == versions[-1]


def test_a_change_in_place_is_never_missed(log):
    chat = [AIMessage(str(n), additional_kwargs={"seen": [1]}) for n in range(5)]
    saver, value = Saver(log), [*chat, Point(x=1), Box({"a": 1, "b": 2})]
    for change in (
        lambda: None,
        lambda: setattr(chat[0], "content", "edited"),
        lambda: chat[1].additional_kwargs["seen"].append(2),
        lambda: chat[2].additional_kwargs.update(seen=[True]),
        lambda: setattr(chat[3], "extra", "field"),
        lambda: setattr(value[-2], "x", 2),
        lambda: value[-1].content.update(a=value[-1].content.pop("a")),
    ):
        change()
        put(saver, value)
        assert repr(got(log)) == repr(value)


def test_only_new_messages_are_serialized(log, monkeypatch):
    app, dumps, dump = chat().compile(Saver(log)), [], AIMessage.model_dump
    talk(app, 3)
    monkeypatch.setattr(AIMessage, "model_dump", lambda self: dumps.append(self) or dump(self))
    talk(app, 1)
    assert set(said(dumps)) == {"", "Answer 15."}
    assert len(dumps) <= 4


def test_a_log_can_have_nothing_imported_or_called(log, tmp_path):
    class Forging(JsonPlusSerializer):
        def dumps_typed(self, obj):
            if isinstance(obj, tuple):
                return "msgpack", ormsgpack.packb(ormsgpack.Ext(0, ormsgpack.packb(obj)))
            return super().dumps_typed(obj)

    for forged in ("os", "mkdir", str(tmp_path / "made")), ("this", "s", "text"):
        put(Saver(log, serde=Forging(allowed_msgpack_modules=None)), forged)
        assert got(log) == forged[2]
    assert not (tmp_path / "made").exists()
    assert "this" not in sys.modules


class Reversing:
    def encrypt(self, plaintext):
        return "reversed", os.urandom(4) + plaintext[::-1]

    def decrypt(self, name, ciphertext):
        return ciphertext[4:][::-1]


def test_an_encrypting_serializer_leaves_no_value_readable(log):
    serde = EncryptedSerializer(Reversing())
    talk(approving_chat().compile(Saver(log, serde=serde)), 1)
    assert log.state("t").status == "interrupted"
    app = approving_chat().compile(Saver(log, serde=serde))
    assert said(app.invoke(Command(resume="yes"), on("t"))["messages"])[2] == "They said yes."
    assert b"Question" not in b"".join(debug.export_lines(log, "t"))


def test_savers_of_one_log_see_each_other(location):
    with Saver(location) as first, Saver(location) as second:
        apps = [chat().compile(saver) for saver in (first, second)]
        for turn in range(4):
            assert len(talk(apps[turn % 2], 1)["messages"]) == 4 * turn + 4
        config = first.get_tuple(on("t")).config
        with ThreadPoolExecutor(4) as pool:
            savers = [first, second] * 6
            list(pool.map(lambda n: savers[n].put_writes(config, [("x", n)], str(n)), range(12)))
        assert sorted(w[2] for w in first.get_tuple(config).pending_writes) == list(range(12))
        second.delete_thread("t")
        assert len(talk(apps[0], 1)["messages"]) == 4


def test_of_two_racing_runs_readers_see_the_one_that_langgraph_does(log):
    slow, quick = (empty_checkpoint() | {"channel_values": {"value": name}} for name in "ab")
    for checkpoint in quick, slow:
        Saver(log).put(on("t"), checkpoint, {}, {})
    assert log.state("t").values["value"] == got(log) == "b"


# Size


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_turn_takes_the_same_space_however_long_the_chat(log, is_nested):
    builder = chain(MessagesState, agent=chat().compile()) if is_nested else chat()
    sizes = []
    for _ in range(4):
        talk(builder.compile(Saver(log)), 3)
        sizes.append(stored_bytes(log))
    assert sizes[3] - sizes[2] < 1.05 * (sizes[1] - sizes[0])


def test_pruning_frees_space_and_the_thread_goes_on(db):
    with Saver(db) as saver:
        app = chat().compile(saver)
        before = talk(app, 16)
    size = db.stat().st_size
    with Saver(db) as saver:
        saver.prune(["t"])
    assert db.stat().st_size < size * 0.6
    with Saver(db) as saver:
        app = chat().compile(saver)
        assert [each.values for each in app.get_state_history(on("t"))] == [before]
        assert len(saver.log.state("t").values["messages"]) == 64
        assert len(talk(app, 1)["messages"]) == 68
        assert debug.verify(saver.log).ok


@pytest.mark.parametrize("turns", [1, 4])
def test_a_delta_channel_is_shown_and_outlives_pruning(log, turns):
    app = diary().compile(Saver(log))
    for _ in range(turns):
        values = asyncio.run(app.ainvoke({"notes": ["day"]}, on("t")))
        assert log.state("t").values == values
    Saver(log).prune(["t"])
    assert app.get_state(on("t")).values == log.state("t").values == values
    values = app.invoke({"notes": []}, on("t"))
    assert log.state("t").values == values
    assert values["notes"][-1] == 2 * turns


# What other readers get


def test_a_chat_reads_as_a_chat_with_no_langgraph(log):
    talk(chat().compile(Saver(log)), 1)
    program = (
        "import sys; sys.modules.update(langgraph=None, langchain_core=None, ormsgpack=None);"
        "import json, eventgraph; log = eventgraph.Log(sys.argv[1], readonly=True);"
        "print(json.dumps(log.state('t').values['messages']))"
    )
    messages = json.loads(subprocess.check_output([sys.executable, "-c", program, log.path]))
    assert [(each["role"], each["content"]) for each in messages] == [
        ("user", "Question 0?"),
        ("assistant", ""),
        ("tool", "Order 1 has shipped."),
        ("assistant", "Answer 3."),
    ]
    assert messages[1]["tool_calls"] == [
        {"name": "look_up", "arguments": {"order": 1}, "id": "call-1"}
    ]
    steps = [(step.nodes, step.next_nodes) for step in log.history("t")]
    assert steps == [
        ([], ["model"]),
        (["model"], ["tools"]),
        (["tools"], ["model"]),
        (["model"], []),
    ]
    assert log.topology("t").edges == {"__start__": ["model"], "tools": ["model"]}
    assert log.state("t").status == "completed"
    assert {hit.thread for hit in debug.search(log, "has shipped")} == {"t"}


def test_parallel_nodes_are_each_blamed_for_their_own_items(log):
    fan_out().compile(Saver(log)).invoke({"notes": ["start"]}, on("t"), durability="sync")
    assert [step.next_nodes for step in log.history("t")] == [["left", "right"], ["join"], []]
    blamed = [debug.blame(log, "t", f"notes[{n}]")[-1].node for n in range(4)]
    assert blamed == [None, "left", "right", "join"]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_an_interrupt_is_a_question_until_it_is_resumed(log, durability):
    app = approving_chat().compile(Saver(log))
    app.invoke({"messages": "Hi"}, on("t"), durability=durability)
    (waiting,) = log.inbox()
    assert [(each.node, each.value) for each in waiting.interrupts] == [("tools", {"order": 1})]
    app = approving_chat().compile(Saver(log))
    values = app.invoke(Command(resume="yes"), on("t"), durability=durability)
    assert (log.inbox(), log.state("t").status) == ([], "completed")
    assert [m["content"] for m in log.state("t").values["messages"]] == said(values["messages"])


def test_an_error_fails_the_thread_until_it_is_run_again(log):
    with pytest.raises(ZeroDivisionError):
        chat(lambda order: order / 0).compile(Saver(log)).invoke({"messages": "Hi"}, on("t"))
    state = log.state("t")
    assert (state.status, state.failed_node) == ("failed", "tools")
    assert str(state.error) == "ZeroDivisionError: division by zero"
    assert "division by zero" in str(debug.why(log, "t"))
    chat().compile(Saver(log)).invoke(None, on("t"))
    assert log.state("t").status == "completed"


class Count(TypedDict):
    n: int


def test_the_thread_follows_an_update_and_a_branch_from_the_past(log):
    app = chain(Count, a=lambda s: {"n": s["n"] + 1}, b=lambda s: {"n": s["n"] * 10})
    app = app.compile(Saver(log))
    app.invoke({"n": 1}, on("t"))
    past = next(each for each in app.get_state_history(on("t")) if each.next == ("b",))
    branch = app.update_state(past.config, {"n": 7})
    assert (log.state("t").values, log.state("t").next_nodes) == ({"n": 7}, ["b"])
    assert app.invoke(None, branch) == log.state("t").values == {"n": 70}
    log.fork("t", at=1, to="fork")
    assert app.invoke(None, on("fork")) == log.state("fork").values == {"n": 20}


def test_a_redaction_reaches_langgraph_too(log):
    app = chat(lambda order: "The key is hunter2-secret.").compile(Saver(log))
    talk(app, 3)
    debug.redact(log, "hunter2-secret")
    assert b"hunter2" not in b"".join(debug.export_lines(log, "t"))
    assert "hunter2" not in repr(list(app.get_state_history(on("t"))))
    assert said(talk(app, 1)["messages"])[2] == "The key is [REDACTED]."


def test_no_redaction_leaves_a_thread_that_cannot_go_on(log):
    app = approving_chat().compile(Saver(log))
    talk(app, 1)
    for word in "human", "values", "versions":
        with pytest.raises(InvalidArgument, match="checkpoints are stored with"):
            debug.redact(log, word)
    debug.redact(log, app.get_state(on("t")).config["configurable"]["checkpoint_id"][-6:])
    assert said(app.invoke(Command(resume="yes"), on("t"))["messages"])[2] == "They said yes."


def test_an_exported_thread_goes_on_in_another_log(log, tmp_path):
    talk(approving_chat().compile(Saver(log)), 1)
    debug.export_thread(log, "t", tmp_path / "t.jsonl")
    with Saver(":memory:") as saver:
        debug.import_thread(saver.log, tmp_path / "t.jsonl", to="moved")
        values = approving_chat().compile(saver).invoke(Command(resume="yes"), on("moved"))
        assert said(values["messages"])[2] == "They said yes."


def test_a_run_keeps_its_graph_when_its_thread_drops_out_of_memory(log, monkeypatch):
    monkeypatch.setattr("eventgraph.integrations.langgraph.saver.THREADS_KEPT_MAX", 0)
    values = diary().compile(Saver(log)).invoke({"notes": ["day"]}, on("t"))
    assert log.state("t").values == values


def test_no_engine_or_worker_runs_a_savers_thread_nor_the_reverse(log):
    app = approving_chat().compile(Saver(log))
    app.invoke({"messages": "Hi"}, on("asks"))
    app.invoke({"messages": "Hi"}, on("stands"), interrupt_before=["tools"])
    graph = engines.chain(model=lambda state: None)
    graph.name = app.name
    with Engine(graph, log) as engine:
        before = log.threads()
        Worker(engine).run(drain=True)
        for call in (
            lambda: engine.run(thread="asks"),
            lambda: engine.resume("stands"),
            lambda: engine.abandon("asks"),
            lambda: log.answer(before[1].interrupts[0], "yes"),
        ):
            with pytest.raises(ValidationError, match="is run by LangGraph"):
                call()
        assert log.threads() == before
        engine.run(thread="ours")
    with pytest.raises(ValidationError, match="another thread_id"):
        app.invoke({"messages": "Hi"}, on("ours"))
    assert {each.config["configurable"]["thread_id"] for each in Saver(log).list(None)} == {
        "asks",
        "stands",
    }


def test_the_interface_offers_no_answer_that_only_langgraph_can_take(db, log):
    approving_chat().compile(Saver(log)).invoke({"messages": ["Hi"]}, on("t"))

    async def look():
        async with using(db, thread="t") as user:
            await user.sees("interrupted", "f fork", without=["a answer", "r run"])
            await user.press("a")
            await user.sees("answers and continues t.")

    asyncio.run(look())
