"""A little of the simulation, and proof that it can fail. `make soak` runs it at length."""

import pytest

from eventgraph import StorageError, Usage
from eventgraph.core.state import RETRY
from eventgraph.engine import effects, host
from eventgraph.engine.attempts import Attempt
from eventgraph.engine.branches import Occurrences, Turns
from eventgraph.engine.tasks import TaskRunner
from eventgraph.log import snapshots
from eventgraph.log.sqlite import connections, store
from eventgraph.log.sqlite.store import SqliteStore
from tests.simulation.acts import ASYNC_ACTS
from tests.simulation.disk import Platter
from tests.simulation.scenario import Failure, Scenario, simulate
from tests.simulation.world import World
from tests.sweeps import sweep

# A run that is cut off between calling an async tool and awaiting it never does.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

SEEDS = [38, 174, 111, 94, 107, 188, 127]
SMALL_SEEDS = [90, 158, 69, 94, 189, 27, 42, 104, 35, 38, 46, 54]


@pytest.mark.parametrize("seed", sweep(SEEDS, first=3))
def test_no_crash_or_disk_fault_changes_the_result(seed):
    figures = simulate(seed)
    assert figures["kill"] > 0
    assert figures["crashes after trouble"] > 0


def test_those_seeds_draw_every_feature_and_setting():
    drawn = [Scenario(seed) for seed in SEEDS]
    for scenario in drawn:
        with scenario.patched():
            scenario.live(Platter(), World())
    acts = {"ask", "once", "sleep", "drawn", "caught", "approve", "changed", "swallow", "steps"}
    acts.update(ASYNC_ACTS)
    assert acts <= set().union(*(scenario.performed for scenario in drawn))
    features = {"sends", "subgraph", "barrier", "agent", "subagent", "large", "skips"}
    features.add("memory")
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
    load = snapshots.load_snapshot

    def skew(body):
        thread = load(body)
        thread.usage += Usage(1, 1)
        return thread

    plant(snapshots, "load_snapshot", skew)


@pytest.mark.long
@pytest.mark.parametrize(
    ("bug", "finding"),
    [
        (commits_are_not_synced, "is lost|ran again"),
        (a_dead_writers_commit_is_not_synced, "is lost|ran again"),
        (an_effect_in_doubt_runs_again, "ran again"),
        (an_effects_result_is_forgotten, "ran again"),
        (a_saved_task_runs_again, "ran again|differs|does not verify|never ends"),
        (a_failed_commit_passes_for_stored, "ThreadBusy|is lost|differs"),
        (a_snapshot_is_wrong, "differs in usage|does not verify"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.parametrize("sampled", [False, True], ids=["every commit", "sampled"])
def test_a_planted_bug_is_caught_and_its_seed_named(bug, finding, sampled, monkeypatch):
    bug(monkeypatch.setattr)
    with pytest.raises(Failure, match=rf"({finding})(.|\n)*--seed \d+"):
        [simulate(seed, sampled=sampled) for seed in (range(200) if sampled else SMALL_SEEDS)]


def a_caught_failure_runs_again(plant):
    announce = TaskRunner.announce

    def forget(runner):
        announce(runner)
        for effect in runner.folded.effects.values():
            effect.failure = None

    plant(TaskRunner, "announce", forget)


def an_answer_outlives_its_draft(plant):
    plant(host, "why_outdated", lambda _: None)


def calls_of_one_key_go_by_their_order(plant):
    plant(Occurrences, "after", lambda _: None)
    plant(Turns, "join", lambda *_: False)


def results_return_in_the_order_of_their_calls(plant):
    plant(Turns, "join", lambda *_: False)


def a_swallowed_error_is_forgotten(plant):
    plant(effects, "stick", lambda *_: None)


def a_pause_cancels_effects_in_flight(plant):
    plant(Attempt, "lets_effects_finish", lambda _: False)


@pytest.mark.parametrize(
    ("bug", "seeds", "finding"),
    [
        (a_caught_failure_runs_again, [89], r"fail-\w+ ran again"),
        (an_answer_outlives_its_draft, [188], "a draft that nobody saw"),
        (calls_of_one_key_go_by_their_order, [26, 64], "another's result|EffectChanged"),
        (results_return_in_the_order_of_their_calls, [111, 84, 106], "Effect 'hire' has run"),
        (a_swallowed_error_is_forgotten, [35], "swallowed an error"),
        (a_pause_cancels_effects_in_flight, [48, 125], "in doubt, with no crash"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_breach_of_the_users_promise_is_caught(bug, seeds, finding, monkeypatch):
    bug(monkeypatch.setattr)
    with pytest.raises(Failure, match=rf"({finding})(.|\n)*--seed \d+"):
        list(map(simulate, seeds))
