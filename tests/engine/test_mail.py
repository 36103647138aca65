"""Mail: each message is received once and in order, whatever the thread is doing when it comes."""

import threading
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

import eventgraph
from eventgraph import (
    END,
    Channel,
    Command,
    Engine,
    InvalidArgument,
    InvalidValue,
    LimitExceeded,
    Log,
    NodeFailed,
    Retry,
    Send,
    UnknownThread,
    ValidationError,
    Worker,
    append,
    debug,
    step,
    workflow,
)
from eventgraph.agents import TypedAgent, create_react_graph, tool
from eventgraph.models import ScriptedProvider, ToolCall
from tests.engines import chain, graph_of, parallel
from tests.waiting import until

GOT = {"got": Channel(list, reducer=append)}


def listen(state, ctx):
    message = ctx.receive("news")
    return Command(update={"got": [message]}, goto=END if message == "end" else "listen")


def listener():
    return chain(GOT, listen=listen)


def test_mail_reaches_a_thread_that_is_submitted_or_waits_or_has_finished(any_engine):
    engine = any_engine(listener())
    log = engine.log
    engine.submit(thread="t")
    assert log.send("t", 1, topic="news")
    log.send("t", "other", topic="ads")
    assert engine.resume("t").status == "sleeping"
    state = log.wait("t", timeout=60)
    assert (state.awaits, state.unread, state.deadline) == (["news"], {"ads": 1}, None)
    assert not debug.why(log, "t")
    for message in 2, "end", "next turn", "end":
        log.send("t", message, topic="news")
    assert engine.resume("t").values["got"] == [1, 2, "end"]
    assert engine.run(thread="t").values["got"] == [1, 2, "end", "next turn", "end"]
    assert debug.replay(listener(), log, "t").ok
    assert debug.verify(log).ok


def test_many_senders_reach_a_running_thread_once_each_and_in_order(any_engine, location):
    began, done = threading.Event(), threading.Event()
    graph = chain(GOT, work=lambda state: began.set() or (done.wait(60) and None), listen=listen)
    engine = any_engine(graph)
    (running := threading.Thread(target=lambda: engine.run(thread="t"))).start()
    began.wait(60)

    def send(sender):
        with Log(location) as log:
            for n in range(5):
                log.send("t", [sender, n], topic="news")
                log.send("t", ["shared", n], topic="news", key=f"hook {n}")

    senders = [threading.Thread(target=send, args=[name]) for name in "ab"]
    for act in threading.Thread.start, threading.Thread.join:
        list(map(act, senders))
    engine.log.send("t", "end", topic="news")
    done.set()
    running.join()
    *got, _ = engine.state("t").values["got"]
    for sender in "a", "b", "shared":
        assert [n for name, n in got if name == sender] == list(range(5))


def test_a_task_gets_its_mail_while_another_still_runs(open_engine):
    heard = threading.Event()

    def hear(state, ctx):
        got = ctx.receive()
        heard.set()
        return {"got": [got]}

    def talk(state, ctx):
        until(lambda: engine.log.state("t").awaits)
        engine.log.send("t", "hello")
        assert heard.wait(60)

    engine = open_engine(parallel(GOT, hear=hear, talk=talk))
    assert engine.run(thread="t").values["got"] == ["hello"]


@pytest.mark.parametrize("streams", [False, True])
def test_mail_that_gets_ahead_of_a_callers_claim_is_no_rival(open_engine, streams):
    def route(state):
        with Log(engine.log.path) as log:
            log.send("t", "end", topic="news", key="once")
        return "listen"

    engine = open_engine(listener())
    engine.submit(thread="t")
    engine.abandon("t")
    graph = graph_of(GOT, listen=listen)
    graph.add_conditional_edges(eventgraph.START, route)
    engine = open_engine(graph)
    result = list(engine.stream(thread="t"))[-1].result if streams else engine.run(thread="t")
    assert result.values["got"] == ["end"]


