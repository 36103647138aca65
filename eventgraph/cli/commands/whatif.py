"""`eventgraph whatif`."""

from functools import partial
from typing import Any

import click

from eventgraph import Engine, debug
from eventgraph.cli import completion, options
from eventgraph.cli.graphs import import_graph
from eventgraph.cli.inputs import read_json, read_values
from eventgraph.cli.logs import open_to_write
from eventgraph.cli.running import Runner

_JSON = "JSON|@FILE|-"


@click.command("whatif")
@click.argument("graph", shell_complete=completion.files)
@click.argument("thread", shell_complete=completion.threads)
@click.option(
    "--at",
    type=options.place,
    default="0",
    metavar="STEP",
    help="The step or checkpoint after which things change. Default: 0, the first input.",
)
@click.option("--values", metavar=_JSON, help="Channel values to set there.")
@click.option("--answer", metavar=_JSON, help="In place of the next answer.")
@click.option("--result", metavar=_JSON, help="In place of the next tool's or effect's result.")
@click.option("--reply", metavar=_JSON, help="Text or a message, in place of the next model reply.")
@click.option("--node", metavar="NAME", help="The next answer, result or reply in this node.")
@click.option("--key", metavar="KEY", help="The next result or reply of this effect.")
@click.option("--to", metavar="ID", help="The new thread. Default: a random id.")
@options.effects
@options.max_steps
@options.renames
@options.db
@options.as_json
def command(
    graph: str,
    thread: str,
    values: str | None,
    answer: str | None,
    result: str | None,
    reply: str | None,
    max_steps: int | None,
    renames: dict[str, str],
    db: str,
    as_json: bool,
    **change: Any,
) -> None:
    """Fork a thread with one thing changed, and run the fork as an experiment.

    A call that THREAD also made gets its recorded result. Any other runs if it is repeatable, as a
    model call is. If not, the fork pauses and asks. --effect chooses otherwise.
    """
    texts = {"answer": answer, "result": result, "reply": reply}
    change |= {name: read_json(t, f"--{name}") for name, t in texts.items() if t is not None}
    if values is not None:
        change["values"] = read_values(values, "--values")
    with (
        open_to_write(db) as log,
        Engine(import_graph(graph), log) as engine,
        debug.branch_off(log, thread, **change) as branch,
    ):
        stream = partial(engine.stream_resume, **branch.arguments)
        runner = Runner(engine, graph, branch.thread, as_json)
        runner.finish(stream, max_steps=max_steps, renames=renames)
