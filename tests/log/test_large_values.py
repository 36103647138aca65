"""Large values: stored once, read only when needed, and gone with their last holder."""

import gc
import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest

from eventgraph import (
    END,
    START,
    Channel,
    Command,
    CorruptLog,
    Engine,
    Graph,
    Log,
    Send,
    add,
    append,
    merge,
)
from eventgraph.agents import create_react_graph
from eventgraph.core.codec.shapes import ANY
from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import identical
from eventgraph.debug import (
    backup,
    export_thread,
    import_thread,
    prune,
    rebuild,
    redact,
    restore,
    search,
    verify,
)
from eventgraph.debug.browsing.recording import Recording
from eventgraph.debug.browsing.threads import thread_info
from eventgraph.log.access import ledgers_of, read_thread
from eventgraph.log.large import ValueTables
from eventgraph.models import Media, Message, ScriptedProvider, ToolCall
from tests.engines import chain
from tests.stores import snapshot_with_every_commit, sql, store_of

SECRET = "sk-live-0123456789"
KEEPER = chain({"x": Channel()}, keep=lambda state: None)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def prose(size, seed=0):
    return noise(size // 2, seed).hex()


def rows(length, seed=0):
    return [{"id": n, "name": prose(30, f"{seed} {n}")} for n in range(length)]


def loop(steps, change, channel=None):
    """Each step writes `change(x, n)` to the channel x."""
    graph = Graph({"x": channel or Channel(), "n": Channel(int, reducer=add, initial=0)})
    graph.add_node("work", lambda state: {"x": change(state["x"], state["n"]), "n": 1})
    graph.add_edge(START, "work")
    graph.add_conditional_edges("work", lambda state: "work" if state["n"] % steps else END)
    return graph


def stored_bytes(location):
    """What the rows hold, which is the same on both stores."""
    columns = {
        "commits": "events",
        "large_values": "data",
        "snapshots": "state",
        "summaries": "interrupts",
    }
    queries = (f"SELECT sum(length({column})) FROM {table}" for table, column in columns.items())
    return sum(sql(location, query)[0][0] or 0 for query in queries)


def value_count(location):
    return sql(location, "SELECT count(*) FROM large_values")[0][0]


def in_files(db, data):
    return any(data in path.read_bytes() for path in db.parent.glob(f"{db.name}*"))


def written(log, thread, after=0):
    events = (entry.event for entry in log.events(thread, after=after))
    return [plain(e.value) for e in events if e.type == "write" and e.channel == "x"]


# Sizes


def test_bytes_that_are_copied_and_forked_cost_their_size(open_engine, db):
    data = noise(3_000_000)
    engine = open_engine(chain({"a": Channel(), "b": Channel()}, copy=lambda s: {"b": s["a"]}))
    engine.run({"a": data}, thread="t")
    engine.fork("t", at=0, to="fork")
    assert engine.resume("fork").values == {"a": data, "b": data}
    engine.close()
    assert db.stat().st_size < 3_450_000


def test_a_long_tool_result_and_an_image_are_stored_once_in_a_chat(open_engine, db):
    text, image = prose(4_000_000), Media("image/png", noise(200_000))

    def read() -> str:
        return text

    def look() -> str:
        return "fine"

    calls = [ToolCall(name, {}, f"c{n}") for n, name in enumerate(["read", "look", "look"])]
    replies = [*(Message("assistant", tool_calls=[call]) for call in calls), "done", "again"]
    engine = open_engine(create_react_graph(ScriptedProvider(replies), [read, look]))
    engine.run({"messages": Message("user", "go", media=[image])}, thread="t")
    messages = engine.run({"messages": "more"}, thread="t").values["messages"]
    assert (messages[0].media, messages[2].content) == ((image,), text)
    engine.close()
    assert 4_200_000 < db.stat().st_size < 4_400_000


def test_400_steps_that_rewrite_a_growing_list_cost_what_they_add(db):
    with Engine(loop(400, lambda x, n: [*x, prose(1000, n)]), db, durability="normal") as engine:
        engine.run({"x": []}, thread="t")
        assert engine.log.state("t", at=250).values["x"] == [prose(1000, n) for n in range(250)]
    assert db.stat().st_size < 1_200_000


TABLE = {"meta": {"title": "t"}, "rows": rows(2000)}
SMALL_CHANGES = {
    "a key": (
        {f"k{n}": prose(40, n) for n in range(2000)},
        lambda x, n: {**x, f"k{n * 90}": n, "last": n},
    ),
    "inside a list": (
        TABLE,
        lambda x, n: {**x, "rows": [*x["rows"][: n * 90], n, *x["rows"][n * 90 + 2 :]]},
    ),
    "a window": (rows(2000), lambda x, n: [*x[3:], n]),
    "inside a text": (prose(100_000), lambda x, n: f"{x[: n * 4000]}é{x[n * 4000 + 9 :]}."),
    "a nested text": ({"a": [prose(100_000)]}, lambda x, n: {"a": [f"{n}{x['a'][0]}"]}),
    "a moved text": (
        {"a": prose(60_000, 1), "b": prose(40_000, 2)},
        lambda x, n: {f"{key}+": f"{n}{text}" for key, text in x.items()},
    ),
    "bytes": (noise(100_000), lambda x, n: x[:n] + b"!" + x[n:]),
}


@pytest.mark.parametrize("kind", SMALL_CHANGES)
@pytest.mark.sampled
def test_a_small_change_is_stored_as_that_change_and_read_whole(kind, db):
    first, change = SMALL_CHANGES[kind]
    versions = [first]
    for n in range(20):
        versions.append(change(versions[-1], n))
    for input in ({"x": first}, None):  # The second engine finds the old value in the log.
        with Engine(loop(10, change), db, durability="normal") as engine:
            engine.run(input, thread="t")
    assert stored_bytes(db) < 155_000
    with Log(db, readonly=True) as log:
        assert written(log, "t") == versions
        assert written(log, "t", after=50) == versions[-len(written(log, "t", after=50)) :]
        assert log.state("t", at=13).values["x"] == versions[13]
        assert verify(log).ok


@pytest.mark.parametrize("reducer", [merge, lambda old, new: {**(old or {}), **new}])
def test_a_small_change_through_a_reducer_is_stored_as_that_change(reducer, db):
    def edit(files, n):
        return {"ab"[n % 2]: f"{n}{files['ab'[n % 2]]}"}

    with Engine(loop(20, edit, Channel(dict, reducer=reducer)), db, durability="normal") as engine:
        engine.run({"x": {"a": prose(100_000, 1), "b": prose(100_000, 2)}}, thread="t")
        assert engine.log.state("t").values["x"]["b"].startswith("191715")
    assert stored_bytes(db) < 260_000


def test_snapshots_do_not_store_a_growing_list_again_beside_a_changing_value(db):
    graph = Graph({"page": Channel(), "notes": Channel(reducer=append)})
    graph.add_node(
        "work", lambda s: {"page": s["page"] + "!", "notes": prose(2000, len(s["notes"]))}
    )
    graph.add_edge(START, "work")
    graph.add_conditional_edges("work", lambda s: "work" if len(s["notes"]) < 100 else END)
    with Engine(graph, db, durability="normal") as engine:
        engine.run({"page": prose(200_000)}, thread="t")
    assert stored_bytes(db) < 700_000


def test_a_value_is_stored_once_wherever_it_stands(any_engine, location):
    value = {"data": noise(5000), "text": prose(5000), "rows": rows(100)}

    def fail(argument):
        raise LookupError(argument["text"], argument)

    def first(state, ctx):
        ctx.progress(value)
        with pytest.raises(LookupError):
            ctx.effect("fail", fail, value)
        result = ctx.effect("echo", lambda given: {"echo": given}, value)
        return Command(update={"all": [result]}, sends=[Send("second", {"x": [value]})] * 2)

    def second(state, ctx):
        return {"all": [ctx.interrupt({"about": state["x"]})]}

    graph = chain({"x": Channel(), "all": Channel(reducer=append)}, first=first)
    graph.add_node("second", second)
    engine = any_engine(graph)
    with snapshot_with_every_commit():
        for thread in ("t", "u"):
            engine.run({"x": value}, thread=thread)
        questions = engine.log.inbox()[0].interrupts
        assert [each.value for each in questions] == [{"about": [value]}] * 2
        engine.resume("t", answers={each.id: value for each in questions})
    assert engine.log.state("t").values["all"] == [{"echo": value}, value, value]
    assert list(engine.log.effects("t"))[1].args == [value]
    assert value_count(location) == 5  # The three parts, and the error's message and traceback.
    assert max(size for (size,) in sql(location, "SELECT length(events) FROM commits")) < 4000
    assert verify(engine.log).ok


def nested(depth, leaf):
    for _ in range(depth):
        leaf = {1: leaf, 2: "x" * 3000}
    return leaf


@pytest.mark.parametrize(
    "value",
    [
        {"$": "large", "v": prose(5000)},
        {(prose(5000), noise(5000)): {prose(5000, 1)}, 2: frozenset(range(2000))},
        {prose(5000): ("\ud800\0é" * 2000, 7**9000, Decimal("1" * 5000), Path(prose(5000)))},
        [prose(4094), prose(4096), noise(4095), noise(4096), prose(5000), prose(5000).encode()],
        [float("inf"), -0.0, 1.0, 1e22, 2**63, True, None] * 300,
        nested(127, noise(5000)),
    ],
    ids=["tag", "keys", "scalars", "sizes", "numbers", "deep"],
)
def test_any_large_value_comes_back_exactly(value, db):
    with Engine(KEEPER, db, durability="normal") as engine, snapshot_with_every_commit():
        engine.run({"x": value}, thread="t")
    with Log(db) as log:
        for found in (log.state("t").values["x"], *written(log, "t")):
            assert identical(ANY.encode(found), ANY.encode(value))
        assert verify(log).ok


def test_data_that_looks_like_a_reference_stays_data(any_engine, location):
    engine = any_engine(KEEPER)
    engine.run({"x": [prose(5000), rows(200)]}, thread="t")
    (event,) = sql(location, "SELECT event FROM events WHERE type = 'write'")[0]
    lookalike = event if isinstance(event, dict) else json.loads(event)
    value = [prose(5000), lookalike, *lookalike["value"]]
    engine.run({"x": value}, thread="u")
    assert engine.log.state("u").values["x"] == value


# Reading


def reads_of(log):
    store = store_of(log)
    return patch.object(store, "value_chain", wraps=store.value_chain)


def test_listing_history_and_an_outline_read_no_large_value(location):
    big = {"text": prose(30_000), "data": noise(9000), "rows": rows(6000)}

    def ask(state, ctx):
        ctx.interrupt(big)

    with Engine(chain({"x": Channel()}, w=lambda s: {"x": big}), location) as engine:
        engine.run(thread="t")
        Engine(chain({"x": Channel()}, ask=ask), engine.log).run(thread="asking")
    with Log(location) as log, reads_of(log) as reads:
        assert log.threads(status="completed")[0].step == 1
        assert log.history("t")[1].writes == ["x"]
        assert log.topology("t").nodes.keys() == {"w"}
        assert (
            thread_info(log, "asking", outline=True).interrupts[0].value["data"]
            == "<9 kB of bytes>"
        )
        recording = Recording(log, "t", outline=True)
        shown = recording.moment(recording.head).top.channels["x"].value
        assert (shown["text"], shown["rows"]) == ("<30 kB of text>", "<311 kB of data>")
        assert recording.step(1).committed
        assert not reads.called
        recording.load_values()
        assert plain(recording.moment(recording.head).top.channels["x"].value) == big
        sql(location, "DELETE FROM summaries")
        assert log.inbox()[0].interrupts[0].value == big
        assert verify(log).ok


def test_the_thread_list_reads_a_large_question_only_when_it_is_used(location):
    big = {"text": prose(9000), "data": noise(9000)}
    with Engine(chain(ask=lambda state, ctx: ctx.interrupt(big) and None), location) as engine:
        (question,) = engine.run(thread="t").interrupts
        with reads_of(engine.log) as reads:
            now, answered, closed, copied = (engine.log.threads()[0] for _ in range(4))
        assert not reads.called
        assert now.interrupts == [question]
        engine.resume("t", answer=1)
        assert asdict(answered)["interrupts"][0]["value"] == big
        copy = deepcopy(copied)
    assert closed.interrupts[0].value == big
    with Log(location) as log:
        log.delete("t")
    assert copy.interrupts == [question]


def test_an_outline_folds_whatever_is_done_to_a_large_value(db):
    turns = count()

    def work(state, ctx):
        n = len(state["log"])
        ctx.effect("send", len, {"all": state["log"], "more": [*rows(200), n]})
        for _ in range(2):  # The second is a change to the items after the borrowed ones.
            ctx.effect("again", len, [*state["log"], prose(3000, n), prose(3000, next(turns))])
        table = {f"k{k}": [k, n] for k in range(1000)}
        return {"log": rows(200, n), "table": table, "custom": table, "one": {"k5": n}}

    def join(old, new):
        return {**(old or {}), **new}

    reducers = {"log": append, "table": merge, "custom": join, "one": join}
    graph = chain({name: Channel(reducer=each) for name, each in reducers.items()}, a=work, b=work)
    with Engine(graph, db, durability="normal") as engine:
        engine.run({"one": {f"k{k}": [k] for k in range(1000)}}, thread="t")
        with snapshot_with_every_commit():
            engine.run(thread="t")
        reader = read_thread(engine.log, "t")
        with reads_of(engine.log) as reads:
            outlines = [
                {name: (cell.version, cell.value) for name, cell in each.after.cells.items()}
                for each in reader.outline().walk()
            ]
            assert reader.outline().fold().thread.step == 4
        assert not reads.called
        versions = {name: version for name, (version, _) in outlines[-1].items()}
        assert versions == engine.log.state("t").versions


def test_reopening_a_thread_reads_only_its_latest_values(db):
    with Engine(loop(40, lambda x, n: noise(500_000, n)), db, durability="normal") as engine:
        engine.run(thread="t")
    with Log(db) as log, reads_of(log) as reads:
        assert log.state("t").values["x"] == noise(500_000, 39)
    assert reads.call_count <= 4


def test_a_thread_that_repeats_anothers_changes_reads_each_once(db):
    with Engine(loop(50, lambda x, n: f"{x}{n}"), db, durability="normal") as engine:
        engine.run({"x": prose(9000)}, thread="t")
        with patch.object(
            ValueTables, "chain", autospec=True, side_effect=ValueTables.chain
        ) as reads:
            engine.run({"x": prose(9000)}, thread="u")
    assert (reads.call_count, value_count(db)) == (51, 51)


def test_a_long_chain_of_deltas_is_read_in_a_few_queries(location):
    with Engine(loop(60, lambda x, n: f"{x}!"), location, durability="normal") as engine:
        engine.run({"x": prose(9000)}, thread="t")
        before_last_step = int(engine.log.history("t")[-2].checkpoint_id.removeprefix("t@"))
        with reads_of(engine.log) as reads:
            assert written(engine.log, "t", after=before_last_step) == [prose(9000) + "!" * 60]
    assert reads.call_count <= 7


def peak_bytes(job):
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_run_and_its_readers_hold_a_few_values_and_not_the_history(db, tmp_path):
    with Engine(loop(60, lambda x, n: prose(500_000, n)), db, durability="normal") as engine:
        assert peak_bytes(lambda: engine.run(thread="t")) < 12_000_000
        assert peak_bytes(lambda: verify(engine.log)) < 12_000_000
        assert peak_bytes(lambda: export_thread(engine.log, "t", tmp_path / "t")) < 12_000_000


def test_a_redaction_holds_a_few_values_and_not_the_history(db):
    with Engine(loop(60, lambda x, n: SECRET + "." * 100_000), db, durability="normal") as engine:
        engine.run(thread="t")
        assert peak_bytes(lambda: redact(engine.log, SECRET)) < 4_000_000
        assert written(engine.log, "t") == ["[REDACTED]" + "." * 100_000] * 60


def test_a_finished_run_frees_its_values_without_the_garbage_collector(open_engine):
    engine = open_engine(chain({"x": Channel()}, keep=lambda s, ctx: {"x": ctx.effect("e", int)}))

    def runs():
        for n in range(20):
            engine.run({"x": prose(1_000_000, n)})
            list(engine.stream({"x": prose(1_000_000, n)}))

    gc.disable()
    try:
        assert peak_bytes(runs) < 10_000_000
    finally:
        gc.enable()


def test_a_reader_holds_a_few_commits_of_many_small_values(location):
    graph = Graph({f"c{n}": Channel() for n in range(50)} | {"n": Channel(int, reducer=add)})
    graph.add_node("work", lambda s: {f"c{n}": "x" * 3000 for n in range(50)} | {"n": 1})
    graph.add_edge(START, "work")
    graph.add_conditional_edges("work", lambda s: "work" if s["n"] < 60 else END)
    with Engine(graph, location, durability="normal") as engine:
        engine.run({"n": 0}, thread="t")
        assert peak_bytes(lambda: all(engine.log.scan("t"))) < 4_000_000
        assert len(engine.log.history("t")) == 61


# Damage


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM large_values WHERE base IS NULL",
        "UPDATE large_values SET data = substr(data, 2) WHERE base IS NULL",
        "UPDATE large_values SET data = substr(data, 2) WHERE base IS NOT NULL",
        "UPDATE large_values SET base = digest",
    ],
)
def test_a_damaged_value_is_reported_and_never_returned(statement, location):
    graph = loop(1, lambda x, n: x + "!")
    with Engine(graph, location, durability="normal") as engine:
        engine.run({"x": prose(5000)}, thread="t")
        sql(location, statement)
        with pytest.raises(CorruptLog, match=r"'t' is damaged at .*large value"):
            engine.log.state("t")
        assert "large value" in verify(engine.log).problems[0].message
        assert len(engine.log.history("t")) == 2
        engine.run({"x": prose(5000)}, thread="again")  # Its writer has the content, and mends it.
        assert engine.log.state("t").values["x"] == prose(5000) + "!"


