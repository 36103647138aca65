"""`eventgraph draw`."""

import click
import msgspec

from eventgraph import debug
from eventgraph.cli import completion, options, output
from eventgraph.cli.graphs import import_graph
from eventgraph.cli.logs import open_to_read


@click.command("draw")
@click.argument("thread", required=False, shell_complete=completion.threads)
@click.option(
    "--graph",
    metavar="GRAPH",
    shell_complete=completion.files,
    help="Draw this graph as declared, not a thread's.",
)
@click.option(
    "--format",
    "language",
    type=click.Choice(["mermaid", "dot"]),
    default="mermaid",
    help="Default: mermaid.",
)
@options.at
@options.db
@options.as_json
def command(
    thread: str | None,
    graph: str | None,
    language: str,
    at: int | str | None,
    db: str,
    as_json: bool,
) -> None:
    """Draw a thread's graph, with the path that it took."""
    if thread is not None and graph is None:
        with open_to_read(db) as log:
            drawing = debug.draw(log, thread, at=at)
    elif graph is not None and (thread, at) == (None, None):
        drawing = debug.draw_graph(import_graph(graph))
    else:
        raise click.UsageError("Give either THREAD, with or without --at, or --graph.")
    if as_json:
        output.json_line(msgspec.to_builtins(drawing))
    else:
        output.block((debug.to_dot if language == "dot" else debug.to_mermaid)(drawing).rstrip())
