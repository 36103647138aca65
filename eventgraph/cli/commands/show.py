"""`eventgraph show`."""

import click

from eventgraph.cli import completion, options
from eventgraph.cli.failures import print_fault
from eventgraph.cli.hints import say_how_to_go_on, say_why_copies_wait
from eventgraph.cli.logs import open_to_read
from eventgraph.cli.views import print_state
from eventgraph.debug.browsing.lookup import thread_infos


@click.command("show")
@click.argument("thread", shell_complete=completion.threads)
@options.at
@options.db
@options.as_json
def command(thread: str, at: int | str | None, db: str, as_json: bool) -> None:
    """Show a thread's state, now or at an earlier step.

    Long values are cut. --json has them whole.
    """
    with open_to_read(db) as log:
        state = log.state(thread, at=at)
        print_state(state, as_json=as_json)
        if as_json:
            return
        print_fault(log, state)
        if at is None and log._threads.lineage(thread).row.copied:
            say_why_copies_wait(thread_infos(log, [thread]), db=db)
    if at is None:
        say_how_to_go_on(state, db=db)
