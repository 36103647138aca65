"""`eventgraph delete`."""

import click

from eventgraph.cli import completion, options
from eventgraph.cli.logs import open_to_write
from eventgraph.cli.upkeep import (
    confirm,
    failing_unless_erased,
    report,
    say_what_a_server_keeps,
    yes,
)
from eventgraph.debug.exchange.selection import select_threads


@click.command("delete")
@click.argument("thread", shell_complete=completion.threads)
@yes
@options.db
@options.as_json
def command(thread: str, yes: bool, db: str, as_json: bool) -> None:
    """Erase a thread that is not running, with its subagents' threads. Its forks stay whole."""
    with open_to_write(db) as log, failing_unless_erased():
        if not yes:
            for info in select_threads(log, thread):
                confirm(f"Delete {thread!r}, which is {info.status} at step {info.step}?")
        log.delete(thread)
    report({"deleted": thread}, f"Deleted {thread!r}.", as_json=as_json)
    say_what_a_server_keeps(db)
