"""Forks of the simulation's graphs, cut at random events, never do unrepeatable work again."""

import random
from collections import Counter

import pytest

from eventgraph import Engine
from tests.simulation.graphs import Drawing

_CALLS_MAX = 200
_CUTS = 4


def finish(engine, thread):
    """Gives the last state. An effect that is held or in doubt is said to have happened."""
    for _ in range(_CALLS_MAX):
        state = engine.state(thread)
        if state.status in ("completed", "barrier_stalled"):
            return state
        asked = [each for each in state.interrupts if each.kind != "breakpoint"]
        engine.resume(thread, answers={each.id: answer_to(each) for each in asked})
    raise AssertionError("the thread never ends")


def answer_to(question):
    if question.kind == "question":
        return question.value if isinstance(question.value, str) else True
    (argument,) = question.value["arguments"]["args"]
    return {"result": argument if isinstance(argument, str) else argument["work"][::-1]}


def holds(log, thread, after):
    asked = (e.event for e in log.scan(thread, after=after) if e.event.type == "asked")
    return [e for e in asked if isinstance(e.question, dict) and e.question.get("held")]


@pytest.mark.parametrize("experiment", [False, True])
@pytest.mark.parametrize("seed", range(50))
def test_a_fork_ends_as_its_source_did_and_repeats_nothing(seed, experiment):
    rng, done = random.Random(seed), Counter()
    drawing = Drawing(rng, lambda note: note.kind == "did" and done.update([note.value]))
    with Engine(drawing.graph, ":memory:") as engine:
        engine.run({"turn": 1}, thread="t")
        end, source = finish(engine, "t"), "t"
        first = next(e.position for e in engine.log.scan("t") if e.event.type == "input")
        for _ in range(_CUTS):
            position = rng.randint(first, engine.log.events(source)[-1].position)
            fork = engine.fork(source, at=f"{source}@{position}", experiment=experiment).thread
            assert finish(engine, fork).values == end.values
            assert not (experiment and holds(engine.log, fork, position))
            source = rng.choice([source, fork])
    assert [work for work, times in done.items() if work.startswith("once") and times > 1] == []
