"""The experiments on one failure: judging each run, and the searches that are made of them.

A run passes, fails as the thread did, or does something else, which shows nothing. On that:

    flipping_write   bisects an input's history for the write after which the task fails
    narrowed         reverts parts of that write, down to the smallest that matters
    Shrinker         drops what the task does not need in order to fail
"""

import re
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from traceback import extract_tb
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from eventgraph.core.codec.wire import Wire, equivalent
from eventgraph.debug.causes.rerunning import Rerun, RerunSeries, TaskCase, rerun
from eventgraph.debug.causes.suspects import FailedTask, TaskInput
from eventgraph.debug.paths import ValuePath, opened, part_at, with_part
from eventgraph.debug.replaying.host import NodeCaller
from eventgraph.debug.replaying.replayer import node_caller
from eventgraph.debug.replaying.reports import described
from eventgraph.engine.outcomes import fault_of
from eventgraph.graph.program import Program

_RECENT_VERSIONS = 8
"""So many of an input's latest values are tried one by one. The strides then double."""


class Judgement(Enum):
    PASSES = auto()
    FAILS = auto()
    OTHER = auto()


class Stopped(Exception):
    """No more experiments can be made. Its message says why."""


class ExperimentRunner:
    """Runs cases, within a number of experiments and a time for each."""

    def __init__(
        self, program: Program, failed: FailedTask, context: Any, most: int, timeout_s: float
    ) -> None:
        self._program, self._failed, self._context = program, failed, context
        self._most, self._timeout_s = most, timeout_s
        self.gives_files = True
        """Whether a thread that has a workspace gets a temporary copy of that."""
        self.experiments, self.series = 0, RerunSeries(failed.task, failed.folder)
        self.failure: Exception | None = None
        """The error that counts as failing."""
        self.latest = Rerun()
        self.beyond: set[str] = set()
        """The obstacles that other inputs met in place of the failure."""

    def run(self, case: TaskCase) -> Rerun:
        """Python cannot stop a node that never ends, so each run has a thread to leave behind."""
        if self.experiments >= self._most:
            raise Stopped(f"It stopped at its limit of {self._most:,} experiments.")
        self.experiments += 1
        ended = Future[Rerun]()
        threading.Thread(target=self._run, args=(case, ended), daemon=True).start()
        try:
            self.latest = ended.result(self._timeout_s)
        except TimeoutError:
            self._most = self.experiments
            raise Stopped(f"It stopped when a run took over {self._timeout_s:g} s.") from None
        return self.latest

    def judge(self, case: TaskCase) -> Judgement:
        ended = self.run(case)
        if ended.obstacle:
            if ended.made_all_calls:
                self.beyond.add(ended.obstacle)
            return Judgement.OTHER
        if ended.error is None:
            return Judgement.PASSES
        is_same = self.failure and _signature(ended.error) == _signature(self.failure)
        return Judgement.FAILS if is_same else Judgement.OTHER

    def _caller(self) -> NodeCaller:
        if self.gives_files:
            return node_caller(self._failed.reader, self._context, None)
        return NodeCaller(self._context, None)

    def _run(self, case: TaskCase, ended: Future[Rerun]) -> None:
        try:
            with closing(self._caller()) as caller:
                result = rerun(self._program, case, caller, self.series)
        except BaseException as error:  # Such as `SystemExit`.
            result = Rerun(obstacle=f"it raises {error!r:.200}")
        ended.set_result(result)


def _signature(error: Exception) -> object:
    """Two errors are one failure if they come from one line, and differ at most in numbers."""
    place = [(frame.filename, frame.lineno) for frame in extract_tb(error.__traceback__)[-1:]]
    return place, re.sub(r"(?<![\w'\"])-?\d+(\.\d+)?", "0", described(fault_of(error)))


Judge = Callable[[Wire], Judgement]
"""Runs the case with this as the value of one input."""


def flipping_write(suspect: TaskInput, judge: Judge) -> tuple[int, int] | None:
    """The version from which on the task fails, and the earlier one to compare it with.

    That is one with which it passes if any is found, and else the one just before.
    """
    versions, failing = suspect.versions, len(suspect.versions) - 1
    latest = versions[failing].cell.value

    @cache
    def verdict(index: int) -> Judgement:
        value = versions[index].cell.value
        if value is UNSET:
            return Judgement.OTHER
        return Judgement.FAILS if equivalent(value, latest) else judge(value)

    probes = _going_back(failing)
    for other in probes:
        if verdict(other) is not Judgement.FAILS:
            break
        failing = other
    else:
        return None
    while failing - other > 1:
        middle = (failing + other) // 2
        other, failing = (
            (other, middle) if verdict(middle) is Judgement.FAILS else (middle, failing)
        )
    passing = (index for index in _going_back(failing) if verdict(index) is Judgement.PASSES)
    return failing, next(passing, other)


def _going_back(start: int) -> Iterator[int]:
    distance = 1
    while distance < start:
        yield start - distance
        distance += 1 if distance < _RECENT_VERSIONS else distance
    if start:
        yield 0


@dataclass(frozen=True)
class Reversal:
    """The task fails with `value`, and passes once that has `part` at `path`, or `UNSET` there."""

    value: Wire
    path: ValuePath
    part: Wire


