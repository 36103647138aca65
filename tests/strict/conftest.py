import pytest

from eventgraph import Log
from eventgraph.agents import create_react_graph
from eventgraph.strict import StrictRuntimeProfile
from tests.agents.scripts import add
from tests.models.servers import ModelServer, Says
from tests.strict.hosts import connect


@pytest.fixture
def server():
    with ModelServer(otherwise=Says("Done.")) as server:
        yield server


@pytest.fixture
def log(db):
    with Log(db, durability="normal") as log:
        yield log


@pytest.fixture
def new_profile(server, log):
    return lambda **options: StrictRuntimeProfile(
        connect(server.url), log, **{"max_input_tokens": 10_000, **options}
    )


@pytest.fixture
def profile(new_profile):
    return new_profile()


@pytest.fixture
def attached(open_engine, log):
    """Builds an engine that a profile is attached to; by default, of ReAct with `add`."""

    def build(profile, graph=None, **options):
        engine = open_engine(graph or create_react_graph(profile.provider, [add]), log)
        profile.attach(getattr(engine, "_engine", engine), **options)
        return engine

    return build
