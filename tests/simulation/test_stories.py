"""A little of each story, proof that they can fail, and the command that runs everything."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from eventgraph.agents import approvals
from eventgraph.workspace.recording import Workspace
from eventgraph.workspace.restoring import rewind_journal
from tests.simulation.scenario import Failure, simulate
from tests.simulation.stories import STORIES, Approvals, Files, Memories

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@pytest.mark.parametrize("story", STORIES, ids=lambda story: story.name)
def test_no_crash_changes_how_a_story_ends(story):
    class Brief(story):
        def explore(self):
            self.explore_briefly(crashes=2)

    assert simulate(1, Brief)["crashes"] >= 2


def test_each_sample_of_memories_crashes_logs_with_memory_and_an_abandoned_step():
    figures = simulate(1, Memories, sampled=True)
    assert min(figures["held", "memory"], figures["held", "abandoned"]) > figures["crashes"] / 2


def test_a_forgotten_approval_is_caught(monkeypatch):
    monkeypatch.setattr(approvals, "read_note", lambda *_: "")
    with pytest.raises(Failure, match=r"asked for again(.|\n)*--only approvals --seed 1"):
        simulate(1, Approvals, sampled=True)


@pytest.mark.long
def test_a_rewind_that_a_crash_leaves_halfway_is_caught(monkeypatch):
    finish = Workspace.finish_rewind

    def finish_only_at_once(workspace, history):
        is_at_once = sys._getframe(1).f_code is rewind_journal.__code__
        return finish(workspace, history) if is_at_once else []

    monkeypatch.setattr(Workspace, "finish_rewind", finish_only_at_once)
    with pytest.raises(Failure, match="differs in files"):
        simulate(1, Files)


@pytest.mark.long
def test_a_stopped_run_gives_its_figures_and_fails():
    command = [sys.executable, "-m", "tests.simulation", "--jobs", "1", "--crashes", "1000000"]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline().startswith("Simulation, from seed")
        run.send_signal(signal.SIGTERM)
        said = run.stdout.read()
    assert run.returncode == 1
    assert "In no log: " in said
    assert " crashes and 0 failures in " in said.splitlines()[-1]
