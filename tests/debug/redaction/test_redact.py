"""Redaction reaches every place where a secret may stand, and leaves a log that works."""

import html
import json
import random
import re
import shlex
import subprocess
import sys
from base64 import b64encode
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Literal
from urllib.parse import quote, quote_plus
from uuid import UUID

import apsw
import pytest

import eventgraph as eg
from eventgraph import END, Channel, Command, Engine, Log, Send, append
from eventgraph.agents import create_react_graph
from eventgraph.core.codec.untyped import plain
from eventgraph.core.events import Extension, Progressed
from eventgraph.debug import replay
from eventgraph.debug.exports import export_lines
from eventgraph.debug.redaction import REDACTED, redact
from eventgraph.debug.searching import search
from eventgraph.debug.upkeep import verify
from eventgraph.log.access import journals_of
from eventgraph.models import ScriptedProvider, ToolCall, model_calls
from tests.debug.upkeep_support import asking, counter, everything, run
from tests.engine import test_random_graphs as random_graphs
from tests.engines import chain
from tests.stores import sql

SECRET = "sk-Zq81xWv47KpL09mNb3Tc"
AWKWARD = "pä'ss\"w\\ört/Xy 77😀Qq"
PADDING = "Some words that make a text long enough to be stored as a change. " * 5


@pytest.fixture
def log(db):
    with Log(db, durability="normal") as opened:
        yield opened


def on_disk(db):
    """Read by another process, since reading the files here would drop SQLite's locks."""
    script = "import sys; [sys.stdout.buffer.write(open(f, 'rb').read()) for f in sys.argv[1:]]"
    return subprocess.check_output([sys.executable, "-c", script, *db.parent.glob(f"{db.name}*")])


def assert_gone(log, db, *pieces):
    stored = on_disk(db)
    assert [piece for piece in pieces if piece.encode() in stored] == []
    assert verify(log).problems == []


def looping(schema, node, steps):
    graph = chain(schema, node=node)
    graph.add_conditional_edges("node", lambda state: "node" if state["n"] < steps else END)
    return graph


def test_a_secret_leaves_every_kind_of_event_and_every_file(log, db, snapshot_pace):
    snapshot_pace(1)

    def first(state, ctx):
        ctx.progress({"using": SECRET})
        ctx.effect(f"call {SECRET}", lambda *a, **k: {SECRET: SECRET}, SECRET, key_=SECRET)
        return Command(update={"log": [SECRET]}, sends=[Send("second", {"x": f"<{SECRET}>"})])

    def second(state, ctx):
        ctx.interrupt({SECRET: state["x"]}, returns=Literal[SECRET, "no"])
        raise ValueError(f"bad key {SECRET}")

    graph = chain({"x": Channel(initial=SECRET), "log": Channel(reducer=append)}, first=first)
    graph.add_node("second", second)
    with Engine(graph, log) as engine:
        engine.run({"log": [SECRET]}, thread="failed")
        engine.fork("failed", to="asks")
        with pytest.raises(eg.NodeFailed):
            engine.resume("failed", SECRET)
    run(counter(2), log, "clean")
    clean = log.events("clean")
    assert search(log, SECRET)
    assert SECRET.encode() in on_disk(db)

    done = redact(log, SECRET)

    assert (set(done.positions), done.erased) == ({"failed", "asks"}, True)
    assert not db.with_name(f"{db.name}-search").exists()
    assert_gone(log, db, SECRET[3:12], SECRET[12:])
    assert search(log, SECRET) == []
    assert log.events("clean") == clean
    assert log.inbox()[0].interrupts[0].value == {REDACTED: f"<{REDACTED}>"}
    assert log.state("failed").error.message == f"bad key {REDACTED}"
    record = Extension("eventgraph.redaction", {"positions": done.positions["failed"]})
    assert log.events("failed")[-1].event == record
    assert redact(log, SECRET).positions == {}


