import gc
import shutil

import pytest

from tests.tui import incidents, shop
from tests.tui.driving import NARROW, WIDE


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def collect_once():
    """Painting makes so many objects that the collector would walk the whole heap in each test."""
    gc.disable()
    yield
    gc.collect(0)
    gc.enable()


@pytest.fixture(params=[WIDE, NARROW], ids=["120x30", "80x24"])
def size(request):
    return request.param


@pytest.fixture(scope="session")
def built_shop(tmp_path_factory):
    path = tmp_path_factory.mktemp("shop") / "runs.db"
    shop.build(path)
    return path


@pytest.fixture
def shop_db(built_shop, db):
    shutil.copy(built_shop, db)
    return db


@pytest.fixture(scope="session")
def incidents_db(tmp_path_factory):
    """Tests only read it."""
    incidents.build(path := tmp_path_factory.mktemp("incidents") / "runs.db")
    return path
