"""Commands that say what went wrong: in one thread, and in all."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import click
import msgspec

from eventgraph import EventgraphError, Log, debug
from eventgraph.cli import output, params
from eventgraph.cli.hints import command_line
from eventgraph.cli.opening import import_graph, open_to_read
from eventgraph.cli.output import Coloured
from eventgraph.cli.views import brief, finding_colour
from eventgraph.debug.text import ago, clock, counted, preview
from eventgraph.log.access import read_thread

_TRACEBACK_LINES = 8
_INPUT_CHARS = 400
_SAID_IN_SUMMARIES = frozenset(
    {"type", "message", "fatal", "count", "seconds", "usual_seconds", "of"}
    | {"bytes", "input_tokens_before", "input_tokens_after"}
)


@click.command("why")
@click.argument("thread", metavar="THREAD|FILE", shell_complete=params.complete_threads_or_files)
@click.option(
    "--graph",
    metavar="GRAPH",
    shell_complete=params.complete_files,
    help="Prove the cause of a failure, by running its task again with earlier values.",
)
@click.option(
    "--test",
    metavar="FILE",
    shell_complete=params.complete_files,
    help="With --graph, write the least input that fails as a new pytest file.",
)
@params.context
@params.db
@params.as_json
def why_command(
    thread: str, graph: str | None, test: str | None, context: Any, db: str, as_json: bool
) -> None:
    """Say what went wrong in a thread, or in an exported one.

    It lists errors, loops, slow calls, leaps in tokens, replies that were cut off and long waits,
    the gravest first. It needs no graph, and calls no model. A call is slow beside others of its
    name, and a model's call beside what as many tokens usually take.

    With --graph, the task that failed runs in memory. Its calls get their recorded results, and a
    new call runs only if it is repeatable.
    """
    if graph is None and (test is not None or context is not None):
        raise click.UsageError("--test and --context need --graph.")
    if test is not None and os.path.lexists(test):
        raise click.UsageError(f"{test!r} exists already. Name a new file.")
    found = None
    with _open_thread(thread, db) as (log, name):
        findings = debug.why(log, name)
        if graph is not None:
            from eventgraph.debug.causes.findings import with_causes  # Slow to import.

            found = debug.find_cause(import_graph(graph), log, name, context=context)
            findings = with_causes(findings, found)
        is_export = log.path == ":memory:"
    print_findings(findings, db=db, as_json=as_json)
    if findings and is_export and not as_json:
        output.remark("The commands above need the export in a log: see `eventgraph import`.")
    if found and graph and test is not None:
        debug.write_test(found, graph, test)
        output.remark(f"Wrote {test}, which fails until the code is fixed.")


@contextmanager
def _open_thread(target: str, db: str) -> Iterator[tuple[Log, str]]:
    """The log and the name of a thread. One in the log comes before a file of that name."""
    from eventgraph.debug.exports import opened  # Slow to import.

    if os.path.isfile(target) and not _has_thread(db, target):  # noqa: PTH113
        with debug.open_export(target) as log:
            yield log, next(info.thread for info in log.threads() if not info.delegated_by)
    else:
        with opened(db) as log:
            yield log, target


def _has_thread(db: str, name: str) -> bool:
    with suppress(EventgraphError), open_to_read(db) as log:
        return bool(read_thread(log, name))
    return False


def print_findings(findings: Sequence["debug.Finding"], *, db: str, as_json: bool) -> None:
    if as_json:
        output.json_lines(_data(finding, db) for finding in findings)
        return
    if not findings:
        output.remark("No findings.")
    for number, finding in enumerate(findings):
        if number:
            output.line()
        output.line(_kind(finding.kind), f"step {finding.step}", finding.summary)
        for line in _evidence_lines(finding.evidence):
            output.line("", line)
        output.line("", f"next: {_with_db(finding.command, db)}")


def _evidence_lines(evidence: dict[str, Any]) -> Iterator[str]:
    for name, value in evidence.items():
        if name == "traceback":
            yield from _last_frames(brief(value).splitlines())
        elif name == "output":
            yield from (f"| {line}" for line in value.splitlines()[-_TRACEBACK_LINES:])
        elif name == "thread":
            yield f"in the subagent's thread {value}, at its step {evidence['step']}"
        elif name == "untested":
            yield from (f"not tested: {reason}" for reason in value)
        elif name == "input":
            yield f"least input that fails: {preview(value, _INPUT_CHARS)}"
        elif name not in _SAID_IN_SUMMARIES and name not in ("step", "position"):
            yield f"{name.replace('_', ' ')}: {value if isinstance(value, str) else preview(value)}"


def _last_frames(lines: list[str]) -> list[str]:
    last = lines[-_TRACEBACK_LINES:]
    starts = (index for index, line in enumerate(last) if line.startswith('  File "'))
    return last[next(starts, 0) :]


@click.command("triage")
@click.option("--graph", metavar="NAME", help="Only threads of the graph with this name.")
@params.limit
@params.db
@params.as_json
def triage_command(graph: str | None, limit: int | None, db: str, as_json: bool) -> None:
    """Group all threads by what went wrong in them, completed ones too.

    Each group says when it began, and what sets its threads apart from the sound ones, which
    have no finding. --db may also name an export.

    It keeps a cache in FILE-triage beside the log, which is safe to delete.
    """
    with output.progress_bar("Reading threads") as progress:
        groups = debug.triage(db, graph=graph, progress=progress)
    if graph is not None and not groups:
        _check_graph_name(db, graph)
    if as_json:
        output.json_lines(_data(group, db) for group in groups[:limit])
        return
    for group in groups[:limit]:
        _print_group(group, db)
    total = counted(sum(group.count for group in groups), "thread")
    output.remark(
        f"{total} with findings, in {counted(len(groups), 'group')}." if groups else "No findings."
    )


def _check_graph_name(db: str, graph: str) -> None:
    from eventgraph.debug.diagnosis.grouping import about_unknown_graph  # Slow to import.
    from eventgraph.debug.exports import opened

    with opened(db) as log:
        if remark := about_unknown_graph(log, graph):
            output.remark(remark)


def _print_group(group: "debug.FindingGroup", db: str) -> None:
    output.line(counted(group.count, "thread"), _kind(group.kind), group.summary)
    began = f"{clock(group.began)} ({ago(group.began)})"
    output.line(
        "", f"in {group.graph}, since {began}, beside {counted(group.sound, 'sound thread')}"
    )
    for each in group.apart:
        shares = f"{each.share:.0%} of these, {each.sound_share:.0%} of the sound"
        output.line("", f"apart: {each.trait} ({shares})")
    output.line("", f"examples: {', '.join(group.examples)}")
    output.line("", f"next: {_with_db(group.command, db)}")
    output.line()


def _kind(kind: str) -> Coloured:
    return Coloured(kind, finding_colour(kind))


def _data(record: "debug.Finding | debug.FindingGroup", db: str) -> dict[str, Any]:
    data: dict[str, Any] = msgspec.to_builtins(record)
    return data | {"command": _with_db(record.command, db)}


def _with_db(command: str, db: str) -> str:
    _, verb, rest = command.split(" ", 2)
    start = command_line(verb, db=db)
    if " -- " in f" {rest}":  # No option may follow that mark.
        return f"{start} {rest}"
    return command + start.removeprefix(f"eventgraph {verb}")
