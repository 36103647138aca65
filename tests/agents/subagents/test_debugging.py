"""The debugging tools follow a parent into its children."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import apsw
import pytest

from eventgraph import Engine, InvalidValue, Log, Usage
from eventgraph.agents import Delegation, ValidationError, create_react_graph
from eventgraph.debug import export_thread, import_thread, prune, redact, replay, verify, what_if
from tests.agents.scripts import GO, calls
from tests.agents.subagents.cast import agent, echo, model, pay, tasks
from tests.stores import events_text, store_of

LATER = datetime.now(UTC) + timedelta(days=1)


def build(low_tools=(pay,)):
    """`done` reports at once. `mid` delegates to `low`, which waits for an approval."""
    provider = model(
        boss=[tasks("done", "mid"), echo],
        done=["The code is hunter2."],
        mid=[tasks("low"), echo],
        low=[calls(("pay", {"amount": 1})), echo],
    )
    subagents = [agent("done"), agent("mid", subagents=[agent("low", tools=low_tools)])]
    delegation = Delegation(max_depth=2)
    return create_react_graph(
        provider, instructions="boss", subagents=subagents, delegation=delegation
    )


@pytest.fixture
def engine(log):
    with Engine(build(), log) as engine:
        assert engine.run(GO, thread="t").interrupted
        yield engine


def named(log, id):
    return log.threads(graph=id)[0].thread


@pytest.mark.parametrize("finished", [False, True])
def test_replay_finds_a_change_in_a_grandchild(engine, log, finished):
    if finished:
        engine.resume("t", True)
    report = replay(build(), log, "t")
    assert (report.ok, report.skipped) == (True, [])
    assert report.tasks > replay(build(), log, named(log, "mid")).tasks > 0
    found = replay(build(low_tools=()), log, "t").divergence
    assert (found.child, found.kind) == (named(log, "low"), "model_request")
    assert replay(build(low_tools=()), log, "t", last=1).ok


@pytest.mark.parametrize("thread", ["t", "fork"])
def test_an_export_holds_the_children_and_its_import_goes_on(engine, log, tmp_path, thread):
    engine.fork("t", to="fork")
    export_thread(log, thread, path := tmp_path / "run.jsonl")
    assert replay(build(), path).tasks == replay(build(), log, "t").tasks
    with Log(":memory:") as other, Engine(build(), other) as copy:
        import_thread(other, path, to="copy")
        assert [info.thread.partition("/")[0] for info in other.threads()] == ["copy"] * 4
        with pytest.raises(ValidationError):
            other.delete(named(other, "low"))
        result = copy.resume("copy", True)
        assert (result.output["final_response"].endswith("paid 1"), verify(other).ok) == (
            True,
            True,
        )
        assert result.usage == Usage(70, 35)


def test_an_export_cut_off_before_a_child_is_refused(engine, log, tmp_path):
    export_thread(log, "t", path := tmp_path / "run.jsonl")
    lines = path.read_text().splitlines()
    end = next(n for n, line in enumerate(lines) if json.loads(line)["kind"] == "end")
    path.write_text("\n".join(lines[: end + 1]))
    with pytest.raises(InvalidValue, match="cut off"):
        import_thread(log, path, to="copy")
    assert len(log.threads()) == 4


def test_prune_takes_children_with_their_parent_and_never_alone(engine, log):
    assert prune(log, before=LATER).threads == []
    engine.resume("t", True)
    assert [info.thread for info in prune(log, before=LATER).threads] == ["t"]
    assert store_of(log).heads() == []


def test_redaction_reaches_the_children_and_the_family_goes_on(engine, log, db):
    engine.fork("t", to="fork")
    redact(log, "hunter2")
    stored = "".join(events_text(log, info.thread) for info in log.threads())
    assert ("hunter2" in stored, verify(log).ok) == (False, True)
    for thread in ("fork", "t"):  # In the other order, the fork would hold the payment.
        assert engine.resume(thread, True).usage == Usage(70, 35)


def test_verify_notices_a_lost_child(engine, log, db):
    with closing(apsw.Connection(str(db))) as connection:
        connection.execute("DELETE FROM threads WHERE name = ?", (named(log, "low"),))
    in_the_parent, in_the_file = verify(log).problems
    assert in_the_parent.thread == named(log, "mid")
    assert "has commits, but no row" in in_the_file.message


def test_what_if_gives_a_child_another_answer(engine):
    engine.resume("t", True)
    assert "rejected" in what_if(engine, "t", answer=False).output["final_response"]
