import pytest

from eventgraph import Log
from tests.debug.diagnosis.faults import simulated_clock
from tests.debug.diagnosis.test_why import HELLO, asking_for, run
from tests.engines import chain
from tests.processes import die, run_until_killed

DB = "my runs.db"


@pytest.fixture
def runs(cli):
    with Log(cli.folder / DB, durability="normal") as log, simulated_clock() as clock:
        run(asking_for(13), log, HELLO, "-bad")
        run(asking_for(1, 2, 3), log, HELLO, "long")
        run(chain(work=lambda s: clock.move(2.5)), log, thread="plain")


@pytest.mark.usefixtures("runs")
def test_each_command_leads_to_the_next(cli):
    (group,) = cli.lines("triage", "--db", DB)
    shown = cli.paste(group["command"]).stdout
    assert r"error  step 2  get_order raised ValueError: \x1b[2Jno order" in shown
    assert "\x1b" not in shown + cli("triage", "--db", DB).stdout
    assert shown.splitlines()[2].startswith('    File "')
    assert 'last reply: "Done."' in shown
    assert "effect_started" in cli.paste(shown.rpartition("next: ")[2]).stdout
    assert cli.lines("why", "long", "--db", DB) == []
    cli("export", "--db", DB, "--output", "bad.jsonl", "--", "-bad")
    assert cli.json("why", "bad.jsonl")["name"] == "get_order"


@pytest.mark.usefixtures("runs")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--has error --status done", "-bad"),
        ("--has none --tool get_order --limit 1", "long"),
        ("--time >2s", "plain"),
        ("--tokens <0.05k --sort tokens", "-bad plain"),
        ("--sort finding --limit 2", "-bad plain"),
    ],
)
@pytest.mark.sampled
def test_threads_are_filtered_and_sorted_by_their_figures(cli, options, expected):
    listed = cli.lines("threads", "--db", DB, *options.split())
    assert [line["thread"] for line in listed] == expected.split()


@pytest.mark.usefixtures("runs")
def test_a_first_guess_is_put_right(cli):
    assert "add --db 'my runs.db'" in cli("triage", exits=2).stderr
    assert "add --db" not in cli("triage", "--db", "typo.db", exits=2).stderr
    assert "give it as --db" in cli("why", DB, exits=2).stderr
    said = cli("triage", "--db", DB, "--graph", "app.py:graph").stderr
    assert "No thread is of a graph named 'app.py:graph'" in said


def crash_a_day_later(db):
    with simulated_clock() as clock:
        run(chain(a=lambda s: None), db, thread="before")
        run(chain(a=lambda s: clock.move(3 * 86400), b=lambda s: die()), db, thread="crashed")


def test_a_crashed_thread_is_listed_by_its_last_step(tmp_path):
    run_until_killed(crash_a_day_later, db := str(tmp_path / "runs.db"))
    with Log(db) as log:
        with simulated_clock() as clock:
            clock.move(86400)
            run(chain(a=lambda s: None), log, thread="between")
        crashed, between, before = log.threads()
        assert (crashed.thread, (crashed.updated - crashed.created).days) == ("crashed", 3)
        assert log.threads(since=crashed.updated) == [crashed]
        assert (
            log.threads(after=crashed) == log.threads(before=crashed.updated) == [between, before]
        )
