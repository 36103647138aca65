"""The support agent and the hand-over of the docs, stopped at every event and replayed."""

import os
from collections import Counter
from itertools import count
from pathlib import Path

import pytest

from eventgraph import Engine
from eventgraph.debug import replay
from tests.agents.samples import INPUTS, finish, model_for, sample, source
from tests.processes import calling, die

pytestmark = pytest.mark.parametrize("name", INPUTS)


def test_it_is_under_40_lines(name):
    assert len(source(name).splitlines()) < 40


@pytest.mark.sampled
def test_cut_at_any_event_it_pays_only_for_what_is_not_stored(name, open_engine):
    model = model_for(name)
    graph = sample(name).build(model)
    engine = open_engine(graph)
    whole = finish(engine, engine.run(INPUTS[name], thread="t"))
    owed, prefix, forks = len(model.requests), whole.checkpoint_id.rstrip("0123456789"), 0
    for entry in engine.log.events("t"):
        owed -= entry.event.type == "effect_completed" and entry.event.key == "model"
        if entry.step and (fork := engine.fork("t", at=f"{prefix}{entry.position}")).next_nodes:
            model.requests.clear()
            result = fork if fork.interrupts else engine.resume(fork.thread)
            result = engine.resume(fork.thread, True) if result is fork else result
            assert (finish(engine, result).values, len(model.requests)) == (whole.values, owed)
            forks += 1
    assert (owed, forks > 20) == (0, True)
    model.requests.clear()
    assert (replay(graph, engine.log, "t").ok, model.requests) == (True, [])


def die_at_each_event(name, folder):
    """Each run is a fork of this process, which spares it the imports."""
    graph = sample(name).build(model_for(name))
    for last in count():
        if os.fork() == 0:
            seen = count()
            with Engine(graph, Path(folder) / f"{last}.db", durability="normal") as engine:
                events = engine.stream(INPUTS[name], thread="t")
                while events:
                    for _ in events:
                        if next(seen) == last:
                            die()
                    events = engine.state("t").interrupts and engine.stream_resume("t", True)
            os._exit(0)
        if not os.WIFSIGNALED(os.wait()[1]):
            return


def test_killed_at_any_event_it_ends_the_same_and_replays(name, tmp_path):
    with calling(die_at_each_event, name, tmp_path) as child:
        child.communicate()
    graph = sample(name).build(model_for(name))
    with Engine(graph, ":memory:") as engine:
        whole = finish(engine, engine.run(INPUTS[name]))
    logs = list(tmp_path.glob("*.db"))
    assert len(logs) > 15
    for path in logs:
        with Engine(graph, path, durability="normal") as engine:
            assert finish(engine, engine.ensure(INPUTS[name], thread="t")).values == whole.values
            ended = Counter(effect.kind for effect in engine.log.effects("t") if effect.end)
            assert (ended["model"], replay(graph, engine.log, "t").ok) == (3, True)
