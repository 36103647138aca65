import pytest

from eventgraph import Log
from tests.agents.subagents.cast import Awaited


@pytest.fixture
def log(db):
    with Log(db, durability="normal") as log:
        yield log


@pytest.fixture(params=["sync", "async"])
def bind(request, log):
    def build(agent, provider):
        bound = agent.bind(provider, log)
        return bound if request.param == "sync" else Awaited(bound)

    return build