@pytest.mark.parametrize(
    "spell",
    [
        repr,
        ascii,
        json.dumps,
        lambda text: json.dumps(text, ensure_ascii=False),
        lambda text: repr(json.dumps(text)),
        lambda text: json.dumps(json.dumps(text)),
        lambda text: repr(text.encode()),
        lambda text: quote(text, safe=""),
        lambda text: quote(quote_plus(json.dumps(text)[1:-1])),
        lambda text: re.sub("%..", lambda match: match[0].lower(), quote(text)),
        lambda text: json.dumps(json.dumps(json.dumps(text))),
        lambda text: json.dumps(text).replace("e4", "E4").replace("/", r"\u002f"),
        lambda text: text.encode().hex(),
        html.escape,
        re.escape,
        shlex.quote,
    ],
)
def test_escaped_forms(log, spell):
    run(chain(a=lambda state: {"x": spell(AWKWARD)}), log, "t")
    redact(log, AWKWARD)
    assert log.state("t").values["x"].strip("b'\"\\") == REDACTED


@pytest.mark.parametrize("user", ["", "a", "ab"])
def test_base64_at_any_alignment(log, user):
    header = b64encode(f"{user}:{SECRET}".encode()).decode()
    run(chain(a=lambda state: {"x": header}), log, "t")
    redact(log, SECRET)
    assert len(log.state("t").values["x"].replace(REDACTED, "")) <= 8


def test_a_value_that_an_error_abbreviates(log, db):
    long = SECRET * 3
    with pytest.raises(eg.InvalidValue, match=r"\.\.\."):
        run(chain({"x": Channel(int)}, a=lambda state: {"x": long}), log, "t")
    redact(log, long)
    assert_gone(log, db, long[:8], long[-8:])


def test_a_beginning_or_end_beside_an_ellipsis(log):
    run(chain(a=lambda state: {"x": f"{SECRET[:12]}… or …{SECRET[-9:]}"}), log, "t")
    redact(log, SECRET)
    assert log.state("t").values["x"] == f"{REDACTED}… or …{REDACTED}"


def test_a_redacted_path_or_effect_key_replays(log):
    def node(state, ctx):
        return {"x": ctx.effect(f"get {SECRET}", str, PurePosixPath("/keys", SECRET))}

    run(chain(a=node), log, "t")
    redact(log, SECRET)
    assert replay(chain(a=node), log, "t").divergence is None


def test_tagged_values_keep_their_types(log, db):
    def values(text):
        path = PurePosixPath("/keys", text)
        return [b"\xff" + text.encode(), f"\ud800{text}", (text,), {text}, {1: text}, path]

    run(chain(a=lambda state: {"x": values(SECRET)}), log, "t")
    redact(log, SECRET)
    assert log.state("t").values["x"] == values(REDACTED)
    assert_gone(log, db, SECRET)


def test_keys_that_would_become_one_stay_apart(log):
    run(chain(a=lambda state: {"x": {SECRET: 1, AWKWARD: 2}}), log, "t")
    redact(log, SECRET)
    redact(log, AWKWARD)
    assert list(log.state("t").values["x"].values()) == [1, 2]


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("wrap", [str, lambda text: {"reasoning": text}, str.encode])
def test_progress_split_across_chunks_and_events(log, size, wrap):
    text = f"<{SECRET}>"

    def stream(state, ctx):
        for start in range(0, len(text), size):
            ctx.progress(wrap(text[start : start + size]))
            if start % 2:
                ctx.effect("between", lambda: None)

    run(chain(stream=stream), log, "t")
    redact(log, SECRET)
    events = [entry.event for entry in log.events("t") if type(entry.event) is Progressed]
    chunks = [plain(value) for event in events for value in event.values]
    texts = [
        c["reasoning"] if type(c) is dict else c if type(c) is str else c.decode() for c in chunks
    ]
    assert len(events) > 1
    assert "".join(texts).replace(REDACTED, "") == "<>"


