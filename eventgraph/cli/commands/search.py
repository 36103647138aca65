"""`eventgraph search`."""

from collections.abc import Sequence

import click
import msgspec

from eventgraph.cli import options, output
from eventgraph.cli.commands.shared.upkeep import progress_bar
from eventgraph.cli.logs import open_to_read
from eventgraph.debug.searching import Hit, search

_HITS_SHOWN = 100


@click.command("search")
@click.argument("text")
@click.option("--thread", metavar="ID", help="Only this thread, with what it inherits.")
@options.limit
@options.db
@options.as_json
def command(text: str, thread: str | None, limit: int | None, db: str, as_json: bool) -> None:
    """List the events that hold TEXT, taken literally but in any case.

    Without --limit, the first 100 are listed.
    """
    limit = limit or _HITS_SHOWN
    with open_to_read(db) as log, progress_bar("Indexing") as progress:
        hits = search(log, text, thread=thread, limit=limit + 1, progress=progress)
    if as_json:
        for hit in hits[:limit]:
            output.json_line(msgspec.to_builtins(hit))
    elif hits:
        output.table(map(_row, hits[:limit]), header=("thread", "step", "node", "event", "text"))
    else:
        output.remark("No hits.")
    if len(hits) > limit:
        output.remark(f"There are more than these {limit}. Raise --limit to see them.")


def _row(hit: Hit) -> Sequence[str]:
    return hit.thread, str(hit.step), hit.node or "", hit.type, " ".join(hit.snippet.split())
