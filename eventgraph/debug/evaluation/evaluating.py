"""`evaluate`: trials of several threads, each beside its recording, and the figures over all."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from math import isfinite, sqrt
from numbers import Real
from pathlib import Path
from statistics import NormalDist, fmean, stdev
from typing import Any

from eventgraph.core import events as ev
from eventgraph.core.channels import Channels
from eventgraph.core.codec.untyped import plain
from eventgraph.core.errors import EventgraphError, InvalidArgument
from eventgraph.core.limits import check_count
from eventgraph.core.showing import bounded
from eventgraph.debug.costs import bill_of
from eventgraph.debug.evaluation.trials import CallMade, Script, TrialRunner, effects_with_children
from eventgraph.debug.exports import Source, export_thread, import_thread, open_export, opened
from eventgraph.debug.files import Meter, OnProgress, select_threads
from eventgraph.debug.paths import part_at
from eventgraph.debug.replaying.replayer import graph_named
from eventgraph.engine.sync import Engine
from eventgraph.graph.builder import Graph
from eventgraph.graph.program import compile_graph
from eventgraph.log.access import read_thread
from eventgraph.log.log import Log
from eventgraph.log.reader import ThreadReader
from eventgraph.log.views import ThreadInfo, new_thread_id

_HELD = "held"

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
_FIRST_T = (12.706, 4.303, 3.182, 2.776)
"""Student's t by degrees of freedom. From the fifth on, a series is exact to two decimals."""


@bounded
@dataclass(frozen=True)
class RunSummary:
    """What a thread came to: the recorded one, or a trial of it."""

    status: str
    """The thread's, or "held" for a trial that ended at something which it may not do."""
    answers: list[Any]
    """For each turn: an agent's last reply, a workflow's result, or the channels that changed."""
    values: dict[str, Any] = field(repr=False)
    calls: list[CallMade]
    """All but model calls, with those of its subagents."""
    model_calls: int
    usage: ev.Usage
    cost: Decimal | None
    error: str | None = None
    score: float | None = None

    @property
    def answer(self) -> Any:
        return self.answers[-1] if self.answers else None


@bounded
@dataclass(frozen=True)
class Trial:
    thread: str
    repeat: int
    old: RunSummary
    new: RunSummary
    missing: list[CallMade]
    """The calls that had no recorded result, and so were not run."""
    notes: list[str]
    kept: str | None = None
    """The thread that it was stored as, if that was asked for."""


@bounded
@dataclass(frozen=True)
class Metric:
    """A figure's means over the trials that have it on both sides, with 95% intervals."""

    name: str
    old: float
    new: float
    interval: Interval | None
    change_interval: Interval | None
    samples: int
    """The threads, each as the mean of its repeats. For a single thread, its repeats."""


@bounded
@dataclass(frozen=True)
class Evaluation:
    trials: list[Trial]
    metrics: list[Metric]


Scorer = Callable[[RunSummary, RunSummary], float]


def evaluate(
    graph: Graph,
    log: Source,
    threads: str | Iterable[str],
    *,
    score: Scorer | None = None,
    repeats: int = 1,
    keep: bool = False,
    context: Any = None,
    progress: OnProgress | None = None,
) -> Evaluation:
    """Run `graph` on each thread's inputs and answers, `repeats` times, in memory.

    Models are live. Tools and other effects get their recorded results, and one that has none is
    reported and never run. `score(run, recorded)` gives a number, and is called for both sides.
    With `keep`, each trial is added to `log`, which must then be a `Log` that can be written.
    """
    check_count("repeats", repeats, least=1)
    if not (score is None or callable(score)):
        raise InvalidArgument(f"`score` is a function of two runs, not {score!r:.80}.")
    if keep and (not isinstance(log, Log) or log.readonly):
        raise InvalidArgument("To keep the trials, pass a Log that is open for writing.")
    compile_graph(graph)
    with opened(log) as source:
        chosen = [(info, _graph_for(graph, info)) for info in select_threads(source, threads)]
        meter, trials = Meter(len(chosen) * repeats, progress), []
        # The recordings are scored first, so that a fault in `score` shows before a call is paid.
        olds = [
            _scored(info.thread, old := _summary(source, info.thread), old, score)
            for info, _ in chosen
        ]
        for (info, its_graph), (old, unscored) in zip(chosen, olds, strict=True):
            with _copy_of(source, info.thread) as copy, Engine(its_graph, copy) as engine:
                script = Script(read_thread(copy, info.thread))
                for repeat in meter.over(range(repeats)):
                    name = f"{info.thread}-eval-{new_thread_id()[:8]}"
                    trial = _with_score(_trial(engine, script, name, context, old, repeat), score)
                    trial.notes.extend(f"The recording has no score: {why}" for why in unscored)
                    if keep:
                        with _exported(copy, name) as path:
                            trial = replace(trial, kept=import_thread(source, path).thread)
                    trials.append(trial)
                    copy.delete(name)
    return Evaluation(trials, list(_metrics(trials)))


