"""`eventgraph check`."""

from dataclasses import asdict

import click

from eventgraph import debug
from eventgraph.cli import completion, options, output
from eventgraph.cli.exits import Exit
from eventgraph.cli.graphs import import_graph
from eventgraph.cli.logs import open_to_read
from eventgraph.cli.views import status_cell


@click.command("check")
@click.argument("graph", shell_complete=completion.files)
@click.option("--name", help="The graph's name in the log, if it has been renamed.")
@options.renames
@options.db
@options.as_json
def command(graph: str, name: str | None, renames: dict[str, str], db: str, as_json: bool) -> None:
    """List the unfinished threads that GRAPH could not continue, and why.

    No node runs. The exit status is 1 if there are any.
    """
    loaded = import_graph(graph)
    name = loaded.name if name is None else name
    with open_to_read(db) as log:
        found = debug.check(loaded, log, renames=renames, name=name)
        is_known = bool(log.threads(graph=name, limit=1))
    for each in found:
        if as_json:
            output.json_line(asdict(each))
        else:
            output.line(each.thread, status_cell(each.status), "; ".join(each.reasons))
    if found:
        click.get_current_context().exit(Exit.FAILED)
    if is_known:
        output.remark(f"It can continue every unfinished thread of {name!r}.")
    else:
        output.remark(f"No thread follows a graph named {name!r}. After a rename, pass --name.")