def test_a_repeated_key_is_dropped_even_after_its_message_was_read(db):
    with Engine(listener(), db) as engine:
        engine.run(thread="t")
        assert engine.log.send("t", "end", topic="news", key="k")
        engine.resume("t")
        assert not engine.log.send("t", "again", topic="news", key="k")
        assert engine.state("t").unread == {}


def test_a_time_out_gives_the_default_and_leaves_late_mail_unread(open_engine, clock):
    def wait(state, ctx):
        return {"got": [ctx.receive(timeout=0), ctx.receive(timeout=60, default="none")]}

    engine = open_engine(graph := chain(GOT, wait=wait))
    assert engine.run(thread="t", park=True).deadline
    clock.move(61)
    engine.log.send("t", "late")
    assert engine.resume("t").values["got"] == [None, "none"]
    assert engine.state("t").unread == {"": 1}
    assert debug.replay(graph, engine.log, "t").ok


def test_a_retry_a_recovery_and_a_changed_question_keep_the_same_message(open_engine):
    tries = []

    def node(state, ctx):
        ctx.interrupt(f"Go on? {len(tries) > 2}")
        tries.append(ctx.receive())
        if len(tries) <= 3:
            raise OSError("not yet")
        return {"got": [tries[-1]]}

    engine = open_engine(chain(GOT, node=(node, {"retry": Retry(tries=3, pause=0)})))
    asked = engine.run(thread="t")
    for message in "first", "second":
        engine.log.send("t", message)
    with pytest.raises(NodeFailed):
        engine.resume(asked, True)
    engine.resume(engine.recover("t"), True)
    assert tries == ["first"] * 4
    assert engine.state("t").unread == {"": 1}


def test_parallel_receivers_in_subgraphs_each_get_another_message(open_engine):
    inner = chain(GOT, take=lambda state, ctx: {"got": [ctx.receive()]})
    graph = chain(GOT, fan=lambda state: Command(sends=[Send("inner", {})] * 3))
    graph.add_node("inner", inner)
    engine = open_engine(graph)
    engine.run(thread="t")
    for n in range(3):
        engine.log.send("t", n)
        result = engine.resume("t")
    assert sorted(result.values["got"]) == [0, 1, 2]
    assert debug.replay(graph, engine.log, "t").ok


def test_a_workflow_receives_typed_mail_and_a_retried_step_loses_none(db):
    @dataclass
    class Order:
        count: int

    seen = []

    @step(retry=Retry(tries=2, pause=0))
    def take():
        seen.append(eventgraph.receive("orders", returns=Order))
        if len(seen) == 1:
            raise OSError("once")
        return seen[-1].count

    @workflow
    def shop():
        return [take(), eventgraph.receive("orders")]

    with Engine(shop, db) as engine:
        engine.run(thread="t")
        engine.log.send("t", Order(2), topic="orders")
        engine.log.send("t", {"count": 3}, topic="orders")
        assert engine.resume("t").values["result"] == [2, {"count": 3}]
        assert seen == [Order(2)] * 2
        receipts = [each.result for each in engine.log.history("t") if each.kind == "receive"]
        assert receipts == [{"count": 2}, {"count": 3}]
        assert debug.replay(shop, engine.log, "t").ok


def delegating_agent():
    @tool(repeatable=True)
    def read(ctx: eventgraph.Context) -> str:
        """Read the mail."""
        return f"{ctx.receive(timeout=0)} {ctx.receive()} {ctx.receive(timeout=0)}"

    def echo(request):
        return request.messages[-1].content

    task = ToolCall("task", {"subagent_type": "reader", "description": "Read."})
    provider = ScriptedProvider([task, ToolCall("read", {}), echo, echo])
    return create_react_graph(provider, subagents=[TypedAgent("reader", "Reads.", tools=[read])])


def test_a_subagent_gets_the_mail_of_the_thread_above_it(open_engine):
    engine = open_engine(graph := delegating_agent())
    engine.submit({"messages": [{"role": "user", "content": "Go."}]}, thread="t")
    engine.log.send("t", "early")
    assert engine.resume("t").status == "sleeping"
    with pytest.raises(ValidationError, match="delegated child"):
        engine.log.send(engine.log.children("t")[0].thread, "direct")
    engine.log.send("t", "late")
    assert "early late None" in engine.resume("t").output["final_response"]
    assert engine.state("t").unread == {}
    assert debug.replay(graph, engine.log, "t").ok


