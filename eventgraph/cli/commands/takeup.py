"""`eventgraph takeup`."""

import click

from eventgraph.cli import completion, options
from eventgraph.cli.logs import open_to_write
from eventgraph.cli.upkeep import count, report
from eventgraph.debug import take_up


@click.command("takeup")
@click.argument("threads", metavar="[THREAD]...", nargs=-1, shell_complete=completion.threads)
@click.option("--all", "every", is_flag=True, help="Every copy, as after restoring a backup.")
@options.db
@options.as_json
def command(threads: tuple[str, ...], every: bool, db: str, as_json: bool) -> None:
    """Let workers continue threads of an import or a backup.

    Workers leave such copies, since the originals may do the same work.
    """
    if bool(threads) == every:
        raise click.UsageError("Name the threads, or pass --all, but not both.")
    with open_to_write(db) as log:
        names = [info.thread for info in take_up(log, threads or None)]
    report(
        {"threads": names}, f"Took up {count(len(names), 'unfinished thread')}.", as_json=as_json
    )