def test_a_snapshot_that_has_lost_a_value_is_passed_over_and_rebuilt(location):
    graph = loop(4, lambda x, n: {str(n): prose(3000, n)}, Channel(reducer=merge))
    with Engine(graph, location, durability="normal") as engine, snapshot_with_every_commit():
        values = engine.run(thread="t").values
        sql(location, "UPDATE large_values SET data = substr(data, 2)")
        assert engine.log.state("t").values == values
        assert {problem.in_cache for problem in verify(engine.log).problems} == {True}
        assert rebuild(engine.log) == []
        assert verify(engine.log).ok


# Lifetime


def test_a_value_lives_until_its_last_holder_is_gone(location):
    first = prose(9000)
    with Engine(loop(2, lambda x, n: f"{x}{n}"), location) as engine:
        log = engine.log
        engine.run({"x": first}, thread="t")
        engine.fork("t", at=1, to="fork")
        Engine(KEEPER, log).run({"x": f"{first}01"}, thread="other")
        log.delete("t")
        assert (log.state("fork").values["x"], value_count(location)) == (f"{first}0", 3)
        log.delete("fork")  # What the other thread holds was stored as a change to this.
        assert (log.state("other").values["x"], value_count(location)) == (f"{first}01", 1)
        assert verify(log).ok
        prune(log, before=datetime.now(UTC) + timedelta(days=1))
    assert value_count(location) == len(sql(location, "SELECT * FROM holders")) == 0