REDUCERS = {
    "text": (lambda old, new: (old or "") + new, str),
    "in a dict": (lambda old, new: {"k": 1, "t": (old or {"t": ""})["t"] + new}, lambda v: v["t"]),
    "bytes": (lambda old, new: (old or b"") + new.encode(), bytes.decode),
    "in a list": (lambda old, new: [0, (old or [0, ""])[1] + new], lambda v: v[1]),
    "in a tuple": (lambda old, new: ((old or ("",))[0] + new,), lambda v: v[0]),
    "as a list": (lambda old, new: [*(old or []), new], "".join),
}


@pytest.mark.parametrize("kind", REDUCERS)
@pytest.mark.parametrize("lead", ["<", PADDING])
def test_a_secret_that_grows_through_a_custom_reducer(log, db, kind, lead):
    reducer, read = REDUCERS[kind]
    chunks = [lead, f" {SECRET[:9]}", SECRET[9:16], f"{SECRET[16:]} ", ">"]
    schema = {"n": Channel(int, initial=0), "x": Channel(reducer=reducer)}
    graph = looping(schema, lambda s: {"n": s["n"] + 1, "x": chunks[s["n"]]}, len(chunks))
    run(graph, log, "t")
    redact(log, SECRET)
    texts = [read(log.state("t", at=step).values["x"]) for step in range(1, 6)]
    assert all(REDACTED in text for text in texts[1:])
    rest = [lead, f"{lead} ", f"{lead} ", f"{lead}  ", f"{lead}  >"]
    assert [text.replace(REDACTED, "") for text in texts] == rest
    assert_gone(log, db, SECRET[:9], SECRET[9:16], SECRET[16:])
    assert replay(graph, log, "t").divergence is None


def test_effect_arguments_stored_as_changes_and_borrowed(log, db):
    def call(state, ctx):
        text = (PADDING + SECRET)[: len(PADDING) + 9 * state["n"]]
        ctx.effect("e", lambda **_: None, text=text, data=text.encode(), log=state["log"])
        return {"n": state["n"] + 1, "log": [{"said": SECRET}]}

    run(looping({"n": Channel(int, initial=0), "log": Channel(reducer=append)}, call, 4), log, "t")
    redact(log, SECRET)
    assert [effect.kwargs for effect in log.effects("t")] == [
        {"text": text, "data": text.encode(), "log": [{"said": REDACTED}] * n}
        for n, text in enumerate([PADDING, *[PADDING + REDACTED] * 3])
    ]
    assert_gone(log, db, SECRET[:9])


def test_an_agent_replays_without_a_false_divergence(log, db):
    phrase = "correct horse battery staple"  # A reply streams word by word.

    def sign_in(password: str) -> str:
        """Sign in."""
        return f"Accepted {password}"

    script = [ToolCall("sign_in", {"password": phrase}), f"I used {phrase} for you."]
    agent = create_react_graph(ScriptedProvider(script), [sign_in], instructions=f"Use {phrase}.")
    run(agent, log, "t", {"messages": f"{PADDING} It is {phrase}"})
    redact(log, phrase)
    assert_gone(log, db, *phrase.split())
    *_, last = model_calls(log, "t")
    assert last.request.messages[0].content == f"Use {REDACTED}."
    assert last.reply.message.content == f"I used {REDACTED} for you."
    assert replay(agent, log, "t").divergence is None


def test_a_paused_thread_resumes_without_asking_or_acting_again(log):
    calls = []

    def node(state, ctx):
        ctx.effect(f"pay {state['x']}", calls.append, state["x"])
        return {"log": [ctx.interrupt({"use": state["x"]}), state["x"]]}

    with Engine(chain(outer=chain(node=node)), log) as engine:
        engine.run({"x": SECRET}, thread="t")
        redact(log, SECRET)
        assert engine.resume("t", "yes").values["log"] == ["yes", REDACTED]
    assert calls == [SECRET]


