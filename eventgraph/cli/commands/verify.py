"""`eventgraph verify`."""

from dataclasses import asdict

import click

from eventgraph.cli import options
from eventgraph.cli.logs import open_to_read
from eventgraph.cli.upkeep import count, progress_bar, report_problems
from eventgraph.debug import verify


@click.command("verify")
@options.db
@options.as_json
def command(db: str, as_json: bool) -> None:
    """Check every hash, and every cache against a fresh fold.

    Exits 1 if anything is wrong, and names the first bad event of each damaged thread.
    """
    with open_to_read(db) as log, progress_bar("Verifying") as progress:
        found = verify(log, progress=progress)
    sentence = (
        f"The log is sound: {count(found.threads, 'thread')}, {count(found.events, 'event')}."
    )
    report_problems(found.problems, asdict(found), sentence, as_json=as_json)
