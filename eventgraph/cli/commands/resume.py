"""`eventgraph resume`."""

from functools import partial
from typing import Any

import click

from eventgraph import Engine
from eventgraph.cli import completion, options
from eventgraph.cli.graphs import import_graph
from eventgraph.cli.inputs import read_json, read_values
from eventgraph.cli.logs import open_to_write, question_named
from eventgraph.cli.running import Runner


@click.command("resume")
@click.argument("graph", shell_complete=completion.files)
@click.argument("thread", shell_complete=completion.threads)
@click.option("--answer", metavar="JSON|@FILE|-", help="The answer to an open question.")
@options.interrupt
@click.option("--update", metavar="JSON|@FILE|-", help="Channel values to write first.")
@options.max_steps
@options.renames
@options.db
@options.as_json
def command(
    graph: str,
    thread: str,
    answer: str | None,
    interrupt: str | None,
    update: str | None,
    max_steps: int | None,
    renames: dict[str, str],
    db: str,
    as_json: bool,
) -> None:
    """Continue a paused thread, with an answer if it asked.

    GRAPH is file.py:name or module:name. THREAD:ID, as in t1:q12, names the question.
    """
    given = {"update": read_values(update, "--update"), **_answering(answer, interrupt)}
    with open_to_write(db) as log, Engine(import_graph(graph), log) as engine:
        runner = Runner(engine, graph, question_named(log, thread, interrupt).thread, as_json)
        stream = partial(engine.stream_resume, thread, **given)
        runner.finish(lambda thread, **run: stream(**run), max_steps=max_steps, renames=renames)


def _answering(answer: str | None, interrupt: str | None) -> dict[str, Any]:
    if answer is None:
        if interrupt is not None:
            raise click.UsageError("--interrupt needs --answer.")
        return {}
    value = read_json(answer, "--answer")
    return {"answer": value} if interrupt is None else {"answers": {interrupt: value}}
