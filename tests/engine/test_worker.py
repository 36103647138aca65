"""Workers in this process. `tests/cli/test_worker.py` kills real ones."""

import logging
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from msgspec.structs import replace

import eventgraph as eg
from eventgraph import Engine, Log, Worker
from eventgraph.agents import TypedAgent, create_react_graph, tool
from eventgraph.debug import redact
from eventgraph.models import ScriptedProvider, ToolCall
from tests.engines import chain, is_closing, parallel
from tests.stores import store_of
from tests.waiting import until


@contextmanager
def working(*engines, **options):
    worker = Worker(*engines, **options)
    background = threading.Thread(target=worker.run)
    background.start()
    try:
        yield worker
    finally:
        worker.stop()
        background.join()


@pytest.fixture
def engine_of(location):
    """Each engine has a `Log` of its own, as if it were in another process."""
    with ExitStack() as stack:
        yield lambda graph: stack.enter_context(Engine(graph, location, durability="normal"))


def statuses(log):
    return {info.thread: info.status for info in log.threads()}


def test_submit_checks_and_logs_the_input_and_runs_nothing(open_engine):
    engine = open_engine(chain(a=lambda state: {"log": state["x"]}))
    with pytest.raises(eg.UnknownChannel):
        engine.submit({"y": 1}, thread="t")
    state = engine.submit({"x": 1}, thread="t")
    assert (state.status, state.values, state.next_nodes) == (
        "submitted",
        {"x": 1, "log": []},
        ["a"],
    )
    for call in (engine.submit, engine.run):
        with pytest.raises(eg.IncompleteRun, match="worker"):
            call(thread="t")
    with pytest.raises(eg.WaitTimeout, match="still submitted"):
        engine.wait("t", timeout=0)
    assert engine.ensure({"x": 1}, thread="t").values["log"] == [1]
    assert engine.wait("t").values["log"] == [1]


def test_a_worker_runs_what_is_submitted_answered_or_awake(engine_of):
    def errand(state, ctx):
        ctx.sleep(0.01)
        unanswered = ctx.interrupt("Anyone?", timeout=0, default="nobody")
        return {"log": [ctx.context, unanswered, ctx.interrupt("Go?")]}

    caller = engine_of(chain(a=errand))
    with working(engine_of(chain(a=errand)), context="secret"):
        caller.submit(thread="t")
        asked = caller.wait("t", timeout=60)
        assert asked.interrupt_value == "Go?"
        caller.log.answer("t", {asked.interrupt_id: "yes"})
        assert caller.wait("t", timeout=60).values["log"] == ["secret", "nobody", "yes"]


def test_several_workers_run_each_thread_once_and_within_their_bounds(engine_of):
    runs, inside, peaks = [], [], []

    def node(state, ctx):
        inside.append(ctx.context)
        peaks.append(inside.count(ctx.context))
        threading.Event().wait(0.002)
        runs.append(ctx.thread)
        inside.remove(ctx.context)

    caller, names = engine_of(graph := chain(a=node)), [f"t{n:02}" for n in range(60)]
    for name in names:
        caller.submit(thread=name)
    with ExitStack() as stack:
        for n in range(3):
            stack.enter_context(working(engine_of(graph), concurrency=2, context=n))
        assert {caller.wait(name, timeout=60).status for name in names} == {"completed"}
    assert (sorted(runs), max(peaks) <= 2) == (names, True)


def test_a_worker_leaves_what_is_a_persons_or_another_graphs(engine_of):
    graph = chain(a=lambda state: {"log": 1 / state["x"]}, b=(print, {"interrupt_before": True}))
    other = chain(a=lambda state: None)
    other.name = "other"
    engine = engine_of(graph)
    engine.submit({"x": 0}, thread="fails")
    engine.submit({"x": 1}, thread="pauses")
    engine.fork("pauses", to="fork")
    engine_of(other).submit(thread="foreign")
    fork = engine.state("fork")
    for _ in range(2):
        Worker(engine).run(drain=True)
    assert statuses(engine.log) == {
        "fails": "failed",
        "pauses": "interrupted",
        "fork": fork.status,
        "foreign": "submitted",
    }
    assert engine.state("fork") == fork
    with pytest.raises(eg.NodeFailed, match="ZeroDivisionError"):
        engine.wait("fails")


