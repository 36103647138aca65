"""A little of the simulation, and proof that it can fail. `make soak` runs it at length."""

import pytest

from eventgraph import StorageError, Usage
from eventgraph.core.state import RETRY
from eventgraph.engine import effects
from eventgraph.engine.tasks import TaskRunner
from eventgraph.log import reader
from eventgraph.log.sqlite import connections, store
from eventgraph.log.sqlite.store import SqliteStore
from tests.simulation.scenario import Failure, Scenario, simulate

# A run that is cut off between calling an async tool and awaiting it never does.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

SEEDS = [13, 55, 94]
SMALL_SEEDS = [14, 90, 118, 37, 59, 41, 113, 52, 22, 54]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_crash_or_disk_fault_changes_the_result(seed):
    figures = simulate(seed)
    assert figures["kill"] > 0
    assert figures["crashes after trouble"] > 0


def test_those_seeds_draw_every_feature_and_setting():
    drawn = [Scenario(seed) for seed in SEEDS]
    features = {"sends", "subgraph", "barrier", "ask", "once", "safe", "sleep", "agent", "subagent"}
    assert features <= set().union(*(scenario.features for scenario in drawn))
    assert {scenario.driver for scenario in drawn} == {"sync", "async"}
    assert {scenario.durability for scenario in drawn} == {"full", "normal"}


def commits_are_not_synced(plant):
    opens = store.open_writer
    plant(store, "open_writer", lambda path, label, _: opens(path, label, "normal"))


def a_dead_writers_commit_is_not_synced(plant):
    plant(connections, "make_durable", lambda *_: None)


def an_effect_in_doubt_runs_again(plant):
    plant(effects, "ask", lambda *_: RETRY)


def an_effects_result_is_forgotten(plant):
    plant(effects, "effect_slot", lambda key, occurrence: f"{occurrence}:not {key}")


def a_saved_task_runs_again(plant):
    announce = TaskRunner.announce

    def forget(runner):
        announce(runner)
        runner.folded.result = None

    plant(TaskRunner, "announce", forget)


def a_failed_commit_passes_for_stored(plant):
    append = SqliteStore.append

    def swallow(store, batch):
        try:
            return append(store, batch)
        except StorageError:
            return [1] * len(batch)

    plant(SqliteStore, "append", swallow)


def a_snapshot_is_wrong(plant):
    load = reader.load_snapshot

    def skew(body):
        thread = load(body)
        thread.usage += Usage(1, 1)
        return thread

    plant(reader, "load_snapshot", skew)


@pytest.mark.parametrize(
    ("bug", "finding"),
    [
        (commits_are_not_synced, "is lost|ran again"),
        (a_dead_writers_commit_is_not_synced, "is lost|ran again"),
        (an_effect_in_doubt_runs_again, "ran again"),
        (an_effects_result_is_forgotten, "ran again"),
        (a_saved_task_runs_again, "ran again|differs|does not verify"),
        (a_failed_commit_passes_for_stored, "ThreadBusy|is lost|differs"),
        (a_snapshot_is_wrong, "differs in usage|does not verify"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught_and_its_seed_named(bug, finding, monkeypatch):
    bug(monkeypatch.setattr)
    with pytest.raises(Failure, match=rf"({finding})(.|\n)*--seed \d+"):
        list(map(simulate, SMALL_SEEDS))
