import pytest

from tests.workspace.folders import write


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "project", {"a.txt": "one\n"})
