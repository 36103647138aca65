"""What a program does not use, it does not load."""

import subprocess
import sys

import pytest

from eventgraph import Log

NEVER = {"httpx", "textual", "psycopg", "sqlite_utils", "asyncio"}
COMMAND = "from eventgraph.cli import main; main({!r}, standalone_mode=False)"


@pytest.mark.parametrize(
    ("code", "also_unloaded"),
    [
        (
            "from eventgraph import Engine, Graph",
            {"click", "importlib.metadata", "json", "logging"},
        ),
        (COMMAND.format(["--help"]), set()),
        (COMMAND.format(["threads"]), {"eventgraph.engine.run"}),
    ],
)
def test_slow_modules_stay_unloaded(code, also_unloaded, tmp_path):
    Log(tmp_path / "eventgraph.db").close()
    script = f"import sys; had = set(sys.modules); {code}; print(*sys.modules.keys() - had)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert set(loaded.split()) & (NEVER | also_unloaded) == set()
