"""For random graphs, live state is the state that a graph-less `Log` folds, at every step."""

import random
import sqlite3
from contextlib import closing, suppress

import pytest

import eventgraph as eg
from eventgraph import END, START, Channel, Command, Engine, Graph, Log, Replace, Retry, Send

VALUES = [1, "a", (1, 2), {"k": [1]}, {2: b"x"}, None, 2.5, {"$": "set"}]
SCHEMA = {
    "last": Channel(reducer=eg.overwrite),
    "items": Channel(reducer=eg.append),
    "table": Channel(reducer=eg.merge),
    "count": Channel(reducer=eg.add),
    "window": Channel(list, reducer=lambda old, new: (old + new)[-4:]),
    "sorted": Channel(list, reducer=lambda old, new: sorted(old + new, key=repr)),
}


def random_write(rng):
    channel, value = rng.choice(list(SCHEMA)), rng.choice(VALUES)
    value = {"last": value, "table": {rng.choice("a$1"): value}, "count": 1}.get(channel, [value])
    return channel, Replace(value) if rng.random() < 0.1 else value


def random_node(rng, workers, targets):
    """Deterministic, so that a run that goes on from any position ends as the original did."""
    writes = [random_write(rng) for _ in range(rng.randrange(4))]
    sends = [
        Send(rng.choice(workers), dict([random_write(rng)]))
        for _ in range(rng.choice([0, 0, 3]) if workers else 0)
    ]
    goto = rng.choice(targets) if targets and rng.random() < 0.2 else None
    kind = rng.choice(["plain", "plain", "asks", "acts", "flaky"])

    def node(state, ctx):
        if kind == "flaky" and ctx.attempt == 1:
            raise OSError
        seen = [("items", len(state["items"]))]
        if kind == "asks":
            seen.append(("last", ctx.interrupt(state["count"])))
        if kind == "acts":
            seen.append(("last", ctx.effect("size", len, state["items"], repeatable=True)))
        return Command(update=writes + seen, sends=sends, goto=goto)

    return node


def random_graph(rng, depth=0):
    graph, names = Graph(SCHEMA), [f"n{n}" for n in range(rng.randint(2, 5))]
    graph.add_node("worker", random_node(rng, [], []), retry=Retry(pause=0))
    graph.add_node("join", random_node(rng, [], []), retry=Retry(pause=0), wait_for=names[:2])
    for index, name in enumerate(names):
        later = [*names[index + 1 :], END]
        nested = depth < 2 and rng.random() < 0.15
        body = random_graph(rng, depth + 1) if nested else random_node(rng, ["worker"], later)
        pauses = {f"interrupt_{when}": rng.random() < 0.1 for when in ("before", "after")}
        graph.add_node(name, body, retry=Retry(pause=0), **pauses)
        graph.add_conditional_edges(name, lambda s, to=later: to[s["count"] % len(to)])
        graph.add_edge(name, "join" if index < 2 else rng.choice(later))
    for name in rng.sample(names, 2):
        graph.add_edge(START, name)
    return graph


def stream_to_the_end(engine, stream, thread):
    while True:
        yield from (events := list(stream))
        if isinstance(events[-1], eg.Completed):
            return
        questions = [each.id for each in events[-1].result.interrupts if each.kind == "question"]
        stream = engine.stream_resume(thread, answers=dict.fromkeys(questions[:2], "yes"))


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.sampled
def test_live_state_is_the_folded_state_with_and_without_snapshots(
    seed, open_engine, db, snapshot_pace
):
    snapshot_pace(1)
    rng = random.Random(seed)
    engine, live = open_engine(random_graph(rng)), {}
    for _ in range(4):
        stream = engine.stream(dict([random_write(rng)]), thread="t")
        for event in stream_to_the_end(engine, stream, "t"):
            if isinstance(event, eg.StepCompleted):
                live[event.step] = repr(dict(event.state))
        engine.update_state("t", dict([random_write(rng)]))
    engine.close()

    def folded():
        with Log(db, readonly=True) as log:
            return [log.state("t", at=step) for step in live]

    with_snapshots = folded()
    with closing(sqlite3.connect(db)) as connection, connection:
        assert connection.execute("DELETE FROM snapshots").rowcount > 0
    assert {state.step: repr(state.values) for state in with_snapshots} == live
    assert folded() == with_snapshots


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.long
def test_a_fork_at_any_position_ends_as_the_original_did(seed):
    rng = random.Random(seed)
    with Engine(random_graph(rng), ":memory:") as engine:
        *_, last = stream_to_the_end(engine, engine.stream(thread="t"), "t")
        entries = engine.log.events("t")
        begun = next(entry.position for entry in entries if entry.event.type == "input")
        positions = range(begun, len(entries) + 1)
        for position in rng.sample(positions, min(len(positions), 40)):
            fork = engine.fork("t", at=f"t@{position}").thread
            assert engine.log.events(fork)[:position] == entries[:position]
            result = engine.ensure(thread=fork)
            with suppress(eg.InvalidResume):
                *_, end = stream_to_the_end(engine, engine.stream_resume(fork), fork)
                result = end.result
            assert result.output == last.result.output, position
