"""Proving a cause by experiment."""

import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import count, repeat
from random import Random

import pytest
from msgspec import UNSET

import eventgraph as eg
from eventgraph import START, Channel, Command, Engine, NodeFailed, Send, append
from eventgraph.agents import TypedAgent, create_react_graph
from eventgraph.debug import find_cause, rerun_task, why, write_test
from eventgraph.models import ScriptedProvider, ToolCall, call_model
from tests.engines import chain, graph_of

SCHEMA = {"terms": Channel(dict), "notes": Channel(list, reducer=append), "total": Channel(float)}
TERMS = {"tax": {"parts": 4, "region": "EU"}, "days": 30, "legal": ["a", "b"]}


def investigate(graph, input=None, *, today=None, **options):
    with Engine(graph, ":memory:") as engine:
        with suppress(NodeFailed):
            engine.run(input, thread="t", max_steps=500)
        before = engine.log.events("t"), engine.log.threads()
        found = find_cause(today or graph, engine.log, "t", **options)
        assert (engine.log.events("t"), engine.log.threads()) == before
        return found


def share(state):
    each = 100 / state["terms"]["tax"]["parts"]
    return {"total": each * state["terms"]["days"]}


def billing(last=share, noise=30):
    def spoil(state):
        return {"terms": {**state["terms"], "tax": {"parts": 0, "region": "US"}, "days": 10}}

    def revise(state):
        return {"terms": {**state["terms"], "rev": len(state["notes"])}, "notes": ["revised"]}

    return chain(SCHEMA, spoil=spoil, **{f"revise{n}": revise for n in range(noise)}, bill=last)


def test_it_names_the_write_and_its_path_30_steps_back():
    found = investigate(billing(), {"terms": TERMS})
    (cause,) = found.causes
    assert (cause.node, cause.step, cause.where) == ("spoil", 1, "terms.tax.parts")
    assert (cause.before, cause.after, found.untested) == (4, 0, [])
    # The days are read only after the failure, so the fixed code needs them.
    assert found.input == {"terms": {"tax": {"parts": 0}, "days": 10}}
    assert found.experiments < 80
    with pytest.raises(ZeroDivisionError):
        rerun_task(billing(), found.case)


def test_an_item_of_a_fan_out_and_an_async_reader():
    async def add_up(state):
        return {"total": sum(float(price) for price in state["notes"])}

    graph = graph_of(
        SCHEMA,
        plan=lambda state: Command(sends=[Send("quote", {"total": n}) for n in range(50)]),
        quote=lambda state: {"notes": ["1,200" if state["total"] == 37 else "25"]},
        add_up=add_up,
    )
    graph.add_edge(START, "plan")
    graph.add_edge("quote", "add_up")
    found = investigate(graph)
    (cause,) = found.causes
    assert (cause.node, cause.send, cause.where, cause.before) == ("quote", 37, "notes[37]", UNSET)
    assert found.input == {"notes": ["1,200"]}


def test_a_send_is_compared_with_those_that_passed():
    def plan(state):
        terms = [{"tax": {"parts": n}, "days": 1} for n in (2, 1, 0)]
        return Command(sends=[Send("bill", {"terms": each}) for each in terms])

    graph = graph_of(SCHEMA, plan=plan, bill=lambda state: share(state) and None)
    graph.add_edge(START, "plan")
    (cause,) = investigate(graph).causes
    assert (cause.node, cause.where, cause.after) == ("plan", "terms.tax.parts", 0)


def test_a_failure_in_a_subgraph_is_traced_to_the_graph_around_it():
    (cause,) = investigate(billing(chain(SCHEMA, inner=share), noise=2), {"terms": TERMS}).causes
    assert (cause.node, cause.where) == ("spoil", "terms.tax.parts")


def test_a_condition_that_raises():
    graph = chain(SCHEMA, spoil=lambda state: {"terms": {"tax": {}, "days": 1}})
    graph.add_conditional_edges("spoil", lambda state: share(state) and eg.END)
    (cause,) = investigate(graph, {"terms": TERMS}).causes
    assert str(cause) == "spoil removed terms.tax.parts at step 1. With 4, the task passes."


@dataclass
class Quote:
    item: str
    price: str


