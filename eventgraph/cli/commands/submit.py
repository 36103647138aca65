"""`eventgraph submit`."""

import click

from eventgraph.cli import completion, options, output
from eventgraph.cli.graphs import import_graph
from eventgraph.cli.hints import command_line
from eventgraph.cli.inputs import read_values
from eventgraph.cli.logs import check_is_shared, open_to_run
from eventgraph.cli.views import print_state
from eventgraph.cli.waiting import wait_and_report


@click.command("submit")
@click.argument("graph", shell_complete=completion.files)
@click.option("--input", metavar="JSON|@FILE|-", help="An object of channel values.")
@click.option("--thread", metavar="ID", help="Default: a new, random id.")
@click.option("--wait", is_flag=True, help="Wait for a worker's result, and exit as `run` does.")
@options.renames
@options.db
@options.as_json
def command(
    graph: str,
    input: str | None,
    thread: str | None,
    wait: bool,
    renames: dict[str, str],
    db: str,
    as_json: bool,
) -> None:
    """Log a run for a worker. No node runs.

    GRAPH is file.py:name or module:name.
    """
    check_is_shared(db)
    values = read_values(input, "--input")
    with open_to_run(import_graph(graph), db, values, thread) as engine:
        state = engine.submit(values, thread=thread, renames=renames)
        if wait:
            output.remark(f"Waiting for a worker to run thread {state.thread!r}.")
            wait_and_report(engine.log, state.thread, None, graph=graph, as_json=as_json)
        print_state(engine.log.state(state.thread, at=state.checkpoint_id), as_json=as_json)
        worker = command_line("worker", graph, db=engine.log.path)
        output.remark(f"To run it, unless a worker is running already:\n  {worker}")
