"""Commands that report on recorded threads: fitness for a graph, figures, drawing and audit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
import msgspec
from msgspec import structs

from eventgraph import CorruptLog, debug
from eventgraph.cli import output, params
from eventgraph.cli.opening import import_graph, open_to_read
from eventgraph.cli.output import ExitStatus
from eventgraph.cli.views import (
    bill_data,
    say_how_to_get_prices,
    status_cell,
)
from eventgraph.debug.costs import Bill, dollars
from eventgraph.debug.text import duration

if TYPE_CHECKING:
    from eventgraph.strict import Finding


@click.command("check")
@params.graph
@click.option("--name", help="The graph's name in the log, if it has been renamed.")
@params.renames
@params.db
@params.as_json
def check_command(
    graph: str, name: str | None, renames: dict[str, str], db: str, as_json: bool
) -> None:
    """List the threads that GRAPH could not continue, why, and what to do.

    No node runs. The exit status is 1 if there are any.
    """
    loaded = import_graph(graph)
    name = loaded.name if name is None else name
    with open_to_read(db) as log:
        found = debug.check(loaded, log, renames=renames, name=name)
        is_known = bool(log.threads(graph=name, limit=1))
    for each in found:
        if as_json:
            output.json_line(asdict(each))
        else:
            output.line(each.thread, status_cell(each.status), "; ".join(each.reasons))
    for remedy in () if as_json else dict.fromkeys(each.remedy for each in found):
        threads = [each.thread for each in found if each.remedy == remedy]
        more = f" and {len(threads) - 3} more" if len(threads) > 3 else ""
        output.remark(f"For {', '.join(threads[:3])}{more}: {remedy}")
    if found:
        click.get_current_context().exit(ExitStatus.FAILED)
    if is_known:
        output.remark(f"It can continue every thread of {name!r}.")
    else:
        output.remark(f"No thread follows a graph named {name!r}. After a rename, pass --name.")


_STATS_HEADER = ("graph", "node", "done", "retries", "failed", "time", "slowest", "in", "out")


@click.command("stats")
@params.threads
@params.db
@params.as_json
def stats_command(threads: tuple[str, ...], db: str, as_json: bool) -> None:
    """Show time, retries, tokens and cost by node, for some threads or for all."""
    with open_to_read(db) as log:
        nodes = debug.stats(log, threads or None)
    if as_json:
        for node in nodes:
            spent = bill_data(Bill(node.usage, node.cost))
            output.json_line({"node": node.path[-1], **structs.asdict(node), **spent})
    else:
        cost = ["cost"] if any(node.cost is not None for node in nodes) else []
        waited = ["waited"] if any(node.waited_seconds for node in nodes) else []
        rows = (
            [
                *_stats_row(node),
                *[duration(node.waited_seconds, precise=True)] * len(waited),
                *[dollars(node.cost)] * len(cost),
            ]
            for node in nodes
        )
        output.table(rows, header=(*_STATS_HEADER, *waited, *cost))
        if any(node.usage.total_tokens for node in nodes):
            say_how_to_get_prices()


def _stats_row(node: debug.NodeStats) -> Sequence[str]:
    counts = map(_number, (node.completed, node.retries + node.model_retries, node.failures))
    times = (duration(each, precise=True) for each in (node.seconds, node.max_seconds))
    tokens = map(_number, (node.usage.input_tokens, node.usage.output_tokens))
    return node.graph, " > ".join(node.path), *counts, *times, *tokens


def _number(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


@click.command("draw")
@click.argument("thread", required=False, shell_complete=params.complete_threads)
@click.option(
    "--graph",
    metavar="GRAPH",
    shell_complete=params.complete_files,
    help="Draw this graph as declared, not a thread's.",
)
@click.option(
    "--format",
    "language",
    type=click.Choice(["mermaid", "dot"]),
    default="mermaid",
    help="Default: mermaid.",
)
@params.at
@params.db
@params.as_json
def draw_command(
    thread: str | None,
    graph: str | None,
    language: str,
    at: int | str | None,
    db: str,
    as_json: bool,
) -> None:
    """Draw a thread's graph, with the path that it took."""
    if thread is not None and graph is None:
        with open_to_read(db) as log:
            drawing = debug.draw(log, thread, at=at)
    elif graph is not None and (thread, at) == (None, None):
        drawing = debug.draw_graph(import_graph(graph))
    else:
        raise click.UsageError("Give either THREAD, with or without --at, or --graph.")
    if as_json:
        output.json_line(msgspec.to_builtins(drawing))
    else:
        output.block((debug.to_dot if language == "dot" else debug.to_mermaid)(drawing).rstrip())


_FINDING_FIELDS = ("thread", "position", "step", "node", "verdict", "problem", "receipt")
_AUDIT_HEADER = ("call", "step", "node", "verdict", "epoch", "outcome", "model")
_VERDICT_COLOURS = {"verified": "green", "redacted": "yellow"}


@click.command("audit")
@params.thread
@click.option("--requests", is_flag=True, help="With --json, add each rebuilt request.")
@params.db
@params.as_json
@click.pass_context
def audit_command(ctx: click.Context, thread: str, requests: bool, db: str, as_json: bool) -> None:
    """Rebuild each model request from records and epochs, and check it against its receipt.

    Subagents' calls are included. Exits 1 unless every call is verified or redacted, and names
    what is wrong.
    """
    from eventgraph.strict import audit  # It brings asyncio, which `--help` has no need of.

    if requests and not as_json:
        raise click.UsageError("--requests needs --json.")
    lines, ok = [], True
    with open_to_read(db) as log:
        try:
            for finding in audit(log, thread):
                ok &= finding.ok
                lines.append(_finding_data(finding, requests))
        except CorruptLog as error:
            output.error(str(error))
            ok = False
    if as_json:
        output.json_lines(lines)
    elif lines:
        _print_audit(lines)
    elif ok:
        output.line("No model calls.")
    ctx.exit(ExitStatus.OK if ok else ExitStatus.FAILED)


def _finding_data(finding: Finding, with_request: bool) -> dict[str, Any]:
    fields = [*_FINDING_FIELDS, "request"] if with_request else _FINDING_FIELDS
    data: dict[str, Any] = msgspec.to_builtins({name: getattr(finding, name) for name in fields})
    return data


def _print_audit(lines: list[dict[str, Any]]) -> None:
    output.table(map(_audit_row, lines), header=_AUDIT_HEADER)
    for problem in dict.fromkeys(line["problem"] for line in lines if line["problem"]):
        output.line(problem)
    counts = Counter(line["verdict"] for line in lines)
    output.line(", ".join(f"{n:,} {verdict}" for verdict, n in counts.items()))


def _audit_row(line: dict[str, Any]) -> list[str | output.Coloured]:
    receipt, verdict = line["receipt"] or {}, line["verdict"]
    return [
        f"{line['thread']}@{line['position']}",
        str(line["step"]),
        line["node"],
        output.Coloured(verdict, _VERDICT_COLOURS.get(verdict, "red")),
        receipt.get("epoch", "")[:12],
        receipt.get("outcome", ""),
        receipt.get("model", ""),
    ]
