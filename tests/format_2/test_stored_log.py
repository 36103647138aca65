"""A log that release 0.2 stored opens, whole, in every later one, and its threads go on."""

import json
from datetime import timedelta

import pytest

from eventgraph import Engine, Log, Worker, debug
from eventgraph.integrations.langgraph import Saver, host
from eventgraph.log.locations import is_url
from tests.format_1.reading import lay_out, states
from tests.format_2 import program
from tests.format_2.reading import EXPORTED, FOLDER, facts
from tests.stores import events_text


def stored_facts(store):
    return json.loads((FOLDER / f"{store}.json").read_text())


@pytest.fixture
def expected(location):
    return stored_facts("postgres" if is_url(location) else "sqlite")


@pytest.fixture
def log(location):
    with Log(lay_out(location, FOLDER), durability="normal") as opened:
        yield opened


def test_it_verifies_and_reads_as_it_did_with_its_caches_and_without(location, expected):
    with Log(lay_out(location, FOLDER), readonly=True) as log:
        assert debug.verify(log).problems == []
        assert facts(log) == expected
    with Log(location) as log:
        assert debug.rebuild(log) == []
        assert facts(log) == expected


def test_each_thread_is_exported_and_imported_unchanged(log, expected, tmp_path):
    with Log(":memory:") as other:
        for info in log.threads():
            if not info.delegated_by:
                debug.export_thread(log, info.thread, tmp_path / "t.jsonl", overwrite=True)
                debug.import_thread(other, tmp_path / "t.jsonl")
        assert states(other) == expected["states"]
        assert events_text(other, "order") == events_text(log, "order")
        assert debug.verify(other).ok


@pytest.mark.parametrize("thread", EXPORTED)
def test_its_export_imports_and_is_written_again_as_it_was(thread):
    with debug.open_export(file := FOLDER / f"{thread}.jsonl") as log:
        stored = stored_facts("sqlite")["states"].items()
        assert states(log) == {
            k: v for k, v in stored if k.startswith((f"{thread} ", f"{thread}/"))
        }
        assert b"".join(debug.export_lines(log, thread)) == file.read_bytes()


def test_its_values_are_exact_and_take_another_turn(log):
    with Engine(program.shelf_graph(), log) as engine:
        values = engine.run(thread="shelf").values
    assert repr({name: values[name] for name in program.VALUES}) == repr(program.VALUES)
    assert values["profile"].model_fields_set == {"name", "language"}
    assert values["entries"] == [program.Entry(turn) for turn in range(4)]
    assert values["page"] == f"{program.PAGE}Turn 3."


def test_its_paused_fork_ends_as_its_source_did(log):
    with Engine(program.order_graph(), log) as engine:
        result = engine.resume("order, paused", "yes", context="ok")
        assert result.values == engine.state("order").values
    assert result.values["notes"] == ["new", "drafted", "edited", "7 paid 6 yes", "shipped"]


def test_its_crashed_thread_has_an_effect_in_doubt_and_the_mail_that_was_held(log):
    with Engine(program.counter_graph(), log) as engine:
        (question,) = engine.recover("crashed").interrupts
        assert question.kind == "effect"
        assert engine.resume(question, "retry").values["done"] == ["served 1"]
    assert log.state("crashed").unread == {"late": 1}


def test_its_failed_batch_and_its_copy_go_on(log):
    with Engine(program.batch_graph("skip"), log) as engine:
        assert engine.recover("failed").values["done"] == ["1 read"]
    with Engine(program.gate_graph(), log) as engine:
        assert engine.resume("waiting copy").interrupts[0].value["held"]


def test_a_worker_takes_its_queue_and_fires_its_schedule(log, clock):
    clock.move(max(log.schedules()[0].next_run - clock.now(), timedelta()))
    with Engine(program.counter_graph(), log) as engine:
        assert engine.submit(thread="counter", if_busy="enqueue", key="second").queued == []
        Worker(engine).run(drain=True)
    done = {name: log.state(name).values["done"] for name in ("queued", "ticks", "cancelled")}
    assert done == {"queued": ["served 1", "served 2"], "ticks": ["served 9"] * 2, "cancelled": []}


def test_its_workflow_goes_on_and_its_memory_is_searched(log):
    with Engine(program.shop, log) as engine:
        assert engine.resume("shop", False).values["result"] == "['milk', 'tea'] for 7: False"
    assert log.memory.get(("users", "ada"), "visits") == 2
    assert [item.key for item in log.memory.search(("notes",), "Where do I live?")] == ["home"]


def test_its_agent_goes_on_in_a_new_folder(log, tmp_path):
    with Engine(program.agent_graph(), log) as engine:
        result = engine.resume("agent", True, workspace=(folder := tmp_path / "project"))
    assert result.output["final_response"].endswith("Refunded 1. Refunded 2. Closed 2.")
    on_disk = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert on_disk == {"logo.bin": b"\0\xff", "note.txt": b"Noted."}


def test_its_langgraph_threads_go_on(log):
    from langgraph.types import Command

    with Engine(host(program.langgraph_app().compile(), name="hosted"), log) as engine:
        hosted = engine.resume("hosted", "yes").values
    app = program.langgraph_app().compile(checkpointer=Saver(log))
    saved = app.invoke(Command(resume="yes"), {"configurable": {"thread_id": "saved"}})
    for values in hosted, saved:
        assert [each.content for each in values["messages"]] == ["It came broken.", "Refund: yes."]


def test_its_hosted_node_that_had_finished_keeps_its_message(log):
    log.send("hosted, asleep", "milk", "orders")
    with Engine(host(program.mail_app().compile(), name="mail"), log) as engine:
        messages = engine.resume("hosted, asleep").values["messages"]
    assert [each.content for each in messages] == ["Listen.", "tea", "milk"]


def test_its_runs_replay(log):
    graphs = {"agent": program.agent_graph(), "shop": program.shop, "shelf": program.shelf_graph()}
    for thread, graph in graphs.items():
        assert debug.replay(graph, log, thread).ok
