import shutil

import pytest

from tests.cli import flows
from tests.cli.shell import Shell


@pytest.fixture
def cli(tmp_path):
    """The command, in a folder that holds only flows.py."""
    shutil.copy(flows.__file__, tmp_path)
    return Shell(tmp_path)
