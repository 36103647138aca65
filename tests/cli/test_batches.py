"""A step of many Sends, from the command line."""

import json

from eventgraph import SendCounts
from eventgraph.cli.progress import SendsBar

BATCH = """
import time
from pathlib import Path
from eventgraph import START, Channel, Command, Graph, Send, append

def read(state):
    while state["doc"] == 5 and Path("hold").exists():
        time.sleep(0.01)
    return {"read": [6 // (state["doc"] % 3)]}

graph = Graph({"doc": Channel(int), "read": Channel(list, reducer=append)}, name="batch")
graph.add_node("plan", lambda state: Command(sends=[Send("read", {"doc": n}) for n in range(6)]))
graph.add_node("read", read)
graph.add_edge(START, "plan")
"""


def test_failed_sends_are_counted_read_skipped_and_then_still_shown(cli):
    (cli.folder / "batch.py").write_text(BATCH)
    assert "--skip failed" in cli("run", "batch.py:graph", "--thread", "t", exits=1).stderr
    assert "4 of 6 done, 2 failed" in cli("show", "t").stdout
    assert [task["writes"] for task in cli.lines("tasks", "t")[1:3]] == [[], [["read", [6]]]]
    assert "names no Sends" in cli("recover", "batch.py:graph", "t", "--skip", "3-", exits=2).stderr
    done = cli("recover", "batch.py:graph", "t", "--skip", "0", "--skip", "3-3", "--json")
    assert json.loads(done.stdout)["values"]["read"] == [6, 3, 6, 3]
    assert 'read[3] {"doc": 3} was skipped after ZeroDivisionError' in done.stderr
    assert "(2 skipped)" in cli("history", "t").stdout
    assert "ZeroDivisionError, 2 of 6 (skipped)" in cli("why", "t").stdout


def test_run_and_wait_draw_a_bar(cli):
    (cli.folder / "batch.py").write_text(BATCH)
    (hold := cli.folder / "hold").touch()
    counts, waited = "3 of 6 done, 2 failed", []

    def wait():
        waited.append(cli.on_terminal("wait", "t", cue=counts, then=hold.unlink))

    run = "run", "batch.py:graph", "--thread", "t", "--max-concurrency", "1"
    for screen in cli.on_terminal(*run, cue=counts, then=wait), *waited:
        assert f"[##########--] {counts}" in screen
    assert waited


def test_the_rate_leaves_out_what_was_restored():
    bar = SendsBar()
    bar.text(SendCounts(2000), now=0)
    text = bar.text(SendCounts(2000, done=1097, failed=3), now=2, restored=1000)
    assert text.startswith("[######------] 1,097 of 2,000 done, 3 failed  50.0/s  18")
