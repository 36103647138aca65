"""`eventgraph events`."""

from collections.abc import Iterator
from contextlib import suppress

import click

from eventgraph import Entry, Log
from eventgraph.cli import completion, options, output
from eventgraph.cli.logs import open_to_read
from eventgraph.debug.phrases import clock
from eventgraph.debug.text import preview, record_data

_WAIT_S = 60.0


@click.command("events")
@click.argument("thread", shell_complete=completion.threads)
@click.option(
    "--after", type=click.IntRange(0), default=0, metavar="N", help="Start past position N."
)
@click.option("--follow", "-f", is_flag=True, help="Keep printing new events, until Ctrl-C.")
@options.db
@options.as_json
def command(thread: str, after: int, follow: bool, db: str, as_json: bool) -> None:
    """List a thread's events: position, step, time, type and fields."""
    with open_to_read(db) as log:
        if follow:
            with suppress(KeyboardInterrupt):
                _print(_tail(log, thread, after), as_json)
        else:
            _print(log.scan(thread, after=after), as_json)


def _tail(log: Log, thread: str, after: int) -> Iterator[Entry]:
    for _ in log.changes(timeout=_WAIT_S):
        for entry in log.scan(thread, after=after):
            after = entry.position
            yield entry


def _print(entries: Iterator[Entry], as_json: bool) -> None:
    for entry in entries:
        data = record_data(entry)
        if as_json:
            output.json_line(data)
            continue
        fields = {key: value for key, value in data["event"].items() if key != "type"}
        output.line(
            f"{entry.position:>5} {entry.step:>4}",
            clock(entry.time),
            output.Cell(f"{entry.event.type:<17}", "cyan"),
            " ".join(f"{key}={preview(value)}" for key, value in fields.items()),
        )