def _graph_for(graph: Graph, info: ThreadInfo) -> Graph:
    """A subagent's thread is tried on that subagent."""
    return (graph_named(graph, info.graph) if info.delegated_by else None) or graph


@contextmanager
def _exported(log: Log, thread: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="eventgraph-") as folder:
        export_thread(log, thread, path := Path(folder, "thread.jsonl"))
        yield path


def _copy_of(log: Log, thread: str) -> Log:
    with _exported(log, thread) as path:
        copy = open_export(path)
    copy.memory = log.memory  # A trial is an experiment, which only reads it.
    return copy


def _trial(
    engine: Engine, script: Script, name: str, context: Any, old: RunSummary, repeat: int
) -> Trial:
    """A thread that this graph cannot run must not cost the other threads their paid trials."""
    rehearsal, refusal = TrialRunner(engine, script, name, context), None
    try:
        rehearsal.run()
    except EventgraphError as error:
        refusal = f"{type(error).__name__}: {error}"
    new = _summary(engine.log, name)
    if refusal:
        new = replace(new, status="failed", error=refusal)
    elif rehearsal.is_held:
        new = replace(new, status=_HELD)
    notes = list(dict.fromkeys(rehearsal.notes))
    return Trial(script.thread, repeat, old, new, rehearsal.missing, notes)


def _with_score(trial: Trial, score: Scorer | None) -> Trial:
    new, notes = _scored(trial.thread, trial.new, trial.old, score)
    return replace(trial, new=new, notes=[*trial.notes, *(f"It has no score: {n}" for n in notes)])


def _scored(
    thread: str, run: RunSummary, recorded: RunSummary, score: Scorer | None
) -> tuple[RunSummary, list[str]]:
    """The run with its score, or else with what that raised.

    A score may well trip over a run that has no answer, which must not lose the other trials.
    """
    if score is None or run.status == _HELD:
        return run, []
    try:
        given: object = score(run, recorded)
    except Exception as error:
        if run.status != "completed" or recorded.status != "completed":
            return run, [f"{error!r:.200}"]
        side = "the recording" if run is recorded else "a trial"
        raise InvalidArgument(
            f"`score(run, recorded)` raised {error!r:.200} on {side} of {thread!r}. It takes two "
            f"runs, which have: answer, {', '.join(each.name for each in fields(run))}."
        ) from error
    if not (isinstance(given, Real) and isfinite(given)):
        raise InvalidArgument(f"`score` must give a finite number or a bool, not {given!r:.80}.")
    return replace(run, score=float(given)), []


# What a thread came to


def _summary(log: Log, thread: str) -> RunSummary:
    reader, state = read_thread(log, thread), log.state(thread)
    calls, model_calls = [], 0
    for effect in effects_with_children(reader):
        model_calls += effect.kind == "model"
        if effect.kind not in ("model", "agent"):
            calls.append(CallMade.of(effect.key, effect.stored_arguments))
    usage, cost = bill_of(log, select_threads(log, thread)[0]) or (ev.Usage(), None)
    error = str(state.error) if state.error else None
    answers = list(_answers(reader))
    return RunSummary(
        state.status.value, answers, state.values, calls, model_calls, usage, cost, error
    )


