"""`eventgraph rebuild`."""

import click

from eventgraph.cli import options
from eventgraph.cli.logs import open_to_write
from eventgraph.cli.upkeep import progress_bar, report_problems
from eventgraph.debug import rebuild


@click.command("rebuild")
@options.db
@options.as_json
def command(db: str, as_json: bool) -> None:
    """Make the snapshots, the thread list and the search index anew.

    No event changes. Exits 1 if a thread is too damaged to fold.
    """
    with open_to_write(db) as log, progress_bar("Rebuilding") as progress:
        problems = rebuild(log, progress=progress)
    report_problems(problems, {}, "The caches are rebuilt.", as_json=as_json)
