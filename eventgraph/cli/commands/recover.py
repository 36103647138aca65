"""`eventgraph recover`."""

from functools import partial

import click

from eventgraph import Engine
from eventgraph.cli import completion, options
from eventgraph.cli.graphs import import_graph
from eventgraph.cli.logs import open_to_write
from eventgraph.cli.running import Runner


@click.command("recover")
@click.argument("graph", shell_complete=completion.files)
@click.argument("thread", shell_complete=completion.threads)
@click.option(
    "--fresh", metavar="KEY", multiple=True, help="Discard this effect's results. Repeatable."
)
@options.max_steps
@options.renames
@options.db
@options.as_json
def command(
    graph: str,
    thread: str,
    fresh: tuple[str, ...],
    max_steps: int | None,
    renames: dict[str, str],
    db: str,
    as_json: bool,
) -> None:
    """Continue a failed, cancelled or crashed thread.

    No finished task runs again. GRAPH is file.py:name or module:name.
    """
    with open_to_write(db) as log, Engine(import_graph(graph), log) as engine:
        stream = partial(engine.stream_recover, fresh=fresh)
        Runner(engine, graph, thread, as_json).finish(stream, max_steps=max_steps, renames=renames)