def test_a_ledger_holds_its_values(location):
    with Engine(KEEPER, location) as engine:
        engine.run({"x": prose(9000)}, thread="t")
        ledgers_of(engine.log).append("notes", 0, "note", [prose(9000)])
        engine.log.delete("t")
        assert [entry.data for entry in ledgers_of(engine.log).read("notes")] == [[prose(9000)]]


def test_a_deleted_value_leaves_the_file_even_if_another_was_a_change_to_it(db):
    with Engine(loop(1, lambda x, n: x.replace(SECRET, "")), db) as engine:
        engine.run({"x": SECRET + prose(9000)}, thread="t")
        Engine(KEEPER, engine.log).run({"x": prose(9000)}, thread="other")
    assert in_files(db, SECRET.encode())
    with Log(db) as log:
        log.delete("t")
        assert log.state("other").values["x"] == prose(9000)
    assert not in_files(db, SECRET.encode())


def test_writers_and_deletions_of_the_same_values_lose_none(location):
    values = [prose(5000, n) for n in range(6)]
    Log(location).close()

    def come_and_go(number):
        with Engine(KEEPER, location, durability="normal") as engine:
            for turn in range(6):
                mine = random.Random(f"{number} {turn}").sample(values, 4)
                engine.run({"x": mine}, thread=f"t{number}")
                assert engine.log.state(f"t{number}").values["x"] == mine
                engine.log.delete(f"t{number}")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(come_and_go, range(3)))
    assert value_count(location) == 0


