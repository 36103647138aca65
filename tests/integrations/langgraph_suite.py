"""Runs LangGraph's own tests with our saver in place of its memory saver: `make test-langgraph`.

Its source package is fetched into a temporary folder, and none of it enters the project. There
this file is the pytest plugin that swaps the saver, and verifies each test's log. A test that
fails is run again with the memory saver, and counts only if it passes with that.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import pytest

_NEEDED = [
    *("langgraph-checkpoint-postgres", "meteorjson", "pycryptodome", "pytest-mock"),
    *("pytest-repeat", "redis", "syrupy", "uvloop"),
]
_LEFT_OUT = ["*remote_graph*", "*tracing*", "*benchmark*", "*postgres*"]
"""They need servers."""
_FIXTURES = "sync_checkpointer", "async_checkpointer"


@contextmanager
def _our_saver():
    from eventgraph import Log, debug
    from eventgraph.integrations.langgraph import Saver

    with Log(":memory:") as log:
        yield Saver(log)
        assert debug.verify(log).problems == []


def pytest_collection_modifyitems(items):
    def takes_memory_saver(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return any(given.get(name) == "memory" for name in _FIXTURES)

    items[:] = filter(takes_memory_saver, items)
    if os.environ["SAVER"] == "ours":
        sys.modules["tests.conftest"]._checkpointer_memory = _our_saver


def pytest_terminal_summary(terminalreporter):
    reports = [*terminalreporter.getreports("failed"), *terminalreporter.getreports("error")]
    Path("failed").write_text("".join(sorted({f"{each.nodeid}\n" for each in reports})))


def _fetch(folder):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    wanted = f"langgraph=={version('langgraph')}"
    download = ["download", "--no-deps", "--no-binary", "langgraph", "--dest", folder, wanted]
    subprocess.run([*pip, *download], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "lib", *_NEEDED], check=True)
    (package,) = folder.glob("*.tar.gz")
    with tarfile.open(package) as archive:
        archive.extractall(folder, filter="data")
    source = folder / package.name.removesuffix(".tar.gz")
    shutil.rmtree(source / "langgraph")  # The installed one is tested.
    shutil.copy(__file__, folder / "lib")
    return source


def _failures(source, saver, arguments):
    paths = [source.parent / "lib", Path(__file__).parents[2]]
    settings = {"SAVER": saver, "NO_DOCKER": "true", "LANGSMITH_TRACING": "false"}
    command = [
        *(sys.executable, "-m", "pytest", "-q", "-o", "addopts=", "--tb=short"),
        *("--disable-warnings", "-p", "langgraph_suite", "-p", "no:langsmith_plugin"),
        *(f"--ignore-glob={pattern}" for pattern in _LEFT_OUT),
    ]
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    code = subprocess.run([*command, *arguments], cwd=source, env=environment).returncode
    failed = (source / "failed").read_text().splitlines() if code in (0, 1) else []
    if code != pytest.ExitCode.OK and not failed:
        sys.exit(f"pytest ended with {code}.")
    return failed


def main():
    with tempfile.TemporaryDirectory() as folder:
        source = _fetch(Path(folder))
        failed = _failures(source, "ours", sys.argv[1:] or ["tests"])
        excused = _failures(source, "memory", failed) if failed else []
    ours = [test for test in failed if test not in excused]
    print(f"{len(excused)} fail with the memory saver too, and {len(ours)} only with ours.")
    sys.exit("\n".join(ours) or 0)


if __name__ == "__main__":
    main()
