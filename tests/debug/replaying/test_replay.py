import asyncio
import threading

import pytest
from msgspec import UNSET

import eventgraph as eg
from eventgraph import END, START, Channel, Command, Engine, NodeFailed, Retry, Send
from eventgraph.debug import export_thread, redact, replay
from tests.engines import chain, graph_of, parallel


@pytest.fixture
def log():
    with eg.Log(":memory:") as log:
        yield log


def record(graph, log, *answers, input=None, **options):
    with Engine(graph, log) as engine:
        try:
            engine.run(input, thread="t", **options)
            for answer in answers:
                engine.resume("t", answer)
        except eg.EventgraphError as error:
            return error
    return None


def never(*_args):
    pytest.fail("A replay called an effect's function.")


def writes(value):
    return lambda state: {"x": value}


def acts(*calls, function=never):
    return lambda state, ctx: {"log": [ctx.effect(key, function, arg) for key, arg in calls][:0]}


def asks(*questions, **options):
    return lambda state, ctx: {"log": [ctx.interrupt(q, **options) for q in questions][:0]}


def sends(value):
    return lambda state: Command(sends=[Send("first", {"x": value})])


def raises(error):
    def node(state):
        raise error

    return node


@pytest.mark.parametrize(
    ("then", "now", "kind", "text"),
    [
        (writes("a red door"), writes("a blue door"), "write", "~ x: a [-red-]{+blue+} door"),
        (writes(1), writes(1.0), "write", "~ x: 1 -> 1.0"),
        (writes(1), lambda s: None, "write", "- x: 1"),
        (writes(1), writes(eg.Replace(1)), "write", "Replace"),
        (lambda s: None, lambda s: Command(goto="first"), "route", 'null -> ["first"]'),
        (sends(1), sends(2), "route", "~ sends[0].input.x: 1 -> 2"),
        (acts(("k", 1), function=str), acts(("k", 2)), "effect", "~ args[0]: 1 -> 2"),
        (acts(("k", 1), function=str), acts(), "effect", "no longer makes"),
        (acts(), acts(("k", 1)), "effect", "newly makes the call of effect 'k'"),
        (writes(1), raises(KeyError("k")), "failure", "+ \"KeyError: 'k'\""),
        (raises(KeyError("k")), writes(1), "failure", "no longer fails"),
        (raises(KeyError("k")), acts(("k", 1)), "failure", "no longer fails"),
        (raises(KeyError("k")), raises(OSError("k")), "failure", "in another way"),
        (writes(1), chain(inner=writes(1)), "graph", "has become a subgraph"),
        (chain(inner=writes(1)), writes(1), "graph", "no longer a subgraph"),
        (asks("ok?"), asks("fine?"), "question", "[-ok-]{+fine+}?"),
        (asks("ok?"), asks(), "question", "no longer asks"),
        (asks("ok?"), asks("ok?", "sure?"), "question", "new question"),
        (asks("ok?"), asks("ok?", returns=int), "question", "does not fit"),
        (asks("ok?", "open?"), asks("ok?"), "question", "no longer asks"),
        (asks("ok?", "open?"), asks("ok?", "shut?"), "question", "{+shut+}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_first_difference_is_named(then, now, kind, text, log):
    record(chain(first=lambda s: None, second=then), log, "yes")
    events = log.events("t")
    assert replay(chain(first=lambda s: None, second=then), log, "t").ok
    report = replay(chain(first=lambda s: None, second=now), log, "t")
    found = report.divergence
    assert (report.ok, found.step, found.node, found.kind) == (False, 2, "second", kind)
    assert text in str(report)
    assert log.events("t") == events


def test_both_sides_are_data(log):
    record(chain(a=acts(("k", (1, 2)), function=str)), log)
    found = replay(chain(a=acts()), log, "t").divergence
    assert (found.recorded, found.replayed) == ({"args": [(1, 2)], "kwargs": {}}, UNSET)


def routed(route):
    graph = chain(a=writes(1))
    graph.add_node("b", writes(2))
    graph.add_conditional_edges("a", route)
    return graph


def test_routes_and_the_shape_of_the_graph(log):
    record(routed(lambda s: "b"), log)
    assert replay(chain(a=writes(1), b=writes(2)), log, "t").ok
    for graph, kind, node in [
        (routed(lambda s: END), "route", "a"),
        (routed(lambda s: 1 / 0), "failure", "a"),
        (chain(a=writes(1), new=writes(1), b=writes(2)), "route", "a"),
        (chain(a=writes(1), b=(writes(2), {"failure_exit": "no"})), "route", "b"),
        (chain(other=writes(1)), "route", START),
        (chain({"x": Channel(str)}, a=lambda s: None, b=writes(2)), "write", "a"),
    ]:
        found = replay(graph, log, "t").divergence
        assert (found.kind, found.node) == (kind, node)
    assert "no node 'b'" in str(replay(chain(a=writes(1)), log, "t", first=2))
    narrower = chain({"x": Channel(str)}, a=writes(1), b=writes(2))
    assert replay(narrower, log, "t", first=2).divergence.kind == "graph"


def test_a_custom_reducer(log):
    def graph(reducer):
        return chain({"x": Channel(int, reducer=reducer, initial=5)}, a=writes(1))

    record(graph(lambda old, new: old + new), log)
    assert replay(graph(eg.add), log, "t").ok
    found = replay(graph(lambda old, new: old - new), log, "t").divergence
    assert (found.kind, found.node, found.recorded, found.replayed) == ("reducer", "a", 6, 4)


def test_inside_a_subgraph_that_a_send_started(log):
    def graph(factor, **maps):
        inner = chain(one=lambda s: None, two=lambda s: {"log": s["x"] * factor})
        fan = Command(sends=[Send("host", {"x": 0}), Send("host", {"x": 1})])
        outer = graph_of(plan=lambda s: fan, host=(inner, maps))
        outer.add_edge(START, "plan")
        return outer

    record(graph(2), log)
    assert replay(graph(2), log, "t").tasks == 5
    found = replay(graph(3), log, "t").divergence
    assert (found.step, found.path, found.node) == (1, ("host", "two"), "two")
    assert "input differs" in str(replay(graph(2, input_map={}), log, "t"))
    assert "output differs" in str(replay(graph(2, output_map={}), log, "t"))


def test_a_range_of_steps_and_one_node(log):
    record(chain(a=writes(1), b=writes(2), c=writes(3)), log)
    changed = chain(a=writes(1), b=writes(0), c=writes(3))
    for options in ({"last": 1}, {"first": 3}, {"node": "c"}):
        report = replay(changed, log, "t", **options)
        assert (report.ok, report.tasks) == (True, 1)
    assert replay(changed, log, "t", last=0).tasks == 0
    assert not replay(changed, log, "t", first=2, last=2).ok
    with pytest.raises(eg.UnknownNode):
        replay(changed, log, "t", node="d")
    with pytest.raises(eg.UnknownCheckpoint):
        replay(changed, log, "t", first=9)


@pytest.mark.parametrize(
    ("graph", "node"),
    [
        (chain(host=chain(a=lambda s: 1 / 0)), "a"),
        (routed(lambda s: 1 / 0), "a"),
        (chain(host=routed(lambda s: 1 / 0)), "a"),
        (chain({"x": Channel(reducer=lambda old, new: 1 / new)}, a=writes(0)), "a"),
    ],
    ids=["node", "route", "inner-route", "reducer"],
)
def test_a_recorded_failure_is_raised_again(graph, node, log):
    record(graph, log)
    report = replay(graph, log, "t")
    assert (report.ok, report.failure.step, report.failure.node) == (True, 1, node)
    assert isinstance(report.error, ZeroDivisionError)


def test_a_failure_that_was_recovered_is_history(log):
    record(chain(a=lambda s: 1 / 0), log)
    with Engine(chain(a=writes(1)), log) as engine:
        engine.recover("t")
    report = replay(chain(a=writes(1)), log, "t")
    assert report.ok
    assert "Not run: step 1, node 'a': its failure with ZeroDivisionError" in str(report)
    assert replay(chain(a=lambda s: 1 / 0), log, "t").divergence.kind == "failure"


def failing_once(result=None):
    errors = [OSError("down")]

    def function(*_args):
        if errors:
            raise errors.pop()
        return result

    return function


def test_an_abandoned_step_and_a_subgraphs_failed_visit_are_listed(log):
    graph = chain(a=asks("ok?"))
    with Engine(graph, log) as engine:
        engine.run(thread="t")
        engine.abandon("t")
    assert replay(graph, log, "t").skipped == ["step 1, node 'a': its step was abandoned."]
    log.delete("t")
    graph = chain(host=(chain(a=doing(failing_once())), {"retry": Retry(pause=0)}))
    record(graph, log)
    assert "'host': the step at which its visit 1 failed" in str(replay(graph, log, "t"))


def doing(function):
    return lambda state, ctx: ctx.effect("do", function)


@pytest.mark.parametrize("way_on", ["retry", "recover", "retry and recover", "crash", "none"])
def test_dropping_an_effect_that_a_later_attempt_only_recalled(way_on, open_engine, location):
    def graph(mail, *, charges=True):
        def node(state, ctx):
            if charges:
                ctx.effect("charge", str)
            ctx.effect("mail", mail, repeatable=True)

        return chain(a=(node, {"retry": Retry(2, pause=0)} if "retry" in way_on else {}))

    failures = [OSError()] * {"retry and recover": 3, "crash": 0}.get(way_on, 1)

    def mail():
        if failures:
            raise failures.pop()

    engine, thread = open_engine(graph(mail), location), "t"
    try:
        engine.run(thread="t")
    except NodeFailed:
        if way_on != "none":
            engine.recover("t")
    if way_on == "crash":
        at = [e.position for e in engine.log.events("t") if e.event.type == "effect_started"][-1]
        engine.resume(thread := engine.fork("t", at=f"t@{at}").thread)
    assert replay(graph(never), engine.log, thread).ok
    report = replay(graph(never, charges=False), engine.log, thread)
    assert "no longer makes the call of effect 'charge'" in str(report)


def test_an_effect_that_ends_otherwise_after_a_pause_may_change_the_way(log):
    def graph(function):
        def node(state, ctx):
            try:
                ctx.effect("get", function)
            except OSError:
                ctx.effect("fallback", str)
            ctx.interrupt("ok?")

        return chain(a=node)

    record(graph(failing_once()), log, "yes")
    assert replay(graph(never), log, "t").ok


def test_attempts_before_a_resume_are_checked(log):
    def graph(function=never, *, tries=2):
        def node(state, ctx):
            ctx.effect("get", function)
            ctx.interrupt("ok?")

        return chain(a=(node, {"retry": Retry(tries, pause=0)}))

    record(graph(failing_once()), log, "yes")
    assert replay(graph(), log, "t").ok
    assert "no longer retried" in str(replay(graph(tries=1), log, "t"))


def test_the_attempt_before_an_update_is_checked(log):
    def graph(to):
        def node(state, ctx):
            if state["x"] == "draft":
                ctx.effect("notify", str, to)
            ctx.interrupt("ok?")

        return chain(a=node)

    with Engine(graph("editor"), log) as engine:
        engine.run({"x": "draft"}, thread="t")
        engine.resume("t", "yes", update={"x": "final"})
    assert replay(graph("editor"), log, "t").ok
    assert replay(graph("everyone"), log, "t").divergence.kind == "effect"


class Declined(LookupError):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")


def test_an_effect_fails_again_with_its_class_and_message(log):
    def decline():
        raise Declined(402, "no funds")

    def graph(function):
        def node(state, ctx):
            try:
                ctx.effect("charge", function)
            except Declined as error:
                ctx.effect("note", function, str(error))

        return chain(a=node)

    record(graph(lambda *_: decline()), log)
    report = replay(graph(never), log, "t")
    assert (report.ok, str(report.error)) == (True, "402: no funds")
    assert isinstance(report.error, Declined)


def test_retries_run_again_and_do_not_sleep(log):
    attempts = []

    def node(state, ctx):
        attempts.append((ctx.attempt, ctx.context, threading.current_thread()))
        ctx.progress("working")
        ctx.effect("first", str, 1)
        if ctx.attempt < 3:
            raise OSError
        return {"x": [ctx.thread, ctx.step, ctx.idempotency_key("later")]}

    record(chain(a=(node, {"retry": Retry(pause=0)})), log)
    log.fork("t", to="fork")
    attempts.clear()
    assert replay(chain(a=(node, {"retry": Retry(pause=999)})), log, "fork", context="c").ok
    assert attempts == [(n, "c", threading.current_thread()) for n in (1, 2, 3)]


def test_an_attempt_that_was_retried_is_checked(log):
    def graph(function=never, *, first="a", caught=(), tries=2):
        def node(state, ctx):
            try:
                return {"x": ctx.effect("get", function, first if ctx.attempt == 1 else "b")}
            except caught:
                return {"x": "fallback"}

        return chain(a=(node, {"retry": Retry(tries, pause=0)}))

    record(graph({"b": 1}.__getitem__), log)
    assert replay(graph(), log, "t").ok
    assert replay(graph(first="c"), log, "t").divergence.kind == "effect"
    assert "attempt 1 no longer fails" in str(replay(graph(caught=KeyError), log, "t"))
    report = replay(graph(tries=1), log, "t")
    assert "no longer retried" in str(report)
    assert isinstance(report.error, KeyError)


def test_a_retried_attempt_gets_the_result_that_was_discarded_after_it(log):
    seen = []

    def graph(function):
        def node(state, ctx):
            seen.append(ctx.effect("get", function))
            return {"x": int(seen[-1])}

        return chain(a=(node, {"retry": Retry(pause=0, fresh=["get"])}))

    record(graph(iter(["one", "1"]).__next__), log)
    assert replay(graph(never), log, "t").ok
    assert seen == ["one", "1"] * 2


def test_a_passing_failure_outside_effects_may_recur_or_not(log):
    def graph(function, *errors):
        pending = list(errors)

        def node(state, ctx):
            if pending:
                raise pending.pop()
            return {"x": ctx.effect("get", function)}

        return chain(a=(node, {"retry": Retry(pause=0)}))

    record(graph(int, OSError()), log)
    assert replay(graph(never, OSError()), log, "t").ok
    assert replay(graph(never), log, "t").ok


def test_a_divergence_without_sides_shows_none(log):
    record(chain(a=writes(1)), log)
    found = replay(chain(b=writes(1)), log, "t", first=1).divergence
    assert (found.kind, found.differences) == ("graph", [])
    assert "UNSET" not in str(found)


def test_a_step_beyond_the_end_is_named_as_it_was_given(log):
    record(chain(a=writes(1)), log)
    with pytest.raises(eg.UnknownCheckpoint, match="no step 99"):
        replay(chain(a=writes(1)), log, "t", first=99)


def test_a_time_out_and_its_effect_in_doubt(log):
    release = threading.Event()

    def graph(function):
        return chain(a=(lambda s, ctx: {"x": ctx.effect("pay", function)}, {"timeout": 0.2}))

    assert isinstance(record(graph(release.wait), log), NodeFailed)
    release.set()
    assert replay(graph(never), log, "t").skipped == ["step 1, node 'a': it timed out."]
    with Engine(graph(never), log) as engine:
        assert engine.recover("t").interrupts[0].kind == "effect"
        assert replay(graph(never), log, "t").ok
        engine.resume("t", {"result": 7})
    report = replay(graph(never), log, "t")
    assert (report.ok, report.tasks) == (True, 1)
    assert report.skipped == ["step 1, node 'a': its failure with NodeTimeout, since recovered."]


def test_nested_effects_and_their_questions(log):
    def node(state, ctx):
        def outer():
            return [ctx.effect("inner", str, 1), ctx.interrupt("go?")]

        return {"x": ctx.effect("outer", outer)}

    record(chain(a=node), log)
    assert replay(chain(a=node), log, "t").ok
    with Engine(chain(a=node), log) as engine:
        engine.resume("t", "yes")
    assert replay(chain(a=node), log, "t").ok


def test_an_update_between_two_tasks_of_a_step(log):
    graph = parallel(a=lambda s: {"log": s["x"]}, b=lambda s, c: {"log": c.interrupt(s["x"])})
    with Engine(graph, log) as engine:
        engine.run({"x": 1}, thread="t")
        engine.resume("t", "yes", update={"x": 2})
    assert replay(graph, log, "t").ok


def test_concurrent_effects_of_an_async_node_in_any_order(log):
    def graph(function):
        async def twice(ctx, name):
            return [await ctx.aeffect("say", function, name + n) for n in "12"]

        async def node(state, ctx):
            return {"x": await asyncio.gather(twice(ctx, "a"), twice(ctx, "b"))}

        return chain(a=node)

    async def from_a_loop():
        return replay(graph(never), log, "t")

    record(graph(str.upper), log)
    assert replay(graph(never), log, "t").ok
    assert asyncio.run(from_a_loop()).ok


def test_a_path_an_export_and_a_redacted_log(db, tmp_path):
    def graph(secret, tail="!"):
        def node(state, ctx):
            ctx.effect("login", lambda *_: None, f"token {secret}{tail}", secret.encode())
            return {"x": {f"is {secret}": ctx.interrupt(f"Use {secret}?")}}

        return chain(a=node)

    graph_with = graph("hunter2-hunter2")
    with eg.Log(db) as log:
        record(graph_with, log, "yes")
        redact(log, "hunter2-hunter2")
        export_thread(log, "t", tmp_path / "t.jsonl")
        assert log.state("t").status == "completed"
    stored = db.read_bytes()
    assert replay(graph_with, db, "t").ok
    assert replay(graph_with, tmp_path / "t.jsonl").ok
    assert replay(graph("hunter2-hunter2", "?"), db, "t").divergence.kind == "effect"
    assert db.read_bytes() == stored
