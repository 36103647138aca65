"""Ledgers: how they are stored and found, and which of them are deleted with a thread."""

from datetime import UTC, datetime
from itertools import repeat

import pytest

from eventgraph import Log, StorageError, debug
from eventgraph.agents import TypedAgent, create_plan_execute_graph, create_react_graph
from eventgraph.log.access import ledgers_of
from eventgraph.log.views import LATEST
from eventgraph.models import ScriptedProvider, ToolCall
from eventgraph.strict import RecordedProfile, Stepper
from tests.format_1.reading import lay_out
from tests.stores import sql, store_of
from tests.strict.hosts import verdicts


@pytest.fixture
def log(location):
    with Log(location, durability="normal") as log:
        yield log


def attached(engine, profile):
    profile.attach(getattr(engine, "_engine", engine), owner="alice", stepper=Stepper())
    return engine


def stored(log):
    """Every event of every thread and ledger."""
    store = store_of(log)
    return b"".join(c.events for h in store.heads() for c in store.read(h.id, 1, LATEST, 10_000))


@pytest.mark.parametrize("how", ["delete", "prune"])
@pytest.mark.sampled
def test_the_steppers_feeds_go_with_their_thread(open_engine, log, how):
    def answer(request):
        if request.messages[0].content == "Plan.":
            return "[]"
        is_asked = request.tools and request.messages[-1].role == "user"
        task = {"subagent_type": "aide", "description": request.messages[-1].content}
        return ToolCall("task", task) if is_asked else "Done."

    profile = RecordedProfile(ScriptedProvider(repeat(answer)), log)
    graphs = {
        "t": create_react_graph(profile.provider, subagents=[TypedAgent("aide", "Helps.")]),
        "plan": create_plan_execute_graph(profile.provider, [], "Plan.", "E", "R"),
    }

    def run(graph, thread, text):
        engine = attached(open_engine(graphs[graph], log), profile)
        engine.run({"messages": text}, thread=thread)

    for name in graphs:
        run(name, name, "A private diagnosis.")
    before = datetime.now(UTC)
    run("t", "t/agent@1", "Hello.")  # Its feed's name could be that of a subgraph of "t".
    profile.feed("alice", "stepper/notes").append("The host's own.")
    if how == "prune":
        debug.prune(log, before=before)
    else:
        for name in graphs:
            log.delete(name)
    assert (b"diagnosis" in stored(log), b"host's own" in stored(log)) == (False, True)

    run("t", "t", "The name is free again.")
    assert verdicts(log, "t") == verdicts(log, "t/agent@1") == ["verified"] * 3
    assert debug.verify(log).ok


def test_a_fork_keeps_the_feeds_that_its_audit_needs(open_engine, log):
    profile = RecordedProfile(ScriptedProvider(["Done."]), log)
    engine = attached(open_engine(create_react_graph(profile.provider), log), profile)
    engine.run({"messages": "A private diagnosis."}, thread="t")
    engine.fork("t", to="fork")
    log.delete("t")
    assert verdicts(log, "fork") == ["verified"]
    log.delete("fork")
    assert stored(log) == b""


def entries(log):
    ledgers = ledgers_of(log)
    return {name: [entry.data for entry in ledgers.read(name)] for name in ledgers.names()}


def test_a_ledger_is_known_by_its_kind_and_leaves_its_name_to_threads(open_engine, log, tmp_path):
    large = "x" * 50_000  # Enough for a thread to get a snapshot.
    assert ledgers_of(log).append("t", 0, "note", large)
    assert log.threads() == []
    open_engine(create_react_graph(ScriptedProvider(["Done."])), log).run(
        {"messages": "Hello."}, thread="t"
    )
    log.fork("t", to="fork")
    log.delete("t")
    assert debug.verify(log).ok
    debug.backup(log, tmp_path / "copy.db")
    with Log(tmp_path / "copy.db", readonly=True) as copy:
        assert entries(log) == entries(copy) == {"t": [large]}
    assert sql(tmp_path / "copy.db", "SELECT name FROM threads WHERE kind = 'ledger'") == [("t",)]


def test_the_ledgers_of_format_1_are_found_before_and_after_its_migration(location):
    with Log(lay_out(location), readonly=True) as log:
        before = entries(log)
    name = min(before)
    with Log(location) as log:
        assert entries(log) == before
        assert ledgers_of(log).append(name, len(before[name]), "note", "more")
        assert entries(log) == before | {name: [*before[name], "more"]}
        assert debug.verify(log).ok
    assert sql(location, "SELECT count(*) FROM threads WHERE kind = 'ledger'") == [(len(before),)]


@pytest.mark.parametrize("feed", ["begun", "new"])
def test_a_read_only_log_is_not_written_through_a_feed(location, feed):
    with Log(location) as log:
        RecordedProfile(ScriptedProvider([]), log).feed("alice", "begun").append("First.")
    with Log(location, readonly=True) as log:
        before = stored(log)
        with pytest.raises(StorageError, match="read-only"):
            RecordedProfile(ScriptedProvider([]), log).feed("alice", feed).append("Second.")
        assert stored(log) == before


def test_an_entry_that_the_store_refuses_is_an_error(log, monkeypatch):
    ledgers = ledgers_of(log)
    ledgers.append("notes", 0, "note", "a")
    with monkeypatch.context() as patch:
        patch.setattr(store_of(log), "append", lambda batch: [StorageError("It is too large.")])
        with pytest.raises(StorageError, match="too large"):
            ledgers.append("notes", 1, "note", "b")
    assert ledgers.append("notes", 1, "note", "c")
    assert entries(log) == {"notes": ["a", "c"]}