def _answers(reader: ThreadReader) -> Iterator[Any]:
    start = end = None
    is_workflow = reader.is_workflow()
    for move in reader.walk(only=(ev.Routed,)):
        if move.event.scope != ev.TOP:
            continue
        if isinstance(move.event, ev.TurnStarted):
            if start and end:
                yield _answer(start, end, is_workflow)
            start = move.after
        end = move.after
    if start and end:
        yield _answer(start, end, is_workflow)


def _answer(start: Channels, end: Channels, is_workflow: bool) -> Any:
    written = {name: cell.value for name, cell in end.cells.items() if cell.version > start.counter}
    if is_workflow:
        return plain(written.get("result"))
    last = part_at(written.get("messages"), (-1,))
    if part_at(last, ("role",)) in ("assistant", "tool"):
        message = plain(last)
        is_reply = message["role"] == "assistant" and not message.get("tool_calls")
        return message.get("content", "") if is_reply else None
    return {name: plain(value) for name, value in written.items()} or None


# Figures over all trials


_Figure = Callable[[RunSummary, RunSummary], float | Decimal | None]

_FIGURES: dict[str, _Figure] = {
    "score": lambda run, _: run.score,
    "same answer": lambda run, recorded: run.answers == recorded.answers,
    "calls": lambda run, _: len(run.calls),
    "model calls": lambda run, _: run.model_calls,
    "tokens": lambda run, _: run.usage.total_tokens,
    "cost": lambda run, _: run.cost,
}
_MAY_BE_RATES = frozenset({"completed", "score", "same answer"})


def _metrics(trials: Sequence[Trial]) -> Iterator[Metric]:
    """A trial that was held stopped early, so it would look cheap. It counts only as incomplete."""
    whole = [trial for trial in trials if trial.new.status != _HELD]
    found = [_metric("completed", lambda run, _: run.status == "completed", trials)]
    found += (_metric(name, figure, whole) for name, figure in _FIGURES.items())
    return filter(None, found)


def _metric(name: str, figure: _Figure, trials: Sequence[Trial]) -> Metric | None:
    """The repeats of one thread are alike, so they do not count as samples beside other threads."""
    by_thread: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for trial in trials:
        old, new = figure(trial.old, trial.old), figure(trial.new, trial.old)
        if old is not None and new is not None:
            by_thread[trial.thread].append((float(old), float(new)))
    if not (pairs := [pair for each in by_thread.values() for pair in each]):
        return None
    is_rate = name in _MAY_BE_RATES and all(side in (0, 1) for pair in pairs for side in pair)
    if len(by_thread) > 1:
        pairs = [(each[0][0], fmean(new for _, new in each)) for each in by_thread.values()]
    olds, news = zip(*pairs, strict=True)
    interval = rate_interval(news) if is_rate else mean_interval(news)
    change = mean_interval([new - old for old, new in pairs])
    if is_rate and (change is None or change[0] == change[1]):  # Agreeing shows no certainty.
        change = rate_interval(news)[0] - fmean(olds), rate_interval(news)[1] - fmean(olds)
    if is_rate and change:  # Student's interval knows nothing of a share's bounds.
        change = max(change[0], -1.0), min(change[1], 1.0)
    return Metric(name, fmean(olds), fmean(news), interval, change, len(pairs))


# 95% confidence intervals for small samples


def mean_interval(samples: Sequence[float]) -> Interval | None:
    """Student's interval. One sample gives none."""
    if len(samples) < 2:
        return None
    mean, margin = fmean(samples), _t(len(samples) - 1) * stdev(samples) / sqrt(len(samples))
    return mean - margin, mean + margin


def rate_interval(samples: Sequence[float]) -> Interval:
    """Wilson's interval for a share, which stays wide where a few samples all agree."""
    count, share = len(samples), fmean(samples)
    pull = _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    margin = _Z * sqrt(share * (1 - share) / count + pull / (4 * count)) / (1 + pull)
    return max(centre - margin, 0.0), min(centre + margin, 1.0)


def _t(degrees: int) -> float:
    if degrees <= len(_FIRST_T):
        return _FIRST_T[degrees - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / float(degrees**power) for power, term in enumerate(terms, 1))
