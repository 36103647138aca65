"""`eventgraph inbox`."""

from collections.abc import Sequence

import click

from eventgraph import Interrupt, ThreadInfo
from eventgraph.cli import options, output
from eventgraph.cli.hints import say_why_copies_wait
from eventgraph.cli.logs import open_to_read
from eventgraph.cli.views import ago, asker, copy_mark, deadline, question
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
        timed = any(waiting.deadline for _, waiting in found)
        header = "thread", "id", "since", *(["until"] if timed else []), "node", "question"
        output.table((_row(*pair, timed=timed) for pair in found), header=header)
        say_why_copies_wait(threads, db=db)
    else:
        output.remark("No open questions.")


def _row(info: ThreadInfo, waiting: Interrupt, *, timed: bool) -> Sequence[str | output.Cell]:
    until = [deadline(waiting.deadline)] if timed else []
    thread = f"{info.thread} ({copy_mark(info)})" if info.copied else info.thread
    return thread, waiting.id, ago(info.updated), *until, asker(waiting), question(waiting)
