"""`eventgraph tui`."""

import gc
import os
import sys

import click

from eventgraph import InvalidArgument
from eventgraph.cli import completion, options
from eventgraph.cli.graphs import import_graph
from eventgraph.cli.hints import command_line
from eventgraph.cli.logs import open_to_read


@click.command("tui")
@click.argument("thread", required=False, shell_complete=completion.threads)
@click.option(
    "--graph",
    metavar="GRAPH",
    shell_complete=completion.files,
    help="Lets you resume and recover this graph's threads.",
)
@click.option("--read-only", is_flag=True, help="Write nothing to the log, or beside it.")
@options.db
def command(thread: str | None, graph: str | None, read_only: bool, db: str) -> None:
    """Browse threads, travel in time, answer questions and fork.

    It opens at THREAD, or else at the newest. GRAPH is file.py:name or module:name.
    """
    if graph and read_only:
        raise click.UsageError("--graph is for running threads, which --read-only forbids.")
    browse(db, thread, graph=graph, read_only=read_only)


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def browse(db: str, thread: str | None, *, graph: str | None, read_only: bool = False) -> None:
    """Run the interface until the user quits."""

    def command_for(verb: str, thread: str) -> str:
        """Only the threads of other graphs than `graph` need one."""
        return command_line(verb, "GRAPH", thread, db=db)

    with open_to_read(db) as log:
        if thread is not None:
            log.events(thread, limit=0)  # Raises for a thread that is not there.
        if not has_terminal():
            raise InvalidArgument("The interface needs a terminal. Try `eventgraph threads`.")
        os.environ.setdefault("TEXTUAL_FPS", "240")  # Each key waits for the next frame.
        from eventgraph.tui.app import EventgraphApp
        from eventgraph.tui.desk import Desk

        desk = None if read_only else Desk(db, import_graph(graph) if graph else None, command_for)
        app = EventgraphApp(log, desk, thread=thread)
        gc.freeze()  # Or each full collection walks all that was imported, and a scrub stutters.
        app.run()
    if app.return_code:
        click.get_current_context().exit(app.return_code)
