"""Sends that fail: skips, fallbacks, a person's choices, and the stop when nearly all fail."""

import threading
from collections import Counter
from contextlib import suppress

import pytest

import eventgraph as eg
from eventgraph import Channel, Command, Retry, Send, append, debug
from eventgraph.agents import create_react_graph
from eventgraph.models import ErrorResponse, Message, ScriptedProvider, ToolCall
from tests.engines import chain, parallel

SCHEMA = {"doc": Channel(int), "read": Channel(list, reducer=append)}
BAD = [7, 13, 41]


class Reader:
    """A node that raises for the documents in `bad`, and counts its calls."""

    def __init__(self, bad=BAD):
        self.bad, self.calls = bad, Counter()

    def __call__(self, state):
        self.calls[doc := state["doc"]] += 1
        if doc in self.bad:
            raise ValueError(f"cannot read {doc}")
        return {"read": [doc]}


def batch(body, count=60, **options):
    sends = [Send("read", {"doc": doc}) for doc in range(count)]
    graph = chain(SCHEMA, plan=lambda state: Command(sends=sends))
    graph.add_node("read", body, **options)
    return graph


def failure_of(call, *args, **options):
    with pytest.raises(eg.NodeFailed) as caught:
        call(*args, **options)
    return caught.value


def outcomes(holder):
    return [(task.send, task.status) for task in holder.failures]


def all_but(bad, count=60):
    return [doc for doc in range(count) if doc not in bad]


def negated(state, error):
    return {"read": [-state["doc"]]}


def test_skips_follow_the_last_retry_and_stay_in_view(any_engine, snapshot_pace):
    snapshot_pace(1)
    reader = Reader()
    engine = any_engine(batch(reader, retry=Retry(pause=0), on_error="skip"))
    result = engine.run(thread="t")
    assert (result.status, result.values["read"]) == ("completed", all_but(BAD))
    assert [(f.send, f.input, f.status, str(f.error)) for f in result.failures] == [
        (doc, {"doc": doc}, "skipped", f"ValueError: cannot read {doc}") for doc in BAD
    ]
    assert {reader.calls[doc] for doc in BAD} == {3}
    for later in (engine.ensure(thread="t"), engine.log.state("t"), engine.fork("t")):
        assert later.failures == result.failures
    assert engine.log.history("t")[1].skipped == ["read[7]", "read[13]", "read[41]"]
    assert debug.verify(engine.log).ok
    reader.bad = []
    assert engine.run(thread="t").failures == []


@pytest.mark.parametrize(
    ("on_error", "written"), [({"read": [None]}, None), (negated, -7)], ids=["value", "function"]
)
def test_a_fallback_takes_the_place_of_the_result(open_engine, on_error, written):
    result = open_engine(batch(Reader([7]), 9, on_error=on_error)).run()
    assert result.values["read"] == [0, 1, 2, 3, 4, 5, 6, written, 8]
    assert [(f.status, f.writes) for f in result.failures] == [("fell_back", [("read", [written])])]


def test_a_node_that_is_no_send_falls_back_and_follows_its_edges(open_engine):
    first = lambda state: 1 / 0, {"on_error": lambda state, error: {"x": type(error).__name__}}
    result = open_engine(chain(a=first, b=lambda state: {"log": state["x"]})).run()
    assert result.values["log"] == ["ZeroDivisionError"]
    assert outcomes(result) == [(None, "fell_back")]


@pytest.mark.parametrize("on_error", ["ignore", {"raed": []}, lambda state: None, True])
def test_a_wrong_on_error_is_refused(on_error):
    with pytest.raises(eg.InvalidGraph, match="on_error"):
        eg.Engine(batch(Reader(), on_error=on_error), ":memory:")


def test_a_fallback_that_raises_leaves_the_task_failed(open_engine):
    error = failure_of(open_engine(batch(Reader(), on_error=lambda state, error: 1 / 0)).run)
    assert "on_error of node 'read' raised ZeroDivisionError" in str(error)
    assert outcomes(error) == [(doc, "failed") for doc in BAD]


