"""The fixtures that tests of any package may use."""

import gc
import os
import signal
from collections import defaultdict
from contextlib import ExitStack
from itertools import count

import pytest

from eventgraph.testing import Clock
from tests import postgres
from tests.engines import KINDS
from tests.processes import calling
from tests.stores import frequent_snapshots


def pytest_configure():
    """A shell starts a background job with SIGINT ignored, which tests of Ctrl-C would inherit."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a `sampled` test's cases, `make test` takes each third, and `make test-long` the rest."""
    counts = defaultdict(count)
    for item in items:
        is_sampled = item.get_closest_marker("sampled") and not item.get_closest_marker("long")
        if is_sampled and next(counts[item.function]) % 3:
            item.add_marker("long")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks every library that any test imports.


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """Where forks get their folders, in place of the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder := tmp_path_factory.mktemp("state")))
        yield folder


@pytest.fixture
def db(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture(scope="session")
def postgres_server():
    """This test process's own PostgreSQL server. A test that stops it must start it again."""
    if missing := postgres.what_is_missing():
        (pytest.fail if os.environ.get("REQUIRE_POSTGRES") else pytest.skip)(missing)
    with postgres.Server() as server:
        yield server


@pytest.fixture
def url(postgres_server):
    """Of a database that holds no log yet."""
    return postgres_server.empty_database()


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, db):
    """Where a new log can be. The test runs once with each store."""
    return str(db) if request.param == "sqlite" else request.getfixturevalue("url")


@pytest.fixture(params=list(KINDS))
def open_engine(request, db):
    """Builds engines on `db`, and closes them. The test runs once with each driver."""
    engines = []

    def build(graph, log=db, **options):
        engines.append(KINDS[request.param](graph, log, **{"durability": "normal", **options}))
        return engines[-1]

    yield build
    for engine in engines:
        engine.close()


@pytest.fixture
def any_engine(open_engine, location):
    """Like `open_engine`. The test runs with each driver on each store."""
    return lambda graph, **options: open_engine(graph, location, **options)


@pytest.fixture
def snapshot_pace():
    """`snapshot_pace(least_bytes)` makes so little log worth a snapshot, until the test ends."""
    with ExitStack() as stack:
        yield lambda least_bytes: stack.enter_context(frequent_snapshots(least_bytes))


@pytest.fixture
def spawn():
    """`spawn(function, *args)` calls it in a child process, which is killed when the test ends."""
    with ExitStack() as stack:
        yield lambda function, *args: stack.enter_context(calling(function, *args))


@pytest.fixture
def clock():
    """It moves only when the test moves it."""
    with Clock(skip_waits=False) as clock:
        yield clock