def test_sleeping_threads_hold_no_os_thread(db):
    with Engine(chain(a=lambda state, ctx: ctx.sleep(3600)), db, durability="normal") as engine:
        for _ in range(50):
            engine.submit()
        before = threading.active_count()
        with working(engine, concurrency=2):
            until(lambda: set(statuses(engine.log).values()) == {"sleeping"})
            assert threading.active_count() - before < 10


def test_a_stopped_worker_leaves_its_threads_at_safe_points_for_the_next(engine_of, caplog):
    def stop(state):
        first.stop()
        until(lambda: "safe point" in caplog.text)

    engine = engine_of(chain(a=stop, b=lambda state: {"log": "b"}))
    engine.submit(thread="t")
    (first := Worker(engine)).run()
    assert (engine.state("t").status, engine.state("t").next_nodes) == ("safe_point", ["b"])
    Worker(engine).run(drain=True)
    assert engine.state("t").values["log"] == ["b"]


def test_a_thread_that_the_graph_cannot_continue_is_reported_once(db, caplog):
    with Log(db) as log, Engine(chain(old=print), log) as old, Engine(chain(new=print), log) as new:
        old.submit(thread="t")
        with caplog.at_level(logging.ERROR):
            Worker(new).run(drain=True)
        assert statuses(log) == {"t": "submitted"}
    (message,) = caplog.messages
    assert "GraphChanged" in message


def test_a_worker_outlives_a_restart_of_the_server(postgres_server, url):
    restarts = [postgres_server.restart]

    def node(state):
        while restarts:
            restarts.pop()(crash=True)
        return {"log": "done"}

    with Engine(chain(a=node), url) as engine:
        engine.submit(thread="t")
        Worker(engine).run(drain=True)
        assert engine.state("t").values["log"] == ["done"]


def test_an_outage_that_only_a_subagent_meets_fails_no_thread(db, monkeypatch):
    task = ToolCall("task", {"subagent_type": "child", "description": "Work."})
    provider = ScriptedProvider([task, "I worked.", "It worked."])
    graph = create_react_graph(provider, subagents=[TypedAgent("child", "Works.")])

    def fail_once(call):
        monkeypatch.undo()
        raise eg.StorageError("The log cannot be read.")

    with Engine(graph, db) as engine:
        engine.submit({"messages": "Go."}, thread="t")
        monkeypatch.setattr(store_of(engine.log), "child", fail_once)
        Worker(engine).run(drain=True)
        assert engine.wait("t").output["final_response"] == "It worked."


def test_a_second_answer_reaches_the_worker_that_the_first_has_woken(engine_of):
    free = threading.Event()

    def slow(state, ctx):
        return {"log": [ctx.interrupt("First?"), free.wait(60)]}

    engine = engine_of(parallel(a=slow, b=lambda state, ctx: {"log": ctx.interrupt("Second?")}))
    engine.submit(thread="t")
    with working(engine):
        first, second = engine.wait("t", timeout=60).interrupts
        engine.log.answer(first, 1)
        until(lambda: engine.state("t").status == "running")
        with pytest.raises(eg.InvalidResume, match="not pending"):
            engine.log.answer(first, 1)
        assert engine.log.answer(second, 2).status == "running"
        free.set()
        assert engine.wait("t", timeout=60).values["log"] == [1, True, 2]


def test_wait_gives_a_question_whose_time_is_running_out_beside_a_slow_task(engine_of):
    free = threading.Event()

    def ask(state, ctx):
        return {"x": ctx.interrupt("Stop?", timeout=5, default="unseen")}

    engine = engine_of(parallel(ask=ask, slow=lambda state: {"log": free.wait(60)}))
    engine.submit(thread="t")
    with working(engine):
        asked = engine.wait("t", timeout=60)
        assert (asked.status, asked.interrupt_value) == ("running", "Stop?")
        engine.log.answer(asked, "seen")
        free.set()
        assert engine.wait("t", timeout=60).values["x"] == "seen"


