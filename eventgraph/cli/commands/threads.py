"""The command that lists threads."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime
from itertools import islice
from typing import Any

import click
import msgspec

from eventgraph import Status, ThreadInfo
from eventgraph.cli import output, params
from eventgraph.cli.hints import say_why_copies_wait
from eventgraph.cli.opening import open_to_read
from eventgraph.cli.output import Coloured
from eventgraph.cli.views import (
    bill_data,
    copy_mark,
    deadline,
    finding_colour,
    say_how_to_get_prices,
    status_cell,
)
from eventgraph.core.status import SHORT_WORDS
from eventgraph.debug.costs import Bill, dollars
from eventgraph.debug.diagnosis.overview import (
    KINDS,
    ORDERS,
    LineFilter,
    ListedThread,
    Threshold,
    parse_time,
    parse_tokens,
    thread_lines,
)
from eventgraph.debug.text import ago, duration, record_data
from eventgraph.log.access import listing_of
from eventgraph.log.log import check_status
from eventgraph.log.store import Query
from eventgraph.log.views import to_microseconds

_TABLE_ROWS = 1000
"""A longer list is printed as several tables, so that the first appears at once."""


@click.command("threads")
@click.option(
    "--status",
    metavar="STATUS",
    shell_complete=params.complete_statuses,
    help=f"One of {', '.join(Status)}.",
)
@click.option("--graph", metavar="NAME", help="Only threads of the graph with this name.")
@click.option(
    "--newer-than",
    "since",
    type=params.parse_age,
    metavar="AGE",
    help="Updated within, say, 2h or 7d.",
)
@click.option(
    "--older-than",
    "before",
    type=params.parse_age,
    metavar="AGE",
    help="Not updated for that long.",
)
@click.option(
    "--has",
    type=click.Choice([*KINDS, "finding", "none"]),
    help="With a finding of this kind, with any, or with none.",
)
@click.option("--tool", metavar="NAME", help="That called this tool, or this step of a workflow.")
@click.option("--time", type=parse_time, metavar="BOUND", help="That ran for, say, '>2s'.")
@click.option("--tokens", type=parse_tokens, metavar="BOUND", help="That used, say, '>50k'.")
@click.option(
    "--sort",
    type=click.Choice(list(ORDERS)),
    default="age",
    help="The newest, gravest, slowest or largest first. Default: age.",
)
@params.meta
@params.limit
@params.db
@params.as_json
def threads_command(
    status: str | None,
    graph: str | None,
    since: datetime | None,
    before: datetime | None,
    has: str | None,
    tool: str | None,
    time: Threshold | None,
    tokens: Threshold | None,
    sort: str,
    metadata: dict[str, str],
    limit: int | None,
    db: str,
    as_json: bool,
) -> None:
    """List threads, the newest first, with their time, tokens, cost and first finding."""
    since_us, before_us = (to_microseconds(each) if each else None for each in (since, before))
    query = Query(graph=graph, metadata=metadata, since_us=since_us, before_us=before_us)
    wanted, order = LineFilter(has, tool, time, tokens), ORDERS[sort]
    with open_to_read(db) as log:
        standing = (
            None if status is None else check_status(SHORT_WORDS.get(word := status.lower(), word))
        )
        infos = listing_of(log).infos(query, standing, outline=not as_json)
        needs_all = order or any(wanted)
        with closing(thread_lines(log, infos if needs_all else islice(infos, limit))) as lines:
            found = filter(wanted.admits, lines)
            shown = islice(sorted(found, key=order) if order else found, limit)
            if as_json:
                for page in _pages(shown):
                    output.json_lines(map(_line_data, page))
            else:
                _print_tables(shown, db)


def _pages(lines: Iterator[ListedThread]) -> Iterator[list[ListedThread]]:
    while page := list(islice(lines, _TABLE_ROWS)):
        yield page


def _line_data(line: ListedThread) -> dict[str, Any]:
    first = msgspec.to_builtins(line.findings[0]) if line.findings else None
    finding = first and {key: first[key] for key in ("kind", "summary", "name", "step")}
    figures = {"seconds": line.seconds, "tokens": line.tokens, "finding": finding}
    return record_data(line.info) | bill_data(line.bill) | figures


def _print_tables(lines: Iterator[ListedThread], db: str) -> None:
    copies: list[ThreadInfo] = []
    has_bills = has_lines = False
    for page in _pages(lines):
        _print_table(page)
        copies = copies or [line.info for line in page if line.info.copied]
        has_bills, has_lines = has_bills or any(line.bill for line in page), True
    say_why_copies_wait(copies, db=db)
    if has_bills:
        say_how_to_get_prices()
    if not has_lines:
        output.remark("No threads.")


def _print_table(lines: Sequence[ListedThread]) -> None:
    """A column that only some threads can fill is left out if none of these does."""
    optional = {
        "tokens": [_tokens(line.bill) if line.bill else "" for line in lines],
        "cost": [dollars(line.bill.cost) if line.bill else "" for line in lines],
        "until": [deadline(line.info.deadline) for line in lines],
        "origin": [_origin(line.info) for line in lines],
    }
    shown = {name: cells for name, cells in optional.items() if any(cells)}
    header = "thread", "status", "graph", "step", "updated", "time", *shown, "finding"
    output.table(map(_row, lines, *shown.values()), header=header)


def _row(line: ListedThread, *optional: str) -> Sequence[str | Coloured]:
    info, status, finding = line.info, status_cell(line.info.status), Coloured("")
    if line.findings:
        first = line.findings[0]
        finding = Coloured(f"{first.kind}: {first.summary}", finding_colour(first.kind))
        if info.status is Status.COMPLETED:
            status = Coloured(status.text, "yellow")
    took = "" if line.seconds is None else duration(line.seconds)
    cells = info.thread, status, info.graph, str(info.step), ago(info.updated), took
    return *cells, *optional, finding


def _origin(info: ThreadInfo) -> str:
    origin = f"child of {info.delegated_by}" if info.delegated_by else info.forked_from or ""
    return ", ".join(filter(None, [copy_mark(info), origin]))


def _tokens(bill: Bill) -> str:
    return "?" if bill.usage.total_tokens is None else f"{bill.usage.total_tokens:,}"
