"""A little of the simulation of schedules and limits, and proof that it can fail."""

import pytest

from eventgraph.core.admission import LimitRule
from eventgraph.log.ledgers import Ledgers
from tests.simulation.clockwork import ClockworkScenario
from tests.simulation.scenario import simulate


@pytest.mark.parametrize("seed", [1, 4])
def test_no_crash_doubles_a_tick_or_exceeds_a_limit(seed):
    assert simulate(seed, ClockworkScenario)["crashes"] == 8


def test_it_notices_a_tick_that_is_noted_twice(monkeypatch):
    append, forgotten = Ledgers.append, []

    def forget_one(*arguments):
        return append(*arguments) if forgotten else forgotten.append(arguments)

    monkeypatch.setattr(Ledgers, "append", forget_one)
    with pytest.raises(AssertionError, match="doubled"):
        simulate(1, ClockworkScenario)


def test_it_notices_a_call_that_passes_the_limit(monkeypatch):
    monkeypatch.setattr(LimitRule, "covers", lambda *_: False)
    with pytest.raises(AssertionError, match=r"exceeded|does not count"):
        simulate(1, ClockworkScenario)