def test_under_a_worker_a_question_times_out_beside_a_running_task(engine_of):
    defaulted = threading.Event()

    def ask(state, ctx):
        ctx.interrupt("Stop?", timeout=0.05)
        defaulted.set()

    engine = engine_of(parallel(ask=ask, slow=lambda state: {"x": defaulted.wait(60)}))
    engine.submit(thread="t")
    Worker(engine).run(drain=True)
    assert engine.state("t").values["x"] is True


def acting(word):
    return lambda state: {"x": word}


class Actor:
    def __init__(self, word):
        self.word = word

    def __call__(self, state):
        return {"x": self.word}


def archive() -> str:
    return "archived"


def erase() -> str:
    return "erased"


def agent(*tools, **options):
    return create_react_graph(ScriptedProvider(["Done."]), tools, **options)


STRANGERS = {
    "body": (lambda: chain(a=lambda s: {"x": 1}), lambda: chain(a=lambda s: {"x": 2})),
    "closure": (lambda: chain(a=acting("archive")), lambda: chain(a=acting("erase"))),
    "object": (lambda: chain(a=Actor("archive")), lambda: chain(a=Actor("erase"))),
    "called": (
        lambda: chain(a=lambda s: {"x": archive()}),
        lambda: chain(a=lambda s: {"x": erase()}),
    ),
    "subgraph": (lambda: chain(a=chain(b=acting("1"))), lambda: chain(a=chain(b=acting("2")))),
    "number": (lambda: chain(a=acting(5)), lambda: chain(a=acting(5000))),
    "flag": (lambda: chain(a=acting(True)), lambda: chain(a=acting(False))),
    "dict": (lambda: chain(a=acting({"to": "a"})), lambda: chain(a=acting({"to": "b"}))),
    "breakpoint": (
        lambda: chain(a=acting(1)),
        lambda: chain(a=(acting(1), {"interrupt_before": True})),
    ),
    "approval": (lambda: agent(tool(erase, approval=True)), lambda: agent(erase)),
    "subagents": (lambda: agent(), lambda: agent(subagents=[TypedAgent("clerk", "Files.")])),
    "tools": (lambda: agent(archive), lambda: agent(erase)),
    "prompt": (lambda: agent(instructions="Archive."), lambda: agent(instructions="Erase.")),
}


@pytest.mark.parametrize("difference", STRANGERS)
@pytest.mark.sampled
def test_a_worker_leaves_another_graph_that_has_the_default_name(difference, engine_of, caplog):
    ours, theirs = STRANGERS[difference]
    submitted = engine_of(ours()).submit(thread="t")
    Worker(engine_of(theirs())).run(drain=True)
    assert engine_of(ours()).state("t") == submitted
    assert "Give each graph a `name`" in caplog.text

    Worker(engine := engine_of(ours())).run(drain=True)
    assert engine.state("t").status == "completed"


@pytest.mark.parametrize(("folder", "word"), [("first", "edited"), ("moved", "same")])
def test_a_graph_with_no_name_can_be_edited_in_place_or_moved(folder, word, engine_of, tmp_path):
    def load(folder, word):
        path = tmp_path / folder / "flow.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"def act(state):\n    return {{'x': {word!r}}}\n")
        return engine_of(chain(a=runpy.run_path(str(path))["act"]))

    load("first", "same").submit(thread="t")
    Worker(engine := load(folder, word)).run(drain=True)
    assert engine.state("t").values["x"] == word


def test_only_a_worker_with_a_context_takes_a_run_that_had_one(engine_of, caplog):
    engine = engine_of(chain(a=lambda state, ctx: {"x": [ctx.interrupt("?"), ctx.context]}))
    engine.log.answer(engine.run(thread="t", context="tenant"), 1)
    Worker(engine).run(drain=True)
    assert engine.state("t").status == "interrupted"
    assert "had a `context`" in caplog.text
    Worker(engine, context="tenant").run(drain=True)
    assert engine.state("t").values["x"] == [1, "tenant"]