def test_a_fallback_that_a_reducer_refuses_counts_as_failed(open_engine):
    schema = {"n": Channel(int, reducer=lambda old, new: 1 // new)}
    engine = open_engine(chain(schema, a=(lambda state: 1 / 0, {"on_error": {"n": 0}})))
    assert outcomes(failure_of(engine.run)) == [(None, "failed")]


@pytest.mark.parametrize(("repeatable", "status"), [(False, "failed"), (True, "skipped")])
def test_a_time_out_is_not_skipped_if_it_leaves_an_effect_in_doubt(db, clock, repeatable, status):
    release = threading.Event()

    def hang():
        clock.move(7200)
        release.wait()

    pay = lambda state, ctx: ctx.effect("pay", hang, repeatable=repeatable)  # noqa: E731
    with eg.Engine(chain(pay=(pay, {"on_error": "skip", "timeout": 3600})), db) as engine:
        with suppress(eg.NodeFailed):
            engine.run(thread="t")
        release.set()
        assert outcomes(engine.state("t")) == [(None, status)]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_subgraph_asks_about_its_effect_in_doubt_and_is_then_skipped(open_engine, depth):
    def pay():
        paid.append(1)
        raise eg.InDoubt("The line went dead.")

    paid, body = [], parallel(SCHEMA, bad=Reader([0]), pay=lambda s, ctx: ctx.effect("pay", pay))
    body = body if depth == 1 else chain(SCHEMA, inner=body)
    engine = open_engine(batch(body, count=1, on_error="skip"))
    asked = engine.run(thread="t")
    assert [each.kind for each in asked.interrupts] == ["effect"]
    result = engine.resume(asked, {"result": None})
    assert (result.status, outcomes(result), paid) == ("completed", [(0, "skipped")], [1])


def test_a_failed_step_lists_its_failures_and_shows_its_results(open_engine):
    engine = open_engine(batch(Reader()))
    for error in failure_of(engine.run, thread="t"), failure_of(engine.wait, "t"):
        assert outcomes(error) == [(doc, "failed") for doc in BAD]
        assert 'read[41] {"doc": 41} failed with ValueError' in "".join(error.__notes__)
    assert str(engine.state("t").progress) == "57 of 60 done, 3 failed"
    done = [t for t in engine.log.tasks("t") if t.node == "read" and t.status == "done"]
    assert [task.writes for task in done] == [[("read", [doc])] for doc in all_but(BAD)]


@pytest.mark.parametrize("nested", [False, True])
def test_a_person_retries_some_sends_and_skips_others(open_engine, nested):
    graph = batch(reader := Reader())
    engine = open_engine(chain(SCHEMA, inner=graph) if nested else graph)
    failure_of(engine.run, thread="t")
    reader.bad = []
    error = failure_of(engine.recover, "t", skip=[7], retry=[13])
    assert outcomes(error) == [(7, "skipped"), (41, "failed")]
    result = engine.recover("t", skip=error.failures[1:])
    assert result.values["read"] == all_but([7, 41])
    assert reader.calls == Counter([*range(60), 13])
    assert debug.replay(chain(SCHEMA, inner=graph) if nested else graph, engine.log, "t").ok


@pytest.mark.parametrize(
    "choice", [{"skip": [8]}, {"skip": 7}, {"retry": ["7"]}, {"skip": [7], "retry": [7]}]
)
def test_a_wrong_choice_stores_nothing(open_engine, choice):
    engine = open_engine(batch(Reader(), 9))
    failure_of(engine.run, thread="t")
    before = engine.state("t")
    with pytest.raises(eg.InvalidArgument, match="Nothing was stored"):
        engine.recover("t", **choice)
    assert engine.state("t") == before


SHAPES = {
    "plain": lambda read: batch(read, 300),
    "skip": lambda read: batch(read, 300, on_error="skip"),
    "retried": lambda read: batch(read, 300, on_error=negated, retry=Retry(2, pause=0.02)),
    "inner skip": lambda read: batch(chain(SCHEMA, a=(read, {"on_error": "skip"})), 300),
    "outer skip": lambda read: chain(SCHEMA, all=(batch(read, 300), {"on_error": "skip"})),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_key_that_expires_stops_the_step_and_loses_nothing(open_engine, shape):
    reader = Reader(range(30, 300))
    engine = open_engine(SHAPES[shape](reader), max_concurrency=1)
    error = failure_of(engine.run, thread="t")
    assert "Nearly all Sends were failing with ValueError" in str(error)
    assert {task.status for task in error.failures} == {"failed"}
    assert len(reader.calls) == 50
    reader.bad = []
    result = engine.recover("t", max_concurrency=64)
    assert (result.values["read"], result.failures) == (list(range(300)), [])
    assert {reader.calls[doc] for doc in range(30)} == {1}


@pytest.mark.parametrize(
    ("count", "bad"), [(5, range(5)), (200, [doc for doc in range(200) if doc % 15])]
)
def test_a_small_batch_and_a_few_successes_stop_too(open_engine, count, bad):
    engine = open_engine(batch(Reader(bad), count, on_error="skip"), max_concurrency=1)
    assert {task.status for task in failure_of(engine.run).failures} == {"failed"}


@pytest.mark.parametrize("shape", ["skip", "retried", "inner skip"])
def test_a_key_that_expires_near_the_end_loses_nothing(open_engine, shape):
    reader = Reader([7, *range(294, 300)])
    engine = open_engine(SHAPES[shape](reader), max_concurrency=4)
    assert outcomes(failure_of(engine.run, thread="t"))[1:] == [
        (doc, "failed") for doc in range(294, 300)
    ]
    reader.bad = [7]
    assert [task.send for task in engine.recover("t").failures] == [7]


@pytest.mark.parametrize(("status", "outcome"), [(401, "failed"), (400, "skipped")])
def test_a_refused_key_is_no_fault_of_the_last_document(open_engine, status, outcome):
    def read(state):
        if state["doc"] == 11:
            raise ErrorResponse("Refused.", status=status)

    engine = open_engine(batch(read, 12, on_error="skip"))
    with suppress(eg.NodeFailed):
        engine.run(thread="t")
    assert outcomes(engine.state("t")) == [(11, outcome)]


@pytest.mark.parametrize("bad", [range(56, 60), [*range(0, 54, 2), *range(55, 60)]])
def test_bad_input_at_the_end_is_skipped_if_chance_explains_it(open_engine, bad):
    result = open_engine(batch(Reader(bad), on_error="skip")).run()
    assert outcomes(result) == [(doc, "skipped") for doc in bad]


def test_a_stretch_of_bad_input_does_not_block_the_rest(open_engine):
    engine = open_engine(batch(Reader(range(20)), on_error=negated), max_concurrency=1)
    failure_of(engine.run, thread="t")
    failure_of(engine.recover, "t")
    assert engine.state("t").progress.done == 40
    assert engine.recover("t", skip="failed").values["read"] == [*range(0, -20, -1), *range(20, 60)]


def test_scattered_failures_do_not_stop_the_step_though_they_end_together(open_engine):
    bad = range(0, 120, 2)
    result = open_engine(batch(Reader(bad), 120, on_error="skip", retry=Retry(2, pause=0.1))).run()
    assert outcomes(result) == [(doc, "skipped") for doc in bad]


def test_a_fault_that_passes_with_a_retry_stops_nothing(open_engine):
    def busy(state, ctx):
        return {"read": [state["doc"] // (ctx.attempt - 1)]}

    engine = open_engine(batch(busy, 100, retry=Retry(pause=0.01)), max_concurrency=4)
    assert engine.run().values["read"] == list(range(100))


def test_a_skip_outlasts_a_broken_run_and_a_fork_from_before_it_tries_again(open_engine):
    engine = open_engine(batch(reader := Reader([7]), on_error="skip"), max_concurrency=1)
    stream = engine.stream(thread="t")
    next(event for event in stream if isinstance(event, eg.NodeSkipped))
    stream.close()
    reader.bad = []
    events = list(engine.stream_recover("t"))
    assert [(e.send, e.restored) for e in events if isinstance(e, eg.NodeSkipped)] == [(7, True)]
    assert events[-1].result.values["read"] == all_but([7])
    failed = next(each for each in engine.log.events("t") if each.event.type == "failed")
    engine.fork("t", at=f"t@{failed.position}", to="fork")
    assert engine.recover("fork").values["read"] == list(range(60))


def test_a_skip_inside_a_send_names_that_send(open_engine):
    graph = batch(chain(SCHEMA, parse=(Reader([2]), {"on_error": "skip"})), 4)
    [failure] = open_engine(graph).run().failures
    assert (failure.path, failure.send, failure.input) == (["read", "parse"], 2, {"doc": 2})


def test_a_child_graphs_skips_are_its_callers_once(open_engine, snapshot_pace):
    @eg.workflow
    def job():
        values = eg.run_graph(batch(Reader([2]), 4, on_error="skip"))
        eg.interrupt("Publish?")
        return values["read"]

    engine = open_engine(job)
    result = engine.resume(engine.run({}, thread="t"), True)
    assert result.values["result"] == [0, 1, 3]
    [failure] = result.failures
    assert (failure.path, failure.input) == (["job", "read"], {"doc": 2})
    assert engine.state("t").failures == [failure]
    assert debug.replay(job, engine.log, "t").ok


def test_a_person_skips_a_child_graphs_failures_but_not_those_still_to_come(open_engine):
    first, second = batch(Reader([1]), 4), batch(Reader([2]), 4)
    inner = chain(a=lambda state: eg.run_graph(first) and None, b=second)
    retry = Retry(2, pause=0, when=lambda error: True)
    engine = open_engine(chain(job=(lambda state: eg.run_graph(inner) and None, {"retry": retry})))
    failure_of(engine.run, thread="t")
    assert "cannot read 2" in str(failure_of(engine.recover, "t", skip="failed"))
    assert outcomes(engine.recover("t", skip="failed")) == [(1, "skipped"), (2, "skipped")]


def test_a_skipped_subgraph_leaves_no_question_open(open_engine):
    inner = parallel(a=lambda state: 1 / 0, b=lambda state, ctx: ctx.interrupt("?"))
    graph = chain(inner=(inner, {"on_error": "skip"}))
    engine = open_engine(graph)
    assert engine.run(thread="t").status == "completed"
    assert debug.replay(graph, engine.log, "t").ok


def test_replay_checks_the_failure_and_the_fallback(open_engine):
    engine = open_engine(batch(Reader([7]), 9, on_error=negated))
    engine.run(thread="t")

    def divergence(bad, on_error):
        found = debug.replay(batch(Reader(bad), 9, on_error=on_error), engine.log, "t").divergence
        return found and (found.kind, found.send)

    assert divergence([7], negated) is None
    assert divergence([7], "skip") == ("write", 7)
    assert divergence([7], None) == divergence([], negated) == ("failure", 7)


def test_a_stream_says_when_each_task_really_starts_and_ends(open_engine):
    engine = open_engine(batch(Reader([1]), 3, on_error="skip"), max_concurrency=1)
    events = [e for e in engine.stream() if getattr(e, "send", None) is not None]
    assert [f"{type(e).__name__[4:]} {e.send}/{e.total}" for e in events] == [
        *["Started 0/3", "Completed 0/3", "Started 1/3", "Errored 1/3"],
        *["Started 2/3", "Completed 2/3", "Skipped 1/3"],
    ]


def test_a_stream_has_each_tool_call_with_its_arguments_and_result(open_engine):
    def double(n: int) -> int:
        return 2 * n

    calls = [ToolCall("double", {"n": 4}, "a"), ToolCall("triple", {}, "b")]
    provider = ScriptedProvider([Message("assistant", "", tool_calls=calls), "Done."])
    events = list(open_engine(create_react_graph(provider, [double])).stream({"messages": "Go"}))
    started = [(e.name, e.arguments, e.call_id) for e in events if isinstance(e, eg.ToolStarted)]
    ended = {e.call_id: e for e in events if isinstance(e, eg.ToolCompleted)}
    assert started == [("double", {"n": 4}, "a")]
    assert (ended["a"].result, ended["a"].is_error, ended["b"].is_error) == ("8", False, True)