@pytest.mark.parametrize("seed", range(5))
def test_forks_at_any_position_and_deleted_ancestors_are_chained_anew(log, db, seed):
    draw, names = random.Random(seed), ["root"]
    with Engine(counter(3, SECRET), log) as engine:
        engine.run(thread="root")
        for index in range(8):
            parent = draw.choice(names)
            position = draw.randint(3, len(log.events(parent)))
            names.append(engine.fork(parent, at=f"{parent}@{position}", to=f"f{index}").thread)
            if index % 2:
                engine.ensure(None, thread=names[-1])
    for name in draw.sample(names[:-1], 4):
        log.delete(name)
    before = {name: state.values["log"] for name, (_, state) in everything(log).items()}
    redact(log, SECRET)
    assert_gone(log, db, SECRET)
    for name, notes in before.items():
        assert log.state(name).values["log"] == [note.replace(SECRET, REDACTED) for note in notes]


@pytest.mark.parametrize("seed", range(10))
def test_every_state_of_a_random_graph_is_as_before_but_for_the_secret(
    log, seed, snapshot_pace, monkeypatch
):
    def states():
        places = [f"t@{entry.position}" for entry in entries]
        arguments = [effect.args for effect in log.effects("t")]
        return repr([[asdict(log.state("t", at=at)) for at in places], arguments])

    snapshot_pace(1)
    values = [SECRET, (1, SECRET), {SECRET: [1]}, {2: SECRET.encode()}, PADDING + SECRET, None]
    monkeypatch.setattr(random_graphs, "VALUES", values)
    with Engine(random_graphs.random_graph(random.Random(seed)), log) as engine:
        for _ in range(2):
            list(random_graphs.stream_to_the_end(engine, engine.stream(thread="t"), "t"))
    entries = log.events("t")[::5]
    assert verify(log).ok
    before = states()
    redact(log, SECRET)
    assert verify(log).ok
    assert states() == before.replace(SECRET, REDACTED)


def test_what_a_deleted_thread_left_behind_is_erased(log, db):
    run(chain({"x": Channel(initial=SECRET)}, a=lambda state: {"x": SECRET * 999}), log, "value")
    run(chain(**{SECRET: lambda state: None}), log, "name")
    log.delete("value")
    log.delete("name")
    assert redact(log, SECRET).positions == {}
    assert_gone(log, db, SECRET)


def test_a_dry_run_changes_nothing(log, db):
    run(counter(2, SECRET), log, "t")
    before = everything(log)
    with Log(db, readonly=True) as reader:
        planned = redact(reader, SECRET, dry_run=True)
    assert everything(log) == before
    assert planned.positions == redact(log, SECRET).positions


@pytest.mark.parametrize(
    ("secret", "thread", "node", "value", "why"),
    [
        (SECRET, f"for {SECRET}", "a", None, "name of thread"),
        (SECRET, "t", f"use {SECRET}", None, "name in the graph"),
        ("4111111111111111", "t", "a", 4111111111111111, "a number"),
        (str(UUID(int=7)), "t", "a", UUID(int=7), "type uuid"),
        ("abc", "t", "a", None, "at least 4"),
        ("args", "t", "a", None, "stored with"),
        ("user", "t", "a", None, "stored with"),
    ],
)
def test_what_cannot_be_replaced_is_refused_unseen(log, secret, thread, node, value, why):
    run(counter(1, secret), log, "first")
    run(chain(**{node: lambda state: {"x": value}}), log, thread)
    before = everything(log)
    with pytest.raises(eg.InvalidArgument, match=why) as refusal:
        redact(log, secret)
    assert secret not in str(refusal.value)
    assert everything(log) == before