# Upkeep


def test_exports_backups_and_search_cover_large_values(location, tmp_path):
    graph = loop(5, lambda x, n: [x[0], x[1].replace(f"needle{n}", f"needle{n + 1}")])
    first = [noise(50_000), f"{prose(50_000, 1)} needle0 {prose(50_000, 2)}"]
    with Engine(graph, location, durability="normal") as engine:
        engine.run({"x": first}, thread="t")
        versions = written(engine.log, "t")
        assert [hit.step for hit in search(engine.log, "NEEDLE3")] == [3]
        export_thread(engine.log, "t", tmp_path / "t.jsonl")
        backup(engine.log, tmp_path / "backup.db")
    with Log(tmp_path / "imported.db") as log:
        import_thread(log, tmp_path / "t.jsonl")
    for copy in (tmp_path / "backup.db", tmp_path / "imported.db"):
        with Log(copy) as log:
            assert written(log, "t") == versions
            assert verify(log).ok
        assert stored_bytes(copy) < 170_000


def test_a_restored_backup_has_its_large_values(db, tmp_path):
    with Engine(loop(2, lambda x, n: f"{x}{n}"), db, durability="normal") as engine:
        engine.run({"x": prose(9000)}, thread="t")
        backup(engine.log, tmp_path / "backup.db")
        engine.log.delete("t")
    restore(tmp_path / "backup.db", db)
    with Log(db) as log:
        assert log.state("t").values["x"] == f"{prose(9000)}01"


