import json
import os
import signal
from datetime import datetime
from pathlib import Path

import pytest

from eventgraph import Engine
from tests.cli import flows


@pytest.fixture(autouse=True)
def log(cli):
    path = cli.folder / "eventgraph.db"
    for graph, thread in [(flows.simple, "done"), (flows.asking, "waiting")]:
        with Engine(graph, path, durability="normal") as engine:
            engine.run(thread=thread)
    return path


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ("", ["waiting", "done"]),
        ("--status completed", ["done"]),
        ("--graph asking", ["waiting"]),
        ("--limit 1 --newer-than 1.5d", ["waiting"]),
        ("--older-than 1w", []),
    ],
)
def test_threads_are_filtered(cli, filters, expected):
    assert [info["thread"] for info in cli.lines("threads", *filters.split())] == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("threads --status complete", "Did you mean 'completed'?"),
        ("threads --newer-than 3", "such as 30s"),
        ("threads --older-than 99999999999w", "too long ago"),
        ("show wating", "Did you mean 'waiting'?"),
        ("show done --at 9", "9"),
        ("show done --at soon", "soon"),
        ("fork done --to waiting", "exists already"),
        ("thread", "Did you mean 'threads'?"),
    ],
)
@pytest.mark.sampled
def test_a_mistake_is_explained(cli, command, message):
    assert message in cli(*command.split(), exits=2).stderr


def test_a_step_and_its_checkpoint_id_are_the_same_place(cli):
    first, second = cli.lines("history", "waiting")
    assert second["nodes"] == ["count"]
    assert datetime.fromisoformat(first["time"]).tzinfo
    by_step = cli.json("show", "waiting", "--at", "0")
    assert by_step["values"]["n"] == 0
    assert by_step == cli.json("show", "waiting", "--at", first["checkpoint_id"])


def test_a_fork_goes_on_by_itself(cli):
    assert cli.json("fork", "waiting", "--at", "0", "--to", "again")["values"]["n"] == 0
    cli("resume", "flows.py:asking", "again", exits=3)
    inbox = [(line["thread"], line["value"]) for line in cli.lines("inbox")]
    assert inbox == [("waiting", {"ok?": 1}), ("again", {"ok?": 1})]


def test_reading_is_readable_and_changes_nothing(cli, log):
    before = log.read_bytes(), sorted(cli.folder.iterdir())
    assert cli("threads").stdout.splitlines()[2].startswith("done     completed    simple  1")
    assert '{"ok?": 1}' in cli("inbox").stdout
    assert '{"ok?": 1}' in cli("show", "waiting").stdout
    assert "count" in cli("history", "done").stdout
    assert 'channel="n" value=1' in cli("events", "done").stdout
    assert (log.read_bytes(), sorted(cli.folder.iterdir())) == before


def test_following_prints_each_new_event_once(cli):
    known = len(cli.lines("events", "waiting"))
    with cli.start("events", "waiting", "--json", "--follow", "--after", str(known - 1)) as child:
        seen = [json.loads(child.stdout.readline())]
        cli("resume", "flows.py:asking", "waiting", "--answer", "1")
        expected = cli.lines("events", "waiting")[known - 1 :]
        seen += [json.loads(child.stdout.readline()) for _ in expected[1:]]
        child.send_signal(signal.SIGINT)
        assert (*child.communicate(), child.returncode) == ("", "", 0)
    assert seen == expected


@pytest.mark.parametrize(
    ("command", "status"),
    [("events done", 0), ("events done --json", 0), ("run flows.py:giving_up --json", 1)],
)
def test_a_closed_pipe_is_quiet(cli, command, status):
    reader, writer = os.pipe()
    os.close(reader)
    with cli.start(*command.split(), stdout=writer) as child:
        os.close(writer)
        assert "Pipe" not in child.communicate()[1]
    assert child.returncode == status


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs a device that is always full")
@pytest.mark.parametrize("command", ["export t", "export t --json", "show t", "threads --json"])
@pytest.mark.sampled
def test_output_with_no_room_is_an_error(cli, command):
    cli("run", "flows.py:simple", "--thread", "t", "--input", '{"n": 1}')
    complaint = cli.paste(f"eventgraph {command} >/dev/full", exits=1).stderr
    assert complaint.startswith("Error: The output cannot be written: No space left")
    assert len(complaint.splitlines()) == 1