def test_it_is_refused_while_an_affected_thread_runs_but_not_another(log):
    run(counter(1, SECRET), log, "first")
    before = log.events("first")

    def refused(state):
        with pytest.raises(eg.ThreadBusy):
            redact(log, SECRET)
        assert log.events("first") == before

    run(chain(a=refused), log, "affected", {"x": SECRET})
    result = run(chain(a=lambda state: {"x": list(redact(log, SECRET).positions)}), log, "other")
    assert result.values["x"] == ["first", "affected"]
    assert verify(log).ok


def test_damage_is_not_chained_over(log, db):
    run(counter(2, SECRET), log, "t")
    sql(db, "UPDATE commits SET events = replace(events, ' 1', ' 7')")
    with pytest.raises(eg.CorruptLog):
        redact(log, SECRET)


def test_what_is_written_during_the_search_is_redacted_too(log, db):
    run(asking(), log, "t", {"x": SECRET})

    def meanwhile(done, total):
        if done == total and len(log.threads()) == 1:
            log.fork("t", to="late")

    assert set(redact(log, SECRET, progress=meanwhile).positions) == {"t", "late"}
    assert_gone(log, db, SECRET)


def test_a_fork_that_read_its_parent_before_a_redaction_is_not_stored(log, monkeypatch):
    run(counter(1, SECRET), log, "t")
    queue = journals_of(log).queue
    submit = queue.submit
    monkeypatch.setattr(queue, "submit", lambda *given: (redact(log, SECRET), submit(*given))[1])
    with pytest.raises(eg.ThreadBusy):
        log.fork("t", to="late")
    assert [info.thread for info in log.threads()] == ["t"]


def test_it_says_when_a_reader_holds_the_old_bytes_back(log, db, monkeypatch):
    monkeypatch.setattr("eventgraph.log.sqlite.upkeep.READERS_WAIT_S", 0)
    run(counter(2, SECRET), log, "t")
    reader = apsw.Connection(str(db))
    reader.execute("BEGIN; SELECT count(*) FROM commits").fetchall()
    with pytest.raises(eg.StorageError, match="old bytes are still in the file"):
        redact(log, SECRET)
    reader.close()
    assert redact(log, SECRET).erased
    assert_gone(log, db, SECRET)


def test_a_log_in_memory():
    with Log(":memory:") as log:
        run(counter(2, SECRET), log, "t")
        log.fork("t", to="fork")
        assert redact(log, SECRET).erased
        assert SECRET.encode() not in b"".join(export_lines(log, "fork"))
        assert verify(log).ok


def test_an_effect_is_found_again_although_its_key_was_redacted(log):
    calls = []

    def pay(state, ctx):
        ctx.effect(f"pay {SECRET}", lambda: calls.append("first"))
        ctx.interrupt("ok?")
        ctx.effect("pay another", lambda: calls.append("second"))

    with Engine(chain(pay=pay), log) as engine:
        engine.run(thread="t")
        redact(log, SECRET)
        assert engine.resume("t", True).status == "completed"
    assert calls == ["first", "second"]


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        (SECRET, f"{SECRET}\x1a"),
        (SECRET, f"\ufeff {SECRET}\u200b"),
        (SECRET, f"{SECRET[:9]}\xad{SECRET[9:]}"),
        (f"{SECRET[:9]}\u200b{SECRET[9:]}", SECRET),
        ("pa\u0308sswort-81", "pässwort-81"),
        ("pässwort-81", "pa\u0308sswort-81"),
    ],
)
def test_what_cannot_be_seen_hides_no_secret(log, stored, given):
    run(asking(), log, "t", {"x": f"My key {stored} fails"})
    redact(log, given)
    assert log.state("t").values["x"] == f"My key {REDACTED} fails"


@pytest.mark.parametrize("given", [f'"{SECRET}"', f"{SECRET}\n", SECRET.lower()])
def test_a_near_miss_is_no_success(log, given):
    run(asking(), log, "t", {"x": SECRET})
    with pytest.raises(eg.InvalidArgument, match="thread 't' has one") as refusal:
        redact(log, given)
    assert SECRET.lower() not in str(refusal.value).lower()
