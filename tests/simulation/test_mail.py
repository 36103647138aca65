"""A little of the simulation of mail, and proof that it can fail."""

import pytest

from eventgraph.log import mail
from tests.simulation.mail import RECEIVERS, MailScenario
from tests.simulation.scenario import Failure, simulate


class Brief(MailScenario):
    def explore(self):
        self.explore_briefly(crashes=6)


@pytest.mark.parametrize("seed", range(len(RECEIVERS)), ids=RECEIVERS)
@pytest.mark.sampled
def test_no_crash_loses_doubles_or_reorders_a_post(seed):
    figures = simulate(seed, Brief)
    assert figures["crashes"] > 0
    assert all(figures[f"posts: {kind}"] for kind in ("mail", "enqueue", "cancel"))


def test_a_forgotten_key_is_caught(monkeypatch):
    monkeypatch.setattr(mail, "stored_key", lambda _: "")
    with pytest.raises(Failure, match=r"doubled(.|\n)*--only mail .*--seed \d+"):
        [simulate(seed, Brief) for seed in range(20)]
