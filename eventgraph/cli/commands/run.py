"""`eventgraph run`."""

from functools import partial

import click

from eventgraph.cli import completion, options
from eventgraph.cli.graphs import import_graph
from eventgraph.cli.inputs import read_values
from eventgraph.cli.logs import open_to_run
from eventgraph.cli.running import Runner
from eventgraph.log.positions import new_thread_id


@click.command("run")
@click.argument("graph", shell_complete=completion.files)
@click.option("--input", metavar="JSON|@FILE|-", help="An object of channel values.")
@click.option("--thread", metavar="ID", default=new_thread_id, help="Default: a new, random id.")
@options.max_steps
@options.renames
@options.db
@options.as_json
def command(
    graph: str,
    input: str | None,
    thread: str,
    max_steps: int | None,
    renames: dict[str, str],
    db: str,
    as_json: bool,
) -> None:
    """Start a new thread, or a further turn on a finished one.

    GRAPH is file.py:name or module:name.
    """
    values = read_values(input, "--input")
    with open_to_run(import_graph(graph), db, values, thread) as engine:
        stream = partial(engine.stream, values)
        Runner(engine, graph, thread, as_json).finish(stream, max_steps=max_steps, renames=renames)
