"""Workers as real processes, which are stopped and killed."""

import signal
from datetime import datetime

import pytest

from eventgraph import Engine, Log
from tests.waiting import until

JOBS = """
import os, pathlib, signal, time
from eventgraph import START, Channel, Graph, append

def first(state, ctx):
    pathlib.Path(ctx.thread + ".began").touch()
    if state["x"] == "poison":
        while not pathlib.Path("innocent.began").exists():
            time.sleep(0.005)
        os.kill(os.getpid(), signal.SIGKILL)
    if state["x"] == "slow":
        time.sleep(0.3)
    while state["x"] == "held" and not pathlib.Path("go").exists():
        time.sleep(0.005)
    return {"log": "first"}

graph = Graph({"x": Channel(), "log": Channel(reducer=append)}, name="jobs")
graph.add_node("first", first)
graph.add_node("second", lambda state: {"log": "second"})
graph.add_edge(START, "first")
graph.add_edge("first", "second")
"""
WORKER = "worker", "jobs.py:graph"


@pytest.fixture
def engine(cli):
    (cli.folder / "jobs.py").write_text(JOBS)
    exec(JOBS, module := {})
    with Log(cli.folder / "eventgraph.db") as log, Engine(module["graph"], log) as engine:
        yield engine


def test_a_caller_waits_for_the_result_of_a_worker(cli, engine):
    with cli.start(*WORKER, "--json") as worker:
        result = cli.json("submit", "jobs.py:graph", "--thread", "t", "--wait")
        assert result["values"]["log"] == ["first", "second"]
        assert '"status":"completed"' in worker.stdout.readline().replace(" ", "")


def test_a_refused_worker_creates_no_log_and_a_log_in_memory_is_refused(cli, engine):
    cli(*WORKER, "--concurrency", "0", "--db", "new.db", exits=2)
    assert not (cli.folder / "new.db").exists()
    assert "in memory" in cli("submit", "jobs.py:graph", "--db", ":memory:", exits=2).stderr


def test_sigterm_stops_it_at_a_safe_point(cli, engine):
    engine.submit({"x": "held"}, thread="t")
    with cli.start(*WORKER) as worker:
        until((cli.folder / "t.began").exists)
        worker.send_signal(signal.SIGTERM)
        until(lambda: "safe point" in worker.stderr.readline())
        (cli.folder / "go").touch()
        assert worker.wait(60) == 0
    assert (engine.state("t").status, engine.state("t").values["log"]) == ("safe_point", ["first"])
    cli(*WORKER, "--drain")
    assert engine.state("t").values["log"] == ["first", "second"]


def test_a_running_worker_recovers_the_threads_of_a_killed_one(cli, engine):
    engine.submit({"x": "held"}, thread="t")
    with cli.start(*WORKER) as doomed:
        until((cli.folder / "t.began").exists)
        with cli.start(*WORKER) as heir:
            heir.stderr.readline()
            doomed.kill()
            doomed.wait()
            (cli.folder / "go").touch()
            assert engine.wait("t", timeout=60).values["log"] == ["first", "second"]


def test_it_gives_up_on_a_thread_that_keeps_killing_it_and_on_no_other(cli, engine):
    engine.submit({"x": "slow"}, thread="innocent")
    engine.submit({"x": "poison"}, thread="poison")
    for _ in range(3):
        cli(*WORKER, "--drain", "--max-crashes", "3", exits=-signal.SIGKILL)
    said = cli(*WORKER, "--drain", "--max-crashes", "3").stderr
    assert "'poison': failed in 'first': Crash: Gave up after 3 crashes" in said
    assert [engine.state(name).status for name in ("innocent", "poison")] == ["completed", "failed"]


def test_threads_says_when_a_sleep_ends(cli, engine):
    naps = JOBS.replace("    return {", "    ctx.sleep(7300)\n    return {")
    (cli.folder / "naps.py").write_text(naps)
    engine.submit(thread="t")
    cli("worker", "naps.py:graph", "--drain")
    assert "in 2h" in cli("threads").stdout
    assert datetime.fromisoformat(cli.json("threads")["deadline"]) == engine.state("t").deadline
    cli("wait", "t", "--timeout", "0", exits=3)
