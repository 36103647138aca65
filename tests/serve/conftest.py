import pytest

from eventgraph import Log
from eventgraph.serve import AgentServer
from tests.serve import graphs
from tests.serve.serving import TOKEN, sdk, serving


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    with Log(tmp_path_factory.mktemp("served") / "runs.db", durability="normal") as log:
        yield log


@pytest.fixture(scope="module")
def base(log):
    app = AgentServer(*graphs.ALL, log=log, token=TOKEN, origins=["https://ui.example"])
    with serving(app) as url:
        yield url


@pytest.fixture
def client(base):
    with sdk(base) as client:
        yield client


@pytest.fixture
def thread(client):
    return client.threads.create()["thread_id"]


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()
