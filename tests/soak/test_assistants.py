"""A little of the soaks of mail, schedules, limits and memory."""

from tests.soak.assistants import live
from tests.soak.post import deliver


def test_workers_that_are_killed_deliver_each_message_once(db, tmp_path):
    assert deliver(str(db), tmp_path, threads=4, messages=16, kills_max=1)["kills"] == 1


def test_no_kill_doubles_a_tick_a_message_or_a_write_or_exceeds_a_limit(location, tmp_path):
    live(location, tmp_path, ticks=12, kills=1)
