"""`eventgraph import`."""

import click

from eventgraph import Log
from eventgraph.cli import options
from eventgraph.cli.hints import say_why_copies_wait
from eventgraph.cli.upkeep import progress_bar, report
from eventgraph.debug import import_thread
from eventgraph.debug.exchange.export_format import LINE_CHARS_MAX
from eventgraph.debug.text import record_data


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option("--to", metavar="ID", help="The new thread. Default: the exported one's name.")
@click.option(
    "--max-line-chars",
    type=click.IntRange(1),
    default=LINE_CHARS_MAX,
    metavar="N",
    help=f"Refuse a longer line. Default: {LINE_CHARS_MAX:,}.",
)
@options.db
@options.as_json
def command(file: str, to: str | None, max_line_chars: int, db: str, as_json: bool) -> None:
    """Add an exported thread to the log, whole or not at all.

    The log is created if it is missing. A name that is taken is refused.
    """
    with Log(db) as log, progress_bar("Importing") as progress:
        info = import_thread(log, file, to=to, max_line_chars=max_line_chars, progress=progress)
    sentence = f"Imported {info.thread!r}: {info.status}, at step {info.step}."
    report(record_data(info), sentence, as_json=as_json)
    if not as_json:
        say_why_copies_wait([info], db=db)
