"""The pytest plugin: fixtures of `eventgraph.testing`, and exported runs as regression tests.

```python
@pytest.mark.recorded_runs("runs")
def test_recorded_runs(recorded_run):
    recorded_run.replay(graph)
```

It also fails a test in which an agent's tool failed an `assert`. Every test session loads it, so it
imports the engine only in the fixtures that need it.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from eventgraph import debug
from eventgraph.core.asserts import failed_asserts

if TYPE_CHECKING:
    from eventgraph.graph.builder import Graph
    from eventgraph.log.clock import Clock


@pytest.fixture
def eventgraph_clock() -> Iterator["Clock"]:
    """An `eventgraph.testing.Clock`, under which sleeps and the pauses of retries take no time."""
    from eventgraph.log.clock import Clock

    with Clock() as clock:
        yield clock


# The older kind of wrapper, as the plugin must load under any pytest that a user has.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    with failed_asserts() as failed:
        outcome = yield
    if failed and not item.get_closest_marker("tool_asserts_go_to_the_model"):
        if outcome.excinfo and failed[0].__context__ is None:
            failed[0].__context__ = outcome.excinfo[1]  # What the test then ran into.
        outcome.force_exception(failed[0])


pytest_runtest_setup = pytest_runtest_call  # A fixture may be what runs the agent.


@dataclass(frozen=True)
class RecordedRun:
    """One export file."""

    path: Path

    def replay(self, graph: "Graph", **options: Any) -> "debug.ReplayReport":
        """Takes the options of `eventgraph.debug.replay`, and fails the test on a divergence.

        It also fails if none of the recorded tasks could be run, since that tests nothing.
        """
        report = debug.replay(graph, self.path, **options)
        __tracebackhide__ = True
        if report.ok and report.skipped and not report.tasks:
            raise AssertionError(f"{self.path.name} has no task that can be run again. {report}")
        if report.ok:
            return report
        raise AssertionError(f"{self.path.name}: {report}") from report.error


@pytest.fixture
def recorded_run(request: pytest.FixtureRequest) -> RecordedRun:
    """Each export in the folder of the test's `recorded_runs` mark, in turn."""
    if not hasattr(request, "param"):
        pytest.fail('Name the folder: @pytest.mark.recorded_runs("runs").', pytrace=False)
    return RecordedRun(request.param)


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line(
        "markers",
        "recorded_runs(folder, pattern='*.jsonl'): run the test once for each exported run there. "
        "The folder is relative to the test's file.",
    )
    config.addinivalue_line(
        "markers",
        "tool_asserts_go_to_the_model: an assert that fails in a tool does not fail this test.",
    )


def pytest_generate_tests(metafunc: "pytest.Metafunc") -> None:
    if mark := metafunc.definition.get_closest_marker("recorded_runs"):
        paths = _exports(metafunc.definition.path.parent, *mark.args, **mark.kwargs)
        metafunc.parametrize("recorded_run", paths, ids=[p.stem for p in paths], indirect=True)


def _exports(beside: Path, folder: str | Path, pattern: str = "*.jsonl") -> list[Path]:
    paths = sorted((beside / folder).glob(pattern))
    if not paths:  # pytest would skip the test, and a mistyped folder would pass unseen.
        pytest.fail(f"No file in {beside / folder} matches {pattern!r}.", pytrace=False)
    return paths
