"""`find_cause`: reproduce a failure, find the write behind it, prove that, and shrink the input.

A write is a cause only if, with all else as recorded, the task fails with it and passes without it,
several times in turn. Whatever keeps that from being shown is reported as untested.

It reports up to 3 causes. The stages:

- Reproduce: the task must fail 3 times with its recorded error. It may be a Send, a subgraph's or
  subagent's task, a condition or a workflow.
- Search: one input at a time gets its earlier values. A Send's input also gets those of Sends that
  passed, and each of the task's last 10 effect results gets its key's earlier ones.
- Narrow: parts of the write are reverted, down to the deepest path that matters.
- Prove: the task must pass without that part and fail with it, 5 times in turn. Another error is no
  pass.
- Shrink: channels, keys and items go while the task still fails, and still passes with the cause
  reverted. Without a cause, only channels and items of lists go.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from eventgraph.core.codec.untyped import plain
from eventgraph.core.codec.wire import Wire
from eventgraph.core.errors import EventgraphError
from eventgraph.core.events import task_name
from eventgraph.core.limits import check_count
from eventgraph.core.showing import bounded
from eventgraph.debug.causes.experiments import (
    ExperimentRunner,
    Judgement,
    Reversal,
    Shrinker,
    Stopped,
    flipping_write,
    narrowed,
)
from eventgraph.debug.causes.rerunning import TaskCase, program_of
from eventgraph.debug.causes.suspects import (
    FailedTask,
    Origin,
    TaskInput,
    case_of,
    failed_task,
    suspects_of,
)
from eventgraph.debug.comparison import path_text
from eventgraph.debug.exports import Source, opened
from eventgraph.debug.paths import ValuePath, part_at, with_part
from eventgraph.debug.replaying.replayer import graph_named
from eventgraph.debug.replaying.reports import Differs, expect_failure
from eventgraph.debug.text import preview
from eventgraph.engine.outcomes import fault_of
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import compile_graph
from eventgraph.log.access import read_thread
from eventgraph.log.reader import ThreadReader
from eventgraph.log.views import to_seconds

_REPRODUCTIONS = 3
_PROOF_ROUNDS = 5
_CAUSES_MAX = 3
_FLAKY = "The failure comes and goes with the same input, so no experiment can prove its cause."


@bounded
@dataclass(frozen=True)
class Cause:
    """A write that turns the task's success into its failure."""

    thread: str
    step: int
    position: int
    node: str | None
    """The writer. None for a caller."""
    send: int | None
    channel: str
    """The channel that was written or, if `is_result`, the key of an effect."""
    path: ValuePath
    before: Any
    """What it passes with. This and `after` are plain data, or `msgspec.UNSET` for nothing."""
    after: Any
    is_result: bool = False
    is_alone: bool = True
    """False if later parts of the same write also make the task fail, and had to be reverted."""

    @property
    def where(self) -> str:
        """Such as "terms.tax.parts"."""
        return self.channel + path_text(self.path)

    def __str__(self) -> str:
        writer = task_name(self.node, self.send) if self.node else "The caller"
        if self.is_result:
            act = f"The result {self.where} was {preview(self.after)}"
        elif self.after is UNSET:
            act = f"{writer} removed {self.where}"
        else:
            act = f"{writer} wrote {self.where} = {preview(self.after)}"
        instead = "Without it" if self.before is UNSET else f"With {preview(self.before)}"
        rest = "" if self.is_alone else " once later parts of that write are reverted too"
        return f"{act} at step {self.step}. {instead}, the task passes{rest}."


@bounded
@dataclass
class Investigation:
    """What the experiments on one thread's failure showed."""

    thread: str
    """The thread of the task that failed, which may be a subagent's."""
    step: int | None = None
    node: str | None = None
    is_in_subgraph: bool = False
    reproduced: bool = False
    causes: list[Cause] = field(default_factory=list)
    """The likeliest first. Each is proved, since a failure may need several things at once."""
    input: dict[str, Any] | None = None
    """The least state that was found to fail, as plain data. Channels left out are as initially."""
    case: dict[str, Any] | None = field(default=None, repr=False)
    """That state with the task's recorded results, for `rerun_task`."""
    untested: list[str] = field(default_factory=list)
    experiments: int = 0
    model_calls: int = 0
    """How many live ones the experiments made."""


def find_cause(
    graph: Graph,
    log: Source,
    thread: str,
    *,
    context: Any = None,
    max_experiments: int = 1000,
    timeout: float = 60,
) -> Investigation:
    """Run the thread's failed task again with earlier values, to prove which write made it fail.

    The task runs in memory, and the log is not written. A call that it had made gets its recorded
    result, another runs only if it is repeatable, and code outside effects is offline. No file
    of yours is overwritten: a run that would do so is listed in `untested`. `timeout` is the
    seconds that one run may take. `context` reaches `ctx.context`.
    """
    check_count("max_experiments", max_experiments, least=1)
    timeout_s = to_seconds("timeout", timeout)
    compile_graph(graph)
    with opened(log) as source:
        report = Investigation(thread)
        if not (failed := _innermost_failure(graph, read_thread(source, thread), report)):
            report.untested.append("The thread has not failed, so there is no task to run again.")
            return report
        report.thread, report.step, report.node = failed.reader.name, failed.step, failed.key[0]
        report.is_in_subgraph = bool(failed.hosts)
        program = compile_graph(graph_named(graph, failed.thread.top.topology.name) or graph)
        try:
            case, suspects = case_of(failed, program), suspects_of(failed, program)
            node_program = program_of(graph, case)
        except (Differs, EventgraphError) as error:
            problem = error.summary if isinstance(error, Differs) else error
            report.untested.append(f"This graph cannot run the task that failed: {problem}")
            return report
        runner = ExperimentRunner(node_program, failed, context, max_experiments, timeout_s)
        try:
            _investigate(runner, failed, case, suspects, report)
        except Stopped as stop:
            report.untested.append(str(stop))
        finally:
            runner.series.is_over = True
        report.untested = list(dict.fromkeys(report.untested))
        report.experiments, report.model_calls = runner.experiments, runner.series.model_calls
        return report


