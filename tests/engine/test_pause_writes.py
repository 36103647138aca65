"""`ctx.interrupt(update=...)`: what is written at a pause is seen at once, and written once."""

import pytest

from eventgraph import (
    Channel,
    Command,
    Engine,
    IncompleteRun,
    InvalidValue,
    Log,
    Send,
    UnknownChannel,
    append,
    debug,
)
from eventgraph.models import Messages, ScriptedProvider, call_model
from tests.engines import chain, parallel
from tests.processes import die, run_until_killed


def drafting(state, ctx):
    answer = ctx.interrupt("Send it?", update={"x": "draft", "log": "draft"})
    return {"log": f"{answer} after {len(state['log'])}"}


def joined(old, new):
    return f"{old or ''}+{new}"


SHOWN = {"x": "draft", "log": ["draft"]}
ENDED = {"x": "draft", "log": ["draft", "yes after 0"]}


def nested(graph, depth):
    return nested(chain(inner=graph), depth - 1) if depth else graph


@pytest.mark.parametrize("depth", [0, 2])
def test_it_is_seen_during_the_pause_and_written_once(open_engine, depth):
    graph = nested(chain(ask=drafting), depth)
    engine = open_engine(graph)
    paused = engine.run(thread="t")
    assert paused.values == engine.log.state("t").values == engine.state("t").values == SHOWN
    assert engine.log.state("t", at=0).values == {"x": None, "log": []}
    assert engine.fork("t", to="copy").values == SHOWN
    assert debug.replay(graph, engine.log, "t").ok
    for thread in ("t", "copy"):
        assert engine.resume(thread, "yes").values == ENDED
        assert debug.replay(graph, engine.log, thread).ok


def test_a_model_is_not_asked_again_because_of_its_own_draft(open_engine):
    provider = ScriptedProvider(["Dear Ada"])

    def write(state, ctx):
        draft = call_model(ctx, provider, state["messages"]).message
        ctx.interrupt("Send it?", update={"messages": draft})
        ctx.interrupt("Sure?", update={"messages": "Checked."})

    engine = open_engine(chain({"messages": Channel(Messages)}, write=write))
    first = engine.run({"messages": "Write."})
    second = engine.resume(first, "yes")
    said = [[m.content for m in r.values["messages"]] for r in (first, engine.resume(second, 1))]
    assert said == [["Write.", "Dear Ada"], ["Write.", "Dear Ada", "Checked."]]


def test_parallel_tasks_through_a_custom_reducer(open_engine):
    def ask(_state, ctx):
        ctx.interrupt(ctx.node, update={"x": ctx.node})

    engine = open_engine(parallel({"x": Channel(reducer=joined)}, a=ask, b=ask))
    first, second = engine.run(thread="t").interrupts
    assert engine.log.state("t").values["x"] in ("+a+b", "+b+a")
    assert engine.resume(second, 1).values["x"] in ("+a+b", "+b+a")
    assert engine.resume(first, 1).values["x"] == "+a+b"


def test_sends(open_engine):
    def ask(state, ctx):
        ctx.interrupt(state["x"], update={"log": state["x"]})

    graph = chain(fan=lambda _: Command(sends=[Send("ask", {"x": n}) for n in range(3)]))
    graph.add_node("ask", ask)
    engine = open_engine(graph)
    paused = engine.run(thread="t")
    assert sorted(paused.values["log"]) == [0, 1, 2]
    answers = {each.id: 1 for each in paused.interrupts}
    assert engine.resume("t", answers=answers).values["log"] == [0, 1, 2]


def test_it_stays_in_view_while_its_subgraph_goes_on(open_engine):
    inner = chain(ask=drafting, more=lambda state, ctx: ctx.interrupt(state["x"]))
    engine = open_engine(nested(inner, 1))
    paused = engine.resume(engine.run(), "yes")
    assert (paused.interrupt_value, paused.values) == ("draft", SHOWN)