def test_a_workflow_step_s_result_is_a_cause_and_no_step_runs_again():
    asked = []

    @eg.step
    def quote(item: str) -> Quote:
        asked.append(item)
        return Quote(item, "1,200" if item == "laptop" else "25")

    @eg.workflow
    def order(items: list[str]) -> float:
        return sum(float(quote(item).price) for item in items)

    found = investigate(order, {"items": ["mouse", "laptop"]})
    cause = found.causes[0]
    assert (cause.is_result, cause.step, cause.where, cause.before) == (
        True,
        2,
        "quote.price",
        "25",
    )
    assert asked == ["mouse", "laptop"]


def test_an_unrepeatable_effect_is_held_and_reported():
    paid = []

    def pay(state, ctx):
        ctx.effect("audit", paid.append, "audit")
        ctx.effect("pay", paid.append, share(state)["total"])

    found = investigate(billing(pay, noise=1), {"terms": TERMS})
    assert (paid, found.reproduced, found.causes) == (["audit"], True, [])
    assert "it calls 'pay', which is not repeatable" in found.untested[0]


def test_a_repeatable_effect_runs_but_not_one_inside_it_or_with_an_idempotency_key():
    paid = []

    async def divide(terms):
        return share({"terms": terms})

    async def live(state, ctx):
        return await ctx.aeffect("divide", divide, state["terms"], repeatable=True)

    def keyed(state, ctx):
        ctx.effect("hold", lambda key: paid.append("hold"), ctx.idempotency_key("hold"))
        share(state)
        ctx.effect("pay", paid.append, ctx.idempotency_key("pay"), repeatable=True)

    def nested(state, ctx):
        share(state)
        ctx.effect("outer", lambda: ctx.effect("pay", paid.append, 1), repeatable=True)

    assert investigate(billing(live, 1), {"terms": TERMS}).causes[0].where == "terms.tax.parts"
    for node in (keyed, nested):
        found = investigate(billing(node, 1), {"terms": TERMS})
        assert (found.reproduced, found.causes) == (True, [])
    assert paid == ["hold"]


def test_code_outside_effects_changes_no_file(tmp_path):
    def save(state):
        (tmp_path / "bill").write_text(str(share(state)))

    found = investigate(billing(save, 1), {"terms": TERMS})
    assert (found.causes, list(tmp_path.iterdir())) == ([], [])
    assert "outside an effect" in found.untested[0]


@pytest.mark.parametrize("failing", [{0}, {0, 1, 3}, {0, 1, 2, 3}, {0, 1, 2, 3, 7, 8, 9}])
def test_a_flaky_failure_proves_nothing(failing):
    runs = count()
    found = investigate(
        billing(lambda state: 1 / (next(runs) not in failing) and None), {"terms": TERMS}
    )
    assert (found.reproduced, found.causes, found.case) == (False, [], None)
    assert found.untested


def test_another_error_is_not_success():
    def picky(state):
        share(state)
        raise ValueError("never good enough")

    found = investigate(billing(picky, 1), {"terms": TERMS})
    assert (found.reproduced, found.causes) == (True, [])
    other = investigate(billing(noise=1), {"terms": TERMS}, today=billing(lambda s: s["no"], 1))
    assert "does not reproduce" in other.untested[0]


def test_experiments_are_bounded_in_number_and_time():
    found = investigate(billing(), {"terms": TERMS}, max_experiments=5)
    assert (found.experiments, found.causes) == (5, [])
    assert found.untested == ["It stopped at its limit of 5 experiments."]
    released = threading.Event()
    hanging = billing(lambda state: released.wait() and None, 1)
    found = investigate(billing(noise=1), {"terms": TERMS}, today=hanging, timeout=0.01)
    released.set()
    assert found.untested == ["It stopped when a run took over 0.01 s."]


APP = """
from eventgraph import START, Channel, Graph

graph = Graph({"prices": Channel(list)})
graph.add_node("add_up", lambda state: {"prices": [float(price) for price in state["prices"]]})
graph.add_edge(START, "add_up")
"""


def test_the_written_test_fails_until_the_fix_and_holds_text_as_data(tmp_path):
    hostile = "'''\"\"\"\n{0}\\\r\0__import__('os')._exit(7)  # \u202e"
    (app := tmp_path / "shop.py").write_text(APP)
    exec(APP, scope := {})
    found = investigate(scope["graph"], {"prices": ["1", hostile, "2"]})
    assert found.input == {"prices": [hostile]}
    write_test(found, f"{app}:graph", test := tmp_path / "test_shop.py")
    with pytest.raises(eg.InvalidArgument, match="exists already"):
        write_test(found, f"{app}:graph", test)

    def run_test():
        command = [sys.executable, "-B", "-m", "pytest", "-q", "--disable-plugin-autoload", test]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "ValueError: could not convert" in run_test().stdout
    app.write_text(APP.replace("float(price)", "len(price)"))
    assert run_test().returncode == 0