def test_a_thread_whose_engine_closed_under_a_worker_is_left_to_the_next(engine_of):
    began, free, paid = threading.Event(), threading.Event(), []

    def pay(amount):
        began.set()
        free.wait(60)
        paid.append(amount)

    def work(engine):
        with pytest.raises(eg.StorageError, match="closed"):
            Worker(engine).run()

    def node(state, ctx):
        ctx.effect("first", pay, 1)
        ctx.effect("second", pay, 2)

    engine = engine_of(chain(a=node))
    engine.submit(thread="t")
    with ThreadPoolExecutor() as pool:
        worked = pool.submit(work, engine)
        began.wait(60)
        closed = pool.submit(engine.close)
        until(lambda: is_closing(engine))
        free.set()
        closed.result(), worked.result()
    assert paid == [1]
    Worker(engine := engine_of(chain(a=node))).run(drain=True)
    assert (engine.state("t").status, paid) == ("completed", [1, 2])


def test_trouble_with_another_log_is_the_nodes_failure_and_no_outage(db, tmp_path):
    with Engine(chain(a=lambda state: Log(tmp_path / "none.db", readonly=True)), db) as engine:
        engine.submit(thread="t")
        Worker(engine).run(drain=True)
        assert engine.state("t").error.type == "StorageError"


@pytest.mark.parametrize("closed", ["engine", "log"])
def test_a_worker_ends_with_its_engine_or_its_log(closed, db):
    def close(state):
        (engine if closed == "engine" else log).close()

    with Log(db) as log, Engine(chain(a=close), log) as engine:
        engine.submit()
        with pytest.raises(eg.StorageError, match="is closed"):
            Worker(engine).run()


def test_stopping_a_worker_does_not_renew_a_graphs_step_limit(db, caplog):
    def stop(state):
        worker.stop()
        until(lambda: "safe point" in caplog.text)

    graph = eg.Graph({"x": eg.Channel()}, max_steps=1)
    graph.add_node("a", stop)
    graph.add_edge(eg.START, "a")
    graph.add_edge("a", "a")
    with Engine(graph, db) as engine:
        engine.submit(thread="t")
        (worker := Worker(engine)).run()
        assert engine.state("t").status == "step_limit"


def test_a_summary_that_wrongly_offers_a_thread_is_mended(engine_of):
    engine = engine_of(chain(a=lambda state: None))
    engine.run(thread="t")
    store = store_of(engine.log)
    right = store.summary(id := store.find("t").id)
    store.summarise(id, replace(right, status="submitted", due_us=0))
    Worker(engine).run(drain=True)
    assert store.summary(id) == right


def test_a_name_that_has_gone_to_another_graph_since_it_was_listed_is_left(engine_of):
    def swap(state):
        engine.log.delete("second")
        engine_of(other).submit(thread="second")

    engine, other = engine_of(chain(a=swap)), chain(a=print)
    other.name = "other"
    for name in ("first", "second"):
        engine.submit(thread=name)
    Worker(engine, concurrency=1).run(drain=True)
    assert statuses(engine.log) == {"first": "completed", "second": "submitted"}


def test_arguments_are_checked(db):
    with Engine(chain(a=print), db) as one, Engine(chain(b=print), one.log) as twin:
        for engines, options, problem in [
            ((), {}, "takes an `Engine`"),
            ((one, twin), {}, "named 'graph'"),
            ((one,), {"concurrency": 0}, "concurrency"),
            ((one,), {"control": eg.RunControl()}, "call `stop`"),
        ]:
            with pytest.raises(eg.InvalidArgument, match=problem):
                Worker(*engines, **options)


def test_a_worker_passes_no_redacted_value_to_a_node(engine_of, caplog):
    engine = engine_of(chain(a=lambda state: {"log": state["x"]}))
    engine.submit({"x": "sk-leaked-key"}, thread="t")
    redact(engine.log, "sk-leaked-key")
    Worker(engine).run(drain=True)
    assert (engine.state("t").status, "was redacted" in caplog.text) == ("submitted", True)
    engine.update_state("t", {"x": "sk-new-key"})
    Worker(engine).run(drain=True)
    assert engine.state("t").values["log"] == ["sk-new-key"]
