"""The demo's second part: an agent breaks a test, the log names the call, and a fork passes.

The model is scripted, so that no key is needed. Its tools, the folder and the test are real.
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from eventgraph import Engine, Graph, Log, debug
from eventgraph.agents import create_react_graph, workspace_tools
from eventgraph.debug.file_diffs import file_lines
from eventgraph.examples.demo import DemoStep
from eventgraph.models import ScriptedProvider, ToolCall

_PROJECT = {
    "prices.py": "def total(prices):\n    return round(sum(prices), 2)\n",
    "test_prices.py": "from prices import total\n\nassert total([0.1, 0.2]) == 0.3\n",
}
_TEST = [sys.executable, "-B", "-E", "test_prices.py"]

_DOCUMENT = ToolCall(
    "edit_file", {"path": "prices.py", "old_text": ":\n", "new_text": ':\n    """Their sum."""\n'}
)
_SIMPLIFY = ToolCall(
    "shell", {"command": "sed 's/round(\\(.*\\), 2)/\\1/' prices.py > new && mv new prices.py"}
)
_README = ToolCall("write_file", {"path": "README.md", "content": "Adds up prices.\n"})


def play(db: str, thread: str) -> list[DemoStep]:
    """Work in temporary folders, on the new `thread`, and give each step of the demo."""
    with TemporaryDirectory(prefix="eventgraph-demo-") as scratch:
        return list(_steps(Path(scratch, "project"), db, thread))


def _steps(project: Path, db: str, thread: str) -> Iterator[DemoStep]:
    project.mkdir()
    for name, text in _PROJECT.items():
        (project / name).write_text(text)
    passed = _test_passes(project)
    with Engine(_agent(_DOCUMENT, _SIMPLIFY, _README), db) as engine:
        engine.run({"messages": "Tidy up prices.py."}, thread=thread, workspace=project)
        passes = _test_passes(project)
        calls = sum(effect.kind == "tool" for effect in engine.log.effects(thread))
        yield DemoStep(
            "break",
            "On thread {thread}, a scripted agent tidied a small project in {calls} tool calls. "
            "Before them, its test {before}. After them, it {after}.",
            {"thread": thread, "calls": calls, "before": _word(passed), "after": _word(passes)},
            ok=passed and not passes,
        )
        culprit = debug.blame_file(engine.log, thread, "prices.py")[-1]
    changed = [line for line in file_lines(culprit.diff) if line.startswith(("-", "+"))]
    yield DemoStep(
        "blame",
        "prices.py was last changed in step {step}, by {call}",
        {"step": culprit.step, "call": culprit.author, "lines": changed},
        ok=culprit.arguments == _SIMPLIFY.arguments,
    )
    yield _fork_before(culprit.step, db, thread, project)


def _fork_before(step: int, db: str, thread: str, project: Path) -> DemoStep:
    """The fork begins before the reply that made the call, and its model does better."""
    folder, log = project.with_name("fork"), Log(db)
    with log, Engine(_agent(_README), log) as engine:
        replies = (each.step for each in log.history(thread)[:step] if each.nodes == ["model"])
        fork = engine.fork(thread, at=max(replies) - 1, to=f"{thread}-fork")
        engine.resume(fork.thread, workspace=folder)
    passes, source_passes = _test_passes(folder), _test_passes(project)
    return DemoStep(
        "retry",
        "Thread {thread} went on from step {step}, before that call, in a folder built from the "
        "log. There the test {test}. The first folder is as the agent left it.",
        {"thread": fork.thread, "step": fork.step, "test": _word(passes)},
        ok=passes and not source_passes,
    )


def _agent(*calls: ToolCall) -> Graph:
    model = ScriptedProvider([*calls, "Done."])
    return create_react_graph(model, workspace_tools(shell_approval=False), name="coder")


def _test_passes(folder: Path) -> bool:
    return subprocess.run(_TEST, cwd=folder, capture_output=True, check=False).returncode == 0


def _word(passes: bool) -> str:
    return "passes" if passes else "fails"
