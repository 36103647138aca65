"""A graph that prints as it runs, as an agent does that streams its tokens."""

import pytest

TALK = """
import os, sys, time
import eventgraph

@eventgraph.workflow
def talk(stream: str = "stdout", wait: bool = False):
    print("Hello", file=getattr(sys, stream))
    while wait and not os.path.exists("go"):
        time.sleep(0.01)
    for token in ["One ", "[bold]", "two ", "[/INST]", " :smile:"]:
        print(token, end="", flush=True, file=getattr(sys, stream))
        time.sleep(0.04 * wait)
"""
SAID = "One [bold]two [/INST] :smile:"


@pytest.fixture(autouse=True)
def talk(cli):
    (cli.folder / "talk.py").write_text(TALK)


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_tokens_reach_a_terminal_unchanged_and_the_live_line_makes_way(cli, stream):
    run = "run", "talk.py:talk", "--input", f'{{"stream": "{stream}", "wait": true}}'
    screen = cli.on_terminal(*run, cue="step 1  talk", then=(cli.folder / "go").touch)
    assert f"\x1b[2K{SAID}\r\n" in screen
    assert "completed" in screen


def test_the_report_starts_on_a_line_of_its_own(cli):
    ran = cli("run", "talk.py:talk", "--thread", "t")
    assert ran.stdout.startswith(f"Hello\n{SAID}\nt  completed")
    assert cli("replay", "talk.py:talk", "t").stdout.startswith(f"Hello\n{SAID}\nThread 't'")
