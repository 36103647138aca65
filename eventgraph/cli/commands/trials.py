"""Commands that put a log to further use: trying a new prompt on it, and serving it to an agent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from decimal import Decimal
from itertools import zip_longest
from typing import Any

import click

from eventgraph import debug
from eventgraph.cli import output, params
from eventgraph.cli.opening import import_function, import_graph, open_to_write
from eventgraph.cli.views import bill_data, say_how_to_get_prices
from eventgraph.debug.costs import Bill, dollars
from eventgraph.debug.text import counted, preview, value_data

_SIDE_CHARS = 60
_CALLS_SHOWN = 20


@click.command("eval")
@params.graph
@click.argument(
    "threads", metavar="THREAD...", nargs=-1, required=True, shell_complete=params.complete_threads
)
@click.option(
    "--score",
    metavar="FUNCTION",
    shell_complete=params.complete_files,
    help="file.py:name or module:name. It takes a run and the recorded run, and gives a number.",
)
@click.option(
    "--repeats", type=click.IntRange(1), default=1, metavar="N", help="Try each thread N times."
)
@click.option("--keep", is_flag=True, help="Add each trial to the log, as a thread.")
@params.context
@params.db
@params.as_json
def eval_command(
    graph: str, threads: tuple[str, ...], score: str | None, db: str, as_json: bool, **options: Any
) -> None:
    """Try today's prompt or model on recorded threads, and compare it with what they did.

    Models are live. Tools and other effects get their recorded results, and questions their
    recorded answers. A call that has no result is reported, and never run. --db may also name an
    export.
    """
    from eventgraph.debug.exports import opened  # Slow to import.

    loaded, scorer = import_graph(graph), import_function(score) if score else None
    opener = open_to_write if options["keep"] else opened
    with opener(db) as log, output.progress_bar("Trials") as progress:
        found = debug.evaluate(loaded, log, threads, score=scorer, progress=progress, **options)
    if as_json:
        output.json_lines(map(_trial_data, found.trials))
        output.json_line({"metrics": list(map(asdict, found.metrics))})
        return
    for trial in found.trials:
        _print_trial(trial, options["repeats"])
    header = "", "old", "new", "95% interval", "change", "95% interval", "samples"
    output.table(map(_metric_row, found.metrics), header=header)
    if held := sum(trial.new.status == "held" for trial in found.trials):
        output.remark(
            f"Of these figures, only `completed` counts the {counted(held, 'held trial')}."
        )
    if any(trial.new.usage.total_tokens for trial in found.trials):
        say_how_to_get_prices()


def _trial_data(trial: debug.Trial) -> dict[str, Any]:
    sides = {"old": _run_data(trial.old), "new": _run_data(trial.new)}
    return vars(trial) | sides | {"missing": _calls_data(trial.missing)}


def _run_data(run: debug.RunSummary) -> dict[str, Any]:
    data = {name: getattr(run, name) for name in ("status", "error", "score", "model_calls")}
    data |= {"answer": value_data(run.answer), "answers": value_data(run.answers)}
    return data | {"calls": _calls_data(run.calls), **bill_data(Bill(run.usage, run.cost))}


def _calls_data(calls: Sequence[tuple[str, Any]]) -> list[dict[str, Any]]:
    return [{"key": key, "arguments": value_data(arguments)} for key, arguments in calls]


def _print_trial(trial: debug.Trial, repeats: int) -> None:
    output.line(trial.thread + (f" ({trial.repeat + 1} of {repeats})" if repeats > 1 else ""))
    output.table(_side_by_side(trial.old, trial.new), header=("", "old", "new"))
    for key, arguments in trial.missing:
        text = f"Not run, since it has no recorded result: {key} {preview(arguments, 200)}"
        output.line(output.Coloured(text, "yellow"))
    for note in filter(None, [trial.new.error, *trial.notes]):
        output.line(note)
    if trial.kept:
        output.line(f"Kept as {trial.kept}")
    output.line()


def _side_by_side(old: debug.RunSummary, new: debug.RunSummary) -> Iterator[tuple[str, ...]]:
    import textwrap  # `--help` has no need of it.

    def answer_lines(answer: Any) -> list[str]:
        return (
            [] if answer is None else textwrap.wrap(preview(answer, 8 * _SIDE_CHARS), _SIDE_CHARS)
        )

    def call_lines(run: debug.RunSummary) -> list[str]:
        lines = [f"{key} {preview(args, _SIDE_CHARS)}" for key, args in run.calls[:_CALLS_SHOWN]]
        return lines + [f"… {len(run.calls) - len(lines):,} more"] * (len(run.calls) > len(lines))

    yield "status", old.status, new.status
    for turn, answers in enumerate(zip_longest(old.answers, new.answers), 1):
        title = f"answer {turn}" if len(old.answers) > 1 else "answer"
        yield from _rows(title, *map(answer_lines, answers))
    yield from _rows("calls", call_lines(old), call_lines(new))
    yield "tokens", *(_figure("tokens", run.usage.total_tokens) for run in (old, new))
    for name in ("cost", "score"):
        if (sides := (getattr(old, name), getattr(new, name))) != (None, None):
            yield name, *(_figure(name, side) for side in sides)


def _rows(title: str, *sides: list[str]) -> Iterator[tuple[str, ...]]:
    for number, lines in enumerate(zip_longest(*sides, fillvalue="")):
        yield "" if number else title, *lines


def _metric_row(metric: debug.Metric) -> Sequence[str]:
    def span(interval: tuple[float, float] | None) -> str:
        return " to ".join(_figure(metric.name, end) for end in interval or ())

    old, new, change = (
        _figure(metric.name, each) for each in (metric.old, metric.new, metric.new - metric.old)
    )
    intervals = span(metric.interval), span(metric.change_interval)
    return metric.name, old, new, intervals[0], change, intervals[1], str(metric.samples)


def _figure(name: str, value: float | Decimal | None) -> str:
    if value is None:
        return "?"
    if name == "cost":
        return "-" * (value < 0) + dollars(abs(Decimal(value)))
    return f"{value:,.0f}" if abs(float(value)) >= 100 else f"{value:.3g}"


@click.command("mcp")
@params.db
def mcp_command(db: str) -> None:
    """Serve the debugging tools to a coding agent, by MCP over standard input and output.

    It only reads the log, which --db names and which may be an export. It runs no graph.
    """
    debug.serve_mcp(db)
