import pytest

from tests.engines import KINDS


@pytest.fixture
def db(tmp_path):
    return tmp_path / "runs.db"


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
