"""Following runs as they happen."""

import re
import subprocess
import sys
import threading

import pytest

from eventgraph import START, Channel, Engine, Graph, Log
from tests.processes import running
from tests.tui.driving import QUICK_POLLS, using

pytestmark = pytest.mark.anyio

RUNNER = """
import sys
from eventgraph import START, Channel, Engine, Graph, add

def tick(state, ctx):
    ctx.progress(f"waiting for line {ctx.step}")
    sys.stdin.readline()
    return {"count": 1}

graph = Graph({"count": Channel(int, reducer=add)})
graph.add_node("tick", tick, timeout=600)
graph.add_edge(START, "tick")
graph.add_edge("tick", "tick")
Engine(graph, sys.argv[1], durability="normal").run(thread="job")
"""


@pytest.fixture
def runner(db):
    """Another process, which takes one step for each line that it is sent."""
    Log(db).close()
    pipes = {"stdin": subprocess.PIPE, "bufsize": 0}
    with running([sys.executable, "-c", RUNNER, db], **pipes) as process:
        yield process


async def test_following_another_process_until_it_dies(db, size, runner):
    async with using(db, size, **QUICK_POLLS) as user:
        await user.sees("job running")
        await user.press("enter")
        await user.sees("job > step 1 of 1", "LIVE", "tick running", "waiting for line 1")
        await user.until(lambda: re.search(r"tick running .* \d+\.\ds", user.screen), "a clock")
        await user.press("t")
        runner.stdin.write(b"\n\n")
        await user.sees("waiting for line 3")
        await user.press("s", "h", "h")
        await user.sees("PAST", "count 1 v1")
        runner.stdin.write(b"\n")
        await user.sees("step 1 of 4", " new", "count 1 v1")
        await user.press("F")
        await user.sees("LIVE", "count 3 v3")
        runner.kill()
        await user.sees("✗ Crashed", "HEAD", "tick cut off", without=["running"])


def graph_of(node, **options):
    graph = Graph({"n": Channel(int)})
    graph.add_node("work", node, **options)
    graph.add_edge(START, "work")
    return graph


async def test_an_empty_log_says_what_to_do_and_then_fills_and_empties(db, size):
    with Engine(graph_of(lambda _: {"n": 1}), db) as engine:
        async with using(db, size, **QUICK_POLLS) as user:
            await user.sees("This log has no threads", "eventgraph demo", without=["STEP"])
            await user.press(*"jGlh.xmcyYafrn!<uvWS1", "enter", "escape")
            engine.run(thread="first")
            await user.sees("1 thread ", "first completed")
            await user.press("enter")
            engine.log.delete("first")
            await user.sees("The log has no thread 'first'")


async def test_quitting_asks_first_and_then_cancels_our_own_run(db):
    ended = threading.Event()
    graph = graph_of(lambda _: ended.wait() and None, interrupt_before=True)
    with Engine(graph, db) as engine:
        engine.run(thread="t")
        async with using(db, thread="t", graph=graph, **QUICK_POLLS) as user:
            await user.press("r")
            user.strike("enter")
            await user.sees("LIVE")
            user.strike("q")
            await user.sees("Quitting cancels the run of t.")
        try:
            next(_ for _ in engine.log.changes(timeout=1) if engine.state("t").status != "running")
        finally:
            ended.set()
        assert engine.state("t").status == "cancelled"
