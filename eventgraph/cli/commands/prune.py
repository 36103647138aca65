"""`eventgraph prune`."""

from datetime import datetime

import click

from eventgraph.cli import options, output
from eventgraph.cli.logs import open_to_read, open_to_write
from eventgraph.cli.upkeep import (
    confirm,
    count,
    dry_run,
    failing_unless_erased,
    report,
    say_what_a_server_keeps,
    yes,
)
from eventgraph.cli.views import ago, status_cell
from eventgraph.core.status import FINISHED
from eventgraph.debug import Pruning, prune


@click.command("prune")
@click.option(
    "--older-than",
    "before",
    type=options.age,
    metavar="AGE",
    required=True,
    help="Not updated for that long, such as 30d.",
)
@click.option(
    "--status",
    "statuses",
    metavar="STATUS",
    multiple=True,
    default=sorted(map(str, FINISHED)),
    help=f"Repeatable. Default: {', '.join(sorted(FINISHED))}.",
)
@dry_run
@yes
@options.db
@options.as_json
def command(
    before: datetime, statuses: tuple[str, ...], dry_run: bool, yes: bool, db: str, as_json: bool
) -> None:
    """Delete old threads, and shrink the file. Their forks stay whole."""
    with (open_to_read if dry_run else open_to_write)(db) as log, failing_unless_erased():
        if not (yes or dry_run):
            doomed = prune(log, before=before, statuses=statuses, dry_run=True).threads
            if doomed:
                confirm(f"Delete {count(len(doomed), 'thread')}? --dry-run lists them.")
        done = prune(log, before=before, statuses=statuses, dry_run=dry_run)
    if dry_run and not as_json:
        output.table((t.thread, status_cell(t.status), ago(t.updated)) for t in done.threads)
    data = {
        "threads": [info.thread for info in done.threads],
        "bytes_before": done.bytes_before,
        "bytes_after": done.bytes_after,
        "dry_run": dry_run,
    }
    report(data, _sentence(done, dry_run), as_json=as_json)
    if done.threads and not dry_run:
        say_what_a_server_keeps(db)


def _sentence(done: Pruning, dry_run: bool) -> str:
    threads = count(len(done.threads), "thread")
    if dry_run:
        return f"Would delete {threads}."
    before, after = done.bytes_before / 1e6, done.bytes_after / 1e6
    return f"Deleted {threads}. The log had {before:,.1f} MB, and has {after:,.1f} MB."