def narrowed(bad: Wire, earlier: Wire, judge: Judge, path: ValuePath = ()) -> Reversal | None:
    """The deepest place at or below `path` whose reversal alone makes the task pass.

    `bad` is the input's whole value, and `earlier` is what was at `path` before.
    """
    is_possible = bool(path) or earlier is not UNSET
    verdict = judge(with_part(bad, path, earlier)) if is_possible else Judgement.OTHER
    if verdict is Judgement.FAILS:
        return None
    parts, close = opened(part_at(bad, path))
    changed = _changed_parts(parts, opened(earlier)[0])

    def reverted(keys: list[Any]) -> Wire:
        return with_part(bad, path, close(_replaced(parts, {key: changed[key] for key in keys})))

    def among(keys: list[Any]) -> Reversal | None:
        if len(keys) == 1:
            return narrowed(bad, changed[keys[0]], judge, (*path, keys[0]))
        if judge(reverted(keys)) is Judgement.FAILS:
            return None
        return among(keys[: len(keys) // 2]) or among(keys[len(keys) // 2 :])

    def first_of_several(keys: list[Any]) -> Reversal | None:
        """Several parts each make it fail. With the later ones reverted, the first does alone."""
        if judge(reverted(keys)) is not Judgement.PASSES:
            return None

        def fails_up_to(index: int) -> bool:
            return judge(reverted(keys[index + 1 :])) is not Judgement.PASSES

        first = bisect_left(range(len(keys) - 1), True, key=fails_up_to)
        if judge(value := reverted(keys[first + 1 :])) is not Judgement.FAILS:
            return None
        return narrowed(value, changed[keys[first]], judge, (*path, keys[first]))

    keys = list(changed)
    deeper = among(keys) if keys else None
    deeper = deeper or (first_of_several(keys) if len(keys) > 1 else None)
    return deeper or (Reversal(bad, path, earlier) if verdict is Judgement.PASSES else None)


def _changed_parts(new: Any, old: Any) -> dict[Any, Wire]:
    """What each part that differs was before, by its key in `new`."""
    if isinstance(new, dict):
        old = old if isinstance(old, dict) else {}
        pairs = {key: (old.get(key, UNSET), new.get(key, UNSET)) for key in new | old}
    elif isinstance(new, list):
        old = old if isinstance(old, list) else []
        if (extra := len(new) - len(old)) < 0:
            return {}
        kept = next((i for i, item in enumerate(old) if item != new[i]), len(old))
        is_insertion = old[kept:] == new[kept + extra :]
        old = (
            [*old[:kept], *[UNSET] * extra, *old[kept:]] if is_insertion else old + [UNSET] * extra
        )
        pairs = dict(enumerate(zip(old, new, strict=True)))
    else:
        return {}
    return {key: a for key, (a, b) in pairs.items() if UNSET in (a, b) or not equivalent(a, b)}


def _replaced(parts: Any, changes: dict[Any, Wire]) -> Any:
    if isinstance(parts, dict):
        return {key: part for key, part in (parts | changes).items() if part is not UNSET}
    return [part for i, item in enumerate(parts) if (part := changes.get(i, item)) is not UNSET]


class Shrinker:
    """Drops the parts of a case's state that its failure does not need.

    The fixed code will get further than the failure, and need more. So a part goes only if the
    task also still passes with the cause reversed. With no cause, only the items of lists go.
    """

    def __init__(
        self, runner: ExperimentRunner, case: TaskCase, cause: tuple[TaskInput, Reversal] | None
    ) -> None:
        self._runner, self._cause = runner, cause
        self.case = case
        """The smallest so far, also if the experiments are stopped."""
        is_in_state = cause is not None and cause[0].call is None
        self._kept: ValuePath = (cause[0].name, *cause[1].path) if cause and is_in_state else ()
        """The path to the cause within the state, which moves as items before it go."""

    def shrink(self, path: ValuePath = ()) -> None:
        parts = opened(part_at(self.case.values, path))[0] if path else self.case.values
        if isinstance(parts, list) or (parts and (self._cause or not path)):
            own = self._kept[len(path) :][:1] if self._kept[: len(path)] == path else ()
            self._drop(path, [key for key in _keys(parts) if key not in own])
        left = opened(part_at(self.case.values, path))[0] if path else self.case.values
        for key in _keys(left):
            self.shrink((*path, key))

    def _drop(self, path: ValuePath, keys: list[Any]) -> None:
        """The later half goes first, so that the indexes of the earlier stay as they are."""
        if keys and not self._try_without(path, keys) and len(keys) > 1:
            self._drop(path, keys[len(keys) // 2 :])
            self._drop(path, keys[: len(keys) // 2])

    def _try_without(self, path: ValuePath, keys: list[Any]) -> bool:
        parts, close = opened(part_at(self.case.values, path))
        rest = close(_replaced(parts, dict.fromkeys(keys, UNSET)))
        case, kept = replace(self.case, values=with_part(self.case.values, path, rest)), self._kept
        if isinstance(parts, list) and kept[: len(path)] == path and len(kept) > len(path):
            index = kept[len(path)]
            kept = (*path, index - sum(key < index for key in keys), *kept[len(path) + 1 :])
        if self._runner.judge(case) is not Judgement.FAILS or not self._passes_reversed(case, kept):
            return False
        self.case, self._kept = case, kept
        return True

    def _passes_reversed(self, case: TaskCase, kept: ValuePath) -> bool:
        if self._cause is None:
            return True
        suspect, reversal = self._cause
        if suspect.call is None:
            case = replace(case, values=with_part(case.values, kept, reversal.part))
        else:
            result = case.calls[suspect.call].result
            case = suspect.set_in(case, with_part(result, reversal.path, reversal.part))
        return self._runner.judge(case) is Judgement.PASSES


def _keys(parts: Any) -> list[Any]:
    return list(range(len(parts)) if isinstance(parts, list) else parts or ())
