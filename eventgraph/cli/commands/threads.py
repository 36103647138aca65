"""`eventgraph threads`."""

from collections.abc import Sequence
from datetime import datetime

import click

from eventgraph import Status, ThreadInfo
from eventgraph.cli import completion, options, output
from eventgraph.cli.hints import say_why_copies_wait
from eventgraph.cli.logs import open_to_read
from eventgraph.cli.views import ago, copy_mark, deadline, status_cell
from eventgraph.debug.text import record_data

_HEADER = ("thread", "status", "graph", "step", "updated")


@click.command("threads")
@click.option(
    "--status",
    metavar="STATUS",
    shell_complete=completion.statuses,
    help=f"One of {', '.join(Status)}.",
)
@click.option("--graph", metavar="NAME", help="Only threads of the graph with this name.")
@click.option(
    "--newer-than", "since", type=options.age, metavar="AGE", help="Updated within, say, 2h or 7d."
)
@click.option(
    "--older-than", "before", type=options.age, metavar="AGE", help="Not updated for that long."
)
@options.limit
@options.db
@options.as_json
def command(
    status: str | None,
    graph: str | None,
    since: datetime | None,
    before: datetime | None,
    limit: int | None,
    db: str,
    as_json: bool,
) -> None:
    """List threads, most recently updated first."""
    with open_to_read(db) as log:
        found = log.threads(status=status, graph=graph, since=since, before=before, limit=limit)
    if as_json:
        output.json_lines(map(record_data, found))
    elif found:
        timed = any(info.deadline for info in found)
        header = *_HEADER, *(["until"] if timed else []), "origin"
        output.table((_row(info, timed=timed) for info in found), header=header)
        say_why_copies_wait(found, db=db)
    else:
        output.remark("No threads.")


def _row(info: ThreadInfo, *, timed: bool) -> Sequence[str | output.Cell]:
    status = status_cell(info.status)
    origin = f"child of {info.delegated_by}" if info.delegated_by else info.forked_from or ""
    origin = ", ".join(filter(None, [copy_mark(info), origin]))
    until = [deadline(info.deadline)] if timed else []
    return info.thread, status, info.graph, str(info.step), ago(info.updated), *until, origin