def test_why_finds_what_broke_a_subagent_s_model_with_few_live_calls():
    fetched = []

    def fetch(page: int) -> str:
        fetched.append(page)
        return "poison" if page == 2 else "fine"

    def reply(request):
        said = [message.content for message in request.messages if message.role != "system"]
        if said[0] == "Go":
            return (
                "Sorry."
                if said[1:]
                else ToolCall("task", {"subagent_type": "reader", "description": "Read."})
            )
        if "poison" in said:
            raise ValueError("unreadable")
        return ToolCall("fetch", {"page": said.count("fine") + 1})

    reader = TypedAgent("reader", "Reads.", tools=[fetch])
    graph = create_react_graph(ScriptedProvider(repeat(reply)), subagents=[reader])
    with Engine(graph, ":memory:") as engine:
        with suppress(NodeFailed):
            engine.run({"messages": "Go"}, thread="t")
        first = why(engine.log, "t", graph=graph)[0]
        assert (first.kind, first.thread) == ("cause", engine.log.children("t")[0].thread)
        assert first.evidence["path"].startswith("messages[4]")
        assert find_cause(graph, engine.log, "t").model_calls == 20
    assert fetched == [1, 2]


def test_a_task_gets_a_copy_of_its_workspace(tmp_path):
    def bill(state, ctx):
        rate = float((ctx.workspace / "rate").read_text())
        out = ctx.workspace / "bill"
        ctx.effect(
            "save", lambda terms: out.write_text(str(terms)), state["terms"], repeatable=True
        )
        return {"total": rate * share(state)["total"]}

    (tmp_path / "rate").write_text("2")
    graph = billing(bill, 1)
    with Engine(graph, ":memory:") as engine:
        with suppress(NodeFailed):
            engine.run({"terms": TERMS}, thread="t", workspace=tmp_path)
        (tmp_path / "rate").write_text("changed since")
        before = {path: path.read_text() for path in tmp_path.iterdir()}
        found = find_cause(graph, engine.log, "t")
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before
    assert (found.causes[0].where, found.case) == ("terms.tax.parts", None)


def test_the_first_of_several_bad_parts_is_named():
    graph = chain(invert=lambda state: {"x": [1 / n for n in state["x"]]})
    found = investigate(graph, {"x": [1, 2, 0, 3, 0, 4]})
    (cause,) = found.causes
    assert (cause.node, cause.where, cause.is_alone) == (None, "x[2]", False)
    assert found.input == {"x": [0]}


@pytest.mark.parametrize("seed", range(6))
def test_a_planted_write_is_found_among_random_ones(seed):
    draw = Random(seed)
    rows, nodes = [[1] * 4 for _ in range(4)], {}
    start, planted, place = (
        deepcopy(rows),
        draw.randrange(12),
        (draw.randrange(4), draw.randrange(4)),
    )
    for step in range(12):
        rows = deepcopy(rows)
        rows[draw.randrange(4)][draw.randrange(4)] = draw.randint(2, 9)
        rows[place[0]][place[1]] *= step < planted
        nodes[f"n{step}"] = partial(lambda rows, state: {"x": rows, "log": ["noise"]}, rows)
    graph = chain(**nodes, last=lambda state: {"x": [1 / n for row in state["x"] for n in row]})
    found = investigate(graph, {"x": start})
    assert (found.causes[0].node, found.causes[0].path) == (f"n{planted}", place)
    assert found.input == {"x": [[0]]}


def test_a_case_passes_only_at_an_obstacle_that_lies_beyond_the_failure(tmp_path):
    charged = []

    def shop(before=lambda ctx: None, least=0):
        def bill(state, ctx):
            before(ctx)
            ctx.effect("charge", charged.append, 100 / max(state["x"], least))

        return chain(spoil=lambda state: {"x": 0}, bill=bill)

    case = investigate(shop(), {"x": 4}).case
    rerun_task(shop(least=1), case)
    with pytest.raises(AssertionError, match="outside an effect"):
        rerun_task(shop(lambda ctx: (tmp_path / "audit").touch()), case)
    with pytest.raises(AssertionError, match="it calls 'audit'"):
        rerun_task(shop(lambda ctx: ctx.effect("audit", charged.append, 0)), case)
    assert (charged, list(tmp_path.iterdir())) == ([], [])


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_step_that_takes_its_idempotency_key_charges_nobody(is_inside):
    charges = []

    def pay(state, ctx):
        key = None if is_inside else ctx.idempotency_key("pay")

        def charge(total):
            with suppress(Exception):
                charges.append((key or eg.idempotency_key("pay"), total))

        ctx.effect("pay", charge, share(state)["total"], repeatable=True)

    found = investigate(billing(pay, 1), {"terms": TERMS})
    assert (charges, found.reproduced, found.causes) == ([], True, [])
    assert "which uses an idempotency key" in found.untested[0]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def after_the_failure(act):
    def bill(state, ctx):
        ctx.effect("act", lambda total: act(ctx) and None, share(state), repeatable=True)

    return billing(bill, 1)


