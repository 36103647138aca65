"""The checks of `structure.py` find what they are for."""

import pytest

from tests.structure import problems

OWNER = "class Log:\n    def __init__(self):\n        self._rows = []\n\n_LIMIT = 1\n"
ALSO_ROWS = """
from eventgraph import Log

class Table:
    def __init__(self, log: Log):
        self.log, self._rows = log, []
"""
LATE = "def f():\n    from eventgraph.log.b import g\n"


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"eventgraph/log/b.py": "def f(log):\n    return log._rows\n"}, None),
        ({"eventgraph/cli/b.py": "def f(log):\n    return log._rows\n"}, "_rows is private"),
        ({"tui/b.py": "def f(log):\n    return getattr(log, '_rows')\n"}, "_rows is private"),
        ({"tests/test_b.py": "from eventgraph.log.a import _LIMIT\n"}, "_LIMIT is private"),
        ({"tests/test_b.py": "patch('eventgraph.log.a._LIMIT', 2)\n"}, "_LIMIT is private"),
        ({"tests/test_b.py": "import os\nos._rows()\n"}, None),
        ({"tui/b.py": "from typing import get_origin\nget_origin(list)._rows\n"}, None),
        ({"tui/b.py": ALSO_ROWS + "    def f(self, other: 'Table'):\n        other._rows\n"}, None),
        (
            {"tui/b.py": ALSO_ROWS + "    def f(self, log: Log):\n        log._rows\n"},
            "eventgraph.log",
        ),
        ({"tui/b.py": ALSO_ROWS + "    def f(self):\n        self.log._rows\n"}, "eventgraph.log"),
        ({"tui/b.py": ALSO_ROWS + "with Log() as log:\n    log._rows\n"}, "eventgraph.log"),
        ({"eventgraph/cli/b.py": "class _Log: ...\n"}, "class name Log"),
        (
            {
                "eventgraph/log/b.py": "if TYPE_CHECKING:\n    from eventgraph.log import c\n",
                "eventgraph/log/c.py": LATE,
            },
            "import cycle",
        ),
    ],
)
def test_each_kind_of_problem_is_found(files, problem, tmp_path):
    for name, text in {"eventgraph/log/a.py": OWNER, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [problem in found for found in problems(tmp_path)] == [True] * bool(problem)
