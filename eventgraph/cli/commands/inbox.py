"""`eventgraph inbox`."""

import click

from eventgraph.cli import options, output
from eventgraph.cli.logs import open_to_read
from eventgraph.cli.views import ago, asker, question
from eventgraph.debug.text import record_data


@click.command("inbox")
@options.limit
@options.db
@options.as_json
def command(limit: int | None, db: str, as_json: bool) -> None:
    """List the open questions of all threads, oldest first."""
    with open_to_read(db) as log:
        threads = log.inbox(limit=limit)
    found = [(info, waiting) for info in threads for waiting in info.interrupts][:limit]
    if as_json:
        for info, waiting in found:
            output.json_line({"thread": info.thread, "graph": info.graph, **record_data(waiting)})
    elif found:
        rows = (
            (info.thread, waiting.id, ago(info.updated), asker(waiting), question(waiting))
            for info, waiting in found
        )
        output.table(rows, header=("thread", "id", "since", "node", "question"))
    else:
        output.remark("No open questions.")
