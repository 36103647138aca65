"""`eventgraph backup`."""

import click

from eventgraph.cli import completion, options
from eventgraph.cli.logs import open_to_read
from eventgraph.cli.upkeep import overwrite, report
from eventgraph.debug import backup


@click.command("backup")
@click.argument("file", shell_complete=completion.files)
@overwrite
@options.db
@options.as_json
def command(file: str, overwrite: bool, db: str, as_json: bool) -> None:
    """Copy the log to FILE, while runs go on.

    The copy is a log itself, in one file. Workers leave its threads until `eventgraph takeup`.
    """
    with open_to_read(db) as log:
        backup(log, file, overwrite=overwrite)
    report({"file": file}, f"Copied the log to {file}.", as_json=as_json)