@pytest.mark.parametrize(
    "act",
    ["write", "elsewhere", "append", "rewrite", "delete", "program", "log", "database", "uri"],
)
def test_a_repeatable_effect_changes_no_file_and_no_log(tmp_path, act):
    (folder := tmp_path / "project").mkdir()
    (report := folder / "report").write_text("real")

    def append(_):
        with report.open("a") as file:
            file.write("made up")

    with eg.Log(tmp_path / "runs.db") as log:
        acts = {
            "write": lambda _: report.write_text("made up"),
            "elsewhere": lambda _: (folder.parent / "other").write_text("made up"),
            "append": append,
            "rewrite": lambda _: (folder.parent / "other").open("a+").close(),
            "database": lambda _: sqlite3.connect(folder / "cache.db").close(),
            "uri": lambda _: sqlite3.connect((folder / "cache.db").as_uri(), uri=True).close(),
            "delete": lambda _: report.unlink(),
            "program": lambda _: subprocess.run(["rm", "report"], cwd=folder),
            "log": lambda _: log.memory.put(("bills",), "last", "made up"),
        }
        with Engine(graph := after_the_failure(acts[act]), log) as engine, suppress(NodeFailed):
            engine.run({"terms": TERMS}, thread="t", workspace=folder)
        found = find_cause(graph, log, "t")
        assert log.memory.get(("bills",), "last") is None
    assert (files_in(folder), (tmp_path / "other").exists()) == ({report: b"real"}, False)
    assert "in a repeatable effect" in found.untested[0]


def test_a_repeatable_effect_may_read_trace_and_work_in_its_copy(tmp_path):
    (folder := tmp_path / "project").mkdir()

    def act(ctx):
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname()).close()
        sqlite3.connect(tmp_path / "prices.db").close()
        with (tmp_path / "trace").open("a") as trace:
            trace.write("called")
        subprocess.run(["touch", "built"], cwd=ctx.workspace, check=True)

    with Engine(graph := after_the_failure(act), ":memory:") as engine:
        with suppress(NodeFailed):
            engine.run({"terms": TERMS}, thread="t", workspace=folder)
        found = find_cause(graph, engine.log, "t")
    assert (found.causes[0].where, files_in(folder)) == ("terms.tax.parts", {})


def test_a_write_to_memory_is_dropped_and_a_new_read_is_reported():
    def keep(state, ctx):
        ctx.memory.put(("bills",), "last", share(state)["total"])

    def look(state, ctx):
        total = share(state)["total"]
        with suppress(Exception):
            ctx.memory.get(("bills",), str(total))

    with Engine(graph := billing(keep, 1), ":memory:") as engine:
        with suppress(NodeFailed):
            engine.run({"terms": TERMS}, thread="t")
        assert find_cause(graph, engine.log, "t").causes[0].where == "terms.tax.parts"
        assert engine.log.memory.get(("bills",), "last") is None
    found = investigate(billing(look, 1), {"terms": TERMS})
    assert (found.causes, "it reads memory" in found.untested[0]) == ([], True)


def test_one_run_cannot_pass_the_limit_of_model_calls():
    provider = ScriptedProvider(repeat("More."))

    def chat(state, ctx):
        share(state)
        for turn in range(50):
            call_model(ctx, provider, str(turn))

    assert investigate(billing(chat, 1), {"terms": TERMS}).model_calls == 20
    assert len(provider.requests) == 20


def test_a_run_that_was_left_behind_makes_no_more_calls():
    released, ended, calls = threading.Event(), threading.Event(), []

    def late(state, ctx):
        try:
            released.wait()
            ctx.effect("look", calls.append, 1, repeatable=True)
        finally:
            ended.set()

    investigate(billing(noise=1), {"terms": TERMS}, today=billing(late, 1), timeout=0.01)
    released.set()
    ended.wait()
    assert calls == []
