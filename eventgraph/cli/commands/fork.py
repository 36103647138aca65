"""`eventgraph fork`."""

from typing import Any

import click

from eventgraph.cli import completion, options
from eventgraph.cli.hints import say_how_to_go_on
from eventgraph.cli.logs import open_to_write
from eventgraph.cli.views import print_state


@click.command("fork")
@click.argument("thread", shell_complete=completion.threads)
@options.at
@click.option("--to", metavar="ID", help="The new thread. Default: a random id.")
@click.option(
    "--experiment",
    is_flag=True,
    help="Reuse recorded results, and hold other unrepeatable effects.",
)
@options.effects
@options.db
@options.as_json
def command(thread: str, db: str, as_json: bool, **how: Any) -> None:
    """Start a new thread from any point of this one's history.

    No node runs, and THREAD is unchanged. The fork asks before it runs an unrepeatable effect
    that THREAD has performed since that point.
    """
    with open_to_write(db) as log:
        state = log.fork(thread, **how)
    print_state(state, as_json=as_json)
    say_how_to_go_on(state, db=db)
