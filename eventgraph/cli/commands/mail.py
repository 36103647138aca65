"""Commands that reach a thread while it has work: a message, a cancellation, and its runs."""

import click

from eventgraph import to_data
from eventgraph.cli import output, params
from eventgraph.cli.hints import say_how_to_go_on
from eventgraph.cli.opening import open_to_read, open_to_write
from eventgraph.cli.params import read_json
from eventgraph.cli.views import print_state, status_cell
from eventgraph.debug.text import clock


@click.command("send")
@params.thread
@click.argument("message")
@click.option("--topic", metavar="NAME", help="The topic that `receive` names. Default: none.")
@click.option("--key", metavar="TEXT", help="Drop it if the thread has had one with this key.")
@params.db
@params.as_json
def send_command(
    thread: str, message: str, topic: str | None, key: str | None, db: str, as_json: bool
) -> None:
    """Store a message for a thread to receive.

    MESSAGE is JSON, @FILE, or - for standard input.
    """
    value = read_json(message, "MESSAGE")
    with open_to_write(db) as log:
        is_new = log.send(thread, value, topic, key=key)
    said = "Stored." if is_new else "Dropped: the thread has had a message with that key."
    output.report({"thread": thread, "stored": is_new}, said, as_json=as_json)


@click.command("cancel")
@params.thread
@click.option("--run", metavar="ID", help="Only this run, which may be queued. `runs` lists them.")
@params.db
@params.as_json
def cancel_command(thread: str, run: str | None, db: str, as_json: bool) -> None:
    """Stop a thread's run, in any process.

    `recover` continues it, and `abandon` gives it up.
    """
    with open_to_write(db) as log:
        state = log.cancel(thread, run=run)
        print_state(log, state, as_json=as_json)
    say_how_to_go_on(state, db=db)


@click.command("runs")
@params.thread
@params.db
@params.as_json
def runs_command(thread: str, db: str, as_json: bool) -> None:
    """List what has become of a thread's inputs."""
    with open_to_read(db) as log:
        runs = log.runs(thread)
    if as_json:
        output.json_lines(map(to_data, runs))
        return
    rows = (
        (r.id, status_cell(r.status), clock(r.created), r.checkpoint_id or "", r.steered or "")
        for r in runs
    )
    output.table(rows, header=("run", "status", "created", "checkpoint", "steered"))
