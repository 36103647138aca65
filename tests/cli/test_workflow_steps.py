"""The commands show a workflow by its steps."""

import shutil

import pytest

from eventgraph import Engine
from tests.debug import newsroom

ARTICLE = "newsroom.py:article"


@pytest.fixture
def desk(cli):
    shutil.copy(newsroom.__file__, cli.folder)
    with Engine(newsroom.article, cli.folder / "eventgraph.db") as engine:
        newsroom.write_article(engine)
    return cli


def words(done):
    return " ".join(done.stdout.split())


def test_history_show_and_events(desk):
    history = words(desk("history", "t"))
    assert 'research > search(query="owls", page=2) ["owls-2"]' in history
    assert 'model("Shorter, please.") "Draft 3."' in history
    assert "failed: ValueError: the checker is down" in history
    lines = desk.lines("history", "t")
    assert [line["name"] for line in lines] == newsroom.STEPS
    assert (lines[4]["kwargs"], lines[4]["result"]) == ({"site": "a"}, "A")
    assert 'question("Publish unchecked?") true' in words(desk("show", "t"))
    shown = desk.json("show", "t", "--at", "3")
    assert [step["status"] for step in shown["steps"][1:]] == ["running", *["completed"] * 2]
    events = desk.lines("events", "t")
    assert {e["step"] for e in events if e["event"].get("key") == "fetch"} == {4, 5, 6}


def test_whatif_and_diff(desk):
    done = desk("whatif", ARTICLE, "t", "--key", "publish", "--result", '"none"', "--to", "f")
    assert '(supplied) "none"' in words(done)
    assert "They part at step 11, publish" in words(desk("diff", "t", "f"))
    assert desk.json("diff", "t", "f")["moves"][0][1]["call"]["result"] == "none"
    assert 'fetch(site="b") "B"' in words(desk("diff", "t", "--from", "4", "--to", "5"))


def test_a_terminal_shows_the_step_in_flight(cli):
    source = """
import os, time, eventgraph

@eventgraph.step
def simmer():
    while not os.path.exists("go"):
        time.sleep(0.01)

@eventgraph.workflow
def soup():
    simmer()
"""
    (cli.folder / "soup.py").write_text(source)
    go = (cli.folder / "go").touch
    assert "completed" in cli.on_terminal("run", "soup.py:soup", cue="step 1  simmer", then=go)
