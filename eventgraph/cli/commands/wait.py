"""`eventgraph wait`."""

import click

from eventgraph.cli import completion, options
from eventgraph.cli.logs import open_to_read
from eventgraph.cli.waiting import wait_and_report


@click.command("wait")
@click.argument("thread", shell_complete=completion.threads)
@click.option("--timeout", type=float, metavar="SECONDS", help="Then exit 3. Default: no limit.")
@options.db
@options.as_json
def command(thread: str, timeout: float | None, db: str, as_json: bool) -> None:
    """Wait until a thread ends, or waits for a person.

    The exit status is that of its run.
    """
    with open_to_read(db) as log:
        wait_and_report(log, thread, timeout, as_json=as_json)
