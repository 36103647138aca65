"""The commands for schedules and shared limits."""

from eventgraph import Log


def test_a_schedule_is_set_listed_paused_and_removed(cli):
    cli("schedule", "s", "flows.py:simple", "--every", "60", "--input", '{"y": 1}', exits=2)
    assert list(cli.folder.glob("*.db")) == []
    options = "--cron", "0 7 * * *", "--timezone", "Asia/Tokyo", "--input", '{"n": 4}'
    made = cli.json("schedule", "s", "flows.py:simple", *options)
    assert (made["input"], made["next_run"][11:16]) == ({"n": 4}, "22:00")
    assert "paused" in cli("schedule", "s", "--pause").stdout
    assert "0 7 * * * (Asia/Tokyo)" in cli("schedules").stdout
    cli("schedule", "s", "--remove")
    with Log(next(cli.folder.glob("*.db"))) as log:
        assert log.schedules() == []


def test_a_limit_is_set_used_and_removed(cli):
    cli("limit", "l", "--calls-per-minute", "9", "--node", "*")
    cli("run", "flows.py:simple")
    assert cli.json("limits")["calls"] == 1
    cli("limit", "l", "--remove")
    assert cli.lines("limits") == []
