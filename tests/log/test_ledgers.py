"""The ledgers that copy a thread's conversation are deleted with it, and no others."""

from datetime import UTC, datetime
from itertools import repeat

import pytest

from eventgraph import Log, debug
from eventgraph.agents import TypedAgent, create_plan_execute_graph, create_react_graph
from eventgraph.log.views import LATEST
from eventgraph.models import ScriptedProvider, ToolCall
from eventgraph.strict import RecordedProfile, Stepper
from tests.stores import store_of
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
def test_the_steppers_feeds_go_with_their_thread(open_engine, log, how):
    def answer(request):
        is_asked = request.tools and request.messages[-1].role == "user"
        task = {"subagent_type": "aide", "description": request.messages[-1].content}
        return ToolCall("task", task) if is_asked else "Done."

    profile = RecordedProfile(ScriptedProvider(repeat(answer)), log)
    graphs = {
        "t": create_react_graph(profile.provider, subagents=[TypedAgent("aide", "Helps.")]),
        "plan": create_plan_execute_graph(profile.provider, [], "P", "E", "R"),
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
