"""Forks of the simulation's graphs, cut at random events, never do unrepeatable work again."""

import random
from types import SimpleNamespace

import pytest

from eventgraph import Engine
from tests.simulation.acts import answer_to, past_changed_effects
from tests.simulation.graphs import Drawing
from tests.simulation.world import World
from tests.sweeps import sweep

_CALLS_MAX = 200
_CUTS = 4


def finish(engine, thread, stage):
    """Gives the last state. An effect that is held or in doubt is said to have happened."""
    for _ in range(_CALLS_MAX):
        state = engine.state(thread)
        if state.status in ("completed", "barrier_stalled"):
            return state
        asked = [each for each in state.interrupts if each.kind != "breakpoint"]
        with past_changed_effects():
            if state.status == "failed":
                engine.recover(thread)
            else:
                engine.resume(thread, answers={each.id: answer_to(each, stage) for each in asked})
    raise AssertionError("the thread never ends")


def holds(log, thread, after):
    """Leaves out the hire, as a race that a fork has cut into may have another winner."""
    events = (e.event for e in log.scan(thread, after=after))
    asked = (e.question for e in events if e.type == "asked" and isinstance(e.question, dict))
    return [each for each in asked if each.get("held") and each["effect"] != "hire"]


@pytest.mark.parametrize("experiment", [False, True])
@pytest.mark.parametrize("seed", sweep(range(50), first=12))
@pytest.mark.sampled
def test_a_fork_ends_as_its_source_did_and_repeats_nothing(seed, experiment):
    rng, world = random.Random(seed), World()
    stage, done = SimpleNamespace(world=world, note=world.play), world.done
    drawing = Drawing(rng, stage)
    with Engine(drawing.graph, ":memory:") as engine:
        engine.run({"turn": 1}, thread="t")
        end, source = finish(engine, "t", stage), "t"
        first = next(e.position for e in engine.log.scan("t") if e.event.type == "input")
        for _ in range(_CUTS):
            position = rng.randint(first, engine.log.events(source)[-1].position)
            fork = engine.fork(source, at=f"{source}@{position}", experiment=experiment).thread
            assert finish(engine, fork, stage).values == end.values
            assert not (experiment and holds(engine.log, fork, position))
            source = rng.choice([source, fork])
    assert [work for work, times in done.items() if work.startswith("once") and times > 1] == []
