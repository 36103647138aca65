"""`eventgraph search`."""

from collections.abc import Sequence

import click
import msgspec

from eventgraph.cli import options, output
from eventgraph.cli.logs import open_to_read
from eventgraph.cli.upkeep import progress_bar
from eventgraph.debug import Hit, search

_HITS_SHOWN = 100


@click.command("search")
@click.argument("text")
@click.option("--thread", metavar="ID", help="Only this thread, with what it inherits.")
@options.limit
@options.db
@options.as_json
def command(text: str, thread: str | None, limit: int | None, db: str, as_json: bool) -> None:
    """List the events that hold TEXT, taken literally but in any case.

    Without --limit, the table has the first 100, and --json has all.
    """
    if limit is None and not as_json:
        limit = _HITS_SHOWN
    with open_to_read(db) as log, progress_bar("Indexing") as progress:
        hits = search(log, text, thread=thread, limit=limit and limit + 1, progress=progress)
    if as_json:
        output.json_lines(map(msgspec.to_builtins, hits[:limit]))
    elif hits:
        output.table(map(_row, hits[:limit]), header=("thread", "step", "node", "event", "text"))
    else:
        output.remark("No hits.")
    if limit and len(hits) > limit:
        output.remark(f"There are more than these {limit}. Raise --limit to see them.")


def _row(hit: Hit) -> Sequence[str]:
    return hit.thread, str(hit.step), hit.node or "", hit.type, " ".join(hit.snippet.split())