@pytest.mark.parametrize("depth", [0, 1])
def test_an_update_comes_after_it(open_engine, depth):
    graph = nested(chain(ask=drafting), depth)
    engine = open_engine(graph)
    engine.run(thread="t")
    assert engine.update_state("t", {"x": "edited"}).values == {"x": "edited", "log": ["draft"]}
    values = engine.resume("t", "yes", update={"log": "note"}).values
    assert values == {"x": "edited", "log": ["draft", "note", "yes after 2"]}
    assert debug.replay(graph, engine.log, "t").ok


def test_a_new_question_replaces_it(open_engine):
    def ask(state, ctx):
        ctx.interrupt(state["x"], update={"log": state["x"]})

    engine = open_engine(chain(ask=ask))
    engine.run({"x": "old"}, thread="t")
    engine.update_state("t", {"x": "new"})
    asked_anew = engine.resume("t", 1)
    assert asked_anew.values["log"] == engine.resume(asked_anew, 2).values["log"] == ["new"]


def test_it_goes_with_an_abandoned_step(open_engine):
    engine = open_engine(chain(ask=drafting))
    engine.run(thread="t")
    assert engine.abandon("t").values == {"x": None, "log": []}


def test_it_follows_a_renamed_channel(db):
    def graph(name):
        def ask(_state, ctx):
            ctx.interrupt("Fine?", update={name: "draft"})

        return chain({name: Channel(reducer=append)}, ask=ask)

    with Engine(graph("old"), db) as engine:
        engine.run(thread="t")
    with Engine(graph("new"), db) as engine:
        assert engine.update_state("t", {}, renames={"old": "new"}).values == {"new": ["draft"]}
        assert engine.resume("t", 1).values == {"new": ["draft"]}


def test_replay_finds_another_draft(db):
    with Engine(chain(ask=drafting), db) as engine:
        engine.run(thread="t")
        changed = chain(ask=lambda _state, ctx: ctx.interrupt("Send it?", update={"x": "other"}))
        assert not debug.replay(changed, engine.log, "t").ok


@pytest.mark.parametrize(
    ("update", "error"), [({"y": 1}, UnknownChannel), ({"x": "1"}, InvalidValue), (1, InvalidValue)]
)
def test_a_wrong_update_asks_nothing(open_engine, update, error):
    graph = chain({"x": Channel(int)}, ask=lambda _, ctx: ctx.interrupt("Fine?", update=update))
    engine = open_engine(graph)
    with pytest.raises(error):
        engine.run(thread="t")
    assert "asked" not in [entry.event.type for entry in engine.log.events("t")]


def test_an_update_that_cannot_reach_its_subgraph_is_refused(open_engine):
    options = {"input_map": {"x": "x"}, "output_map": {"log": "log"}}
    engine = open_engine(chain(inner=(chain(ask=drafting), options)))
    assert engine.run(thread="t").values["log"] == ["draft"]
    with pytest.raises(IncompleteRun, match="already written channel 'log'"):
        engine.update_state("t", {"log": "note"})


def answer_and_die(db):
    def ask(state, ctx):
        drafting(state, ctx)
        die()

    engine = Engine(chain(ask=ask), db)
    engine.resume(engine.run(thread="t"), "yes")


def test_it_outlives_a_kill(db):
    run_until_killed(answer_and_die, db)
    with Engine(chain(ask=drafting), db) as engine:
        assert engine.log.state("t").values == SHOWN
        assert engine.recover("t").values == ENDED


def test_it_is_exported_and_redacted(db, tmp_path):
    def ask(_state, ctx):
        ctx.interrupt("Fine?", update={"x": "hunter2-secret " + "long " * 2000})

    graph = nested(chain({"x": Channel(reducer=joined)}, ask=ask), 1)
    with Engine(graph, db) as engine, Log(":memory:") as other:
        shown = engine.run(thread="t").values
        debug.export_thread(engine.log, "t", tmp_path / "t.jsonl")
        debug.import_thread(other, tmp_path / "t.jsonl")
        assert other.state("t").values == shown
        debug.redact(engine.log, "hunter2-secret")
        assert debug.verify(engine.log).ok
        redacted = engine.log.state("t").values
        assert ("hunter2" in shown["x"], "hunter2" in redacted["x"]) == (True, False)
        assert engine.resume("t", 1).values == redacted
