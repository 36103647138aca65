"""`eventgraph abandon`."""

import click

from eventgraph import Engine
from eventgraph.cli import completion, options
from eventgraph.cli.graphs import import_graph
from eventgraph.cli.logs import open_to_write
from eventgraph.cli.views import print_state


@click.command("abandon")
@click.argument("graph", shell_complete=completion.files)
@click.argument("thread", shell_complete=completion.threads)
@options.db
@options.as_json
def command(graph: str, thread: str, db: str, as_json: bool) -> None:
    """Give up an unfinished run, so that a new one may follow.

    The uncommitted step is dropped. GRAPH is file.py:name or module:name.
    """
    with open_to_write(db) as log, Engine(import_graph(graph), log) as engine:
        abandoned = engine.abandon(thread)
        print_state(log.state(thread, at=abandoned.checkpoint_id), as_json=as_json)
