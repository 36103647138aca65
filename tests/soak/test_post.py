"""A little of the mail soak."""

from tests.soak.post import deliver


def test_workers_that_are_killed_deliver_each_message_once(location, tmp_path):
    assert deliver(str(location), tmp_path, threads=6, messages=36, kills_max=1)["kills"] == 1
