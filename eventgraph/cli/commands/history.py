"""`eventgraph history`."""

import re
from collections.abc import Sequence

import click

from eventgraph import Step
from eventgraph.cli import completion, options, output
from eventgraph.cli.logs import open_to_read
from eventgraph.debug.phrases import clock, names
from eventgraph.debug.text import record_data


@click.command("history")
@click.argument("thread", shell_complete=completion.threads)
@options.db
@options.as_json
def command(thread: str, db: str, as_json: bool) -> None:
    """List a thread's steps: what ran, and what it wrote."""
    with open_to_read(db) as log:
        steps = log.history(thread)
    if as_json:
        for step in steps:
            output.json_line(record_data(step))
    else:
        output.table(map(_row, steps), header=("step", "time", "checkpoint", "ran", "wrote"))


def _row(step: Step) -> Sequence[str]:
    ran = names(re.sub(r"\[send\]$", "", task) for task in step.nodes) or "(input)"
    return str(step.step), clock(step.time), step.checkpoint_id, ran, names(step.writes)