def test_a_fork_has_its_own_mail_and_an_experiment_gets_its_sources(db):
    with Engine(listener(), db) as engine:
        engine.submit(thread="t")
        engine.log.send("t", "before", topic="news")
        engine.fork("t", to="fork")
        engine.fork("t", to="trial", experiment=True)
        engine.resume("t")
        engine.log.send("t", "end", topic="news")
        engine.resume("t")
        assert engine.resume("fork").values["got"] == ["before"]
        assert engine.resume("trial").values["got"] == ["before", "end"]


def test_replay_notices_a_node_that_receives_otherwise(db):
    with Engine(listener(), db) as engine:
        engine.run(thread="t")
        engine.log.send("t", "end", topic="news")
        engine.resume("t")
        other = chain(GOT, listen=lambda state, ctx: ctx.receive("ads"))
        assert "newly receives" in debug.replay(other, engine.log, "t").divergence.summary


def test_abandoning_gives_back_what_no_task_has_seen(db):
    with Engine(listener(), db) as engine:
        engine.run(thread="t")
        for message in 1, "end":
            engine.log.send("t", message, topic="news")
        engine.abandon("t")
        assert engine.run(thread="t").values["got"] == [1, "end"]


def test_unread_mail_survives_backup_export_and_redaction(db, tmp_path, snapshot_pace):
    snapshot_pace(1)
    large = "hunter2 " + "x" * 100_000
    with Engine(listener(), db) as engine:
        engine.submit(thread="t")
        for message in large, "end":
            engine.log.send("t", message, topic="news", key=message[:3])
        debug.backup(engine.log, tmp_path / "backup.db")
        debug.export_thread(engine.log, "t", tmp_path / "t.jsonl")
        debug.redact(engine.log, "hunter2")
        assert not engine.log.send("t", "end", topic="news", key="end")
        assert engine.resume("t").values["got"] == [large.replace("hunter2", "[REDACTED]"), "end"]
    with Log(tmp_path / "import.db") as log:
        debug.import_thread(log, tmp_path / "t.jsonl")
    for copy in "backup.db", "import.db":
        with Engine(listener(), tmp_path / copy) as engine:
            assert engine.resume("t").values["got"] == [large, "end"]
            assert debug.verify(engine.log).ok


def test_pruning_spares_a_finished_thread_with_unread_mail(db):
    with Engine(chain(GOT, nothing=lambda state: None), db) as engine:
        for thread in "read", "unread":
            engine.run(thread=thread)
        engine.log.send("unread", "for the next turn")
        debug.prune(engine.log, before=datetime(3000, 1, 1, tzinfo=UTC))
        assert [info.thread for info in engine.log.threads()] == ["unread"]


def test_a_worker_holds_nothing_for_a_waiting_thread_and_wakes_it(location):
    with Engine(listener(), location) as engine:
        engine.submit(thread="t")
        Worker(engine).run(drain=True)
        assert engine.state("t").status == "sleeping"
        engine.log.send("t", "end", topic="news")
        Worker(engine).run(drain=True)
        assert engine.wait("t").values["got"] == ["end"]


def test_bad_mail_is_refused_and_stores_nothing(db, monkeypatch):
    monkeypatch.setattr("eventgraph.log.mail.UNREAD_MAX", 1)
    with Engine(listener(), db) as engine:
        engine.submit(thread="t")
        engine.log.send("t", 1)
        for error, arguments, options in [
            (UnknownThread, ("nobody", 1), {}),
            (InvalidValue, ("t", threading.Lock()), {}),
            (InvalidArgument, ("t", 1), {"topic": 3}),
            (InvalidArgument, ("t", 1), {"key": ""}),
            (LimitExceeded, ("t", 2), {}),
        ]:
            with pytest.raises(error):
                engine.log.send(*arguments, **options)
        assert engine.state("t").unread == {"": 1}
