"""`crash_test`: run a graph with a crash at each point, and compare with a run that had none.

The first run records what models say. Then come a run with no crash, the trials, and another run
with no crash. Whatever those two disagree on, such as a time or a new id, says nothing of crashes,
and is left out.

It watches the lists, dicts, sets, numbers, queues, mocks and SQLite connections that the user's
code reaches through closures, globals, attributes, `context` or a library's callbacks. It settles
an effect in doubt with what really happened, and skips sleeps and pauses.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import isclose
from typing import Any, Unpack

from eventgraph.core.errors import InvalidArgument
from eventgraph.core.limits import check_count
from eventgraph.core.showing import bounded
from eventgraph.engine.options import RunOptions
from eventgraph.engine.sync import Engine
from eventgraph.graph.builder import Graph
from eventgraph.testing.acts import ActWatcher
from eventgraph.testing.alone import Mailed
from eventgraph.testing.trials import Answers, CrashTrial, TrialPlan

_PROBLEMS_SHOWN = 10
_INTO_AN_EFFECT = "Do it in `ctx.effect`, a step or a tool."

ValuePath = tuple[object, ...]


@bounded
@dataclass(frozen=True)
class CrashReport:
    """What a crash test tried and found."""

    events: int
    """How many a run stores. Those of one commit are stored together, so they share a crash."""
    commits: int
    crashes: int
    """One before each commit, unless that would be more than `max_crashes`."""
    problems: list[str]
    unchecked: list[str]
    """What differs between two runs with no crash, and so was not compared."""

    def __str__(self) -> str:
        tried = f"{self.crashes} crashes in a run of {self.events} events in {self.commits} commits"
        lines = [f"{tried} showed {'these problems:' if self.problems else 'no problem.'}"]
        lines += [f"- {problem}" for problem in self.problems[:_PROBLEMS_SHOWN]]
        if (more := len(self.problems) - _PROBLEMS_SHOWN) > 0:
            lines.append(f"- And {more} more, in the report's `problems`.")
        if self.unchecked:
            names = ", ".join(self.unchecked[:_PROBLEMS_SHOWN])
            lines.append(f"Not compared, as it differs with no crash too: {names}.")
        return "\n".join(lines)


class CrashTestFailed(AssertionError):
    """A crash test found problems, which `report` lists."""

    def __init__(self, report: CrashReport) -> None:
        super().__init__(report)
        self.report = report


def crash_test(
    graph: Graph | Callable[[], Graph],
    input: Mapping[str, Any] | None = None,
    *,
    answers: Answers = (),
    messages: Mailed = (),
    watch: Callable[[], object] | None = None,
    setup: Callable[[Engine], object] | None = None,
    thread: str = "crash-test",
    max_crashes: int = 200,
    **options: Unpack[RunOptions],
) -> CrashReport:
    """Raise `CrashTestFailed` if a crash and a recovery repeat an act, or change the result.

    The graph runs once for each crash, with its effects, so give it fakes. If they keep state, pass
    a function that builds the graph with new ones. `answers` are for its questions: a list in
    order, or a function of the `Interrupt`. `watch` returns a number, a list or a dict of those,
    which must change by as much with a crash as without. `setup(engine)` precedes each run.
    `messages` are sent once the thread first waits.
    """
    __tracebackhide__ = True
    check_count("max_crashes", max_crashes, least=1)
    if not (callable(answers) or isinstance(answers, list | tuple)):
        raise InvalidArgument(f"`answers` is a list, or a function, not {answers!r:.80}.")
    if not (watch is None or callable(watch)):
        raise InvalidArgument("`watch` is a function, as in watch=lambda: bank.payments.")
    if not (isinstance(graph, Graph) or callable(graph)):
        raise InvalidArgument(f"Give a Graph, or a function that builds one, not {graph!r:.80}.")
    build = (lambda: graph) if isinstance(graph, Graph) else graph
    plan = TrialPlan(build, input, thread, answers, messages, watch, setup, options)
    with (watcher := ActWatcher()).watching():
        if error := (first := CrashTrial(plan).perform()).error:
            raise error
    plan.is_recorded = True
    before = _run_again(plan, first)
    count = min(before.commits, max_crashes)
    points = [(number + 1) * before.commits // count - 1 for number in range(count)]
    trials = [CrashTrial(plan, point).perform() for point in points]
    usual = _Baseline(before, _run_again(plan, first))
    crashes: dict[str, list[str]] = {}
    for trial in trials:
        for problem in usual.problems_of(trial) if trial.crash else ():
            crashes.setdefault(problem, []).append(trial.crash)
    problems = [
        f"The code{f' at {line[0]}:{line[1]}' if line else ''} {act} outside an effect, and does "
        f"so again after a crash. {_INTO_AN_EFFECT}"
        for line, act in watcher.acts.items()
    ]
    for problem, (where, *others) in crashes.items():
        more = f", and {len(others)} more" if others else ""
        problems.append(f"With a crash {where}{more}: {problem}")
    report = CrashReport(before.events, before.commits, count, problems, usual.unchecked)
    if problems:
        raise CrashTestFailed(report) from next((t.error for t in trials if t.error), None)
    return report


def _run_again(plan: TrialPlan, first: CrashTrial) -> CrashTrial:
    trial = CrashTrial(plan).perform()
    if trial.error or trial.ending["status"] != first.ending["status"]:
        raise InvalidArgument(
            "With no crash, the graph ends in another way than it did the first time. If its fakes "
            "keep state, give `crash_test` a function that builds the graph with new ones."
        ) from trial.error
    return trial


class _Baseline:
    """What two runs with no crash agree on."""

    def __init__(self, one: CrashTrial, other: CrashTrial) -> None:
        self._ending, self._effects = one.ending, one.effects
        self._varying = {path for path, _, _ in _differences(one.ending, other.ending)}
        counts = _by_node(one.effects), _by_node(other.effects)
        self._varying_nodes = {*(counts[0] - counts[1]), *(counts[1] - counts[0])}
        self._found = {name: by for name, by in _agreed(one.found, other.found).items() if by}
        self._watched = _agreed(one.watched, other.watched)
        self.unchecked = [
            *sorted(map(_spelled, self._varying)),
            *(f"the effects of {node!r}" for node in sorted(self._varying_nodes)),
            *({"watch()"} & one.watched.keys() - self._watched.keys()),
        ]

    def problems_of(self, trial: CrashTrial) -> Iterator[str]:
        if trial.error:
            yield f"the run does not recover. {type(trial.error).__name__}: {trial.error}"
            return
        yield from self._effect_problems(trial.effects)
        # A fake may well count each call of an effect that was allowed to run again.
        for name, usual, now in _changed(self._found, trial.found) if not trial.rerun else ():
            yield f"`{name}` changes by {now:g}, not by {usual:g}. {_INTO_AN_EFFECT}"
        if all(call.repeatable for call in trial.rerun):
            advice = _INTO_AN_EFFECT
            if trial.rerun:
                advice = f"The effect {trial.rerun[0].name!r} ran again, as it is `repeatable`."
            for name, usual, now in _changed(self._watched, trial.watched):
                yield f"`{name}` changes by {now:g}, not by {usual:g}. {advice}"
        for path, usual, now in _differences(self._ending, trial.ending):
            if not any(path[:length] in self._varying for length in range(len(path) + 1)):
                yield f"{_spelled(path)} ends as {now!r:.200}, not as {usual!r:.200}."

    def _effect_problems(self, effects: Counter[tuple[str, str]]) -> Iterator[str]:
        """They are counted by node, since a key that changes is one way to repeat an effect."""
        usual, now = _by_node(self._effects), _by_node(effects)
        for node in sorted({*usual, *now} - self._varying_nodes):
            if now[node] != usual[node]:
                odd = (
                    effects - self._effects if now[node] > usual[node] else self._effects - effects
                )
                key = next(key for its_node, key in odd if its_node == node)
                yield (
                    f"node {node!r} performs {now[node]} effects, not {usual[node]}, such as "
                    f"{key!r}. A node must make the same calls each time that it runs."
                )


def _by_node(effects: Counter[tuple[str, str]]) -> Counter[str]:
    return Counter(node for node, _ in effects.elements())


def _agreed(one: dict[str, float], other: dict[str, float]) -> dict[str, float]:
    return {name: by for name, by in one.items() if name in other and _is_same(by, other[name])}


def _changed(usual: dict[str, float], now: dict[str, float]) -> list[tuple[str, float, float]]:
    """Without what lies inside a list or dict whose own length is amiss."""
    odd = [name for name, by in usual.items() if not _is_same(by, now.get(name, 0))]
    outer = [name for name in odd if not any(name.startswith(f"{each}[") for each in odd)]
    return [(name, usual[name], now.get(name, 0)) for name in outer]


def _is_same(one: float, other: float) -> bool:
    return isclose(one, other, rel_tol=1e-12, abs_tol=1e-6)  # Sums of floats are not exact.


def _differences(one: Any, other: Any, *path: object) -> Iterator[tuple[ValuePath, Any, Any]]:
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        for key in one:
            yield from _differences(one[key], other[key], *path, key)
    elif isinstance(one, list | tuple) and type(one) is type(other) and len(one) == len(other):
        for index, pair in enumerate(zip(one, other, strict=True)):
            yield from _differences(*pair, *path, index)
    elif one != other:
        yield path, one, other


def _spelled(path: ValuePath) -> str:
    return f"{path[0]}{''.join(f'[{part!r}]' for part in path[1:])}"
