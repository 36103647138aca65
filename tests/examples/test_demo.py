import pytest

from eventgraph import Engine, Log
from eventgraph.examples.audit import graph
from eventgraph.examples.demo import check
from tests.cli.shell import Shell


@pytest.fixture
def cli(tmp_path):
    (tmp_path / "folder").mkdir()
    return Shell(tmp_path)


def test_the_demo_needs_nothing_and_leaves_nothing(cli):
    cli.env |= {"TMPDIR": str(cli.folder / "folder"), "EVENTGRAPH_DB": "mine.db"}
    assert "0 were read twice" in cli("demo").stdout
    assert list(cli.folder.rglob("*")) == [cli.folder / "folder"]


def test_the_kill_is_midway_and_the_log_agrees(cli):
    for number in range(40):
        (cli.folder / "folder" / str(number)).write_text(str(number % 39))
    scenes = cli.lines("demo", "folder", "--db", "demo.db", "--report", "report.txt")
    kill, recover, answer, fork, checked, broken, blamed, retried = scenes
    assert (broken["before"], broken["after"], retried["test"]) == ("passes", "fails", "passes")
    assert blamed["call"].startswith("shell")
    assert blamed["lines"] == ["-    return round(sum(prices), 2)", "+    return sum(prices)"]
    assert (kill["status"], answer["status"]) == ("crashed", "completed")
    assert 20 <= kill["finished"] < 40
    assert (recover["reads"], recover["duplicates"]) == (40 - kill["finished"], 1)
    assert (fork["reads"], checked["files"], checked["read_twice"]) == (0, 40, 0)
    assert (fork["held"], fork["status"]) == (1, "completed")
    assert (cli.folder / "report.txt").stat().st_size == answer["bytes"]
    with Log(cli.folder / "demo.db", readonly=True) as log:
        events = [entry.event for entry in log.events(kill["thread"])]
    calls = [event.type for event in events if event.type in ("claimed", "released")]
    assert calls[:2] == ["claimed", "claimed"]


def test_a_folder_needs_one_file(cli):
    assert "Has it any files?" in cli("demo", "folder", exits=2).stderr
    (cli.folder / "folder" / "only").touch()
    cli("demo", "folder")


def test_the_check_notices_a_second_read(tmp_path):
    (tmp_path / "a").touch()
    with Engine(graph, ":memory:") as engine:
        for _ in range(2):
            engine.run({"folder": str(tmp_path)}, thread="t")
            engine.resume("t", False)
        assert not check(engine.log, "t", {"a"}).ok