def _innermost_failure(
    graph: Graph, reader: ThreadReader, report: Investigation
) -> FailedTask | None:
    """A subagent's failure counts if it failed the thread too, or if the thread went on."""
    own = failed_task(reader)
    delegated = {child.position for child in own.task.children.values()} if own else None
    for logged, child in reversed(list(reader.children())):
        if delegated is not None and logged.position not in delegated:
            continue
        if found := _innermost_failure(graph, child, report):
            name = found.thread.top.topology.name
            if graph_named(graph, name):
                return found
            report.untested.append(
                f"Child {child.name!r} failed. Ask about it with graph {name!r}."
            )
    return own


class _Lead(NamedTuple):
    """A write that one run each way points to."""

    suspect: TaskInput
    origin: Origin
    reversal: Reversal
    is_alone: bool
    is_first_value: bool

    @property
    def weight(self) -> tuple[bool, bool, int]:
        """Most tasks pass when they are given nothing, so a value that was changed says more."""
        changed = self.reversal.part is not UNSET and not self.is_first_value
        return changed, bool(self.reversal.path), self.origin.position


def _investigate(
    runner: ExperimentRunner,
    failed: FailedTask,
    case: TaskCase,
    suspects: list[TaskInput],
    report: Investigation,
) -> None:
    _reproduce(runner, failed, case)
    report.reproduced = True
    _keep_input(report, case)
    leads = [
        lead for each in suspects if (lead := _lead(runner, case, each, report.untested.append))
    ]
    leads = sorted(leads, key=lambda lead: lead.weight, reverse=True)[:_CAUSES_MAX]
    proved = [lead for lead in leads if _prove(runner, case, lead, report)]
    if not proved:
        report.untested.append("No earlier value of any one input was shown to make it pass.")
    best = next(iter(proved), None)
    start = best.suspect.set_in(case, best.reversal.value) if best else case
    shrinker = Shrinker(runner, start, (best.suspect, best.reversal) if best else None)
    try:
        shrinker.shrink()
    finally:
        _keep_input(report, replace(shrinker.case, beyond=sorted(runner.beyond)))
    if runner.series.folder is None:
        return
    runner.gives_files = False
    if runner.judge(shrinker.case) is not Judgement.FAILS:
        report.case = None
        report.untested.append("No test can be written: the task needs its workspace to fail.")


def _reproduce(runner: ExperimentRunner, failed: FailedTask, case: TaskCase) -> None:
    """Raises `Stopped` unless the task fails as recorded, every time."""
    first = runner.run(case)
    if first.obstacle:
        raise Stopped(f"The failure cannot be reproduced, since {first.obstacle}.")
    try:
        expect_failure(failed.fault, first.error)
    except Differs:
        now = f"fails with {preview(str(fault_of(first.error)), 200)}" if first.error else "passes"
        raise Stopped(f"The failure does not reproduce: with the same input, it {now}.") from None
    runner.failure = first.error
    if any(runner.judge(case) is not Judgement.FAILS for _ in range(_REPRODUCTIONS - 1)):
        raise Stopped(_FLAKY)


def _lead(
    runner: ExperimentRunner, case: TaskCase, suspect: TaskInput, note: Callable[[str], None]
) -> _Lead | None:
    def judge(value: Wire) -> Judgement:
        verdict = runner.judge(suspect.set_in(case, value))
        if runner.latest.obstacle:
            note(f"With another value of {suspect.name!r}, {runner.latest.obstacle}.")
        return verdict

    if not (found := flipping_write(suspect, judge)):
        return None
    failing, earlier = (suspect.versions[index] for index in found)
    if failing.origin is None:  # A like task had it and passed, so the last write stands for it.
        failing = suspect.versions[-1]
    reversal = narrowed(failing.cell.value, earlier.cell.value, judge)
    if not (reversal and failing.origin):
        return None
    is_alone = reversal.value is failing.cell.value
    is_first = found[1] == 0 and suspect.call is None
    return _Lead(suspect, failing.origin, reversal, is_alone, is_first)


def _prove(runner: ExperimentRunner, case: TaskCase, lead: _Lead, report: Investigation) -> bool:
    """Add the lead to the report's causes, if it holds in every round."""
    suspect, reversal = lead.suspect, lead.reversal
    good = with_part(reversal.value, reversal.path, reversal.part)
    for value, expected in [
        (good, Judgement.PASSES),
        (reversal.value, Judgement.FAILS),
    ] * _PROOF_ROUNDS:
        if runner.judge(suspect.set_in(case, value)) is expected:
            continue
        if runner.latest.obstacle:
            report.untested.append(f"{suspect.name!r} is suspect, but {runner.latest.obstacle}.")
            return False
        report.reproduced, report.causes, report.input, report.case = False, [], None, None
        raise Stopped(_FLAKY)
    sides = reversal.part, part_at(reversal.value, reversal.path)
    before, after = (side if side is UNSET else plain(side) for side in sides)
    place = report.thread, *lead.origin, suspect.name, reversal.path
    report.causes.append(Cause(*place, before, after, suspect.call is not None, lead.is_alone))
    return True


def _keep_input(report: Investigation, case: TaskCase) -> None:
    report.input = {name: plain(value) for name, value in case.values.items()}
    report.case = msgspec.to_builtins(case)
