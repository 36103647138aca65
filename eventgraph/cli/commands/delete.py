"""`eventgraph delete`."""

import click

from eventgraph.cli import completion, options
from eventgraph.cli.logs import open_to_write
from eventgraph.cli.upkeep import confirm, report, report_bytes_left, yes
from eventgraph.debug.exchange.selection import select_threads


@click.command("delete")
@click.argument("thread", shell_complete=completion.threads)
@yes
@options.db
@options.as_json
def command(thread: str, yes: bool, db: str, as_json: bool) -> None:
    """Erase a thread that is not running, with its subagents' threads. Its forks stay whole."""
    with open_to_write(db) as log:
        if not yes:
            for info in select_threads(log, thread):
                confirm(f"Delete {thread!r}, which is {info.status} at step {info.step}?")
        erased = log.delete(thread)
    report({"deleted": thread}, f"Deleted {thread!r}.", as_json=as_json)
    if not erased:
        report_bytes_left(db)