def test_redaction_reaches_shared_values_and_those_stored_as_changes(location):
    head, tail = prose(20_000, 1), prose(20_000, 2)
    texts = [f"{head} {middle} {tail}" for middle in (SECRET[:7] + "x", SECRET, "gone")]
    graph = loop(3, lambda x, n: {"text": texts[n], "rows": x["rows"], "data": x["data"]})
    first = {"rows": [*rows(200), SECRET], "data": noise(5000) + SECRET.encode()}
    with Engine(graph, location, durability="normal") as engine, snapshot_with_every_commit():
        for thread in ("t", "u"):
            engine.run({"x": first}, thread=thread)
        engine.fork("t", at=2, to="fork")
        assert redact(engine.log, SECRET).positions.keys() == {"t", "u", "fork"}
        assert engine.log.state("fork").values["x"] == {
            "text": f"{head} [REDACTED] {tail}",
            "rows": [*rows(200), "[REDACTED]"],
            "data": noise(5000) + b"[REDACTED]",
        }
        assert engine.log.state("u").values["x"]["text"] == texts[2]
        assert verify(engine.log).ok
    stored = b"|".join(data for (data,) in sql(location, "SELECT data FROM large_values"))
    assert SECRET[7:].encode() not in stored
    assert len(stored) < 100_000  # The last text has lost its base, and is stored whole.
