"""Unchanged code never diverges, whatever the thread went through."""

import random
from contextlib import suppress

import pytest

from eventgraph import Engine, EventgraphError
from eventgraph.debug import replay
from tests.conformance.cases import CASES, build, make_call
from tests.conformance.script import Scripts
from tests.engine.test_random_graphs import random_graph, random_write, stream_to_the_end
from tests.sweeps import sweep


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.long
def test_a_conformance_case(case):
    graph, earlier = build(case["graph"], Scripts(sleep=False)), []
    with Engine(graph, ":memory:", ignore_unknown_input=True) as engine:
        for call in case["calls"]:
            earlier.append(None)
            with suppress(EventgraphError):
                try:
                    earlier[-1] = make_call(engine, call, earlier)
                except EventgraphError:
                    earlier[-1] = engine.state(call.get("thread", "main"))
        for info in engine.log.threads():
            report = replay(graph, engine.log, info.thread)
            # A script's `fail` counts its own runs, outside any effect.
            assert report.ok or "Fail: " in str(report.divergence), report
            history = ("since recovered.", "abandoned.", "failed.")
            assert all(note.endswith(history) for note in report.skipped), report


@pytest.mark.parametrize("seed", sweep(range(20), first=6))
def test_a_random_graph_and_its_forks_at_any_position(seed):
    rng = random.Random(seed)
    graph = random_graph(rng)
    with Engine(graph, ":memory:") as engine:
        for _ in range(2):
            stream = engine.stream(dict([random_write(rng)]), thread="t")
            list(stream_to_the_end(engine, stream, "t"))
            engine.update_state("t", dict([random_write(rng)]))
        report = replay(graph, engine.log, "t")
        assert (report.ok, report.skipped) == (True, []), report
        for position in rng.sample(range(5, len(engine.log.events("t"))), 5):
            fork = engine.fork("t", at=f"t@{position}").thread
            assert replay(graph, engine.log, fork).ok
            with suppress(EventgraphError):
                engine.update_state(fork, dict([random_write(rng)]))
                list(stream_to_the_end(engine, engine.stream_resume(fork), fork))
            assert (report := replay(graph, engine.log, fork)).ok, report
