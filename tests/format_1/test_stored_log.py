"""A log that the first release stored opens, whole, in every later one."""

import json
import shutil
from pathlib import Path

import pytest

from eventgraph import Engine, Log, Worker, debug
from eventgraph.strict import RecordedProfile, Stepper, audit
from tests.format_1.program import EXACT, Bag, Size, agent_graph, model, order_graph
from tests.format_1.reading import states
from tests.stores import sql

FOLDER = Path(__file__).parents[2] / "fixtures" / "format-1"
EXPECTED = json.loads((FOLDER / "states.json").read_text())
EVENT_TYPES = """
    graph submitted claimed released write shared input step updated abandoned forked breakpoint
    started completed retry failed progress subgraph asked slept woke answered reworded
    effect_started effect_completed effect_failed effects_discarded
    child_started child_advanced child_stopped extension
"""


@pytest.fixture
def log(db):
    with Log(shutil.copy(FOLDER / "log.db", db)) as opened:
        yield opened


@pytest.fixture
def engine(log):
    with Engine(order_graph(), log) as opened:
        yield opened


def test_it_has_every_event_type_of_its_format(log, db):
    stored = sql(db, "SELECT DISTINCT value ->> 'type' FROM commits, json_each(events)")
    assert {kind for (kind,) in stored} == set(EVENT_TYPES.split())


def test_it_verifies_and_reads_as_it_did_with_its_caches_and_without(log):
    assert debug.verify(log).ok
    assert states(log) == EXPECTED
    assert debug.rebuild(log) == []
    assert states(log) == EXPECTED


def test_its_values_are_exact(engine):
    values = engine.state("completed").values
    assert (repr(values["exact"]), values["parcel"]) == (repr(EXACT), Bag(Size.LARGE))


def test_its_paused_thread_resumes(engine):
    assert engine.resume("paused", "large").values["notes"] == ["large", "label by None", "posted"]


def test_its_failed_thread_recovers(engine):
    assert engine.recover("failed").values["notes"] == ["large", "label by fail", "posted"]


def test_its_crashed_thread_recovers_with_its_effect_in_doubt(engine):
    assert engine.recover("crashed").interrupts[0].kind == "effect"
    result = engine.resume("crashed", {"result": "found"})
    assert result.values["notes"] == ["large", "label by crash", "found"]


def test_its_submitted_thread_is_taken_by_a_worker(engine):
    Worker(engine).run(drain=True)
    assert engine.state("submitted").interrupts[0].value == {"total": 6}


def test_its_runs_replay(log):
    for thread in ("paused", "refused"):
        assert debug.replay(order_graph(), log, thread).ok


def test_its_strict_agent_goes_on_through_its_child_and_passes_the_audit(log):
    profile = RecordedProfile(provider := model(), log)
    with Engine(agent_graph(profile.provider), log) as engine:
        profile.attach(engine, owner="shop", stepper=Stepper())
        result = engine.resume("agent", True)
    assert result.output["final_response"] == "Done: Done: Refunded 7."
    assert (len(provider.requests), result.usage.total_tokens) == (2, 60)
    assert {finding.verdict for finding in audit(log, "agent")} == {"verified"}


def test_its_export_imports():
    with debug.open_export(FOLDER / "agent.jsonl") as log:
        assert states(log) == {
            k: v for k, v in EXPECTED.items() if k.startswith(("agent", "clerk"))
        }
